"""Whole studies through the command line, under the shipped Role, with the stand-in engine in the pods."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from autotune import load
from tests.kube.network import Forwarder
from tests.kube.team import TOKEN
from tests.standin.lab import until

pytestmark = pytest.mark.slow
WAIT_S = 300


def finished(folder):
    """When each finished trial of the study in a folder ended."""
    trials = load(folder).trials if (folder / "study.json").exists() else []
    return {trial.number: trial.ended_s for trial in trials if trial.score and trial.state != "running"}


def wait(client, condition):
    until(lambda: client.poll() is not None or condition(), WAIT_S)
    assert client.poll() is None, client.communicate()[1]


def check_isolation(team):
    (head,), workers = team.running("head"), team.running("worker")
    (production,) = team.find("pods", "app=chat")
    slices = team.find("endpointslices", "kubernetes.io/service-name=chat")
    assert [e["targetRef"]["name"] for each in slices for e in each["endpoints"]] == [production["metadata"]["name"]]
    (policy,) = (each["spec"] for each in team.find("networkpolicies"))
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    for pod in head, *workers:
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert "prometheus.io/scrape" not in pod["metadata"]["annotations"]
        assert pod["spec"]["serviceAccountName"] == "engine"
    # The stand-in enforces no policy, so this is what a tenant gets where the cluster does not either.
    assert {start["flags"]["host"] for start in team.nodes.podman.events()} == {"127.0.0.1"}
    ask = "import sys, ray._raylet as r; r.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=5)"
    tenant = [*team.nodes.network.prefix, sys.executable, "-c", ask, f"{head['status']['podIP']}:6379"]
    impatient = {"RAY_py_gcs_connect_timeout_s": "1", "RAY_nums_py_gcs_reconnect_retry": "1"}
    assert "Authentication" in subprocess.run(tenant, env=os.environ | impatient, capture_output=True, text=True).stderr


def test_a_study_on_two_nodes_outlasts_its_connection_its_client_and_an_eviction(team):
    team.node(2)
    team.deploy(replicas=1)
    team.node(1)
    deployed, lab, folder = team.find("deployments", ""), team.lab, team.lab.path / "runs/study"
    with closing(Forwarder(socket.socket(), ("127.0.0.1", 0), team.plane.port)) as line:
        team.kubeconfig = team.plane.kubeconfig("dev", f"https://127.0.0.1:{line.port}")
        command = team.command("--gpus", "2", "--json")
        client = lab.start(*command)
        wait(client, (folder / "study.json").exists)
        line.cut()
        wait(client, lambda: finished(folder))
        client.send_signal(signal.SIGHUP)
        assert "2 x 1 GPUs" in client.communicate()[1]
        before, (head,), workers = finished(folder), team.running("head"), team.running("worker")
        team.evict(next(pod for pod in workers if pod["spec"]["nodeName"] != head["spec"]["nodeName"]))
        done = lab.autotune(*command)
    result = json.loads(done.stdout)

    assert "Attaching" in done.stderr and "Resuming the study of /models/chat in runs/study" in done.stderr
    assert (result["verdict"], result["gpus"], result["study"]) == ("better", 2, str(folder))
    assert result["winner"]["flags"]["max-num-seqs"] > 1 and before.items() <= finished(folder).items()
    assert all((folder / name).exists() for name in ("report.html", "optuna.db", "trials/0000.log"))
    assert not team.find("pods") and team.find("deployments", "")[0]["spec"] == deployed[0]["spec"]
    for start in team.nodes.podman.events():
        environment = start["environment"]
        assert (environment["HF_TOKEN"], environment["HOME"]) == (TOKEN, "/root")
        assert "venv" not in environment["PATH"] + environment["PYTHONPATH"]
        assert not {"RAY_AUTH_TOKEN", "LD_PRELOAD"} & environment.keys()
    stored = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    assert not [data for data in [*stored, done.stderr.encode()] if TOKEN.encode() in data]


def test_without_a_claim_an_evicted_head_resumes_from_here_and_ctrl_c_gives_the_gpus_back(team):
    team.node(2)
    team.create("resourcequotas", "no-claims", spec={"hard": {"persistentvolumeclaims": 0}})
    team.deploy(replicas=1)
    (team.lab.path / "prompts.jsonl").write_text('{"prompt": "w001 w002 w003"}\n{"prompt": "w004 w005"}\n')
    folder, events = team.lab.path / "runs/study", team.nodes.podman.events
    client = team.lab.start(*team.command("--workload", "prompts.jsonl", trials=50, space={}, input_tokens=None))
    wait(client, lambda: finished(folder))
    before, (head,) = finished(folder), team.running("head")
    assert not team.find("persistentvolumeclaims")
    check_isolation(team)
    team.evict(head)
    wait(client, lambda: [pod for pod in team.running("head") if pod["metadata"]["uid"] != head["metadata"]["uid"]])
    launches = len(events())
    wait(client, lambda: len(events()) > launches)
    client.send_signal(signal.SIGINT)
    done = team.lab.finish(client, code=130)

    assert "Resuming" in done.stderr and "GPUs are free" in done.stderr and not team.find("pods")
    assert before.items() <= finished(folder).items()


def test_a_study_whose_client_is_killed_outlasts_a_drain_gives_its_gpus_back_and_is_fetched_later(team):
    team.node(1)
    team.deploy()
    command = team.command("--json", trials=1)
    client = team.lab.start(*command)
    wait(client, team.nodes.podman.events)
    client.kill()
    client.communicate()
    drained = team.find("pods")
    for pod in drained:
        team.evict(pod)
    until(lambda: {pod["status"]["phase"] for pod in team.find("pods")} == {"Succeeded"}, WAIT_S)
    assert len(team.find("pods")) == len(drained) == 2
    team.plane("PATCH", f"/api/v1/nodes/{team.name}-1/status", {"status": {"allocatable": {"nvidia.com/gpu": "0"}}})

    assert "other settings" in team.lab.autotune(*command, "--seed", "7", code=2).stderr
    assert (result := team.lab.json(*command))["baseline"]["output_tok_per_s"] > 0
    again = team.lab.autotune(*command)
    assert json.loads(again.stdout) == result and "Job" not in again.stderr


def test_the_clusters_deadline_takes_the_gpus_from_a_study_that_nobody_follows(team):
    team.node(1)
    team.create("resourcequotas", "no-claims", spec={"hard": {"persistentvolumeclaims": 0}})
    team.deploy()
    client = team.lab.start(*team.command("--deadline", "6s"))
    wait(client, lambda: team.find("pods", "autotune/part=worker"))
    client.kill()
    client.communicate()
    until(lambda: not team.find("pods", "autotune/part=worker"), 60)
    (job,) = team.find("jobs", "autotune/part=worker")
    assert {condition["reason"] for condition in job["status"]["conditions"]} == {"DeadlineExceeded"}

    again = team.lab.autotune(*team.command("--deadline", "2s"), code=1)
    assert "Starting the Job" in again.stderr and "ended the study at its --deadline" in again.stderr
