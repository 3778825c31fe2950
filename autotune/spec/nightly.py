"""A nightly file: studies that share one time budget."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from autotune.errors import InputError, suggest
from autotune.spec.files import field_names, read_settings, validate
from autotune.spec.limits import parse_seconds
from autotune.spec.study import Duration, StudySpec, anchored, merged

WEBHOOK_VARIABLE = "AUTOTUNE_WEBHOOK_URL"


class JobSpec(StudySpec):
    # Without it, a moving tag would never show the regression that the job exists to find.
    pull: Annotated[bool, Field(exclude=True)] = True


class Notify(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # Whoever has such a URL can post to it.
    webhook: SecretStr | None = None
    command: str | None = None

    @field_validator("webhook", mode="before")
    @classmethod
    def _url(cls, given: object) -> str:
        url = os.path.expandvars(str(given)).strip()
        if unset := re.fullmatch(r"\$\{?([A-Z_]+)\}?", url):
            raise InputError(f"The variable {unset[1]} is not set. Set it to the webhook's URL.")
        if not re.fullmatch(r"https?://[^\s/]+\S*", url, re.IGNORECASE):
            raise InputError(
                f"The webhook is no http or https URL. Check `webhook`, a variable in it, or {WEBHOOK_VARIABLE}."
            )
        return url


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    jobs: Annotated[list[dict[str, Any]], Field(min_length=1)]
    defaults: dict[str, Any] = {}
    budget: Duration = "6h"
    dir: Path = Path("nightly")
    keep_logs_mb: Annotated[float, Field(ge=0)] = 500
    notify: Any = {}


@dataclass(frozen=True)
class NightlySpec:
    # The jobs that are to run tonight.
    jobs: dict[str, JobSpec]
    # The names of all the file's jobs, whether they run or not.
    names: list[str]
    budget_s: float
    dir: Path
    keep_logs_mb: float
    notify: Notify


def read_nightly(path: Path, only: Sequence[str] = (), **overrides: Any) -> NightlySpec:
    """With `only`, the other jobs are not read beyond their names. `overrides` win over each job's own."""
    file = validate(_File, read_settings(path, "nightly file"), path)
    defaults = anchored(file.defaults, path.parent)
    names, jobs = list[str](), {}
    for number, own in enumerate(file.jobs, 1):
        settings = merged(defaults, anchored(own, path.parent) | overrides)
        if settings.get("name") is None or (name := str(settings["name"])) in names:
            raise InputError(f"{path}, job {number}: give each job a name of its own. Its history is kept under it.")
        names.append(name)
        if name in only or not only:
            jobs[name] = validate(JobSpec, settings, f"{path}, job {number}")
    if unknown := [name for name in only if name not in names]:
        raise InputError(f"{path} has no job {unknown[0]}. {suggest(unknown[0], names)}")
    budget_s, folder = parse_seconds(file.budget, "budget"), path.parent / file.dir.expanduser()
    return NightlySpec(jobs, names, budget_s, folder, file.keep_logs_mb, _notify(file.notify, path))


def _notify(given: object, path: Path) -> Notify:
    """No error quotes what was given, since that may be the webhook."""
    if not isinstance(given, dict) or not field_names(given).keys() <= Notify.model_fields.keys():
        raise InputError(f"{path}: `notify` takes `webhook: URL` and `command: TEXT`, and nothing else.")
    settings = field_names(given)
    webhook = settings.get("webhook") or os.environ.get(WEBHOOK_VARIABLE) or None
    return validate(Notify, settings | {"webhook": webhook}, f"{path}, notify")
