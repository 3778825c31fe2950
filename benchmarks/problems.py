"""A search problem, and the bench that replays its table by the cost model."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from autotune.engines.base import Setting
from autotune.engines.space import Space
from autotune.engines.vllm import Vllm
from autotune.records import Config, Knobs, Value
from autotune.search.domain import LADDER, Domain
from autotune.sizing.cards import find_card, guessed_card
from autotune.sizing.memory import Shape
from autotune.sizing.model import Model, read_model
from autotune.sizing.roofline import Floats, Lengths
from autotune.spec.space import Knob
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup

TP = "tensor-parallel-size"
LAUNCH_MINUTES, PROBE_MINUTES = 1.5, 0.5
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


class Bench(Protocol):
    def launch(self, knobs: Knobs) -> bool: ...

    def probe(self, load: int) -> Figures: ...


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

    def setup(self, seed: int, budget: str = "1h", whole: bool = False) -> Setup:
        """A `whole` study starts from the baseline and may probe any load."""
        slo = f"tpot_p50={self.limit_ms:f}ms"
        spec = StudySpec(model=self.facts.get("model", "model"), budget=budget, slo=slo, seed=seed)
        return Setup(spec, self._whole_domain if whole else self.domain(), quality_prompts=[[1, 2]])

    @cached_property
    def _whole_domain(self) -> Domain:
        """A replay corrects nothing in it, so the seeds can share its curves."""
        return self.domain(whole=True)

    def domain(self, whole: bool = False) -> Domain:
        facts, engine = self.facts, _Tabled()
        # A table tells neither an unlisted card's memory nor its link, and only a hopeful guess gets put to the test.
        guess = guessed_card(facts["gpu"], memory_gib=140, capability=9.0).model_copy(update={"link_gb_s": 100})
        setting = Setting(self._model(), find_card(facts["gpu"]) or guess, engine.version)
        knobs = {name: Knob(values=values) for name, values in self.axes.items()}
        fixed: Knobs = {engine.context_flag: facts["input_tokens"] + facts["output_tokens"]}

        def users_of(config: Config) -> Floats:
            found = self.find(config.knobs)
            return LADDER if found and whole else np.array(found[1] if found else [], dtype=float)

        lengths = Lengths(facts["input_tokens"], facts["output_tokens"])
        space = Space(engine, setting, knobs, fixed, self.facts["baseline"] if whole else None, added=frozenset(knobs))
        offered = [space.config(dict.fromkeys(self.axes) | each) for each, _ in self.offered.values()]
        return Domain([space], lengths, [facts["gpus"]], users_of=users_of, offered=offered, any_load=whole)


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

    def score(self, knobs: Knobs, load: int) -> float:
        figures = self.tables[key(knobs)].get(load)
        return figures[0] / size(knobs) if figures and figures[1] <= self.problem.limit_ms else 0

    @cached_property
    def best(self) -> float:
        return max(self.score(knobs, load) for knobs, loads in self.problem.offered.values() for load in loads)

    def is_near_best(self, knobs: Knobs, load: int) -> bool:
        return self.score(knobs, load) >= NEAR_BEST * self.best

    @property
    def floor(self) -> float:
        offered = self.problem.offered.values()
        sizes = [size(knobs) for knobs, loads in offered if any(self.is_near_best(knobs, load) for load in loads)]
        return (LAUNCH_MINUTES + PROBE_MINUTES) * min(sizes)

    def roofline_errors(self) -> Floats:
        """At each point, how far the uncorrected roofline's TPOT is off, as a share of the table's."""
        domain, errors = self.problem.domain(), []
        for config in domain.everything():
            table = self.tables[key(self.problem.offer(config.knobs))]
            tpot_ms = {load: figures[1] for load, figures in table.items() if figures}
            curve = domain.candidate(config).roofline(np.array(list(tpot_ms), dtype=float))
            errors.append(np.abs(curve.tpot_ms / list(tpot_ms.values()) - 1))
        return np.concatenate(errors)


@dataclass
class Replay:
    """A bench that answers from the table, with noise, and keeps the bill."""

    truth: Truth
    rng: np.random.Generator
    trace: bool = False
    minutes: float = 0.0
    # The bill when a point within 5% of the best was first probed.
    reached: float | None = None
    _knobs: Knobs = field(default_factory=dict)

    def launch(self, knobs: Knobs) -> bool:
        self._knobs = knobs
        self.minutes += LAUNCH_MINUTES * size(knobs)
        started = bool(self.truth.tables[key(knobs)])
        self._say(f"{key(knobs)}{'' if started else ' fails'}")
        return started

    def probe(self, load: int) -> Figures:
        self.minutes += PROBE_MINUTES * size(self._knobs)
        if self.reached is None and self.truth.is_near_best(self._knobs, load):
            self.reached = self.minutes
        figures, slower = self.truth.tables[key(self._knobs)][load], math.exp(self.rng.normal(0, NOISE))
        share = self.truth.score(self._knobs, load) / self.truth.best
        self._say(f"  {load} users: {figures}, {share:.0%} of the best")
        return figures and (figures[0] / slower, figures[1] * slower, figures[2] * slower)

    def has_reached(self) -> bool:
        return self.reached is not None

    def _say(self, text: str) -> None:
        if self.trace:
            print(f"{self.minutes:7.1f}  {text}")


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
