import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.bench import simulated
from autotune.bench.placement import Placer, by_links
from autotune.sizing.hardware import FAR, NVLINK, SAME_NUMA_NODE, SAME_SWITCH, Gpu, Machine
from tests.standin.world import Scripted, by_flavour, study


def placer_for(distance=lambda a, b: NVLINK, count=8, cores=32):
    gpus = [Gpu(i, "H100", 80, 9.0, cores=tuple(range(i // 4 * 16, i // 4 * 16 + 16))) for i in range(count)]
    distances = {(a, b): distance(a, b) for a, b in itertools.permutations(range(count), 2)}
    placer = Placer()
    placer.add("node", Machine("host", tuple(range(cores)), 512, 64, 65536, gpus, distances), gpus)
    return placer


def indices(place):
    return [gpu.index for gpu in place.gpus]


def test_a_group_takes_the_best_links_and_single_gpus_spare_the_pairs():
    def distance(a, b):
        return {(1, 2): NVLINK, (4, 5): SAME_SWITCH}.get(
            tuple(sorted((a, b))), SAME_NUMA_NODE if a // 4 == b // 4 else FAR
        )

    placer = placer_for(distance)
    assert [indices(placer.take(size)) for size in (1, 2, 2, 2)] == [[0], [1, 2], [4, 5], [6, 7]]


def test_launches_that_run_together_get_their_own_cores_near_their_gpus():
    placer = placer_for()
    places = [placer.take(2) for _ in range(4)]
    assert sorted(core for place in places for core in place.cores) == list(range(32))
    assert all(core // 16 == place.gpus[0].index // 4 for place in places for core in place.cores)
    assert placer_for(cores=2).take(1).cores == ()


@pytest.mark.parametrize("core_of", [lambda thread, count: thread % (count // 2), lambda thread, _: thread // 2 * 2])
@pytest.mark.parametrize(("threads", "each"), [(16, 0), (48, 0), (64, 8), (100, 12)])
def test_launches_share_no_physical_core_and_get_enough_or_are_not_pinned(core_of, threads, each):
    gpus, placer = [Gpu(index, "H100", 80, 9.0) for index in range(8)], Placer()
    physical = {thread: core_of(thread, threads) for thread in range(threads)}
    placer.add("node", Machine("host", tuple(physical), 512, 64, 65536, gpus, physical=physical), gpus)
    shares = [placer.take(1).cores for _ in gpus]
    assert set(map(len, shares)) == {each}
    assert len({physical[thread] for share in shares for thread in share}) == 8 * each // 2


def test_the_search_is_pinned_and_a_confirmation_has_all_cores_as_the_export_does(monkeypatch):
    class Watched(Scripted):
        def launch(self, number, launch, place):
            pinned.append(bool(place.cores))
            return super().launch(number, launch, place)

    pinned = []
    monkeypatch.setattr(simulated, "Machine", lambda host, _, *rest: Machine(host, tuple(range(8)), *rest))
    result = study({"flavour": ["fast"]}, Watched(by_flavour(fast=1.5)), nodes=[2])
    searched = len(result.trials)
    assert result.verdict == "better" and all(pinned[:searched]) and set(pinned[searched:]) == {False}


def test_gpus_are_ordered_so_that_neighbours_are_linked():
    gpus = [Gpu(index, "H100", 80, 9.0) for index in range(8)]
    pairs = itertools.permutations(range(8), 2)
    distances = {(a, b): NVLINK if a % 4 == b % 4 else SAME_NUMA_NODE if a % 2 == b % 2 else FAR for a, b in pairs}
    machine = Machine("host", (0,), 512, 64, 65536, gpus, distances)
    assert [gpu.index for gpu in by_links(machine, gpus)] == [0, 4, 2, 6, 1, 5, 3, 7]


def test_a_large_launch_is_not_starved_by_small_ones():
    placer = placer_for()
    running = [placer.take(1) for _ in range(8)]
    for _ in range(100):
        placer.give_back(running.pop(0))
        if (chosen := placer.choose([8, 1])) == 0:
            break
        running += [placer.take(1)] if chosen else []
    assert (chosen, running) == (0, [])


@given(st.lists(st.sampled_from([1, 2, 4, 8, None])))
def test_no_gpu_is_ever_given_out_twice(steps):
    placer, running = placer_for(), []
    for size in steps:
        if size is None and running:
            placer.give_back(running.pop(0))
        elif size and (place := placer.take(size)):
            running.append(place)
        held = [index for place in running for index in indices(place)]
        assert len(held) == len(set(held)) == 8 - placer.room


def test_gpus_that_someone_else_took_are_not_offered_again():
    placer = placer_for(count=2)
    placer.give_up("node", [0])
    assert (placer.sizes, indices(placer.take(1)), placer.take(1)) == ([1], [1], None)
