"""Checks made before any GPU time is spent."""

import math
import shutil
from pathlib import Path

from autotune.bench.ray.cluster import Node
from autotune.engines.base import Engine, Host
from autotune.engines.locate import Found
from autotune.errors import AutotuneError, InputError
from autotune.sizing.hardware import Machine
from autotune.sizing.hub import Source

_LEAST_DISK_BYTES = 2**26
_LEAST_OPEN_FILES = 8192
_LEAST_SHM_GIB = 0.25
_SHM_GIB_PER_GPU = 0.5
_COMPILER_REMEDY = "Install gcc, g++ and the headers of its Python (python3-dev or python3-devel), or use --image."
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")


def unusable(engine: Engine, found: Found, machine: Machine, on_cpu: bool) -> str | None:
    """Why this install cannot run on this machine."""
    if found.build is None:  # A wrapper of some kind, which only a launch can judge.
        return None
    if on_cpu and not engine.runs_on_cpu:
        return f"{engine.name} needs an NVIDIA GPU, and there is none. Use --engine vllm with a CPU build."
    if on_cpu and found.build != "cpu":
        return f"This {engine.name} is built for CUDA, and there is no GPU. Install a CPU build."
    if not on_cpu and found.build == "cpu":
        return f"This {engine.name} is built for the CPU. Install the CUDA build, or use the CPU with --gpus 0."
    if not on_cpu and (mismatch := _driver_mismatch(engine, found, machine)) and not may_bridge(found, machine):
        return f"{mismatch} Update the driver, install its cuda-compat package, or install a build for its CUDA."
    if not on_cpu and engine.always_compiles and (missing := _missing_for_triton(found)):
        return f"{engine.name} compiles kernels as it starts, and lacks {missing}. {_COMPILER_REMEDY}"
    return None


def check_toolchain(engine: Engine, found: Found, machine: Machine) -> list[str]:
    """The warnings about an install that is not `unusable`."""
    name, missing, warnings = engine.name, found.toolchain.missing, []
    if found.build is None:
        return []
    if found.build == "cpu":
        if missing & {"c++", "Python.h"}:
            warnings.append(f"{name} lacks g++ or Python.h, so only eager mode can start. {_COMPILER_REMEDY}")
        return warnings
    if mismatch := _driver_mismatch(engine, found, machine):
        warnings.append(f"{mismatch} It can start only through CUDA's forward compatibility.")
    if lacking := _missing_for_triton(found):
        warnings.append(f"{name} lacks {lacking}, so a launch that compiles kernels will fail. {_COMPILER_REMEDY}")
    if "nvcc" in missing and engine.needs_nvcc_for:
        warnings.append(
            f"{name} finds no nvcc, so it goes without {engine.needs_nvcc_for}. "
            "Set CUDA_HOME to a CUDA toolkit, or tune the image that you deploy with --image."
        )
    return warnings


def _missing_for_triton(found: Found) -> str:
    needed = {"cc": "a C compiler", "Python.h": "Python.h"}
    return " and ".join(words for name, words in needed.items() if name in found.toolchain.missing)


def _driver_mismatch(engine: Engine, found: Found, machine: Machine) -> str | None:
    """A driver runs any build of its own major CUDA release or an older one."""
    if not (machine.cuda and found.build and int(found.build.partition(".")[0]) > machine.cuda[0]):
        return None
    return (
        f"This {engine.name} is built for CUDA {found.build}, and driver {machine.driver} supports "
        f"{machine.cuda[0]}.{machine.cuda[1]}."
    )


def may_bridge(found: Found, machine: Machine) -> bool:
    """Whether a newer driver's libraries may stand in for this one's. CUDA's images bring them along."""
    return bool(found.installed.image) or found.toolchain.compat_driver > int((machine.driver or "0").split(".")[0])


def check_host(machine: Machine, gpus: int) -> list[str]:
    """Returns the warnings."""
    if gpus > 1 and machine.shm_free_gib < _LEAST_SHM_GIB:
        raise AutotuneError(
            f"/dev/shm on {machine.host} has {machine.shm_free_gib * 1024:.0f} MiB free, too little for an engine on "
            "several GPUs. Start the container with --ipc=host or --shm-size=16g."
        )
    warnings = [
        f"GPU {index} of {machine.host} cannot be read ({error}), and is left alone."
        for index, error in machine.unreadable.items()
    ]
    if machine.shm_free_gib < max(_SHM_GIB_PER_GPU * gpus, _LEAST_SHM_GIB):
        warnings.append(f"/dev/shm has only {machine.shm_free_gib:.2f} GiB free. If launches fail, use --ipc=host.")
    if 0 <= machine.open_files < _LEAST_OPEN_FILES:
        warnings.append(f"The open-file limit is {machine.open_files}, which caps the load. Raise it: ulimit -n 65536.")
    return warnings


def host_of(nodes: list[Node], engine: str) -> Host:
    """What the engine has on every one of these nodes."""
    ram_gib, shm_gib, missing = math.inf, math.inf, frozenset[str]()
    for node in nodes:
        machine, found = node.found.machine, node.found.engines[engine]
        ram_gib, missing = min(ram_gib, machine.ram_gib / max(len(machine.gpus), 1)), missing | found.toolchain.missing
        image = found.installed.image and node.found.images[found.installed.image.name]
        if not image or image.runtime.settings.ipc_host:  # Any other container has a /dev/shm of its own.
            shm_gib = min(shm_gib, machine.shm_free_gib / max(len(node.gpus), 1))
    return Host(ram_gib, shm_gib, missing)


def check_disk(folder: Path) -> None:
    folder = folder.absolute()
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if free < _LEAST_DISK_BYTES:
        raise AutotuneError(f"The disk of {folder} has {free / 2**20:.0f} MiB free. Make room, or use another --dir.")


def missing_weights(source: Source) -> str | None:
    if source.is_local and not any(any(Path(source.name).glob(pattern)) for pattern in _WEIGHTS):
        return f"{source.name} holds no weights. Give the whole model's folder or its hub id, or use `autotune plan`."
    return None


def check_power(readable: bool) -> None:
    if not readable:
        raise InputError("The energy objective needs the GPUs' power from NVML, which reports none here. Use goodput.")
