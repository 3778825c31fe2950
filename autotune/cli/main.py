"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import io
import os
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from autotune import __version__
from autotune.cli import engines, servers, studies, tuning
from autotune.errors import FAILED, INTERRUPTED, AutotuneError
from autotune.secrets import redact

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(tuning.run)
app.command()(tuning.plan)
app.command()(servers.bench)
app.command()(servers.doctor)
app.command("list")(studies.list_studies)
app.command()(studies.show)
app.command()(studies.report)
app.command()(studies.export)
app.command()(studies.compare)
app.command()(tuning.nightly)
engine_app = Typer(no_args_is_help=True, help="Find and install engines.")
engine_app.command("list")(engines.list_engines)
engine_app.command()(engines.install)
app.add_typer(engine_app, name="engine")


def main() -> None:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP]):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    if isinstance(sys.stdout, io.TextIOWrapper):  # Exports and JSON are UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="autotune")
    except (AutotuneError, OSError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", FAILED))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autotune {__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Find the best way to launch an LLM serving engine on the hardware at hand."""
