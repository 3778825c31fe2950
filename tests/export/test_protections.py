"""An export keeps the baseline's API key and TLS, and does not start without its secrets."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
import yaml

from autotune import StudySpec
from autotune.export import FORMATS, export
from autotune.spec.deployed.read import read_deployed
from autotune.web import call
from tests import samples
from tests.export.test_export import made, records, run, surroundings, tool
from tests.export.test_export_host import free_ports, serving, unit_lines
from tests.real.engines import MODEL, SMALL_VLLM, real_lab, running
from tests.standin.lab import until

KEYED = "vllm serve org/model --api-key hunter-1"


def study_of(folder, baseline, **settings):
    result, deployment = made(folder, **settings)
    samples.amend(result, spec=StudySpec(baseline=baseline))
    return result, deployment


@pytest.mark.parametrize("key", [{}, {"VLLM_API_KEY": ""}])
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("format", "shell"), [("shell", "sh"), ("shell", "bash --norc -i"), ("sbatch", "bash")])
def test_a_script_does_not_start_without_the_key(tmp_path, format, shell, replicas, key):
    script = export(*study_of(tmp_path, KEYED, replicas=replicas), format).replace("command -v nginx", "false")
    environment = surroundings(tmp_path, CUDA_VISIBLE_DEVICES="0,1,2,3", **key)
    done = subprocess.run(
        shell.split(),
        input=script,
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.returncode and "VLLM_API_KEY: " in done.stderr and not records(tmp_path)


@pytest.mark.parametrize("baseline", [KEYED, "VLLM_API_KEY=hunter-1 vllm serve org/model"])
@pytest.mark.parametrize(("engine", "flag"), [("vllm", None), ("sglang", "--api-key"), ("lmdeploy", "--api-keys")])
def test_whichever_engine_wins_gets_the_key(tmp_path, baseline, engine, flag):
    study = study_of(tmp_path, baseline, engine=engine)
    (variable,) = json.loads(export(*study, "json"))["required_variables"]
    assert all(variable in (text := export(*study, each)) and "hunter" not in text for each in FORMATS)
    run(tmp_path, ["bash"], export(*study, "shell"), **{variable: "a key"})
    (started,) = records(tmp_path)
    assert (started["argv"][started["argv"].index(flag) + 1] if flag else started["env"]["VLLM_API_KEY"]) == "a key"


def test_containers_and_units_require_the_key(tmp_path):
    study = study_of(tmp_path, KEYED)
    compose = yaml.safe_load(export(*study, "compose"))["services"]["serve-model"]
    assert compose["environment"]["VLLM_API_KEY"] == "${VLLM_API_KEY:?}"
    pod = next(yaml.safe_load_all(export(*study, "k8s")))["spec"]["template"]["spec"]
    secret = {"secretKeyRef": {"name": "serve-model", "key": "VLLM_API_KEY"}}
    assert {"name": "VLLM_API_KEY", "valueFrom": secret} in pod["containers"][0]["env"]
    for check in *unit_lines(export(*study, "systemd"), "ExecStartPre"), ["bash", "-c", export(*study, "docker")]:
        assert subprocess.run(check, env=surroundings(tmp_path), capture_output=True).returncode
        assert not records(tmp_path)
        run(tmp_path, check, VLLM_API_KEY="a key")
    assert [each["env"]["VLLM_API_KEY"] for each in records(tmp_path) if "a key" not in each["argv"]] == ["a key"]


def test_a_pod_keeps_the_secrets_whose_variables_were_never_seen(tmp_path):
    container = "{image: vllm/vllm-openai, args: [org/model], envFrom: [{secretRef: {name: keys}}]}"
    study = study_of(tmp_path, f"apiVersion: v1\nspec: {{containers: [{container}]}}")
    pod = next(yaml.safe_load_all(export(*study, "k8s")))["spec"]["template"]["spec"]
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "lmdeploy"])
def test_whichever_engine_wins_speaks_tls(tmp_path, engine):
    study = study_of(tmp_path, "vllm serve org/model --ssl-certfile /c.pem --ssl-keyfile /k.pem", engine=engine)
    fields = json.loads(export(*study, "json"))
    assert "--ssl" in " ".join(fields["command"]) and "/k.pem" in [*fields["command"], *fields["environment"].values()]
    assert "/k.pem:/k.pem:ro" in export(*study, "compose") and "HTTPSConnection" in export(*study, "systemd")
    pod = next(yaml.safe_load_all(export(*study, "k8s")))["spec"]["template"]["spec"]
    assert pod["containers"][0]["startupProbe"]["httpGet"]["scheme"] == "HTTPS" and "serve-model-tls" in str(pod)


@pytest.mark.slow
def test_nginx_speaks_tls_to_both_sides(tmp_path):
    files = {"ssl-certfile": tmp_path / "c.pem", "ssl-keyfile": tmp_path / "k.pem"}
    new = [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    run(tmp_path, [*new, "-out", files["ssl-certfile"], "-keyout", files["ssl-keyfile"]])
    baseline = "vllm serve org/model " + " ".join(f"--{name} {path}" for name, path in files.items())
    study, port = study_of(tmp_path, baseline, replicas=2), free_ports(3)
    # This engine is OpenSSL's test server, on the port that comes last.
    server = f"exec openssl s_server -quiet -www -cert {files['ssl-certfile']} -key {files['ssl-keyfile']} -accept"
    (tmp_path / "my bin/vllm").write_text(f'#!/bin/bash\n{server} "127.0.0.1:${{@: -1}}"\n')
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=files["ssl-certfile"]))

    def page():
        with suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
            return opener.open(f"https://localhost:{port}/", timeout=10).read()

    with serving(tmp_path, ["bash", "-c", export(*study, "shell", port=port)]):
        assert b"s_server" in until(page)


def test_offloading_gets_its_shared_memory(tmp_path):
    study = made(tmp_path, flags={"kv-offloading-size": 100})
    sizes = [read_deployed(export(*study, each), {}).container.shm_bytes for each in ("docker", "compose", "k8s")]
    assert sizes == [116 << 30] * 3


@pytest.mark.verify
def test_real_vllm_does_not_start_without_the_key_and_then_asks_for_it(tmp_path):
    flags = SMALL_VLLM | {"dtype": "float32"}
    study = study_of(tmp_path, f"vllm serve {MODEL} --api-key hunter-1", model=MODEL, flags=flags, gpus=0)
    samples.amend(study[0], model_revision=None)
    port, environment = free_ports(1), real_lab(tmp_path).environment
    script = export(study[0], study[0].deployment(study[0].trials[0]), "shell", port=port)
    refused = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, timeout=60)
    assert refused.returncode and "VLLM_API_KEY" in refused.stderr
    url, keyed = f"http://127.0.0.1:{port}", environment | {"VLLM_API_KEY": "hunter-2"}
    with running(["bash", "-c", script], url, 400, env=keyed):
        statuses = [call(f"{url}/v1/models", key)[0] for key in (None, "hunter-2")]
    assert statuses == [401, 200]
