"""A workload taken from real vLLM's /metrics, after known traffic."""

import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.measure.requests.workload import prepare, read_rows
from autotune.measure.runtime.server import free_port
from autotune.sizing.hub import download, locate
from autotune.spec.command import knobs_to_argv
from autotune.spec.study import TrafficSpec
from autotune.web import call
from tests.real.engines import MODEL, SMALL_VLLM, real_lab, running

SHARED_TOKENS = 128  # One block of the prefix cache on the CPU.


def fresh_vllm(lab):
    """No request has warmed it up."""
    flags = SMALL_VLLM | {"dtype": "float32", "enable-prompt-tokens-details": True}
    flags |= {"host": "127.0.0.1", "port": (port := free_port())}
    url, command = f"http://127.0.0.1:{port}", ["vllm", "serve", download(locate(MODEL)), *knobs_to_argv(flags)]
    return running(command, url, 600, env=lab.environment | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.verify
def test_a_workload_from_metrics_has_the_lengths_and_hits_of_the_traffic(tmp_path):
    rng = random.Random(0)
    shared = rng.choices(range(1000, 9000), k=SHARED_TOKENS)
    requests = [
        (shared + rng.choices(range(1000, 9000), k=rng.randrange(8, 250)), rng.randrange(2, 30)) for _ in range(24)
    ]
    with fresh_vllm(real_lab(tmp_path)) as url:

        def send(request):
            body = {"prompt": request[0], "max_tokens": request[1], "ignore_eos": True}
            return call(f"{url}/v1/completions", body=json.dumps(body).encode(), timeout_s=300)[1]

        with ThreadPoolExecutor(4) as pool:
            responses = [send(requests[0]), *pool.map(send, requests[1:])]
        (tmp_path / "metrics.txt").write_text(call(f"{url}/metrics")[1])
        live = read_rows(TrafficSpec(workload=url))
    (tmp_path / "responses.jsonl").write_text("\n".join(responses))
    usages = [json.loads(response)["usage"] for response in responses]
    inputs, outputs = [len(prompt) for prompt, _ in requests], [count for _, count in requests]
    hit_rate = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages) / sum(inputs)
    assert hit_rate > 0.3
    assert live.served.rate
    print(f"\nsent: {statistics.fmean(inputs):.1f} in, {statistics.fmean(outputs):.1f} out, {hit_rate:.3f} cached")
    saved = [read_rows(TrafficSpec(workload=str(tmp_path / name))) for name in ("metrics.txt", "responses.jsonl")]
    for traffic in live, *saved:
        lengths = prepare(TrafficSpec(), traffic, None).lengths
        print(lengths, *traffic.notes)
        assert lengths.input_tokens == pytest.approx(statistics.fmean(inputs), rel=0.05)
        assert lengths.output_tokens == pytest.approx(statistics.fmean(outputs), rel=0.05)
        assert lengths.shared == pytest.approx(hit_rate, abs=0.05)
