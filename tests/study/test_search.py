"""The standard, the budget and the simplest winner, through the real loop on the simulated bench."""

import pytest

from autotune.bench.loop import simulate
from autotune.bench.simulated import Answer
from autotune.errors import AutotuneError
from benchmarks.simulation import new_journal
from benchmarks.simulation import study as run
from tests.standin.world import TP, Scripted, SmallEngine, by_flavour, setup_of, study

FAST = {"flavour": ["fast"]}


def test_a_budget_with_no_room_for_a_confirmation_is_still_spent_on_a_candidate():
    result = study(FAST, Scripted(by_flavour(fast=1.65)), budget="7m")
    assert (result.verdict, result.candidates, result.winner.knobs["flavour"]) == ("unfinished", 1, "fast")
    assert result.manifest.spent_s <= 420
    assert "measured 1." in result.outcome.reason
    needed = result.outcome.reason.rpartition("--budget ")[2].rstrip(".")
    assert study(FAST, Scripted(by_flavour(fast=1.65)), budget=needed).verdict == "better"


@pytest.mark.parametrize("budget", ["1m", "3m"])
def test_a_study_that_tried_no_candidate_is_unfinished_and_says_what_it_needs(budget):
    result = study(FAST, Scripted(by_flavour(fast=2)), budget=budget)
    assert (result.verdict, result.candidates, result.outcome.stopped) == ("unfinished", 0, "budget")
    assert "No candidate ran" in result.outcome.reason
    assert result.outcome.needed_s > result.manifest.spent_s


def test_a_search_that_ran_out_of_time_before_a_promising_setting_is_unfinished_and_names_it():
    result = study(
        {"flavour": ["a", "b", "c"], "mode": ["x", "y"]},
        Scripted(lambda launch: 3 if launch.flags.get("flavour") == "z" else 1, start_s=390),
        budget="18m",
    )
    assert (result.verdict, result.candidates) == ("unfinished", 1)
    assert "It had yet to try " in result.outcome.reason and "--budget " in result.outcome.reason


