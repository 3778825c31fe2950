"""Conversations, tools, pictures, adapters and texts, as the engine receives them."""

import base64
import io
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from autotune.errors import InputError
from autotune.measure.client.session import sessions
from autotune.measure.client.window import Plan
from autotune.measure.quality import vectors
from autotune.measure.requests.served import for_adapters
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.sizing.hub import locate
from autotune.spec.study import TrafficSpec
from autotune.spec.workload import Message, Picture, Row, Traffic
from tests.measure.test_client import serving
from tests.measure.test_workload import workload_of
from tests.standin.engine import WORDS
from tests.standin.lab import write_model

TEMPLATE = (
    "<s> {% for tool in tools or [] %}{{ tool.function.description }} {% endfor %}"
    "{% for m in messages %}{{ 'w002' if m.role == 'assistant' else 'w001' }} {% generation %}"
    "{{ m.content.split('</think>')[-1] }}{% endgeneration %} "
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }} {% endfor %}w003 {% endfor %}w002"
)
TOOL = {"type": "function", "function": {"name": "weather", "description": "w100 w101 w102"}}


def said(*texts):
    return tuple(Message(role, text and (text,)) for role, text in zip(itertools.cycle(["user", "assistant"]), texts))


def tokens_with(folder, template=TEMPLATE):
    (write_model(folder) / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return Tokens.of(locate(str(folder)))


def of_rows(rows, tokens=None, task="generate", **settings):
    return prepare(TrafficSpec(workload="file", **settings), Traffic(rows), tokens, task=task)


def sent(lab, workload, plan, engine="vllm", **script):
    with serving(lab, engine, record_prompts=True, **script) as server:
        probe = replace(server, workload=workload).probe(plan)
    return probe, lab.events("request")


@pytest.mark.parametrize("engine", ["vllm", "lmdeploy"])
@pytest.mark.parametrize("plan", [Plan(1, requests=3), Plan(4, "poisson", requests=3)], ids=["closed", "open"])
def test_each_turn_holds_the_last_one_and_the_engines_own_answer(lab, engine, plan):
    row = Row(messages=said("w010 w011 w012", "w020 w021", "w030", None, "w040"), reply="w050", is_conversation=True)
    workload = of_rows([row], tokens_with(lab.model), output_tokens=2)
    _, requests = sent(lab, replace(workload, seed=1), plan, engine, ttft_ms=1, tpot_ms=1)
    one, two, three = (each["prompt"] for each in requests)
    assert two == [*one, sum(one) % WORDS, (sum(one) + 3) % WORDS, 3, 1, 30, 3, 2]
    assert three == [*two, sum(two) % WORDS, (sum(two) + 3) % WORDS, 3, 1, 40, 3, 2]
    assert [item.input_tokens for item in workload.items] == [len(one), len(two), len(three)]


def test_a_logged_request_is_one_request_and_a_sessions_rows_are_its_turns(tmp_path):
    tokens, history = tokens_with(tmp_path), said("w010 w011 w012", "w020 w021", "w030")
    assert len(of_rows([Row(messages=history)], tokens).items) == 1
    rows = [Row(messages=history[:1], reply="w020 w021", session="a"), Row("w400"), Row(messages=history, session="a")]
    workload = of_rows(rows, tokens)
    assert (workload.conversations, [item.kept for item in workload.items]) == ([[0, 2], [1]], [0, 0, 9])
    assert len(workload.within(270).conversations[0]) == 2 > len(workload.within(260).conversations[0])


def test_an_answer_whose_reasoning_the_template_drops_is_not_in_the_cache(tmp_path):
    row = Row(messages=said("w010 w011 w012", "w099 w099 </think> w020", "w030"), is_conversation=True)
    first, second = of_rows([row], tokens_with(tmp_path)).items
    assert (first.output_tokens, second.kept, second.text.tolist()) == (4, first.input_tokens, [20, 3, 1, 30, 3, 2])


def test_tools_and_their_calls_count_where_the_template_renders_them(tmp_path):
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "w200"}'}}
    messages = (*said("w010"), Message("assistant", (), {"tool_calls": [call]}), Message("tool", ("w030",)))
    row = Row(messages=messages, tools=(TOOL,))
    workload = of_rows([row], tokens_with(tmp_path))
    assert workload.items[0].text.tolist() == [501, 100, 101, 102, 1, 10, 3, 2, 200, 3, 1, 30, 3, 2]
    assert not workload.notes
    assert "leaves tools out" in of_rows([row], tokens_with(tmp_path, "{{ messages[0].content }}")).notes[0]


def test_the_agent_preset_shares_most_of_each_prompt_and_users_begin_at_different_turns(lab):
    workload = workload_of(workload="agent", input_tokens=400, output_tokens=4, think_time="200ms")
    assert (len(workload.items) / len(workload.conversations), workload.lengths.think_s) == (8, pytest.approx(0.2))
    assert 0.75 < workload.lengths.shared < 0.95
    probe, requests = sent(lab, workload, Plan(6, window_s=0.6))
    assert len({len(each["prompt"]) for each in requests[:6]}) > 3
    assert probe.output_tok_per_s == pytest.approx(6 * 4 / (0.2 + probe.e2e_ms.mean / 1000), rel=0.35)


