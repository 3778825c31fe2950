"""The traffic that a study or a plan is about, fitted to its model and to what its launches serve."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autotune.errors import InputError
from autotune.measure.requests.served import for_adapters, for_task
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload, prepare, read_rows
from autotune.records import Served
from autotune.sizing.model import Model
from autotune.spec.presets import PRESETS
from autotune.spec.study import StudySpec
from autotune.spec.traffic.flattened import read_flattened
from autotune.spec.workload import Traffic
from autotune.study.request import Request


def traffic_of(spec: StudySpec, served: Served | None, is_begun: bool) -> tuple[Traffic, InputError | None]:
    """A file that is refused now may be one that a study began with. The refusal stands unless the digest agrees."""
    try:
        return read_rows(spec, served), None
    except InputError as refusal:
        if is_begun and (flat := _flattened(spec)):
            return flat, refusal
        raise


def workload_of(
    request: Request, traffic: Traffic, tokens: Tokens | None, model: Model, begun_digest: str | None = None
) -> Workload:
    """A study or a nightly job that an earlier release began goes on with the requests that it had then."""
    workload = _fitted(request, traffic, tokens, model)
    if begun_digest not in (None, workload.digest):
        earlier = (each for each in _as_once(request, traffic, tokens, model, workload) if each.digest == begun_digest)
        workload = next(earlier, workload)
    if workload.images and not model.takes_images:
        raise InputError(f"The workload has images, and {request.spec.model} takes none. Give a vision model.")
    return workload


def _fitted(request: Request, traffic: Traffic, tokens: Tokens | None, model: Model) -> Workload:
    spec, traffic = for_task(request.spec, traffic, model.task)
    workload = for_adapters(
        prepare(spec, traffic, tokens, model.vocabulary, model.task), request.adapters(), spec.model
    )
    # Histograms do not show which answer belongs to which prompt, so an estimate may overrun a context that holds.
    stated, is_preset = request.stated_context(), spec.workload in PRESETS and model.task == "generate"
    if is_preset or (stated and not traffic.served) or not (context := stated or model.max_context):
        return workload
    fitting = workload.within(context)
    if not 0 < (too_long := len(workload.items) - len(fitting.items)) < len(fitting.items):
        return workload
    note = f"{too_long} requests are longer than the model's context, and were left out."
    return replace(fitting, notes=(*fitting.notes, note))


def _as_once(
    request: Request, traffic: Traffic, tokens: Tokens | None, model: Model, now: Workload
) -> Iterator[Workload]:
    """Presets were random tokens, and a record was one request of plain text."""
    yield replace(now, composer=None)
    if flat := _flattened(request.spec):
        yield _fitted(request, flat, tokens, model)


def _flattened(spec: StudySpec) -> Traffic | None:
    is_file = spec.workload not in PRESETS and not spec.workload_url
    return read_flattened(Path(spec.workload), spec.seed) if is_file and not spec.columns else None
