"""Checks `autotune plan --baseline FILE --json` against a folder of deployments and its expected.json.

For each file, that names the `engine`, `model`, `image` and `flags`, a part of the `environment`, and texts that must
be `absent` from the output; or it gives a text that the message must hold when the file is `refused`.

    python -m benchmarks.deployments FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# A plan reads the model's config. Which one it is does not matter here, so none is fetched.
_CONFIG = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def problems(file: Path, expected: dict[str, Any]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, expected.get("model", "model").lstrip("/"))
        model.mkdir(parents=True)
        (model / "config.json").write_text(json.dumps(_CONFIG | {"max_position_embeddings": 131072}))
        options = ["--baseline", str(file), "--gpu-type", "H100", "--gpus", "8", "--json"]
        done = subprocess.run(
            [sys.executable, "-m", "autotune", "plan", *options],
            cwd=folder,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
    found = [f"shows {text}" for text in expected.get("absent", []) if text in done.stdout + done.stderr]
    if "refused" in expected:
        return found if done.returncode == 2 and expected["refused"] in done.stderr else ["was not refused by name"]
    if done.returncode:
        return [done.stderr.strip()]
    read = json.loads(done.stdout)["baseline"]
    read["environment"] = {name: read["environment"].get(name) for name in expected.get("environment", {})}
    wrong = (
        key for key in ("engine", "model", "image", "flags", "environment") if read[key] != expected.get(key, read[key])
    )
    return found + [f"{key} is {read[key]}" for key in wrong]


def main(folder: Path) -> int:
    cases = json.loads((folder / "expected.json").read_text())
    results = {name: problems(folder.absolute() / name, expected) for name, expected in cases.items()}
    for name, found in results.items():
        print(f"{name}: {'; '.join(found) or 'right'}")
    print(f"{sum(not found for found in results.values())} of {len(results)} are right")
    return any(results.values())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
