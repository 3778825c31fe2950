"""One launch for many limits, and plans in seconds, through the real loop on the simulated bench."""

from dataclasses import replace

import pytest

from autotune.engines.sglang import SGLangDials
from autotune.engines.vllm import VllmDials
from autotune.measure.requests.items import Item
from autotune.report import render
from benchmarks.simulation import preset_workload, run_study
from tests.standin.world import Scripted, by_flavour, setup_of, study

BUDGET, CAP = "max-num-batched-tokens", "max-num-seqs"
SHARING = replace(preset_workload(4096, 16, 0), items=[Item(4096, 16, blocks=(0,))] * 50, block_tokens=3700)
BUDGETS = {BUDGET: [1024, 2048, 4096, 8192]}


def speed(launch):
    return 1.6 if launch.flags.get(BUDGET) == 2048 else 1


@pytest.mark.slow
def test_limits_are_tried_on_one_launch_and_confirmed_on_plain_ones():
    world = Scripted(speed, live_knobs=(BUDGET,))
    result = study(BUDGETS, world, sampler="grid")
    searched, *confirming = world.launches.values()
    assert [trial.live_on for trial in result.trials] == [None, 0, 0, 0]
    assert (result.verdict, result.changes) == ("better", {BUDGET: (8192, 2048)})
    assert searched.is_live and not any(launch.is_live for launch in confirming)
    assert confirming[1].flags == result.winner.flags
    assert result.manifest.spent_s < study(BUDGETS, Scripted(speed), sampler="grid").manifest.spent_s - 250


def test_a_launch_starts_with_limits_that_leave_room_to_lower_them():
    world = Scripted(live_knobs=(CAP,))
    result = study({CAP: [1, 4, 16, 64]}, world, own={CAP: 1}, sampler="grid")
    assert [launch.flags[CAP] for launch in world.launches.values() if launch.is_live] == [1, 64]
    assert world.launches[1].launched[CAP] == 64
    assert [trial.flags[CAP] for trial in result.trials] == [1, 4, 16, 64]


@pytest.mark.slow
@pytest.mark.parametrize("step", ["adjust", "probe"])
def test_where_a_change_does_not_take_effect_each_trial_gets_a_launch(step):
    def fails(launch, load):
        return "not_live" if hasattr(launch, "launched") and (load == "adjust") == (step == "adjust") else None

    result = study(BUDGETS, Scripted(speed, fails=fails, live_knobs=(BUDGET,)), sampler="grid")
    assert all(trial.probes and not trial.failure and trial.live_on is None for trial in result.trials)
    assert result.changes == {BUDGET: (8192, 2048)}
    assert any("could not be changed while it ran" in note for note in result.notes)


def test_a_raised_limit_that_runs_out_of_memory_is_not_blamed_on_the_trial():
    def fails(launch, load):
        return "out_of_memory" if load is None and launch.flags[CAP] > 4 else None

    result = study({CAP: [1, 4, 64]}, Scripted(fails=fails, live_knobs=(CAP,)), own={CAP: 1}, sampler="grid")
    assert {trial.flags[CAP]: bool(trial.failure) for trial in result.trials} == {1: False, 4: False, 64: True}


def test_no_value_that_cannot_bind_is_in_the_winner():
    setup = setup_of(
        {BUDGET: [2048, 8192, 16384], "flavour": ["a"]}, set={CAP: 18}, workload=preset_workload(64, 200, 0)
    )
    assert run_study(setup, Scripted(by_flavour(a=2))).changes == {"flavour": (None, "a")}


@pytest.mark.slow
def test_no_gpu_idles_while_the_baseline_starts():
    world = Scripted()
    study({"flavour": list("abcdefghij")}, world, nodes=[8])
    assert sum(launch.at == 0 for launch in world.launches.values()) == 8


