"""Relaunches the finalists and the baseline, interleaved and with all their replicas, until the verdict is clear."""

import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import structlog
from msgspec.structs import replace

from autotune.bench.placement import Place
from autotune.bench.ray.cluster import Halted
from autotune.measure.prober import LaunchError
from autotune.records import ENVIRONMENT_CAUSES, Outcome, Probe, Trial
from autotune.search.goal import Goal
from autotune.study.launcher import MAX_ATTEMPTS, OUT_OF_TIME, free
from autotune.study.replica import Replica, replica_on
from autotune.study.state import Study
from autotune.study.trial import check_label
from autotune.study.verdict import LEAST_GAIN, MAX_ROUNDS, MIN_ROUNDS, judge

_CLOSE = 0.95
_PROBES = 4
_LONGEST_STEP = 1.5
_DRIFT = 1.15
_SUSPECT_LOSS = 0.95
Answer = TypeVar("Answer")
log = structlog.get_logger()


def finalists(study: Study) -> list[Trial]:
    """The leader, a close runner-up and the best lossless trial, as far as the time allows."""
    baseline = study.baseline
    to_beat = LEAST_GAIN * (baseline.score or 0) if baseline else 0
    ranked = [
        trial for trial in study.journal.result().ranked if (trial.score or 0) > to_beat and trial is not baseline
    ]
    with study.lock:  # The search's pick allows for noise, where the top score may be a lucky one.
        pick = study.optimizer.pick() if ranked else None
    ranked.sort(key=lambda trial: pick is None or trial.config != pick[0])
    lossless = [trial for trial in ranked if not trial.lossy][:1]
    close = [trial for trial in ranked[1:2] if (trial.score or 0) > _CLOSE * (ranked[0].score or 0)]
    chosen = list({trial.number: trial for trial in ranked[:1] + lossless + close}.values())
    # On a resume, those that have been relaunched stay in.
    affordable = int((study.end_s - study.now) / study.relaunch_s / (MIN_ROUNDS + 1)) - 1
    return [trial for place, trial in enumerate(chosen) if place < max(affordable, 1) or _launches(study, trial)]


def confirm(study: Study, tick: Callable[[], None]) -> Outcome:
    baseline = study.baseline if study.baseline and study.baseline.score else None
    entered = contenders = finalists(study)
    if baseline is None and not entered:
        return Outcome("none_feasible", "No configuration met the limits at any load. Loosen them, or add GPUs.")
    # A champion that seems to have slowed down is relaunched even with no rival.
    earlier = statistics.geometric_mean(study.prior.scores) if study.prior else 0
    suspect = baseline is not None and (baseline.score or 0) < _SUSPECT_LOSS * earlier
    reason = "No candidate beat the baseline in the search."
    gain = None
    for rounds in range(1, MAX_ROUNDS + 1):
        if not contenders and not (suspect and rounds <= MIN_ROUNDS + 1):
            break
        arms = [*contenders, *([baseline] if baseline else [])]
        owed = [arm for arm in (arms if rounds % 2 else arms[::-1]) if len(_launches(study, arm)) < rounds]
        rival_load = max((arm.best.load * arm.replicas for arm in contenders if arm.best), default=0)
        # Once a verdict is possible, even part of a round may settle it. That look takes the place of the round's.
        worth_it = rounds > MIN_ROUNDS or study.now + len(owed) * study.relaunch_s <= study.end_s
        whole = worth_it and all(_relaunch(study, arm, rival_load * (arm is baseline), tick) for arm in owed)
        contenders = [arm for arm in contenders if all(launch.score for launch in _launches(study, arm))]
        scores = {arm.number: _scores(study, arm) for arm in contenders}
        to_beat = _scores(study, baseline) if baseline else []
        if whole and rounds >= MIN_ROUNDS and scores and not to_beat:
            winner = max(scores, key=lambda number: statistics.geometric_mean(scores[number]))
            return Outcome("better", f"It met the limits in {rounds} fresh launches, and the baseline did not.", winner)
        standing = judge(to_beat, scores, len(entered))
        if standing.winner is not None:
            reason = f"Its {len(scores[standing.winner])} fresh launches beat the baseline's {len(to_beat)}."
            return Outcome("better", reason, standing.winner, standing.gains[standing.winner])
        contenders = [arm for arm in contenders if arm.number in standing.contenders]
        gain = max(standing.gains.values(), key=lambda each: each.ratio, default=gain)
        if not whole:
            reason = "The budget ended before any gain was confirmed. Run again with a larger --budget to go on."
            break
        reason = "In fresh launches no finalist was clearly ahead of the baseline." if entered else reason
    if baseline:
        return Outcome("no_clear_gain", reason, baseline.number, gain)
    if contenders:
        return Outcome("unfinished", reason, contenders[0].number)
    return Outcome("none_feasible", "No finalist met the limits again in a fresh launch. Loosen them, or add GPUs.")


