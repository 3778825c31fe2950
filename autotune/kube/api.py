# mypy: allow-untyped-calls
"""One namespace of the user's cluster. Objects are plain dictionaries, as kubectl prints them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kubernetes import client, config
from kubernetes.stream.ws_client import V4_CHANNEL_PROTOCOL, WSClient, get_websocket_url
from urllib3.exceptions import HTTPError
from websocket import WebSocketBadStatusException, WebSocketException
from yaml import YAMLError

from autotune.errors import AutotuneError, InputError

Object = dict[str, Any]
_GROUPS = dict.fromkeys(["deployments", "statefulsets", "daemonsets", "replicasets"], "apis/apps/v1") | {
    "jobs": "apis/batch/v1",
    "inferenceservices": "apis/serving.kserve.io/v1beta1",
    **dict.fromkeys(["llminferenceservices", "servingruntimes"], "apis/serving.kserve.io/v1alpha1"),
    "networkpolicies": "apis/networking.k8s.io/v1",
}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_S = 20
_FRAME_BYTES = 2**20
_ASK_FOR_ROLE = "Ask the cluster's owner for the Role in deploy/role.yaml."


class Unreachable(AutotuneError):
    """The cluster gave no answer. A later try may get one."""


class Refused(AutotuneError):
    """The cluster said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, namespace: str | None, context: str | None, kubeconfig: Path | None) -> None:
        """With kubectl's defaults: $KUBECONFIG, then ~/.kube/config, then the pod's own service account."""
        file = str((kubeconfig and kubeconfig.expanduser()) or os.environ.get("KUBECONFIG") or "")
        usual, settings = Path.home() / ".kube/config", client.Configuration()
        try:
            if not (file or context or usual.exists()) and _OWN_NAMESPACE.exists():
                config.load_incluster_config(settings)
                default = _OWN_NAMESPACE.read_text().strip()
            else:
                file = file or str(usual)
                merged = config.kube_config.KubeConfigMerger(file).config
                if merged is None:
                    raise config.ConfigException("There is no such file")
                loader = config.kube_config.KubeConfigLoader(merged, context, config_base_path=None)
                loader.load_and_set(settings)
                default = loader.current_context["context"].get("namespace", "default")
        except (config.ConfigException, OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot use the kubeconfig {file}: {str(error).rstrip('.')}. Check --kubeconfig and --kube-context."
            ) from None
        except YAMLError:  # Its message quotes the file, which holds credentials.
            raise InputError(f"The kubeconfig {file} is not YAML. Check --kubeconfig.") from None
        settings.retries = 1  # Of a request that is safe to repeat.
        self.namespace: str = namespace or default
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", self.namespace):
            raise InputError(f"namespace: {self.namespace[:80]!r} is no name. Use small letters, digits and dashes.")
        self._client = client.ApiClient(settings)

    def get(self, resource: str, name: str) -> Object | None:
        return self._call("GET", resource, name)

    def find(self, resource: str, **selectors: str) -> list[Object]:
        return list((self._call("GET", resource, "", None, **selectors) or {}).get("items", []))

    def create(self, body: Object, dry_run: bool = False) -> Object:
        resource = f"{body['kind'].lower()}s".replace("ys", "ies")
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._call("POST", resource, "", body, **query) or {}

    def delete(self, resource: str, name: str, propagation: str = "Background") -> None:
        self._call("DELETE", resource, name, propagationPolicy=propagation)

    @contextmanager
    def execute(self, pod: str, container: str, command: tuple[str, ...], stdin: bytes = b"") -> Iterator[WSClient]:
        """A command that runs in a pod. Version 4 of the protocol is the one that every cluster speaks."""
        query = [("container", container), ("stdout", "true"), ("stdin", str(bool(stdin)).lower())]
        _, url, headers, *_ = self._request("GET", "pods", f"{pod}/exec", query + [("command", w) for w in command])
        headers = {name.lower(): value for name, value in headers.items()}
        headers["sec-websocket-protocol"] = V4_CHANNEL_PROTOCOL
        stream = None
        try:
            stream = WSClient(self._client.configuration, get_websocket_url(url), headers, False, binary=True)
            stream.sock.settimeout(_TIMEOUT_S)
            for start in range(0, len(stdin), _FRAME_BYTES):
                stream.write_stdin(stdin[start : start + _FRAME_BYTES])
            yield stream
        except (WebSocketException, OSError) as error:
            if isinstance(error, WebSocketBadStatusException) and error.status_code == 403:
                raise Refused(f"You may not exec into the pod {pod}. {_ASK_FOR_ROLE}", 403) from None
            raise Unreachable(f"The pod {pod} does not answer: {str(error).partition(' -+-+- ')[0]}.") from None
        finally:
            if stream:
                stream.sock.shutdown()

    def require(self, rights: dict[str, tuple[str, ...]]) -> None:
        """Refuses unless the user has these verbs on these resources. Every user may ask that."""
        missing = []
        for path, verb in ((path, verb) for path, verbs in rights.items() for verb in verbs):
            resource, _, subresource = path.partition("/")
            group = _GROUPS.get(resource, "/").split("/")[1]
            asked = {"namespace": self.namespace, "verb": verb, "group": group, "resource": resource}
            review = {"spec": {"resourceAttributes": asked | {"subresource": subresource}}}
            answer = self._call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", "", review)
            missing += [] if answer and answer["status"]["allowed"] else [f"{verb} {path}"]
        if missing:
            raise Refused(f"In the namespace {self.namespace}, you may not {', '.join(missing)}. {_ASK_FOR_ROLE}", 403)

    def _request(self, method: str, resource: str, name: str, query: object, body: Object | None = None) -> Any:
        folder = f"/{_GROUPS.get(resource, 'api/v1')}/namespaces/{self.namespace}/{resource}"
        path = resource if resource.startswith("/") else f"{folder}/{name}".rstrip("/")
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        return self._client.param_serialize(method, path, None, query, headers, body, auth_settings=["BearerToken"])

    def _call(
        self, method: str, resource: str, name: str = "", body: Object | None = None, **query: str
    ) -> Object | None:
        """None for an object that does not exist."""
        host = self._client.configuration.host
        try:
            _, url, headers, content, _ = self._request(method, resource, name, query, body)
            response = self._client.call_api(method, url, headers, content, _request_timeout=_TIMEOUT_S)
            status, data = response.status, response.read()
            answer: Object = json.loads(data) if status != 404 or method == "POST" else {}
        except (HTTPError, client.ApiException, OSError, ValueError) as error:
            reason = str(getattr(error, "reason", error)).rpartition(": ")[2]
            raise Unreachable(f"The cluster at {host} does not answer: {reason}. Check your connection.") from None
        said = str(answer.get("message", "")).rstrip(".")
        if status < 300 or (status == 404 and method != "POST"):
            return answer if status < 300 else None
        if status == 429 or status >= 500:
            raise Unreachable(f"The cluster at {host} is in trouble: {said}. Try again later.")
        if status == 401:
            raise Unreachable(f"The cluster at {host} does not accept your login. Log in again.")
        if status == 403 and " cannot " in said:
            raise Refused(f"You lack a right: {said}. {_ASK_FOR_ROLE}", status)
        remedy = "Check --namespace." if status == 404 else "Change what it names, or ask the cluster's owner."
        raise Refused(f"The cluster refused: {said}. {remedy}", status)
