import json
import re
import shlex
import subprocess
import sys

import pytest
import typer
from msgspec.structs import replace
from typer.testing import CliRunner

import autotune
from autotune.cli.main import app
from autotune.errors import AutotuneError, InputError
from autotune.store.folder import Folder
from tests import samples
from tests.standin.lab import write_model

COMMAND_R_PLUS = {
    "model_type": "cohere",
    "hidden_size": 12288,
    "intermediate_size": 33792,
    "num_hidden_layers": 64,
    "num_attention_heads": 96,
    "vocab_size": 256000,
}


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_help_imports_nothing_heavy():
    code = "import sys, autotune.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "optuna", "numpy", "pydantic", "rich"} & set(loaded)


def commands(group=None, words="autotune"):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        is_group = hasattr(command, "commands")
        yield from commands(command, f"{words} {name}") if is_group else [(f"{words} {name}", command)]


@pytest.mark.parametrize(("words", "command"), list(commands()), ids=[words for words, _ in commands()])
def test_help_opens_with_examples_that_parse(words, command):
    shown = invoke(*words.split()[1:], "--help").stdout
    examples = [line for line in shown.partition("Usage:")[0].splitlines() if line.startswith(words)]
    assert 2 <= len(examples) <= 3 and not re.search(r"<(bool|str|int|float|path|list)", shown)
    for example in examples:
        command.make_context(words, shlex.split(example.removeprefix(words).partition(" && ")[0]))
    # Some releases of typer take a flag's spelling from its metavar.
    assert all(flag == flag.lower() for option in command.params for flag in option.opts)


def test_the_common_options_come_first():
    common, _, rest = invoke("run", "--help").stdout.partition("Common options:")[2].partition("\n\n")
    assert "--baseline" in common and "--sampler" in rest


def test_plan_shows_what_cannot_hold_a_model_and_the_ceiling(tmp_path):
    arguments = ["plan", "--model", write_model(tmp_path, **COMMAND_R_PLUS), "--gpus", 8, "--gpu-type", "h100"]
    plan = json.loads(invoke(*arguments, "--json").stdout)
    plain = {
        each["knobs"]["tensor-parallel-size"]: each for each in plan["candidates"] if not each["knobs"]["quantization"]
    }
    assert {size: each["fits"] for size, each in plain.items()} == {1: False, 2: False, 4: True, 8: True}
    assert plain[8]["max_decode_tok_per_s"] == pytest.approx(130, rel=0.02)
    assert plan["candidates"][0]["fits"]
    assert not plan["default"]["fits"]
    assert plan["default"]["reason"] in invoke(*arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--slo", "fast"], 2, "ttft_p95=500ms"),
        (["--workload", "chta"], 2, "Did you mean chat"),
        (["--engine", "vlm"], 2, "Did you mean vllm"),
        (["--set", "max-num-seq=8"], 2, "Did you mean max-num-seqs"),
        (["--set", "port=80"], 2, "sets --port itself"),
        (["--input-tokens", 9000], 2, "longest request"),
        (["--baseline", "python app.py"], 2, "starts no engine"),
        (["--gpus", 4], 2, "1 are free"),
        (["--ray-address", "127.0.0.1:9"], 1, "Nothing answers"),
        (["--engine-path", "nowhere"], 1, "autotune engine install vllm"),
        (["--set", "gpu-memory-utilization=0.01"], 1, "cannot serve this model here"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_input_is_refused_before_any_launch(lab, monkeypatch, arguments, code, said):
    lab.enter(monkeypatch)
    with pytest.raises(AutotuneError, match=said) as refusal:
        invoke("run", "--model", lab.model, *arguments)
    assert refusal.value.exit_code == code
    assert not lab.events()
    assert not (lab.path / "runs").exists()


def test_a_study_is_shown_exported_and_reported_by_name(tmp_path):
    result = samples.study(tmp_path / "one", model="org/[red]model")
    where = ["one", "--dir", tmp_path]
    assert "org/[red]model" in invoke("show", *where).stdout
    assert "org/[red]model" in invoke("list", "--dir", tmp_path).stdout
    assert json.loads(invoke("show", *where, "--json").stdout) == json.loads(
        json.dumps(autotune.load(result.study).to_dict())
    )
    assert "32" in invoke("export", *where, "--trial", 0, "--load", 32, "--format", "json").stdout
    assert invoke("report", *where, "--format", "md").stdout.strip() == str(result.study / "report.md")
    with pytest.raises(InputError, match="Choose from: 1, 32"):
        invoke("export", *where, "--trial", 0, "--load", 5)
    with pytest.raises(InputError, match="Did you mean one"):
        invoke("show", "onr", "--dir", tmp_path)


def test_the_nights_of_a_job_are_listed_under_names_that_open_them(tmp_path):
    samples.study(tmp_path / "chat/nights/first")
    assert "chat/nights/first" in invoke("list", "--dir", tmp_path).stdout
    assert len(json.loads(invoke("list", "--dir", tmp_path / "chat", "--json").stdout)["studies"]) == 1
    assert "The search" in invoke("show", "chat/nights/first", "--dir", tmp_path).stdout


def test_a_stored_study_is_sized_for_another_demand_and_price(tmp_path):
    study = samples.study(tmp_path).study
    fleets = [
        json.loads(invoke("show", study, "--demand", demand, "--gpu-price", 2, "--json").stdout)["winner"]["fleet"]
        for demand in (100, 1000)
    ]
    assert fleets[0]["gpus"] < fleets[1]["gpus"] == fleets[1]["price_per_hour"] / 2
    assert f"{fleets[1]['gpus']} GPUs" in invoke("report", study, "--demand", 1000, "--format=md", "-o", "-").stdout
    assert autotune.load(study).winner.fleet is None


def test_compare_says_when_studies_are_not_comparable(tmp_path):
    old, new = (samples.study(tmp_path / name) for name in "ab")
    assert invoke("compare", old.study, new.study).stdout.startswith("no_clear_change")
    Folder(new.study).save(replace(new.manifest, workload_digest="other", driver="590"))
    said = invoke("compare", old.study, new.study).stdout
    assert said.startswith("not_comparable")
    assert "driver: 580.65 -> 590" in said


def test_a_failed_install_leaves_the_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path))
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/kept").touch()
    (wheel := tmp_path / "vllm-1.0-py3-none-any.whl").write_text("not a wheel")
    with pytest.raises(AutotuneError, match="install failed"):
        invoke("engine", "install", "vllm", "--wheel", wheel)
    assert (tmp_path / "vllm/kept").exists()
    with pytest.raises(InputError, match="community build"):
        invoke("engine", "install", "lmdeploy", "--community-build")
