"""What runs on a node: looking it over, and one launch at a time. Nothing here needs a shared disk."""

import json
import os
import pwd
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from autotune.engines import ENGINES
from autotune.engines.locate import Found, find, with_toolchain
from autotune.errors import AutotuneError
from autotune.measure.client.pooling import Measurement
from autotune.measure.client.prober import LaunchError, Prober
from autotune.measure.client.session import sessions
from autotune.measure.client.window import Plan
from autotune.measure.quality import text as quality
from autotune.measure.quality import vectors
from autotune.measure.quality.examinee import Examinee
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload
from autotune.measure.runtime import hub_cache
from autotune.measure.runtime.image import ReadyImage, WantedImage, make_ready
from autotune.measure.runtime.server import Order, Server, wait_for_memory
from autotune.records import Cause, Finding, Knobs, Quality, Reference, Startup
from autotune.sizing.hardware import Machine, survey
from autotune.sizing.hub import Source, download
from autotune.web import call


@dataclass(frozen=True)
class Needs:
    """What a study asks of each node, besides the engines' paths."""

    # An engine that has any runs from its first.
    images: Sequence[WantedImage] = ()
    # Where the baseline keeps its models.
    hub_cache: str | None = None
    # For each engine, the baseline's variables that nothing may store or show.
    private: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
    # For each engine, the baseline's other variables.
    variables: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Inspection:
    machine: Machine
    engines: dict[str, Found]
    # Why each other engine or image that was asked for cannot be used.
    missing: dict[str, str]
    environment: dict[str, str] = field(repr=False)
    images: dict[str, ReadyImage] = field(default_factory=dict)
    hub_cache: str | None = None


def inspect(paths: dict[str, str | None], environment: dict[str, str], needs: Needs) -> Inspection:
    machine, engines, missing, images = survey(environment), {}, {}, {}
    idle = [gpu for gpu in machine.gpus if not gpu.busy]
    for name, path in paths.items():
        wanted = [image for image in needs.images if image.engine == name]
        try:
            if wanted:
                images[wanted[0].name] = make_ready(wanted[0], environment, idle)
                engines[name] = images[wanted[0].name].found
            else:
                own = environment | needs.private.get(name, {}) | needs.variables.get(name, {})
                engines[name] = with_toolchain(find(ENGINES[name], path, environment), own)
        except AutotuneError as error:
            missing[name] = str(error)
        for rival in wanted[1:] if name in engines else ():
            try:
                images[rival.name] = make_ready(rival, environment, idle)
            except AutotuneError as error:
                missing[f"--image {rival.name}"] = str(error)
    with hub_cache.using(needs.hub_cache):
        # A container cannot read the token that `hf auth login` has stored.
        token = {"HF_TOKEN": saved} if images and (saved := hub_cache.token()) else {}
        return Inspection(machine, engines, missing, token | environment, images, hub_cache.current())


class Agent:
    """On a cluster, holds a node's GPUs in Ray's books for as long as the study runs."""

    def inspect(self, paths: dict[str, str | None], needs: Needs, on_cpu: bool) -> Inspection:
        import ray

        # The environment that Ray was started in, before it set OMP_NUM_THREADS and the like for its workers.
        started_in = psutil.Process(os.getppid()).environ()
        environment = {name: value for name, value in started_in.items() if not name.startswith("RAY_")}
        if Path(environment.get("HOME", ""), "ray_bootstrap_config.yaml").exists():
            environment["HOME"] = environment.pop("AUTOTUNE_ENGINE_HOME", "") or pwd.getpwuid(os.getuid()).pw_dir
        os.environ["HOME"] = environment.get("HOME", "")  # The weights must go where the engine will look.
        # A cluster may be told not to set CUDA_VISIBLE_DEVICES for its workers.
        ours = [] if on_cpu else ray.get_runtime_context().get_accelerator_ids()["GPU"]
        self._hub_cache = needs.hub_cache
        return inspect(paths, environment | {"CUDA_VISIBLE_DEVICES": ",".join(sorted(ours))}, needs)

    def download(self, source: Source) -> str:
        with hub_cache.using(self._hub_cache):
            return download(source)


