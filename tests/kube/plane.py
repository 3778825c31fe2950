"""A real etcd, API server, scheduler and controller manager on loopback. No kubelet may ever run beside them."""

import json
import os
import secrets
import ssl
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autotune.measure.runtime.server import claim_port
from tests.standin.lab import ROOT, until

BIN = Path(os.environ.get("AUTOTUNE_HOME") or ROOT / ".engines", "kube/bin")
# The address at which the stand-in node lets pods reach the API server.
GATEWAY = "10.232.0.1"
USERS = {"admin": "system:masters", "dev": "people", "guest": "people"}


class Plane:
    def __init__(self, folder, port):
        self.folder, self.port, self.url = folder, port, f"https://127.0.0.1:{port}"
        self.certificate, self.key = folder / "tls.crt", folder / "tls.key"
        names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:127.0.0.1,IP:{GATEWAY}"]
        files = ["-newkey", "rsa:2048", "-nodes", "-keyout", self.key, "-out", self.certificate]
        subprocess.run(["openssl", "req", "-x509", *names, *files], check=True, capture_output=True)
        self._tls = ssl.create_default_context(cafile=self.certificate)
        self._tokens = {user: secrets.token_hex(16) for user in USERS}
        (folder / "tokens.csv").write_text("".join(f"{self._tokens[u]},{u},{u},{USERS[u]}\n" for u in USERS))
        self._admin = self.kubeconfig("admin")

    def kubeconfig(self, user, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        (file := self.folder / f"{user}-{secrets.token_hex(4)}.kubeconfig").write_text(json.dumps(config))
        return file

    def __call__(self, method, path, body=None):
        """As the admin. None for what does not exist."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._tokens['admin']}", "Content-Type": kind}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(0, self._tls))
        try:
            with opener.open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            assert error.code == 404, error.read().decode()
        return None

    def kubectl(self, *words, input=None):
        command = [BIN / "kubectl", "--kubeconfig", self._admin, "--cache-dir", self.folder / "cache", *words]
        done = subprocess.run(command, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def is_ready(self):
        with suppress(OSError, AssertionError):
            return self("GET", "/api/v1/namespaces/default")
        return None


@contextmanager
def control_plane():
    assert (BIN / "kube-apiserver").exists(), "The control plane is missing. `make engines` installs it."
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="plane-")))
        memory = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))  # A busy disk would stall etcd.
        store, peers = (f"http://127.0.0.1:{claim_port(stack)}" for _ in range(2))
        plane = Plane(folder, claim_port(stack))

        def start(program, **flags):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            process = stack.enter_context(subprocess.Popen([BIN / program, *words], stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            data_dir=memory,
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=plane.port,
            endpoint_reconciler_type="none",
            tls_cert_file=plane.certificate,
            tls_private_key_file=plane.key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=plane.key,
            service_account_signing_key_file=plane.key,
            service_cluster_ip_range="10.233.0.0/24",
            kubelet_preferred_address_types="InternalIP",
            disable_admission_plugins="TaintNodesByCondition",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
        )
        until(lambda: server.poll() is not None or plane.is_ready())
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        common = {"kubeconfig": plane.kubeconfig("admin"), "secure_port": 0, "leader_elect": "false"}
        start("kube-scheduler", **common)
        # Without the node lifecycle controller, nodes that were made by hand stay ready.
        controllers = {"controllers": "*,-node-lifecycle-controller", "flex_volume_plugin_dir": folder / "volumes"}
        start("kube-controller-manager", **common, **controllers, root_ca_file=plane.certificate)
        until(lambda: plane("GET", "/api/v1/namespaces/default/serviceaccounts/default"))
        yield plane
