"""Keeps tokens and passwords out of everything that is shown or stored."""

import os
import re
from collections.abc import Callable, Iterable, Mapping

_SECRET_WORDS = r"api[-_]?keys?|(hf|hub|auth|access|api|bearer)[-_]?token|secrets?|passw(or)?d|passphrase"
_NAME = re.compile(
    rf"(^|[-_.])({_SECRET_WORDS}|credentials?|(access|private|license)[-_]?key|authorization|cookie)($|[-_.])"
    r"|(^|[-_.])((?<!per.)(?<!eos.)(?<!bos.)(?<!pad.)token|pass|dsn|auth|pat|creds)$|[-_](key|pwd|pw)$"
    r"|(password|secret|apikey)$",
    re.IGNORECASE,
)
# Many flags of an engine end in "token", and none of those is a secret.
_FLAG = re.compile(rf"(^|[-_])({_SECRET_WORDS})($|[-_])|[-_]key$|^-*token$", re.IGNORECASE)
# The settings of the engines, of the libraries under them and of the system.
_HARMLESS = re.compile(
    r"(VLLM|SGLANG|SGL|LMDEPLOY|TM|NCCL|NVSHMEM|UCX|GLOO|FI|CUDA|CUBLAS|CUDNN|NVIDIA|ROCM|HIP|HSA|TORCH[A-Z]*|PYTORCH"
    r"|TRITON|FLASHINFER|DG|OMP|KMP|MKL|OPENBLAS|ONEDNN|MALLOC|HF|HUGGINGFACE|TRANSFORMERS|TOKENIZERS|SAFETENSORS"
    r"|RAY|LD|LC|XDG)_\w+|PYTHON[A-Z]+|MASTER_(ADDR|PORT)|LANG|TZ|HOME|TMPDIR|CC|CXX|DO_NOT_TRACK|(?i:no_proxy)"
)
_TOO_SHORT_TO_HIDE_ANYTHING = re.compile(r"-?\d{1,3}(\.\d{1,3})?|true|false|yes|no|on|off", re.IGNORECASE)
_TEXT = r"""(?:"(?:\\.|[^"\\]){0,9999}+"|'[^'\n]{0,9999}+')"""
_FIELD = re.compile(r"""(?<![\w-])(["']?)([A-Za-z][\w-]{0,60}+)\1(?:=|:[ \t]*)""")
_VALUE = re.compile(rf"""{_TEXT}|\[[^]\n]{{0,9999}}+\]|[^\s'"&,;{{}}\])]+""")
# In each, the secret is what follows the first group.
_PATTERNS = (
    re.compile(r"""(://[^/\s:@"']*:)[^\s/"]+(?=@)"""),
    re.compile(r"""((?:https?|rediss?|amqps?)://)[^/\s:@"']+(?=@)"""),
    re.compile(r"""([?&](?:sig|signature|key|X-Amz-Signature|X-Goog-Signature)=)[^\s&"']+""", re.IGNORECASE),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"),
    re.compile(r"""(\bBearer\s+)[^\s"']+"""),
)
# A word of a sentence about such a flag is no key. Further keys are told by the flag or the end that follows them.
_AFTER_FLAG = re.compile(
    r"(--(?:[a-z]+-)*(?:api-keys?|hf-token|password)[ \t]+)(?!(?:was|is|and|or|to|in|for|has|must)\b)[^\s-]\S*"
    r"(?:(?:[ \t]+[^\s-]\S*)+(?=[ \t]+--)|(?:[ \t]+(?!-)\S*\d\S*)*)"
)
# What stands in a stored flag for a secret. The variable of that name holds it.
REFERENCE = re.compile(r"\$\{(AUTOTUNE_SECRET_\d+)\}")
_SHORTEST = 8  # Masking a shorter value would also mask ordinary words and numbers.


def is_secret(name: str) -> bool:
    """Whether a variable, or a field of a JSON value, of this name holds a secret."""
    return _NAME.search(name) is not None


def is_secret_flag(flag: str) -> bool:
    return _FLAG.search(flag) is not None


def is_harmless(name: str, value: str) -> bool:
    """Whether a variable's value may be stored. Any that is not known to be harmless is taken for a secret."""
    is_known = _HARMLESS.fullmatch(name) or _TOO_SHORT_TO_HIDE_ANYTHING.fullmatch(value)
    return bool(is_known and value) and not is_secret(name) and redact(value, {}) == value


def redact(text: str, environment: Mapping[str, str] = os.environ, also: Iterable[str] = ()) -> str:
    """`also` are further values to mask, whatever their variables are called."""
    values = {*also, *(value for name, value in environment.items() if is_secret(name))}
    return _AFTER_FLAG.sub(r"\1***", replace_secrets(text, lambda _: "***", values))


def replace_secrets(text: str, stand_in: Callable[[str], str], values: Iterable[str] = ()) -> str:
    """These values, and whatever has the form of a secret."""

    def replaced(secret: str) -> str:
        return secret if secret == "***" or REFERENCE.search(secret) else stand_in(secret)

    for value in sorted(values, key=lambda value: (-len(value), value)):
        text = text.replace(value, replaced(value)) if len(value) >= _SHORTEST and value in text else text
    for pattern in _PATTERNS:
        text = pattern.sub(lambda match: match[1] + replaced(match[0][len(match[1]) :]), text)
    parts, done = [], 0
    for field in _FIELD.finditer(text):
        found = field.start() >= done and _names_secret(field) and _VALUE.match(text, field.end())
        if found and not re.fullmatch(r"None|null|[Tt]rue|[Ff]alse|\"?\$[{(A-Z].*|\"\"|''", found[0]):
            items = rf"""{_TEXT}|[^\s,\[\]]+"""
            hidden = re.sub(items, lambda item: _in_its_quotes(item[0], replaced), found[0])
            parts += [text[done : field.end()], hidden]
            done = found.end()
    return "".join([*parts, text[done:]])


def _names_secret(field: re.Match[str]) -> bool:
    quote, name = field[1], field[2]
    if not quote and ("-" in name or not field[0].endswith("=")):
        # A flag, or a word of a sentence before a colon.
        return is_secret_flag(name) and name.lower() != "token"
    return is_secret(name)


def _in_its_quotes(item: str, replaced: Callable[[str], str]) -> str:
    quote = item[0] if item[0] in "'\"" else ""
    return quote + replaced(item[len(quote) : len(item) - len(quote)]) + quote


def revealed(words: Iterable[str], environment: Mapping[str, str]) -> list[str]:
    """A command with its secrets back in place, for the engine alone."""
    return [REFERENCE.sub(lambda match: environment.get(match[1], match[0]), word) for word in words]
