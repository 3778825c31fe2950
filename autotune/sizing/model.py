"""A model's size and attention layout, from its config.json."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

Settings = dict[str, Any]

# Families whose layout the arithmetic below describes. For any other it is only a guess.
_KNOWN = set(
    "llama mistral mistral3 ministral mixtral qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl "  # noqa: SIM905
    "qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3 gemma4 llama4 phi phi3 cohere cohere2 "
    "deepseek_v2 deepseek_v3 kimi_k2 gpt_oss glm4 glm4_moe internlm2 internlm3 granite olmo2 smollm3 starcoder2 "
    "gpt2 gpt_neox opt minimax_m2".split()
)
_UNGATED = {"phi", "starcoder2", "gpt2", "gpt_neox", "opt"}
# A config.json leaves out what equals its family's default in transformers.
_FAMILY_DEFAULTS: dict[str, Settings] = {
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {"tie_word_embeddings": True, "sliding_window_pattern": 2},
    "gemma3": {"tie_word_embeddings": True, "sliding_window_pattern": 6, "vocab_size": 262208, "head_dim": 256}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072},
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True, "sliding_window_pattern": 4},
    "llama4": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "gpt2": {"tie_word_embeddings": True},
    "opt": {"tie_word_embeddings": True},
    "deepseek_v2": {"num_hidden_layers": 30, "num_attention_heads": 32, "kv_lora_rank": 512, "q_lora_rank": 1536},
}


@dataclass(frozen=True)
class Attention:
    """Layers that cache alike. `width` is the numbers that one KV head keeps for one token."""

    layers: int
    kv_heads: int
    width: int
    window: int | None = None


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: float
    # A weight matrix can be cut only at multiples of this.
    block: int | None = None
    experts_only: bool = False
    activation_bits: int = 16


@dataclass(frozen=True)
class Model:
    family: str
    known: bool
    dtype: str
    layers: int
    hidden: int
    heads: int
    head_dim: int
    mlp_width: int
    vocabulary: int
    max_context: int | None
    attention: tuple[Attention, ...]
    # Parameters: those of the linear layers outside the routed experts, and the rest.
    dense: float
    experts: float
    embedding: float
    tied: bool
    encoders: float = 0
    expert_count: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    # Numbers that linear-attention layers keep for each sequence, whatever its length.
    state: float = 0
    quantization: Quantization | None = None
    checkpoint_bytes: int | None = None

    @property
    def parameters(self) -> float:
        return self.dense + self.experts + self.embedding * (1 if self.tied else 2) + self.encoders

    @property
    def active_share(self) -> float:
        """The share of the routed experts that one token passes through."""
        return self.experts_per_token / self.expert_count if self.expert_count else 0


class _Config:
    """The language model's settings, under whichever names its family uses."""

    def __init__(self, settings: Settings) -> None:
        nested = [settings.get(key) for key in ("text_config", "language_config", "llm_config")]
        text = next((inner for inner in nested if isinstance(inner, dict)), settings)
        self.family = str(text.get("model_type") or settings.get("model_type")).removesuffix("_text")
        self.values = _FAMILY_DEFAULTS.get(self.family, {}) | settings | text

    def number(self, *names: str) -> int:
        """The first of these that is a positive whole number, else 0."""
        found = (self.values.get(name) for name in names)
        return next((value for value in found if type(value) is int and value > 0), 0)


