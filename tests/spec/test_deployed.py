"""Reading what people deploy."""

import codecs
import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import StudySpec
from autotune.engines import ENGINES
from autotune.engines.launch import render
from autotune.errors import InputError
from autotune.jobs.understood import Understood
from autotune.records import Installed
from autotune.secrets import revealed
from autotune.spec.deployed.launchers import LAUNCHERS
from autotune.spec.deployed.read import read_deployed
from autotune.spec.deployed.record import Mount
from autotune.spec.nightly import read_nightly
from autotune.study.prepare.request import Request
from tests.spec.deployments import ALL, SCRIPTS


def read(text, **environment):
    return Understood.of(read_deployed(str(text), environment))


def saved(folder, text, name="deployment"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize("name", ALL)
def test_a_file_reads_the_same_however_it_is_saved_or_pasted(tmp_path, name):
    text = ALL[name]
    windows = text.replace("\n", "\r\n")
    forms = [text.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16"), text.replace("\n", " \n")]
    for each in text, *(saved(tmp_path, form, str(number)) for number, form in enumerate(forms)):
        found = read(each)
        assert (found.engine, found.model, found.environment["NCCL_DEBUG"]) == ("vllm", "org/model", "WARN")
        assert found.flags == {"tensor-parallel-size": 2, "max-num-seqs": 64}
        assert found.gpus in (2, None) and found.replicas in (4, 1, None)


@pytest.mark.parametrize(
    "script",
    [
        *SCRIPTS.values(),
        r"""A=x B='y  z'; vllm serve m --a "$A/$B-$A" --b $B --c '$A' --d \$A --e "\"q\" \a" --f a\ b""",
        'P=/a/b.c.d; vllm serve m --a ${P%/*} ${P##*/} $(basename $P) --b "${P:+"x y"}" ${Q:+--no}',
        "N=7; vllm serve m --a ${E-} --b ${E:-${N}0} --c=${N}k --d ü${N}é",
        'a=(1 "2 3"); vllm serve m --a "${a[@]}" --b ${a[@]} --c "${a[*]}" --d x\\\ny --e\\\n 1',
        'f() { M=$1; shift; L="$L --a $1"; (M=other); eval "vllm serve $M $L"; }; f m 3',
        'if [ "${X:-1}" -gt 1 ]; then V=a; elif ! test -z "$X"; then V=b; else V=c; fi; vllm serve m --v $V',
    ],
)
def test_the_words_are_those_that_bash_gives(tmp_path, script):
    for name in "vllm", "python3":
        saved(tmp_path, f'#!/bin/sh\nprintf "%s\\0" {name} "$@" > {tmp_path}/words\n', name).chmod(0o755)
    subprocess.run(
        ["bash", "-c", f"{script}\nwait"], cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, check=True
    )
    words = [word for word in (tmp_path / "words").read_text().split("\0")[:-1] if word != "-u"]
    assert read(script).flags == read(" ".join(f"'{word}'" for word in words)).flags != {}


def test_nothing_is_executed(tmp_path):
    script = f"touch {tmp_path}/a; X=$(touch {tmp_path}/b); vllm serve m --host `touch {tmp_path}/c` > {tmp_path}/d"
    assert read(script).model == "m" and not list(tmp_path.iterdir())


POD = "apiVersion: v1\nkind: Pod\nspec: {{containers: [{{image: vllm/vllm-openai, {}}}]}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vllm serve m -tp $SIZE", r"value of -tp cannot be known: \$SIZE is not set"),
        ("N=$(nvidia-smi -L | wc -l); vllm serve m -tp $N", r"nvidia-smi -L \| wc -l"),
        ("vllm serve m --port 80 $EXTRA", "EXTRA"),
        ("vllm serve $1", r"\$1 is not set"),
        ("N=1; [ -f /big ] && N=2; vllm serve m -tp $N", r"\$N depends on `\[ -f /big \]`"),
        ("if nvidia-smi; then vllm serve a; else vllm serve b; fi", "2 engines that differ, depending on `nvidia-smi`"),
        ("exec vllm serve m \\\n# --enforce-eager \\\n -tp 2", "-tp begins a command of its own"),
        ("vllm serve m \u2014enforce-eager", "typographic dash"),
        ("vllm serve m --x \u201ca b\u201d", "typographic"),
        ("bash -c \"vllm serve m --x '$UNSET'\"", "UNSET is not set"),
        ("docker run $OPTIONS vllm/vllm-openai m", "OPTIONS is not set"),
        ("vllm serve 'm", "line 1: reached EOF without closing quote"),
        ("echo vllm serve m; ./start.sh --key abc", "starts no engine.*runs echo, ./start.sh\\."),
        ("docker run $IMAGE vllm serve m", "image cannot be known"),
        ("services: {a: {image: vllm/vllm-openai, command: '--model ${WEIGHTS:?}'}}", "WEIGHTS is not set"),
        ("services: {a: {image: team/llm}}", "runs team/llm"),
        ("services:\n  a: [\n", "line 3"),
        (POD.format("args: [--model, $(M)], env: [{name: M, valueFrom: {fieldRef: {}}}]"), "the cluster sets M"),
        (POD.format("args: [--model, $(NOPE)]"), r"does not set \$\(NOPE\)"),
        (POD.format("args: [--model m]"), "are one argument"),
        (POD.format("args: [{{ .Values.model }}]"), "helm template"),
        ("[Service]\nExecStart=vllm serve m -tp %i", "systemd fills in %i"),
        ("[Service]\nExecStart=vllm serve 'm", "not closed"),
        ("f() { f; }; f", "nested too deeply"),
        ("A=x;" + "A=$A$A;" * 30, "over 1 MiB"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }};" for n in range(30)) + "f0", "steps"),
        ("vllm serve m\0", "not text"),
        (POD.format("args: [--model, '${WEIGHTS}']"), r"\$\{WEIGHTS\} is a placeholder, for a tool such as envsubst"),
        ("llm:\n  requestGPU: 1\nvllmConfig: {}", "YAML of a kind that autotune does not read, with the keys llm, v"),
        ("services: {a: {extends: b, command: vllm serve m}}", "docker compose config"),
        (POD.format("command: [sh, -c, 'vllm serve ${M:-m}'], envFrom: [{configMapRef: {name: c}}]"), "ConfigMap c"),
    ],
)
def test_what_cannot_be_known_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, text))


