"""One engine from its start to its stop."""

import dataclasses
import os
import random
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import IO

from msgspec.structs import replace

from autotune.engines import ENGINES
from autotune.engines.base import LOOPBACK
from autotune.engines.faults import read_faults
from autotune.engines.isolation import isolated_environment, isolated_flags
from autotune.engines.launch import Launch
from autotune.errors import AutotuneError
from autotune.measure.client.endpoint import Endpoint, served_models
from autotune.measure.client.load import allow_many_files
from autotune.measure.client.prober import GpusTaken, LaunchError
from autotune.measure.runtime import hub_cache
from autotune.measure.runtime.engine_ray import confined, may_start_ray
from autotune.measure.runtime.mounts import model_paths, named_paths, same_path
from autotune.measure.runtime.progress import Progress
from autotune.measure.runtime.runtimes import HostRuntime, Resources, Runtime
from autotune.records import Finding, Installed, Startup
from autotune.secrets import redact, revealed
from autotune.sizing.hardware import Gpu, read_gpus
from autotune.web import call

_MEMORY_WAIT_S = 60
_MEMORY_SLACK_GIB = 0.5
_MAX_LOG_BYTES = 2**23
_DYING_S = 0.5


@dataclass(frozen=True)
class Order:
    """What to launch, and where."""

    launch: Launch
    installed: Installed
    # What the engine inherits.
    environment: dict[str, str] = field(repr=False)
    stall_s: float
    gpus: tuple[Gpu, ...] = ()
    cores: tuple[int, ...] = ()
    runtime: Runtime = field(default_factory=HostRuntime)
    # The folder into which its model was downloaded.
    hub_cache: str | None = None
    # The baseline's variables that nothing may store or show.
    private: dict[str, str] = field(default_factory=dict, repr=False)


def launch_environment(order: Order) -> dict[str, str]:
    engine = ENGINES[order.launch.engine]
    environment = order.runtime.inherited(order.environment) | order.private | order.launch.environment
    environment = isolated_environment(engine, environment) | engine.tuning_environment
    if order.hub_cache:
        environment |= hub_cache.pointed_at(order.hub_cache, environment)
    executable = Path(order.installed.executable)
    if not order.installed.on_path and executable.is_absolute():  # It runs tools such as ninja from its own folder.
        environment["PATH"] = f"{executable.parent}:{environment.get('PATH', '')}"
    if any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        # SGLang warms itself up over HTTP, and ends itself if a proxy answers in its place.
        direct = environment.get("no_proxy") or environment.get("NO_PROXY")
        direct = direct if direct == "*" else ",".join(filter(None, [direct, LOOPBACK, "localhost"]))
        environment |= {"no_proxy": direct, "NO_PROXY": direct}
    return environment | {"PYTHONUNBUFFERED": "1"}


def claim_port(claims: ExitStack, side_ports: Sequence[int] = ()) -> int:
    """A free port from below the range that the kernel hands out, so that no outgoing connection can take it.

    The ports at the distances `side_ports` are free too. An engine may bind them only minutes later. Until `claims` is
    closed, the names of its sockets keep other launches off them.
    """
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with ExitStack() as attempt, suppress(OSError):
            for taken in (port + distance for distance in (0, *side_ports)):
                with socket.socket() as trial:
                    trial.bind((LOOPBACK, taken))
                attempt.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0autotune-port-{taken}")
            claims.push(attempt.pop_all())
            return port


def free_port() -> int:
    with ExitStack() as claims:
        return claim_port(claims)


def wait_for_memory(gpus: tuple[Gpu, ...], timeout_s: float = _MEMORY_WAIT_S) -> None:
    """Until the GPUs are as empty as they were when the study began."""
    until = monotonic() + timeout_s
    while True:
        pairs = zip(gpus, read_gpus([gpu.nvml_id for gpu in gpus]), strict=False)
        held = [(gpu, used) for gpu, now in pairs if (used := now.used_gib or 0) > gpu.used_gib + _MEMORY_SLACK_GIB]
        if not held:
            return
        if monotonic() > until:
            evidence = ", ".join(f"GPU {gpu.index} has {used:.1f} GiB in use" for gpu, used in held)
            finding = Finding("gpu_busy", evidence, "Find the process with nvidia-smi, and end it.")
            raise GpusTaken(finding, [gpu.index for gpu, _ in held])
        time.sleep(0.2)


