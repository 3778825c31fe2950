"""What a log tells besides faults: the launch behind it, and signs of slow serving."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.engines.base import Engine, Setting
from autotune.engines.log_lines import evidence
from autotune.records import Finding, Knobs, Telemetry
from autotune.sizing.cards import guessed_card
from autotune.sizing.model import read_model
from autotune.spec.space import knob_value

_END = 2_000_000  # The start of a log tells the launch, and its end the present load.
_SETTINGS = re.compile(r"(?:non-default args: |args: Namespace|server_args=|backend_config=|with config: ).*")
_SETTING = re.compile(r"\b(\w+)(?:=|': )(?:'([^']*)'|(?:torch\.)?([\w.+-]+))")
_STEP = re.compile(r"^.*?(?:Running: |Decode batch.*#running-req: )(\d+).*", re.MULTILINE)
_ENOUGH_STEPS = 3
_FULL = 0.95
_MOSTLY = 0.8
_MORE_CACHE = "Raise the memory fraction, quantize the KV cache, or lower the prefill budget or the batch cap."
# pattern: (cause, remedy)
_SIGNS = {
    r"so forcing (awq|gptq)|awq quantization is not fully optimized": (
        "slow_quantization_kernel",
        "Remove --quantization, so that the engine may choose Marlin kernels.",
    ),
    r"Enforce eager set|[Cc]udagraph is disabled under eager": ("eager_mode", "Remove --enforce-eager."),
    r"is preempted by|KV cache pool is full|Decode out of memory happened|Preemptions: [1-9]": (
        "kv_cache_full",
        f"Requests are being computed twice. {_MORE_CACHE}",
    ),
    r"via NET/Socket": (
        "nccl_over_sockets",
        "NCCL uses plain TCP. If the nodes have InfiniBand or RoCE, give the container its devices and drivers.",
    ),
}


@dataclass(frozen=True)
class Launch:
    """What a log says of the command and the machine behind it."""

    model: str | None
    knobs: Knobs
    version: str | None
    driver: str | None
    on_cpu: bool


def read_launch(log: str, engine: Engine) -> Launch:
    head = re.sub(r"\x1b\[[0-9;]*m", "", log[:_END])
    dump = _first(f"({_SETTINGS.pattern})", head) or ""
    # Nested settings come after the launch's own, and may repeat their names.
    said = {name.replace("_", "-"): quoted or bare for name, quoted, bare in reversed(_SETTING.findall(dump))}
    defaults = engine.defaults(Setting(read_model({}), guessed_card("any", 1, 9.0), engine.version))
    wanted = {*defaults, *engine.roles.values(), engine.context_flag, "disable-cuda-graph", "cuda-graph-max-bs"}
    knobs: Knobs = {
        name: value == "True" if value in ("True", "False") else knob_value(value)
        for name, value in said.items()
        if name in wanted and value.isprintable() and value not in ("None", "")
    }
    if "PytorchEngineConfig" in dump:
        knobs["backend"] = "pytorch"
    return Launch(
        model=said.get("model-tag") or said.get("model-path") or said.get("model"),
        knobs=knobs,
        version=_first(r"(?:engine \(v|server version |█  version )(\d+\.\d+[\w.]*)", head),
        driver=_first(r"(?i)driver version:? +(\d{3}\.[\d.]+)", head),
        on_cpu=bool(re.search(r"CPU KV cache size|device(_config)?='?cpu|\[cpu(_worker)?\.py|platform cpu", head)),
    )


def log_findings(log: str, on_cpu: bool) -> Iterator[Finding]:
    text = log if len(log) < 2 * _END else f"{log[:_END]}\n{log[-_END:]}"
    for pattern, (cause, remedy) in _SIGNS.items():
        if (match := re.search(pattern, text)) and not (on_cpu and cause == "eager_mode"):
            line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
            yield Finding(cause, evidence(line), remedy, "warning")
    steps = [match for match in _STEP.finditer(text) if int(match[1])]
    ungraphed = [step[0] for step in steps if "cuda graph: false" in step[0].lower()]
    if len(ungraphed) > len(steps) / 10 and not on_cpu:
        yield Finding(
            "batch_exceeds_graphs",
            f"{len(ungraphed)} of {len(steps)} logged steps ran without a graph: {evidence(ungraphed[-1])}",
            "Raise the largest batch that is captured as a CUDA graph, or cap the running requests at it. With "
            "data-parallel attention, the batches of all ranks count together.",
            "warning",
        )
    if steps:
        lines = "\n".join(step[0] for step in steps)
        kv_percent = _median(r"GPU KV cache usage: ([\d.]+)%", lines)
        telemetry = Telemetry(
            running=max(int(step[1]) for step in steps) if len(steps) >= _ENOUGH_STEPS else None,
            waiting=_median(r"(?:Waiting|Pending|#queue-req): (\d+)", lines),
            kv_use=_median(r"token usage: ([\d.]+)", lines) if kv_percent is None else kv_percent / 100,
            prefix_hit_tokens=_median(r"Prefix cache hit rate: (?:GPU: )?([\d.]+)%", steps[-1][0]),
            prompt_tokens=100,
        )
        yield from load_findings(telemetry)


def load_findings(telemetry: Telemetry) -> Iterator[Finding]:
    """What an engine's own counts say, whether they come from its log or from its metrics."""
    running, waiting, kv_use = telemetry.running, telemetry.waiting or 0, telemetry.kv_use
    if waiting and kv_use is not None and kv_use >= _FULL:
        seen = f"The KV cache is {kv_use:.0%} full while {waiting:.0f} requests wait."
        yield Finding("kv_cache_full", seen, _MORE_CACHE, "warning")
    elif telemetry.preemptions:
        seen = f"Requests were preempted {telemetry.preemptions:,.0f} times for want of KV cache."
        yield Finding("kv_cache_full", seen, _MORE_CACHE, "warning")
    elif running and waiting >= running and kv_use is not None and kv_use < _MOSTLY:
        seen = f"{waiting:.0f} requests wait and {running:.0f} run, though the KV cache is only {kv_use:.0%} full."
        yield Finding("batch_cap", seen, "Raise the batch cap, or else the prefill budget.", "warning", "suspected")
    elif running == 1 and not waiting:
        remedy = "One stream leaves most of a GPU idle. Send more requests at once for a higher total speed."
        yield Finding("too_little_load", "One request runs at a time, and none waits.", remedy, "note")
    if telemetry.prompt_tokens and (hits := (telemetry.prefix_hit_tokens or 0) / telemetry.prompt_tokens) > 0.5:
        yield Finding(
            "prefix_cache_inflates",
            f"{hits:.0%} of prompt tokens came from the prefix cache.",
            "That is good for real traffic. If a benchmark repeats its prompts, its figures are too high: give "
            "each run another seed.",
            "note",
            "suspected",
        )


def _first(pattern: str, text: str) -> str | None:
    return match[1] if (match := re.search(pattern, text)) else None


def _median(pattern: str, text: str) -> float | None:
    found = [float(number) for number in re.findall(pattern, text) if re.fullmatch(r"\d+(\.\d+)?", number)]
    return statistics.median(found) if found else None
