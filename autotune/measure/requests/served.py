"""Fits a workload to what a server does: its model's task, and its adapters."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from autotune.errors import InputError
from autotune.measure.requests.workload import Workload, read_rows
from autotune.records import Task
from autotune.spec.limits import parse_limits
from autotune.spec.presets import PRESETS
from autotune.spec.study import StudySpec, TrafficSpec
from autotune.spec.workload import Traffic

Spec = TypeVar("Spec", bound=TrafficSpec)
_NAMES_SHOWN = 5


def asked_task(spec: TrafficSpec, traffic: Traffic) -> Task:
    """What the requests themselves are for."""
    if any(row.documents and row.prompt for row in traffic.rows):
        return "rerank"
    preset = PRESETS.get(spec.workload)
    return "embed" if (preset and preset.texts) or any(row.documents for row in traffic.rows) else "generate"


def for_task(spec: Spec, traffic: Traffic, task: Task) -> tuple[Spec, Traffic]:
    """A model that embeds or reranks has `embed` as its default workload. Any other mismatch is refused."""
    asked = asked_task(spec, traffic)
    if task == "generate":
        if asked != task:
            raise InputError(
                f"{spec.workload} has texts to {asked}, and the model writes text. Give another model, or serve this "
                "one as an embedding model: --set runner=pooling in vLLM, --set is-embedding=true in SGLang."
            )
        return spec, traffic
    metrics = [limit.statistic.metric for limit in parse_limits(spec.slo or "")]
    metrics += [spec.latency.rpartition("_")[0]] if isinstance(spec, StudySpec) else []
    if streamed := next((metric for metric in metrics if metric != "e2e"), None):
        raise InputError(f"The model {task}s, so it streams no tokens and has no {streamed}. Use e2e_p95=100ms.")
    notes = ["A model that embeds or reranks writes nothing, so --output-tokens has no effect."] * bool(
        spec.output_tokens
    )
    if spec.workload == TrafficSpec().workload:
        spec = spec.model_copy(update={"workload": "embed"})
        traffic = read_rows(spec)
        notes.append(f"The model {task}s text, so the workload is the preset embed.")
    elif (spec.workload in PRESETS and asked == "generate") or (asked, task) == ("rerank", "embed"):
        raise InputError(f"The model {task}s text, which {spec.workload} does not ask for. Use --workload embed.")
    return spec, replace(traffic, notes=(*traffic.notes, *notes))


def for_adapters(workload: Workload, adapters: Collection[str], *names: str) -> Workload:
    """A record's `model` that is no adapter of the server goes to the model itself, which answers to `names`."""
    others = Counter(item.adapter for item in workload.items if item.adapter and item.adapter not in adapters)
    if not others:
        return workload
    items = [replace(item, adapter=None) if item.adapter in others else item for item in workload.items]
    others = Counter({name: count for name, count in others.items() if name not in names})
    listed = ", ".join(repr(name) for name, _ in others.most_common(_NAMES_SHOWN))
    note = (
        f"{others.total():,} requests name a model that is not served as a LoRA adapter ({listed}), "
        "so they go to the model itself."
    )
    return replace(workload, items=items, notes=(*workload.notes, note) if others else workload.notes)
