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
from autotune.engines.dials import DIALS
from autotune.engines.faults import read_faults
from autotune.engines.launch import Launch
from autotune.errors import AutotuneError
from autotune.measure.client import allow_many_files
from autotune.measure.endpoint import Endpoint, call, served_models
from autotune.measure.prober import GpusTaken, LaunchError
from autotune.measure.process import Process
from autotune.records import Finding, Installed, Startup
from autotune.secrets import redact
from autotune.sizing.hardware import Gpu, read_gpus

_MEMORY_WAIT_S = 60
_MEMORY_SLACK_GIB = 0.5
_BUSY_CORES = 0.2
_GROWTH_BYTES = 2**26
_SILENT_STALLS = 4  # A deadlocked collective spins on the CPU, so busy silence has a limit too.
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


def launch_environment(order: Order) -> dict[str, str]:
    environment = order.environment | order.launch.environment | ENGINES[order.launch.engine].tuning_environment
    if order.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.cuda_name for gpu in order.gpus)
    if not order.installed.on_path:  # An engine runs tools such as ninja from its own environment.
        environment["PATH"] = f"{Path(order.installed.executable).parent}:{environment.get('PATH', '')}"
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
        self._claim = ExitStack()
        port = claim_port(self._claim, self._engine.side_ports(order.launch.flags))
        self._url = f"http://{LOOPBACK}:{port}"
        self._began = monotonic()
        self._sent_bytes = 0
        launch, environment = order.launch, launch_environment(order)
        self._scratch = tempfile.TemporaryDirectory(prefix="autotune-") if launch.live else None
        self.dials = DIALS[launch.engine](Path(self._scratch.name)) if self._scratch else None
        if self.dials:
            launch = dataclasses.replace(launch, flags=launch.flags | self.dials.flags)
            environment |= self.dials.environment(environment)
        self.command = launch.argv(order.installed.executable, LOOPBACK, port)
        allow_many_files()
        log.seek(0)
        log.truncate()
        self.process = Process(self.command, environment, log, order.cores)

    def wait_until_ready(self) -> tuple[Endpoint, Startup]:
        """A start may take any time, as long as it makes progress."""
        stall_s, api_key = self._order.stall_s, self._order.environment.get("VLLM_API_KEY")
        size, (cpu_s, resident) = 0, (0.0, 0)
        spoke = worked = looked = monotonic()
        while call(self._url + self._engine.ready_path, api_key, timeout_s=5)[0] != 200:
            if not self.process.alive:
                raise LaunchError(self.why_it_died())
            now = monotonic()
            if size < (size := self._log_size()):
                spoke = now
            if now - looked > min(stall_s / 4, 2):
                before, (cpu_s, resident) = (cpu_s, resident), self.process.work_done()
                if cpu_s - before[0] > _BUSY_CORES * (now - looked) or resident - before[1] > _GROWTH_BYTES:
                    worked = now
                looked = now
            if now - max(spoke, worked) > stall_s or now - spoke > _SILENT_STALLS * stall_s:
                evidence = f"The start made no progress for {now - spoke:.0f} s."
                raise LaunchError(self.fault() or Finding("hang", evidence, "See the log, or raise --stall-timeout."))
            time.sleep(min(0.02 + (now - self._began) / 20, 0.5))
        startup = self._engine.read_log(self._text())
        try:
            served = served_models(self._url, api_key)[0]
        except AutotuneError as error:
            raise LaunchError(Finding("request_error", str(error), "See the engine's log.")) from None
        contexts = [each for each in (startup.context, served.get("max_model_len")) if isinstance(each, int)]
        startup = replace(startup, seconds=monotonic() - self._began, context=min(contexts, default=None))
        self.process.members()
        return Endpoint(self._url, str(served["id"]), self._engine.name, startup.context, api_key), startup

    def stop(self) -> None:
        self.process.stop()
        self._claim.close()
        if self._scratch:
            self._scratch.cleanup()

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
        return redact(data[: len(data) - unfinished].decode(errors="replace"), self._order.environment)

    def _text(self) -> str:
        return redact(self._read(0, self._log_size()).decode(errors="replace"), self._order.environment)

    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _read(self, start: int, end: int) -> bytes:
        """A very long stretch loses its middle. The engine shares the file's position, so it must not move."""
        file, half = self._log.fileno(), _MAX_LOG_BYTES // 2
        if end - start <= _MAX_LOG_BYTES:
            return os.pread(file, end - start, start)
        return os.pread(file, half, start) + b"\n[...]\n" + os.pread(file, half, end - half)
