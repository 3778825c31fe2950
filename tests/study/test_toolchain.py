"""Compilers and CUDA's forward compatibility, before the first launch and in the result."""

import json
import sys
from dataclasses import replace

import pytest

from autotune.doctor.host import machine_findings
from autotune.engines import ENGINES, toolchain
from autotune.engines.locate import Found
from autotune.engines.toolchain import Toolchain, find_toolchain
from autotune.records import Image, Installed
from autotune.study.prepare.preflight import check_toolchain, unusable
from tests.study.test_preflight import MACHINE


def program(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("files", "variables", "found"),
    [
        ([], {}, []),
        (["path/gcc", "path/g++", "path/nvcc", "include/Python.h"], {}, ["cc", "c++", "nvcc", "Python.h"]),
        (["env/clang", "local/cuda/bin/nvcc"], {}, ["cc", "nvcc"]),
        (["path/gcc", "path/nvcc"], {"CC": "absent", "CUDA_HOME": "{}/absent"}, []),
        (
            ["path/cc-13", "kit/bin/nvcc", "kit/Python.h"],
            {"CC": "cc-13 -w", "CUDA_PATH": "{}/kit", "CPATH": "{}/kit"},
            ["cc", "nvcc", "Python.h"],
        ),
    ],
)
def test_tools_are_looked_for_where_the_engine_looks(tmp_path, monkeypatch, files, variables, found):
    monkeypatch.setattr(toolchain, "_USR_LOCAL", tmp_path / "local")
    python = program(tmp_path / "env/python", f"echo {tmp_path}/include")
    for name in files:
        program(tmp_path / name)
    environment = {"PATH": f"{tmp_path}/path"} | {name: value.format(tmp_path) for name, value in variables.items()}
    assert find_toolchain(python, environment).missing == {"cc", "c++", "nvcc", "Python.h"} - set(found)


@pytest.mark.parametrize(
    ("place", "variable"),
    [("local/cuda-13.0/compat", ""), ("compat", "LD_LIBRARY_PATH"), ("compat", "VLLM_CUDA_COMPATIBILITY_PATH")],
)
def test_libraries_for_forward_compatibility_are_found(tmp_path, monkeypatch, place, variable):
    monkeypatch.setattr(toolchain, "_USR_LOCAL", tmp_path / "local")
    for name in "libcuda.so.1", "libcuda.so.580.65.06":
        program(tmp_path / place / name)
    environment = {variable: str(tmp_path / place)} if variable else {}
    assert find_toolchain(program(tmp_path / "python"), environment).compat_driver == 580


def judged(engine, build, missing=(), compat=0, image=None):
    found = Found(Installed("x", "1", image=image), {}, build, Toolchain(frozenset(missing), compat))
    machine = replace(MACHINE, driver="535.104", cuda=(12, 2))
    refusal = unusable(ENGINES[engine], found, machine, on_cpu=build == "cpu")
    return f"refused: {refusal}" if refusal else " ".join(check_toolchain(ENGINES[engine], found, machine))


def test_a_newer_cuda_is_refused_only_without_forward_compatibility():
    assert judged("vllm", "13.0").startswith("refused") and judged("vllm", "13.0", compat=535).startswith("refused")
    for warning in judged("vllm", "13.0", compat=580), judged("vllm", "13.0", image=Image("a", "b", "c")):
        assert warning.startswith("This vllm is built for CUDA 13.0") and "forward compatibility" in warning
    for compat, severity in (0, "error"), (580, "note"):
        found = Found(Installed("x", "1"), {}, "13.0", Toolchain(compat_driver=compat))
        assert [each.severity for each in machine_findings(MACHINE, [], found, False)] == [severity]


@pytest.mark.parametrize(
    ("engine", "build", "missing", "said"),
    [
        ("vllm", "12.8", [], ""),
        ("vllm", "12.8", ["cc"], "refused: vllm compiles kernels as it starts, and lacks a C compiler."),
        ("sglang", "12.8", ["Python.h"], "refused: sglang compiles kernels as it starts, and lacks Python.h."),
        ("lmdeploy", "12.8", ["cc"], "lmdeploy lacks a C compiler"),
        ("vllm", "12.8", ["nvcc"], "vllm finds no nvcc, so it goes without DeepGEMM"),
        ("sglang", "12.8", ["nvcc"], ""),
        ("vllm", "cpu", ["nvcc"], ""),
        ("vllm", "cpu", ["cc", "c++"], "vllm lacks g++"),
        ("vllm", None, ["cc", "nvcc"], ""),
    ],
)
def test_a_missing_tool_is_named_where_the_engine_needs_it(engine, build, missing, said):
    assert judged(engine, build, missing).startswith(said) if said else not judged(engine, build, missing)


@pytest.fixture
def cuda_build(lab):
    """Makes the lab's folder an environment whose torch is built for CUDA."""
    program(lab.bin / "python", f'exec {sys.executable} "$@"')
    program(lab.path / "lib/python3.11/site-packages/torch/version.py", "cuda = '13.0'")
    program(lab.path / "include/Python.h")
    lab.environment |= {"CC": str(program(lab.bin / "cc")), "CPATH": str(lab.path / "include")}


def test_without_the_baselines_compiler_nothing_is_launched(lab, cuda_build):
    study = lab.study(baseline=f"CC=/absent/gcc vllm serve {lab.model}")
    assert "lacks a C compiler" in lab.autotune("run", study, code=1).stderr
    assert not lab.events()


@pytest.mark.slow
def test_the_result_says_that_the_fast_kernels_were_missing_and_exports_the_gpu_that_ran(lab, cuda_build):
    lab.gpus([{"used_gib": 40}, {}])
    lab.engine("vllm", log="\nWARNING DeepGEMM kernels are disabled: DeepGEMM JIT-compiles its kernels with nvcc")
    lab.environment["CUDA_HOME"] = str(lab.path / "absent")
    done = lab.autotune("run", lab.study(trials=1, slo="tpot_p95=200ms"), "--json")
    notes = " ".join(json.loads(done.stdout)["notes"])
    assert "finds no nvcc" in done.stderr and "finds no nvcc" in notes
    assert notes.count("vllm ran without its DeepGEMM kernels") == 1
    shell = lab.autotune("export", "study").stdout
    assert "CUDA_VISIBLE_DEVICES=1 " in shell and f"CUDA_HOME={lab.path}/absent" in shell
