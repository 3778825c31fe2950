"""The host's files that a launch needs, for an engine that runs in a container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.engines.launch import Launch
from autotune.spec.deployed.record import Mount

# A path in a flag's value: the whole of it, a string in its JSON, or what follows NAME= as in --lora-modules.
_PATH = re.compile(r'^(?:[\w.-]+=)?(/.+)$|"(/[^"]+)"')
_SYSTEM = ("bin", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "usr")
_CROWDED = ("/home", "/opt", "/root", "/tmp", "/var")


def model_paths(launch: Launch) -> list[Mount]:
    is_here = launch.model.startswith("/") and os.access(launch.model, os.R_OK)
    return [same_path(each) for each in _with_links(Path(launch.model))] if is_here else []


def named_paths(launch: Launch) -> list[Mount]:
    """Each at its own path. One that the host lacks is a path inside the container."""
    mounts = []
    for name, value in launch.flags.items():
        words = value if isinstance(value, list) else [str(value)]
        for path in (Path("".join(found)) for word in words for found in _PATH.findall(word)):
            if os.access(path, os.R_OK) and (path.is_file() or (path.is_dir() and not _is_the_systems(path))):
                mounts += [same_path(each, read_only=not name.endswith("-dir")) for each in _with_links(path)]
    return mounts


def same_path(path: Path | str, read_only: bool = True) -> Mount:
    return Mount(source=str(path), target=str(path), read_only=read_only)


def _is_the_systems(folder: Path) -> bool:
    """The image has its own, which must not be covered."""
    return len(folder.parts) == 1 or folder.parts[1] in _SYSTEM or str(folder) in _CROWDED


def _with_links(path: Path) -> Iterator[Path]:
    """A snapshot in the hub's cache holds only links to its files, which lie in another folder."""
    yield path
    links = [each for each in path.glob("*") if each.is_symlink() and each.exists()]
    targets = {Path(os.path.normpath(link.parent / link.readlink())) for link in links}
    yield from sorted(each for each in targets if not each.is_relative_to(path) and each.exists())
