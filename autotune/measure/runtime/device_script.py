"""Prints a device's memory bandwidth and matrix speed. An engine's Python runs this, so it imports only torch."""

import json
import sys
import time
from collections.abc import Callable

import torch

ROUNDS = 5


def best_seconds(work: Callable[[], object], on_gpu: bool) -> float:
    """The fastest round, since the first pays for loading kernels and for clocks that are still rising."""
    repeats, times = 20 if on_gpu else 1, []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return min(times)


def main(device: str) -> None:
    on_gpu = device != "cpu"
    # The copy must be far larger than any cache, and the matrices large enough to fill the device.
    size, side, dtype = (2**30, 8192, torch.float16) if on_gpu else (2**28, 1024, torch.float32)
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    copy_s = best_seconds(lambda: target.copy_(source), on_gpu)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    multiply_s = best_seconds(lambda: matrix @ matrix, on_gpu)
    print(json.dumps({"bandwidth_gb_s": 2 * size / copy_s / 1e9, "tflops": 2 * side**3 / multiply_s / 1e12}))


if __name__ == "__main__":
    main(sys.argv[1])
