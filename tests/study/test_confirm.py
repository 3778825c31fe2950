"""The confirmation, through the real loop on the simulated bench."""

from dataclasses import replace

import msgspec
import pytest

from autotune.bench.loop import simulate
from autotune.export import export
from autotune.records import Telemetry
from autotune.store.journal import Journal
from benchmarks import simulation
from tests.standin.world import TP, Scripted, by_flavour, setup_of, study, true_capacity

FAST = {"flavour": ["fast"]}


def is_baseline(launch):
    return "flavour" not in launch.flags


@pytest.mark.slow
def test_on_one_gpu_a_single_pair_settles_a_large_gain_and_a_small_one_takes_more():
    large, small = (study(FAST, Scripted(by_flavour(fast=speed))) for speed in (1.6, 1.1))
    assert (large.verdict, large.baseline.confirmations) == ("better", 1)
    assert small.verdict == "better"
    assert [bool(each.flags.get("flavour")) for each in small.confirmations][:4] == [False, True, True, False]
    for result in large, small:
        assert result.gain.ratio == pytest.approx(
            result.winner.promise.estimate / result.baseline.promise.estimate, rel=0.02
        )
        assert 1 < result.gain.low < result.gain.ratio < result.gain.high


def test_on_several_gpus_each_side_runs_on_all_of_them_in_turn():
    baseline, winner, *_ = study(FAST, Scripted(by_flavour(fast=1.5)), nodes=[8]).confirmations
    assert (baseline.flags.get("flavour"), winner.flags["flavour"]) == (None, "fast")
    assert len(baseline.devices) == len(winner.devices) == len(winner.replica_scores[0]) == 8
    assert baseline.ended_s <= winner.started_s


@pytest.mark.slow
def test_a_rival_that_is_fast_only_beside_idle_gpus_does_not_win():
    def speed(launch):
        hogs = sum(not is_baseline(launch.world.launches[number]) for number in launch.world.live)
        return 1 if is_baseline(launch) else 1.5 if hogs <= 2 else 0.9

    assert study(FAST, Scripted(speed), nodes=[4]).verdict == "no_clear_gain"


@pytest.mark.slow
@pytest.mark.parametrize("slows_at", [290, 400, 520, 640])
def test_a_host_that_slows_down_gives_a_lucky_equal_no_win(slows_at):
    def speed(launch):
        return 1.1 if not is_baseline(launch) and not launch.nth else 1

    result = study(FAST, Scripted(speed, slowdown=lambda now: 1.3 if now > slows_at else 1))
    assert result.verdict == "no_clear_gain"
    assert len(result.confirmations) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("slows_at", [200, 440])
def test_a_host_that_slows_down_after_the_baselines_launch_hides_no_gain(slows_at):
    result = study(FAST, Scripted(by_flavour(fast=1.35), slowdown=lambda now: 1.3 if now > slows_at else 1))
    assert result.verdict == "better"
    assert result.gain.low < 1.5 < result.gain.high * 1.1
    assert any("not steady" in warning for warning in result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "busy", "warns"), [(1, 1.0, True), (1, 0.6, False), (0, 1.0, False)])
def test_a_saturated_host_casts_doubt_unless_the_engine_runs_on_its_cores(gpus, busy, warns):
    class Busy(Scripted):
        def probe(self, *what):
            return replace(super().probe(*what), telemetry=Telemetry(host_busy=busy))

    setup = setup_of(FAST)
    journal = Journal(msgspec.structs.replace(simulation.manifest_of(setup), gpus=gpus))
    result = simulate(simulation.study(setup, Busy(by_flavour(fast=1.6)), journal))
    assert any("Every core was busy" in warning for warning in result.warnings) == warns


@pytest.mark.slow
def test_a_tight_budget_settles_the_verdict_before_it_refines_the_promise():
    result = study(FAST, Scripted(by_flavour(fast=10), start_s=120), budget="11m")
    assert (result.verdict, result.baseline.confirmations, result.winner.confirmations) == ("better", 1, 1)


@pytest.mark.slow
def test_an_equal_rival_does_not_win_because_the_baseline_was_slow_in_the_search():
    result = study(FAST, Scripted(lambda launch: 0.5 if is_baseline(launch) and not launch.nth else 1))
    assert result.verdict == "no_clear_gain"
    assert result.baseline.requests_per_s > 0.85 * true_capacity(1), "its first launch held under half of that"


def test_each_round_and_replica_draws_its_own_requests_and_the_arms_share_them():
    world = Scripted(by_flavour(fast=1.06))
    study(FAST, world, nodes=[2])
    draws = [launch.probes[0].draw for launch in world.launches.values()]
    assert draws[0] == draws[1] and draws[2:4] == draws[4:6] and draws[6:8] == draws[8:10]
    assert len({draws[0], *draws[2:4], *draws[6:8]}) == 5


