"""Files as people save them give the clean file's result, or an error that names the cause."""

import gzip
import json
from pathlib import Path

import pytest

from autotune.errors import InputError
from autotune.spec import traffic
from autotune.spec.nightly import read_nightly
from autotune.spec.space import parse_space
from autotune.spec.study import StudySpec
from autotune.spec.traffic import read_traffic
from autotune.spec.workload import Row

SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "\n\n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
TRACE = [Row(input_tokens=1200, output_tokens=7, at_s=0), Row(input_tokens=30, output_tokens=9, at_s=1.5)]
CHAT = [Row(messages=(("user", "café?"),), reply="oui")]
WORKLOADS = {
    "azure.csv": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,1200,7\n2023-11-16 18:15:48.1805900,30,9\n",
        TRACE,
    ),
    "burst.csv": ("Timestamp,Model,Request tokens,Response tokens\n5,a,1200,7\n6,a,50,0\n6.5,a,30,9\n", TRACE),
    "sheet.csv": ('My export\n;;\nTime; Input Tokens; OUTPUT_TOKENS\n6,5;30;9\n;;\n5;"1,200";7.0\n', TRACE),
    "mooncake.jsonl": (
        '{"timestamp": 0, "input_length": 1200, "output_length": 7}\n'
        '{"timestamp": 1500, "input_length": 30, "output_length": 9}',
        TRACE,
    ),
    "sharegpt.json": (
        '[\n{"conversations": [{"from": "human", "value": "café?"}, {"from": "gpt", "value": "oui"}]}\n]',
        CHAT,
    ),
    "batch.jsonl": (
        '{"custom_id": "1", "body": {"messages": [{"role": "user", "content": [{"text": "café?"}]}], "max_tokens": 5}}',
        [Row(messages=(("user", "café?"),), output_tokens=5)],
    ),
    "numbers.csv": ('time,input_tokens,output_tokens\n"1,000.5",1.2E+03,7\n1002,30,9', TRACE),
    "strings.json": ('["a", "b"]', [Row("a"), Row("b")]),
    "wrapped.json": ('{\n "Prompts": [\n{"Prompt": "a"}]}', [Row("a")]),
    "lines.txt": ("one, two\nthree\n", [Row("one, two"), Row("three")]),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_files(tmp_path, name, saving):
    text, rows = WORKLOADS[name]
    (tmp_path / name).write_bytes(SAVINGS[saving](text))
    assert read_traffic(tmp_path / name) == rows


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", "", "No header"),
        ("a.csv", "input_tokens,output_tokens\n", "no requests"),
        ("a.csv", "input_tokens;output_tokens\n1.200;5", "line 2: '1.200' is not a count"),
        ("a.csv", "input_tokens,output_tokens\n1,200,5", "line 2 has more cells"),
        ("a.csv", "time,input_tokens\n01/02/2024 10:00,5", "not a clear time"),
        ("a.csv", "TIMESTAMP,ContextTokens\n45246.760949,5", "count of days"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2"),
        ("a.jsonl", '{"promt": "a"}', "found: promt"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "line 1"),
        ("a.json", '[{"prompt": "a"}, {', "item 2"),
        ("a.xlsx", "PK\x03\x04", "binary"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_workload_files_name_the_place_and_cause(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=said):
        read_traffic(tmp_path / name)


def test_a_large_file_is_sampled_from_end_to_end_and_keeps_its_longest_request(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_CHARACTERS", 1000)
    prompts = [f"{n:05}" + "x" * 50 * (n == 777) for n in range(5000)]
    (file := tmp_path / "many.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    kept = [row.prompt for row in read_traffic(file)]
    assert kept == sorted(kept)
    assert prompts[777] in kept
    assert len(kept) < 210
    assert kept[0] < "01500" < "03500" < kept[-1]


@pytest.mark.parametrize("saving", SAVINGS)
def test_study_and_space_files(tmp_path, saving):
    study = (
        "Model: org/café\nInput-Tokens: 64\nENGINE: vLLM; SGLang\nslo: {TTFT_p95: 0.5 s}\nspace: s.yaml\nset: [a_b=1]\n"
    )
    (tmp_path / "study.yaml").write_bytes(SAVINGS[saving](study))
    (tmp_path / "s.yaml").write_bytes(SAVINGS[saving]("--Max_Num_Seqs: {Low: 8, high: 24, step: 8}\n"))
    assert StudySpec.from_file(tmp_path / "study.yaml", gpus=2, set=["c=x"]) == StudySpec(
        model="org/café",
        input_tokens=64,
        gpus=2,
        engine=["vllm", "sglang"],
        slo="ttft_p95=500ms",
        space={"max-num-seqs": [8, 16, 24]},
        set={"a-b": 1, "c": "x"},
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model: a\nbugdet: 1h", "Did you mean budget"),
        ("model: a\nbudget: 30", "with a unit"),
        ("model: a\nmodel: b", "line 2: model is given twice"),
        ("model: a\nset:\n\tx: 1", "line 3"),
        ("- a", "key: value"),
        ("model: a\nslo: tpot=5ms", "ttft_p95"),
        ("model: a\nname: ../up", "cannot name a folder"),
        ("model: a\nset: {api-key: x}", "is a secret"),
        ("model: a\nobjective: latency", "--concurrency"),
        ("model: !!python/object/apply:os.getpid []", "line 1"),
        ("a: &a [*a]", "levels"),
        ("a: " + "[" * 5000, "levels"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_study_files(tmp_path, text, said):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=said):
        StudySpec.from_file(tmp_path / "study.yaml")


def test_the_examples_are_valid(pytestconfig):
    folder = Path(pytestconfig.rootpath, "studies")
    assert read_nightly(folder / "nightly.yaml").jobs
    assert parse_space(folder / "space.yaml")
    for file in set(folder.glob("*.yaml")) - {folder / "nightly.yaml", folder / "space.yaml"}:
        assert StudySpec.from_file(file).model


def test_yaml_keeps_text_as_text(tmp_path):
    (file := tmp_path / "study.yaml").write_text(
        "model: m\nrevision: 0123456\nname: 1.10\nlossless: yes\n"
        "set: {enforce-eager: yes, mode: off, code-revision: 1.10, share: 0.90, 'env:V': 2.50, json: {a: 0.50}}\n"
        "space: {choice: [on, off, auto], size: [2,048, 4,096], batch: [64,128,256]}"
    )
    spec = StudySpec.from_file(file)
    assert (spec.revision, spec.name, spec.lossless) == ("0123456", "1.10", True)
    assert list(spec.set.values()) == [True, "off", "1.10", 0.9, "2.50", '{"a":0.5}']
    assert [knob.values for knob in spec.space.values()] == [["on", "off", "auto"], [2048, 4096], [64, 128, 256]]
    file.write_text("model: m\nspace: {size: [8,192, 16,384]}")
    with pytest.raises(InputError, match="8,192 may be one number or two"):
        StudySpec.from_file(file)
