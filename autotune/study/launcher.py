"""Runs trials side by side on the GPUs that are free, and books how each one ends."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Literal, Self

import structlog

from autotune.bench.placement import Place
from autotune.bench.ray.cluster import Halted, Node
from autotune.errors import AutotuneError
from autotune.measure.prober import LaunchError
from autotune.records import ENVIRONMENT_CAUSES, FATAL_CAUSES, Config, Finding, Trial
from autotune.search.strategy import Strategy
from autotune.study.prepare import unusable
from autotune.study.state import Study
from autotune.study.trial import run_trial, score, true_config, warn_if_slow

MAX_ATTEMPTS = 3
OUT_OF_TIME = Finding("out_of_time", "The budget ended before it was measured.", "Run again with a larger --budget.")
log = structlog.get_logger()


def enlist(study: Study, nodes: list[Node]) -> None:
    for node in nodes:
        study.placer.add(node.name, node.found.machine, node.gpus)


def free(study: Study, place: Place, failure: Finding | None, started: bool) -> None:
    """Give a launch's GPUs back. Ones that someone else has taken, and lost nodes, are given up."""
    taken = failure is not None and failure.cause == "gpu_busy" and not started
    study.placer.give_back(place, usable=not taken)
    if taken:
        study.note(f"Someone else is using {', '.join(place.devices)}, so the study went on without them.")
    cluster, setup = study.cluster, study.setup
    if failure and place.node in cluster.nodes and failure.cause.endswith("_lost") and not cluster.is_alive(place.node):
        study.note(f"Node {place.host} was lost, and its trials ran again elsewhere.")
        study.placer.remove(place.node)
        lost = cluster.nodes.pop(place.node)
        spare = cluster.recruit(setup.request.paths, study.manifest.gpus, like=lost)
        spare = [
            node
            for node in spare
            if not any(unusable(setup.request, [lost, node], name) for name in study.domain.spaces)
        ]
        for node in spare:
            cluster.download(node, setup.source)
        enlist(study, spare)


class Launcher:
    def __init__(self, study: Study) -> None:
        self._study = study
        self.strategy = Strategy(study.optimizer, study.spec.sampler, study.spec.seed)
        # Trials that an interruption or the environment cut off, to be run again under their numbers.
        self.waiting: list[Trial] = []
        self._running: dict[Future[None], tuple[Trial, Place]] = {}
        self._attempts: dict[int, int] = {}
        self._threads = ThreadPoolExecutor(max_workers=4096)

    def __enter__(self) -> Self:
        study = self._study
        for trial in study.journal.trials:
            if trial.failure and trial.failure.cause in ENVIRONMENT_CAUSES:
                continue
            self.strategy.begin(trial.config)
            if trial.state == "running":
                trial.probes, trial.startup = [], None
                self.waiting.append(trial)
                continue
            if trial.startup:
                study.domain.correct(trial.config, trial.startup)
            for probe in trial.probes:
                study.optimizer.observe(trial.config, probe)
            study.optimizer.end(trial.config, trial.failure.cause if trial.failure else None)
            self.strategy.end(trial)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._study.halt.set()
        self._threads.shutdown()

    @property
    def running(self) -> list[Trial]:
        return [trial for trial, _ in self._running.values()]

    def new_trial(self, config: Config, role: Literal["default", "candidate"]) -> Trial:
        study = self._study
        candidate, space = study.domain.candidate(config), study.domain.spaces[config.engine]
        number = len(study.journal.trials)
        trial = Trial(number, config, role, space.flags_of(config), candidate.gpus, candidate.replicas)
        trial.lossy, trial.memory = study.is_lossy(candidate), candidate.fit.memory
        study.journal.trials.append(trial)
        self.strategy.begin(config)
        return trial

    def start(self, trial: Trial) -> None:
        study = self._study
        place = study.placer.take(trial.gpus_per_replica)
        assert place, "the caller checks for room"
        trial.devices, trial.started_s, trial.command = place.devices, study.now, []
        study.save(trial)
        log.info("launching", trial=trial.number, engine=trial.config.engine, flags=trial.flags, on=trial.devices)
        self._running[self._threads.submit(run_trial, study, trial, place)] = trial, place

    def collect(self, timeout_s: float) -> bool:
        """Book the trials that have ended, and say whether there were any."""
        done = wait(self._running, timeout_s, FIRST_COMPLETED).done
        for future in done:
            trial, place = self._running.pop(future)
            failure = None
            try:
                future.result()
            except Halted:
                failure = None if trial.probes else OUT_OF_TIME
            except LaunchError as error:
                failure = error.finding
            with self._study.lock:
                free(self._study, place, failure, started=bool(trial.command))
                self._attempts[trial.number] = self._attempts.get(trial.number, 0) + 1
                if failure and failure.cause in ENVIRONMENT_CAUSES and self._attempts[trial.number] < MAX_ATTEMPTS:
                    self._retry(trial, failure)
                else:
                    self.conclude(trial, failure)
        return bool(done)

    def conclude(self, trial: Trial, failure: Finding | None) -> None:
        study = self._study
        if failure and failure.cause in FATAL_CAUSES and not self._has_served(trial.config.engine):
            reason = f"{trial.config.engine} cannot serve this model: {failure.evidence} {failure.remedy}"
            if study.domain.spaces.keys() - study.manifest.dropped_engines.keys() == {trial.config.engine}:
                # The trial stays open, so that it runs again once the cause is mended.
                raise AutotuneError(f"{reason} The log is {study.journal.folder.log_path(trial)}.")
            study.manifest.dropped_engines = study.manifest.dropped_engines | {trial.config.engine: reason}
        if failure:
            trial.state, trial.failure = "failed", failure
            log.warning("failed", trial=trial.number, cause=failure.cause, evidence=failure.evidence)
        else:
            score(study, trial)
            log.info(
                trial.state,
                trial=trial.number,
                score=trial.score and round(trial.score, 2),
                bottleneck=trial.bottleneck,
            )
            if trial is study.baseline:
                warn_if_slow(study, trial)
        if failure and failure.cause in ENVIRONMENT_CAUSES:
            study.optimizer.forget(trial.config)
            study.optimizer.begin(trial.config)
            study.optimizer.end(trial.config)
        else:
            study.optimizer.end(trial.config, failure.cause if failure else None)
        self.strategy.end(trial)
        trial.config = true_config(trial)
        study.save(trial)

    def _retry(self, trial: Trial, failure: Finding) -> None:
        if failure is not OUT_OF_TIME:
            log.warning("to be launched again", trial=trial.number, cause=failure.cause, evidence=failure.evidence)
        self._study.optimizer.forget(trial.config)
        self._study.optimizer.begin(trial.config)
        trial.probes, trial.startup = [], None
        self.waiting.append(trial)

    def _has_served(self, engine: str) -> bool:
        return any(trial.probes and trial.config.engine == engine for trial in self._study.journal.trials)
