"""What a whole study meets: a table replayed by the rules in README.md, or an outside referee."""

import asyncio
import json
import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from problems import NEAR_BEST, NOISE, TP, Problem, Truth, key, size

from autotune.bench.placement import Place
from autotune.bench.simulated import Answer, World
from autotune.engines.launch import Launch
from autotune.measure.client.stream import Sample
from autotune.measure.client.window import Run
from autotune.measure.requests.workload import Workload
from autotune.records import Knobs

COLD_S, WARM_S, PROBE_S, LIVE_CHANGE_S = 100, 70, 20, 2
BUDGET = "max-num-batched-tokens"
_OVER_THE_LIMIT = 1.05
_FAULT_SHARE = 0.1
# A rough world: this much slower in each ten minutes, on one GPU, and in a tenth of the launches.
_DRIFT, _SLOW_GPU, _SLOW_LAUNCH = 1.03, 1.1, 1.1
_LEAST_REQUESTS = 24


@dataclass(frozen=True)
class Figures:
    output_tok_per_s: float
    tpot_ms: float
    ttft_ms: float


def fill(run: Run, workload: Workload, figures: Figures | None) -> None:
    """Makes a closed loop's requests out of its figures: each user's, lap after lap, evenly staggered.

    A user never pauses, so all of a lap that is not decoding is a wait. A table's own TTFT leaves the queue out.
    """
    users, item = run.plan.users, workload.items[0]
    if figures is None:
        run.cut = "errors"
        run.finish(PROBE_S)
        return
    lap_s = users * item.output_tokens / figures.output_tok_per_s
    ttft_s = max(lap_s - (item.output_tokens - 1) * figures.tpot_ms / 1000, figures.ttft_ms / 2000)
    laps = max(round(PROBE_S / lap_s), math.ceil(_LEAST_REQUESTS / users))
    for number in range((laps + 2) * users):
        sent, tokens = lap_s * number / users, item.output_tokens
        first = sent + ttft_s
        last, work = first + (tokens - 1) * figures.tpot_ms / 1000, (item.input_tokens, 0, 0, 0)
        run.samples.append(
            Sample(item.input_tokens, tokens, sent, sent, first, last, tokens, tokens=tokens, done=True, work=work)
        )
    run.opened, run.closed = lap_s, (laps + 1) * lap_s
    run.finish(max(run.samples[-1].last, run.closed))


@dataclass(frozen=True)
class Table:
    """A problem's true figures at any load. In a flat one, every replica that starts has the baseline's."""

    truth: Truth
    flat: bool = False
    # In a flat table, the factor on the throughput of every configuration but the baseline.
    gain: float = 1.0

    @classmethod
    def of(cls, content: dict[str, Any], flat: bool = False, gain: float = 1.0) -> "Table":
        return cls(Truth.of({"baseline": content.get("baseline") or _baseline(content)} | content), flat, gain)

    @property
    def problem(self) -> Problem:
        return self.truth.problem

    def starts(self, knobs: Knobs) -> bool:
        return bool(self.truth.tables[key(knobs)])

    def figures(self, knobs: Knobs, load: float) -> Figures | None:
        baseline = self.problem.facts["baseline"]
        loads, *columns = self._columns[key(baseline if self.flat else knobs)]
        scale = self._scale(knobs)
        if not len(loads) or load / scale > loads[-1]:
            return None
        rate, tpot_ms, ttft_ms = (float(np.interp(load / scale, loads, column)) for column in columns)
        return Figures(rate * scale * min(load / scale / float(loads[0]), 1), tpot_ms, ttft_ms)

    def score(self, knobs: Knobs, load: float, slack: float = 1) -> float:
        figures = self.figures(knobs, load) if self.starts(knobs) else None
        held = figures and figures.tpot_ms <= slack * self.problem.limit_ms
        return figures.output_tok_per_s / size(knobs) if figures and held else 0

    def best_of(self, knobs: Knobs) -> float:
        """At its best whole load."""
        loads, rates, tpots_ms, _ = self._columns[key(self.problem.facts["baseline"] if self.flat else knobs)]
        if not self.starts(knobs) or not len(loads):
            return 0
        scale = self._scale(knobs)
        every = np.arange(np.ceil(scale * loads[0]), np.floor(scale * loads[-1]) + 1) / scale
        held = np.interp(every, loads, tpots_ms) <= self.problem.limit_ms
        return float(scale * np.interp(every, loads, rates).max(initial=0, where=held) / size(knobs))

    def _scale(self, knobs: Knobs) -> float:
        return self.gain if self.flat and knobs != self.problem.facts["baseline"] else 1

    @cached_property
    def best(self) -> float:
        return max(self.best_of(knobs) for knobs, _ in self.problem.offered.values())

    def is_right(self, knobs: Knobs, load: float) -> bool:
        return self.score(knobs, load, _OVER_THE_LIMIT) >= NEAR_BEST * self.best

    @cached_property
    def _columns(self) -> dict[str, Any]:
        return {
            name: np.array([(load, *row) for load, row in sorted(table.items()) if row]).reshape(-1, 4).T
            for name, table in self.truth.tables.items()
        }


