"""Builds a study's space: the engine's own, cut to the hardware, model and install, and to what the user asked."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from autotune.engines.base import Engine, Setting
from autotune.engines.help import Flags, check, complaint
from autotune.engines.offers import lacks_kernels
from autotune.engines.space.configs import Space
from autotune.errors import InputError, suggest
from autotune.records import CHECKPOINT, Knobs, Value
from autotune.spec.command import fields_merged, unaliased
from autotune.spec.space import ENV, Knob, knob_value, members, parse_space

TRAFFIC_FACTS = ("real_text", "conversations", "images")
_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Overrides:
    """What the user asked of one engine's knobs."""

    pinned: Knobs = field(default_factory=dict)
    added: dict[str, Knob] = field(default_factory=dict)
    # The flags of the user's own command, if this is its engine.
    own: Knobs | None = None
    context: int | None = None
    lossless: bool = False
    # Those of TRAFFIC_FACTS that hold.
    traffic: frozenset[str] = frozenset()


def built_in(engine: Engine, variant: str = "") -> dict[str, Knob]:
    # A wheel holds the folder inside the package, and a checkout beside it.
    folder = next(path for base in (_PACKAGE, _PACKAGE.parent) if (path := base / "search_spaces").is_dir())
    return parse_space(folder / f"{engine.name}{variant}.yaml")


def _ours(engine: Engine, setting: Setting) -> dict[str, Knob]:
    if setting.model.task == "generate":
        return built_in(engine) | engine.offers(setting)
    return built_in(engine, "-pooling") if engine.pools else {}


def build_space(engine: Engine, setting: Setting, gpus: int, overrides: Overrides, flags: Flags | None = None) -> Space:
    added = {name: _spelled_out(knob, engine) for name, knob in overrides.added.items()}
    builder = _Builder(engine, setting, max(gpus, 1), replace(overrides, added=added), flags)
    builder.check()
    knobs: dict[str, Knob] = {}
    left_out: dict[str, str] = {}
    for name, knob in (_ours(engine, setting) | added).items():
        reason = builder.why_not(name, knob)
        if not reason and (values := builder.values(name, knob)):
            knobs[name] = knob.model_copy(update={"values": values})
        elif name in added:
            left_out[name] = reason or "each of its values goes against --set"

    if setting.checkpoints:
        knobs[CHECKPOINT] = added[CHECKPOINT] = Knob(values=[None, *(each.name for each in setting.checkpoints)])

    # Of the user's own flags, a bundle takes over those that it sets differently in different choices.
    varied = {member for name, knob in knobs.items() for member in knob.settings(name)}
    context: Knobs = {engine.context_flag: overrides.context} if overrides.context else {}
    inherited = {name: value for name, value in (overrides.own or {}).items() if name not in varied}
    fixed = context | inherited | overrides.pinned
    space = Space(engine, setting, knobs, fixed, overrides.own, flags, frozenset(added.keys() & knobs.keys()))
    return replace(space, left_out=left_out | _never_in_effect(space) | _unused_drafters(space, overrides))


