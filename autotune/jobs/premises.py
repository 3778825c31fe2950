"""What a plan rests on, whichever card it is for: the model, the workload and each engine's release."""

import re
from dataclasses import dataclass

from autotune.engines import ENGINES
from autotune.engines.releases import for_its_release
from autotune.engines.space import Space
from autotune.errors import InputError
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import Workload, read_rows
from autotune.search.domain import Domain
from autotune.sizing.cards import Card
from autotune.sizing.checkpoint import Checkpoint
from autotune.sizing.derivatives import Derivatives
from autotune.sizing.hub import describe, locate
from autotune.sizing.model import Model
from autotune.study.prepare.checkpoints import read_checkpoints
from autotune.study.prepare.images import wanted_images, with_images
from autotune.study.prepare.request import Request
from autotune.study.prepare.traffic import workload_of


@dataclass(frozen=True)
class Premises:
    request: Request
    model: Model
    workload: Workload
    # Those of TRAFFIC_FACTS that hold.
    facts: frozenset[str]
    context: int
    checkpoints: tuple[Checkpoint, ...]
    derivatives: Derivatives
    versions: dict[str, str]
    # For each engine, its images and their releases. A plan pulls nothing, so it goes by the tags.
    images: dict[str, dict[str, str]]
    notes: list[str]

    @classmethod
    def of(cls, request: Request, engine_version: str | None) -> "Premises":
        spec, traffic = request.spec, read_rows(request.spec)
        if engine_version and not re.fullmatch(r"v?\d+(\.\d+)*[\w.+-]*", engine_version):
            raise InputError(f"{engine_version!r} is not a version. Write it as {request.engines[0].version}.")
        wanted, about_images = wanted_images(request, {})
        images = {
            engine.name: {
                each.name: engine.version_in(each.name) or engine.version
                for each in wanted
                if each.engine == engine.name
            }
            for engine in request.engines
        }
        versions = {engine.name: next(iter(images[engine.name].values()), engine.version) for engine in request.engines}
        versions |= {request.engines[0].name: engine_version.removeprefix("v")} if engine_version else {}
        about_images += [
            f"The tag of {each.name} names no release, so {each.engine} {images[each.engine][each.name]} is a guess."
            for each in wanted
            if not (engine_version or ENGINES[each.engine].version_in(each.name))
        ]

        source = locate(spec.model, request.revision)
        derivatives, model = Derivatives(source), request.as_served(describe(source))
        has_text = any(row.characters for row in traffic.rows)
        tokens = Tokens.of(locate(spec.tokenizer) if spec.tokenizer else source) if has_text else None
        workload = workload_of(request, traffic, tokens, model)
        # A study gives a preset text of the same lengths, so a plan need not fetch the tokenizer.
        facts = workload.facts | ({"real_text"} if traffic.genre else set())
        # Whether the workload fits the context is the study's concern: a plan is still of use without it.
        longest = min(workload.longest_tokens, request.stated_context() or model.max_context or 10**9)
        context = request.context(model, longest)
        checkpoints, unused = read_checkpoints(spec, source, model, context, {})
        notes = [*request.notes, *workload.notes, *workload.remarks, *unused, *about_images]
        return cls(request, model, workload, facts, context, checkpoints, derivatives, versions, images, notes)

    def spaces(self, card: Card, gpus: int) -> list[Space]:
        """Each engine's search space, for a replica of up to this many GPUs."""
        spaces = self.request.spaces(
            self.model, card, gpus, self.context, self.versions, {}, self.facts, self.checkpoints
        )
        rivals = {name: dict(list(images.items())[1:]) for name, images in self.images.items()}
        return [with_images(for_its_release(space), rivals[space.engine.name]) for space in spaces]

    def domain(self, card: Card, gpus: int) -> Domain:
        nodes = [min(card.per_node, gpus - taken) for taken in range(0, gpus, card.per_node)] or [0]
        return Domain(self.spaces(card, nodes[0]), self.workload.lengths, nodes, workload=self.workload)
