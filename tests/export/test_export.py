import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from autotune.errors import InputError
from autotune.export import FILE_NAMES, FORMATS, export
from autotune.export.recipe import Recipe
from autotune.export.settings import engine_yaml
from autotune.export.shell import shell
from autotune.export.systemd import systemd
from autotune.records import Config, Installed
from autotune.store.manifest import Note
from tests import samples

ODD = [
    "two words",
    'it\'s "quoted"',
    "$HOME ${HOME} $(touch run) `touch run` $$ $(PATH)",
    "100% %h %%",
    "back\\slash \\n \\",
    "one\ntouch run\n# two \n",
    '{"method": "ngram", "n": [1, 2]}',
    "=ls",
    "; ~ * !! # é",
    ";",
    "1e3",
    "y",
    "",
]
FLAGS = {f"odd-{number}": value for number, value in enumerate(ODD)} | {"dashed": "-x", "several": ["a b", "c"]}
ENVIRONMENT = {f"ODD_{number}": value for number, value in enumerate(ODD)}
# Records how it was started. With SERVE set, it then streams two lines to every request.
# For /held, the second waits for the file `go`.
RECORDER = f"""#!{sys.executable} -S
import json, os, sys, time
with open(os.path.join(os.environ["RECORDS"], f"{{os.getpid()}}.json"), "w") as file:
    json.dump({{"argv": sys.argv[1:], "env": dict(os.environ)}}, file)
if os.environ.get("SERVE"):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers(), self.wfile.write(sys.argv[-1].encode() + b"\\n")
            while self.path == "/held" and not os.path.exists(os.path.join(os.environ["RECORDS"], "../go")):
                time.sleep(0.01)
            self.wfile.write(b"done\\n")
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def made(folder, *, replicas=1, gpus=2, engine="vllm", model="org/model", flags=None, environment=None, **installed):
    """A study whose engine is the recorder, and the deployment of its first trial."""
    result = samples.study(folder / "study", trials=2, model=model)
    for name in (engine, "docker"):
        (folder / "my bin").mkdir(exist_ok=True)
        (folder / "my bin" / name).write_text(RECORDER)
        (folder / "my bin" / name).chmod(0o755)
    installed = {"version": "0.33.0", "on_path": True} | installed
    executable = str(folder / "my bin" / engine)
    samples.amend(result, engines={engine: Installed(executable, environment=environment or {}, **installed)})
    samples.amend(result, gpus=replicas * gpus)
    trial = result.trials[0]
    trial.config, trial.flags = Config(engine, flags or {}), flags or {}
    trial.replicas, trial.gpus_per_replica = replicas, gpus or 1
    return result, result.deployment(trial)


def odd(folder, **settings):
    study = made(folder, flags=FLAGS, environment=ENVIRONMENT, model="org/it's $(touch run)\ntouch run; %h", **settings)
    samples.amend(
        study[0],
        notes=list(map(Note, ["It's (odd); touch run", '"; touch run; "', "`touch run` !! \\", "a\ntouch run"])),
    )
    return study


def tool(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is missing. `make test` installs it."
    return found


def surroundings(folder, **extra):
    (folder / "records").mkdir(exist_ok=True)
    path = f"{folder / 'my bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(folder), "RECORDS": str(folder / "records")} | extra


def run(folder, argv, text=None, **extra):
    done = subprocess.run(
        argv,
        input=text,
        env=surroundings(folder, **extra),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stderr
    assert not (folder / "run").exists()
    return done


def records(folder):
    return sorted((json.loads(file.read_text()) for file in folder.glob("records/*")), key=lambda each: each["argv"])


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_says_what_was_measured(tmp_path, format):
    result = samples.study(tmp_path, finished=False)
    text = export(result, result.winner, format)
    wanted = ["0.33.0", result.manifest.model_revision, "VLLM_NO_USAGE_STATS", "requests/s within the limits"]
    assert [part for part in [*wanted, "unfinished", "unconfirmed", "lossy"] if part not in text] == []
    assert FILE_NAMES[format]


@pytest.mark.parametrize("format", FORMATS)
def test_every_head_has_the_gain_and_the_warnings_but_not_the_remarks(tmp_path, format):
    result = samples.study(tmp_path)
    warning = "The baseline's throughput drifted by 40% (a noisy machine)."
    samples.amend(result, notes=[Note(warning), Note("seed is not tried.", is_warning=False)])
    text = export(result, replace(result.winner, confirmations=2), format)
    assert f"Warning: {warning}" in text and "not tried" not in text
    assert f"{result.gain.ratio:.2f}x, 95% interval {result.gain.low:.2f}x" in text
    assert "interval" not in export(result, result.baseline, format).partition("This is the baseline.")[2][:200]


def test_a_confirmed_deployment_has_no_warning(tmp_path):
    result, deployment = made(tmp_path)
    assert not re.search("unconfirmed|unfinished", export(result, replace(deployment, confirmations=3), "shell"))


def test_a_load_beyond_the_limits_and_a_failed_trial_say_so(tmp_path):
    result = samples.study(tmp_path)
    assert "OUTSIDE" in export(result, result.deployment(result.trials[0], result.trials[0].probes[-1]), "shell")
    assert "failed" in export(result, result.deployment(result.trials[4]), "k8s")


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("kubs", {}, "Unknown export format"),
        ("shell", {"host": "a b"}, "not an address"),
        ("shell", {"port": 0}, "out of range"),
        ("shell", {"port": 65535}, "no ports for the replicas"),
        ("docker", {"image": "a b"}, "not an image"),
    ],
)
def test_bad_options_are_refused(tmp_path, format, options, message):
    with pytest.raises(InputError, match=message):
        export(*made(tmp_path, replicas=2), format, **options)


def test_a_container_gets_the_hubs_token_and_the_files_that_its_flags_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_private")
    study = made(tmp_path, flags={"chat-template": "/srv/chat.jinja"})
    for format in ("docker", "compose", "k8s"):
        text = export(*study, format)
        assert "HF_TOKEN" in text and "hf_very_private" not in text
        assert ("flags name: /srv/chat.jinja" if format == "k8s" else "/srv/chat.jinja:/srv/chat.jinja:ro") in text


def test_a_study_of_two_machines_exports_the_share_of_one(tmp_path):
    result, deployment = made(tmp_path, replicas=4)
    samples.amend(result, nodes=[4, 4])
    fields = json.loads(export(result, deployment, "json"))
    assert [(each["gpus"], each["port"]) for each in fields["instances"]] == [([0, 1], 8001), ([2, 3], 8002)]
    assert "2 machines" in export(result, deployment, "shell")
    assert next(yaml.safe_load_all(export(result, deployment, "k8s")))["spec"]["replicas"] == 4


def test_json_keeps_text(tmp_path):
    result, deployment = odd(tmp_path)
    fields = json.loads(export(result, deployment, "json"))
    assert (fields["command"], fields["environment"]) == (deployment.command, ENVIRONMENT)


@pytest.mark.parametrize(
    ("engine", "model_key", "start"),
    [
        ("vllm", "model", "vllm serve --config config.yaml --dashed=-x\n"),
        ("sglang", "model-path", " --dashed=-x --no-off\n"),
        ("lmdeploy", "model", "reads no config file"),
    ],
)
def test_yaml_follows_the_rules_of_each_engine(tmp_path, engine, model_key, start):
    result, deployment = odd(tmp_path, engine=engine)
    text = export(result, replace(deployment, flags=FLAGS | {"off": False, "unset": None}), "yaml")
    settings = yaml.safe_load(text)
    assert settings[model_key] == result.model and "unset" not in settings and start in text
    assert [settings[f"odd-{number}"] for number in range(len(ODD))] == ODD
    switches = {name: settings[name] for name in ("off", "no-off", "dashed") if name in settings}
    assert switches == {"vllm": {"no-off": True}, "sglang": {}, "lmdeploy": {"off": False, "dashed": "-x"}}[engine]


@pytest.mark.real
def test_vllm_reads_the_yaml_as_it_reads_the_command(tmp_path):
    flags = {
        "max-num-seqs": 64,
        "gpu-memory-utilization": 0.9,
        "enforce-eager": True,
        "enable-prefix-caching": False,
        "served-model-name": [value for value in ODD if value],
        "speculative-config": '{"method": "ngram", "num_speculative_tokens": 3}',
        "compilation-config.mode": 0,
    }
    result, deployment = made(tmp_path, flags=flags)
    (tmp_path / "config.yaml").write_text(export(result, deployment, "yaml"))
    code = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
print(json.dumps([vars(parser.parse_args(argv)) for argv in json.loads(sys.argv[1])], default=repr))
"""
    python = Path(__file__).parents[2] / ".engines/vllm/bin/python"
    commands = json.dumps([["serve", "--config", "config.yaml"], deployment.command[1:]])
    done = run(tmp_path, [str(python), "-c", code, commands], VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
    from_file, from_command = json.loads(done.stdout.splitlines()[-1])
    assert from_file["model"] == from_command["model_tag"] == "org/model"
    assert from_file["served_model_name"] == flags["served-model-name"]
    assert {name for name in from_file if from_file[name] != from_command[name]} <= {"model", "model_tag", "config"}


def test_replicas_with_data_parallel_attention_keep_their_ports_apart(tmp_path):
    result, deployment = made(tmp_path, replicas=4, engine="sglang", flags={"tp-size": 2, "attn-dp-size": 2})
    recipe = Recipe(result, deployment)
    taken = [replica.port + offset for replica in recipe.replicas for offset in (0, *range(233, 240))]
    assert len(set(taken)) == len(taken) == 32
    assert "port=$((port + 7))" in shell(recipe)
    assert "((port + 7))" in systemd(recipe)


def test_a_variable_and_a_dotted_field_reach_the_exports(tmp_path):
    result, deployment = made(tmp_path, flags={"env:My_Switch": "1", "compilation-config.pass_config.fuse": False})
    recipe = Recipe(result, deployment)
    assert "My_Switch=1" in shell(recipe)
    assert "env:" not in shell(recipe)
    assert json.loads(yaml.safe_load(engine_yaml(recipe))["compilation-config"]) == {"pass_config": {"fuse": False}}
