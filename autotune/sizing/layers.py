"""What each layer of a model holds: its weight matrices, and what it keeps of a sequence."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from autotune.sizing.config import ModelConfig

_UNGATED = {"phi", "starcoder2", "gpt2", "gpt_neox", "opt", "nemotron", "nemotron_h"}
_WINDOWED = ("sliding_attention", "chunked_attention")
# In these families a layer is one block: a mixer or a feed-forward network, not both.
_SINGLE_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


@dataclass(frozen=True)
class Attention:
    """Layers that cache alike. `width` is the numbers that one KV head keeps for one token."""

    layers: int
    kv_heads: int
    width: int
    window: int | None = None


@dataclass(frozen=True)
class Matrix:
    """`name` is the usual one inside a layer, as in self_attn.q_proj. Each routed expert has a copy."""

    name: str
    rows: int
    columns: int
    copies: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.copies

    @property
    def is_routed(self) -> bool:
        return self.name.startswith("mlp.experts.")


@dataclass(frozen=True)
class Block:
    """A part of a layer. `state` is the 16-bit numbers that it keeps for each sequence, whatever its length."""

    matrices: tuple[Matrix, ...] = ()
    cache: Attention | None = None
    state: int = 0


@dataclass(frozen=True)
class Widths:
    """The widths of the feed-forward networks, and the number of experts."""

    dense: int
    expert: int
    shared: int
    experts: int
    per_token: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Widths":
        number = config.number
        dense = number("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner") or 4 * config.hidden
        experts = number("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
        if experts <= 1:
            return cls(number("shared_intermediate_size") or dense, 0, 0, 0, 0)
        expert = number("moe_intermediate_size", "intermediate_size")
        shared = number(
            "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
        )
        shared = shared or number("n_shared_experts", "num_shared_experts") * expert
        shared += dense if config.values.get("enable_moe_block") else 0
        per_token = number("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts") or 1
        return cls(dense, expert, shared, experts, min(per_token, experts))


def read_layers(config: ModelConfig) -> list[list[Block]]:
    if kinds := _single_blocks(config):
        return [[block(config, kind)] for kind in kinds]
    kinds = _mixers(config)
    beside = [block(config, "mamba")] if config.family == "falcon_h1" else []
    return [
        [block(config, kind), *beside, block(config, "moe" if _is_sparse(config, index) else "mlp")]
        for index, kind in enumerate(kinds)
    ]


def cached(blocks: list[Block]) -> tuple[Attention, ...]:
    counts = Counter(each.cache for each in blocks if each.cache)
    groups = (replace(cache, layers=count) for cache, count in counts.items())
    return tuple(sorted(groups, key=lambda group: group.window or 0))


def _single_blocks(config: ModelConfig) -> list[str]:
    if isinstance(pattern := config.values.get("hybrid_override_pattern"), str):
        return [_SINGLE_BLOCKS.get(letter, "mlp") for letter in pattern[: config.layers]]
    if config.family == "nemotron_h":
        return list(map(str, config.listed("layers_block_type")[: config.layers]))
    return ["mamba"] * config.layers if config.family in ("mamba", "mamba2", "falcon_mamba") else []


def _mixers(config: ModelConfig) -> list[str]:
    number, places = config.number, range(config.layers)
    if listed := config.listed("layer_types", "layers_block_type"):
        return list(map(str, listed[: config.layers]))
    if isinstance(linear := config.section("linear_attn_config").get("kda_layers"), list):
        return ["linear_attention" if index + 1 in linear else "attention" for index in places]
    if indices := config.listed("attn_layer_indices"):
        return ["attention" if index in indices else "mamba" for index in places]
    if period := number("attn_layer_period"):
        return ["attention" if index % period == number("attn_layer_offset") else "mamba" for index in places]
    if period := number("full_attention_interval"):
        return ["linear_attention" if (index + 1) % period else "attention" for index in places]
    if config.values.get("use_sliding_window") is False or not number("sliding_window", "attention_chunk_size"):
        return ["attention"] * config.layers
    if period := number("sliding_window_pattern"):
        return ["sliding_attention" if (index + 1) % period else "attention" for index in places]
    return ["attention" if index < number("max_window_layers") else "sliding_attention" for index in places]


def _is_sparse(config: ModelConfig, index: int) -> bool:
    if listed := config.listed("moe_layer_freq"):
        return bool(listed[min(index, len(listed) - 1)])
    step = config.number("interleave_moe_layer_step", "decoder_sparse_step", "moe_layer_freq", "expert_layer_period")
    place = index - config.number("first_k_dense_replace", "num_dense_layers")
    return place >= 0 and (place + 1) % (step or 1) == 0 and index not in config.listed("mlp_only_layers")


def block(config: ModelConfig, kind: str) -> Block:
    hidden = config.hidden
    if kind in ("mlp", "moe"):
        return _feed_forward(config, kind == "moe")
    if kind == "conv":
        return Block((Matrix("conv.in_proj", hidden, 3 * hidden), Matrix("conv.out_proj", hidden, hidden)))
    if kind in ("mamba", "linear_attention"):
        recurrent = _linear_attention(config) or _mamba(config)
        wide = "float32" in map(config.values.get, ("mamba_ssm_dtype", "mamba_ssm_cache_dtype"))
        return replace(recurrent, state=2 * recurrent.state) if wide else recurrent
    return _latent_attention(config) if config.number("kv_lora_rank") else _attention(config, kind in _WINDOWED)


def _feed_forward(config: ModelConfig, sparse: bool) -> Block:
    widths, hidden = Widths.of(config), config.hidden
    names = ("up_proj", "down_proj") if config.family in _UNGATED else ("gate_proj", "up_proj", "down_proj")
    if not (sparse and widths.experts):
        return Block(tuple(Matrix(f"mlp.{name}", hidden, widths.dense) for name in names))
    latent = config.number("moe_latent_size")  # The experts may work on a narrower copy of the hidden state.
    routed = (Matrix(f"mlp.experts.0.{name}", latent or hidden, widths.expert, widths.experts) for name in names)
    shared = (Matrix(f"mlp.shared_experts.{name}", hidden, widths.shared) for name in names if widths.shared)
    narrowing = (Matrix(f"mlp.{name}_latent_proj", hidden, latent) for name in ("fc1", "fc2") if latent)
    return Block((*routed, *shared, *narrowing))


def _attention(config: ModelConfig, windowed: bool) -> Block:
    number, hidden, heads = config.number, config.hidden, config.heads
    kv_heads = (not windowed and number("num_global_key_value_heads")) or number("num_key_value_heads") or heads
    size = (not windowed and number("global_head_dim")) or config.head_dim
    window = (windowed and number("sliding_window", "attention_chunk_size")) or None
    gated = 2 if config.values.get("attn_output_gate") else 1
    outputs = {"q_proj": gated * heads, "k_proj": kv_heads, "v_proj": kv_heads, "o_proj": heads}
    matrices = tuple(Matrix(f"self_attn.{name}", hidden, count * size) for name, count in outputs.items())
    return Block(matrices, Attention(1, kv_heads, 2 * size, window))


def _latent_attention(config: ModelConfig) -> Block:
    """It caches one latent vector, whole on every GPU. Sparse attention adds an index with keys of 8 bits."""
    number, hidden, heads = config.number, config.hidden, config.heads
    rank, query_rank, value = number("kv_lora_rank"), number("q_lora_rank"), number("v_head_dim") or config.head_dim
    rope, plain, index = number("qk_rope_head_dim") or 64, number("qk_nope_head_dim") or 128, number("index_head_dim")
    query = heads * (rope + plain)
    sizes = {"q_a_proj": (hidden, query_rank), "q_b_proj": (query_rank, query)}
    sizes = sizes if query_rank else {"q_proj": (hidden, query)}
    sizes |= {"kv_a_proj_with_mqa": (hidden, rank + rope), "kv_b_proj": (rank, heads * (plain + value))}
    sizes |= {"o_proj": (heads * value, hidden)}
    sizes |= {"indexer.wq_b": (query_rank, number("index_n_heads") * index)} if index else {}
    matrices = tuple(Matrix(f"self_attn.{name}", *size) for name, size in sizes.items())
    return Block(matrices, Attention(1, 1, rank + rope + index // 2))


def _linear_attention(config: ModelConfig) -> Block | None:
    number, hidden, own = config.number, config.hidden, ModelConfig(config.section("linear_attn_config")).number
    key_dim = number("linear_key_head_dim") or own("head_dim")
    keys = (number("linear_num_key_heads") or own("num_heads")) * key_dim
    values = number("linear_num_value_heads") * number("linear_value_head_dim") or keys
    outputs = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values, "out_proj": values}
    matrices = tuple(Matrix(f"linear_attn.{name}", hidden, size) for name, size in outputs.items())
    return Block(matrices, state=values * key_dim) if keys else None


def _mamba(config: ModelConfig) -> Block:
    """Mamba-2 has heads, and projects its step sizes and both state matrices from the input at once."""
    number, hidden = config.number, config.hidden
    heads = number("mamba_num_heads", "mamba_n_heads", "n_mamba_heads")
    inner = number("mamba_d_ssm") or heads * number("mamba_head_dim", "mamba_d_head")
    inner = inner or (number("mamba_expand", "expand") or 2) * hidden
    state = number("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size") or 16
    selectors = 2 * (number("mamba_n_groups", "mamba_num_groups", "n_groups") or 1) * state
    steps = 0 if heads else number("mamba_dt_rank", "time_step_rank") or math.ceil(hidden / 16)
    matrices = (
        Matrix("mixer.in_proj", hidden, 2 * inner + (selectors + heads if heads else 0)),
        Matrix("mixer.out_proj", inner, hidden),
        *([Matrix("mixer.x_proj", inner, 2 * steps + selectors)] if steps else []),
    )
    window = (number("conv_kernel", "mamba_d_conv") or 4) - 1
    return Block(matrices, state=inner * state + window * inner)
