"""A change of one file, in the form that `git apply` takes."""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import TypeVar

_CONTEXT = 3
_COPY_BYTES, _INSERT_BYTES, _LINE_BYTES = 0xFFFF, 0x7F, 52
Item = TypeVar("Item", str, bytes)
Opcode = tuple[str, int, int, int, int]


def opcodes(old: Sequence[Item], new: Sequence[Item]) -> Sequence[Opcode]:
    return SequenceMatcher(None, old, new, autojunk=len(old) > 2000).get_opcodes()


def lines_of(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def unified(name: str, old: list[str], new: list[str], is_secret: Callable[[int], bool]) -> str | None:
    """With less context where an old line holds a secret. None if git would need such a line."""
    groups: list[list[Opcode]] = []
    for code in opcodes(old, new):
        if code[0] != "equal":
            between = range(groups[-1][-1][2], code[1]) if groups else None
            if between is None or len(between) > 2 * _CONTEXT or any(map(is_secret, between)):
                groups.append([])
            groups[-1].append(code)
    out, done = (
        [f"diff --git {_path('a', name)} {_path('b', name)}\n--- {_path('a', name)}\n+++ {_path('b', name)}\n"],
        0,
    )
    for group in groups:
        start, end = group[0][1], group[-1][2]
        while start > max(done, group[0][1] - _CONTEXT) and not is_secret(start - 1):
            start -= 1
        while end < min(len(old), group[-1][2] + _CONTEXT) and not is_secret(end):
            end += 1
        # Without a line after it, git takes a hunk to end the file.
        if any(map(is_secret, range(start, end))) or end == group[-1][2] < len(old):
            return None
        body, at = list[str](), start
        for _, old_start, old_end, new_start, new_end in group:
            body += [f" {line}" for line in old[at:old_start]] + [f"-{line}" for line in old[old_start:old_end]]
            body += [f"+{line}" for line in new[new_start:new_end]]
            at = old_end
        body += [f" {line}" for line in old[at:end]]
        count, first = sum(line[0] != "-" for line in body), group[0][3] - (group[0][1] - start)
        out.append(f"@@ -{start + 1},{end - start} +{first + 1},{count} @@\n")
        out += [line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in body]
        done = end
    return "".join(out)


def binary(name: str, old: bytes, new: bytes) -> str:
    """git's delta holds the new bytes, and only the places of those that stay."""
    delta = _varint(len(old)) + _varint(len(new)) + b"".join(_instructions(old, new))
    packed = zlib.compress(delta)
    chunks = (packed[at : at + _LINE_BYTES] for at in range(0, len(packed), _LINE_BYTES))
    lines = (f"{chr(len(c) + (64 if len(c) <= 26 else 70))}{base64.b85encode(c, pad=True).decode()}\n" for c in chunks)
    head = f"diff --git {_path('a', name)} {_path('b', name)}\nindex {_blob(old)}..{_blob(new)}\n"
    return f"{head}GIT binary patch\ndelta {len(delta)}\n{''.join(lines)}\n"


def _instructions(old: bytes, new: bytes) -> Iterator[bytes]:
    at = 0
    for kept, gone, inserted in _changes(old.splitlines(True), new.splitlines(True), by_word=False):
        for start in range(at, at + len(kept), _COPY_BYTES):
            size = min(_COPY_BYTES, at + len(kept) - start)
            yield b"\xbf" + start.to_bytes(4, "little") + size.to_bytes(2, "little")
        for start in range(0, len(inserted), _INSERT_BYTES):
            yield bytes([len(chunk := inserted[start : start + _INSERT_BYTES])]) + chunk
        at += len(kept) + len(gone)


def _changes(old: list[bytes], new: list[bytes], by_word: bool) -> Iterator[tuple[bytes, bytes, bytes]]:
    """What is kept, what goes and what comes, line by line and then word by word."""
    for kind, old_start, old_end, new_start, new_end in opcodes(old, new):
        before, after = b"".join(old[old_start:old_end]), b"".join(new[new_start:new_end])
        if kind == "replace" and not by_word:
            yield from _changes(re.findall(rb"\w+|\W", before), re.findall(rb"\w+|\W", after), by_word=True)
        else:
            yield (before, b"", b"") if kind == "equal" else (b"", before, after)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _blob(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def _path(side: str, name: str) -> str:
    path = f"{side}/{name}"
    return json.dumps(path, ensure_ascii=False) if re.search(r'[\s"\\]', name) else path
