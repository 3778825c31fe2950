"""The traffic that a study or a plan is about, fitted to its model and to what its launches serve."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.errors import InputError
from autotune.measure.served import for_adapters, for_task
from autotune.measure.tokens import Tokens
from autotune.measure.workload import Workload, prepare
from autotune.sizing.model import Model
from autotune.spec.presets import PRESETS
from autotune.spec.workload import Message, Row, Traffic
from autotune.study.request import Request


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
    if (spec.workload in PRESETS and model.task == "generate") or request.stated_context() or not model.max_context:
        return workload
    fitting = workload.within(model.max_context)
    if not 0 < (too_long := len(workload.items) - len(fitting.items)) < len(fitting.items):
        return workload
    note = f"{too_long} requests are longer than the model's context, and were left out."
    return replace(fitting, notes=(*fitting.notes, note))


def _as_once(
    request: Request, traffic: Traffic, tokens: Tokens | None, model: Model, now: Workload
) -> Iterator[Workload]:
    """Presets were random tokens, and a record was one request of plain text."""
    yield replace(now, composer=None)
    if request.spec.workload not in PRESETS:
        note = "The study goes on as it began, with each record as one request of plain text. A new one would not."
        yield _fitted(request, Traffic(list(map(_plain, traffic.rows)), notes=(note,)), tokens, model)


def _plain(row: Row) -> Row:
    messages = tuple(Message(each.role, (each.text,)) for each in row.messages)
    return Row(row.prompt, messages, row.reply, row.input_tokens, row.output_tokens, row.at_s, row.blocks)
