"""The commands that take a study's settings."""

import os
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Exit, Option

from autotune.cli import options as o
from autotune.cli.log import set_up_logging
from autotune.cli.output import print_json, print_parts
from autotune.cli.studies import print_result
from autotune.errors import FAILED, INTERRUPTED, NONE_FEASIBLE, REGRESSION, InputError

if TYPE_CHECKING:
    from autotune.spec.study import StudySpec

StudyFile = Annotated[Path | None, Argument(help="A study file. Flags override it.", metavar="STUDY.yaml")]
_CARDS = "A card such as H100, or a YAML file that describes one. With --demand, several."
GpuTypes = Annotated[str | None, Option(help=_CARDS, metavar="TYPE,...", rich_help_panel="Model and hardware")]


@o.settings(*o.ALL)
def run(file: StudyFile = None, *, dry_run: o.DryRun = False, json: o.Json = False, **flags: Any) -> None:
    """Tune an engine, and print the winning command. Run it again to resume.

    autotune run --model Qwen/Qwen3-32B --gpus 8 --slo ttft_p95=1s,tpot_p95=50ms
    autotune run --baseline deployment.yaml --workload requests.jsonl --budget 30m --dry-run
    autotune run --kube --namespace serving --baseline k8s:deployment/chat --gpus 8
    """
    set_up_logging()
    spec = _spec(file, flags)
    if dry_run:
        return _dry_run(spec, json)
    if spec.kube:
        _detach_on_hangup()
    from rich.console import Console

    from autotune.jobs.run import run
    from autotune.report.progress import live_view

    view = live_view(Console(stderr=True), spec.budget_s) if sys.stderr.isatty() else nullcontext()
    try:
        with redirect_stdout(sys.stderr), view as watch:  # Ray prints the news of a lost worker to stdout.
            result = run(spec, watch)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are kept, and the same command resumes the study.", file=sys.stderr)
        raise Exit(INTERRUPTED) from None
    print_result(result, json)
    raise Exit(FAILED if result.was_cut_short else NONE_FEASIBLE if result.verdict == "none_feasible" else 0)


@o.settings("model", "revision", "gpus", "engine", "image")
@o.settings("baseline", "chart", "checkpoint", "draft", "set", "space", "lossless")
@o.settings("objective", "slo", "demand", "gpu_price", "context")
@o.settings(*(name for name in o.WORKLOAD if name not in ("concurrency", "rate", "seed", "probe_time")))
@o.settings("namespace", "kube_context", "kubeconfig")
def plan(
    context_: typer.Context,
    file: StudyFile = None,
    *,
    gpu_type: GpuTypes = None,
    engine_version: o.EngineVersion = None,
    spare: Annotated[int, Option(help="Replicas that the fleet may lose.", metavar="N", min=0, max=10_000)] = 0,
    json: o.Json = False,
    **_: Any,
) -> None:
    """Recommend a launch, or the cards and their number for a demand. Needs no GPU.

    autotune plan --model Qwen/Qwen3-32B --gpu-type H100 --gpus 8
    autotune plan --baseline deployment.yaml --gpu-type H100 --workload requests.jsonl
    autotune plan --model Qwen/Qwen3-32B --gpu-type H100,L40S --demand 50 --spare 1 --slo ttft_p95=1s,tpot_p95=40ms
    """
    set_up_logging()
    spec = _spec(file, context_.params)  # Those are in the order in which they were typed.
    from autotune.cli.tables import plan_parts
    from autotune.jobs.plan import plan

    made = plan(spec, engine_version, _for_run(file, context_.params, spec), spare)
    print_json(made) if json else print_parts(*plan_parts(made))


