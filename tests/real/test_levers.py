"""Checkpoints, speculation and a variable as knobs, on real vLLM on the CPU. No test assumes a winner."""

import json
import shutil
import signal
import socket

import numpy as np
import pytest

import autotune
from autotune.measure.client.endpoint import served_models
from autotune.sizing.hub import download, locate
from autotune.store.folder import Folder
from tests.real.engines import MODEL, SMALL_VLLM, real_lab
from tests.real.test_vllm import exported
from tests.standin.lab import until

# One load, so one probe a launch. float32 is quick on every processor.
STUDY = {"model": MODEL, "name": "levers", "budget": "20m", "objective": "latency", "concurrency": 1}
STUDY |= {"probe_time": "2s", "output_tokens": 16}
PINS = SMALL_VLLM | {"dtype": "float32", "max-num-seqs": 8, "max-num-batched-tokens": 2048}
PINS |= {"enable-prefix-caching": True}
NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1})
VARIABLE = "VLLM_CPU_ATTN_SPLIT_KV"


@pytest.fixture
def lab(tmp_path):
    return real_lab(tmp_path)


def run(lab, **settings):
    """Up to the end of the search. Noise could begin a confirmation, whose launches would show nothing more."""
    (lab.path / "study.yaml").write_text(json.dumps(STUDY | settings))
    folder, process = Folder(lab.path / "runs/levers"), lab.start("run", "study.yaml", stderr=None)
    try:
        until(lambda: process.poll() is not None or (folder.exists and folder.read().manifest.searched), 900)
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    result = autotune.load(folder.path).to_dict()
    for trial in result["trials"]:
        print(trial["flags"], trial["state"], trial["score"], trial["quality"], trial["failure"], trial["best"])
    print(*result["notes"], sep="\n")
    return result


def in_float16(folder, zero_every=None):
    """A copy of the model. Both types have 16 bits, so each tensor stays where it is."""
    shutil.copytree(download(locate(MODEL)), folder)
    data = (file := folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    weights = (np.frombuffer(data, "<u2", offset=start).astype("<u4") << 16).view("<f4").astype("<f2")
    if zero_every:
        weights[::zero_every] = 0
    file.write_bytes(data[:start].replace(b'"BF16"', b'"F16" ') + weights.tobytes())
    (config := folder / "config.json").write_text(config.read_text().replace("bfloat16", "float16"))
    return str(folder)


@pytest.mark.verify
@pytest.mark.timeout(1500)
def test_a_study_compares_two_checkpoints_and_rejects_a_damaged_third(lab):
    sound, damaged = in_float16(lab.path / "sound"), in_float16(lab.path / "damaged", zero_every=50)
    pins = PINS | {"max-model-len": 640}
    result = run(lab, checkpoint=[sound, damaged], trials=3, input_tokens=560, set=pins)
    trials = {trial["knobs"]["checkpoint"]: trial for trial in result["trials"]}
    assert trials[None]["score"] and trials[sound]["score"] and trials[sound]["quality"]["passed"]
    assert (trials[damaged]["failure"]["cause"], trials[damaged]["probes"]) == ("quality", [])
    assert any(f"{damaged} was rejected" in note for note in result["notes"])
    assert len(json.loads((lab.path / "runs/levers/study.json").read_text())["reference"]["long"]["prompts"]) == 4
    with exported(lab, "levers", trial=trials[sound]["number"]) as url:
        (served,) = served_models(url)
        assert (served["id"], served["root"]) == (MODEL, sound)


@pytest.mark.verify
@pytest.mark.timeout(1500)
def test_with_no_route_to_the_hub_a_study_of_ngram_speculation_runs_from_the_cache(lab):
    download(locate(MODEL))
    lab.environment.pop("HF_HUB_OFFLINE", None)
    with socket.socket() as closed:  # It is bound and does not listen, so every connection is refused.
        closed.bind(("127.0.0.1", 0))
        lab.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        pins = PINS | {"speculative-config": NGRAM, "trust-remote-code": True}
        trial = run(lab, trials=1, input_tokens=64, set=pins)["trials"][0]
    assert trial["best"]["requests_ok"] and trial["best"]["telemetry"]["draft_tokens"] is not None


@pytest.mark.verify
@pytest.mark.timeout(1500)
def test_a_study_tries_speculation_and_a_variable_on_a_preset(lab):
    space = {"speculative-config": [NGRAM], f"env:{VARIABLE}": [0]}
    result = run(lab, space=space, trials=2, input_tokens=128, set=PINS, sampler="grid")
    trial = result["trials"][1]
    assert trial["best"]["telemetry"]["draft_tokens"] > 0
    assert trial["best"]["repeated"] < 1 / 3
    assert f"{VARIABLE}=0" in lab.autotune("export", "levers", "--trial", 1).stdout
    with exported(lab, "levers", trial=1) as url:
        measured = lab.json("bench", "--url", url, "--input-tokens", 128, "--output-tokens", 16, "--requests", 4)
        assert measured["telemetry"]["draft_tokens"] > 0
