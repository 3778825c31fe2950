"""Measures a running server, probe after probe."""

import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from autotune.engines import ENGINES
from autotune.measure.client.endpoint import Endpoint
from autotune.measure.client.load import drive, drive_spread
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.session import Session, sessions
from autotune.measure.client.summary import CLIENT_BOUND, summarise
from autotune.measure.client.telemetry import Monitor, scrape
from autotune.measure.client.window import Plan, Run
from autotune.measure.requests.workload import Workload
from autotune.records import Finding, Probe
from autotune.spec.client_request import ClientRequest, Texts

_WARM_UP_TOKENS = 8
_WARMER, _MOST_WARM_USERS = 1.5, 1024
_SETTLE_S = 30
_WARM_UP_SALT, _RETRY_SALT = 2**40, 2**41


class LaunchError(Exception):
    """A launch cannot go on."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class GpusTaken(LaunchError):
    """Someone else is using these GPUs."""

    def __init__(self, finding: Finding, indices: Sequence[int] = ()) -> None:
        super().__init__(finding)
        self.indices = indices


def request_failure(error: str) -> Finding:
    if error == "timed out":
        return Finding(
            "hang", "The server stopped sending tokens.", "See its log. If it is only slow, raise --stall-timeout."
        )
    if error.startswith("cut short"):
        return Finding(
            "short_output", error, "Check for a cap on output in the model's generation config, or a short context."
        )
    if "context length" in error or "maximum allowed length" in error:
        return Finding(
            "context_truncated", error, "Give the engine more KV cache, or a context that holds the request."
        )
    return Finding("request_error", error, "See the engine's log.")


@dataclass
class Prober:
    endpoint: Endpoint
    workload: Workload
    gpus: Sequence[int | str] = ()
    alive: Callable[[], bool] = lambda: True
    own_pids: Callable[[], set[int]] = set
    # Half the cores are left to the engine.
    max_processes: int = field(default_factory=lambda: min((os.cpu_count() or 1) // 2, 8))
    processes: int = 1
    warm_users: int = 2

    def warm_up(self, salt: int, stall_s: float, tolerant: bool = False) -> None:
        """Wakes lazy kernels, and shows whether the workload's longest prompt is served whole."""
        workload, salt = self.workload, salt + _WARM_UP_SALT
        place = workload.longest
        places = next(each for each in workload.conversations if place in each)
        longest = Session(workload, places, salt)
        longest.turn = places.index(place)
        for some in [longest], itertools.islice(sessions(workload, salt + _WARM_UP_SALT), 2):
            batch = list(map(_brief, some))
            errors = [sample.error for sample in self.endpoint.complete(batch, stall_s)]
            if all(errors) and (not tolerant or "timed out" in errors):
                raise LaunchError(request_failure(str(errors[0])))

    def warm_up_at(self, plan: Plan) -> None:
        """Passes once through every batch size up to this load, so that no kernel is compiled inside its window."""
        users = min(plan.users or max(math.ceil(plan.load), plan.in_flight), _MOST_WARM_USERS)
        if users > _WARMER * self.warm_users:
            self.warm_users = users
            some = itertools.islice(sessions(self.workload, plan.salt + 3 * _WARM_UP_SALT), users)
            batch = [self.tiny(session, 2 + user % _WARM_UP_TOKENS) for user, session in enumerate(some)]
            self.endpoint.complete(batch, plan.stall_s)

    def tiny(self, session: Session, output_tokens: int) -> ClientRequest:
        """A request that costs the engine next to nothing."""
        prompt = session.request()[0].prompt
        if isinstance(prompt, Texts):
            return ClientRequest(replace(prompt, documents=(prompt.documents[0][: 4 * _WARM_UP_TOKENS],)), 1)
        ids = prompt if isinstance(prompt, list) else self.workload.ordinary[:_WARM_UP_TOKENS].tolist()
        return ClientRequest(ids[-_WARM_UP_TOKENS:], output_tokens)

    def probe(self, plan: Plan, tolerant: bool = False) -> Probe:
        return self.measure(plan, tolerant).probe

    def measure(self, plan: Plan, tolerant: bool = False) -> Measurement:
        """If the client cannot keep up, the probe is run again from twice as many processes."""
        run, probe = self._once(plan)
        while run.client_busy > CLIENT_BOUND and 2 * self.processes <= min(self.max_processes, plan.users or 2**10):
            self.processes *= 2
            fixed = (run.opened - run.started, run.closed - run.started)
            run, probe = self._once(replace(plan, fixed=fixed, salt=plan.salt + self.processes * _RETRY_SALT))
        if run.cut == "stalled" and not tolerant:
            raise LaunchError(request_failure("timed out"))
        return Measurement.of(run, probe)

    def _once(self, plan: Plan) -> tuple[Run, Probe]:
        spread = plan.fixed and min(self.processes, plan.requests or 2**10) > 1
        with Monitor(self.endpoint, self.gpus, self.own_pids) as monitor:
            if spread:
                run = drive_spread(self.endpoint, self.workload, plan, self.processes)
            else:
                self.processes = 1
                run = drive(self.endpoint, self.workload, plan, self.alive)
        # A conversation that is joined midway misses the prefix cache, as none in production would.
        counted_from = run.opened if self.workload.has_conversations and not plan.requests else 0
        return run, summarise(run, monitor.over(run.opened, run.closed, counted_from))

    def settle(self) -> None:
        """Wait until the engine has let go of the last probe's cancelled requests, or stops making progress."""
        until, fewest = monotonic() + _SETTLE_S, float("inf")
        patience = monotonic() + 2
        while monotonic() < min(until, patience) and self.alive():
            metrics = scrape(self.endpoint.url, ENGINES[self.endpoint.engine], self.endpoint.api_key)
            busy = metrics.get("running", 0) + metrics.get("waiting", 0)
            if not busy:
                return
            if busy < fewest:
                fewest, patience = busy, monotonic() + 2
            time.sleep(0.05)


def _brief(session: Session) -> ClientRequest:
    request = session.with_pictures(session.request()[0])
    most = request.output_tokens if isinstance(request.prompt, Texts) else _WARM_UP_TOKENS
    return replace(request, output_tokens=min(request.output_tokens, most))
