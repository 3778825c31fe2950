"""Real Podman with a store of its own, and images made from this machine's files with no registry. Needs root."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.standin.lab import ROOT

BASE, STANDIN = "localhost/python:1", "localhost/standin:1"
PYTHON = Path(sys.executable).resolve()
_TOOLS = ("sh", "env", "sleep", "ln", "lscpu", "uname")
# What a manylinux wheel counts on finding.
_FOR_WHEELS = ("libstdc++.so.6", "libgcc_s.so.1", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1")
# crun refuses hybrid cgroups, and Podman's default limits may be above the machine's.
_CONFIGURATION = """
[containers]
default_ulimits = ["nofile=8192:8192", "nproc=4096:4096"]
netns = "host"
volumes = {volumes}
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{folder}/tmp"
[network]
network_config_dir = "{folder}/networks"
"""
_STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "{folder}/root"\nrunroot = "{folder}/run"'
_STANDIN = """#!/usr/bin/python3 -S
import sys
sys.path.insert(0, "/opt")
from engine import main
main("vllm", "/standin/{script}.json")
"""


class Podman:
    def __init__(self, folder):
        assert shutil.which("podman"), "Podman is missing. `make test` installs it."
        # Every container has this folder as /standin. The stand-in reads its script there, and writes its events.
        self.folder, self.shared = folder, folder / "standin"
        self.shared.mkdir()
        files = {
            "CONTAINERS_CONF": _CONFIGURATION.format(folder=folder, volumes=json.dumps([f"{self.shared}:/standin"])),
            "CONTAINERS_STORAGE_CONF": _STORAGE.format(folder=folder),
            "CONTAINERS_REGISTRIES_CONF": "",
        }
        self.environment = {name: str(folder / f"{name}.toml") for name in files}
        for name, text in files.items():
            Path(self.environment[name]).write_text(text)
        self.environment["DOCKER_HOST"] = f"unix://{folder}/absent.sock"  # No test may reach a Docker of this machine.

    def __call__(self, *words, prefix=(), stderr=False, **options):
        command = [*prefix, "podman", *map(str, words)]
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return (done.stdout + done.stderr if stderr else done.stdout).strip()

    def containers(self):
        return self("ps", "--all", "--quiet", "--no-trunc").split()

    def clear(self):
        """The store is this object's own, so all that is in it came from a test."""
        self("pod", "rm", "--all", "--force", "--time=0")
        self("rm", "--all", "--force", "--time=0")

    def base(self, name, folders=(), changes=()):
        """This Python, a shell and these folders, each at its own path, with the libraries that they load."""
        stdlib = Path(sysconfig.get_path("stdlib"))
        tools = [Path(shutil.which(tool)) for tool in _TOOLS]
        modules = [module for folder in (stdlib / "lib-dynload", *folders) for module in folder.rglob("*.so")]
        listed = subprocess.run(["ldd", PYTHON, *tools, *modules], capture_output=True, text=True).stdout
        libraries = {os.path.normpath(path) for path in re.findall(r"(/\S+) \(0x", listed)}
        libc = next(Path(each).parent for each in libraries if Path(each).name == "libc.so.6")
        libraries |= {str(libc / each) for each in _FOR_WHEELS}
        with tempfile.TemporaryDirectory(dir=self.folder) as made:
            root = Path(made)
            for folder in "usr/bin", "usr/local/bin", "root", "etc", "tmp":
                (root / folder).mkdir(parents=True)
            root.chmod(0o755)
            (root / "tmp").chmod(0o1777)
            (root / "bin").symlink_to("usr/bin")
            (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
            for file in {PYTHON, *map(Path, libraries)}:
                if not any(map(file.is_relative_to, folders)):
                    (root / file.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, root / file.relative_to("/"))
            for tool in tools:
                shutil.copy(tool, root / "usr/bin")
            (root / "usr/bin/python3").symlink_to(PYTHON)
            left_out = [f"--exclude={stdlib.relative_to('/')}/{each}" for each in ("site-packages", "test", "config-*")]
            whole = [each.relative_to("/") for each in (stdlib, *folders)]
            tar = ["tar", "--create", *left_out, "--exclude=*.opt-?.pyc", "-C", root, ".", "-C", "/", *whole]
            with subprocess.Popen(tar, stdout=subprocess.PIPE) as archive:
                self("import", "--quiet", *(f"--change={each}" for each in changes), "-", name, stdin=archive.stdout)
            assert archive.returncode == 0
        return name

    def standin(self, name, base, script="vllm", lines=""):
        """An image whose `vllm` is the stand-in, with the entrypoint of vLLM's own."""
        with tempfile.TemporaryDirectory(dir=self.folder) as made:
            context = Path(made)
            (context / "opt").mkdir()
            shutil.copy(ROOT / "tests/standin/engine.py", context / "opt")
            (command := context / "usr/local/bin/vllm").parent.mkdir(parents=True)
            command.write_text(_STANDIN.format(script=script))
            command.chmod(0o755)
            recipe = f'FROM {base}\nCOPY . /\nENTRYPOINT ["vllm", "serve"]\n{lines}'
            self("build", "--quiet", "--pull=never", "--network=none", "--tag", name, "-f", "-", context, input=recipe)
        return name

    @contextmanager
    def registry(self, image, host="127.0.0.1", prefix=()):
        """The address of a registry that holds this image, and its digest there."""
        with tempfile.TemporaryDirectory(dir=self.folder) as layout:
            self("push", "--quiet", image, f"oci:{layout}")
            command = [*prefix, sys.executable, ROOT / "tests/standin/registry.py", layout, host]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
                try:
                    port, digest = server.stdout.readline().split()
                    yield f"{host}:{port}", digest
                finally:
                    server.kill()

    def trust(self, address):
        settings = f'[[registry]]\nlocation = "{address}"\ninsecure = true'
        Path(self.environment["CONTAINERS_REGISTRIES_CONF"]).write_text(settings)

    def script(self, name="vllm", **script):
        (self.shared / f"{name}.json").write_text(json.dumps(script))

    def events(self, kind="start"):
        file = self.shared / "events.jsonl"
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["event"] == kind]


@contextmanager
def private_podman():
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="podman-") as folder:  # Its run folder must have a short path.
        podman = Podman(Path(folder))
        try:
            yield podman
        finally:
            podman.clear()
            subprocess.run(["umount", f"{folder}/root/overlay"], capture_output=True)


@contextmanager
def private_network():
    """The words that run a command in a network of nothing but loopback, where a server may bind any address."""
    holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield ["nsenter", f"--net=/proc/{process.pid}/ns/net"]


def with_declared_gpus(folder, count):
    """The words that run a command for which Podman knows these GPUs. Each only sets a variable, GPU_0 and so on."""
    devices = [
        {"name": f"GPU-{index}abc-0000", "containerEdits": {"env": [f"GPU_{index}=1"]}} for index in range(count)
    ]
    folder.mkdir()
    (folder / "gpus.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))
    script = 'mkdir -p /run/cdi && mount --bind "$0" /run/cdi && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, str(folder)]
