import asyncio
import re

import pytest
import structlog
from msgspec.structs import replace

from autotune.bench.loop import simulate
from autotune.cli.log import set_up_logging
from autotune.records import Percentiles
from autotune.report.limits import breach
from autotune.report.narration import Narrator
from autotune.search.goal import Goal
from autotune.spec.limits import parse_limits
from benchmarks.simulation import new_journal, study
from tests import samples
from tests.standin.world import Scripted, by_flavour, setup_of

LINE = re.compile(r"\d{4}-\S+Z (warning: )?\[\w+ left\] [A-Z][^{}]+\. (No leader yet|Leader: [^{}]+)\.")


@pytest.fixture
def logged(capsys):
    before = structlog.get_config()
    structlog.reset_defaults()
    set_up_logging()
    yield lambda: capsys.readouterr().err.splitlines()
    structlog.configure(**before)


def narrated(space, world, **settings):
    journal = new_journal(setup := setup_of(space, **settings))
    journal.listener = Narrator(journal.result, lambda: setup.spec.budget_s - asyncio.get_running_loop().time())
    return simulate(study(setup, world, journal))


@pytest.mark.slow
def test_each_event_is_one_line_with_the_time_left_the_leader_and_the_broken_limit(logged):
    def fails(launch, load):
        is_first = launch is launch.world.launches[0]
        return "out_of_memory" if launch.flags.get("flavour") == "bad" else "port_in_use" if is_first else None

    world = Scripted(by_flavour(fast=1.6, slow=0.4), fails=fails)
    result = narrated({"flavour": ["fast", "bad", "slow"]}, world, slo=None, trials=4, budget="1h")
    lines = logged()
    text, launches = "\n".join(lines), result.trials + result.confirmations
    assert [line for line in lines if not LINE.fullmatch(line)] == []
    assert "[1h left] Trial 0 (the baseline) is starting on GPU 0: vllm with " in lines[0]
    assert "warning: [58m left] Trial 0 (the baseline) failed, and will be tried again (port in use)" in lines[1]
    assert f"--slo {result.manifest.limits}" in text and "failed (out of memory)" in text
    assert len(re.findall(r" load of [\d.]+ (?:users?|requests/s): ", text)) == sum(
        len(each.probes) for each in launches
    )
    limit_ms = parse_limits(result.manifest.limits)[-1].max_ms
    broken = [probe for each in launches for probe in each.probes if probe.judged_ms["tpot_p95"] > limit_ms]
    assert len(re.findall(rf"p95 TPOT is [\d.,]+ ms, over its limit of {limit_ms:g} ms", text)) == len(broken) > 0
    assert lines[-1].endswith(
        f"Leader: trial {result.winner.trial}, estimated at {result.gain.ratio:.2f}x the baseline."
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"nodes": [2, 2], "objective": "latency", "concurrency": 8, "slo": None},
        {"nodes": [2], "arrivals": "poisson"},
        {"slo": "tpot_p95=1ms"},
        {"budget": "1m"},
    ],
)
def test_every_kind_of_study_is_narrated(logged, settings):
    narrated({"flavour": ["fast"]}, Scripted(by_flavour(fast=1.6)), **settings)
    lines = [line for line in logged() if " left] " in line or " warning: " not in line]  # Less the result's doubts.
    assert len(lines) > 1 and [line for line in lines if not LINE.fullmatch(line) or "None" in line] == []


def test_any_other_event_is_one_line_without_secrets(logged):
    structlog.get_logger().warning("It broke\nbadly", the_cause=f"key hf_{'a' * 30}", absent=None)
    assert [line.partition(" ")[2] for line in logged()] == ["warning: It broke badly: the cause key ***"]


@pytest.mark.parametrize(
    ("limits", "changes", "said"),
    [
        ("tpot_p95=12ms", {}, None),
        ("tpot_p95=11.999ms", {}, "p95 TPOT is 12.000 ms, over its limit of 11.999 ms"),
        ("tpot_p95=9ms,ttft_p95=0.1s", {}, "p95 TPOT is 12.0 ms, over its limit of 9 ms, and p95 TTFT is 120 ms, over"),
        ("user_tok_per_s_p5=30", {"judged_ms": {"user_tok_per_s_p95": 50}}, "is 20.0 tokens/s, under its limit of 30"),
        ("", {"requests_failed": 4, "errors": {"HTTP\n500": 4}}, "4 of 20 requests failed (HTTP 500)"),
        ("tpot_p95=1s", {"overloaded": True}, "the engine did not keep up"),
        ("", {"overloaded": True, "gap_ms": Percentiles(p95=400)}, "400 ms between the chunks"),
        ("e2e_p99=1s", {}, "too few requests were answered to judge p99 end-to-end latency"),
        ("", {"requests_ok": 0}, "no request was answered"),
    ],
)
def test_the_limit_that_broke_is_named(limits, changes, said):
    why = breach(Goal(limits=tuple(parse_limits(limits))), replace(samples.probe(8, 10), **changes))
    assert said in why if said else why is None
