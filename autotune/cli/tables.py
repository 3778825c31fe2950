"""A plan and a comparison, laid out for the terminal."""

from rich.console import RenderableType
from rich.text import Text

from autotune.jobs.compare import Comparison, Cost
from autotune.jobs.fleet import Estimate
from autotune.jobs.planned import Entry, Plan
from autotune.records import CHECKPOINT
from autotune.report.fleet import money
from autotune.report.summary import table
from autotune.report.words import MISSING, counted, figure, layout, pairs, statistic_name
from autotune.spec.limits import Statistic


def plan_parts(plan: Plan) -> list[RenderableType]:
    return [*_advice(plan), *_fleet(plan), *_setting(plan), *_candidates(plan), "", *map(Text, plan.notes)]


def _advice(plan: Plan) -> list[RenderableType]:
    if not (advice := plan.recommendation):
        if plan.cannot_serve:
            return [Text("No card is expected to serve this within the limits.", "bold red")]
        return [Text(f"Nothing fits on {_hardware(plan)}. Try more GPUs, or a quantized checkpoint.", "bold red")]
    choice = advice.choice
    if plan.fleet:
        best = plan.fleet[0]
        what = f"{best.gpus:,} x {best.gpu}, as " if best.gpus else ""
        what += f"{layout(best.replicas, best.gpus)}, for {plan.demand:g} requests/s"
        what += f" at {money(best.price_per_hour)} an hour" if best.price_per_hour else ""
    else:
        what = layout(choice.replicas, choice.replicas * choice.gpus_per_replica if plan.gpus else 0)
        what += f", for about {figure(speed)} output tokens/s" if (speed := choice.expected_tok_per_s) else ""
    caveats = ["It lowers precision, so its answers can differ."] * choice.lossy
    caveats += [f"Its {choice.reason}."] * (choice.reason != "fits")
    return [
        Text(f"Recommended: {what}.", "bold"),
        Text(" ".join([*caveats, "A replica starts with:"])),
        Text(f"  {advice.command}"),
        Text("This is an estimate. To measure it, and to search for better:"),
        Text(f"  {advice.run}"),
    ]


def _fleet(plan: Plan) -> list[RenderableType]:
    def row(each: Estimate) -> dict[str, str]:
        latencies = {statistic_name(Statistic.parse(name)): ms for name, ms in each.latencies_ms.items()}
        return {
            "Card": each.gpu,
            "GPUs": f"{each.gpus:,}" if each.gpus else MISSING,
            "Layout": layout(each.replicas, each.gpus) + ", lossy" * each.lossy,
            "Engine": each.engine if len(plan.space) > 1 else MISSING,
            "Checkpoint": str(each.knobs.get(CHECKPOINT) or MISSING),
            "Price an hour": money(each.price_per_hour),
            **{f"{name}, ms": figure(ms) for name, ms in latencies.items()},
            "Most requests/s": figure(each.max_requests_per_s),
            "GPUs if quantized": f"{each.gpus_if_quantized:,}" if each.gpus_if_quantized else MISSING,
        }

    columns = _filled(list(map(row, plan.fleet or [])))
    parts: list[RenderableType] = ["", table(list(columns), zip(*columns.values(), strict=True))]
    parts.append(Text(plan.fleet_accuracy or ""))
    refusals = [Text(f"{card} cannot serve it: {reason}.") for card, reason in plan.cannot_serve.items()]
    return [*(parts if columns else []), *refusals]


def _filled(records: list[dict[str, str]]) -> dict[str, list[str]]:
    """Each field that any of them has, with the values of all."""
    fields = {name: [each[name] for each in records] for name in (records[0] if records else {})}
    return {name: cells for name, cells in fields.items() if set(cells) != {MISSING}}


def _hardware(plan: Plan) -> str:
    return f"{plan.gpus} x {plan.gpu.name}" if plan.gpus else "the CPU"


