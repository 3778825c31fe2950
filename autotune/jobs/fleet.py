"""The GPUs of each card that a demand would take, by a simulation of the scheduler. Every figure is an estimate."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import Struct

from autotune.capacity.load import LONG, SHORT, Point, Terms, best_point, point_at
from autotune.capacity.steps import StepPrior
from autotune.errors import InputError
from autotune.estimates import EngineModel
from autotune.measure.requests.workload import Workload
from autotune.records import Knobs
from autotune.search.domain import Candidate, Domain
from autotune.sizing.cards import Card, find_card, price_of
from autotune.spec.command import knobs_to_argv
from autotune.spec.limits import Limit, Statistic
from autotune.spec.study import StudySpec

_ALWAYS_SHOWN = (Statistic("ttft", 95), Statistic("tpot", 95))
_MARGINAL = 0.85  # The roofline's latencies are often off by the rest.
# Planned GPUs over needed ones in the middle 80% of real runs, without experts and with them (benchmarks/fleet.py).
_ERRORS = {False: (0.7, 1.3), True: (0.5, 1.9)}


class PlannedFleet(Struct):
    gpu: str
    # 0 on the CPU, where each replica takes a machine.
    gpus: int
    # The spare replicas are included.
    replicas: int
    gpus_per_replica: int
    engine: str
    knobs: Knobs
    # The knobs that its command would name.
    flags: Knobs
    lossy: bool
    # The price of all its GPUs. None if the card has no price.
    price_per_hour: float | None
    # The most that all replicas can serve within the limits.
    max_requests_per_s: float
    # At the demand and with the spare replicas lost, by the name of each statistic.
    latencies_ms: dict[str, float]
    # Whether even a lone request comes so near a limit that the number of GPUs could be far off.
    marginal: bool
    # The fewest and the most replicas that a measurement is likely to find.
    likely_replicas: tuple[int, int]
    # If fewer would do at a lower precision, which only a study can check for quality.
    gpus_if_quantized: int | None = None


@dataclass(frozen=True)
class Demand:
    requests_per_s: float
    spare: int
    arrivals: str
    limits: tuple[Limit, ...]
    workload: Workload

    def replicas(self, capacity: float) -> int:
        """Each is planned up to its limits: the spare replicas are the only margin."""
        return math.ceil(self.requests_per_s / capacity) + self.spare

    def terms(self, replicas: int = 1) -> Terms:
        """The turns of a conversation fall on any of the replicas, and so find less in the prefix cache."""
        workload = replace(self.workload, replicas=replicas) if self.workload.has_conversations else self.workload
        gaps = itertools.islice(workload.gaps("trace", 1), len(workload.items)) if self.arrivals == "trace" else None
        return Terms(workload.requests, self.arrivals, self.limits, np.array(list(gaps)) if gaps else None)


class Sizer:
    """Sizes the candidates of one card, so that every figure of a plan comes from the same simulation."""

    def __init__(self, domain: Domain, demand: Demand) -> None:
        self._domain, self._demand = domain, demand
        self._points: dict[tuple[str, int], tuple[Terms, Point]] = {}
        self._terms = demand.terms()
        self._setting = next(iter(domain.spaces.values())).setting
        self.card = self._setting.card

    def capacity(self, candidate: Candidate, size: int = LONG) -> float:
        """The requests per second of one replica, or 0 if it holds no load."""
        point = None if candidate.ruled_out else self._best(candidate, size)[1]
        return point.requests_per_s if point and point.holds else 0

    def gpus(self, candidate: Candidate, size: int = LONG) -> int | None:
        """The GPUs that the demand takes, or on the CPU the machines. None if it holds no load."""
        capacity = self.capacity(candidate, size)
        return self._demand.replicas(capacity) * candidate.gpus if capacity else None

    def estimate(self, price: float | None) -> PlannedFleet | str:
        """The layout that takes the fewest GPUs, or why there is none.

        A purchase should not rest on a lever that only a study can prove, so those come in only if nothing else
        serves: data-parallel attention, then a lower precision, then what may not even start.
        """
        layouts = list(map(self._domain.candidate, self._domain.layouts()))
        layouts = list(dict.fromkeys([*layouts, *map(self._with_default_limits, layouts)]))
        quantized = [each for layout in layouts for each in self._quantized(layout)]
        roomy = [each for each in layouts if each.fit.is_roomy]
        as_stored = self._fewest(each for each in roomy if not each.fit.shape.dp_attention) or self._fewest(roomy)
        smaller = self._fewest(each for each in quantized if each.fit.is_roomy)
        if not (chosen := as_stored or smaller or self._fewest([*layouts, *quantized])):
            return self._why_not([*layouts, *quantized])
        estimate = self._sized(chosen, price)
        self.weigh_quantized(estimate, filter(None, [smaller]))
        return estimate

    def weigh_quantized(self, estimate: PlannedFleet, candidates: Iterable[Candidate]) -> None:
        counts = [self.gpus(each) for each in candidates if self._domain.is_lossy(each) and not estimate.lossy]
        fewest = min(filter(None, [*counts, estimate.gpus_if_quantized]), default=estimate.gpus)
        estimate.gpus_if_quantized = fewest if fewest < estimate.gpus else None

    def _fewest(self, candidates: Iterable[Candidate]) -> Candidate | None:
        """Of equals, the one that keeps the user's own limits, and then the one with the most room."""

        def order(each: Candidate) -> tuple[float, bool, float]:
            gpus, capacity = self.gpus(each, SHORT) or 0, self.capacity(each, SHORT)
            return gpus, bool(lifted_limits(self._domain, each)), -capacity * gpus / each.gpus

        serving = sorted((each for each in candidates if self.capacity(each, SHORT)), key=order)
        return next(filter(self.capacity, serving), None)

    def _with_default_limits(self, layout: Candidate) -> Candidate:
        """A baseline's batch cap and token budget were chosen for its own load, and not for this demand."""
        space = self._domain.spaces[layout.config.engine]
        defaults = space.engine.defaults(space.setting)
        names = (space.engine.roles[role] for role in ("batch", "token_budget"))
        lifted = {name: defaults.get(name) for name in names if name in space.knobs.keys() - space.added}
        return self._domain.candidate(space.changed(layout.config, lifted)) if space.own else layout

    def _quantized(self, layout: Candidate) -> Iterator[Candidate]:
        """The layout with weights that the engine quantizes as it loads them, where a study may try that."""
        space = self._domain.spaces[layout.config.engine]
        name = space.engine.roles.get("quantization", "")
        configs = (space.changed(layout.config, {name: value}) for value in space.searched.get(name, []))
        return (self._domain.candidate(config) for config in configs if config != layout.config)

    def _model(self, candidate: Candidate) -> EngineModel:
        model, fit = self._domain.setting_of(candidate.config).model, candidate.fit
        return StepPrior.of(model, self.card, fit.shape, self._domain.lengths, fit.memory.kv_cache_gib).model()

    def _best(self, candidate: Candidate, size: int) -> tuple[Terms, Point]:
        """A short run finds the number of replicas and the neighbourhood of the load, and a long one the load."""
        if (key := (candidate.key, size)) not in self._points:
            model, terms = self._model(candidate), self._terms
            point = best_point(model, terms) if size == SHORT else self._best(candidate, SHORT)[1]
            has_conversations = self._demand.workload.has_conversations
            terms = self._demand.terms(self._demand.replicas(point.requests_per_s)) if has_conversations else terms
            if has_conversations or size == LONG:
                point = best_point(model, terms, size, point.load)
            self._points[key] = terms, point
        return self._points[key]

    def _alone(self, candidate: Candidate) -> tuple[float, str]:
        """A lone request's latency over the limit that it comes nearest to, and that limit."""
        alone_ms = point_at(self._model(candidate), replace(self._terms, arrivals="closed"), 1).latencies_ms
        ratios = ((alone_ms[each.statistic] / each.max_ms, str(each)) for each in self._terms.limits)
        return max(ratios, default=(0, ""))

    def _why_not(self, candidates: list[Candidate]) -> str:
        if not (fitting := [each for each in candidates if not each.ruled_out]):
            largest = max(candidates, key=lambda each: each.gpus)
            return f"on {largest.gpus} GPU{'s' * (largest.gpus > 1)}, {largest.ruled_out}"
        ratio, limit = min(map(self._alone, fitting))
        if ratio > 1:
            return f"a lone request would miss {limit} in its best layout, taking {ratio:.2f} times as long"
        return f"a lone request would only just meet {limit}, and requests that overlap would miss it"

    def _sized(self, candidate: Candidate, price: float | None) -> PlannedFleet:
        demand, space = self._demand, self._domain.spaces[candidate.config.engine]
        terms, best = self._best(candidate, LONG)
        replicas, size = demand.replicas(best.requests_per_s), 0 if self.card.is_cpu else candidate.gpus
        load = best.load * demand.requests_per_s / (replicas - demand.spare) / best.requests_per_s
        limited = {limit.statistic.metric for limit in terms.limits}
        shown = (*terms.limits, *(Limit(each, math.inf) for each in _ALWAYS_SHOWN if each.metric not in limited))
        load = math.ceil(load) if terms.is_closed else load
        point = point_at(self._model(candidate), replace(terms, limits=shown), load, LONG)
        # The capacity lies between two simulated loads. Right at it, the lower one stands for the demand.
        point = point if point.holds else replace(point, latencies_ms=point.latencies_ms | best.latencies_ms)
        low, high = _ERRORS[self._setting.model.expert_count > 0]
        return PlannedFleet(
            gpu=self.card.name,
            gpus=replicas * size,
            replicas=replicas,
            gpus_per_replica=size,
            engine=space.engine.name,
            knobs=candidate.config.knobs,
            flags=space.flags_of(candidate.config),
            lossy=self._domain.is_lossy(candidate),
            price_per_hour=price and price * replicas * max(size, 1),
            max_requests_per_s=replicas * best.requests_per_s,
            latencies_ms={statistic.name: ms for statistic, ms in point.latencies_ms.items()},
            marginal=self._alone(candidate)[0] > _MARGINAL,
            likely_replicas=(demand.replicas(high * best.requests_per_s), demand.replicas(low * best.requests_per_s)),
        )

    @property
    def accuracy(self) -> str:
        has_experts = self._setting.model.expert_count > 0
        kind, (low, high) = "mixtures of experts" if has_experts else "dense models", _ERRORS[has_experts]
        return (
            f"For {kind}, in 80% of past cases the estimate was {low} to {high} times the GPUs really needed. "
            "The estimator was tuned on those cases, which had H100s or newer and a limit on the median TPOT only. "
            "Expect larger errors elsewhere."
        )


