"""Runs a coroutine to its end: on the wall's clock, or on one that skips every wait."""

import asyncio
import selectors
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Answer = TypeVar("Answer")


def block_on(coroutine: Coroutine[Any, Any, Answer]) -> Answer:
    """Also where the caller's thread has a loop of its own running, as in a notebook."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)
    finally:
        loop.close()


def simulate(coroutine: Coroutine[Any, Any, Answer]) -> Answer:
    with asyncio.Runner(loop_factory=_SimulatedLoop) as runner:
        return runner.run(coroutine)


class _Skipper(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("Every task of the simulation waits for another.")
        self.now += timeout
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._skipper = _Skipper()
        super().__init__(self._skipper)

    def time(self) -> float:
        return self._skipper.now
