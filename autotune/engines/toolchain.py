"""What an engine on the host needs in order to compile kernels as it starts. An image brings its own."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

# Prints where Triton looks for Python.h (Debian's own scheme names another folder), then the packages that are absent.
_SURVEY = """import importlib.util, sys, sysconfig as s
print(s.get_path('include', s.get_default_scheme().replace('_local', '_prefix')))
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))"""
KERNEL_PACKAGES = ("deep_ep", "flashinfer", "flashinfer_cubin")
_USR_LOCAL = Path("/usr/local")


class Toolchain(Struct, frozen=True):
    # Those of cc, c++, Python.h, nvcc and the KERNEL_PACKAGES that the engine would not find.
    missing: frozenset[str] = frozenset()
    # The newest driver of which there are libraries for CUDA's forward compatibility; 0 if there are none.
    compat_driver: int = 0


def find_toolchain(python: Path | None, environment: Mapping[str, str]) -> Toolchain:
    """Looks where Triton, FlashInfer and DeepGEMM look. `python` is the engine's."""
    if python is None:  # A wrapper of some kind, which only a launch can judge.
        return Toolchain()

    def which(*names: str) -> str | None:
        path = f"{python.parent}:{environment.get('PATH', os.defpath)}"
        return next(filter(None, (shutil.which(name, path=path) for name in names)), None)

    def compiler(variable: str, *usual: str) -> str | None:
        return which(*(environment.get(variable, "").split()[:1] or usual))

    def folders(*variables: str) -> list[Path]:
        return [Path(each) for name in variables for each in environment.get(name, "").split(":") if each]

    toolkit = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    answer = subprocess.run([python, "-c", _SURVEY, *KERNEL_PACKAGES], env=environment, capture_output=True, text=True)
    include, _, absent = answer.stdout.partition("\n")
    headers = [Path(include), *folders("CPATH", "C_INCLUDE_PATH")] if include else []
    found = {
        "cc": compiler("CC", "gcc", "clang"),
        "c++": compiler("CXX", "g++", "clang++"),
        "Python.h": not headers or any((folder / "Python.h").exists() for folder in headers),
        "nvcc": which(f"{toolkit}/bin/nvcc") if toolkit else which("nvcc", f"{_USR_LOCAL}/cuda/bin/nvcc"),
    }
    places = [*folders("LD_LIBRARY_PATH", "VLLM_CUDA_COMPATIBILITY_PATH"), *_USR_LOCAL.glob("cuda*/compat")]
    places += [prefix / "cuda-compat" for prefix in folders("CONDA_PREFIX")]
    libraries = " ".join(file.name for place in places for file in place.glob("libcuda.so.*"))
    drivers = map(int, re.findall(r"\.so\.(\d+)\.", libraries))
    missing = [name for name, there in found.items() if not there] + absent.split()
    return Toolchain(frozenset(missing), max(drivers, default=0))
