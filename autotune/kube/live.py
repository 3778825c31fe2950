"""`--baseline k8s:KIND/NAME`: the manifest of an object that is deployed."""

import re
from collections.abc import Iterator

import yaml

from autotune.errors import InputError
from autotune.kube.api import Api, Object

# Each kind, with kubectl's short name for it.
_KINDS = {
    "deployment": "deploy",
    "statefulset": "sts",
    "daemonset": "ds",
    "replicaset": "rs",
    "pod": "po",
    "job": "job",
    "inferenceservice": "isvc",
    "llminferenceservice": "llmisvc",
}


def fetch(reference: str, api: Api) -> str:
    """With the ConfigMaps and KServe runtimes that its flags may come from. Secrets are never read."""
    match = re.fullmatch(r"k8s:([a-z]+)[a-z0-9.]*/([a-z0-9][a-z0-9.-]*)", reference.strip().lower())
    if not match:
        raise InputError(f"{reference[:80]!r} names no object. Write it as k8s:deployment/chat.")
    kind = next((kind for kind, short in _KINDS.items() if match[1] in (kind, f"{kind}s", short)), None)
    if kind is None:
        raise InputError(
            f"A live {match[1]} cannot be read, only a {', '.join(_KINDS)}. "
            "Name one of its pods, as in k8s:pod/NAME, or give its engine's command: --baseline 'vllm serve ...'."
        )
    found = api.get(f"{kind}s", match[2])
    if found is None:
        raise InputError(f"There is no {kind} {match[2]} in the namespace {api.namespace}. Check it and --namespace.")
    maps = filter(None, (api.get("configmaps", name) for name in sorted(set(_config_maps(found["spec"])))))
    runtimes = api.find("servingruntimes") if kind == "inferenceservice" else []
    return yaml.safe_dump_all(map(_as_written, [found, *maps, *runtimes]), sort_keys=False, width=10**6)


def _config_maps(value: object) -> Iterator[str]:
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key in ("configMap", "configMapRef", "configMapKeyRef"):
            yield child["name"]
        elif key != "projected":
            yield from _config_maps(child)


def _as_written(found: Object) -> Object:
    """Without the server's bookkeeping."""
    metadata = {key: found["metadata"][key] for key in ("name", "namespace", "labels") if key in found["metadata"]}
    content: Object = {key: found[key] for key in ("spec", "data") if key in found}
    return {"apiVersion": found["apiVersion"], "kind": found["kind"], "metadata": metadata, **content}