def test_the_first_start_tells_that_the_budget_is_too_small():
    setup, warnings = setup_of(FAST, budget="18m"), []
    journal = new_journal(setup)
    journal.listener.warned = lambda text: warnings.append((text, len(journal.trials[0].probes)))
    simulate(run(setup, Scripted(start_s=390), journal))
    [(text, probes)] = warnings
    assert probes == 0 and "--budget " in text


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["model_access", "unsupported_model"])
def test_a_candidates_failure_never_ends_the_study_even_before_the_first_probe(cause):
    class Early(Scripted):
        def launch(self, number, launch, place):
            answer = super().launch(number, launch, place)
            return Answer(5, cause) if launch.flags.get("flavour") == "a" else answer

    result = study({"flavour": ["a", "b"]}, Early(by_flavour(b=2)), nodes=[4])
    assert (result.verdict, result.manifest.dropped_engines) == ("better", {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "goal",
    [
        {"objective": "throughput", "slo": None},
        {"objective": "latency", "concurrency": 8},
        {"objective": "latency", "rate": 4},
    ],
)
def test_every_objective_finds_the_gain(goal):
    result = study(FAST, Scripted(by_flavour(fast=2)), **goal)
    assert (result.verdict, result.winner.knobs["flavour"]) == ("better", "fast")
    assert result.winner.load_per_replica == goal.get("concurrency", goal.get("rate", result.winner.load_per_replica))


@pytest.mark.slow
@pytest.mark.parametrize("arrivals", ["closed", "poisson"])
def test_a_candidate_whose_first_probes_flood_it_is_followed_down_to_a_load_that_holds(arrivals):
    class Slow(Scripted):
        def engine(self, launch):
            each_s = 0.002 if launch.flags.get("flavour") else 0.008
            return SmallEngine(lambda now, decodes, prompt: 0.004 + each_s * decodes)

    result = study(FAST, Slow(), arrivals=arrivals, slo="tpot_p95=40ms", probe_time="6s", nodes=[2], budget="12m")
    assert result.trials[1].probes[0].load > 10 * result.winner.promise.load
    assert (result.verdict, result.winner.knobs["flavour"]) == ("better", "fast")


def test_when_nothing_can_meet_the_limits_each_is_tried_at_a_low_load():
    result = study(FAST, Scripted(), slo="tpot_p95=2ms")
    assert (result.verdict, result.winner) == ("none_feasible", None)
    assert all(min(probe.load for probe in trial.probes) < 1 for trial in result.trials)


def test_a_clear_loser_is_dropped_early_and_each_value_of_the_users_own_knob_gets_a_launch():
    result = study({"flavour": ["a", "b", "c"]}, Scripted(by_flavour(a=0.5, b=0.5, c=0.5)))
    assert [(trial.state, len(trial.probes) <= 2) for trial in result.trials[1:]] == [("dropped", True)] * 3


def test_the_baseline_stays_only_after_a_rival_was_tried_or_if_there_is_none():
    tried = study({"gpu-memory-utilization": [0.5]}, Scripted())
    alone = study({}, Scripted())
    assert [(each.verdict, each.candidates) for each in (tried, alone)] == [("no_clear_gain", 1), ("no_clear_gain", 0)]
    assert alone.outcome.stopped == "exhausted"
    asked = study(FAST, Scripted(), trials=1)
    assert (asked.verdict, asked.outcome.stopped, asked.was_cut_short) == ("unfinished", "trials", False)


@pytest.mark.parametrize("lost_at", [None, 1])
def test_a_damaged_model_never_skips_the_gate_when_the_baselines_worker_is_lost(lost_at):
    world = Scripted(
        speed=lambda launch: 3 if "quantization" in launch.flags else 1,
        damaged=lambda launch: "quantization" in launch.flags,
        fails=lambda launch, load: "worker_lost" if launch is launch.world.launches[0] and load == lost_at else None,
    )
    result = study({"quantization": ["fp8"]}, world, nodes=[2], slo=None)
    assert world.launches[1].at == 0, "it started beside the baseline"
    assert (result.verdict, result.trials[1].failure.cause, result.trials[1].probes) == ("no_clear_gain", "quality", [])


def test_candidates_make_way_for_a_baseline_that_needs_more_gpus():
    world = Scripted(fails=lambda launch, _: None if launch.flags.get(TP) == 4 else "out_of_memory")
    result = study({TP: [1, 4], "flavour": ["a", "b", "c"]}, world, nodes=[4])
    assert (result.baseline.gpus_per_replica, result.manifest.standard) == (4, result.manifest.baseline)


@pytest.mark.slow
def test_knobs_without_effect_are_undone_and_nothing_lossy_is_kept_for_nothing():
    space = FAST | {"enforce-eager": [False, True], "quantization": ["fp8"], "kv-cache-dtype": ["auto", "fp8"]}
    for nodes in [1], [4]:
        result = study(space, Scripted(by_flavour(fast=2)), nodes=nodes, budget="3h")
        assert (result.verdict, result.changes, result.winner.lossy) == ("better", {"flavour": (None, "fast")}, False)


@pytest.mark.slow
def test_a_loss_that_buys_something_is_kept_beside_the_same_command_without_it():
    def speed(launch):
        return by_flavour(fast=2)(launch) * (1.3 if "quantization" in launch.flags else 1)

    result = study(FAST | {"quantization": ["fp8"]}, Scripted(speed))
    assert result.changes.keys() == {"flavour", "quantization"}
    assert result.best_lossless.knobs == result.winner.knobs | {"quantization": None}


def test_a_crash_gets_one_more_launch_and_the_environments_failures_teach_nothing():
    def fails(launch, load):
        script = {"once": ("crash", 1), "always": ("crash", 9), "port": ("port_in_use", 9)}
        cause, times = script.get(launch.flags.get("flavour"), (None, 0))
        return cause if launch.nth < times and (load or cause != "crash") else None

    result = study({"flavour": ["once", "always", "port"]}, Scripted(fails=fails), sampler="grid")
    causes = {trial.flags.get("flavour"): trial.failure and trial.failure.cause for trial in result.trials}
    assert causes == {None: None, "once": None, "always": "crash", "port": "port_in_use"}
    assert result.candidates == 2


def test_trials_of_a_lost_node_run_again_on_the_others():
    world = Scripted(by_flavour(b=2), fails=lambda launch, _: "node_lost" if launch.place.node == "node1" else None)
    result = study({"flavour": ["a", "b", "c"]}, world, nodes=[2, 2])
    assert (result.verdict, result.winner.knobs["flavour"]) == ("better", "b")
    assert not any(trial.failure for trial in result.trials)


def test_if_nothing_starts_the_first_failure_is_the_error():
    with pytest.raises(AutotuneError, match="The first failed with bad_flag"):
        study(FAST, Scripted(fails=lambda *_: "bad_flag"))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["guided", "tpe", "random", "grid"])
def test_every_sampler_finds_the_gain_and_repeats_no_configuration(sampler):
    space = {"flavour": ["a", "b", "c"], TP: [1, 2, 3]}
    result = study(space, Scripted(by_flavour(b=2)), nodes=[4], sampler=sampler, budget="3h")
    assert result.changes == {"flavour": (None, "b")}
    assert len({trial.config.key for trial in result.trials}) == len(result.trials)
    assert all(trial.gpus_per_replica != 3 for trial in result.trials), "32 heads do not divide by 3"


def test_a_closed_loop_is_probed_upwards_while_its_real_latencies_leave_room():
    class Flat(Scripted):
        def engine(self, launch):
            return SmallEngine(lambda now, decodes, prompt: 0.02 * (max(decodes, 1) / 200) ** 0.3)

    assert 170 < study({}, Flat(), arrivals="closed", slo="tpot_p50=20ms").winner.load_per_replica < 215
