"""`autotune run`: start or resume a study."""

import asyncio
import dataclasses
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

import structlog
from msgspec.structs import replace

from autotune.bench.loop import block_on
from autotune.bench.ray.bench import RayBench
from autotune.bench.ray.cluster import Cluster, Node
from autotune.doctor.diagnosis import speed_findings
from autotune.errors import AutotuneError
from autotune.jobs.anew import refusal_to_go_on
from autotune.jobs.understood import announce
from autotune.measure.runtime import hub_cache
from autotune.report import render
from autotune.report.limits import limits_words
from autotune.report.narration import Narrator
from autotune.search.goal import DERIVED_E2E_LIMIT, DERIVED_LIMITS, Goal
from autotune.spec.limits import format_seconds
from autotune.spec.study import StudySpec
from autotune.store.changes import differences
from autotune.store.folder import Folder, locked, write_atomically
from autotune.store.journal import Journal
from autotune.store.manifest import Manifest
from autotune.store.result import Result, load
from autotune.store.stored import StoredJournal, stored_manifest
from autotune.study.budget import Budget
from autotune.study.prepare.prepared import Begun, Prepared, baseline_cache, prepare, unusable
from autotune.study.prepare.request import Request
from autotune.study.setup import Setup
from autotune.tune import sampler_for, tune

_TICK_S = 0.25
_LEAST_GPU_STUDY_S = 4 * 60  # Four launches, and no engine starts on a GPU in much under a minute.
_GOALS = {
    "goodput": "the most throughput within the limits",
    "throughput": "the most throughput",
    "energy": "the most output per joule",
    "latency": "the lowest {}",
}
log = structlog.get_logger()

# Given the study so far and the seconds spent, a few times a second.
Watcher = Callable[[Result, float], None]


@dataclass(frozen=True)
class Tonight:
    """What sets a nightly job's study apart."""

    database_name: str
    # Its budget counts from here, downloads included, since the night must end on time.
    began: float
    # Adds what earlier nights found.
    recall: Callable[[Prepared], Prepared]
    # The manifest of an earlier night, whose workload the job keeps.
    earlier: Manifest | None = None


def run(spec: StudySpec, watch: Watcher | None = None) -> Result:
    """Run a study to its end. Running the same spec again resumes it."""
    if spec.kube:
        from autotune.kube import remote

        return remote.run(spec, watch)
    return run_study(spec, watch)


def run_study(spec: StudySpec, watch: Watcher | None = None, tonight: Tonight | None = None) -> Result:
    spec = spec.with_absolute_paths()
    request, folder = Request.of(spec), Folder(spec.folder)
    if spec.deployed:
        announce(spec.deployed, with_notes=False)
    with Cluster(spec.ray_address) as cluster, hub_cache.using(baseline_cache(request)):
        if folder.exists:  # A live study's GPUs look busy, which is not what its owner should be told.
            with locked(folder.path, "The study"):
                pass
        name = tonight.database_name if tonight else folder.path.name
        earlier = stored_manifest(folder.path, spec.storage, name)
        if earlier and earlier.sealed:
            return _sealed_result(earlier, spec, cluster)
        begun = Begun.of_night(tonight.earlier, spec) if tonight else Begun.of(earlier, spec)
        prepared = prepare(request, cluster, begun)
        prepared = tonight.recall(prepared) if tonight else prepared
        with locked(folder.path, "The study"):
            journal, finished = StoredJournal(prepared.manifest, folder.path, spec.storage, name), False
            try:
                if _goes_on(journal, earlier.spec if earlier else spec):
                    _announce(spec, journal.manifest, folder.path, len(journal.trials))
                    if remote := [each.name for each in prepared.sources if not each.is_local]:
                        log.info(f"Downloading {', '.join(remote)}, unless it is in the cache.")
                    for node in cluster.nodes.values():
                        node.weights.update({each.name: cluster.download(node, each) for each in prepared.sources})
                    cluster.connect()
                    journal.spend(journal.manifest.spent_s + (monotonic() - tonight.began if tonight else 0))
                    spares = partial(_spares, request, prepared, cluster)
                    bench = RayBench(cluster, prepared.workload, prepared.tokens, spec.stall_s, journal.note, spares)
                    block_on(_run(bench, prepared.setup, journal, watch))
                finished = True
            finally:
                journal.close(patient=finished)
                _write_report(folder)
    return load(folder.path)


def _goes_on(journal: Journal, before: StudySpec) -> bool:
    """A study that has its verdict goes on only if it is given more time or more trials."""
    spec, was_cut_short = journal.manifest.spec, journal.result().was_cut_short
    if _has_more_trials(spec, before) or (spec.budget_s > before.budget_s and not was_cut_short):
        journal.end_search(None)
    elif not was_cut_short:
        return False
    journal.conclude(None)
    return True


def _has_more_trials(spec: StudySpec, before: StudySpec) -> bool:
    return (spec.trials or math.inf) > (before.trials or math.inf)


