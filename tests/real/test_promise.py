"""The demo's promise, against Poisson arrivals at its exported command on real vLLM."""

import json
import subprocess
import sys

import pytest

import autotune
from tests.real.engines import real_lab
from tests.real.test_vllm import check_report, exported
from tests.standin.lab import ROOT


@pytest.mark.verify
def test_the_demos_export_serves_its_promised_rate_within_the_limits(tmp_path):
    lab, study = real_lab(tmp_path), tmp_path / "runs/demo"
    lab.finish(lab.start("run", ROOT / "studies/demo.yaml"), timeout_s=1500)
    result = autotune.load(study)
    assert result.verdict == "better"
    assert result.changes.keys() <= {"max-num-seqs", "dtype"}, "nothing else can help requests this small"
    check_report(study / "report.html")
    with exported(lab, "demo", "yaml") as url:
        command = [sys.executable, ROOT / "benchmarks/promise.py", study, url]
        print(held := subprocess.check_output(command, env=lab.environment, text=True).splitlines()[-1])
    assert all(each["chance"] > 0.05 for each in json.loads(held)["limits"].values())
