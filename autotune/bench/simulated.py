"""A bench with no hardware, for benchmarks and tests. Run it with `loop.simulate`, which skips the waits."""

import asyncio
import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from autotune.bench.base import Bench, Log, Replica
from autotune.bench.placement import Place
from autotune.engines.launch import Launch
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.window import Plan
from autotune.records import Config, Finding, Knobs, Percentiles, Probe, Quality, Reference, Startup, Telemetry
from autotune.sizing.hardware import Gpu, Machine


@dataclass(frozen=True)
class Figures:
    output_tok_per_s: float
    tpot_ms: float
    ttft_ms: float
    # Of an engine that speculates.
    tokens_per_step: float | None = None


@dataclass(frozen=True)
class Answer:
    seconds: float
    # A cause, as in a `Finding`.
    failure: str | None = None
    # Of a probe. None if it is overloaded.
    figures: Figures | None = None


class World(Protocol):
    """Decides how long each step takes, and what comes of it. Each replica has a number of its own."""

    live_knobs: tuple[str, ...] = ()

    def launch(self, number: int, launch: Launch, place: Place) -> Answer: ...

    def probe(self, number: int, plan: Plan) -> Answer: ...

    def adjust(self, number: int, knobs: Knobs) -> Answer:
        return Answer(0, "not_live")

    def damage(self, number: int) -> float:
        """Its distance from the quality reference."""
        return 0.0

    def stop(self, number: int) -> None:
        return None


class SimulatedBench(Bench):
    def __init__(self, world: World, nodes: Sequence[int], output_tokens: float, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self.world, self.output_tokens = world, output_tokens
        self._numbers = itertools.count()
        for number, count in enumerate(nodes):
            gpus = [Gpu(index, "simulated", 0, 0) for index in range(count)]
            self._placer.add(f"node{number}", Machine(f"node{number}", (0,), 0, 0, 0, gpus), gpus)

    def live_knobs(self, config: Config) -> Container[str]:
        return self.world.live_knobs

    def _replica(self, launch: Launch, place: Place, log: Log) -> Replica:
        return _SimulatedReplica(self, next(self._numbers), launch, place, log)


class _SimulatedReplica:
    def __init__(self, bench: SimulatedBench, number: int, launch: Launch, place: Place, log: Log) -> None:
        self.place, self.probes = place, 0
        self.command: list[str] = []
        self._bench, self._number, self._launch, self._log = bench, number, launch, log

    async def start(self, salt: int) -> Startup:
        self.command = self._launch.argv(self._launch.engine)
        self._log(f"starting {self._launch.engine}\n")
        answer = await self._await(self._bench.world.launch(self._number, self._launch, self.place))
        return Startup(answer.seconds)

    async def probe(self, plan: Plan) -> Measurement:
        self.probes += 1
        answer = await self._await(self._bench.world.probe(self._number, plan))
        if (figures := answer.figures) is None:
            return Measurement(Probe(plan.load, window_s=answer.seconds, overloaded=True), {})
        tokens = self._bench.output_tokens
        e2e_ms = figures.ttft_ms + (tokens - 1) * figures.tpot_ms
        ms = {"ttft": figures.ttft_ms, "tpot": figures.tpot_ms, "e2e": e2e_ms, "user_tok_per_s": e2e_ms / tokens}
        ttft, tpot, e2e = (Percentiles(ms[name], ms[name], ms[name], ms[name]) for name in ("ttft", "tpot", "e2e"))
        judged: dict[str, float | None] = {each.name: ms[each.metric] for each in plan.statistics}
        probe = Probe(plan.load, figures.output_tok_per_s, ttft, tpot, e2e, judged, 1, window_s=answer.seconds)
        telemetry = Telemetry(tokens_per_step=figures.tokens_per_step)
        probe = replace(probe, output_tokens=round(tokens), telemetry=telemetry)
        return Measurement(probe, {name: [value] for name, value in ms.items()})

    async def adjust(self, knobs: Knobs) -> None:
        await self._await(self._bench.world.adjust(self._number, knobs))

    async def reference(self, prompts: list[list[int]], calibrate: bool) -> Reference | None:
        return Reference(prompts, prompts, [self._bench.world.damage(self._number)], 0.0)

    async def quality(self, reference: Reference, tolerance: float) -> Quality:
        distance = abs(self._bench.world.damage(self._number) - sum(reference.log_likelihoods or []))
        return Quality("log_likelihood", distance, distance <= tolerance)

    async def stop(self) -> None:
        self._bench.world.stop(self._number)

    async def _await(self, answer: Answer) -> Answer:
        await asyncio.sleep(answer.seconds)
        if answer.failure == "gpu_busy":
            self._bench.give_up(self.place, [gpu.index for gpu in self.place.gpus[:1]])
        elif answer.failure == "node_lost":
            self._bench.lose(self.place)
        if answer.failure:
            raise LaunchError(Finding(answer.failure, f"The launch failed with {answer.failure}.", "It is simulated."))
        return answer
