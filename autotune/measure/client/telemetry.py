"""Samples the GPUs, the host and the engine's own metrics while a probe runs."""

import math
import statistics
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from autotune.engines import ENGINES
from autotune.engines.base import Engine
from autotune.measure.client.endpoint import Endpoint
from autotune.records import Telemetry
from autotune.sizing.hardware import Reading, read_gpus
from autotune.web import call

_EVERY_S = 1.0
# NVML gives power and use as their means over the last second, so an earlier reading holds the idle time before.
_LAG_S = 1.0
POWER_WINDOW_S = _LAG_S + 2 * _EVERY_S
_COUNTERS = ("preemptions", "prefix_hit_tokens", "prompt_tokens", "generated_tokens", "draft_tokens", "accepted_tokens")
# An engine has one of these for each rank, and they do not add up.
_ACROSS_RANKS: dict[str, Callable[[list[float]], float]] = {
    "kv_use": max,
    "acceptance": statistics.fmean,
    "tokens_per_step": statistics.fmean,
}


def scrape(url: str, engine: Engine, api_key: str | None = None) -> dict[str, float]:
    """The engine's gauges and counters, under the names of `Telemetry`'s fields."""
    status, text = call(f"{url}/metrics", api_key, timeout_s=2)
    fields = {name: field for field, names in engine.metrics.items() for name in names}
    # Parsing every histogram would take milliseconds from the client.
    lines = [line for line in text.splitlines() if line.startswith(tuple(fields))] if status == 200 else []
    found: dict[str, list[float]] = {}
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.name in fields and math.isfinite(sample.value):
                    found.setdefault(fields[sample.name], []).append(sample.value)
    except ValueError:
        return {}
    if not any(found.get("tokens_per_step", ())):  # These gauges stand at 0 until a step has speculated.
        found = {field: values for field, values in found.items() if field not in ("acceptance", "tokens_per_step")}
    return {field: _ACROSS_RANKS.get(field, sum)(values) for field, values in found.items()}


@dataclass(frozen=True)
class _Moment:
    at: float
    gpus: list[Reading]
    metrics: dict[str, float]
    host_busy: float


class Monitor:
    def __init__(
        self, endpoint: Endpoint, gpus: Sequence[int | str] = (), own_pids: Callable[[], set[int]] = set
    ) -> None:
        self._endpoint, self._gpus, self._own_pids = endpoint, gpus, own_pids
        self._moments: list[_Moment] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        self._look()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._look()

    def over(self, opened: float, closed: float, counted_from: float = 0) -> Telemetry:
        """Gauges are averaged inside the window, and a very short one has no power. Counters run to the probe's end."""
        inside = [moment for moment in self._moments if opened <= moment.at <= closed] or self._moments[1:-1]
        settled = [moment for moment in inside if opened + _LAG_S <= moment.at <= closed]
        inside = settled or inside
        readings = [reading for moment in inside for reading in moment.gpus]
        lag_s = ENGINES[self._endpoint.engine].gauge_lag_s  # Until then, its gauges may show the load before this one.
        gauges = [moment.metrics for moment in inside if moment.at >= self._moments[0].at + lag_s]
        first = next((each for each in self._moments[:-1] if each.at >= counted_from), self._moments[0]).metrics
        last = self._moments[-1].metrics
        counted = {name: last[name] - first.get(name, 0) for name in _COUNTERS if name in last}
        power_w = _mean(reading.power_w for reading in readings) if settled else None
        # In a container NVML reports the host's ids, and then ours cannot be told from a stranger's.
        pids, ours = {pid for reading in readings for pid in reading.pids}, self._own_pids()
        acceptance, tokens_per_step = _speculated(counted, inside)
        return Telemetry(
            gpu_busy=_mean(reading.busy for reading in readings),
            memory_busy=_mean(reading.memory_busy for reading in readings),
            memory_used_gib=_mean(reading.used_gib for reading in readings),
            power_w=power_w and power_w * len(self._gpus),
            clock_share=_mean(reading.clock_share for reading in readings),
            throttled=sorted({reason for reading in readings for reason in reading.throttled}),
            other_processes=len(pids - ours) if pids & ours else 0,
            host_busy=_mean(moment.host_busy for moment in inside),
            running=_mean(each.get("running") for each in gauges),
            waiting=_mean(each.get("waiting") for each in gauges),
            kv_use=_mean(each.get("kv_use") for each in gauges),
            acceptance=acceptance,
            tokens_per_step=tokens_per_step,
            **counted,
        )

    def _sample(self) -> None:
        psutil.cpu_percent()  # The first call in a thread only starts its count.
        pause = _EVERY_S / 8  # A short probe should have a sample too.
        while not self._stop.wait(pause):
            self._look()
            pause = min(2 * pause, _EVERY_S)

    def _look(self) -> None:
        endpoint = self._endpoint
        metrics = scrape(endpoint.url, ENGINES[endpoint.engine], endpoint.api_key)
        self._moments.append(_Moment(monotonic(), read_gpus(self._gpus), metrics, psutil.cpu_percent() / 100))


def _speculated(counted: dict[str, float], moments: list[_Moment]) -> tuple[float | None, float | None]:
    """The acceptance and the tokens per step, from counters where the engine has them, else from its gauges."""
    if not counted.get("draft_tokens"):
        acceptance = _mean(moment.metrics.get("acceptance") for moment in moments)
        return acceptance, _mean(moment.metrics.get("tokens_per_step") for moment in moments)
    drafted, accepted, generated = (counted.get(f"{kind}_tokens", 0) for kind in ("draft", "accepted", "generated"))
    # Every step gives one token of its own. This counts the steps for which n-grams found no draft, too.
    steps = generated - accepted
    return accepted / drafted, generated / steps if steps > 0 else None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
