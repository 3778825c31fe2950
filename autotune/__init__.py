"""Find the best way to launch an LLM serving engine: a `StudySpec` in, a `Result` out."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["AutotuneError", "InputError", "Result", "StudySpec", "load", "run"]

if TYPE_CHECKING:
    from autotune.errors import AutotuneError, InputError
    from autotune.jobs.run import run
    from autotune.spec.study import StudySpec
    from autotune.store.result import Result, load

_HOMES = {
    "AutotuneError": "errors",
    "InputError": "errors",
    "Result": "store.result",
    "StudySpec": "spec.study",
    "load": "store.result",
    "run": "jobs.run",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `autotune --help` pays for none of it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    return getattr(import_module(f"autotune.{_HOMES[name]}"), name)
