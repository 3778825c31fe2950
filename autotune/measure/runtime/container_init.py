"""The first process of an engine's container: `container_init.py CORES COMMAND...`. It imports nothing of autotune.

It ends when the engine does or when our stdin closes, and the kernel then ends every other process of the container.
So a container stops even if nothing is left outside that could stop it.
"""

import os
import subprocess
import sys
import threading


def _end_with_stdin() -> None:
    while os.read(0, 64):
        pass
    os._exit(0)


def main(cores: str, *command: str) -> None:
    if cores:  # Unlike --cpuset-cpus, this needs no cgroup, which rootless Podman often lacks.
        os.sched_setaffinity(0, map(int, cores.split(",")))
    try:
        engine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"OSError: {error}")
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    pid, status = os.wait()
    while pid != engine.pid:  # Orphans are ours to collect.
        pid, status = os.wait()
    os._exit(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))


if __name__ == "__main__":
    main(*sys.argv[1:])
