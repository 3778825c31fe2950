"""The confirmation, through the real loop on the simulated bench."""

import pytest

from autotune.export import export
from tests.standin.world import TP, Scripted, by_flavour, study

FAST = {"flavour": ["fast"]}


def is_baseline(launch):
    return "flavour" not in launch.flags


def test_on_one_gpu_a_single_pair_settles_a_large_gain_and_a_small_one_takes_more():
    large, small = (study(FAST, Scripted(by_flavour(fast=speed))) for speed in (1.6, 1.1))
    assert (large.verdict, len(large.confirmations)) == ("better", 2)
    assert small.verdict == "better"
    assert [bool(each.flags.get("flavour")) for each in small.confirmations][:4] == [True, False, False, True]
    for result in large, small:
        assert result.gain.ratio == pytest.approx(result.winner.output_tok_per_s / result.baseline.output_tok_per_s)
        assert 1 < result.gain.low < result.gain.ratio < result.gain.high


def test_on_several_gpus_the_arms_swap_halves_and_the_winner_runs_once_on_all():
    result = study(FAST, Scripted(by_flavour(fast=1.12)), nodes=[8])
    halves = [[f"node0:{index}" for index in range(first, first + 4)] for first in (0, 4)]
    *shared, whole = result.confirmations
    assert result.verdict == "better"
    assert [each.devices for each in shared[:4]] == [halves[0], halves[1], halves[1], halves[0]]
    assert shared[0].started_s == shared[1].started_s
    assert (whole.flags["flavour"], len(whole.devices)) == ("fast", 8)


def test_a_rival_that_is_fast_only_beside_the_baseline_does_not_win():
    def speed(launch):
        hogs = sum(not is_baseline(launch.world.launches[number]) for number in launch.world.live)
        return 1 if is_baseline(launch) else 1.5 if hogs <= 4 else 0.9

    result = study(FAST, Scripted(speed), nodes=[8])
    assert result.verdict == "no_clear_gain"
    assert any("took turns" in note for note in result.notes)


def test_a_rival_that_only_slows_the_baseline_beside_it_does_not_win():
    def speed(launch):
        hogs = sum(not is_baseline(launch.world.launches[number]) for number in launch.world.live)
        return 0.6 if is_baseline(launch) and hogs > 1 else 1.15 if not is_baseline(launch) and not launch.nth else 1

    assert study(FAST, Scripted(speed), nodes=[8]).verdict == "no_clear_gain"


def test_an_equal_rival_does_not_win_because_the_search_left_the_baseline_at_a_low_load():
    result = study(FAST, Scripted(lambda launch: 0.5 if is_baseline(launch) and not launch.nth else 1))
    assert result.verdict == "no_clear_gain"
    assert result.baseline.load_per_replica >= 50, "its first launch held only 21 users"


def test_at_a_cliff_a_rival_that_noise_lets_through_is_not_ahead():
    """One more user adds a quarter, and whether that one keeps the limit hangs on 2% of speed."""

    def speed(launch):
        return 0.08 * (1.02 if launch.nth > 1 or not is_baseline(launch) else 0.98)

    result = study(FAST, Scripted(speed), slo="tpot_p95=38.5ms")
    assert result.ranked[0].score > 1.1 * result.trials[0].score
    assert result.verdict == "no_clear_gain"


def test_each_round_draws_its_own_requests_and_the_arms_share_them():
    world = Scripted(by_flavour(fast=1.1))
    result = study(FAST, world)
    draws = [{plan.draw for plan in launch.probes} for launch in world.launches.values()]
    rounds = [launch.round for launch in result.confirmations]
    assert draws == [{0}, {0}, *({each} for each in rounds)]
    assert rounds[0] == rounds[1] != rounds[2] == rounds[3]


def test_a_throughput_belongs_to_the_exported_load():
    result = study(FAST, Scripted(lambda launch: 1 if is_baseline(launch) else 2.5 if launch.nth < 3 else 2), nodes=[2])
    winner = result.winner
    probes = [probe for launch in result.relaunches(result.trial(winner.trial)) for probe in launch.probes]
    rates = [2 * probe.output_tok_per_s for probe in probes if probe.load == winner.load_per_replica]
    assert len({probe.load for probe in probes}) > 1
    assert min(rates) * 0.999 <= winner.output_tok_per_s <= max(rates) * 1.001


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


@pytest.mark.parametrize("nodes", [[1], [8]])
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


def test_a_baseline_that_never_starts_or_never_meets_the_limits_loses_without_a_ratio():
    dead = study(FAST, Scripted(fails=lambda launch, _: "bad_flag" if is_baseline(launch) else None))
    slow = study(FAST, Scripted(lambda launch: 0.02 if is_baseline(launch) else 1))
    assert [(each.verdict, each.gain) for each in (dead, slow)] == [("better", None)] * 2
    assert "does not run" in dead.outcome.reason
    assert "broke them at every load" in slow.outcome.reason


def test_a_finalist_that_keeps_crashing_makes_way_for_the_next():
    def fails(launch, load):
        return "crash" if load and launch.nth and launch.flags.get("flavour") == "a" else None

    result = study({"flavour": ["a", "b"]}, Scripted(by_flavour(a=3, b=2), fails=fails), nodes=[8])
    assert (result.verdict, result.winner.knobs["flavour"]) == ("better", "b")


def test_replicas_are_counted_node_by_node():
    """Over 14 GPUs, three replicas of four would be ahead. Two fit, and are behind."""
    world = Scripted(lambda launch: 4.2 if launch.flags.get(TP) == 4 else 1)
    result = study({TP: [1, 4]}, world, nodes=[7, 7], sampler="grid")
    assert [trial.replicas for trial in result.trials] == [14, 2]
    assert result.verdict == "no_clear_gain"


def test_the_export_of_several_nodes_names_the_gpus_of_one():
    result = study({}, Scripted(), nodes=[8, 8])
    script = export(result, result.winner, "shell")
    assert "for gpus in 0 1 2 3 4 5 6 7; do" in script
    assert "2 machines" in script
