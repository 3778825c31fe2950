"""Names what held a probe back: from telemetry where that tells, else from the roofline."""

import numpy as np

from autotune.records import Probe
from autotune.search.domain import Candidate
from autotune.sizing.roofline import PARTS

_NAMES = {
    "weights": "memory bandwidth",
    "kv_cache": "memory bandwidth",
    "compute": "compute",
    "interconnect": "interconnect",
    "host": "host CPU",
    "launching": "host CPU",
}
_FULL = 0.9
_IDLE = 0.6


def bottleneck(probe: Probe, candidate: Candidate, held_by_limits: bool = True) -> str:
    """`held_by_limits` says that they leave no room for more load, so that too little load is not the answer."""
    seen, shape = probe.telemetry, candidate.fit.shape
    if probe.inputs_per_s is not None:
        return "host CPU" if seen.gpu_busy is not None and seen.gpu_busy < _IDLE else "compute"
    users = seen.running or max(probe.output_tok_per_s * (probe.tpot_ms.mean or 0) / 1000, 1)
    if seen.preemptions or (seen.kv_use or 0) > _FULL:
        return "KV cache"
    in_flight = probe.requests_per_s * (probe.e2e_ms.mean or 0) / 1000
    if max(users, in_flight) > _FULL * shape.batch * shape.dp:
        return "batch cap"
    curve = candidate.roofline(np.array([users, 2 * users]))
    # With one user the GPU is busy too, so its use says little; room for twice the speed says more.
    if not held_by_limits and curve.output_tok_per_s[1] > 1.8 * curve.output_tok_per_s[0]:
        return "too little load"
    if seen.gpu_busy is not None and seen.gpu_busy < _IDLE:
        return "host CPU"
    if (seen.memory_busy or 0) > _FULL:
        return "memory bandwidth"
    shares: dict[str, float] = {}
    for part, share in zip(PARTS, curve.shares[0], strict=True):
        shares[_NAMES[part]] = shares.get(_NAMES[part], 0) + share
    return max(shares, key=shares.__getitem__)
