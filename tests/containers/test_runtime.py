"""One container at a time under real Podman, without Ray."""

import dataclasses
import json
import os
import signal
import tempfile
from contextlib import contextmanager

import psutil
import pytest

from autotune.engines.launch import render
from autotune.errors import AutotuneError
from autotune.measure.client.prober import LaunchError
from autotune.measure.runtime.image import WantedImage, _pinned, make_ready
from autotune.measure.runtime.runtimes import Client, ContainerRuntime, Resources
from autotune.measure.runtime.server import Order, Server
from autotune.sizing.hardware import Gpu
from autotune.spec.deployed.record import Container, Mount
from tests.podman import BASE, STANDIN
from tests.standin.lab import until

slow = pytest.mark.slow
TOKEN = "hf_" + "x" * 30


def ready(lab, name=STANDIN, **wishes):
    return make_ready(WantedImage("vllm", name, **wishes), lab.environment, [])


@contextmanager
def served(lab, image, flags=None, live=False, **order):
    launch = dataclasses.replace(render("vllm", flags or {}, str(lab.model), None, image.found.installed), live=live)
    with tempfile.TemporaryFile() as log:
        server = Server(Order(launch, image.found.installed, lab.environment, 60, runtime=image.runtime, **order), log)
        try:
            yield server
        finally:
            server.stop()


def inside(podman, code):
    (container,) = podman.containers()
    return podman("exec", container, "python3", "-c", f"import os; print({code})")


@slow
def test_a_container_gets_what_the_engine_needs_and_nothing_else_of_the_host(lab, podman):
    lab.environment |= {"HF_TOKEN": TOKEN, "UNRELATED": "1", "VLLM_USE_V2": "1"}
    for folder in "theirs", "hub":
        (lab.path / folder).mkdir()
    (template := lab.path / 'odd, "name": 1.jinja').write_text("chat")
    (blob := lab.path / "blob").write_text("linked")
    (lab.model / "extra.json").symlink_to(blob)
    mounts = [Mount(source=str(lab.path / "theirs"), target="/data"), Mount(source="/no/such", target="/gone")]
    limits = ["nofile=4000", "nproc=4000"]
    image = ready(lab, settings=Container(shm_bytes=2**27, mounts=mounts, ulimits=limits, workdir="/data"))
    assert (image.found.installed.version, image.found.flags["enforce-eager"].switch) == ("0.35.0", True)
    assert image.notes == ["The mount at /gone is left out: /no/such is no file or folder here."]

    core, private = max(os.sched_getaffinity(0)), {"DB_PASS": "two\nlines", "LD_LIBRARY_PATH": "/data"}
    order = {"cores": (core,), "private": private, "hub_cache": str(lab.path / "hub")}
    with served(lab, image, {"flavour": str(template)}, **order) as server:
        assert server.wait_until_ready()[0].url.startswith("http://127.0.0.1:")
        environment = podman.events()[0]["environment"]
        assert environment.items() >= (private | {"HF_TOKEN": TOKEN, "VLLM_USE_V2": "1"}).items()
        assert (environment["HF_HUB_CACHE"], environment.get("UNRELATED")) == (str(lab.path / "hub"), None)
        assert [member.cpu_affinity() for member in server.process.members()] == [[core]] * 2
        files = f"open({str(template)!r}).read(), open('{lab.model}/extra.json').read()"
        assert inside(podman, files) == "chat linked"
        assert (
            inside(podman, f"os.access('{lab.model}', os.W_OK), os.getcwd(), os.sysconf('SC_OPEN_MAX')")
            == "False /data 4000"
        )
        assert inside(podman, "os.statvfs('/dev/shm').f_blocks * os.statvfs('/dev/shm').f_bsize") == str(2**27)
        inside(podman, "open('/root/.cache/kernel', 'w').write('compiled')")
        (described,) = json.loads(podman("inspect", *podman.containers()))
        assert not (described["HostConfig"]["Privileged"] or described["HostConfig"]["PortBindings"])
        command = " ".join(described["Config"]["CreateCommand"])
        assert "HF_TOKEN" in command
        assert TOKEN not in command and private["DB_PASS"] not in command
    assert not podman.containers()
    with served(lab, image) as server:
        server.wait_until_ready()
        assert inside(podman, "open('/root/.cache/kernel').read()") == "compiled"


@slow
def test_the_scheduler_plugin_and_its_dials_reach_a_user_that_is_not_root(lab, podman):
    name = podman.standin("localhost/plain-user:1", BASE, lines="ENV PYTHONPATH=/its/own VLLM_PORT=1\nUSER 1234")
    podman.shared.chmod(0o777)
    image = ready(lab, name, settings=Container(workdir="/on/a/claim"))
    assert "/on/a/claim is left out" in image.notes[0]
    assert "compiles anew" in image.notes[1]
    with served(lab, image, live=True) as server:
        server.wait_until_ready()
        environment = podman.events()[0]["environment"]
        plugin, own = environment["PYTHONPATH"].split(":")
        assert (inside(podman, f"os.listdir('{plugin}').count('autotune_scheduler.py')"), own) == ("1", "/its/own")
        assert "VLLM_PORT" not in environment
        server.dials.turn({"max-num-seqs": 2}, None)
        limits = environment["AUTOTUNE_LIMITS"]
        inside(podman, f"open('{limits}.7', 'w').write(open('{limits}').read())")
        assert server.dials.hold()