def test_a_trace_sends_each_turn_at_its_time_in_its_own_conversation(lab):
    lengths = [("a", 10), ("b", 30), ("a", 20), ("b", 40)]
    rows = [Row(input_tokens=n, output_tokens=2, at_s=at / 10, session=name) for at, (name, n) in enumerate(lengths)]
    _, requests = sent(lab, of_rows(rows), Plan(10, "trace", requests=4))
    a, b, again_a, again_b = (each["prompt"] for each in requests)
    assert ([len(a), len(b), len(again_a), len(again_b)], again_a[:10], again_b[:30]) == ([10, 30, 20, 40], a, b)


def test_adapters_and_settings_reach_the_engine_and_a_grammar_may_end_early(lab):
    settings = {"temperature": 0.7, "response_format": {"type": "json_object"}}
    rows = [Row(input_tokens=5, output_tokens=4, model=name, settings=settings) for name in ("sql", "gpt-4o")]
    workload = for_adapters(of_rows(rows), ["sql"])
    assert "'gpt-4o'" in workload.notes[-1]
    probe, requests = sent(lab, workload, Plan(1, requests=2), adapters=["sql"])
    assert (probe.requests_ok, probe.output_tokens) == (2, 6)
    assert [each["body"]["model"] for each in requests] == ["sql", "model"]
    assert (settings | {"ignore_eos": False}).items() <= requests[0]["body"].items()


def pictures_of(workload, salt, count):
    found = []
    for session in itertools.islice(sessions(workload, salt), count):
        urls = (each.source for each in session.with_pictures(session.request()[0]).prompt.pictures)
        found.append([Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls])
    return found


def shrunk(image):
    return image.resize((32, 32)).tobytes()


def test_generated_pictures_have_their_size_and_count_and_none_comes_twice(lab):
    workload = workload_of(workload="vision", image_size="320x200", images_per_request=2, output_tokens=3)
    images = [image for salt in (1, 2) for each in pictures_of(workload, salt, 3) for image in each]
    assert ({image.size for image in images}, len(set(map(shrunk, images))), workload.images) == ({(320, 200)}, 12, 2)
    probe, (request, _) = sent(lab, workload, Plan(20, "poisson", requests=2))
    assert [part["type"] for part in request["body"]["messages"][0]["content"]] == ["image_url", "image_url", "text"]
    assert probe.requests_ok == 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_files_picture_is_the_same_only_within_one_lap_of_one_probe(tmp_path, kind):
    Image.new("RGB", (90, 60), "red").save(file := tmp_path / "picture", kind)
    workload = of_rows([Row(messages=(Message("user", (Picture(str(file)), "What is it?")),))] * 2)
    (one,), (same,), (next_lap,) = pictures_of(workload, 1, 3)
    ((next_probe,),) = pictures_of(workload, 2, 1)
    assert (one.format, one.size) == (kind, (90, 60))
    assert shrunk(one) == shrunk(same) != shrunk(next_lap) != shrunk(next_probe) != shrunk(one)


def test_what_is_no_picture_is_refused():
    with pytest.raises(InputError, match="holds no picture"):
        of_rows([Row(messages=(Message("user", (Picture("data:image/png;base64,AAAA"),)),))])
    with pytest.raises(InputError, match="--workload vision"):
        read_rows(TrafficSpec(image_size="64"))


@pytest.mark.parametrize(("engine", "task"), [("vllm", "embed"), ("vllm", "rerank"), ("sglang", "rerank")])
def test_texts_are_scored_by_inputs_and_their_quality_by_what_comes_back(lab, engine, task):
    spec = TrafficSpec(workload="embed")
    workload = prepare(spec, read_rows(spec), None, task=task)
    with serving(lab, engine, ttft_ms=20) as server:
        probe = replace(server, workload=workload).probe(Plan(2, requests=6))
        reference = vectors.make_reference(server.endpoint, workload)
        assert vectors.check(server.endpoint, workload, reference, 0.05).distance < 1e-6
    assert probe.inputs_per_s == pytest.approx(48 / probe.window_s)
    assert (probe.ttft_ms.p50, probe.tpot_ms.p50, probe.e2e_ms.p50 >= 20) == (None, None, True)
    with serving(lab, engine, fault="damaged") as server:
        assert not vectors.check(server.endpoint, workload, reference, 0.05).passed


def test_vectors_that_all_point_one_way_are_judged_by_what_sets_them_apart():
    old = 10 + np.random.default_rng(0).normal(size=(32, 64))
    assert vectors.moved_share(old, old + 0.1) < 0.05 < vectors.moved_share(old, old[::-1])
    assert vectors.moved_share(old, old * np.nan) == vectors.moved_share(old, old[:, :8]) == 1