def _setting(plan: Plan) -> list[RenderableType]:
    card = plan.gpu
    return [
        Text(f"\n{plan.model} ({plan.parameters / 1e9:.3g}B parameters) in a study on {_hardware(plan)}", "bold"),
        Text(
            f"{card.memory_gib:.1f} GiB and {card.bandwidth_gb_s:,.0f} GB/s each; a context of {plan.context:,} tokens"
        ),
        Text(f"Workload {plan.workload}; limits {plan.limits or 'none'}"),
        *([Text("\nThe baseline, as understood", "bold")] if plan.baseline else []),
        *(Text(f"  {name}: {value}") for name, value in (plan.baseline.facts() if plan.baseline else {}).items()),
    ]


def _candidates(plan: Plan) -> list[RenderableType]:
    def line(number: int, entry: Entry) -> Text:
        moved = {name: value for name, value in entry.knobs.items() if default.knobs.get(name) != value}
        same = entry.engine == default.engine
        label = (pairs(moved) or "the default") if same else f"{entry.engine} {pairs(entry.flags)}"
        reason = "" if entry.reason == "fits" else f": {entry.reason}"
        return Text(f"{number}. {label}{' (tried first)' * entry.tried_first}{reason}")

    def row(number: int, entry: Entry) -> list[object]:
        other = entry.activations_gib + entry.graphs_gib + entry.runtime_gib
        memory = [f"{gib:.1f}" for gib in (entry.weights_gib, other, entry.kv_cache_gib)]
        ceilings = entry.max_decode_tok_per_s, entry.max_prefill_tok_per_s, entry.max_interconnect_tok_per_s
        speeds = list(map(figure, (*ceilings, entry.expected_tok_per_s))) if entry.fits else []
        size = f"{entry.replicas}x{entry.gpus_per_replica}"
        return [number, "yes" if entry.fits else "NO", size, *memory, f"{entry.kv_cache_tokens:,}", *speeds]

    default, entries = plan.default, list(enumerate(plan.candidates, 1))
    header = ["#", "Fits", "GPUs", "Weights", "Other", "KV", "KV tokens", "Decode", "Prefill", "Link", "Total"]
    lines = [line(*entry) for entry in entries]
    if plan.task != "generate":  # It has no decode, and its cache limits nothing.
        return [Text(f"\nCandidates. The weights take {default.weights_gib:.2f} GiB of each GPU.", "bold"), *lines]
    return [
        Text("\nCandidates, the most promising first", "bold"),
        *lines,
        "",
        table(header, (row(*entry) for entry in entries)),
        Text(
            "\nAll figures are estimates. GPUs is replicas x size, and memory is GiB for each GPU. "
            "Decode (one stream), Prefill and Link are the ceilings in tokens/s that memory bandwidth, compute and "
            "the interconnect set. Total is the output tokens/s expected of all replicas under a steady load."
        ),
        Text(
            f"\nThe default: {default.reason}. GiB for each GPU: weights {default.weights_gib:.1f}, activations "
            f"{default.activations_gib:.1f}, graphs {default.graphs_gib:.1f}, runtime {default.runtime_gib:.1f}, "
            f"KV cache {default.kv_cache_gib:.1f}."
        ),
    ]


def comparison_parts(found: Comparison) -> list[RenderableType]:
    def column(cost: Cost) -> dict[str, str]:
        fleet = cost.fleet
        return {
            "Card": cost.gpu,
            "Checkpoint": cost.checkpoint,
            "Precision": "lowered by the study" if cost.lossy else MISSING,
            "A replica": counted(cost.gpus_per_replica, "GPU") if cost.gpus_per_replica else MISSING,
            "Output tokens/s for each GPU": figure(cost.output_tok_per_s_per_gpu),
            "Requests/s for each GPU": figure(cost.requests_per_s_per_gpu),
            "Price of a GPU-hour": money(cost.gpu_price),
            "Cost per million tokens": figure(cost.cost_per_million_tokens),
            f"For {found.demand or 0:g} requests/s": layout(fleet.replicas, fleet.gpus) if fleet else MISSING,
            "Their price an hour": money(fleet.price_per_hour if fleet else None),
        }

    rows = [[name, *cells] for name, cells in _filled(list(map(column, found.costs))).items()]
    costs: list[RenderableType] = ["", table(["", *(each.study for each in found.costs)], rows)] if rows else []
    return [
        Text(f"{found.verdict}: {found.reason}"),
        *(Text(f"Changed: {change}") for change in found.what_changed),
        *costs,
    ]
