"""Made-up problems, for what the replayed tables do not show: many knobs, a wrong prior, and a long study."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from problems import TP, with_moved_limit
from simulation import new_journal

from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.space import Overrides, build_space
from autotune.records import Config, Knobs, Percentiles, Probe, Trial, Value
from autotune.search.domain import Domain
from autotune.search.params import config_of
from autotune.search.sampler import Opening
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup
from autotune.tune import sampler_for

_LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32} | {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
_INPUT, _OUTPUT = 1024, 256
_LOADS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def synthetic_problems(seed: int = 0) -> list[dict[str, Any]]:
    return [_many_knobs(np.random.default_rng(seed)), _wrong_prior()]


def _many_knobs(rng: np.random.Generator) -> dict[str, Any]:
    """Twelve knobs that no engine has. Their effects run from 15% down to nothing, and two pairs interact."""
    axes: dict[str, list[Value]] = {f"switch-{n}": [False, True] for n in range(9)}
    axes |= {"mode": ["a", "b", "c"], "kernel": ["x", "y", "z"], "level": [1, 2, 4, 8]}
    names = [str(name) for name in rng.permutation(list(axes))]
    effects = {name: 0.15 * 0.7**rank * rng.standard_normal(len(axes[name])) for rank, name in enumerate(names)}
    pairs = {(a, b): 0.04 * rng.standard_normal((len(axes[a]), len(axes[b]))) for a, b in (names[:2], names[2:4])}

    def tpot_ms(knobs: Knobs, load: int) -> float:
        at = {name: axes[name].index(value) for name, value in knobs.items()}
        effect = sum(effects[name][at[name]] for name in at) + sum(pairs[a, b][at[a], at[b]] for a, b in pairs)
        return (7 + 0.17 * load) * math.exp(effect)

    return _problem("synthetic-12-unknown-knobs", axes, tpot_ms)


def _wrong_prior() -> dict[str, Any]:
    """Against the roofline, all is twice as slow, an fp8 cache and graphs hurt, and GPUs scale better than linearly."""
    axes: dict[str, list[Value]] = {
        TP: [1, 2, 4, 8],
        "kv-cache-dtype": ["auto", "fp8"],
        "enforce-eager": [False, True],
        "max-num-batched-tokens": [512, 2048, 8192],
    }

    def tpot_ms(knobs: Knobs, load: int) -> float:
        speed = {"1": 1, "2": 2.4, "4": 4.4, "8": 5.5}[str(knobs[TP])]
        speed *= {"512": 1.1, "2048": 1, "8192": 0.9}[str(knobs["max-num-batched-tokens"])]
        speed *= (0.75 if knobs["kv-cache-dtype"] == "fp8" else 1) * (1.1 if knobs["enforce-eager"] else 1)
        return (14 + 0.34 * load) / speed

    return _problem("synthetic-wrong-prior", axes, tpot_ms)


def _problem(name: str, axes: dict[str, list[Value]], tpot_ms: Callable[[Knobs, int], float]) -> dict[str, Any]:
    configs = []
    for values in itertools.product(*axes.values()):
        knobs = dict(zip(axes, values, strict=True))
        curve = [(load, tpot_ms(knobs, load)) for load in _LOADS]
        points = [[load, 1000 * load * _OUTPUT / (ms * (_OUTPUT + 5)), ms, 6 * ms] for load, ms in curve]
        configs.append({"knobs": knobs, "points": points})
    facts = {"model_config": _LLAMA_8B, "weights": "bfloat16", "gpu": "H100", "gpus": 8, "kind": "synthetic"}
    lengths = {"input_tokens": _INPUT, "output_tokens": _OUTPUT}
    return with_moved_limit(facts | lengths | {"name": name, "configs": configs}, 0.6) | {"name": name}


def choosing_seconds(trials: int = 1000) -> dict[str, float]:
    """The slowest of five choices in the built-in vLLM space on 8 L40S, cold and after this many trials."""
    engine = ENGINES["vllm"]
    setting = Setting(read_model(_LLAMA_8B), card_of_type("L40S"), engine.version)
    domain = Domain([build_space(engine, setting, 8, Overrides(context=8192))], Lengths(_INPUT, _OUTPUT), [8])
    setup, rng = Setup(StudySpec(model="model", slo="tpot_p50=50ms"), domain, None), np.random.default_rng(0)
    journal = new_journal(setup)
    sampler = sampler_for(setup, journal)

    def record(config: Config, loads: list[int], state: Literal["running", "complete"]) -> None:
        curve = domain.candidate(config).roofline(np.array(loads, dtype=float))
        trial = Trial(journal.next_trial, config, "candidate", {}, 1, 1, state=state, score=1)
        for load, rate, tpot_ms in zip(loads, curve.output_tok_per_s, curve.tpot_ms, strict=True):
            slower = rng.lognormal(0, 0.05)
            ms = float(tpot_ms * slower)
            probe = Probe(
                load, float(rate / slower), tpot_ms=Percentiles(ms), judged_ms={"tpot_p50": ms}, requests_ok=1
            )
            trial.probes.append(probe)
        journal.add(trial)
        journal.save(trial)

    started = time.perf_counter()
    sampler.has_next(journal.study, Opening(insist=True))
    cold = time.perf_counter() - started
    stored: dict[str, Config] = {}
    while len(stored) < trials:
        if not domain.candidate(config := domain.at_random(rng)).ruled_out:
            stored[config.key] = config
    for config in stored.values():
        record(config, [16, 64, 128], "complete")
    for_trial, for_load = [], []
    for _ in range(5):
        started = time.perf_counter()
        config = config_of(domain, journal.ask(sampler))
        for_trial.append(time.perf_counter() - started)
        record(config, [32], "running")
        started = time.perf_counter()
        sampler.read(journal.study).next_load(config)
        for_load.append(time.perf_counter() - started)
    many = f"with {trials:,} trials stored"
    return {"the first trial, cold": cold, f"a trial, {many}": max(for_trial), f"a load, {many}": max(for_load)}
