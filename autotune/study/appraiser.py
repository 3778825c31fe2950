"""Turns a launch's probes into its capacity and its promise. The search and the confirmation both measure this way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.capacity.estimate import CPU_NOISE, GPU_NOISE
from autotune.capacity.promise import promise_of
from autotune.estimates import Promise
from autotune.measure.client.prober import request_failure
from autotune.measure.client.telemetry import POWER_WINDOW_S
from autotune.measure.client.window import Plan
from autotune.measure.gauge import Gauge, highest_sent, least_requests
from autotune.records import OUT_OF_TIME, Config, Finding, Probe, Startup, Trial
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.search.sampler import Sampler
from autotune.store.journal import Journal

_SAMPLED_ROWS = 1000
_PROBES_IN_A_ROUND, _REPLICAS_IN_A_PROBE = 100, 4096


def salt(launch: Trial, probes: int) -> int:
    """The salt of an engine's prompts after this many probes, so that no two probes share a prefix."""
    return _PROBES_IN_A_ROUND**2 * (launch.round or 0) + probes


@dataclass(frozen=True)
class Appraiser:
    sampler: Sampler
    journal: Journal
    # The longest window of a probe.
    window_s: float

    @property
    def optimizer(self) -> Optimizer:
        return self.sampler.optimizer

    @property
    def goal(self) -> Goal:
        return self.optimizer.goal

    @property
    def least_requests(self) -> int:
        return least_requests(self.goal.statistics)

    def gauge(self, config: Config, startup: Startup | None, earlier: Sequence[Trial]) -> Gauge:
        """`earlier` are the attempts at this configuration so far. Loads that killed two of them are too high."""
        optimizer = self.sampler.read(self.journal.study)
        candidate = optimizer.domain.as_started(config, startup)
        # A later launch begins where an earlier one ended.
        known = [each.capacity for each in earlier if each.capacity and not each.capacity.load.is_vague]
        expected = np.array(known[-1].factors) if known else optimizer.expected_factors(candidate)
        probes = [probe for each in earlier for probe in each.probes]
        crashes = sorted(load for each in earlier for load in each.crashed_at if load > highest_sent(probes))
        too_high = [probe for probe in probes if probe.is_too_high]
        too_high += [Probe(crashes[0], overloaded=True)] if crashes[1:] else []
        noise = CPU_NOISE if candidate.setting.card.is_cpu else GPU_NOISE
        terms, first_load = optimizer.forecast.terms(candidate), known[-1].nearest_load if known else None
        return Gauge(candidate.steps, expected, terms, noise, self.window_s, first_load, too_high)

    def fitted(self, plan: Plan, launch: Trial, probes: int, replica: int = 0) -> Plan:
        """The n-th probe of every trial has the same requests, and so has that of both arms in a round."""
        draw = ((launch.round or 0) * _PROBES_IN_A_ROUND + len(launch.probes)) * _REPLICAS_IN_A_PROBE + replica
        least_s = max(plan.least_s, POWER_WINDOW_S if self.goal.objective == "energy" else 0)
        judged = self.goal.statistics
        return replace(
            plan, salt=salt(launch, probes + 1), draw=draw, replicas=launch.replicas, least_s=least_s, statistics=judged
        )

    def record(self, launch: Trial, gauge: Gauge, probe: Probe) -> None:
        """Adds the probe, and what is now known."""
        launch.probes = [*launch.probes, probe]
        if gauge.capacity is None or not gauge.has_measured:
            return
        load, served = gauge.capacity.nearest_load, [each for each in reversed(launch.probes) if not each.is_too_high]
        nearest = min(served, key=lambda each: max(each.load / load, load / each.load))
        scale = self.optimizer.forecast.scale(self.optimizer.domain.candidate(launch.config), nearest.telemetry.power_w)
        launch.capacity = gauge.capacity.scaled(scale)
        launch.score = launch.capacity.score.value or None
        launch.best = nearest if launch.score else None
        launch.promise = None if launch.role == "confirmation" else self.promise([launch])

    def promise(self, launches: Sequence[Trial]) -> Promise | None:
        """What these launches of one configuration promise together."""
        first, sent = launches[0], highest_sent([probe for each in launches for probe in each.probes])
        terms = self.optimizer.forecast.terms(self.optimizer.domain.candidate(first.config))
        capacities = [each.capacity for each in launches if each.capacity]
        return promise_of(capacities, terms, sent, first.replicas, are_fresh=first.role == "confirmation")

    def sample(self, trial: Trial) -> tuple[list[list[float]], list[float]]:
        """Rows of requests as one of its replicas gets them. Of a trace there are all, with the gaps between them."""
        terms = self.optimizer.forecast.terms(self.optimizer.domain.candidate(trial.config))
        rows = np.column_stack(terms.requests).round(2)
        if terms.arrivals == "trace" and terms.gaps is not None:
            return rows.tolist(), terms.gaps.round(4).tolist()
        return rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLED_ROWS]].tolist(), []

    def failure(self, launch: Trial) -> Finding:
        """Why a launch ended without an estimate of its capacity."""
        errors = [error for probe in launch.probes for error in probe.errors]
        return request_failure(errors[-1]) if errors else OUT_OF_TIME
