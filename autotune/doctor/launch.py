"""What a launch's flags say about whether it starts and how fast it runs."""

import re
from collections.abc import Iterator
from dataclasses import replace

from autotune.doctor.case import Case
from autotune.doctor.log import starvation_remedy
from autotune.engines.base import number
from autotune.records import Finding, Knobs, Memory
from autotune.sizing.memory import indivisible, sequence_gib
from autotune.sizing.roofline import PARTS
from autotune.spec.command import knobs_to_argv

_SMALL_GRAPHS = 64  # An ordinary load passes this many running requests.
_USUAL_GRAPHS = 128
_SMALL_BATCH = 8
_MANY_CHUNKS = 8
# Other requests' answers visibly stall behind a prompt that takes so long, in steps that each take so long.
_LONG_PROMPT_S, _LONG_STEP_S = 1, 0.1
_USUAL_PREFILL_TOK_PER_S = 15_000
_FULL_FRACTION = 0.98
_NOTABLE_GIB = 0.1
_NOTABLE_SHARE = 0.05


def start_findings(case: Case) -> Iterator[Finding]:
    """Why it would not start. What rests on an estimate of memory is only suspected."""
    model, shape, memory = case.setting.model, case.shape, case.fit.memory
    if reason := case.fit.ruled_out:
        evidence, more = f"It will not start: {reason}.", f"use more GPUs with {case.flag('tp')}"
        likely = f"It is unlikely to start: {reason}."
        if shape.gpus > (case.gpus or shape.gpus) or reason == indivisible(model, shape):
            yield Finding("bad_parallelism", evidence, f"Choose another {case.flag('tp')}; `autotune plan` lists them.")
        elif reason == case.engine.objection(case.assumed | case.knobs, case.setting):
            cause = "unsupported_dtype" if re.search("float16|fp8|quantized", reason) else "bad_flag"
            yield Finding(cause, evidence, "Change that, or see what `autotune plan` suggests.")
        elif memory.weights_gib > memory.total_gib:
            yield Finding("out_of_memory", likely, f"Take a quantized checkpoint, or {more}.", basis="suspected")
        else:
            smaller = f"lower --{case.engine.context_flag}" if memory.kv_cache_gib > 0 else "quantize the weights"
            remedy = f"Raise {case.flag('memory')}, {smaller}, or {more}."
            yield Finding("kv_too_small", likely, remedy, basis="suspected")
    stretched = any(name.startswith(("rope", "hf-overrides", "json-model-override")) for name in case.knobs)
    if model.known and model.max_context and shape.context > model.max_context and not stretched:
        yield Finding(
            "context_too_long",
            f"--{case.engine.context_flag} is {shape.context:,}, and the model's config allows {model.max_context:,}.",
            "Lower it. An engine either refuses to start or answers badly beyond that length.",
            "warning",
        )


def flag_findings(case: Case, is_slow: bool) -> Iterator[Finding]:
    """`is_slow` means that the observed speed is far under the expected one."""
    if case.setting.card.is_cpu:
        yield from _batch(case)
        return
    starved = list(_starved(case, is_slow))
    found = [each for check in (_graphs, _kernels, _split, _batch, _prefill, _cache) for each in check(case)]
    # More load, or larger steps, would starve them further.
    harmful = ("too_little_load", "prefill_chunk_too_small") if starved else ()
    yield from starved + [each for each in found if each.cause not in harmful]


def memory_table(case: Case) -> dict[str, Memory]:
    """Where one GPU's memory goes, with and without eager mode; at two batch caps if one was named."""
    cases = [case, *([_other_batch(case)] if case.names("batch") else [])]
    modes = [mode for each in cases for mode in (each, each.other_mode()) if mode]
    return {
        f"batch {mode.shape.batch}, {'graphs' if mode.shape.graph_batch else 'eager'}": mode.fit.memory
        for mode in modes
    }


