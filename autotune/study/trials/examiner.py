"""One trial on a running replica: check its label, hold it against the standard, and measure its capacity."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from autotune.bench.base import Replica
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.prober import LaunchError, request_failure
from autotune.measure.client.window import Plan
from autotune.measure.gauge import Gauge
from autotune.records import Config, Knobs, Startup, Trial
from autotune.spec.limits import format_limits
from autotune.store.journal import Journal
from autotune.study.appraiser import Appraiser
from autotune.study.budget import Budget
from autotune.study.setup import Setup
from autotune.study.trials.label import check_label, listed, own_choices
from autotune.study.trials.speculation import refuse_if_flattered
from autotune.study.trials.standard import Standard, make_reference, needs_reference

_MOST_PROBES = 6
# A trial only has to be ranked, so its error matters less than that of the promise does.
_RANKING_SHARE = 0.3
_ROUGH = 0.15
_OUT_OF_REACH = 3  # In standard errors.


class Examiner:
    """Holds the standard. No trial is probed before that is fixed, but for the one that fixes it."""

    def __init__(
        self, setup: Setup, journal: Journal, budget: Budget, appraiser: Appraiser, save: Callable[[Trial], None]
    ) -> None:
        self._setup, self._journal, self._budget, self._appraiser, self._save = setup, journal, budget, appraiser, save
        self._fixed = asyncio.Event()
        # The calibrator's probe with one user.
        self._alone: tuple[Plan, Measurement] | None = None
        self.standard: Standard | None = None
        # The trial that is to fix the standard.
        self.calibrator: Trial | None = None
        if stored := Standard.stored(setup, journal.manifest, journal.trials):
            self.fix(stored)

    def fix(self, standard: Standard) -> None:
        self.standard, self._appraiser.optimizer.forecast.goal = standard, standard.goal
        self._fixed.set()

    async def admit(self, trial: Trial, replica: Replica, launched: Config) -> None:
        """Starts the engine, and raises `LaunchError` unless it is fit to be measured."""
        domain, began = self._setup.domain, self._budget.now
        try:
            trial.startup = await replica.start(salt=0)
        finally:
            trial.command, trial.starting_s = replica.command, trial.starting_s + self._budget.now - began
        self._budget.started(self._budget.now - began, domain.compile_key(launched))
        if trial is self.calibrator and (warning := self._budget.shortfall()) and self._setup.spec.trials != 1:
            self._journal.listener.warned(warning)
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

    async def measure(
        self, trial: Trial, replica: Replica, startup: Startup | None, reserve_s: Callable[[], float]
    ) -> None:
        """Probes until its capacity is known well enough to rank it, or the time is needed elsewhere."""
        gauge = self._appraiser.gauge(trial.config, startup, [trial])
        if self._alone and trial is self.calibrator:
            self._record(trial, gauge, *self._alone)
            self._alone = None
        for _ in range(_MOST_PROBES):
            if trial.probes and not self._budget.allows_probe(reserve_s() if gauge.has_measured else 0):
                break
            if self._is_out_of_reach(trial, gauge.headroom) or not gauge.is_worth_more(_RANKING_SHARE):
                break
            plan = gauge.plan()
            try:
                self._record(trial, gauge, plan, await self._probe(trial, replica, plan))
            except LaunchError as error:
                trial.crashed_at = [*trial.crashed_at, plan.load] if error.finding.is_crash else trial.crashed_at
                raise
        if trial.capacity is None:
            raise LaunchError(self._appraiser.failure(trial))

    def _is_out_of_reach(self, trial: Trial, headroom: float) -> bool:
        scores = [
            each.capacity.score for each in self._journal.trials if each.capacity and each.score and each is not trial
        ]
        own = trial.capacity.score if trial.capacity and trial.score else None
        if own and own.relative_error > _ROUGH and trial is self._journal.baseline:
            return False  # Every gain is told against it.
        at_best = max(own.value + _OUT_OF_REACH * own.error, own.value * headroom) if own else math.inf
        return at_best < max((each.low for each in scores), default=0)

    async def _calibrate(self, trial: Trial, replica: Replica) -> None:
        """Nothing is stored until all of it is known, so a launch that is lost half-way leaves no half standard."""
        goal, reference = self._appraiser.goal, self._journal.manifest.reference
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
        candidate, limits = self._setup.domain.candidate(trial.config), self._journal.manifest.limits
        # Where the roofline is a guess, so would be the first load, and requests might pile up.
        if goal.limits is None or (candidate.steps.is_rough and not goal.load):
            plan = self._appraiser.gauge(trial.config, trial.startup, []).plan_alone()
            self._alone = plan, await self._probe(trial, replica, plan)
        if self._alone and goal.limits is None:
            if not (unloaded := self._alone[1].probe).requests_ok:
                raise LaunchError(request_failure(next(iter(unloaded.errors), "timed out")))
            goal = goal.derived_from(unloaded)
            limits = format_limits(list(goal.limits or ()))
        self._journal.fix_standard(trial, limits, reference)
        self.fix(Standard(goal, candidate, reference, self._setup.spec.quality_tolerance))
        self._save(trial)

    async def _probe(self, trial: Trial, replica: Replica, plan: Plan) -> Measurement:
        began = self._budget.now
        with self._timed(trial):
            measurement = await replica.probe(self._appraiser.fitted(plan, trial, replica.probes))
        self._budget.probed(self._budget.now - began)
        refuse_if_flattered(self._setup, trial, measurement.probe)
        return measurement

    @contextmanager
    def _timed(self, trial: Trial) -> Iterator[None]:
        began = self._budget.now
        try:
            yield
        finally:
            trial.probing_s += self._budget.now - began

    def _record(self, trial: Trial, gauge: Gauge, plan: Plan, measurement: Measurement) -> None:
        gauge.tell(plan, measurement.probe, [measurement])
        if plan.arrivals == self._appraiser.goal.arrivals:
            self._appraiser.record(trial, gauge, measurement.probe)
            self._save(trial)
            self._journal.listener.probed(trial)


def true_config(trial: Trial) -> Config:
    """A default launch is stored under the values that the engine really used."""
    actual = trial.startup.actual if trial.startup and trial.role == "default" else {}
    return Config(trial.config.engine, trial.config.knobs | actual)
