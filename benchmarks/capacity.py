"""Whether the promised rate holds, and how near it is to the best: whole studies, request by request.

    capacity.py WORLD.json --seed N     one study. Its last line is JSON, for the world's judge.py
    capacity.py FOLDER --seeds N        every world in the folder, judged by the judge.py beside them

A world is a JSON file beside an engine.py. README.md in this folder has the rules.
"""

import argparse
import asyncio
import importlib
import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and the studies run side by side.

from counting import without_the_simulation
from simulation import preset_workload, run_study, silence

from autotune.bench.placement import Place
from autotune.bench.simulated import Answer, World, serve
from autotune.engines import ENGINES
from autotune.engines.launch import Launch
from autotune.measure.client.stream import Sample
from autotune.measure.client.window import Run
from autotune.measure.requests.workload import Workload
from autotune.records import Knobs, Telemetry
from autotune.search.domain import Domain
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from autotune.spec.study import StudySpec
from autotune.store.result import Result
from autotune.study.prepare.request import Request
from autotune.study.setup import Setup

COLD_S, WARM_S, LIVE_CHANGE_S, LAUNCH_NOISE = 100, 70, 2, 0.02
Json = dict[str, Any]


class Adapted:
    """A world's engine, as the simulated bench drives one."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._samples = engine, dict[int, tuple[Any, Sample]]()

    @property
    def now(self) -> float:
        return float(self._engine.now)

    def submit(self, sample: Sample) -> None:
        request = self._engine.submit(sample.input_tokens, sample.asked_tokens, sample.intended)
        self._samples[id(request)] = request, sample

    def advance(self, until: float) -> int:
        ended = self._engine.advance(until)
        for request in ended:
            self._show(request, request.output_tokens)
        return len(ended)

    def settle(self) -> None:
        for request, tokens in self._engine.settle():
            self._show(request, tokens)

    def _show(self, request: Any, tokens: int) -> None:
        sample = self._samples[id(request)][1]
        sample.first, sample.last, sample.done = request.first, request.last, request.done
        sample.tokens = sample.chunks = tokens


class Machine(World):
    live_knobs = ("max-num-batched-tokens", "max-num-seqs")

    def __init__(self, world: Json, engine: Any, seed: int) -> None:
        self._world, self._engine, self._rng = world, engine, random.Random(seed)
        self._launches: dict[int, tuple[Knobs, Knobs, float]] = {}
        self._started: dict[str, float] = {}
        # The processor time of the engine, which a real study would not spend.
        self.engine_s = 0.0

    def launch(self, number: int, launch: Launch, place: Place) -> Answer:
        flags, now = dict(launch.flags), asyncio.get_running_loop().time()
        self._launches[number] = flags, {}, math.exp(self._rng.gauss(0, LAUNCH_NOISE))
        is_warm = self._started.setdefault(json.dumps(flags, sort_keys=True), now + COLD_S) <= now
        held = int(self._engine(self._world, flags).kv_tokens)
        return Answer(WARM_S if is_warm else COLD_S, "kv_too_small" if held < self._world["context"] else None, held)

    def adjust(self, number: int, knobs: Knobs) -> Answer:
        self._launches[number][1].update(knobs)
        return Answer(LIVE_CHANGE_S)

    def probe(self, number: int, run: Run, workload: Workload) -> Answer:
        flags, lowered, slower = self._launches[number]
        with self._not_counted():
            engine = self._engine(self._world, flags, slower)
            engine.adjust(lowered)
            seconds = serve(Adapted(engine), run, workload)
        drafts = flags.get("speculative-config")
        return Answer(seconds, telemetry=Telemetry(tokens_per_step=engine.tokens_per_step if drafts else None))

    @contextmanager
    def _not_counted(self) -> Iterator[None]:
        began = time.process_time()
        yield
        self.engine_s += time.process_time() - began


def setup_of(world: Json, seed: int) -> Setup:
    """From only what a study may know."""
    slo = ",".join(f"{name}={ms}ms" for name, ms in world["limits_ms"].items())
    spec = StudySpec(model="model", gpus=world["gpus"], context=world["context"], slo=slo, seed=seed)
    workload, versions = preset_workload(**world["traffic"], seed=seed), {"vllm": ENGINES["vllm"].version}
    model, card = read_model(world["config"]), card_of_type(world["gpu_type"])
    spaces = Request.of(spec).spaces(
        model, card, world["gpus"], world["context"], versions, {}, frozenset({"real_text"})
    )
    return Setup(spec, Domain(spaces, workload.lengths, [world["gpus"]], workload=workload), [[1, 2]], real_text=True)


def answer(file: Path, seed: int, options: argparse.Namespace) -> Json:
    silence()
    sys.path.insert(0, str(file.resolve().parent))
    world, began = json.loads(file.read_text()), time.process_time()
    machine = Machine(world, importlib.import_module("engine").Engine, seed)
    with without_the_simulation() if options.counting else nullcontext():
        result = run_study(setup_of(world, seed), machine)
    computing_s, winner = time.process_time() - began - machine.engine_s, result.winner
    if options.trace:
        trace(result)
    return {
        "verdict": result.verdict,
        "minutes": (result.manifest.spent_s + computing_s) / 60,
        "computing_s": round(computing_s, 1),
        "flags": winner.flags if winner else None,
        "requests_per_s": winner.requests_per_s if winner else None,
    }


def judged(task: tuple[Path, int], options: argparse.Namespace) -> Json:
    found = answer(*task, options)
    return found | importlib.import_module("judge").judge(json.loads(task[0].read_text()), found)  # type: ignore[no-any-return]


def trace(result: Result) -> None:
    for launch in result.trials + result.confirmations:
        rate = launch.capacity.requests_per_s.times(launch.replicas) if launch.capacity else None
        found = f"{rate.value:6.2f} +- {rate.error:4.2f}" if rate else launch.failure and launch.failure.cause
        role = launch.role if launch.live_on is None else "live"
        loads = " ".join(f"{each.load * launch.replicas:.3g}" for each in launch.probes)
        flags = " ".join(f"{name[-14:]}={str(value)[:10]}" for name, value in launch.flags.items() if "len" not in name)
        print(f"{launch.started_s:5.0f} to {launch.ended_s:4.0f} s {role:12} {found} {flags} ({loads})")
    print(result.outcome.reason, *result.warnings)


def summary(name: str, rows: list[Json]) -> str:
    verdicts = sum(each["verdict"] in ("better", "no_clear_gain") for each in rows)
    minutes = statistics.geometric_mean(each["minutes"] for each in rows)
    means = (statistics.fmean(each[key] for each in rows) for key in ("share", "delivered", "computing_s"))
    held = sum(bool(each["holds"]) for each in rows)
    return f"{name:24}{minutes:8.1f}{verdicts:7}/{len(rows)}{held:7}/{len(rows)}" + "".join(
        f"{each:11.3f}" for each in means
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("world", type=Path, help="a world's file, or a folder of them")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, help="run so many, and judge them")
    parser.add_argument("--counting", action="store_true", help="count late requests, with the simulation off")
    parser.add_argument("--trace", action="store_true", help="print each launch")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    options = parser.parse_args()
    files = sorted(options.world.glob("*.json")) if options.world.is_dir() else [options.world]
    if not files or not (files[0].exists() and files[0].with_name("engine.py").exists()):
        parser.error(f"{options.world} is no world's file, or folder of them, beside an engine.py")
    if not (options.seeds or options.world.is_dir()):
        print(json.dumps(answer(files[0], options.seed, options)))
        return
    seeds, rows = range(options.seed, options.seed + (options.seeds or 1)), []
    print(f"{'':24} minutes verdicts    holds      share  delivered computing s")
    with ProcessPoolExecutor(options.jobs) as pool:
        for file in files:
            rows += (found := list(pool.map(partial(judged, options=options), [(file, seed) for seed in seeds])))
            print(summary(file.stem, found), *(each["excess"] for each in found), flush=True)
    print(summary("all", rows))


if __name__ == "__main__":
    main()
