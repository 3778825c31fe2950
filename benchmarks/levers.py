"""Whole studies of the built-in vLLM space, in made-up worlds whose speeds owe nothing to the roofline.

Does a study find a speculation that wins at low load, drop one that loses at high load, and find a bundle whose parts
lose alone? And how much longer does the wide space take where none of its levers pays?
"""

import argparse
import json
import math
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # So that it runs from a bare checkout.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from problems import NOISE, TP
from simulation import run_study, silence
from worlds import BUDGET, COLD_S, LIVE_CHANGE_S, PROBE_S, WARM_S, Figures, fill

from autotune.bench.placement import Place
from autotune.bench.simulated import Answer, World
from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.launch import Launch
from autotune.engines.space import Overrides, build_space
from autotune.measure.client.window import Run
from autotune.measure.requests.workload import Workload
from autotune.records import Knobs, Telemetry
from autotune.search.domain import Domain
from autotune.search.model import priors
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup

# A mixture of experts of 30B parameters, with one MTP head.
MODEL = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936, "head_dim": 128}
MODEL |= {"num_attention_heads": 32, "num_key_value_heads": 4, "intermediate_size": 6144, "num_experts": 128}
MODEL |= {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_nextn_predict_layers": 1}
LENGTHS, GPUS = Lengths(1024, 256), 8
DP, EP = "data-parallel-size", "enable-expert-parallel"


def speculation(flags: Knobs) -> tuple[str, int]:
    way = json.loads(str(flags.get("speculative-config") or "{}"))
    return way.get("method", ""), way.get("num_speculative_tokens", 0)


def is_bundle(flags: Knobs) -> bool:
    return bool(flags.get(EP)) and flags.get(DP, 1) != 1


@dataclass(frozen=True)
class Scenario:
    slo: str
    # The chance that an MTP head's token is accepted, and the bundle's speed.
    acceptance: float
    bundle: float
    is_right: Callable[[Knobs], bool] = lambda _: True
    wide: bool = True


SCENARIOS = {
    "speculation wins at low load": Scenario("tpot_p50=8ms", 0.8, 0.9, lambda flags: speculation(flags)[0] == "mtp"),
    "speculation loses at high load": Scenario("tpot_p50=60ms", 0.8, 0.9, lambda flags: not speculation(flags)[0]),
    "a bundle wins, its parts lose": Scenario("tpot_p50=30ms", 0.1, 1.6, is_bundle),
    "no lever pays": Scenario("tpot_p50=30ms", 0.1, 0.9),
    "the same, without the levers": Scenario("tpot_p50=30ms", 0.1, 0.9, wide=False),
}


@dataclass
class Imagined(World):
    """A step takes a fixed time, and more for each token in it. A draft's tokens cost as much as any others."""

    scenario: Scenario
    rng: np.random.Generator
    live_knobs: tuple[str, ...] = (BUDGET, "max-num-seqs")
    _running: dict[int, tuple[Knobs, int, float]] = field(default_factory=dict)
    _warm: set[str] = field(default_factory=set)

    def launch(self, number: int, launch: Launch, place: Place) -> Answer:
        self._running[number] = launch.flags, len(place.gpus), math.exp(self.rng.normal(0, NOISE))
        seconds = WARM_S if (name := json.dumps(launch.flags, sort_keys=True)) in self._warm else COLD_S
        self._warm.add(name)
        return Answer(seconds)

    def adjust(self, number: int, knobs: Knobs) -> Answer:
        flags, gpus, slower = self._running[number]
        self._running[number] = flags | knobs, gpus, slower
        return Answer(LIVE_CHANGE_S)

    def probe(self, number: int, run: Run, workload: Workload) -> Answer:
        flags, gpus, slower = self._running[number]
        method, depth = speculation(flags)
        acceptance = self.scenario.acceptance if method == "mtp" else 0.1
        tokens = sum(acceptance**place for place in range(depth + 1))
        running = min(run.plan.load, float(str(flags.get("max-num-seqs", 1024))) * float(str(flags.get(DP, 1))))
        fixed_ms = (6.5 / float(str(flags.get(TP, 1))) ** 0.2 + 0.5 * depth) * (2 if flags.get("enforce-eager") else 1)
        speed = gpus**0.85 * (self.scenario.bundle if is_bundle(flags) else 0.9 if flags.get(EP) else 1)
        speed *= (1.25 if flags.get("quantization") else 1) * (1.1 if flags.get("kv-cache-dtype") == "fp8" else 1)
        tpot_ms = (fixed_ms + 0.35 * running * (1 + depth) / speed) / tokens
        tpot_ms *= slower * math.exp(self.rng.normal(0, NOISE))
        rate = 1000 * running / tpot_ms / 1.02
        ttft_ms = 5 * tpot_ms + (run.plan.load / running - 1) * LENGTHS.output_tokens * tpot_ms
        fill(run, workload, Figures(rate, tpot_ms, ttft_ms))
        return Answer(PROBE_S, telemetry=Telemetry(tokens_per_step=tokens if depth else None))


def study(name: str, seed: int) -> tuple[float, bool, int]:
    """Its minutes, whether its export is right, and its trials."""
    silence()
    scenario, engine = SCENARIOS[name], ENGINES["vllm"]
    setting = Setting(read_model(MODEL), card_of_type("H100"), engine.version)
    space = build_space(engine, setting, GPUS, Overrides(context=4096, traffic=frozenset({"real_text"})))
    if not scenario.wide:
        levers = {engine.roles.get(role) for role in priors.LEVER_SCALES}
        space = replace(space, knobs={knob: values for knob, values in space.knobs.items() if knob not in levers})
    spec = StudySpec(model="model", slo=scenario.slo, arrivals="closed", seed=seed)
    setup = Setup(spec, Domain([space], LENGTHS, [GPUS]), [[1, 2]], real_text=True)
    result = run_study(setup, Imagined(scenario, np.random.default_rng(seed)))
    is_right = result.verdict == "better" and result.winner is not None and scenario.is_right(result.winner.flags)
    return result.manifest.spent_s / 60, is_right, len(result.trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    options = parser.parse_args()
    print(f"{'':34}{'minutes':>10}{'right %':>10}{'trials':>10}")
    with ProcessPoolExecutor(options.jobs) as pool:
        for name in SCENARIOS:
            minutes, right, trials = map(
                statistics.fmean, zip(*pool.map(study, repeat(name), range(options.seeds)), strict=True)
            )
            print(f"{name:34}{minutes:10.1f}{100 * right:10.0f}{trials:10.0f}", flush=True)


if __name__ == "__main__":
    main()
