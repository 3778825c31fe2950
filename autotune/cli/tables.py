"""A plan, laid out for the terminal."""

from rich.console import RenderableType
from rich.text import Text

from autotune.jobs.plan import Entry, Plan
from autotune.report.summary import table
from autotune.report.words import figure, pairs


def plan_parts(plan: Plan) -> list[RenderableType]:
    def label(entry: Entry) -> str:
        same = entry.engine == plan.default.engine
        moved = {name: value for name, value in entry.knobs.items() if plan.default.knobs.get(name) != value}
        return (pairs(moved) or "the default") if same else f"{entry.engine} {pairs(entry.flags)}"

    def row(number: int, entry: Entry) -> list[object]:
        other = entry.activations_gib + entry.graphs_gib + entry.runtime_gib
        memory = [f"{gib:.1f}" for gib in (entry.weights_gib, other, entry.kv_cache_gib)]
        ceilings = entry.max_decode_tok_per_s, entry.max_prefill_tok_per_s, entry.max_interconnect_tok_per_s
        speeds = list(map(figure, (*ceilings, entry.expected_tok_per_s))) if entry.fits else []
        size = f"{entry.replicas}x{entry.gpus_per_replica}"
        return [number, "yes" if entry.fits else "NO", size, *memory, f"{entry.kv_cache_tokens:,}", *speeds]

    card, default = plan.gpu, plan.default
    entries = list(enumerate(plan.candidates, 1))
    header = ["#", "Fits", "GPUs", "Weights", "Other", "KV", "KV tokens", "Decode", "Prefill", "Link", "Total"]
    lines = [
        Text(f"{number}. {label(entry)}" + ("" if entry.reason == "fits" else f": {entry.reason}"))
        for number, entry in entries
    ]
    hardware = f"{plan.gpus} x {card.name}" if plan.gpus else "the CPU"
    return [
        Text(f"{plan.model} ({plan.parameters / 1e9:.3g}B parameters) on {hardware}", "bold"),
        Text(
            f"{card.memory_gib:.1f} GiB and {card.bandwidth_gb_s:,.0f} GB/s each; a context of {plan.context:,} tokens"
        ),
        Text(f"Workload {plan.workload}; limits {plan.limits or 'none'}"),
        *([Text("\nThe baseline, as understood", "bold")] if plan.baseline else []),
        *(Text(f"  {name}: {value}") for name, value in (plan.baseline.facts() if plan.baseline else {}).items()),
        Text(
            f"\nThe default: {default.reason}. GiB for each GPU: weights {default.weights_gib:.1f}, activations "
            f"{default.activations_gib:.1f}, graphs {default.graphs_gib:.1f}, runtime {default.runtime_gib:.1f}, "
            f"KV cache {default.kv_cache_gib:.1f}."
        ),
        *([Text("\nTried first, after the baseline", "bold")] if plan.first_trials else []),
        *lines[: plan.first_trials],
        *([Text("\nThe default in each parallel layout", "bold")] if lines[plan.first_trials :] else []),
        *lines[plan.first_trials :],
        "",
        table(header, (row(*entry) for entry in entries)),
        Text(
            "\nAll figures are estimates. GPUs is replicas x size, and memory is GiB for each GPU. "
            "Decode (one stream), Prefill and Link are the ceilings in tokens/s that memory bandwidth, compute and "
            "the interconnect set. Total is the output tokens/s expected of all replicas."
        ),
        *map(Text, plan.notes),
    ]