@settings(max_examples=150)
@given(st.sampled_from(list(ALL.values())), st.data())
def test_a_damaged_file_is_read_or_refused(text, data):
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.sampled_from([0, 1, 5, 40]))
        text = text[:start] + data.draw(st.sampled_from(["", *"\n $'\"\\{}[]():=-&*#%é", "${", "\n  "])) + text[end:]
    try:
        assert read(text).engine == "vllm"
    except InputError as error:
        assert str(error).endswith((".", "?"))


def test_a_missing_file_is_not_taken_for_a_command():
    with pytest.raises(InputError, match=r"There is no file deploy\.yaml"):
        read("deploy.yaml")


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("--trust-remote-code m", {"trust-remote-code": True}),
        ("--served-model-name a/b --dtype=half m", {"served-model-name": "a/b", "dtype": "half"}),
        ("--served-model-name a b --async-scheduling m", {"served-model-name": ["a", "b"], "async-scheduling": True}),
        ("m \\ -tp 2\\ --seed 1", {"tensor-parallel-size": 2, "seed": 1}),
        ("m\n  -tp 2\n  -tp 4", {"tensor-parallel-size": 4}),
        ("m --served-model-name 1.10 --x 0.90 --y=-a", {"served-model-name": "1.10", "x": 0.9, "y": "-a"}),
        ("m --max-num-batched-token 8 --allow-credentials", {"max-num-batched-token": 8, "allow-credentials": True}),
    ],
)
def test_pasted_commands(arguments, flags):
    found = read(f"$ vllm serve {arguments}")
    assert (found.model, found.flags) == ("m", flags)


@pytest.mark.parametrize(
    ("text", "engine", "note"),
    [
        ('tmux new -d -s llm "vllm serve a/b"', "vllm", "wrappers: tmux"),
        ("sbatch --wrap='sglang serve --model-path a/b'", "sglang", "wrappers: sbatch"),
        ("srun apptainer exec --nv llm.sif vllm serve a/b", "vllm", "wrappers: srun, apptainer"),
        ("```sh\nvllm serve --help\nsudo pkill -f vllm serve\nnice vllm serve a/b\n```", "vllm", "wrappers: nice"),
        ("docker run -e HF_TOKEN vllm/vllm-openai a/b", "vllm", "HF_TOKEN, since $HF_TOKEN is not set."),
        ("services: {a: {build: ., command: vllm serve a/b}}", "vllm", "names no image"),
        ("docker run team/llm --model a/b", "vllm", "entrypoint is taken to be `vllm serve`"),
        ("docker run team/llm --model-path a/b", "sglang", "entrypoint is taken to be `sglang serve`"),
        ("MASTER_ADDR=$(hostname) python -m lmdeploy serve api_server a/b", "lmdeploy", "does not get MASTER_ADDR"),
        ("[Service]\nExecStart=/bin/sh start.sh a/b", "vllm", "command is in start.sh"),
        (
            "services: {a: {image: redis, command: '\"'}, b: {image: t/ui, command: --model x},"
            " c: {image: t/llm, command: vllm serve a/b, privileged: true}}",
            "vllm",
            "settings: privileged",
        ),
    ],
)
def test_what_is_left_out_or_assumed_is_said(tmp_path, text, engine, note):
    saved(tmp_path, 'exec vllm serve "$@"', "start.sh")
    found = read(saved(tmp_path, text))
    assert (found.engine, found.model) == (engine, "a/b") and note in " ".join(found.notes)