class Worker:
    def __init__(self, workload: Workload, tokens: Tokens | None) -> None:
        self._workload, self._tokens = workload, tokens
        with suppress(OSError):  # A cluster's Ray lowers its workers' priority, and only root may take that back.
            os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()))
        # The file has no name, so it goes with this process however that ends.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._server: Server | None = None

    def start(self, order: Order) -> list[str]:
        """Starts the engine and returns its command. It runs offline, unless it may need the hub and that answers."""
        if not (hub_cache.may_fetch(order.launch.flags) and hub_cache.hub_answers()):
            order = replace(order, environment=order.environment | hub_cache.OFFLINE)
        self._server, self._order, self._is_adjusted = None, order, False
        wait_for_memory(order.gpus)
        self._server = Server(order, self._log)
        return self._server.command

    def wait_until_ready(self, salt: int) -> Startup:
        server = self._running()
        endpoint, startup = server.wait_until_ready()
        self._examinee = Examinee(endpoint, self._workload, self._order.stall_s)
        self._may_quantize_cache = bool(self._order.gpus)
        self._prober = Prober(
            endpoint,
            self._workload,
            [gpu.nvml_id for gpu in self._order.gpus],
            lambda: server.process.alive,
            lambda: {member.pid for member in server.process.members()},
        )
        with server.blamed():
            self._prober.warm_up(salt, self._order.stall_s)
        return startup

    def probe(self, plan: Plan) -> Measurement:
        with self._running().blamed():
            self._prober.settle()
            self._prober.warm_up_at(plan := replace(plan, stall_s=self._order.stall_s))
            measurement = self._prober.measure(plan)
            probe = measurement.probe
            if probe.requests_failed > probe.requests_ok and "timed out" not in probe.errors:
                self._check_still_serving()
        self._check_dials()
        return measurement

    def adjust(self, knobs: Knobs) -> None:
        server, endpoint = self._running(), self._prober.endpoint
        assert server.dials, "only a live launch is adjusted"

        def send(path: str, body: dict[str, Any]) -> str:
            status, text = call(endpoint.url + path, endpoint.api_key, json.dumps(body).encode())
            return text if status == 200 else ""

        tiny = [self._prober.tiny(next(sessions(self._workload, 0)), 1)]
        with server.blamed():
            self._prober.settle()
            endpoint.complete(tiny, self._order.stall_s)  # However slow its steps, it has then dropped all before this.
            server.dials.turn(knobs, send)
            self._is_adjusted = True
            endpoint.complete(tiny, self._order.stall_s)
        self._check_dials()

    def reference(self, prompts: list[list[int]], calibrate: bool) -> Reference | None:
        with self._running().blamed():
            if self._workload.task != "generate":
                return vectors.make_reference(self._prober.endpoint, self._workload)
            if self._tokens is None:
                return None
            return quality.make_reference(self._examinee, self._tokens, prompts, calibrate, self._may_quantize_cache)

    def quality(self, reference: Reference, tolerance: float) -> Quality:
        with self._running().blamed():
            if reference.vectors:
                return vectors.check(self._prober.endpoint, self._workload, reference, tolerance)
            assert self._tokens, "a reference needs a tokenizer"
            return quality.check(self._examinee, self._tokens, reference, tolerance, self._may_quantize_cache)

    def new_log(self) -> str:
        return self._server.new_log(whole=not self._server.process.alive) if self._server else ""

    def stop(self) -> str:
        """Gives the rest of the log. May be called while another call runs, which then fails."""
        if self._server:
            self._server.stop()
        return self.new_log()

    def _check_dials(self) -> None:
        if self._is_adjusted and (dials := self._running().dials) and not dials.hold():
            raise LaunchError(
                Finding(Cause.NOT_LIVE, "The running engine ignored its new batch settings.", "Launch it anew.")
            )

    def _check_still_serving(self) -> None:
        """An engine may refuse a load that is too high. If it fails single requests too, the launch is broken."""
        self._prober.settle()
        self._prober.warm_up(int.from_bytes(os.urandom(4)), self._order.stall_s)

    def _running(self) -> Server:
        assert self._server, "start comes first"
        return self._server
