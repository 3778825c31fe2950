"""A bench with no hardware, for benchmarks and tests. Run it with `loop.simulate`, which skips the waits.

Its probes go request by request, through the client's own rules for windows and summaries.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from autotune.bench.base import Bench, Log, Replica
from autotune.bench.placement import Place
from autotune.engines.launch import Launch
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.session import midway, sessions
from autotune.measure.client.stream import Sample
from autotune.measure.client.summary import summarise
from autotune.measure.client.window import Plan, Run
from autotune.measure.requests.workload import Workload
from autotune.records import Config, Finding, Knobs, Quality, Reference, Startup, Telemetry
from autotune.sizing.hardware import Gpu, Machine

_LOOKS_IN_A_WINDOW = 20


@dataclass(frozen=True)
class Answer:
    seconds: float
    # A cause, as in a `Finding`.
    failure: str | None = None
    # What an engine's log says at its start, and its metrics in a probe.
    kv_cache_tokens: int | None = None
    telemetry: Telemetry = field(default_factory=Telemetry)


class World(Protocol):
    """Decides how long each step takes, and what comes of it. Each replica has a number of its own."""

    live_knobs: tuple[str, ...] = ()

    def launch(self, number: int, launch: Launch, place: Place) -> Answer: ...

    def probe(self, number: int, run: Run, workload: Workload) -> Answer:
        """Fills the run with requests, as `serve` does."""

    def adjust(self, number: int, knobs: Knobs) -> Answer:
        return Answer(0, "not_live")

    def damage(self, number: int) -> float:
        """Its distance from the quality reference."""
        return 0.0

    def stop(self, number: int) -> None:
        return None


class SimulatedEngine(Protocol):
    """It is idle at first, with its clock at 0."""

    @property
    def now(self) -> float: ...

    def submit(self, sample: Sample) -> None: ...

    def advance(self, until: float) -> int:
        """Runs until some requests end, and gives their number; or until that time, and gives 0."""

    def settle(self) -> None:
        """Brings the times and tokens of every sample up to date."""


def serve(engine: SimulatedEngine, run: Run, workload: Workload) -> float:
    """Sends what the real client would, but without think time, and gives the seconds that it took."""
    plan, source = run.plan, sessions(workload, run.plan.salt)
    turns = (session.sample() for session in source for _ in range(len(session)))

    def send(sample: Sample, at: float) -> None:
        sample.intended = sample.sent = at
        run.samples.append(sample)
        engine.submit(sample)

    run.advance(0)
    for session, done in midway(workload, source, range(plan.midway)):
        send(session.sample(done), 0)
    for _ in range(plan.users - len(run.samples)):
        send(next(turns), 0)
    arrivals: Iterator[float] | None = None
    due, look = math.inf, 0.0
    while True:
        if arrivals is None and not plan.users and (run.opened <= engine.now or not plan.is_brief):
            arrivals = itertools.accumulate(workload.gaps(plan.arrivals, plan.load), initial=engine.now)
            due = next(arrivals)
        while arrivals and due <= engine.now:
            send(next(turns), due)
            due = next(arrivals)
        for _ in range(min(engine.advance(min(due, look)), plan.users)):
            send(next(turns), engine.now)
        if engine.now >= look:
            engine.settle()
            if run.advance(engine.now):
                run.finish(engine.now)
                return engine.now
            look = engine.now + plan.window_s / _LOOKS_IN_A_WINDOW


class SimulatedBench(Bench):
    def __init__(self, world: World, nodes: Sequence[int], workload: Workload, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self.world, self.workload = world, workload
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
        return Startup(answer.seconds, kv_cache_tokens=answer.kv_cache_tokens)

    async def probe(self, plan: Plan) -> Measurement:
        self.probes += 1
        run, workload = Run(plan, 0), self._bench.workload.for_probe(plan.draw, plan.replicas)
        answer = await self._await(self._bench.world.probe(self._number, run, workload))
        return Measurement.of(run, summarise(run, answer.telemetry))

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
