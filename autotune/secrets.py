"""Keeps tokens and passwords out of everything that is shown or stored."""

import os
import re
from collections.abc import Mapping

_NAME = re.compile(
    r"(^|[-_])(api[-_]?keys?|(hf|hub|auth|access)[-_]token|secret|password|passwd|credentials?)($|[-_])"
    r"|[-_](token|key)$|^PGPASSWORD$",
    re.IGNORECASE,
)
_PATTERNS = (
    re.compile(r"(://[^/\s:@]*:)[^\s/]+(?=@)"),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,})"),
    re.compile(r"(\bBearer\s+)\S+"),
    re.compile(r"""((?:api[-_]keys?|hf[-_]token|password)['"]?(?:=|:\s*)\[?['"]?)[^\s'"&,\]]+""", re.IGNORECASE),
    re.compile(r"(--(?:api-keys?|hf-token)\s+)(?!was\b)[^\s-]\S*"),
)
_SHORTEST = 8  # Masking a shorter value would also mask ordinary words and numbers.


def is_secret(name: str) -> bool:
    """Whether a flag or an environment variable of this name holds a secret."""
    return _NAME.search(name) is not None


def redact(text: str, environment: Mapping[str, str] = os.environ) -> str:
    for name, value in environment.items():
        if len(value) >= _SHORTEST and is_secret(name):
            text = text.replace(value, "***")
    for pattern in _PATTERNS:
        text = pattern.sub(r"\1***", text)
    return text
