"""Real vLLM on the CPU. Which configuration wins depends on the processor, so no test assumes one."""

import json
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from autotune.bench.ray.worker import Worker
from autotune.engines import ENGINES
from autotune.engines.launch import render
from autotune.engines.locate import find
from autotune.measure.client.endpoint import discover
from autotune.measure.client.window import Plan
from autotune.measure.quality import text as quality
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.server import Order, free_port
from autotune.sizing.hub import download, locate
from autotune.spec.study import TrafficSpec
from tests.browser import check_report
from tests.real.engines import HOME, MODEL, SMALL_VLLM, real_lab, running

SHORT = {"model": MODEL, "input_tokens": 32, "output_tokens": 8, "probe_time": "3s", "set": SMALL_VLLM}
PEER_FLAGS = (
    "--dataset-name random --random-input-len 300 --random-output-len 32 --ignore-eos "
    "--num-prompts 12 --max-concurrency 4 --save-result --result-filename peer.json"
)


@pytest.fixture
def lab(tmp_path):
    return real_lab(tmp_path)


def exported(lab, study, kind="shell", trial=None):
    """The exported command, or the one at the head of the exported config file, pasted into a shell."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    chosen = [] if trial is None else ["--trial", trial]
    script = lab.autotune("export", study, "--format", kind, "--port", port, *chosen).stdout
    if kind == "yaml":
        (lab.path / "config.yaml").write_text(script)
        script = script.partition("# Start it with: ")[2].partition("\n")[0]
    return running(["bash", "-c", script], url, 400, cwd=lab.path, env=lab.environment)


@contextmanager
def worker_on(lab, model, spec, **flags):
    download(source := locate(model))  # A worker starts its engine offline, at the revision that was downloaded.
    tokens = Tokens.of(source)
    workload = prepare(spec, read_rows(spec), tokens)
    installed = find(ENGINES["vllm"], None, lab.environment).installed
    worker = Worker(workload, tokens)
    try:
        launch = render("vllm", SMALL_VLLM | flags, model, source.revision, installed)
        command = worker.start(Order(launch, installed, lab.environment, 300))
        worker.wait_until_ready(0)
        yield worker, f"http://127.0.0.1:{command[-1]}", workload, tokens
    finally:
        worker.stop()


@pytest.mark.real
def test_a_short_study_and_its_exported_command(lab):
    study = SHORT | {
        "name": "short",
        "budget": "8m",
        "trials": 1,
        "objective": "latency",
        "concurrency": 2,
        "lossless": True,
    }
    pins = {"dtype": "float32"}  # Quick on every processor, and it spares the quality reference.
    (lab.path / "short.yaml").write_text(json.dumps(study | {"set": SMALL_VLLM | pins}))
    result = lab.json("run", "short.yaml")
    (trial,) = result["trials"]
    assert (result["verdict"], trial["state"]) == ("unfinished", "complete"), "one trial leaves no place for a rival"
    assert trial["startup"]["kv_cache_tokens"] > 512
    assert trial["best"]["telemetry"]["running"] > 0
    assert len(result["model_revision"]) == 40
    check_report(Path(result["study"], "report.html"))
    with exported(lab, "short") as url:
        assert discover(url).context == 512
        measured = lab.json("bench", "--url", url, "--input-tokens", 16, "--output-tokens", 4, "--requests", 3)
        assert (measured["requests_ok"], measured["output_tokens"]) == (3, 12)
        assert not [f for f in lab.json("doctor", "--url", url)["findings"] if f["severity"] == "error"]


@pytest.mark.verify
def test_our_client_agrees_with_vllm_bench_serve_and_no_probe_hits_anothers_prefix(lab):
    spec = TrafficSpec(input_tokens=300, output_tokens=32)
    with worker_on(lab, MODEL, spec, dtype="float32") as (worker, url, _, _):
        peer = [HOME / "vllm/bin/vllm", "bench", "serve", "--base-url", url, "--model", MODEL, *PEER_FLAGS.split()]

        def ours(seed):
            probe = worker.probe(Plan(4, salt=seed, requests=12)).probe
            assert probe.telemetry.prefix_hit_tokens == 0
            assert probe.telemetry.prompt_tokens == 12 * 300
            return [probe.output_tok_per_s, probe.ttft_ms.mean, probe.tpot_ms.mean]

        def theirs(seed):
            command = [*peer, "--seed", str(seed)]
            subprocess.run(command, cwd=lab.path, env=lab.environment, check=True, capture_output=True)
            saved = json.loads((lab.path / "peer.json").read_text())
            return [saved["output_throughput"], saved["mean_ttft_ms"], saved["mean_tpot_ms"]]

        # A shared machine's speed drifts by more than the tolerance, so only neighbouring runs are compared.
        pairs = np.array([(theirs(seed), ours(seed)) for seed in range(5)])
        repeated = worker.probe(Plan(4, salt=4, requests=4)).probe
    ratios = np.median(pairs[:, 1] / pairs[:, 0], axis=0)
    print("tokens/s, TTFT and TPOT, theirs and ours:", pairs, np.median(pairs, axis=0), ratios, sep="\n")
    assert ratios == pytest.approx([1, 1, 1], abs=0.1)
    assert repeated.telemetry.prefix_hit_tokens > 0, "the counter does show a repeated salt"


@pytest.mark.verify
def test_the_quality_gate_passes_another_dtype_and_rejects_damaged_weights(lab):
    with tempfile.TemporaryDirectory() as folder:
        damaged = shutil.copytree(download(locate(MODEL)), Path(folder, "damaged"))
        header = 8 + int(np.fromfile(damaged / "model.safetensors", "<u8", 1)[0])
        weights = np.memmap(damaged / "model.safetensors", "<u2", "r+", offset=header)
        weights[::50] = 0
        weights.flush()

        spec = TrafficSpec(input_tokens=16, output_tokens=4)
        with worker_on(lab, MODEL, spec, dtype="float32") as (worker, _, workload, tokens):
            reference = worker.reference(quality.quality_prompts(workload, tokens, 512), True)
        greedy = type(reference)(reference.prompts, reference.continuations, None, reference.own_disagreement)
        for model, dtype, passes in (MODEL, "bfloat16", True), (str(damaged), "float32", False):
            with worker_on(lab, model, spec, dtype=dtype) as (worker, *_):
                found = [worker.quality(each, 0.05) for each in (reference, greedy)]
            print(dtype, found)
            assert [(each.method, each.passed) for each in found] == [
                ("log_likelihood", passes),
                ("greedy_agreement", passes),
            ]


@pytest.mark.verify
def test_two_nights(lab):
    job = SHORT | {"name": "small", "trials": 2, "lossless": True}
    (lab.path / "nightly.yaml").write_text(json.dumps({"budget": "10m", "jobs": [job]}))
    statuses = []
    for _ in range(2):
        process = lab.start("nightly", "nightly.yaml", "--json")
        (night,) = json.loads(lab.finish(process, timeout_s=900).stdout)["jobs"]
        statuses.append(night["status"])
        print(night)
    assert statuses[0] == "first_champion"
    assert statuses[1] in ("no_change", "new_champion")
    assert MODEL in (lab.path / "nightly/small/champion/serve.sh").read_text()
