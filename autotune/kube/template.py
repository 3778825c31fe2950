"""What our pods take over from the user's pod template. Whatever is not listed here stays with production."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml

from autotune.engines import DEFAULT_ENGINE, engine_named
from autotune.errors import InputError
from autotune.kube.api import Object
from autotune.spec.deployed.read import read_deployed
from autotune.spec.deployed.record import Deployed
from autotune.spec.deployed.site import DEVICE_VARIABLES
from autotune.spec.study import StudySpec

NVIDIA_GPU = "nvidia.com/gpu"
# Not its priority, with which our pods could push others out, and none of the host's namespaces.
_OF_THE_POD = (
    *("serviceAccountName", "automountServiceAccountToken", "imagePullSecrets", "securityContext", "hostAliases"),
    *("nodeSelector", "tolerations", "runtimeClassName", "schedulerName", "dnsConfig"),
)
_OF_A_CONTAINER = ("name", "image", "imagePullPolicy", "workingDir", "envFrom", "resources")
# Labels and annotations that give a pod its volumes or its identity. Others could get it traffic, or scraped.
_MARKS = ("azure.workload.identity/", "gke-gcsfuse/", "iam.amazonaws.com/", "vault.hashicorp.com/")
# The reader's notes on what a machine lacks of the container. A pod has it all.
_OF_A_HOST = re.compile("The variables of the |The engine does not get |Taken from this |Left out of the container")


@dataclass(frozen=True)
class Template:
    metadata: Object
    # Without its containers.
    pod: Object
    container: Object
    # The baseline as it reads from inside that container.
    deployed: Deployed | None = None
    left_out: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Of the container."""
        return str(self.container["name"])

    @property
    def gpu(self) -> str:
        """The name of the resource."""
        return next(filter(is_gpu, self._amounts), NVIDIA_GPU)

    @property
    def gpus(self) -> int:
        return int(self._amounts.get(self.gpu, 0))

    @property
    def _amounts(self) -> Object:
        resources = self.container.get("resources", {})
        return (resources.get("requests") or {}) | (resources.get("limits") or {})


def is_gpu(resource: str) -> bool:
    return resource.endswith("/gpu") or resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))


def claims_of(pod: Object) -> list[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod.get("volumes", []))
    return [claim["claimName"] for claim in claims if claim]


def template_of(spec: StudySpec) -> Template:
    if len(spec.image) > 1:
        raise InputError(
            "With --kube, a study runs in one image. Give one --image, and `autotune compare` the studies."
        )
    image, deployed = next((each.rpartition("=")[2] for each in spec.image), None), spec.deployed
    if deployed and deployed.kind not in ("shell", "compose", "systemd"):
        try:
            return _from_manifest(deployed, image)
        except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"The baseline's pod template is not valid ({error!r:.200}). `kubectl apply --dry-run=server` says why."
            ) from None
    image = image or (deployed.image if deployed else None)
    if not image and len(spec.engine) > 1:
        raise InputError("With --kube, a study runs in one image. Name one --engine, or an --image that has them all.")
    engine = engine_named(deployed.engine if deployed else next(iter(spec.engine), DEFAULT_ENGINE))
    container = {
        "name": engine.name,
        "image": image or f"{engine.image}:{engine.image_tag(engine.version)}",
        "env": [
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}}}
        ],
        "resources": {"limits": {NVIDIA_GPU: (deployed and deployed.gpus) or 1}},
        "volumeMounts": [],
    }
    pod = {"volumes": [], "tolerations": [{"key": NVIDIA_GPU, "operator": "Exists"}]}
    return Template({}, pod | {"automountServiceAccountToken": False}, container, deployed)


