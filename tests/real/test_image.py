"""The real CPU vLLM in an image, under real Podman."""

import shutil

import pytest

from autotune.sizing.hub import download, locate
from tests.containers.journey import build_the_dockerfile_and_run_a_study, tune_patch_and_serve
from tests.podman import private_podman
from tests.real.engines import HOME, MODEL, real_lab

pytestmark = pytest.mark.verify
IMAGE = "localhost/vllm-cpu:1"


@pytest.fixture(scope="module")
def podman():
    with private_podman() as podman:
        engine = (HOME / "vllm").resolve()
        podman.base(IMAGE, [engine], [f"ENV PATH={engine}/bin:/usr/local/bin:/usr/bin", 'ENTRYPOINT ["vllm", "serve"]'])
        yield podman


@pytest.fixture
def lab(tmp_path, podman):
    lab = real_lab(tmp_path)
    lab.environment |= podman.environment
    lab.model = shutil.copytree(download(locate(MODEL)), tmp_path / "smol")
    return lab


def test_a_deployment_is_tuned_in_its_image_and_its_patch_and_docker_export_serve(lab, podman):
    result = tune_patch_and_serve(lab, podman, IMAGE, lab.model, budget="20m", probe_time="4s")
    print(result["gain"], result["seconds"], result["notes"])
    assert result["engine_versions"]["vllm"].endswith("+cpu")
    assert all("--scheduler-cls" in trial["command"] for trial in result["trials"]), "our plugin loads in a container"


def test_the_dockerfile_builds_on_it_and_runs_a_study(lab, podman):
    build_the_dockerfile_and_run_a_study(lab, podman, IMAGE, lab.model, budget="8m", probe_time="3s")
