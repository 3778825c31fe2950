"""The real CPU vLLM, tuned in its image on a real control plane. The pods install autotune with pip."""

import json
import shutil
import subprocess
import sys

import pytest

from autotune.kube.parcel import requirements
from autotune.sizing.hub import download, locate
from tests.containers.journey import DEPLOYMENT, study_file
from tests.kube.node import Image, standin_nodes
from tests.kube.plane import control_plane
from tests.kube.team import Team
from tests.podman import private_podman
from tests.real.engines import HOME, MODEL, real_lab
from tests.standin.lab import until

pytestmark = pytest.mark.verify
IMAGE = "localhost/vllm-cpu:1"


def test_a_live_deployment_is_tuned_and_the_server_takes_its_changed_manifest(tmp_path):
    lab, engine, wheels = real_lab(tmp_path), (HOME / "vllm").resolve(), tmp_path / "wheels"
    model = shutil.copytree(download(locate(MODEL)), tmp_path / "smol")
    # The pods have no route out, so their index is a folder.
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "download", "--dest", wheels, *requirements()], check=True)
    (manifest := tmp_path / "deployment.yaml").write_text(DEPLOYMENT.format(image=IMAGE, model=model))
    with control_plane() as plane, private_podman() as podman, standin_nodes(plane, podman) as nodes:
        podman.base(IMAGE, [engine], [f"ENV PATH={engine}/bin:/usr/local/bin:/usr/bin"])
        # Read-only, so the study fails if it changes any of the engine's packages.
        folders = {"/wheels": wheels, engine: engine}
        nodes.images[IMAGE] = Image(IMAGE, folders, {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"})
        nodes.add("cpu", 0, {})
        team = Team(nodes, lab)
        team.kubectl("apply", "--filename", manifest)

        study = study_file(lab, space={"max-num-seqs": [1, 8]}, trials=2, budget="20m", probe_time="3s")
        where = ["--kube", "--namespace", team.name, "--kubeconfig", team.kubeconfig]
        running = lab.start("run", study, "--baseline", "k8s:deployment/chat", *where, "--json")
        result = json.loads(lab.finish(running, timeout_s=2000).stdout)
        print(result["gain"], result["seconds"], result["notes"])
        assert (result["verdict"], result["winner"]["flags"]["max-num-seqs"]) == ("better", 8), result["reason"]
        assert result["engine_versions"]["vllm"].endswith("+cpu")
        until(lambda: not team.leftovers(), 30)
        assert not nodes.errors

        lab.autotune("apply", "study", "--baseline", manifest)
        changed = team.kubectl(
            "apply", "--dry-run=server", "--validate=strict", "--output=json", "--filename", manifest
        )
        assert json.loads(changed)["spec"]["template"]["spec"]["containers"][0]["args"][1:3] == ["--max-num-seqs", "8"]
