"""`autotune plan`: what is known before any launch. Every figure is an estimate."""

import math
import re
from collections.abc import Iterator, Sequence

from autotune.engines.base import Engine, Setting
from autotune.engines.fit import assess
from autotune.engines.space import Space
from autotune.errors import InputError
from autotune.jobs.commands import launch_command, run_command
from autotune.jobs.fleet import rank
from autotune.jobs.planned import Entry, Plan, Recommendation, TrafficFacts
from autotune.jobs.refusals import refuse_as_run_would
from autotune.jobs.understood import Understood, tagged_version
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import read_rows
from autotune.records import Config
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.sizing import roofline
from autotune.sizing.cards import Card, cards_of_types
from autotune.sizing.derivatives import Derivatives
from autotune.sizing.hardware import survey
from autotune.sizing.hub import describe, locate
from autotune.sizing.model import read_model
from autotune.spec.limits import format_limits
from autotune.spec.space import members
from autotune.spec.study import StudySpec
from autotune.study.checkpoint_trials import first_launches, owed_layouts
from autotune.study.checkpoints import read_checkpoints
from autotune.study.images import wanted_images, with_images
from autotune.study.request import Request
from autotune.study.traffic import workload_of

_FIRST_TRIALS = 5
_MANY_GPUS = 64