def _sealed_result(earlier: Manifest, spec: StudySpec, cluster: Cluster) -> Result:
    """A sealed study takes no more trials. Returns its stored verdict, if it has one and nothing has changed."""
    with locked(spec.folder, "The study"):
        StoredJournal(earlier, spec.folder, spec.storage, spec.folder.name).close(patient=False)
    result, before = load(spec.folder), earlier.spec
    if result.was_cut_short or _has_more_trials(spec, before) or spec.budget_s > before.budget_s:
        raise refusal_to_go_on(result, spec, [])
    as_then = spec.model_copy(update={"arrivals": spec.arrivals or before.arrivals})
    fresh = prepare(Request.of(as_then), cluster, Begun.of(earlier, spec)).manifest
    if changes := differences(earlier, fresh):
        raise refusal_to_go_on(result, spec, changes)
    log.warning(f"This is the stored result. {earlier.sealed}. To measure anew, give another --name.")
    return dataclasses.replace(result, manifest=replace(earlier, spec=as_then))


async def _run(bench: RayBench, setup: Setup, journal: Journal, watch: Watcher | None) -> None:
    budget = Budget(setup.spec, bench.now, journal.manifest.spent_s, journal.trials + journal.confirmations)
    journal.listener = Narrator(journal.result, lambda: budget.total_s - budget.now)
    study, outcome = asyncio.create_task(tune(bench, setup, journal, budget, sampler_for(setup, journal))), None
    try:
        has_looked = False
        while not study.done():
            await asyncio.wait([study], timeout=_TICK_S)
            has_looked = has_looked or _warn_if_slow(setup, journal)
            if watch:
                watch(journal.result(), budget.now)
        outcome = study.result()
    finally:
        study.cancel()
        await asyncio.wait([study])
        with suppress(AutotuneError):  # A full disk must not hide why the study stopped.
            journal.spend(budget.now)
        if outcome:
            journal.conclude(outcome)


async def _spares(request: Request, prepared: Prepared, cluster: Cluster, lost: Node) -> list[Node]:
    found = await cluster.make_up_for(lost, request.paths)
    fit = [
        node for node in found if not any(unusable(request, [lost, node], name) for name in prepared.manifest.engines)
    ]
    fit = [node for node in fit if prepared.manifest.images.keys() <= node.found.images.keys()]
    for node in fit:
        node.weights.update({each.name: await cluster.download_on(node, each) for each in prepared.sources})
    return fit


def _warn_if_slow(setup: Setup, journal: Journal) -> bool:
    """Warns if the baseline is far under its roofline. Returns False until the baseline has been measured."""
    baseline = journal.baseline
    if not (baseline and baseline.capacity and (model := baseline.capacity.model).streams):
        return False
    space, setting = setup.domain.spaces[baseline.config.engine], setup.domain.setting_of(baseline.config)
    for finding in speed_findings(
        space.engine, baseline.config.knobs, setting, model.tokens_per_step / model.lone_step_s
    ):
        if finding.severity != "note":
            journal.note(f"The baseline is suspiciously slow. {finding.evidence} Run `autotune doctor` to learn why.")
    return True


def _announce(spec: StudySpec, manifest: Manifest, folder: Path, resumed: int) -> None:
    derived = Goal.of(spec, manifest.limits).limits is None
    model = "@".join(filter(None, (spec.model, manifest.model_revision)))
    hardware = f"{manifest.gpus} x {manifest.device}" if manifest.gpus else manifest.device
    engines = ", ".join(f"{name} {installed.version}" for name, installed in manifest.engines.items())
    arrivals = "each user waits for an answer before sending again" if spec.pattern == "closed" else None
    context = f" Context: {manifest.context:,} tokens." if manifest.context else ""
    log.info(f"{'Resuming' if resumed else 'Starting'} the study of {model} in {folder}.")
    log.info(f"Hardware: {hardware}, with {engines}.")
    log.info(f"Workload: {manifest.workload}; {arrivals or f'{spec.pattern} arrivals'}.{context}")
    rule = DERIVED_LIMITS if manifest.task == "generate" else DERIVED_E2E_LIMIT
    limits = rule if derived else limits_words(Goal.of(spec, manifest.limits))
    log.info(f"Goal: {_GOALS[spec.objective].format(spec.latency)}. Limits: {limits}.")
    log.info(f"Budget: {format_seconds(spec.budget_s)}. The study ends sooner if the answer is clear.")
    if manifest.gpus and spec.budget_s < _LEAST_GPU_STUDY_S:
        log.warning("The budget is likely too small for the 4 launches of an answer. --dry-run estimates the time.")
    for note in manifest.notes:
        (log.warning if note.is_warning else log.info)(note.text)
    for reason in manifest.dropped_engines.values():
        log.warning(reason)


def _write_report(folder: Folder) -> None:
    if folder.exists:
        try:
            write_atomically(folder.path / "report.html", render(load(folder.path)))
        except OSError as error:
            log.warning(f"The report was not written ({error.strerror}). `autotune report` writes it later.")