@pytest.mark.slow
def test_a_small_budget_buys_the_most_promising_bundle_and_its_confirmation():
    def faster(launch):
        return 1.25 ** (("quantization" in launch.flags) + (launch.flags.get("kv-cache-dtype") == "fp8"))

    space = BUDGETS | {"quantization": ["fp8"], "kv-cache-dtype": ["auto", "fp8"]}
    result = study(space, Scripted(faster, live_knobs=(BUDGET,)), budget="12m")
    assert (result.verdict, result.changes.keys() - {BUDGET}) == ("better", {"quantization", "kv-cache-dtype"})


def test_a_change_that_there_was_no_time_to_try_without_is_named():
    space = {"flavour": ["fast"], "quantization": ["fp8"]}
    result = study(space, Scripted(by_flavour(fast=2)), budget="8m30s")
    assert result.changes.keys() == space.keys()
    assert any("These changes may not be needed" in note for note in result.notes)


def test_the_result_says_where_the_time_went():
    result = study({"flavour": ["fast"]}, Scripted(by_flavour(fast=2)), nodes=[4])
    spent = result.to_dict()["time_spent_s"]
    assert spent["starts"] == 2 * 100 / 4
    assert spent["probes"] == pytest.approx(sum(trial.probing_s for trial in result.trials) / 4, abs=1)
    assert min(spent["confirmation"], spent["idle"]) > 0
    assert sum(spent.values()) == pytest.approx(result.manifest.spent_s)
    assert f"relaunches {spent['confirmation'] / result.manifest.spent_s:.0%}, idle GPUs" in render(result, "markdown")


def test_vllms_dials_hold_only_on_the_schedulers_word(tmp_path):
    dials = VllmDials(tmp_path)
    dials.turn({CAP: 4, "long-prefill-token-threshold": None}, None)
    assert not dials.hold()
    (tmp_path / "limits.1").write_text((tmp_path / "limits").read_text())
    assert dials.hold()
    (tmp_path / "limits.2").write_text("null")
    assert not dials.hold()
    assert VllmDials.fit({"scheduler-cls"}, {}) and not VllmDials.fit({"scheduler-cls"}, {"scheduler-cls": "a.Mine"})


@pytest.mark.parametrize(("answer", "holds"), [("[true,true]", True), ("[true,false]", False), ("", False)])
def test_sglangs_dials_hold_if_every_scheduler_took_the_cap(tmp_path, answer, holds):
    dials, sent = SGLangDials(tmp_path), []
    dials.turn({"max-running-requests": 64}, lambda *request: sent.append(request) or answer)
    assert sent == [("/set_internal_state", {"server_args": {"max_running_requests_cap": 64}})]
    assert dials.hold() is holds


@pytest.mark.slow
def test_a_few_trials_go_to_what_promises_most_and_not_to_what_is_quickest():
    space = BUDGETS | {"enable-prefix-caching": [False, True]}
    setup = setup_of(space, own={"enable-prefix-caching": False}, trials=2, workload=SHARING)
    _, rival = run_study(setup, Scripted(live_knobs=(BUDGET,))).trials
    assert rival.config.knobs["enable-prefix-caching"]


@pytest.mark.slow
def test_no_time_goes_into_the_limits_of_a_baseline_that_is_about_to_be_beaten():
    world = Scripted(live_knobs=(BUDGET, CAP))
    result = study(BUDGETS | {CAP: [1, 16, 64]}, world, own={CAP: 1})
    assert result.verdict == "better"
    assert all(trial.flags[CAP] > 1 for trial in result.trials[1:])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["guided", "grid"])
def test_a_limit_that_the_traffic_never_reaches_does_not_win_by_luck(sampler):
    def lucky(launch):
        return 1.1 if launch.is_live and launch.flags.get(BUDGET) == 4096 else 1

    setup = setup_of(
        {BUDGET: [4096, 8192], CAP: [1, 16]}, own={CAP: 1}, workload=preset_workload(64, 24, 0), sampler=sampler
    )
    result = run_study(setup, Scripted(lucky, live_knobs=(BUDGET, CAP)))
    assert result.changes == {CAP: (1, 16)}
    assert any(trial.flags.get(BUDGET) == 4096 for trial in result.trials) == (sampler == "grid")
