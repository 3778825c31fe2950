"""`autotune run`: start or resume a study."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import structlog

from autotune.bench.ray.cluster import Cluster
from autotune.errors import AutotuneError
from autotune.records import Manifest
from autotune.report import render
from autotune.search.goal import DERIVED_LIMITS, Goal
from autotune.spec.limits import format_seconds
from autotune.spec.study import StudySpec
from autotune.store.folder import Folder, locked, write_atomically
from autotune.store.journal import Journal
from autotune.store.result import Result, load
from autotune.study.launcher import enlist
from autotune.study.prepare import Setup, set_up
from autotune.study.request import Request
from autotune.study.state import Prior, Study
from autotune.tune import tune

_LEAST_GPU_STUDY_S = 7 * 40  # Seven launches, and no engine starts on a GPU in much under 40 s.
log = structlog.get_logger()

# Given the study so far and the seconds spent, a few times a second.
Watcher = Callable[[Result, float], None]


@dataclass(frozen=True)
class Tonight:
    """What sets a nightly job's study apart."""

    database_name: str
    # Its budget counts from here, downloads included, since the night must end on time.
    began: float
    recall: Callable[[Setup], Prior | None]


def run(spec: StudySpec, watch: Watcher | None = None) -> Result:
    """Run a study to its end. Running the same spec again resumes it."""
    return run_study(spec, watch)


def run_study(spec: StudySpec, watch: Watcher | None = None, tonight: Tonight | None = None) -> Result:
    spec = spec.with_absolute_paths()
    request, folder = Request.of(spec), Folder(spec.folder)
    with Cluster(spec.ray_address) as cluster:
        if folder.exists:  # A live study's GPUs look busy, which is not what its owner should be told.
            with locked(folder.path, "The study"):
                pass
        earlier = folder.manifest() if folder.exists else None
        same_model = earlier and (earlier.spec["model"], earlier.spec.get("revision")) == (spec.model, spec.revision)
        setup = set_up(request, cluster, earlier.model_revision if earlier and same_model else None)
        prior = tonight.recall(setup) if tonight else None
        with locked(folder.path, "The study"):
            journal, finished = (
                Journal(folder.path, spec.storage, tonight.database_name if tonight else folder.path.name),
                False,
            )
            try:
                more = journal.folder.exists and _asks_for_more(spec, journal.folder.manifest())
                journal.begin(setup.manifest)
                if journal.manifest.outcome is None or more:
                    _prepare(setup, journal, cluster)
                    journal.manifest.spent_s += monotonic() - tonight.began if tonight else 0
                    _run(Study(setup, journal, cluster, prior), watch)
                finished = True
            finally:
                journal.close(patient=finished)
                _write_report(folder)
    return load(folder.path)


def _asks_for_more(spec: StudySpec, stored: Manifest) -> bool:
    before = StudySpec(
        model=spec.model, **{name: stored.spec[name] for name in ("budget", "trials") if name in stored.spec}
    )
    return spec.budget_s > before.budget_s or (
        spec.trials != before.trials and (spec.trials or 10**9) > (before.trials or 0)
    )


def _prepare(setup: Setup, journal: Journal, cluster: Cluster) -> None:
    journal.manifest.outcome = None
    _announce(setup.request.spec, journal.manifest, journal.folder.path, len(journal.trials))
    for node in cluster.nodes.values():
        cluster.download(node, setup.source)
    cluster.connect()


def _run(study: Study, watch: Watcher | None) -> None:
    journal, prior = study.journal, study.prior
    enlist(study, list(study.cluster.nodes.values()))
    for earlier, staleness in prior.studies if prior else []:
        for trial in earlier.trials:
            if trial.config.engine in study.domain.spaces and not trial.failure:
                study.optimizer.recall(trial.config, trial.probes, staleness)
    try:
        journal.manifest.outcome = tune(study, lambda: watch(journal.result(), study.now) if watch else None)
    except BaseException:
        study.halt.set()
        with suppress(AutotuneError):
            study.save()
        raise
    study.save()


def _announce(spec: StudySpec, manifest: Manifest, folder: Path, resumed: int) -> None:
    derived = Goal.of(spec, manifest.limits).limits is None
    log.info(
        "resuming" if resumed else "starting", study=str(folder), model=spec.model, revision=manifest.model_revision
    )
    log.info(
        "hardware",
        device=manifest.device,
        gpus=manifest.gpus,
        engines=", ".join(f"{name} {installed.version}" for name, installed in manifest.engines.items()),
    )
    log.info("workload", requests=manifest.workload, arrivals=spec.pattern, context=manifest.context)
    log.info("goal", objective=spec.objective, limits=DERIVED_LIMITS if derived else manifest.limits or "none")
    log.info(
        "budget",
        total=format_seconds(spec.budget_s),
        kept_for_confirmation=f"about {format_seconds(spec.budget_s / 3)}",
    )
    if manifest.gpus and spec.budget_s < _LEAST_GPU_STUDY_S:
        log.warning(
            "The budget is likely too small: a confirmed answer takes 7 launches of 40 s or more. Try --budget 30m."
        )
    for text in *manifest.notes, *manifest.dropped_engines.values():
        log.warning(text)


def _write_report(folder: Folder) -> None:
    if folder.exists:
        try:
            write_atomically(folder.path / "report.html", render(load(folder.path)))
        except OSError as error:
            log.warning("The report was not written. `autotune report` writes it later.", reason=error.strerror)
