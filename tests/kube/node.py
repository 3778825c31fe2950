"""Stand-in nodes. They run the pods of Jobs with Podman, report as a kubelet does, and answer its `exec`.

Other pods, which stand for production, only hold their GPUs. The nodes also provision volumes and resolve headless
Services. They enforce no NetworkPolicy and no resource limit, and their GPUs are declared ones.
"""

import asyncio
import base64
import json
import os
import socket
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field

import psutil
from aiohttp import WSMsgType, web

from tests.kube.network import Forwarder, Network
from tests.kube.plane import GATEWAY
from tests.podman import private_network

GPU = "nvidia.com/gpu"
_NO_DRIVER = 9


@dataclass
class Image:
    """One of Podman's store, with more folders and variables. That is quicker than a build."""

    name: str
    folders: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)


class Waiting(Exception):
    """With the reason and the message of a container that cannot start."""


class Nodes:
    def __init__(self, plane, podman, network, port):
        self.plane, self.podman, self.network, self._port = plane, podman, network, port
        self.images, self.errors, self.pods, self.threads = {}, [], {}, {}
        self.folder, self.hosts = plane.folder / "node", plane.folder / "hosts"
        self.folder.mkdir()
        self.hosts.write_text("127.0.0.1 localhost\n")
        default = {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        plane("POST", "/apis/storage.k8s.io/v1/storageclasses", {"metadata": default, "provisioner": "test/standin"})

    def add(self, name, gpus, labels, taints=()):
        room = {"cpu": "64", "memory": "512Gi", "pods": "50", "ephemeral-storage": "1Ti", GPU: str(gpus)}
        status = {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._port}},
        }
        metadata = {"name": name, "labels": labels | {"kubernetes.io/hostname": name}}
        self.plane("POST", "/api/v1/nodes", {"metadata": metadata, "spec": {"taints": list(taints)}, "status": status})

    def volume_of(self, namespace, claim):
        return self.folder / f"{namespace}-{claim}"

    def sync(self):
        self.pods = {pod["metadata"]["uid"]: pod for pod in self.plane("GET", "/api/v1/pods")["items"]}
        for uid, pod in self.pods.items():
            if "nodeName" in pod["spec"] and uid not in self.threads:
                self.threads[uid] = threading.Thread(target=self.guarded, args=[_Pod(self, pod).live], daemon=True)
                self.threads[uid].start()
        lines = ["127.0.0.1 localhost"]
        for found in self.plane("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"]:
            name = found["metadata"]["labels"]["kubernetes.io/service-name"]
            lines += [
                f"{each['addresses'][0]} {name}" for each in found["endpoints"] or [] if each["conditions"]["ready"]
            ]
        if self.hosts.read_text() != (text := "\n".join(lines) + "\n"):
            self.hosts.write_text(text)
        for claim in self.plane("GET", "/api/v1/persistentvolumeclaims")["items"]:
            if claim["status"]["phase"] == "Pending":
                self._provision(claim["metadata"], claim["spec"])

    def guarded(self, work):
        try:
            work()
        except Exception:  # noqa: BLE001  The test that is running fails with it.
            self.errors.append(traceback.format_exc())

    def _provision(self, claim, asked):
        if not self.plane("GET", f"/api/v1/persistentvolumes/{claim['uid']}"):
            folder = _shared(self.folder / claim["uid"])
            (link := self.volume_of(claim["namespace"], claim["name"])).unlink(missing_ok=True)
            link.symlink_to(folder)
            spec = {key: asked[key] for key in ("accessModes", "storageClassName")} | {
                "capacity": asked["resources"]["requests"],
                "hostPath": {"path": str(folder)},
                "claimRef": {key: claim[key] for key in ("namespace", "name", "uid")},
            }
            self.plane("POST", "/api/v1/persistentvolumes", {"metadata": {"name": claim["uid"]}, "spec": spec})


