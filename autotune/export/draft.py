"""The user's file while it is being changed. An edit counts only if the file then reads as it should."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune.engines import ENGINES
from autotune.engines.base import Engine
from autotune.errors import InputError
from autotune.records import Knobs, Value
from autotune.secrets import REFERENCE
from autotune.spec.command import fields_merged, flags_to_knobs, json_flag, knobs_to_argv, parse_command
from autotune.spec.deployed import edits
from autotune.spec.deployed.arguments import Arguments, Flag
from autotune.spec.deployed.find import find_sites
from autotune.spec.deployed.read import gpus_of, understand
from autotune.spec.deployed.record import Deployed
from autotune.spec.deployed.site import Ambient, Reading, Site
from autotune.spec.deployed.text import Edit


def as_read(engine: Engine, flags: Knobs) -> Knobs:
    """One form for flags that mean the same, such as JSON with other spaces."""
    merged = fields_merged(flags, only_beside_whole=engine.reads_dotted_flags)
    knobs = flags_to_knobs(parse_command(shlex.join(knobs_to_argv(merged))).flags, engine.aliases)
    return {name: str(json_flag({"": value}, "") or value) for name, value in knobs.items()}


@dataclass(frozen=True)
class Draft:
    source: str
    folder: Path
    part: str
    environment: Mapping[str, str]
    # Which of the file's equal engines is being changed.
    number: int = 0

    @cached_property
    def _reading(self) -> Reading:
        return Reading(self.source, Ambient(self.environment))

    @cached_property
    def sites(self) -> list[Site]:
        return find_sites(self._reading, self.folder, self.part)

    @property
    def site(self) -> Site:
        return self.sites[self.number]

    @cached_property
    def deployed(self) -> Deployed:
        return understand(self._reading, [self.site])

    @property
    def engine(self) -> Engine:
        return ENGINES[self.deployed.engine]

    @cached_property
    def flags(self) -> Knobs:
        own = self.engine.understand(self.deployed.parsed)
        return as_read(self.engine, own.knobs | {"revision": own.revision})

    @property
    def variables(self) -> dict[str, str]:
        return self.deployed.private | self.deployed.parsed.environment

    def with_flag(self, name: str, value: Value) -> "Draft":
        """None takes it out."""
        wanted = {key: each for key, each in self.flags.items() if key != name} | as_read(self.engine, {name: value})
        if wanted == self.flags:
            return self
        argv, present = knobs_to_argv({name: value}), self._spelling(name)
        if REFERENCE.search(" ".join(argv)):
            raise InputError(f"--{name} must change, and holds a secret. Set it by hand: {shlex.join(argv)}")

        def is_right(draft: Draft) -> bool:
            return draft.flags == wanted and draft._keeps(self, "flags")

        if len(present) == 1 and len(present[0].values) == 1 and len(argv) == 2:
            changed = self._first(edits.replaced(self.source, present[0].values[0], argv[1]), is_right)
            if changed:
                return changed
        others = {key: each for key, each in wanted.items() if key != name}
        without = edits.removed(self.source, [word for flag in present for word in flag.words])
        base = self._first(without, lambda draft: draft.flags == others and draft._keeps(self, "flags")) or self
        sources = edits.added(base.source, base.site.words, Arguments.of(base.site).flags, argv)
        what = f"set {shlex.join(argv)}" if argv else f"take out --{name}"
        return self._one(sources if argv else [base.source], is_right, what)

    def with_variable(self, name: str, value: str) -> "Draft":
        if self.variables.get(name) == value:
            return self
        word, add = self.site.environment.get(name), self.site.add_variable
        sources = [*(edits.replaced(self.source, word, value) if word else ()), *self._on(add and add(name, value))]
        wanted = self.variables | {name: value}
        return self._one(sources, lambda new: new.variables == wanted and new._keeps(self, "variables"), f"set {name}")

    def with_model(self, model: str) -> "Draft":
        word = Arguments.of(self.site).model

        def is_right(draft: Draft) -> bool:
            named = Arguments.of(draft.site).model
            return bool(named and named.value == model and draft._keeps(self, "model"))

        return self._one(edits.replaced(self.source, word, model) if word else (), is_right, f"load {model}")

    def with_image(self, image: str) -> "Draft":
        assert self.site.image
        sources = edits.replaced(self.source, self.site.image, image)
        return self._one(sources, lambda new: new.deployed.image == image and new._keeps(self, "image"), f"run {image}")

    def with_gpus(self, count: int) -> "Draft":
        draft = self
        for number in range(len(gpus_of(self.site))):
            draft = draft._with_gpus_at(number, count)
        return draft

    def _with_gpus_at(self, number: int, count: int) -> "Draft":
        source, gpus = self.source, gpus_of(self.site)[number]
        if gpus.count == count:
            return self
        for edit in gpus.resize(count):
            source = edit.on(source)

        def is_right(draft: Draft) -> bool:
            return gpus_of(draft.site)[number].count == count and draft._keeps(self, "variables")

        return self._one([source], is_right, f"give each replica {count} GPUs")

    def with_replicas(self, count: int) -> "Draft":
        if self.site.replicas == count:
            return self
        sources = self._on(self.site.set_replicas and self.site.set_replicas(count))
        return self._one(sources, lambda new: new.site.replicas == count and new._keeps(self), f"run {count} replicas")

    def _spelling(self, name: str) -> list[Flag]:
        """The words that give this flag, or fields that are merged into it."""

        def named(flag: Flag) -> str:
            (knob,) = flags_to_knobs([(flag.name, [word.value for word in flag.values])], self.engine.aliases)
            return knob if knob in self.flags else knob.partition(".")[0]

        return [flag for flag in Arguments.of(self.site).flags if named(flag) == name]

    def _keeps(self, old: "Draft", but: str = "") -> bool:
        """A variable may change along with the flag that it fills in."""
        moved = {value for name, value in self.variables.items() if old.variables.get(name) != value}
        kept = {
            "flags": self.flags == old.flags,
            "model": self.deployed.model == old.deployed.model,
            "image": self.deployed.image == old.deployed.image,
            "variables": not moved or but in ("flags", "model"),
            "sites": len(self.sites) == len(old.sites),
        }
        return all(is_kept for what, is_kept in kept.items() if what != but)

    def _on(self, edit: Edit | None) -> list[str]:
        return [edit.on(self.source)] if edit else []

    def _first(self, sources: Iterable[str], is_right: Callable[["Draft"], bool]) -> "Draft | None":
        for source in sources:
            with suppress(InputError, IndexError):
                if is_right(draft := replace(self, source=source)):
                    return draft
        return None

    def _one(self, sources: Iterable[str], is_right: Callable[["Draft"], bool], what: str) -> "Draft":
        if draft := self._first(sources, is_right):
            return draft
        raise InputError(
            f"No edit of this file would {what}, which another file may decide. "
            "Make the changes by hand: `autotune show` lists them."
        )
