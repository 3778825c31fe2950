"""What a study may rely on, on either bench."""

import asyncio
import subprocess
import sys

import pytest

from autotune.bench.base import NoRoom
from autotune.bench.loop import block_on, simulate
from autotune.bench.ray.bench import RayBench
from autotune.bench.ray.cluster import Cluster
from autotune.bench.simulated import SimulatedBench
from autotune.engines.launch import Launch
from autotune.measure.client.prober import LaunchError
from autotune.measure.client.window import Plan
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.sizing.hub import locate
from autotune.spec.limits import Statistic
from autotune.spec.study import TrafficSpec
from tests.standin.lab import ROOT
from tests.standin.world import WORKLOAD, Scripted

PLAN = Plan(4, window_s=0.5, statistics=(Statistic("tpot", 95),))


def launch(bench, flavour="plain", gpus=1, log=lambda _: None, **options):
    return bench.launch(Launch("vllm", "model", {"flavour": flavour}, {}), gpus, log, **options)


async def a_replica_starts_is_probed_and_leaves_its_log(bench):
    log, began = [], bench.now()
    async with launch(bench, log=log.append) as replica:
        startup = await replica.start(0)
        measurement = await replica.probe(PLAN)
        assert replica.command[replica.command.index("--flavour") + 1] == "plain"
    probe = measurement.probe
    assert (probe.load, replica.probes, probe.requests_failed) == (4, 1, 0)
    assert probe.output_tok_per_s > 0 and probe.judged_ms["tpot_p95"] > 0
    assert len(measurement.latencies_ms["tpot"]) == probe.requests_ok
    assert bench.now() - began >= startup.seconds + probe.window_s - 1e-6
    assert "starting vllm" in "".join(log)


async def launches_get_disjoint_gpus_and_wait_for_room(bench):
    async def whole():
        async with launch(bench, gpus=2) as replica:
            return replica.place

    assert [bench.replicas(size) for size in (1, 2, 3)] == [2, 1, 0]
    async with launch(bench) as one, launch(bench) as other:
        assert [each.place.gpus[0].index for each in (one, other)] == [0, 1]
        waiting = asyncio.create_task(whole())
        await asyncio.sleep(0.1)
        assert (bench.room, waiting.done()) == (0, False)
    assert len((await waiting).devices) == bench.room == 2
    with pytest.raises(NoRoom):
        await launch(bench, gpus=3).__aenter__()


async def a_failure_has_its_cause_and_frees_the_gpus(bench):
    for flavour, cause in ("out_of_memory", "out_of_memory"), ("die", "kernel_crash"):
        with pytest.raises(LaunchError) as caught:
            async with launch(bench, flavour) as replica:
                await replica.start(0)
                await replica.probe(PLAN)
        assert (caught.value.finding.cause, bench.room) == (cause, 2)


async def a_cancelled_call_frees_the_gpus_for_the_next_launch(bench):
    with pytest.raises(TimeoutError):
        async with launch(bench, "stuck", gpus=2) as replica, asyncio.timeout(3):
            await replica.start(0)
    async with launch(bench, gpus=2) as replica:
        assert (await replica.start(0)).seconds > 0


async def a_log_can_be_read_while_the_engine_starts(bench):
    log = []
    async with launch(bench, "stuck", log=log.append) as replica:
        starting = asyncio.create_task(replica.start(0))
        while "loading shard 20" not in "".join(log):
            assert not starting.done()
            await asyncio.sleep(0.1)
        starting.cancel()


async def the_quality_gate_tells_a_damaged_model(bench):
    async with launch(bench) as sound, launch(bench, "damaged") as damaged:
        await asyncio.gather(sound.start(0), damaged.start(0))
        reference = await sound.reference([[1, 2, 3]], False)
        assert [(await each.quality(reference, 0.05)).passed for each in (sound, damaged)] == [True, False]


CLAUSES = [
    a_replica_starts_is_probed_and_leaves_its_log,
    launches_get_disjoint_gpus_and_wait_for_room,
    a_failure_has_its_cause_and_frees_the_gpus,
    a_cancelled_call_frees_the_gpus_for_the_next_launch,
    the_quality_gate_tells_a_damaged_model,
]
ON_RAY = [*CLAUSES, a_log_can_be_read_while_the_engine_starts]


@pytest.mark.parametrize("clause", CLAUSES)
def test_on_the_simulated_bench(clause):
    def fails(launch, load):
        return {"out_of_memory": "out_of_memory", "die": load and "kernel_crash"}.get(launch.flags["flavour"])

    world = Scripted(damaged=lambda launch: launch.flags["flavour"] == "damaged", fails=fails)
    simulate(clause(SimulatedBench(world, [2], WORKLOAD, print)))
    assert not world.live


@pytest.mark.slow
def test_on_ray(lab):
    """In a process of its own, since Ray can be set up only once in each."""
    rules = [{"when": {"flavour": name}, "fault": name} for name in ("out_of_memory", "die", "damaged")]
    lab.engine("vllm", rules=[*rules, {"when": {"flavour": "stuck"}, "start_s": 600}])
    lab.gpus(2)
    command = [sys.executable, "-m", "tests.bench.test_contract", lab.model]
    done = subprocess.run(command, cwd=ROOT, env=lab.environment, capture_output=True, text=True)
    assert done.stdout.split() == [clause.__name__ for clause in ON_RAY], done.stderr


def test_a_study_can_be_run_from_inside_an_event_loop():
    async def notebook():
        return block_on(asyncio.sleep(0, "done"))

    assert asyncio.run(notebook()) == "done"


async def _on_ray(cluster, model):
    spec, tokens = TrafficSpec(input_tokens=32, output_tokens=12), Tokens.of(locate(model))
    bench = RayBench(cluster, prepare(spec, read_rows(spec), tokens), tokens, 30, print, None)
    for clause in ON_RAY:
        await clause(bench)
        print(clause.__name__)


if __name__ == "__main__":
    with Cluster(None) as started:
        started.recruit({"vllm": None}, 2)
        started.connect()
        block_on(_on_ray(started, sys.argv[1]))
