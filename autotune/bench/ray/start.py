"""Starts a Ray that stays on this machine, or joins the user's cluster."""

import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from autotune.errors import AutotuneError
from autotune.measure.runtime.engine_ray import ON_LOOPBACK, QUIET, write_bootstrap
from autotune.secrets import redact

FOR_ENGINES = {
    # An engine on the CPU may fill the RAM on purpose, and Ray would then kill its worker.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray would lower its workers' priority, and so that of the engine and the client.
    "RAY_worker_niceness": "0",
    # The bench paces the workers' starts. Ray would warn of one for each GPU as if they were a leak.
    "RAY_worker_maximum_startup_concurrency": "4096",
}
# Ray keeps the first token that it sees for the life of the process, so every embedded Ray gets the same.
_EMBEDDED = ON_LOOPBACK | FOR_ENGINES | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
_PREFIX = "autotune-ray-"
OBJECT_STORE_BYTES = 2**28
_LONGEST_TEMP_PATH = 6  # A socket's path may have 107 characters, and Ray and our prefix take the rest.


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """On leaving, an embedded Ray ends. A cluster is only disconnected from."""
    before = dict(os.environ)
    os.environ.update(QUIET if address else QUIET | _EMBEDDED)
    imported_earlier = "ray" in sys.modules
    import ray

    home = None if address else _private_home()
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if ray.is_initialized() or (
            imported_earlier and bool(address) != ray._private.ray_constants.ENABLE_RAY_CLUSTER
        ):
            raise AutotuneError("This process has already set Ray up in another way. Run the study in a fresh one.")
        try:
            if home is None:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            else:
                os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())  # For `pip install --user`.
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=1,
                    num_gpus=0,  # The placer hands out the GPUs, since Ray knows nothing of their links.
                    resources={"TPU": 0},
                    object_store_memory=OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=str(home / "t"),  # Ray opens this folder to every user, so it must lie inside ours.
                )
        except SystemExit:  # While it starts, Ray answers SIGTERM with a handler of its own.
            ray.shutdown()
            raise KeyboardInterrupt from None
        except Exception as error:  # noqa: BLE001  Ray raises many kinds here, plain Exception among them.
            raise AutotuneError(_explain(address, error)) from None
        finally:
            os.environ["HOME"] = before.get("HOME", "")
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # ray.init installs its own.
        try:
            yield
        finally:
            ray.shutdown()
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        if home:
            shutil.rmtree(home, ignore_errors=True)


def _private_home() -> Path:
    """Ray asks cloud metadata addresses who it is, unless its HOME holds this file."""
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp")
    for left in parent.glob(f"{_PREFIX}*-*"):  # By a driver that was killed.
        with suppress(ValueError, OSError):
            if left.owner() == psutil.Process().username() and not psutil.pid_exists(int(left.name.split("-")[2])):
                shutil.rmtree(left)
    home = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=parent))
    write_bootstrap(home)
    return home


def _explain(address: str | None, error: Exception) -> str:
    said = redact(" ".join(str(error).split()))[:500]
    if address is None:
        return f"Ray did not start: {said} Check the free space in /tmp and /dev/shm."
    if "mismatch" in said.lower():
        return f"The Ray cluster at {address} runs other versions. {said} Install the same Ray and Python on all nodes."
    if "token" in said.lower() or "authentic" in said.lower():
        return f"The Ray cluster at {address} refused us. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to its token."
    return f"Cannot join the Ray cluster at {address}: {said} Run autotune on one of its nodes, and check the address."
