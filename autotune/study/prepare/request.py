"""What a spec asks for, checked and read as far as that goes without hardware or an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from autotune.engines import DEFAULT_ENGINE, ENGINES, engine_named, engine_of
from autotune.engines.base import Engine, Host, Invocation, Setting, number
from autotune.engines.help import Flags
from autotune.engines.space import Overrides, Space, build_space
from autotune.engines.unsupported import refuse_unsupported
from autotune.errors import InputError
from autotune.records import Knobs
from autotune.sizing.cards import Card
from autotune.sizing.checkpoint import Checkpoint
from autotune.sizing.hub import describe_draft
from autotune.sizing.model import Model
from autotune.spec.command import parse_command, unaliased
from autotune.spec.deployed.site import DEVICE_VARIABLES
from autotune.spec.space import ENV, Knob, split_engine
from autotune.spec.study import StudySpec

DEFAULT_CONTEXT = 32768
_CPU_MEMORY_FRACTION = 0.5
_CONTEXT_MARGIN = 8  # Some engines keep a few positions of the context for themselves.
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Request:
    spec: StudySpec
    # The baseline's engine comes first.
    engines: list[Engine]
    paths: dict[str, str | None]
    own: Invocation | None
    own_environment: dict[str, str]
    notes: list[str]

    @classmethod
    def of(cls, spec: StudySpec) -> "Request":
        engines = [engine_named(name) for name in spec.engine]
        own, environment, notes = None, {}, []
        if spec.baseline:
            command = parse_command(spec.baseline)
            engine = engine_of(command)
            own, engines = engine.understand(command), [engine, *(each for each in engines if each is not engine)]
            environment = {name: value for name, value in command.environment.items() if name not in DEVICE_VARIABLES}
            # A folder on a volume of the cluster is not here, so --model says where the same weights are.
            is_elsewhere = own.model and own.model.startswith("/") and not Path(own.model).exists()
            if is_elsewhere and spec.model == own.model:
                raise InputError(
                    f"The baseline serves {own.model}, which is not on this machine. "
                    "Give the same model's folder or hub id with --model."
                )
            if is_elsewhere:
                notes.append(f"{spec.model} is taken to be the baseline's {own.model}, which is not on this machine.")
            elif own.model and spec.model != own.model and Path(spec.model).resolve() != Path(own.model).resolve():
                raise InputError(
                    f"The baseline serves {own.model}, but the model is {spec.model}. Name one model in both."
                )
            notes += spec.deployed.notes if spec.deployed else []
        refuse_unsupported(spec, own.knobs if own else {})
        engines = engines or [ENGINES[DEFAULT_ENGINE]]
        paths: dict[str, str | None] = {engine.name: None for engine in engines}
        paths |= {engines[0].name: own.executable} if own else {}
        for entry in spec.engine_path:
            name, equals, path = entry.partition("=")
            if not (equals and name in paths) and len(engines) > 1:
                raise InputError(f"engine_path: say which engine {entry} is, as in {engines[0].name}={entry}.")
            paths |= {name: path} if equals and name in paths else {engines[0].name: entry}
        for knob in *spec.set, *spec.space:
            if (owner := split_engine(knob)[0]) and engine_named(owner) not in engines:
                raise InputError(f"{knob} is for an engine that is not in this study. Add it to --engine.")
        return cls(spec, engines, paths, own, environment, notes)

    @property
    def revision(self) -> str | None:
        return self.spec.revision or (self.own.revision if self.own else None)

    def as_served(self, model: Model) -> Model:
        """A flag may make an embedding model of one that writes."""
        said = next(filter(None, (engine.task(self._flags(engine)) for engine in self.engines)), model.task)
        return model if (said, model.task) == ("embed", "rerank") else replace(model, task=said)

    def adapters(self, engine: Engine | None = None) -> list[str]:
        """The LoRA adapters that an engine's launches serve; by default, those of the baseline's engine."""
        engine = engine or self.engines[0]
        return engine.adapters(self._flags(engine))

    def served_names(self) -> list[str]:
        """What the baseline's clients call the model."""
        names = self._flags(self.engines[0]).get(self.engines[0].served_name_flag) or []
        return names if isinstance(names, list) else [str(names)]

    def _flags(self, engine: Engine) -> Knobs:
        own = self.own.knobs if self.own and engine is self.engines[0] else {}
        return own | self._for(engine, self.spec.set, {})

    def stated_context(self) -> int | None:
        stated = {self.spec.context}
        for engine in self.engines:
            knobs = self._for(engine, self.spec.set, {})
            stated.add(number(knobs, engine.context_flag, 0) or None)
        if self.own and self.own.knobs.get(self.engines[0].context_flag) not in ("auto", -1):
            stated.add(number(self.own.knobs, self.engines[0].context_flag, 0) or None)
        if len(contexts := sorted(filter(None, stated))) > 1:
            raise InputError(
                f"The context length is given as both {contexts[0]} and {contexts[1]}. Both sides must serve one."
            )
        return next(iter(contexts), None)

    def context(self, model: Model, longest_request: int) -> int:
        """The context that every launch must serve. If the baseline names none, that is the model's full context."""
        most, stated = model.max_context, self.stated_context()
        if longest_request > (limit := stated or most or longest_request):
            raise InputError(
                f"The workload's longest request has {longest_request:,} tokens, and the context is {limit:,}. "
                f"Shorten it with --input-tokens and --output-tokens{', or raise the context' if stated else ''}."
            )
        usual = most if self.own and most else DEFAULT_CONTEXT
        return stated or min(max(usual, longest_request + _CONTEXT_MARGIN), most or 10**9)

    def spaces(
        self,
        model: Model,
        card: Card,
        gpus: int,
        context: int,
        versions: Mapping[str, str],
        flags: Mapping[str, Flags],
        traffic: frozenset[str] = frozenset(),
        checkpoints: tuple[Checkpoint, ...] = (),
        hosts: Mapping[str, Host] | None = None,
    ) -> list[Space]:
        """The search space of each engine in `versions`."""
        spaces, drafts = [], tuple(describe_draft(name, model) for name in self.spec.draft)
        for engine in (engine for engine in self.engines if engine.name in versions):
            own = self.own.knobs if self.own and engine is self.engines[0] else None
            if own is not None and self.stated_context():
                own = own | {engine.context_flag: context}
            pinned, added = self._for(engine, self.spec.set, flags), self._for(engine, self.spec.space, flags)
            host = engine.flags_for(model.task) if own is None else {}
            if card.is_cpu and own is None and engine.roles["memory"] not in added and engine.runs_on_cpu:
                # The default would claim nearly all the RAM, and fail because some of it is always in use.
                host |= {engine.roles["memory"]: _CPU_MEMORY_FRACTION}
            known = flags.get(engine.name)
            host = {name: value for name, value in host.items() if known is None or name in known}
            overrides = Overrides(host | pinned, added, own, context, self.spec.lossless, traffic)
            setting = Setting(
                model, card, versions[engine.name], drafts, checkpoints, host=(hosts or {}).get(engine.name, Host())
            )
            spaces.append(build_space(engine, setting, gpus, overrides, known))
        return spaces

    def _for(self, engine: Engine, entries: Mapping[str, Entry], flags: Mapping[str, Flags]) -> dict[str, Entry]:
        """This engine's pins or knobs. One that names no engine is for each that has the flag, or else for all."""
        mine = {}
        for name, entry in entries.items():
            owner, knob = split_engine(name)
            named = list(entry.settings(knob)) if isinstance(entry, Knob) else [knob]
            having = [each for each in self.engines if all(_has(each, one, flags.get(each.name)) for one in named)]
            if owner == engine.name or (not owner and (engine in having or not having)):
                mine[unaliased(knob, engine.aliases)] = entry
        return mine


def _has(engine: Engine, knob: str, flags: Flags | None) -> bool:
    """A variable is every engine's, unless its prefix is that of one."""
    if knob.startswith(ENV):
        owners = [each for each in ENGINES.values() if knob.removeprefix(ENV).startswith(each.environment_prefixes)]
        return engine in owners or not owners
    return unaliased(knob, engine.aliases).partition(".")[0] in (flags or ())
