"""What a checkpoint's own files add to its config: headers, quantization files and ignore lists."""

import json
import math
import struct

import pytest

from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.errors import InputError
from autotune.sizing.cards import card_of_type
from autotune.sizing.hub import describe, describe_draft, locate
from autotune.sizing.memory import GIB, weights_gib
from autotune.sizing.model import read_model
from tests.sizing.test_memory import shape
from tests.sizing.test_model import DEEPSEEK_V3, LLAMA_8B, settings

BYTES = {"BF16": 2, "F8_E4M3": 1, "F32": 4, "I32": 4, "U8": 1}
NEW = settings("new", 1024, 2, 8, 8, 4096, 1000, num_nextn_predict_layers=1)
TABLES = {"model.embed_tokens.weight": ("BF16", 1000, 1024), "lm_head.weight": ("BF16", 1000, 1024)}
ATTENTION, MLP = 32 * 2 * 4096 * (4096 + 1024), 32 * 3 * 4096 * 14336


def layers(count=2, **tensors):
    return {f"model.layers.{n}.odd.{name}": tensor for n in range(count) for name, tensor in tensors.items()}


def checkpoint(folder, config, tensors=None, shard="model.safetensors", **files):
    """Headers without the data behind them."""
    header, offset = {}, 0
    for name, (dtype, *sizes) in (tensors or {}).items():
        start, offset = offset, offset + BYTES[dtype] * math.prod(sizes)
        header[name] = {"dtype": dtype, "shape": sizes, "data_offsets": [start, offset]}
    text = json.dumps(header).encode()
    (folder / shard).write_bytes(struct.pack("<Q", len(text)) + text)
    for name, content in ({"config": config} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return describe(locate(str(folder)))


def test_a_new_family_is_counted_from_its_headers_and_ruled_out_for_its_weights(tmp_path):
    model = checkpoint(tmp_path, NEW, TABLES | layers(weight=("BF16", 2**15, 2**20)))
    assert (model.known, model.counted, model.parameters) == (False, True, 2**36 + 2 * 1024_000)
    vllm, where = ENGINES["vllm"], Setting(model, card_of_type("H100"), "0.35.0")
    assert "the weights take 128.0 GiB" in assess(vllm, {}, where, 8).ruled_out
    assert assess(vllm, {"tensor-parallel-size": 2}, where, 8).ruled_out is None


def test_a_family_with_names_of_its_own_is_counted_exactly(tmp_path):
    tensors = {"tokens": ("BF16", 500, 64), "stack.40.w": ("F8_E4M3", 640, 64)}
    model = checkpoint(tmp_path, {"model_type": "new", "width": 64}, tensors)
    assert model.parameters == 1140 * 64
    assert weights_gib(model, shape()) * GIB == pytest.approx(1640 * 64)


def test_packed_weights_are_unpacked_and_their_scales_only_weigh(tmp_path):
    packed = layers(qweight=("I32", 1024, 512), scales=("BF16", 8, 4096))
    model = checkpoint(tmp_path, NEW | {"quantization_config": {"quant_method": "awq", "bits": 4}}, TABLES | packed)
    assert model.dense == 2 * 1024 * 4096
    assert weights_gib(model, shape()) * GIB == 2 * (4 * 1024 * 512 + 2 * 8 * 4096) + 4 * 1024_000


@pytest.mark.parametrize("head", ["model.layers.2.eh_proj.weight", "mtp.layers.0.mlp.up_proj.weight", None])
def test_mtp_heads_count_apart_and_only_if_their_weights_are_there(tmp_path, head):
    heads = {head: ("BF16", 100, 100)} if head else {}
    model = checkpoint(tmp_path, NEW, TABLES | layers(weight=("BF16", 10, 10)) | heads)
    assert (model.dense, model.mtp and model.mtp.dense, model.lacks_mtp) == (200, head and 10_000, not head)


@pytest.mark.parametrize(("count", "shard"), [(1, "model.safetensors"), (2, "model-00001-of-00002.safetensors")])
def test_a_part_of_a_checkpoint_is_not_counted(tmp_path, count, shard):
    model = checkpoint(tmp_path, NEW | {"model_type": "llama"}, TABLES | layers(count, weight=("BF16", 10, 10)), shard)
    assert not model.counted
    assert model.mtp


def test_a_broken_header_leaves_the_arithmetic(tmp_path):
    checkpoint(tmp_path, LLAMA_8B)
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs")
    assert describe(locate(str(tmp_path))).parameters == read_model(LLAMA_8B).parameters


def test_modelopts_own_file_quantizes_the_weights_and_the_cache(tmp_path):
    scheme = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["model.layers.*.self_attn*"]}
    model = checkpoint(tmp_path, LLAMA_8B, hf_quant_config={"quantization": scheme})
    assert model.dense * model.stored_bytes[0] == pytest.approx(2 * ATTENTION + 4.5 / 8 * MLP)
    assert ENGINES["vllm"].shape({}, Setting(model, card_of_type("B200"), "0.35.0")).kv_bytes == 1


