"""How many replicas of a measured configuration a demand takes, and what they cost."""

import math
from dataclasses import dataclass

from autotune.estimates import Promise


@dataclass(frozen=True)
class Fleet:
    # Requests per second, as is the load.
    demand: float
    replicas: int
    # 0 on the CPU, where each replica takes a machine.
    gpus: int
    # The most that one replica should get, which is its promise.
    max_load_per_replica: float
    price_per_hour: float | None

    @classmethod
    def of(cls, demand: float, promise: Promise, measured: int, size: int, price: float | None) -> "Fleet":
        """The promise is of `measured` replicas of `size` GPUs. `price` is that of a GPU, or of a CPU's machine."""
        most = min(promise.requests_per_s, promise.low) / measured
        replicas = math.ceil(demand / most)
        return cls(demand, replicas, replicas * size, most, price and price * replicas * max(size, 1))
