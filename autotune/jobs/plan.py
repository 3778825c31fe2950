"""`autotune plan`: what is known before any launch. Every figure is an estimate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.engines.releases import is_old
from autotune.errors import InputError
from autotune.jobs.candidates import Candidates, expected_goal, needs_nodes
from autotune.jobs.commands import launch_command, run_command
from autotune.jobs.fleet import Demand, Ranking, Sizer, lifted_limits, rank
from autotune.jobs.planned import Advice, Recommendation, TrafficFacts
from autotune.jobs.premises import Premises
from autotune.jobs.refusals import refuse_as_run_would
from autotune.jobs.understood import Understood
from autotune.records import Config
from autotune.search.domain import Candidate, Domain
from autotune.sizing.cards import Card, cards_of_types
from autotune.sizing.hardware import survey
from autotune.sizing.model import read_model
from autotune.spec.limits import format_limits
from autotune.spec.space import members
from autotune.spec.study import StudySpec
from autotune.study.prepare.request import Request

_MANY_GPUS = 64


def plan(spec: StudySpec, engine_version: str | None = None, words: Sequence[str] = (), spare: int = 0) -> Advice:
    """`words` say the same settings to `autotune run`, but for the GPUs and their price."""
    if spare and not spec.demand:
        raise InputError("Spare replicas are added to those that a demand takes. Add --demand R.")
    request = Request.of(spec)
    cards, gpus = hardware(request)
    premises = Premises.of(request, engine_version)
    # A fleet may be of any size, so its replicas are bounded only by a node, or by the GPUs that the user has named.
    is_open = spec.demand and spec.gpu_type and not spec.gpus
    domains = {name: premises.domain(card, card.per_node if is_open else gpus) for name, card in cards.items()}
    spelling, domain = next(iter(domains.items()))
    is_pinned = engine_version or any(premises.images.values())
    unchecked = refuse_as_run_would(request, domain, "real_text" in premises.facts, not is_pinned)
    goal = expected_goal(spec, domain)
    limits = format_limits(list(goal.limits or ()))

    demand = Demand(spec.demand or 0, spare, spec.pattern, goal.limits or (), premises.workload)
    sizers = {name: Sizer(each, demand) for name, each in domains.items() if spec.demand and not each.is_flat}
    ranking = rank(list(sizers.values()), spec) if sizers else Ranking()
    if ranking.fleet:
        spelling = next(name for name, card in cards.items() if card.name == ranking.fleet[0].gpu)
    card, sizer = cards[spelling], sizers.get(spelling)
    if is_open and sizer:
        gpus = min(max(ranking.fleet[0].gpus, gpus) if ranking.fleet else card.per_node, card.per_node)
    domain = premises.domain(card, gpus) if is_open else domains[spelling]

    candidates = Candidates(domain, goal, spec.seed, sizer)
    ranked = candidates.best_first(premises.spaces(card, gpus) if len(domain.nodes) > 1 else [])
    if sizer and ranking.fleet:
        sizer.weigh_quantized(ranking.fleet[0], ranked)
    recommendation = None
    if choice := _choice(domain, ranked, ranking):
        study = run_command(spec, words, limits, spelling, card, gpus)
        recommendation = Recommendation(candidates.entry(choice), launch_command(request, domain, choice), study)
        if ranking.fleet and (lifted := lifted_limits(domain, choice)):
            ranking.notes.append(f"The baseline's {lifted} would take more GPUs. To keep a limit, give it with --set.")
        if (rates := premises.workload.rates) and not domain.is_flat:
            sizer = sizer or Sizer(domain, replace(demand, requests_per_s=rates.peak_per_s, arrivals="poisson"))
            if capacity := sizer.capacity(choice):
                ranking.notes.append(f"An estimate for the recommended command: {rates.needs(capacity)}")
    return Advice(
        model=spec.model,
        parameters=premises.model.parameters,
        gpu=card,
        gpus=gpus,
        context=premises.context,
        workload=str(premises.workload),
        limits=limits,
        default=candidates.entry(candidates.default),
        candidates=list(map(candidates.entry, ranked)),
        first_trials=len(candidates.first),
        space={name: space.searched for name, space in domain.spaces.items()},
        bundles={
            engine: {name: list(map(members, space.knobs[name].values)) for name in space.bundles}
            for engine, space in domain.spaces.items()
        },
        notes=[*premises.notes, *ranking.notes, *_notes(premises, card, domain, ranked), *unchecked],
        traffic=TrafficFacts.of(premises.workload),
        task=premises.model.task,
        baseline=Understood.of(spec.deployed) if spec.deployed else None,
        recommendation=recommendation,
        demand=spec.demand,
        spare=spare,
        arrivals=spec.pattern,
        fleet=ranking.fleet if spec.demand else None,
        cannot_serve=ranking.cannot_serve,
        fleet_accuracy=ranking.accuracy,
    )


def hardware(request: Request) -> tuple[dict[str, Card], int]:
    """Each card by the user's spelling of it, and how many a study would have."""
    spec, engine = request.spec, request.engines[0]
    if spec.gpu_type:
        cards = cards_of_types(spec.gpu_type)
        if len(cards) > 1 and not spec.demand:
            raise InputError("Several cards are ranked by what a demand costs on each. Add --demand R, or name one.")
        if spec.gpus or not (request.own and spec.deployed):
            return cards, spec.gpus or 1
        setting = Setting(read_model({}), next(iter(cards.values())), engine.version)
        size = max(engine.shape(request.own.knobs, setting).gpus, spec.deployed.gpus or 0)
        return cards, min(size * (spec.deployed.replicas or 1), _MANY_GPUS)
    machine = survey()
    if spec.gpus and not machine.gpus:
        raise InputError("This machine has no GPU. Name the card to plan for, as in --gpu-type H100.")
    gpus = len(machine.gpus) if spec.gpus is None else spec.gpus
    card = machine.card(machine.gpus[0] if gpus else None)
    return {card.name: card.model_copy(update={"per_node": max(card.per_node, len(machine.gpus))})}, gpus


