"""A scripted world for the simulated bench, with speeds that owe nothing to the roofline."""

import asyncio
import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

from autotune.bench.simulated import Answer, World, serve
from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.space import Overrides, build_space
from autotune.measure.client.stream import Sample
from autotune.search.domain import Domain
from autotune.sizing.cards import card_of_type
from autotune.sizing.checkpoint import Checkpoint
from autotune.sizing.model import read_model
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup
from benchmarks.simulation import preset_workload, run_study
from tests.standin.lab import CONFIG

TP = "tensor-parallel-size"
WORKLOAD = preset_workload(512, 128, 0.3)


def setup_of(space, nodes=(1,), own=None, checkpoints=None, workload=WORKLOAD, **settings):
    """A study of these knobs alone. `checkpoints` has what each one's config adds to the model's."""
    named, workload = ({"workload": workload}, WORKLOAD) if isinstance(workload, str) else ({}, workload)
    spec = StudySpec(**{"model": "model", "slo": "tpot_p95=20ms", "space": space} | named | settings)
    engine = ENGINES["vllm"]
    others = [Checkpoint(name, "c" * 40, read_model(CONFIG | added)) for name, added in (checkpoints or {}).items()]
    setting = Setting(read_model(CONFIG), card_of_type("H100"), engine.version, checkpoints=tuple(others))
    built = build_space(engine, setting, max(nodes), Overrides(spec.set, spec.space, own, 2048))
    built = type(built)(**vars(built) | {"knobs": {name: built.knobs[name] for name in [*spec.space, *built.added]}})
    return Setup(spec, Domain([built], workload.lengths, nodes, workload=workload), [[1, 2]])


class SmallEngine:
    """Continuous batching: a step takes in a few whole prompts, and gives every other request a token."""

    def __init__(self, step_s, prompts=8, most_in_flight=math.inf, batch=math.inf):
        """`step_s` is given the time, the requests that decode, and the tokens of the prompts."""
        self.step_s, self.prompts, self.most_in_flight, self.batch = step_s, prompts, most_in_flight, batch
        self.now, self.steps, self.waiting, self.running = 0.0, 0, deque(), []

    def submit(self, sample):
        if len(self.waiting) + len(self.running) < self.most_in_flight:
            self.waiting.append(sample)
        else:
            sample.error, sample.done = "HTTP 503", True

    def advance(self, until):
        while self.now < until:
            if not (self.waiting or self.running):
                self.now = until
                break
            room = min(len(self.waiting), self.prompts, self.batch - len(self.running))
            new = [self.waiting.popleft() for _ in range(room)]
            seconds = self.step_s(self.now, len(self.running), sum(each.input_tokens for each in new))
            steps = 1 if new else max(min(self.running[0][0] - self.steps, math.ceil((until - self.now) / seconds)), 1)
            self.now, self.steps = self.now + steps * seconds, self.steps + steps
            for each in new:
                each.first = self.now
                heapq.heappush(self.running, (self.steps + each.asked_tokens - 1, (self.steps, id(each)), each))
            ended = 0
            while self.running and self.running[0][0] <= self.steps:
                sample, ended = heapq.heappop(self.running)[2], ended + 1
                sample.last, sample.tokens, sample.chunks, sample.done = self.now, *[sample.asked_tokens] * 2, True
            if ended:
                return ended
        return 0

    def settle(self):
        for _, (began, _), sample in self.running:
            sample.last, sample.tokens, sample.chunks = self.now, *[self.steps - began + 1] * 2


