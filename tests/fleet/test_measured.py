"""A measured result, sized for a demand and compared by cost."""

import json
import math

import pytest
import yaml
from msgspec.structs import replace

from autotune.export import export
from autotune.report import render
from autotune.report.fleet import fleet_sentences
from autotune.spec.study import StudySpec
from autotune.store.folder import Folder
from autotune.store.result import load
from tests import samples
from tests.cli.test_main import invoke


def study(path, device="H100", model="org/model", **settings):
    result = samples.study(path, model=model)
    samples.amend(result, settings, device=device)
    Folder(path).save(result.manifest)
    return load(path)


def test_a_demand_means_open_arrivals_and_may_change_when_a_study_resumes():
    small, large = (StudySpec(model="m", demand=demand, gpu_price={"H100": demand}) for demand in (1, 9))
    assert (small.pattern, small.folder) == ("poisson", large.folder)
    assert small.folder == StudySpec(model="m", arrivals="poisson").folder
    assert StudySpec(model="m", demand=1, arrivals="bursty").pattern == "bursty"


def test_a_result_gives_its_gpus_and_cost_beside_the_baselines(tmp_path):
    result = study(tmp_path, "NVIDIA H100 80GB HBM3", demand=500, gpu_price={"L40S": 1.0, "h100": 2.5})
    new, old = result.winner.fleet, result.baseline.fleet
    assert result.winner.requests_per_s == pytest.approx(result.winner.output_tok_per_s / 256)
    assert new.replicas > 500 / (result.winner.requests_per_s / result.winner.replicas)
    assert (new.price_per_hour, new.gpus < old.gpus) == (2.5 * new.gpus, True)
    for said in invoke("show", tmp_path).stdout, render(result), render(result, "markdown"):
        assert f"takes {new.gpus} GPUs in place of {old.gpus}" in said
        assert "Requests/s" in said
    assert json.loads(invoke("show", tmp_path, "--json").stdout)["winner"]["fleet"]["gpus"] == new.gpus


def test_a_baseline_that_was_measured_roughly_does_not_inflate_the_saving_in_silence(tmp_path):
    result = study(tmp_path, demand=500)
    assert "less certain" not in " ".join(fleet_sentences(result))
    baseline, gpus = result.baseline, result.baseline.fleet.gpus
    result.outcome.promises[baseline.trial] = replace(baseline.promise, estimate=2 * baseline.promise.low)
    assert f"it may need only {math.ceil(gpus / 2)}." in " ".join(fleet_sentences(result))


def test_a_price_for_another_card_is_not_used(tmp_path):
    assert study(tmp_path, demand=5, gpu_price={"H200": 3.0}).winner.cost_per_million_tokens is None
    assert "no price for H100" in invoke("show", tmp_path).stdout


@pytest.mark.parametrize("demand", [0.5, 25, 500])
def test_exports_have_the_fleets_replicas(tmp_path, demand):
    result = study(tmp_path, demand=demand)
    count, a_machine = result.winner.fleet.replicas, result.winner.replicas
    assert next(yaml.safe_load_all(export(result, result.winner, "k8s")))["spec"]["replicas"] == count
    fields = json.loads(export(result, result.winner, "json"))
    assert (fields["replicas"], len(fields["instances"])) == (count, min(count, a_machine))
    assert fields["requests_per_s"] > demand
    machines = math.ceil(count / a_machine)
    assert (f"Run it on {machines} machines" in export(result, result.winner, "shell")) == (machines > 1)


def compared(*arguments, code=0):
    done = invoke("compare", *(getattr(each, "study", each) for each in arguments), "--json")
    assert done.exit_code == code
    return json.loads(done.stdout)


def test_cards_are_compared_by_cost(tmp_path):
    old, new = study(tmp_path / "a", gpu_price=3.0), study(tmp_path / "b", "L40S", gpu_price=1.0)
    found = compared(old, new)
    assert (found["verdict"], found["change"]["ratio"]) == ("cheaper", pytest.approx(3))
    assert [each["study"] for each in found["costs"]] == ["b", "a"]
    found = compared(old, new, "--gpu-price", "L40S=6", "--demand", 300, code=4)
    assert (found["verdict"], found["change"]["ratio"]) == ("dearer", pytest.approx(0.5))
    assert [each["fleet"]["price_per_hour"] / each["fleet"]["gpus"] for each in found["costs"]] == [3, 6]
    assert "Cost per million tokens" in invoke("compare", old.study, new.study).stdout


def test_checkpoints_on_one_card_need_no_price_and_cards_do(tmp_path):
    old, new = study(tmp_path / "a"), study(tmp_path / "b", model="org/model-FP8")
    found = compared(old, new)
    assert (found["verdict"], len(found["costs"])) == ("no_clear_change", 2)
    assert "answers were not compared" in found["reason"]
    found = compared(old, study(tmp_path / "c", "L40S", "org/model-FP8"), code=1)
    assert (found["verdict"], len(found["costs"])) == ("not_comparable", 2)
    assert "--gpu-price" in found["reason"]


def test_several_studies_stand_side_by_side_unless_their_limits_differ(tmp_path):
    studies = [study(tmp_path / card, card) for card in ("H100", "H200", "L40S")]
    found = compared(*studies, "--gpu-price", "H100=2,H200=3,L40S=1")
    assert ([each["gpu"] for each in found["costs"]], found["verdict"]) == (["L40S", "H100", "H200"], "cheaper")
    found = compared(*studies, study(tmp_path / "tight", "B200", slo="tpot_p95=5ms"), "--gpu-price", 1, code=1)
    assert (found["verdict"], found["costs"]) == ("not_comparable", [])
