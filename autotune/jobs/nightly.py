"""`autotune nightly`: tune several jobs in one budget, each from its own history."""

import dataclasses
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import monotonic

import structlog
from msgspec.structs import replace

from autotune.errors import AutotuneError, InputError
from autotune.export import FILE_NAMES, export
from autotune.jobs.compare import compare, other_question, scores, winning_trial
from autotune.jobs.run import Tonight, run_study
from autotune.report.measures import measures_of
from autotune.report.nights import night_files
from autotune.secrets import redact
from autotune.spec.nightly import read_nightly
from autotune.spec.study import StudySpec
from autotune.store.changes import upgrades
from autotune.store.folder import Folder, locked, write_atomically
from autotune.store.history import History, Night, Status, prune_logs
from autotune.store.manifest import Manifest
from autotune.store.result import Result, load
from autotune.study.prepare import Prepared
from autotune.study.request import Request
from autotune.study.setup import Prior

_LEAST_JOB_S = 10
_NIGHTS_RECALLED = 5
# How far an earlier probe may be off, as a standard deviation of its logarithm.
_STALE, _STALE_AFTER_AN_UPGRADE = 0.05, 0.3
log = structlog.get_logger()


def nightly(file: Path, accept: bool = False) -> list[Night]:
    """With `accept`, a champion's speed tonight becomes its standard, which ends a standing regression."""
    spec = read_nightly(file)
    for job in spec.jobs.values():
        Request.of(job)
    end = monotonic() + spec.budget_s
    histories = {name: History(spec.dir.absolute() / name) for name in spec.jobs}
    nights = []
    with locked(spec.dir, "A nightly run"):
        for place, (name, job) in enumerate(spec.jobs.items()):
            # Time that a job leaves goes to those after it.
            share_s = (end - monotonic()) / (len(spec.jobs) - place)
            budget_s = min(share_s, job.budget_s) if "budget" in job.model_fields_set else share_s
            nights.append(_run_job(job, histories[name], budget_s, accept))
            log.info(f"Job {name} has ended: {nights[-1].status.replace('_', ' ')}. {nights[-1].detail}")
            prune_logs(spec.dir, spec.keep_logs_mb)
        known = {night.job: _readable(histories[night.job]) or [night] for night in nights}
        for name, text in night_files(known).items():
            write_atomically(spec.dir / name, text)
    return nights


def _run_job(job: StudySpec, history: History, budget_s: float, accept: bool) -> Night:
    began = datetime.now(UTC)
    stamp = began.strftime("%Y%m%dT%H%M%S.%f")[:-3]
    night = Night(history.path.name, began.isoformat(timespec="seconds"), "skipped", "The budget left no time for it.")
    try:
        earlier = history.nights()
        night.champion = earlier[-1].champion if earlier else None
        try:
            if budget_s >= _LEAST_JOB_S:
                crowned = load(history.studies / night.champion) if night.champion else None
                spec = job.model_copy(update={"name": stamp, "dir": history.studies, "budget": f"{budget_s:.0f}s"})
                recall = partial(_recall, history, crowned)
                tonight = Tonight(f"{night.job}-{stamp}", monotonic(), recall, _earlier(history, crowned))
                _judge(night, history, crowned, run_study(spec, tonight=tonight), accept)
        except Exception as error:  # noqa: BLE001  Whatever one job does, the others must run.
            night.status = "failed"
            night.detail = redact(str(error) if isinstance(error, AutotuneError) else repr(error))
        history.add(night)
    except (AutotuneError, OSError) as error:
        night.status, night.detail = "failed", str(error)
    return night


def _earlier(history: History, crowned: Result | None) -> Manifest | None:
    """Of the champion's study, or else of the last that there is."""
    folders = (Folder(history.studies / night.study) for night in reversed(history.nights()) if night.study)
    return crowned.manifest if crowned else next((each.read().manifest for each in folders if each.exists), None)


def _recall(history: History, crowned: Result | None, prepared: Prepared) -> Prepared:
    """Also carries the limits and the quality reference over, or each night would measure against a new standard."""
    manifest, champion = prepared.manifest, crowned and winning_trial(crowned)
    if not crowned or not champion or other_question(crowned.manifest, manifest):
        return prepared
    if not manifest.can_launch(champion.config):
        if reason := manifest.dropped_engines.get(champion.config.engine):
            raise AutotuneError(f"The champion cannot be measured. {reason}")
        return prepared
    reference = crowned.manifest.reference if manifest.model_revision == crowned.manifest.model_revision else None
    manifest = replace(manifest, limits=crowned.manifest.limits, reference=reference)
    names = [night.study for night in history.nights()[-_NIGHTS_RECALLED:] if night.study]
    folders = dict.fromkeys([crowned.study, *(history.studies / name for name in names)])
    studies = [
        (result, _STALE_AFTER_AN_UPGRADE if upgrades(result.manifest, manifest) else _STALE)
        for result in (load(folder) for folder in folders if Folder(folder).exists)
        if not other_question(result.manifest, manifest) and result.manifest.device == manifest.device
    ]
    prior = Prior(prepared.setup.domain.changed(champion.config, {}), scores(crowned, champion), studies)
    return dataclasses.replace(prepared, manifest=manifest, setup=dataclasses.replace(prepared.setup, prior=prior))


def _judge(night: Night, history: History, crowned: Result | None, result: Result, accept: bool) -> None:
    night.study, night.gpu_minutes, night.detail = result.study.name, result.gpu_minutes, result.outcome.reason
    champion = crowned and winning_trial(crowned)
    defended = champion and result.manifest.can_launch(champion.config)
    status: Status = "first_champion" if result.winner else "none_feasible"
    crown = result.winner is not None and not result.was_cut_short
    if crowned and defended and not other_question(crowned.manifest, result.manifest):
        held = compare(crowned, result, result.trial(result.manifest.baseline or 0))
        night.what_changed = held.what_changed
        status = "new_champion" if result.verdict == "better" else "no_change"
        if held.verdict == "regression" and not accept:
            status = "regression"
            unexplained = "" if held.what_changed else " No engine, driver, model revision or GPU changed."
            night.detail = f"The champion got slower. {held.reason}{unexplained} {night.detail}"
        crown = crown and (result.verdict == "better" or accept)
    night.status = "failed" if result.was_cut_short and status != "regression" else status
    winner = result.winner
    night.unit = measures_of(result).rate
    night.output_tok_per_s = winner.output_tok_per_s if winner else None
    # Exports name versions, so they follow an upgrade that did no harm.
    if winner and (crown or (status == "no_change" and night.what_changed)):
        files = {file: export(result, winner, kind) for kind, file in FILE_NAMES.items()}
        if (deployed := result.manifest.spec.deployed) and deployed.file:
            try:
                files["baseline.patch"] = export(result, winner, "patch")
            except InputError as error:
                night.detail += f" There is no patch. {error}"
        history.publish(result.study.name, files)
    night.champion = result.study.name if crown else night.champion


def _readable(history: History) -> list[Night]:
    try:
        return history.nights()
    except AutotuneError:
        return []
