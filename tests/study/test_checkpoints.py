"""Other checkpoints as candidates: on the simulated bench, and once with the stand-in engine."""

import json

import pytest

from autotune.export import FORMATS, export
from tests.standin.lab import write_model
from tests.standin.world import TP, Scripted, study

FP8 = {"quantization_config": {"quant_method": "fp8"}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
HUGE = {"intermediate_size": 4_000_000}
FLAVOURS = {"flavour": ["a", "b"]}


def by_model(**speeds):
    return lambda launch: speeds.get(launch.model.rpartition("/")[2], 1)


def launches_of(result, name):
    return [trial for trial in result.trials if trial.config.checkpoint == name]


def note_on(result, name):
    (note,) = [note for note in result.notes if note.startswith(f"--checkpoint {name} ")]
    return note


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["guided", "random"])
def test_a_sound_checkpoint_wins_and_each_other_is_named_with_its_reason(sampler):
    world = Scripted(
        speed=by_model(fp8=2, damaged=9),
        damaged=lambda launch: launch.model == "org/damaged",
        fails=lambda launch, load: "unsupported_model" if launch.model == "org/odd" else None,
    )
    checkpoints = {"org/damaged": {}, "org/odd": AWQ, "org/fp8": FP8, "org/huge": HUGE}
    result = study(FLAVOURS, world, nodes=(4,), checkpoints=checkpoints, sampler=sampler)

    winner = result.winner
    assert (result.verdict, winner.checkpoint, winner.lossy) == ("better", "org/fp8", True)
    assert result.best_lossless.checkpoint == "model"
    assert winner.command[:7] == ["vllm", "serve", "org/fp8", "--revision", "c" * 40, "--served-model-name", "model"]
    assert not any("checkpoint" in launch.flags for launch in world.launches.values())
    assert result.trial(winner.trial).memory.weights_gib < 0.6 * result.trials[0].memory.weights_gib
    assert [trial.failure.cause for trial in launches_of(result, "org/damaged")] == ["quality"]
    assert [trial.failure.cause for trial in launches_of(result, "org/odd")] == ["bad_checkpoint"]
    assert "rejected for the quality" in note_on(result, "org/damaged")
    assert "unsupported_model" in note_on(result, "org/odd")
    assert "is not tried: the weights take" in note_on(result, "org/huge")
    assert not result.manifest.dropped_engines


def test_a_checkpoint_that_gains_nothing_is_not_part_of_the_winner():
    world = Scripted(speed=lambda launch: 2 if launch.flags.get("flavour") == "b" else 1)
    result = study(FLAVOURS, world, checkpoints={"org/fp8": FP8})
    assert launches_of(result, "org/fp8")
    assert result.changes == {"flavour": (None, "b")}


def test_a_checkpoint_has_its_own_layouts():
    large = {"intermediate_size": 140_000}
    result = study({TP: [1, 2]}, Scripted(), nodes=(2,), checkpoints={"org/large": large})
    assert {trial.gpus_per_replica for trial in launches_of(result, "org/large")} == {2}
    assert result.baseline.gpus_per_replica == 1


def test_one_that_the_search_had_no_place_for_is_named():
    result = study({}, Scripted(), checkpoints={"org/awq": AWQ, "org/fp8": FP8}, trials=2)
    (waiting,) = {"org/awq", "org/fp8"} - {result.trials[1].config.checkpoint}
    assert "the search ended before its turn" in note_on(result, waiting)


def test_a_checkpoint_does_not_become_the_standard_because_the_baseline_failed():
    world = Scripted(
        damaged=lambda launch: launch.model != "model",
        fails=lambda launch, load: "bad_flag" if launch.model == "model" and "flavour" not in launch.flags else None,
    )
    result = study(FLAVOURS, world, nodes=(2,), checkpoints={"org/damaged": {}})
    assert result.winner.checkpoint == "model"
    assert "rejected for the quality" in note_on(result, "org/damaged")


def test_the_baselines_quantization_flag_is_left_off_for_a_quantized_checkpoint():
    world, own = Scripted(speed=by_model(awq=2)), {"quantization": "fp8"}
    result = study({"quantization": [None, "fp8"]}, world, own=own, checkpoints={"org/awq": AWQ})
    assert result.changes == {"quantization": ("fp8", None), "checkpoint": (None, "org/awq")}
    assert "--quantization" not in result.winner.command


@pytest.mark.slow
@pytest.mark.parametrize("model", ["org/model", "/weights/model"])
@pytest.mark.parametrize("checkpoint", ["org/fp8", "/weights/fp8"])
def test_every_export_loads_the_checkpoint_under_the_name_of_the_model(model, checkpoint):
    result = study({}, Scripted(speed=by_model(fp8=2)), model=model, checkpoints={checkpoint: FP8})
    for kind in FORMATS:
        lines = export(result, result.winner, kind).splitlines()
        words = " ".join(line for line in lines if not line.startswith("#")).translate(dict.fromkeys(b"\"',\\")).split()
        words = [word.removesuffix(":").lstrip("-") for word in words if word != "-"]
        in_container = kind in ("docker", "compose", "k8s")
        loaded = words[words.index("model" if kind == "yaml" else "serve") + 1]
        assert loaded == ("/model" if in_container and checkpoint.startswith("/") else checkpoint), kind
        served = words[words.index("served-model-name") + 1]
        assert served == (model.removeprefix("/weights/") if in_container else model), kind
        assert "checkpoint" not in words or kind == "json"


@pytest.mark.slow
def test_folders_are_compared_by_real_launches_and_the_study_resumes(lab):
    fp8, damaged = str(write_model(lab.path / "fp8", **FP8)), str(write_model(lab.path / "damaged"))
    rules = [{"when": {"model": fp8}, "speed": 3}, {"when": {"model": damaged}, "speed": 9, "fault": "damaged"}]
    lab.engine("vllm", rules=rules)
    command = ["run", lab.study(slo="tpot_p95=30ms"), "--checkpoint", "fp8", "--checkpoint", "./damaged"]
    result = lab.json(*command)
    assert (result["verdict"], result["winner"]["checkpoint"]) == ("better", fp8)
    assert result["checkpoints"] == {fp8: None, damaged: None}
    assert any(f"{damaged} was rejected for the quality" in note for note in result["notes"])
    served = {event["model"]: event["flags"].get("served-model-name") for event in lab.events()}
    assert served == {str(lab.model): None, fp8: str(lab.model), damaged: str(lab.model)}
    assert json.loads(lab.autotune("export", "study", "--format", "json").stdout)["command"][2] == fp8
    assert lab.json(*command) == result
