"""All that is known about the configurations before they are launched."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autotune.capacity.requests import Requests
from autotune.capacity.steps import StepPrior
from autotune.engines.base import Setting, number
from autotune.engines.fit import Fit, assess
from autotune.engines.help import Flags, complaint
from autotune.engines.space import Space
from autotune.measure.requests.workload import Workload
from autotune.records import CHECKPOINT, IMAGE, Config, Knobs, Percentiles, Probe, Startup, Value
from autotune.search.model import priors
from autotune.sizing.memory import Shape, sequence_gib
from autotune.sizing.roofline import Curve, Floats, Lengths, load_curve
from autotune.spec.limits import Limit, Statistic

# The longest that a stream interval of the search's choosing may keep a reader waiting between two chunks.
MAX_GAP_MS = 250
_FLAT_NOTE = (
    "autotune cannot estimate the speed of a model that embeds or reranks, "
    "so the search starts from a flat prior: it has no favourite, and tries each setting."
)
_IMAGES_NOTE = (
    "Estimates of speed leave out the image encoder, and guess the tokens of an image. So they are rough, "
    "and the search starts from a flat prior for the encoder's settings: it tries each."
)


@dataclass(frozen=True)
class Dimension:
    engine: str
    knob: str
    values: list[Value]
    # How far it may move the capacity beyond what the simulation says of it.
    prior_scale: float
    # The values that get a launch whatever is expected of them.
    required: Sequence[Value] = ()

    @property
    def is_opaque(self) -> bool:
        """Whether the simulation knows nothing of what the knob does."""
        return bool(self.required)


@dataclass(frozen=True, eq=False)
class Candidate:
    config: Config
    key: str
    fit: Fit
    replicas: int
    # Its value's place in each dimension; one past the end where it has none.
    codes: NDArray[np.intp]
    ruled_out: str | None
    setting: Setting
    lengths: Lengths
    kv_cache_gib: float

    @property
    def gpus(self) -> int:
        return self.fit.shape.gpus

    @cached_property
    def steps(self) -> StepPrior:
        return StepPrior.of(self.setting.model, self.setting.card, self.fit.shape, self.lengths, self.kv_cache_gib)

    def roofline(self, users: Floats) -> Curve:
        model, shape = self.setting.model, self.fit.shape
        kv_cache_gib = max(self.kv_cache_gib, sequence_gib(model, shape, shape.context))
        return load_curve(model, self.setting.card, shape, self.lengths, kv_cache_gib, users, trough=0)

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """Candidates that agree on this give the same outputs, but for the order of their sums."""
        knobs, shape = self.config.knobs, self.fit.shape
        weights = self.config.checkpoint, knobs.get("quantization")
        return self.config.engine, self.config.image, knobs.get("backend"), *weights, shape.dtype, shape.kv_dtype


def is_lossy(shape: Shape, baseline: Shape) -> bool:
    """Whether it keeps fewer bits of anything than the baseline does."""
    narrower = shape.value_bytes < baseline.value_bytes or shape.kv_bytes < min(baseline.kv_bytes, shape.value_bytes)
    return narrower or (shape.weight_bits or math.inf) < (baseline.weight_bits or math.inf)


class Domain:
    def __init__(
        self,
        spaces: list[Space],
        lengths: Lengths,
        nodes: Sequence[int],
        image_flags: Mapping[str, Flags] | None = None,
        workload: Workload | None = None,
    ) -> None:
        """`nodes` has the GPUs of each machine, and 0 for one that serves from its CPU.

        `image_flags` has the flags of each image that competes with its engine's first.

        Without a `workload`, every request has the mean `lengths`.
        """
        self.spaces = {space.engine.name: space for space in spaces}
        self.lengths, self.workload, self._image_flags = lengths, workload, image_flags or {}
        self.nodes = [max(gpus, 1) for gpus in nodes]
        # It goes up whenever a launch has corrected what is known of the candidates.
        self.revision = 0
        self._candidates: dict[str, Candidate] = {}
        self._errors: dict[tuple[str, int], list[float]] = {}
        self._corrections: dict[tuple[str, int], float] = {}
        self._acceptances: dict[object, float] = {}
        self.dimensions = [Dimension("", "engine", list(self.spaces), priors.ENGINE_SCALE)] + [
            Dimension(space.engine.name, name, knob.values, _prior_scale(space, name), _required(space, name))
            for space in spaces
            for name, knob in space.knobs.items()
        ]

    @property
    def is_flat(self) -> bool:
        """Whether nothing is known beforehand of what its knobs do."""
        return any(map(_is_flat, self.spaces.values()))

    @property
    def notes(self) -> list[str]:
        return [_FLAT_NOTE] if self.is_flat else [_IMAGES_NOTE] if self.lengths.has_images else []

    def traffic(self, replicas: int) -> tuple[Requests, Floats | None]:
        """The requests as one of so many replicas gets them, and the gaps between them if they have times."""
        if self.workload is None:
            return Requests.like(self.lengths), None
        return self.workload.for_probe(0, replicas).requests, self.workload.recorded_gaps

    def unloaded(self, candidate: Candidate) -> Probe:
        """The roofline's idea of it at one user, from which limits can be derived until it has been measured."""
        curve, outputs = candidate.roofline(np.ones(1)), self.lengths.output_tokens
        ttft = Percentiles(float(curve.ttft_ms[0]))
        if self.is_flat:
            return Probe(1, e2e_ms=ttft, inputs_per_s=float(curve.output_tok_per_s[0]))
        return Probe(1, ttft_ms=ttft, tpot_ms=Percentiles(float(curve.tpot_ms[0]) if outputs > 1 else None))

    def candidate(self, config: Config) -> Candidate:
        key = config.key
        if key not in self._candidates:
            space, setting = self.spaces[config.engine], self.setting_of(config)
            tp = space.engine.shape(config.knobs, space.setting).tp
            correction = self._corrections.get((config.engine, tp), self._corrections.get((config.engine, 0), 0))
            fit = assess(space.engine, config.knobs, space.setting, max(self.nodes), correction)
            if (acceptance := self._acceptances.get(_drafter(config, fit.shape))) is not None:
                fit = replace(fit, shape=replace(fit.shape, acceptance=acceptance))
            kv_cache_gib = fit.memory.kv_cache_gib
            if not (setting.card.known and setting.model.known) and (config.engine, 0) not in self._corrections:
                # A guess must err towards room: a probe would show it wrong, whereas a launch never made shows nothing.
                kv_cache_gib = max(kv_cache_gib, priors.GUESSED_CACHE * setting.card.memory_gib)
            choices = config.knobs | space.choices(config)
            codes = np.array([_code(dimension, config.engine, choices) for dimension in self.dimensions])
            replicas = max(sum(gpus // fit.shape.gpus for gpus in self.nodes), 1)
            ruled_out = fit.ruled_out or self._unknown_to_its_image(config)
            new = Candidate(config, key, fit, replicas, codes, ruled_out, setting, self.lengths, kv_cache_gib)
            self._candidates[key] = new
        return self._candidates[key]

    def as_started(self, config: Config, startup: Startup | None) -> Candidate:
        """With the KV cache that its engine really has."""
        logged = self.logged_kv_cache_gib(config, startup) if startup else None
        return replace(self.candidate(config), kv_cache_gib=logged) if logged else self.candidate(config)

    def _revise(self) -> None:
        self._candidates.clear()
        self.revision += 1

    def _unknown_to_its_image(self, config: Config) -> str | None:
        """The space was cut to the flags of the first image."""
        if (flags := self._image_flags.get(config.image or "")) is None:
            return None
        named = self.spaces[config.engine].flags_of(config)
        problems = (complaint(flags, name, value) for name, value in named.items() if name not in (CHECKPOINT, IMAGE))
        return next((f"{config.image} {problem}" for problem in problems if problem), None)

    def is_lossy(self, candidate: Candidate) -> bool:
        """Against the first engine's start, so that a lossy champion does not become the standard."""
        config = candidate.config
        is_quantized = config.checkpoint is not None and self.setting_of(config).model.is_quantized
        return is_quantized or is_lossy(candidate.fit.shape, self._first_shape)

    def setting_of(self, config: Config) -> Setting:
        return self.spaces[config.engine].setting.given(config.knobs)

    @cached_property
    def _first_shape(self) -> Shape:
        return self.candidate(next(next(iter(self.spaces.values())).first_configs())).fit.shape

    def logged_kv_cache_gib(self, config: Config, startup: Startup) -> float | None:
        if startup.kv_cache_gib is not None or not startup.kv_cache_tokens:
            return startup.kv_cache_gib
        model, shape = self.setting_of(config).model, self.candidate(config).fit.shape
        return startup.kv_cache_tokens * sequence_gib(model, shape, shape.context) / shape.context

    def correct(self, config: Config, startup: Startup) -> None:
        """Move the memory estimates by the median error so far, of this parallel size or else of this engine."""
        space = self.spaces[config.engine]
        if (logged := self.logged_kv_cache_gib(config, startup)) is None:
            return
        error = logged - space.engine.memory(config.knobs, self.setting_of(config)).kv_cache_gib
        for group in (config.engine, self.candidate(config).fit.shape.tp), (config.engine, 0):
            self._errors.setdefault(group, []).append(error)
            median = statistics.median(self._errors[group])
            if abs(median - self._corrections.get(group, math.inf)) > priors.CORRECTION_STEP_GIB:
                self._corrections[group] = median
                self._revise()

    def learn_acceptance(self, launches: Iterable[tuple[Config, Sequence[Probe]]]) -> None:
        """What a drafter's probes measured stands for all its candidates, at any number of draft tokens."""
        seen: dict[object, list[float]] = {}
        for config, probes in launches:
            shape = self.candidate(config).fit.shape
            for tokens in filter(None, (probe.telemetry.tokens_per_step for probe in probes)):
                if shape.speculation:
                    seen.setdefault(_drafter(config, shape), []).append(shape.speculation.acceptance(tokens))
        learned = {drafter: round(statistics.median(values), 2) for drafter, values in seen.items()}
        if learned != self._acceptances:
            self._acceptances = learned
            self._revise()

    def own_limits(self, candidate: Candidate) -> list[Limit]:
        """Where the search, and not the user, chose to stream tokens in bursts, they must not keep readers waiting."""
        space, interval = self.spaces[candidate.config.engine], candidate.fit.shape.stream_interval
        knob = space.engine.roles.get("stream_interval", "")
        is_ours = knob in space.knobs and knob not in space.added and interval > number(space.start, knob, 1)
        return [Limit(Statistic("tpot", 95), MAX_GAP_MS / interval)] if is_ours else []

    @property
    def size(self) -> int:
        sizes = (math.prod(len(knob.values) for knob in space.knobs.values()) for space in self.spaces.values())
        return sum(sizes)

    def everything(self) -> Iterator[Config]:
        for space in self.spaces.values():
            for values in itertools.product(*(knob.values for knob in space.knobs.values())):
                yield space.config(dict(zip(space.knobs, values, strict=True)))

    def layouts(self) -> Iterator[Config]:
        """Each engine's start in each parallel layout. A knob whose start is not on offer has its first value."""
        for space in self.spaces.values():
            first = {name: knob.values[0] for name, knob in space.knobs.items() if space.start[name] not in knob.values}
            yield from (space.config(first | layout) for layout in space.layouts())

    def nearby(self) -> Iterator[Candidate]:
        """Each layout as it is, and with any one knob moved."""
        for layout in self.layouts():
            yield self.candidate(layout)
            for name, knob in self.spaces[layout.engine].knobs.items():
                yield from (self.candidate(self.changed(layout, {name: value})) for value in knob.values)

    def first_configs(self, engine: str) -> list[Config]:
        """An engine's baseline, and the larger ones to fall back on if it has too little memory."""
        space = self.spaces[engine]
        candidates = map(self.candidate, space.first_configs())
        possible = [each for each in candidates if space.own is not None or not each.ruled_out]
        return [each.config for each in sorted(possible, key=lambda each: (each.fit.spare_gib < 0, each.gpus))]

    def changed(self, config: Config, changes: dict[str, Value]) -> Config:
        return self.spaces[config.engine].changed(config, changes)

    def at_random(self, rng: np.random.Generator) -> Config:
        space = list(self.spaces.values())[rng.integers(len(self.spaces))]
        return space.config({name: knob.values[rng.integers(len(knob.values))] for name, knob in space.knobs.items()})

    def changes(self, config: Config) -> int:
        """How many knobs it moves from where the user has them."""
        space = self.spaces[config.engine]
        return len(space.differences(config, space.start))

    def opaque_choices(self, candidate: Candidate) -> list[int]:
        return [int(code) for each, code in zip(self.dimensions, candidate.codes, strict=True) if each.is_opaque]

    def compile_key(self, config: Config) -> str:
        compiled = self.spaces[config.engine].engine.compiled_knobs
        return repr([config.engine, config.checkpoint, config.image, *map(config.knobs.get, compiled)])


def _drafter(config: Config, shape: Shape) -> object:
    """By identity, since two heads of the same size are equal as models."""
    return shape.speculation and (config.engine, shape.speculation.method, id(shape.speculation.drafter))


def _is_flat(space: Space) -> bool:
    return space.setting.model.task != "generate"


def _role(space: Space, knob: str) -> str:
    """A lever whose values the user chose counts as a knob of the user's own."""
    role = next((role for role, name in space.engine.roles.items() if name == knob), "")
    return "" if knob in space.added and role in priors.LEVER_SCALES else role


def _required(space: Space, knob: str) -> list[Value]:
    """One value of a knob that the simulation does not know may double the speed. Of numbers, the extremes tell."""
    role, values = _role(space, knob), space.knobs[knob].values
    if (knob in space.added and not role) or (knob == "dtype" and space.setting.card.is_cpu):
        between = sorted(value for value in values if isinstance(value, int | float))[1:-1]
        return [value for value in values if value not in between]
    is_unmodelled = {"conversations", "images"} & {*space.knobs[knob].needs} or _is_flat(space)
    has_default = knob not in space.added and knob != "dtype" and role != "tp"
    return [value for value in values if value != space.start[knob]][-1:] if is_unmodelled and has_default else []


def _prior_scale(space: Space, knob: str) -> float:
    role, card = _role(space, knob), space.setting.card
    prior_scale = (priors.KNOB_SCALES | priors.LEVER_SCALES).get(role, priors.OPAQUE_KNOB_SCALE)
    if _is_flat(space):
        prior_scale = priors.OPAQUE_KNOB_SCALE
    prior_scale *= 1 if card.known else priors.UNKNOWN_CARD_FACTOR
    if knob == "dtype":
        prior_scale = priors.CPU_DTYPE_SCALE if card.is_cpu else 0
    if role == "tp" and (space.setting.model.expert_count or not card.has_nvlink):
        prior_scale *= priors.UNEVEN_SCALING_FACTOR
    return max(prior_scale, priors.LEAST_KNOB_SCALE) if knob in space.added else prior_scale


def _code(dimension: Dimension, engine: str, choices: Knobs) -> int:
    value = choices.get(dimension.knob) if dimension.engine else engine
    mine = dimension.engine in ("", engine) and value in dimension.values
    return dimension.values.index(value) if mine else len(dimension.values)