def _baseline(content: dict[str, Any]) -> Knobs:
    """The smallest tensor parallel size that starts, with the engine's defaults."""
    wanted = {"kv-cache-dtype": "auto", "quantization": None, BUDGET: 2048 if content["gpu"] == "L40S" else 8192}
    starting: list[Knobs] = [each["knobs"] for each in content["configs"] if each["points"]]
    return min(starting, key=lambda knobs: (sum(knobs.get(n, v) != v for n, v in wanted.items()), knobs.get(TP, 1)))


@dataclass
class _Running:
    launched: Knobs
    knobs: Knobs
    slower: float
    # How many more probes it lives through.
    lives: float


@dataclass
class Replayed(World):
    table: Table
    rng: np.random.Generator
    faulty: bool = False
    rough: bool = False
    live_knobs: tuple[str, ...] = (BUDGET,)
    _running: dict[int, _Running] = field(default_factory=dict)
    _warm: set[str] = field(default_factory=set)

    def launch(self, number: int, launch: Launch, place: Place) -> Answer:
        knobs = self.table.problem.offer(launch.flags)
        seconds, slower = WARM_S if key(knobs) in self._warm else COLD_S, math.exp(self.rng.normal(0, NOISE))
        if self.rough:
            slower *= _SLOW_GPU if any(gpu.index == self._slow_gpu for gpu in place.gpus) else 1
            slower *= _SLOW_LAUNCH if self.rng.random() < _FAULT_SHARE else 1
        fault = self.rng.choice(["port_in_use", "crash"]) if self.faulty and self.rng.random() < _FAULT_SHARE else None
        self._running[number] = _Running(
            knobs, knobs, slower, int(self.rng.integers(2)) if fault == "crash" else math.inf
        )
        if not self.table.starts(knobs):
            return Answer(seconds, "out_of_memory")
        return Answer(seconds, "port_in_use" if fault == "port_in_use" else None)

    def probe(self, number: int, run: Run, workload: Workload) -> Answer:
        running = self._running[number]
        running.lives -= 1
        if running.lives < 0:
            return Answer(PROBE_S, "crash")
        self._warm.add(key(running.launched))
        slower = running.slower * math.exp(self.rng.normal(0, NOISE))
        slower *= _DRIFT ** (asyncio.get_running_loop().time() / 600) if self.rough else 1
        true = self.table.figures(running.knobs, run.plan.load)
        fill(
            run,
            workload,
            true and Figures(true.output_tok_per_s / slower, true.tpot_ms * slower, true.ttft_ms * slower),
        )
        return Answer(PROBE_S)

    def adjust(self, number: int, knobs: Knobs) -> Answer:
        running = self._running[number]
        assert knobs.keys() == {BUDGET} and int(str(knobs[BUDGET])) <= int(str(running.launched[BUDGET]))
        running.knobs = self.table.problem.offer(running.launched | knobs)
        return Answer(LIVE_CHANGE_S)

    @cached_property
    def _slow_gpu(self) -> int:
        return int(self.rng.integers(self.table.problem.facts["gpus"]))


@dataclass
class Refereed(World):
    """Whoever is on stdin and stdout."""

    problem: Problem
    live_knobs: tuple[str, ...] = (BUDGET,)

    def adjust(self, number: int, knobs: Knobs) -> Answer:
        return self._ask({"set": knobs, "id": number})

    def launch(self, number: int, launch: Launch, place: Place) -> Answer:
        return self._ask({"launch": self.problem.offer(launch.flags), "id": number})

    def probe(self, number: int, run: Run, workload: Workload) -> Answer:
        answer = ask_referee({"probe": int(run.plan.load), "id": number})
        figures = [answer.get(name) for name in ("output_tok_per_s", "tpot_ms", "ttft_ms")]
        fill(run, workload, None if None in figures else Figures(*figures))
        return Answer(answer["seconds"], answer.get("failure"))

    def _ask(self, question: dict[str, object]) -> Answer:
        answer = ask_referee(question)
        return Answer(answer["seconds"], answer.get("failure"))


def ask_referee(question: dict[str, object]) -> Any:
    print(json.dumps(question), flush=True)
    if not (line := sys.stdin.readline()):
        sys.exit("The referee hung up.")
    return json.loads(line)
