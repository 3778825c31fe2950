"""Workload files of many tools give their requests, or an error that names the cause and the remedy."""

import gzip
import json
from datetime import UTC

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.parquet import write_table

from autotune.errors import InputError
from autotune.measure.requests.workload import prepare
from autotune.spec.files import validate
from autotune.spec.study import StudySpec, TrafficSpec
from autotune.spec.traffic import read_traffic
from autotune.spec.workload import Message, Picture, Row
from tests.spec.savings import SAVINGS

DATA_URL = "data:image/png;base64,AAAA"
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
TOOLS = ({"type": "function", "function": FUNCTION},)
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


def user(*parts):
    return Message("user", parts)


def answer(text):
    return Message("assistant", (text,))


def said(*texts):
    return [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.jsonl", columns=()):
        (tmp_path / name).write_text(text)
        return read_traffic(tmp_path / name, columns=TrafficSpec(workload=name, columns=columns).columns)

    return read


TRACE = [Row(input_tokens=1200, output_tokens=7, at_s=0), Row(input_tokens=30, output_tokens=9, at_s=1.5)]
WORKLOADS = {
    "azure.csv": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,1200,7\n2023-11-16 18:15:48.1805900,30,9\n",
        TRACE,
    ),
    "burst.csv": ("Timestamp,Request tokens,Response tokens\n5,1200,7\n6,50,0\n6.5,30,9\n", TRACE),
    "sheet.csv": ('My export\n;;\nTime; Input Tokens; OUTPUT_TOKENS\n6,5;30;9\n;;\n5;"1,200";7.0\n', TRACE),
    "mooncake.jsonl": (
        '{"timestamp": 0, "input_length": 1200, "output_length": 7}\n'
        '{"timestamp": 1500, "input_length": 30, "output_length": 9}',
        TRACE,
    ),
    "sharegpt.json": (
        '[\n{"conversations": [{"from": "human", "value": "café?"}, {"from": "gpt", "value": "oui"}]}\n]',
        [Row(messages=(user("café?"),), reply="oui")],
    ),
    "batch.jsonl": (
        '{"custom_id": "1", "body": {"messages": [{"role": "user", "content": [{"text": "café?"}]}], "max_tokens": 5}}',
        [Row(messages=(user("café?"),), output_tokens=5)],
    ),
    "numbers.csv": ('time,input_tokens,output_tokens\n"1,000.5",1.2E+03,7\n1002,30,9', TRACE),
    "trace.txt": ("Timestamp\tInput tokens\tOutput tokens\n0\t1200\t7\n1.5\t30\t9", TRACE),
    "strings.json": ('["a", "b"]', [Row("a"), Row("b")]),
    "wrapped.json": ('{\n "Prompts": [\n{"Prompt": "a"}]}', [Row("a")]),
    "versioned.json": ('{"version": 1, "requests": [{"prompt": "a"}]}', [Row("a")]),
    "lines.txt": ("one, two\nthree\n", [Row("one, two"), Row("three")]),
    "commas.txt": ("Question, or remark\nA, B\n", [Row("Question, or remark"), Row("A, B")]),
    "quotes.csv": ('prompt,id\n"a ""b""",1\n5" nail,2\n"c" d,3', [Row('a "b"'), Row('5" nail'), Row("c d")]),
    "cells.csv": ('messages\n"[{""role"": ""user"", ""content"": ""a""}]"', [Row(messages=(user("a"),))]),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    text, rows = WORKLOADS[name]
    for saving, save in SAVINGS.items():
        (tmp_path / name).write_bytes(save(text))
        assert read_traffic(tmp_path / name).rows == rows, saving


SYSTEM = Message("system", ("s",))
AGENT = Row(
    messages=(
        SYSTEM,
        user("q"),
        Message("assistant", (), {"tool_calls": [CALL]}),
        Message("tool", ("r",), {"tool_call_id": "c"}),
    ),
    tools=TOOLS,
)
TALK = (user("a"), answer("b"), user("c"))
UNANSWERED = (user("a"), Message("assistant", None), user("c"))
USAGE = {"prompt_tokens": 90, "completion_tokens": 7, "total_tokens": 97}
CHOICES = [{"index": 0, "message": {"role": "assistant", "content": "b"}}]
RECORDS = {
    "alpaca": ({"instruction": "a", "input": "b", "output": "c", "text": "### a b c"}, Row("a\n\nb", reply="c")),
    "dolly": ({"instruction": "a", "context": "b", "response": "c", "category": "d"}, Row("a\n\nb", reply="c")),
    "orca": ({"system_prompt": "s", "question": "a", "response": "b"}, Row(messages=(SYSTEM, user("a")), reply="b")),
    "mmlu": ({"question": "q", "choices": ["a", "b"]}, Row("q\n\na\n\nb")),
    "history": ({"instruction": "c", "history": [["a", "b"]]}, Row(messages=TALK)),
    "guidellm": ({"prompt": "a", "output_tokens_count": 3}, Row("a", output_tokens=3)),
    "aiperf": ({"text_input": "a", "output_length": 3}, Row("a", output_tokens=3)),
    "produced": ({"prompt": "a", "output_tokens": 20, "max_tokens": 99}, Row("a", output_tokens=20)),
    "answered": ({"max_tokens": 99, "prompt": "a", "completion": "b"}, Row("a", reply="b")),
    "cut": ({"prompt": "a", "answer": "b c d", "max_tokens": 2}, Row("a", reply="b c d", output_tokens=2)),
    "json answer": ({"prompt": "a", "response": '{"b": 1}'}, Row("a", reply='{"b": 1}')),
    "a user's id": ({"user": "u7", "input_tokens": 5}, Row(input_tokens=5)),
    "a request": ({"messages": said("a", "b", "c")}, Row(messages=TALK)),
    "a transcript": (
        {"prompt": "a", "messages": said("a", "b", "c", "d")},
        Row(messages=TALK, reply="d", is_conversation=True),
    ),
    "sharegpt": (
        {"conversations": [{"from": who, "value": x} for who, x in zip(["human", "gpt", "human"], "abc", strict=True)]},
        Row(messages=TALK, is_conversation=True),
    ),
    "pairs": (
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        Row(messages=TALK, reply="d", is_conversation=True),
    ),
    "mt-bench": ({"question_id": 1, "turns": ["a", "c"]}, Row(messages=UNANSWERED, is_conversation=True)),
    "one turn": ({"turns": [{"content": "a"}]}, Row(messages=(user("a"),))),
    "aiperf turns": (
        {"session_id": "1", "turns": [{"text": "a", "output_length": 4}, {"texts": ["c"], "delay": 1500}]},
        Row(messages=UNANSWERED, is_conversation=True, output_tokens=4, think_s=1.5),
    ),
    "openai": (
        {
            "messages": [
                {"role": "developer", "content": "s"},
                {"role": "user", "content": "q"},
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c", "content": "r"},
            ],
            "tools": TOOLS,
            "tool_choice": "auto",
            "stream": True,
        },
        AGENT,
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "s"}],
            "messages": said(
                "q",
                [{"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}],
                [{"type": "tool_result", "tool_use_id": "c", "content": "r"}],
            ),
            "tools": [{"name": "f", "description": "d", "input_schema": {"type": "object"}}],
        },
        AGENT,
    ),
    "responses": (
        {
            "instructions": "s",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "q"}]},
                {"type": "function_call", "call_id": "c", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c", "output": "r"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
        },
        AGENT,
    ),
    "functions": (
        {
            "messages": [*said("a"), {"role": "assistant", "function_call": CALL["function"]}],
            "functions": [FUNCTION],
        },
        Row(messages=(user("a"),), tools=TOOLS, reply='{"name": "f", "arguments": {"x": 1}}'),
    ),
    "image": (
        {"messages": said([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": DATA_URL}}])},
        Row(messages=(user("a", Picture(DATA_URL)),)),
    ),
    "anthropic's image": (
        {
            "messages": said(
                [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]
            )
        },
        Row(messages=(user(Picture(DATA_URL)),)),
    ),
    "llava": (
        {"image": DATA_URL, "conversations": [{"from": "human", "value": "a<image>b"}]},
        Row(messages=(user("a", Picture(DATA_URL), "b"),)),
    ),
    "settings": (
        {"model": "lora", "prompt": "a", "temperature": 0, "extra_body": {"top_k": "5"}, "response_format": {"a": 1}},
        Row("a", model="lora", settings={"temperature": 0, "top_k": 5, "response_format": {"a": 1}}),
    ),
    "embedding": ({"url": "/v1/embeddings", "body": {"input": ["a", "b"]}}, Row(documents=("a", "b"))),
    "rerank": ({"query": "q", "documents": ["a", {"text": "b"}]}, Row("q", documents=("a", "b"))),
    "instructed rerank": ({"instruction": "i", "query": "q", "texts": ["a"]}, Row("i\n\nq", documents=("a",))),
    "logged rerank": (
        {"query": "q", "documents": ["a"], "usage": {"prompt_tokens": 9}},
        Row("q", documents=("a",), input_tokens=9),
    ),
    "a count of turns": ({"instruction": "a b", "input": "b", "turns": 1}, Row("a b\n\nb")),
    "retyped ids": ({"input_length": 600, "hash_ids": ["1", 2.0]}, Row(input_tokens=600, blocks=(1, 2))),
    "labelled choices": ({"question": "a", "choices": [{"label": "A", "text": "b"}]}, Row("a")),
    "langfuse": (
        {"input": said("a"), "output": "b", "usage": {"input": 90, "output": 7}},
        Row(messages=(user("a"),), reply="b", input_tokens=90, output_tokens=7),
    ),
    "a response": (
        {"object": "chat.completion", "created": 1700000000, "model": "m", "choices": CHOICES, "usage": USAGE},
        Row(reply="b", input_tokens=90, output_tokens=7, at_s=0, model="m"),
    ),
    "a batch's output": (
        {"custom_id": "1", "response": {"status_code": 200, "body": {"usage": USAGE}}, "error": None},
        Row(input_tokens=90, output_tokens=7),
    ),
    "a log": (
        {
            "request": json.dumps({"model": "m", "messages": said("a", "b", "c"), "max_tokens": 99}),
            "response": {"model": "m-2024", "choices": CHOICES, "usage": USAGE},
        },
        Row(messages=TALK, reply="b", input_tokens=90, output_tokens=7, model="m"),
    ),
    "a response of the Responses API": (
        {
            "object": "response",
            "instructions": "s",
            "text": {"format": {"type": "text"}},
            "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "b"}]}],
            "usage": {"input_tokens": 90, "output_tokens": 7},
        },
        Row(reply="b", input_tokens=90, output_tokens=7),
    ),
    "anthropic's response": (
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": "b"}],
            "usage": {"input_tokens": 10, "cache_creation_input_tokens": 80, "output_tokens": 7},
        },
        Row(reply="b", input_tokens=90, output_tokens=7),
    ),
    "embeddings' response": (
        {
            "data": [{"embedding": [0.5], "index": 0}],
            "object": "list",
            "usage": {"prompt_tokens": 9, "completion_tokens": 0},
        },
        Row(input_tokens=9),
    ),
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_of_each_known_form_is_read_whole(read, name):
    record, row = RECORDS[name]
    traffic = read(lines(record))
    assert traffic.rows == [row]
    assert not [note for note in traffic.notes if "Left out" in note]


def test_what_is_left_out_is_named_and_counted(read):
    audio = [{"type": "text", "text": "a"}, {"type": "input_audio", "input_audio": {"data": "AAAA"}}]
    traffic = read(
        lines(
            {"messages": said(audio), "n": 4, "stop": ["x"], "tools": [{"type": "web_search"}], "id": 1},
            {"prompt": "b", "n": 1, "stop": "y", "logprobs": False, "tool_choice": "required", "seed": "task"},
            {"prompt": "c", "article": "d"},
            {"custom_id": "4", "response": None, "error": {"code": "timeout"}},
            {"conversations": []},
            {"conversations": [{"from": "gpt", "value": "Hello"}]},
        )
    )
    assert len(traffic.rows) == 3
    assert traffic.notes == (
        "a.jsonl: 1 of 6 records are of requests that failed, and were left out.",
        "a.jsonl: 2 of 6 records ask nothing, and were left out.",
        "a.jsonl: Left out, each from so many of 6 records: stop (2), a seed that is not valid (1), audio (1), n (1), "
        "tool_choice (1), tools that are not functions (1).",
        "a.jsonl: Ignored fields: article (1). If one is part of the request, name it, as in --columns prompt=FIELD.",
    )


def test_an_image_file_is_found_from_the_workloads_folder(read, tmp_path):
    (tmp_path / "a b.png").touch()
    rows = read(lines({"prompt": "a", "image_files": ["a b.png", (tmp_path / "a b.png").as_uri()]})).rows
    assert rows == [Row(messages=(user(*[Picture(str(tmp_path / "a b.png"))] * 2, "a"),))]


@pytest.mark.parametrize(
    ("column", "first", "last", "columns"),
    [
        ("timestamp", 1_700_000_000, 1_700_000_002, ""),
        ("timestamp", 1_700_000_000_000, 1_700_000_002_000, ""),
        ("timestamp", 1_700_000_000_000_000, 1_700_000_002_000_000, ""),
        ("created", 1_700_000_000_000_000_000, 1_700_000_002_000_000_000, ""),
        ("Arrival time (ms)", 0, 2000, ""),
        ("timestampMicros", 0, 2_000_000, ""),
        ("timestamp", 0, 2000, "timestamp=ms"),
        ("when", 0, 2000, "Timestamp = when:milliseconds"),
    ],
)
def test_the_unit_of_times_is_told_by_their_size_their_name_or_the_user(read, column, first, last, columns):
    rows = read(f"{column},input_tokens\n{last},2\n{first},1", "a.csv", columns).rows
    assert [(row.input_tokens, row.at_s) for row in rows] == [(1, 0), (2, pytest.approx(2))]


def test_bailians_trace_has_seconds_small_blocks_and_sessions(read):
    turns = [(0, -1, 0, [1, 2, 3]), (1, -1, 30, [1, 4, 5]), (2, 0, 45, [1, 2, 3, 6]), (3, 2, 60, [1, 2, 3, 6, 7])]
    names = "chat_id", "parent_chat_id", "timestamp", "hash_ids"
    traffic = read(lines(*(dict(zip(names, turn, strict=True), input_length=16 * len(turn[3]) - 5) for turn in turns)))
    assert traffic.block_tokens == 16
    assert [(row.at_s, row.session) for row in traffic.rows] == [(0, "0"), (30, None), (45, "0"), (60, "0")]


@pytest.mark.parametrize(("tokens", "ids", "block"), [(6955, 14, 512), (640, 10, 64), (2000, 1, 512), (100, 1, 512)])
def test_the_size_of_a_block_follows_from_the_lengths(read, tokens, ids, block):
    assert read(lines({"input_length": tokens, "hash_ids": list(range(ids))})).block_tokens == block


def test_rows_with_one_session_id_are_its_turns(read):
    records = [
        {"session_id": 7, "messages": said("a", "b")},
        {"session_id": 8, "messages": said("a", "b", "c", "d")},
        {"session_id": "7", "messages": said("a", "b", "c", "d"), "delay": 250},
    ]
    found = [(row.session, row.is_conversation, row.think_s) for row in read(lines(*records)).rows]
    assert found == [("7", False, None), (None, True, None), ("7", False, 0.25)]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(500, 5000), st.floats(0, 0.8)), min_size=1, max_size=5))
