"""`autotune bench`: one probe of a running server, or of a command that is launched for it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import structlog

from autotune.engines import engine_of
from autotune.engines.base import Setting
from autotune.engines.help import check
from autotune.engines.isolation import check_isolation
from autotune.engines.launch import render
from autotune.engines.locate import find
from autotune.errors import AutotuneError, InputError
from autotune.jobs.understood import announce
from autotune.measure.client.connection import most_connections
from autotune.measure.client.endpoint import Endpoint, discover
from autotune.measure.client.load import allow_many_files
from autotune.measure.client.prober import LaunchError, Prober
from autotune.measure.client.window import Plan
from autotune.measure.requests.served import asked_task, for_adapters, for_task
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.image import WantedImage, make_ready
from autotune.measure.runtime.runtimes import HostRuntime, Runtime
from autotune.measure.runtime.server import Order, Server
from autotune.records import Probe, Task
from autotune.search.goal import Goal
from autotune.sizing.hardware import survey
from autotune.sizing.hub import Source, describe, locate
from autotune.sizing.model import read_model
from autotune.spec.deployed.read import read_deployed
from autotune.spec.deployed.record import Container
from autotune.spec.deployed.site import DEVICE_VARIABLES
from autotune.spec.limits import Statistic, parse_limits, parse_seconds
from autotune.spec.study import TrafficSpec
from autotune.spec.workload import Traffic

_WINDOW_S = 30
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
    if bool(url) == bool(command):
        raise InputError("Give either --url for a running server, or --command to launch one.")
    if requests is not None and requests < 1:
        raise InputError("--requests must be 1 or more.")
    if spec.pattern in ("poisson", "bursty") and not spec.rate:
        raise InputError(f"{spec.pattern.capitalize()} arrivals need a rate. Add --rate R, in requests per second.")
    allow_many_files()
    if (spec.concurrency or 0) > (most := most_connections()):
        raise InputError(
            f"Each user takes an open file, and there is room for {most:,}. Raise `ulimit -n`, or use fewer."
        )
    traffic, limits = read_rows(spec), tuple(parse_limits(spec.slo or ""))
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
            task = _task(spec, traffic, located[source])
            spec, traffic = for_task(spec, traffic, task)
            tokens = tokens or _own_tokens(located[model or endpoint.model]) or _own_tokens(located[source])
            workload = for_adapters(prepare(spec, traffic, tokens, task=task), endpoint.adapters, endpoint.model)
            for note in workload.notes:
                log.warning(note)
            if traffic.served and endpoint.context and (fitting := workload.within(endpoint.context)).items:
                if too_long := len(workload.items) - len(fitting.items):
                    log.warning(f"{too_long} estimated requests are longer than the context, and were left out.")
                workload = fitting
            if endpoint.context and workload.longest_tokens > endpoint.context:
                raise InputError(
                    f"The workload's longest request has {workload.longest_tokens:,} tokens, and the server's context "
                    f"is {endpoint.context:,}. Shorten it with --input-tokens and --output-tokens."
                )
            load = spec.rate or spec.concurrency or (workload.recorded_rate if spec.pattern == "trace" else None) or 1
            plan = Plan(
                load=load,
                arrivals=spec.pattern,
                salt=int.from_bytes(os.urandom(4)),  # The server's prefix cache remembers earlier runs.
                window_s=parse_seconds(spec.probe_time, "probe_time") if spec.probe_time else _WINDOW_S,
                stall_s=spec.stall_s,
                statistics=tuple(limit.statistic for limit in limits) or _SHOWN[task == "generate"],
                requests=requests,
            )
            prober = Prober(endpoint, workload, gpus)
            if server:
                prober = replace(prober, alive=lambda: server.process.alive)
                stack.enter_context(server.blamed())
            log.info(f"Measuring {endpoint.model} at {endpoint.url}", workload=str(workload), load=f"{load:g}")
            # A server that fails requests is measured all the same: the failures are the result.
            prober.warm_up(plan.salt, spec.stall_s, tolerant=True)
            probe = prober.probe(plan, tolerant=True)
            stack.close()
        except LaunchError as error:
            finding = server.why_it_died() if server and not server.process.alive else error.finding
            raise AutotuneError(f"The engine failed ({finding.cause}): {finding.evidence} {finding.remedy}") from None
    return probe, Goal(limits=limits).meets(probe) if limits else None


def _located(model: str) -> Source | None:
    """A served name need not be a model's."""
    try:
        return locate(model) if "/" in model or Path(model).is_dir() else None
    except AutotuneError:
        return None


def _task(spec: TrafficSpec, traffic: Traffic, model: Source | None) -> Task:
    """A server does not say what it does. Its model may, and flags can turn one that writes into one that embeds."""
    task = asked_task(spec, traffic)
    with suppress(AutotuneError):
        own = describe(model).task if model else "generate"
        return task if own == "generate" else own
    return task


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
