"""A Deployment, and the Service that spreads connections over its pods."""

import math
import re
from typing import Any

from autotune.export.quoting import comments, doubled_dollars, to_yaml
from autotune.export.recipe import CACHE_MOUNT, MODEL_MOUNT, Recipe

_PERIOD_S = 10
_IMAGE_PULL_S = 900
_GPU_LABEL = "nvidia.com/gpu.product"
# Estimates of the least that an engine needs: a front end, a scheduler and a worker for each GPU, each kept busy.
_OTHER_PROCESSES, _GIB_PER_PROCESS = 2, 4


def kubernetes(recipe: Recipe) -> str:
    name = recipe.name
    deployment = {
        "replicas": recipe.deployment.replicas,
        "selector": {"matchLabels": {"app": name}},
        # The replicas may hold every GPU, and then a new pod cannot start before an old one ends.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "progressDeadlineSeconds": recipe.start_limit_s + _IMAGE_PULL_S,
        "template": {"metadata": {"labels": {"app": name}}, "spec": _pod(recipe)},
    }
    service = {"selector": {"app": name}, "ports": [{"name": "http", "port": recipe.port, "targetPort": "http"}]}
    model = (
        f"The PersistentVolumeClaim {name}-model must hold the model's files."
        if recipe.is_local
        else "For a gated model, put the token in the Secret hf-token, under the key token."
    )
    model += f" The Secret {name} must hold the variables that are not stored." if recipe.protections.required else ""
    model += f" The TLS Secret {name}-tls must hold the certificate." if recipe.protections.tls else ""
    paths = [each.target for each in recipe.mounts if each.target not in recipe.protections.tls]
    model += f" Mount these, which its flags name: {', '.join(paths)}." if paths else ""
    own = [
        model,
        "The requests for CPU and memory are estimates of the least that it needs, and were not measured.",
        "The volume named cache outlasts a restart. Make it a PersistentVolumeClaim for it to outlast the pod.",
    ]
    return comments([*recipe.notes(one_machine=False), *recipe.container_notes(), *own]) + to_yaml(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service},
    )


def _pod(recipe: Recipe) -> dict[str, Any]:
    executable, *arguments = doubled_dollars(recipe.container_argv, r"$(\1)")
    settings, gpus = recipe.environment, recipe.deployment.gpus_per_replica
    environment: list[dict[str, Any]] = [
        {"name": name, "value": value} for name, value in zip(settings, doubled_dollars(settings.values()), strict=True)
    ]
    environment += [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": recipe.name, "key": key}}}
        for key in recipe.protections.required
    ]
    volumes = [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{recipe.shared_memory_gib}Gi"}},
        {"name": "cache", "emptyDir": {}},
    ]
    mounts: list[dict[str, Any]] = [
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "cache", "mountPath": CACHE_MOUNT},
    ]
    if tls := dict(zip(recipe.protections.tls, ("tls.crt", "tls.key"), strict=False)):
        volumes.append({"name": "tls", "secret": {"secretName": f"{recipe.name}-tls"}})
        mounts += [{"name": "tls", "mountPath": path, "subPath": key, "readOnly": True} for path, key in tls.items()]
    if recipe.is_local:
        volumes.append({"name": "model", "persistentVolumeClaim": {"claimName": f"{recipe.name}-model"}})
        mounts.append({"name": "model", "mountPath": MODEL_MOUNT, "readOnly": True})
    else:
        secret = {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}}
        environment.append({"name": "HF_TOKEN", "valueFrom": secret})

    def probe(failures: int) -> dict[str, Any]:
        request = {"path": recipe.ready_path, "port": "http"} | ({"scheme": "HTTPS"} if tls else {})
        return {"httpGet": request, "periodSeconds": _PERIOD_S, "timeoutSeconds": 5, "failureThreshold": failures}

    container = {
        "name": recipe.engine.name,
        "image": recipe.image,
        "command": [executable],
        "args": arguments,
        "env": environment,
        "ports": [{"name": "http", "containerPort": recipe.engine.default_port}],
        "resources": {"requests": _requests(recipe)} | ({"limits": {"nvidia.com/gpu": gpus}} if gpus else {}),
        "volumeMounts": mounts,
        "startupProbe": probe(recipe.start_limit_s // _PERIOD_S),
        "readinessProbe": probe(3),
        "livenessProbe": probe(12),
    }
    if recipe.deployed and recipe.deployed.container and (secrets := recipe.deployed.container.secrets):
        container["envFrom"] = [{"secretRef": {"name": name}} for name in secrets]  # One may hold the API key.
    # A Service named vllm in the namespace would otherwise set VLLM_PORT, which vLLM reads as its own.
    return {"enableServiceLinks": False, **_affinity(recipe), "containers": [container], "volumes": volumes}


def _requests(recipe: Recipe) -> dict[str, Any]:
    gpus, memory = recipe.deployment.gpus_per_replica, recipe.result.trial(recipe.deployment.trial).memory
    processes = _OTHER_PROCESSES + max(gpus, 1)
    model_gib = memory.total_gib - memory.unused_gib if memory and not gpus else 0
    for flag, copies in ("kv-offloading-size", 1), ("hicache-size", gpus):
        model_gib += size * copies if isinstance(size := recipe.flags.get(flag), int | float) else 0
    return {"cpu": processes, "memory": f"{math.ceil(_GIB_PER_PROCESS * processes + model_gib)}Gi"}


def _affinity(recipe: Recipe) -> dict[str, Any]:
    """Nodes with the measured GPU, as NVIDIA's feature discovery labels them; or, in a cluster without that, any."""
    if not recipe.deployment.gpus_per_replica:
        return {}
    product = "-".join(re.sub(r"[^\w. -]", "", recipe.result.manifest.device, flags=re.ASCII).split())
    tests: list[dict[str, Any]] = [{"operator": "In", "values": [product]}, {"operator": "DoesNotExist"}]
    terms = [{"matchExpressions": [{"key": _GPU_LABEL, **test}]} for test in tests]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }
