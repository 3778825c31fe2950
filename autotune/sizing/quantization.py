"""How a checkpoint is quantized, and which of its matrices are left as they were."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from autotune.sizing.config import ModelConfig, Settings

_IGNORE_LISTS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
# Families differ in where they keep their layers, and in what they call a layer's parts.
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")
_SYNONYMS = (
    ("mlp.shared_experts", "mlp.shared_expert"),
    ("mlp.", "block_sparse_moe."),
    ("mlp.", "feed_forward."),
    ("mlp.", "mixer."),
    ("self_attn.", "mixer."),
    ("mixer.", "mamba."),
    ("in_proj_qkv", "in_proj_qkvz"),
    ("in_proj_z", "in_proj_qkvz"),
)


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: float
    # A weight matrix can be cut only at multiples of this.
    block: int | None = None
    experts_only: bool = False
    activation_bits: int = 16
    # Whether the checkpoint asks for an fp8 KV cache.
    fp8_cache: bool = False


def read_quantization(settings: Settings) -> Quantization | None:
    """From a config's `quantization_config`, or the `quantization` of hf_quant_config.json."""
    method = str(settings.get("quant_method") or "modelopt").lower()
    section = ModelConfig(settings).section
    scheme = ModelConfig(next((each for each in section("config_groups").values() if isinstance(each, dict)), {}))
    number = ModelConfig(settings | scheme.section("weights")).number
    algorithm = f"{method} {settings.get('quant_algo')} {settings.get('format')}".lower()
    cache = str(settings.get("kv_cache_quant_algo")).lower() == "fp8" or section("kv_cache_scheme").get("num_bits") == 8
    if "fp4" in algorithm:  # A scale of 8 bits for every 32 weights (MX) or 16 (NV).
        if "mx" in algorithm:
            return Quantization(method, 4.25, experts_only=method == "mxfp4", fp8_cache=cache)
        return Quantization(method, 4.5, activation_bits=4, fp8_cache=cache)
    if "fp8" in algorithm:
        block = settings.get("weight_block_size")
        size = block[0] if isinstance(block, list) and block else None
        return Quantization(method, 8, size, activation_bits=8, fp8_cache=cache)
    named = re.search(r"(?:int|\bw)([48])(?!\d)", algorithm)  # As in INT4_AWQ and W4A8_AWQ.
    bits = (
        number("bits", "num_bits", "w_bit")
        or 4 * bool(settings.get("load_in_4bit"))
        or 8 * bool(settings.get("load_in_8bit"))
        or (int(named[1]) if named else 0)
    )
    if not bits:
        return None
    group = number("group_size", "q_group_size")
    activation_bits = 8 if scheme.section("input_activations") else 16
    return Quantization(method, bits + (20 / group if group else 0), group or None, False, activation_bits, cache)


def ignored_by(settings: Settings) -> Callable[[int, str], bool]:
    """Tells whether the ignore lists name a matrix, given its layer and its usual name there."""
    entries = [entry for name in _IGNORE_LISTS for entry in ModelConfig(settings).listed(name)]
    # GPTQModel marks what it leaves out with a minus.
    entries += [f"re:{key[2:]}" for key in ModelConfig(settings).section("dynamic") if key.startswith("-:")]
    plain = {entry for entry in map(str, entries) if "*" not in entry and not entry.startswith("re:")}
    matches = []
    for entry in set(map(str, entries)) - plain:
        wildcards = r"(?:.*\.)?" + re.escape(entry).replace(r"\*", ".*") + r"(?:\.|$)"
        with suppress(re.error):
            matches.append(re.compile(entry[3:] if entry.startswith("re:") else wildcards).match)

    def is_ignored(layer: int, name: str) -> bool:
        spellings = {name, *(name.replace(*pair) for pair in _SYNONYMS)}
        paths = [f"{root}.layers.{layer}.{spelling}" for root in _ROOTS for spelling in spellings]
        return any(not plain.isdisjoint(_runs(path)) or any(match(path) for match in matches) for path in paths)

    return is_ignored if entries else lambda *_: False


def _runs(path: str) -> list[str]:
    """An entry may name any run of a path's parts: a.b.c has a, a.b, b.c and so on."""
    parts = path.split(".")
    return [".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)]
