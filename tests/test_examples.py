"""The examples in deploy/, checked by the tools that exist without a cluster."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.kube.plane import BIN
from tests.standin.lab import ROOT
from tests.store.test_migrations import copied

pytestmark = pytest.mark.slow
DEPLOY = ROOT / "deploy"
ACTIONLINT = shutil.which("actionlint", path=f"{BIN}:{os.environ['PATH']}")


def test_the_systemd_units_verify():
    done = subprocess.run(
        ["systemd-analyze", "verify", *DEPLOY.glob("autotune-nightly.*")], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "autotune" not in done.stderr


@pytest.mark.skipif(not ACTIONLINT, reason="`make engines` installs actionlint")
def test_actionlint_accepts_the_workflow():
    assert subprocess.run([ACTIONLINT, DEPLOY / "github-nightly.yaml"]).returncode == 0


def test_the_workflow_opens_one_pull_request_with_the_change_and_the_summary(tmp_path):
    repository, tools = tmp_path / "repository", tmp_path / "bin"
    copied("99ae378/manifest", repository / "nightly/chat/nights/first", tmp_path)
    deployed = (ROOT / "tests/store/99ae378/deployment.yaml").read_text().replace("/srv/example", str(tmp_path))
    (repository / "chat.yaml").write_text(deployed)
    (tmp_path / "night.json").write_text('{"jobs": [{"study": "first", "champion": "first"}]}')
    tools.mkdir()
    stand_ins = {
        "gh": f'cd {tmp_path}; touch asked; if [ "$2" = list ]; then cat asked; else echo "$2" >> asked; fi',
        "autotune": f'PYTHONPATH={ROOT} exec {sys.executable} -m autotune "$@"',
    }
    for name, script in stand_ins.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "HOME": str(tmp_path), "RUNNER_TEMP": str(tmp_path)}
    environment |= {"JOB": "chat", "MANIFEST": "chat.yaml"}

    def bash(script):
        return subprocess.check_output(
            ["bash", "-eo", "pipefail", "-c", script], cwd=repository, env=environment
        ).decode()

    bash("git init -q --bare ../origin; git init -q -b main; git remote add origin ../origin; git add chat.yaml")
    bash("git -c user.name=test -c user.email=test@example.invalid commit -qm First")
    step = yaml.safe_load((DEPLOY / "github-nightly.yaml").read_text())["jobs"]["tune"]["steps"][-1]["run"]
    bash(step)
    body = (tmp_path / "body.md").read_text()
    assert "Changed" in body and "95% interval" in body and "| Launch |" not in body
    assert bash("git -C ../origin show --name-only --format= autotune/chat") == "chat.yaml\n"
    assert "--flavour" in bash("git -C ../origin show autotune/chat:chat.yaml")

    bash(f"git switch -q main; {step}")
    bash(f"git switch -q main; git merge -q autotune/chat; {step}")
    assert (tmp_path / "asked").read_text().split() == ["create", "edit"], "and nothing once it is merged"
