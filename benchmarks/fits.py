"""Whether deployments that are known to work are planned as fitting, and how near their weights are.

Usage: python benchmarks/fits.py FITS.json. Each row goes through `autotune plan` on a folder that holds its config.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from autotune.spec.space import knob_value

Row = dict[str, Any]
TOLERANCE = 0.05


def planned(config_files: dict[str, Any], *flags: object) -> Row:
    """What `autotune plan --json` prints for a model that has these files and no weights."""
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in config_files.items():
            Path(folder, f"{name}.json").write_text(json.dumps(settings))
        command = [sys.executable, "-m", "autotune", "plan", "--json", "--model", folder, *map(str, flags)]
        return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def is_right(row: Row) -> bool:
    pins = [f"--set={name}={knob_value(value)}" for name, value in row["knobs"].items()]
    files: Row = {name: row[name] for name in ("config", "hf_quant_config") if name in row}
    entry = planned(files, "--engine", row["engine"], "--gpu-type", row["gpu"], "--gpus", row["gpus"], *pins)["default"]
    stated, weights = row["expect"].get("weights_gib_per_gpu"), entry["weights_gib"]
    right = entry["fits"] == row["expect"]["fits"] and (not stated or abs(weights / stated - 1) <= TOLERANCE)
    error = f"{weights / stated - 1:+.1%}" if stated else ""
    print(f"{row['id']:30}{'right' if right else 'WRONG':7}{weights:7.1f} GiB{error:>7}  {entry['reason']}")
    return bool(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", type=Path)
    results = list(map(is_right, json.loads(parser.parse_args().fits.read_text())))
    print(f"{sum(results)} of {len(results)} have the right fit, and weights within {TOLERANCE:.0%}")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