class UnbatchedEngine:
    """Unlike the simulation: it has no steps, and a first token waits for no other request's token."""

    def __init__(self, ttft_s, tpot_s, batch):
        """Both times are given the number of running requests."""
        self.ttft_s, self.tpot_s, self.batch = ttft_s, tpot_s, batch
        self.now, self.waiting, self.running, self.numbers = 0.0, deque(), [], itertools.count()

    def submit(self, sample):
        self.waiting.append(sample)
        self._admit()

    def advance(self, until):
        while self.running and self.running[0][0] <= until:
            self.now, _, sample = heapq.heappop(self.running)
            sample.first, sample.last = sample.first if sample.chunks else self.now, self.now
            sample.tokens = sample.chunks = sample.chunks + 1
            if sample.tokens == sample.asked_tokens:
                sample.done = True
                self._admit()
                return 1
            self._run(sample, self.tpot_s)
        self.now = until
        return 0

    def settle(self):
        pass

    def _admit(self):
        while self.waiting and len(self.running) < self.batch:
            self._run(self.waiting.popleft(), self.ttft_s)

    def _run(self, sample, seconds):
        heapq.heappush(self.running, (self.now + seconds(len(self.running) + 1), next(self.numbers), sample))


def step_s(speed, decodes, prompt_tokens):
    """A fixed time, and one for each token."""
    return 0.008 / speed**0.25 + (5e-5 * decodes + 2.4e-5 * prompt_tokens) / speed


def long_run(speed, rate, workload=WORKLOAD, most_in_flight=math.inf):
    """The truth about one replica under Poisson arrivals: its p95 latencies in ms, and the share that it served."""
    engine, rng, at = SmallEngine(lambda _, *work: step_s(speed, *work), 8, most_in_flight), random.Random(0), 0
    samples = []
    for item in rng.choices(workload.items, k=12_000):
        at += rng.expovariate(rate)
        while engine.advance(at):
            pass
        samples.append(Sample(item.input_tokens, item.output_tokens, at))
        engine.submit(samples[-1])
    served = [each for each in samples[500:] if each.done and not each.error]
    found = {
        name: sorted(each.latency_ms(name, 0) for each in served)[len(served) * 95 // 100] for name in ("ttft", "tpot")
    }
    return found | {"served": len(served) / len(samples[500:])}


def true_capacity(speed, tpot_ms=20, workload=None):
    return _capacity(speed, tpot_ms, workload) if workload else _known_capacity(speed, tpot_ms)


def _capacity(speed, tpot_ms, workload=WORKLOAD):
    lengths = workload.lengths
    high = 1 / (step_s(speed, lengths.output_tokens, lengths.input_tokens) - step_s(speed, 0, 0))
    low = high / 4
    while high > 1.01 * low:
        rate = math.sqrt(low * high)
        low, high = (rate, high) if long_run(speed, rate, workload)["tpot"] <= tpot_ms else (low, rate)
    return low


_known_capacity = cache(_capacity)


@dataclass
class Scripted(World):
    """`speed`, `damaged` and `fails` are given a launch: `model`, `flags`, `place`, `probes`, `nth` of its command."""

    speed: object = lambda launch: 1
    damaged: object = lambda launch: False
    # Also given the load, None for the start, or "adjust". Gives a cause or None.
    fails: object = lambda launch, load: None
    # Of the whole host, given the time.
    slowdown: object = lambda now: 1
    start_s: float = 100
    noise: float = 0
    seed: int = 0
    launches: dict = field(default_factory=dict)
    live: set = field(default_factory=set)
    live_knobs: tuple = ()
    kv_cache_tokens: int | None = None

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
        return Answer(self.start_s, self.fails(new, None), self.kv_cache_tokens)

    def probe(self, number, run, workload):
        launch = self.launches[number]
        failure = self.fails(launch, run.plan.load)
        launch.probes.append(run.plan)
        return Answer(serve(self.engine(launch), run, workload), failure)

    def engine(self, launch):
        speed, began = self.speed(launch), asyncio.get_running_loop().time()
        return SmallEngine(
            lambda now, *work: step_s(speed, *work) * launch.slower * self.slowdown(began + now),
            batch=launch.flags.get("max-num-seqs") or math.inf,
        )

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
