"""Fresh launches of exactly what is exported, with a replica on each of the study's GPUs."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from autotune.bench.base import Bench, NoRoom, Replica
from autotune.capacity.load import LONG
from autotune.estimates import Estimate
from autotune.measure.client.pooling import Measurement, pooled
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.window import Plan
from autotune.measure.gauge import Gauge
from autotune.records import Blame, Finding, Trial
from autotune.store.journal import Journal
from autotune.study.appraiser import Appraiser, salt
from autotune.study.budget import Budget, OutOfTime
from autotune.study.setup import Setup
from autotune.study.trials.label import check_label

_START_ATTEMPTS = 3
_BRIEF_PROBES, _MOST_PROBES = 3, 24
_BRIEF_SHARE = 0.25
Answer = TypeVar("Answer")


@dataclass
class Arm:
    """One side of a confirmation: a trial of the search, and its fresh launches."""

    trial: Trial
    launches: list[Trial] = field(default_factory=list)

    @property
    def served(self) -> list[Trial]:
        return [launch for launch in self.launches if launch.capacity]

    @property
    def searched(self) -> Estimate | None:
        return self.trial.capacity.score if self.trial.capacity else None

    @property
    def scores(self) -> list[Estimate]:
        return [launch.capacity.score for launch in self.launches if launch.capacity]

    @property
    def score(self) -> Estimate | None:
        """Over its fresh launches. None if it held no load in any."""
        return Estimate.mean(self.scores) if any(each.value for each in self.scores) else None

    @property
    def to_beat(self) -> float:
        """Of a baseline: the lower of its scores in the search and in its first relaunch."""
        return min([self.trial.score or 0, *(each.value for each in self.scores[:1])])

    @property
    def never_runs(self) -> bool:
        """Whether it failed by its own fault in the search and in two fresh launches, and never served anything."""
        launches = [self.trial, *self.launches]
        has_served = any(probe.requests_ok for launch in launches for probe in launch.probes)
        return not has_served and sum(launch.blame is Blame.CONFIGURATION for launch in launches) > 2

    @property
    def is_broken(self) -> bool:
        """Whether its replicas fail by their own fault too often for chance: twice or more, and half of them."""
        own = sum(each.blame is not Blame.ENVIRONMENT for launch in self.launches for each in launch.mishaps)
        started = sum(len(launch.devices) / launch.gpus_per_replica for launch in self.launches)
        return own >= 2 and 2 * own >= started


@dataclass
class Relauncher:
    bench: Bench
    setup: Setup
    journal: Journal
    budget: Budget
    appraiser: Appraiser

    async def relaunch(self, arm: Arm, is_thorough: Callable[[], bool], launches_after: int = 0) -> None:
        """It is probed briefly, and then for as long as it `is_thorough`: where the promise will rest on it."""
        budget = self.budget
        if not budget.allows_launch(warm=budget.is_warm(self.setup.domain.compile_key(arm.trial.config))):
            raise OutOfTime
        if not self.bench.replicas(arm.trial.gpus_per_replica):
            if await self.bench.recover():
                return
            raise NoRoom
        launch = _Relaunch(self, arm)
        try:
            async with budget.enforced():
                await launch.start()
                while launch.wants_a_probe(is_thorough(), launches_after * budget.launch_s()):
                    await launch.probe()
        finally:
            launch.book()
            await launch.stop()


class _Relaunch:
    """One arm's replicas. One that fails drops out, and the others go on."""

    def __init__(self, owner: Relauncher, arm: Arm) -> None:
        self._bench, self._setup, self._journal, self._budget = owner.bench, owner.setup, owner.journal, owner.budget
        self._appraiser, self._arm, trial = owner.appraiser, arm, arm.trial
        self._launch = Trial(
            self._journal.next_confirmation,
            trial.config,
            "confirmation",
            trial.flags,
            trial.gpus_per_replica,
            trial.replicas,
            trial.lossy,
            started_s=self._budget.now,
            after_trials=self._journal.next_trial,
            round=len(arm.served) + 1,
        )
        self._journal.add(self._launch)
        arm.launches.append(self._launch)
        self._live: list[Replica] = []
        self._stacks: list[AsyncExitStack] = []
        self._gauge: Gauge | None = None

    async def start(self) -> None:
        launch, began = self._launch, self._budget.now
        count = min(self._bench.replicas(launch.gpus_per_replica), launch.replicas)
        self._journal.listener.launching(launch)
        await _together(self._start_one() for _ in range(count))
        if not self._live:
            return
        if not launch.mishaps:
            self._budget.started(self._budget.now - began, self._setup.domain.compile_key(launch.config))
        self._journal.listener.started(launch)
        if len(self._live) < launch.replicas:
            self._journal.note(
                f"In a relaunch of trial {self._arm.trial.number}, only {len(self._live)} of its {launch.replicas} "
                "replicas could run."
            )
        earlier = [self._arm.trial, *self._arm.launches]
        self._gauge = self._appraiser.gauge(launch.config, launch.startup, earlier)

    def wants_a_probe(self, is_thorough: bool, reserve_s: float) -> bool:
        gauge, count = self._gauge, len(self._launch.probes)
        if not (self._live and gauge) or (count and not self._budget.allows_probe(reserve_s * gauge.has_measured)):
            return False
        if is_thorough:
            share = _BRIEF_SHARE if gauge.terms.load else 1  # No probe can raise a load that the user has fixed.
            return count < _MOST_PROBES and gauge.is_worth_more(share, self._appraiser.least_requests)
        # One vague score would widen the error of its whole arm, and no later round could make up for that.
        score = self._launch.capacity.score if self._launch.capacity else None
        is_unsettled = score is None or (score.value > 0 and score.is_vague)
        return count < (_MOST_PROBES if is_unsettled else _BRIEF_PROBES) and gauge.is_worth_more(_BRIEF_SHARE)

    async def probe(self) -> None:
        """Each replica gets other requests. In one round, both arms get the same."""
        launch, gauge, began = self._launch, self._gauge, self._budget.now
        assert gauge
        plan, goal = gauge.plan(), self._appraiser.goal
        plans = (self._appraiser.fitted(plan, launch, len(launch.probes), place) for place in range(len(self._live)))
        answers = await _together(map(self._probe_one, list(self._live), plans))
        if not (measurements := [answer for answer in answers if answer]):
            launch.crashed_at = [plan.load] if launch.mishaps[-1].is_crash else []
            return
        self._budget.probed(self._budget.now - began)
        probe = pooled(measurements, goal.statistics)
        gauge.tell(plan, probe, measurements, 4 * LONG)
        scores = (goal.score(each.probe, launch.replicas) for each in measurements if not each.probe.overloaded)
        launch.replica_scores = [*launch.replica_scores, list(filter(None, scores))]
        self._appraiser.record(launch, gauge, probe)
        self._save()
        self._journal.listener.probed(launch)

    def book(self) -> None:
        launch = self._launch
        launch.state = "complete" if launch.capacity else "failed"
        if not launch.capacity:
            launch.failure = (
                launch.mishaps[-1] if launch.mishaps and not self._live else self._appraiser.failure(launch)
            )
        self._save()
        self._journal.listener.ended(launch)

    async def stop(self) -> None:
        await asyncio.gather(*(stack.aclose() for stack in self._stacks))

    async def _start_one(self) -> None:
        launch, write_log = self._launch, partial(self._journal.append_log, self._launch)
        rendered = self._journal.manifest.launch(launch)
        self._stacks.append(stack := AsyncExitStack())
        for _ in range(_START_ATTEMPTS):
            try:
                # On all cores, as it is exported.
                placed = self._bench.launch(rendered, launch.gpus_per_replica, write_log, wait=False, pinned=False)
                replica = await stack.enter_async_context(placed)
                launch.devices = sorted({*launch.devices, *replica.place.devices})
                launch.startup = await replica.start(salt(launch, 0))
                launch.command = replica.command
                check_label(launch, launch.startup, self._setup.domain, self._journal.manifest.context)
            except NoRoom:
                return
            except LaunchError as error:
                self._mishap(error.finding)
                await stack.aclose()
                if error.finding.blame is not Blame.ENVIRONMENT:
                    return
            else:
                self._live.append(replica)
                return

    async def _probe_one(self, replica: Replica, plan: Plan) -> Measurement | None:
        try:
            return await replica.probe(plan)
        except LaunchError as error:
            self._live.remove(replica)
            self._mishap(error.finding)
            return None

    def _mishap(self, finding: Finding) -> None:
        self._launch.mishaps = [*self._launch.mishaps, finding]
        self._journal.listener.stumbled(self._launch, finding)

    def _save(self) -> None:
        self._launch.ended_s = self._budget.now
        self._journal.save(self._launch)
        self._journal.spend(self._launch.ended_s)


async def _together(steps: Iterable[Coroutine[Any, Any, Answer]]) -> list[Answer]:
    """If one raises, the others are cancelled first."""
    tasks = list(map(asyncio.create_task, steps))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
