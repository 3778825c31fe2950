"""Logs go to stderr, one plain line each, and never fall silent for long."""

import sys
import textwrap
import threading
import time
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

from autotune.secrets import redact

SILENCE_S = 25
_QUOTED_CHARS = 140
_BEFORE_ANY_LINE = "the command began. Reading a large file, pulling an image or asking an engine can take minutes."
# When the last line was logged, and what it said.
_last = time.monotonic(), ""


def set_up_logging() -> None:
    import structlog

    # Looked up for each line, since the live view swaps stderr while it shows.
    structlog.configure(processors=[_rendered], logger_factory=lambda: structlog.PrintLogger(sys.stderr))


def keep_talking() -> None:
    """From a thread of its own, so that no download, pull or start can keep it from saying that work goes on."""

    def talk() -> None:
        while True:
            time.sleep(max(SILENCE_S - (time.monotonic() - _last[0]) % SILENCE_S, 0))
            if (line := silence_line(time.monotonic())) and sys.stderr is sys.__stderr__:  # Else the live view is on.
                with suppress(OSError):
                    print(line, file=sys.stderr, flush=True)

    threading.Thread(target=talk, daemon=True).start()


def silence_line(now: float) -> str | None:
    when, text = _last
    if now - when < SILENCE_S:
        return None
    since = f'"{textwrap.shorten(text, _QUOTED_CHARS, placeholder=" ...")}"' if text else _BEFORE_ANY_LINE
    return _stamped("info", f"Still working, {now - when:.0f}s after {since}")


def _rendered(_: object, level: str, event: MutableMapping[str, Any]) -> str:
    global _last
    text = str(event.pop("event"))
    if details := "; ".join(f"{key.replace('_', ' ')} {value}" for key, value in event.items() if value is not None):
        text = f"{text}: {details}"
    text = " ".join(redact(text).splitlines())
    _last = time.monotonic(), text
    return _stamped(level, text)


def _stamped(level: str, text: str) -> str:
    """A log file gets the date too."""
    on_screen = sys.stderr.isatty()
    when = time.strftime("%H:%M:%S") if on_screen else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    label = "" if level == "info" else f"\x1b[33m{level}:\x1b[0m " if on_screen else f"{level}: "
    return f"{when} {label}{text}"