def _choice(domain: Domain, ranked: list[Candidate], ranking: Ranking) -> Candidate | None:
    """The cheapest fleet's configuration. Without a fleet, the best that has memory to spare."""
    if ranking.fleet:
        return domain.candidate(Config(ranking.fleet[0].engine, ranking.fleet[0].knobs))
    fitting = [] if ranking.cannot_serve else [each for each in ranked if not each.ruled_out]
    return min(fitting, key=lambda each: not each.fit.is_roomy, default=None)


def _notes(premises: Premises, card: Card, domain: Domain, ranked: list[Candidate]) -> Iterator[str]:
    spec, model = premises.request.spec, premises.model
    yield from domain.notes
    if spec.demand and domain.is_flat:
        yield "No fleet can be planned for this kind of model. Use `run --demand` on each card, and then `compare`."
    for name, space in domain.spaces.items():
        yield f"For {name} {space.setting.version}. --engine-version names another release."
        if is_old(space):
            yield f"For so old a {name}, the plan changes only long-standing flags. `run` tries all that it has."
        yield from space.notes
    if any(map(domain.is_lossy, ranked)):
        yield "Candidates that quantize must pass the quality gate in a study. --lossless leaves them out."
    yield from [] if spec.lossless else premises.derivatives.notes(card, spec.checkpoint)
    is_cramped = not any(each.fit.is_roomy for each in ranked)
    if is_cramped and (least := _fewest_gpus(premises, card)) > card.per_node:
        yield f"The smallest layout that fits has {least} GPUs: {needs_nodes(least, card)}. Try a quantized checkpoint."
    if not model.known and model.task == "generate":
        counted = "Its weights were counted from the checkpoint; its cache is a guess, for which nothing is ruled out"
        rough = "The figures are rough, and nothing is ruled out for size"
        yield f"The architecture {model.family} is not known. {counted if model.counted else rough}."
    if not card.known:
        yield f"The speeds of {card.name} are a guess, and nothing is ruled out for memory. See --gpu-type."
    if model.max_context and premises.context > model.max_context:
        yield f"The context is longer than the model's {model.max_context:,} tokens, which an engine may refuse."


def _fewest_gpus(premises: Premises, card: Card) -> int:
    """Of a replica that fits, on however many nodes. 0 if none does."""
    fits = [
        assess(space.engine, space.config(layout).knobs, space.setting, _MANY_GPUS)
        for space in premises.spaces(card, _MANY_GPUS)
        for layout in space.layouts()
    ]
    return min((fit.shape.gpus for fit in fits if fit.is_roomy), default=0)
