"""The configurations open to one engine in one study.

A *choice* is the value of a searched knob. For most knobs that is what a configuration holds. A bundle's choice is
not in the configuration: it is expanded into the ordinary knobs that it sets, and read back from them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from autotune.engines.base import Engine, Setting
from autotune.engines.help import Flags
from autotune.records import CHECKPOINT, Config, Knobs, Value
from autotune.spec.space import Knob, bundle_choice, members


@dataclass(frozen=True)
class Space:
    engine: Engine
    setting: Setting
    knobs: dict[str, Knob]
    # The knobs that every candidate has.
    fixed: Knobs = field(default_factory=dict)
    own: Knobs | None = None
    flags: Flags | None = None
    # Knobs that the user added, of which the search knows nothing beforehand.
    added: frozenset[str] = frozenset()
    # What the user asked for, or would expect, and is not searched; with the reason.
    left_out: dict[str, str] = field(default_factory=dict)

    @cached_property
    def defaults(self) -> Knobs:
        """The engine's defaults, as they are beside the flags of the first launch."""
        return self.engine.defaults_beside(self.fixed if self.own is None else self.own, self.setting)

    @property
    def notes(self) -> list[str]:
        return [
            *(f"{name} is not tried on {self.engine.name}: {reason}." for name, reason in self.left_out.items()),
            *(
                f"Your --{flag} is left off for {each.name}, whose own config says how it is quantized."
                for each in self.setting.checkpoints
                for flag in self._settled_by_checkpoint((self.own or {}) | self.fixed | {CHECKPOINT: each.name})
            ),
        ]

    @cached_property
    def bundles(self) -> dict[str, dict[Value, Knobs]]:
        """What each choice of each bundle sets. None sets nothing."""
        bundles = {name: knob.values for name, knob in self.knobs.items() if knob.bundle}
        return {name: {value: members(value) for value in [None, *values]} for name, values in bundles.items()}

    @cached_property
    def searched(self) -> dict[str, list[Value]]:
        """Each ordinary knob that varies, and its values, whether it moves alone or in a bundle."""
        found: dict[str, list[Value]] = {name: [value] for name, value in self._unbundled.items()}
        for name, knob in self.knobs.items():
            for member, values in knob.settings(name).items():
                found[member] = list({repr(value): value for value in [*found.get(member, []), *values]}.values())
        return {name: values for name, values in found.items() if name not in self.fixed or name in self.knobs}

    @cached_property
    def _unbundled(self) -> Knobs:
        """The knobs that only bundles set, as they are while none does."""
        names = (member for choices in self.bundles.values() for knobs in choices.values() for member in knobs)
        return {name: self.defaults.get(name) for name in names if name not in self.knobs}

    @cached_property
    def start(self) -> Knobs:
        """The value of each searched knob in the baseline."""
        today = {name: self._untouched(name) for name in self.knobs} | self.fixed | (self.own or {})
        return {name: self.choice(today, name) for name in self.knobs}

    def _untouched(self, name: str) -> Value:
        switch = "." not in name and all(isinstance(value, bool) for value in self.knobs[name].values)
        return self.defaults.get(name, False if switch else None)

    def choice(self, knobs: Knobs, name: str) -> Value:
        """The value of one searched knob, given a configuration's knobs."""
        return bundle_choice(self.bundles[name], knobs) if name in self.bundles else knobs.get(name)

    def choices(self, config: Config) -> Knobs:
        return {
            name: self.choice(config.knobs, name) for name in self.knobs if name in self.bundles or name in config.knobs
        }

    def config(self, knobs: Knobs) -> Config:
        """A candidate with these choices. A knob that would have no effect goes back to its default."""
        chosen = self.start | self.fixed | knobs
        for name in (self.knobs.keys() - self.added) & set(self.engine.idle(self._expanded(chosen))):
            chosen[name] = self.start[name]
        flat = self._expanded(chosen)
        for name, knob in self.knobs.items():
            if any(flat.get(other, self.defaults.get(other)) != value for other, value in knob.only_with.items()):
                chosen[name] = self._untouched(name)
                flat = self._expanded(chosen)
        return Config(self.engine.name, flat | self._settled_by_checkpoint(flat))

    def _settled_by_checkpoint(self, knobs: Knobs) -> Knobs:
        """A checkpoint says itself how it is quantized, and an engine refuses a flag that says otherwise."""
        flag, models = self.engine.roles.get("quantization", ""), (self.setting.model, self.setting.given(knobs).model)
        is_settled = knobs.get(CHECKPOINT) and knobs.get(flag) and any(model.is_quantized for model in models)
        return {flag: None} if is_settled else {}

    def _expanded(self, chosen: Knobs) -> Knobs:
        flat = {name: value for name, value in chosen.items() if name not in self.bundles}
        flat |= {name: value for name, value in self._unbundled.items() if name not in flat}
        for name, choices in self.bundles.items():
            flat |= choices[chosen[name]]
        return flat

    def changed(self, config: Config, changes: Knobs) -> Config:
        """With these choices changed. Moving one knob of a bundle ends the bundle."""
        chosen = self.choices(config)
        for name, choices in self.bundles.items():
            held = choices[chosen[name]]
            if name in changes:
                chosen |= {member: self.start[member] for member in held if member in self.knobs}
            elif any(changes.get(member, value) != value for member, value in held.items()):
                chosen[name] = None
        return self.config(chosen | changes)

    def differences(self, config: Config, choices: Knobs) -> set[str]:
        """The searched knobs in which it departs from these choices. A bundle counts once, whatever it sets."""
        mine = {name: self.choice(config.knobs, name) for name in self.knobs}
        bundled = {member for name, sets in self.bundles.items() for member in sets[mine[name]]}
        return {name for name in mine.keys() - bundled if mine[name] != choices.get(name)}

    def undone(self, config: Config, names: Iterable[str], choices: Knobs) -> Config:
        """With these knobs, and all that the bundles among them set, as in `choices`."""
        back = {name: choices.get(name) for name in names}
        for name in back.keys() & self.bundles.keys():
            held = self.bundles[name][self.choice(config.knobs, name)]
            back |= {member: choices.get(member) for member in held if member in self.knobs}
        return self.changed(config, back)

    def layouts(self) -> list[Knobs]:
        """For each checkpoint, the choices for each tensor parallel size and for data-parallel attention."""
        others = self.knobs[CHECKPOINT].values if CHECKPOINT in self.knobs else [None]
        return [layout | ({CHECKPOINT: name} if name else {}) for name in others for layout in self._parallel_layouts()]

    def _parallel_layouts(self) -> list[Knobs]:
        tp, wide = self.engine.roles["tp"], self.engine.roles.get("dp_attention", "")
        sizes: list[Knobs] = [{tp: size} for size in self.knobs[tp].values] if tp in self.knobs else [{}]
        if wide not in self.bundles:
            return sizes
        return [size | {wide: None} for size in sizes] + [{wide: value} for value in self.knobs[wide].values if value]

    def first_configs(self) -> Iterator[Config]:
        """The user's own command; else the defaults, from the smallest tensor parallel size up."""
        if self.own is not None:
            # Whether or not it names a context, it serves the one that the candidates must.
            untouched = {name: self.defaults.get(name) for name in self.fixed}
            untouched |= {name: value for name, value in self.fixed.items() if name == self.engine.context_flag}
            start = {name: value for name, value in self.start.items() if name not in self.bundles}
            yield Config(self.engine.name, self._unbundled | untouched | start | self.own)
            return
        tp = self.engine.roles["tp"]
        yield self.config({})
        if tp in self.knobs:
            yield from (self.config({tp: size}) for size in self.knobs[tp].values if size != self.start[tp])

    def flags_of(self, config: Config) -> Knobs:
        """The knobs that its launch must name. What the user pinned is always named, if it can be."""
        if self.own is not None and config == next(self.first_configs()):
            return dict(self.own)
        named = self.fixed.keys() | (self.own or {}).keys() | self.added
        defaults = self.engine.defaults_beside(config.knobs, self.setting)
        return {
            name: value
            for name, value in config.knobs.items()
            if value is not None
            and (name in named or value != defaults.get(name) or value != self.defaults.get(name))
            and (value is not False or self._can_negate(name))
        }

    def has(self, name: str) -> bool:
        return self.flags is None or name in self.flags

    def _can_negate(self, name: str) -> bool:
        return "." in name or (self.engine.negates and self.has(f"no-{name}"))
