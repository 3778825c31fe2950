"""One trial on a running replica: check its label, hold it against the standard, and search its load."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from autotune.bench.base import Replica
from autotune.measure.client.prober import LaunchError, request_failure
from autotune.records import Config, Knobs, Probe, Trial
from autotune.search.goal import Goal
from autotune.search.sampler import Sampler
from autotune.spec.limits import format_limits
from autotune.store.journal import Journal
from autotune.study.budget import Budget
from autotune.study.label import check_label, listed, own_choices
from autotune.study.plans import probe_plan
from autotune.study.setup import Setup
from autotune.study.speculation import refuse_if_flattered
from autotune.study.standard import Standard, make_reference, needs_reference

_LEAST_PROBES = 2
_CPU_RATE_STEP = 2


class Examiner:
    """Holds the standard. No trial is probed before that is fixed, but for the one that fixes it."""

    def __init__(
        self, setup: Setup, journal: Journal, budget: Budget, sampler: Sampler, save: Callable[[Trial], None]
    ) -> None:
        self._setup, self._journal, self._budget, self._sampler, self._save = setup, journal, budget, sampler, save
        self._fixed = asyncio.Event()
        self._unloaded_rate = 0.0
        self.standard: Standard | None = None
        # The trial that is to fix the standard.
        self.calibrator: Trial | None = None
        if stored := Standard.stored(setup, journal.manifest, journal.trials):
            self.fix(stored)

    def fix(self, standard: Standard) -> None:
        self.standard, self._sampler.optimizer.goal = standard, standard.goal
        self._fixed.set()

    @property
    def goal(self) -> Goal:
        return self._sampler.optimizer.goal

    async def admit(self, trial: Trial, replica: Replica, launched: Config) -> None:
        """Starts the engine, and raises `LaunchError` unless it is fit to be measured."""
        domain, began = self._setup.domain, self._budget.now
        try:
            trial.startup = await replica.start(salt=0)
        finally:
            trial.command, trial.starting_s = replica.command, trial.starting_s + self._budget.now - began
        self._budget.started(self._budget.now - began, domain.compile_key(launched))
        check_label(replace(trial, config=launched), trial.startup, domain, self._journal.manifest.context)
        if changed := own_choices(launched, trial.startup):
            self._journal.remark(
                f"In trial {trial.number}, {trial.config.engine} chose {listed(changed)} by itself. "
                "The results show what it really ran with."
            )
        for kernels in trial.startup.missing_kernels:
            self._journal.note(
                f"{trial.config.engine} ran without its {kernels} kernels, as its log explains. "
                "Where they are installed, it may be faster, and another configuration may win."
            )
        domain.correct(launched, trial.startup)
        self._journal.listener.started(trial)
        if self.standard is None and trial is self.calibrator:
            await self._calibrate(trial, replica)
        await self._fixed.wait()
        assert self.standard
        with self._timed(trial):
            trial.quality = await self.standard.check_quality(domain.candidate(trial.config), replica)
        source = self.standard.source
        is_other = trial.config.checkpoint != source.config.checkpoint
        self.standard.refuse_if_damaged(trial.quality, is_other or (trial.lossy and not domain.is_lossy(source)))

    async def adjust(self, trial: Trial, replica: Replica, limits: Knobs) -> None:
        began = self._budget.now
        with self._timed(trial):
            await replica.adjust(limits)
        self._budget.adjusted(self._budget.now - began)

    async def search_load(self, trial: Trial, replica: Replica, reserve_s: Callable[[], float]) -> None:
        """Probes until the optimizer has no more use for it, or the time is needed elsewhere."""
        while (load := self._next_load(trial, reserve_s)) is not None:
            try:
                self._record(trial, await self._probe(trial, replica, load, self._setup.spec.pattern))
            except LaunchError as error:
                trial.crashed_at = [*trial.crashed_at, load] if error.finding.is_crash else trial.crashed_at
                raise
        broken = [probe for probe in trial.probes if probe.requests_failed and "timed out" not in probe.errors]
        if broken and len(broken) == len(trial.probes) and not self.goal.best(broken, trial.replicas):
            raise LaunchError(request_failure(next(iter(broken[-1].errors))))

    def _next_load(self, trial: Trial, reserve_s: Callable[[], float]) -> float | None:
        has_enough = len(trial.probes) >= _LEAST_PROBES and self.goal.best(trial.probes, trial.replicas)
        if trial.probes and not self._budget.allows_probe(reserve_s() if has_enough else 0):
            return None
        optimizer = self._sampler.read(self._journal.study)
        load = optimizer.next_load(trial.config, thorough=trial is self._journal.baseline)
        return load and min(load, self._most_rate()) if self._climbs_rates else load

    @property
    def _climbs_rates(self) -> bool:
        """A processor's speed is a guess, and a rate far over it piles up requests for minutes."""
        return self._setup.on_cpu and self.goal.open_loop and not self.goal.load

    def _most_rate(self) -> float:
        held = (probe.load for each in self._journal.trials for probe in each.probes if self.goal.meets(probe))
        return float(f"{max(self._unloaded_rate, _CPU_RATE_STEP * max(held, default=0)) or math.inf:.3g}")

    async def _calibrate(self, trial: Trial, replica: Replica) -> None:
        """Nothing is stored until all of it is known, so a launch that is lost half-way leaves no half standard."""
        goal, reference = self.goal, self._journal.manifest.reference
        if reference is None and needs_reference(self._setup, trial):
            with self._timed(trial):
                reference = await make_reference(self._setup, replica)
            if reference is None:
                self._journal.remark(
                    "The baseline wrote no text to compare answers with, so nothing that lowers precision can win."
                )
            elif trial.lossy:
                self._journal.note(
                    f"Nothing started at full precision, so answers were compared with those of trial {trial.number}, "
                    "which lowers precision itself."
                )
        is_wanted = goal.limits is None or self._climbs_rates
        unloaded = await self._probe(trial, replica, 1, "closed") if is_wanted else None
        self._unloaded_rate = unloaded.requests_per_s if unloaded else 0
        limits = self._journal.manifest.limits
        if unloaded and goal.limits is None:
            if not unloaded.requests_ok:
                raise LaunchError(request_failure(next(iter(unloaded.errors), "timed out")))
            goal = goal.derived_from(unloaded)
            limits = format_limits(list(goal.limits or ()))
        self._journal.fix_standard(trial, limits, reference)
        self.fix(
            Standard(goal, self._setup.domain.candidate(trial.config), reference, self._setup.spec.quality_tolerance)
        )
        if unloaded and not goal.open_loop and not self._setup.domain.lengths.think_s:
            self._record(trial, unloaded)
        self._save(trial)

    async def _probe(self, trial: Trial, replica: Replica, load: float, arrivals: str) -> Probe:
        earlier = [probe for each in (self._journal.baseline, trial) if each for probe in each.probes]
        plan = probe_plan(self.goal, load, arrivals, self._budget.window_s, earlier, 0, replica.probes)
        began = self._budget.now
        with self._timed(trial):
            measurement = await replica.probe(plan)
        self._budget.probed(self._budget.now - began)
        refuse_if_flattered(self._setup, trial, measurement.probe)
        return self._setup.domain.held_to_gap(trial.config, measurement.probe)

    @contextmanager
    def _timed(self, trial: Trial) -> Iterator[None]:
        began = self._budget.now
        try:
            yield
        finally:
            trial.probing_s += self._budget.now - began

    def _record(self, trial: Trial, probe: Probe) -> None:
        trial.probes = [*trial.probes, probe]
        self._save(trial)
        self._journal.listener.probed(trial)


def true_config(trial: Trial) -> Config:
    """A default launch is stored under the values that the engine really used."""
    actual = trial.startup.actual if trial.startup and trial.role == "default" else {}
    return Config(trial.config.engine, trial.config.knobs | actual)
