"""`autotune nightly`: tune several jobs in one budget, each from its own history."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any

import structlog

from autotune.errors import AutotuneError
from autotune.jobs.champion import Defence
from autotune.jobs.notify import notify
from autotune.report.nights import night_files
from autotune.secrets import redact
from autotune.spec.nightly import read_nightly
from autotune.spec.study import StudySpec
from autotune.store.folder import locked, write_atomically
from autotune.store.history import History, Night, prune_logs
from autotune.study.prepare.request import Request

_LEAST_JOB_S = 10
log = structlog.get_logger()


def nightly(file: Path, accept: bool = False, only: Sequence[str] = (), **overrides: Any) -> list[Night]:
    """With `accept`, a champion's speed tonight becomes its standard, which ends a standing regression.

    `only` names the jobs to run, if not all. The summary and the metrics keep the last night of the others.
    """
    spec = read_nightly(file, only, **overrides)
    for job in spec.jobs.values():
        if not job.kube:  # Its files are in the cluster.
            Request.of(job)
    end = monotonic() + spec.budget_s
    histories = {name: History(spec.dir.absolute() / name) for name in spec.names}
    nights: dict[str, Night] = {}
    with locked(spec.dir, "A nightly run"):
        for place, (name, job) in enumerate(spec.jobs.items()):
            # Time that a job leaves goes to those after it.
            share_s = (end - monotonic()) / (len(spec.jobs) - place)
            budget_s = min(share_s, job.budget_s) if "budget" in job.model_fields_set else share_s
            night = nights[name] = _run_job(job, histories[name], budget_s, accept)
            log.info(f"Job {name} has ended: {night.status.replace('_', ' ')}. {night.detail}")
            if night.not_deployed and night.champion:
                study = shlex.quote(str(histories[name].studies / night.champion))
                log.info(f"To deploy its champion: autotune apply {study}")
            if night.status != "no_change" and (failures := notify(night, spec.notify, file.parent)):
                night.not_notified = failures
                with suppress(AutotuneError, OSError):  # The night has already failed for that.
                    histories[name].add(night)
            prune_logs(spec.dir, spec.keep_logs_mb)
        known = {name: _readable(history, nights.get(name)) for name, history in histories.items()}
        for name, text in night_files(known).items():
            write_atomically(spec.dir / name, text)
    return list(nights.values())


def _run_job(job: StudySpec, history: History, budget_s: float, accept: bool) -> Night:
    began = datetime.now(UTC)
    stamp = began.strftime("%Y%m%dT%H%M%S.%f")[:-3]
    night = Night(history.path.name, began.isoformat(timespec="seconds"), "skipped", "The budget left no time for it.")
    try:
        earlier = history.nights()
        night.champion = earlier[-1].champion if earlier else None
        try:
            if budget_s >= _LEAST_JOB_S and job.kube:
                from autotune.kube import remote

                return remote.night(job, history, budget_s, accept)
            if budget_s >= _LEAST_JOB_S:
                tonight = {"name": stamp, "dir": history.studies, "budget": f"{budget_s:.0f}s"}
                Defence(history, night).run(job.model_copy(update=tonight), accept)
        except Exception as error:  # noqa: BLE001  Whatever one job does, the others must run.
            night.status = "failed"
            night.detail = redact(str(error) if isinstance(error, AutotuneError) else repr(error))
        history.add(night)
    except (AutotuneError, OSError) as error:
        night.status, night.detail = "failed", str(error)
    return night


def _readable(history: History, tonight: Night | None) -> list[Night]:
    """A job whose history is damaged still shows how tonight went."""
    with suppress(AutotuneError):
        if nights := history.nights():
            return nights
    return [tonight] if tonight else []
