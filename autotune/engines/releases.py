"""What can be advised for an old release of an engine, where no install of it can be asked for its flags."""

from dataclasses import replace

from autotune.engines.space import Space

_LASTING_ROLES = ("tp", "batch", "memory", "kv_dtype", "quantization")
_LASTING_FLAGS = ("dtype", "backend", "pipeline-parallel-size")


def is_old(space: Space) -> bool:
    return not space.setting.since(space.engine.checked_since)


def for_its_release(space: Space) -> Space:
    """An old release keeps the user's own knobs, and of ours only those that the engine has long had."""
    if not is_old(space):
        return space
    lasting = {*map(space.engine.roles.get, _LASTING_ROLES), *_LASTING_FLAGS, *space.added}
    knobs = {name: knob for name, knob in space.knobs.items() if name in lasting}
    varied = {member for name, knob in knobs.items() for member in knob.settings(name)}
    inherited = {name: value for name, value in (space.own or {}).items() if name not in varied}
    return replace(space, knobs=knobs, fixed=inherited | space.fixed)


def program(space: Space) -> list[str]:
    """The words that start its server."""
    engine = space.engine
    if not space.setting.since(engine.subcommand_since):
        return ["python3", "-m", str(engine.module)]
    return [engine.name, *engine.subcommand]