@dataclass(frozen=True)
class Ranking:
    fleet: list[PlannedFleet] = field(default_factory=list)
    cannot_serve: dict[str, str] = field(default_factory=dict)
    accuracy: str | None = None
    notes: list[str] = field(default_factory=list)


def rank(sizers: list[Sizer], spec: StudySpec) -> Ranking:
    """The cheapest first. Cards without a price come last, by their number of GPUs."""
    cards = [sizer.card for sizer in sizers]
    for name in spec.gpu_price if isinstance(spec.gpu_price, dict) else ():
        if not find_card(name) and name.casefold() not in (card.name.casefold() for card in cards):
            raise InputError(f"gpu_price: {name!r} is no card. Name one of: {', '.join(card.name for card in cards)}.")
    found = {sizer.card.name: sizer.estimate(price_of(sizer.card.name, spec.gpu_price)) for sizer in sizers}
    fleet = [each for each in found.values() if isinstance(each, PlannedFleet)]
    fleet.sort(key=lambda each: (each.price_per_hour or math.inf, each.gpus, -each.max_requests_per_s))
    reasons = {name: each for name, each in found.items() if isinstance(each, str)}
    return Ranking(fleet, reasons, sizers[0].accuracy, list(_notes(fleet, cards, spec)))


def lifted_limits(domain: Domain, candidate: Candidate) -> str:
    """The baseline's scheduler limits that it does not keep, as they were typed."""
    space = domain.spaces[candidate.config.engine]
    own, names = space.own or {}, (space.engine.roles[role] for role in ("batch", "token_budget"))
    lifted = {name: own[name] for name in names if name in own and own[name] != candidate.config.knobs.get(name)}
    return " ".join(knobs_to_argv(lifted))


def _notes(fleet: list[PlannedFleet], cards: list[Card], spec: StudySpec) -> Iterator[str]:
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
