"""The winner, written into the user's own file."""

import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from autotune import StudySpec
from autotune.cli.main import app
from autotune.engines import ENGINES
from autotune.errors import InputError
from autotune.export import apply, export
from autotune.jobs.understood import Understood
from autotune.records import Config, Image, Installed
from autotune.spec.command import flags_to_knobs, parse_command
from autotune.spec.deployed.read import read_deployed
from autotune.store.folder import Folder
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


def winner(result, file, flags, variables=(), knobs=(), engine="vllm"):
    """Of a study of 8 GPUs with this baseline, whose winner has these flags."""
    samples.amend(result, spec=StudySpec(baseline=str(file)))
    trial = result.trials[1]
    trial.flags = flags | {f"env:{name}": value for name, value in dict(variables).items()}
    trial.config, trial.gpus_per_replica = (
        Config(engine, trial.flags | dict(knobs)),
        flags.get("tensor-parallel-size", 1),
    )
    trial.replicas = 8 // trial.gpus_per_replica
    return result, result.deployment(trial)


def patch_of(*study, baseline=None, **more):
    return export(*winner(*study, **more), "patch", baseline=baseline)


def saved(folder, text):
    subprocess.run(["git", "init", "-q", "--template=", folder], check=True)
    (folder / "ops").mkdir(exist_ok=True)
    (file := folder / "ops/my chat").write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def applied(file, patch):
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@settings(max_examples=4, phases=[Phase.generate])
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
        again = export(result, result.deployment(result.trials[1]), "patch")
        assert "needs no change" in again and applied(file, again) == after


def test_a_manifest_changes_only_where_it_must(result, tmp_path):
    flags = {"tensor-parallel-size": 4, "kv-cache-dtype": "fp8", "max-num-batched-tokens": 2048}
    text = ALL["k8s-block"].replace("      containers:", "      hostIPC: true\n      containers:")
    patch = patch_of(result, saved(tmp_path, text), flags, {"VLLM_MODE": "1"})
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
    assert "the result is for 4 replicas" in patch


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


@pytest.mark.parametrize("name", ["docker", "podman", "compose-folded", "k8s-block", "k8s-quoted", "k8s-json"])
def test_a_container_gets_the_shared_memory_that_the_winner_needs(result, tmp_path, name):
    file = saved(tmp_path, ALL[name])
    today = read_deployed(str(file)).container.shm_bytes
    assert applied(file, patch_of(result, file, TODAY | {"seed": 1})).container.shm_bytes == today
    more = applied(file, patch_of(result, file, TODAY | {"tensor-parallel-size": 4}))
    assert more.container.shm_bytes == (today or 16 << 30)
    assert applied(file, patch_of(result, file, TODAY | {"kv-offloading-size": 100})).container.shm_bytes == 116 << 30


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
    with pytest.raises(InputError, match="their GPUs one by one"):
        patch_of(result, file, {"tensor-parallel-size": 4})


def test_another_checkpoint_and_another_image(tmp_path):
    result, file = samples.study(tmp_path / "study", trials=2), saved(tmp_path, ALL["k8s-block"])
    pinned = f"vllm/vllm-openai:v0.35.0@sha256:{'a' * 64}"
    samples.amend(result, checkpoints={"org/fp8": None})
    samples.amend(result, images={"new": Installed("vllm", "0.35.0", image=Image("new", pinned, "sha256:b"))})
    after = applied(file, patch_of(result, file, TODAY, knobs={"checkpoint": "org/fp8", "image": "new"}))
    assert (after.model, after.image) == ("org/fp8", pinned)
    assert after.flags == TODAY | {"served-model-name": "org/model"} and "  # pinned" in file.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_keeps_its_encoding(result, tmp_path, encoding):
    text = "vllm serve org/model --seed 1\r\n# Für\xa0alle"
    file = saved(tmp_path, text.encode(encoding))
    apply(*winner(result, file, {"seed": 7}))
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


def test_the_command_changes_the_file_in_place_and_then_has_nothing_to_do(tmp_path):
    result, file = samples.study(tmp_path / "study", trials=2), saved(tmp_path, "vllm serve org/model --api-key k-1\n")
    file.chmod(0o750)
    (link := tmp_path / "link").symlink_to(file)
    samples.amend(result, spec=StudySpec(baseline=str(link)))
    Folder(result.study).save(result.manifest)
    first, second = (CliRunner().invoke(app, ["apply", str(result.study), "--trial", "1"]) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 0) and "needs no change" in second.stdout
    assert "set --max-model-len" in first.stdout and "k-1" not in first.output and "--api-key k-1" in file.read_text()
    assert Understood.of(read_deployed(str(link))).flags.items() >= result.trials[1].flags.items()
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o750 and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("v0.33.0", "v0.34.0", "the image"), ("org/model", "other/model", "the model"), ("WARN", "INFO", "NCCL_DEBUG")],
)
def test_a_file_that_has_changed_since_the_study_is_refused(result, tmp_path, old, new, named):
    study = winner(result, file := saved(tmp_path, ALL["k8s-block"]), TODAY | {"seed": 1})
    file.write_text(text := ALL["k8s-block"].replace(old, new))
    with pytest.raises(InputError, match=f"differs from the study's baseline in {named}"):
        apply(*study)
    assert file.read_text() == text


