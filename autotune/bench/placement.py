"""Which GPUs a launch gets, and which of several launches goes first."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.sizing.hardware import FAR, Gpu, Machine

# How many launches of other sizes may end while the first proposal waits, for each GPU, before GPUs are held for it.
_PATIENCE = 2
_BEST_FEW = 3
_LEAST_CORES = 2
_MAX_GROUPS = 20_000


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
    groups = itertools.islice(itertools.combinations(free, size), _MAX_GROUPS)
    return min(groups, key=lambda group: _cost(machine, free, group))


def _cost(machine: Machine, free: Sequence[Gpu], group: tuple[Gpu, ...]) -> tuple[int, int, int]:
    inside = [gpu.index for gpu in group]
    links = [machine.distances.get(pair, FAR) for pair in itertools.combinations(inside, 2)]
    cut = (machine.distances.get((a, b.index), FAR) for a in inside for b in free if b.index not in inside)
    return max(links, default=0), sum(links), sum(4 ** (FAR - distance) for distance in cut)


def _cores(machine: Machine, gpus: Sequence[Gpu]) -> dict[int, tuple[int, ...]]:
    """Each GPU's own share of the cores near it; none if there are too few to share out."""
    near = {gpu.index: tuple(core for core in gpu.cores if core in machine.cores) or machine.cores for gpu in gpus}
    if any(set(a) & set(b) for a, b in itertools.combinations(set(near.values()), 2)):
        near = dict.fromkeys(near, machine.cores)
    shares = {}
    for index, cores in near.items():
        neighbours = [other for other in near if near[other] == cores]
        shares[index] = cores[neighbours.index(index) :: len(neighbours)]
    return shares if len(gpus) > 1 and min(map(len, shares.values())) >= _LEAST_CORES else {}


class _Node:
    def __init__(self, name: str, machine: Machine, gpus: Sequence[Gpu]) -> None:
        self.name, self.machine = name, machine
        self.free, self.size = list(gpus), max(len(gpus), 1)
        self.on_cpu, self.taken = not gpus, 0
        self.cores = _cores(machine, gpus)

    @property
    def room(self) -> int:
        return self.size - self.taken


class Placer:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._passed_over = 0

    def add(self, node: str, machine: Machine, gpus: Sequence[Gpu]) -> None:
        self._nodes[node] = _Node(node, machine, gpus)

    def remove(self, node: str) -> None:
        self._nodes.pop(node, None)

    @property
    def largest(self) -> int:
        return max((node.size for node in self._nodes.values()), default=0)

    @property
    def room(self) -> int:
        """The largest launch that could start now."""
        return max((node.room for node in self._nodes.values()), default=0)

    def choose(self, sizes: Sequence[int]) -> int | None:
        """Which of these proposals, best first, to start now.

        Of the best few, the largest that fits goes first, since small ones fill gaps later and large ones do not.
        If none of them fits, a lesser proposal fills the gap. A first proposal that is long passed over is waited for.
        """
        fitting = [place for place, size in enumerate(sizes) if size <= self.room]
        overdue = self._passed_over >= _PATIENCE * sum(node.size for node in self._nodes.values())
        chosen = max(fitting, key=lambda place: (place < _BEST_FEW, sizes[place], -place), default=None)
        if overdue and sizes and sizes[0] <= self.largest:
            chosen = 0 if 0 in fitting else None
        if chosen is not None:
            self._passed_over = self._passed_over + 1 if chosen else 0
        return chosen

    def take(self, size: int) -> Place | None:
        """On the fullest node that has room, which keeps whole nodes free for large launches."""
        node = min(self._nodes.values(), key=lambda each: each.room if each.room >= size else math.inf, default=None)
        if node is None or node.room < size:
            return None
        node.taken += size
        group = () if node.on_cpu else best_group(node.machine, node.free, size)
        node.free = [gpu for gpu in node.free if gpu not in group]
        cores = sorted(core for gpu in group for core in node.cores.get(gpu.index, ()))
        return Place(node.name, node.machine.host, group, tuple(cores))

    def give_back(self, place: Place, usable: bool = True) -> None:
        """GPUs that someone else has taken meanwhile are not usable, and are left alone from then on."""
        if node := self._nodes.get(place.node):
            count = max(len(place.gpus), 1)
            node.taken -= count
            if usable:
                node.free = sorted([*node.free, *place.gpus], key=lambda gpu: gpu.index)
            else:
                node.size -= count
