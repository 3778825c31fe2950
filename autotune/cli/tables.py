"""A plan, a dry run and a comparison, laid out for the terminal."""

from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from autotune.cli.output import print_json, print_parts
from autotune.jobs.fleet import PlannedFleet
from autotune.jobs.planned import Advice, PlannedLaunch
from autotune.jobs.understood import Understood
from autotune.records import CHECKPOINT
from autotune.report.fleet import money
from autotune.report.summary import table
from autotune.report.words import MISSING, by_field, counted, figure, layout, pairs, statistic_name
from autotune.spec.limits import Statistic, format_seconds

if TYPE_CHECKING:  # These import the whole study, which a plan need not wait for.
    from autotune.jobs.compare import Comparison, Cost
    from autotune.jobs.dry_run import DryRun


def plan_parts(plan: Advice) -> list[RenderableType]:
    return [*_advice(plan), *_fleet(plan), *_setting(plan), *_candidates(plan), "", *map(Text, plan.notes)]


def _advice(plan: Advice) -> list[RenderableType]:
    if not (advice := plan.recommendation):
        if plan.cannot_serve:
            return [Text("No card is expected to serve this within the limits.", "bold red")]
        return [Text(f"Nothing fits on {_hardware(plan)}. Try more GPUs, or a quantized checkpoint.", "bold red")]
    choice = advice.choice
    if plan.fleet:
        best = plan.fleet[0]
        what = f"{best.gpus:,} x {best.gpu}, as " if best.gpus else ""
        what += f"{layout(best.replicas, best.gpus)}, for {plan.demand:g} requests/s"
        what += f" even with {plan.spare} of them down" if plan.spare else ""
        what += f". That costs {money(best.price_per_hour)} an hour" if best.price_per_hour else ""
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


def _fleet(plan: Advice) -> list[RenderableType]:
    def row(each: PlannedFleet) -> dict[str, str]:
        latencies = {statistic_name(Statistic.parse(name)): ms for name, ms in each.latencies_ms.items()}
        return {
            "Card": each.gpu,
            "GPUs": f"{each.gpus:,}" if each.gpus else MISSING,
            "Likely range": " to ".join(f"{count * max(each.gpus_per_replica, 1):,}" for count in each.likely_replicas),
            "Layout": layout(each.replicas, each.gpus) + ", lossy" * each.lossy,
            "Engine": each.engine if len(plan.space) > 1 else MISSING,
            "Checkpoint": str(each.knobs.get(CHECKPOINT) or MISSING),
            "Price per hour": money(each.price_per_hour),
            **{f"{name}, ms": figure(ms) for name, ms in latencies.items()},
            "Requests/s with all replicas up": figure(each.max_requests_per_s),
            "GPUs if quantized": f"{each.gpus_if_quantized:,}" if each.gpus_if_quantized else MISSING,
        }

    columns = by_field(map(row, plan.fleet or []))
    parts: list[RenderableType] = ["", table(list(columns), zip(*columns.values(), strict=True))]
    lost = f"{counted(plan.spare, 'replica')} lost" if plan.spare else "no replica to spare (--spare adds some)"
    parts.append(Text(f"Latencies are at the demand, with {plan.arrivals} arrivals and {lost}. {plan.fleet_accuracy}"))
    refusals = [Text(f"{card} cannot serve it: {reason}.") for card, reason in plan.cannot_serve.items()]
    return [*(parts if columns else []), *refusals]


def _hardware(plan: Advice) -> str:
    return f"{plan.gpus} x {plan.gpu.name}" if plan.gpus else "the CPU"


def _setting(plan: Advice) -> list[RenderableType]:
    card = plan.gpu
    return [
        Text(f"\n{plan.model} ({plan.parameters / 1e9:.3g}B parameters) in a study on {_hardware(plan)}", "bold"),
        Text(
            f"{card.memory_gib:.1f} GiB and {card.bandwidth_gb_s:,.0f} GB/s each; a context of {plan.context:,} tokens"
        ),
        Text(f"Workload {plan.workload}; limits {plan.limits or 'none'}"),
        *_baseline(plan.baseline),
    ]


def _baseline(baseline: Understood | None) -> list[RenderableType]:
    facts = [Text(f"  {name}: {value}") for name, value in (baseline.facts() if baseline else {}).items()]
    return [Text("\nThe baseline, as understood", "bold"), *facts] if facts else []


def _changes(entry: PlannedLaunch, default: PlannedLaunch) -> str:
    if entry.engine != default.engine:
        return f"{entry.engine} {pairs(entry.flags)}"
    return pairs({name: value for name, value in entry.knobs.items() if default.knobs.get(name) != value})