def _from_manifest(deployed: Deployed, image: str | None) -> Template:
    objects = [each for root in yaml.safe_load_all(deployed.source) if root for each in root.get("items") or [root]]
    maps = [each for each in objects if each.get("kind") == "ConfigMap"]
    found = [
        (workload, template, container)
        for workload in objects
        for template in _templates(workload)
        for container in template["spec"]["containers"]
        if container.get("image") == deployed.image
    ]
    if len(found) > 1:  # Such as a router, or another model, in the engine's image.
        found = [each for each in found if _starts(deployed, each[1]["spec"], each[2], maps)]
    if not found:
        raise InputError(
            "The baseline holds no pod template, since its platform makes the pods. "
            "Name one that runs, as in --baseline k8s:pod/NAME."
        )
    workload, template, container = found[0]
    pod = template["spec"]
    if pod.get("resourceClaims"):
        raise InputError(
            f"The baseline's pods get devices from resourceClaims, which may be production's. Ask for {NVIDIA_GPU}."
        )
    first = [each for each in pod.get("initContainers") or [] if not _is_of_a_sidecar(each)]
    volumes = [*(pod.get("volumes") or []), *map(_ephemeral, workload["spec"].get("volumeClaimTemplates") or [])]
    engine = _kept(container) | ({"image": image} if image else {})
    steps = [_kept(each) | _pick(each, ("command", "args")) for each in first]
    mounted = {mount["name"] for each in (engine, *steps) for mount in each["volumeMounts"]}
    kept = _pick(pod, _OF_THE_POD) | {
        "affinity": _pick(pod.get("affinity") or {}, ("nodeAffinity",)),
        "initContainers": steps,
        "volumes": [volume for volume in volumes if volume["name"] in mounted],
    }
    sidecars = [
        each for each in pod["containers"] + (pod.get("initContainers") or []) if each not in (container, *first)
    ]
    left_out = [f"the container {each['name']}" for each in sidecars]
    left_out += [key for key in ("hostNetwork", "hostPID", "hostIPC", "priorityClassName") if pod.get(key)]
    left_out += ["privileged"] if (container.get("securityContext") or {}).get("privileged") else []
    marks = {part: (template.get("metadata") or {}).get(part) or {} for part in ("labels", "annotations")}
    metadata = {part: {key: each[key] for key in each if key.startswith(_MARKS)} for part, each in marks.items()}
    inside = _read(pod, container, maps, inside=True)
    as_seen = {name: getattr(inside, name) for name in ("command", "model", "private")}
    as_seen |= {
        "image": engine["image"],
        "notes": [note for note in deployed.notes if not _OF_A_HOST.match(note)],
        "inherited": {},
    }
    return Template(metadata, kept, engine, deployed.model_copy(update=as_seen), left_out)


def _templates(value: Object) -> Iterator[Object]:
    spec = value.get("spec")
    if isinstance(spec, dict) and spec.get("containers"):
        yield value
    else:
        yield from (found for child in value.values() if isinstance(child, dict) for found in _templates(child))


def _read(pod: Object, container: Object, maps: list[Object], inside: bool) -> Deployed:
    """Without this machine's variables, which must not take the place of the pod's."""
    alone = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "engine"},
        "spec": pod | {"containers": [container]},
    }
    return read_deployed(yaml.safe_dump_all([alone, *maps], width=10**6), environment={}, inside=inside)


def _starts(deployed: Deployed, pod: Object, container: Object, maps: list[Object]) -> bool:
    try:
        readings = [_read(pod, container, maps, inside).parsed for inside in (False, True)]
    except InputError:
        return False
    return any((each.words, each.flags) == (deployed.parsed.words, deployed.parsed.flags) for each in readings)


def _kept(container: Object) -> Object:
    """Without privileges or a list of devices, with which it would see GPUs that are not ours."""
    security = {key: value for key, value in (container.get("securityContext") or {}).items() if key != "privileged"}
    return _pick(container, _OF_A_CONTAINER) | {
        "env": [each for each in container.get("env") or [] if each["name"] not in DEVICE_VARIABLES],
        "volumeMounts": [each for each in container.get("volumeMounts") or [] if not _is_device(each["mountPath"])],
        "securityContext": security,
    }


def _is_of_a_sidecar(step: Object) -> bool:
    """A live pod has the init containers that its mesh has added, which would send our traffic to a missing proxy."""
    return step.get("restartPolicy") == "Always" or step["name"].startswith(("istio-", "linkerd-"))


def _is_device(path: str) -> bool:
    return path.rstrip("/") == "/dev/shm" or path.startswith("/dev/nvidia")


def _ephemeral(claim: Object) -> Object:
    """A StatefulSet's claim, of which each of our pods gets a new one, as a new replica would."""
    return {"name": claim["metadata"]["name"], "ephemeral": {"volumeClaimTemplate": {"spec": claim["spec"]}}}


def _pick(value: Object, keys: tuple[str, ...]) -> Object:
    return {key: value[key] for key in keys if value.get(key) is not None}
