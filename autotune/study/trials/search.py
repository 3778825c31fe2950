"""Keeps the free GPUs at work: on the baseline first, and then on what the sampler asks for."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from autotune.bench.base import Bench
from autotune.records import MEMORY_CAUSES, Blame, Config, Stop, Trial
from autotune.search.domain import Candidate
from autotune.search.params import config_of
from autotune.search.sampler import Opening, Sampler
from autotune.store.journal import Journal
from autotune.study.budget import Budget, OutOfTime
from autotune.study.setup import Setup
from autotune.study.trials.checkpoints import first_launches, is_rejected, may_calibrate, owed_layouts
from autotune.study.trials.finalists import Finalists, challengers
from autotune.study.trials.runner import Runner

_FAILURES_WITHOUT_A_START = 6
_LARGE_GAIN = 0.05  # With this much still to be expected of a launch, the search has not done its work.


class Search:
    def __init__(
        self, bench: Bench, setup: Setup, journal: Journal, budget: Budget, sampler: Sampler, runner: Runner
    ) -> None:
        self._finalists = Finalists(journal, sampler)
        self._bench, self._setup, self._journal, self._budget = bench, setup, journal, budget
        self._sampler, self._runner, self._domain = sampler, runner, setup.domain

    @property
    def had_rivals(self) -> bool:
        """Whether the baseline has been held against anything, on an earlier night too, or there is nothing else."""
        was_broken = any(trial.blame is Blame.ENVIRONMENT for trial in self._journal.trials)
        is_alone = self._journal.manifest.searched == "exhausted" and not was_broken
        return self._journal.result().candidates > 0 or self._setup.prior is not None or is_alone

    @property
    def has_led_somewhere(self) -> bool:
        """Whether a resumed study may go on with its confirmation."""
        journal = self._journal
        return bool(challengers(journal)) or (journal.manifest.searched != "budget" and bool(journal.confirmations))

    def untried(self) -> list[str]:
        """The settings that still promise much, as `name=value`. A nightly job has other nights for them."""
        if self._setup.prior or self._runner.examiner.standard is None:
            return []
        gains, tried = self._sampler.read(self._journal.study).gains(self._allowed), self._journal.trials
        promising = sorted((each for each in gains if gains[each] > _LARGE_GAIN), key=lambda each: -gains[each])
        settings = (pair for each in promising for pair in each.config.knobs.items())
        new = (
            f"{name}={value}" for name, value in settings if all(each.config.knobs.get(name) != value for each in tried)
        )
        return list(dict.fromkeys(new))

    async def calibrate(self) -> Stop | None:
        """Runs the baseline until it has fixed the standard. If it never does, this says why.

        Candidates start beside it and wait. Should it fail, they make way for whatever is to take its place.
        """
        runner, examiner = self._runner, self._runner.examiner
        first = True
        while examiner.standard is None:
            if examiner.calibrator not in runner.running:
                if examiner.calibrator not in runner.waiting or examiner.calibrator.gpus_per_replica > self._bench.room:
                    await runner.recall()
                if isinstance(calibrator := self._next_calibrator(), str):
                    if await self._bench.recover():
                        continue
                    return calibrator
                examiner.calibrator = calibrator
                await self._start(calibrator)
                if first:
                    await self._fill()
                first = False
            await runner.changed()
        return None

    async def run(self) -> Stop:
        """Until nothing is worth its time, and the leader has been tried without each of its changes."""
        runner = self._runner
        while True:
            stop = await self._fill()
            if not runner.running:
                if await self._bench.recover():
                    continue
                return stop
            # A straggler may take the time that is kept for the confirmation only if there is nothing to confirm.
            reserve_s = max(runner.reserve_s - self._budget.probe_s, 0) if challengers(self._journal) else 0
            with suppress(OutOfTime):
                async with self._budget.enforced(reserve_s):
                    await runner.changed()
                continue
            return "budget"

    async def _fill(self) -> Stop:
        """Starts launches until there is a reason not to."""
        while isinstance(trial := self._next(), Trial):
            await self._start(trial)
        return trial

    def _next(self) -> Trial | Stop:
        runner, room = self._runner, self._bench.room
        if not room:
            return "no_gpu"
        if not self._budget.allows_launch(runner.reserve_s):
            return "budget"
        if again := next((trial for trial in runner.waiting if self._bench.replicas(trial.gpus_per_replica)), None):
            return again if again.gpus_per_replica <= room else "no_gpu"
        if self._is_full():
            return "trials"
        if default := self._next_default():
            return self._new_default(default) if self._domain.candidate(default).gpus <= room else "no_gpu"

        if checkpoint := self._next_checkpoint():
            return runner.new_trial(checkpoint.config, "candidate") if checkpoint.gpus <= room else "no_gpu"

        owed = [config for config in self._finalists.ablations() if self._domain.candidate(config).gpus <= room]
        owed = [config for config in owed if not runner.will_reach(config)]
        # They come last, unless that would leave them no time.
        is_late = not self._budget.allows((len(owed) + 1) * self._budget.launch_s(), runner.reserve_s)
        opening = Opening(self._needs_a_launch, self._must_try(), self._place, self._launch_price)
        if not (owed and is_late) and (sampled := self._ask(opening)):
            return sampled
        if owed:
            return runner.new_trial(owed[0], "candidate")
        return "converged" if self._has_untried() else "exhausted"

    def _follow_up(self, launched: Config) -> Trial | None:
        """The next trial for a running engine: other scheduler limits, where they are worth their few seconds."""
        runner, budget = self._runner, self._budget
        variants = runner.live.variants(launched)
        # Where --trials will run out before the time does, a quick trial costs as much as any other.
        is_rationed = budget.allows(self._trials_left * budget.launch_s(), runner.reserve_s)
        # A rival must still fit after it.
        reserve_s = runner.reserve_s + (0 if challengers(self._journal) else budget.launch_s())
        if is_rationed or not budget.allows(budget.live_change_s, reserve_s) or self._is_full() or self._next_default():
            return None
        if again := next(
            (each for each in runner.waiting if each.role == "candidate" and each.config in variants), None
        ):
            return again
        if sampled := self._ask(Opening(self._allowed, price=lambda _: budget.live_change_s, among=variants)):
            return sampled
        owed = [config for config in self._finalists.ablations() if config in variants]
        return runner.new_trial(owed[0], "candidate") if owed else None

    def _launch_price(self, candidate: Candidate) -> float:
        """The seconds for which it would hold the search up. Beside others that have just begun, that is less."""
        budget, ceiling = self._budget, self._runner.live.ceiling(candidate.config)
        starting = (each for each in self._runner.running if each.startup is None and each.live_on is None)
        has_company = any(budget.now - each.started_s < budget.start_s() / 4 for each in starting)
        return budget.launch_s(budget.is_warm(self._domain.compile_key(ceiling))) / (2 if has_company else 1)

    async def _start(self, trial: Trial) -> None:
        await self._runner.start(trial, self._follow_up)

    def _needs_a_launch(self, candidate: Candidate) -> bool:
        return self._allowed(candidate) and not self._runner.will_reach(candidate.config)

    def _next_calibrator(self) -> Trial | Stop:
        """The baseline; or if none starts, the most promising candidate, lossless if possible."""
        runner, journal = self._runner, self._journal
        if not self._bench.replicas(1):
            return "no_gpu"
        if not self._budget.allows_launch() and journal.trials:
            return "budget"
        default, earlier = self._next_default(), runner.examiner.calibrator
        open_defaults = [trial for trial in runner.waiting if trial.role == "default" and self._is_in(trial.config)]
        if open_defaults and (default is None or self._rank(open_defaults[0].config) <= self._rank(default)):
            journal.choose_baseline(open_defaults[0])
            return open_defaults[0]
        if earlier and earlier.blame is Blame.ENVIRONMENT:
            return "environment" if self._bench.replicas(earlier.gpus_per_replica) else "no_gpu"
        if sum(trial.blame not in (None, Blame.ENVIRONMENT) for trial in journal.trials) >= _FAILURES_WITHOUT_A_START:
            return "exhausted"
        if default:
            return "trials" if self._is_full() else self._new_default(default)
        eligible = [each for each in runner.waiting if may_calibrate(self._domain, each.config)]
        if waiting := [trial for trial in eligible if self._is_in(trial.config)]:
            return min(waiting, key=lambda trial: trial.lossy)
        if self._is_full():
            return "trials"

        def allowed(candidate: Candidate) -> bool:
            return self._allowed(candidate) and may_calibrate(self._domain, candidate.config)

        return self._ask(Opening(allowed, True, partial(min, key=self._domain.is_lossy))) or "exhausted"

    def _next_default(self) -> Config | None:
        """Each engine starts from its own defaults, on more GPUs if they ran out of memory. A champion comes first."""
        champion = self._setup.prior.champion if self._setup.prior else None
        engines = [champion.engine] if champion else list(self._domain.spaces)
        for engine in (name for name in engines if name not in self._journal.manifest.dropped_engines):
            tried = [each for each in self._journal.trials if each.role == "default" and each.config.engine == engine]
            judged = [trial for trial in tried if not self._is_owed_again(trial)]
            if all(trial.failure and trial.failure.cause in MEMORY_CAUSES for trial in judged):
                for config in [champion] if champion else self._domain.first_configs(engine):
                    fits = self._bench.replicas(self._domain.candidate(config).gpus)
                    if fits and all(trial.config != config for trial in judged):
                        return config
        return None

    def _next_checkpoint(self) -> Candidate | None:
        """One that has had no launch. Earlier nights count, so in a nightly job the sampler decides."""
        if self._setup.prior or not (layouts := owed_layouts(self._domain, self._journal.trials, self._allowed)):
            return None
        return first_launches(self._sampler.read(self._journal.study), layouts)[0]

    def _is_owed_again(self, default: Trial) -> bool:
        """One that the environment broke in an earlier run gets a new trial."""
        return default.blame is Blame.ENVIRONMENT and not self._runner.has_run(default)

    def _new_default(self, config: Config) -> Trial:
        baseline, trial = self._journal.baseline, self._runner.new_trial(config, "default")
        if baseline is None or baseline.config.engine == config.engine or not self._is_in(baseline.config):
            self._journal.choose_baseline(trial)
        return trial

    def _ask(self, opening: Opening) -> Trial | None:
        if not self._sampler.has_next(self._journal.study, opening):
            return None
        return self._runner.new_trial(config_of(self._domain, self._journal.ask(self._sampler)), "candidate")

    def _has_untried(self) -> bool:
        tried = self._sampler.optimizer.tried
        return any(not (each.ruled_out or tried(each.config)) and self._allowed(each) for each in self._domain.nearby())

    def _must_try(self) -> bool:
        """No GPU idles while the baseline starts, that stays only after a rival was tried, and `trials` run in full.

        On a later night, the earlier ones have seen to all that.
        """
        trials, baseline = self._journal.trials, self._journal.baseline
        is_first_wave = self._runner.examiner.standard is None
        is_alone = all(trial is baseline or trial.blame is Blame.ENVIRONMENT for trial in trials)
        return self._setup.prior is None and (is_first_wave or is_alone or self._setup.spec.trials is not None)

    def _place(self, proposals: Sequence[Candidate]) -> Candidate | None:
        chosen = self._bench.choose([proposal.gpus for proposal in proposals])
        return None if chosen is None else proposals[chosen]

    def _allowed(self, candidate: Candidate) -> bool:
        setup, config, standard = self._setup, candidate.config, self._runner.examiner.standard
        unchecked = standard.reference is None if standard else setup.quality_prompts is None
        # An engine that fell back to another backend once will do so again.
        starts = (trial.startup for trial in self._journal.trials[:20] if trial.config.engine == config.engine)
        forced = next((start.actual["backend"] for start in starts if start and "backend" in start.actual), None)
        return (
            self._is_in(config)
            and forced in (None, config.knobs.get("backend"))
            and self._bench.replicas(candidate.gpus) > 0
            and not ((unchecked or setup.spec.lossless) and self._loses_bits(candidate))
            and not (config.checkpoint and (unchecked or is_rejected(config, self._journal.trials)))
            and (setup.real_text or not candidate.fit.shape.speculative)
        )

    def _loses_bits(self, candidate: Candidate) -> bool:
        standard = self._runner.examiner.standard
        return self._domain.is_lossy(candidate) and not (
            standard and standard.source.arithmetic == candidate.arithmetic
        )

    def _is_in(self, config: Config) -> bool:
        return config.engine not in self._journal.manifest.dropped_engines

    @property
    def _trials_left(self) -> float:
        counted = sum(trial.blame is not Blame.ENVIRONMENT for trial in self._journal.trials)
        return (self._setup.spec.trials or math.inf) - counted

    def _is_full(self) -> bool:
        return self._trials_left <= 0

    def _rank(self, config: Config) -> int:
        return list(self._domain.spaces).index(config.engine)
