from dataclasses import replace

import pytest

from autotune.sizing.memory import GIB, Shape, cache_tokens, graphs_gib, indivisible, sequence_gib, weights_gib
from autotune.sizing.model import Attention, Quantization, read_model

LLAMA_8B = read_model(
    {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
)


def shape(**changes):
    return replace(Shape(tp=1, batch=256, token_budget=8192, context=8192, dtype="bfloat16"), **changes)


@pytest.mark.parametrize(
    ("changes", "logged_gib"),
    [({}, 14.99), ({"tp": 4}, 3.77), ({"pp": 2}, 7.51), ({"dtype": "float32"}, 29.98), ({"weight_bits": 8}, 8.49)],
)
def test_weights_match_what_vllm_logs(changes, logged_gib):
    assert weights_gib(LLAMA_8B, shape(**changes)) == pytest.approx(logged_gib, rel=0.01)


def test_an_unknown_architecture_is_weighed_by_its_files():
    model = replace(LLAMA_8B, known=False, checkpoint_bytes=100 * GIB)
    assert weights_gib(model, shape(tp=4)) == 25


@pytest.mark.parametrize(
    ("changes", "kib"), [({}, 128), ({"kv_dtype": "fp8"}, 64), ({"tp": 8}, 16), ({"tp": 16}, 16), ({"pp": 2}, 64)]
)
def test_the_cache_of_one_token(changes, kib):
    assert sequence_gib(LLAMA_8B, shape(**changes), 1) * GIB == kib * 1024


def test_a_latent_cache_is_whole_on_every_gpu():
    model = replace(LLAMA_8B, attention=(Attention(61, 1, 576),))
    assert sequence_gib(model, shape(tp=8), 1) * GIB == sequence_gib(model, shape(), 1) * GIB == 61 * 576 * 2


def test_a_window_and_a_state_do_not_grow_with_the_sequence():
    model = replace(LLAMA_8B, attention=(Attention(32, 8, 256, window=1024),), state=GIB / 2)
    assert sequence_gib(model, shape(), 1024) == sequence_gib(model, shape(), 8192) == 1.125


def test_cache_tokens():
    assert cache_tokens(LLAMA_8B, shape(), 2) == 16384
    assert cache_tokens(LLAMA_8B, shape(), -1) == 0


def test_graphs_take_more_for_larger_batches_and_nothing_in_eager_mode():
    sizes = [graphs_gib(LLAMA_8B, shape(graph_batch=batch)) for batch in (0, 64, 512)]
    assert 0 == sizes[0] < sizes[1] < sizes[2] < 1


@pytest.mark.parametrize(
    ("model", "changes", "reason"),
    [
        (LLAMA_8B, {"tp": 3}, "32 attention heads"),
        (replace(LLAMA_8B, heads=24), {"tp": 6}, "8 KV heads"),
        (LLAMA_8B, {"pp": 64}, "pipeline stages"),
        (LLAMA_8B, {"expert_parallel": True}, "experts"),
        (replace(LLAMA_8B, mlp_width=1536, quantization=Quantization("fp8", 8, 128)), {"tp": 8}, "blocks of 128"),
    ],
)
def test_what_does_not_divide(model, changes, reason):
    assert reason in indivisible(model, shape(**changes))
    assert indivisible(model, shape(tp=4)) is None
