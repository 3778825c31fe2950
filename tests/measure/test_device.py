from pathlib import Path

import pytest

from autotune.errors import AutotuneError
from autotune.measure.runtime.device import DeviceSpeed, measure_device
from autotune.sizing.hardware import Gpu

ENGINE_PYTHON = Path(__file__).parents[2] / ".engines/vllm/bin/python"


def stand_in(folder, script):
    python = folder / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    return python


def test_it_sees_only_the_gpu_that_it_times_and_reads_the_last_line(tmp_path):
    python = stand_in(tmp_path, 'echo banner; echo "{\\"bandwidth_gb_s\\": $CUDA_VISIBLE_DEVICES, \\"tflops\\": 2}"')
    assert measure_device(python, Gpu(3, "H100", 79, 9.0, cuda_name="3")) == DeviceSpeed(3, 2)


@pytest.mark.parametrize(
    ("script", "reason"),
    [("echo 'OSError: no torch\nhint' >&2; exit 1", "no torch"), ("exit 9", "status 9"), ("exec sleep 9", "over 0.5")],
)
def test_a_failure_gives_its_reason(tmp_path, script, reason):
    with pytest.raises(AutotuneError, match=reason):
        measure_device(stand_in(tmp_path, script), None, timeout_s=0.5)


@pytest.mark.real
def test_the_script_runs_on_the_engines_torch(tmp_path):
    """On a clock at which each round takes a second, a speed is the work of one round."""
    clock = "import itertools, runpy, sys, time, torch; time.perf_counter = itertools.count().__next__"
    run = 'sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name="__main__")'
    python = stand_in(tmp_path, f"""exec {ENGINE_PYTHON} "$1" -c '{clock}; {run}' "$2" "$3" """)
    read_and_written, multiplied_and_added = 2 * 2**28, 2 * 1024**3
    assert measure_device(python, None) == DeviceSpeed(read_and_written / 1e9, multiplied_and_added / 1e12)
