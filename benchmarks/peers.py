"""Other strategies under the rules of a whole study: all the GPUs at once, by the wall's clock, within the budget."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

import numpy as np
import optuna
from baselines import ASKS, TRIALS, new_study, suggest
from optuna.trial import TrialState
from problems import Problem, key, size

from autotune.bench.loop import simulate
from autotune.bench.simulated import SimulatedBench, World
from autotune.engines.launch import Launch
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.window import Plan
from autotune.records import Config, Knobs, Probe
from autotune.search.domain import Candidate
from autotune.search.goal import Goal
from autotune.search.optimizer import Allowed, Optimizer, Price
from autotune.search.sampler import GuidedSampler, Sampler
from autotune.store.journal import Journal
from autotune.study.setup import Setup


class Peer:
    """It exports the best point that it measured. As in the tools that it stands for, nothing is confirmed."""

    def __init__(self, problem: Problem, world: World, seed: int, budget_s: float) -> None:
        self._problem, self._seed, self._study, self._budget_s = problem, seed, new_study(seed), budget_s
        self._bench = SimulatedBench(world, [problem.facts["gpus"]], problem.facts["output_tokens"], print)
        self._scores: dict[tuple[str, float], float] = {}
        self._loads = sorted({load for _, loads in problem.offered.values() for load in loads})

    def run(self, strategy: str) -> tuple[float, Knobs | None, float]:
        """The seconds that it took, and its export's knobs and load."""
        seconds = simulate(self._run(getattr(self, strategy)()))
        name, load = max(self._scores, key=self._scores.__getitem__, default=("null", 0))
        return seconds, json.loads(name), load

    def tpe_restart(self) -> Callable[[], Awaitable[bool]]:
        async def step() -> bool:
            if len(self._study.get_trials(deepcopy=False)) >= TRIALS:
                return False
            trial = self._study.ask()
            found = self._problem.find(suggest(self._problem, trial))
            load = self._loads[trial.suggest_int("load", 0, len(self._loads) - 1)]
            probes = await self._launch(found[0], lambda probes: None if probes else load) if found else []
            if found and probes and probes[0].tpot_ms.p50:
                trial.set_constraint("tpot", probes[0].tpot_ms.p50 - self._problem.limit_ms)
                self._study.tell(trial, probes[0].output_tok_per_s / size(found[0]))
            else:
                self._study.tell(trial, state=TrialState.FAIL)
            return True

        return step

    def random_sweep(self) -> Callable[[], Awaitable[bool]]:
        offered = [knobs for knobs, _ in self._problem.offered.values()]
        order = list(np.random.default_rng(self._seed).permutation(len(offered)))

        async def step() -> bool:
            if order:
                await self._sweep(offered[order.pop()])
            return bool(order)

        return step

    def tpe_sweep(self) -> Callable[[], Awaitable[bool]]:
        sweeps: dict[str, asyncio.Future[float]] = {}

        async def step() -> bool:
            trial: optuna.Trial = self._study.ask()
            if found := self._problem.find(suggest(self._problem, trial)):
                name = key(found[0])
                sweeps[name] = sweeps.get(name) or asyncio.ensure_future(self._sweep(found[0]))
            self._study.tell(trial, await sweeps[name] if found else 0)
            return trial.number < ASKS

        return step

    async def _run(self, step: Callable[[], Awaitable[bool]]) -> float:
        async def work() -> None:
            while await step():
                pass

        with suppress(TimeoutError):
            async with asyncio.timeout(self._budget_s):
                await asyncio.gather(*(work() for _ in range(self._problem.facts["gpus"])))
        return self._bench.now()

    async def _sweep(self, knobs: Knobs) -> float:
        limit_ms = self._problem.limit_ms
        await self._launch(
            knobs, lambda probes: bisected(probes, lambda probe: (probe.tpot_ms.p50 or np.inf) <= limit_ms)
        )
        return max((score for (name, _), score in self._scores.items() if name == key(knobs)), default=0)

    async def _launch(self, knobs: Knobs, next_load: Callable[[list[Probe]], float | None]) -> list[Probe]:
        probes: list[Probe] = []
        with suppress(LaunchError):
            async with self._bench.launch(Launch("vllm", "model", knobs, {}), size(knobs), lambda _: None) as replica:
                await replica.start(0)
                while load := next_load(probes):
                    probes.append(probe := (await replica.probe(Plan(load))).probe)
                    if (probe.tpot_ms.p50 or np.inf) <= self._problem.limit_ms:
                        self._scores[key(knobs), load] = probe.output_tok_per_s / size(knobs)
        return probes


def bisected(probes: list[Probe], meets: Callable[[Probe], bool], first: float = 32) -> float | None:
    """Doubles or halves the load until the limit is bracketed, and then bisects down to 5%."""
    if not probes:
        return first
    low = max((probe.load for probe in probes if meets(probe)), default=0)
    high = min((probe.load for probe in probes if not meets(probe)), default=np.inf)
    load = float(round(2 * low if high == np.inf else (low + high) / 2))
    return load if low < load < high and high > 1.05 * low else None


class _RooflineAlone(Optimizer):
    """Launches the roofline's favourite, or the next if that fails, and bisects from the load that it expects."""

    def __init__(self, setup: Setup, goal: Goal) -> None:
        super().__init__(setup.domain, goal, setup.spec.seed)
        self._blind = Optimizer(setup.domain, goal, setup.spec.seed)
        possible = [each for each in map(self.domain.candidate, self.domain.everything()) if not each.ruled_out]
        self._ranked = [
            each
            for _, each in sorted(zip(self._blind.predict(possible), possible, strict=True), key=lambda pair: -pair[0])
        ]

    def proposals(
        self, allowed: Allowed = lambda _: True, insist: bool = False, price: Price = lambda _: 1
    ) -> list[Candidate]:
        rivals = list(self._launches.values())[1:]
        untried = (each for each in self._ranked if allowed(each) and not self.tried(each.config))
        return [next(untried)] if all(each.failed for each in rivals) else []

    def next_load(self, config: Config, thorough: bool = False) -> float | None:
        candidate, (limit,) = self.domain.candidate(config), self.goal.limits or ()
        expected = max(candidate.users[candidate.curve.tpot_ms <= limit.max_ms], default=1)
        return bisected(self._launches[config.key].probes, self.goal.meets, float(expected))


def roofline_alone(setup: Setup, journal: Journal) -> Sampler:
    return GuidedSampler(_RooflineAlone(setup, Goal.of(setup.spec, journal.manifest.limits)))
