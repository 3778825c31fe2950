"""A model's size and attention layout, from its config.json and, where they can be read, its tensors' headers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.records import Task
from autotune.sizing.config import ModelConfig, Settings
from autotune.sizing.layers import Attention, Block, Widths, block, cached, read_layers
from autotune.sizing.quantization import Quantization, ignored_by, read_quantization
from autotune.sizing.task import takes_images
from autotune.sizing.tensors import Tensor, Total, totals

# Families whose layout layers.py describes. For any other it is only a guess.
_KNOWN = set(
    "llama mistral mistral3 ministral mixtral qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl "  # noqa: SIM905
    "qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3 gemma4 llama4 phi phi3 cohere cohere2 "
    "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 gpt_oss glm4 glm4_moe glm4_moe_lite glm_moe_dsa internlm2 internlm3 "
    "granite olmo2 smollm3 starcoder2 gpt2 gpt_neox opt minimax_m2 nemotron_h jamba bamba granitemoehybrid "
    "falcon_h1".split()
)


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
    # The 16-bit numbers that recurrent layers keep for each sequence, whatever its length.
    state: float = 0
    quantization: Quantization | None = None
    # Of a quantized checkpoint: the mean bytes of a weight in the dense layers and in the experts.
    stored_bytes: tuple[float, float] | None = None
    checkpoint_bytes: int | None = None
    # Whether its parameters were counted from the checkpoint's headers.
    counted: bool = False
    latent_attention: bool = False
    sparse_attention: bool = False
    # The parameters of a LoRA adapter of rank 1 on every linear layer.
    lora: float = 0
    # Its heads for multi-token prediction, as a model of their own.
    mtp: "Model | None" = None
    # Whether its config announces such heads, and its checkpoint lacks them.
    lacks_mtp: bool = False
    task: Task = "generate"
    takes_images: bool = False

    @property
    def parameters(self) -> float:
        return self.dense + self.experts + self.embedding * (1 if self.tied else 2) + self.encoders

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or self.stored_bytes)

    @property
    def attention_kind(self) -> str:
        return "sparse" if self.sparse_attention else "latent" if self.latent_attention else "plain"

    @property
    def expert_format(self) -> str:
        """How its experts are stored, which decides the kernels that can run them."""
        if (stored := self.quantization) is None:
            return "plain"
        if stored.bits == 8 and stored.activation_bits == 8:
            return "block_fp8" if stored.block else "fp8"
        return "nvfp4" if stored.activation_bits == 4 else "mxfp4" if stored.method == "mxfp4" else "integer"

    @property
    def active_share(self) -> float:
        """The share of the routed experts that one token passes through."""
        return self.experts_per_token / self.expert_count if self.expert_count else 0


def read_model(
    settings: Settings,
    checkpoint_bytes: int | None = None,
    tensors: Sequence[Tensor] = (),
    hf_quant_config: Settings | None = None,
) -> Model:
    config = ModelConfig(settings)
    widths, layers = Widths.of(config), read_layers(config)
    scheme = ModelConfig(hf_quant_config or {}).section("quantization") or hf_quant_config or {}
    scheme = scheme | (config.section("quantization_config") or config.section("compression_config"))
    quantization = read_quantization(scheme) if scheme else None
    has_dense_mlp = any(matrix.name == "mlp.up_proj" for layer in layers for matrix in layer[-1].matrices)
    bare = Model(
        family=config.family,
        known=config.family in _KNOWN and config.complete and bool(quantization or not scheme),
        dtype=str(config.values.get("dtype") or config.values.get("torch_dtype") or "bfloat16"),
        layers=0,
        hidden=config.hidden,
        heads=config.heads,
        head_dim=config.head_dim,
        mlp_width=widths.dense if has_dense_mlp else widths.per_token * widths.expert + widths.shared,
        vocabulary=config.vocabulary,
        max_context=_max_context(config),
        attention=(),
        dense=0,
        experts=0,
        embedding=config.vocabulary * config.hidden,
        tied=bool(config.values.get("tie_word_embeddings")),
        expert_count=widths.experts,
        experts_per_token=widths.per_token,
        expert_width=widths.expert,
        quantization=quantization,
        latent_attention=bool(config.number("kv_lora_rank")),
        sparse_attention=bool(config.number("index_topk")),
        takes_images=takes_images(settings),
    )
    is_ignored = ignored_by(scheme)
    heads = min(config.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"), config.layers)
    head = [block(config, "attention"), block(config, "moe")]
    model = replace(
        _with_layers(bare, layers, is_ignored),
        encoders=_encoder_parameters(settings.get("vision_config")),
        checkpoint_bytes=checkpoint_bytes,
        mtp=_with_layers(bare, [head] * heads, is_ignored, first=config.layers) if heads else None,
    )
    return _as_counted(model, tensors, quantized=bool(scheme))


def _with_layers(
    model: Model, layers: list[list[Block]], is_ignored: Callable[[int, str], bool], first: int = 0
) -> Model:
    blocks, stored = [each for layer in layers for each in layer], model.quantization
    dense, experts = Total(), Total()
    for index, layer in enumerate(layers, first):
        for matrix in (matrix for each in layer for matrix in each.matrices):
            narrow = stored and (matrix.is_routed or not stored.experts_only) and not is_ignored(index, matrix.name)
            total = experts if matrix.is_routed else dense
            total.parameters += matrix.size
            total.size_bytes += round(matrix.size * (stored.bits if stored and narrow else 16) / 8)
    return replace(
        _weighing(model, dense, experts, quantized=stored is not None),
        layers=len(layers),
        attention=cached(blocks),
        state=sum(each.state for each in blocks),
        lora=sum((matrix.rows + matrix.columns) * matrix.copies for each in blocks for matrix in each.matrices),
    )


def _weighing(model: Model, dense: Total, experts: Total, quantized: bool) -> Model:
    stored = dense.size_bytes / max(dense.parameters, 1), experts.size_bytes / max(experts.parameters, 1)
    return replace(
        model, dense=dense.parameters, experts=experts.parameters, stored_bytes=stored if quantized else None
    )


def _as_counted(model: Model, tensors: Sequence[Tensor], quantized: bool) -> Model:
    """The headers know better than the arithmetic, and they know any family."""
    packed_bits = int(model.quantization.bits) if model.quantization else None
    sums, layers = totals(tensors, model.layers if model.mtp else math.inf, packed_bits)
    dense, experts = sums["dense"], sums["experts"]
    if not dense.parameters or (model.known and layers < model.layers):  # This is not the whole checkpoint.
        return model
    quantized = quantized or any(each.size_bytes < 2 * each.parameters for each in (dense, experts))
    if not model.expert_count:  # Nothing says how many of them a token passes through.
        dense, experts = Total(dense.parameters + experts.parameters, dense.size_bytes + experts.size_bytes), Total()
    tables = sums["tables"].parameters
    one_table = tables < 1.5 * model.embedding
    embedding = min(tables / (1 if one_table else 2), model.embedding)
    has_heads = bool(sums["mtp_dense"].parameters)
    return replace(
        _weighing(model, dense, experts, quantized),
        embedding=embedding,
        # Any further tables, such as embeddings for each layer, take memory and are only looked up.
        encoders=sums["encoders"].parameters + tables - embedding * (1 if one_table else 2),
        tied=model.tied or one_table,
        counted=True,
        mtp=_weighing(model.mtp, sums["mtp_dense"], sums["mtp_experts"], quantized)
        if model.mtp and has_heads
        else None,
        lacks_mtp=bool(model.mtp) and not has_heads,
    )


def _max_context(config: ModelConfig) -> int | None:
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
    number = ModelConfig(settings).number
    hidden = number("embed_dim", "hidden_size", "width")
    return (
        number("num_hidden_layers", "depth", "layers")
        * hidden
        * (4 * hidden + 2 * (number("intermediate_size") or 4 * hidden))
    )