def plan(spec: StudySpec, engine_version: str | None = None, words: Sequence[str] = ()) -> Plan:
    """`words` say the same settings to `autotune run`, but for the GPUs and their price."""
    request, traffic = Request.of(spec), read_rows(spec)
    if engine_version and not re.fullmatch(r"v?\d+(\.\d+)*[\w.+-]*", engine_version):
        raise InputError(f"{engine_version!r} is not a version. Write it as {request.engines[0].version}.")
    wanted, about_images = wanted_images(request, {})
    # A plan pulls nothing, so it goes by the tags.
    images = {
        engine.name: {each.name: _tagged(engine, each.name) for each in wanted if each.engine == engine.name}
        for engine in request.engines
    }
    cards, gpus = _hardware(request)
    source = locate(spec.model, request.revision)
    derivatives, model = Derivatives(source), request.as_served(describe(source))
    has_text = any(row.characters for row in traffic.rows)
    tokens = Tokens.of(locate(spec.tokenizer) if spec.tokenizer else source) if has_text else None
    workload = workload_of(request, traffic, tokens, model)
    # Whether the workload fits the context is the study's concern: a plan is still of use without it.
    context = request.context(
        model, min(workload.longest_tokens, request.stated_context() or model.max_context or 10**9)
    )
    checkpoints, unused = read_checkpoints(spec, source, model, context, {})
    versions = {
        engine.name: _version(engine, request, engine_version, images[engine.name]) for engine in request.engines
    }
    # A study gives a preset text of the same lengths, so a plan need not fetch the tokenizer.
    facts = workload.facts | ({"real_text"} if traffic.genre else set())

    def domain_on(card: Card, gpus: int) -> Domain:
        nodes = [min(card.per_node, gpus - taken) for taken in range(0, gpus, card.per_node)] or [0]
        spaces = request.spaces(model, card, nodes[0], context, versions, {}, facts, checkpoints)
        spaces = [with_images(space, dict(list(images[space.engine.name].items())[1:])) for space in spaces]
        return Domain(spaces, workload.lengths, nodes)

    # A fleet may be of any size, so its replicas are bounded only by a node, or by the GPUs that the user has named.
    is_open = spec.demand and spec.gpu_type and not spec.gpus
    domains = {name: domain_on(card, card.per_node if is_open else gpus) for name, card in cards.items()}
    spelling, domain = next(iter(domains.items()))
    unchecked = refuse_as_run_would(request, domain, "real_text" in facts, not engine_version and not wanted)
    goal = _goal(spec, domain)
    is_sized = spec.demand and not domain.is_flat
    ranking = rank(list(domains.values()), workload, goal.limits or (), spec) if is_sized else None
    cheapest = ranking.fleet[0] if ranking and ranking.fleet else None
    if cheapest:
        spelling = next(name for name, card in cards.items() if card.name == cheapest.gpu)
    card = cards[spelling]
    if is_open and ranking:
        gpus = min(max(cheapest.gpus, gpus) if cheapest else card.per_node, card.per_node)
    domain = domain_on(card, gpus) if is_open else domains[spelling]
    spaces = list(domain.spaces.values())

    default = domain.candidate(next(spaces[0].first_configs()))
    layouts = _layouts(domain)
    optimizer = Optimizer(domain, goal, spec.seed)
    named = first_launches(optimizer, owed_layouts(domain, [], lambda _: True))
    first = list(dict.fromkeys([*named, *optimizer.proposals(insist=True)]))[:_FIRST_TRIALS]
    is_wide = len(domain.nodes) > 1
    wider = request.spaces(model, card, gpus, context, versions, {}, facts, checkpoints) if is_wide else []
    spanning = [domain.candidate(config) for config in _spanning(wider)]
    ranked = _best_first(optimizer, list({each.key: each for each in [*layouts, *first, *spanning]}.values()))
    if ranking:
        choice = domain.candidate(Config(cheapest.engine, cheapest.knobs)) if cheapest else None
    else:
        fitting = [each for each in ranked if not each.ruled_out]
        choice = min(fitting, key=lambda each: not each.fit.is_roomy, default=None)

    notes = [f"For {name} {version}. --engine-version names another release." for name, version in versions.items()]
    if any(map(domain.is_lossy, [*first, *layouts])):
        notes.append("Candidates that quantize must pass the quality gate in a study. --lossless leaves them out.")
    notes += [note for space in spaces for note in space.notes] + unused + about_images + unchecked
    notes += [] if spec.lossless else derivatives.notes(card, spec.checkpoint)
    if not any(each.fit.is_roomy for each in [*first, *layouts]):
        notes += _beyond_one_node(request.spaces(model, card, _MANY_GPUS, context, versions, {}))
    is_unknown = not model.known and model.task == "generate"
    if is_unknown and model.counted:
        notes.append(
            f"The architecture {model.family} is not known. Its weights were counted from the checkpoint; "
            "its cache is a guess, for which nothing is ruled out."
        )
    elif is_unknown:
        notes.append(
            f"The architecture {model.family} is not known: the figures are rough, and nothing is ruled out for size."
        )
    if spec.demand and not ranking:
        notes.append("With no roofline, no fleet is planned. Use `run --demand` on each card, and then `compare`.")
    if not card.known:
        notes.append(f"The speeds of {card.name} are a guess, and nothing is ruled out for memory. See --gpu-type.")
    if model.max_context and context > model.max_context:
        notes.append(
            f"The context is longer than the model's {model.max_context:,} tokens, which an engine may refuse."
        )
    limits, recommendation = format_limits(list(goal.limits or ())), None
    if choice:
        study = run_command(spec, words, limits, spelling, card, gpus)
        recommendation = Recommendation(_entry(optimizer, choice), launch_command(request, domain, choice), study)
    return Plan(
        model=spec.model,
        parameters=model.parameters,
        gpu=card,
        gpus=gpus,
        context=context,
        workload=str(workload),
        limits=limits,
        default=_entry(optimizer, default),
        candidates=[_entry(optimizer, each, each in first) for each in ranked],
        first_trials=len(first),
        space={space.engine.name: space.searched for space in spaces},
        bundles={
            space.engine.name: {name: list(map(members, space.knobs[name].values)) for name in space.bundles}
            for space in spaces
        },
        notes=[*request.notes, *workload.notes, *domain.notes, *(ranking.notes if ranking else []), *notes],
        traffic=TrafficFacts.of(workload),
        task=model.task,
        baseline=Understood.of(spec.deployed) if spec.deployed else None,
        recommendation=recommendation,
        demand=spec.demand,
        fleet=ranking.fleet if ranking else [] if spec.demand else None,
        cannot_serve=ranking.cannot_serve if ranking else {},
        fleet_accuracy=ranking.accuracy if ranking else None,
    )


def _layouts(domain: Domain) -> list[Candidate]:
    return sorted(map(domain.candidate, domain.layouts()), key=lambda each: (bool(each.ruled_out), each.gpus))


def _goal(spec: StudySpec, domain: Domain) -> Goal:
    """Limits that a study would derive from its baseline are derived from the roofline."""
    goal = Goal.of(spec, spec.slo)
    return goal.derived_from(domain.unloaded(_layouts(domain)[0])) if goal.limits is None else goal


