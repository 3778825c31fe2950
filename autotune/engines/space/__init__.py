"""One engine's knobs in one study: how they are chosen, and the configurations that they make."""

from autotune.engines.space.build import Overrides, build_space, built_in
from autotune.engines.space.configs import Space

__all__ = ["Overrides", "Space", "build_space", "built_in"]
