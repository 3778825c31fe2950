"""Bundles, variables, speculation and stream intervals, through the real loop on the simulated bench."""

import dataclasses
import socket
from contextlib import ExitStack

import numpy as np
import pytest

from autotune.engines import ENGINES
from autotune.engines.space import Overrides, build_space
from autotune.measure.runtime import server
from autotune.records import Probe, Telemetry, Trial
from autotune.search.domain import MAX_GAP_MS, Domain
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.search.params import axes_of, config_of, params
from autotune.sizing.roofline import Lengths
from autotune.spec.study import StudySpec
from autotune.study.setup import Setup
from benchmarks.simulation import run_study
from tests.engines.sampling import LATENT, setting
from tests.standin.world import Scripted, study


def domain_of(name, gpus=8, **config):
    engine = ENGINES[name]
    space = build_space(
        engine, setting(engine, **config), gpus, Overrides(context=4096, traffic=frozenset({"real_text"}))
    )
    return Domain([space], Lengths(1024, 256), [gpus])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["guided", "random"])
def test_a_bundle_whose_parts_lose_alone_wins_whole(sampler):
    def speed(launch):
        return (1, 0.7, 2)[("left" in launch.flags) + ("right" in launch.flags)]

    pair = {"bundle": True, "values": [{"left": 1, "right": 1, "env:Both": "on"}]}
    result = study({"left": [None, 1], "right": [None, 1], "pair": pair}, Scripted(speed), sampler=sampler, budget="2h")
    assert (result.verdict, result.winner.flags["left"], result.winner.flags["right"]) == ("better", 1, 1)
    assert "pair" not in result.winner.knobs
    bundled = next(trial for trial in result.trials if trial.config.knobs["env:Both"])
    assert result.deployment(bundled).environment["Both"] == "on"


@pytest.mark.parametrize("name", ENGINES)
def test_optunas_parameters_name_every_bundle(name):
    domain = domain_of(name, **LATENT)
    space = domain.spaces[name]
    configs = [space.config({bundle: value}) for bundle, values in space.bundles.items() for value in values]
    assert len(configs) > 3
    assert [config_of(domain, params(axes_of(domain), config)) for config in configs] == configs


def test_undoing_a_layout_goes_back_to_the_baselines():
    space = domain_of("sglang", **LATENT).spaces["sglang"]
    home, wide = space.config({"tp-size": 4}), space.config(space.layouts()[-1])
    assert space.differences(wide, space.choices(home)) == {"data-parallel-attention"}
    assert space.undone(wide, ["data-parallel-attention"], space.choices(home)) == home


def test_a_measured_acceptance_carries_over_to_other_depths_of_that_drafter_alone():
    domain = domain_of("vllm", 1, **LATENT)
    space = domain.spaces["vllm"]
    ngram, one, _, three, _ = (
        space.config({"speculative-config": v}) for v in space.knobs["speculative-config"].values
    )
    hoped = domain.candidate(three).roofline(np.ones(1)).tpot_ms[0]
    probes = [Probe(1, 100, telemetry=Telemetry(tokens_per_step=1.2))]
    Optimizer(domain, Goal(limits=())).update([Trial(0, one, "candidate", {}, 1, 1, probes=probes)])
    assert [domain.candidate(each).fit.shape.acceptance for each in (three, ngram)] == [0.2, None]
    assert domain.candidate(three).roofline(np.ones(1)).tpot_ms[0] > 2 * hoped


def test_a_stream_interval_never_wins_with_gaps_beyond_the_bound():
    world = Scripted(lambda launch: launch.flags.get("stream-interval", 1) ** 0.3)
    space = domain_of("vllm", 1).spaces["vllm"]
    space = dataclasses.replace(
        space, knobs={"stream-interval": space.knobs["stream-interval"].model_copy(update={"values": [1, 10]})}
    )
    spec = StudySpec(model="model", slo="tpot_p95=60ms", trials=2)
    result = run_study(Setup(spec, Domain([space], Lengths(1024, 256), [1]), [[1, 2]]), world)
    assert result.winner.knobs["stream-interval"] == 10
    assert 10 * result.winner.promise.latencies_ms["tpot_p95"] <= MAX_GAP_MS


def test_a_launch_keeps_others_off_its_side_ports(monkeypatch):
    first = server.free_port()
    draws = iter([first, first + 1, first + 233, first + 7])
    monkeypatch.setattr(server.random.SystemRandom, "randrange", lambda *_: next(draws))
    monkeypatch.setattr(socket.socket, "bind", _binding_names_only(socket.socket.bind))
    with ExitStack() as claims:
        assert [server.claim_port(claims, range(233, 240)) for _ in range(2)] == [first, first + 7]


def _binding_names_only(bind):
    """As if no other program held a port."""
    return lambda self, address: bind(self, address) if isinstance(address, str) else None
