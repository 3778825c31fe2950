"""The user's file while it is being changed. An edit counts only if the file then reads as it should."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from autotune.engines import ENGINES
from autotune.engines.base import Engine
from autotune.errors import InputError
from autotune.kube.formats.changes import ways
from autotune.records import Knobs, Value
from autotune.secrets import REFERENCE
from autotune.spec.command import fields_merged, flags_to_knobs, json_flag, knobs_to_argv, parse_command
from autotune.spec.deployed.edits import Change, What
from autotune.spec.deployed.find import find_sites
from autotune.spec.deployed.read import steers, understand
from autotune.spec.deployed.record import Deployed
from autotune.spec.deployed.site import DEVICE_VARIABLES, FileReading, Site

Key = tuple[What, str]
State = dict[Key, Value]
# The values that will do for each setting, the best first. A flag that it lacks must be absent.
Goal = Mapping[Key, list[Value]]
MODEL: Key = "model", ""
IMAGE: Key = "image", ""
GPUS: Key = "GPUs per replica", ""
REPLICAS: Key = "replicas", ""
SHARED_MEMORY: Key = "GiB of /dev/shm", ""


def as_read(engine: Engine, flags: Knobs) -> State:
    """The flags as they would be read back from a command that has them."""
    merged = fields_merged(flags, only_beside_whole=engine.reads_dotted_flags)
    knobs = flags_to_knobs(parse_command(shlex.join(knobs_to_argv(merged))).flags, engine.aliases)
    return {("flag", name): value for name, value in knobs.items()}


def state_of(deployed: Deployed) -> State:
    """Without the variables that only fill in the command, and so change with its flags."""
    engine, command = ENGINES[deployed.engine], deployed.parsed
    own = engine.understand(command)
    state = as_read(engine, own.knobs | {"revision": own.revision}) | {MODEL: deployed.model, IMAGE: deployed.image}
    for name, value in command.environment.items():
        if steers(name) and name not in DEVICE_VARIABLES and not re.search(r"(^|\s)--?[a-z]", value):
            state["variable", name] = value
    return state


def is_among(value: Value, *others: Value) -> bool:
    """JSON may have other spaces."""
    plain, *rest = (str(json_flag({"": each}, "") or each) for each in (value, *others))
    return plain in rest


@dataclass(frozen=True)
class Rewrite:
    reading: FileReading
    part: str
    # Which of the file's equal engines is being changed.
    number: int = 0

    @cached_property
    def sites(self) -> list[Site]:
        return find_sites(self.reading, self.part)

    @property
    def site(self) -> Site:
        return self.sites[self.number]

    @cached_property
    def deployed(self) -> Deployed:
        return understand(self.reading, [self.site])

    @cached_property
    def state(self) -> State:
        deployed, container = self.deployed, self.deployed.container
        variables: State = {("variable", name): word.value for name, word in self.site.environment.items()}
        gpus = " and ".join(dict.fromkeys(str(each.count) for each in self.site.all_gpus))
        shared_gib = (container.shm_bytes or 0) >> 30 if container else None
        return variables | state_of(deployed) | {GPUS: gpus, REPLICAS: deployed.replicas, SHARED_MEMORY: shared_gib}

    def of_engine(self, number: int) -> "Rewrite":
        return Rewrite(self.reading.again(self.reading.source, self.reading.layer), self.part, number)

    def changes(self, goal: Goal) -> list[Change]:
        aliases, state = ENGINES[self.deployed.engine].aliases, self.state
        return [
            Change(*key, state.get(key), goal.get(key, [None])[0], aliases)
            for key in sorted([*state, *(key for key in goal if key not in state)], key=lambda key: key in goal)
            if (key in goal or key[0] == "flag") and not is_among(state.get(key), *goal.get(key, [None]))
        ]

    def toward(self, goal: Goal) -> "Rewrite":
        draft = self
        while changes := draft.changes(goal):
            draft = draft._with(changes[0], goal)
        return draft

    def _with(self, change: Change, goal: Goal) -> "Rewrite":
        """A flag is given its new value in place; or it is taken out, as far as it can be, and added anew."""
        if REFERENCE.search(str(change.new)):
            raise InputError(f"--{change.name} must change, and holds a secret.")
        obstacles = [f"No edit of this file would {change}."]
        for value in goal.get((change.what, change.name), [None]):
            if draft := self._first(replace(change, new=value), goal, obstacles):
                return draft
            if change.what == "flag" and None not in (change.old, value):
                base = self._first(replace(change, new=None), goal, obstacles) or self
                if draft := base._first(replace(change, old=None, new=value), goal, obstacles):
                    return draft
        raise InputError(obstacles[-1])

    def _first(self, change: Change, goal: Goal, obstacles: list[str]) -> "Rewrite | None":
        for draft in self._readable(change):
            if not draft._is_step(self, change, goal):
                continue
            if draft._rest != self._rest:
                obstacles.append(f"To {change} would also change another service or command, which shares the value.")
            elif taken := draft._shared_gpus - self._shared_gpus:
                obstacles.append(f"To {change} would take GPU {min(taken)}, which another service or command has.")
            else:
                return draft
        return None

    def _readable(self, change: Change) -> Iterator["Rewrite"]:
        seen = {self.reading.source}
        for source in ways(self.reading, self.site, change):
            draft = replace(self, reading=self.reading.again(source, self.reading.layer))
            with suppress(InputError):
                if source not in seen and len(draft.sites) == len(self.sites) and draft.state:
                    yield draft
            seen.add(source)

    def _is_step(self, old: "Rewrite", change: Change, goal: Goal) -> bool:
        """It has made this change, and any other setting is as it was or as it shall be."""
        others = (key for key in self.state | old.state if key in goal or key[0] == "flag")
        return is_among(self.state.get(changed := (change.what, change.name)), change.new) and all(
            key == changed or is_among(self.state.get(key), old.state.get(key), *goal.get(key, [None]))
            for key in others
        )

    @property
    def _neighbours(self) -> list[Site]:
        """Of a command in the engine's own container, only the words count."""
        chosen, own = set(map(id, self.sites)), self.site.container
        others = [*self.reading.neighbours, *(site for site in self.reading.sites if id(site) not in chosen)]
        return [Site(site.folder, words=site.words) if own and site.container is own else site for site in others]

    @cached_property
    def _rest(self) -> object:
        """Everything in the file but what the chosen engines may change."""
        own = {node for site in self.sites for node in site.nodes}
        commands = [
            [each.value for each in (*site.words, *site.environment.values(), *site.files.values(), site.image) if each]
            for site in self._neighbours
        ]
        replicas = [site.replicas for site in self._neighbours if own.isdisjoint(site.nodes)]
        secret_flags = [name for name in self.deployed.parsed.withheld if name.startswith("-")]
        nodes = [node.digest for node in self.reading.nodes if node not in own]
        return commands, replicas, nodes, secret_flags, self.reading.rest

    @property
    def _shared_gpus(self) -> set[str]:
        def named(*sites: Site) -> set[str]:
            return {name for site in sites if site.all_gpus for name in site.all_gpus[0].names}

        return named(self.site) & named(*self._neighbours)