class _Pod:
    def __init__(self, nodes, pod):
        self._nodes, self._plane, self._metadata, self._spec = nodes, nodes.plane, pod["metadata"], pod["spec"]
        self._home = f"/api/v1/namespaces/{self._metadata['namespace']}"
        self._path, self._address = f"{self._home}/pods/{self._metadata['name']}", nodes.network.address()
        self._folder = _shared(nodes.folder / self._metadata["uid"])
        self._name = f"{self._metadata['namespace']}.{self._metadata['name']}"

    def live(self):
        (container, *_), phase = self._spec["containers"], "Failed"
        if "job-name" not in self._metadata.get("labels", {}):
            self._report("Running", container, running={})
        else:
            with self._nodes.network.joined(self._address) as network:
                if all(self._run(each, network) for each in [*self._spec.get("initContainers", []), container]):
                    phase = "Succeeded"
            self._plane("PATCH", f"{self._path}/status", {"status": {"phase": phase}})
        while not self._is_deleted():
            time.sleep(0.1)
        self._plane("DELETE", f"{self._path}?gracePeriodSeconds=0")

    def _is_deleted(self):
        pod = self._nodes.pods.get(self._metadata["uid"])
        return not pod or "deletionTimestamp" in pod["metadata"]

    def _run(self, container, network):
        while True:
            try:
                options = self._options(container)
                break
            except Waiting as why:
                self._report("Pending", container, waiting=dict(zip(("reason", "message"), why.args, strict=True)))
                time.sleep(0.5)
                if self._is_deleted():
                    return False
        podman, log = self._nodes.podman, self._folder / f"{container['name']}.log"
        podman("create", f"--name={self._name}", f"--network=ns:{network}", *options)
        podman("start", self._name)
        self._report("Running" if container in self._spec["containers"] else "Pending", container, running={})
        process = (
            psutil.Process(pid) if (pid := int(podman("inspect", "--format={{.State.Pid}}", self._name))) else None
        )
        while process and process.is_running() and not self._is_deleted():
            time.sleep(0.1)
        podman("stop", "--time=30", self._name)
        code = int(podman("wait", self._name))
        log.write_text(podman("logs", self._name, stderr=True))
        podman("rm", "--force", self._name)
        is_told = code and container["terminationMessagePolicy"] == "FallbackToLogsOnError"
        ended = {"exitCode": code, "reason": "Error" if code else "Completed"}
        self._report(None, container, terminated=ended | ({"message": log.read_text()[-2048:]} if is_told else {}))
        return code == 0

    def _report(self, phase, container, **state):
        kind = "containerStatuses" if container in self._spec["containers"] else "initContainerStatuses"
        state = dict.fromkeys(["waiting", "running", "terminated"]) | state
        entry = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        entry |= {
            "ready": phase == "Running",
            "state": {key: value for key, value in state.items() if value is not None},
        }
        status = {kind: [entry], "podIP": self._address, "podIPs": [{"ip": self._address}]}
        self._plane("PATCH", f"{self._path}/status", {"status": status | ({"phase": phase} if phase else {})})

    def _options(self, container):
        if not (image := self._nodes.images.get(container["image"])):
            raise Waiting("ErrImagePull", f'failed to resolve reference "{container["image"]}": not found')
        gpus = int(container["resources"].get("limits", {}).get(GPU, 0))
        (self._folder / "gpus.json").write_text(json.dumps([{}] * gpus or {"error": _NO_DRIVER}))
        folders = image.folders | {"/etc/hosts": self._nodes.hosts, "/gpus.json": self._folder / "gpus.json"}
        mounts = [f"{source}:{target}:ro" for target, source in folders.items()]
        volumes = {each["name"]: each for each in self._spec["volumes"]}
        for mount in container["volumeMounts"]:
            source = self._volume(volumes[mount["name"]])
            mounts.append(f"{source}:{mount['mountPath']}{':ro' * mount.get('readOnly', False)}")
        variables = image.variables | {"STANDIN_GPUS": "/gpus.json"}
        variables |= {"KUBERNETES_SERVICE_HOST": GATEWAY, "KUBERNETES_SERVICE_PORT": "443"}
        variables |= {each["name"]: self._value(each) for each in container.get("env", [])}
        security = self._spec["securityContext"] | container.get("securityContext", {})
        return [
            *("--init", "--pull=never", "--no-hosts", "--dns=none", "--http-proxy=false", "--log-driver=k8s-file"),
            "--pids-limit=-1",
            "--hostname=localhost",
            f"--user={security.get('runAsUser', 0)}",
            f"--workdir={container.get('workingDir', '/')}",
            f"--entrypoint={json.dumps(container['command'])}",
            *(f"--volume={mount}" for mount in mounts),
            *(f"--env={name}={value}" for name, value in variables.items() if value is not None),
            image.name,
            *container.get("args", []),
        ]

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            assert source["fieldRef"]["fieldPath"] == "status.podIP"
            return self._address
        for kind, key in ("secret", source.get("secretKeyRef")), ("configmap", source.get("configMapKeyRef")):
            if key and (files := self._files(kind, key["name"])):
                return files[key["key"]].decode()
            if key and not key.get("optional"):
                raise Waiting("CreateContainerConfigError", f'{kind} "{key["name"]}" not found')
        return None if source else variable.get("value", "")

    def _files(self, kind, name):
        found = self._plane("GET", f"{self._home}/{kind}s/{name}") or {}
        plain, coded = (
            ({}, found.get("data", {})) if kind == "secret" else (found.get("data", {}), found.get("binaryData", {}))
        )
        return {key: text.encode() for key, text in plain.items()} | {k: base64.b64decode(v) for k, v in coded.items()}

    def _volume(self, volume):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        if claim := volume.get("persistentVolumeClaim"):
            return self._nodes.volume_of(self._metadata["namespace"], claim["claimName"]).resolve()
        if "projected" in volume:
            account = f"{self._home}/serviceaccounts/{self._spec['serviceAccountName']}"
            token = self._plane("POST", f"{account}/token", {"spec": {}})["status"]["token"]
            files = {"token": token.encode(), "namespace": self._metadata["namespace"].encode()}
            files["ca.crt"] = self._plane.certificate.read_bytes()
        elif "emptyDir" in volume:
            files = {}
        else:
            named = (
                ("secret", volume["secret"]["secretName"])
                if "secret" in volume
                else ("configmap", volume["configMap"]["name"])
            )
            if not (files := self._files(*named)):
                raise Waiting("ContainerCreating", "")
        folder = _shared(self._folder / volume["name"])
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder


