"""Everything that is settled before the budget's clock starts."""

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from autotune import __version__
from autotune.bench.placement import by_links
from autotune.bench.ray.cluster import Cluster, Node
from autotune.bench.ray.worker import Needs
from autotune.engines import ENGINES
from autotune.engines.isolation import check_isolation
from autotune.engines.locate import Found
from autotune.engines.space import Space
from autotune.errors import AutotuneError, InputError
from autotune.measure.quality.text import quality_prompts
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload, read_rows
from autotune.measure.runtime.hub_cache import cache_of
from autotune.measure.runtime.image import WantedImage
from autotune.records import Image, Installed, Served
from autotune.search.domain import Domain
from autotune.search.params import axes_of
from autotune.sizing.cards import card_of_type
from autotune.sizing.derivatives import Derivatives
from autotune.sizing.hub import Source, describe, locate
from autotune.spec.study import StudySpec
from autotune.store.manifest import Manifest, Note
from autotune.study.prepare import preflight
from autotune.study.prepare.checkpoints import left_out, read_checkpoints
from autotune.study.prepare.images import image_left_out, wanted_images, with_rivals
from autotune.study.prepare.request import Request
from autotune.study.prepare.traffic import workload_of
from autotune.study.prepare.weights import as_loaded
from autotune.study.setup import Setup


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    source: Source
    tokens: Tokens | None
    workload: Workload
    # The manifest that a new study would begin with.
    manifest: Manifest

    @property
    def sources(self) -> list[Source]:
        """Every checkpoint that a launch may load."""
        drafts = (draft for space in self.setup.domain.spaces.values() for draft in space.setting.drafts)
        others = (Source(name, revision) for name, revision in self.manifest.checkpoints.items())
        every = dict.fromkeys([self.source, *others, *(Source(draft.name, draft.revision) for draft in drafts)])
        return [as_loaded(each, self.setup) for each in every]


@dataclass(frozen=True)
class Begun:
    """What a study keeps from its start, whatever has changed since on the hub, in a registry or on a server."""

    # The commit of each checkpoint, by its name.
    revisions: dict[str, str | None] = field(default_factory=dict)
    images: dict[str, Image] = field(default_factory=dict)
    served: Served | None = None

    @classmethod
    def of(cls, earlier: Manifest | None, spec: StudySpec) -> "Begun":
        if earlier is None:
            return cls()
        revisions = {earlier.spec.model: earlier.model_revision} if earlier.spec.revision == spec.revision else {}
        return cls(earlier.checkpoints | revisions, earlier.pins, earlier.served_at(spec.workload))

    @classmethod
    def of_night(cls, earlier: Manifest | None, spec: StudySpec) -> "Begun":
        """A nightly job keeps only its workload."""
        return cls(served=earlier.served_at(spec.workload) if earlier else None)