def test_no_more_is_promised_than_real_requests_were_sent_at_in_a_fresh_launch():
    def fails(launch, load):
        return "crash" if load and load > 5 else None

    result = study({}, Scripted(fails=fails))
    sent = max(probe.load for launch in result.confirmations for probe in launch.probes)
    assert 2 < result.winner.requests_per_s <= sent <= 5


def test_a_gpu_that_turns_busy_is_given_up_and_the_others_go_on():
    def fails(launch, load):
        return "gpu_busy" if launch.at > 150 and launch.place.gpus[0].index == 1 else None

    result = study(FAST, Scripted(by_flavour(fast=2.7), fails=fails), nodes=[4])
    assert result.verdict == "better"
    assert any("Someone else is using GPU node0:1" in note for note in result.notes)


def test_when_the_last_gpu_turns_busy_that_is_the_reason_given():
    world = Scripted(by_flavour(fast=2.7), fails=lambda launch, _: "gpu_busy" if launch.nth else None)
    result = study(FAST, world)
    assert (result.verdict, result.winner.knobs["flavour"]) == ("unfinished", "fast")
    assert "taken by someone else" in result.outcome.reason
    assert "budget" not in result.outcome.reason


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [[1], pytest.param([4], marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "trouble",
    [
        lambda launch, load: "crash" if not launch.nth and len(launch.probes) == 1 else None,
        lambda launch, load: "crash" if len(launch.probes) == 1 else None,
        lambda launch, load: "port_in_use" if launch.nth < 3 else None,
        lambda launch, load: "port_in_use" if launch.nth else None,
        lambda launch, load: "crash" if launch.nth else None,
        lambda launch, load: "worker_lost" if load and launch.probes else None,
    ],
)
def test_no_trouble_of_the_baseline_makes_a_slower_rival_better(trouble, nodes):
    def speed(launch):
        return 1 if is_baseline(launch) else 0.7 if launch.nth else 1.3

    world = Scripted(speed, fails=lambda launch, load: is_baseline(launch) and trouble(launch, load))
    result = study({"flavour": ["slow"]}, world, nodes=nodes, slo=None, budget="3h")
    assert result.verdict in ("no_clear_gain", "unfinished")
    assert sum(map(is_baseline, world.launches.values())) > 1


@pytest.mark.slow
def test_a_baseline_that_never_starts_or_never_meets_the_limits_loses_without_a_ratio():
    dead = study(FAST, Scripted(fails=lambda launch, _: "bad_flag" if is_baseline(launch) else None))
    slow = study(FAST, Scripted(lambda launch: 0.01 if is_baseline(launch) else 1))
    assert [(each.verdict, each.gain) for each in (dead, slow)] == [("better", None)] * 2
    assert "does not run" in dead.outcome.reason
    assert "broke them at every load" in slow.outcome.reason


@pytest.mark.slow
def test_a_finalist_that_keeps_crashing_makes_way_for_the_next():
    def fails(launch, load):
        return "crash" if load and launch.nth and launch.flags.get("flavour") == "a" else None

    result = study({"flavour": ["a", "b"]}, Scripted(by_flavour(a=3, b=2), fails=fails), nodes=[4])
    assert (result.verdict, result.winner.knobs["flavour"]) == ("better", "b")


@pytest.mark.slow
def test_replicas_are_counted_node_by_node():
    """Over 14 GPUs, three replicas of four would be ahead. Two fit, and are behind."""
    world = Scripted(lambda launch: 3.5 if launch.flags.get(TP) == 4 else 1)
    result = study({TP: [1, 4]}, world, nodes=[7, 7], sampler="grid")
    assert [trial.replicas for trial in result.trials] == [14, 2]
    assert result.verdict == "no_clear_gain"


def test_the_export_of_several_nodes_names_the_gpus_of_one():
    result = study({}, Scripted(), nodes=[8, 8])
    script = export(result, result.winner, "shell")
    assert "for gpus in 0 1 2 3 4 5 6 7; do" in script
    assert "2 machines" in script


@pytest.mark.slow
def test_a_runner_up_that_was_unlucky_in_the_search_gets_a_race_and_wins():
    def speed(launch):
        return {"a": 1.5, "b": 1.7 if launch.nth else 1.48}.get(launch.flags.get("flavour"), 1)

    assert study({"flavour": ["a", "b"]}, Scripted(speed)).changes == {"flavour": (None, "b")}


def test_the_gain_counts_the_launches_that_the_winner_had_after_the_race():
    result = study(FAST, Scripted(lambda launch: 2 + launch.at / 10_000 if launch.flags.get("flavour") else 1))
    assert result.winner.promise.launches > result.baseline.promise.launches
    assert result.gain.ratio == pytest.approx(result.winner.promise.estimate / result.baseline.promise.estimate)
