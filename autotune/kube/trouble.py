"""Why a pod does not run, from what the scheduler, the kubelet and the Job controller say of it."""

import re
from dataclasses import dataclass

from autotune.kube.api import Object
from autotune.kube.objects import PART
from autotune.kube.pod.places import REFUSAL

# A cluster's autoscaler looks at waiting pods every 10 seconds, and a new GPU node takes minutes.
_AUTOSCALER_S, _NEW_NODE_S = 15, 20 * 60
_RETRY_S, _SLOW_VOLUME_S = 3, 120
_SHARE_THE_VOLUME = "Put the model on a ReadOnlyMany or ReadWriteMany volume, or free GPUs on that node."
# The scheduler's words, ours, and the remedy.
_NO_NODE = (
    (r"Insufficient \S*(gpu|mig-)", "too few GPUs are free", "Lower --gpus, or free some."),
    (r"Insufficient (cpu|memory|eph|huge)|Too many pods", "nodes lack cores or memory", "Lower the pod's requests."),
    (r"untolerated taint", "nodes have a taint that it does not tolerate", "Add a toleration to the baseline."),
    (r"node affinity/selector", "nodes do not match its node selector", "Check the baseline's nodeSelector."),
    (r"persistentvolumeclaim .* not found", "a volume claim is missing", "Create it, or check --namespace."),
    (r"volume node affinity|PersistentVolume's node|volume zone", "a volume is on another node", _SHARE_THE_VOLUME),
)
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


@dataclass(frozen=True)
class Trouble:
    message: str
    # How long it may last before the run is given up.
    grace_s: float = 0


def unscheduled(pod: Object) -> str | None:
    """The scheduler's reasons, if it found no node."""
    conditions = pod["status"].get("conditions", [])
    said = next((each.get("message", "") for each in conditions if each.get("reason") == "Unschedulable"), None)
    return said and str(said).partition(" preemption:")[0].partition(" no new claims")[0].rstrip(".,")


def of_job(events: list[Object]) -> Trouble | None:
    """Of a Job that lacks pods."""
    event = _last(events)
    if event.get("reason") != "FailedCreate":
        return None
    said = event["message"].partition("is forbidden: ")[2] or event["message"]
    if "exceeded quota" in said:
        remedy = "Lower --gpus, or ask for a larger quota."
        return Trouble(f"The namespace's quota has no room for the study ({said}). {remedy}", _RETRY_S)
    return Trouble(f"The cluster does not admit the study's pods ({said}). Mend that in the baseline.", _RETRY_S)


def of_pod(pod: Object, events: list[Object], held: dict[str, str | None]) -> Trouble | None:
    """`held` names the node that has each volume which only one can mount."""
    status = pod["status"]
    if status.get("phase") == "Failed" and status.get("message"):
        return Trouble(f"The node ended the study's pod: {status['message'].strip()} Check the pod's limits.")
    if said := unscheduled(pod):
        return _without_node(pod, said, events, held)
    steps = status.get("initContainerStatuses", [])
    for container in steps + status.get("containerStatuses", []):
        if trouble := _of_container(container, container in steps):
            return trouble
    event = _last(events)
    if event.get("reason") not in ("FailedAttachVolume", "FailedMount", "FailedCreatePodSandBox"):
        return None
    # The user's volumes are the workers' too. The head's own claim takes a while to leave an earlier head's node.
    said, is_worker = event["message"], pod["metadata"]["labels"][PART] == "worker"
    grace_s = _RETRY_S if is_worker and re.search("Multi-Attach|not found", said) else _SLOW_VOLUME_S
    if "Multi-Attach" in said:
        return Trouble(f"A volume is held by another node ({said}). {_SHARE_THE_VOLUME}", grace_s)
    return Trouble(f"The node cannot set the study's pod up ({said}). Check the baseline's volumes.", grace_s)


def _without_node(pod: Object, said: str, events: list[Object], held: dict[str, str | None]) -> Trouble | None:
    reasons = {event.get("reason") for event in events}
    if reasons & {"TriggeredScaleUp", "Nominated"}:
        return Trouble("The cluster is adding a node for the study, and that is not ready yet.", _NEW_NODE_S)
    if "unbound immediate PersistentVolumeClaims" in said:
        return Trouble("A volume claim is not bound. `kubectl describe pvc` says why.", _SLOW_VOLUME_S)
    grace_s = 0 if "NotTriggerScaleUp" in reasons else _AUTOSCALER_S
    holders = [f"The volume {claim} is held by the node {node}" for claim, node in held.items() if node]
    if holders and pod["metadata"]["labels"][PART] == "worker":
        return Trouble(f"{holders[0]}, which cannot take the study's pod ({said}). {_SHARE_THE_VOLUME}", _RETRY_S)
    known = [(cause, remedy) for pattern, cause, remedy in _NO_NODE if re.search(pattern, said)]
    causes = ", and ".join(cause for cause, _ in known) or "the scheduler finds none"
    remedies = " ".join(remedy for _, remedy in known) or "Check the baseline's affinity."
    return Trouble(f"No node can take the study's pod: {causes} ({said}). {remedies}", grace_s)


def _of_container(container: Object, is_init: bool) -> Trouble | None:
    state = container.get("state", {})
    state = state.get("waiting") or state.get("terminated") or {}
    reason, said = state.get("reason", ""), " ".join(state.get("message", "").split())
    if reason in _NO_IMAGE:
        remedy = "Check its name, and the baseline's imagePullSecrets."
        return Trouble(f"The image {container['image']} cannot be pulled ({said or reason}). {remedy}", _RETRY_S)
    if reason.startswith("CreateContainer"):
        return Trouble(f"The study's container cannot be made ({said}). Create what it names.", _RETRY_S)
    if reason == "OOMKilled":
        return Trouble("The study's pod ran out of memory. Raise the baseline's memory limit.")
    if state.get("exitCode", 0) == 0:
        return None
    if is_init:
        return Trouble(f"The baseline's init container {container['name']} failed ({said[-500:]}). Mend it.")
    if reason in ("StartError", "ContainerCannotRun"):
        return Trouble(f"The image cannot run python3 ({said}). Give an --image that has it on its PATH.")
    if REFUSAL in said:
        return Trouble(said.rpartition(REFUSAL)[2])
    return Trouble(f"The study's pod ended with status {state['exitCode']}. Its last words: {said[-500:]}")


def _last(events: list[Object]) -> Object:
    def when(event: Object) -> tuple[str, str]:  # A name ends in its time of birth, which is finer.
        return (event.get("lastTimestamp") or event.get("eventTime") or "")[:19], event["metadata"]["name"]

    return max(events, key=when, default={})
