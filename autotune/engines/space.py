"""The configurations open to one engine in one study."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from autotune.engines.base import Engine, Setting
from autotune.engines.help import Flags, check, complaint
from autotune.errors import InputError, suggest
from autotune.records import Config, Knobs, Value
from autotune.spec.space import Knob, parse_space

_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Overrides:
    """What the user asked of one engine's knobs."""

    pinned: Knobs = field(default_factory=dict)
    added: dict[str, Knob] = field(default_factory=dict)
    # The flags of the user's own command, if this is its engine.
    own: Knobs | None = None
    context: int | None = None
    lossless: bool = False
    real_text: bool = False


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

    @cached_property
    def defaults(self) -> Knobs:
        return self.engine.defaults(self.setting)

    @cached_property
    def start(self) -> Knobs:
        """Each searched knob where the user has it today."""
        return {name: self._untouched(name) for name in self.knobs} | {
            name: value for name, value in (self.own or {}).items() if name in self.knobs
        }

    def _untouched(self, name: str) -> Value:
        switch = all(isinstance(value, bool) for value in self.knobs[name].values)
        return self.defaults.get(name, False if switch else None)

    def config(self, knobs: Knobs) -> Config:
        """A candidate with these values. A knob that would have no effect goes back to its default."""
        chosen = self.start | self.fixed | knobs
        for name, knob in self.knobs.items():
            if any(chosen.get(other, self.defaults.get(other)) != value for other, value in knob.only_with.items()):
                chosen[name] = self._untouched(name)
        return Config(self.engine.name, chosen)

    def first_configs(self) -> Iterator[Config]:
        """The user's own command; else the defaults, from the smallest tensor parallel size up."""
        if self.own is not None:
            # Whether or not it names a context, it serves the one that the candidates must.
            untouched = {name: self.defaults.get(name) for name in self.fixed}
            untouched |= {name: value for name, value in self.fixed.items() if name == self.engine.context_flag}
            yield Config(self.engine.name, untouched | self.start | self.own)
            return
        tp = self.engine.roles["tp"]
        yield self.config({})
        if tp in self.knobs:
            yield from (self.config({tp: size}) for size in self.knobs[tp].values if size != self.start[tp])

    def flags_of(self, config: Config) -> Knobs:
        """The knobs that its command must name. What the user pinned is always named, if it can be."""
        named = self.fixed.keys() | (self.own or {}).keys() | self.added
        flags = (
            self.own
            if self.own is not None and config == next(self.first_configs())
            else {
                name: value
                for name, value in config.knobs.items()
                if value is not None
                and (name in named or value != self.defaults.get(name))
                and (value is not False or self._can_negate(name))
            }
        )
        needed = self.engine.companions(config.knobs, self.setting)
        return flags | {name: value for name, value in needed.items() if name not in flags and self.has(name)}

    def has(self, name: str) -> bool:
        return self.flags is None or name in self.flags

    def _can_negate(self, name: str) -> bool:
        return self.engine.negates and self.has(f"no-{name}")


def built_in(engine: Engine) -> dict[str, Knob]:
    # A wheel holds the folder inside the package, and a checkout beside it.
    folder = next(path for base in (_PACKAGE, _PACKAGE.parent) if (path := base / "search_spaces").is_dir())
    return parse_space(folder / f"{engine.name}.yaml")


def build_space(engine: Engine, setting: Setting, gpus: int, overrides: Overrides, flags: Flags | None = None) -> Space:
    """The built-in space, cut to this hardware, model and install, under the user's pins and additions."""
    model, card = setting.model, setting.card
    facts = {
        "gpu": not card.is_cpu,
        "cpu": card.is_cpu,
        "several_gpus": gpus > 1,
        "no_nvlink": not card.has_nvlink,
        "experts": model.expert_count > 0,
        "unquantized": model.quantization is None,
        "real_text": overrides.real_text,
        "lossy_allowed": not overrides.lossless,
    }
    if flags is not None:
        for name, value in [*overrides.pinned.items(), *(overrides.own or {}).items()]:
            check(flags, engine.name, name, value)
        for name, knob in overrides.added.items():
            for value in knob.values:
                check(flags, engine.name, name, value)
    if engine.context_flag in overrides.added:
        raise InputError(f"The context length is a requirement, not a knob. Set {engine.context_flag} with --context.")
    for name in (engine.host_flag, engine.port_flag, engine.model_flag or "model", "revision", "config"):
        if name in overrides.pinned or name in overrides.added:
            raise InputError(f"autotune sets --{name} itself, so it cannot be a knob. Remove it.")

    defaults = engine.defaults(setting)
    knobs: dict[str, Knob] = {}
    for name, knob in (built_in(engine) | overrides.added).items():
        if unknown := [need for need in knob.needs if need not in facts]:
            raise InputError(f"{name} needs {unknown[0]!r}, which is not a known fact. {suggest(unknown[0], facts)}")
        if name in overrides.pinned or not all(facts[need] for need in knob.needs):
            continue
        values = knob.values
        if name not in overrides.added:
            today = (overrides.own or {}).get(name, defaults[name])
            values = _in_order([*values, *([] if today in values else [today])])
            values = [value for value in values if flags is None or not complaint(flags, name, value)]
            values = _distinct(engine, setting, gpus, name, values, today)
        if values:
            knobs[name] = knob.model_copy(update={"values": values})

    context: Knobs = {engine.context_flag: overrides.context} if overrides.context else {}
    inherited = {name: value for name, value in (overrides.own or {}).items() if name not in knobs}
    fixed = context | inherited | overrides.pinned
    return Space(engine, setting, knobs, fixed, overrides.own, flags, frozenset(overrides.added.keys() & knobs.keys()))


def _in_order(values: list[Value]) -> list[Value]:
    numbers = [value for value in values if isinstance(value, int | float)]
    return [*sorted(numbers), *(value for value in values if not isinstance(value, int | float))]


def _distinct(engine: Engine, setting: Setting, gpus: int, name: str, values: list[Value], today: Value) -> list[Value]:
    """Drops sizes beyond the GPUs at hand, and the dtypes that would change nothing or are pointless here."""
    shapes = [(value, engine.shape({name: value}, setting)) for value in values]
    if name == "dtype":
        # A GPU runs both 16-bit types at one speed, and float32 far slower. A CPU may have only float32 in hardware.
        current, offered = engine.shape({name: today}, setting).dtype, 4 if setting.card.is_cpu else 2
        return [v for v, shape in shapes if v == today or (shape.dtype != current and shape.value_bytes == offered)]
    return [value for value, shape in shapes if value == today or shape.gpus <= max(gpus, 1)]
