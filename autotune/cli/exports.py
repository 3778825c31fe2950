"""The commands that hand a study's winner back."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options as o

Trial = Annotated[int | None, Option(help="This trial instead of the winner.", metavar="N")]
Baseline = Annotated[str | None, Option(help="Your file, if it has moved since the study.", metavar="FILE")]


def apply(study: o.Study, baseline: Baseline = None, trial: Trial = None, dir: o.Dir = Path("runs")) -> None:
    """Write the winner into the file that was the baseline.

    autotune apply STUDY
    autotune apply STUDY --baseline deploy/chat.yaml
    """
    from autotune.export import apply
    from autotune.jobs.export import chosen
    from autotune.store.result import load

    result = load(study, dir)
    edited = apply(result, chosen(result, trial, None), baseline=baseline)
    changes = [f"Changed {edited.file}:", *(f"  {change}" for change in edited.changes)]
    print(*changes if edited.changes else [f"{edited.file} needs no change."], sep="\n")
    for note in edited.notes:
        print(note, file=sys.stderr)
