"""Logs of a million requests: how near the lengths that are tuned on lie to the whole file's, and what reading costs.

Usage: python benchmarks/million.py [--against FOLDER] [FORM ...]. FOLDER holds another release, as from `git archive`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

ROWS, TOLERANCE = 1_000_000, 0.05
FORMS = ("rising.csv", "falling.jsonl", "day.csv", "day.jsonl", "shuffled-day.jsonl", "rising-text.jsonl")
# It prints the lengths of the requests, with a text's in words. It uses only what every release has.
_READER = """
import json, sys, time, numpy as np
from autotune.spec.traffic import read_traffic
began = time.process_time()
rows = read_traffic(sys.argv[1]).rows
cpu_s, peak = time.process_time() - began, [l for l in open("/proc/self/status") if "VmHWM" in l][0].split()[1]
lengths = [(row.input_tokens or len(row.prompt.split()), row.output_tokens) for row in rows]
print(json.dumps([cpu_s, int(peak) / 1024, [*np.mean(lengths, 0), *np.percentile(lengths, 95, 0)]]))
"""


def write(path: Path) -> list[float]:
    """Gives the mean and p95 of the lengths. A day has a busy afternoon, in which prompts are twice as long."""
    rng, is_text = np.random.default_rng(0), "text" in path.stem
    times = np.sort(np.concatenate([rng.uniform(0, 86400, ROWS // 2), rng.normal(50000, 4000, ROWS // 2)]))
    inputs = rng.lognormal(3 if is_text else 6.5, 1.1, ROWS) * (1 + (abs(times - 50000) < 4000))
    lengths = np.stack([inputs, rng.lognormal(5, 1, ROWS)], axis=1).astype(int) + 1
    orders = {"rising": np.argsort(inputs), "falling": np.argsort(-inputs), "shuffled": rng.permutation(ROWS)}

    def records() -> Iterator[dict[str, object]]:
        for place in orders.get(path.stem.partition("-")[0], np.arange(ROWS)):
            tokens, answer = lengths[place].tolist()
            time = {"timestamp": datetime.fromtimestamp(1.7e9 + times[place], UTC).isoformat()}
            asked = {"prompt": "word " * tokens} if is_text else {"input_tokens": tokens}
            yield (time if "day" in path.stem else {}) | asked | {"output_tokens": answer}

    with path.open("w") as file:
        if path.suffix == ".csv":
            print(*next(records()), sep=",", file=file)
            file.writelines(",".join(map(str, record.values())) + "\n" for record in records())
        else:
            file.writelines(json.dumps(record) + "\n" for record in records())
    return [*lengths.mean(axis=0), *np.percentile(lengths, 95, axis=0)]


def error_of(path: Path, truth: list[float], release: Path) -> float:
    environment = os.environ | {"PYTHONPATH": str(release)}
    output = subprocess.check_output([sys.executable, "-c", _READER, path], cwd=release, env=environment)
    cpu_s, peak_mb, found = json.loads(output)
    error = float(np.abs(np.divide(found, truth) - 1).max())
    print(
        f"{path.name:20}{release.name:12}{error:8.1%} off at most{cpu_s:7.1f} CPU-seconds{peak_mb:6.0f} MB",
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("forms", nargs="*", default=FORMS)
    arguments, errors = parser.parse_args(), []
    for form in arguments.forms:
        with tempfile.TemporaryDirectory() as folder:
            truth = write(path := Path(folder, form))
            errors.append(error_of(path, truth, Path(__file__).resolve().parents[1]))
            if arguments.against:
                error_of(path, truth, arguments.against.resolve())
    sys.exit(max(errors) > TOLERANCE)


if __name__ == "__main__":
    main()
