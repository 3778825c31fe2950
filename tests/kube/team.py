"""A team that serves a model in a namespace of its own, on nodes of its own, and has the shipped Role."""

import json
import secrets
import sysconfig
from pathlib import Path

from tests.kube.node import GPU, Image
from tests.standin.lab import NVML, PINNED, ROOT, until

IMAGE, PACKAGES = "vllm/vllm-openai:v0.35.0", Path(sysconfig.get_path("purelib"))
TOKEN = "hunter-of-the-hub"


def standin_image(name, folder):
    """As the Dockerfile builds it, on the stand-in engine. Its NVML reads the pod's declared GPUs."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text("import sys; sys.path.insert(0, '/nvml')")
    prebuilt = Path("/opt/autotune", *PACKAGES.parts[-3:])
    return Image(name, {prebuilt: PACKAGES, "/nvml": NVML, "/site": folder}, {"PYTHONPATH": "/site"})


class Team:
    def __init__(self, nodes, lab):
        self.nodes, self.plane, self.lab, self.name = nodes, nodes.plane, lab, f"team-{secrets.token_hex(3)}"
        self.kubeconfig, self._nodes = self.plane.kubeconfig("dev"), 0
        lab.environment["KUBECONFIG"] = str(lab.path / "no-kubeconfig")  # No test may reach a cluster of this machine.
        self.plane("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.kubectl("apply", "--filename", ROOT / "deploy/role.yaml")
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "autotune"}
        self.create("rolebindings", "dev", roleRef=role, subjects=[{"kind": "User", "name": "dev"}])
        self.create("serviceaccounts", "engine")
        self.create("secrets", "hub", stringData={"token": TOKEN})
        self.create("configmaps", "settings", data={"batch": "1"})
        self.create("services", "chat", spec={"selector": {"app": "chat"}, "ports": [{"port": 80}]})

    def kubectl(self, *words, **options):
        return self.plane.kubectl("--namespace", self.name, *words, **options)

    def path(self, resource):
        groups = {"deployments": "apps", "jobs": "batch", "networkpolicies": "networking.k8s.io"}
        groups |= {"rolebindings": "rbac.authorization.k8s.io", "endpointslices": "discovery.k8s.io"}
        return f"{f'/apis/{groups[resource]}' if resource in groups else '/api'}/v1/namespaces/{self.name}/{resource}"

    def create(self, resource, name, **content):
        return self.plane("POST", self.path(resource), {"metadata": {"name": name}, **content})

    def find(self, resource, labels="autotune/study"):
        return self.plane("GET", f"{self.path(resource)}?labelSelector={labels}")["items"]

    def running(self, part):
        return [pod for pod in self.find("pods", f"autotune/part={part}") if pod["status"]["phase"] == "Running"]

    def leftovers(self):
        kinds = "pods", "jobs", "secrets", "services", "networkpolicies", "persistentvolumeclaims"
        return [(kind, each["metadata"]["name"]) for kind in kinds for each in self.find(kind)]

    def node(self, gpus, taint="gpu"):
        self._nodes += 1
        taints = [{"key": taint, "effect": "NoSchedule"}]
        self.nodes.add(f"{self.name}-{self._nodes}", gpus, {"pool": self.name}, taints)

    def deploy(self, replicas=0, pod=None, **changes):
        """The Deployment `chat`, whose batch of one is its flaw. `changes` are to the engine's container."""
        engine = {
            "name": "engine",
            "image": IMAGE,
            "args": ["/models/chat", "--max-num-seqs=$(BATCH)", "--max-model-len=2048"],
            "env": [
                {"name": "BATCH", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "batch"}}},
                {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
                {"name": "TEAM_PASSWORD", "value": TOKEN},
                {"name": "HF_HUB_OFFLINE", "value": "1"},
            ],
            "ports": [{"containerPort": 8000}],
            "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}},
            "resources": {"limits": {GPU: 1, "memory": "16Gi"}},
            "volumeMounts": [{"name": "model", "mountPath": "/models/chat", "readOnly": True}],
        }
        spec = {
            "serviceAccountName": "engine",
            "nodeSelector": {"pool": self.name},
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
            "containers": [{"name": "proxy", "image": "nginx:1.27"}, engine | changes],
            "volumes": [{"name": "model", "hostPath": {"path": str(self.lab.model)}}],
        }
        metadata = {"labels": {"app": "chat"}, "annotations": {"prometheus.io/scrape": "true"}}
        template = {"metadata": metadata, "spec": spec | (pod or {})}
        content = {"replicas": replicas, "selector": {"matchLabels": {"app": "chat"}}, "template": template}
        self.manifest = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "chat"}, "spec": content}
        self.plane("POST", self.path("deployments"), self.manifest)
        until(lambda: [pod["status"]["phase"] for pod in self.find("pods", "app=chat")] == ["Running"] * replicas)

    def study(self, **settings):
        """Only the batch is searched, at one load, since that is the quickest study."""
        pins = {name: value for name, value in PINNED.items() if name != "max-num-seqs"}
        study = {"baseline": "k8s:deployment/chat", "name": "study", "budget": "2m", "trials": 2, "set": pins}
        study |= {"objective": "latency", "input_tokens": 32, "output_tokens": 12, "probe_time": "0.5s"}
        return study | {"concurrency": 8, "space": {"max-num-seqs": [1, 8]}} | settings

    def command(self, *flags, **settings):
        (self.lab.path / "study.yaml").write_text(json.dumps(self.study(**settings)))
        return ["run", "study.yaml", "--kube", "--namespace", self.name, "--kubeconfig", self.kubeconfig, *flags]

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.plane("POST", f"{self.path('pods')}/{name}/eviction", eviction)
