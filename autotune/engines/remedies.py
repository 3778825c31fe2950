"""Words a fault's remedy in the flags of the engine that logged it."""

import re

from autotune.engines.base import Engine
from autotune.engines.fault_kinds import Kind
from autotune.engines.log_lines import evidence

_PLAIN_NAMES = {
    "memory": "the memory fraction",
    "context": "the context length",
    "tp": "the tensor parallel size",
    "batch": "the limit on running requests",
    "token_budget": "the limit on tokens in a step",
    "kv_dtype": "the KV cache's type",
    "eager": "eager mode",
    "port": "the port flag",
}
_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z\d-]*[a-z\d]")
_SETTING = re.compile(r"(?<![\w./-])[`'\"]?(?:--)?([a-z\d]+(?:_[a-z\d]+)+)(?![\w/-])[`'\"]?|`([a-z]+)`")
_ADVICE = re.compile(
    r"(?:^|(?<=[.;!] ))(?:Please|Try|Consider|You (?:can|may|should|need)|Set|Use|Pass|Add|Remove|Lower|Raise|Reduce"
    r"|Increase|Decrease|Disable|Enable|Adjust|Either|Make sure)\b.*?(?:\.(?= |$)|$)"
)
# The flags in these causes' lines are the engine's. Elsewhere they are a compiler's or a container's.
_ABOUT_FLAGS = (
    "bad_flag",
    "bad_parallelism",
    "context_too_long",
    "gpu_busy",
    "kv_too_small",
    "out_of_memory",
    "unsupported_dtype",
    "unsupported_model",
    "unknown",
)


def flags_of(engine: Engine) -> set[str]:
    return {*engine.roles.values(), engine.context_flag, *engine.flags_in_errors}


def in_flags(text: str, engine: Engine | None) -> str:
    """With each role in braces replaced by the engine's flag, or by plain words if the engine is not known."""
    roles = {**engine.roles, "context": engine.context_flag, "port": engine.port_flag} if engine else {}
    return text.format(**_PLAIN_NAMES | {role: f"--{flag}" for role, flag in roles.items()})


def remedy(kind: Kind, message: str, engine: Engine | None) -> str:
    """The kind's remedy. Where the engine advises a flag or names one, that comes first."""
    general = in_flags(kind.remedy, engine)
    if kind.cause not in _ABOUT_FLAGS:
        return general
    message = _as_typed(message, flags_of(engine) if engine else set())
    if advice := [sentence for sentence in _ADVICE.findall(message) if _FLAG.search(sentence)]:
        return f'The engine says: "{evidence(" ".join(advice).rstrip("."))}." {general}'
    named = [flag for flag in dict.fromkeys(_FLAG.findall(message)) if flag not in general]
    return f"The error is about {evidence(' and '.join(named))}. {general}" if named else general


def _as_typed(message: str, flags: set[str]) -> str:
    """Engines call a flag by its name in Python."""

    def typed(setting: re.Match[str]) -> str:
        flag = (setting[1] or setting[2]).replace("_", "-")
        return f"--{flag}" if flag in flags or "--" in setting[0] else setting[0]

    return _SETTING.sub(typed, message)
