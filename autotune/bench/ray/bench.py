"""The bench of real engines, each on a Ray worker."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container
from dataclasses import replace
from typing import Any

from autotune.bench.base import Bench, Log, Replica
from autotune.bench.placement import Place
from autotune.bench.ray.cluster import Cluster, Node
from autotune.bench.ray.worker import Worker
from autotune.engines import ENGINES
from autotune.engines.launch import Launch
from autotune.errors import AutotuneError
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.prober import GpusTaken, LaunchError
from autotune.measure.client.window import Plan
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload
from autotune.measure.runtime.hub_cache import DOWNLOAD_FLAG
from autotune.measure.runtime.runtimes import HostRuntime
from autotune.measure.runtime.server import Order
from autotune.records import Cause, Config, Knobs, Quality, Reference, Startup

# A worker that is busy or gone is killed after this long, and its guard ends the engine.
_STOP_S = 8
_LOG_EVERY_S = 1


class RayBench(Bench):
    def __init__(
        self,
        cluster: Cluster,
        workload: Workload,
        tokens: Tokens | None,
        stall_s: float,
        note: Callable[[str], None],
        spares: Callable[[Node], Awaitable[list[Node]]],
    ) -> None:
        """`spares` gives nodes that are ready to take a lost one's place."""
        super().__init__(note)
        self.cluster, self.stall_s = cluster, stall_s
        self._workload, self._tokens, self._spares = workload, tokens, spares
        self._idle: dict[str, list[Any]] = defaultdict(list)
        self._hiring: dict[str, asyncio.Semaphore] = {}
        self._replacements: list[asyncio.Task[None]] = []
        for node in cluster.nodes.values():
            self._add(node)

    async def worker(self, node: str) -> Any:
        """New workers start a few at a time, or on a host with few cores none would be ready for minutes."""
        async with self._hiring[node]:
            if self._idle[node]:
                return self._idle[node].pop()
            worker = self.cluster.actor(Worker, node, max_concurrency=2).remote(self._workload, self._tokens)
            await self.cluster.call(node, worker.__ray_ready__.remote())
            return worker

    def rest(self, node: str, worker: Any) -> None:
        self._idle[node].append(worker)

    def lose(self, place: Place) -> None:
        if lost := self.cluster.nodes.pop(place.node, None):
            super().lose(place)
            self._replacements.append(asyncio.create_task(self._replace(lost)))

    async def recover(self) -> bool:
        if pending := [task for task in self._replacements if not task.done()]:
            await asyncio.wait(pending)
        return bool(pending)

    async def _replace(self, lost: Node) -> None:
        try:
            for node in await self._spares(lost):
                self._add(node)
        except AutotuneError as error:
            self._note(f"No other node could take a lost one's place. {error}")

    def _add(self, node: Node) -> None:
        self._placer.add(node.name, node.found.machine, node.gpus)
        self._hiring[node.name] = asyncio.Semaphore(len(node.found.machine.cores))
        self._freed.set()

    def live_knobs(self, config: Config) -> Container[str]:
        dials, node = ENGINES[config.engine].dials, next(iter(self.cluster.nodes.values()), None)
        if not (dials and node):
            return ()
        found = node.found.images[config.image].found if config.image else node.found.engines[config.engine]
        return dials.knobs if dials.fit(found.flags, config.knobs) else ()

    def _replica(self, launch: Launch, place: Place, log: Log) -> Replica:
        order = _order(launch, self.cluster.nodes[place.node], place, self.stall_s)
        return _RayReplica(self, replace(order, private=self.cluster.needs.private.get(launch.engine, {})), place, log)


def _order(launch: Launch, node: Node, place: Place, stall_s: float) -> Order:
    """The launch as this node has its engine and its weights."""
    engine, image, cache = ENGINES[launch.engine], node.found.images.get(launch.image or ""), node.found.hub_cache
    found, runtime = (image.found, image.runtime) if image else (node.found.engines[launch.engine], HostRuntime())
    if DOWNLOAD_FLAG in launch.flags and cache:
        launch = replace(launch, flags=launch.flags | {DOWNLOAD_FLAG: cache})
    if engine.loads_folder:
        drafts = {name: node.weights.get(str(value), value) for name, value in launch.flags.items() if "draft" in name}
        launch = replace(launch, flags=launch.flags | drafts)
    if engine.loads_folder and "revision" in launch.flags:
        flags = {engine.served_name_flag: launch.model} | launch.flags
        flags = {name: value for name, value in flags.items() if name != "revision"}
        launch = replace(launch, model=node.weights[launch.model], flags=flags)
    return Order(launch, found.installed, node.found.environment, stall_s, place.gpus, place.cores, runtime, cache)


class _RayReplica:
    def __init__(self, bench: RayBench, order: Order, place: Place, log: Log) -> None:
        self.place, self.probes = place, 0
        self.command: list[str] = []
        self._bench, self._order, self._log = bench, order, log
        self._worker: Any = None
        self._in_a_call = False

    async def start(self, salt: int) -> Startup:
        self.command = await self._call("start", self._order)
        startup: Startup = await self._call("wait_until_ready", salt)
        return startup

    async def probe(self, plan: Plan) -> Measurement:
        self.probes += 1
        measurement: Measurement = await self._call("probe", plan)
        return measurement

    async def adjust(self, knobs: Knobs) -> None:
        await self._call("adjust", knobs)

    async def reference(self, prompts: list[list[int]], calibrate: bool) -> Reference | None:
        reference: Reference | None = await self._call("reference", prompts, calibrate)
        return reference

    async def quality(self, reference: Reference, tolerance: float) -> Quality:
        quality: Quality = await self._call("quality", reference, tolerance)
        return quality

    async def stop(self) -> None:
        if self._worker is None:
            return
        cluster = self._bench.cluster
        last_words = await cluster.answer(self._worker.stop.remote(), _STOP_S)
        self._log(last_words or "")
        if last_words is None or self._in_a_call:
            cluster.kill(self._worker)
        else:
            self._bench.rest(self.place.node, self._worker)

    async def _call(self, method: str, *arguments: object) -> Any:
        bench, node = self._bench, self.place.node
        self._in_a_call = True
        try:
            self._worker = self._worker or await bench.worker(node)
            reference = getattr(self._worker, method).remote(*arguments)
            while method == "wait_until_ready" and not await bench.cluster.is_done(reference, _LOG_EVERY_S):
                self._log(await bench.cluster.call(node, self._worker.new_log.remote()))
            answer = await bench.cluster.call(node, reference)
            # Fetched as we go, so that a lost node leaves most of its log.
            self._log(await bench.cluster.call(node, self._worker.new_log.remote()))
        except LaunchError as error:
            self._in_a_call = False
            if isinstance(error, GpusTaken):
                bench.give_up(self.place, error.indices)
            elif error.finding.cause == Cause.NODE_LOST:
                bench.lose(self.place)
            raise
        self._in_a_call = False
        return answer
