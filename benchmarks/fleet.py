"""The GPUs that `plan --demand` asks for, over those that a table's real runs needed.

Usage: python benchmarks/fleet.py PROBLEMS/. It exits with 1 if a table is outside the band at its own limit.

The demand is one that takes the runs 64 GPUs, so that rounding to whole replicas hardly counts. The plan may choose
among the table's tensor parallel sizes, and, as in the runs, the loop is closed and the limit is on the median TPOT.
What the runs needed is read twice: at the best listed load that meets the limit, and between the listed loads, where
the limit is just met.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.

import numpy as np
from problems import TP, read, size, with_moved_limit

from autotune.jobs.plan import plan
from autotune.sizing.model import read_model
from autotune.spec.study import StudySpec

Table = dict[str, Any]
BAND = 0.8, 1.3
_GPUS = 64


def plain_configs(table: Table) -> list[Table]:
    """A plan counts on no tuning, so of a table with more knobs, only those at the defaults and the largest budget."""
    budget = max(each["knobs"].get("max-num-batched-tokens", 0) for each in table["configs"])
    plain = {"max-num-batched-tokens": budget, "kv-cache-dtype": "auto", "quantization": None}
    return [each for each in table["configs"] if all(each["knobs"].get(k, v) == v for k, v in plain.items())]


def needed(table: Table, between: bool) -> float:
    """The GPUs for each request a second."""
    best, limit = 0.0, table["slo_tpot_ms"]
    for config in plain_configs(table):
        points = [(tpot, rate) for _, rate, tpot, _ in config["points"] if rate]
        rates = [rate for tpot, rate in points if tpot <= limit]
        if between and rates:
            rates.append(float(np.interp(limit, *np.maximum.accumulate(points).T)))
        best = max([best, *(rate / size(config["knobs"]) for rate in rates)])
    return float(table["output_tokens"] / best) if best else math.inf


def config_of(table: Table) -> Table:
    """`weights` overrules the config, which is often that of the unquantized checkpoint."""
    config, weights = table["model_config"], table["weights"]
    stated = str(config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or "")
    if (
        weights.startswith(("bfloat", "float"))
        or weights in stated
        or "mxfp4" in stated
        or (weights == "int4" and stated)
    ):
        return dict(config)
    return dict(config) | {"quantization_config": {"quant_method": weights}}


def planned(table: Table, demand: float, percentile: float) -> float:
    """Endless if the plan finds no way to serve it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(table)))
        settings = {
            "model": folder,
            "gpu_type": table["gpu"],
            "demand": demand,
            "arrivals": "closed",
            "slo": f"tpot_p{percentile:g}={table['slo_tpot_ms']:f}ms",
            "input_tokens": table["input_tokens"],
            "output_tokens": table["output_tokens"],
            "context": table["input_tokens"] + table["output_tokens"],
            "space": {TP: sorted({size(each["knobs"]) for each in table["configs"]})},
            "lossless": True,
        }
        fleet = plan(StudySpec.model_validate(settings)).fleet
    return fleet[0].gpus if fleet else math.inf


def ratios(table: Table, percentile: float) -> list[float]:
    listed, between = needed(table, between=False), needed(table, between=True)
    demand = _GPUS / listed
    gpus = planned(table, demand, percentile)
    return [gpus / _GPUS, gpus / (demand * between)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--quantiles", nargs="+", type=float, help="move each limit to these quantiles of its TPOTs")
    parser.add_argument("--percentile", type=float, default=50, help="of the TPOT that the plan must keep in the limit")
    arguments = parser.parse_args()
    tables = [each for each in read(arguments.paths) if each["kind"] == "measured"]
    tables = [with_moved_limit(each, q) for each in tables for q in arguments.quantiles or ()] or tables
    tables = [each for each in tables if needed(each, between=False) < math.inf]

    print(f"{'planned GPUs over needed':64}{'listed':>8}{'between':>9}")
    rows = []
    for table in tables:
        rows.append(ratios(table, arguments.percentile))
        print(f"{table['name']:64}{rows[-1][0]:8.2f}{rows[-1][1]:9.2f}")
    found = np.array(rows)
    inside = (found >= BAND[0]) & (found <= BAND[1])
    has_experts = np.array([read_model(each["model_config"]).expert_count > 0 for each in tables])
    is_vllm = np.array([each.get("engine") == "vllm" for each in tables])
    kinds = {"dense": ~has_experts, "with experts": has_experts}
    for kind, chosen in (kinds | {f"{kind}, on vLLM": each & is_vllm for kind, each in kinds.items()}).items():
        for column, reading in enumerate(("listed", "between") if chosen.any() else ()):
            low, median, high = np.quantile(found[chosen, column], [0.1, 0.5, 0.9], method="nearest")
            share = f"{inside[chosen, column].sum()} of {chosen.sum()} within {BAND[0]} to {BAND[1]}"
            print(f"{kind}, {reading}: {share}; median {median:.2f}, and 80% from {low:.2f} to {high:.2f}")
    sys.exit(not inside.all())


if __name__ == "__main__":
    main()
