"""A real Ray cluster of two nodes, each in a network namespace with no route out. Needs root."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.podman import STANDIN, private_podman
from tests.standin.lab import is_running, until

pytestmark = pytest.mark.slow
ADDRESSES = "10.231.0.1", "10.231.0.2"
HEAD = f"{ADDRESSES[0]}:6379"
TOKEN = "a-token-for-this-test-only"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def kill_all_in(namespace):
    """Only this test's processes live in the namespaces that it made."""
    while pids := [pid for pid in map(int, ip("netns", "pids", namespace).split()) if is_running(pid)]:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def inside(namespace):
    """Unlike `ip netns exec`, this leaves /sys as it is, where a container runtime finds its cgroups."""
    return ["nsenter", f"--net=/run/netns/{namespace}"]


@pytest.fixture
def nodes(lab):
    with cluster(lab) as names:
        yield names


@contextmanager
def cluster(lab, variables=({}, {})):
    names = [f"autotune-{os.getpid()}-{index}" for index in range(2)]
    lab.environment |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # As clusters that are shared with training often have it.
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks cloud metadata addresses.
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
            head = ["--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={home}"]
            for name, address, role, own in zip(
                names, ADDRESSES, (head, [f"--address={HEAD}"]), variables, strict=True
            ):
                ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
                for link in "lo", "wire":
                    ip("-n", name, "link", "set", link, "up")
                assert "default" not in ip("-n", name, "route")
                ray = [Path(sys.executable).with_name("ray"), "start", *role, f"--node-ip-address={address}"]
                sizes = ["--num-cpus=1", "--num-gpus=1", "--object-store-memory=100000000"]
                environment = lab.environment | own | {"HOME": home, "NODE": address}
                subprocess.run([*inside(name), *ray, *sizes], env=environment, check=True, stdout=subprocess.DEVNULL)
            yield names
        finally:
            for name in names:
                with suppress(subprocess.CalledProcessError):
                    kill_all_in(name)
                    ip("netns", "delete", name)


def test_a_study_finishes_when_a_node_is_killed_mid_trial(lab, nodes):
    on_head = inside(nodes[0])
    lab.engine("vllm", start_s=2, rules=[{"when": {"flavour": name}, "speed": 0.5} for name in "ab"])
    arguments = ["run", lab.study("ab", sampler="grid", slo="tpot_p95=100ms"), "--ray-address", HEAD]
    driver = lab.start(*arguments, "--json", prefix=on_head)
    until(lambda: driver.poll() is not None or any(e["environment"]["NODE"] == ADDRESSES[1] for e in lab.events()))
    kill_all_in(nodes[1])
    done = lab.finish(driver)
    result = json.loads(done.stdout)

    assert (result["verdict"], result["gpus"]) == ("no_clear_gain", 2)
    assert [trial["devices"] for trial in result["trials"]] == [[f"{ADDRESSES[0]}:0"]] * 3
    assert all(trial["score"] for trial in result["trials"])
    assert any("was lost" in note for note in result["notes"])
    assert all("INFO starting" in log.read_text() for log in lab.path.glob("runs/study/trials/*.log"))
    assert TOKEN not in done.stdout + done.stderr
    assert not [name for name in lab.events()[0]["environment"] if name.startswith("RAY_")]

    # The cluster is still up, and says no to another release and to a stranger.
    other_release = "import autotune; autotune.__version__ = '9'; from autotune.cli.main import main; main()"
    lab.command = [sys.executable, "-c", other_release]
    assert "not 9" in lab.autotune(*arguments, "--name", "other", prefix=on_head, code=1).stderr
    lab.environment["RAY_AUTH_TOKEN"] = "another-token"
    assert "RAY_AUTH_TOKEN" in lab.autotune(*arguments, "--name", "other", prefix=on_head, code=1).stderr


@pytest.mark.verify
def test_every_node_pulls_the_image_and_runs_trials_in_it(lab, podman):
    with (
        private_podman() as first,
        private_podman() as second,
        cluster(lab, (first.environment, second.environment)) as nodes,
        podman.registry(STANDIN, ADDRESSES[0], inside(nodes[0])) as (address, digest),
    ):
        for store in first, second:
            store.trust(address)
            store.script(start_s=2)
        study = lab.study("ab", gpus=0, image=f"{address}/engine:1", sampler="grid", slo="tpot_p95=100ms", trials=3)
        result = lab.json("run", study, "--ray-address", HEAD, prefix=inside(nodes[0]))
        assert result["winner"]["image"] == f"{address}/engine:1@{digest}"
        assert all(store.events() and not store.containers() for store in (first, second))
