"""What the doctor knows of a deployment, and the estimates that follow from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from autotune.engines.base import Engine, Setting
from autotune.engines.fit import Fit, assess
from autotune.records import Knobs
from autotune.sizing.memory import Shape
from autotune.sizing.roofline import Curve, Lengths, load_curve, max_decode_tok_per_s
from autotune.spec.presets import PRESETS


@dataclass(frozen=True)
class Case:
    engine: Engine
    # Only the knobs that were named.
    knobs: Knobs
    setting: Setting
    gpus: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    concurrency: int | None = None
    # False where the version is only the adapter's own.
    version_known: bool = False
    # Knobs that were not named, but follow from the rest.
    assumed: Knobs = field(default_factory=dict)

    @property
    def sized(self) -> bool:
        """Whether estimates of memory and speed mean anything."""
        return self.setting.model.known and self.setting.card.known

    @cached_property
    def shape(self) -> Shape:
        return self.engine.shape(self.assumed | self.knobs, self.setting)

    @cached_property
    def fit(self) -> Fit:
        return assess(self.engine, self.assumed | self.knobs, self.setting, self.gpus or self.shape.gpus)

    @property
    def lengths(self) -> Lengths:
        usual = PRESETS["chat"]
        return Lengths(self.input_tokens or usual.input_tokens, self.output_tokens or usual.output_tokens)

    @property
    def ceiling_tok_per_s(self) -> float:
        return max_decode_tok_per_s(self.setting.model, self.setting.card, self.shape)

    @property
    def expected_tok_per_s(self) -> float:
        """What each stream should get from a sound machine."""
        return float(1e3 / self.curve().tpot_ms[0])

    def curve(self) -> Curve:
        users = np.array([float(self.concurrency or 1)])
        model, card = self.setting.model, self.setting.card
        return load_curve(model, card, self.shape, self.lengths, self.fit.memory.kv_cache_gib, users)

    def names(self, role: str) -> bool:
        return self.engine.roles.get(role) in self.knobs

    def flag(self, role: str) -> str:
        return f"--{self.engine.roles[role]}"

    def changed(self, role: str, value: int) -> "Case":
        return replace(self, knobs=self.knobs | {self.engine.roles[role]: value})

    def without(self, *names: str) -> "Case":
        return replace(self, knobs={name: value for name, value in self.knobs.items() if name not in names})

    def eager_knobs(self) -> list[str]:
        """The knobs that turn CUDA graphs off, whatever this engine and release call them."""
        if self.shape.graph_batch:
            return []
        alone = {name: self.engine.shape({name: value}, self.setting) for name, value in self.knobs.items()}
        return [name for name, shape in alone.items() if not shape.graph_batch] or [self.engine.roles["eager"]]

    def other_mode(self) -> "Case | None":
        """The same with CUDA graphs if it is eager, and eager if not. None if the engine has no such choice."""
        if not self.shape.graph_batch:
            return self.without(*self.eager_knobs())
        choices = (replace(self, knobs=self.knobs | {self.engine.roles["eager"]: on}) for on in (True, "disabled"))
        return next((case for case in choices if not case.shape.graph_batch), None)

    def tp_sizes(self) -> list[int]:
        """The tensor parallel sizes at which it may fit on these GPUs, smallest first."""
        most = (self.gpus or self.shape.gpus) // (self.shape.pp * self.shape.dp)
        sizes = {self.shape.tp, *(2**power for power in range(most.bit_length()))}
        return [size for size in sorted(sizes) if self.changed("tp", size).fit.ruled_out is None]
