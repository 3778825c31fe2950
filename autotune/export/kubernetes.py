"""A Deployment, and the Service that spreads connections over its pods."""

from typing import Any

from autotune.export.quoting import comments, doubled_dollars, to_yaml
from autotune.export.recipe import MODEL_MOUNT, SHARED_MEMORY_GIB, Recipe

_PERIOD_S = 10
_IMAGE_PULL_S = 900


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
    return comments([*recipe.notes(one_machine=False), *recipe.container_notes(), model]) + to_yaml(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service},
    )


def _pod(recipe: Recipe) -> dict[str, Any]:
    executable, *arguments = doubled_dollars(recipe.container_argv)
    settings, gpus = recipe.deployment.environment, recipe.deployment.gpus_per_replica
    environment: list[dict[str, Any]] = [
        {"name": name, "value": value} for name, value in zip(settings, doubled_dollars(settings.values()), strict=True)
    ]
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB}Gi"}}]
    mounts: list[dict[str, Any]] = [{"name": "shm", "mountPath": "/dev/shm"}]
    if recipe.is_local:
        volumes.append({"name": "model", "persistentVolumeClaim": {"claimName": f"{recipe.name}-model"}})
        mounts.append({"name": "model", "mountPath": MODEL_MOUNT, "readOnly": True})
    else:
        secret = {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}}
        environment.append({"name": "HF_TOKEN", "valueFrom": secret})

    def probe(failures: int) -> dict[str, Any]:
        request = {"path": recipe.ready_path, "port": "http"}
        return {"httpGet": request, "periodSeconds": _PERIOD_S, "timeoutSeconds": 5, "failureThreshold": failures}

    container = {
        "name": recipe.engine.name,
        "image": recipe.image,
        "command": [executable],
        "args": arguments,
        "env": environment,
        "ports": [{"name": "http", "containerPort": recipe.engine.default_port}],
        **({"resources": {"limits": {"nvidia.com/gpu": gpus}}} if gpus else {}),
        "volumeMounts": mounts,
        "startupProbe": probe(recipe.start_limit_s // _PERIOD_S),
        "readinessProbe": probe(3),
        "livenessProbe": probe(12),
    }
    # A Service named vllm in the namespace would otherwise set VLLM_PORT, which vLLM reads as its own.
    return {"enableServiceLinks": False, "containers": [container], "volumes": volumes}
