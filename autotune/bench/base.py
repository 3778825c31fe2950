"""All that a study sees of the hardware and the engines."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol

from autotune.bench.placement import Place, Placer
from autotune.engines.launch import Launch
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.window import Plan
from autotune.records import Config, Knobs, Quality, Reference, Startup

Log = Callable[[str], None]


class NoRoom(Exception):
    """The GPUs that are left to the study cannot hold this launch."""


class Replica(Protocol):
    """One engine. Its calls raise `LaunchError` when it fails."""

    place: Place
    # Known once it has been started.
    command: list[str]
    # How many it has had.
    probes: int

    async def start(self, salt: int) -> Startup:
        """Returns when it is ready and warm."""

    async def probe(self, plan: Plan) -> Measurement: ...

    async def adjust(self, knobs: Knobs) -> None:
        """Sets live knobs. This, or a later probe, fails with `not_live` unless the engine really keeps to them."""

    async def reference(self, prompts: list[list[int]], calibrate: bool) -> Reference | None: ...

    async def quality(self, reference: Reference, tolerance: float) -> Quality: ...

    async def stop(self) -> None: ...


class Bench(ABC):
    """Hands out the GPUs. Its clock is the event loop's."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._placer, self._note = Placer(), note
        self._freed = asyncio.Event()

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    @property
    def room(self) -> int:
        """The GPUs of the largest launch that could start now."""
        return self._placer.room

    def replicas(self, gpus: int) -> int:
        """How many launches of this size fit at once, counted node by node."""
        return self._placer.replicas(gpus)

    def choose(self, sizes: Sequence[int]) -> int | None:
        """Which of these launches, best first, should start now."""
        return self._placer.choose(sizes)

    @asynccontextmanager
    async def launch(
        self, launch: Launch, gpus: int, log: Log, wait: bool = True, pinned: bool = True
    ) -> AsyncIterator[Replica]:
        """Waits for room. On leaving, the engine is gone and `log` has had all of its output.

        A `pinned` launch keeps to cores of its own, so that a neighbour's start does not disturb it.
        """
        while (place := self._placer.take(gpus)) is None:
            if not wait:
                raise NoRoom
            if self.replicas(gpus):
                self._freed.clear()
                await self._freed.wait()
            elif not await self.recover():
                raise NoRoom
        replica = self._replica(launch, place if pinned else replace(place, cores=()), log)
        try:
            yield replica
        finally:
            try:
                await replica.stop()
            finally:
                self._placer.give_back(place)
                self._freed.set()

    async def recover(self) -> bool:
        """Waits for the GPUs that are on their way to replace lost ones. False if none were."""
        return False

    def give_up(self, place: Place, indices: Sequence[int]) -> None:
        self._placer.give_up(place.node, indices)
        taken = ", ".join(f"{place.host}:{index}" for index in indices)
        self._note(f"Someone else is using GPU {taken}, so the study went on without it.")

    def lose(self, place: Place) -> None:
        self._placer.remove(place.node)
        self._note(f"Node {place.host} was lost, and its trials ran again elsewhere.")

    @abstractmethod
    def live_knobs(self, config: Config) -> Container[str]:
        """The knobs that can be changed on a running launch of this configuration."""

    @abstractmethod
    def _replica(self, launch: Launch, place: Place, log: Log) -> Replica: ...
