"""The Jobs and pods of one run, as the cluster reports them."""

from dataclasses import dataclass, field
from time import monotonic

import structlog

from autotune.errors import AutotuneError
from autotune.kube import trouble
from autotune.kube.api import Api, Object
from autotune.kube.objects import PART, RUN, Objects
from autotune.kube.pod.places import STOPPED

COMPLETE = "Complete"
# A study that has lost a pod waits this long for another. A long wait is told of.
_LOST_POD_S, _LONG_WAIT_S = 20 * 60, 20
log = structlog.get_logger()


@dataclass
class Watch:
    api: Api
    objects: Objects
    # By the name of each Job or pod that is in trouble, when that began.
    _since: dict[str, float] = field(default_factory=dict)
    _told: set[str] = field(default_factory=set)

    def check(self, has_begun: bool = False, has_workers: bool = True) -> None:
        """Raises once it is clear that the run cannot go on."""
        troubles = self._troubles("worker", self.objects.workers_name) if has_workers else {}
        # The head runs beside a worker, so it has no node until one of those has.
        if not has_workers or any("nodeName" in pod["spec"] for pod in self.pods("worker")):
            troubles |= self._troubles("head", self.objects.name)
        earlier, now = self._since, monotonic()
        self._since = {name: earlier.get(name, now) for name in troubles}
        for name, each in troubles.items():
            grace_s = _LOST_POD_S if each.grace_s and has_begun else each.grace_s
            if now >= self._since[name] + grace_s:
                raise AutotuneError(each.message)
            if now > self._since[name] + _LONG_WAIT_S and name not in self._told:
                self._told.add(name)
                log.warning(f"{each.message} The study waits for now.")

    def pods(self, part: str) -> list[Object]:
        """Without those that were stopped, which their Job replaces."""
        pods = self.api.find("pods", labelSelector=f"{RUN}={self.objects.run},{PART}={part}")
        return [pod for pod in pods if not self._was_stopped(pod)]

    def running_head(self) -> str | None:
        return next((pod["metadata"]["name"] for pod in self.pods("head") if "running" in self._state(pod)), None)

    def _troubles(self, part: str, name: str) -> dict[str, trouble.Trouble]:
        if not (job := self.api.get("jobs", name)):
            raise AutotuneError(f"The Job {name} was deleted. Run the same command to resume the study.")
        if outcome(job) == "DeadlineExceeded":
            raise AutotuneError("The cluster ended the study at its --deadline. Run the same command to resume it.")
        pods = self.pods(part)
        found = {name: trouble.of_job(self._events(job))} if len(pods) < job["spec"]["parallelism"] else {}
        for pod in pods:
            events = self._events(pod) if pod["status"].get("phase") == "Pending" else []
            found[pod["metadata"]["name"]] = trouble.of_pod(pod, events, self.objects.held)
        if outcome(job) not in (None, COMPLETE) and not any(found.values()):
            raise AutotuneError(f"The Job {name} failed ({outcome(job)}). Run the same command to resume the study.")
        return {name: each for name, each in found.items() if each}

    def _state(self, pod: Object) -> Object:
        containers = pod["status"].get("containerStatuses", [])
        return next((each["state"] for each in containers if each["name"] == self.objects.template.name), {})

    def _was_stopped(self, pod: Object) -> bool:
        """A pod that outgrew its own limits is evicted too, and another would fare no better."""
        status, code = pod["status"], self._state(pod).get("terminated", {}).get("exitCode")
        holding = [each["type"] for each in status.get("conditions", []) if each["status"] == "True"]
        was_told = code == STOPPED and status.get("reason") != "Evicted"
        return "deletionTimestamp" in pod["metadata"] or "DisruptionTarget" in holding or was_told

    def _events(self, about: Object) -> list[Object]:
        return self.api.find("events", fieldSelector=f"involvedObject.uid={about['metadata']['uid']}")


def outcome(job: Object) -> str | None:
    """COMPLETE, or why it failed. None while it runs."""
    for condition in job["status"].get("conditions", []):
        if condition["status"] == "True" and condition["type"] in (COMPLETE, "Failed", "FailureTarget"):
            return COMPLETE if condition["type"] == COMPLETE else str(condition["reason"])
    return None
