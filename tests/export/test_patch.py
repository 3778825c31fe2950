"""A patch of the user's own file."""

import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from autotune import StudySpec
from autotune.engines import ENGINES
from autotune.errors import InputError
from autotune.export import export
from autotune.jobs.understood import Understood
from autotune.records import Config, Image, Installed
from autotune.spec.command import flags_to_knobs, parse_command
from autotune.spec.deployed.read import read_deployed
from tests import samples
from tests.spec.deployments import ALL, COMPOSE, KUBERNETES, SCRIPTS

TODAY = {"tensor-parallel-size": 2, "max-num-seqs": 64}
ODD = ['{"method":"ngram","n":[1,2]}', "it's $HOME #1 100%", 'a: "b" \\ $(c)', "8k", "off", "-x"]
FLAGS = st.fixed_dictionaries(
    {"tensor-parallel-size": st.sampled_from([2, 1, 4, 8])},
    optional={
        "max-num-seqs": st.sampled_from([64, 8, 256]),
        "enforce-eager": st.booleans(),
        "kv-cache-dtype": st.just("fp8"),
        "gpu-memory-utilization": st.just(0.95),
        "speculative-config": st.sampled_from(ODD),
        "cudagraph-capture-sizes": st.just(["1", "8"]),
    },
)
VARIABLES = st.dictionaries(st.sampled_from(["NCCL_DEBUG", "VLLM_MODE"]), st.sampled_from(["INFO", "1", *ODD[:3]]))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return samples.study(tmp_path_factory.mktemp("study"), trials=2)


def patch_of(result, file, flags, variables=(), knobs=(), engine="vllm", **options):
    """Of a study of 8 GPUs with this baseline, whose winner has these flags."""
    samples.amend(result, spec=StudySpec(baseline=str(file)))
    trial = result.trials[1]
    trial.flags = flags | {f"env:{name}": value for name, value in dict(variables).items()}
    trial.config, trial.gpus_per_replica = (
        Config(engine, trial.flags | dict(knobs)),
        flags.get("tensor-parallel-size", 1),
    )
    trial.replicas = 8 // trial.gpus_per_replica
    return export(result, result.deployment(trial), "patch", **options)


def saved(folder, text):
    subprocess.run(["git", "init", "-q", "--template=", folder], check=True)
    (folder / "ops").mkdir(exist_ok=True)
    (file := folder / "ops/my chat").write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def applied(file, patch):
    if "needs no change" not in patch:
        done = subprocess.run(["git", "apply"], input=patch.encode(), cwd=file.parents[1], capture_output=True)
        assert done.returncode == 0, (done.stderr, patch)
    return Understood.of(read_deployed(str(file), {}))


def texts(node):
    """The values that Kubernetes takes only as text."""
    if isinstance(node, dict):
        yield from [*node.get("args", []), *([node["value"]] if "value" in node else [])]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from texts(child)


def under_bash(folder, script):
    for name in "vllm", "python3":
        (folder / name).write_text('#!/bin/sh\nprintf "%s\\0" "$@" > argv; env -0 > variables\n')
        (folder / name).chmod(0o755)
    subprocess.run(["bash", "-c", f"{script}\nwait"], cwd=folder, env={"PATH": f"{folder}:/usr/bin:/bin"}, check=True)
    argv, variables = ((folder / name).read_text().split("\0")[:-1] for name in ("argv", "variables"))
    return [word for word in argv if word != "org/model"], dict(each.split("=", 1) for each in variables)


def changes(patch):
    return [line for line in patch.splitlines() if re.match(r"[-+](?!(--|\+\+) [ab]/)", line)]


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=6, phases=[Phase.generate])
@given(flags=FLAGS, variables=VARIABLES, ending=st.sampled_from(["\n", "\r\n"]))
def test_a_patched_file_reads_as_the_winner(result, name, flags, variables, ending):
    with tempfile.TemporaryDirectory() as folder:
        file = saved(Path(folder), ALL[name].replace("\n", ending))
        before = Understood.of(read_deployed(str(file), {}))
        after = applied(file, patch_of(result, file, flags, variables))
        text, size = file.read_bytes().decode(), flags["tensor-parallel-size"]
        assert (after.model, after.image, after.flags) == (before.model, before.image, flags)
        assert after.environment.items() >= ({"NCCL_DEBUG": "WARN"} | variables).items()
        assert after.gpus == (before.gpus and size)
        if before.replicas and (flags, after.environment) != (before.flags, before.environment):
            assert after.replicas == 8 // size
        assert [each for each in re.findall(r"# [^`\n]*", ALL[name]) if each not in text] == []
        assert "\n" not in text.replace(ending, "") or "\n" not in ALL[name]
        if name in KUBERNETES | COMPOSE:
            assert list(yaml.safe_load_all(text.replace("\t", " ")))
        if name in KUBERNETES:
            assert all(isinstance(each, str) for each in texts(list(yaml.safe_load_all(text.replace("\t", " ")))))
        if name in SCRIPTS and ending == "\n":
            argv, environment = under_bash(file.parent, text)
            assert (
                flags_to_knobs(parse_command(shlex.join(argv)).flags, ENGINES["vllm"].aliases).items() >= flags.items()
            )
            assert environment.items() >= variables.items()
        assert "needs no change" in export(result, result.deployment(result.trials[1]), "patch")


