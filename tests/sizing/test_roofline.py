from dataclasses import replace

import numpy as np
import pytest

from autotune.sizing.cards import card_of_type
from autotune.sizing.memory import Shape, sequence_gib
from autotune.sizing.model import read_model
from autotune.sizing.roofline import (
    PARTS,
    Lengths,
    load_curve,
    max_decode_tok_per_s,
    max_link_tok_per_s,
    max_prefill_tok_per_s,
)

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
COMMAND_R_PLUS = {"model_type": "cohere", "hidden_size": 12288, "intermediate_size": 33792, "num_hidden_layers": 64}
COMMAND_R_PLUS |= {"num_attention_heads": 96, "num_key_value_heads": 8, "vocab_size": 256000}
MODEL, H100, CHAT = read_model(LLAMA), card_of_type("H100"), Lengths(1024, 256)
SHAPE = Shape(tp=1, batch=1024, token_budget=8192, context=8192, dtype="bfloat16", graph_batch=512)
USERS = 2.0 ** np.arange(11)


def curve(lengths=CHAT, card=H100, kv_cache_gib=1000, **changes):
    return load_curve(MODEL, card, replace(SHAPE, **changes), lengths, kv_cache_gib, USERS)


def test_bandwidth_caps_one_stream_of_command_r_plus_near_130_tokens_a_second():
    assert max_decode_tok_per_s(read_model(COMMAND_R_PLUS), H100, replace(SHAPE, tp=8)) == pytest.approx(130, rel=0.02)


def test_one_stream_reads_only_the_experts_that_it_uses():
    sparse = read_model(LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 1})
    assert max_decode_tok_per_s(sparse, H100, SHAPE) == pytest.approx(max_decode_tok_per_s(MODEL, H100, SHAPE))


@pytest.mark.parametrize("lengths", [CHAT, Lengths(16, 2048), Lengths(8000, 16), Lengths(100, 1), Lengths(4000, 1)])
@pytest.mark.parametrize("changes", [{}, {"tp": 4}, {"pp": 2}, {"token_budget": 1024}, {"weight_bits": 8}])
def test_a_curve_stays_under_the_ceilings(lengths, changes):
    estimate, shape = curve(lengths, **changes), replace(SHAPE, **changes)
    assert (1000 / estimate.tpot_ms < max_decode_tok_per_s(MODEL, H100, shape)).all()
    prompt_tok_per_s = estimate.output_tok_per_s / lengths.output_tokens * lengths.input_tokens
    assert (prompt_tok_per_s < max_prefill_tok_per_s(MODEL, H100, shape)).all()
    assert (np.diff(estimate.tpot_ms) >= 0).all()
    assert estimate.shares.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("cap", [{"batch": 32}, {"kv_cache_gib": 32 * sequence_gib(MODEL, SHAPE, 1280)}])
def test_past_a_full_batch_or_cache_users_only_queue(cap):
    estimate = curve(**cap)
    assert estimate.output_tok_per_s[5:] == pytest.approx(estimate.output_tok_per_s[5])
    assert estimate.output_tok_per_s[4] < estimate.output_tok_per_s[5]
    assert estimate.tpot_ms[6] == pytest.approx(estimate.tpot_ms[5])
    assert estimate.ttft_ms[6] > 5 * estimate.ttft_ms[5]


def test_the_bottleneck_moves_from_weights_to_compute_and_over_pcie_to_the_link():
    assert [PARTS[shares.argmax()] for shares in curve(Lengths(1024, 64)).shares[[0, -1]]] == ["weights", "compute"]
    assert PARTS[curve(card=card_of_type("L40S"), tp=8).shares[6].argmax()] == "interconnect"
    assert max_link_tok_per_s(MODEL, H100, SHAPE) is None


def test_graphs_a_small_cache_type_and_a_prefix_cache_each_help():
    assert curve(graph_batch=0).tpot_ms[0] > 1.2 * curve().tpot_ms[0]
    assert curve(kv_dtype="fp8").tpot_ms[7] < 0.95 * curve().tpot_ms[7]
    shared = Lengths(1024, 256, shared=0.9)
    assert curve(shared).ttft_ms[5] < curve(shared, prefix_cache=False).ttft_ms[5] / 2


def test_a_token_budget_just_over_the_graph_size_is_a_trough():
    """An 8B model on an H200 gave 1,520, 1,182 and 1,514 tokens/s at 32 users with these budgets."""

    def depth(graph_batch):
        small, middle, large = (
            curve(Lengths(2048, 128), card_of_type("H200"), token_budget=budget, graph_batch=graph_batch)
            for budget in (512, 1024, 2048)
        )
        return middle.output_tok_per_s[5] / min(small.output_tok_per_s[5], large.output_tok_per_s[5])

    assert 1182 / 1514 < depth(graph_batch=512) < 1, "one host's trough is a prior, and counts only in part"
    assert depth(graph_batch=2048) >= 1, "with graphs for every step there is none"
