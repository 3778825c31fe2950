"""Keeps tokens and passwords out of everything that is shown or stored."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

Span = tuple[int, int]

# These are matched against a name's words in lower case, so sessionToken and SESSION_TOKEN2 are both "session token".
_SECRET = re.compile(
    r"pass ?(wor|w)d|passphrase|secret|credential|authorization|cookie|webhook|connection ?string"
    r"|(api|access|private|account|license) ?key|(hf|hub|auth|access|api|bearer) ?token(?!iz)"
    r"|\b(pass|pwd|pw|pat|dsn|auth|creds|sas)( (prod|production|staging|dev|test))?$"
)
_TOKEN_OR_KEY = re.compile(r"token\b|\w key\b|^key$|\w keys$")
# A model has tokens and keys too.
_OF_A_MODEL = re.compile(
    r"\b(eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|class|image|video|audio|vision|think|per|from|to|first"
    r"|last|next|new|max|min|num|prefill|decode|speculative|routing|cache|graph|input|output|prompt|public|sort)\b"
    r"|(token|key) (ids?|index|counts?|latency|len|length|size|limit|budgets?|threshold|type|map|usage|value|scheme"
    r"|mode|block|space|pooling|distribution|oracle|assert|dim|layers?)\b"
)
# A switch, the place where a secret is kept, or an error about one.
_ABOUT_ONE = re.compile(r"\b(allow|enable|disable)\b|^(use|no)\b|(file|path|dir| name| ref| error| exception)$")
# The settings of the engines, of the libraries under them and of the system.
_HARMLESS = re.compile(
    r"(VLLM|SGLANG|SGL|LMDEPLOY|TM|NCCL|NVSHMEM|UCX|GLOO|FI|CUDA|CUBLAS|CUDNN|NVIDIA|ROCM|HIP|HSA|TORCH[A-Z]*|PYTORCH"
    r"|TRITON|FLASHINFER|DG|OMP|KMP|MKL|OPENBLAS|ONEDNN|MALLOC|HF|HUGGINGFACE|TRANSFORMERS|TOKENIZERS|SAFETENSORS"
    r"|RAY|LD|LC|XDG)_\w+|PYTHON[A-Z]+|MASTER_(ADDR|PORT)|LANG|TZ|HOME|TMPDIR|CC|CXX|DO_NOT_TRACK|(?i:no_proxy)"
)
_TOO_SHORT_TO_HIDE_ANYTHING = re.compile(r"-?\d{1,3}(\.\d{1,3})?|true|false|yes|no|on|off", re.IGNORECASE)
_NO_VALUE = re.compile(r"(?i:none|null|true|false)|Bearer|Basic|Token|\*\*\*|\$([A-Z_][A-Z0-9_]*|\{[^}]*\}|\(.*|)|")
# A name before its value. In JSON that is itself the text of a JSON value, quotes have backslashes.
_FIELD = re.compile(r"""(?:(\\?["'])([A-Za-z_][\w. -]{0,60}+)\1\s?[:=]|(?<![\w-])([A-Za-z][\w-]{0,60}+)[:=])[ \t]*+""")
# A bracket, or a text with or without quotes, and the colon that makes it a name.
_PIECE = re.compile(
    r"""(?:([][{}])|"((?:\\.|[^"\\])*+)"|'([^'\n]*+)'|\\"((?:\\[^"]|[^"\\])*+)\\"|([^\s'"&,;{}\])]+))(?P<name>\s?:)?"""
)
_LONGEST = 20_000
# In each, the secret is what follows the first group.
_PATTERNS = (
    re.compile(r"""(://[^/\s:@"']*:)[^\s/"]+(?=@)"""),
    re.compile(r"""((?:https?|rediss?|amqps?)://)[^/\s:@"']+(?=@)"""),
    re.compile(r"""([?&](?:sig|signature|X-Amz-Signature|X-Goog-Signature)=)[^\s&"'\\]+""", re.IGNORECASE),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"),
    re.compile(r"""(\bBearer(?:\s+|%20)|(?i:authorization)[:=]\s*(?:Basic|Token)\s+)[^\s"'\\]+"""),
)
# A word of a sentence about such a flag is no key. Further keys are told by the flag or the end that follows them.
_AFTER_FLAG = re.compile(
    r"(--(?:[a-z]+-)*(?:api-keys?|hf-token|password)[ \t]+)(?!(?:was|is|and|or|to|in|for|has|must)\b|\"?\$\{)[^\s-]\S*"
    r"(?:(?:[ \t]+[^\s-]\S*)+(?=[ \t]+--)|(?:[ \t]+(?!-)\S*\d\S*)*)"
)
# What stands in a stored flag for a secret. The variable of that name holds it.
REFERENCE = re.compile(r"\$\{(AUTOTUNE_SECRET_\w+)\}")
_QUOTED_REFERENCE = re.compile(r"""[\\'"]{0,4}\$[{(]AUTOTUNE_SECRET_\w+(:\?[^}]{0,200})?[})]['"]{0,3}""")
_SHORTEST = 8  # Masking a shorter value would also mask ordinary words and numbers.


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a variable, a flag or a field of this name holds a secret, however the name is spelled."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if name == "PWD" or _ABOUT_ONE.search(words):
        return False
    return bool(_SECRET.search(words) or (_TOKEN_OR_KEY.search(words) and not _OF_A_MODEL.search(words)))


def is_secret_flag(flag: str) -> bool:
    """Trials run without such a flag. So a flag that only mentions a token, as many do, is none."""
    return is_secret(flag) and not re.search(r"(?i)(?<!api.)token[-_](?!\d)", flag)


def is_harmless(name: str, value: str) -> bool:
    """Whether a variable's value may be stored. Any that is not known to be harmless is taken for a secret."""
    is_known = _HARMLESS.fullmatch(name) or _TOO_SHORT_TO_HIDE_ANYTHING.fullmatch(value)
    return bool(is_known and value) and not is_secret(name) and redact(value, {}) == value


class Vault:
    """The one way in for the values of a command. It takes their secrets out, and leaves references to them."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        """`known` are secrets wherever they appear, such as the values of the deployment's secret variables."""
        self._known = list(known)
        self._names: dict[str, str] = {}

    @property
    def variables(self) -> dict[str, str]:
        return {name: secret for secret, name in self._names.items()}

    def keep(self, flag: str, values: Iterable[str]) -> list[str]:
        """A secret flag is left as it is, since `command.public` withholds all of it."""
        name, *fields = flag.split(".")
        if is_secret_flag(name):
            return list(values)
        if any(map(is_secret, fields)):
            return [value if _NO_VALUE.fullmatch(value) else self._refer(value) for value in values]
        return [_replace_secrets(value, self._refer, self._known) for value in values]

    def _refer(self, secret: str) -> str:
        return reference(self._names.setdefault(secret, f"AUTOTUNE_SECRET_{len(self._names) + 1}"))


def variable_for(flag: str) -> str:
    """The variable from which an export takes the value of a withheld flag."""
    return "AUTOTUNE_SECRET_" + re.sub(r"\W", "_", flag.lstrip("-"), flags=re.ASCII).upper()


def reference(variable: str) -> str:
    return f"${{{variable}}}"


def revealed(words: Iterable[str], environment: Mapping[str, str]) -> list[str]:
    """A command with its secrets back in place, for the engine alone."""
    return [REFERENCE.sub(lambda match: environment.get(match[1], match[0]), word) for word in words]


def shell_word(text: str) -> str:
    """Quoted for a shell, which fills in each reference, and stops if its variable is not set."""
    if found := REFERENCE.search(text):
        before, after = (part and shell_word(part) for part in (text[: found.start()], text[found.end() :]))
        return f'{before}"${{{found[1]}:?}}"{after}'
    quoted = shlex.quote(text)
    return f"'{quoted}'" if quoted.startswith("=") else quoted  # zsh expands =name.


def shell_line(words: Iterable[str]) -> str:
    """A command that works when it is pasted."""
    return " ".join(map(shell_word, words))


def redact(text: str, environment: Mapping[str, str] = os.environ, also: Iterable[str] = ()) -> str:
    """`also` are further values to mask, whatever their variables are called."""
    values = {*also, *(value for name, value in environment.items() if is_secret(name))}
    return _AFTER_FLAG.sub(r"\1***", _replace_secrets(text, lambda _: "***", values))


def _replace_secrets(text: str, stand_in: Callable[[str], str], values: Iterable[str]) -> str:
    """These values, and whatever has the name or the form of a secret. Secrets that overlap are one."""
    spans = [(match.end(1), match.end()) for pattern in _PATTERNS for match in pattern.finditer(text)]
    spans = [span for span in (*spans, *_of_secret_fields(text)) if not _NO_VALUE.fullmatch(text[span[0] : span[1]])]
    for handled in _QUOTED_REFERENCE.finditer(text):
        spans = [(start, end) for start, end in spans if end <= handled.start() or start >= handled.end()]
    for value in (value for value in values if len(value) >= _SHORTEST and value in text):
        spans += [match.span() for match in re.finditer(re.escape(value), text)]
    merged: list[Span] = []
    for start, end in sorted(spans):
        overlaps = merged and start < merged[-1][1]
        merged.append((merged[-1][0], max(merged.pop()[1], end)) if overlaps else (start, end))
    edges = [0, *(edge for span in merged for edge in span), len(text)]
    parts = (text[start:end] for start, end in pairwise(edges))
    return "".join(stand_in(part) if place % 2 else part for place, part in enumerate(parts))


def _of_secret_fields(text: str) -> Iterator[Span]:
    """Each one's value. If that is a list or an object, every text in it."""
    done = 0
    for field in _FIELD.finditer(text):
        if field.start() < done or not _names_secret(field) or not _PIECE.match(text, field.end()):
            continue
        depth = 0
        for piece in _PIECE.finditer(text, field.end(), field.end() + _LONGEST):
            done = piece.end()
            if piece[1]:
                depth += 1 if piece[1] in "[{" else -1
            elif not (depth and piece["name"]):
                yield max(piece.span(group) for group in (2, 3, 4, 5))
            if depth <= 0:
                break


def _names_secret(field: re.Match[str]) -> bool:
    if field[3] and ":" in field[0]:  # This may be a word of a sentence.
        return is_secret_flag(field[3]) and field[3].lower() not in ("token", "key", "pass", "auth")
    return is_secret(field[2] or field[3])