def test_cached_tokens_become_prompts_that_share_as_much(tmp_path_factory, kinds):
    usages = [{"prompt_tokens": n, "prompt_tokens_details": {"cached_tokens": int(n * share)}} for n, share in kinds]
    file = tmp_path_factory.mktemp("log") / "a.jsonl"
    file.write_text(lines(*({"usage": usage} for usage in usages * 40)))
    shared = prepare(TrafficSpec(output_tokens=1), read_traffic(file), None).lengths.shared
    assert shared == pytest.approx(sum(n * share for n, share in kinds) / sum(n for n, _ in kinds), abs=0.01)


def test_parquet_holds_lists_images_and_times(tmp_path):
    times = pyarrow.array([1_700_000_000_000_000_123, 1_700_000_001_500_000_456], pyarrow.timestamp("ns", UTC))
    images = [{"bytes": b"\0\0\0", "path": None}, None]
    write_table(pyarrow.table({"messages": [said("a"), said("b")], "image": images, "time": times}), tmp_path / "a")
    assert read_traffic(tmp_path / "a").rows == [
        Row(messages=(user(Picture(DATA_URL), "a"),), at_s=0),
        Row(messages=(user("b"),), at_s=1.5),
    ]
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read_traffic(tmp_path / "a")


TWO_WAYS = [
    (lines({"prompt": "a", "text": "b"}), "both prompt and text", "prompt=text", Row("b")),
    (lines({"prompt": "a", "messages": said("b")}), "both prompt and messages", "messages=none", Row("a")),
    (lines({"input_tokens": 1, "prompt_tokens": 2}), "both", "input_tokens=prompt_tokens", Row(input_tokens=2)),
    (lines({"input": 5}), "input_tokens=input", "input_tokens=input", Row(input_tokens=5)),
    ("input,x\n5,a", "only numbers", "input_tokens=input", Row(input_tokens=5)),
    ("input,x\n5,a", "only numbers", "prompt=input", Row("5")),
    ("prompt_len,output\n5,6", "only numbers", "output_tokens=output", Row(input_tokens=5, output_tokens=6)),
    ("Frage,x\na,b", "No header", "prompt=frage", Row("a")),
    (lines({"stats": {"in": 5}}), "found: stats", "input_tokens=stats.in", Row(input_tokens=5)),
    (
        lines(*[{"prompt": "a", "think_time": 2, "session": 1}] * 2),
        "delay=UNIT",
        "delay=s",
        Row("a", think_s=2, session="1"),
    ),
    (
        lines({"input_length": 100, "hash_ids": [1] * 10}),
        "block_tokens=16",
        "block_tokens=10",
        Row(input_tokens=100, blocks=(1,) * 10),
    ),
]


