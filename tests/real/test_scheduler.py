"""Our simulation against vLLM's real `Scheduler` class: the same arrivals and step times go into both."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from autotune.capacity import load
from autotune.capacity.requests import Requests, Times
from autotune.capacity.steps import KNOTS
from autotune.estimates import EngineModel
from autotune.spec.limits import parse_limits
from autotune.spec.presets import Preset
from tests.real.engines import HOME, QUIET
from tests.standin.lab import write_model

# The seconds of a step, and what a token, a decode and a cached token add.
COSTS = 0.008, 4e-5, 5e-5, 1e-7
# Mean tokens in and out and shared; the token budget, batch cap and cache; the limits; and whether it must preempt.
CASES = {
    "chat": (512, 64, 0, 2048, 256, 10**5, "ttft_p95=500ms,tpot_p95=30ms", False),
    "a small budget": (1024, 32, 0, 256, 256, 10**5, "ttft_p95=600ms,tpot_p95=30ms", False),
    "a batch cap": (256, 64, 0, 2048, 8, 10**5, "ttft_p95=500ms", False),
    "long prompts": (3000, 16, 0, 8192, 256, 10**5, "ttft_p99=1s,tpot_p95=80ms", False),
    "a shared prefix": (1024, 48, 768, 2048, 256, 10**5, "ttft_p95=300ms,tpot_p95=25ms", False),
    "preemption": (128, 128, 0, 2048, 256, 3000, "ttft_p95=1s,tpot_p95=30ms", True),
    "preemption, end to end": (256, 96, 0, 512, 256, 4000, "e2e_p95=3s", True),
    "preemption without a prefix cache": (256, 128, None, 2048, 256, 4000, "ttft_p95=2s,tpot_p95=25ms", True),
    "preemption and a shared prefix": (768, 96, 640, 2048, 256, 3500, "ttft_p95=1s,tpot_p99=30ms", True),
    "a full cache and a small budget": (512, 96, 256, 256, 64, 5000, "user_tok_per_s_p95=40", True),
}
QUICK = "preemption and a shared prefix", "a small budget"


@pytest.fixture(scope="module")
def real_scheduler(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), architectures=["LlamaForCausalLM"])
    command = [HOME / "vllm/bin/python", Path(__file__).with_name("scheduler_inside.py"), model]
    environment = os.environ | QUIET | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True) as vllm:

        def served(run):
            print(json.dumps(run), file=vllm.stdin, flush=True)
            return json.loads(vllm.stdout.readline())

        yield served
        vllm.kill()


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=pytest.mark.real if name in QUICK else pytest.mark.verify) for name in CASES]
)
def test_the_simulated_capacity_is_within_5_percent_of_the_real_schedulers(case, real_scheduler, monkeypatch):
    inputs, outputs, shared, token_budget, batch, cache_tokens, limits, preempts = CASES[case]
    common, (fixed_s, token_s, decode_s, cached_s) = shared or 0, COSTS
    rows = Preset(inputs - common, outputs, 0.4).rows(0)
    requests = Requests.of([(common + row.input_tokens, row.output_tokens, common, common, 0) for row in rows])
    terms = load.Terms(requests, limits=tuple(parse_limits(limits)))
    room = {
        "token_budget": token_budget,
        "batch": batch,
        "cache_tokens": cache_tokens,
        "prefix_cache": shared is not None,
    }
    steps = {"step_s": tuple(fixed_s + token_s * KNOTS), "decode_s": decode_s, "cached_s": cached_s}
    model, preemptions = EngineModel(launching_s=0, graph_tokens=0, request_s=0, **room, **steps), []
    size = load.SHORT // (4 if case in QUICK else 1)
    ours = load.best_point(model, terms, size).load

    def by_vllm(model, requests, due, *_):
        lengths = {name: column.tolist() for name, column in requests._asdict().items()}
        times = real_scheduler(room | lengths | {"due": due.tolist(), "costs": COSTS})
        preemptions.append(times["preemptions"])
        return Times(due, np.array(times["first"]), np.array(times["last"]))

    monkeypatch.setattr(load, "simulate", by_vllm)
    theirs = load.best_point(model, terms, size, guess=ours).load
    print(
        f"{case}: {ours:.2f} against {theirs:.2f} requests/s, {ours / theirs - 1:+.1%}; {max(preemptions)} preemptions"
    )
    assert ours == pytest.approx(theirs, rel=0.05)
    assert any(preemptions) == preempts
