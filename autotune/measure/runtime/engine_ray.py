"""Keeps a Ray that an engine starts for itself on this machine, and apart from any other."""

from collections.abc import Mapping
from pathlib import Path

from autotune.engines import ENGINES
from autotune.engines.launch import Launch
from autotune.measure.runtime.runtimes import ContainerRuntime, Runtime
from autotune.spec.deployed.record import Mount

# Ray asks cloud metadata addresses who it is, unless its HOME holds this file.
_BOOTSTRAP = "ray_bootstrap_config.yaml"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Under `uv run`, Ray would upload the working folder and rebuild the environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Despite its name, this is what binds Ray to loopback on Linux too.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Without an address, it would join any cluster that it finds on the machine, and take GPUs of other trials.
_OWN_RAY = QUIET | ON_LOOPBACK | {"RAY_ADDRESS": "local"}


def may_start_ray(launch: Launch, environment: Mapping[str, str]) -> bool:
    executors = [value for name, value in {**environment, **launch.flags}.items() if name.lower().endswith("backend")]
    is_asked = "ray" in executors or bool(launch.flags.get("use-ray"))
    return is_asked or any(launch.flags.get(name) not in (None, 1) for name in ENGINES[launch.engine].ray_sizes)


def write_bootstrap(folder: Path) -> Path:
    (file := folder / _BOOTSTRAP).write_text("{}")
    return file


def confined(folder: Path, environment: Mapping[str, str], runtime: Runtime) -> tuple[dict[str, str], list[Mount]]:
    """The variables and mounts for such a launch. `folder` is empty, and lasts as long as it runs."""
    bootstrap = write_bootstrap(folder)
    if isinstance(runtime, ContainerRuntime):
        inside = environment.get("HOME") or (runtime.cache or "/tmp").removesuffix("/.cache")
        bootstrap.chmod(0o644)  # For an image's own user.
        mount = Mount(source=str(bootstrap), target=f"{inside}/{_BOOTSTRAP}", read_only=True)
        return _OWN_RAY | {"HOME": inside}, [mount]
    # Nothing is written to the user's HOME. The engine gets one that links to all that is in it.
    home = Path(environment.get("HOME") or Path.home()).absolute()
    for entry in home.glob("*"):
        if entry.name != _BOOTSTRAP:
            (folder / entry.name).symlink_to(entry)
    caches = {"XDG_CACHE_HOME": str(home / ".cache"), "TRITON_HOME": str(home)}  # They may not exist yet.
    return _OWN_RAY | {name: environment.get(name, place) for name, place in caches.items()} | {"HOME": str(folder)}, []
