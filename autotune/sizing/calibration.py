"""The roofline, corrected by real runs. A search learns such corrections from its probes, and a plan has none."""

from dataclasses import replace

import numpy as np

from autotune.sizing.cards import Card
from autotune.sizing.memory import Shape, sequence_gib
from autotune.sizing.model import Model
from autotune.sizing.queueing import Queue
from autotune.sizing.roofline import PARTS, Curve, Floats, Lengths, load_curve

# What each part of a step took in vLLM, over the roofline's figure. `benchmarks/fleet.py --fit` found these on the
# tables that docs/figures.md names. Factors for kinds of models or cards did worse on models that they had not seen.
_FACTORS = {"weights": 0.94, "kv_cache": 0.97, "compute": 0.9, "interconnect": 1.45, "host": 1.16}
# On those tables, the planned GPUs over the needed ones in the middle 80% of cases, by either reading of what was
# needed: without experts, and with them.
_ERRORS = {False: (0.75, 1.5), True: (0.5, 2.3)}
_QUEUED_BATCHES, _LEAST_QUEUE, _MOST_USERS = 4, 100, 20_000


def accuracy(model: Model) -> str:
    kind, (low, high) = "mixtures of experts" if model.expert_count else "dense models", _ERRORS[model.expert_count > 0]
    return (
        f"For {kind}, about 80% of such estimates were between {low} and {high} times the GPUs that real runs needed. "
        "Those were on H100s and newer, with a limit on the median TPOT."
    )


def uncorrected(model: Model, card: Card, shape: Shape, lengths: Lengths, kv_cache_gib: float, users: Floats) -> Curve:
    """Without the trough, which one host showed. Where memory is tight, it supposes that a full context fits."""
    kv_cache_gib = max(kv_cache_gib, sequence_gib(model, shape, shape.context))
    return load_curve(model, card, shape, lengths, kv_cache_gib, users, trough=0)


def queue_of(
    model: Model, card: Card, shape: Shape, lengths: Lengths, kv_cache_gib: float, inputs: Floats, outputs: Floats
) -> Queue:
    """`inputs` and `outputs` are the lengths of the workload's requests."""
    users = np.arange(1.0, min(_QUEUED_BATCHES * shape.batch * shape.dp + _LEAST_QUEUE, _MOST_USERS))
    factors = np.array([_FACTORS.get(part, 1) for part in PARTS])
    curve = uncorrected(model, card, shape, lengths, kv_cache_gib, users)
    slowdown = curve.shares @ factors
    requests_per_s = curve.output_tok_per_s / slowdown / lengths.output_tokens
    prompts_only = uncorrected(model, card, shape, replace(lengths, output_tokens=1), kv_cache_gib, users)
    return Queue(
        requests_per_s=requests_per_s,
        tpot_ms=curve.tpot_ms * slowdown,
        waiting_ms=1000 * users / requests_per_s * curve.queued,
        alone_ms=float(curve.ttft_ms[0]),
        prefill_ms=1000 / float(max(prompts_only.output_tok_per_s.max(), requests_per_s.max())),
        input_tokens=inputs,
        output_tokens=outputs,
    )
