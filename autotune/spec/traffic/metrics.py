"""What an engine's /metrics say of the requests that it has served."""

import math
import os
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from autotune.errors import AutotuneError, InputError
from autotune.records import Histogram, Served
from autotune.spec.address import metrics_of, without_secrets
from autotune.spec.traffic.values import MAX_TOKENS
from autotune.web import MAX_ANSWER_BYTES, call

RATE_WINDOW_S = 5.0
TIMEOUT_S = 10.0
_FEW_REQUESTS = 100
_LINES_BEFORE_METRICS = 30
# Ray Serve and some collectors write vllm:x as ray_vllm_x or vllm_x.
_ENGINE = re.compile(r"(?:ray_)?(vllm|sglang|lmdeploy)[:_]")
_METRIC_LINE = re.compile(rf"# (HELP|TYPE) \w+[:_]\w+ |({_ENGINE.pattern}|python_gc_|process_)\w+({{.*}})? \S+( \d+)?$")
_STARTED = "process_start_time_seconds"


@dataclass(frozen=True)
class _Names:
    inputs: str
    outputs: str
    # Of requests, for a release that has no histograms but the counters of tokens.
    finished: str
    # Each way to the prefix hit rate, the best first: the counters of hits and what they are of; or a gauge.
    hits: tuple[tuple[tuple[str, ...], str | None], ...]
    # What it counts but lengths do not show.
    unseen: dict[str, str]


_ENGINES = {
    "vllm": _Names(
        "request_prompt_tokens",
        "request_generation_tokens",
        "request_success_total",
        (
            (("prefix_cache_hits_total", "external_prefix_cache_hits_total"), "prefix_cache_queries_total"),
            (("gpu_prefix_cache_hits_total",), "gpu_prefix_cache_queries_total"),
            (("gpu_prefix_cache_hit_rate",), None),
        ),
        {"mm_cache_queries_total": "images or other media", "lora_requests_info": "LoRA adapters"},
    ),
    "sglang": _Names(
        "prompt_tokens_histogram",
        "generation_tokens_histogram",
        "num_requests_total",
        ((("cached_tokens_total",), "prompt_tokens_total"), (("cached_tokens_total",), "prompt_tokens_histogram_sum")),
        {"num_so_requests_total": "structured outputs", "lora_pool_slots_used": "LoRA adapters"},
    ),
    "lmdeploy": _Names(
        "request_prompt_tokens",
        "request_generation_tokens",
        "request_success_total",
        ((("cached_tokens_total",), "request_prompt_tokens_sum"), (("prefix_cache_hit_rate",), None)),
        {},
    ),
}


def is_scrape(file: IO[str], path: Path) -> bool:
    lines = file.read(2**16).lstrip().splitlines()[:_LINES_BEFORE_METRICS]
    file.seek(0)
    is_table = {suffix.lower() for suffix in path.suffixes} & {".csv", ".tsv"}
    return not is_table and any(_METRIC_LINE.match(line.strip()) for line in lines)


def served_in_file(file: IO[str], path: Path) -> Served:
    """Its rate is only told, since it rests on the file's date, which a copy changes."""
    text = file.read(MAX_ANSWER_BYTES + 1)
    if len(text) > MAX_ANSWER_BYTES:
        raise InputError("It is over the limit of 64 MiB for a scrape. Save one engine's /metrics.")
    scrape = _Scrape(text)
    served, rate = scrape.served(), scrape.rate_until(path.stat().st_mtime)
    about = "The scrape does not show the rate of requests."
    if rate:
        about = f"If the file's date is that of the scrape, {rate:.3g} requests/s came since the server started."
    return replace(served, notes=[*served.notes, about])


def served_at(url: str) -> Served:
    try:
        scrape, read_at = _Scrape(_fetch(url)), time.monotonic()
        served = scrape.served()
        rate, when = scrape.rate_until(time.time()), "since the server started"
        if rate is None:
            time.sleep(RATE_WINDOW_S)
            earlier, served = served, _Scrape(_fetch(url)).served()
            rate = max(served.requests - earlier.requests, 0) / (time.monotonic() - read_at)
            when = f"in the {RATE_WINDOW_S:g} s between two readings"
    except InputError as error:
        shown = without_secrets(url)
        raise InputError(str(error) if shown in str(error) else f"{shown}: {error}") from None
    about = f"{rate:.3g} requests/s came {when}." if rate else f"No request ended {when}, so there is no rate."
    return replace(served, rate=rate or None, notes=[*served.notes, about])


def _fetch(url: str) -> str:
    status, text = call(metrics_of(url), os.environ.get("AUTOTUNE_API_KEY"), timeout_s=TIMEOUT_S)
    shown = without_secrets(url)
    if not status:
        raise AutotuneError(f"{shown} does not answer: {text}. Check the address, and that the server is up.")
    if status in (401, 403):
        raise AutotuneError(f"{shown} wants an API key (HTTP {status}). Put it in AUTOTUNE_API_KEY.")
    if status != 200:
        raise AutotuneError(
            f"{shown} has no metrics (HTTP {status}). Give the address of an engine's /metrics; SGLang serves them "
            "with --enable-metrics. A file of requests must be downloaded first."
        )
    return text


