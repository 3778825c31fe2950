"""A checkpoint's tensors, as its safetensors headers list them, summed by what they are for."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Part = Literal["dense", "experts", "tables", "encoders", "mtp_dense", "mtp_experts"]

_LAYER = re.compile(r"\.(\d+)\.")
_ENCODER = re.compile(r"vision|visual|audio|multi_modal|mm_projector")
_TABLE = re.compile(r"embed|wte|lm_head|shared_head\.head|^(output|head)\.")
_MTP = re.compile(r"(?:^|[._])(?:mtp|nextn)")
_ROUTED = re.compile(r"\.experts\.|_moe\.(input|output)_linear")
# What a quantized matrix brings along: bytes, but no parameters.
_AUXILIARY = re.compile(r"scale|zero|g_idx|absmax|quant_(map|state)|weight_shape")
_PACKED = ("U8", "I32", "U32")


class Tensor(NamedTuple):
    name: str
    dtype: str
    elements: int
    size_bytes: int


@dataclass
class Total:
    parameters: float = 0
    size_bytes: int = 0


def totals(tensors: Iterable[Tensor], mtp_from: float, packed_bits: int | None) -> tuple[dict[Part, Total], int]:
    """The sums, and how many of the model's own layers they hold. Layers from `mtp_from` on are MTP heads."""
    sums: dict[Part, Total] = defaultdict(Total)
    seen = set()
    for name, dtype, elements, size_bytes in tensors:
        layer = int(match[1]) if (match := _LAYER.search(name)) else None
        if (part := _part(name, layer, mtp_from)) is None:
            continue
        if part in ("dense", "experts") and layer is not None:
            seen.add(layer)
        sums[part].size_bytes += size_bytes
        if not _AUXILIARY.search(name):
            sums[part].parameters += 8 * size_bytes / packed_bits if packed_bits and dtype in _PACKED else elements
    return sums, len(seen)


def _part(name: str, layer: int | None, mtp_from: float) -> Part | None:
    if _ENCODER.search(name):
        return "encoders"
    if _MTP.search(name) or (layer is not None and layer >= mtp_from):
        # An engine gives the heads the model's own tables, whatever copies the checkpoint holds.
        return None if _TABLE.search(name) else "mtp_experts" if _ROUTED.search(name) else "mtp_dense"
    if layer is None and _TABLE.search(name):
        return "tables"
    return "experts" if _ROUTED.search(name) else "dense"
