"""One module for each engine, and the table of them."""

from autotune.engines.base import Engine
from autotune.engines.lmdeploy import LMDeploy
from autotune.engines.sglang import SGLang
from autotune.engines.vllm import Vllm
from autotune.errors import InputError, suggest
from autotune.spec.command import Command

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Vllm(), LMDeploy(), SGLang())}
DEFAULT_ENGINE = "vllm"


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"Unknown engine {name!r}. {suggest(name, ENGINES)}")
    return ENGINES[name]


def engine_of(command: Command) -> Engine:
    """The engine that a command starts."""
    for engine in ENGINES.values():
        if engine.launcher_words(command.words):
            return engine
    starts = " or ".join(f"`{' '.join([engine.name, *engine.subcommand])}`" for engine in ENGINES.values())
    raise InputError(f"`{' '.join(command.words):.100}` starts no engine that autotune knows. Begin with {starts}.")
