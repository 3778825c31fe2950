"""The loop: the baseline, then candidates while any is worth its GPU-minutes, then the confirmation."""

from collections.abc import Callable

from autotune.errors import AutotuneError
from autotune.records import ENVIRONMENT_CAUSES, Config, Outcome
from autotune.search.domain import Candidate
from autotune.study.confirm import confirm, finalists, flag_disturbances
from autotune.study.launcher import OUT_OF_TIME, Launcher
from autotune.study.state import Study

_TICK_S = 0.25
_FAILURES_WITHOUT_A_START = 6
_MEMORY_CAUSES = ("out_of_memory", "kv_too_small", "context_truncated")


def tune(study: Study, show: Callable[[], None]) -> Outcome:
    def tick(deadline_s: float) -> None:
        if study.now > deadline_s:
            study.halt.set()
        show()

    with Launcher(study) as launcher:
        probes, ended = 0, True
        while True:
            # Choosing takes a moment, so it is done again only when a probe or a trial has ended.
            before, probes = probes, sum(len(trial.probes) for trial in launcher.running)
            if (ended or probes != before) and not study.halt.is_set():
                with study.lock:
                    while _start_one(study, launcher):
                        pass
            if not launcher.running:
                break
            ended = launcher.collect(_TICK_S)
            tick(_search_deadline_s(study))
        _check_anything_ran(study)
        for trial in launcher.waiting:
            launcher.conclude(trial, OUT_OF_TIME)
    study.halt.clear()
    outcome = confirm(study, lambda: tick(study.end_s))
    flag_disturbances(study)
    return outcome


def _search_deadline_s(study: Study) -> float:
    """A straggler may take the time kept for confirmation only if there is nothing to confirm."""
    late = study.now > study.search_end_s + study.probe_s
    return 0 if late and finalists(study) else study.end_s


def _start_one(study: Study, launcher: Launcher) -> bool:
    """Start the next launch if there is one, with room and time for it."""
    trials, placer = study.journal.trials, study.placer
    # Until one launch has set the limits and the quality reference, no other can be judged.
    calibrated = any(trial.probes for trial in trials) and study.optimizer.goal.limits is not None
    if not placer.room or (launcher.running and not calibrated):
        return False
    if study.now + study.start_s + 2 * study.probe_s > (study.search_end_s if calibrated else study.end_s) and trials:
        return False
    if again := next((trial for trial in launcher.waiting if trial.gpus_per_replica <= placer.largest), None):
        if again.gpus_per_replica <= placer.room:
            launcher.waiting.remove(again)
            launcher.start(again)
        return again not in launcher.waiting
    if len(trials) >= (study.spec.trials or 10**9) or (not calibrated and len(trials) >= _FAILURES_WITHOUT_A_START):
        return False

    if default := _next_default(study):
        if study.domain.candidate(default).gpus > placer.room:
            return False
        trial = launcher.new_trial(default, "default")
        if _sets_the_baseline(study, default):
            study.manifest.baseline = trial.number
        launcher.start(trial)
        return True

    # A number of trials that the user asked for is run in full, unless earlier nights have answered the question.
    insist = (study.spec.trials is not None and study.prior is None) or not calibrated
    proposals = launcher.strategy.proposals(lambda candidate: _allowed(study, candidate), insist)
    proposals = proposals if calibrated else sorted(proposals, key=study.is_lossy)[:1]
    chosen = placer.choose([proposal.gpus for proposal in proposals])
    if chosen is not None:
        launcher.start(launcher.new_trial(proposals[chosen].config, "candidate"))
    return chosen is not None


def _next_default(study: Study) -> Config | None:
    """Each engine starts from its own defaults, on more GPUs if they ran out of memory. A champion comes first."""
    champion = study.prior.champion if study.prior else None
    engines = sorted(study.domain.spaces, key=lambda name: champion is not None and name != champion.engine)
    for engine in (name for name in engines if name not in study.manifest.dropped_engines):
        tried = [trial for trial in study.journal.trials if trial.role == "default" and trial.config.engine == engine]
        causes = [trial.failure.cause if trial.failure else None for trial in tried]
        if all(cause in _MEMORY_CAUSES + ENVIRONMENT_CAUSES for cause in causes):
            firsts = [champion] if champion and engine == champion.engine else study.setup.first_configs(engine)
            untried = [config for config in firsts if not study.optimizer.tried(config)]
            possible = [config for config in untried if study.domain.candidate(config).gpus <= study.placer.largest]
            if possible and (champion is None or engine == champion.engine):
                return possible[0]
    return None


def _sets_the_baseline(study: Study, default: Config) -> bool:
    baseline = study.baseline
    return baseline is None or baseline.config.engine in (default.engine, *study.manifest.dropped_engines)


def _allowed(study: Study, candidate: Candidate) -> bool:
    unchecked = study.spec.lossless or study.setup.tokens is None
    # An engine that fell back to another backend once will do so again.
    starts = (trial.startup for trial in study.journal.trials[:20] if trial.config.engine == candidate.config.engine)
    forced = next((start.actual["backend"] for start in starts if start and "backend" in start.actual), None)
    return (
        candidate.config.engine not in study.manifest.dropped_engines
        and forced in (None, candidate.config.knobs.get("backend"))
        and candidate.gpus <= study.placer.largest
        and not (unchecked and study.is_lossy(candidate))
        and (study.setup.workload.real_text or not candidate.fit.shape.speculative)
    )


def _check_anything_ran(study: Study) -> None:
    trials = study.journal.trials
    if not study.placer.largest:
        raise AutotuneError("No GPU or node is left to the study. Run the same command to resume once they are back.")
    if any(trial.probes for trial in trials):
        return
    if (failed := next((trial for trial in trials if trial.failure), None)) and failed.failure:
        raise AutotuneError(
            f"No launch worked. The first failed with {failed.failure.cause}: {failed.failure.evidence} "
            f"{failed.failure.remedy} Its log is {study.journal.folder.log_path(failed)}."
        )
    raise AutotuneError(f"The budget of {study.spec.budget} ended before the baseline was measured. Raise --budget.")
