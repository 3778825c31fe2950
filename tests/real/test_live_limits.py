"""Scheduler limits that are lowered on a running vLLM, against launches with those limits."""

import dataclasses
from contextlib import contextmanager

import pytest

from autotune.bench.ray.worker import Worker
from autotune.engines import ENGINES
from autotune.engines.launch import render
from autotune.engines.locate import find
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.window import Plan
from autotune.measure.quality.text import _drift
from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.server import Order
from autotune.sizing.hub import download, locate
from autotune.spec.study import TrafficSpec
from tests.real.engines import MODEL, SMALL_VLLM, real_lab

BUDGET, CAP = "max-num-batched-tokens", "max-num-seqs"
HIGH = {BUDGET: 512, CAP: 16}


@contextmanager
def running(lab, limits, live=False):
    spec = TrafficSpec(input_tokens=96, output_tokens=16)
    installed = find(ENGINES["vllm"], None, lab.environment).installed
    launch = render("vllm", SMALL_VLLM | {"dtype": "float32"} | limits, download(locate(MODEL)), None, installed)
    worker = Worker(prepare(spec, read_rows(spec), None), None)
    try:
        worker.start(Order(dataclasses.replace(launch, live=live), installed, lab.environment, 300))
        worker.wait_until_ready(0)
        yield worker
    finally:
        worker.stop()


def figures(worker, salt):
    """The best of three runs, since a shared machine only ever slows one down."""
    probes = [worker.probe(Plan(8, salt=salt + run, requests=16)).probe for run in range(3)]
    best = max(probes, key=lambda probe: probe.output_tok_per_s)
    return best.output_tok_per_s, best.tpot_ms.mean, best.ttft_ms.mean


@pytest.mark.real
def test_the_scheduler_takes_on_lower_limits_and_refuses_higher_ones(tmp_path):
    with running(real_lab(tmp_path), HIGH, live=True) as worker:
        worker.adjust({BUDGET: 64, CAP: 2, "long-prefill-token-threshold": 32})
        telemetry = worker.probe(Plan(6, requests=6)).probe.telemetry
        assert 0 < telemetry.running <= 2 and telemetry.waiting > 0
        # On this launch too, since a start takes a minute: in float32, decode steps and a prefill agree.
        assert _drift(worker._examinee, [[504, 3575, 282], [1, 4093]]) == pytest.approx(0, abs=1e-3)
        with pytest.raises(LaunchError, match="not_live"):
            worker.adjust({BUDGET: 1024, CAP: 2})


@pytest.mark.verify
def test_live_values_of_both_limits_perform_like_launches_with_them(tmp_path):
    lab, lowered = real_lab(tmp_path), [HIGH | {CAP: 2}, HIGH | {BUDGET: 16}]
    with running(lab, HIGH, live=True) as worker:
        unchanged, live = figures(worker, 0), []
        for place, limits in enumerate(lowered, 1):
            worker.adjust(limits)
            live.append(figures(worker, 10 * place))
    for limits, changed in zip(lowered, live, strict=True):
        with running(lab, limits) as worker:
            launched = figures(worker, 0)
        print(limits, "tokens/s, TPOT and TTFT: unchanged", unchanged, "live", changed, "launched", launched)
        assert changed == pytest.approx(launched, rel=0.15)
        assert changed != pytest.approx(unchanged, rel=0.3), "the limit binds"
