"""What an engine is started with, and when its start counts as hung."""

import shutil
import tempfile
from types import SimpleNamespace

import pytest

from autotune.engines import ENGINES
from autotune.engines.launch import render
from autotune.measure.client.prober import LaunchError
from autotune.measure.runtime import hub_cache
from autotune.measure.runtime.progress import Progress
from autotune.measure.runtime.server import Order, Server, launch_environment
from autotune.records import Installed
from autotune.sizing.hub import download, locate
from autotune.spec.deployed.record import Container, Mount
from autotune.spec.study import StudySpec
from autotune.study.prepare.prepared import baseline_cache
from autotune.study.prepare.request import Request
from tests.standin.lab import write_model


def order(engine="vllm", inherited=None, installed=None, stall_s=30, **rest):
    installed = installed or Installed(engine, "1")
    return Order(render(engine, {}, "model", None, installed), installed, inherited or {}, stall_s, **rest)


def stalls_at(line, process_name="python"):
    """The minute in which a start that spins, and logs `line(minute)` each minute, is given up."""
    clock = SimpleNamespace(now=0)
    member = SimpleNamespace(name=lambda: process_name)
    progress = Progress(SimpleNamespace(work_done=lambda: (clock.now, 0), members=lambda: [member]), 300, 0)
    for minute in range(100):
        clock.now = 60 * minute
        progress.hear(line(minute), clock.now)
        if progress.has_stalled(clock.now):
            return minute
    return None


def waiting(minute):
    when = f"12-{25 + minute // 10} 23:{minute:02}:07"
    return f"(EngineCore pid=7) INFO {when} [shm_broadcast.py:542] No available block found in 60 seconds.\n"


@pytest.mark.parametrize(
    "line",
    [
        waiting,
        lambda minute: f'[2026-12-25 23:{minute:02}:07] INFO: 127.0.0.1:{40000 + minute} - "GET /ready HTTP/1.1" 503\n',
        lambda minute: f"Still waiting for the other ranks after {60.5 * minute} s\n",
        lambda minute: f"Loading shards:  10% 3/30 [{minute:02}:00<?, {1 / (minute + 1):.2f}it/s]\r",
    ],
)
def test_a_line_that_is_only_repeated_is_no_progress(line):
    assert stalls_at(line) == 21


def test_new_lines_and_a_running_compiler_are_progress():
    assert stalls_at(lambda minute: f"Loading shards: {minute}/100 [00:00<?]\r") is None
    assert stalls_at(waiting, process_name="cicc") is None


def test_a_start_that_waits_for_another_launchs_compiler_has_not_hung(monkeypatch):
    monkeypatch.setattr("psutil.process_iter", lambda: [SimpleNamespace(name=lambda: "cicc")])
    progress = Progress(SimpleNamespace(work_done=lambda: (0, 0), members=list), 300, 0)
    assert not any(progress.has_stalled(now) for now in range(0, 3600, 10))
    monkeypatch.setattr("psutil.process_iter", list)
    assert progress.has_stalled(4000)


def started(lab, engine, version, stall_s, **script):
    installed = Installed(str(lab.engine(engine, version=version, **script)), version)
    with tempfile.TemporaryFile() as log:
        server = Server(order(engine, lab.environment, installed, stall_s), log)
        try:
            return server.wait_until_ready()[0]
        finally:
            server.stop()


def test_an_engine_that_only_says_that_it_waits_has_hung(lab):
    with pytest.raises(LaunchError) as failure:
        started(lab, "vllm", "0.35.0", 1, fault="waits_aloud")
    assert failure.value.finding.cause == "hang"


@pytest.mark.parametrize(("version", "path"), [("0.5.19", "/health"), ("0.5.3.post1", "/health"), ("1.0.1", "/ready")])
def test_sglang_becomes_ready_with_and_without_its_ready_path(lab, version, path):
    assert ENGINES["sglang"].ready_path_at(version) == path
    assert started(lab, "sglang", version, 30).model == "model"


@pytest.mark.parametrize(
    ("inherited", "direct"),
    [
        ({}, None),
        ({"http_proxy": "http://proxy:1"}, "127.0.0.1,localhost"),
        ({"HTTP_PROXY": "http://proxy:1", "NO_PROXY": ".corp"}, ".corp,127.0.0.1,localhost"),
        ({"ALL_PROXY": "http://proxy:1", "no_proxy": "*"}, "*"),
    ],
)
def test_an_engine_calls_itself_past_any_proxy(inherited, direct):
    environment = launch_environment(order("sglang", inherited))
    assert environment.get("no_proxy") == environment.get("NO_PROXY") == direct


def test_no_fixed_port_is_passed_on_from_the_host_or_the_baseline():
    inherited = {"MASTER_PORT": "29500", "MASTER_ADDR": "node-7", "REDIS_PORT": "2"}
    own = Installed("vllm", "1", environment={"VLLM_PORT": "tcp://10.0.0.1:80", "VLLM_DP_MASTER_PORT": "3"})
    assert launch_environment(order("vllm", inherited, own)).keys() == {
        "REDIS_PORT",
        "VLLM_HOST_IP",
        "PYTHONUNBUFFERED",
    }


@pytest.mark.parametrize(
    ("baseline", "folder"),
    [
        ("HF_HOME={} vllm serve org/m", "hub"),
        ("HF_HOME=/other HF_HUB_CACHE={}/models vllm serve org/m", "models"),
        ("vllm serve org/m --download-dir {}/weights", "weights"),
    ],
)
def test_a_model_in_the_baselines_own_cache_is_not_downloaded_again(tmp_path, monkeypatch, baseline, folder):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot = write_model(tmp_path / folder / "models--org--m/snapshots" / ("a" * 40))
    usual = hub_cache.current()
    request = Request.of(StudySpec(model="org/m", baseline=baseline.format(tmp_path)))
    with hub_cache.using(baseline_cache(request)):
        assert download(locate("org/m")) == str(snapshot)
    assert hub_cache.current() == usual
    shutil.rmtree(tmp_path)
    with hub_cache.using(baseline_cache(request)):
        assert hub_cache.current() == usual, "a machine without that folder uses its own"


def test_an_engine_looks_where_its_model_was_downloaded():
    own = Installed("vllm", "1", environment={"HF_HOME": "/not/here", "TRANSFORMERS_CACHE": "/nor/here"})
    environment = launch_environment(order(installed=own, hub_cache="/ours"))
    assert environment["HF_HUB_CACHE"] == environment["TRANSFORMERS_CACHE"] == "/ours"


@pytest.mark.parametrize(
    ("variables", "source", "target", "cache"),
    [
        ({}, "/home/a/.cache/huggingface", "/root/.cache/huggingface", "/home/a/.cache/huggingface/hub"),
        ({"HF_HOME": "/data/hf"}, "/mnt/fast", "/data", "/mnt/fast/hf/hub"),
        ({"HF_HOME": "/data/hf"}, "a-volume", "/data", None),
        ({"HF_HOME": "/data/hf"}, "/mnt/fast", "/other", None),
    ],
)
def test_a_containers_cache_is_found_through_its_mounts(variables, source, target, cache):
    assert hub_cache.cache_of({}, variables, Container(mounts=[Mount(source=source, target=target)])) == cache
