"""Runs trials side by side, a task for each, and books how each one ends."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Literal, Self

from msgspec.structs import replace

from autotune.bench.base import Bench, NoRoom, Replica
from autotune.errors import AutotuneError
from autotune.measure.client.prober import LaunchError
from autotune.records import INSTALL_CAUSES, MEMORY_CAUSES, OUT_OF_TIME, Blame, Cause, Config, Finding, Trial
from autotune.store.folder import Folder
from autotune.store.journal import Journal
from autotune.study.appraiser import Appraiser
from autotune.study.budget import Budget
from autotune.study.setup import Setup
from autotune.study.trials.bottleneck import bottleneck
from autotune.study.trials.checkpoints import own_fault
from autotune.study.trials.examiner import Examiner, true_config
from autotune.study.trials.finalists import challengers
from autotune.study.trials.live import LiveLimits

# All is held against the baseline, so it gets more launches than a candidate does.
_ATTEMPTS, _BASELINE_ATTEMPTS = 3, 6
_CLOSE = 0.95
_VAGUE_CAUSES = Cause.UNKNOWN, Cause.CRASH, Cause.BROKEN_INSTALL, Cause.BAD_FLAG
_NO_ROOM = Finding(Cause.GPU_BUSY, "Too few of the study's GPUs are still free for it.", "Free them, and run again.")
# Given what an engine was started with, the next trial for it to take on live.
FollowUp = Callable[[Config], Trial | None]


class Runner:
    """On leaving, whatever still runs is stopped and stays open, for a resumed study to run again."""

    def __init__(self, bench: Bench, setup: Setup, journal: Journal, budget: Budget, appraiser: Appraiser) -> None:
        self._bench, self._setup, self._journal, self._budget = bench, setup, journal, budget
        self.examiner = Examiner(setup, journal, budget, appraiser, self._save)
        self._appraiser = appraiser
        # Trials that an interruption or a mishap cut off, to be run again under their numbers.
        self.waiting = [trial for trial in journal.trials if trial.state == "running"]
        self.live = LiveLimits(bench, setup.domain, journal.remark)
        # Each launch's present trial, and the configuration that it was started with.
        self._tasks: dict[asyncio.Task[None], tuple[Trial, Config]] = {}
        self._plain: set[int] = set()
        self._attempts: Counter[int] = Counter()
        self._changed = asyncio.Event()
        for trial in journal.trials:
            if trial.startup:
                setup.domain.correct(trial.config, trial.startup)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.recall()

    @property
    def running(self) -> list[Trial]:
        return [trial for trial, _ in self._tasks.values()]

    def will_reach(self, config: Config) -> bool:
        """Whether a launch that is running can take it on live."""
        launches = (launched for trial, launched in self._tasks.values() if trial.state == "running")
        return any(self.live.reaches(launched, config) for launched in launches)

    @property
    def reserve_s(self) -> float:
        return self._budget.reserve_s(self._journal.result().candidates > 0, bool(challengers(self._journal)))

    def has_run(self, trial: Trial) -> bool:
        """Whether it has been launched since this run began."""
        return trial.number in self._attempts

    def new_trial(self, config: Config, role: Literal["default", "candidate"]) -> Trial:
        domain = self._setup.domain
        candidate, flags = domain.candidate(config), domain.spaces[config.engine].flags_of(config)
        trial = Trial(self._journal.next_trial, config, role, flags, candidate.gpus, candidate.replicas)
        trial.lossy, trial.memory = domain.is_lossy(candidate), candidate.fit.memory
        trial.started_s = self._budget.now
        self._journal.add(trial)
        self.waiting.append(trial)
        self._save(trial)
        return trial

    async def start(self, trial: Trial, follow_up: FollowUp) -> None:
        """Returns once it has its GPUs, or waits for them. A default is launched as it stands."""
        is_raised = (
            trial.role == "candidate" and trial.number not in self._plain and self.examiner.calibrator is not trial
        )
        launched = self.live.ceiling(trial.config) if is_raised else trial.config
        self.waiting.remove(trial)
        task = asyncio.create_task(self._run(trial, launched, follow_up))
        task.add_done_callback(lambda _: self._changed.set())
        self._tasks[task] = trial, launched
        await asyncio.sleep(0)

    async def changed(self) -> None:
        """Returns when a trial has ended, or the standard is fixed. What stops the study is raised here."""
        await self._changed.wait()
        self._changed.clear()
        for task in [task for task in self._tasks if task.done()]:
            del self._tasks[task]
            task.result()

    async def recall(self) -> None:
        """Stops every launch. Their trials wait again."""
        tasks, self._tasks = self._tasks, {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.waiting += [trial for trial, _ in tasks.values() if trial.state == "running" and trial not in self.waiting]

    async def finish(self) -> None:
        """Ends every trial with the probes that it has."""
        await self.recall()
        while self.waiting:
            trial = self.waiting.pop()
            self._conclude(trial, None if trial.capacity and not trial.crashed_at else OUT_OF_TIME)

    async def _run(self, trial: Trial, launched: Config, follow_up: FollowUp) -> None:
        """The trial, and then whichever others its engine can take on live."""
        manifest, space = self._journal.manifest, self._setup.domain.spaces[launched.engine]
        first, flags = trial, trial.flags if launched == trial.config else space.flags_of(launched)
        launch = manifest.launch(replace(trial, config=launched, flags=flags)).instrumented(space.flags or ())
        launch = dataclasses.replace(launch, live=trial.number not in self._plain and bool(self.live.of(launched)))
        trial.startup = trial.live_on = None
        self._attempts[trial.number] += 1
        try:
            async with self._bench.launch(
                launch, trial.gpus_per_replica, lambda text: self._journal.append_log(trial, text)
            ) as replica:
                self._place(trial, replica)
                await self.examiner.admit(trial, replica, launched)
                if trial is self.examiner.calibrator:
                    self._changed.set()
                while True:
                    if trial is not first or launched != trial.config:
                        await self.examiner.adjust(trial, replica, self.live.of(trial.config))
                    await self.examiner.measure(trial, replica, first.startup, lambda: self.reserve_s)
                    self._conclude(trial, None)
                    if not launch.live or (following := follow_up(launched)) is None:
                        break
                    trial = following
                    trial.live_on, trial.command, trial.quality = first.number, first.command, first.quality
                    self._take_over(trial, launched)
                    self._place(trial, replica)
        except NoRoom:
            self._conclude(trial, _NO_ROOM)
        except LaunchError as error:
            failure = error.finding
            if self._may_be_live_limits(trial, launch.live, launched, failure) or self._deserves_another(
                trial, failure
            ):
                self._journal.listener.stumbled(trial, failure)
                self.waiting.append(trial)
                self._save(trial)
            else:
                self._conclude(trial, own_fault(trial.config, failure))

    def _take_over(self, trial: Trial, launched: Config) -> None:
        task = asyncio.current_task()
        assert task
        self.waiting.remove(trial)
        self._tasks[task] = trial, launched

    def _place(self, trial: Trial, replica: Replica) -> None:
        trial.devices, trial.started_s = replica.place.devices, self._budget.now
        self._journal.save(trial)
        self._journal.listener.launching(trial)

    def _may_be_live_limits(self, trial: Trial, was_live: bool, launched: Config, failure: Finding) -> bool:
        """Whether our scheduler or our raised limits may be at fault. If so, the trial gets a plain launch."""
        if failure.cause == Cause.NOT_LIVE or "autotune_scheduler" in failure.evidence:
            self.live.give_up(launched.engine, failure.evidence)
            return was_live
        has_served = any(each.startup and each.config.engine == launched.engine for each in self._journal.trials)
        by_memory = launched != trial.config and failure.cause in MEMORY_CAUSES
        by_scheduler = not has_served and failure.cause in _VAGUE_CAUSES
        if was_live and (by_memory or by_scheduler):
            self._plain.add(trial.number)
        return was_live and (by_memory or by_scheduler)

    def _deserves_another(self, trial: Trial, failure: Finding) -> bool:
        """One crash may be chance. The baseline must be measured, so a load that kills it twice is just too high."""
        attempts, is_baseline = self._attempts[trial.number], trial is self._journal.baseline
        if failure.blame is Blame.ENVIRONMENT:
            return attempts < (_BASELINE_ATTEMPTS if is_baseline else _ATTEMPTS)
        died = failure.is_crash and (trial.startup is not None or trial.live_on is not None)
        if not (died and is_baseline):
            return died and len(trial.crashed_at) < 2 and attempts < _ATTEMPTS
        return attempts < _BASELINE_ATTEMPTS

    def _conclude(self, trial: Trial, failure: Finding | None) -> None:
        # Only an engine's own defaults can show that it cannot serve the model. A candidate may lack a draft, say.
        if failure and trial.role == "default" and (failure.blame is Blame.MODEL or failure.cause in INSTALL_CAUSES):
            self._drop_engine(trial, failure)
        if failure:
            trial.state, trial.failure = "failed", failure
            trial.score = trial.best = trial.promise = None
        else:
            self._score(trial)
        trial.config = true_config(trial)
        self._save(trial)
        self._journal.listener.ended(trial)
        self._changed.set()

    def _drop_engine(self, trial: Trial, failure: Finding) -> None:
        manifest, engine = self._journal.manifest, trial.config.engine
        if any(each.probes and each.config.engine == engine for each in self._journal.trials):
            return
        reason = f"{engine} cannot serve this model: {failure.evidence} {failure.remedy}"
        if self._setup.domain.spaces.keys() - manifest.dropped_engines.keys() == {engine}:
            # The trial stays open, so that it runs again once the cause is mended.
            raise AutotuneError(f"{reason} The log is {Folder(self._journal.path).log_path(trial)}.")
        self._journal.drop_engine(engine, reason)

    def _score(self, trial: Trial) -> None:
        leading = max(each.score or 0 for each in self._journal.trials)
        beaten = (trial.score or 0) < _CLOSE * leading and trial is not self._journal.baseline
        trial.state = "dropped" if beaten else "complete"
        if shown := trial.best or min(trial.probes, key=lambda probe: probe.load, default=None):
            is_held = not self._appraiser.goal.load or self._appraiser.goal.is_near_a_limit(shown)
            trial.bottleneck = bottleneck(shown, self._setup.domain.candidate(trial.config), held_by_limits=is_held)

    def _save(self, trial: Trial) -> None:
        trial.ended_s = self._budget.now
        self._journal.save(trial)
        self._journal.spend(trial.ended_s)
