"""The product's whole study on its simulated bench."""

import logging
from collections.abc import Callable, Iterable

import numpy as np
import structlog

from autotune import __version__
from autotune.bench.loop import simulate
from autotune.bench.simulated import SimulatedBench, World
from autotune.measure.requests.items import Item
from autotune.measure.requests.workload import Workload
from autotune.records import Installed
from autotune.search.params import axes_of
from autotune.search.sampler import Sampler
from autotune.spec.presets import Preset
from autotune.store.journal import Journal
from autotune.store.manifest import Manifest
from autotune.store.result import Result
from autotune.study.budget import Budget
from autotune.study.setup import Setup
from autotune.tune import sampler_for, tune


def silence() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))


def workload_of(lengths: Iterable[tuple[float, float]], seed: int = 0) -> Workload:
    """From each request's tokens in and out."""
    return Workload("simulated", [Item(round(a), round(b)) for a, b in lengths], np.arange(2, dtype=np.int32), 1, seed)


def preset_workload(input_tokens: int, output_tokens: int, sigma: float, seed: int = 0) -> Workload:
    rows = Preset(input_tokens, output_tokens, sigma).rows(seed)
    return workload_of(((row.input_tokens or 1, row.output_tokens or 1) for row in rows), seed)


def manifest_of(setup: Setup) -> Manifest:
    spec, domain = setup.spec, setup.domain
    return Manifest(
        autotune_version=__version__,
        created="2026-01-01T00:00:00+00:00",
        spec=spec,
        model_revision=None,
        workload="simulated",
        workload_digest="",
        device="simulated GPU",
        gpus=sum(domain.nodes),
        nodes=domain.nodes,
        driver=None,
        engines={name: Installed(name, space.setting.version) for name, space in domain.spaces.items()},
        context=None,
        space=axes_of(domain),
        limits=spec.slo,
        load_as_users=spec.arrivals is None and not spec.rate,
        checkpoints={
            each.name: each.revision for space in domain.spaces.values() for each in space.setting.checkpoints
        },
    )


def new_journal(setup: Setup) -> Journal:
    return Journal(manifest_of(setup))


async def study(
    setup: Setup, world: World, journal: Journal, sampler: Callable[[Setup, Journal], Sampler] = sampler_for
) -> Result:
    lengths = setup.domain.lengths
    workload = setup.domain.workload or workload_of([(lengths.input_tokens, lengths.output_tokens)])
    bench = SimulatedBench(world, setup.domain.nodes, workload, journal.note)
    budget = Budget(setup.spec, bench.now, journal.manifest.spent_s, journal.trials + journal.confirmations)
    outcome = await tune(bench, setup, journal, budget, sampler(setup, journal))
    journal.spend(budget.now)
    journal.conclude(outcome)
    return journal.result()


def run_study(setup: Setup, world: World, sampler: Callable[[Setup, Journal], Sampler] = sampler_for) -> Result:
    return simulate(study(setup, world, new_journal(setup), sampler))
