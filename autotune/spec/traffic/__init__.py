"""The user's own traffic: a file of requests, or what a server's metrics say."""

from collections.abc import Mapping
from pathlib import Path

from autotune.errors import InputError, suggest
from autotune.records import Served
from autotune.spec.address import url_of
from autotune.spec.columns import Columns
from autotune.spec.presets import PRESETS
from autotune.spec.traffic.file import read_file
from autotune.spec.traffic.metrics import is_scrape, served_at, served_in_file
from autotune.spec.traffic.records import TOO_DEEP
from autotune.spec.traffic.served import traffic_like
from autotune.spec.workload import Traffic


def read_traffic(
    source: str | Path, seed: int = 0, columns: Mapping[str, str] | None = None, served: Served | None = None
) -> Traffic:
    """`served` is what a study has stored of these metrics. With it, no server is asked."""
    if url := url_of(str(source)):
        return traffic_like(served or served_at(url), seed)
    path = Path(source).expanduser()
    if not path.exists():
        if served:
            return traffic_like(served, seed)
        remedy = suggest(str(source), PRESETS, f"Give a file, a server's address or one of: {', '.join(PRESETS)}.")
        raise InputError(f"The workload {source} is neither a preset nor a file. {remedy}")
    try:
        if is_scrape(path):
            return traffic_like(served_in_file(path), seed)
        return read_file(path, seed, Columns.of(columns or {}))
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
