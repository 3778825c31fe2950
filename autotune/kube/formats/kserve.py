"""KServe's InferenceService and LLMInferenceService, as the workloads that its controllers make of them."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

from autotune.errors import InputError
from autotune.kube.formats.data import Address, Object, at, deployment, given, load, merged, objects_in
from autotune.spec.deployed.kubernetes import bytes_of
from autotune.spec.files import read_text

SERVICES = ("InferenceService", "LLMInferenceService")
# Other services use these too, so they are never changed.
SHARED = ("ServingRuntime", "ClusterServingRuntime", "LLMInferenceServiceConfig")
_MODEL_PATH = "/mnt/models"
_SHM = {"name": "devshm", "mountPath": "/dev/shm"}
# The runtimes that KServe installs, by the model format that selects each.
_RUNTIMES: dict[str, Object] = {
    "huggingface": {"image": "kserve/huggingfaceserver:latest-gpu", "args": ["--model_name={{.Name}}"]},
    "vllm": {
        "image": "vllm/vllm-openai:latest",
        "command": ["python", "-m", "vllm.entrypoints.openai.api_server"],
        "args": ["--served-model-name={{.Name}}", f"--model={_MODEL_PATH}"],
        "env": [{"name": "VLLM_WORKER_MULTIPROC_METHOD", "value": "spawn"}],
    },
}
_LLM_SHM = {"name": "dshm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}
_LLM_POD = {
    "containers": [
        {"name": "main", "image": "ghcr.io/llm-d/llm-d-cuda:v0.9.0", "volumeMounts": [_SHM | {"name": "dshm"}]}
    ],
    "volumes": [_LLM_SHM],
}
# KServe's Hugging Face server gives vLLM all its flags but its own, of which some are vLLM's by another name.
_RENAMED = {
    **{"model_name": "served-model-name", "model_id": "model", "model_dir": "model"},
    **{"model_revision": "revision", "max_length": "max-model-len"},
}
_OF_THE_SERVER = re.compile(
    r"backend|workers|protocol|event_loop|timeout_keep_alive|tensor_input_names|http_port|max_(threads|asyncio_workers)"
    r"|(grpc|predictor|return)_(?!tokens_as).*|enable_(grpc|docs_url|latency_logging|predictor_health_check)"
    r"|configure_logging|log_config_file|access_log_format|disable_(lower_case|special_tokens|log_requests)"
)


def render(text: str, folder: Path | None, notes: list[str]) -> list[Object]:
    """`folder` has further files, in which a runtime may be."""
    objects = objects_in(text)
    rendered = [each for each in objects if each.get("kind") not in (*SERVICES, *SHARED)]
    for each in objects:
        if each.get("kind") in SERVICES:
            service = _InferenceService(each, objects, folder, notes)
            rendered += service.predictor() if each["kind"] == "InferenceService" else service.llm()
    if not any(each.get("kind") in SERVICES or at(each, "spec", "template") for each in objects):
        raise InputError("A runtime is only half of a service's command. Give the file that has the InferenceService.")
    return rendered


def defaults(text: str) -> Iterator[tuple[Address, Object]]:
    """The keys that each service may be given."""
    container: Object = {"image": None, "args": [], "env": [], "resources": {"limits": {"nvidia.com/gpu": None}}}
    for number, each in enumerate(load(text)):
        if at(each, "kind") == "InferenceService":
            model: Object = container | {"volumeMounts": []}
            yield (number, "spec", "predictor"), {"minReplicas": None, "model": model, "volumes": []}
        elif at(each, "kind") == "LLMInferenceService":
            names = [at(one, "name") for one in at(each, "spec", "template", "containers") or []]
            yield (number, "spec"), {"replicas": None, "template": {"volumes": [_LLM_SHM]}}
            if "main" in names:
                yield (number, "spec", "template", "containers", names.index("main")), container
            else:
                yield (number, "spec"), {"template": {"containers": [{"name": "main", "args": []}]}}


@dataclass
class _InferenceService:
    service: Object
    objects: list[Object]
    folder: Path | None
    notes: list[str]

    @property
    def name(self) -> str:
        return str(self.service["metadata"]["name"])

    @cached_property
    def _shared(self) -> list[Object]:
        """Those of its own file come first, and a ServingRuntime before the cluster's."""
        beside: list[Object] = []
        for path in sorted(self.folder.glob("*.y*ml")) if self.folder else ():
            with suppress(InputError):
                text = read_text(path, "manifest")
                beside += objects_in(text) if any(kind in text for kind in SHARED) else []
        spaces = None, at(self.service, "metadata", "namespace")
        found = [each for each in self.objects + beside if not spaces[1] or at(each, "metadata", "namespace") in spaces]
        return [each for kind in SHARED for each in found if each.get("kind") == kind]

    def _named(self, name: str, kind: str) -> Object:
        for each in self._shared:
            if at(each, "metadata", "name") == name and each["kind"].endswith(kind):
                return dict(each["spec"])
        raise InputError(
            f"The {self.service['kind']} {self.name} takes its command from the {kind} {name}, which is not here. "
            f"Save what `kubectl get {kind.lower()} {name} -o yaml` prints beside this file."
        )

    def _runtime(self, model: Object) -> Object | None:
        """None for a format that is no language model's."""
        name, format = model.get("runtime"), str(at(model, "modelFormat", "name")).lower()
        selected = [
            (each.get("priority", 0), runtime["metadata"]["name"])
            for runtime in self._shared
            for each in at(runtime, "spec", "supportedModelFormats") or []
            if each.get("autoSelect") and each["name"].lower() == format
        ]
        name = name or max(selected, key=lambda each: each[0], default=(0, f"kserve-{format}server"))[1]
        is_here = any(at(each, "metadata", "name") == name for each in self._shared)
        if is_here or (model.get("runtime") and name != f"kserve-{format}server"):
            return self._named(name, "ServingRuntime")
        if format not in _RUNTIMES:
            return None
        self.notes.append(f"The runtime {name} is taken to be as KServe ships it. If yours differs, save it beside.")
        container = _RUNTIMES[format] | {"name": "kserve-container", "volumeMounts": [_SHM]}
        return {"containers": [container], "volumes": [{"name": "devshm", "emptyDir": {"medium": "Memory"}}]}

    def predictor(self) -> list[Object]:
        predictor = self.service["spec"]["predictor"]
        pod, uri = predictor, None
        if model := predictor.get("model"):
            if (runtime := self._runtime(model)) is None:
                return []
            base = max(runtime["containers"], key=lambda each: each["name"] == "kserve-container")
            container = merged(base, model) | {"args": [*(base.get("args") or []), *(model.get("args") or [])]}
            if model.get("runtimeVersion") and "@" not in container["image"] and not model.get("image"):
                container["image"] = re.sub(r"(:[\w.-]*)?$", f":{model['runtimeVersion']}", container["image"], count=1)
            pod, uri = merged(runtime, predictor) | {"containers": [container]}, model.get("storageUri")
        if not pod.get("containers"):
            return []
        container = pod["containers"][0]
        for key in "command", "args":
            container[key] = [self._filled(str(word)) for word in container.get(key) or []]
        if "huggingfaceserver" in f"{container.get('image')} {container['command']}":
            container |= {"command": ["vllm", "serve"], "args": self._for_vllm(container["args"])}
        uris = [each.get("value") for each in container.get("env") or [] if each["name"] == "STORAGE_URI"]
        least = predictor.get("minReplicas", 1)
        if (most := predictor.get("maxReplicas") or least) < least:
            raise InputError("Its maxReplicas is below its minReplicas, which KServe refuses. Raise it.")
        return deployment(self.name, least, _with_model(pod, container, uri or next(iter(uris), None)), most > least)

    def _filled(self, word: str) -> str:
        metadata = self.service["metadata"]

        def value(found: re.Match[str]) -> str:
            whole = metadata.get(found[1].lower())
            if (part := at(whole, found[2]) if found[2] else whole) is None:
                raise InputError(f"KServe fills in {found[0]}, which the InferenceService does not give. Add it.")
            return str(part)

        return re.sub(r"\{\{ *\.(\w+)(?:\.(\w+))? *\}\}", value, word)

    def _for_vllm(self, arguments: list[str]) -> list[str]:
        if re.search(r"--backend[= ]huggingface", " ".join(arguments)):
            raise InputError("With --backend huggingface, KServe runs no vLLM. Take that flag out to tune it.")
        self.notes.append(
            "Trials run `vllm serve`. KServe's server has the same engine, behind a front end of its own."
        )
        words, is_kept = [f"--model={_MODEL_PATH}"], True
        for word in arguments:
            if found := re.fullmatch(r"--([\w-]+)(=.*)?", word, re.DOTALL):
                name = found[1].replace("-", "_")
                is_kept = not _OF_THE_SERVER.fullmatch(name)
                word = f"--{_RENAMED.get(name, found[1])}{found[2] or ''}"
            words += [word] if is_kept else []
        return words

    def llm(self) -> list[Object]:
        own = self.service["spec"]
        bases = [self._named(each["name"], "LLMInferenceServiceConfig") for each in own.get("baseRefs") or []]
        spec: Object = reduce(merged, [*bases, own], {"template": _LLM_POD})
        if spec.get("prefill") or spec.get("worker"):
            raise InputError(unsupported_layout(f"The LLMInferenceService {self.name}", bool(spec.get("prefill"))))
        container = dict(next(each for each in spec["template"]["containers"] if each["name"] == "main"))
        if not container.get("command"):
            self.notes.append(
                "The command is that of KServe's own template, less its flags for logs, TLS and shutdown."
            )
            container |= _llm_command(spec, container, self.name)
        pod = _with_model(spec["template"], container, at(spec, "model", "uri"))
        return deployment(self.name, spec.get("replicas", 1), pod, bool(spec.get("scaling")))