def test_a_launch_repeats_a_flag_that_adds_up():
    found = read("vllm serve m --middleware a.A --middleware b.B --revision 1.10")
    argv = render("vllm", found.flags, "m", found.revision, Installed("vllm", "1")).argv("vllm")
    assert argv[3:9] == ["--revision", "1.10", "--middleware", "a.A", "--middleware", "b.B"]


def test_the_environment_fills_in_variables_and_that_is_said():
    found = read("vllm serve m -tp ${SIZE:-1}", SIZE="4")
    assert found.flags == {"tensor-parallel-size": 4} and found.notes == ["Taken from this environment: SIZE."]


def test_one_of_several_engines_is_chosen_by_name_and_equal_ones_are_replicas(tmp_path):
    service = "{{image: lmsysorg/sglang, command: python3 -m sglang.launch_server --model-path {} --port {}}}".format
    file = saved(tmp_path, f"services: {{chat: {service('a', 1)}, code: {service('b', 2)}}}")
    with pytest.raises(InputError, match="They are: chat, code"):
        read(file)
    assert (read(f"{file}#code").engine, read(f"{file}#code").model) == ("sglang", "b")
    three = "".join(f"CUDA_VISIBLE_DEVICES={n} lmdeploy serve api_server m --server-port 800{n} &\n" for n in range(3))
    assert (read(three).engine, read(three).gpus, read(three).replicas) == ("lmdeploy", 1, 3)


def test_a_container_keeps_what_the_engine_needs_and_names_the_rest(tmp_path):
    saved(tmp_path, "NCCL_DEBUG='INFO'\n# NCCL_X=1\n", "engine.env")
    run = """docker run --privileged -p 80:8000 --ipc host --shm-size 2g --ulimit memlock=-1 --env-file engine.env \\
        -v /var/run/docker.sock:/d -v cache:/root/.cache --mount type=bind,src=$PWD/weights,dst=/models,readonly \\
        vllm/vllm-openai:v0.33.0 --model /models/chat"""
    found = read(saved(tmp_path, run))
    container = found.container
    assert (found.model, found.environment) == (f"{tmp_path}/weights/chat", {"NCCL_DEBUG": "INFO"})
    assert (container.ipc_host, container.shm_bytes, container.ulimits) == (True, 2**31, ["memlock=-1"])
    weights = Mount(source=f"{tmp_path}/weights", target="/models", read_only=True)
    assert container.mounts == [Mount(source="cache", target="/root/.cache"), weights]
    assert found.notes == ["Left out of the container's settings: --privileged, --publish, the mount of /d."]


def test_a_pod_gives_its_volumes_and_its_config_file():
    manifest = """
        apiVersion: v1
        kind: ConfigMap
        metadata: {name: flags}
        data: {vllm.yaml: "model: /pvc/chat\\nmax_num_seqs: 8"}
---
        apiVersion: v1
        kind: Pod
        spec:
          volumes:
            - {name: a, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
            - {name: b, persistentVolumeClaim: {claimName: weights}}
            - {name: c, configMap: {name: flags}}
          containers:
            - image: vllm/vllm-openai
              args: [--config, /etc/llm/vllm.yaml, --api-key, $(KEY)]
              volumeMounts: [{name: a, mountPath: /dev/shm}, {name: b, mountPath: /pvc}, {name: c, mountPath: /etc/llm}]
    """
    found = read(manifest)
    assert (found.model, found.flags, found.container.shm_bytes) == ("/pvc/chat", {"max-num-seqs": 8}, 2**31)
    assert "the mount of /pvc (persistentVolumeClaim)" in found.container.left_out
    with pytest.raises(InputError, match="not on this machine"):
        Request.of(StudySpec(baseline=manifest))
    assert Request.of(StudySpec(baseline=manifest, model="org/chat")).spec.model == "org/chat"