def test_a_manifest_changes_only_where_it_must(result, tmp_path):
    flags = {"tensor-parallel-size": 4, "kv-cache-dtype": "fp8", "max-num-batched-tokens": 2048}
    patch = patch_of(result, saved(tmp_path, ALL["k8s-block"]), flags, {"VLLM_MODE": "1"})
    assert [line[0] + line[1:].strip() for line in changes(patch)] == [
        *("-replicas: 4  # a whole machine", "+replicas: 2  # a whole machine"),
        *('-- "2"  # NVLink pairs', "-- --max-num-seqs=64", '+- "4"  # NVLink pairs'),
        *("+- --kv-cache-dtype", "+- fp8", "+- --max-num-batched-tokens", '+- "2048"'),
        *("+- name: VLLM_MODE", '+value: "1"'),
        *('-nvidia.com/gpu: "2"', '+nvidia.com/gpu: "4"', "-nvidia.com/gpu: 2", "+nvidia.com/gpu: 4"),
    ]


def test_a_script_has_its_variables_changed_where_they_are_defined(result, tmp_path):
    patch = patch_of(result, saved(tmp_path, ALL["continued"]), TODAY | {"max-num-seqs": 8, "enforce-eager": True})
    assert changes(patch) == ['-: "${BATCH:=64}"', '+: "${BATCH:=8}"', "+  --enforce-eager \\"]
    assert "starts 1 replica of 4" in patch


def test_a_variable_that_fills_in_two_flags_is_left_alone(result, tmp_path):
    file = saved(tmp_path, "N=2\nvllm serve org/model -tp $N --seed $N\n")
    applied(file, patch_of(result, file, {"tensor-parallel-size": 4, "seed": 2}))
    assert file.read_text() == "N=2\nvllm serve org/model -tp 4 --seed $N\n"


def test_a_deployment_that_is_larger_than_the_study_keeps_its_gpus(result, tmp_path):
    file = saved(tmp_path, ALL["k8s-block"].replace("replicas: 4", "replicas: 20"))
    assert applied(file, patch_of(result, file, TODAY | {"tensor-parallel-size": 4})).replicas == 10


def test_a_demand_sets_the_replicas_whatever_the_file_had(result, tmp_path):
    file = saved(tmp_path, ALL["k8s-block"].replace("replicas: 4", "replicas: 20"))
    patch_of(result, file, TODAY)
    samples.amend(result, spec={"demand": 1})
    assert applied(file, export(result, result.deployment(result.trials[1]), "patch")).replicas == 1


@pytest.mark.parametrize(("options", "is_warned"), [("", True), ("--ipc=host", False), ("--shm-size 2g", False)])
def test_a_container_with_less_shared_memory_than_its_trials_is_warned(result, tmp_path, options, is_warned):
    file = saved(tmp_path, f"docker run {options} vllm/vllm-openai org/model\n")
    assert ("/dev/shm" in patch_of(result, file, {"seed": 2})) == is_warned


def test_a_relative_path_stays_whichever_folder_the_export_is_made_in(result, tmp_path, monkeypatch):
    file = saved(tmp_path, "vllm serve org/model --chat-template chat.jinja\n")
    (template := file.with_name("chat.jinja")).touch()
    monkeypatch.chdir(file.parent)
    patch = patch_of(result, file, {"chat-template": str(template), "seed": 1})
    monkeypatch.chdir(tmp_path)
    assert export(result, result.deployment(result.trials[1]), "patch") == patch
    assert changes(patch)[1] == "+vllm serve org/model --chat-template chat.jinja --seed 1"


def test_equal_engines_are_all_changed(result, tmp_path):
    file = saved(tmp_path, "".join(f"vllm serve org/model --port {port} &\n" for port in (1, 2)))
    assert applied(file, patch_of(result, file, {"seed": 1})).replicas == 2
    with pytest.raises(InputError, match="starts 2 engines one by one"):
        patch_of(result, file, {"tensor-parallel-size": 4})


def test_another_checkpoint_and_another_image(tmp_path):
    result, file = samples.study(tmp_path / "study", trials=2), saved(tmp_path, ALL["k8s-block"])
    pinned = f"vllm/vllm-openai:v0.35.0@sha256:{'a' * 64}"
    samples.amend(result, checkpoints={"org/fp8": None})
    samples.amend(result, images={"new": Installed("vllm", "0.35.0", image=Image("new", pinned, "sha256:b"))})
    after = applied(file, patch_of(result, file, TODAY, knobs={"checkpoint": "org/fp8", "image": "new"}))
    assert (after.model, after.image) == ("org/fp8", pinned)
    assert after.flags == TODAY | {"served-model-name": "org/model"} and "  # pinned" in file.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig"])
def test_a_file_keeps_its_encoding(result, tmp_path, encoding):
    text = "vllm serve org/model --seed 1\r\n# Für\xa0alle"
    file = saved(tmp_path, text.encode(encoding))
    applied(file, patch_of(result, file, {"seed": 7}))
    assert file.read_bytes() == text.replace("1", "7").encode(encoding)


def test_what_cannot_be_patched_is_refused(tmp_path):
    result, file = samples.study(tmp_path / "study", trials=2), saved(tmp_path, ALL["one-line"])
    with pytest.raises(InputError, match="had no --baseline"):
        export(result, result.winner, "patch")
    with pytest.raises(InputError, match="given as text"):
        patch_of(result, ALL["one-line"], {"seed": 1})
    assert "--seed 1" in patch_of(result, ALL["one-line"], {"seed": 1}, baseline=str(file))
    with pytest.raises(InputError, match="differs from the study's baseline in max-num-seqs"):
        patch_of(result, "vllm serve org/model -tp 2", {"seed": 1}, baseline=str(file))
    samples.amend(result, engines=result.manifest.engines | {"sglang": Installed("sglang", "1.0")})
    with pytest.raises(InputError, match="this trial is of sglang"):
        patch_of(result, file, {}, engine="sglang")
    (tmp_path / "flags.yaml").write_text("seed: 1")
    with pytest.raises(InputError, match="take out --seed"):
        patch_of(result, saved(tmp_path, "vllm serve org/model --config ../flags.yaml"), {})