@pytest.mark.parametrize(("text", "refusal", "columns", "last"), TWO_WAYS, ids=[case[2] for case in TWO_WAYS])
def test_what_could_be_read_in_two_ways_is_refused_until_columns_say_which(read, text, refusal, columns, last):
    with pytest.raises(InputError, match=refusal):
        read(text, "a")
    assert read(text, "a", columns).rows[-1] == last


def test_columns_are_the_same_from_flags_and_from_a_study_file(tmp_path, read):
    (tmp_path / "study.yaml").write_text("model: m\nworkload: w\ncolumns:\n  Input-Tokens: a\n  block_tokens: 16\n")
    flags = validate(StudySpec, {"model": "m", "workload": "w", "columns": ["input_tokens=a,", "block_tokens=16"]})
    assert StudySpec.from_file(tmp_path / "study.yaml") == flags
    assert StudySpec.of_stored(flags.stored()).columns == flags.columns
    for columns, refusal in {"promt=a": "Did you mean prompt", "prompt": "one column", "reply=b": "value in b"}.items():
        with pytest.raises(InputError, match=refusal):
            read('"a"', columns=columns)


@pytest.mark.parametrize(
    ("name", "text", "refusal"),
    [
        ("a.csv", "", "No header"),
        ("a.csv", "input_tokens,output_tokens\n", "no requests"),
        ("a.csv", "input_tokens;output_tokens\n1.200;5", "line 2: '1.200' is not a count"),
        ("a.csv", "input_tokens,output_tokens\n1,200,5", "line 2: it has more cells"),
        ("a.csv", 'prompt,max_tokens\n"a,1\nb,2\n', "line 2: a quote is opened"),
        ("a.csv", 'prompt,max_tokens\n"a\nb",1\n"c,2', "line 4: a quote is opened"),
        ("a.csv", 'prompt,max_tokens\n"a,1\n"b",2\n', "line 2: a quote is opened"),
        ("a.csv", "prompt,prompt\na,b", "two columns are named prompt"),
        ("a.jsonl", '{"prompt": "a"}' + '\n{"prompt": ' * 2, "line 2: .* 2 of 3 records"),
        ("a.jsonl", '{"promt": "a"}', "found: promt"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "line 1: the JSON is nested"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "item 1: the JSON is nested"),
        ("a.jsonl", '{"prompt": "a", "logit_bias": ' + '{"a":' * 200 + "1" + "}" * 201, "nested more than 100"),
        ("a.json", '[{"prompt": "a"}, {', "item 2"),
        ("a.jsonl", lines({"prompt": "a", "image": "http://127.0.0.1:9/a.png"}), "line 1: .* Download it"),
        ("a.jsonl", lines({"prompt": "a", "image": "gone.png"}), "'gone.png' is no file"),
        ("a.jsonl", lines({"prompt": "a", "image": "data:image/png"}), "holds no image"),
        ("a.xlsx", "PK\x03\x04", "binary"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_place_and_cause(read, name, text, refusal):
    with pytest.raises(InputError, match=refusal):
        read(text, name)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_a_damaged_gzip_file_is_named_as_that(tmp_path, name):
    prompts = [f"{number:0200}x" for number in range(1000)]
    text = {"a.json": json.dumps(prompts), "a.jsonl": lines(*prompts), "a.csv": "\n".join(["prompt", *prompts])}[name]
    whole = gzip.compress(text.encode())
    for damaged in whole[:5], whole[:-100], whole[:10] + b"\xff" * 99, whole[:-8] + bytes(8):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(InputError, match="damaged gzip"):
            read_traffic(tmp_path / name)


NAMES = {name for record, _ in RECORDS.values() for name in record} | {"role", "content", "type", "tool_calls", "delay"}
WORDS = st.sampled_from(["", "a", "user", "assistant", "image", "function_call", "tool_use", "[1]", DATA_URL])
KEYS = st.sampled_from(sorted(NAMES))
VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.booleans() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@given(st.sampled_from([record for record, _ in RECORDS.values()]), st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_record_is_read_or_refused(tmp_path_factory, record, changes):
    file = tmp_path_factory.mktemp("any") / "a.jsonl"
    file.write_text(lines(record | changes))
    try:
        assert read_traffic(file).rows
    except InputError as error:
        assert str(file) in str(error)