def flag_disturbances(study: Study) -> None:
    launches = study.journal.trials + study.journal.confirmations
    seen = [launch.best.telemetry for launch in launches if launch.best]
    # A busy GPU sits at its power cap by design.
    if reasons := sorted({reason for each in seen for reason in each.throttled} - {"power cap"}):
        study.note(f"The GPUs were throttled ({', '.join(reasons)}), so figures may be low. Check cooling and power.")
    if any(each.other_processes for each in seen):
        study.note("Another process used the GPUs during a measurement. Rerun on idle GPUs before trusting it.")
    if study.baseline and (scores := _scores(study, study.baseline)):
        scores += [study.baseline.score] if study.baseline.score and study.baseline.replicas == 1 else []
        if max(scores) > _DRIFT * min(scores):
            study.note(
                f"The baseline drifted by {max(scores) / min(scores) - 1:.0%} between launches: the machine is noisy."
            )


def _launches(study: Study, arm: Trial) -> list[Trial]:
    """Its relaunches so far, less those that the environment or an interruption broke."""
    return [
        launch
        for launch in study.journal.confirmations
        if launch.config == arm.config
        and launch.after_trials == len(study.journal.trials)
        and not (launch.failure and launch.failure.cause in ENVIRONMENT_CAUSES)
    ]


def _scores(study: Study, arm: Trial) -> list[float]:
    return [launch.score for launch in _launches(study, arm) if launch.score]


def _relaunch(study: Study, arm: Trial, rival_load: float, tick: Callable[[], None]) -> bool:
    """False if there was no time or no room for it."""
    for _ in range(MAX_ATTEMPTS):
        if study.now + study.relaunch_s > study.end_s or study.placer.room < arm.gpus_per_replica:
            return False
        places = [place for _ in range(arm.replicas) if (place := study.placer.take(arm.gpus_per_replica))]
        if len(places) < arm.replicas:
            study.note(
                f"Only {len(places)} of trial {arm.number}'s {arm.replicas} replicas could run in its confirmation."
            )
        launch = Trial(
            len(study.journal.confirmations), arm.config, "confirmation", arm.flags, arm.gpus_per_replica, arm.replicas
        )
        launch.lossy, launch.started_s, launch.after_trials = arm.lossy, study.now, len(study.journal.trials)
        launch.devices = [device for place in places for device in place.devices]
        log.info("confirming", trial=arm.number, replicas=len(places))
        study.journal.append_log(launch, "", fresh=True)
        try:
            _measure(study, arm, launch, places, rival_load / arm.replicas, tick)
        except Halted:
            launch.failure = OUT_OF_TIME
        except LaunchError as error:
            launch.failure = error.finding
        for place in places:
            free(study, place, launch.failure, started=True)
        launch.state = "failed" if launch.failure else "complete"
        study.journal.confirmations.append(launch)
        study.save(launch)
        log.info(
            "relaunched",
            trial=arm.number,
            score=launch.score and round(launch.score, 2),
            failure=launch.failure and launch.failure.cause,
        )
        if not (launch.failure and launch.failure.cause in ENVIRONMENT_CAUSES):
            return True
    return False


def _measure(
    study: Study, arm: Trial, launch: Trial, places: list[Place], reach: float, tick: Callable[[], None]
) -> None:
    goal = study.optimizer.goal
    with ThreadPoolExecutor(len(places)) as threads, ExitStack() as stack:
        replicas = [stack.enter_context(replica_on(study, launch, place)) for place in places]

        # On Ctrl-C the threads must give up their calls before they can be waited for.
        stack.push(lambda kind, *_: study.halt.set() if kind is KeyboardInterrupt else None)

        def together(ask: Callable[[Replica], Answer]) -> list[Answer]:
            futures = [threads.submit(ask, replica) for replica in replicas]
            while wait(futures, 0.25).not_done:
                tick()
            return [future.result() for future in futures]

        launch.startup = max(together(Replica.start), key=lambda startup: startup.seconds)
        check_label(study, launch, launch.startup)
        load = arm.best.load if arm.best else None
        while load and len(launch.probes) < _PROBES:
            launch.probes = [*launch.probes, _merged(goal, together(partial(Replica.probe, load=load)))]
            load = next_load(goal, launch.probes, reach)
        launch.best = goal.best(launch.probes, launch.replicas)
        launch.score = goal.score(launch.best, launch.replicas) if launch.best else None


def next_load(goal: Goal, probes: list[Probe], reach: float) -> float | None:
    """Down while the limits break. Up, while they leave room, as far as `reach`.

    The baseline reaches for its rival's load. Otherwise, if noise in the search had left it at too low a load, an
    equal rival would beat it in every relaunch.
    """
    load, excess = probes[-1].load, goal.excess(probes[-1])
    if goal.load or len({goal.meets(probe) for probe in probes}) > 1:
        return None
    if excess > 1:
        lower = load * min(max(1 / excess, 0.6), 0.95)
        return lower if goal.open_loop else math.floor(lower)
    higher = min(reach, load * min(1 / max(excess, 0.01), _LONGEST_STEP))
    higher = higher if goal.open_loop else math.floor(higher + 0.5)
    return higher if higher > LEAST_GAIN * load else None


def _merged(goal: Goal, probes: list[Probe]) -> Probe:
    """The worst replica's latencies, with the mean throughput."""
    mean = statistics.fmean(probe.output_tok_per_s for probe in probes)
    return replace(max(probes, key=goal.excess), output_tok_per_s=mean)
