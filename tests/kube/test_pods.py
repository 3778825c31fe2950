"""What our pods take from the user's, and what is made of a cluster's complaints. No cluster is needed."""

import base64
import subprocess
import sys

import pytest
import yaml

from autotune import AutotuneError, InputError, StudySpec
from autotune.kube import parcel, trouble
from autotune.kube.objects import PART, Objects
from autotune.kube.template import template_of

STATEFUL_SET = """\
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: chat}
spec:
  volumeClaimTemplates: [{metadata: {name: cache}, spec: {accessModes: [ReadWriteOnce]}}]
  template:
    metadata:
      labels: {app: chat, azure.workload.identity/use: "true"}
      annotations: {consul.hashicorp.com/connect-inject: "true", gke-gcsfuse/volumes: "true"}
    spec:
      hostNetwork: true
      hostIPC: true
      priorityClassName: production
      subdomain: chat
      imagePullSecrets: [{name: registry}]
      affinity:
        nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: []}]}}
        podAntiAffinity: {}
      initContainers:
        - {name: download, image: fetcher, command: [fetch], volumeMounts: [{name: cache, mountPath: /cache}]}
        - {name: register, image: agent, restartPolicy: Always}
      containers:
        - {name: exporter, image: "vllm/vllm-openai:v0.33.0", command: [sleep, infinity]}
        - name: engine
          image: vllm/vllm-openai:v0.33.0
          args: [/models/chat, --tensor-parallel-size=2]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: a, key: b}}}
          envFrom: [{secretRef: {name: hub}}]
          securityContext: {privileged: true, runAsUser: 7}
          lifecycle: {preStop: {exec: {command: [deregister]}}}
          resources: {requests: {cpu: 1500m}, limits: {nvidia.com/gpu: 2, memory: 1G}}
          volumeMounts: [{name: models, mountPath: /models}, {name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: models, hostPath: {path: /mnt/weights}}
        - {name: shm, hostPath: {path: /dev/shm}}
"""


def objects(gpus=8, held=None, **settings):
    return Objects("study", template_of(StudySpec(**settings or {"baseline": STATEFUL_SET})), gpus, 60, "", held or {})


def test_a_pod_has_what_the_engine_needs_and_nothing_that_touches_production():
    made = objects()
    metadata, pod = made.workers(4)["spec"]["template"].values()
    (container,) = pod["containers"]
    assert [name for name in metadata["labels"] if not name.startswith("autotune/")] == ["azure.workload.identity/use"]
    assert "gke-gcsfuse/volumes" in metadata["annotations"] and "consul" not in str(metadata)
    assert not {"hostNetwork", "hostIPC", "priorityClassName", "subdomain"} & pod.keys()
    assert (list(pod["affinity"]), pod["imagePullSecrets"]) == (["nodeAffinity"], [{"name": "registry"}])
    assert [(step["name"], step["command"]) for step in pod["initContainers"]] == [("download", ["fetch"])]
    assert [each["name"] for each in pod["volumes"] if "autotune" not in each["name"]] == ["models", "cache"]
    assert "ephemeral" in pod["volumes"][1] and "lifecycle" not in container and "args" not in container
    assert (container["securityContext"], container["envFrom"]) == ({"runAsUser": 7}, [{"secretRef": {"name": "hub"}}])
    assert "NVIDIA_VISIBLE_DEVICES" not in str(container["env"])
    assert container["resources"] == {
        "requests": {"cpu": "3000m", "memory": "2000000000", "nvidia.com/gpu": 4},
        "limits": {"memory": str(2 * 10**9 + 2**31), "nvidia.com/gpu": 4},
    }
    assert (made.template.deployed.model, made.template.deployed.notes) == ("/models/chat", [])
    assert {"the container exporter", "the container register", "privileged"} < set(made.template.left_out)


def test_a_token_of_this_machine_does_not_take_the_place_of_the_pods(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "of-the-laptop")
    assert not objects().template.deployed.private


def test_the_head_neither_holds_nor_sees_a_gpu():
    (container,) = objects().head(has_claim=False)["spec"]["template"]["spec"]["containers"]
    assert "gpu" not in str(container["resources"])
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container["env"]


@pytest.mark.parametrize(("gpus", "sizes"), [(8, [8, 4, 2]), (16, [8, 4, 2]), (12, [6, 4, 3, 2]), (11, [11]), (0, [0])])
def test_workers_are_as_large_as_a_node_may_be_and_hold_a_replica(gpus, sizes):
    assert objects(gpus).sizes == sizes


def test_workers_go_to_the_node_that_holds_a_volume_within_the_users_own_affinity():
    affinity = objects(held={"weights": "n1"}).workers(8)["spec"]["template"]["spec"]["affinity"]
    (term,) = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term == {
        "matchExpressions": [],
        "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}],
    }


def test_without_a_baseline_the_pods_run_the_makers_image():
    (container,) = objects(model="Qwen/Qwen3-8B", engine="sglang").workers(8)["spec"]["template"]["spec"]["containers"]
    assert container["image"].startswith("lmsysorg/sglang:v") and container["resources"]["limits"] == {
        "nvidia.com/gpu": 8
    }


def test_devices_that_production_may_share_are_refused():
    manifest = yaml.safe_load(STATEFUL_SET)
    manifest["spec"]["template"]["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "shared"}]
    with pytest.raises(InputError, match="resourceClaims"):
        objects(baseline=yaml.safe_dump(manifest))


def event(reason, message="", name="a"):
    return {"metadata": {"name": name}, "reason": reason, "message": message, "lastTimestamp": "2026-01-01T00:00:00Z"}


def pod(**status):
    return {"metadata": {"labels": {PART: "worker"}}, "status": status}


def test_a_volume_of_another_node_is_trouble_until_the_pod_gets_on():
    held = event("FailedAttachVolume", 'Multi-Attach error for volume "pvc-1" Volume is already used by pod(s) chat-0')
    assert "held by another node" in trouble.of_pod(pod(), [held], {}).message
    assert trouble.of_pod(pod(), [event("Pulling", name="b"), held], {}) is None


def test_a_pod_waits_for_an_autoscaler_only_if_that_is_adding_a_node():
    waiting = pod(conditions=[{"reason": "Unschedulable", "message": "0/3 nodes: 3 Insufficient nvidia.com/gpu."}])
    events = [event("NotTriggerScaleUp")], [], [event("TriggeredScaleUp")]
    assert [trouble.of_pod(waiting, each, {}).grace_s for each in events] == [0, 15, 1200]


def test_the_program_fits_a_secret_and_starts_on_the_standard_library_alone(tmp_path):
    (program := tmp_path / "autotune.zip").write_bytes(parcel.program())
    assert program.stat().st_size < 0.9 * 2**20
    start = f"import sys; sys.path.insert(0, {str(program)!r}); import autotune.kube.pod.start, autotune.kube.pod.relay"
    subprocess.run([sys.executable, "-I", "-S", "-c", start], check=True)


@pytest.mark.parametrize("change", [{"file": "../outside"}, {"file": "champion", "link": "../.."}, {"file": "."}])
def test_nothing_is_mirrored_outside_the_studys_folder(tmp_path, change):
    content = {"start": 0, "data": base64.b64encode(b"x").decode(), "executable": False}
    with pytest.raises(AutotuneError, match="not the study's"):
        parcel.mirror(tmp_path / "study", change | content)
    assert not list(tmp_path.iterdir())