SCALER = "kind: HorizontalPodAutoscaler\nmetadata: {name: h}\nspec: {scaleTargetRef: {name: chat}}\n---\n"


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("compose-anchors", "    deploy:", "    container_name: chat\n    deploy:", "its container_name"),
        ("compose-anchors", "    deploy:", "    ports: ['127.0.0.1:80:8000']\n    deploy:", "its fixed port"),
        ("compose-anchors", "count: 2", "device_ids: ['0', '1']", "the GPUs that it names"),
        ("k8s-block", "apiVersion", f"{SCALER}apiVersion", "the HorizontalPodAutoscaler h sets"),
    ],
)
def test_replicas_that_could_not_be_deployed_are_named_and_left(result, tmp_path, name, old, new, cause):
    file = saved(tmp_path, ALL[name].replace(old, new))
    edited = apply(*winner(result, file, TODAY | {"tensor-parallel-size": 1}))
    after = read_deployed(str(file))
    assert (after.replicas, after.gpus) == (4, 1) and cause in " ".join(edited.notes)


def test_a_gpu_of_another_service_is_not_taken(result, tmp_path):
    other = "  other: {image: whisper, gpus: [{device_ids: ['3']}]}\n"
    file = saved(tmp_path, ALL["compose-folded"] + other)
    with pytest.raises(InputError, match=r"would take GPU 3.* by hand: set --tensor-parallel-size 4; "):
        apply(*winner(result, file, TODAY | {"tensor-parallel-size": 4}))


def test_a_compose_override_is_read_and_changed(result, tmp_path):
    (file := tmp_path / "compose.yaml").write_text(ALL["compose-folded"])
    text = "services:\n  chat:\n    command: org/model -tp 2 --max-num-seqs 32\n    environment: [VLLM_MODE=1]\n"
    (override := tmp_path / "compose.override.yaml").write_text(text)
    found = Understood.of(read_deployed(str(file)))
    assert (found.flags["max-num-seqs"], found.environment) == (32, {"NCCL_DEBUG": "WARN", "VLLM_MODE": "1"})
    apply(*winner(result, file, TODAY))
    assert (file.read_text(), override.read_text()) == (ALL["compose-folded"], text.replace("32", "64"))


# Two engines, of which the first is changed, and a helper. All three share what the name says.
SHARING = {
    "variables": """\
TP=2 BATCH="--max-num-seqs 64"
export NCCL_DEBUG=WARN CUDA_VISIBLE_DEVICES=0,1
vllm serve org/model -tp $TP --max-num-seqs 64 &
vllm serve org/other -tp $TP $BATCH &
python3 helper.py $((TP * 2))
""",
    "anchors": """\
x-size: &size "2"
x-environment: &environment {NCCL_DEBUG: WARN}
services:
  chat:
    image: &image vllm/vllm-openai:v0.33.0
    command: [org/model, -tp, *size, --max-num-seqs, &batch "64"]
    environment: {<<: *environment}
  other: {image: *image, command: [org/other, -tp, *size], environment: *environment}
  helper: {image: helper, command: [--batch, *batch]}
""",
    "a ConfigMap": """\
apiVersion: v1
kind: ConfigMap
metadata: {name: shared}
data: {TP: "2", BATCH: "64", NCCL_DEBUG: WARN}
---
kind: Deployment
metadata: {name: chat}
spec:
  template:
    spec:
      containers:
        - image: vllm/vllm-openai:v0.33.0
          args: [org/model, -tp, $(TP), --max-num-seqs, $(BATCH)]
          envFrom: [{configMapRef: {name: shared}}]
          resources: {limits: {nvidia.com/gpu: 2}}
        - {image: helper, env: [{name: B, valueFrom: {configMapKeyRef: {name: shared, key: BATCH}}}]}
---
kind: Pod
metadata: {name: other}
spec:
  containers:
    - {image: vllm/vllm-openai, args: [org/other, -tp, $(TP)], envFrom: [{configMapRef: {name: shared}}]}
""",
}


def the_others(name, text, folder):
    """As bash or a plain reader of YAML sees them."""
    if name == "variables":
        show = "".join(f'{each}() {{ echo "$@" $NCCL_DEBUG $CUDA_VISIBLE_DEVICES; }}\n' for each in ("vllm", "python3"))
        done = subprocess.run(["bash", "-c", f"{show}{text}wait"], cwd=folder, capture_output=True, text=True)
        return sorted(line for line in done.stdout.splitlines() if "org/model" not in line)
    first, *rest = yaml.safe_load_all(text)
    if name == "anchors":
        return first["services"]["other"], first["services"]["helper"]
    return first, rest[0]["spec"]["template"]["spec"]["containers"][1], rest[1]


@pytest.mark.parametrize("name", SHARING)
@settings(max_examples=12, phases=[Phase.generate])
@given(flags=FLAGS, variables=VARIABLES)
def test_every_other_service_reads_as_before(result, name, flags, variables):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "file")).write_text(SHARING[name])
        try:
            apply(*winner(result, f"{file}#1", flags, variables))
        except InputError as refusal:
            assert name == "anchors" and "by hand" in str(refusal) and file.read_text() == SHARING[name]
        else:
            after = Understood.of(read_deployed(f"{file}#1", {}))
            assert after.flags == flags and after.environment.items() >= variables.items()
        assert the_others(name, file.read_text(), folder) == the_others(name, SHARING[name], folder)
