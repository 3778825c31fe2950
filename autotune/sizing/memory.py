"""Bytes on one GPU. Each engine adds these up under its own meaning of its memory fraction."""

import math
from dataclasses import dataclass

from autotune.sizing.draft import Speculation
from autotune.sizing.model import Model

GIB = 2**30
_FINEST_BLOCK = 32


@dataclass(frozen=True)
class Shape:
    """What an engine's knobs amount to, in terms that hold for every engine. Sizes are one data-parallel rank's."""

    tp: int
    batch: int
    token_budget: int
    context: int
    dtype: str
    pp: int = 1
    dp: int = 1
    expert_parallel: bool = False
    # Whether the engine can cut the experts' fp8 blocks finer than the checkpoint has them.
    refines_blocks: bool = False
    kv_dtype: str = "auto"
    # Set only if the engine quantizes the weights as it loads them.
    weight_bits: float | None = None
    # The largest batch that runs as a CUDA graph; 0 in eager mode.
    graph_batch: int = 0
    prefix_cache: bool = True
    # Whether the data-parallel ranks hold one set of experts between them, and so take every step together.
    dp_attention: bool = False
    # Decode context parallelism: over how many of the tensor-parallel GPUs a sequence's cache is spread.
    dcp: int = 1
    speculation: Speculation | None = None
    # The chance that a draft token is kept. None stands for the method's prior.
    acceptance: float | None = None
    # The LoRA adapters that have room on the GPU, times their largest rank.
    lora_ranks: int = 0
    # The tokens in a streamed chunk, and the processes that stream for each data-parallel rank.
    stream_interval: int = 1
    front_ends: float = 1

    @property
    def speculative(self) -> bool:
        return self.speculation is not None

    @property
    def tokens_per_step(self) -> float:
        return self.speculation.tokens_per_step(self.acceptance) if self.speculation else 1

    @property
    def pooled_ranks(self) -> int:
        """The data-parallel ranks that share one set of experts."""
        return self.dp if self.dp_attention else 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def kv_bytes(self) -> float:
        if self.kv_dtype in ("auto", "float16", "bfloat16", "bf16"):
            return self.value_bytes
        return 0.5 if any(mark in self.kv_dtype for mark in ("int4", "fp4", "4bit", "3bit", "turbo")) else 1


def bytes_per_weight(model: Model, shape: Shape) -> tuple[float, float]:
    """In the dense layers, and in the routed experts."""
    size = (shape.weight_bits or 8 * shape.value_bytes) / 8
    return model.stored_bytes or (size, size)


def weights_gib(model: Model, shape: Shape) -> float:
    """With the drafter's, and the room that is kept for LoRA adapters."""
    # Of an adapter's two matrices, tensor parallelism cuts only one.
    size = model.lora * shape.lora_ranks * shape.value_bytes * (1 + 1 / shape.tp) / 2 / shape.pp
    if (speculation := shape.speculation) and (drafter := speculation.drafter):
        size += _layer_bytes(drafter, shape) + (0 if speculation.method == "mtp" else _table_bytes(drafter, shape))
    if model.checkpoint_bytes and not (model.known or model.counted):
        stored_bytes = 4 if model.dtype == "float32" else 2
        scale = 1 if model.quantization else bytes_per_weight(model, shape)[0] / stored_bytes
        return (size + model.checkpoint_bytes * scale / (shape.tp * shape.pp * shape.pooled_ranks)) / GIB
    stage = math.ceil(model.layers / shape.pp) / model.layers
    return (size + _layer_bytes(model, shape) * stage + _table_bytes(model, shape)) / GIB


def _layer_bytes(model: Model, shape: Shape) -> float:
    dense, experts = bytes_per_weight(model, shape)
    if model.expert_format == "mxfp4" and model.expert_width:
        # Its kernels pad each GPU's part of an expert to whole tiles.
        width = model.expert_width / (1 if shape.expert_parallel else shape.tp * shape.pooled_ranks)
        experts *= math.ceil(width / 128) * 128 / width * math.ceil(model.hidden / 256) * 256 / model.hidden
    return (model.dense * dense + model.experts * experts / shape.pooled_ranks) / shape.tp


def _table_bytes(model: Model, shape: Shape) -> float:
    tables = model.embedding * (1 if model.tied or shape.pp > 1 else 2)
    return (tables + model.encoders) * shape.value_bytes / shape.tp


def sequence_gib(model: Model, shape: Shape, tokens: float) -> float:
    """The cache that one sequence of this length takes. KV heads are copied once there are more GPUs than heads."""
    groups, states = model.attention, 1
    if speculation := shape.speculation:  # A recurrent state cannot be rolled back, so each draft token gets a copy.
        groups, states = groups + (speculation.drafter.attention if speculation.drafter else ()), speculation.width
    numbers = sum(
        group.layers * max(group.kv_heads / shape.tp, 1) * group.width * min(tokens, group.window or tokens)
        for group in groups
    )
    state = states * model.state * shape.value_bytes / shape.tp
    return max(numbers * shape.kv_bytes / shape.dcp + state, 1) / shape.pp / GIB


def cache_tokens(model: Model, shape: Shape, kv_cache_gib: float) -> int:
    """The tokens that a cache holds as sequences of the full context."""
    return int(max(kv_cache_gib, 0) / sequence_gib(model, shape, shape.context) * shape.context)


def forward_gib(model: Model, shape: Shape, tokens: int) -> float:
    """The peak inside one layer: the MLP's gate, up and product, beside a few copies of the hidden state."""
    gathered = 2 * (shape.pooled_ranks - 1)  # The other ranks' tokens, on their way to the experts and back.
    return tokens * (3 * model.mlp_width / shape.tp + (4 + gathered) * model.hidden) * shape.value_bytes / GIB


def graphs_gib(model: Model, shape: Shape) -> float:
    """A graph for each captured size records every layer's kernels: about 0.4 MiB a layer, twice that with experts."""
    if not shape.graph_batch:
        return 0.0
    sizes = 3 + min(shape.graph_batch, 256) / 8 + max(shape.graph_batch - 256, 0) / 16
    return 0.1 + sizes * model.layers / shape.pp * (0.8 if model.expert_count else 0.4) / 1024


def indivisible(model: Model, shape: Shape) -> str | None:
    """Why the model cannot be cut this way, if it cannot."""
    tp = shape.tp
    if model.heads % tp:
        return f"{model.heads} attention heads do not divide by tensor parallel size {tp}"
    for group in model.attention:
        if group.kv_heads % tp and tp % group.kv_heads:
            return f"{group.kv_heads} KV heads can be neither split nor copied over tensor parallel size {tp}"
    if shape.pp > model.layers:
        return f"{model.layers} layers cannot fill {shape.pp} pipeline stages"
    if shape.expert_parallel and not model.expert_count:
        return "expert parallelism needs a model with experts"
    if tp % shape.dcp:
        return f"decode context parallel size {shape.dcp} does not divide tensor parallel size {tp}"
    if shape.dcp > 1 and any(group.kv_heads * shape.dcp > tp for group in model.attention):
        return f"decode context parallel size {shape.dcp} needs that many GPUs for each KV head"
    tp *= shape.pooled_ranks
    block = model.quantization and model.quantization.block
    if block and shape.refines_blocks and model.expert_count and model.expert_format == "block_fp8":
        block = min(block, _FINEST_BLOCK)
    width = model.expert_width or model.mlp_width
    if block and tp > 1 and not shape.expert_parallel and width % block == 0 and width % (tp * block):
        return f"an MLP width of {width} over {tp} GPUs does not divide into quantization blocks of {block}"
    return None
