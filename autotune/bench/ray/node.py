# mypy: allow-untyped-calls
"""One node of a Ray cluster that autotune makes for itself. RAY_AUTH_MODE and RAY_AUTH_TOKEN must be set."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from autotune.bench.ray.start import FOR_ENGINES, OBJECT_STORE_BYTES, connected
from autotune.measure.runtime.engine_ray import QUIET, write_bootstrap

HEAD_PORT = 6379
_STOP_S = 5


def address_of(head_ip: str) -> str:
    return f"[{head_ip}]:{HEAD_PORT}" if ":" in head_ip else f"{head_ip}:{HEAD_PORT}"


@contextmanager
def running_node(folder: Path, own_ip: str, head_ip: str | None, gpus: int) -> Iterator[subprocess.Popen[bytes]]:
    """Without `head_ip` it is the head, which runs no engines. What Ray prints is in ray.log in the folder."""
    (home := folder / "home").mkdir(exist_ok=True)
    write_bootstrap(home)
    homes = {"HOME": str(home), "AUTOTUNE_ENGINE_HOME": os.environ.get("HOME", "/")}
    role = [f"--address={address_of(head_ip)}", "--num-cpus=1"] if head_ip else []
    role = role or [
        "--head",
        f"--port={HEAD_PORT}",
        "--num-cpus=0",
        "--include-dashboard=false",
        f"--temp-dir={folder}/ray",
    ]
    sizes = [f"--num-gpus={gpus}", '--resources={"TPU": 0}', f"--object-store-memory={OBJECT_STORE_BYTES}"]
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={own_ip}"]
    with (folder / "ray.log").open("wb") as log:
        # Ray would preload its own allocator, and the engines would inherit that.
        environment = os.environ | QUIET | FOR_ENGINES | homes | {"RAY_JEMALLOC_LIB_PATH": ""}
        node = subprocess.Popen([*command, *role, *sizes], env=environment, stdout=log, stderr=log, process_group=0)
    try:
        yield node
    finally:
        # A raylet that is asked to stop tells the head at once. The head takes half a minute to miss a killed one.
        with suppress(psutil.Error):
            for raylet in (each for each in psutil.Process(node.pid).children() if head_ip and each.name() == "raylet"):
                raylet.terminate()
                raylet.wait(_STOP_S)
        with suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        node.wait()


@contextmanager
def watching_workers(address: str) -> Iterator[Callable[[], dict[str, int]]]:
    """Gives a function that lists the live nodes that can run engines, each with its number of GPUs."""
    with connected(address):
        import ray

        def workers() -> dict[str, int]:
            alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            return {name: int(has.get("GPU", 0)) for name, has in alive.items() if has.get("CPU")}

        yield workers
