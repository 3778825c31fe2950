"""How many published recipes use only levers that the built-in spaces hold, given their checkpoint and draft.

Usage: python benchmarks/recipes.py RECIPES.json. The space is the one that `autotune plan --json` prints for 8 GPUs.
A lever is held if the space has the same parallel layout or kind of speculation, or varies the knob of that purpose.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import yaml
from fits import Row, planned

from autotune.engines import ENGINES
from autotune.engines.base import Engine, Setting
from autotune.records import Knobs
from autotune.sizing.cards import card_of_type
from autotune.sizing.memory import Shape
from autotune.sizing.model import read_model
from autotune.spec.space import parse_pins

_MODELS: dict[str, Row] = yaml.safe_load(Path(__file__).with_name("recipe_models.yaml").read_text())
_FORMATS = {"FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]}, "NVFP4": {"quant_algo": "NVFP4"}}
# A lever that is one knob: the names that it has had, in any engine.
_KNOBS = {
    "attention backend": r"attention.backend",
    "MoE backend": r"moe.(runner.)?backend|use.(marlin|deep.gemm)",
    "all-to-all backend": r"(all2all|a2a).backend",
    "batch cap": r"max.(num.seqs|running.requests)",
    "token budget": r"max.num.batched.tokens|chunked.prefill.size|max.prefill.tokens",
    "graph size": r"cudagraph.capture|cuda.graph.max",
    "KV offload": r"offloading|hierarchical.cache",
}


def levers(shape: Shape) -> set[str]:
    """Those that change what a launch is."""
    used = {
        f"{shape.tp} x {shape.dp} GPUs": True,
        "data-parallel attention": shape.dp_attention,
        "expert parallelism": shape.expert_parallel,
        "decode context parallelism": shape.dcp > 1,
        f"{shape.speculation and shape.speculation.method} speculation": shape.speculative,
        "fp8 KV cache": shape.kv_bytes == 1,
        "stream interval": shape.stream_interval > 1,
        "front ends": shape.front_ends > 1,
    }
    return {name for name, is_used in used.items() if is_used}


def knob_levers(names: list[str]) -> set[str]:
    return {lever for lever, pattern in _KNOBS.items() if re.search(pattern, " ".join(names), re.IGNORECASE)}


def held(engine: Engine, setting: Setting, plan: Row) -> set[str]:
    space, bundles = plan["space"][engine.name], plan["bundles"][engine.name].values()
    ways: list[Knobs] = [way for ways in bundles for way in ways]
    ways += [{name: value} for name, values in space.items() for value in values]
    varied = [name for name, values in space.items() if len(values) > 1]
    return knob_levers(varied).union(*(levers(engine.shape(way, setting)) for way in ways))


def config_of(model: str) -> Row | None:
    config = next((each for name, each in _MODELS.items() if name in model), None)
    form = next((form for name, form in _FORMATS.items() if name in model), None)
    return config | {"quantization_config": form} if config and form else config


def missing(recipe: Row) -> set[str]:
    if (config := config_of(recipe["model"])) is None:
        return {"(no config for this model in recipe_models.yaml)"}
    engine, flags = ENGINES[recipe["engine"]], parse_pins(recipe["flags"])
    gpu = recipe["gpu"].replace("Hopper", "H100")
    setting = Setting(read_model(config), card_of_type(gpu), engine.version)
    shape = engine.shape(flags, setting)
    with tempfile.TemporaryDirectory() as draft:
        head: dict[str, Any] = config | {"num_hidden_layers": 1, "draft_vocab_size": 32000, "quantization_config": None}
        Path(draft, "config.json").write_text(json.dumps(head))
        drafts = ["--draft", draft] if shape.speculation and shape.speculation.method == "eagle3" else []
        plan = planned({"config": config}, "--engine", engine.name, "--gpu-type", gpu, "--gpus", 8, *drafts)
    return (levers(shape) | knob_levers([*flags, *recipe.get("env", ())])) - held(engine, setting, plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path)
    recipes, within = json.loads(parser.parse_args().recipes.read_text()), 0
    for recipe in recipes:
        lacking = missing(recipe)
        within += not lacking
        print(f"{recipe['model']:42}{recipe['engine']:8}{', '.join(sorted(lacking)) or 'within the space'}")
    print(f"{within} of {len(recipes)} recipes use only levers that the space holds")


if __name__ == "__main__":
    main()
