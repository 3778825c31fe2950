"""The roofline, corrected by real runs. A search learns such corrections from its probes, and a plan has none."""

import numpy as np

from autotune.sizing.cards import Card
from autotune.sizing.memory import Shape, sequence_gib
from autotune.sizing.model import Model
from autotune.sizing.queueing import Queue
from autotune.sizing.roofline import Floats, Lengths, load_curve

ACCURACY = "X"
FACTORS = {False: np.ones(6), True: np.ones(6)}
_MOST_USERS = 8192


def queue_of(
    model: Model, card: Card, shape: Shape, lengths: Lengths, kv_cache_gib: float, inputs: Floats, outputs: Floats
) -> Queue:
    """`inputs` and `outputs` are the lengths of the workload's requests."""
    kv_cache_gib = max(kv_cache_gib, sequence_gib(model, shape, shape.context))
    users = np.arange(1.0, min(8 * shape.batch * shape.dp, _MOST_USERS) + 64)
    curve = load_curve(model, card, shape, lengths, kv_cache_gib, users, 0)
    slowdown = curve.shares @ FACTORS[model.expert_count > 0]
    requests_per_s = curve.output_tok_per_s / slowdown / lengths.output_tokens
    prompts = load_curve(model, card, shape, Lengths(lengths.input_tokens, 1, lengths.shared), kv_cache_gib, users, 0)
    return Queue(
        requests_per_s=requests_per_s,
        tpot_ms=curve.tpot_ms * slowdown,
        waiting_ms=1000 * users / requests_per_s * curve.queued,
        alone_ms=float(curve.ttft_ms[0]),
        prefill_ms=1000 / float(prompts.output_tok_per_s.max()),
        input_tokens=inputs,
        output_tokens=outputs,
    )
