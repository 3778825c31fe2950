"""The traffic that a study or a plan is about, fitted to its model and to what its launches serve."""

from dataclasses import replace

from autotune.errors import InputError
from autotune.measure.requests.served import for_adapters, for_task
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload, prepare
from autotune.sizing.model import Model
from autotune.spec.presets import PRESETS
from autotune.spec.workload import Traffic
from autotune.study.prepare.request import Request


def workload_of(request: Request, traffic: Traffic, tokens: Tokens | None, model: Model) -> Workload:
    workload = _fitted(request, traffic, tokens, model)
    if workload.images and not model.takes_images:
        raise InputError(f"The workload has images, and {request.spec.model} takes none. Give a vision model.")
    return workload


def _fitted(request: Request, traffic: Traffic, tokens: Tokens | None, model: Model) -> Workload:
    spec, traffic = for_task(request.spec, traffic, model.task)
    workload = prepare(spec, traffic, tokens, model.vocabulary, model.task)
    workload = for_adapters(workload, request.adapters(), spec.model, *request.served_names())
    # Histograms do not show which answer belongs to which prompt, so an estimate may overrun a context that holds.
    stated, is_preset = request.stated_context(), spec.workload in PRESETS and model.task == "generate"
    if is_preset or (stated and not traffic.served) or not (context := stated or model.max_context):
        return workload
    fitting = workload.within(context)
    if not 0 < (too_long := len(workload.items) - len(fitting.items)) < len(fitting.items):
        return workload
    note = f"{too_long} requests are longer than the model's context, and were left out."
    return replace(fitting, notes=(*fitting.notes, note))
