"""Nothing lost and nothing left, however a study is cut off."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.standin.lab import until

pytestmark = pytest.mark.slow
STUCK = [{"when": {"flavour": "a"}, "fault": "stubborn", "start_s": 600}]


def first_trial(lab):
    return json.loads((lab.path / "runs/study/trials/0000.json").read_text())


def test_signals_to_the_driver_leave_no_engine_and_lose_no_trial(lab):
    lab.engine("vllm", rules=STUCK)
    study = lab.study(["a"])
    for round_, (number, code) in enumerate([(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]):
        driver = lab.start("run", study, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        until(lambda: len(lab.events()) == round_ + 2 and first_trial(lab)["state"] == "complete")  # noqa: B023
        if number == signal.SIGINT:
            kept = first_trial(lab)
            assert "already running" in lab.autotune("run", study, code=1).stderr
            os.killpg(driver.pid, number)  # As a terminal does.
        else:
            driver.send_signal(number)
        assert driver.wait(60) == code
        assert number == signal.SIGKILL or not lab.survivors()
        until(lambda: not lab.survivors(), 30)
    assert lab.json("show", "study")["verdict"] == "unfinished"

    lab.engine("vllm", rules=[{"when": {"flavour": "a"}, "speed": 0.5}])
    result = lab.json("run", study)
    assert [trial["number"] for trial in result["trials"]] == [0, 1]
    assert result["trials"][1]["state"] != "running"
    assert first_trial(lab) == kept


def test_sigterm_while_ray_starts_is_an_interruption_like_any_other(lab):
    driver = lab.start("run", lab.study(["a"]))
    until(lambda: any("raylet" in each.name() for each in psutil.Process(driver.pid).children()))
    driver.terminate()
    assert "the same command resumes" in lab.finish(driver, code=130).stderr


def test_a_killed_worker_takes_its_engine_along_and_the_trial_runs_again(lab):
    lab.engine("vllm", fault="stubborn", start_s=600)
    driver = lab.start("run", lab.study(trials=1), "--json")
    until(lab.events)
    lab.engine("vllm")
    (worker,) = [each for each in psutil.Process(driver.pid).children(recursive=True) if "ray::Worker" in each.name()]
    worker.kill()
    result = json.loads(lab.finish(driver).stdout)
    assert [trial["state"] for trial in result["trials"]] == ["complete"]
    assert len(lab.events()) == 2


def test_a_study_with_a_local_model_attempts_no_connection_beyond_loopback(lab):
    del lab.environment["HF_HUB_OFFLINE"]
    trace = lab.path / "trace"
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto,sendmsg",
        "-s",
        "0",
        "-o",
        str(trace),
    ]
    result = lab.json("run", lab.study(trials=1, slo="tpot_p95=200ms"), prefix=isolated + traced)
    assert result["trials"][0]["state"] == "complete"
    calls = re.findall(r'(\w+)\(\d+, .*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert ("connect", "127.0.0.1") in calls
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
