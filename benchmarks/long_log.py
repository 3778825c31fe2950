"""The time and the peak memory of `autotune doctor --log` on very long logs, each with one fault in its middle.

Usage: python benchmarks/long_log.py [--mb 500]. The log goes through a pipe, so it takes no disk.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import IO

MOST_MB = 300
_FAULT = "\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 MiB.\n"
_PREFIX = "(APIServer pid=7) {} 01-02 03:04:05 [serving.py:9] "
_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_STATS = "Engine 000: Running: {} reqs, Waiting: 0 reqs, GPU KV cache usage: 9.5%, Prefix cache hit rate: 0.5%\n"
_SHAPES: dict[str, Callable[[int], str]] = {
    "repeating lines": lambda number: _PREFIX.format("INFO") + _STATS.format(number % 200),
    "every line distinct": lambda number: _PREFIX.format("INFO") + f"Answered {number:020} ".translate(_LETTERS) + "\n",
    "long distinct errors": lambda number: f"KeyError: {number:020} ".translate(_LETTERS) + "😀 word " * 400 + "\n",
    "no line ends": lambda _: "x" * 1000,
}


def write(pipe: IO[bytes], shape: Callable[[int], str], size: int) -> None:
    number = 0
    for ending in (_FAULT, ""):
        written = 0
        while written < size / 2:
            written += pipe.write("".join(map(shape, range(number, number + 100))).encode())
            number += 100
        pipe.write(ending.encode())
    pipe.close()


def is_within(name: str, size: int) -> bool:
    command = [sys.executable, "-m", "autotune", "doctor", "--json", "--log", "/dev/stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        write(process.stdin, _SHAPES[name], size)
        cause = json.loads(process.stdout.read())["findings"][0]["cause"]
        usage = os.wait4(process.pid, 0)[2]
    peak_mb = usage.ru_maxrss * 1024 / 1e6
    print(f"{name:22}{peak_mb:5.0f} MB at the peak{usage.ru_utime + usage.ru_stime:6.1f} s of CPU   {cause}")
    return peak_mb < MOST_MB and cause == "out_of_memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=500)
    size = parser.parse_args().mb * 10**6
    sys.exit(not all([is_within(name, size) for name in _SHAPES]))  # noqa: C419


if __name__ == "__main__":
    main()
