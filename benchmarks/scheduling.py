"""How busy the placer keeps 8 GPUs with launches of mixed sizes. Simulated: no engine is started."""

import heapq
import itertools
import random
import statistics

from autotune.bench.placement import Place, Placer
from autotune.sizing.hardware import Gpu, Machine

GPUS, LAUNCHES, SEEDS = 8, 60, 50
# The search offers a ranked list, not its whole future.
VISIBLE = 16
MIXES = {"mostly small": (8, 4, 2, 1), "even": (1, 1, 1, 1), "mostly large": (1, 2, 4, 4)}


def simulate(weights: tuple[int, ...], seed: int, in_order: bool) -> tuple[float, float]:
    """The busy share while launches wait, and the longest wait of a first proposal, in mean launches."""
    rng, placer = random.Random(seed), Placer()
    gpus = [Gpu(index, "H100", 80, 9.0) for index in range(GPUS)]
    placer.add("node", Machine("host", (0,), 512, 64, 65536, gpus), gpus)
    queue = [(size, rng.lognormvariate(-0.045, 0.3)) for size in rng.choices((1, 2, 4, 8), weights, k=LAUNCHES)]
    running: list[tuple[float, int, Place]] = []
    now = busy = first_since = longest_wait = 0.0
    for order in itertools.count():
        if not queue:
            break
        chosen = placer.choose([size for size, _ in queue[: 1 if in_order else VISIBLE]])
        if chosen is None:
            end, _, ended = heapq.heappop(running)
            busy, now = busy + (GPUS - placer.room) * (end - now), end
            placer.give_back(ended)
            continue
        size, duration = queue.pop(chosen)
        place = placer.take(size)
        assert place
        heapq.heappush(running, (now + duration, order, place))
        if chosen == 0:
            longest_wait, first_since = max(longest_wait, now - first_since), now
    return busy / GPUS / now, longest_wait


def main() -> None:
    print(f"{'sizes 1, 2, 4, 8':18}{'busy':>8}{'worst seed':>12}{'longest wait':>14}{'strictly in order':>19}")
    for name, weights in MIXES.items():
        shares, waits = zip(*(simulate(weights, seed, False) for seed in range(SEEDS)), strict=True)
        plain = statistics.fmean(simulate(weights, seed, True)[0] for seed in range(SEEDS))
        print(f"{name:18}{statistics.fmean(shares):8.1%}{min(shares):12.1%}{max(waits):14.1f}{plain:19.1%}")


if __name__ == "__main__":
    main()