def prepare(request: Request, cluster: Cluster, begun: Begun) -> Prepared:
    """Mistakes in the user's input are reported first, then the machine's faults, then a missing engine or weights."""
    spec, notes = request.spec, list(request.notes)
    images, about_images = wanted_images(request, begun.images)
    traffic = read_rows(spec, begun.served)
    request.stated_context()
    stated_card = card_of_type(spec.gpu_type) if spec.gpu_type else None
    source = locate(spec.model, begun.revisions.get(spec.model) or request.revision)
    derivatives, model = Derivatives(source), request.as_served(describe(source))
    tokens = Tokens.of(locate(spec.tokenizer) if spec.tokenizer else source)
    workload = workload_of(request, traffic, tokens, model)
    notes += workload.notes
    context = request.context(model, workload.longest_tokens)
    checkpoints, unused = read_checkpoints(spec, source, model, context, begun.revisions)
    if tokens is None:
        unused += [left_out(each.name, "its quality cannot be checked") for each in checkpoints]
        checkpoints = ()

    needs = Needs(
        images, baseline_cache(request), _private(request), {request.engines[0].name: request.own_environment}
    )
    nodes = cluster.recruit(request.paths, spec.gpus, needs)
    sizes = [len(node.gpus) for node in nodes]
    gpus, largest = sum(sizes), max(sizes)
    card = stated_card if stated_card and gpus else nodes[0].card
    if spec.objective == "energy":
        preflight.check_power(all(node.gpus and node.gpus[0].reports_power for node in nodes))
    dropped = {engine.name: reason for engine in request.engines if (reason := unusable(request, nodes, engine.name))}
    dropped |= _without_adapters(request, workload)
    found = {name: each for name, each in nodes[0].found.engines.items() if name not in dropped}
    versions = {name: each.installed.version for name, each in found.items()}
    flags = {name: each.flags for name, each in found.items()}
    hosts = {name: preflight.host_of(nodes, name) for name in found}
    spaces = request.spaces(model, card, largest, context, versions, flags, workload.facts, checkpoints, hosts)
    rivals = _rivals(nodes, images, about_images)
    spaces = [with_rivals(space, rivals.get(space.engine.name, {}), about_images) for space in spaces]
    for space in spaces:
        if reason := _hopeless(space, Domain([space], workload.lengths, sizes)):
            dropped[space.engine.name] = reason
    spaces = [space for space in spaces if space.engine.name not in dropped]
    if not spaces or (request.own and request.engines[0].name in dropped):
        raise AutotuneError(" ".join(dropped.values()))
    for weights in source, *(Source(each.name, each.revision) for each in checkpoints):
        if spec.set.get("load-format") != "dummy" and (problem := preflight.missing_weights(weights)):
            raise AutotuneError(problem)
    preflight.check_disk(spec.dir.expanduser())
    for node in nodes:
        notes += preflight.check_host(node.found.machine, len(node.gpus))
        for engine in (space.engine for space in spaces):
            notes += preflight.check_toolchain(engine, node.found.engines[engine.name], node.found.machine)
        notes += [note for image in node.found.images.values() for note in image.notes]
    untried = [note for space in spaces for note in space.notes] + unused
    untried += [] if spec.lossless else derivatives.notes(card, spec.checkpoint)
    notes += untried + about_images
    for space in spaces:
        installed = _installed(request, space.engine.name, found[space.engine.name])
        variables = [*installed.environment, *installed.host_paths, *needs.private.get(space.engine.name, ())]
        notes += check_isolation(
            space.engine, dict.fromkeys(space.added, True) | space.fixed | (space.own or {}), variables
        )
    if not model.known and model.task == "generate":
        little = "only weights that do not fit are" if model.counted else "nothing is"
        notes.append(f"The architecture {model.family} is not known, so {little} ruled out before a launch.")
    if not card.known and not card.is_cpu:
        notes.append(
            f"The GPU {card.name} is not known, so nothing is ruled out for memory. --gpu-type can describe it."
        )
    if tokens is None:
        notes.append(
            "The model has no tokenizer.json, so prompts are random tokens, "
            "the quality of answers cannot be checked, and nothing that lowers precision is tried."
        )
    if not workload.real_text and any(space.engine.shape(space.fixed, space.setting).speculative for space in spaces):
        raise InputError("Speculation cannot be judged on random tokens. Give --workload a file of real prompts.")

    others = {name: (space, rivals[space.engine.name][name]) for space in spaces for name in space.setting.images}
    domain = Domain(spaces, workload.lengths, sizes, {name: e.flags for name, (_, e) in others.items()}, workload)
    remarks = untried + workload.remarks + domain.notes + cluster.notes
    manifest = Manifest(
        autotune_version=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        spec=spec,
        baseline_digest=hashlib.sha256(spec.deployed.typed.encode()).hexdigest()[:16] if spec.deployed else None,
        model_revision=source.revision,
        workload=str(workload),
        workload_digest=workload.digest,
        served=traffic.served,
        device=nodes[0].gpus[0].name if gpus else f"CPU with {len(nodes[0].found.machine.cores)} cores",
        gpus=gpus,
        nodes=sizes,
        gpu_names=[[gpu.cuda_name for gpu in by_links(node.found.machine, node.gpus)] for node in nodes],
        driver=nodes[0].found.machine.driver,
        engines={name: _installed(request, name, found[name]) for name in domain.spaces},
        images={name: _installed(request, space.engine.name, each) for name, (space, each) in others.items()},
        context=context,
        space=axes_of(domain),
        limits=spec.slo,
        checkpoints={each.name: each.revision for each in checkpoints},
        task=model.task,
        has_conversations=workload.has_conversations,
        rates=workload.rates,
        load_as_users=spec.arrivals is None and not spec.rate,
        dropped_engines=dropped,
        notes=[Note(text, is_warning=text not in remarks) for text in dict.fromkeys(notes + remarks)],
    )
    prompts = quality_prompts(workload, tokens, context) if tokens else None
    return Prepared(Setup(spec, domain, prompts, workload.real_text), source, tokens, workload, manifest)


