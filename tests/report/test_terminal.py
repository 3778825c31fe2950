import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from autotune.engines import ENGINES
from autotune.engines.space import Overrides, build_space
from autotune.records import Percentiles, Probe, Telemetry
from autotune.report.progress import live_view
from autotune.search.domain import Domain
from autotune.sizing.roofline import Lengths
from autotune.study.trials.bottleneck import bottleneck
from tests import samples
from tests.engines.sampling import setting


def test_the_live_view_shows_the_clock_the_leaders_and_what_is_running(tmp_path):
    result = samples.study(tmp_path, trials=40, finished=False)
    result.trials[-2].state = "running"
    screen = io.StringIO()
    with live_view(Console(file=screen, force_terminal=True, width=150), 3600) as show:
        assert not screen.getvalue(), "a download may be drawing its own progress"
        show(result, 600)
    assert "Searching: 10m of 1h" in screen.getvalue()
    assert "measurement 6" in screen.getvalue()
    assert f"{result.ranked[0].score:,.0f}" in screen.getvalue()
    assert f"Leader: trial {result.ranked[0].number}, " in screen.getvalue()


@pytest.mark.parametrize(
    ("name", "seen", "knobs", "card", "prompt"),
    [
        ("KV cache", Telemetry(running=50, preemptions=3), {}, "H100", 100),
        ("batch cap", Telemetry(running=16), {"max-num-seqs": 16}, "H100", 100),
        ("host CPU", Telemetry(running=50, gpu_busy=0.3), {}, "H100", 100),
        ("memory bandwidth", Telemetry(running=4), {}, "H100", 100),
        ("compute", Telemetry(running=64), {}, "H100", 4000),
        ("interconnect", Telemetry(running=64), {"tensor-parallel-size": 8}, "L40S", 1000),
    ],
)
def test_each_bottleneck_is_named(name, seen, knobs, card, prompt):
    space = build_space(ENGINES["vllm"], setting(ENGINES["vllm"], card), 8, Overrides())
    domain = Domain([space], Lengths(prompt, 100), [8])
    probe, candidate = replace(samples.probe(8, 10), telemetry=seen), domain.candidate(space.config(knobs))
    assert bottleneck(probe, candidate) == name
    if name == "memory bandwidth":
        assert bottleneck(probe, candidate, held_by_limits=False) == "too little load"


def test_a_full_batch_is_named_though_the_engines_gauge_missed_it():
    space = build_space(ENGINES["vllm"], setting(ENGINES["vllm"]), 1, Overrides())
    candidate = Domain([space], Lengths(64, 24), [1]).candidate(space.config({"max-num-seqs": 1}))
    alone = Probe(
        1, 24, e2e_ms=Percentiles(mean=1000), requests_ok=2, output_tokens=48, telemetry=Telemetry(running=0.6)
    )
    assert bottleneck(alone, candidate, held_by_limits=False) == "batch cap"
