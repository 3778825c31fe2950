"""The user's own traffic: a file of requests, or what a server's metrics say."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.errors import InputError, suggest
from autotune.records import Served
from autotune.spec.address import url_of
from autotune.spec.columns import Columns
from autotune.spec.files import open_text
from autotune.spec.presets import PRESETS
from autotune.spec.traffic.fields import names_a_request
from autotune.spec.traffic.file import read_file
from autotune.spec.traffic.metrics import is_scrape, served_at, served_in_file
from autotune.spec.traffic.records import is_parquet, parquet_batches, text_batches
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
        return _in_file(path, seed, Columns.of(columns or {}))
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _in_file(path: Path, seed: int, columns: Columns) -> Traffic:
    if not path.is_file():
        raise InputError("It is a folder or a pipe. Give one file of requests.")
    if is_parquet(path):
        return read_file(path, partial(parquet_batches, path), seed, columns)
    with open_text(path, "workload file") as file:
        if is_scrape(file, path):
            return traffic_like(served_in_file(file, path), seed)
        is_column = partial(names_a_request, columns=columns)
        traffic = read_file(path, partial(text_batches, file, path, is_column), seed, columns)
    if file.encoding.startswith("utf"):
        return traffic
    note = f"{path.name}: It was read as {file.encoding}. If that is not its encoding, save it as UTF-8."
    return replace(traffic, notes=(*traffic.notes, note))
