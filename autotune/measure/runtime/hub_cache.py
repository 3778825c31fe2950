"""One cache of models on each machine, for our downloads and for every engine."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from autotune.records import Knobs
from autotune.spec.deployed.record import Container

DOWNLOAD_FLAG = "download-dir"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
_FETCHING = re.compile("spec|tokenizer|lora|adapters|config-path")
_HUB_ID = re.compile(r"(?<![\w./-])\w[\w.-]*/[\w.-]+")
_HUB_TIMEOUT_S = 5
_UNAVAILABLE = (403, 407, 429, 500, 502, 503, 504)  # A proxy that has no route answers too.
# Each variable that moves the cache, strongest first, with the cache's place under it.
_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "TRANSFORMERS_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}


def cache_of(flags: Knobs, variables: Mapping[str, str], container: Container | None) -> str | None:
    """Where a command keeps its models, as the host names it. None if it does not say, or no mount holds it."""
    variables = {"HOME": "/root", **variables} if container else variables
    places = [PurePosixPath(variables[name], under) for name, under in _VARIABLES.items() if variables.get(name)]
    place = PurePosixPath(str(flags[DOWNLOAD_FLAG])) if flags.get(DOWNLOAD_FLAG) else next(iter(places), None)
    if place is None or container is None:
        return str(Path(place).expanduser().absolute()) if place else None
    holding = [mount for mount in container.mounts if place.is_relative_to(mount.target)]
    mount = max(holding, key=lambda each: len(each.target), default=None)
    return str(mount.source / place.relative_to(mount.target)) if mount and mount.source.startswith("/") else None


def current() -> str:
    from huggingface_hub import constants

    return constants.HF_HUB_CACHE


def token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


def may_fetch(flags: Knobs) -> bool:
    """Whether these flags may load something from the hub: a draft, a tokenizer, an adapter or a model's own code."""
    values = (str(value) for name, value in flags.items() if _FETCHING.search(name))
    return bool(flags.get("trust-remote-code")) or any(map(_HUB_ID.search, values))


def hub_answers() -> bool:
    from huggingface_hub import constants, get_session

    try:
        return get_session().head(constants.ENDPOINT, timeout=_HUB_TIMEOUT_S).status_code not in _UNAVAILABLE
    except Exception:  # noqa: BLE001  The hub's client has changed its HTTP library, and with it the kinds of error.
        return False


@contextmanager
def using(folder: str | None) -> Iterator[None]:
    """Makes it the hub client's cache, if this machine has it or a folder to make it in."""
    if not (folder and (Path(folder).is_dir() or os.access(Path(folder).parent, os.W_OK))):
        yield
        return
    from huggingface_hub import constants

    before, constants.HF_HUB_CACHE = constants.HF_HUB_CACHE, folder
    try:
        yield
    finally:
        constants.HF_HUB_CACHE = before


def pointed_at(folder: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that make an engine look there, whichever of them it has."""
    return {name: folder for name, under in _VARIABLES.items() if not under and name in {"HF_HUB_CACHE", *environment}}
