# mypy: allow-untyped-calls
"""The objects of one run: a head that drives the study, and workers that hold the GPUs.

The head's Job owns the others, so that deleting it, by hand too, deletes them all. Only the study's claim outlasts it.
"""

import base64
import math
import secrets
from dataclasses import dataclass, field, replace
from decimal import Decimal

from kubernetes.utils import parse_quantity

from autotune.kube.api import Object
from autotune.kube.pod.places import CLAIM, GIVEN, PROGRAM, STOPPED, WORK
from autotune.kube.template import Template, is_gpu
from autotune.spec.deployed.record import SHARED_MEMORY_GIB

STUDY, RUN, PART, SETTINGS = "autotune/study", "autotune/run", "autotune/part", "autotune/settings"
_MOST_GPUS_OF_A_NODE = 8
# How long a head without a claim keeps a finished study for its owner, and how long an ended Job is remembered.
_KEEP_S, _REMEMBER_S = 12 * 3600, 7 * 24 * 3600
# What Ray, the load generator and our packages may use on top of the engine's limits. These are estimates.
_OVERHEAD = {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "2Gi"}
_HEAD = {"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "6Gi"}}
# A sidecar that outlived our container would keep the pod, and its GPUs.
_NO_SIDECARS = {
    "sidecar.istio.io/inject": "false",
    "linkerd.io/inject": "disabled",
    "vault.hashicorp.com/agent-pre-populate-only": "true",
}
_NOT_TO_BE_MOVED = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


@dataclass(frozen=True)
class Objects:
    # Of the head's Job and the claim. The same command comes to the same name.
    name: str
    template: Template
    gpus: int
    deadline_s: int
    # A digest of the study's settings.
    settings: str
    # Each of the user's volumes that only one node can mount, with the node that has it now.
    held: dict[str, str | None] = field(default_factory=dict)
    # Tells this run's objects from those of an earlier one, which may still be going.
    run: str = field(default_factory=lambda: secrets.token_hex(3))

    @property
    def sizes(self) -> list[int]:
        """The GPUs that a worker may have, largest first, since an engine cannot span pods."""
        least = max(self.template.gpus, 1)
        even = [size for size in range(self.gpus, least - 1, -1) if self.gpus % size == 0]
        return [size for size in even if size <= _MOST_GPUS_OF_A_NODE] or even[-1:] or [0]

    def anew(self) -> "Objects":
        return replace(self, run=secrets.token_hex(3))

    def claim(self) -> Object:
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}
        metadata = {"name": self.name, "labels": {STUDY: self.name}}
        return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}

    def head(self, has_claim: bool, is_alone: bool = False) -> Object:
        """It sits beside a worker, where the image and the volumes are. Alone, it only hands over a finished study."""
        pod = self._pod("head", 0)
        container = pod["containers"][0]
        limited = container.get("resources", {}).get("limits") or {}
        container["resources"] = _HEAD if {"cpu", "memory"} & limited.keys() else {"requests": _HEAD["requests"]}
        if is_alone:
            pod |= {"initContainers": [], "volumes": self._volumes(0)}
            container["volumeMounts"] = self._mounts()
        else:
            pod["affinity"] |= self._beside_a_worker()
        if has_claim:
            pod["volumes"].append({"name": "autotune-study", "persistentVolumeClaim": {"claimName": self.name}})
            container["volumeMounts"].append({"name": "autotune-study", "mountPath": str(CLAIM)})
        job = self._job("head", pod, 1, self.deadline_s + _KEEP_S)
        job["metadata"] |= {"name": self.name, "annotations": {SETTINGS: self.settings}}
        job["spec"]["ttlSecondsAfterFinished"] = _REMEMBER_S
        return job

    def workers(self, size: int) -> Object:
        pod = self._pod("worker", size)
        container = pod["containers"][0]
        container["resources"] = self._scaled(container.get("resources", {}), size)
        if self.held:
            pod["affinity"] |= self._beside_a_worker()
        if nodes := [node for node in self.held.values() if node]:
            pod["affinity"]["nodeAffinity"] = _on_node(pod["affinity"].get("nodeAffinity", {}), nodes[0])
        return self._job("worker", pod, self.gpus // size if size else 1, self.deadline_s)

    def around(self, given: dict[str, bytes]) -> list[Object]:
        """A wall around the pods, the name by which workers find the head, and the files that both are given."""
        ours = {"matchLabels": {RUN: self.run}}
        wall = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": ours}]}]}
        name = {"clusterIP": "None", "selector": self._labels("head"), "publishNotReadyAddresses": True}
        data = {file: base64.b64encode(content).decode() for file, content in given.items()}
        metadata = {"name": self._shared_name, "labels": {STUDY: self.name, RUN: self.run}}
        return [
            {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": wall},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": name},
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "data": data},
        ]

    @property
    def workers_name(self) -> str:
        return f"{self._shared_name}-gpus"

    @property
    def _shared_name(self) -> str:
        return f"{self.name}-{self.run}"

    def _labels(self, part: str) -> Object:
        return {STUDY: self.name, RUN: self.run, PART: part}

    def _job(self, part: str, pod: Object, count: int, deadline_s: int) -> Object:
        """A pod that is evicted or deleted is replaced. One that fails ends the Job."""
        marks = self.template.metadata
        metadata = {
            "labels": marks.get("labels", {}) | self._labels(part),
            "annotations": marks.get("annotations", {}) | _NO_SIDECARS | _NOT_TO_BE_MOVED,
        }
        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [STOPPED]}},
        ]
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.workers_name, "labels": self._labels(part)},
            "spec": {
                "parallelism": count,
                "completions": count,
                "activeDeadlineSeconds": deadline_s,
                "backoffLimit": 0,
                "podFailurePolicy": {"rules": rules},
                "template": {"metadata": metadata, "spec": pod},
            },
        }

    def _pod(self, part: str, gpus: int) -> Object:
        pod, container = self.template.pod, self.template.container
        variables = [{"name": "AUTOTUNE_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
        # CUDA images ask for every GPU of the node, and a pod that was granted none would get them.
        no_gpus = [] if gpus else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
        steps = [
            step
            | {
                "resources": _without_gpus(step.get("resources", {})),
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }
            for step in pod.get("initContainers", [])
        ]
        ours = {
            "command": [*PROGRAM, part, *([self._shared_name, str(gpus)] if part == "worker" else [])],
            "env": container["env"] + variables + no_gpus,
            "volumeMounts": container["volumeMounts"] + self._mounts(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        return pod | {
            "restartPolicy": "Never",
            # A Service named vllm in the namespace would otherwise set VLLM_PORT, which vLLM reads as its own.
            "enableServiceLinks": False,
            # The pause container then collects the engines' orphans.
            "shareProcessNamespace": True,
            "affinity": dict(pod.get("affinity", {})),
            "initContainers": steps,
            "containers": [container | ours],
            "volumes": pod["volumes"] + self._volumes(gpus),
        }

    def _volumes(self, gpus: int) -> list[Object]:
        shared_memory = {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB * max(gpus, 1)}Gi"}
        return [
            {"name": "autotune-work", "emptyDir": {}},
            {"name": "autotune-given", "secret": {"secretName": self._shared_name}},
            {"name": "autotune-shm", "emptyDir": shared_memory},
        ]

    def _mounts(self) -> list[Object]:
        places = {"work": WORK, "given": GIVEN, "shm": "/dev/shm"}
        return [{"name": f"autotune-{name}", "mountPath": str(place)} for name, place in places.items()]

    def _beside_a_worker(self) -> Object:
        term = {"labelSelector": {"matchLabels": self._labels("worker")}, "topologyKey": "kubernetes.io/hostname"}
        return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}

    def _scaled(self, resources: Object, gpus: int) -> Object:
        """A worker stands for as many of the user's pods as it has GPUs for, and gets their cores and memory."""
        pods = Decimal(gpus) / self.template.gpus if gpus and self.template.gpus else 1
        given = _without_gpus(resources)
        limits, requests = given.get("limits", {}), given.get("limits", {}) | given.get("requests", {})

        def amounts(of_one: Object, extra: dict[str, str]) -> Object:
            return {
                name: _quantity(name, parse_quantity(amount) * pods + parse_quantity(extra.get(name, 0)))
                for name, amount in of_one.items()
            } | ({self.template.gpu: gpus} if gpus else {})

        return {"requests": amounts(requests, {}), "limits": amounts(limits, _OVERHEAD)}


def owned(body: Object, head: Object) -> Object:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": head["metadata"]["name"], "uid": head["metadata"]["uid"]}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}}


def _quantity(resource: str, amount: Decimal) -> str:
    if resource == "cpu":
        return f"{math.ceil(amount * 1000)}m"
    return f"{amount / 2**20:.0f}Mi" if amount % 2**20 == 0 else str(math.ceil(amount))


def _without_gpus(resources: Object) -> Object:
    return {part: {k: v for k, v in (amounts or {}).items() if not is_gpu(k)} for part, amounts in resources.items()}


def _on_node(affinity: Object, node: str) -> Object:
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    named = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return affinity | {
        key: {"nodeSelectorTerms": [t | named for t in affinity.get(key, {}).get("nodeSelectorTerms", [{}])]}
    }
