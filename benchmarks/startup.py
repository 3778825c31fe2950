"""How long `--help` and a plan for a dense model take, also from a manifest of 10,000 documents.

Usage: python benchmarks/startup.py. It exits with 1 if a median misses its target. Run it on an idle machine.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_RUNS = 5
# Qwen3-32B.
_CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
# Each command with its target, in seconds.
_COMMANDS = {
    "--help": 0.4,
    "run --help": 0.4,
    "plan --model MODEL --gpu-type H100 --gpus 8": 2,
    "plan --model MODEL --gpu-type H100 --demand 50 --slo ttft_p95=1s,tpot_p95=40ms": None,
    "plan --model MODEL --gpu-type H100 --gpus 8 --baseline MODEL/many.yaml": None,
}
_CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: map-%d}\n---\n"
_POD = """apiVersion: v1
kind: Pod
metadata: {name: chat}
spec: {containers: [{name: engine, image: "vllm/vllm-openai:v0.35.0", args: [%s]}]}
"""


def seconds(words: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "autotune", *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    missed = False
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_CONFIG))
        Path(model, "many.yaml").write_text("".join(_CONFIG_MAP % n for n in range(10_000)) + _POD % model)
        for command, target in _COMMANDS.items():
            words = command.replace("MODEL", model).split()
            first, *later = (seconds(words) for _ in range(1 + _RUNS))  # The first run after an install compiles.
            median = statistics.median(later)
            print(f"{median:5.2f} s (first {first:.2f}, target {target or 'none'})  autotune {command}")
            missed |= bool(target and median > target)
    sys.exit(missed)


if __name__ == "__main__":
    main()