class _Scrape:
    """One engine's samples, summed over its ranks and other labels."""

    def __init__(self, text: str) -> None:
        lines = [line for line in map(str.strip, text.split("\n")) if _ENGINE.match(line) or line.startswith(_STARTED)]
        engines = {found[1] for line in lines if (found := _ENGINE.match(line))}
        if len(engines) != 1:
            raise InputError(
                f"It has the metrics of {' and '.join(sorted(engines)) or 'no engine'}. Give those of one of vLLM, "
                "SGLang (started with --enable-metrics) or LMDeploy."
            )
        (self._engine,) = engines
        self._names, self._lines = _ENGINES[self._engine], defaultdict(list)
        for line in lines:
            self._lines[re.split(r"[{\s]", _ENGINE.sub("", line, 1), maxsplit=1)[0]].append(line)
        self._models: set[str] = set()

    def served(self) -> Served:
        names = self._names
        requests = self._sum(f"{names.inputs}_count") or self._sum(names.finished)
        if requests < 1:
            raise InputError("The server has finished no request yet, or counts none. Read it after real traffic.")
        inputs = self._histogram(names.inputs, "prompt_tokens_total", requests)
        outputs = self._histogram(names.outputs, "generation_tokens_total", requests)
        if inputs.mean < 1:
            raise InputError("It does not count the tokens of prompts. Give the whole of the engine's /metrics.")
        notes = []
        if not inputs.edges:
            notes.append("The server has no histograms of lengths, so every request has the mean lengths.")
        if requests < _FEW_REQUESTS:
            notes.append(f"{requests:,.0f} requests are few, so they may not stand for your traffic.")
        if len(self._models) > 1:
            notes.append(f"The requests to {len(self._models)} models are counted together.")
        if unseen := [what for name, what in names.unseen.items() if self._sum(name, strict=False)]:
            notes.append(f"Left out: the server also has {' and '.join(unseen)}. A file of requests keeps those.")
        if (hit_rate := self._hit_rate()) is None:
            notes.append("The server reports no use of a prefix cache, so the prompts share nothing.")
        return Served(self._engine, round(requests), inputs, outputs, hit_rate or 0, notes=notes)

    def rate_until(self, now: float) -> float | None:
        """The mean requests/s since the counting began; None unless the scrape tells when that was."""
        begun = self._values(f"{self._names.inputs}_created", strict=False) or self._values(_STARTED, strict=False)
        requests = self._sum(f"{self._names.inputs}_count") or self._sum(self._names.finished)
        return requests / (now - min(begun)) if begun and 0 < min(begun) < now else None

    def _histogram(self, name: str, counter: str, requests: float) -> Histogram:
        counted = self._sum(f"{name}_count")
        mean = (self._sum(f"{name}_sum") if counted else self._sum(counter)) / (counted or requests)
        if mean > MAX_TOKENS or (counted and f"{name}_sum" not in self._lines):
            raise InputError(f"{name}_sum is missing or too large. Give the whole of the engine's /metrics.")
        below: dict[float, float] = defaultdict(float)
        for labels, value in self._samples(f"{name}_bucket").items() if counted else ():
            if re.fullmatch(r"\d{1,7}(\.\d+)?(e\+?0?[0-6])?", edge := dict(labels).get("le", "")):
                below[float(edge)] += value
        return Histogram(mean, sorted(below), [min(below[edge] / counted, 1) for edge in sorted(below)])

    def _hit_rate(self) -> float | None:
        for hits, of in self._names.hits:
            values = [value for name in hits for value in self._values(name, strict=False)]
            if values and (whole := self._sum(of, strict=False) if of else len(values)):
                return min(sum(values) / whole, 1)
        return None

    def _sum(self, name: str, strict: bool = True) -> float:
        return sum(self._values(name, strict))

    def _values(self, name: str, strict: bool = True) -> list[float]:
        return list(self._samples(name, strict).values())

    def _samples(self, name: str, strict: bool = True) -> dict[frozenset[tuple[str, str]], float]:
        """Of a series that comes twice, the later counts. Unless `strict`, a value such as NaN is passed over."""
        from prometheus_client.parser import text_string_to_metric_families

        samples = {}
        for line in self._lines.get(name, ()):
            try:
                (sample,) = (each for family in text_string_to_metric_families(line) for each in family.samples)
                is_count = math.isfinite(sample.value) and sample.value >= 0
            except (ValueError, IndexError, OverflowError):
                is_count = False
            if is_count:
                samples[frozenset(sample.labels.items())] = float(sample.value)
                self._models.update(filter(None, [sample.labels.get("model_name")]))
            elif strict:
                value = line.rpartition("}")[2].split()[-1:]
                raise InputError(f"{name} is {''.join(value)[:40]!r}, which is no count. Read the metrics again.")
        return samples
