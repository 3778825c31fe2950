"""`--kube`: the usual command, run in pods that are made from the baseline's own pod template."""

import hashlib
import json
import math
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import structlog

from autotune.errors import BAD_INPUT, FAILED, NONE_FEASIBLE, AutotuneError, InputError
from autotune.kube import parcel
from autotune.kube.api import Object
from autotune.kube.link import Ending, Link
from autotune.kube.objects import Objects
from autotune.kube.pod.places import INPUTS, STUDIES
from autotune.kube.session import RemoteRun
from autotune.kube.template import Template, template_of
from autotune.secrets import is_secret, redact
from autotune.spec.limits import parse_seconds
from autotune.spec.presets import PRESETS
from autotune.spec.study import StudySpec
from autotune.store.folder import locked, write_atomically
from autotune.store.history import History, Night
from autotune.store.result import Result, load

# Beyond the budget, for what comes before its clock starts: the image, the packages and the weights.
_SETUP_S = 3600
log = structlog.get_logger()


def run(spec: StudySpec, watch: Callable[[Result, float], None] | None = None) -> Result:
    """The study ends up in its usual folder here. Running the same spec again attaches to it, or resumes it."""
    spec = spec.with_absolute_paths()
    folder, session = spec.folder, _study_session(spec)
    latest = (-1.0, 0.0)  # The study's own count of seconds, and when that last moved.

    def show() -> None:
        nonlocal latest
        with suppress(InputError):  # Not all of its records have arrived.
            if watch and (result := load(folder.absolute())):
                ends = (each.ended_s or 0 for each in [*result.trials, *result.confirmations])
                spent_s = max([result.manifest.spent_s, *ends])
                latest = latest if latest[0] == spent_s else (spent_s, monotonic())
                watch(result, latest[0] + monotonic() - latest[1])

    with locked(folder, "The study"):
        answered = folder / ".answered"
        if answered.exists() and answered.read_text() == session.question:  # It takes no GPUs to say so again.
            return load(folder.absolute())
        answered.unlink(missing_ok=True)
        ending = session.see_through(show)
        if ending.code in (0, NONE_FEASIBLE):
            write_atomically(answered, session.question)
    with suppress(InputError):
        result = load(folder.absolute())
        if ending.code in (0, NONE_FEASIBLE) or (ending == Ending(FAILED, None) and result.was_cut_short):
            return result
    raise _failure(ending)


def preview(spec: StudySpec) -> list[Object]:
    """Less the values of secrets that the baseline spells out."""
    objects = _study_session(spec.with_absolute_paths()).preview()
    for pod in (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Job"):
        for variable in (each for step in pod["initContainers"] + pod["containers"] for each in step["env"]):
            if "value" in variable:
                variable["value"] = "***" if is_secret(variable["name"]) else redact(variable["value"])
    return objects


def night(job: StudySpec, history: History, budget_s: float, accept: bool) -> Night:
    """One job's night. Its history goes to the pod, and comes back with that night in it."""
    earlier, template = history.nights()[-1:], template_of(job)
    settings, inputs = _settings(job, template)
    if template.deployed:
        settings["deployed"]["file"] = None  # The pod cannot patch a file of this machine.
    one_job = {"dir": str(STUDIES), "budget": f"{budget_s:.0f}s", "jobs": [settings]}
    order = {"command": "nightly", "settings": one_job, "flags": ["--accept"] * accept}
    job = job.model_copy(update={"budget": one_job["budget"]})
    ending = _session(job, template, order, inputs, history.path, "nightly").see_through(lambda: None)
    if (last := history.nights()[-1:]) != earlier:
        return last[0]
    raise _failure(ending)


def _study_session(spec: StudySpec) -> RemoteRun:
    template = template_of(spec)
    settings, inputs = _settings(spec, template)
    order = {"command": "run", "settings": settings | {"name": spec.folder.name, "dir": str(STUDIES)}, "flags": []}
    unnamed = spec.model_copy(update={"name": None}).folder.name
    return _session(spec, template, order, inputs, spec.folder, unnamed)


def _session(
    spec: StudySpec, template: Template, order: dict[str, Any], inputs: dict[str, Path], folder: Path, identity: str
) -> RemoteRun:
    """A run is attached to only if it has the same `identity`."""
    slug = re.sub(r"[^a-z0-9]+", "-", folder.name.lower())[:24].strip("-") or "study"
    name = f"autotune-{slug}-{hashlib.sha256(folder.name.encode()).hexdigest()[:4]}"
    deadline_s = parse_seconds(spec.deadline, "deadline") if spec.deadline else spec.budget_s + _SETUP_S
    objects = Objects(name, template, _gpus(spec, template), math.ceil(deadline_s), identity)
    order |= {
        "gpus": objects.gpus,
        "requirements": parcel.requirements("postgres" if spec.storage else ""),
        "index": {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ},
    }
    given = {"autotune.zip": parcel.program(), "order.json": json.dumps(order).encode()}
    given["token"] = secrets.token_hex(32).encode()
    if template.left_out:
        log.info(f"The study's pods leave out, of the baseline's: {', '.join(template.left_out)}.")
    api = spec.connect()
    return RemoteRun(api, objects, given, Link(api, template.name, inputs, folder))


def _gpus(spec: StudySpec, template: Template) -> int:
    """By default, those of one of the baseline's pods."""
    if spec.gpus and spec.gpus < template.gpus:
        raise InputError(f"The baseline needs {template.gpus} GPUs, and the study has {spec.gpus}. Raise --gpus.")
    return template.gpus if spec.gpus is None else spec.gpus


def _settings(spec: StudySpec, template: Template) -> tuple[dict[str, Any], dict[str, Path]]:
    """The study's settings as the pod needs them, and the files of this machine that they name."""
    if spec.ray_address or spec.runtime not in (None, "host"):
        raise InputError("With --kube, the study makes its own Ray in its own pods. Drop --ray-address and --runtime.")
    settings = spec.model_dump(mode="json", exclude_defaults=True, exclude={"image", "dir"})
    settings |= {"gpus": _gpus(spec, template), "runtime": "host", "workload": spec.workload_url or spec.workload}
    settings |= {"ray_address": "auto"}
    settings |= {"storage": spec.storage} if spec.storage else {}
    if spec.deployed and (inside := template.deployed):
        settings |= {
            "baseline": inside.command,
            "deployed": inside.model_dump(mode="json") | {"private": inside.private},
        }
        settings |= {"model": inside.model} if spec.deployed.model in (spec.model, os.path.relpath(spec.model)) else {}
    files = {} if spec.workload in PRESETS or spec.workload_url else {"workload": Path(spec.workload)}
    files |= {"gpu_type": path} if (path := Path(spec.gpu_type or "").expanduser()).is_file() else {}
    for setting, file in files.items():
        if not file.is_file():
            raise InputError(f"{setting}: there is no file {file}. Give a file, or one of: {', '.join(PRESETS)}.")
        settings[setting] = str(INPUTS / setting / file.name)
    return settings, {f"{INPUTS.name}/{setting}/{file.name}": file for setting, file in files.items()}


def _failure(ending: Ending) -> AutotuneError:
    said = ending.error or f"The study ended with status {ending.code} in its pod. Run the same command to resume it."
    return InputError(said) if ending.code == BAD_INPUT else AutotuneError(said)
