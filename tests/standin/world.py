"""A scripted world for the simulated bench, with speeds that owe nothing to the roofline."""

import asyncio
import math
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

from autotune.bench.simulated import Answer, Figures, World
from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.space import Overrides, build_space
from autotune.search.domain import Domain
from autotune.sizing.cards import card_of_type
from autotune.sizing.checkpoint import Checkpoint
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup
from benchmarks.simulation import run_study
from tests.standin.lab import CONFIG

TP = "tensor-parallel-size"


def setup_of(space, nodes=(1,), own=None, checkpoints=None, **settings):
    """A study of these knobs alone. `checkpoints` has what each one's config adds to the model's."""
    spec = StudySpec(**{"model": "model", "slo": "tpot_p95=20ms", "space": space} | settings)
    engine = ENGINES["vllm"]
    others = [Checkpoint(name, "c" * 40, read_model(CONFIG | added)) for name, added in (checkpoints or {}).items()]
    setting = Setting(read_model(CONFIG), card_of_type("H100"), engine.version, checkpoints=tuple(others))
    built = build_space(engine, setting, max(nodes), Overrides(spec.set, spec.space, own, 2048))
    built = type(built)(**vars(built) | {"knobs": {name: built.knobs[name] for name in [*spec.space, *built.added]}})
    return Setup(spec, Domain([built], Lengths(1024, 256), nodes), [[1, 2]])


@dataclass
class Scripted(World):
    """`speed`, `damaged` and `fails` are given a launch: `model`, `flags`, `place`, `probes`, `nth` of its command."""

    speed: object = lambda launch: 1
    damaged: object = lambda launch: False
    # Also given the load, None for the start, or "adjust". Gives a cause or None.
    fails: object = lambda launch, load: None
    start_s: float = 100
    noise: float = 0
    seed: int = 0
    launches: dict = field(default_factory=dict)
    live: set = field(default_factory=set)
    live_knobs: tuple = ()

    def __post_init__(self):
        self.rng = random.Random(self.seed)

    def launch(self, number, launch, place):
        nth = sum((each.model, each.flags) == (launch.model, launch.flags) for each in self.launches.values())
        self.launches[number] = new = SimpleNamespace(
            flags=launch.flags,
            is_live=launch.live,
            place=place,
            probes=[],
            nth=nth,
            at=asyncio.get_running_loop().time(),
            world=self,
        )
        new.model = launch.model
        new.slower = math.exp(self.rng.gauss(0, self.noise))
        self.live.add(number)
        return Answer(self.start_s, self.fails(new, None))

    def probe(self, number, plan):
        launch = self.launches[number]
        failure = self.fails(launch, plan.load)
        launch.probes.append(plan)
        tpot_ms = (8 + 0.2 * plan.load / self.speed(launch)) / self.speed(launch) ** 0.25
        tpot_ms *= launch.slower * math.exp(self.rng.gauss(0, self.noise))
        return Answer(20, failure, Figures(1000 * plan.load / tpot_ms / 1.02, tpot_ms, 5 * tpot_ms))

    def adjust(self, number, knobs):
        launch = self.launches[number]
        launch.launched = getattr(launch, "launched", launch.flags)
        launch.flags = launch.flags | knobs
        return Answer(2, self.fails(launch, "adjust"))

    def damage(self, number):
        return float(self.damaged(self.launches[number]))

    def stop(self, number):
        self.live.discard(number)


def by_flavour(**speeds):
    return lambda launch: speeds.get(launch.flags.get("flavour"), 1)


def study(space, world, **settings):
    result = run_study(setup_of(space, **settings), world)
    assert not world.live, "every engine is stopped"
    return result
