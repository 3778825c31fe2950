"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import io
import os
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from autotune import __version__
from autotune.cli import engines, exports, servers, studies, tuning
from autotune.cli.help import CliCommand
from autotune.cli.log import keep_talking
from autotune.errors import FAILED, INTERRUPTED, AutotuneError
from autotune.secrets import redact

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=CliCommand)(tuning.run)
app.command(cls=CliCommand)(tuning.plan)
app.command(cls=CliCommand)(servers.bench)
app.command(cls=CliCommand)(servers.doctor)
app.command("list", cls=CliCommand)(studies.list_studies)
app.command(cls=CliCommand)(studies.show)
app.command(cls=CliCommand)(studies.report)
app.command(cls=CliCommand)(exports.export)
app.command(cls=CliCommand)(exports.apply)
app.command(cls=CliCommand)(studies.compare)
app.command(cls=CliCommand)(tuning.nightly)
engine_app = Typer(no_args_is_help=True, help="Find and install engines.")
engine_app.command("list", cls=CliCommand)(engines.list_engines)
engine_app.command(cls=CliCommand)(engines.install)
app.add_typer(engine_app, name="engine")


def main() -> None:
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda *_: _hang_up(terminals, interrupt=True))
    if isinstance(sys.stdout, io.TextIOWrapper):  # Exports and JSON are UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    keep_talking()
    try:
        app(prog_name="autotune")
    except (AutotuneError, OSError) as error:
        if not all(map(os.isatty, terminals)):  # A write met the closed terminal before its signal came.
            _hang_up(terminals, interrupt=False)
            sys.exit(INTERRUPTED)
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", FAILED))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _hang_up(terminals: list[int], interrupt: bool) -> None:
    """Neither a write to the closed terminal nor the shell's second SIGHUP may cut the clean-up short."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for descriptor in terminals:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if interrupt:
        signal.raise_signal(signal.SIGINT)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autotune {__version__}")
        raise Exit


@app.callback(context_settings={"max_content_width": 120})
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Find the best way to launch an LLM serving engine on the hardware at hand.

    \b
    autotune run --model Qwen/Qwen3-32B --gpus 8 --slo ttft_p95=1s,tpot_p95=50ms
    autotune run --baseline deployment.yaml
    autotune COMMAND --help
    """