def _best_first(optimizer: Optimizer, candidates: list[Candidate]) -> list[Candidate]:
    """By the score that is expected of each. Of equals the simplest comes first, and what does not fit comes last."""
    if optimizer.domain.is_flat:
        return sorted(candidates, key=lambda each: bool(each.ruled_out))
    fitting = [each for each in candidates if not each.ruled_out]
    scores, changes = dict(zip(fitting, optimizer.predict(fitting), strict=True)), optimizer.domain.changes
    ranked = sorted(fitting, key=lambda each: (-float(f"{scores[each]:.3g}"), changes(each.config)))
    return ranked + [each for each in candidates if each.ruled_out]


def _spanning(spaces: list[Space]) -> Iterator[Config]:
    """The layouts that are larger than a node."""
    for space in spaces:
        configs = map(space.config, space.layouts())
        per_node = space.setting.card.per_node
        yield from (each for each in configs if space.engine.shape(each.knobs, space.setting).gpus > per_node)


def _beyond_one_node(spaces: list[Space]) -> list[str]:
    """For a model that fits none of the layouts at hand: says so if not even a whole node would do."""
    fits = [
        assess(space.engine, space.config(layout).knobs, space.setting, _MANY_GPUS)
        for space in spaces
        for layout in space.layouts()
    ]
    card, least = spaces[0].setting.card, min((fit.shape.gpus for fit in fits if fit.is_roomy), default=0)
    if least <= card.per_node:
        return []
    return [f"The smallest layout that fits has {least} GPUs: {_needs_nodes(least, card)}. Try a quantized checkpoint."]


def _needs_nodes(gpus: int, card: Card) -> str:
    nodes = math.ceil(gpus / card.per_node)
    return f"it needs {nodes} nodes of {card.per_node} x {card.name}, and autotune launches a replica on one node only"


def _hardware(request: Request) -> tuple[dict[str, Card], int]:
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
        raise InputError(f"There is no GPU here. Say which {spec.gpus} to plan for, as in --gpu-type H100.")
    gpus = len(machine.gpus) if spec.gpus is None else spec.gpus
    card = machine.card(machine.gpus[0] if gpus else None)
    return {card.name: card.model_copy(update={"per_node": max(card.per_node, len(machine.gpus))})}, gpus


def _version(engine: Engine, request: Request, given: str | None, images: dict[str, str]) -> str:
    if given and engine is request.engines[0]:
        return given.removeprefix("v")
    return next(iter(images.values()), engine.version)


def _tagged(engine: Engine, image: str) -> str:
    return tagged_version(engine.name, image) or engine.version


def _entry(optimizer: Optimizer, candidate: Candidate, tried_first: bool = False) -> Entry:
    counts_tokens = (
        optimizer.goal.objective in ("goodput", "throughput")
        and not candidate.ruled_out
        and not optimizer.domain.is_flat
    )
    space, fit = optimizer.domain.spaces[candidate.config.engine], candidate.fit
    model, card, memory = optimizer.domain.setting_of(candidate.config).model, space.setting.card, fit.memory
    tight = "memory is tight, so it may not start" if fit.spare_gib < 0 else "fits"
    reason, nodes = candidate.ruled_out or tight, math.ceil(candidate.gpus / card.per_node)
    if nodes > 1 and candidate.gpus <= sum(optimizer.domain.nodes):
        otherwise = assess(space.engine, candidate.config.knobs, space.setting, candidate.gpus).ruled_out
        reason = f"{_needs_nodes(candidate.gpus, card)}; there, {otherwise or 'it would fit'}"
    return Entry(
        engine=space.engine.name,
        knobs=candidate.config.knobs,
        flags=space.flags_of(candidate.config),
        fits=not candidate.ruled_out,
        reason=reason,
        gpus_per_replica=candidate.gpus,
        replicas=candidate.replicas,
        nodes=nodes,
        weights_gib=memory.weights_gib,
        activations_gib=memory.activations_gib,
        graphs_gib=memory.graphs_gib,
        runtime_gib=memory.runtime_gib,
        kv_cache_gib=max(memory.kv_cache_gib, 0),
        kv_cache_tokens=fit.kv_cache_tokens,
        max_decode_tok_per_s=roofline.max_decode_tok_per_s(model, card, fit.shape),
        max_prefill_tok_per_s=roofline.max_prefill_tok_per_s(model, card, fit.shape),
        max_interconnect_tok_per_s=roofline.max_link_tok_per_s(model, card, fit.shape),
        expected_tok_per_s=optimizer.predict([candidate])[0] if counts_tokens else None,
        lossy=optimizer.domain.is_lossy(candidate),
        tried_first=tried_first,
    )
