"""`autotune bench`: one probe of a server, or its capacity. The server runs already, or is launched for it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import structlog

from autotune.capacity.steps import FACTORS, StepPrior
from autotune.engines import engine_of
from autotune.engines.base import Setting
from autotune.engines.help import check
from autotune.engines.isolation import check_isolation
from autotune.engines.launch import render
from autotune.engines.locate import find
from autotune.errors import AutotuneError, InputError
from autotune.estimates import Promise
from autotune.jobs.understood import announce
from autotune.measure.client.connection import most_connections
from autotune.measure.client.endpoint import Endpoint, discover
from autotune.measure.client.load import allow_many_files
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.prober import LaunchError, Prober, request_failure
from autotune.measure.client.window import Plan
from autotune.measure.requests.served import asked_task, for_adapters, for_task
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.image import WantedImage, make_ready
from autotune.measure.runtime.runtimes import HostRuntime, Runtime
from autotune.measure.runtime.server import Order, Server
from autotune.records import Probe
from autotune.search.goal import Goal
from autotune.sizing.hardware import survey
from autotune.sizing.hub import Source, describe, locate
from autotune.sizing.model import Model, read_model
from autotune.spec.deployed.read import read_deployed
from autotune.spec.deployed.record import Container
from autotune.spec.deployed.site import DEVICE_VARIABLES
from autotune.spec.limits import Statistic, parse_limits, parse_seconds
from autotune.spec.study import TrafficSpec

_WINDOW_S, _MOST_PROBES = 30, 16
_STILL_RISING = 1.2
# By whether tokens are streamed.
_SHOWN = {True: (Statistic("ttft", 95), Statistic("tpot", 95)), False: (Statistic("e2e", 95),)}
log = structlog.get_logger()


def bench(
    spec: TrafficSpec,
    url: str | None = None,
    command: str | None = None,
    model: str | None = None,
    requests: int | None = None,
) -> tuple[Probe, bool | None]:
    """The probe, and whether it met the limits if there are any."""
    if requests is not None and requests < 1:
        raise InputError("--requests must be 1 or more.")
    if spec.pattern in ("poisson", "bursty") and not spec.rate:
        raise InputError(f"{spec.pattern.capitalize()} arrivals need a rate. Add --rate R, in requests per second.")
    allow_many_files()
    if (spec.concurrency or 0) > (most := most_connections()):
        raise InputError(
            f"Each user takes an open file, and there is room for {most:,}. Raise `ulimit -n`, or use fewer."
        )
    limits = tuple(parse_limits(spec.slo or ""))
    with _serving(spec, url, command, model) as (prober, _):
        workload = prober.workload
        load = spec.rate or spec.concurrency or (workload.recorded_rate if spec.pattern == "trace" else None) or 1
        judged = tuple(limit.statistic for limit in limits) or _SHOWN[workload.task == "generate"]
        plan = Plan(
            load,
            spec.pattern,
            _new_salt(),
            window_s=_window_s(spec),
            stall_s=spec.stall_s,
            statistics=judged,
            requests=requests,
        )
        # A server that fails requests is measured all the same: the failures are the result.
        probe = prober.probe(plan, tolerant=True)
    return probe, Goal(limits=limits).meets(probe) if limits else None


@dataclass(frozen=True)
class Gauged:
    arrivals: str
    limits: str
    # None if the server breaks the limits at every load.
    promise: Promise | None
    probes: list[Probe]


def bench_capacity(
    spec: TrafficSpec, url: str | None = None, command: str | None = None, model: str | None = None
) -> Gauged:
    """Nothing is known of the server's hardware or flags, so the simulation starts from a rough guess."""
    from autotune.capacity.estimate import GPU_NOISE  # Numba takes a second to load, which one probe can do without.
    from autotune.capacity.load import Terms
    from autotune.capacity.promise import promise_of
    from autotune.measure.gauge import Gauge, highest_sent, least_requests

    if not spec.slo:
        raise InputError(
            "A capacity is the highest rate within limits. Add them, as in --slo ttft_p95=1s,tpot_p95=50ms."
        )
    if spec.rate or spec.concurrency:
        raise InputError("--capacity searches for the load. Drop --rate and --concurrency.")
    with _serving(spec, url, command, model) as (prober, served):
        workload = prober.workload
        terms = Terms(
            workload.requests, spec.arrivals or "poisson", tuple(parse_limits(spec.slo)), workload.recorded_gaps
        )
        prior = StepPrior.guessed(replace(served, task=workload.task), workload.lengths)
        gauge = Gauge(prior, np.zeros(len(FACTORS)), terms, GPU_NOISE, _window_s(spec))

        def probe(plan: Plan, draw: int) -> tuple[Plan, Probe, list[Measurement]]:
            log.info(f"Probing at a load of {plan.load:g} ({'users' if plan.users else 'requests/s'}).")
            prober.settle()
            prober.warm_up_at(plan := replace(plan, salt=_new_salt(), draw=draw, stall_s=spec.stall_s))
            measurement = prober.measure(plan)
            return plan, measurement.probe, [measurement]

        # Users who wait for their answers cannot flood a server. They show its batch cap, and the most that it serves.
        ramp = [probe(gauge.plan_alone(), 0)]
        while _has_room([each[1] for each in ramp], Goal(limits=terms.limits)):
            ramp.append(probe(replace(ramp[-1][0], load=2 * ramp[-1][0].load), len(ramp)))
        if batch := _batch_cap(ramp[0][1], ramp[-1][1]):
            gauge.prior = replace(prior, scheduler=prior.scheduler.changed(batch=batch))
        for told in {0: ramp[0], len(ramp) - 1: ramp[-1]}.values():
            gauge.tell(*told)
        most = ramp[-1][0].load if terms.is_closed else float(f"{max(each[1].requests_per_s for each in ramp):.3g}")
        for draw in range(len(ramp), len(ramp) + _MOST_PROBES):
            if gauge.capacity is None:
                raise LaunchError(request_failure(next(iter(ramp[0][1].errors), "timed out")))
            if not gauge.is_worth_more(least_requests=least_requests(terms.statistics)):
                break
            plan = gauge.plan()
            plan = plan if plan.load <= most else replace(plan, load=most, in_flight=0)
            gauge.tell(*probe(plan, draw))
    capacities = [gauge.capacity] if gauge.capacity and gauge.has_measured else []
    promise = promise_of(capacities, terms, highest_sent(gauge.probes), 1, are_fresh=False)
    return Gauged(terms.arrivals, spec.slo, promise, gauge.probes)


