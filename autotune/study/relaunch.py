"""Fresh launches of exactly what is exported: of one arm on all the GPUs, or of two side by side on their halves."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from autotune.bench.base import Bench, NoRoom, Replica
from autotune.measure.client.pooling import Measurement, pooled
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.window import Plan
from autotune.records import OUT_OF_TIME, Blame, Finding, Trial
from autotune.store.journal import Journal
from autotune.study.arm import Arm
from autotune.study.budget import Budget, OutOfTime
from autotune.study.label import check_label
from autotune.study.plans import probe_plan, salt
from autotune.study.setup import Setup

_PROBES = 5
_START_ATTEMPTS = 3
Answer = TypeVar("Answer")


class Relauncher:
    def __init__(self, bench: Bench, setup: Setup, journal: Journal, budget: Budget) -> None:
        self.bench, self.setup, self.journal, self.budget = bench, setup, journal, budget

    async def relaunch(
        self,
        seats: Sequence[tuple[Arm, int | None]],
        round_: int,
        rival: Arm | None = None,
        is_settled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Each arm gets its half of the GPUs, or all of them. They are probed in step, so each has busy neighbours."""
        is_warm = all(self.budget.is_warm(self.setup.domain.compile_key(arm.trial.config)) for arm, _ in seats)
        if not self.budget.allows_launch(warm=is_warm):
            raise OutOfTime
        if not all(self.bench.replicas(arm.trial.gpus_per_replica, half) for arm, half in seats):
            if await self.bench.recover():
                return
            raise NoRoom
        groups = [_Group(self, arm, half, round_) for arm, half in seats]
        try:
            async with self.budget.enforced():
                await _together(group.start() for group in groups)
                while any(loads := [group.next_load(rival) for group in groups]) and self.budget.allows_probe():
                    await _together(group.probe(load) for group, load in zip(groups, loads, strict=True))
                    if is_settled():
                        break
        finally:
            for group in groups:
                group.book()
            await asyncio.gather(*(group.stop() for group in groups))


class _Group:
    """One arm's replicas. One that fails drops out, and the others go on."""

    def __init__(self, owner: Relauncher, arm: Arm, half: int | None, round_: int) -> None:
        self._bench, self._setup, self._journal, self._budget = owner.bench, owner.setup, owner.journal, owner.budget
        self._arm, self._half, self._round, trial = arm, half, round_, arm.trial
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
            round=round_,
            side_by_side=half is not None,
        )
        self._journal.add(self._launch)
        arm.launches.append(self._launch)
        self._live: list[Replica] = []
        self._stacks: list[AsyncExitStack] = []

    async def start(self) -> None:
        launch, began = self._launch, self._budget.now
        count = min(self._bench.replicas(launch.gpus_per_replica, self._half), launch.replicas)
        self._journal.listener.launching(launch)
        await _together(self._start_one() for _ in range(count))
        if self._live and not launch.mishaps:
            self._budget.started(self._budget.now - began, self._setup.domain.compile_key(launch.config))
        if self._live:
            self._journal.listener.started(launch)
        if self._half is None and 0 < len(self._live) < launch.replicas:
            self._journal.note(
                f"In a relaunch of trial {self._arm.trial.number}, only {len(self._live)} of its {launch.replicas} "
                "replicas could run."
            )

    def next_load(self, rival: Arm | None) -> float | None:
        if not self._live or len(self._launch.probes) >= _PROBES:
            return None
        reach = rival.reach(self._launch.replicas) if rival and rival is not self._arm else 0
        return self._arm.next_load([probe.load for probe in self._launch.probes], reach)

    async def probe(self, load: float | None) -> None:
        """With no load of its own to try, it keeps the machine busy at its best one."""
        launch, goal, best = self._launch, self._arm.goal, self._arm.best
        if not self._live or not (load := load or (best.load if best else None)):
            return
        earlier, pattern = self._arm.trial.probes + launch.probes, self._setup.spec.pattern
        plan = probe_plan(goal, load, pattern, self._budget.window_s, earlier, self._round, len(launch.probes))
        began = self._budget.now
        answers = await _together(self._probe_one(replica, plan) for replica in list(self._live))
        if not (measurements := [answer for answer in answers if answer]):
            launch.crashed_at = [load] if launch.mishaps[-1].is_crash else []
            return
        self._budget.probed(self._budget.now - began)
        scores = (goal.score(each.probe, launch.replicas) for each in measurements if not each.probe.overloaded)
        probe = self._setup.domain.held_to_gap(launch.config, pooled(measurements, goal.statistics))
        launch.probes = [*launch.probes, probe]
        launch.replica_scores = [*launch.replica_scores, list(filter(None, scores))]
        self._save()
        self._journal.listener.probed(launch)

    def book(self) -> None:
        launch = self._launch
        if not launch.probes:
            launch.state = "failed"
            launch.failure = launch.mishaps[-1] if launch.mishaps and not self._live else OUT_OF_TIME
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
                placed = self._bench.launch(  # On all cores, as it is exported.
                    rendered, launch.gpus_per_replica, write_log, self._half, wait=False, pinned=False
                )
                replica = await stack.enter_async_context(placed)
                launch.devices = sorted({*launch.devices, *replica.place.devices})
                launch.startup = await replica.start(salt(self._round, 0))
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
        launch, goal = self._launch, self._arm.goal
        if launch.probes:
            launch.state, launch.best = "complete", goal.best(launch.probes, launch.replicas)
            launch.score = goal.score(launch.best, launch.replicas) if launch.best else None
        launch.ended_s = self._budget.now
        self._journal.save(launch)
        self._journal.spend(launch.ended_s)


async def _together(steps: Iterable[Coroutine[Any, Any, Answer]]) -> list[Answer]:
    """If one raises, the others are cancelled first."""
    tasks = list(map(asyncio.create_task, steps))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
