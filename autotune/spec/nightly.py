"""A nightly file: studies that share one time budget."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from autotune.errors import InputError
from autotune.spec.files import read_settings, validate
from autotune.spec.limits import parse_seconds
from autotune.spec.study import Duration, StudySpec, anchored, merged


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    jobs: Annotated[list[dict[str, Any]], Field(min_length=1)]
    defaults: dict[str, Any] = {}
    budget: Duration = "6h"
    dir: Path = Path("nightly")
    keep_logs_mb: Annotated[float, Field(ge=0)] = 500


@dataclass(frozen=True)
class NightlySpec:
    jobs: dict[str, StudySpec]
    budget_s: float
    dir: Path
    keep_logs_mb: float


def read_nightly(path: Path) -> NightlySpec:
    file = validate(_File, read_settings(path, "nightly file"), path)
    defaults = anchored(file.defaults, path.parent)
    jobs: dict[str, StudySpec] = {}
    for number, settings in enumerate(file.jobs, 1):
        job = validate(StudySpec, merged(defaults, anchored(settings, path.parent)), f"{path}, job {number}")
        if job.name is None or job.name in jobs:
            raise InputError(f"{path}, job {number}: give each job a name of its own. Its history is kept under it.")
        jobs[job.name] = job
    return NightlySpec(
        jobs, parse_seconds(file.budget, "budget"), path.parent / file.dir.expanduser(), file.keep_logs_mb
    )
