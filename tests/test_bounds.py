"""An install with the lowest versions that pyproject.toml allows, and one with the newest."""

import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.standin.lab import ROOT

# Between them, these use every dependency, and run two studies through Ray.
TELLING = [
    "tests/cli",
    "tests/spec",
    "tests/sizing",
    "tests/engines/test_install.py",
    "tests/measure/test_workload.py",
    "tests/measure/test_telemetry.py",
    "tests/report/test_terminal.py",
    "tests/store/test_format.py",
    "tests/test_tune.py::test_a_faster_configuration_is_found_confirmed_exported_and_kept",
    "tests/test_interruptions.py::test_a_study_with_a_local_model_attempts_no_connection_beyond_loopback",
]
# No route leads out, whatever another release of Ray or of the hub's client may try.
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.verify
@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_the_bounds_hold(tmp_path, resolution):
    def uv(*arguments):
        subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True)

    python = tmp_path / "venv/bin/python"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", python, "--resolution", resolution, "--editable", f"{ROOT}[postgres]")
    uv("pip", "install", "--python", python, "pytest-timeout", "pytest-xdist", "hypothesis", "optuna-dashboard")
    subprocess.run([python, "-c", "import psycopg"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    tests = [python, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/t", "-m", "not verify and not real"]
    assert subprocess.run([*ISOLATED, *tests, *TELLING], cwd=ROOT, env=environment).returncode == 0
