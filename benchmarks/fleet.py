"""The GPUs that `plan --demand` asks for, over those that a table's real runs needed.

Usage: python benchmarks/fleet.py PROBLEMS/. It exits with 1 if a table is outside the band at its own limit.

The demand is one that takes the runs 64 GPUs, so that rounding to whole replicas hardly counts. The plan may choose
among the table's tensor parallel sizes, and the limit is on the median TPOT. What the runs needed is read twice: at the
best listed load that meets the limit, and between the listed loads, where the limit is just met.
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
from scipy.optimize import least_squares

from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.jobs.plan import plan
from autotune.sizing.calibration import uncorrected
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from autotune.sizing.roofline import PARTS, Floats, Lengths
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


def _observed(table: Table) -> Floats:
    """A row for each load at which nothing queues: the roofline's shares, and its log errors in TPOT and throughput."""
    engine, lengths, rows = ENGINES["vllm"], Lengths(table["input_tokens"], table["output_tokens"]), []
    setting = Setting(read_model(config_of(table)), card_of_type(table["gpu"]), engine.version)
    for config in plain_configs(table):
        context = {engine.context_flag: table["input_tokens"] + table["output_tokens"]}
        fit = assess(engine, config["knobs"] | context, setting, table["gpus"])
        users, rates, tpots, _ = np.array(config["points"], dtype=float).T
        curve = uncorrected(setting.model, setting.card, fit.shape, lengths, fit.memory.kv_cache_gib, users)
        errors = np.log([tpots / curve.tpot_ms, curve.output_tok_per_s / rates])
        rows.append(np.column_stack([curve.shares[:, :-1], *errors])[(curve.queued == 0) & fit.is_roomy])
    return np.vstack(rows)


def fit(tables: list[Table]) -> Floats:
    """The factors of the roofline's parts, by robust least squares. Each model weighs alike, however many its runs.

    Every other engine has a factor of its own beside these, so that its runs tell of the shape and not of the level.
    """
    rows = list(map(_observed, tables))
    models, engines = (np.repeat([each[name] for each in tables], list(map(len, rows))) for name in ("model", "engine"))
    shares, errors = np.split(np.vstack(rows), [-2], axis=1)
    weights = np.array([np.mean(models == model) * len(set(models)) for model in models])[:, None] ** -0.5
    others = np.array([engines == engine for engine in sorted(set(engines) - {"vllm"})]).reshape(-1, len(engines)).T

    def residuals(logs: Floats) -> Floats:
        parts, levels = np.split(logs, [shares.shape[1]])
        return np.ravel(weights * ((np.log(shares @ np.exp(parts)) + others @ levels)[:, None] - errors))

    found = least_squares(residuals, np.zeros(shares.shape[1] + others.shape[1]), loss="soft_l1", f_scale=0.1)
    return np.asarray(np.exp(found.x[: shares.shape[1]]))


def print_fits(tables: list[Table]) -> None:
    """On all tables, and then without each model, with the mean error in that model's TPOT before and after."""
    print(dict(zip(PARTS, fit(tables).round(2).tolist(), strict=False)))
    for model in sorted({each["model"] for each in tables}):
        factors = fit([each for each in tables if each["model"] != model])
        *shares, errors, _ = np.vstack([_observed(each) for each in tables if each["model"] == model]).T
        before, after = np.abs(errors).mean(), np.abs(errors - np.log(factors @ shares)).mean()
        print(f"without {model:36}{factors.round(2)}  {before:.0%} -> {after:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--quantiles", nargs="+", type=float, help="move each limit to these quantiles of its TPOTs")
    parser.add_argument("--percentile", type=float, default=50, help="of the TPOT that the plan must keep in the limit")
    parser.add_argument("--fit", action="store_true", help="fit the calibration, on tables of benchmarks/silicon.py")
    arguments = parser.parse_args()
    tables = [each for each in read(arguments.paths) if each["kind"] == "measured"]
    if arguments.fit:
        return print_fits(tables)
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
