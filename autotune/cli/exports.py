"""The commands that hand a study's winner back."""

import sys
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.output import write

Trial = Annotated[int | None, Option(help="This trial instead of the winner.", metavar="N")]
Baseline = Annotated[str | None, Option(help="The file to change. Default: the study's baseline.", metavar="FILE")]
Chart = Annotated[str | None, Option(help="Its Helm chart, if that has moved.", metavar="CHART")]
ShedLoad = Annotated[bool, Option("--shed-load", help="Make the engine turn away requests that would be late anyway.")]


def export(
    study: o.Study,
    format: Annotated[
        str,
        Option(help="shell, json, yaml, docker, compose, k8s, systemd, sbatch, keda, or patch: a diff of your file."),
    ] = "shell",
    trial: Trial = None,
    load: Annotated[float | None, Option(help="One of the trial's probed loads, instead of its best.")] = None,
    host: Annotated[str, Option(help="The address that clients connect to.")] = "127.0.0.1",
    port: Annotated[int | None, Option(help="Default: the engine's own.", min=1, max=65000)] = None,
    image: Annotated[str | None, Option(help="Default: the makers' image of the measured version.")] = None,
    shed_load: ShedLoad = False,
    baseline: Baseline = None,
    chart: Chart = None,
    output: o.Output = None,
    dir: o.Dir = Path("runs"),
) -> None:
    """Print the winner, ready to deploy.

    autotune export STUDY
    autotune export STUDY --format k8s --output k8s.yaml
    autotune export STUDY --trial 7
    """
    from autotune.export import export
    from autotune.jobs.export import chosen
    from autotune.store import result as results

    result = results.load(study, dir)
    deployment, format = chosen(result, trial, load, shed_load), format.lower()
    text = export(result, deployment, format, host=host, port=port, image=image, baseline=baseline, chart=chart)
    if format == "patch" and (output or not sys.stdout.isatty()):  # git apply does not show its notes.
        print(*takewhile(lambda line: line.startswith("#"), text.splitlines()), sep="\n", file=sys.stderr)
    write(text, output)


def apply(
    study: o.Study,
    trial: Trial = None,
    shed_load: ShedLoad = False,
    baseline: Baseline = None,
    chart: Chart = None,
    dir: o.Dir = Path("runs"),
) -> None:
    """Write the winner into the file that was the baseline.

    autotune apply STUDY
    autotune apply STUDY --baseline deploy/chat.yaml --shed-load
    """
    from autotune.export import apply
    from autotune.jobs.export import chosen
    from autotune.store.result import load

    result = load(study, dir)
    edited = apply(result, chosen(result, trial, None, shed_load), baseline=baseline, chart=chart)
    changes = [f"Changed {edited.file}:", *(f"  {change}" for change in edited.changes)]
    print(*changes if edited.changes else [f"{edited.file} needs no change."], sep="\n")
    print(*edited.notes, sep="\n", file=sys.stderr)
