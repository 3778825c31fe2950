"""The live view of a running study."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from autotune.report.narration import leader_words
from autotune.report.summary import trial_table
from autotune.spec.limits import format_seconds
from autotune.store.result import Result

_ROWS = 12


@contextmanager
def live_view(console: Console, budget_s: float) -> Iterator[Callable[[Result, float], None]]:
    """Log lines scroll above it, and it is gone at the end."""
    live = Live(console=console, transient=True, auto_refresh=False)

    def show(result: Result, spent_s: float) -> None:
        running = [trial for trial in result.trials if trial.state == "running"]
        shown = {trial.number: trial for trial in [*running, *result.ranked[:3], *reversed(result.trials)]}
        trials = sorted(list(shown.values())[:_ROWS], key=lambda trial: trial.number)
        phase = "Relaunching, to rule out luck" if result.confirmations and not running else "Searching"
        spent = f"{format_seconds(round(spent_s))} of {format_seconds(budget_s)}"
        status = Text(f"\n{phase}: {spent}. {leader_words(result)}", "bold")
        live.start()  # Any sooner, it would take over stderr and garble the download's progress bars.
        live.update(Group(status, ProgressBar(budget_s, spent_s), "", trial_table(result, trials)), refresh=True)

    try:
        yield show
    finally:
        live.stop()