def _shared(folder):
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    return folder


@contextmanager
def _serving_exec(plane, podman):
    """The port of a server that speaks v4.channel.k8s.io, in which a frame's first byte names its stream."""

    async def execute(request):
        channel = web.WebSocketResponse(protocols=["v4.channel.k8s.io"], max_msg_size=0)
        await channel.prepare(request)
        name = "{namespace}.{pod}".format(**request.match_info)
        process = await asyncio.create_subprocess_exec(
            *("podman", "exec", "--interactive", name, *request.query.getall("command")),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | podman.environment,
        )

        async def answer():
            with suppress(ConnectionError):
                while data := await process.stdout.read(2**15):
                    await channel.send_bytes(b"\x01" + data)
                await channel.close()

        answering = asyncio.create_task(answer())
        async for message in channel:
            if message.type == WSMsgType.BINARY:
                process.stdin.write(message.data[1:])
        with suppress(ProcessLookupError):
            process.kill()
        await answering
        return channel

    application, tls = web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    application.router.add_get("/exec/{namespace}/{pod}/{container}", execute)
    tls.load_cert_chain(plane.certificate, plane.key)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application, shutdown_timeout=1)
    listener = socket.create_server(("127.0.0.1", 0))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener, ssl_context=tls).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield listener.getsockname()[1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


@contextmanager
def standin_nodes(plane, podman):
    with ExitStack() as stack:
        network = Network(stack.enter_context(private_network()))
        stack.enter_context(closing(Forwarder(network.socket(), (GATEWAY, 443), plane.port)))
        nodes = Nodes(plane, podman, network, stack.enter_context(_serving_exec(plane, podman)))
        over = threading.Event()

        def keep_up():
            while not over.wait(0.25):
                nodes.guarded(nodes.sync)

        (syncing := threading.Thread(target=keep_up, daemon=True)).start()
        try:
            yield nodes
        finally:
            over.set()
            syncing.join()
            nodes.pods = {}  # Each pod then stops.
            for thread in nodes.threads.values():
                thread.join(60)
