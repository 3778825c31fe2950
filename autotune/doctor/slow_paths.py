"""Flags, variables and formats with which an engine is known to take a slower path. slow_paths.yaml lists them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files

from msgspec import Struct, yaml

from autotune.doctor.case import Case
from autotune.records import Finding, Knobs
from autotune.spec.command import json_flag, knobs_to_argv

_JSON_FLAGS = ("compilation-config", "attention-config", "kernel-config", "structured-outputs-config")
# Requests in flight on each data-parallel rank, from which data-parallel attention may pay.
_BUSY_RANK = 16
# Requests in flight, from which a step is bound by arithmetic, and drafts that are thrown away cost time.
_BUSY_FOR_SPECULATION = 128
_DOUBTFUL_FOR_SPECULATION = 32


def _on_gpu(case: Case) -> bool:
    return not case.setting.card.is_cpu


def _lacks_marlin(case: Case) -> bool:
    return case.engine.needs_marlin and case.setting.lacks(7.5 if case.setting.since("0.14") else 8)


_CONDITIONS: dict[str, Callable[[Case], bool]] = {
    "anywhere": lambda _: True,
    "gpu": _on_gpu,
    "known_gpu": lambda case: _on_gpu(case) and case.setting.card.known,
    "several_gpus": lambda case: case.shape.tp * case.shape.pp * case.shape.pooled_ranks > 1,
    "gpu_without_marlin": _lacks_marlin,
    "overlap_is_default": lambda case: _on_gpu(case) and case.setting.since("0.14"),
    "has_custom_all_reduce": lambda case: case.shape.tp == 2 or (case.shape.tp > 2 and case.setting.card.has_nvlink),
    "prefix_cache_is_default": lambda case: _on_gpu(case) and case.without(*case.knobs).shape.prefix_cache,
}


class SlowPath(Struct, frozen=True, forbid_unknown_fields=True):
    cause: str
    # Patterns for a whole "name=value" in lower case: a flag, a variable, or "format=" and the weights' format.
    settings: tuple[str, ...]
    # Follows the setting as it was typed.
    effect: str
    remedy: str
    # Where it is slow: under this one of _CONDITIONS, and on cards in this range of compute capability.
    when: str = "gpu"
    from_capability: float = 0
    below_capability: float = math.inf
    # False where it is often a sound choice, or costs little. It is then a note, unless the server is far too slow.
    is_costly: bool = True

    def matches(self, setting: str) -> bool:
        return any(re.fullmatch(pattern, setting, re.DOTALL) for pattern in self.settings)

    def applies(self, case: Case) -> bool:
        is_in_range = self.from_capability <= case.setting.card.capability < self.below_capability
        return is_in_range and _CONDITIONS[self.when](case)


PATHS = yaml.decode((files(__package__) / "slow_paths.yaml").read_bytes(), type=list[SlowPath])
_NAMED_FORMATS = {"gguf": r"\bgguf\b", "bitsandbytes": r"\bbnb\b", "nvfp4": r"\bnvfp4\b", "fp8": r"\bfp8\b"}


def slow_paths(case: Case, model: str | None, environment: Mapping[str, str], is_slow: bool) -> Iterator[Finding]:
    """`is_slow` means that the observed speed is far under the expected one."""
    variables = [f"{name}={value}" for name, value in environment.items() if "_" in name]  # DTYPE is not --dtype.
    settings = {variable.lower(): variable for variable in variables}
    settings |= {f"{name}={value}".lower(): _typed(case, name, value) for name, value in _flat(case.knobs).items()}
    if form := _weight_format(case, model or ""):
        settings[f"format={form}"] = f"The checkpoint's format, {form},"
    for path in PATHS:
        found = list(filter(path.matches, settings))
        if found and path.applies(case):
            shown = [settings.pop(setting) for setting in found]
            evidence = f"{shown[0]} {path.effect}."
            yield Finding(path.cause, evidence, path.remedy, "warning" if path.is_costly or is_slow else "note")


def wrong_load(case: Case, about_one_request: bool) -> Iterator[Finding]:
    """What is fast under one load and slow under another. `about_one_request` means that its speed was asked about."""
    shape, users = case.shape, case.concurrency
    ranks = shape.dp if shape.dp_attention or shape.expert_parallel else 1
    if ranks == 1 and case.knobs.get("enable-dp-attention") and "dp-size" not in case.knobs:
        # Before SGLang 0.4.4, the switch alone gave every GPU a rank.
        ranks = 1 if case.version_known and case.setting.since("0.4.4") else shape.tp
    if ranks > 1 and (users or 0) < _BUSY_RANK * ranks:
        flag = next((name for name in ("enable-dp-attention", "attn-dp-size") if case.knobs.get(name)), None)
        flag = flag or "data-parallel-size"
        yield Finding(
            "dp_attention_low_load",
            f"{_typed(case, flag, case.knobs.get(flag))} gives each request's attention to one of {ranks} groups of "
            "GPUs, and all take every step together. That raises the total speed at high load, but each request is "
            "slower than under tensor parallelism alone.",
            f"With fewer than about {_BUSY_RANK * ranks} requests at once, remove --{flag} and split the model with "
            f"{case.flag('tp')} {shape.gpus // shape.pp}.",
            "warning" if users or about_one_request else "note",
            "suspected",
        )
    if shape.speculation and (users or 0) >= _DOUBTFUL_FOR_SPECULATION * shape.dp:
        yield Finding(
            "speculation_under_load",
            f"With {users} requests at once the GPU has little time to spare, and speculative decoding spends it on "
            "draft tokens that may be thrown away.",
            "Measure once without speculation, or with fewer draft tokens.",
            "warning" if (users or 0) >= _BUSY_FOR_SPECULATION * shape.dp else "note",
            "suspected",
        )


def is_slow_path_flag(name: str, value: object) -> bool:
    return any(path.matches(f"{name}={value}".lower()) for path in PATHS)


def _flat(knobs: Knobs) -> Knobs:
    """The knobs that are set, with each field of a JSON flag as a dotted knob of its own."""
    fields = {f"{flag}.{key}": str(value) for flag in _JSON_FLAGS for key, value in json_flag(knobs, flag).items()}
    return {name: value for name, value in (knobs | fields).items() if value is not None}


def _typed(case: Case, name: str, value: object) -> str:
    return " ".join(knobs_to_argv({name: case.knobs.get(name, str(value))}))


def _weight_format(case: Case, model: str) -> str | None:
    """By its config if that could be read, and else by its name."""
    if not (stored := case.setting.model.quantization):
        words = re.sub(r"[\W_]+", " ", model.lower())
        return next((form for form, pattern in _NAMED_FORMATS.items() if re.search(pattern, words)), None)
    if stored.method == "gptq" and stored.bits < 4:
        return f"{int(stored.bits)}-bit gptq"
    return "nvfp4" if stored.activation_bits == 4 else stored.method
