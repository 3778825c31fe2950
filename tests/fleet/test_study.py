"""A whole study with a demand, on the simulated bench."""

import math
from dataclasses import replace

from autotune.bench.simulated import Answer, Figures
from autotune.sizing.cards import cpu_card
from benchmarks.simulation import run_study
from tests.standin.world import Scripted, by_flavour, setup_of, study


class Open(Scripted):
    """TPOT is 8 ms and 0.2 ms for each request in flight, so by Little's law a rate has a TPOT or is too high."""

    def probe(self, number, plan):
        launch = self.launches[number]
        launch.probes.append(plan)
        floor_ms, each_ms = 8 / self.speed(launch), 0.2 / self.speed(launch)
        if plan.arrivals == "closed":
            return Answer(20, figures=Figures(1000 / floor_ms, floor_ms, 50))
        idle = 1 - plan.load * 256 * each_ms / 1000
        return Answer(20, figures=Figures(256 * plan.load, floor_ms / idle, 50) if idle > 0 else None)


def test_the_fleet_is_measured_under_poisson_arrivals_and_stays_within_the_limits():
    world = Open(by_flavour(fast=2))
    result = study({"flavour": ["slow", "fast"]}, world, nodes=(2,), demand=1000)
    assert {plan.arrivals for launch in world.launches.values() for plan in launch.probes} == {"poisson"}
    assert result.verdict == "better"
    for deployment, speed in (result.baseline, 1), (result.winner, 2):
        true_capacity = (speed - 8 / 20) / 0.2 * 1000 / 256
        assert deployment.fleet.replicas >= math.ceil(1000 / true_capacity)
    assert result.winner.fleet.gpus < result.baseline.fleet.gpus / 2


def test_on_a_cpu_the_rate_climbs_from_that_of_one_user():
    setup = setup_of({"flavour": ["a"]}, demand=1, slo="tpot_p95=400ms", trials=1)
    for name, space in setup.domain.spaces.items():
        setup.domain.spaces[name] = replace(space, setting=replace(space.setting, card=cpu_card(10_000, 1000)))
    world = Open(lambda launch: 0.1)
    result = run_study(setup, world)
    alone, *rates = (plan.load for plan in world.launches[0].probes)
    assert (alone, rates[0]) == (1, 0.0488)
    assert all(rate <= 2.01 * max(rates[:place]) for place, rate in enumerate(rates) if place)
    assert result.winner.fleet
