"""Files as people save them give the clean file's result, or an error that names the cause."""

from pathlib import Path

import pytest

from autotune.errors import InputError
from autotune.spec.nightly import read_nightly
from autotune.spec.space import parse_space
from autotune.spec.study import StudySpec
from tests.spec.savings import SAVINGS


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
