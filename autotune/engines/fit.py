"""Whether a configuration can work, before it is launched."""

from dataclasses import dataclass

from msgspec.structs import replace

from autotune.engines.base import Engine, Setting
from autotune.records import CHECKPOINT, Knobs, Memory
from autotune.sizing.memory import Shape, cache_tokens, indivisible, sequence_gib

# How far the estimates may be too high. Only what fails even then is ruled out.
_OVERHEAD_DOUBT = 0.6
_WEIGHTS_DOUBT = 0.03


@dataclass(frozen=True)
class Fit:
    shape: Shape
    memory: Memory
    kv_cache_tokens: int
    # What is left after one full context is cached and the activations are paid for. Negative if it is short.
    spare_gib: float
    ruled_out: str | None

    @property
    def is_roomy(self) -> bool:
        """Whether it fits by the estimate itself, without the benefit of the doubt."""
        return not self.ruled_out and self.spare_gib >= 0


def assess(engine: Engine, knobs: Knobs, setting: Setting, gpus: int, kv_correction_gib: float = 0.0) -> Fit:
    setting = setting.given(knobs)
    model, card, shape = setting.model, setting.card, engine.shape(knobs, setting)
    memory = engine.memory(knobs, setting)
    memory = replace(memory, kv_cache_gib=memory.kv_cache_gib + kv_correction_gib)
    automatic = knobs.get(engine.context_flag) in ("auto", -1)
    needed_gib = sequence_gib(model, shape, 1 if automatic else shape.context)
    doubt_gib = _OVERHEAD_DOUBT * memory.overhead_gib + _WEIGHTS_DOUBT * memory.weights_gib

    reason = engine.objection(knobs, setting)
    if knobs.get(CHECKPOINT) and shape.speculation and shape.speculation.method == "mtp" and not model.mtp:
        reason = "this checkpoint has no heads for multi-token prediction"
    if model.task != "generate" and not engine.pools:
        reason = f"{engine.name} has no route to {model.task} text"
    if shape.gpus > max(gpus, 1):
        reason = f"it needs {shape.gpus} GPUs, and there are {gpus}"
    elif reason is None and model.known:
        reason = indivisible(model, shape)
        if reason is None and card.known:
            reason = _short_of_memory(memory, shape, needed_gib, doubt_gib)
    elif reason is None and model.counted and card.known:  # Its weights are known, though its cache is not.
        reason = _short_of_memory(memory, shape, 0, doubt_gib)
    spare_gib = min(memory.kv_cache_gib - needed_gib, memory.unused_gib + memory.overhead_gib / 2)
    return Fit(shape, memory, cache_tokens(model, shape, memory.kv_cache_gib), spare_gib, reason)


def _short_of_memory(memory: Memory, shape: Shape, needed_gib: float, doubt_gib: float) -> str | None:
    weights = f"the weights take {memory.weights_gib:.1f} GiB of each GPU's {memory.total_gib:.1f} GiB"
    if memory.weights_gib * (1 - _WEIGHTS_DOUBT) > memory.total_gib:
        return weights
    if memory.kv_cache_gib + doubt_gib < 0:
        return f"{weights}, which leaves no KV cache within the memory fraction"
    if memory.kv_cache_gib + doubt_gib < needed_gib:
        return (
            f"a context of {shape.context:,} tokens needs {needed_gib:.1f} GiB of KV cache, "
            f"and about {max(memory.kv_cache_gib, 0):.1f} GiB is left"
        )
    return None
