"""A running study in sentences: a line for each event, with the time left and the leader."""

import shlex
import statistics
from collections.abc import Callable

import structlog

from autotune.records import Cause, Finding, Probe, Trial
from autotune.report.front import latency_ms
from autotune.report.limits import bottleneck_words, breach, first_miss, goal_of, limits_words
from autotune.report.measures import measures_of
from autotune.report.relaunches import challenger, repeated_name
from autotune.report.trials import changes
from autotune.report.words import cause_words, counted, figure, in_units, load_words, pairs, statistic_name
from autotune.spec.limits import format_seconds
from autotune.store.listener import Listener
from autotune.store.result import Result

_EVIDENCE_CHARS = 300
log = structlog.get_logger()


class Narrator(Listener):
    def __init__(self, so_far: Callable[[], Result], left_s: Callable[[], float]) -> None:
        self._so_far, self._left_s = so_far, left_s

    def launching(self, launch: Trial) -> None:
        result = self._so_far()
        settings = _settings(result, launch)
        if launch.role == "confirmation":
            self._say(f"{_name(result, launch)} is starting, to check what the search measured.")
        elif launch.live_on is not None:
            self._say(f"{_name(result, launch)} reuses the running engine of trial {launch.live_on}: {settings}.")
        else:
            self._say(f"{_name(result, launch)} is starting{_place(result, launch)}: {settings}.")

    def started(self, launch: Trial) -> None:
        took = f" after {format_seconds(launch.startup.seconds)}" if launch.startup else ""
        self._say(f"{_name(self._so_far(), launch)} is up{took}.")

    def probed(self, launch: Trial) -> None:
        result, probe = self._so_far(), launch.probes[-1]
        goal = goal_of(result)
        why, speed = breach(goal, probe), _speed(result, launch, probe)
        state = f", but {why}" if why else ", within the limits" if goal.limits else ""
        self._say(f"{_name(result, launch)}, under a load of {_load(result, launch, probe)}: {speed}{state}.")

    def stumbled(self, launch: Trial, failure: Finding) -> None:
        what = "lost a replica" if launch.role == "confirmation" else "failed, and will be tried again"
        self._say(f"{_name(self._so_far(), launch)} {what} ({cause_words(failure)}): {_brief(failure)}", log.warning)

    def ended(self, launch: Trial) -> None:
        result = self._so_far()
        name, goal = _name(result, launch), goal_of(result)
        if (failure := launch.failure) and failure.cause == Cause.OUT_OF_TIME:
            self._say(f"{name} was stopped before it was measured: there is no time left for it.")
        elif failure:
            self._say(f"{name} failed ({cause_words(failure)}): {_brief(failure)}", log.warning)
        elif best := launch.best:
            score = (
                f"{figure(in_units(launch.score, result.objective))} {_unit(result)}" if launch.score else "no score"
            )
            held = bottleneck_words(launch.bottleneck, goal, best)
            rate = launch.capacity.requests_per_s.value * launch.replicas if launch.capacity else best.requests_per_s
            load = f"{figure(rate)} requests/s" + f" on {launch.replicas} replicas" * (launch.replicas > 1)
            self._say(f"{name} is done: {score} at about {load}{f'; bottleneck: {held}' * bool(held)}.")
        else:
            lowest = first_miss(goal, launch.probes)
            why = f": at {_load(result, launch, lowest)}, {text}" if lowest and (text := breach(goal, lowest)) else ""
            self._say(f"{name} is done, without a load that kept to the limits{why}.")

    def warned(self, text: str) -> None:
        log.warning(text)

    def limits_derived(self) -> None:
        result = self._so_far()
        option = shlex.join(["--slo", result.manifest.limits or ""])
        self._say(f"Limits, from the baseline with one user: {limits_words(goal_of(result))} (as {option}).")

    def _say(self, sentence: str, write: Callable[[str], object] | None = None) -> None:
        left = format_seconds(max(round(self._left_s()), 0))
        (write or log.info)(f"[{left} left] {sentence} {leader_words(self._so_far())}")


def leader_words(result: Result) -> str:
    """Which trial leads: by the search's scores, and once the search has ended, by the relaunches so far."""
    baseline, rival = result.baseline_trial, challenger(result)
    running = [trial for trial in result.trials if trial.state == "running"]
    field = [baseline, rival] if rival else [baseline, *result.ranked[:1], *running]
    scores = {trial.number: _score(result, trial) for trial in field if trial}
    number = max(scores, key=scores.__getitem__, default=None)
    if number is None or not scores[number]:
        return "No leader yet."
    if baseline and number == baseline.number:
        return "Leader: the baseline."
    if baseline and scores[baseline.number]:
        return f"Leader: trial {number}, estimated at {scores[number] / scores[baseline.number]:.2f}x the baseline."
    return f"Leader: trial {number}, {figure(in_units(scores[number], result.objective))} {_unit(result)}."


def _score(result: Result, trial: Trial) -> float:
    fresh = [launch.score for launch in result.relaunches(trial) if launch.score]
    return statistics.geometric_mean(fresh) if fresh else trial.score or 0


def _name(result: Result, launch: Trial) -> str:
    if launch.role != "confirmation":
        return f"Trial {launch.number}{' (the baseline)' * (launch.number == result.manifest.baseline)}"
    return f"Relaunch {launch.number} (of {repeated_name(result, launch)})"


def _settings(result: Result, trial: Trial) -> str:
    baseline = result.baseline_trial
    if baseline and baseline is not trial and baseline.config.engine == trial.config.engine:
        return f"the baseline with {pairs(changes(result, trial)) or 'no change'}"
    return f"{trial.config.engine} with {pairs(trial.flags) or 'its defaults'}"


def _place(result: Result, trial: Trial) -> str:
    if not (result.manifest.gpus and trial.devices):
        return ""
    host = trial.devices[0].rpartition(":")[0]
    indices = ",".join(device.rpartition(":")[2] for device in trial.devices)
    return f" on GPU{'s' * (len(trial.devices) > 1)} {indices}{f' of {host}' * (len(result.manifest.nodes) > 1)}"


def _load(result: Result, launch: Trial, probe: Probe) -> str:
    return load_words(probe.load, result.load_unit) + " per replica" * (launch.replicas > 1)


def _speed(result: Result, launch: Trial, probe: Probe) -> str:
    speed = f"{figure(probe.output_tok_per_s * launch.replicas)} {measures_of(result).rate}"
    speed += f" for {counted(launch.replicas, 'replica')}" * (launch.replicas > 1)
    if (statistic := result.latency) and (ms := latency_ms(probe, statistic)):
        return f"{speed} and a {statistic_name(statistic)} of {figure(ms)} ms"
    return speed


def _unit(result: Result) -> str:
    return measures_of(result).score_unit(result.objective)


def _brief(failure: Finding) -> str:
    """The failure's evidence, cut to one line. The report has all of it."""
    text = " ".join(failure.evidence.split())
    return f"{text[:_EVIDENCE_CHARS]}..." if len(text) > _EVIDENCE_CHARS else text.removesuffix(".") + "."
