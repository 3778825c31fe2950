"""Kinds of trouble that public reports showed. Each test names its source."""

import pytest

from autotune.doctor import slow_paths
from autotune.doctor.diagnosis import describe
from autotune.jobs.doctor import doctor
from tests.standin.lab import write_model

POD = """\
apiVersion: v1
kind: Pod
metadata: {{name: llm}}
spec:
  containers:
    - name: engine
      image: vllm/vllm-openai:v0.33.0
      args: [{model}]
      env: {env}
      resources: {{limits: {{cpu: "4", nvidia.com/gpu: 1}}}}
"""


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", max_position_embeddings=131072)


def remedies(**evidence):
    return {finding.cause: finding.remedy for finding in doctor(**evidence).findings}


def of_log(tmp_path, text):
    (tmp_path / "engine.log").write_text(text)
    return remedies(log=tmp_path / "engine.log")


@pytest.mark.parametrize(
    ("command", "load", "advised"),
    [
        ("vllm serve {} --max-num-batched-tokens 8192", {"concurrency": 3}, "Lower --max-num-batched-tokens, or set"),
        ("vllm serve {} --max-num-batched-tokens 8192", {"observed_tok_per_s": 0.5}, "--long-prefill-token-threshold"),
        ("sglang serve --model-path {}", {"concurrency": 4}, "Lower --chunked-prefill-size, and add --enable-mixed"),
    ],
)
def test_answers_that_starve_behind_long_prompts_need_smaller_steps(model, command, load, advised):
    """blazux/qwen3.8-Flash-DGX, issue 9."""
    found = remedies(command=command.format(model), gpu_type="L40S", input_tokens=90_000, **load)
    assert advised in found["prefill_starves_decode"]
    assert not found.keys() & {"prefill_chunk_too_small", "too_little_load"}


@pytest.mark.parametrize(
    ("flags", "load"),
    [
        ("", {"input_tokens": 90_000, "concurrency": 1}),
        ("", {"input_tokens": 2000, "concurrency": 64}),
        ("--long-prefill-token-threshold 512", {"input_tokens": 90_000, "concurrency": 3}),
    ],
)
def test_nothing_starves_alone_behind_short_prompts_or_in_small_steps(model, flags, load):
    assert "prefill_starves_decode" not in remedies(command=f"vllm serve {model} {flags}", gpu_type="H100", **load)


def test_a_log_shows_starving_answers(tmp_path):
    line = "INFO vllm Avg prompt throughput: 7200.0 tokens/s, Avg generation throughput: {} tokens/s, Running: 3 reqs\n"
    assert "Lower --max-num-batched-tokens" in of_log(tmp_path, line.format(0.6))["prefill_starves_decode"]
    assert "prefill_starves_decode" not in of_log(tmp_path, line.format(150.0))


def test_a_cpu_quota_needs_a_limit_on_threads(model, tmp_path):
    """vLLM issue 49013."""

    def found(command):
        return remedies(command=command, gpu_type="H100", observed_tok_per_s=70)

    pod = tmp_path / "pod.yaml"
    pod.write_text(POD.format(model=model, env="[]"))
    assert "OMP_NUM_THREADS" in found(str(pod))["cpu_quota"] and "normal_speed" not in found(str(pod))
    assert "cpu_quota" in found(f"docker run --cpus 4 vllm/vllm-openai {model}")
    pod.write_text(POD.format(model=model, env='[{name: OMP_NUM_THREADS, value: "4"}]'))
    assert "cpu_quota" not in found(str(pod))


@pytest.mark.parametrize(
    "error",
    [
        "TypeError: Glm4vProcessor.__init__() got multiple values for argument 'tokenizer'",
        "RuntimeError: tokenizers>=0.21,<0.22 is required for a normal functioning of this module",
        "RuntimeError: flashinfer-cubin and flashinfer version mismatch",
        "  File \"/v/site-packages/transformers/processing_utils.py\", line 9, in from_args\nKeyError: 'video'",
    ],
)
def test_libraries_that_do_not_go_together_are_a_broken_install(tmp_path, error):
    """The first is from zai-org/GLM-V, issue 8."""
    assert "transformers" in of_log(tmp_path, f"Traceback (most recent call last):\n{error}\n")["broken_install"]


@pytest.mark.parametrize(
    "error",
    [
        "ValueError: think_end_token '</think>' must encode to exactly one token for constrained reasoning.",
        "RuntimeError: Mistral parser could not locate the tool call token in the tokenizer!",
    ],
)
def test_a_parser_that_lacks_its_tokens_is_named(tmp_path, error):
    """SGLang issue 24843, and vLLM's source."""
    assert "--reasoning-parser and --tool-call-parser" in of_log(tmp_path, error)["bad_flag"]


def test_without_a_cause_it_says_what_it_could_not_check(model):
    said = describe(doctor(command=f"vllm serve {model}", gpu_type="H100", observed_tok_per_s=70))
    unchecked = said.partition("Not checked:")[2]
    assert "--log" in unchecked and "--url" in unchecked and "host" in unchecked and "--command" not in unchecked
    assert "nor rules one out" in " ".join(said.split())


def test_the_table_of_slow_paths_uses_just_the_conditions_that_exist():
    assert {path.when for path in slow_paths.PATHS} == slow_paths._CONDITIONS.keys()
