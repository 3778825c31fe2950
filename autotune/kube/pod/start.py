"""The first code in a pod. It installs autotune apart from the engine's packages, and then hands over to it."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path

from autotune import __version__
from autotune.kube.pod.places import ENDING, GIVEN, REFUSAL, STOPPED, WORK, make_state

_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
# Where the project's Dockerfile puts autotune.
_PREBUILT = Path("/opt/autotune", _PACKAGES)
# With these, an image steers its own installs.
_NOT_FOR_US = ("PYTHONPATH", "PIP_CONSTRAINT", "PIP_PREFIX", "PIP_TARGET", "PIP_USER", "UV_CONSTRAINT", "UV_OVERRIDE")
_HAND_OVER_S = 600


def main() -> None:
    if sys.argv[1] not in ("head", "worker"):
        from autotune.kube.pod import relay

        relay.main(*sys.argv[1:])
        return
    if sys.version_info < (3, 11):  # noqa: UP036
        version = sys.version.split()[0]
        sys.exit(f"{REFUSAL}The image's python3 is {version}, and autotune needs 3.11. Give a newer --image.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))
    if sys.argv[1] == "head":
        make_state()
        if ENDING.exists():  # The client only has to fetch it.
            time.sleep(_HAND_OVER_S)
            return
    if not os.access("/tmp", os.W_OK):
        os.environ.setdefault("TMPDIR", str(WORK))
    python = _install(WORK / "venv", WORK / "source")
    os.execv(python, [str(python), "-P", "-m", "autotune.kube.pod.roles", *sys.argv[1:]])


def _install(home: Path, source: Path) -> Path:
    venv.create(home, symlinks=True)
    with zipfile.ZipFile(GIVEN / "autotune.zip") as archive:
        archive.extractall(source)
    python, packages = home / "bin/python", _PREBUILT
    if not (packages / f"autotune-{__version__}.dist-info").exists():
        packages = home / _PACKAGES
        _install_requirements(python)
    # Ahead of PYTHONPATH, which is the engine's, and which the engine must get unchanged.
    (home / _PACKAGES / "autotune.pth").write_text(f"import sys; sys.path[:0] = {[str(source), str(packages)]!r}\n")
    return python


def _install_requirements(python: Path) -> None:
    order = json.loads((GIVEN / "order.json").read_text())
    environment = order["index"] | {name: value for name, value in os.environ.items() if name not in _NOT_FOR_US}
    pip = ["install", "--no-cache-dir", "--only-binary=:all:", "--retries=2", "--disable-pip-version-check"]
    if importlib.util.find_spec("pip"):
        commands = [[sys.executable, "-m", "pip", "--python", str(python), *pip]]
    elif shutil.which("uv"):
        commands = [["uv", "pip", "install", "--python", str(python), "--no-cache", "--compile-bytecode"]]
        environment |= {"UV_INDEX_URL": url} if (url := environment.get("PIP_INDEX_URL")) else {}
    else:
        commands = [[str(python), "-m", "ensurepip"], [str(python), "-m", "pip", *pip]]
    commands[-1] += order["requirements"]
    for command in commands:
        done = subprocess.run(command, env=environment, cwd=WORK, capture_output=True, text=True)
        if done.returncode:
            sys.exit(
                f"{REFUSAL}The pod cannot install autotune's packages ({' '.join(done.stderr.split())[-300:]}). Set "
                "PIP_INDEX_URL to an index that the cluster reaches, or give an --image that the Dockerfile built."
            )