def unsupported_layout(what: str, is_split: bool) -> str:
    layout = "splits prefill from decode" if is_split else "spreads one replica over several machines"
    return (
        f"{what} {layout}, which autotune cannot tune yet. "
        "To tune its engine as one replica on one machine, give that command: --baseline 'vllm serve MODEL FLAGS'."
    )


def _llm_command(spec: Object, container: Object, name: str) -> Object:
    """KServe gives a shell's `eval` one line, with VLLM_ADDITIONAL_ARGS and then the container's arguments."""
    line = ["exec vllm serve", _MODEL_PATH, "--served-model-name", shlex.quote(at(spec, "model", "name") or name)]
    line += [f"--tensor-parallel-size {size}"] if (size := at(spec, "parallelism", "tensor")) else []
    own = f"{container.get('env')} {container.get('args')}".replace("_", "-")
    line += [shlex.join(_offloading(spec))] if "--kv-transfer-config" not in own else []
    line += [shlex.join(_adapters(spec))] if "--lora-modules" not in own else []
    variables = []
    for each in container.get("env") or []:
        if each["name"] == "VLLM_ADDITIONAL_ARGS":
            line.append(each.get("value", "$(VLLM_ADDITIONAL_ARGS)" if "valueFrom" in each else ""))
        variables += [each] if each["name"] != "VLLM_ADDITIONAL_ARGS" or "valueFrom" in each else []
    line += map(str, container.get("args") or [])
    return {"command": ["bash", "-c", " ".join(line)], "args": [], "env": variables}


