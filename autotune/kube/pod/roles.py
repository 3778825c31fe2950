"""The head runs the usual command on a Ray cluster. A worker lends that its GPUs for as long as they are needed."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from autotune.bench.ray.node import HEAD_PORT, address_of, running_node, watching_workers
from autotune.errors import FAILED, INTERRUPTED, AutotuneError
from autotune.kube.pod.places import ENDING, GIVEN, INTERRUPT, PROGRESS, RECEIVED, REFUSAL, STATE, STOPPED, WORK
from autotune.store.folder import write_atomically

# While the head listens here, the study is over. It says nothing, and reads nothing.
_OVER_PORT = 6378
# How long a worker holds its GPUs without a head, and a head waits for its workers, which may need new nodes.
_HEAD_S, _WORKERS_S = 10 * 60, 30 * 60
# After the end, the time that an attached client has to fetch the study from a head that keeps it on a claim.
_FETCH_S = 10
_STOP_S, _TICK_S, _MISSES = 20, 0.5, 3


def head(own_ip: str) -> None:
    while not (RECEIVED.exists() or INTERRUPT.exists()):
        time.sleep(_TICK_S)
    order = json.loads((GIVEN / "order.json").read_text())
    (file := WORK / "settings.yaml").write_text(json.dumps(order["settings"]))
    command = [sys.executable, "-P", "-m", "autotune", order["command"], str(file), *order["flags"]]
    with running_node(WORK, own_ip, None, 0) as node:
        os.environ["RAY_ADDRESS"] = address_of(own_ip)  # What the study's `ray_address: auto` then means.
        while not _answers(own_ip, HEAD_PORT):
            _check(node)
        with watching_workers(address_of(own_ip)) as workers:
            code, error = _see_through(command, order["gpus"], workers)
        write_atomically(ENDING, json.dumps({"code": code, "error": error}))
        over = socket.create_server((own_ip, _OVER_PORT), family=socket.AF_INET6 if ":" in own_ip else socket.AF_INET)
    over.settimeout(_TICK_S)
    leave = time.monotonic() + (_FETCH_S if STATE.is_symlink() else float("inf"))
    while time.monotonic() < leave:
        with suppress(TimeoutError):
            over.accept()[0].close()


def _see_through(command: list[str], gpus: int, workers: Callable[[], dict[str, int]]) -> tuple[int, str | None]:
    """The command's status and error. When a worker is lost, it is stopped, and resumed once there is another."""
    while True:
        give_up = time.monotonic() + _WORKERS_S
        while not (INTERRUPT.exists() or ((team := workers()) and sum(team.values()) >= gpus)):
            if time.monotonic() > give_up:
                return FAILED, "The study's pods were lost, and no others came. Run the same command to resume."
            time.sleep(_TICK_S)
        if INTERRUPT.exists():
            return INTERRUPTED, None
        with PROGRESS.open("ab") as progress:
            began = progress.tell()
            study = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=progress)
        try:
            while study.poll() is None and not INTERRUPT.exists() and team.keys() <= workers().keys():
                time.sleep(_TICK_S)
        finally:
            study.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                study.wait(_STOP_S)
            study.kill()
        if not INTERRUPT.exists() and (study.wait() == 0 or team.keys() <= workers().keys()):
            _, found, error = f"\n{PROGRESS.read_bytes()[began:].decode(errors='replace')}".rpartition("\nerror: ")
            return study.returncode, error.strip() if found else None


def worker(own_ip: str, head_name: str, gpus: int) -> None:
    """A head that was evicted comes back at another address, with a new Ray."""
    give_up = time.monotonic() + _HEAD_S
    while not _answers(head_ip := _resolve(head_name), _OVER_PORT):
        if head_ip and _answers(head_ip, HEAD_PORT):
            with running_node(WORK, own_ip, head_ip, gpus) as node:
                misses = 0
                while misses < _MISSES and node.poll() is None and not _answers(head_ip, _OVER_PORT):
                    misses = 0 if _answers(head_ip, HEAD_PORT) else misses + 1
                    time.sleep(1)
                if misses == 0 and not _answers(head_ip, _OVER_PORT) and _answers(head_ip, HEAD_PORT):
                    _check(node)
            give_up = time.monotonic() + _HEAD_S
        elif time.monotonic() > give_up:
            raise AutotuneError(
                f"The pods cannot reach each other, or the head {head_name} is gone. If the namespace denies "
                "egress, allow DNS, and traffic between pods with the label autotune/study."
            )
        time.sleep(_TICK_S)


def _check(node: subprocess.Popen[bytes]) -> None:
    time.sleep(_TICK_S)
    if node.poll() is not None:
        said = " ".join((WORK / "ray.log").read_text(errors="replace").split())
        raise AutotuneError(f"Ray ended in the pod ({said[-400:]}). Check the pod's memory, and run the command again.")


def _resolve(name: str) -> str | None:
    with suppress(OSError):
        return str(socket.getaddrinfo(name, None)[0][4][0])
    return None


def _answers(host: str | None, port: int) -> bool:
    if host:
        with suppress(OSError), socket.create_connection((host, port), timeout=2):
            return True
    return False


def main(role: str, *arguments: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
    own_ip = os.environ["AUTOTUNE_POD_IP"]
    # They are for the user's own Ray, and for the client, which tells people of a night.
    for name in [name for name in os.environ if name.startswith(("RAY_", "AUTOTUNE_WEBHOOK_"))]:
        del os.environ[name]
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=(GIVEN / "token").read_text())
    try:
        head(own_ip) if role == "head" else worker(own_ip, arguments[0], int(arguments[1]))
    except AutotuneError as error:
        sys.exit(f"{REFUSAL}{error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
