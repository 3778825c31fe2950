"""The way on from a study that takes no more trials."""

import json
import shlex

from autotune.errors import InputError
from autotune.secrets import shell_line
from autotune.spec.command import parse_command
from autotune.spec.study import StudySpec
from autotune.store.folder import write_atomically
from autotune.store.result import Result


def refusal_to_go_on(result: Result, spec: StudySpec, changes: list[str]) -> InputError:
    """Writes a study file with `spec`'s settings and the best trial as its baseline, and names it in the error."""
    settings = spec.model_dump(mode="json", exclude_defaults=True, exclude={"deployed"})
    settings |= {"name": f"{result.study.name[:90]}-anew", "dir": str(result.study.parent)}
    given, lacking = parse_command(spec.baseline or ""), list[str]()
    if best := result.winner:
        variables = [f"{name}={shlex.quote(value)}" for name, value in (best.environment | given.environment).items()]
        settings |= {"model": best.checkpoint, "baseline": " ".join([*variables, shell_line(best.command)])}
        settings |= {"image": [f"{best.engine}={best.image}"]} if best.image else {}
        lacking = given.withheld + (["container settings"] if spec.deployed and spec.deployed.container else [])
    elif spec.deployed and spec.deployed.given:
        settings["baseline"] = spec.deployed.given
    write_atomically(file := result.study / "anew.yaml", json.dumps(settings, indent=1))
    since = f" Since then, this has changed: {'; '.join(changes)}." if changes else ""
    add = f" The file below lacks your baseline's {', '.join(lacking)}: add what the engine needs." if lacking else ""
    return InputError(
        f"The study in {result.study} cannot go on. {result.manifest.sealed}.{since} Its trials are kept.{add} "
        f"To start anew{f' from its best trial, number {best.trial}' if best else ''}:\n"
        f"  autotune run {shlex.quote(str(file))}"
    )
