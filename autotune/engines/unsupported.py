"""Deployments that autotune cannot tune yet. Measured as one ordinary replica, they would give a wrong answer."""

import re
from collections.abc import Iterator
from pathlib import Path

from autotune.engines.vllm import LOCAL_CONNECTORS
from autotune.errors import InputError
from autotune.records import Finding, Knobs
from autotune.spec.command import json_flag
from autotune.spec.space import split_engine
from autotune.spec.study import StudySpec

_OTHER_MAKERS = {
    "AMD": r"amd(?!64)|rocm|radeon|instinct|mi-?\d{2,3}[ax]?|gfx\d+\w?",
    "Intel": r"gaudi\d?|habana|xpu|hpu",
    "Google": r"tpu\w*",
    "Huawei": r"ascend\w*|npu",
    "AWS": r"neuronx?|trainium\d?|inferentia\d?",
}
_ROOT = Path("/")
_LEAST_CARD_BYTES = 12 * 2**30  # The graphics inside a processor have less, and such a machine tunes on its CPU.


def unsupported(flags: Knobs, hardware: list[str], is_here: bool) -> Finding | None:
    """`hardware` has the names of cards and images. `is_here` means that this machine's GPUs are meant."""
    for what, remedy in (*_layouts(flags), *_devices(hardware, is_here)):
        return Finding("unsupported_setup", f"{what}, which autotune cannot tune yet.", remedy, "warning")
    return None


def refuse_unsupported(spec: StudySpec, own: Knobs) -> None:
    """`own` are the baseline's flags."""
    flags = own | {split_engine(name)[1]: value for name, value in spec.set.items()}
    names = [Path(spec.gpu_type or "").name, *spec.image, (spec.deployed and spec.deployed.image) or ""]
    is_here = not (spec.gpu_type or spec.ray_address or spec.kube)
    if found := unsupported(flags, names, is_here) if spec.gpus != 0 else unsupported(flags, [], False):
        raise InputError(f"{found.evidence} {found.remedy}")


def _layouts(flags: Knobs) -> Iterator[tuple[str, str]]:
    size = flags.get("data-parallel-size", 1)
    spanning = [f"--nnodes {flags['nnodes']}"] if flags.get("nnodes") not in (None, 1) else []
    spanning += ["--data-parallel-size-local"] * (flags.get("data-parallel-size-local", size) != size)
    spanning += [f"--{name}" for name in ("headless", "data-parallel-rank") if flags.get(name, False) is not False]
    for flag in spanning:
        yield (
            f"With {flag}, one replica spans several machines",
            "Tune a layout that fits one machine; `autotune plan --model` lists them.",
        )
    bench = "`autotune bench --url` measures the whole deployment as it runs."
    for name in "disaggregation-mode", "role":
        if str(flags.get(name)).lower() in ("prefill", "decode"):
            yield (
                f"With --{name} {flags[name]}, prefill and decode are split between servers",
                f"Remove the flag to tune one server that does both. {bench}",
            )
    connector = json_flag(flags, "kv-transfer-config").get("kv_connector")
    if connector and connector not in LOCAL_CONNECTORS:
        yield (
            f"With the KV connector {connector}, the replica shares its cache or its prefill with other servers",
            f"Remove --kv-transfer-config to tune a replica on its own. {bench}",
        )


def _devices(names: list[str], is_here: bool) -> Iterator[tuple[str, str]]:
    remedy = "It tunes NVIDIA GPUs, or the CPU with --gpus 0. `autotune bench --url` measures a server on any hardware."
    for maker, marks in _OTHER_MAKERS.items():
        for name in names:
            if re.search(rf"(?i)(?<![a-z\d])({marks})(?![a-z])", name):
                yield f"{name} means an accelerator from {maker}", remedy
    if is_here and (_ROOT / "dev/kfd").exists() and not (_ROOT / "dev/nvidiactl").exists():
        sizes = _ROOT.glob("sys/class/drm/card*/device/mem_info_vram_total")
        if any(int(file.read_text()) >= _LEAST_CARD_BYTES for file in sizes):
            yield "This machine's GPUs are from AMD", remedy
