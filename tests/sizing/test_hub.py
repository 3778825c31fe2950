import json
import os
import threading
import time
from dataclasses import replace
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
from huggingface_hub import constants

from autotune.errors import AutotuneError
from autotune.sizing.hub import Source, download, fetch, locate

OLD, NEW, PLANNED = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The hub is out of reach. Two commits were downloaded, and a later one was only planned for."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--org--model"
    for age, commit in enumerate([OLD, NEW, PLANNED]):
        (folder := repository / "snapshots" / commit).mkdir(parents=True)
        for name in ["config.json", "model.safetensors"][: 1 if commit == PLANNED else 2]:
            (folder / name).write_text("{}")
        os.utime(folder, (age, age))
    return repository


def test_offline_it_takes_the_newest_download(cache):
    assert download(locate("org/model")) == str(cache / "snapshots" / NEW)


def test_offline_a_named_commit_or_a_recorded_branch_wins(cache):
    assert locate("org/model", OLD).revision == OLD
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(OLD)
    assert locate("org/model").revision == OLD


@pytest.mark.parametrize(("name", "revision"), [("org/other", None), ("org/model", "v2"), ("org/model", PLANNED)])
def test_offline_what_is_not_in_the_cache_is_an_error(cache, name, revision):
    with pytest.raises(AutotuneError, match="Check the name, the network"):
        download(locate(name, revision))


@pytest.mark.parametrize(("asked", "free_bytes", "read"), [(False, 2**40, 0), (True, 2**40, 3), (True, 2**21, 0)])
def test_weights_are_prefetched_if_asked_and_the_ram_holds_them(tmp_path, monkeypatch, asked, free_bytes, read):
    for name in "model-1.safetensors", "model-2.safetensors", "model-3.safetensors", "training.state":
        (tmp_path / name).write_bytes(bytes(2**20))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_bytes))
    source, before = replace(locate(str(tmp_path)), prefetch=asked), psutil.Process().io_counters().read_chars
    assert download(source) == str(tmp_path)
    assert (psutil.Process().io_counters().read_chars - before) // 2**20 == read


@pytest.mark.parametrize(
    ("files", "listed", "whole"),
    [
        (["model-00001-of-00002.safetensors"], 0, False),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], 2, True),
        (["model-00000-of-00002.safetensors", "model-00001-of-00002.safetensors"], 3, False),
        (["layers-0.safetensors"], 2, False),
        (["model-00001-of-00002.safetensors", "consolidated.safetensors"], 0, False),
        (["consolidated.safetensors"], 0, True),
        (["pytorch_model.bin"], 0, True),
    ],
)
def test_offline_a_download_counts_only_if_it_is_whole(cache, files, listed, whole):
    folder = cache / "snapshots" / PLANNED
    for name in files:
        (folder / name).touch()
    if listed:
        index = {"weight_map": {f"tensor{n}": f"shard{n}" for n in range(listed)}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if whole:
        assert download(Source("org/model", PLANNED)) == str(folder)
    else:
        with pytest.raises(AutotuneError, match="Check the name, the network"):
            download(Source("org/model", PLANNED))


SHARD, NATIVE = "model-00001-of-00001.safetensors", "consolidated.safetensors"


@pytest.mark.parametrize(
    ("held", "formats", "fetched"),
    [
        ([SHARD, NATIVE], ["model"], [SHARD]),
        ([SHARD, NATIVE], ["consolidated"], [NATIVE]),
        ([SHARD, NATIVE], ["model", "consolidated"], [SHARD, NATIVE]),
        ([SHARD], ["consolidated"], [SHARD]),
        ([NATIVE], ["model"], [NATIVE]),
    ],
)
def test_weights_that_a_repository_holds_twice_are_fetched_once(cache, monkeypatch, held, formats, fetched):
    names, asked = ["config.json", "params.json", *held], []
    info = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name, size=1) for name in names])
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, **given: asked.extend(given["ignore_patterns"])
    )
    download(Source("org/model", NEW, formats=frozenset(formats)))
    assert [name for name in names if not any(fnmatch(name, each) for each in asked)][2:] == fetched


@pytest.fixture
def hub(cache, monkeypatch):
    """It answers every request with `hub.status`, or with 0 hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if server.status:
                self.send_response(server.status)
                if server.status == 404 and not server.is_mirror:
                    self.send_header("X-Error-Code", "EntryNotFound")
                    self.send_header("X-Repo-Commit", self.path.split("/")[-2])
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_mirror = False
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("status", "commit"), [(429, NEW), (403, NEW), (503, NEW), (429, PLANNED), (0, PLANNED)])
def test_a_failure_of_the_hub_is_not_a_missing_file(hub, status, commit):
    hub.status = status
    with pytest.raises(AutotuneError, match=f"from the hub: modules.json .*{status or 'disconnected'}"):
        fetch(Source("org/model", commit), "modules.json")


def test_a_file_that_the_hub_lacks_is_missing_also_when_the_hub_fails_later(hub):
    for hub.status in 404, 429:
        assert fetch(Source("org/model", PLANNED), "modules.json") is None


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    hub.status, hub.is_mirror = 404, True
    assert fetch(Source("org/model", PLANNED), "modules.json") is None


def test_with_no_route_to_the_hub_a_whole_download_is_the_model(hub):
    hub.status = 0
    assert fetch(Source("org/model", NEW), "config.json").read_text() == "{}"
    assert fetch(Source("org/model", NEW), "modules.json") is None
