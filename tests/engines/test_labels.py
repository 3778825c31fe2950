"""A trial is labelled with what its engine really runs."""

import pytest

from autotune.engines import ENGINES
from autotune.engines.space import Overrides, build_space
from autotune.records import Config
from autotune.spec.space import parse_space
from autotune.study.trials.label import own_choices
from tests.engines.sampling import setting

VLLM, SEQS, TOKENS = ENGINES["vllm"], "max-num-seqs", "max-num-batched-tokens"
THROUGHPUT = {"performance-mode": "throughput"}
LOW_LATENCY = {"data-parallel-size": 8, "enable-expert-parallel": True, "all2all-backend": "deepep_low_latency"}


def space_of(**wishes):
    return build_space(VLLM, setting(VLLM), 8, Overrides(**wishes))


@pytest.mark.parametrize("how", ["own", "pinned"])
@pytest.mark.parametrize(
    ("flags", "sequences", "tokens"),
    [
        ({}, 1024, 8192),
        (THROUGHPUT, 2048, 16384),
        ({TOKENS: 768}, 768, 768),
        ({"enable-chunked-prefill": False, "max-model-len": 20000}, 1024, 20000),
        (LOW_LATENCY, 256, 256),
    ],
)
def test_a_baseline_has_the_defaults_that_its_flags_bring_and_its_command_is_untouched(how, flags, sequences, tokens):
    space = space_of(**{how: flags})
    baseline = next(space.first_configs())
    assert (baseline.knobs[SEQS], baseline.knobs[TOKENS]) == (sequences, tokens)
    assert sequences in space.knobs[SEQS].values
    assert space.flags_of(baseline) == flags


def test_a_value_is_left_off_only_where_it_is_that_commands_default():
    pinned = space_of(pinned=THROUGHPUT)
    assert pinned.flags_of(pinned.config({SEQS: 1024})) == THROUGHPUT | {SEQS: 1024}
    assert space_of().flags_of(space_of().config({SEQS: 512, TOKENS: 512})) == {SEQS: 512, TOKENS: 512}
    for space in (
        space_of(added=parse_space({"performance-mode": ["balanced", "throughput"]})),
        space_of(own={}, pinned=THROUGHPUT),
    ):
        assert next(space.first_configs()).knobs[SEQS] == 1024
        assert space.flags_of(space.config(THROUGHPUT)) == THROUGHPUT | {SEQS: 1024, TOKENS: 8192}


@pytest.mark.parametrize(
    "line",
    [
        "max_running_requests is capped to 37 by the mamba state cache (max_mamba_cache_size=111, 3 state slots",
        "max_running_requests was reduced from the requested 256 to 37 (per dp worker) due to the available KV cache",
        "Post-capture KV sizing: capping max_running_requests 256 -> 37 (decode CUDA graph max_bs)",
        "Post-capture KV sizing: max_running_requests 256 -> 37\nmax_running_requests is capped to 90 by the mamba",
    ],
)
def test_every_cap_that_sglang_puts_on_its_batch_is_read(line):
    startup = ENGINES["sglang"].read_log(f"[2026-01-02 03:04:05 TP0] {line}\n")
    assert own_choices(Config("sglang", {"max-running-requests": 256}), startup) == {"max-running-requests": 37}


def test_lmdeploys_capacity_is_read_from_its_real_log():
    log = (
        "2026-12-25 15:47:16,466 - lmdeploy - INFO - base.py:439 - Building CacheEngine with config: \n"
        "CacheConfig(max_batches=1024, block_size=128, num_cpu_blocks=0, num_gpu_blocks=11010, kernel_block_size=64, "
        "window_size=-1)\n"
    )
    assert ENGINES["lmdeploy"].read_log(log).kv_cache_tokens == 11010 * 128


@pytest.mark.parametrize(
    ("engine", "line", "missing"),
    [
        ("vllm", "FlashInfer kernels are disabled: flashinfer-cubin is not installed and nvcc", ["FlashInfer"]),
        ("vllm", "DeepGEMM kernels are disabled: DeepGEMM's JIT needs nvcc 12.9 or newer", ["DeepGEMM"]),
        ("vllm", "FlashInfer top-p/top-k sampling disabled via VLLM_USE_FLASHINFER_SAMPLER=0.", []),
        ("lmdeploy", "For higher performance, please install FlashAttention-3 https://x", ["FlashAttention-3"]),
    ],
)
def test_missing_kernels_are_read_once_from_the_log(engine, line, missing):
    assert ENGINES[engine].read_log(f"WARNING {line}\n" * 2).missing_kernels == missing
