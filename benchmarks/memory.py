"""How far the predicted KV cache lies from what engines logged.

Usage: python benchmarks/memory.py MEMORY.json MODELS.json: the logged starts, and the configs of their models.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.fit import Fit, assess
from autotune.records import Knobs
from autotune.sizing.cards import find_card
from autotune.sizing.model import read_model

Case = dict[str, Any]

_KNOBS = {"tp": "tensor-parallel-size", "pp": "pipeline-parallel-size", "dp": "data-parallel-size"}
_FLAGS = ("dtype", "kv_cache_dtype", "enforce_eager", "max_model_len", "gpu_memory_utilization", "quantization")
_KNOBS |= {name: name.replace("_", "-") for name in (*_FLAGS, "max_num_batched_tokens", "max_num_seqs")}


def predict(case: Case, entry: Case) -> Fit | None:
    """None for a quantized checkpoint whose stand-in config does not say so, and for an unlisted card."""
    hidden = entry["fidelity"] == "stand_in" and case.get("quantization", "none") != "none"
    if hidden or not (card := find_card(case["gpu"])):
        return None
    engine = ENGINES[case["engine"]]
    knobs: Knobs = {knob: case[name] for name, knob in _KNOBS.items() if case.get(name, "none") != "none"}
    if "mem_fraction_static" in case:
        knobs["mem-fraction-static"] = case["mem_fraction_static"]
    if "tp" in case:
        knobs[engine.roles["tp"]] = case["tp"]
    setting = Setting(read_model(entry["config"]), card, case.get("engine_version", engine.version))
    return assess(engine, knobs, setting, gpus=64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memory", type=Path)
    parser.add_argument("models", type=Path)
    arguments = parser.parse_args()
    models = json.loads(arguments.models.read_text())
    errors, wrongly_ruled_out = [], []
    print(f"{'case':6}{'model':48}{'logged GiB':>11}{'predicted':>11}{'of the card':>13}")
    for case in json.loads(arguments.memory.read_text()):
        stated = {"engine_version", "gpu_memory_utilization", "max_model_len", "available_kv_gib"} <= case.keys()
        if not stated or not (fit := predict(case, models[case["model"]])):
            continue
        logged, predicted = case["available_kv_gib"], fit.memory.kv_cache_gib
        errors.append((predicted - logged) / fit.memory.total_gib)
        print(f"{case['id']:6}{case['model']:48.47}{logged:11.2f}{predicted:11.2f}{errors[-1]:13.1%}")
        if fit.ruled_out and case["outcome"] == "started":
            wrongly_ruled_out.append(f"{case['id']}: {fit.ruled_out}")
    sizes = list(map(abs, errors))
    print(f"{len(sizes)} cases: median error {statistics.median(sizes):.2%} of the card, largest {max(sizes):.2%}")
    print(f"started and yet ruled out: {len(wrongly_ruled_out)}", *wrongly_ruled_out, sep="\n")


if __name__ == "__main__":
    main()
