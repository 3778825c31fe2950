"""Values for vLLM's production-stack, when its chart is not at hand. It follows the chart's release 0.1.12."""

from collections.abc import Iterator
from typing import Any

from autotune.errors import InputError
from autotune.kube.formats.data import Address, Object, at, deployment, given

NOTE = "Read as the production-stack chart 0.1.12 renders it. For another release, name the chart with --chart."
# The keys of vllmConfig that give a flag its value, in the chart's order.
_VALUES = {
    "maxModelLen": "--max-model-len",
    "dtype": "--dtype",
    "tensorParallelSize": "--tensor-parallel-size",
    "maxNumSeqs": "--max-num-seqs",
    "gpuMemoryUtilization": "--gpu_memory_utilization",
    "maxLoras": "--max_loras",
    "runner": "--runner",
    "convert": "--convert",
}


def render(values: Object) -> list[Object]:
    engines = values["servingEngineSpec"]
    models = [each for each in engines.get("modelSpec") or [] if each.get("enabled") is not False]
    for model in models:
        if missing := [key for key in ("name", "repository", "tag", "modelURL") if not model.get(key)]:
            raise InputError(f"An entry of modelSpec has no {missing[0]}, which the chart needs. Add it.")
    return [
        each
        for model in (models if engines.get("enableEngine") is not False else [])
        for each in deployment(
            model["name"], model.get("replicaCount", 1), _pod(values, model), at(model, "keda", "enabled")
        )
    ]


def defaults(values: Object) -> Iterator[tuple[Address, Object]]:
    """The keys that each model may be given."""
    config: Object = dict.fromkeys([*_VALUES, "enableChunkedPrefill", "enablePrefixCaching"]) | {"extraArgs": []}
    others: Object = {"env": [], "shmSize": None, "replicaCount": 1, "extraVolumes": [], "extraVolumeMounts": []}
    for number in range(len(at(values, "servingEngineSpec", "modelSpec") or [])):
        yield (0, "servingEngineSpec", "modelSpec", number), {"vllmConfig": config} | others


def _command(model: Object) -> list[str]:
    program = "/opt/venv/bin/vllm" if model["repository"] == "lmcache/vllm-openai" else "vllm"
    words: list[Any] = [program, "serve", model["modelURL"]]
    words += ["--enable-lora"] if model.get("enableLoRA") else []
    words += ["--enable-auto-tool-choice"] if model.get("enableTool") else []
    words += ["--tool-call-parser", model["toolCallParser"]] if model.get("toolCallParser") else []
    if config := model.get("vllmConfig"):
        if "enableChunkedPrefill" in config:
            words.append(f"--{'' if config['enableChunkedPrefill'] else 'no-'}enable-chunked-prefill")
        words.append(f"--{'' if config.get('enablePrefixCaching') else 'no-'}enable-prefix-caching")
        if empty := [key for key in _VALUES if config.get(key, 0) is None]:
            raise InputError(f"{empty[0]} of the model {model['name']} has no value. Give it one, or take it out.")
        words += [word for key, flag in _VALUES.items() if key in config for word in (flag, config[key])]
        words += config.get("extraArgs") or []
    words += ["--revision", model["modelRevision"]] if model.get("modelRevision") else []
    if at(model, "lmcacheConfig", "enabled"):
        role = model["lmcacheConfig"].get("kvRole") or "kv_both"
        words += ["--kv-transfer-config", f'{{"kv_connector":"LMCacheConnectorV1","kv_role":"{role}"}}']
    words += ["--chat-template", f"/templates/{model['chatTemplate']}"] if model.get("chatTemplate") else []
    return [str(word).lower() if isinstance(word, bool) else str(word) for word in words]


def _variables(engines: Object, model: Object) -> Iterator[Object]:
    yield from ({"name": name, "value": str(value)} for name, value in (engines.get("configs") or {}).items())
    yield {"name": "PYTHONHASHSEED", "value": "123"}
    yield {"name": "HF_HOME", "value": "/data" if "pvcStorage" in model else "/tmp"}
    if str(at(model, "vllmConfig", "v0")) == "1":
        yield {"name": "VLLM_USE_V1", "value": "0"}
    for name, secret in ("HF_TOKEN", model.get("hf_token")), ("VLLM_API_KEY", engines.get("vllmApiKey")):
        if isinstance(secret, dict) and secret.get("secretName"):
            reference = {"name": secret["secretName"], "key": secret.get("secretKey")}
            yield {"name": name, "valueFrom": {"secretKeyRef": reference}}
        elif secret and isinstance(secret, str):
            yield {"name": name, "value": secret}
    yield from (*(engines.get("env") or []), *(model.get("env") or []))


def _pod(values: Object, model: Object) -> Object:
    """Without the claim for the model's files, whose name holds that of the release."""
    engines = values["servingEngineSpec"]
    gpus = {model.get("requestGPUType") or "nvidia.com/gpu": model["requestGPU"]} if model.get("requestGPU") else {}
    requests = given({"cpu": model.get("requestCPU"), "memory": model.get("requestMemory")}) | gpus
    limits = given({"cpu": model.get("limitCPU"), "memory": model.get("limitMemory")}) | gpus
    volumes, mounts = [], []
    if "tensorParallelSize" in (model.get("vllmConfig") or {}):
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": model.get("shmSize") or "20Gi"}})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    container = {
        "name": "vllm",
        "image": f"{model['repository']}:{model['tag']}",
        "command": _command(model),
        "env": list(_variables(engines, model)),
        "envFrom": [{"secretRef": model["envFromSecret"]}] if model.get("envFromSecret") else [],
        "resources": model.get("resources") or {"requests": requests, "limits": limits},
        "volumeMounts": mounts + (model.get("extraVolumeMounts") or []),
    }
    terms = model.get("nodeSelectorTerms")
    nodes = terms and {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    return {
        "containers": [given(container)],
        "volumes": volumes + (model.get("extraVolumes") or []),
        "affinity": model.get("affinity") or nodes,
        "tolerations": (engines.get("tolerations") or []) + (model.get("tolerations") or []),
        "runtimeClassName": model.get("runtimeClassName", engines.get("runtimeClassName")),
        "serviceAccountName": model.get("serviceAccountName"),
        "imagePullSecrets": [{"name": model["imagePullSecret"]}] if model.get("imagePullSecret") else [],
    }