def _has_room(ramp: list[Probe], goal: Goal) -> bool:
    """Whether twice the users might be served faster within the limits."""
    is_rising = len(ramp) < 2 or ramp[-1].requests_per_s > _STILL_RISING * ramp[-2].requests_per_s
    return is_rising and goal.meets(ramp[-1]) and 2 * ramp[-1].load <= most_connections()


def _batch_cap(alone: Probe, full: Probe) -> int | None:
    """By Little's law, how many requests the server works on at once, if that is far fewer than it was sent."""
    if not (full.tpot_ms.mean and full.e2e_ms.mean and full.ttft_ms.mean and alone.ttft_ms.mean):
        return None
    running = full.requests_per_s * (full.e2e_ms.mean - full.ttft_ms.mean + alone.ttft_ms.mean) / 1000
    return max(round(running), 1) if running < full.load / _STILL_RISING else None


def _new_salt() -> int:
    """The server's prefix cache remembers earlier runs."""
    return int.from_bytes(os.urandom(4))


def _window_s(spec: TrafficSpec) -> float:
    return parse_seconds(spec.probe_time, "probe_time") if spec.probe_time else _WINDOW_S


@contextmanager
def _serving(
    spec: TrafficSpec, url: str | None, command: str | None, model: str | None
) -> Iterator[tuple[Prober, Model]]:
    """A warm server with the workload fitted to it, and its model as far as that is known."""
    if bool(url) == bool(command):
        raise InputError("Give either --url for a running server, or --command to launch one.")
    traffic = read_rows(spec)
    tokens = Tokens.of(locate(spec.tokenizer)) if spec.tokenizer else None
    if spec.tokenizer and tokens is None:
        raise InputError(f"{spec.tokenizer} has no tokenizer.json. Give --tokenizer a model that has one.")
    with ExitStack() as stack:
        server = None
        try:
            if command:
                server, endpoint, gpus, source = stack.enter_context(_launched(command, spec.stall_s))
            else:
                endpoint, gpus = discover(url or "", model), []
                source = endpoint.root or endpoint.model
            located = {name: _located(name) for name in {source, model or endpoint.model}}
            # A server does not say what it does. Its model may, though flags can make any model embed.
            served = _described(located[source])
            task = asked_task(spec, traffic) if served.task == "generate" else served.task
            spec, traffic = for_task(spec, traffic, task)
            tokens = tokens or _own_tokens(located[model or endpoint.model]) or _own_tokens(located[source])
            workload = for_adapters(prepare(spec, traffic, tokens, task=task), endpoint.adapters, endpoint.model)
            for note in workload.notes:
                log.warning(note)
            for remark in workload.remarks:
                log.info(remark)
            if traffic.served and endpoint.context and (fitting := workload.within(endpoint.context)).items:
                if too_long := len(workload.items) - len(fitting.items):
                    log.warning(f"{too_long} estimated requests are longer than the context, and were left out.")
                workload = fitting
            if endpoint.context and workload.longest_tokens > endpoint.context:
                raise InputError(
                    f"The workload's longest request has {workload.longest_tokens:,} tokens, and the server's context "
                    f"is {endpoint.context:,}. Shorten it with --input-tokens and --output-tokens."
                )
            prober = Prober(endpoint, workload, gpus)
            if server:
                prober = replace(prober, alive=lambda: server.process.alive)
                stack.enter_context(server.blamed())
            log.info(f"Measuring {endpoint.model} at {endpoint.url}", workload=str(workload))
            prober.warm_up(_new_salt(), spec.stall_s, tolerant=True)
            yield prober, served
            stack.close()
        except LaunchError as error:
            finding = server.why_it_died() if server and not server.process.alive else error.finding
            raise AutotuneError(f"The engine failed ({finding.cause}): {finding.evidence} {finding.remedy}") from None


