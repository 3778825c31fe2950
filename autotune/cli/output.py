"""Results go to stdout."""

import sys
from pathlib import Path
from typing import Any

import msgspec

from autotune.errors import AutotuneError


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value, enc_hook=_plain), indent=2).decode())


def print_parts(*parts: object) -> None:
    """Lines of text are left for the terminal to wrap, so that a command can be copied."""
    from rich.console import Console
    from rich.text import Text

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
