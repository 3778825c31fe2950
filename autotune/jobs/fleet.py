"""The GPUs of each card that a demand would take. Every figure is an estimate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from autotune.errors import InputError
from autotune.measure.requests.workload import Workload
from autotune.records import Knobs
from autotune.search.domain import Candidate, Domain
from autotune.sizing.calibration import accuracy, queue_of
from autotune.sizing.cards import Card, find_card, price_of
from autotune.sizing.queueing import Queue
from autotune.spec.limits import Limit, Statistic
from autotune.spec.study import StudySpec

_ALWAYS_SHOWN = (Statistic("ttft", 95), Statistic("tpot", 95))
_LEAST_RATE = 1e-6
_MARGINAL = 0.85  # The roofline's latencies are often off by the rest.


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
    # Whether even a lone request comes so near a limit that the number of GPUs could be far off.
    marginal: bool
    # If fewer would do with weights that the engine quantizes, which only a study can check for quality.
    gpus_if_quantized: int | None = None


@dataclass(frozen=True)
class Ranking:
    fleet: list[Estimate] = field(default_factory=list)
    cannot_serve: dict[str, str] = field(default_factory=dict)
    accuracy: str | None = None
    notes: list[str] = field(default_factory=list)


def rank(domains: list[Domain], workload: Workload, limits: Sequence[Limit], spec: StudySpec) -> Ranking:
    """Each domain is one card's. Those without a price come last, by their number of GPUs."""
    if domains[0].is_flat:
        return Ranking(
            notes=["No fleet can be planned for this model. Use `run --demand` on each card, then `compare`."]
        )
    settings = [next(iter(domain.spaces.values())).setting for domain in domains]
    cards = [setting.card for setting in settings]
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
    return Ranking(fleet, reasons, accuracy(settings[0].model), list(_notes(fleet, cards, spec)))


def _notes(fleet: list[Estimate], cards: list[Card], spec: StudySpec) -> Iterator[str]:
    if not spec.slo and spec.objective != "throughput":
        yield f"With no --slo, the limits are those that a study would derive on {cards[0].name}. Give your own."
    if not fleet:
        return
    if (unpriced := [each.gpu for each in fleet if each.price_per_hour is None]) and (len(fleet) > 1 or spec.gpu_price):
        how = "the fewest GPUs come first" if len(unpriced) == len(fleet) else "the priced cards come first"
        yield f"With no price for {', '.join(unpriced)}, {how}. Add --gpu-price {unpriced[0]}=PRICE."
    if marginal := [each.gpu for each in fleet if each.marginal]:
        yield f"On {', '.join(marginal)} even a lone request only just meets the limits, so that count may be far off."
    if lossy := [each.gpu for each in fleet if each.lossy]:
        yield f"On {', '.join(lossy)} the fleet is quantized, which must pass the quality gate in a study."
    yield "The fleet counts on no gain from tuning. A study may find that fewer GPUs will do."
    if spec.pattern != "poisson":
        yield f"The fleet is planned for Poisson arrivals, though a study would measure {spec.pattern} ones."


def estimate(
    domain: Domain, workload: Workload, limits: Sequence[Limit], demand: float, price: float | None
) -> Estimate | str:
    """The layout that takes the fewest GPUs, or why there is none.

    A purchase should not rest on a lever that only a study can prove, so those come in only if nothing else serves:
    data-parallel attention, then quantized weights, then what may not even start.
    """
    layouts = list(map(domain.candidate, domain.layouts()))
    quantized = [each for layout in layouts for each in _quantized(domain, layout)]
    queues = {each: _queue(domain, each, workload) for each in [*layouts, *quantized] if not each.ruled_out}

    def fewest(candidates: Iterable[Candidate]) -> Estimate | None:
        rated = ((each, queues[each], queues[each].capacity(limits)) for each in candidates)
        sized = (_sized(domain, each, queue, rate, limits, demand, price) for each, queue, rate in rated if rate)
        return min(sized, key=lambda each: (each.gpus, -each.max_requests_per_s), default=None)

    roomy = [each for each in layouts if each.fit.is_roomy]
    as_stored = fewest(each for each in roomy if not each.fit.shape.dp_attention) or fewest(roomy)
    smaller = fewest(each for each in quantized if each.fit.is_roomy)
    if as_stored and smaller and smaller.gpus < as_stored.gpus:
        as_stored.gpus_if_quantized = smaller.gpus
    return as_stored or smaller or fewest(queues) or _why_not(layouts, queues.values(), limits)


def _quantized(domain: Domain, layout: Candidate) -> list[Candidate]:
    """The same with weights that the engine quantizes as it loads them, where the study may try that."""
    space = domain.spaces[layout.config.engine]
    name = space.engine.roles.get("quantization", "")
    configs = (space.changed(layout.config, {name: value}) for value in space.searched.get(name, []))
    return [domain.candidate(config) for config in configs if config != layout.config]


def _why_not(layouts: list[Candidate], queues: Iterable[Queue], limits: Sequence[Limit]) -> str:
    if nearest := min((_alone(queue, limits) for queue in queues), default=None):
        return f"a lone request would miss {nearest[1]} in its best layout, taking {nearest[0]:.2f} times as long"
    largest = max(layouts, key=lambda each: each.gpus)
    return f"on {largest.gpus} GPU{'s' * (largest.gpus > 1)}, {largest.ruled_out}"


def _alone(queue: Queue, limits: Sequence[Limit]) -> tuple[float, str]:
    """A lone request's latency over the limit that it comes nearest to, and that limit."""
    idle_ms = queue.latencies_ms(_LEAST_RATE, (limit.statistic for limit in limits))
    return max(((idle_ms[limit.statistic.name] / limit.max_ms, str(limit)) for limit in limits), default=(0, ""))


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
        marginal=_alone(queue, limits)[0] > _MARGINAL,
    )