def _located(model: str) -> Source | None:
    """A served name need not be a model's."""
    try:
        return locate(model) if "/" in model or Path(model).is_dir() else None
    except AutotuneError:
        return None


def _described(model: Source | None) -> Model:
    with suppress(AutotuneError):
        return describe(model) if model else read_model({})
    return read_model({})


def _own_tokens(model: Source | None) -> Tokens | None:
    """Without a tokenizer, a preset is random tokens, and a file asks for one."""
    try:
        return Tokens.of(model) if model else None
    except AutotuneError:
        return None


@contextmanager
def _launched(text: str, stall_s: float) -> Iterator[tuple[Server, Endpoint, list[int | str], str]]:
    """The user's command as it is, but on a loopback port of our choosing."""
    deployed = read_deployed(text)
    announce(deployed)
    command = deployed.parsed
    engine = engine_of(command)
    own = engine.understand(command)
    if own.model is None:
        raise InputError("The command names no model. Add it after the engine's own words.")
    settings = {name: value for name, value in command.environment.items() if name not in DEVICE_VARIABLES}
    environment = {**os.environ, **deployed.private, **command.environment} if not deployed.image else dict(os.environ)
    machine = survey(environment)
    runtime: Runtime = HostRuntime()
    if deployed.image:
        wanted = WantedImage(engine.name, deployed.image, None, own.executable, deployed.container or Container())
        ready = make_ready(wanted, environment, machine.gpus)
        found, runtime = ready.found, ready.runtime
        for note in ready.notes:
            log.warning(note)
    else:
        found = find(engine, own.executable, environment)
    for name, value in own.knobs.items():
        check(found.flags, engine.name, name, value)
    installed = msgspec.structs.replace(found.installed, environment=found.installed.environment | settings)
    launch = render(engine.name, own.knobs, own.model, own.revision, installed).instrumented(found.flags)
    for note in check_isolation(engine, own.knobs, [*launch.environment, *deployed.private]):
        log.warning(note)
    size = engine.shape(own.knobs, Setting(read_model({}), machine.card(None), installed.version)).gpus
    gpus = [gpu.nvml_id for gpu in machine.gpus[:size]]
    with tempfile.TemporaryFile() as log_file:
        lent = tuple(machine.gpus[:size]) if deployed.image else ()
        order = Order(launch, installed, environment, stall_s, lent, runtime=runtime, private=deployed.private)
        server = Server(order, log_file)
        log.info(f"Starting {engine.name} {installed.version}.")
        try:
            yield server, server.wait_until_ready()[0], gpus, own.model
        finally:
            server.stop()
