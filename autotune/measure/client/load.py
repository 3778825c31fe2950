"""Puts a load on a server, from one process or several."""

import asyncio
import heapq
import itertools
import multiprocessing
import resource
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from time import monotonic

import uvloop

from autotune.measure.client.connection import Connections
from autotune.measure.client.endpoint import Endpoint
from autotune.measure.client.session import Session, midway, replayed, sessions
from autotune.measure.client.stream import Sample
from autotune.measure.client.window import Plan, Run
from autotune.measure.requests.workload import Workload
from autotune.spec.client_request import ClientRequest
from autotune.spec.workload import GOLDEN

_PAUSE_AFTER_FAILURE_S, _LOOK_S = 0.05, 0.02
_SPAWN_S = 3.0
# So long before its time an arrival's request is made: of text, and with pictures.
_LEAD_S, _PICTURES_LEAD_S = 0.02, 0.5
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
    run = Run(plan, start_at or monotonic(), think_s=workload.lengths.think_s)
    cpu_s, began = time.thread_time(), monotonic()
    uvloop.run(_Client(endpoint, workload.for_probe(plan.draw, plan.replicas), run, *share).go(alive))
    run.finish(monotonic())
    run.client_busy = (time.thread_time() - cpu_s) / (run.ended - began)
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
        sorted((sample for run in runs for sample in run.samples), key=lambda sample: sample.intended),
        min(run.opened for run in runs),
        max(run.closed for run in runs),
        max(run.ended for run in runs),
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
        self._sessions = sessions(workload, run.plan.salt, index, processes)
        self._midway = midway(workload, self._sessions, range(index, run.plan.midway, processes))
        self._tickets = itertools.islice(itertools.count(1), run.plan.requests)
        # In an open loop, the conversations between two turns, by when they have thought enough.
        self._thinking: list[tuple[float, int, Session]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def go(self, alive: Callable[[], bool]) -> None:
        with self._endpoint.connections() as connections:
            users = range(self._index, self._plan.users, self._processes)
            loops = [self._user(connections) for _ in users] if self._plan.users else [self._arrive(connections)]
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
            await asyncio.sleep(max(_LOOK_S, 50 * (monotonic() - now)))

    async def _user(self, connections: Connections) -> None:
        session, done = next(self._midway, (None, 0))
        for _ in self._tickets:
            session = session if session and session.next_item else next(self._sessions)
            if session.next_item and (think_s := session.next_item.think_s):
                await asyncio.sleep(think_s * (1 - done))
            request, sample = session.request(done)
            await self._send(connections, session, request, sample)
            done = 0
            if sample.error:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    async def _arrive(self, connections: Connections) -> None:
        run, lead_s = self._run, _PICTURES_LEAD_S if self._workload.images else _LEAD_S
        for number, (session, done) in enumerate(self._midway, 1):
            self._begin(self._turn(connections, session, *session.request(done), -number, 0))
            await asyncio.sleep(0)
        # Arrivals that came while those are prefilled would pile up as they never do in the steady state.
        while self._plan.is_brief and monotonic() < run.opened:
            await asyncio.sleep(_LOOK_S)
        arrivals = self._arrivals(run.opened + lead_s + _LOOK_S if self._plan.is_brief else run.started)
        for ticket, (intended, traced) in zip(self._tickets, arrivals, strict=False):
            await asyncio.sleep(max(intended - lead_s - monotonic(), 0))
            session = traced or self._ready_session(ticket, intended)
            self._begin(self._turn(connections, session, *session.request(), ticket, intended))

    def _begin(self, turn: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(turn))
        task.add_done_callback(self._tasks.discard)

    def _arrivals(self, since: float) -> Iterator[tuple[float, Session | None]]:
        """The times of this process's requests. A trace also says whose turn each is."""
        gaps = self._workload.gaps(self._plan.arrivals, self._plan.load)
        times = map(float, itertools.accumulate(gaps, initial=since))
        if self._plan.arrivals != "trace":
            return zip(itertools.islice(times, self._index, None, self._processes), itertools.repeat(None))
        traced = zip(times, replayed(self._workload, self._plan.salt), strict=False)
        return ((at, session) for at, (number, session) in traced if number % self._processes == self._index)

    def _ready_session(self, ticket: int, intended: float) -> Session:
        """The one that has waited longest for its next turn, or else a new one."""
        if self._thinking and self._thinking[0][0] <= intended:
            return heapq.heappop(self._thinking)[2]
        session = next(self._sessions)
        if intended < self._run.opened and not self._plan.requests:  # The window should open on turns of every age.
            session.turn = int(ticket * GOLDEN % 1 * len(session))
        return session

    async def _turn(
        self, connections: Connections, session: Session, request: ClientRequest, sample: Sample, ticket: int, at: float
    ) -> None:
        await self._send(connections, session, request, sample, at)
        if self._plan.arrivals != "trace" and (item := session.next_item):
            heapq.heappush(self._thinking, (monotonic() + item.think_s, ticket, session))

    async def _send(
        self, connections: Connections, session: Session, request: ClientRequest, sample: Sample, at: float = 0
    ) -> None:
        if self._workload.images:
            request = await asyncio.to_thread(session.with_pictures, request)
        path, body = self._endpoint.request(request)
        if at:
            await asyncio.sleep(max(at - monotonic(), 0))
        # An answer that began part-way would show too little.
        if 0 <= len(self._run.samples) - self._plan.midway // self._processes < _ANSWERS_KEPT and sample.is_streamed:
            sample.text = []
        sample.intended = at or monotonic()
        self._run.samples.append(sample)
        await connections.send(path, body, sample)
