"""Whole studies of the stand-in's image under real Podman."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from autotune.errors import InputError
from autotune.spec.deployed.record import Deployed
from autotune.spec.study import StudySpec
from autotune.study.images import wanted_images
from autotune.study.request import Request
from tests.podman import BASE, STANDIN, with_declared_gpus
from tests.standin.lab import until

slow = pytest.mark.slow


@slow
def test_two_images_compete_on_their_own_gpus_and_the_winners_digest_is_exported(lab, podman):
    podman.script("newer", version="0.36.0", speed=3)
    newer = podman.standin("localhost/standin:2", BASE, script="newer")
    lab.gpus(2)
    study = lab.study(image=[STANDIN, newer, BASE], runtime="podman", objective="latency", concurrency=4, slo=None)
    result = lab.json("run", study, prefix=with_declared_gpus(lab.path / "cdi", 2))

    digest = podman("image", "inspect", "--format", "{{.Digest}}", newer)
    assert (result["verdict"], result["winner"]["image"]) == ("better", f"{newer}@{digest}")
    assert result["baseline"]["image"] == result["images"][STANDIN] != result["winner"]["image"]
    assert result["trials"][1]["quality"]["passed"], "another image computes otherwise, so it is checked"
    assert any(note.startswith(f"--image {newer} (vllm 0.36.0) scored") for note in result["notes"])
    assert any(note.startswith(f"--image {BASE} is not tried") for note in result["notes"])
    given = {" ".join(name for name in event["environment"] if name.startswith("GPU_")) for event in podman.events()}
    assert given == {"GPU_0", "GPU_1"}
    for kind in "docker", "compose", "k8s", "json":
        exported = lab.autotune("export", "study", "--format", kind).stdout
        assert f"{newer}@{digest}" in exported and "0.36.0" in exported
        assert "--image" not in json.dumps(result["winner"]["command"])


@slow
def test_no_container_of_ours_outlives_ctrl_c_or_a_sigkill_and_anothers_is_left_alone(lab, podman):
    anothers = podman("run", "--detach", "--pull=never", "--entrypoint=sleep", STANDIN, "600")
    podman.script(fault="stubborn", start_s=600)
    study = lab.study(image=STANDIN, runtime="podman", gpus=0, trials=1, slo="tpot_p95=500ms")

    def launched(count):
        until(lambda: len(podman.events()) == count)
        (ours,) = set(podman.containers()) - {anothers}
        return ours

    driver = lab.start("run", study)
    launched(1)
    os.killpg(driver.pid, signal.SIGINT)  # As a terminal does.
    lab.finish(driver, code=130)
    assert podman.containers() == [anothers]

    driver = lab.start("run", study, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    first = launched(2)
    (worker,) = [each for each in psutil.Process(driver.pid).children(recursive=True) if "ray::Worker" in each.name()]
    worker.kill()
    until(lambda: first not in podman.containers(), 30)
    launched(3)
    driver.kill()
    driver.wait()
    until(lambda: podman.containers() == [anothers], 30)
    podman("rm", "--force", "--time=0", anothers)


def wanted(own=None, **settings):
    deployed = own and Deployed(engine="vllm", command="vllm serve m", image=own)
    request = Request.of(StudySpec(model="m", **settings))
    object.__setattr__(request, "spec", request.spec.model_copy(update={"deployed": deployed}))
    images, notes = wanted_images(request, {})
    return [f"{image.engine}={image.name}" for image in images], notes


def test_the_baselines_image_comes_first_unless_another_takes_its_place():
    assert wanted("a:1") == (["vllm=a:1"], [])
    assert wanted("a:1", image=["a:2", "a:1", "a:2"]) == (["vllm=a:1", "vllm=a:2"], [])
    assert wanted(engine="vllm,sglang", image={"SGLang": ["s:1", "s:2"]}) == (["sglang=s:1", "sglang=s:2"], [])
    images, (note,) = wanted("a:1", image="a:2")
    assert images == ["vllm=a:2"]
    assert "not its own a:1" in note


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "--privileged"}, "not an image's name"),
        ({"image": ""}, "not an image's name"),
        ({"image": "a", "engine": "vllm,sglang"}, "say which engine"),
        ({"image": "sglang=a"}, "not in this study"),
        ({"image": ["vllm=a", "sglang=a"], "engine": "vllm,sglang"}, "two engines"),
        ({"runtime": "podman"}, "no image to run"),
    ],
)
def test_a_mistaken_image_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        wanted(**settings)
