"""The product's search alone, on its simulated bench: one launch at a time, with no baseline and no confirmation."""

from dataclasses import dataclass

from problems import LAUNCH_MINUTES, PROBE_MINUTES, Bench, Problem
from simulation import new_journal

from autotune.bench.loop import simulate
from autotune.bench.placement import Place
from autotune.bench.simulated import Answer, Figures, SimulatedBench, World
from autotune.engines.launch import Launch
from autotune.measure.client.window import Plan
from autotune.records import Config, Knobs, Reference
from autotune.study.budget import Budget
from autotune.study.runner import Runner
from autotune.study.search import Search
from autotune.study.standard import Standard
from autotune.tune import sampler_for


@dataclass
class _World(World):
    problem: Problem
    bench: Bench

    def launch(self, number: int, launch: Launch, place: Place) -> Answer:
        started = self.bench.launch(self.problem.offer(launch.flags))
        return Answer(60 * LAUNCH_MINUTES, None if started else "unknown")

    def probe(self, number: int, plan: Plan) -> Answer:
        figures = self.bench.probe(int(plan.load))
        return Answer(60 * PROBE_MINUTES, figures=Figures(*figures) if figures else None)


class _OneAtATime(SimulatedBench):
    @property
    def room(self) -> int:
        return super().room if super().room == max(self._placer.sizes) else 0

    def choose(self, sizes: object) -> int:
        return 0


class _SamplerAlone(Search):
    def _next_default(self) -> None:
        return None

    def _ablations(self) -> list[Config]:
        return []


def guided(problem: Problem, bench: Bench, seed: int) -> tuple[Knobs, int] | None:
    """Searches until it stops by itself, and gives its pick."""
    setup = problem.setup(seed, budget="100d")
    domain, journal = setup.domain, new_journal(setup)
    sampler = sampler_for(setup, journal)

    async def search() -> None:
        simulated = _OneAtATime(_World(problem, bench), domain.nodes, domain.lengths.output_tokens, journal.note)
        budget = Budget(setup.spec, simulated.now, 0, [])
        async with Runner(simulated, setup, journal, budget, sampler) as runner:
            source = domain.candidate(next(domain.everything()))
            runner.examiner.fix(Standard(sampler.optimizer.goal, source, Reference([], [], None, None), 0))
            await _SamplerAlone(simulated, setup, journal, budget, sampler, runner).run()

    simulate(search())
    pick = sampler.read(journal.study).pick()
    return pick and (problem.offer(pick[0].knobs), int(pick[1]))
