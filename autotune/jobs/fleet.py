"""The GPUs of each card that a demand would take. Every figure is an estimate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from autotune.errors import InputError
from autotune.measure.workload import Workload
from autotune.records import Knobs
from autotune.search.domain import Candidate, Domain
from autotune.sizing.calibration import ACCURACY, queue_of
from autotune.sizing.cards import Card, find_card, price_of
from autotune.sizing.queueing import Queue
from autotune.spec.limits import Limit, Statistic
from autotune.spec.study import StudySpec

_ALWAYS_SHOWN = (Statistic("ttft", 95), Statistic("tpot", 95))
_LEAST_RATE = 1e-6


class Estimate(Struct):
    gpu: str
    # 0 on the CPU, where each replica takes a machine.
    gpus: int
    replicas: int
    gpus_per_replica: int
    engine: str
    knobs: Knobs
    # The knobs that its command would name.
    flags: Knobs
    lossy: bool
    # Of all its GPUs. None without a price for the card.
    price_per_hour: float | None
    # The most that all replicas can serve within the limits.
    max_requests_per_s: float
    # At the demand, by the name of each statistic.
    latencies_ms: dict[str, float]


@dataclass(frozen=True)
class Ranking:
    fleet: list[Estimate]
    cannot_serve: dict[str, str]
    notes: list[str]


def rank(domains: list[Domain], workload: Workload, limits: Sequence[Limit], spec: StudySpec) -> Ranking:
    """Each domain is one card's. Those without a price come last, by their number of GPUs."""
    cards = [next(iter(domain.spaces.values())).setting.card for domain in domains]
    for name in spec.gpu_price if isinstance(spec.gpu_price, dict) else ():
        if not find_card(name) and name.casefold() not in (card.name.casefold() for card in cards):
            raise InputError(f"gpu_price: {name!r} is no card. Name one of: {', '.join(card.name for card in cards)}.")
    found = {
        card.name: estimate(domain, workload, limits, spec.demand or 0, price_of(card.name, spec.gpu_price))
        for card, domain in zip(cards, domains, strict=True)
    }
    fleet = [each for each in found.values() if isinstance(each, Estimate)]
    fleet.sort(key=lambda each: (each.price_per_hour or math.inf, each.gpus, -each.max_requests_per_s))
    reasons = {name: each for name, each in found.items() if isinstance(each, str)}
    return Ranking(fleet, reasons, list(_notes(fleet, cards, spec)))


def _notes(fleet: list[Estimate], cards: list[Card], spec: StudySpec) -> Iterator[str]:
    if not spec.slo and spec.objective != "throughput":
        yield f"With no --slo, the limits are those that a study would derive on {cards[0].name}. Give your own."
    if not fleet:
        return
    yield ACCURACY
    if (unpriced := [each.gpu for each in fleet if each.price_per_hour is None]) and (len(fleet) > 1 or spec.gpu_price):
        how = "the cards are ranked by their number" if len(unpriced) == len(fleet) else "it is ranked last"
        yield f"With no price for {', '.join(unpriced)}, {how}. Add it, as in --gpu-price {unpriced[0]}=2.5."
    if lossy := [each.gpu for each in fleet if each.lossy]:
        yield f"On {', '.join(lossy)} the fleet is quantized, which must pass the quality gate in a study."
    yield "The fleet counts on no gain from tuning. A study may find that fewer GPUs will do."
    if spec.pattern != "poisson":
        yield f"The fleet is planned for Poisson arrivals, though a study would measure {spec.pattern} ones."


def estimate(
    domain: Domain, workload: Workload, limits: Sequence[Limit], demand: float, price: float | None
) -> Estimate | str:
    """The layout that takes the fewest GPUs, or why there is none."""
    unserved: list[tuple[Candidate, Queue]] = []
    for candidates in _by_certainty(domain):
        queues = [(each, _queue(domain, each, workload)) for each in candidates]
        rated = [(each, queue, rate) for each, queue in queues if (rate := queue.capacity(limits))]
        if estimates := [_sized(domain, *each, limits, demand, price) for each in rated]:
            return min(estimates, key=lambda each: (each.gpus, -each.max_requests_per_s))
        unserved += queues
    if not unserved:
        largest = max(map(domain.candidate, domain.layouts()), key=lambda each: each.gpus)
        return f"on {largest.gpus} GPU{'s' * (largest.gpus > 1)}, {largest.ruled_out}"
    idle = [queue.latencies_ms(_LEAST_RATE, (limit.statistic for limit in limits)) for _, queue in unserved]
    excess, limit = min((max(_excesses(each, limits), key=lambda e: e[0]) for each in idle), key=lambda e: e[0])
    return f"even with no other request, its fastest layout would miss {limit}, taking {excess:.1f} times as long"


def _excesses(latencies_ms: dict[str, float], limits: Sequence[Limit]) -> Iterator[tuple[float, Limit]]:
    return ((latencies_ms[limit.statistic.name] / limit.max_ms, limit) for limit in limits)


def _by_certainty(domain: Domain) -> Iterator[list[Candidate]]:
    """A purchase should not rest on a lever that only a study can prove, so those come in only if nothing else serves.

    First the tensor parallel sizes of each checkpoint, then the other layouts, then those with quantized weights.
    """
    layouts = list(map(domain.candidate, domain.layouts()))
    quantized = [
        domain.candidate(domain.changed(layout.config, {name: value}))
        for layout in layouts
        for name, knob in domain.spaces[layout.config.engine].knobs.items()
        if name == domain.spaces[layout.config.engine].engine.roles.get("quantization")
        for value in knob.values
    ]
    plain = [each for each in layouts if not each.fit.shape.dp_attention]
    for candidates in plain, layouts, quantized:
        yield [each for each in candidates if each.fit.is_roomy]
    yield [each for each in [*layouts, *quantized] if not each.ruled_out]


def _queue(domain: Domain, candidate: Candidate, workload: Workload) -> Queue:
    setting, fit = domain.setting_of(candidate.config), candidate.fit
    lengths = np.array([(item.input_tokens, item.output_tokens) for item in workload.items], dtype=float)
    return queue_of(setting.model, setting.card, fit.shape, domain.lengths, fit.memory.kv_cache_gib, *lengths.T)


def _sized(
    domain: Domain,
    candidate: Candidate,
    queue: Queue,
    capacity: float,
    limits: Sequence[Limit],
    demand: float,
    price: float | None,
) -> Estimate:
    space, replicas = domain.spaces[candidate.config.engine], math.ceil(demand / capacity)
    card, limited = space.setting.card, [limit.statistic for limit in limits]
    size = 0 if card.is_cpu else candidate.gpus
    unlimited = [each for each in _ALWAYS_SHOWN if each.metric not in {one.metric for one in limited}]
    return Estimate(
        gpu=card.name,
        gpus=replicas * size,
        replicas=replicas,
        gpus_per_replica=size,
        engine=space.engine.name,
        knobs=candidate.config.knobs,
        flags=space.flags_of(candidate.config),
        lossy=domain.is_lossy(candidate),
        price_per_hour=price and price * replicas * max(size, 1),
        max_requests_per_s=replicas * capacity,
        latencies_ms=queue.latencies_ms(demand / replicas, [*limited, *unlimited]),
    )
