"""Turns the real GPU runs that NVIDIA's aiconfigurator 0.12.0 ships into tables for the other benchmarks.

Usage: python benchmarks/silicon.py PACKAGE OUT. PACKAGE is the folder aiconfigurator_core of that wheel, unpacked.
A table is one model, card, engine, precision and pair of lengths, at two or more tensor parallel sizes.
"""

import argparse
import csv
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.

from problems import TP, with_moved_limit

Row = dict[str, str]
_TABLE = ("model_path", "system", "backend", "precision", "isl", "osl")
_LEAST_LOADS, _LEAST_SIZES, _LEAST_PACE = 3, 2, 0.8
_WEIGHTS = {"": "bfloat16", "bf16": "bfloat16", "fp8": "fp8", "fp4": "nvfp4", "int4": "int4"}
# Where the runs and the package's configs name a model differently.
_CONFIGS = {
    "meta-llama/Llama-3.1-70B": "meta-llama/Meta-Llama-3.1-70B",
    "meta-llama/Llama-3.1-8B-Instruct": "meta-llama/Meta-Llama-3.1-8B",
}


def is_plain(row: Row) -> bool:
    """One engine on one node, with tensor parallelism alone."""
    has_no_dp = row["attention_dp_size"] in ("", "0", "1")
    return row["mode"] == "agg" and has_no_dp and row["tp_size"] in ("1", "2", "4", "8")


def points(rows: list[Row]) -> list[list[float]]:
    """The medians of repeats. The runs record no throughput, so it follows from the latencies.

    A load that decodes much faster than a lower one did was run in another way, and is left out.
    """
    found: list[list[float]] = []
    tokens = int(rows[0]["osl"])
    for users in sorted({int(row["batch_size"]) for row in rows}):
        repeats = [row for row in rows if int(row["batch_size"]) == users]
        tpot, ttft = (statistics.median(float(row[f"silicon_{of}_ms"]) for row in repeats) for of in ("tpot", "ttft"))
        if all(tpot > _LEAST_PACE * lower[2] for lower in found):
            found.append([users, 1000 * users * tokens / (ttft + (tokens - 1) * tpot), tpot, ttft])
    return found


def table(package: Path, rows: list[Row]) -> dict[str, Any] | None:
    model, system, backend, precision, inputs, outputs = (rows[0][name] for name in _TABLE)
    sizes = sorted({row["tp_size"] for row in rows})
    curves = {int(size): points([row for row in rows if row["tp_size"] == size]) for size in sizes}
    configs = [{"knobs": {TP: size}, "points": each} for size, each in curves.items() if len(each) >= _LEAST_LOADS]
    if len(configs) < _LEAST_SIZES:
        return None
    config = package / "model_configs" / f"{_CONFIGS.get(model, model).replace('/', '--')}_config.json"
    gpu = system.partition("_")[0].upper()
    content = {
        "name": "-".join([model.partition("/")[2], gpu, backend, _WEIGHTS[precision], f"{inputs}x{outputs}"]).lower(),
        "kind": "measured",
        "model": model,
        "model_config": json.loads(config.read_text()),
        "engine": backend,
        "weights": _WEIGHTS[precision],
        "gpu": gpu,
        "gpus": 8,
        "input_tokens": int(inputs),
        "output_tokens": int(outputs),
        "configs": configs,
    }
    return content | {"slo_tpot_ms": with_moved_limit(content, 0.5)["slo_tpot_ms"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("out", type=Path)
    arguments, groups = parser.parse_args(), defaultdict(list)
    with (arguments.package / "systems/silicon_sample.csv").open() as file:
        for row in filter(is_plain, csv.DictReader(file)):
            groups[tuple(row[name] for name in _TABLE)].append(row)
    tables = [each for rows in groups.values() if (each := table(arguments.package, rows))]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for each in tables:
        (arguments.out / f"{each['name']}.json").write_text(json.dumps(each))
    print(f"{len(tables)} tables of {len({each['model'] for each in tables})} models are in {arguments.out}")


if __name__ == "__main__":
    main()