@dataclass(frozen=True)
class _Builder:
    engine: Engine
    setting: Setting
    gpus: int
    asked: Overrides
    flags: Flags | None

    def check(self) -> None:
        """Refuses what the user may not set, or the engine would not take."""
        engine, asked = self.engine, self.asked
        searched = [knob.sets(name, value) for name, knob in asked.added.items() for value in knob.values]
        if any(engine.context_flag in knobs for knobs in searched):
            raise InputError(
                f"The context length is a requirement, not a knob. Set {engine.context_flag} with --context."
            )
        if CHECKPOINT in asked.pinned | asked.added or any(CHECKPOINT in knobs for knobs in searched):
            raise InputError(f"{CHECKPOINT} is no flag of {engine.name}. Name other checkpoints with --checkpoint.")
        ours = (engine.host_flag, engine.port_flag, engine.model_flag or "model", "revision", "config")
        for knobs in asked.pinned, *searched:
            fields_merged((asked.own or {}) | asked.pinned | knobs)
            for name in knobs.keys() & {*ours, f"{ENV}CUDA_VISIBLE_DEVICES"}:
                shown = name.removeprefix(ENV) if name.startswith(ENV) else f"--{name}"
                raise InputError(f"autotune sets {shown} itself, so it cannot be a knob. Remove it.")
        if self.flags is not None:
            for knobs in asked.pinned, asked.own or {}, *searched:
                for name, value in knobs.items():
                    check(self.flags, engine.name, name, value)
        for name, knob in asked.added.items():
            if knob.bundle and name in {*engine.defaults(self.setting), *(self.flags or ()), *knob.settings(name)}:
                raise InputError(f"{name} is a flag of {engine.name}, so it cannot name a bundle. Choose another name.")

    def why_not(self, name: str, knob: Knob) -> str | None:
        """Why this knob is not searched at all."""
        model, card, asked = self.setting.model, self.setting.card, self.asked
        facts = {
            "gpu": not card.is_cpu,
            "cpu": card.is_cpu,
            "several_gpus": self.gpus > 1,
            "no_nvlink": not card.has_nvlink,
            "experts": model.expert_count > 0,
            "latent_attention": model.latent_attention,
            "unquantized": model.quantization is None,
            **{fact: fact in asked.traffic for fact in TRAFFIC_FACTS},
            "lossy_allowed": not asked.lossless,
        }
        if unknown := [need for need in knob.needs if need not in facts]:
            raise InputError(f"{name} needs {unknown[0]!r}, which is not a known fact. {suggest(unknown[0], facts)}")
        if name in asked.pinned:
            return "--set pins it"
        if unmet := [need for need in knob.needs if not facts[need]]:
            return f"it needs {' and '.join(unmet)}, which this study lacks"
        # A bundle takes the user's own flags as one more choice. A single knob cannot.
        theirs = [*asked.pinned, *(() if knob.bundle else asked.own or ())]
        if name in asked.added:
            overlaps = knob.overlaps
        else:
            theirs += [member for other, each in asked.added.items() for member in each.settings(other)]
            overlaps = [*knob.overlaps, f"{name}.*", name.partition(".")[0]]
        rival = next((other for other in theirs if other != name and _matches(other, overlaps)), None)
        return rival and f"{rival} sets the same thing"

    def values(self, name: str, knob: Knob) -> list[Value]:
        """The values to search: the user's as given; or ours that fit, with the engine's default and the baseline's."""
        if knob.bundle:
            return self._bundle_values(name, knob)
        if name in self.asked.added:
            return knob.values
        first = self.asked.pinned if self.asked.own is None else self.asked.own
        context: Knobs = {self.engine.context_flag: self.asked.context} if self.asked.own is None else {}
        default = self.engine.defaults_beside(context | first, self.setting).get(name)
        today = (self.asked.own or {}).get(name, default)
        values = _in_order(list({repr(value): value for value in [*knob.values, default, today]}.values()))
        if name == "dtype":
            values = self._dtypes(values, today)
        values = [
            value for value in values if self._takes({name: value}) and (value == today or self._fits({name: value}))
        ]
        return values if len(values) > 1 or any(value in knob.values for value in values) else []

    def _bundle_values(self, name: str, knob: Knob) -> list[Value]:
        asked = self.asked
        allowed = {member: [value] for member, value in asked.pinned.items()}
        ways = [members(value) for value in knob.values if value is not None]
        if name not in asked.added:
            allowed = {other: each.values for other, each in asked.added.items()} | allowed
            ways = [way for way in ways if self._takes(way) and self._fits(way)]
        ways = [way for way in ways if all(value in allowed.get(member, [value]) for member, value in way.items())]
        if not ways:
            return []
        own, alone = asked.own or {}, _ours(self.engine, self.setting) | asked.added
        today = {
            member: value
            for member, value in own.items()
            if member not in alone and (any(member in way for way in ways) or _matches(member, knob.overlaps))
        }
        running = self.engine.defaults(self.setting) | own
        if today and not any(today.items() <= way.items() <= running.items() for way in ways):
            ways.append(today)
        return [None, *map(knob_value, ways)]

    def _takes(self, knobs: Knobs) -> bool:
        return self.flags is None or not any(complaint(self.flags, name, value) for name, value in knobs.items())

    def _fits(self, knobs: Knobs) -> bool:
        """Whether there are GPUs enough for it, and the install has its kernels."""
        shape, missing = self.engine.shape(knobs, self.setting), self.setting.host.missing
        is_lacking = any(lacks_kernels(value, missing) for name, value in knobs.items() if name.endswith("-backend"))
        return max(shape.gpus, shape.dcp) <= self.gpus and not is_lacking

    def _dtypes(self, values: list[Value], today: Value) -> list[Value]:
        """A GPU runs both 16-bit types at one speed, and float32 far slower. A CPU may have only float32."""
        shapes = {value: self.engine.shape({"dtype": value}, self.setting) for value in map(str, values)}
        current, offered = shapes[str(today)].dtype, 4 if self.setting.card.is_cpu else 2
        return [
            v for v, shape in shapes.items() if v == today or (shape.dtype != current and shape.value_bytes == offered)
        ]


def _spelled_out(knob: Knob, engine: Engine) -> Knob:
    """The knob, with each short flag that it mentions replaced by the long one."""

    def long(knobs: Knobs) -> Knobs:
        return {unaliased(name, engine.aliases): value for name, value in knobs.items()}

    values = [value and knob_value(long(members(value))) for value in knob.values] if knob.bundle else knob.values
    return knob.model_copy(update={"values": values, "only_with": long(knob.only_with)})


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _in_order(values: list[Value]) -> list[Value]:
    numbers = [value for value in values if isinstance(value, int | float)]
    return [*sorted(numbers), *(value for value in values if not isinstance(value, int | float))]


def _never_in_effect(space: Space) -> dict[str, str]:
    given = space.defaults | space.fixed
    return {
        name: f"it takes effect only with {other}={value}, which no candidate has"
        for name in sorted(space.added)
        for other, value in space.knobs[name].only_with.items()
        if value not in space.searched.get(other, [given.get(other)])
    }


def _unused_drafters(space: Space, asked: Overrides) -> dict[str, str]:
    engine, setting = space.engine, space.setting
    name = engine.roles.get("speculation", "")
    choices = [space.knobs[name].sets(name, value) for value in space.knobs[name].values] if name in space.knobs else []
    shapes = [engine.shape(space.fixed | knobs, setting) for knobs in [{}, *choices]]
    used = [shape.speculation.drafter for shape in shapes if shape.speculation]
    reason = f"{engine.name} {setting.version} cannot run it with this model"
    if "real_text" not in asked.traffic:
        reason = "speculation cannot be judged on random tokens"
    elif name in asked.added or any(each.startswith("spec") for each in [*space.fixed, *asked.added]):
        reason = "your own flags settle speculation"
    unused = {f"--draft {each.name}": reason for each in setting.drafts if not any(each.model is one for one in used)}
    return unused | (
        {"MTP": "the checkpoint lacks the heads that its config announces"} if setting.model.lacks_mtp else {}
    )