class Server:
    def __init__(self, order: Order, log: IO[bytes]) -> None:
        self._order, self._engine, self._log = order, ENGINES[order.launch.engine], log
        if reason := self._engine.unsafe(order.launch.flags):
            raise LaunchError(Finding("bad_flag", "It was not launched.", reason))
        self._claim = ExitStack()
        port = claim_port(self._claim, self._engine.side_ports(order.launch.flags))
        self._url = f"http://{LOOPBACK}:{port}"
        self._began = monotonic()
        self._sent_bytes = 0
        launch = dataclasses.replace(order.launch, flags=isolated_flags(self._engine, order.launch.flags))
        environment = launch_environment(order)
        self._secrets, self._unstored = order.environment | environment, list(order.private.values())
        mounts = model_paths(launch)
        if order.hub_cache and Path(order.hub_cache).is_dir():
            # Offline it only reads, and then a container's root leaves no files there that the user cannot remove.
            mounts.append(same_path(order.hub_cache, read_only=environment.get("HF_HUB_OFFLINE") == "1"))
        if may_start_ray(launch, environment):
            home = Path(self._claim.enter_context(tempfile.TemporaryDirectory(prefix="autotune-")))
            variables, files = confined(home, environment, order.runtime)
            environment, mounts = environment | variables, mounts + files
        self.dials = None
        if launch.live and self._engine.dials:
            scratch = Path(self._claim.enter_context(tempfile.TemporaryDirectory(prefix="autotune-")), "dials")
            scratch.mkdir()
            scratch.chmod(0o777)  # For an image's own user. The folder above it keeps the host's users out.
            self.dials = self._engine.dials(scratch)
            launch = dataclasses.replace(launch, flags=launch.flags | self.dials.flags)
            environment |= self.dials.environment(environment)
            mounts += [same_path(scratch, read_only=False), *map(same_path, self.dials.plugins)]
        self.command = launch.argv(order.installed.executable, LOOPBACK, port)
        allow_many_files()
        log.seek(0)
        log.truncate()
        self._api_key = environment.get(self._engine.api_key)
        resources = Resources(order.gpus, order.cores, mounts, named_paths(launch), launch.shm_gib)
        self.process = order.runtime.start(revealed(self.command, environment), environment, log, resources)

    def wait_until_ready(self) -> tuple[Endpoint, Startup]:
        """A start may take any time, as long as it makes progress."""
        ready, api_key = self._url + self._engine.ready_path_at(self._order.installed.version), self._api_key
        progress, heard = Progress(self.process, self._order.stall_s, monotonic()), 0
        while call(ready, api_key, timeout_s=5)[0] != 200:
            if not self.process.alive:
                raise LaunchError(self.why_it_died())
            now, news = monotonic(), self._read(heard, size := self._log_size())
            progress.hear(news.decode(errors="replace"), now)
            heard = size
            if progress.has_stalled(now):
                evidence = f"The start made no progress for {now - progress.advanced:.0f} s."
                raise LaunchError(self.fault() or Finding("hang", evidence, "See the log, or raise --stall-timeout."))
            time.sleep(min(0.02 + (now - self._began) / 20, 0.5))
        startup = self._engine.read_log(self._text())
        try:
            served, *others = served_models(self._url, api_key)
        except AutotuneError as error:
            raise LaunchError(Finding("request_error", str(error), "See the engine's log.")) from None
        contexts = [each for each in (startup.context, served.get("max_model_len")) if isinstance(each, int)]
        startup = replace(startup, seconds=monotonic() - self._began, context=min(contexts, default=None))
        self.process.members()
        adapters = tuple(str(each["id"]) for each in others)
        return Endpoint(self._url, str(served["id"]), self._engine.name, startup.context, api_key, adapters), startup

    def stop(self) -> None:
        self.process.stop()
        self._claim.close()

    def fault(self) -> Finding | None:
        """The root cause in its log, if that names one."""
        faults = read_faults(self._text(), [self._engine])
        return next((fault for fault in faults if fault.severity == "error"), None)

    def why_it_died(self) -> Finding:
        status = self.process.exit_status
        how = (
            f"was ended by {signal.Signals(-status).name}" if status and status < 0 else f"exited with status {status}"
        )
        last_words = self._text().strip().rpartition("\n")[2][-300:]
        return self.fault() or Finding(
            "crash", f"The engine {how}. Its last line: {last_words}", "See the engine's log."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """When requests fail because the engine died, its death is the finding."""
        try:
            yield
        except LaunchError:
            time.sleep(_DYING_S)
            if self.process.alive:
                raise
        if not self.process.alive:
            raise LaunchError(self.why_it_died())

    def new_log(self, whole: bool) -> str:
        """What it has logged since the last call, without secrets. An unfinished line waits, unless `whole`."""
        data = self._read(self._sent_bytes, size := self._log_size())
        unfinished = 0 if whole else len(data) - data.rfind(b"\n") - 1
        self._sent_bytes = size - unfinished
        return redact(data[: len(data) - unfinished].decode(errors="replace"), self._secrets, self._unstored)

    def _text(self) -> str:
        return redact(self._read(0, self._log_size()).decode(errors="replace"), self._secrets, self._unstored)

    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _read(self, start: int, end: int) -> bytes:
        """A very long stretch loses its middle. The engine shares the file's position, so it must not move."""
        file, half = self._log.fileno(), _MAX_LOG_BYTES // 2
        if end - start <= _MAX_LOG_BYTES:
            return os.pread(file, end - start, start)
        return os.pread(file, half, start) + b"\n[...]\n" + os.pread(file, half, end - half)
