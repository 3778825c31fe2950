"""The commands that read stored studies."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from autotune.cli import options as o
from autotune.cli.output import print_json, print_parts, write
from autotune.errors import FAILED, REGRESSION, InputError

if TYPE_CHECKING:
    from autotune.store.result import Result


def list_studies(dir: o.Dir = Path("runs"), json: o.Json = False) -> None:
    """List the studies.

    autotune list
    autotune list --dir nightly --json
    """
    from autotune.report.summary import list_table
    from autotune.store.result import load, studies

    results = {}
    for name in studies(dir):
        try:
            results[name] = load(dir / name)
        except InputError as error:
            print(f"warning: {error}", file=sys.stderr)
    if json:
        keys = "study", "model", "verdict", "gain", "gpu_minutes"
        summaries = (result.to_dict() for result in results.values())
        print_json({"studies": [{key: each[key] for key in keys} for each in summaries]})
    else:
        print_parts(list_table(results) if results else f"There are no studies under {dir}. `autotune run` makes one.")


@o.settings("arrivals", "demand", "gpu_price")
def show(
    study: o.Study,
    slo: Annotated[
        str | None, Option(help="Estimate each trial's capacity under these limits.", metavar="LIMITS")
    ] = None,
    dir: o.Dir = Path("runs"),
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Show a study's verdict and trials.

    autotune show STUDY
    autotune show STUDY --demand 50 --gpu-price 2.5
    autotune show STUDY --slo ttft_p95=2s,tpot_p95=80ms --json
    """
    result, arrivals = _opened(study, dir, _terms(flags)), flags["arrivals"]
    _print_what_if(result, slo, arrivals, json) if slo or arrivals else print_result(result, json)


@o.settings("demand", "gpu_price")
def report(
    study: o.Study,
    format: Annotated[str, Option(help="html, markdown or csv.")] = "html",
    output: o.Output = None,
    dir: o.Dir = Path("runs"),
    **flags: Any,
) -> None:
    """Write a study's report into its folder.

    autotune report STUDY
    autotune report STUDY --format markdown --output -
    """
    from autotune.report import FORMATS, render

    result = _opened(study, dir, _terms(flags))
    format = {"md": "markdown"}.get(format.lower(), format.lower())
    write(render(result, format), output or result.study / FORMATS[format])


@o.settings("demand", "gpu_price")
def compare(
    before: o.Study,
    after: Annotated[list[str], Argument(help="One or more studies to hold against it.")],
    dir: o.Dir = Path("runs"),
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Say whether a later study's winner is faster, slower or cheaper.

    autotune compare BEFORE AFTER
    autotune compare on-h100 on-l40s --gpu-price H100=2.5,L40S=1 --demand 50
    """
    from autotune.cli.tables import comparison_parts
    from autotune.jobs.compare import compare_all
    from autotune.store.result import load

    found = compare_all([load(study, dir) for study in (before, *after)], _terms(flags))
    print_json(found) if json else print_parts(*comparison_parts(found))
    raise Exit({"regression": REGRESSION, "dearer": REGRESSION, "not_comparable": FAILED}.get(found.verdict, 0))


def _terms(flags: dict[str, Any]) -> dict[str, Any]:
    """--demand and --gpu-price, if they were given, checked and parsed as a study's own are."""
    from autotune.spec.files import validate
    from autotune.spec.study import StudySpec

    asked = validate(StudySpec, {"model": "any", "demand": flags["demand"], "gpu_price": flags["gpu_price"]})
    return asked.model_dump(include={"demand", "gpu_price"}, exclude_none=True)


def _opened(study: str, dir: Path, terms: dict[str, Any]) -> "Result":
    """The study as if it had been run with this demand and price. Nothing stored changes."""
    from autotune.store.result import load

    result = load(study, dir)
    if "demand" in terms and result.objective == "latency":
        raise InputError("This study measured one fixed load, so it cannot size a fleet. Run one with --demand.")
    return result.with_settings(**terms)


def _print_what_if(result: "Result", slo: str | None, arrivals: str | None, json: bool) -> None:
    from autotune.report.simulated import what_if
    from autotune.report.summary import what_if_table
    from autotune.spec.files import validate
    from autotune.spec.study import TrafficSpec

    asked = validate(TrafficSpec, {"slo": slo, "arrivals": arrivals})
    found = what_if(result, asked.slo, asked.arrivals)
    print_json(result.to_dict() | {"estimates": found}) if json else print_parts(what_if_table(result, found))


def print_result(result: "Result", json: bool) -> None:
    from autotune.report.summary import summarise

    print_json(result.to_dict()) if json else print_parts(*summarise(result))
