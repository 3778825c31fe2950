"""A whole study: fix the standard on the baseline, search, and confirm the simplest leader against the baseline."""

from autotune.bench.base import Bench
from autotune.records import Outcome
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.search.sampler import Sampler, sampler_named
from autotune.store.journal import Journal
from autotune.study.appraiser import Appraiser
from autotune.study.budget import Budget, OutOfTime
from autotune.study.confirm.doubts import flag_doubts
from autotune.study.confirm.outcome import Searched, outcome
from autotune.study.confirm.race import Confirmation
from autotune.study.confirm.relaunch import Relauncher
from autotune.study.setup import Setup
from autotune.study.trials.checkpoints import flag_checkpoints
from autotune.study.trials.finalists import Finalists
from autotune.study.trials.images import flag_images
from autotune.study.trials.runner import Runner
from autotune.study.trials.search import Search
from autotune.study.trials.speculation import flag_speculation


async def tune(bench: Bench, setup: Setup, journal: Journal, budget: Budget, sampler: Sampler) -> Outcome:
    appraiser = Appraiser(sampler, journal, budget.window_s)
    async with Runner(bench, setup, journal, budget, appraiser) as runner:
        search = Search(bench, setup, journal, budget, sampler, runner)
        if (stop := journal.manifest.searched if search.has_led_somewhere else None) is None:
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

    searched = Searched(stop, search.untried() if stop == "budget" else [], search.had_rivals)
    confirmation = Confirmation(Relauncher(bench, setup, journal, budget, appraiser))
    if runner.examiner.standard and searched.had_rivals:
        await confirmation.run(Finalists(journal, sampler).above)
        if setup.prior and setup.prior.score:
            await confirmation.recheck_baseline(setup.prior.score)

    verdict = outcome(journal, budget, searched, confirmation)
    if verdict.verdict != "unfinished" and (winner := journal.numbered(verdict.winner)):
        await confirmation.refine(winner)
    verdict = confirmation.with_promises(verdict)
    flag_doubts(journal, verdict, appraiser.least_requests)
    flag_speculation(setup, journal, journal.numbered(verdict.winner))
    return verdict


def sampler_for(setup: Setup, journal: Journal) -> Sampler:
    optimizer = Optimizer(setup.domain, Goal.of(setup.spec, journal.manifest.limits), setup.spec.seed)
    for earlier, staleness in setup.prior.studies if setup.prior else []:
        for trial in earlier.trials:
            if journal.manifest.can_launch(trial.config) and not trial.failure:
                optimizer.recall(trial, staleness)
    return sampler_named(setup.spec.sampler, optimizer, setup.spec.seed)