def unusable(request: Request, nodes: list[Node], name: str) -> str | None:
    engine = next(engine for engine in request.engines if engine.name == name)
    for node in nodes:
        where = f"On {node.found.machine.host}: " if node.agent else ""
        if name in node.found.missing:
            return where + node.found.missing[name]
        if reason := preflight.unusable(engine, node.found.engines[name], node.found.machine, on_cpu=not node.gpus):
            return where + reason
    versions = {node.found.machine.host: node.found.engines[name].installed.version for node in nodes}
    if len(set(versions.values())) > 1:
        listed = ", ".join(f"{version} on {host}" for host, version in versions.items())
        return f"The nodes have different versions of {name} ({listed}). Install the same on all."
    return None


def unusable_image(nodes: list[Node], engine: str, name: str) -> str | None:
    """Why some node cannot run this image, which competes with its engine's first."""
    for node in nodes:
        where = f"On {node.found.machine.host}: " if node.agent else ""
        if name not in node.found.images:
            return where + node.found.missing.get(f"--image {name}", f"{engine} itself cannot be used")
        found = node.found.images[name].found
        if reason := preflight.unusable(ENGINES[engine], found, node.found.machine, on_cpu=not node.gpus):
            return where + reason
    return None


def baseline_cache(request: Request) -> str | None:
    """Where the baseline keeps its models, so that the study downloads nothing that is there already."""
    container = request.spec.deployed.container if request.spec.deployed and request.spec.runtime != "host" else None
    variables = request.own_environment | _private(request).get(request.engines[0].name, {})
    return cache_of(request.own.knobs, variables, container) if request.own else None


def _without_adapters(request: Request, workload: Workload) -> dict[str, str]:
    asked = {item.adapter for item in workload.items if item.adapter}
    return {
        engine.name: f"{engine.name} lacks the workload's adapters. --set {engine.name}:{engine.adapters_flag}."
        for engine in request.engines
        if asked - set(request.adapters(engine))
    }


def _private(request: Request) -> dict[str, dict[str, str]]:
    return {request.engines[0].name: request.spec.deployed.private} if request.spec.deployed else {}


def _rivals(nodes: list[Node], images: list[WantedImage], notes: list[str]) -> dict[str, dict[str, Found]]:
    """Each engine's further images. `notes` is told of those that some node cannot run."""
    rivals: dict[str, dict[str, Found]] = {}
    for image in images:
        if image.engine not in rivals:
            rivals[image.engine] = {}
        elif reason := unusable_image(nodes, image.engine, image.name):
            notes.append(image_left_out(image.name, reason))
        else:
            rivals[image.engine][image.name] = nodes[0].found.images[image.name].found
    return rivals


def _installed(request: Request, engine: str, found: Found) -> Installed:
    installed = found.installed
    own = request.own_environment if engine == request.engines[0].name else {}
    return replace(installed, environment=installed.environment | own)


def _hopeless(space: Space, domain: Domain) -> str | None:
    """Why no launch of this engine can work."""
    if space.own is not None:
        if (needed := domain.candidate(next(space.first_configs())).gpus) > (most := max(domain.nodes)):
            raise InputError(
                f"The baseline needs {needed} GPUs of one machine, and the study has {most}. Raise --gpus."
            )
        return None
    if any(not candidate.ruled_out for candidate in domain.nearby()):
        return None
    reason = domain.candidate(list(domain.layouts())[-1]).ruled_out
    return (
        f"{space.engine.name} cannot serve this model here: {reason}. "
        "Use more GPUs, a quantized checkpoint or a shorter --context; `autotune plan` shows what fits."
    )
