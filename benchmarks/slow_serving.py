"""What the doctor says of reported slow servers, and whether published recipes alarm it.

Usage: python benchmarks/slow_serving.py SLOW.json RECIPES.json. Only reports that give a whole command and one
request's speed are used. A model with no stand-in config in recipe_models.yaml is not sized.
"""

import argparse
import json
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from fits import Row
from recipes import config_of

from autotune.engines import ENGINES
from autotune.jobs.doctor import doctor
from autotune.records import Finding
from autotune.spec.space import parse_pins


def findings(model: str, **evidence: Any) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(model) or {}))
        return doctor(model=folder, **evidence).findings


def is_named(report: Row) -> bool:
    gpus, _, card = report["hardware"].partition("x ")
    speed = float(report["observed"].split()[0])
    found = findings(
        report["model"], command=report["command"], gpu_type=card, gpus=int(gpus), observed_tok_per_s=speed
    )
    warnings = [finding.cause for finding in found if finding.severity != "note"]
    print(f"{report['id']:34}{', '.join(warnings)}\n{'':34}reported: {report['cause']}")
    return bool(warnings) and all(finding.cause != "normal_speed" for finding in found)


def is_quiet(recipe: Row) -> bool:
    engine = ENGINES[recipe["engine"]]
    variables = [f"{name}={value}" for name, value in recipe.get("env", {}).items()]
    words = engine.argv(engine.name, recipe["model"], parse_pins(recipe["flags"]), "127.0.0.1", 8000)
    found = findings(
        recipe["model"],
        command=shlex.join([*variables, *words]),
        gpu_type=recipe["gpu"].replace("Hopper", "H100"),
        gpus=recipe["gpus_per_replica"],
        engine_version=recipe.get("engine_version", engine.version),
    )
    alarms = [finding for finding in found if finding.severity != "note"]
    notes = ", ".join(finding.cause for finding in found if finding.severity == "note")
    print(f"{recipe['model']:42}{engine.name:8}{'ALARM' if alarms else 'quiet':7}{notes}")
    for alarm in alarms:
        print(f"    {alarm.cause}: {alarm.evidence}")
    return not alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slow", type=Path)
    parser.add_argument("recipes", type=Path)
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    reports = json.loads(arguments.slow.read_text())
    named = [is_named(row) for row in reports if re.fullmatch(r"[\d.]+ tokens/s a stream", row.get("observed", ""))]
    quiet = list(map(is_quiet, json.loads(arguments.recipes.read_text())))
    print(f"{sum(named)} of {len(named)} reports get a warning and no normal_speed")
    print(f"{sum(quiet)} of {len(quiet)} recipes raise no alarm")
    sys.exit(not all([*named, *quiet]))


if __name__ == "__main__":
    main()
