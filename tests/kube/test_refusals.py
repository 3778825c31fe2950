"""A study that cannot start says why, and leaves nothing behind. The scheduler, quotas and RBAC are the real ones."""

import re
from functools import partial

import pytest
import yaml

from autotune import InputError, StudySpec, run
from tests.kube.node import GPU, Image
from tests.kube.team import TOKEN
from tests.podman import STANDIN
from tests.standin.lab import until

pytestmark = pytest.mark.slow


def too_few_gpus(team):
    team.node(2)
    team.deploy(replicas=1)
    return ["--gpus", "2"], "too few GPUs are free.*Lower --gpus"


def a_taint(team):
    team.node(1, taint="reserved")
    team.deploy()
    return [], "taint that it does not tolerate.*Add a toleration"


def a_quota(team):
    team.node(8)
    team.create("resourcequotas", "gpus", spec={"hard": {f"requests.{GPU}": 1}})
    team.deploy()
    return ["--gpus", "4"], "quota has no room.*ask for a larger quota"


def an_image(team):
    team.node(1)
    team.deploy()
    return ["--image", "vllm/vllm-openai:typo"], "image vllm/vllm-openai:typo cannot be pulled.*imagePullSecrets"


def a_held_volume(team):
    team.node(1)
    asked = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    team.create("persistentvolumeclaims", "weights", spec=asked)
    team.deploy(replicas=1, pod={"volumes": [{"name": "model", "persistentVolumeClaim": {"claimName": "weights"}}]})
    team.node(8)
    return [], f"volume weights is held by the node {team.name}-1.*ReadOnlyMany"


def no_rights(team):
    team.deploy()
    team.kubectl("patch", "role", "autotune", "--type=json", '--patch=[{"op": "remove", "path": "/rules/3"}]')
    return [], "you may not get pods/exec, create pods/exec.*deploy/role.yaml"


def a_stranger(team):
    team.kubeconfig = team.plane.kubeconfig("guest")
    return [], "You lack a right.*deployments.*deploy/role.yaml"


def a_missing_secret(team):
    team.node(1)
    team.deploy()
    team.kubectl("delete", "secret", "hub")
    return [], 'container cannot be made.*secret "hub" not found'


def no_index(team):
    team.node(1)
    team.nodes.images["vllm/vllm-openai:plain"] = Image(STANDIN, variables={"PIP_NO_INDEX": "1"})
    team.deploy(image="vllm/vllm-openai:plain")
    return [], "cannot install autotune's packages.*PIP_INDEX_URL"


def test_each_reason_not_to_start_is_told_with_its_remedy(teams):
    """Side by side, since some wait a few seconds for an autoscaler."""
    cases, started = [too_few_gpus, a_taint, no_index, a_quota, an_image, a_held_volume], []
    for case in [*cases, a_missing_secret, no_rights, a_stranger]:
        flags, expected = case(team := teams())
        started.append((team, team.lab.start(*team.command(*flags)), expected))
    for team, client, expected in started:
        assert re.search(f"error: .*{expected}", said := team.lab.finish(client, code=1).stderr), said
        assert not team.find("pods")


def test_a_dry_run_prints_objects_that_the_server_took_and_creates_none(team):
    team.deploy()
    printed = team.lab.autotune(*team.command("--gpus", "8", "--dry-run")).stdout
    objects = list(yaml.safe_load_all(printed))
    assert [each["kind"] for each in objects] == [
        "Job",
        "NetworkPolicy",
        "Service",
        "Secret",
        "Job",
        "PersistentVolumeClaim",
    ]
    (container,) = objects[4]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["requests"] == {GPU: 8, "memory": "131072Mi"}
    assert not any(objects[3]["data"].values()) and TOKEN not in printed and not team.leftovers()
    assert not (team.lab.path / "runs").exists()

    team.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=baseline")
    team.kubeconfig = team.plane.kubeconfig("admin")
    assert "violates PodSecurity" in team.lab.autotune(*team.command("--dry-run"), code=1).stderr

    team.manifest["spec"]["template"]["spec"]["tolerations"][0]["operator"] = "Maybe"
    (team.lab.path / "chat.yaml").write_text(yaml.safe_dump(team.manifest).replace("$(BATCH)", "1"))
    refused = team.lab.autotune(*team.command("--dry-run", "--baseline", "chat.yaml"), code=1)
    assert 'Unsupported value: "Maybe"' in refused.stderr


def test_a_live_inference_service_is_read_with_its_runtime(team):
    """These definitions of KServe's kinds take any content."""
    runtime = {"name": "kserve-container", "image": "team/vllm:1", "command": ["vllm", "serve", "/mnt/models"]}
    model = {"modelFormat": {"name": "vllm"}, "runtime": "chat", "storageUri": "pvc://weights/chat"}
    for kind, version, spec in (
        ("ServingRuntime", "v1alpha1", {"containers": [runtime]}),
        ("InferenceService", "v1beta1", {"predictor": {"model": model}}),
    ):
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        versions = [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}]
        names = {"group": "serving.kserve.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        definition = {"metadata": {"name": f"{plural}.serving.kserve.io"}, "spec": names | {"versions": versions}}
        team.plane("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        body = {"apiVersion": f"serving.kserve.io/{version}", "kind": kind, "metadata": {"name": "chat"}, "spec": spec}
        until(partial(team.plane, "POST", f"/apis/{body['apiVersion']}/namespaces/{team.name}/{plural}", body))

    workers = team.lab.json(*team.command("--dry-run", baseline="k8s:isvc/chat"))["items"][4]
    (container,) = workers["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["volumeMounts"][0]["subPath"]) == ("team/vllm:1", "chat")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"baseline": "k8s:deployment/absent"}, "no deployment absent in the namespace team-"),
        ({"baseline": "k8s:chat"}, "Write it as k8s:deployment/chat"),
        ({"baseline": "k8s:rayservice/chat"}, "Name one of its pods"),
        ({"kube_context": "other"}, "Cannot use the kubeconfig"),
        ({"kubeconfig": "/no/such/file"}, "There is no such file"),
        ({"namespace": "../secrets"}, "is no name"),
        ({"workload": "absent.jsonl"}, "no file absent.jsonl"),
        ({"ray_address": "auto"}, "Drop --ray-address"),
        ({"image": ["a", "b"]}, "one image"),
        ({"deadline": "soon"}, "deadline"),
    ],
)
def test_bad_input_is_refused_before_anything_is_created(team, settings, expected):
    team.deploy()
    where = {"kube": True, "namespace": team.name, "kubeconfig": team.kubeconfig, "dir": team.lab.path}
    with pytest.raises(InputError, match=expected):
        run(StudySpec(**team.study(**where | settings)))
    assert not team.leftovers()
