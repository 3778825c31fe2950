"""A whole study with a demand, on the simulated bench."""

import math
from dataclasses import replace

import pytest

from autotune.sizing.cards import cpu_card
from benchmarks.simulation import run_study
from tests.standin.world import Scripted, by_flavour, setup_of, study, true_capacity

pytestmark = pytest.mark.slow


def test_the_fleet_is_measured_under_poisson_arrivals_and_stays_within_the_limits():
    world = Scripted(by_flavour(fast=2))
    result = study({"flavour": ["fast"]}, world, nodes=(2,), demand=1000)
    assert {plan.arrivals for launch in world.launches.values() for plan in launch.probes} == {"poisson"}
    assert result.verdict == "better"
    for deployment, speed in (result.baseline, 1), (result.winner, 2):
        needed = math.ceil(1000 / true_capacity(speed))
        assert needed <= deployment.fleet.replicas <= 1.15 * needed, "one margin, and no more"


def test_on_a_cpu_one_user_comes_first_so_that_no_rate_is_far_too_high():
    setup = setup_of({"flavour": ["a"]}, demand=1, slo="tpot_p95=400ms", trials=1)
    for name, space in setup.domain.spaces.items():
        setup.domain.spaces[name] = replace(space, setting=replace(space.setting, card=cpu_card(10_000, 1000)))
    world = Scripted(lambda launch: 0.02)
    result = run_study(setup, world)
    alone, *rates = world.launches[0].probes
    assert (alone.users, {plan.arrivals for plan in rates}) == (1, {"poisson"})
    assert result.winner.fleet and result.manifest.spent_s < 600
    assert 0.5 < result.winner.requests_per_s / true_capacity(0.02, 400) < 1.05
