"""How many replicas of a measured configuration a demand takes, and what they cost."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.records import Probe

# A study's load only just meets the limits, and launches of one command have differed by 6 to 8% on a GPU.
_MOST_UTILIZATION = 0.9
_Z_95 = 1.645


@dataclass(frozen=True)
class Fleet:
    # Requests per second, as is the load.
    demand: float
    replicas: int
    # 0 on the CPU, where each replica takes a machine.
    gpus: int
    # The most that one replica should get: what it was measured to serve, less a reserve.
    max_load_per_replica: float
    price_per_hour: float | None


def fleet_for(demand: float, probes: Sequence[Probe], open_loop: bool, size: int, price: float | None) -> Fleet | None:
    """`probes` met the limits at one load, on replicas of `size` GPUs. `price` is that of a GPU, or of a CPU's machine.

    The reserve is the square-root rule: a count of n Poisson arrivals stays under n + 1.645 sqrt(n) in 95% of cases.
    An open loop has shown its rate with as many requests as it measured. A closed loop has shown no queueing at all,
    so there the count is that of the requests in flight, which must stay under its users.
    """
    if not (probes and (served := statistics.fmean(probe.requests_per_s for probe in probes))):
        return None
    load = probes[0].load
    count = sum(probe.requests_ok for probe in probes) if open_loop else load
    utilization = min(1 / (1 + _Z_95 / math.sqrt(max(count, 1))), _MOST_UTILIZATION)
    most = utilization * (min(served, load) if open_loop else served)
    replicas = math.ceil(demand / most)
    return Fleet(demand, replicas, replicas * size, most, price and price * replicas * max(size, 1))
