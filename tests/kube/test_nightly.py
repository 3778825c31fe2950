"""deploy/cronjob.yaml as it is shipped, by the steps at its head."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.kube.node import Image
from tests.kube.team import PACKAGES
from tests.podman import BASE
from tests.standin.lab import ROOT, until

pytestmark = pytest.mark.slow


def python_image(folder):
    """It has autotune's dependencies already, since the pod has no index. It does not have autotune."""
    folder.mkdir()
    for each in PACKAGES.iterdir():
        if "autotune" not in each.name:
            (folder / each.name).symlink_to(Path("/packages", each.name))
    own = Path(sysconfig.get_path("stdlib"), "site-packages")
    return Image(BASE, {"/packages": PACKAGES, own: folder}, {"PIP_NO_INDEX": "1"})


def test_the_cronjob_tunes_the_deployed_object_and_keeps_its_history(team):
    team.node(1)
    team.nodes.add(f"{team.name}-cpu", 0, {})
    team.deploy()
    team.nodes.images["python:3.12-slim"] = python_image(team.lab.path / "packages")
    files = team.lab.path / "nightly-files"
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--no-create-gitignore", "-o", files, ROOT],
        check=True,
    )
    (files / "nightly.yaml").write_text(json.dumps({"jobs": [team.study(name="chat", trials=1)]}))
    team.kubectl("create", "configmap", "autotune-nightly", "--from-file", files)
    team.kubectl("apply", "--filename", ROOT / "deploy/cronjob.yaml")
    team.kubectl("patch", "cronjob", "autotune-nightly", '--patch={"spec": {"suspend": true}}')  # It may be 01:00.

    team.kubectl("create", "job", "tonight", "--from=cronjob/autotune-nightly")
    ended = until(lambda: team.plane("GET", f"{team.path('jobs')}/tonight")["status"].get("conditions"), 400)
    assert {condition["reason"] for condition in ended} == {"CompletionsReached"}
    kept = team.nodes.volume_of(team.name, "autotune-nightly") / "nightly"
    (night,) = json.loads((kept / "chat/history.json").read_text())
    assert (night["status"], night["champion"]) == ("first_champion", night["study"])
    assert "--max-model-len 2048" in "".join(file.read_text() for file in (kept / "chat/champion").glob("*.sh"))
    assert "chat" in (kept / "summary.md").read_text()
