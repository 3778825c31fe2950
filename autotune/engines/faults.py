"""Finds what went wrong in an engine's log."""

import re
from collections.abc import Iterable

from autotune.engines.base import Engine
from autotune.records import Finding

# cause: (pattern, remedy)
CAUSES = {
    "out_of_memory": (r"out of memory", "Lower the memory fraction."),
    "kv_too_small": (r"No available memory for the cache", "Raise the memory fraction."),
    "bad_flag": (r"unrecognized arguments", "Check the flag."),
    "unsupported_model": (r"does not recognize this architecture", "Upgrade the engine."),
}


def read_faults(log: str, engines: Iterable[Engine]) -> list[Finding]:
    """The faults that a log shows, the root cause first."""
    return [
        Finding(cause, line.strip(), remedy)
        for line in log.splitlines()
        for cause, (pattern, remedy) in CAUSES.items()
        if re.search(pattern, line)
    ]
