"""The examples in deploy/, checked by the tools that exist without a cluster."""

import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.standin.lab import ROOT

pytestmark = pytest.mark.slow
DEPLOY = ROOT / "deploy"


def test_the_systemd_units_verify():
    done = subprocess.run(
        ["systemd-analyze", "verify", *DEPLOY.glob("autotune-nightly.*")], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "autotune" not in done.stderr


def test_the_kubernetes_examples_fit_the_schema():
    cluster, config = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]} for group in groups]
    for resource in [yaml.safe_load((DEPLOY / "cronjob.yaml").read_text()), config, *pods]:
        assert kubernetes_validate.validate(resource, "1.33", strict=True)
    job = yaml.safe_load((DEPLOY / "cronjob.yaml").read_text())["spec"]["jobTemplate"]["spec"]["template"]
    assert [pod["spec"]["enableServiceLinks"] for pod in (job, *pods)] == [False] * 3