def read_model(settings: Settings, checkpoint_bytes: int | None = None) -> Model:
    config = _Config(settings)
    number = config.number
    hidden = number("hidden_size", "n_embd", "d_model")
    layers = number("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    heads = number("num_attention_heads", "n_head", "n_heads")
    vocabulary = number("vocab_size", "padded_vocab_size")
    known = config.family in _KNOWN and all((hidden, layers, heads, vocabulary))
    hidden, layers, heads, vocabulary = hidden or 4096, min(layers, 1000) or 32, heads or 32, vocabulary or 32000
    head_dim = number("head_dim", "v_head_dim") or max(hidden // heads, 1)
    attention, attention_parameters, state = _attention(config, layers, hidden, heads, head_dim)

    matrices = 2 if config.family in _UNGATED else 3
    width = number("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    expert_count = number("num_local_experts", "n_routed_experts", "num_experts")
    expert_width = number("moe_intermediate_size", "intermediate_size") if expert_count else 0
    sparse_step = number("interleave_moe_layer_step", "decoder_sparse_step", "moe_layer_freq") or 1
    sparse = (layers - number("first_k_dense_replace")) // sparse_step if expert_count else 0
    shared_width = number("shared_expert_intermediate_size") or number("n_shared_experts") * expert_width
    shared_width += width if config.values.get("enable_moe_block") else 0
    per_token = min(number("num_experts_per_tok", "experts_per_token", "top_k_experts") or 1, expert_count)
    model = Model(
        family=config.family,
        known=known,
        dtype=str(config.values.get("dtype") or config.values.get("torch_dtype") or "bfloat16"),
        layers=layers,
        hidden=hidden,
        heads=heads,
        head_dim=head_dim,
        mlp_width=width if sparse < layers else per_token * expert_width + shared_width,
        vocabulary=vocabulary,
        max_context=_max_context(config),
        attention=attention,
        dense=attention_parameters + matrices * hidden * ((layers - sparse) * width + sparse * shared_width),
        experts=matrices * hidden * sparse * expert_count * expert_width,
        embedding=vocabulary * hidden,
        tied=bool(config.values.get("tie_word_embeddings")),
        encoders=_encoder_parameters(settings.get("vision_config")),
        expert_count=expert_count,
        experts_per_token=per_token,
        expert_width=expert_width,
        state=state,
        quantization=_quantization(config.values.get("quantization_config")),
        checkpoint_bytes=checkpoint_bytes,
    )
    return replace(model, known=False) if config.values.get("quantization_config") and not model.quantization else model


def _layer_kinds(config: _Config, layers: int) -> Counter[str]:
    if isinstance(listed := config.values.get("layer_types"), list):
        return Counter(map(str, listed))
    if interval := config.number("full_attention_interval"):
        return Counter(full_attention=layers // interval, linear_attention=layers - layers // interval)
    if config.values.get("use_sliding_window") is False or not config.number("sliding_window", "attention_chunk_size"):
        return Counter(full_attention=layers)
    pattern = config.number("sliding_window_pattern")
    full = layers // pattern if pattern else min(config.number("max_window_layers"), layers)
    return Counter(full_attention=full, sliding_attention=layers - full)


def _attention(
    config: _Config, layers: int, hidden: int, heads: int, head_dim: int
) -> tuple[tuple[Attention, ...], float, float]:
    """The cached layers, the parameters of all attention, and the state of the layers that cache nothing."""
    number = config.number
    if rank := number("kv_lora_rank"):  # MLA caches one latent vector, whole on every GPU.
        rope, plain, value = number("qk_rope_head_dim") or 64, number("qk_nope_head_dim") or 128, head_dim
        query_rank, query = number("q_lora_rank"), heads * (rope + plain)
        each = query_rank * (hidden + query) if query_rank else hidden * query
        each += hidden * (rank + rope) + rank * heads * (plain + value) + heads * value * hidden
        return (Attention(layers, 1, rank + rope),), layers * each, 0
    groups, parameters, state = [], 0.0, 0.0
    for kind, count in _layer_kinds(config, layers).items():
        if kind in ("linear_attention", "mamba", "conv"):
            keys = number("linear_num_key_heads") * number("linear_key_head_dim")
            values = number("linear_num_value_heads") * number("linear_value_head_dim")
            parameters += count * hidden * (2 * keys + 3 * values)
            state += count * values * number("linear_key_head_dim")
        elif count:
            full = kind not in ("sliding_attention", "chunked_attention")
            kv_heads = (full and number("num_global_key_value_heads")) or number("num_key_value_heads") or heads
            size = (full and number("global_head_dim")) or head_dim
            window = None if full else number("sliding_window", "attention_chunk_size") or None
            groups.append(Attention(count, kv_heads, 2 * size, window))
            parameters += count * 2 * hidden * size * (heads + kv_heads)
    return tuple(groups), parameters, state


def _max_context(config: _Config) -> int | None:
    context = config.number("model_max_length", "max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
    rope = config.values.get("rope_scaling") or config.values.get("rope_parameters")
    if isinstance(rope, dict) and "yarn" in (rope.get("rope_type"), rope.get("type")):
        factor, original = rope.get("factor"), rope.get("original_max_position_embeddings", context)
        if isinstance(factor, int | float) and isinstance(original, int):
            context = max(context, int(factor * original))
    return context or None


def _encoder_parameters(settings: object) -> float:
    if not isinstance(settings, dict):
        return 0
    number = _Config(settings).number
    hidden = number("embed_dim", "hidden_size", "width")
    return (
        number("num_hidden_layers", "depth", "layers")
        * hidden
        * (4 * hidden + 2 * (number("intermediate_size") or 4 * hidden))
    )


def _quantization(settings: object) -> Quantization | None:
    if not isinstance(settings, dict):
        return None
    method = str(settings.get("quant_method") or "modelopt").lower()
    groups = settings.get("config_groups")
    scheme = next(iter(groups.values())) if isinstance(groups, dict) and groups else {}
    scheme = scheme if isinstance(scheme, dict) else {}
    number = _Config(settings | (scheme.get("weights") or {})).number
    algorithm = f"{method} {settings.get('quant_algo')}".lower()
    if "fp4" in algorithm:  # A scale of 8 bits for every 32 weights (MX) or 16 (NV).
        if "mx" in algorithm:
            return Quantization(method, 4.25, experts_only=method == "mxfp4")
        return Quantization(method, 4.5, activation_bits=4)
    if "fp8" in algorithm:
        block = settings.get("weight_block_size")
        return Quantization(method, 8, block[0] if isinstance(block, list) and block else None, activation_bits=8)
    bits = (
        number("bits", "num_bits", "w_bit")
        or 4 * bool(settings.get("load_in_4bit"))
        or 8 * bool(settings.get("load_in_8bit"))
    )
    group = number("group_size", "q_group_size")
    if not bits:
        return None
    activation_bits = 8 if scheme.get("input_activations") else 16
    return Quantization(method, bits + (20 / group if group else 0), group or None, activation_bits=activation_bits)
