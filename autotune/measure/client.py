"""Puts a load on a server, from one process or several."""

import asyncio
import itertools
import math
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from time import monotonic

import uvloop

from autotune.measure.connection import Connections
from autotune.measure.endpoint import Endpoint
from autotune.measure.stream import Sample
from autotune.measure.window import Plan, Run
from autotune.measure.workload import Workload

_PAUSE_AFTER_FAILURE_S = 0.05
_SPAWN_S = 3.0
# So many answers are kept, to see whether they loop.
_ANSWERS_KEPT = 32


def drive(
    endpoint: Endpoint,
    workload: Workload,
    plan: Plan,
    alive: Callable[[], bool] = lambda: True,
    share: tuple[int, int] = (0, 1),
    start_at: float = 0.0,
) -> Run:
    """Run a probe. `share` is (i, n) for the i-th of n processes, which all begin at `start_at`."""
    allow_many_files()
    time.sleep(max(start_at - monotonic(), 0))
    run = Run(plan, start_at or monotonic())
    cpu_s, began = time.thread_time(), monotonic()
    uvloop.run(_Client(endpoint, replace(workload, draw=plan.draw), run, *share).go(alive))
    now = monotonic()
    run.opened, run.closed = min(run.opened, now), min(run.closed, now)
    run.client_busy = (time.thread_time() - cpu_s) / (now - began)
    return run


def drive_spread(endpoint: Endpoint, workload: Workload, plan: Plan, processes: int) -> Run:
    """The same load from several processes. They cannot confer, so the plan must fix its window or its requests."""
    start_at = monotonic() + _SPAWN_S
    counts = [plan.requests and len(range(index, plan.requests, processes)) for index in range(processes)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as executor:
        parts = [
            executor.submit(
                drive, endpoint, workload, replace(plan, requests=count), share=(index, processes), start_at=start_at
            )
            for index, count in enumerate(counts)
        ]
        runs = [part.result() for part in parts]
    return Run(
        plan,
        start_at,
        [sample for run in runs for sample in run.samples],
        min(run.opened for run in runs),
        max(run.closed for run in runs),
        next((run.cut for run in runs if run.cut), None),
        max(run.client_busy for run in runs),
    )


def allow_many_files() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


class _Client:
    def __init__(self, endpoint: Endpoint, workload: Workload, run: Run, index: int, processes: int) -> None:
        self._endpoint, self._workload, self._run, self._plan = endpoint, workload, run, run.plan
        self._index, self._processes = index, processes
        requests = workload.requests(run.plan.salt, index, processes)
        self._requests: Iterator[tuple[list[int], int]] = itertools.islice(requests, run.plan.requests)
        self._tasks: set[asyncio.Task[None]] = set()

    async def go(self, alive: Callable[[], bool]) -> None:
        with self._endpoint.connections() as connections:
            users = range(self._index, self._plan.users, self._processes)
            loops = (
                [self._user(connections, user) for user in users] if self._plan.users else [self._arrive(connections)]
            )
            self._tasks.update(map(asyncio.create_task, loops))
            try:
                await self._watch(alive)
            finally:
                for task in (tasks := list(self._tasks)):
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self, alive: Callable[[], bool]) -> None:
        run = self._run
        while True:
            now = monotonic()
            if run.advance(now):
                return
            since = now - self._plan.stall_s
            silent = [sample for sample in run.samples if not sample.done and max(sample.intended, sample.last) < since]
            if not alive() or (silent and all(sample.last < since + self._plan.stall_s / 2 for sample in run.samples)):
                run.cut = "stalled"
                return
            for sample in silent:
                sample.error, sample.done = "timed out", True
            # Looking costs more as samples pile up, and must never take time from the streams.
            await asyncio.sleep(max(0.02, 50 * (monotonic() - now)))

    def _new_sample(self, prompt: list[int], tokens: int, intended: float) -> Sample:
        # A user's first request is cut short, so it would show too little.
        is_kept = 0 <= len(self._run.samples) - self._plan.users // self._processes < _ANSWERS_KEPT
        self._run.samples.append(sample := Sample(len(prompt), tokens, intended, text=[] if is_kept else None))
        return sample

    async def _user(self, connections: Connections, user: int) -> None:
        # First requests of evenly staggered lengths, or the users would move in waves for the whole probe.
        share = 1 if self._plan.requests else (user + 0.5) / self._plan.users
        for prompt, tokens in self._requests:
            tokens, share = math.ceil(tokens * share), 1
            path, body = self._endpoint.request(prompt, tokens)
            sample = self._new_sample(prompt, tokens, monotonic())
            await connections.send(path, body, sample)
            if sample.error:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    async def _arrive(self, connections: Connections) -> None:
        times = itertools.accumulate(
            self._workload.gaps(self._plan.arrivals, self._plan.load), initial=self._run.started
        )
        mine = itertools.islice(times, self._index, None, self._processes)
        for (prompt, tokens), intended in zip(self._requests, mine, strict=False):
            path, body = self._endpoint.request(prompt, tokens)
            await asyncio.sleep(max(intended - monotonic(), 0))
            sample = self._new_sample(prompt, tokens, float(intended))
            task = asyncio.create_task(connections.send(path, body, sample))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
