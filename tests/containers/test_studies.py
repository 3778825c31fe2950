"""Whole studies of the stand-in's image under real Podman."""

import os
import signal
import subprocess

import psutil
import pytest

from autotune.engines.help import Flag
from autotune.engines.locate import Found
from autotune.errors import InputError
from autotune.records import Installed
from autotune.search.domain import Domain
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths
from autotune.spec.study import StudySpec
from autotune.study.prepare.images import wanted_images, with_rivals
from autotune.study.prepare.request import Request
from tests.containers.journey import tune_patch_and_serve
from tests.podman import BASE, STANDIN, with_declared_gpus
from tests.standin.lab import CONFIG, until

slow = pytest.mark.slow


@slow
def test_a_deployment_is_tuned_in_its_image_and_its_patch_and_docker_export_serve(lab, podman):
    tune_patch_and_serve(lab, podman, STANDIN, lab.model, budget="5m", probe_time="0.5s")
    assert [event["flags"]["max-num-seqs"] for event in podman.events()[-2:]] == ["8", "8"]


@slow
def test_two_images_compete_on_their_own_gpus_and_the_winners_digest_is_exported(lab, podman):
    podman.script("newer", version="0.36.0", speed=3)
    newer = podman.standin("localhost/standin:2", BASE, script="newer")
    lab.gpus(2)
    study = lab.study(image=[STANDIN, newer, BASE], runtime="podman", objective="latency", concurrency=4, slo=None)
    result = lab.json("run", study, prefix=(gpus := with_declared_gpus(lab.path / "cdi", 2)))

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
    assert "--image" not in result["winner"]["command"]
    assert f"{newer}@{digest}" in lab.autotune("show", "study").stdout.replace("\n", "")

    podman("tag", STANDIN, newer)
    assert lab.json("run", study, prefix=gpus)["images"] == result["images"], "a study keeps to its digests"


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


def test_what_another_image_lacks_is_never_launched_on_it():
    def found(*names):
        return Found(Installed("vllm", "0.36.0"), dict.fromkeys(names, Flag(None)), None)

    spec = StudySpec(model="m", baseline="vllm serve m --max-model-len 512 --swap-space 4")
    (space,) = Request.of(spec).spaces(read_model(CONFIG), card_of_type("H100"), 1, 512, {"vllm": "0.35.0"}, {})
    named = space.flags_of(space.config({}))
    rivals, notes = {"a:2": found(*named), "a:3": found(*named.keys() - {"swap-space"})}, []
    space = with_rivals(space, rivals, notes)
    assert space.knobs["image"].values == [None, "a:2"]
    assert [note.partition(". ")[0] for note in notes] == [
        "--image a:3 is not tried: its vllm has no flag --swap-space"
    ]

    domain = Domain([space], Lengths(100, 100), [1], image_flags={"a:2": rivals["a:2"].flags})
    ways = [{"image": "a:2"}, {"kv-cache-dtype": "fp8"}, {"image": "a:2", "kv-cache-dtype": "fp8"}]
    reasons = [domain.candidate(space.config(way)).ruled_out for way in ways]
    assert reasons[:2] == [None, None]
    assert reasons[2].startswith("a:2 has no flag --kv-cache-dtype")


def wanted(own=None, **settings):
    baseline = {"baseline": f"docker run --entrypoint vllm {own} serve m"} if own else {}
    request = Request.of(StudySpec(model="m", **baseline, **settings))
    images, notes = wanted_images(request, {})
    return [f"{image.engine}={image.name}" for image in images], notes


def test_the_baselines_image_comes_first_unless_another_takes_its_place():
    assert wanted("a:1") == (["vllm=a:1"], [])
    assert wanted("a:1", image=["a:2", "a:1", "a:2"]) == (["vllm=a:1", "vllm=a:2"], [])
    assert wanted(engine="vllm,sglang", image={"SGLang": ["s:1", "s:2"]}) == (["sglang=s:1", "sglang=s:2"], [])
    images, (note,) = wanted("a:1", image="a:2")
    assert images == ["vllm=a:2"]
    assert "not its own a:1" in note


def test_runtime_host_runs_the_baselines_command_without_its_image():
    note = "Trials use the installed vllm. The result assumes that it matches the image a:1."
    assert wanted("a:1", runtime="host") == ([], [note])
    assert wanted(runtime="host") == ([], [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "--privileged"}, "not an image's name"),
        ({"image": ""}, "not an image's name"),
        ({"image": "a", "engine": "vllm,sglang"}, "say which engine"),
        ({"image": "sglang=a"}, "not in this study"),
        ({"image": ["vllm=a", "sglang=a"], "engine": "vllm,sglang"}, "two engines"),
        ({"runtime": "podman"}, "no image to run"),
        ({"runtime": "host", "image": "a"}, "runs no image"),
    ],
)
def test_a_mistaken_image_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        wanted(**settings)
