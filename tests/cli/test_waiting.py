"""A user is never left in the dark: before a study, while it waits, and when the terminal closes."""

import json
import os
import pty
import sys

import pytest

from autotune.errors import InputError
from tests.cli.test_main import invoke
from tests.standin.lab import SMALL, until


def test_a_silent_wait_is_broken_by_lines_that_say_what_it_follows(lab):
    quick = "from autotune.cli import log, main; log.SILENCE_S = 0.05; main.main()"
    lab.command = [sys.executable, "-c", quick]
    lab.engine("vllm", start_s=600)
    process = lab.start("bench", "--command", f"vllm serve {lab.model}", *SMALL)
    assert "after the command began" in next(line for line in process.stderr if "Still working" in line)
    assert "Your command" in next(line for line in process.stderr if "Still working" in line and '"' in line)
    process.terminate()
    lab.finish(process, code=130)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["bench", pytest.param("run", marks=pytest.mark.slow)])
def test_closing_the_terminal_is_an_interruption(lab, command):
    lab.engine("vllm", start_s=600)
    arguments = [lab.study()] if command == "run" else ["--command", f"vllm serve {lab.model}", *SMALL]
    window, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = lab.start(command, *arguments, prefix=["setsid", "--ctty"], start_new_session=False, **streams)
    os.close(terminal)
    os.set_blocking(window, False)
    with os.fdopen(window, "rb", buffering=0) as screen:
        until(lambda: (screen.read(), lab.events())[1])
    assert process.wait(120) == 130


def test_a_dry_run_shows_the_study_and_leaves_nothing(lab, monkeypatch):
    lab.enter(monkeypatch)
    lab.gpus(2)
    lab.engine("vllm", version="0.33.0")
    baseline = f"MY_LOGIN=hunter2 vllm serve {lab.model} --max-num-seqs 1"
    study = lab.study(["a", "b"], baseline=baseline, budget="2m")
    said = invoke("run", study, "--dry-run").stdout
    for part in "2 x H100", "vllm 0.33.0", "32 tokens in", "tpot_p95=20ms", "--max-num-seqs 1", "flavour=a":
        assert part in said
    assert "A budget of 2m may end the study before it has an answer. Raise it to" in said
    assert "hunter2" not in said
    with pytest.raises(InputError, match="2 are free"):
        invoke("run", study, "--dry-run", "--gpus", 4)
    assert not lab.events() and not (lab.path / "runs").exists()


def test_a_dry_night_shares_out_its_budget_and_pulls_no_image(lab, monkeypatch):
    lab.enter(monkeypatch)
    job = {"model": str(lab.model), "image": "vllm/vllm-openai:v0.34.0"}
    jobs = [job | {"name": "long", "trials": 40}, job | {"name": "short", "budget": "20m"}]
    (lab.path / "nightly.yaml").write_text(json.dumps({"budget": "2h", "jobs": jobs}))
    long, short = json.loads(invoke("nightly", "nightly.yaml", "--dry-run", "--json").stdout)["jobs"].values()
    assert (long["budget_s"], short["budget_s"], long["engines"]) == (3600, 1200, {"vllm": "0.34.0"})
    assert long["expected_s"] > 4 * short["expected_s"]
    assert "pulls no image" in long["notes"][-1] and not (lab.path / "nightly").exists()