def _other_batch(case: Case) -> Case:
    default = case.without(case.engine.roles["batch"])
    return default if default.shape.batch != case.shape.batch else case.changed("batch", case.shape.batch // 4 or 4)


def _typed(knobs: Knobs, *names: str) -> str:
    return " ".join(knobs_to_argv({name: knobs[name] for name in names}))


def _graphs(case: Case) -> Iterator[Finding]:
    shape, knobs = case.shape, case.knobs
    eager = case.eager_knobs() or [
        name
        for name, value in knobs.items()
        if re.search(r"^optimization-level 0$|cudagraph_mode\W+none", f"{name} {value}", re.IGNORECASE)
    ]
    if eager:
        gain = case.without(*eager).expected_tok_per_s / case.expected_tok_per_s if case.sized else 1
        cost = f" With them one request would be about {gain:.1f} times as fast." if gain > 1 + _NOTABLE_SHARE else ""
        yield Finding(
            "eager_mode",
            f"{_typed(knobs, *eager)} turns CUDA graphs off, so the host launches every kernel of every token.{cost}",
            f"Remove --{eager[0]}, unless the graphs crash or their memory is needed.",
            "warning",
        )
        return
    if "graph_batch" not in case.engine.roles:
        return
    running = min(case.concurrency or shape.batch * shape.dp, shape.batch * shape.dp) // shape.dp
    named = shape.graph_batch != replace(case, knobs={}).shape.graph_batch or case.names("graph_batch")
    likely = case.concurrency or (named and case.names("batch")) or shape.graph_batch < _SMALL_GRAPHS
    if running > shape.graph_batch and likely:
        yield Finding(
            "batch_exceeds_graphs",
            f"Up to {running:,} requests may run at once, and CUDA graphs cover batches up to {shape.graph_batch}.",
            f"Larger batches run without graphs, and much slower. Raise {case.flag('graph_batch')}, or lower "
            f"{case.flag('batch')}.",
            "warning" if case.concurrency or shape.graph_batch < _USUAL_GRAPHS else "note",
            "suspected",
        )


def _kernels(case: Case) -> Iterator[Finding]:
    method = case.knobs.get(case.engine.roles.get("quantization", ""))
    picks_since = case.engine.picks_marlin_since  # Marlin needs capability 8.0.
    mended = case.version_known and picks_since and case.setting.since(picks_since)
    if method in ("awq", "gptq") and case.setting.card.capability >= 8 and not mended:
        yield Finding(
            "slow_quantization_kernel",
            f"{case.flag('quantization')} {method} forces the plain kernels in releases that would choose Marlin.",
            f"Remove {case.flag('quantization')}: the checkpoint names its own method.",
            "warning",
            "suspected",
        )


def _split(case: Case) -> Iterator[Finding]:
    shape, card = case.shape, case.setting.card
    if shape.pp > 1:
        yield Finding(
            "pipeline_parallel",
            f"{shape.pp} pipeline stages take turns on each token, so one request is no faster than on one stage.",
            "A faster network will not help. Keep many requests in flight, or use tensor parallelism within a node.",
            "note",
        )
    if shape.tp == 1 or not case.names("tp"):
        return
    sizes = case.tp_sizes() if case.setting.model.known else []
    fewest = next((size for size in sizes if case.changed("tp", size).fit.spare_gib > 0), shape.tp)
    on_pcie = card.known and not card.among(shape.tp).has_nvlink
    if on_pcie or fewest <= shape.tp / 4:
        evidence = f"{case.flag('tp')} {shape.tp} makes the GPUs exchange results twice in every layer"
        evidence += ", over PCIe" if on_pcie else ""
        if case.sized:
            evidence += f": about {case.curve().shares[0][PARTS.index('interconnect')]:.0%} of a token's time"
        fewer = f"The model should fit on {fewest}: try {shape.tp // fewest} replicas with {case.flag('tp')} {fewest}."
        yield Finding(
            "interconnect",
            f"{evidence}.",
            fewer if fewest < shape.tp else "Try pipeline parallelism, or a quantized checkpoint on fewer GPUs.",
            "warning" if fewest < shape.tp and on_pcie else "note",
            "suspected",
        )


def _batch(case: Case) -> Iterator[Finding]:
    users, cap, flag = case.concurrency, case.shape.batch * case.shape.dp, case.flag("batch")
    if cap == 1 or (users and users > cap):
        evidence = f"With {flag} {cap}, {users - cap if users and users > cap else 'all other'} requests must wait."
        yield Finding("batch_cap", evidence, f"Raise {flag}.", "warning")
    elif not users and cap <= _SMALL_BATCH and case.names("batch") and not case.setting.card.is_cpu:
        evidence = f"With {flag} {cap}, any further requests must wait."
        yield Finding("batch_cap", evidence, f"Raise {flag}, if more than {cap} come at once.", "note")
    elif users and users <= cap / 4 and not case.setting.card.is_cpu:
        yield Finding(
            "too_little_load",
            f"The server could run {cap} requests at once and gets {users}, so the GPU has little to do in each step.",
            "GPU use and total speed rise with the requests in flight. Test at the load that you expect.",
            "note",
        )


def _starved(case: Case, is_slow: bool) -> Iterator[Finding]:
    """An answer gets one token in each step, and another request's long prompt fills step after step."""
    if not case.input_tokens or not (case.concurrency > 1 if case.concurrency else is_slow):
        return
    prompt_s = case.input_tokens / _USUAL_PREFILL_TOK_PER_S
    prompt_s = replace(case, concurrency=1).curve().ttft_ms[0] / 1000 if case.sized else prompt_s
    chunk = min(case.shape.token_budget, case.input_tokens)
    chunk = min(chunk, number({"cap": case.knobs.get("long-prefill-token-threshold") or None}, "cap", chunk))
    step_s = prompt_s * chunk / case.input_tokens
    if prompt_s >= _LONG_PROMPT_S and step_s >= _LONG_STEP_S:
        yield Finding(
            "prefill_starves_decode",
            f"A prompt of {case.input_tokens:,} tokens takes about {prompt_s:.2g} s, in steps of {chunk:,} tokens. "
            f"Meanwhile every other answer gets at most one token a step, or {1 / step_s:.2g} tokens/s.",
            starvation_remedy(case.engine),
            "warning",
            "suspected",
        )


def _prefill(case: Case) -> Iterator[Finding]:
    chunks = (case.input_tokens or 0) / case.shape.token_budget
    if chunks > _MANY_CHUNKS:
        yield Finding(
            "prefill_chunk_too_small",
            f"A prompt of {case.input_tokens:,} tokens takes {chunks:.0f} steps of {case.shape.token_budget:,}.",
            f"Raise {case.flag('token_budget')} for an earlier first token. It takes some KV cache, and slows the "
            "answers that are being generated.",
            "warning",
            "suspected",
        )


def _cache(case: Case) -> Iterator[Finding]:
    flag, share = case.flag("memory"), case.knobs.get(case.engine.roles["memory"])
    usual = number(case.engine.defaults(case.setting), case.engine.roles["memory"], 0.0)
    if isinstance(share, int | float) and share >= _FULL_FRACTION > usual:
        evidence = f"{flag} {share} leaves almost nothing for a peak in memory."
        yield Finding(
            "no_headroom", evidence, "Lower it, or a burst of long prompts may crash it.", "warning", "suspected"
        )
    if not case.sized or case.fit.ruled_out:
        return
    shape, memory = case.shape, case.fit.memory
    if case.concurrency:
        tokens = case.lengths.input_tokens + case.lengths.output_tokens
        needed = min(case.concurrency / shape.dp, shape.batch) * sequence_gib(case.setting.model, shape, tokens)
        evidence = f"This load needs about {needed:.1f} GiB of a KV cache of {memory.kv_cache_gib:.1f} GiB."
        if needed > memory.kv_cache_gib:
            remedy = f"Requests will queue. Raise {flag}, quantize the cache with {case.flag('kv_dtype')}, or add GPUs."
            yield Finding("kv_cache_full", evidence, remedy, "warning", "suspected")
        elif share and needed < memory.kv_cache_gib / 2:
            remedy = f"{flag} only sizes that cache. Here it changes neither GPU use nor latency, so leave it out."
            yield Finding("memory_fraction_irrelevant", evidence, remedy, "note")
    default = case.without(case.engine.roles["token_budget"]).fit
    if default.kv_cache_tokens > (1 + _NOTABLE_SHARE) * case.fit.kv_cache_tokens:
        yield Finding(
            "prefill_budget_costs_cache",
            f"{case.flag('token_budget')} {shape.token_budget} leaves about {case.fit.kv_cache_tokens:,} tokens of "
            f"KV cache, against {default.kv_cache_tokens:,} at the default.",
            "If the cache fills under your load, go back to the default.",
            "note",
            "suspected",
        )
    small, large = sorted((case, _other_batch(case)), key=lambda each: each.shape.batch)
    low, high = small.fit.memory, large.fit.memory
    lost = min(high.activations_gib - low.activations_gib, low.kv_cache_gib - high.kv_cache_gib)
    if case.names("batch") and large is case and lost > _NOTABLE_GIB:
        yield Finding(
            "batch_cap_costs_cache",
            f"From {case.flag('batch')} {small.shape.batch} to {large.shape.batch}, the engine sets aside about "
            f"{lost:.1f} GiB more for activations, and the KV cache gets that much less. The reserve is mostly idle, "
            f"so less memory shows as in use. CUDA graphs change by {high.graphs_gib - low.graphs_gib:+.1f} GiB.",
            "Set it no higher than your load needs.",
            "note",
            "suspected",
        )
