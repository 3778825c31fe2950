"""One run in the cluster, from the creation of its objects to their removal."""

import hashlib
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace
from time import monotonic

import structlog

from autotune.errors import BAD_INPUT, FAILED, INTERRUPTED, AutotuneError, InputError
from autotune.kube.api import Api, Object, Refused, Unreachable
from autotune.kube.link import Ending, Link
from autotune.kube.objects import RUN, SETTINGS, Objects, owned
from autotune.kube.template import claims_of
from autotune.kube.trouble import unscheduled
from autotune.kube.watch import COMPLETE, Watch, outcome

# What every run needs of deploy/role.yaml.
_RIGHTS = {
    "jobs": ("get", "create", "delete"),
    "pods": ("list",),
    "pods/exec": ("get", "create"),
    "events": ("list",),
    **dict.fromkeys(["secrets", "services", "networkpolicies"], ("create",)),
}
_CLAIMS = "persistentvolumeclaims"
_TICK_S, _CHECK_S, _RECONNECT_S, _STOP_S, _REMOVAL_S = 0.5, 2, 120, 25, 60
log = structlog.get_logger()


class RemoteRun:
    def __init__(self, api: Api, objects: Objects, given: dict[str, bytes], link: Link) -> None:
        """`given` are the files of the run's Secret."""
        self._api, self._given, self._link = api, given, link
        self._new, self._watch = objects, Watch(api, objects)
        self._made_claim = False

    @property
    def question(self) -> str:
        """A digest of all that the run is asked."""
        asked = [self._given["order.json"], *(file.read_bytes() for file in self._link.inputs.values())]
        return hashlib.sha256(b"".join(asked)).hexdigest()

    def preview(self) -> list[Object]:
        """The objects of a new run, which the server has validated and not kept. The Secret's files are empty."""
        self._api.require(_RIGHTS)
        objects, has_claim = self._with_volumes(), self._can_claim()
        around = objects.around(dict.fromkeys(self._given, b""))
        bodies = [objects.head(has_claim), *around, objects.workers(objects.sizes[0])]
        pods = []
        with suppress(Refused):  # Only a pod itself meets the namespace's quotas and policies.
            self._api.require({"pods": ("create",)})
            pod = bodies[-1]["spec"]["template"]
            pods = [pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": objects.name}}]
        for body in bodies + pods:
            try:
                self._api.create(body, dry_run=True)
            except Refused as error:
                if error.status != 409:  # Only a valid object gets as far as finding its name taken.
                    raise
        return bodies + [objects.claim()] * has_claim

    def see_through(self, on_news: Callable[[], None]) -> Ending:
        """Starts the run or attaches to it, and follows it to its end. Only a lost connection leaves it going."""
        api, name = self._api, self._new.name
        api.require(_RIGHTS)
        head = api.get("jobs", name)
        if head and head["metadata"].get("annotations", {}).get(SETTINGS) != self._new.settings:
            raise InputError(
                f"The namespace {api.namespace} has a study of this name with other settings. Give another "
                f"--name, or end that one: kubectl delete job {name} --namespace {api.namespace}"
            )
        objects = self._with_volumes()
        try:
            ending = self._attach(head, objects, on_news) if head else self._start(objects, on_news)
        except Unreachable as error:
            raise Unreachable(f"{error} The study goes on, and the same command attaches to it again.") from None
        except BaseException:
            is_fetched = False
            try:
                is_fetched = bool((head or self._link.has_begun) and self._stop())
            finally:
                self._remove(is_fetched)
            raise
        try:
            self._remove(is_fetched=True)
        except Unreachable as error:
            log.warning(f"{error} The GPUs are freed all the same. To tidy up: kubectl delete job,pvc {name}")
        return ending

    def _start(self, objects: Objects, on_news: Callable[[], None]) -> Ending:
        api, sizes = self._api, objects.sizes
        log.info(f"Starting the Job {objects.name} in the namespace {api.namespace}.")
        if not self._has_claim() and self._can_claim():
            self._made_claim = bool(api.create(objects.claim()))
        head = self._create_head(objects, is_alone=False)
        for size in sizes:
            api.create(owned(objects.workers(size), head))
            if size == sizes[-1] or self._fits(objects.gpus // size):
                break
            api.delete("jobs", objects.workers_name, "Foreground")
            _wait(lambda: not api.get("jobs", objects.workers_name), _REMOVAL_S)
        shape = f"{objects.gpus // size} x {size} GPUs" if size else "a pod without GPUs"
        log.info(f"Waiting for {shape}. Each pod pulls {objects.template.container['image']} and installs autotune.")
        return self._follow(on_news) or self._fetch(objects, on_news)

    def _attach(self, head: Object, objects: Objects, on_news: Callable[[], None]) -> Ending:
        log.info(f"Attaching to the Job {objects.name} in the namespace {self._api.namespace}.")
        self._watch = Watch(self._api, earlier := replace(objects, run=head["metadata"]["labels"][RUN]))
        workers = self._api.get("jobs", earlier.workers_name)
        if outcome(head) == COMPLETE or (workers and not outcome(workers) and not outcome(head)):
            return self._follow(on_news) or self._fetch(objects, on_news)
        if (ending := self._stop()) and ending.code not in (FAILED, BAD_INPUT, INTERRUPTED):
            return ending
        self._remove(is_fetched=bool(ending))
        return self._start(objects, on_news)

    def _fetch(self, objects: Objects, on_news: Callable[[], None]) -> Ending:
        """A study that ended while nobody followed it is on its claim. Reading that takes a pod, and no GPUs."""
        self._remove(is_fetched=False)
        if self._has_claim():
            self._create_head(objects.anew(), is_alone=True)
            if ending := self._follow(on_news, has_workers=False):
                return ending
        raise AutotuneError(f"The study has ended, and its claim {objects.name} is gone. Run the same command again.")

    def _create_head(self, objects: Objects, is_alone: bool) -> Object:
        self._watch = Watch(self._api, objects)
        head = self._api.create(objects.head(self._has_claim(), is_alone))
        for body in objects.around(self._given):
            self._api.create(owned(body, head))
        return head

    def _fits(self, count: int) -> bool:
        """Whether the scheduler finds nodes for this many workers."""
        while not any(map(unscheduled, pods := self._watch.pods("worker"))):
            if sum("nodeName" in pod["spec"] for pod in pods) >= count:
                return True
            self._watch.check()
            time.sleep(_TICK_S)
        return False

    def _follow(self, on_news: Callable[[], None], has_workers: bool = True) -> Ending | None:
        """None if the head has left."""
        contact, checked = monotonic(), 0.0
        while True:
            try:
                with closing(self._steps()) as steps:
                    for ending in steps:
                        if ending:
                            return ending
                        on_news()
                        if monotonic() > checked + _CHECK_S:
                            if (head := self._api.get("jobs", self._new.name)) and outcome(head) == COMPLETE:
                                return None
                            self._watch.check(self._link.has_begun, has_workers)
                            contact = checked = monotonic()
            except Unreachable:
                if monotonic() > contact + _RECONNECT_S:
                    raise
            time.sleep(_TICK_S)

    def _steps(self) -> Generator[Ending | None, None, None]:
        """At least one, though the head may not be running yet."""
        if pod := self._watch.running_head():
            yield from self._link.follow(pod)
        yield None

    def _stop(self) -> Ending | None:
        """Ends the study as Ctrl-C would, and fetches the last of it."""
        give_up = monotonic() + _STOP_S
        with suppress(AutotuneError):
            if pod := self._watch.running_head():
                self._link.interrupt(pod)
                return next((each for each in self._link.follow(pod) if each or monotonic() > give_up), None)
        return None

    def _remove(self, is_fetched: bool) -> None:
        """The claim stays if it may hold trials that the local folder lacks."""
        api, objects = self._api, self._watch.objects
        api.delete("jobs", objects.workers_name)
        if (head := api.get("jobs", objects.name)) and head["metadata"]["labels"][RUN] == objects.run:
            api.delete("jobs", objects.name)
        drops_claim = (is_fetched or (self._made_claim and not self._link.has_begun)) and self._has_claim()
        if drops_claim:
            api.delete(_CLAIMS, objects.name)
        if _wait(lambda: not api.find("pods", labelSelector=f"{RUN}={objects.run}"), _REMOVAL_S):
            log.info("The study's pods are gone, and their GPUs are free.")
        else:
            log.warning("The study's pods are deleted, but some have not ended yet. Check their nodes.")
        _wait(lambda: not (drops_claim and api.get(_CLAIMS, objects.name)), _CHECK_S)

    def _with_volumes(self) -> Objects:
        held: dict[str, str | None] = {}
        for name in claims_of(self._new.template.pod):
            modes = (self._api.get(_CLAIMS, name) or {}).get("spec", {}).get("accessModes")
            if modes == ["ReadWriteOncePod"]:
                raise AutotuneError(f"Only one pod may mount the volume {name}. Use a copy that several can mount.")
            if modes == ["ReadWriteOnce"]:
                pods = self._api.find("pods", fieldSelector="status.phase=Running")
                held[name] = next((pod["spec"]["nodeName"] for pod in pods if name in claims_of(pod["spec"])), None)
        return replace(self._new, held=held)

    def _has_claim(self) -> bool:
        with suppress(Refused):
            claim = self._api.get(_CLAIMS, self._new.name)
            return bool(claim and "deletionTimestamp" not in claim["metadata"])
        return False

    def _can_claim(self) -> bool:
        """The server fills the default storage class in, if the cluster has one."""
        with suppress(Refused):
            return bool(self._api.create(self._new.claim(), dry_run=True)["spec"].get("storageClassName"))
        return False


def _wait(condition: Callable[[], bool], timeout_s: float) -> bool:
    give_up = monotonic() + timeout_s
    while not (is_met := condition()) and monotonic() < give_up:
        time.sleep(_TICK_S)
    return is_met