@o.settings(*o.KUBERNETES)
def nightly(
    file: Annotated[Path, Argument(help="A YAML file that lists the jobs.")],
    accept: Annotated[bool, Option("--accept", help="Take tonight's speeds as the champions' new standard.")] = False,
    job: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this job. May be repeated.")] = None,
    *,
    dry_run: o.DryRun = False,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Tune a list of jobs unattended, and report gains and regressions.

    autotune nightly nightly.yaml --dry-run
    autotune nightly nightly.yaml
    autotune nightly nightly.yaml --job chat --accept
    """
    set_up_logging()
    where = o.given(flags, o.KUBERNETES)
    if dry_run:
        from autotune.jobs.dry_run import first_nights
        from autotune.spec.nightly import read_nightly

        return _dry_run(first_nights(read_nightly(file, job or (), **where)), json)
    if flags["kube"]:
        _detach_on_hangup()
    from autotune.jobs.nightly import nightly

    with redirect_stdout(sys.stderr):
        nights = nightly(file, accept, job or (), **where)
    lines = [f"{night.job}: {night.status}. " + "\n  ".join(night.facts) for night in nights]
    print_json({"jobs": nights}) if json else print(*lines, sep="\n")
    codes = {"regression": REGRESSION, "failed": FAILED, "skipped": FAILED, "none_feasible": NONE_FEASIBLE}
    raise Exit(next((code for status, code in codes.items() if any(night.status == status for night in nights)), 0))


def _detach_on_hangup() -> None:
    """A study in the cluster goes on when its terminal is lost."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _dry_run(asked: "StudySpec | dict[str, StudySpec]", json: bool) -> None:
    """Prints the dry run of one study, or of a nightly file's jobs, which are given by name."""
    from autotune.cli.tables import print_dry_run
    from autotune.jobs.dry_run import dry_run

    specs = list(asked.values()) if isinstance(asked, dict) else [asked]
    if all(spec.kube for spec in specs):
        _print_objects(specs, json)
    elif any(spec.kube for spec in specs):
        raise InputError("Only some of these jobs run on Kubernetes. Choose those of one kind with --job.")
    else:
        print_dry_run(
            dict(zip(asked, map(dry_run, specs), strict=True)) if isinstance(asked, dict) else dry_run(asked), json
        )


def _print_objects(specs: list["StudySpec"], json: bool) -> None:
    import yaml

    from autotune.kube.remote import preview

    listed = {"apiVersion": "v1", "kind": "List", "items": [each for spec in specs for each in preview(spec)]}
    print_json(listed) if json else print(yaml.safe_dump_all(listed["items"], sort_keys=False), end="")


def _spec(file: Path | None, flags: dict[str, Any]) -> "StudySpec":
    from autotune.spec.files import validate
    from autotune.spec.study import StudySpec

    settings = o.given(flags, StudySpec.model_fields)
    if file is None and not settings.keys() & {"model", "baseline"}:
        raise InputError("Name the model with --model, or give a --baseline or a study file.")
    spec = StudySpec.from_file(file, **settings) if file else validate(StudySpec, settings)
    private = spec.deployed.private if spec.deployed else {}
    if token := private.get("HF_TOKEN") or private.get("HUGGING_FACE_HUB_TOKEN"):
        os.environ.setdefault("HF_TOKEN", token)  # autotune downloads the model in the engine's place.
    return spec


def _for_run(file: Path | None, flags: dict[str, Any], spec: "StudySpec") -> list[str]:
    """A plan's settings as `run` takes them, without secrets, and without those that the plan itself chooses."""
    from autotune.secrets import redact
    from autotune.spec.cluster import LIVE

    words = [str(file)] if file else []
    settings = o.given(flags, type(spec).model_fields.keys() - {"gpus", "gpu_type", "gpu_price"})
    settings |= {"workload": spec.workload} if "workload" in settings else {}  # An address, less its login.
    if str(settings.get("baseline")).lower().startswith(LIVE):
        settings["kube"] = True
    elif "baseline" in settings and (deployed := spec.deployed):
        # Pasted text can hold secrets anywhere, so it is repeated only where the engine's own command says it all.
        settings["baseline"] = deployed.given or ("YOUR_COMMAND" if deployed.image else deployed.parsed.for_a_shell())
    for name, value in settings.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            flag, text = f"--{name.replace('_', '-')}", f"{each:.12g}" if isinstance(each, float) else str(each)
            words += [flag] if each is True else [flag, redact(text)]
    return words
