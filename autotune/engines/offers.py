"""What the adapters share when they work out the knobs that follow the model and the card."""

import math
from collections.abc import Sequence

from autotune.engines.base import Setting
from autotune.records import Knobs, Value
from autotune.sizing.model import Model
from autotune.spec.space import Knob, knob_value

DRAFT_DEPTHS = (2, 3, 5)
NGRAM_DEPTH = 4
DP_SIZES = (2, 4, 8, 16)


def mtp_depths(model: Model) -> list[int]:
    """Past the heads that it has, an engine reuses them, but only in whole rounds."""
    heads = model.mtp.layers if model.mtp else 0
    return [depth for depth in (1, 2, 3) if heads and (depth <= heads or depth % heads == 0)]


def bundle(ways: Sequence[Knobs], needs: list[str], overlaps: list[str]) -> Knob:
    return Knob(values=list(map(knob_value, ways)), bundle=True, needs=needs, overlaps=overlaps)


def offload_sizes(setting: Setting, most_gib: float = math.inf) -> list[int]:
    """GiB of RAM for a GPU's KV cache: twice its memory, within half the machine's. Less than its own is of no use."""
    own = setting.card.memory_gib
    size = min(2 * own, setting.host.ram_gib / 2, most_gib)
    return [int(size)] if size >= own else []


def lacks_kernels(backend: Value, missing: frozenset[str]) -> bool:
    """Whether a backend is named after a library that this install cannot load or compile."""
    name = str(backend).lower()
    if "flashinfer" in name or "trtllm" in name:
        return "flashinfer" in missing or {"nvcc", "flashinfer_cubin"} <= missing
    return ("deepep" in name and "deep_ep" in missing) or (name == "deep_gemm" and "nvcc" in missing)
