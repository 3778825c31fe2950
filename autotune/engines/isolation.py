"""Keeps a trial to its study, by leaving out the flags and variables that reach outside. Exports keep them.

Those are what would make a trial join a proxy, a KV store or an event stream, send traces, write to production's logs
and dumps, take a fixed port or GPU, or speak TLS. Each adapter adds its own in `Engine.outward`.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from autotune.engines.base import Engine
from autotune.errors import InputError
from autotune.records import Knobs
from autotune.spec.command import json_flag
from autotune.spec.space import ENV, knob_value

_OUTWARD = (
    "ssl* enable-ssl-* *-port *-addr *-address *-url *-urls *-endpoint *dump* tool-server env:MASTER_ADDR "
    "env:MASTER_PORT env:OTEL_* env:PROMETHEUS_MULTIPROC_DIR env:LMCACHE_* env:MOONCAKE_* env:*DUMP* "
    "env:NCCL_DEBUG_FILE env:TORCH_TRACE env:TORCH_LOGS_OUT env:TORCH_NCCL_DEBUG_INFO_* env:FLASHINFER_LOGDEST"
)


def isolated_flags(engine: Engine, flags: Knobs) -> Knobs:
    """A JSON flag loses only its outward fields."""
    local = engine.local_flags(flags)
    kept = {name: value for name, value in flags.items() if name in local or not _is_outward(engine, name)}
    for name in kept.keys() - local:
        fields = json_flag({name: kept[name]}, name)
        inward = {field: value for field, value in fields.items() if not _is_outward(engine, f"{name}.{field}")}
        if len(inward) < len(fields):
            kept[name] = knob_value(inward)
    return kept


def isolated_environment(engine: Engine, environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _is_outward(engine, ENV + name.upper())}


def check_isolation(engine: Engine, flags: Knobs, variables: Iterable[str]) -> list[str]:
    """A note on what its trials leave out, if anything. Refuses a command that cannot be isolated."""
    if reason := engine.unsafe(flags):
        raise InputError(reason)
    kept = isolated_flags(engine, flags)
    changed = [name for name, value in flags.items() if value and kept.get(name) != value]
    names = [name.removeprefix(ENV) if name.startswith(ENV) else f"--{name}" for name in changed if name not in kept]
    names += [f"a part of --{name}" for name in changed if name in kept]
    names += sorted({name for name in variables if _is_outward(engine, ENV + name.upper())})
    note = f"Trials of {engine.name} leave out {', '.join(names)}, so that they touch nothing outside the study."
    return [f"{note} Exports keep them, and what they cost is not measured."] if names else []


def _is_outward(engine: Engine, knob: str) -> bool:
    addresses = [ENV + prefix + end for prefix in engine.environment_prefixes for end in ("PORT", "*_PORT", "*_ADDR")]
    patterns = [*_OUTWARD.split(), *engine.outward.split(), *addresses]
    return any(fnmatchcase(name, pattern) for name in (knob, knob.partition(".")[0]) for pattern in patterns)