def _offloading(spec: Object) -> list[str]:
    if not (offloading := spec.get("kvCacheOffloading")):
        return []
    if offloading.get("secondary"):
        raise InputError("Its KV cache has a tier on disk, which trials would lack. Take `secondary` out to tune it.")
    tier = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": bytes_of(str(offloading["cpu"]))}
    tier |= given({"eviction_policy": offloading.get("evictionPolicy")})
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": tier}
    return ["--kv-transfer-config", json.dumps(connector)]


def _adapters(spec: Object) -> list[str]:
    """One from the hub is named as the hub does."""
    lora = at(spec, "model", "lora") or {}
    limits = {"maxRank": "max-lora-rank", "maxAdapters": "max-loras", "maxCpuAdapters": "max-cpu-loras"}
    flags = [f"--{flag}={lora[key]}" for key, flag in limits.items() if key in lora]
    modules = [
        f"{each['name']}={each['uri'][5:] if each['uri'].startswith('hf://') else '/mnt/lora/' + each['name']}"
        for each in lora.get("adapters") or []
    ]
    return ["--enable-lora", *flags, "--lora-modules", *modules] if modules else []


def _with_model(pod: Object, container: Object, uri: str | None) -> Object:
    """KServe puts the model in /mnt/models. One from the hub is named as the hub does, and a claim is mounted."""
    scheme, _, path = (uri or "").partition("://")
    if scheme == "hf":
        model, _, revision = path.partition(":")
        words = [*(container.get("command") or []), *(container.get("args") or [])]
        named = rf"(?<![\w/]){_MODEL_PATH}/?(?![\w/])"
        pinned = [f"--revision={revision}"] if revision and re.search(named, " ".join(words)) else []
        words = [re.sub(named, " ".join([model, *pinned]) if " " in word else model, word) for word in words]
        count, is_script = len(container.get("command") or []), any(" " in word and model in word for word in words)
        container = container | {"command": words[:count], "args": words[count:] + ([] if is_script else pinned)}
    elif scheme == "pvc":
        claim, _, folder = path.partition("/")
        mount = given({"name": "kserve-pvc-source", "mountPath": _MODEL_PATH, "subPath": folder, "readOnly": True})
        container = merged(container, {"volumeMounts": [mount]})
        pod = merged(pod, {"volumes": [{"name": mount["name"], "persistentVolumeClaim": {"claimName": claim}}]})
    keys = "name", "image", "command", "args", "env", "envFrom", "resources", "volumeMounts", "workingDir"
    of_the_pod = "volumes", "nodeSelector", "tolerations", "affinity", "serviceAccountName", "imagePullSecrets"
    kept = {key: pod.get(key) for key in (*of_the_pod, "runtimeClassName", "hostIPC", "securityContext")}
    return kept | {"containers": [given({key: container.get(key) for key in keys})]}
