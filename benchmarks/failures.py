"""How many labelled log lines get their cause as the first finding.

Usage: python benchmarks/failures.py FAILURES.json, a list of objects with `id`, `line` and `cause`.
"""

import argparse
import json
from pathlib import Path

from autotune.engines import ENGINES
from autotune.engines.faults import read_faults

_PREFIX = "\x1b[1;36m(Worker_TP1 pid=71)\x1b[0;0m ERROR 01-02 03:04:05 [core.py:99] "
_AFTERMATH = """
[rank0]: torch.distributed.DistBackendError: NCCL error: remote process exited
BrokenPipeError: [Errno 32] Broken pipe
RuntimeError: Engine core initialization failed. See root cause above.
"""


def first_cause(log: str) -> str | None:
    return next((finding.cause for finding in read_faults(log, ENGINES.values())), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("failures", type=Path)
    cases = json.loads(parser.parse_args().failures.read_text())
    fatal = [case for case in cases if case["cause"] not in ("context_truncated", "backend_fallback")]
    for title, chosen, before, after in (("alone", cases, "", ""), ("in a crash log", fatal, _PREFIX, _AFTERMATH)):
        missed = [case for case in chosen if first_cause(before + case["line"] + after) != case["cause"]]
        print(f"{title}: {len(chosen) - len(missed)} of {len(chosen)}")
        for case in missed:
            print(f"  {case['id']}: {case['cause']}, but found {first_cause(before + case['line'] + after)}")


if __name__ == "__main__":
    main()
