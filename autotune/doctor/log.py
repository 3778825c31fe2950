"""What a log tells besides faults: the launch behind it, and signs of slow serving."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

from msgspec import Struct, yaml

from autotune.doctor.slow_paths import is_slow_path_flag
from autotune.engines.base import Engine, Setting
from autotune.engines.log_lines import Log, evidence
from autotune.engines.remedies import in_flags
from autotune.records import Finding, Knobs, Telemetry
from autotune.sizing.cards import guessed_card
from autotune.sizing.model import read_model
from autotune.spec.space import knob_value

_SETTINGS = re.compile(r"(?:non-default args: |args: Namespace|server_args=|backend_config=|with config: ).*")
_SETTING = re.compile(r"\b(\w+)(?:=|': )(?:'([^']*)'|(?:torch\.)?([\w.+-]+))")
_STEP = re.compile(r"^.*?(?:Running: |Decode batch.*#running-req: )(\d+).*", re.MULTILINE)
_ENOUGH_STEPS = 3
_FULL = 0.95
_MOSTLY = 0.8
_FEW_ACCEPTED = 1.3  # Tokens in a step. A step with drafts takes about that much longer.
_MORE_CACHE = "Raise {memory}, quantize the cache with {kv_dtype}, or lower {token_budget} or {batch}."
# While prompts take so many times the tokens of answers, an answer that gets fewer tokens/s than this is starving.
_PROMPTS_DOMINATE, _STARVED_TOK_PER_S = 200, 3
_SHARED_STEPS = {"vllm": ", or set --long-prefill-token-threshold", "sglang": ", and add --enable-mixed-chunk"}


class Sign(Struct, frozen=True, forbid_unknown_fields=True):
    cause: str
    # Patterns, of which any may stand anywhere in the line.
    wordings: tuple[str, ...]
    # Names the engine's flags by their roles, as in {memory}.
    remedy: str
    severity: Literal["warning", "note"] = "warning"
    # Whether it matters on the CPU too.
    on_cpu: bool = False

    def matches(self, line: str) -> bool:
        return any(re.search(wording, line) for wording in self.wordings)


SIGNS = yaml.decode((files(__package__) / "signs.yaml").read_bytes(), type=list[Sign])
# Any other warning in which the engine itself speaks of speed.
_OTHER_SIGN = Sign(
    "slow_path",
    (
        r"(?i)(degrade\w*|reduced?|bad|low|lower|sub-?optimal|harm) (the )?performance|slow ?down|(be|is|run) slower",
        r"(?i)performance (degradation|regression|loss|m\w+ be (degraded|lower|affected|sub))",
    ),
    "The engine itself warns of a slower path. Change what the line names, if you can.",
    "note",
)


@dataclass(frozen=True)
class LoggedLaunch:
    """What a log says of the command and the machine behind it."""

    model: str | None
    knobs: Knobs
    version: str | None
    driver: str | None
    on_cpu: bool


def read_launch(head: str, engine: Engine) -> LoggedLaunch:
    dump = _first(f"({_SETTINGS.pattern})", head) or ""
    # Nested settings come after the launch's own, and may repeat their names.
    said = {name.replace("_", "-"): quoted or bare for name, quoted, bare in reversed(_SETTING.findall(dump))}
    said = {name: value for name, value in said.items() if not name.endswith("config")}  # Only a class's name.
    defaults = engine.defaults(Setting(read_model({}), guessed_card("any", 1, 9.0), engine.version))
    wanted = {*defaults, *engine.roles.values(), engine.context_flag, "disable-cuda-graph", "cuda-graph-max-bs"}
    wanted |= {"enable-dp-attention", "dp-size"} if said.get("enable-dp-attention") == "True" else set()
    knobs: Knobs = {
        name: value == "True" if value in ("True", "False") else knob_value(value)
        for name, value in said.items()
        if (name in wanted or is_slow_path_flag(name, value)) and value.isprintable() and value not in ("None", "")
    }
    if "PytorchEngineConfig" in dump:
        knobs["backend"] = "pytorch"
    return LoggedLaunch(
        model=said.get("model-tag") or said.get("model-path") or said.get("model"),
        knobs=knobs,
        version=_first(r"(?:engine \(v|server version |█  version )(\d+\.\d+[\w.]*)", head),
        driver=_first(r"(?i)driver version:? +(\d{3}\.[\d.]+)", head),
        on_cpu=bool(re.search(r"CPU KV cache size|device(_config)?='?cpu|\[cpu(_worker)?\.py|platform cpu", head)),
    )


def log_findings(log: Log, engine: Engine | None, on_cpu: bool) -> Iterator[Finding]:
    shown: dict[str, Finding] = {}
    for line in log.lines:
        signs = [*SIGNS, _OTHER_SIGN] if line.level != "INFO" else SIGNS
        sign = next((sign for sign in signs if sign.matches(line.text)), None)
        if sign and sign.cause not in shown and (sign.on_cpu or not on_cpu):
            shown[sign.cause] = Finding(sign.cause, evidence(line.text), in_flags(sign.remedy, engine), sign.severity)
    yield from shown.values()
    text = log.ends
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
    if starved := [step[0] for step in steps if _is_starved(step[0], int(step[1]))]:
        seen = f"Answers all but stop while prompts are read: {evidence(starved[-1])}"
        severity: Literal["warning", "note"] = "warning" if len(starved) > len(steps) / 10 else "note"
        yield Finding("prefill_starves_decode", seen, starvation_remedy(engine), severity, "suspected")
    if steps:
        lines = "\n".join(step[0] for step in steps)
        kv_percent = _median(r"GPU KV cache usage: ([\d.]+)%", lines)
        telemetry = Telemetry(
            running=max(int(step[1]) for step in steps) if len(steps) >= _ENOUGH_STEPS else None,
            waiting=_median(r"(?:Waiting|Pending|#queue-req): (\d+)", lines),
            kv_use=_median(r"token usage: ([\d.]+)", lines) if kv_percent is None else kv_percent / 100,
            prefix_hit_tokens=_median(r"Prefix cache hit rate: (?:GPU: )?([\d.]+)%", steps[-1][0]),
            prompt_tokens=100,
            tokens_per_step=_median(r"(?:acceptance length|, accept len): ([\d.]+)", text),
        )
        yield from load_findings(telemetry, engine)


def load_findings(telemetry: Telemetry, engine: Engine | None = None) -> Iterator[Finding]:
    """What an engine's own counts say, whether they come from its log or from its metrics."""
    running, waiting, kv_use = telemetry.running, telemetry.waiting or 0, telemetry.kv_use
    if waiting and kv_use is not None and kv_use >= _FULL:
        seen = f"The KV cache is {kv_use:.0%} full while {waiting:.0f} requests wait."
        yield Finding("kv_cache_full", seen, in_flags(_MORE_CACHE, engine), "warning")
    elif telemetry.preemptions:
        seen = f"Requests were preempted {telemetry.preemptions:,.0f} times for want of KV cache."
        yield Finding("kv_cache_full", seen, in_flags(_MORE_CACHE, engine), "warning")
    elif running and waiting >= running and kv_use is not None and kv_use < _MOSTLY:
        seen = f"{waiting:.0f} requests wait and {running:.0f} run, though the KV cache is only {kv_use:.0%} full."
        remedy = in_flags("Raise {batch}, or else {token_budget}.", engine)
        yield Finding("batch_cap", seen, remedy, "warning", "suspected")
    elif running == 1 and not waiting:
        remedy = "One request leaves most of a GPU idle. Send more requests at once for a higher total speed."
        yield Finding("too_little_load", "One request runs at a time, and none waits.", remedy, "note")
    if telemetry.tokens_per_step and telemetry.tokens_per_step < _FEW_ACCEPTED:
        seen = f"Speculative decoding gives only {telemetry.tokens_per_step:.2f} tokens a step: most drafts are wrong."
        remedy = "Turn it off, or use a draft model that was trained for this model and this kind of text."
        yield Finding("speculation_rejected", seen, remedy, "warning")
    if telemetry.prompt_tokens and (hits := (telemetry.prefix_hit_tokens or 0) / telemetry.prompt_tokens) > 0.5:
        yield Finding(
            "prefix_cache_inflates",
            f"{hits:.0%} of prompt tokens came from the prefix cache.",
            "That is good for real traffic. If a benchmark repeats its prompts, its figures are too high: give "
            "each run another seed.",
            "note",
            "suspected",
        )


def starvation_remedy(engine: Engine | None) -> str:
    shared = _SHARED_STEPS.get(engine.name, "") if engine else ""
    return in_flags(
        f"Lower {{token_budget}}{shared}. Answers then flow, and a long prompt takes a little longer.", engine
    )


def _is_starved(step: str, running: int) -> bool:
    prompts, answers = (_median(rf"{kind} throughput: ([\d.]+)", step) or 0 for kind in ("prompt", "generation"))
    return running > 1 and prompts > _PROMPTS_DOMINATE * answers and answers < _STARVED_TOK_PER_S * running


def _first(pattern: str, text: str) -> str | None:
    return match[1] if (match := re.search(pattern, text)) else None


def _median(pattern: str, text: str) -> float | None:
    found = [float(number) for number in re.findall(pattern, text) if re.fullmatch(r"\d+(\.\d+)?", number)]
    return statistics.median(found) if found else None
