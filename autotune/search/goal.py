"""What a study aims at, and the limits that it must keep."""

import math
from dataclasses import dataclass, replace

from autotune.records import Probe
from autotune.spec.limits import Limit, Statistic, parse_limits
from autotune.spec.study import StudySpec

_NEAR_A_LIMIT = 0.8
_TPOT, _TTFT, _E2E = Statistic("tpot", 95), Statistic("ttft", 95), Statistic("e2e", 95)
_TPOT_TIMES, _TTFT_TIMES, _LEAST_TTFT_MS = 3, 10, 1000
_E2E_TIMES, _LEAST_E2E_MS = 5, 100
DERIVED_E2E_LIMIT = (
    f"{_E2E_TIMES} times the baseline's median latency with one user (but 100 ms or more), for 95% of the requests"
)
DERIVED_LIMITS = (
    f"from the baseline's medians with one user, {_TPOT_TIMES} times its TPOT and {_TTFT_TIMES} times its TTFT "
    "(but 1 s or more), for 95% of the requests"
)


@dataclass(frozen=True)
class Goal:
    objective: str = "goodput"
    # None until they are derived from the baseline.
    limits: tuple[Limit, ...] | None = ()
    latency: Statistic | None = None
    arrivals: str = "closed"
    # What the whole deployment must serve, if the load is not searched.
    load: float | None = None

    @classmethod
    def of(cls, spec: StudySpec, limits: str | None) -> "Goal":
        derived = limits is None and spec.objective in ("goodput", "energy")
        return cls(
            objective=spec.objective,
            limits=None if derived else tuple(parse_limits(limits or "")),
            latency=Statistic.parse(spec.latency) if spec.objective == "latency" else None,
            arrivals=spec.pattern,
            load=spec.concurrency or spec.rate,
        )

    @property
    def open_loop(self) -> bool:
        return self.arrivals != "closed"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        limited = (_TPOT, _TTFT, _E2E) if self.limits is None else tuple(limit.statistic for limit in self.limits)
        return (*limited, self.latency) if self.latency else limited

    def share(self, replicas: int) -> float:
        """What one replica must serve of a load that is not searched."""
        share = (self.load or 0) / replicas
        return share if self.open_loop else math.ceil(share)

    def derived_from(self, unloaded: Probe) -> "Goal":
        def rounded(ms: float) -> float:
            return float(f"{ms:.3g}")

        if unloaded.inputs_per_s is not None:
            most_ms = max(_E2E_TIMES * (unloaded.e2e_ms.p50 or 0), _LEAST_E2E_MS)
            return replace(self, limits=(Limit(_E2E, rounded(most_ms)),))
        limits = [Limit(_TTFT, rounded(max(_TTFT_TIMES * (unloaded.ttft_ms.p50 or 0), _LEAST_TTFT_MS)))]
        if unloaded.tpot_ms.p50:
            limits.append(Limit(_TPOT, rounded(_TPOT_TIMES * unloaded.tpot_ms.p50)))
        return replace(self, limits=tuple(limits))

    def excess(self, probe: Probe) -> float:
        """The largest ratio of a latency to its limit; endless if requests failed or the load was too much."""
        if probe.overloaded or not probe.requests_ok or probe.is_too_high:
            return math.inf
        judged = [(probe.judged_ms.get(limit.statistic.name), limit.max_ms) for limit in self.limits or ()]
        return max((math.inf if ms is None else ms / max_ms for ms, max_ms in judged), default=0.0)

    def meets(self, probe: Probe) -> bool:
        return self.excess(probe) <= 1

    def is_near_a_limit(self, probe: Probe) -> bool:
        """Whether the limits leave little room for more load."""
        return self.excess(probe) > _NEAR_A_LIMIT

    def score(self, probe: Probe, replicas: int) -> float | None:
        """Higher is better, limits aside: the deployment's tokens/s, its tokens per joule, or 1000 over a latency."""
        if self.latency:
            ms = probe.judged_ms.get(self.latency.name)
            return 1000 / ms if ms else None
        if self.objective == "energy":
            return probe.output_tok_per_s / probe.telemetry.power_w if probe.telemetry.power_w else None
        return probe.output_tok_per_s * replicas or None