@pytest.mark.parametrize(
    ("key", "entries", "left_alone"),
    [
        ("ignore", ["lm_head", "re:.*self_attn.*"], ATTENTION),
        ("ignore", ["re:(", "model.visual*", "model.vision_tower.encoder.layers.0.mlp.up_proj"], 0),
        ("ignore", ["model.language_model.layers.1.mlp*"], MLP / 32),
        ("modules_to_not_convert", ["model.layers.1"], (ATTENTION + MLP) / 32),
        ("modules_to_not_convert", ["down_proj"], MLP / 3),
        ("ignored_layers", ["gate", "model.layers.0.mlp.gate", "re:.*mlp.gate$"], 0),
    ],
)
def test_what_an_ignore_list_names_keeps_its_16_bits(key, entries, left_alone):
    model = read_model(LLAMA_8B | {"quantization_config": {"quant_method": "fp8", key: entries}})
    assert model.dense * model.stored_bytes[0] == pytest.approx(ATTENTION + MLP + left_alone)


NEMOTRON_H = settings("nemotron_h", 4096, 52, 32, 8, 21504, 131072, mamba_num_heads=128, mamba_head_dim=64, n_groups=8)
NEMOTRON_H |= {"hybrid_override_pattern": "M-" * 24 + "*" * 4, "ssm_state_size": 128}
JAMBA = settings("jamba", 4096, 32, 32, 8, 14336, 65536, attn_layer_period=8, attn_layer_offset=4, mamba_d_state=16)
JAMBA |= {"num_experts": 16, "num_experts_per_tok": 2, "expert_layer_period": 2}
BAMBA = settings("bamba", 4096, 32, 32, 8, 14336, 128256, attn_layer_indices=[9, 18, 27], mamba_n_heads=128)
BAMBA |= {"mamba_d_head": 64, "mamba_d_state": 128}


@pytest.mark.parametrize(
    ("config", "billions", "caching", "state"),
    [(NEMOTRON_H, 8.1, 4, 24 * 8192 * 131), (JAMBA, 51.6, 4, 28 * 8192 * 19), (BAMBA, 9.78, 3, 29 * 8192 * 131)],
)
def test_mamba_hybrids(config, billions, caching, state):
    model = read_model(config)
    assert (model.known, model.attention[0].layers, model.state) == (True, caching, state)
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.01)


def test_an_mtp_head_is_one_more_layer():
    head = read_model(DEEPSEEK_V3 | {"num_nextn_predict_layers": 1}).mtp
    assert head.dense + head.experts == pytest.approx(11.5e9, rel=0.01)  # DeepSeek's figure.
    assert read_model(DEEPSEEK_V3).mtp is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden_size": 2048}, "model"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "eagle"),
        ({"draft_vocab_size": 32000}, "eagle3"),
        ({"speculators_model_type": "eagle3", "transformer_layer_config": LLAMA_8B}, "eagle3"),
    ],
)
def test_the_kind_of_a_draft(tmp_path_factory, changes, expected):
    checkpoint(folder := tmp_path_factory.mktemp("draft"), LLAMA_8B | changes)
    assert describe_draft(str(folder), read_model(LLAMA_8B)).method == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 32000}, "tokenizer"),
        ({"draft_vocab_size": 32000, "hidden_size": 8192}, "trained for this model"),
        ({"architectures": ["DFlashDraftModel"]}, "--set or --space"),
    ],
)
def test_a_draft_that_cannot_serve_is_refused(tmp_path, changes, message):
    checkpoint(tmp_path, LLAMA_8B | changes)
    with pytest.raises(InputError, match=message):
        describe_draft(str(tmp_path), read_model(LLAMA_8B))


@pytest.mark.parametrize(
    ("spelling", "name", "per_node"),
    [
        ("NVIDIA B300 SXM6 AC", "B300", 8),
        ("gb300", "GB300", 4),
        ("NVIDIA GH200 480GB", "GH200", 1),
        ("NVIDIA GH200 144G HBM3e", "GH200-144GB", 2),
        ("NVIDIA GB10", "GB10", 1),
        ("rtxpro6000", "RTX PRO 6000", 8),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server", 8),
    ],
)
def test_recent_cards(spelling, name, per_node):
    card = card_of_type(spelling)
    assert (card.name, card.per_node) == (name, per_node)


def test_several_cards_are_refused_and_not_taken_for_one():
    with pytest.raises(InputError, match="one card"):
        card_of_type("H100,H200,L40S")
