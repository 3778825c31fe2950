"""Times the report of a made-up study of 1,000 trials. Run it from the root: python -m benchmarks.report"""

import importlib
import sys
import tempfile
import time
from pathlib import Path

from autotune.report import FORMATS, render
from autotune.store.folder import write_atomically
from autotune.store.result import load

TRIALS = 1000
TARGET_S = 10


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder, slowest_s = Path(name), 0.0
        importlib.import_module("tests.samples").study(folder, trials=TRIALS)
        for format, file in FORMATS.items():
            began = time.perf_counter()
            write_atomically(folder / file, render(load(folder), format))
            seconds = time.perf_counter() - began
            slowest_s = max(slowest_s, seconds)
            print(f"{format:9} {seconds:5.2f} s {(folder / file).stat().st_size / 1e6:5.1f} MB")
    return int(slowest_s > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
