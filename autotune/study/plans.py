"""What a probe of a study asks of the client."""

import math
from collections.abc import Sequence

from autotune.measure.client.telemetry import POWER_WINDOW_S
from autotune.measure.client.window import Plan
from autotune.records import Probe
from autotune.search.goal import Goal

_SALTS_IN_A_DRAW = 1000
# A request at the limits takes a few times as long as an unloaded one, and a probe spans a few requests.
_DEADLINE_REQUESTS = 25
_DEADLINE_WINDOWS = 4


def salt(draw: int, probes: int) -> int:
    """For a launch that has had this many probes. No two of its probes share a prefix."""
    return _SALTS_IN_A_DRAW * draw + probes


def probe_plan(
    goal: Goal, load: float, arrivals: str, window_s: float, earlier: Sequence[Probe], draw: int, probes: int
) -> Plan:
    """All trials have draw 0, and so the same requests. Each round of the confirmation has a draw of its own."""
    fastest_s = min((probe.e2e_ms.p95 / 1000 for probe in earlier if probe.e2e_ms.p95), default=math.inf)
    slowest_s = max((probe.e2e_ms.p95 or 0 for probe in earlier if goal.meets(probe)), default=0) / 1000
    least_s = POWER_WINDOW_S if goal.objective == "energy" else 0
    return Plan(
        load=load,
        arrivals=arrivals,
        salt=salt(draw, probes + 1),
        draw=draw,
        window_s=window_s,
        least_s=least_s,
        deadline_s=least_s + _DEADLINE_WINDOWS * (window_s + slowest_s) + _DEADLINE_REQUESTS * fastest_s,
        statistics=goal.statistics,
        limits=goal.limits or (),
    )
