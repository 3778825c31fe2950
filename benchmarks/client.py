"""Our client beside vLLM's against one fast server; 2,000 streams; and the memory that a 1 GB workload takes."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import files

from autotune.measure.client.endpoint import Endpoint
from autotune.measure.client.prober import Prober
from autotune.measure.client.window import Plan
from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.server import free_port
from autotune.records import Probe
from autotune.spec.study import TrafficSpec

HERE = Path(__file__).parent
TOKENS, ROUNDS = 256, 5
# name: TPOT in ms, users, requests
CASES = {"one token a write": (10, 256, 512), "as fast as it goes": (0, 64, 1024)}


@contextmanager
def fast_server(tpot_ms: float) -> Iterator[str]:
    command = [sys.executable, str(HERE / "fast_server.py"), str(port := free_port()), str(tpot_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout
        server.stdout.readline()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def ours(url: str, plan: Plan, tokens: int = TOKENS) -> tuple[Probe, float]:
    spec = TrafficSpec(input_tokens=64, output_tokens=tokens)
    prober = Prober(Endpoint(url, "model"), prepare(spec, read_rows(spec), None), max_processes=1)
    began = time.process_time()
    return prober.probe(plan), time.process_time() - began


def speed(vllm_python: str) -> None:
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    command = [vllm_python, "-P", str(HERE / "peer_client.py")]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        for name, (tpot_ms, users, requests) in CASES.items():
            mine, theirs = [], []
            with fast_server(tpot_ms) as url:
                for _ in range(ROUNDS):
                    print(url, users, requests, TOKENS, file=peer.stdin, flush=True)
                    theirs.append(float(next(line for line in peer.stdout if line.startswith("rate")).split()[1]))
                    probe, cpu_s = ours(url, Plan(users, requests=requests))
                    assert probe.requests_ok == requests
                    mine.append(probe.output_tokens / cpu_s)
            a, b = statistics.median(mine), statistics.median(theirs)
            print(f"{name}: {a:,.0f} tokens per CPU-second, and vLLM's client {b:,.0f}: {a / b:.1f}x")


def many_streams() -> None:
    with fast_server(50) as url:
        probe, _ = ours(url, Plan(2000, window_s=10), tokens=100)
    print(
        f"2,000 streams: {probe.requests_ok} ok, {probe.requests_failed} failed,",
        f"{probe.output_tok_per_s:,.0f} tokens/s, TPOT p50 {probe.tpot_ms.p50:.1f} and p99 {probe.tpot_ms.p99:.1f} ms",
        *probe.notes,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "streams", "file"], help="speed, streams or file")
    parser.add_argument("--vllm-python", default=str(HERE.parent / ".engines/vllm/bin/python"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer reads the file")
    arguments = parser.parse_args()
    if "speed" in arguments.parts:
        speed(arguments.vllm_python)
    if "streams" in arguments.parts:
        many_streams()
    if "file" in arguments.parts:
        for form in files.FORMS:
            files.measure(form, arguments.model)


if __name__ == "__main__":
    main()