@slow
def test_a_death_is_explained_and_a_killed_guard_leaves_no_container(lab, podman):
    image = ready(lab)
    podman.script(fault="segfault")
    with served(lab, image) as server, pytest.raises(LaunchError) as failure:
        server.wait_until_ready()
    assert "SIGKILL" in failure.value.finding.evidence

    podman.script(fault="stubborn")
    with served(lab, image) as server:
        server.wait_until_ready()
        psutil.Process(int(server.process._guard)).send_signal(signal.SIGKILL)
        until(lambda: not podman.containers(), 30)


@slow
def test_an_image_is_pulled_and_pinned_and_the_pin_outlasts_its_tag(lab, podman):
    made = podman.standin("localhost/pushed:1", BASE, lines='ENTRYPOINT ["/setup.sh"]')
    with podman.registry(made) as (address, digest):
        podman.trust(address)
        podman("rmi", made)
        first = ready(lab, name := f"{address}/engine:v1")
        pin = first.found.installed.image
        assert pin.pinned == f"{name}@{digest}"
        assert "/setup.sh" in first.notes[0]

        podman("rmi", name)
        podman("tag", STANDIN, name)  # As on another node, where the tag means something else.
        assert ready(lab, name, pin=pin).runtime.image_id == first.runtime.image_id
        with pytest.raises(AutotuneError, match=r"podman cannot get the image \S+/absent:1"):
            ready(lab, f"{address}/absent:1")
    with pytest.raises(AutotuneError, match="has no command vllm"):
        ready(lab, BASE)


@slow
def test_a_night_follows_a_tag_that_has_moved_and_says_when_it_cannot(lab, podman):
    made = podman.standin("localhost/moved:1", BASE, lines="ENV MOVED=1")
    with podman.registry(made) as (address, digest):
        podman.trust(address)
        podman("rmi", made)
        podman("tag", STANDIN, name := f"{address}/engine:latest")
        stale, fresh = (ready(lab, name, pull=pull).found.installed.image for pull in (False, True))
    assert stale.pinned != fresh.pinned == f"{name}@{digest}"
    assert ready(lab, name).found.installed.image == stale, "the machine's own tag has not moved"
    assert ready(lab, name, pin=fresh).runtime.image_id in fresh.id
    assert "could not be pulled anew" in ready(lab, name, pull=True).notes[0]
    assert not ready(lab, STANDIN, pull=True).notes


def test_without_a_runtime_the_error_says_so():
    with pytest.raises(AutotuneError, match="needs docker or podman"):
        make_ready(WantedImage("vllm", "x"), {"PATH": "/nowhere"}, [])


@pytest.mark.parametrize(
    ("name", "known", "pinned"),
    [
        ("vllm/vllm-openai:v1", ["mirror/other@sha256:0", "vllm/vllm-openai@sha256:1"], "vllm/vllm-openai:v1@sha256:1"),
        ("vllm/vllm-openai", ["hub.example/vllm/vllm-openai@sha256:1"], "hub.example/vllm/vllm-openai@sha256:1"),
        ("hub.example/a/b:v1", ["a/b@sha256:1"], "a/b:v1@sha256:1"),
        ("host:5000/b", ["host:5000/b@sha256:1"], "host:5000/b@sha256:1"),
        ("a/b@sha256:2", ["a/b@sha256:1", "a/b@sha256:2"], "a/b@sha256:2"),
        ("built-here:1", [], "sha256:abc"),
    ],
)
def test_the_pin_is_the_digest_of_the_named_repository(name, known, pinned):
    assert _pinned(name, {"Id": "sha256:abc", "RepoDigests": known}).pinned == pinned


def test_docker_is_given_its_gpus_and_its_own_variables_stay_its_own():
    runtime = ContainerRuntime(Client("docker", False, {}), "sha256:abc", {"NVIDIA_VISIBLE_DEVICES": "all"})
    gpus = [Gpu(index, "H100", 80, 9, cuda_name=str(index), uuid=f"GPU-{index}") for index in (2, 3)]
    environment = runtime.inherited({"HF_TOKEN": TOKEN}) | {"CUDA_VISIBLE_DEVICES": "2,3", "DOCKER_HOST": "x"}
    options, by_reference = runtime.options(["vllm"], environment, Resources(gpus))
    assert {'--gpus="device=GPU-2,GPU-3"', "--env=HF_TOKEN", "--env=DOCKER_HOST=x", "--network=host"} <= set(options)
    assert by_reference == {"HF_TOKEN": TOKEN}
    assert runtime.options(["vllm"], environment, Resources())[1]["NVIDIA_VISIBLE_DEVICES"] == "void"
