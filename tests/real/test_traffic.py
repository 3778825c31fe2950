"""Conversations, tools, images, embeddings and reranking on real vLLM on the CPU."""

import json
import shutil
from pathlib import Path

import pytest

from autotune.measure.client.endpoint import discover
from autotune.measure.client.window import Plan
from autotune.sizing.hub import download, locate
from autotune.spec.study import TrafficSpec
from tests.browser import check_report
from tests.real.engines import MODEL, SMALL_VLLM, real_lab
from tests.real.test_vllm import exported, worker_on

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUICK = {"enforce-eager": True, "gpu-memory-utilization": 0.2}
TOOLS_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson(indent=1) }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture
def lab(tmp_path):
    return real_lab(tmp_path)


def studied(lab, **settings):
    study = {"name": "study", "budget": "15m", "trials": 2, "probe_time": "3s", "objective": "latency"} | settings
    (lab.path / "study.yaml").write_text(json.dumps(study))
    done = lab.finish(lab.start("run", "study.yaml", "--json"), timeout_s=1200)
    print(done.stderr, lab.autotune("show", "study").stdout)
    result = json.loads(done.stdout)
    assert result["verdict"] in ("better", "no_clear_gain")
    assert [trial["failure"] for trial in result["trials"]] == [None, None]
    check_report(Path(result["study"], "report.html"))
    return result


@pytest.mark.verify
@pytest.mark.parametrize(("model", "method"), [(EMBEDDER, "vectors"), (RERANKER, "scores")])
def test_a_study_of_a_model_that_embeds_or_reranks(lab, model, method):
    result = studied(lab, model=model, input_tokens=8, concurrency=2, probe_time="2s", set=QUICK)
    baseline, rival = result["trials"]
    assert baseline["best"]["inputs_per_s"] > 0
    assert (rival["knobs"]["dtype"], rival["quality"]["method"]) == ("float32", method)
    assert 0 < rival["quality"]["distance"] < 0.05


@pytest.mark.verify
def test_a_study_of_conversations_finds_the_prefix_cache(lab):
    baseline = f"vllm serve {MODEL} --enforce-eager --gpu-memory-utilization 0.2 --max-model-len 2048 --dtype float32"
    pins = {"dtype": "float32", "enforce-eager": True, "speculative-config": None}
    traffic = {"workload": "agent", "input_tokens": 512, "output_tokens": 4, "think_time": "200ms", "concurrency": 2}
    result = studied(lab, baseline=f"{baseline} --no-enable-prefix-caching", set=pins, **traffic)
    assert (result["verdict"], result["winner"]["knobs"]["enable-prefix-caching"]) == ("better", True)


@pytest.mark.verify
def test_a_study_of_images_and_its_export(lab):
    # Left alone, it cuts any image into 13 tiles or more, and each takes a processor seconds.
    pins = SMALL_VLLM | {"dtype": "float32", "mm-processor-kwargs": '{"size": {"longest_edge": 512}}'}
    traffic = {"workload": "vision", "image_size": "320x240", "input_tokens": 200, "output_tokens": 4}
    result = studied(lab, model=SEER, set=pins | {"speculative-config": None}, concurrency=1, **traffic)
    assert {probe["telemetry"]["prefix_hit_tokens"] for trial in result["trials"] for probe in trial["probes"]} == {0}
    with exported(lab, "study") as url:
        flags = [word for name, value in traffic.items() for word in (f"--{name.replace('_', '-')}", value)]
        measured = lab.json("bench", "--url", url, "--requests", 2, *flags)
    assert measured["telemetry"]["prompt_tokens"] > 2 * (200 + 64), "each image takes 64 tokens"


@pytest.mark.verify
def test_our_prompt_counts_and_hit_rate_are_the_engines_and_it_takes_our_settings(lab):
    model = shutil.copytree(download(locate(MODEL)), lab.path / "with-tools")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TOOLS_TEMPLATE}))
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "As in Zürich"}}}
    tools = [{"type": "function", "function": {"parameters": schema, "name": "weather"}}]
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Bern"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Is it cold"}, {"type": "text", "text": "in Bern?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "-3"},
    ]
    record = {"messages": messages, "tools": tools, "max_tokens": 8}
    shaped = record | {"temperature": 0.7, "top_p": 0.9, "response_format": {"type": "json_object"}}
    (lab.path / "tools.jsonl").write_text(f"{json.dumps(record)}\n{json.dumps(shaped)}\n")

    spec = TrafficSpec(workload="agent", input_tokens=1024, output_tokens=48)
    with worker_on(lab, str(model), spec, dtype="float32", **{"max-model-len": 4096}) as (worker, url, workload, _):
        endpoint = discover(url)
        theirs = endpoint.post("/v1/chat/completions", record | {"model": endpoint.model, "tool_choice": "none"})
        ours = lab.json("bench", "--url", url, "--workload", "tools.jsonl", "--requests", 2)
        seen = [
            worker.probe(plan).probe.telemetry for plan in (Plan(2, salt=1, requests=48), Plan(3, salt=2, window_s=30))
        ]
    assert (ours["requests_ok"], ours["telemetry"]["prompt_tokens"]) == (2, 2 * theirs["usage"]["prompt_tokens"])
    rates = [each.prefix_hit_tokens / each.prompt_tokens for each in seen]
    print("prompt tokens:", theirs["usage"], "planned hit rate:", workload.lengths.shared, "measured:", rates)
    assert rates == pytest.approx([workload.lengths.shared] * 2, abs=0.05)
