import json

from typer.testing import CliRunner

from autotune.cli.main import app
from tests.engines.sampling import HEAD
from tests.engines.test_levers import DEEPSEEK
from tests.standin.lab import write_model


def planned(folder, config, *flags):
    done = CliRunner().invoke(app, ["plan", "--json", "--model", str(write_model(folder, **config)), *flags])
    assert done.exit_code == 0, done.exception
    return json.loads(done.stdout)


def test_the_standard_deepseek_deployment_is_in_the_space_and_fits(tmp_path):
    plan = planned(tmp_path, DEEPSEEK, "--gpu-type", "H200", "--gpus", "8")
    (wide, *_) = (each for each in plan["candidates"] if each["knobs"]["data-parallel-size"] == 8)
    assert (wide["fits"], wide["gpus_per_replica"], wide["flags"]["enable-expert-parallel"]) == (True, 8, True)
    assert plan["space"]["vllm"]["data-parallel-size"] == [1, 2, 4, 8]
    assert '{"method":"mtp","num_speculative_tokens":2}' in plan["space"]["vllm"]["speculative-config"]
    assert plan["bundles"]["vllm"]["data-parallel-attention"][-1].items() <= wide["knobs"].items()


def test_it_says_when_a_layout_needs_more_than_one_node(tmp_path):
    plan = planned(tmp_path, DEEPSEEK, "--gpu-type", "H100", "--gpus", "16")
    (spanning,) = (each for each in plan["candidates"] if each["knobs"]["tensor-parallel-size"] == 16)
    assert (spanning["fits"], spanning["nodes"]) == (False, 2)
    assert spanning["reason"].startswith("it needs 2 nodes of 8 x H100")
    assert max(plan["space"]["vllm"]["tensor-parallel-size"]) == 8
    assert any("needs 2 nodes" in note for note in planned(tmp_path, DEEPSEEK, "--gpu-type=H100", "--gpus=8")["notes"])


def test_a_draft_enters_the_space_or_the_notes(tmp_path):
    draft = str(write_model(tmp_path / "head", **HEAD))
    flags = ["--gpu-type", "H100", "--engine", "sglang,lmdeploy", "--draft", draft]
    plan = planned(tmp_path / "model", {"model_type": "mistral"}, *flags)
    assert plan["space"]["sglang"]["speculative-draft-model-path"] == [None, draft]
    assert any(note.startswith(f"--draft {draft} is not tried on lmdeploy") for note in plan["notes"])


def test_images_enter_the_space_and_their_tags_give_the_release(tmp_path):
    old, new = "vllm/vllm-openai:v0.19.1", "vllm/vllm-openai:v0.35.0"
    plan = planned(tmp_path, {}, "--gpu-type=H100", "--image", old, "--image", new)
    assert plan["space"]["vllm"]["image"] == [None, new]
    assert any(note.startswith("For vllm 0.19.1.") for note in plan["notes"])


def test_an_old_release_is_advised_only_what_it_has(tmp_path):
    """SGLang 0.4.9 has no `sglang` command, no --cuda-graph-max-bs-decode and no NGRAM."""
    own = f"python3 -m sglang.launch_server --model-path {tmp_path} --max-running-requests 4 --stream-interval 2"
    plan = planned(tmp_path, {}, "--gpu-type=L4", "--baseline", f"docker run lmsysorg/sglang:v0.4.9.post6-cu126 {own}")
    assert plan["recommendation"]["command"].startswith("python3 -m sglang.launch_server --model-path")
    assert plan["recommendation"]["choice"]["flags"].get("max-running-requests", float("inf")) > 4
    old = {"max-running-requests", "mem-fraction-static", "kv-cache-dtype", "quantization", "dtype", "context-length"}
    for each in plan["candidates"]:
        assert each["flags"].keys() - old == {"stream-interval"} and each["flags"]["stream-interval"] == 2


def test_a_release_that_is_only_guessed_is_named(tmp_path):
    notes = planned(tmp_path, {}, "--gpu-type=H100", "--image", "vllm/vllm-openai:latest")["notes"]
    assert any(note.startswith("The tag of vllm/vllm-openai:latest names no release") for note in notes)
