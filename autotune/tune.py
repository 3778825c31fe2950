"""A whole study: fix the standard on the baseline, search, simplify the leader, and confirm it."""

import statistics
from contextlib import suppress

from msgspec.structs import replace

from autotune.bench.base import Bench, NoRoom
from autotune.records import Outcome
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.search.sampler import Sampler, sampler_named
from autotune.store.journal import Journal
from autotune.study.budget import Budget, OutOfTime
from autotune.study.checkpoint_trials import flag_checkpoints
from autotune.study.confirm import Confirmation
from autotune.study.finalists import Finalists, challengers
from autotune.study.images import flag_images
from autotune.study.outcome import flag_disturbances, outcome
from autotune.study.relaunch import Relauncher
from autotune.study.runner import Runner
from autotune.study.search import Search
from autotune.study.setup import Setup
from autotune.study.speculation import flag_speculation

_SUSPECT_LOSS = 0.95


async def tune(bench: Bench, setup: Setup, journal: Journal, budget: Budget, sampler: Sampler) -> Outcome:
    async with Runner(bench, setup, journal, budget, sampler) as runner:
        search = Search(bench, setup, journal, budget, sampler, runner)
        stop = journal.manifest.searched if challengers(journal) else None
        if stop is None:
            journal.end_search(None)
            try:
                async with budget.enforced():
                    stop = await search.calibrate() or await search.run()
            except OutOfTime:
                stop = "budget"
        await runner.finish()
    journal.end_search(stop)
    flag_checkpoints(setup.domain, journal)
    flag_images(journal)
    if runner.examiner.standard is None:
        return outcome(journal, budget, stop, None, has_prior=False)

    confirmation = Confirmation(Relauncher(bench, setup, journal, budget), sampler.read(journal.study))
    finish = await confirmation.race(Finalists(journal, sampler).simplest())
    if _champion_seems_slower(setup, journal):
        with suppress(OutOfTime, NoRoom):
            await confirmation.recheck_baseline()

    verdict = outcome(journal, budget, stop, finish, has_prior=setup.prior is not None)
    flag_disturbances(journal, journal.numbered(verdict.winner))
    flag_speculation(setup, journal, journal.numbered(verdict.winner))
    return replace(verdict, loads=confirmation.loads)


def sampler_for(setup: Setup, journal: Journal) -> Sampler:
    optimizer = Optimizer(setup.domain, Goal.of(setup.spec, journal.manifest.limits), setup.spec.seed)
    for earlier, staleness in setup.prior.studies if setup.prior else []:
        for trial in earlier.trials:
            if journal.manifest.can_launch(trial.config) and not trial.failure:
                optimizer.recall(trial.config, trial.probes, staleness)
    return sampler_named(setup.spec.sampler, optimizer, setup.spec.seed)


def _champion_seems_slower(setup: Setup, journal: Journal) -> bool:
    tonight = journal.baseline and journal.baseline.score
    return bool(setup.prior and tonight and tonight < _SUSPECT_LOSS * statistics.geometric_mean(setup.prior.scores))
