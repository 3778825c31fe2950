"""Parameter counts are the makers' published ones."""

import pytest

from autotune.sizing.model import Attention, read_model


def settings(family, hidden, layers, heads, kv_heads, width, vocabulary, **more):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": width, "vocab_size": vocabulary}
    return {"model_type": family, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | more


LLAMA_8B = settings("llama", 4096, 32, 32, 8, 14336, 128256)
MIXTRAL = settings("mixtral", 4096, 32, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2)
DEEPSEEK_V3 = settings("deepseek_v3", 7168, 61, 128, 128, 18432, 129280, first_k_dense_replace=3, v_head_dim=128)
DEEPSEEK_V3 |= {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
DEEPSEEK_V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
GEMMA_2 = settings("gemma2", 4608, 46, 32, 16, 36864, 256000, head_dim=128, sliding_window=4096)


@pytest.mark.parametrize(
    ("config", "billions", "attention"),
    [
        (LLAMA_8B, 8.03, [Attention(32, 8, 256)]),
        (settings("llama", 4096, 32, 32, None, 11008, 32000), 6.74, [Attention(32, 32, 256)]),
        (MIXTRAL, 46.7, [Attention(32, 8, 256)]),
        (DEEPSEEK_V3, 671, [Attention(61, 1, 576)]),
        (GEMMA_2, 27.2, [Attention(23, 16, 256), Attention(23, 16, 256, 4096)]),
    ],
    ids=["GQA", "MHA", "MoE", "MLA", "sliding window"],
)
def test_size_and_cached_layers(config, billions, attention):
    model = read_model(config)
    assert model.known
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.005)
    assert list(model.attention) == attention


def test_a_token_passes_through_only_its_experts():
    model = read_model(MIXTRAL)
    assert model.parameters - model.experts * (1 - model.active_share) == pytest.approx(12.9e9, rel=0.01)


def test_a_window_that_is_switched_off_is_ignored():
    model = read_model(LLAMA_8B | {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False})
    assert model.attention == (Attention(32, 8, 256),)


def test_a_hybrid_caches_in_some_layers_and_keeps_a_state_in_the_rest():
    config = settings("qwen3_next", 2048, 48, 16, 2, 5120, 151936, head_dim=256, full_attention_interval=4)
    config |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    model = read_model(config | {"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    assert model.attention == (Attention(12, 2, 512),)
    assert model.state == 36 * 32 * 128 * 128


def test_a_multimodal_config_nests_its_language_model():
    vision = {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096}
    model = read_model({"model_type": "llava", "text_config": LLAMA_8B, "vision_config": vision})
    assert (model.family, model.known) == ("llama", True)
    assert model.parameters - read_model(LLAMA_8B).parameters == pytest.approx(0.3e9, rel=0.02)


@pytest.mark.parametrize(
    ("section", "bits", "block", "activation_bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.156, 128, 16),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8, 128, 8),
        ({"quant_method": "mxfp4"}, 4.25, None, 16),
        ({"quant_algo": "NVFP4"}, 4.5, None, 4),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, None, 16),
        ({"config_groups": {"all": {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}}}, 8, None, 8),
    ],
)
def test_quantized_checkpoints(section, bits, block, activation_bits):
    found = read_model(LLAMA_8B | {"quantization_config": section}).quantization
    assert (found.bits, found.block, found.activation_bits) == (pytest.approx(bits, abs=0.001), block, activation_bits)


@pytest.mark.parametrize(
    "config",
    [
        {},
        LLAMA_8B | {"model_type": "new"},
        LLAMA_8B | {"hidden_size": "wide"},
        LLAMA_8B | {"quantization_config": {"quant_method": "new"}},
    ],
)
def test_what_cannot_be_read_is_only_a_guess(config):
    model = read_model(config)
    assert not model.known
    assert model.parameters > 0


def test_yarn_stretches_the_context():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read_model(LLAMA_8B | {"max_position_embeddings": 32768, "rope_scaling": rope}).max_context == 131072
