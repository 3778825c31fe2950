"""The nodes of a study, and calls to the actors on them."""

import asyncio
import os
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from autotune import __version__
from autotune.bench.loop import block_on
from autotune.bench.placement import best_group
from autotune.bench.ray.start import connected
from autotune.bench.ray.worker import Agent, Inspection, Needs, inspect
from autotune.errors import AutotuneError, InputError
from autotune.measure.client.prober import LaunchError
from autotune.records import Cause, Finding
from autotune.sizing.cards import Card
from autotune.sizing.hardware import NO_GPU, Gpu
from autotune.sizing.hub import Source, download

_LOCAL = "local"
_ANSWER_S = 120
_NODE_VERDICT_S = 90  # Ray gives a node up only after several failed health checks.
_PING_S = 2


@dataclass
class Node:
    name: str
    found: Inspection
    gpus: list[Gpu]
    agent: Any = None
    # The folder of each model's weights.
    weights: dict[str, str] = field(default_factory=dict)

    @property
    def card(self) -> Card:
        return self.found.machine.card(self.gpus[0] if self.gpus else None, self.gpus)


class Cluster:
    """Without an address, this machine alone, and Ray starts only when the first worker is needed."""

    def __init__(self, address: str | None) -> None:
        self._address, self._stack = address, ExitStack()
        self._environment = dict(os.environ)
        self._ray: Any = None
        self.nodes: dict[str, Node] = {}
        self.notes: list[str] = []
        self.needs = Needs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def connect(self) -> None:
        if self._ray is None:
            _check_reachable(self._address)
            self._stack.enter_context(connected(self._address))
            import ray

            self._ray = ray

    def recruit(self, paths: dict[str, str | None], gpus: int | None, needs: Needs | None = None) -> list[Node]:
        """Nodes that have this many free GPUs of one model, or all that there are. Each has pulled the images."""
        self.needs = needs or Needs()
        if self._address:
            self.connect()
            return self._enlist(block_on(self._offered_by_cluster(paths, gpus, on_cpu=gpus == 0)), gpus)
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if gpus == 0 else {}
        found = inspect(paths, self._environment | hidden, self.needs)
        return self._enlist([Node(_LOCAL, found, found.machine.gpus)], gpus)

    async def make_up_for(self, lost: Node, paths: dict[str, str | None]) -> list[Node]:
        """Spare nodes in place of a lost one, as far as the cluster has any."""
        offered = await self._offered_by_cluster(paths, len(lost.gpus), on_cpu=not lost.gpus) if self._address else []
        return self._enlist(offered, len(lost.gpus), like=lost)

    def _enlist(self, offered: list[Node], gpus: int | None, like: Node | None = None) -> list[Node]:
        wanted = gpus
        every = [gpu for node in offered for gpu in node.gpus]
        free = Counter(_kind(gpu) for gpu in every if not gpu.busy)
        kinds = map(_kind, like.gpus if like else [])
        kind = next(iter(kinds), None) or max(
            free, key=lambda each: (free[each] >= (gpus or 0), free[each], each[1]), default=None
        )
        if left_alone := [gpu for gpu in every if gpu.busy or _kind(gpu) != kind]:
            reasons = (f"GPU {gpu.index} ({'in use' if gpu.busy else gpu.name})" for gpu in left_alone)
            self.notes.append(f"Left alone: {', '.join(reasons)}.")
        added = []
        for node in offered:
            usable = [gpu for gpu in node.gpus if gpu not in left_alone]
            count = min(len(usable), len(usable) if wanted is None else wanted)
            if count or not every:
                added.append(replace(node, gpus=list(best_group(node.found.machine, usable, count))))
                wanted = wanted and wanted - count
        if like is None and wanted and offered and not every:
            raise InputError(NO_GPU)
        if like is None and (wanted or not added):
            have = sum(len(node.gpus) for node in added)
            problem = AutotuneError if every and len(every) >= (gpus or 0) else InputError
            seen = f"The study needs {gpus} GPUs of one model, and {have} are free." if have else "No GPU is free."
            remedy = "Lower --gpus, free more" if have else "Free one"
            raise problem(" ".join([seen, *self.notes, f"{remedy}, or try `autotune plan --gpu-type`."]))
        self.nodes |= {node.name: node for node in added}
        return added

    def download(self, node: Node, source: Source) -> str:
        return block_on(self.download_on(node, source)) if node.agent else download(source)

    async def download_on(self, node: Node, source: Source) -> str:
        return str(await self._get(node.agent.download.remote(source), None))

    async def call(self, node: str, reference: Any) -> Any:
        """The answer to a worker's call. A lost worker or node is a `LaunchError` like any other."""
        exceptions = self._ray.exceptions
        try:
            return await reference
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, OSError):
                raise LaunchError(
                    Finding(Cause.WORKER_LOST, f"The worker failed: {error.cause}", "Check the node.")
                ) from None
            raise error.cause if isinstance(error.cause, LaunchError) else error from None
        except exceptions.RayError:
            lost = "node" if await self._is_lost(node) else "worker"
            raise LaunchError(
                Finding(Cause(f"{lost}_lost"), f"Ray lost the {lost}.", "Check the node's logs.")
            ) from None

    async def answer(self, reference: Any, timeout_s: float) -> Any:
        """The result of a remote call; None if it is late, or its actor is gone."""
        with suppress(self._ray.exceptions.RayError, TimeoutError):
            return await asyncio.wait_for(reference, timeout_s)
        return None

    async def is_done(self, reference: Any, timeout_s: float) -> bool:
        """Whether the call has ended by then, in whatever way."""
        done, _ = await asyncio.to_thread(self._ray.wait, [reference], timeout=timeout_s)
        return bool(done)

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    def is_alive(self, node: str) -> bool:
        return any(each["Alive"] and node in (_LOCAL, each["NodeID"]) for each in self._ray.nodes())

    async def _is_lost(self, node: str) -> bool:
        """Whether a dead worker's node is gone too. While the node's agent is silent, this waits for Ray's verdict."""
        agent = known.agent if (known := self.nodes.get(node)) else None
        until = time.monotonic() + _NODE_VERDICT_S
        while agent is not None and self.is_alive(node) and time.monotonic() < until:
            await asyncio.sleep(_PING_S)
            if await self.answer(agent.__ray_ready__.remote(), _PING_S):
                break
        return not self.is_alive(node)

    async def _offered_by_cluster(self, paths: dict[str, str | None], wanted: int | None, on_cpu: bool) -> list[Node]:
        alive = {each["NodeID"]: each for each in self._ray.nodes() if each["Alive"]}
        on_cpu = on_cpu or not any(each["Resources"].get("GPU") for each in alive.values())
        unused = self._ray._private.state.available_resources_per_node()
        room = {
            name: int(unused.get(name, {}).get("CPU" if on_cpu else "GPU", 0))
            for name in alive.keys() - self.nodes.keys()
        }
        offered: list[Node] = []
        for name in sorted(filter(room.__getitem__, room), key=lambda name: (-room[name], name)):
            usable = Counter(_kind(gpu) for node in offered for gpu in node.gpus if not gpu.busy)
            count = (
                0
                if on_cpu
                else room[name]
                if wanted is None
                else min(room[name], wanted - max(usable.values(), default=0))
            )
            if count > 0 or on_cpu:
                address = alive[name]["NodeManagerAddress"]
                await self._check_version(name, address)
                agent = self.actor(Agent, name, num_gpus=count).remote()
                await self._get(agent.__ray_ready__.remote(), _ANSWER_S)
                found = await self._get(agent.inspect.remote(paths, self.needs, on_cpu), None)
                self._pin(found)
                found = replace(found, machine=replace(found.machine, host=address))
                offered.append(Node(name, found, found.machine.gpus, agent))
        return offered

    def _pin(self, found: Inspection) -> None:
        """A tag may mean another image on the next node, so that is asked for this one's digest."""
        pins = {name: ready.found.installed.image for name, ready in found.images.items()}
        images = [replace(image, pin=image.pin or pins.get(image.name)) for image in self.needs.images]
        self.needs = replace(self.needs, images=images)

    async def _check_version(self, node: str, address: str) -> None:
        def version() -> str:  # Nested, so that Ray sends its code to a node that may lack the package.
            try:
                return str(__import__("autotune").__version__)
            except ImportError:
                return "none"

        if (theirs := await self._get(self.actor(version, node).remote(), _ANSWER_S)) != __version__:
            raise AutotuneError(
                f"Node {address} has autotune version {theirs}, not {__version__}. Install the same everywhere."
            )

    def actor(self, code: Any, node: str, **options: Any) -> Any:
        if node != _LOCAL:
            strategies = self._ray.util.scheduling_strategies
            options["scheduling_strategy"] = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        return self._ray.remote(num_cpus=0, **options)(code)

    async def _get(self, reference: Any, timeout_s: float | None) -> Any:
        try:
            return await asyncio.wait_for(reference, timeout_s)
        except (self._ray.exceptions.RayError, TimeoutError) as error:
            if isinstance(cause := getattr(error, "cause", None), AutotuneError):
                raise cause from None
            last_words = str(error).strip().rpartition("\n")[2] or "it timed out."
            raise AutotuneError(f"A node of the cluster does not answer: {last_words} Check `ray status`.") from None


def _kind(gpu: Gpu) -> tuple[str, int]:
    return gpu.name, round(gpu.memory_gib)


def _check_reachable(address: str | None) -> None:
    """Ray retries a dead address for many minutes."""
    host, _, port = (address or "").removeprefix("ray://").rpartition(":")
    if address in (None, "auto"):
        return
    if not host or not port.isdecimal() or int(port) > 65535 or address != f"{host}:{port}":
        raise InputError(f"ray_address: {address!r} is not HOST:PORT or auto. Run autotune on a node of the cluster.")
    for _ in range(2):
        with suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), timeout=5):
            return
    raise AutotuneError(f"Nothing answers at {address}. Check that the Ray head is up, and its port (6379 by default).")
