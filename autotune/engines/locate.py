"""Finds an installed engine, and asks it once for its version and flags."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from autotune.engines.base import Engine
from autotune.engines.faults import read_faults
from autotune.engines.help import Flags, read_help
from autotune.engines.toolchain import Toolchain, find_toolchain
from autotune.errors import AutotuneError
from autotune.records import Cause, Installed
from autotune.secrets import is_secret, redact

ASK_TIMEOUT_S = 600
_SHARED_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_SHARED_PREFIXES: tuple[str, ...] = ("NCCL_", "OMP_", "MKL_", "TORCH_", "PYTORCH_", "CUDA_MODULE_", "CUDA_LAUNCH_")
_SHARED_PREFIXES += ("TRITON_", "FLASHINFER_", "DG_")
_TOOLS = ("CUDA_HOME", "CUDA_PATH", "CC", "CXX", "LD_LIBRARY_PATH", "LD_PRELOAD")
# An image says with these what it was built from, and for.
_OF_A_BUILD = re.compile(
    r"^(NCCL|MKL|TRITON|FLASHINFER|(PY)?TORCH)_(VERSION|HOME)$|_ARCH_LIST$|_BUILD_|_IMAGE_TAG$|_USAGE_SOURCE$"
)
_TUNING_ONLY = re.compile(r"_DEV_MODE$|_OFFLINE$|_PORT$")


class Found(msgspec.Struct, frozen=True):
    installed: Installed
    flags: Flags
    # The CUDA release that its torch was built for, "cpu", or None if that is not known.
    build: str | None
    toolchain: Toolchain = Toolchain()


def home(environment: Mapping[str, str] = os.environ) -> Path:
    """Where engines are installed, and their help is cached."""
    cache = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME") or Path.home(), ".cache")
    return Path(environment.get("AUTOTUNE_HOME") or Path(cache, "autotune")).absolute()


def find_executable(engine: Engine, given: str | None, environment: Mapping[str, str]) -> Path | None:
    """The given path, which may be an environment's folder; else PATH, this environment, then our own installs."""
    if given and given != engine.name:
        path = Path(given).expanduser()
        places = [path / "bin" / engine.name, path / engine.name] if path.is_dir() else [path]
        found = next(filter(None, (shutil.which(place, path=environment.get("PATH")) for place in places)), None)
    else:
        folders = [environment.get("PATH", ""), Path(sys.executable).parent, home(environment) / engine.name / "bin"]
        found = shutil.which(engine.name, path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None


def find(engine: Engine, given: str | None = None, environment: Mapping[str, str] = os.environ) -> Found:
    executable = find_executable(engine, given, environment)
    if executable is None:
        raise AutotuneError(
            f"{engine.name} was not found {f'at {given}' if given and given != engine.name else 'on PATH'}. "
            f"Run `autotune engine install {engine.name}`, or give its place with --engine-path."
        )
    settings = settings_of(engine, environment)
    version, flags = _interview(engine, executable, {**environment, **settings, "HF_HUB_OFFLINE": "1"})
    on_path = shutil.which(engine.name, path=environment.get("PATH", "")) == str(executable)
    installed = Installed(str(executable), version, on_path, settings, host_paths=_paths_of(engine, environment))
    return Found(installed, flags, _torch_build(executable))


def with_toolchain(found: Found, environment: Mapping[str, str]) -> Found:
    """Of an engine on the host that is launched with these variables."""
    python = python_of(Path(found.installed.executable))
    return msgspec.structs.replace(found, toolchain=find_toolchain(python, environment))


def settings_of(engine: Engine, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that every launch and every export of this engine has."""
    own = {name: value for name, value in _steering(engine, environment).items() if "/" not in value}
    return own | _SHARED_ENVIRONMENT | engine.environment


def _paths_of(engine: Engine, environment: Mapping[str, str]) -> dict[str, str]:
    tools = {name: environment[name] for name in _TOOLS if environment.get(name)}
    return tools | {name: value for name, value in _steering(engine, environment).items() if "/" in value}


def _steering(engine: Engine, environment: Mapping[str, str]) -> dict[str, str]:
    """The host's variables that change how this engine runs."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(engine.environment_prefixes + _SHARED_PREFIXES)
        and not (is_secret(name) or redact(value, {}) != value or _TUNING_ONLY.search(name) or _OF_A_BUILD.search(name))
    }


def python_of(executable: Path) -> Path | None:
    """The interpreter of an engine's environment."""
    python = executable.resolve().with_name("python")
    return python if python.exists() else None


def _packages(executable: Path, pattern: str) -> list[Path]:
    return sorted(executable.resolve().parent.parent.glob(f"lib/python*/*-packages/{pattern}"))


def _torch_build(executable: Path) -> str | None:
    for file in _packages(executable, "torch/version.py"):
        match = re.search(r"^cuda\b.*= '([\d.]+)'", file.read_text(), re.MULTILINE)
        return match[1] if match else "cpu"
    return None


def version_of(engine: Engine, executable: Path, environment: Mapping[str, str] = os.environ) -> str:
    """From its environment's records where they can be found, since importing an engine takes many seconds."""
    if records := _packages(executable, f"{engine.name}-*.dist-info"):
        return records[-1].name.removesuffix(".dist-info").partition("-")[2]
    return version_said(lambda word: answer_of([executable, word], environment).stdout)


def version_said(ask: Callable[[str], str]) -> str:
    answers = map(ask, ("--version", "version"))
    return next((said[-1] for answer in answers if (said := re.findall(r"\d+\.\d+[\w.+]*", answer))), "unknown")


def _interview(engine: Engine, executable: Path, environment: dict[str, str]) -> tuple[str, Flags]:
    version, records = version_of(engine, executable, environment), _packages(executable, f"{engine.name}-*.dist-info")
    stamp = [version, *(f"{path}:{path.stat().st_mtime_ns}" for path in (executable, *records))]
    return version, flags_of(
        engine, str(executable), stamp, lambda *words: answer_of([executable, *words], environment), environment
    )


def flags_of(
    engine: Engine,
    executable: str,
    stamp: list[str],
    ask: Callable[..., subprocess.CompletedProcess[str]],
    environment: Mapping[str, str],
) -> Flags:
    """`ask` runs the engine with some words. The flags are cached until `stamp` changes."""
    cache = home(environment) / "flags" / f"{hashlib.sha256(str(stamp).encode()).hexdigest()[:24]}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(cache.read_bytes(), type=Flags)
    for help_flag in engine.help_flags:
        answer = ask(*engine.subcommand, help_flag)
        if answer.returncode == 0 and (flags := read_help(answer.stdout)):
            with suppress(OSError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                cache.write_bytes(msgspec.json.encode(flags))
            return flags
    if no_gpu := next((fault for fault in read_faults(answer.stderr, [engine]) if fault.cause == Cause.NO_GPU), None):
        raise AutotuneError(
            f"{executable} is built for a GPU. {no_gpu.remedy} "
            "To tune on the CPU, install a CPU build: see `autotune engine install --help`."
        )
    last_words = redact(answer.stderr.strip().rpartition("\n")[2].rstrip("."), environment) or "it lists no flags"
    raise AutotuneError(f"{executable} cannot show its help: {last_words}. Mend or reinstall {engine.name}.")


def answer_of(
    argv: Sequence[str | Path], environment: Mapping[str, str], timeout_s: float | None = ASK_TIMEOUT_S
) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end. One that cannot start, or is late, has failed and says why."""
    try:
        return subprocess.run(
            argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s
        )
    except OSError as error:
        return subprocess.CompletedProcess(argv, 1, "", f"it does not run: {error}")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(argv, 1, "", f"it took over {timeout_s:g} s")