def test_a_manifest_is_read_as_kubernetes_reads_it():
    maps = "".join(
        f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: c, namespace: {space}}}\ndata: {{N: '{n}'}}\n---\n"
        for space, n in (("prod", 64), ("staging", 8))
    )
    pod = POD.format("args: [old], envFrom: [{configMapRef: {name: c}}], args: [m, --seed, $(N)]")
    found = read(f"{maps}metadata: {{namespace: prod}}\n{pod}")
    assert (found.model, found.flags) == ("m", {"seed": 64})
    with pytest.raises(InputError, match=r"does not set \$\(N\)"):
        read(maps + pod)


def test_the_secrets_of_a_config_file_are_withheld_as_those_of_flags_are(tmp_path):
    saved(tmp_path, """model: a/b\napi-key: hunter-1\nx: '{"password": "hunter-2"}'""", "flags.yaml")
    deployed = read_deployed(str(saved(tmp_path, "vllm serve --config flags.yaml")), {})
    assert deployed.model == "a/b" and deployed.parsed.withheld == ["AUTOTUNE_SECRET_1", "--api-key"]
    assert "hunter" not in deployed.model_dump_json() and "flags.yaml" not in deployed.command


def test_a_script_finds_its_environment_its_files_and_its_model(tmp_path):
    (tmp_path / "llm/venv/bin").mkdir(parents=True)
    (tmp_path / "llm/chat").mkdir()
    saved(tmp_path, "", "llm/venv/bin/vllm").chmod(0o755)
    saved(tmp_path, "NCCL_DEBUG=INFO\nSIZE=2", "llm/.env")
    script = "cd llm\n. venv/bin/activate\nsource /no/such.sh; set -a; source .env\nvllm serve chat -tp $SIZE"
    deployed = read_deployed(str(saved(tmp_path, script)), {"PATH": "/usr/bin"})
    assert deployed.command == f"NCCL_DEBUG=INFO SIZE=2 {tmp_path}/llm/venv/bin/vllm serve {tmp_path}/llm/chat -tp 2"
    assert "/no/such.sh" in deployed.notes[0]


def test_only_harmless_values_are_stored_and_the_engine_gets_all():
    config = '{"kv_connector":"X","extra":{"password":"hunter-1","url":"redis://u:hunter-2@h","k":"%s"}}'
    variables = (
        "DB_PASS=hunter-3 MYSQL_PWD=123 TOKEN=hunter-4 TEAM=hunter-5 VLLM_URL=https://hunter-6@h OMP_X=a DEBUG=1"
    )
    value = "'" + config % "'$DB_PASS'" + "'"
    spec = StudySpec(
        baseline=f"export {variables}; vllm serve m --kv-transfer-config {value} --api-key hunter-7 hunter-8"
    )
    found = Understood.of(spec.deployed)
    assert "hunter" not in f"{json.dumps(spec.stored())} {spec!r} {found!r} {spec.folder}"
    assert {name: value for name, value in found.environment.items() if value != "***"} == {"OMP_X": "a", "DEBUG": "1"}
    assert spec.deployed.private.items() >= {"MYSQL_PWD": "123", "TEAM": "hunter-5"}.items()
    assert revealed([found.flags["kv-transfer-config"]], spec.deployed.private) == [config % "hunter-3"]
    assert StudySpec(**spec.stored()).stored() == spec.stored()


def test_a_study_of_the_first_release_keeps_its_folder():
    command = "TEAM=search HF_TOKEN=abc vllm serve m --port 1 -tp=2"
    spec = StudySpec(model="m", baseline=command)
    assert spec.folder.name == "m-f8dd11"


def test_study_and_nightly_files_name_a_baseline_beside_them(tmp_path):
    saved(tmp_path, ALL["k8s-block"], "chat.yaml")
    study = StudySpec.from_file(saved(tmp_path, "baseline: chat.yaml"))
    job = read_nightly(saved(tmp_path, "jobs: [{name: a, baseline: chat.yaml#chat}]")).jobs["a"]
    assert study.model == job.model == "org/model" and study.deployed.image == "vllm/vllm-openai:v0.33.0"
    assert (job.deployed.gpus, job.deployed.replicas, job.deployed.kind) == (2, 4, "kubernetes")


def test_the_launchers_agree_with_the_adapters():
    assert {each.engine for each in LAUNCHERS} == set(ENGINES)
    for launcher in LAUNCHERS:
        engine = ENGINES[launcher.engine]
        assert (launcher.subcommand, launcher.module) == (engine.subcommand, engine.module)
        assert launcher.address_flags == (engine.host_flag, engine.port_flag)
        assert engine.model_flag in (None, *launcher.model_flags)
