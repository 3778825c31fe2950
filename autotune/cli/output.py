"""Results go to stdout, and logs to stderr."""

import sys
import time
from collections.abc import MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console, RenderableType
from rich.text import Text

from autotune.errors import AutotuneError
from autotune.secrets import redact


def set_up_logging() -> None:
    import structlog

    line = partial(_log_line, sys.stderr.isatty())
    # Looked up for each line, since the live view swaps stderr while it shows.
    structlog.configure(processors=[line], logger_factory=lambda: structlog.PrintLogger(sys.stderr))


def _log_line(on_screen: bool, _: object, level: str, event: MutableMapping[str, Any]) -> str:
    """One line of plain text. A log file gets the date too."""
    text = str(event.pop("event"))
    if details := "; ".join(f"{key.replace('_', ' ')} {value}" for key, value in event.items() if value is not None):
        text = f"{text}: {details}"
    when = time.strftime("%H:%M:%S") if on_screen else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    label = "" if level == "info" else f"\x1b[33m{level}:\x1b[0m " if on_screen else f"{level}: "
    return f"{when} {label}{' '.join(redact(text).splitlines())}"


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value, enc_hook=_plain), indent=2).decode())


def show(*parts: RenderableType) -> None:
    """Lines of text are left for the terminal to wrap, so that a command can be copied."""
    console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 160)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str | Text))


def write(text: str, output: Path | None) -> None:
    if output is None or str(output) == "-":
        sys.stdout.write(text)
        return
    from autotune.store.folder import write_atomically

    try:
        if output.exists() and not output.is_file():  # A pipe or a device must not be replaced.
            output.write_text(text, encoding="utf-8")
        else:
            write_atomically(output.resolve(), text)
    except OSError as error:
        raise AutotuneError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    print(output)


def _plain(value: Any) -> object:
    """Pydantic models and NumPy numbers."""
    return value.model_dump() if hasattr(value, "model_dump") else value.item()