def _candidates(plan: Advice) -> list[RenderableType]:
    def line(number: int, entry: PlannedLaunch) -> Text:
        reason = "" if entry.reason == "fits" else f": {entry.reason}"
        label = _changes(entry, default) or "the default"
        return Text(f"{number}. {label}{' (tried first)' * entry.tried_first}{reason}")

    def row(number: int, entry: PlannedLaunch) -> list[object]:
        other = entry.activations_gib + entry.graphs_gib + entry.runtime_gib
        memory = [f"{gib:.1f}" for gib in (entry.weights_gib, other, entry.kv_cache_gib)]
        ceilings = entry.max_decode_tok_per_s, entry.max_prefill_tok_per_s, entry.max_interconnect_tok_per_s
        speeds = list(map(figure, (*ceilings, entry.expected_tok_per_s))) if entry.fits else []
        speeds += [str(entry.gpus_for_demand or MISSING)] * bool(plan.fleet and entry.fits)
        size = f"{entry.replicas}x{entry.gpus_per_replica}"
        return [number, "yes" if entry.fits else "NO", size, *memory, f"{entry.kv_cache_tokens:,}", *speeds]

    default, entries = plan.default, list(enumerate(plan.candidates, 1))
    header = ["#", "Fits", "GPUs", "Weights", "Other", "KV", "KV tokens", "Decode", "Prefill", "Link", "Total"]
    header += [f"GPUs for {plan.demand:g}/s"] if plan.fleet else []
    lines = [line(*entry) for entry in entries]
    if plan.task != "generate":  # It has no decode, and its cache limits nothing.
        return [Text(f"\nCandidates. The weights take {default.weights_gib:.2f} GiB of each GPU.", "bold"), *lines]
    return [
        Text("\nCandidates, the most promising first", "bold"),
        *lines,
        "",
        table(header, (row(*entry) for entry in entries)),
        Text(
            "\nAll figures are estimates. 2x1 means 2 replicas of 1 GPU each. Memory is in GiB for each GPU. "
            "Decode (one stream), Prefill and Link are the ceilings in tokens/s that memory bandwidth, compute and "
            "the interconnect set. Total is the output tokens/s expected of all replicas within the limits."
        ),
        Text(
            f"\nThe default: {default.reason}. GiB for each GPU: weights {default.weights_gib:.1f}, activations "
            f"{default.activations_gib:.1f}, graphs {default.graphs_gib:.1f}, runtime {default.runtime_gib:.1f}, "
            f"KV cache {default.kv_cache_gib:.1f}."
        ),
    ]


def print_dry_run(found: "DryRun | dict[str, DryRun]", json: bool) -> None:
    """Prints the dry run of one study, or of each job of a nightly file."""
    if json:
        print_json({"jobs": found} if isinstance(found, dict) else found)
        return
    for each in found.values() if isinstance(found, dict) else [found]:
        print_parts(*_dry_run(each), "")
    print_parts("This was a dry run: nothing was launched.")


def _dry_run(run: "DryRun") -> list[RenderableType]:
    baseline, *rivals = run.trials
    engines = ", ".join(f"{name} {version}" for name, version in run.engines.items())
    limits = run.limits or ("derived from the baseline" if run.objective in ("goodput", "energy") else "none")
    needed, budget = format_seconds(60 * round(run.expected_s / 60)), format_seconds(run.budget_s)
    ending = f"The study goes on while it finds gains, for at most {budget}."
    if run.expected_s > run.budget_s:
        ending = f"A budget of {budget} may end the study before it has an answer. Raise it to {needed}."
    return [
        Text(f"Would {'resume' if run.resumes else 'start'} the study of {run.model} in {run.study}.", "bold"),
        Text(f"Hardware: {f'{run.gpus} x {run.gpu}' if run.gpus else 'the CPU'}, with {engines}."),
        Text(f"Workload: {run.workload}." + (f" Context: {run.context:,} tokens." if run.context else "")),
        Text(f"Objective: {run.objective}. Limits: {limits}."),
        *_baseline(run.baseline),
        Text("\nThe first trials. Later ones depend on their results", "bold"),
        Text(f"0. the baseline: {baseline.engine} with {pairs(baseline.flags) or 'its defaults'}"),
        *(Text(f"{number}. {_changes(entry, baseline)}") for number, entry in enumerate(rivals, 1)),
        *(Text(f"Searched on {name}: {', '.join(knobs) or 'nothing'}.") for name, knobs in run.space.items()),
        Text(f"\nTime: roughly {needed} for these trials and the relaunches, once the model is downloaded. {ending}"),
        *map(Text, run.notes),
    ]


def comparison_parts(found: "Comparison") -> list[RenderableType]:
    def column(cost: "Cost") -> dict[str, str]:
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
            "Their price per hour": money(fleet.price_per_hour if fleet else None),
        }

    rows = [[name, *cells] for name, cells in by_field(map(column, found.costs)).items()]
    costs: list[RenderableType] = ["", table(["", *(each.study for each in found.costs)], rows)] if rows else []
    return [
        Text(f"{found.verdict}: {found.reason}"),
        *(Text(f"Changed: {change}") for change in found.what_changed),
        *costs,
    ]
