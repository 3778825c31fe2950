"""The images of a study. An engine's first runs its baseline, and its others compete as values of one knob."""

import re
from collections.abc import Mapping
from dataclasses import replace

from autotune.engines.help import complaint
from autotune.engines.locate import Found
from autotune.engines.space import Space
from autotune.errors import InputError
from autotune.measure.runtime.image import WantedImage
from autotune.records import IMAGE, Image
from autotune.spec.deployed.record import Container
from autotune.spec.nightly import JobSpec
from autotune.spec.space import Knob
from autotune.study.prepare.request import Request

_NAME = re.compile(r"[A-Za-z0-9][\w./:@-]*", re.ASCII)


def wanted_images(request: Request, pins: Mapping[str, Image]) -> tuple[list[WantedImage], list[str]]:
    """The study's images, and notes on them. --image replaces the baseline's own image, unless it names that too."""
    spec, deployed, first = request.spec, request.spec.deployed, request.engines[0].name
    own = deployed and deployed.image
    if spec.runtime == "host":
        if spec.image:
            raise InputError("--runtime host runs no image. Drop --image, or use --runtime docker or podman.")
        note = f"Trials use the installed {first}. The result assumes that it matches the image {own}."
        return [], [note] if own else []
    names: dict[str, list[str]] = {engine.name: [] for engine in request.engines}
    for entry in spec.image:
        engine, name = _owner(entry, list(names))
        if any(name in others for other, others in names.items() if other != engine):
            raise InputError(f"image: {name} is given for two engines. Give each its own, or tag it a second time.")
        names[engine] += [] if name in names[engine] else [name]
    notes = []
    if own and names[first] and own not in names[first]:
        notes.append(f"The baseline runs from {names[first][0]}, not its own {own}. To compare, give --image for both.")
    elif own:
        names[first] = [own, *(name for name in names[first] if name != own)]
    if spec.runtime and not any(names.values()):
        raise InputError(f"--runtime {spec.runtime} has no image to run. Add --image, or drop --runtime.")
    settings, wanted = (deployed and deployed.container) or Container(), []
    pull = isinstance(spec, JobSpec) and spec.pull
    for engine, listed in names.items():
        # A baseline that runs on the host names the host's command, which an image need not have.
        is_the_hosts = request.own and not own and request.paths[engine] == request.own.executable
        executable = None if is_the_hosts else request.paths[engine]
        for name in listed:
            wanted.append(WantedImage(engine, name, spec.runtime, executable, settings, pins.get(name), pull))
    return wanted, notes


def _owner(entry: str, engines: list[str]) -> tuple[str, str]:
    engine, _, name = entry.strip().rpartition("=")
    if not _NAME.fullmatch(name):
        raise InputError(f"image: {name!r} is not an image's name. Write NAME:TAG or NAME@DIGEST.")
    if not engine and len(engines) > 1:
        raise InputError(f"image: say which engine {name} holds, as in {engines[0]}={name}.")
    if engine and engine.lower() not in engines:
        raise InputError(f"image: {entry} is for an engine that is not in this study. Add it to --engine.")
    return engine.lower() or engines[0], name


def with_rivals(space: Space, rivals: Mapping[str, Found], notes: list[str]) -> Space:
    """The space, with the rival images that take the flags of every launch. Each other one adds to `notes`."""
    versions = {}
    for image, found in rivals.items():
        problems = (complaint(found.flags, name, value) for name, value in space.flags_of(space.config({})).items())
        if problem := next(filter(None, problems), None):
            notes.append(image_left_out(image, f"its {space.engine.name} {problem}"))
        else:
            versions[image] = found.installed.version
    return with_images(space, versions)


def with_images(space: Space, versions: dict[str, str]) -> Space:
    """The space, with a knob that chooses between the engine's first image and these."""
    if not versions:
        return space
    knobs = space.knobs | {IMAGE: Knob(values=[None, *versions])}
    return replace(space, setting=replace(space.setting, images=versions), knobs=knobs, added=space.added | {IMAGE})


def image_left_out(image: str, reason: str) -> str:
    return f"--image {image} is not tried: {reason.rstrip('.')}."
