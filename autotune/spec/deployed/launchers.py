"""How each engine is started. The adapters lie in a later layer; a test holds them and this table together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from autotune.spec.deployed.text import Word


@dataclass(frozen=True)
class Launcher:
    engine: str
    subcommand: tuple[str, ...]
    # The module of the older `python -m` way to start it.
    module: str | None
    model_flags: tuple[str, ...]
    address_flags: tuple[str, ...]
    # Flags that tell it from other programs, in an image whose name says nothing.
    signs: tuple[str, ...]


LAUNCHERS = (
    Launcher(
        "sglang",
        ("serve",),
        "sglang.launch_server",
        ("model-path", "model"),
        ("host", "port"),
        ("mem-fraction-static", "tp-size", "max-running-requests", "chunked-prefill-size"),
    ),
    Launcher(
        "vllm",
        ("serve",),
        "vllm.entrypoints.openai.api_server",
        ("model",),
        ("host", "port"),
        ("tensor-parallel-size", "max-model-len", "gpu-memory-utilization", "max-num-seqs", "enforce-eager"),
    ),
    Launcher(
        "lmdeploy",
        ("serve", "api_server"),
        None,
        (),
        ("server-name", "server-port"),
        ("cache-max-entry-count", "session-len"),
    ),
)


def launched(words: Sequence[Word]) -> tuple[Launcher, list[str], Sequence[Word]] | None:
    """The engine that these words start, the usual words for that, and its arguments."""
    values = [word.value for word in words[:12]]
    if not values:
        return None
    program, rest = PurePosixPath(values[0]), values[1:]
    if "-m" in rest[:-1] and (program.name.startswith("python") or rest[0] == "-m"):
        module, *rest = rest[rest.index("-m") + 1 :]
        if not all(re.match(r"-|\w+$", option) for option in values[1 : values.index("-m")]):
            return None
        for each in LAUNCHERS:
            if module == each.module:
                python = "python3" if words[0].unknown else values[0]
                return each, [python, "-m", module], words[len(values) - len(rest) :]
        program = program.parent / module.partition(".")[0]
    for each in LAUNCHERS:
        if each.engine in program.name.lower() and tuple(rest[: len(each.subcommand)]) == each.subcommand:
            executable = (
                each.engine if words[0].unknown else values[0] if len(rest) == len(values) - 1 else str(program)
            )
            return each, [executable, *each.subcommand], words[len(values) - len(rest) + len(each.subcommand) :]
    return None


def mentions_engine(text: str) -> bool:
    return any(each.engine in text.lower() for each in LAUNCHERS) or "--model" in text


def entrypoint(image: str, arguments: Sequence[Word]) -> tuple[list[Word], bool]:
    """The words that an image must put before these arguments if it is an engine's, and whether that is likely."""
    values = [word.value for word in arguments] or [""]
    flags = {value.partition("=")[0].lstrip("-").replace("_", "-") for value in values if value.startswith("-")}
    named = [each for each in LAUNCHERS if each.engine in image.lower()]
    signed = [each for each in LAUNCHERS if flags & set(each.signs)]
    launcher = next(iter([*named, *signed, *(each for each in LAUNCHERS if flags & set(each.model_flags[:1]))]), None)
    if launcher is None:
        return [], False
    if tuple(values[: len(launcher.subcommand)]) == launcher.subcommand:
        return [Word.plain(launcher.engine)], True
    is_script = values[0].endswith((".sh", ".py")) or "/bin/" in values[0]
    is_model = ("/" in values[0] and not is_script) or (values[0] and (arguments[0].unknown or is_makers(image)))
    if not (is_model or values[0].startswith("-")):
        return [], False
    names_model = not values[0].startswith("-") or flags & {*launcher.model_flags, "config"}
    start = [Word.plain(word) for word in (launcher.engine, *launcher.subcommand)]
    return start, bool(signed or is_makers(image) or (named and names_model))


def is_makers(image: str) -> bool:
    """vLLM's images start it themselves. Those of the other engines start a shell."""
    return "vllm-openai" in image
