"""NVML and the device probe on a real GPU. The engine is the stand-in, with a worker that really uses the GPU."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.measure.client.prober import LaunchError
from autotune.measure.runtime.server import wait_for_memory
from autotune.sizing.hardware import read_gpus, survey
from tests.standin.lab import until

pytestmark = pytest.mark.gpu

TORCH = os.environ.get("TORCH_PYTHON", sys.executable)
WORK = """
import sys, time, torch
held = torch.ones(2**30, device="cuda")  # 4 GiB
matrix = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
print("working", flush=True)
while True:
    for _ in range(50):
        matrix @ matrix
    torch.cuda.synchronize()
    time.sleep(float(sys.argv[1]))
"""


def worker(pause_s=0):
    return [TORCH, "-c", WORK, str(pause_s)]


def smi(*fields):
    query = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).strip().split(", ")


@contextmanager
def working():
    with subprocess.Popen(worker(), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def gpu(monkeypatch, lab):
    """The first GPU, through the real NVML."""
    first = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0"}
    for name, value in first.items():
        monkeypatch.setenv(name, value)
    lab.environment |= first | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    (gpu,) = survey().gpus
    assert not gpu.busy
    yield gpu
    wait_for_memory((gpu,))


def test_the_survey_agrees_with_nvidia_smi_and_with_cuda(gpu):
    machine = survey()
    name, driver, capability, uuid = smi("name", "driver_version", "compute_cap", "uuid")
    total = subprocess.check_output([TORCH, "-c", "import torch; print(torch.cuda.mem_get_info()[1])"])
    print(machine, machine.card(gpu), f"CUDA sees {int(total) / 2**30:.3f} GiB", sep="\n")
    assert (gpu.name, machine.driver, gpu.capability) == (name, driver, float(capability))
    assert gpu.memory_gib == pytest.approx(int(total) / 2**30, abs=0.02)
    assert [each.index for each in survey({"CUDA_VISIBLE_DEVICES": uuid[:12]}).gpus] == [0]
    with pytest.raises(AutotuneError, match="names none"):
        survey({"CUDA_VISIBLE_DEVICES": "99"})


def test_work_on_the_gpu_shows_in_its_readings_until_it_ends(gpu, lab):
    (idle,) = read_gpus([0])
    with working():
        until(lambda: read_gpus([0])[0].busy > 0.9 and read_gpus([0])[0].power_w > 2 * idle.power_w, 20)
        (loaded,), (used_mib,) = read_gpus([0]), smi("memory.used")
        print(idle, loaded, sep="\n")
        assert loaded.used_gib == pytest.approx(int(used_mib) / 1024, abs=0.01)
        assert loaded.used_gib > idle.used_gib + 4
        assert len(loaded.pids) == len(idle.pids) + 1
        assert "gpu_busy" in [finding["cause"] for finding in lab.json("doctor")["findings"]]
        with pytest.raises(LaunchError):
            wait_for_memory((gpu,), timeout_s=0.5)
        print(lab.autotune("run", lab.study(), code=1).stderr)
        assert not lab.events()


def test_the_doctor_times_the_gpu_through_the_engines_torch(lab):
    (python := Path(lab.bin, "python")).write_text(f'#!/bin/sh\nexec "{TORCH}" "$@"\n')
    python.chmod(0o755)
    findings = lab.json("doctor")["findings"]
    print(*findings, sep="\n")
    assert [finding["cause"] for finding in findings if "device" in finding["cause"]] == ["device_speed"]
    assert {finding["severity"] for finding in findings} == {"note"}


def test_a_study_finds_the_configuration_that_draws_less_power(lab):
    lab.engine("vllm", worker=worker(), rules=[{"when": {"flavour": "frugal"}, "worker": worker(pause_s=0.1)}])
    result = lab.json("run", lab.study(["frugal"], objective="energy", probe_time="2s"))
    print(lab.autotune("show", "study").stdout)
    assert (result["verdict"], result["winner"]["knobs"]["flavour"]) == ("better", "frugal")
    print(telemetry := result["trials"][0]["best"]["telemetry"])
    assert telemetry["memory_used_gib"] > 4
    assert not telemetry.get("other_processes")
    with working():
        time.sleep(3)
        (steady_w,) = smi("power.draw")
    print(f"nvidia-smi: {steady_w} W")
    assert telemetry["power_w"] == pytest.approx(float(steady_w), rel=0.05)


def test_killing_the_driver_frees_the_gpu(gpu, lab):
    lab.engine("vllm", worker=worker())
    driver = lab.start("run", lab.study(probe_time="30s"))
    until(lab.events)
    assert read_gpus([0])[0].used_gib > gpu.used_gib + 4
    driver.kill()
    assert driver.wait() == -signal.SIGKILL
    wait_for_memory((gpu,), timeout_s=15)
