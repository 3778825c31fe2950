"""Which GPUs a launch gets, and which of several launches goes first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.sizing.hardware import FAR, Gpu, Machine

# How many launches of other sizes may end while the first proposal waits, for each GPU, before GPUs are held for it.
_PATIENCE = 2
_BEST_FEW = 3
# Physical cores for each GPU: vLLM keeps three processes busy, and the fourth is for their other threads.
_LEAST_CORES = 4
_MAX_GROUPS = 20_000
_CPU = -1


@dataclass(frozen=True)
class Place:
    """GPUs of one node, or with none its CPU."""

    node: str
    host: str
    gpus: tuple[Gpu, ...]
    cores: tuple[int, ...] = ()

    @property
    def devices(self) -> list[str]:
        return [f"{self.host}:{gpu.index}" for gpu in self.gpus] or [f"{self.host}:cpu"]


def best_group(machine: Machine, free: Sequence[Gpu], size: int) -> tuple[Gpu, ...]:
    """The best-connected GPUs; among equals, those whose removal breaks up the fewest good pairs."""
    if len(set(machine.distances.values())) < 2:
        return tuple(free[:size])
    groups = itertools.islice(itertools.combinations(free, size), _MAX_GROUPS)
    return min(groups, key=lambda group: _cost(machine, free, group))


def by_links(machine: Machine, gpus: Sequence[Gpu]) -> list[Gpu]:
    """In an order in which each run of two, four or eight is well connected."""
    if len(gpus) <= 2:
        return list(gpus)
    group = best_group(machine, gpus, 2 ** ((len(gpus) - 1).bit_length() - 1))
    return by_links(machine, group) + by_links(machine, [gpu for gpu in gpus if gpu not in group])


def _cost(machine: Machine, free: Sequence[Gpu], group: tuple[Gpu, ...]) -> tuple[int, int, int]:
    inside = [gpu.index for gpu in group]
    links = [machine.distances.get(pair, FAR) for pair in itertools.combinations(inside, 2)]
    cut = (machine.distances.get((a, b.index), FAR) for a in inside for b in free if b.index not in inside)
    return max(links, default=0), sum(links), sum(4 ** (FAR - distance) for distance in cut)


def _cores(machine: Machine, gpus: Sequence[Gpu]) -> dict[int, tuple[int, ...]]:
    """Each GPU's own share of the physical cores near it, with their hyperthreads; none if there are too few."""
    near = {gpu.index: tuple(core for core in gpu.cores if core in machine.cores) or machine.cores for gpu in gpus}
    if any(set(a) & set(b) for a, b in itertools.combinations(set(near.values()), 2)):
        near = dict.fromkeys(near, machine.cores)
    shares = {}
    for index, cores in near.items():
        neighbours = [other for other in near if near[other] == cores]
        physical = sorted({machine.physical.get(core, core) for core in cores})
        if (size := len(physical) // len(neighbours)) < _LEAST_CORES:
            return {}
        own = physical[neighbours.index(index) * size :][:size]  # Adjacent cores share a cache.
        shares[index] = tuple(core for core in cores if machine.physical.get(core, core) in own)
    return shares if len(gpus) > 1 else {}


class _Node:
    def __init__(self, name: str, machine: Machine, gpus: Sequence[Gpu]) -> None:
        self.name, self.machine = name, machine
        self.gpus = {gpu.index: gpu for gpu in gpus}
        # A node without GPUs has one slot, its CPU.
        self.usable = list(self.gpus) or [_CPU]
        self.taken: set[int] = set()
        self.cores = _cores(machine, gpus)


class Placer:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._passed_over = 0

    def add(self, node: str, machine: Machine, gpus: Sequence[Gpu]) -> None:
        self._nodes[node] = _Node(node, machine, gpus)

    def remove(self, node: str) -> None:
        self._nodes.pop(node, None)

    @property
    def sizes(self) -> list[int]:
        return [len(node.usable) for node in self._nodes.values()]

    @property
    def room(self) -> int:
        """The largest launch that could start now."""
        return max(map(len, self._free().values()), default=0)

    def replicas(self, size: int) -> int:
        return sum(count // size for count in self.sizes)

    def choose(self, sizes: Sequence[int]) -> int | None:
        """Which of these proposals, best first, to start now.

        Of the best few, the largest that fits goes first, since small ones fill gaps later and large ones do not.
        If none of them fits, a lesser proposal fills the gap. A first proposal that is long passed over is waited for.
        """
        fitting = [place for place, size in enumerate(sizes) if size <= self.room]
        overdue = self._passed_over >= _PATIENCE * sum(self.sizes)
        chosen = max(fitting, key=lambda place: (place < _BEST_FEW, sizes[place], -place), default=None)
        if overdue and sizes and sizes[0] <= max(self.sizes, default=0):
            chosen = 0 if 0 in fitting else None
        if chosen is not None:
            self._passed_over = self._passed_over + 1 if chosen else 0
        return chosen

    def take(self, size: int) -> Place | None:
        """On the fullest node that has room, which keeps whole nodes free for large launches."""
        free = {node: slots for node, slots in self._free().items() if len(slots) >= size}
        if not free:
            return None
        node = min(free, key=lambda each: len(free[each]))
        group = best_group(node.machine, [node.gpus[slot] for slot in free[node]], size) if node.gpus else ()
        node.taken |= {gpu.index for gpu in group} or {_CPU}
        cores = sorted(core for gpu in group for core in node.cores.get(gpu.index, ()))
        return Place(node.name, node.machine.host, group, tuple(cores))

    def give_back(self, place: Place) -> None:
        if node := self._nodes.get(place.node):
            node.taken -= {gpu.index for gpu in place.gpus} or {_CPU}

    def give_up(self, node: str, indices: Sequence[int]) -> None:
        """GPUs that someone else has taken are left alone from then on."""
        if known := self._nodes.get(node):
            known.usable = [slot for slot in known.usable if slot not in indices]

    def _free(self) -> dict[_Node, list[int]]:
        return {node: [slot for slot in node.usable if slot not in node.taken] for node in self._nodes.values()}
