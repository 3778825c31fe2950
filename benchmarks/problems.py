"""A performance table, and the study that searches it."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autotune.engines.base import Setting
from autotune.engines.space import Space
from autotune.engines.vllm import Vllm
from autotune.records import Config, Knobs, Value
from autotune.search.domain import Candidate, Domain
from autotune.sizing.cards import find_card, guessed_card
from autotune.sizing.memory import Shape
from autotune.sizing.model import Model, read_model
from autotune.sizing.roofline import Lengths
from autotune.spec.space import Knob
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup

TP = "tensor-parallel-size"
NOISE = 0.02
NEAR_BEST = 0.95

# Output tokens/s, TPOT and TTFT in ms. None if overloaded.
Figures = tuple[float, float, float] | None
# The figures at each load. Empty if the configuration fails to start.
Table = dict[int, Figures]


def key(knobs: Knobs) -> str:
    return json.dumps(knobs, sort_keys=True)


def size(knobs: Knobs) -> int:
    return int(str(knobs.get(TP, 1)))


class _Tabled(Vllm):
    """vLLM as the tables have it: only the token budget caps the batch, unless a knob does."""

    def shape(self, knobs: Knobs, setting: Setting) -> Shape:
        shape = super().shape(knobs, setting)
        return replace(shape, batch=min(shape.token_budget, shape.batch if knobs.get("max-num-seqs") else 4096))


@dataclass(frozen=True)
class Problem:
    """All that a search may know."""

    facts: dict[str, Any]
    # Each configuration's knobs and the loads that can be probed, by key.
    offered: dict[str, tuple[Knobs, list[int]]]

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Problem":
        listed = [(each["knobs"], sorted(point[0] for point in each.get("points", []))) for each in content["configs"]]
        # A table lists no loads for what fails to start, and that must not give it away.
        usual = sorted({load for _, loads in listed for load in loads})
        facts = {name: value for name, value in content.items() if name != "configs"}
        return cls(facts, {key(knobs): (knobs, loads or usual) for knobs, loads in listed})

    @property
    def limit_ms(self) -> float:
        return float(self.facts["slo_tpot_ms"])

    @cached_property
    def axes(self) -> dict[str, list[Value]]:
        configs = [knobs for knobs, _ in self.offered.values()]
        names = dict.fromkeys(name for knobs in configs for name in knobs)
        values = {name: {repr(knobs.get(name)): knobs.get(name) for knobs in configs} for name in names}
        return {name: sorted(each.values(), key=_order) for name, each in values.items()}

    def find(self, knobs: Knobs) -> tuple[Knobs, list[int]] | None:
        """The offered configuration with these values. One that leaves a knob out has None there."""
        return self._by_values.get(self._values(knobs))

    def offer(self, knobs: Knobs) -> Knobs:
        """An offered configuration's knobs, as the problem spells them."""
        return self._by_values[self._values(knobs)][0]

    def _values(self, knobs: Knobs) -> str:
        return key({name: knobs.get(name) for name in self.axes})

    @cached_property
    def _by_values(self) -> dict[str, tuple[Knobs, list[int]]]:
        return {self._values(each[0]): each for each in self.offered.values()}

    def _model(self) -> Model:
        """`weights` overrules the config, which is often that of the unquantized checkpoint."""
        settings, weights = self.facts["model_config"], self.facts["weights"]
        model = read_model(settings)
        bits = 4 if any(mark in weights for mark in ("4", "awq", "gptq")) else 8 if "8" in weights else None
        if bits is None or (model.quantization and int(model.quantization.bits) == bits):
            return model
        return read_model(settings | {"quantization_config": {"quant_method": weights, "bits": bits}})

    def setup(self, seed: int, budget: str = "1h", sampler: str = "guided") -> Setup:
        facts, engine = self.facts, _Tabled()
        settings = {"slo": f"tpot_p50={self.limit_ms:f}ms", "arrivals": "closed", "budget": budget, "sampler": sampler}
        spec = StudySpec.model_validate(settings | {"model": facts.get("model", "model"), "seed": seed})
        # A table tells neither an unlisted card's memory nor its link, and only a hopeful guess gets put to the test.
        guess = guessed_card(facts["gpu"], memory_gib=140, capability=9.0).model_copy(update={"link_gb_s": 100})
        setting = Setting(self._model(), find_card(facts["gpu"]) or guess, engine.version)
        knobs = {name: Knob(values=values) for name, values in self.axes.items()}
        fixed: Knobs = {engine.context_flag: facts["input_tokens"] + facts["output_tokens"]}
        space = Space(engine, setting, knobs, fixed, facts["baseline"], added=frozenset(knobs))
        domain = _Listed([space], Lengths(facts["input_tokens"], facts["output_tokens"]), [facts["gpus"]])
        domain.problem = self
        return Setup(spec, domain, quality_prompts=[[1, 2]])


class _Listed(Domain):
    """A table need not hold every combination of its knobs."""

    problem: Problem

    def candidate(self, config: Config) -> Candidate:
        found = super().candidate(config)
        return found if self.problem.find(config.knobs) else replace(found, ruled_out="it is not in the table")


def _order(value: Value) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))


@dataclass(frozen=True)
class Truth:
    """A problem with its figures."""

    problem: Problem
    tables: dict[str, Table]

    @classmethod
    def of(cls, content: dict[str, Any]) -> "Truth":
        tables = {
            key(each["knobs"]): {load: tuple(rest) if rest[0] else None for load, *rest in each["points"]}
            for each in content["configs"]
        }
        return cls(Problem.of(content), tables)


def read(paths: list[Path]) -> list[dict[str, Any]]:
    """The problems in these files and folders."""
    files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
    contents = [(file, json.loads(file.read_text())) for file in files]
    return [{"name": file.stem, "kind": "unlabelled"} | content for file, content in contents if "configs" in content]


def with_moved_limit(content: dict[str, Any], quantile: float) -> dict[str, Any]:
    """The same table with its limit near another quantile of TPOT, in the gap where noise matters least."""
    points = [
        (tpot, rate / size(each["knobs"]))
        for each in content["configs"]
        for _, rate, tpot, _ in each["points"]
        if rate is not None
    ]
    tpots, scores = np.array(sorted(points)).T
    first, last = (round(share * (len(tpots) - 2)) for share in (max(quantile - 0.05, 0), min(quantile + 0.05, 1)))

    def clearance(limit: float) -> float:
        deciding = scores >= NEAR_BEST * scores[tpots <= limit].max()
        return float(np.abs(np.log(tpots[deciding] / limit)).min())

    limit = max(np.sqrt(tpots[first : last + 1] * tpots[first + 1 : last + 2]), key=clearance)
    return content | {"name": f"{content['name']} q{quantile:g}", "slo_tpot_ms": float(limit)}
