"""A file with its change, to be written in place or shown as a patch."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher, unified_diff
from pathlib import Path

from autotune.errors import InputError
from autotune.export.quoting import comments
from autotune.spec.files import encoding_of
from autotune.store.folder import write_atomically


@dataclass(frozen=True)
class Edited:
    file: Path
    # Its text as it is read, with plain line endings.
    before: str
    after: str
    # In words, such as "set --max-num-seqs 128".
    changes: list[str]
    notes: list[str]

    def write(self) -> None:
        """Atomically. A link stays a link, and the file keeps its mode and, where we may, its owner."""
        if self.after != self.before:
            file, data = self.file.resolve(), self._saved()
            status = file.stat()
            write_atomically(file, data, status.st_mode)
            with suppress(PermissionError):
                os.chown(file, status.st_uid, status.st_gid)
            file.chmod(status.st_mode)

    def patch(self, head: list[str]) -> str:
        """For `git apply`. Like any diff, it quotes the lines around each change."""
        file = self.file.resolve()
        root = next((folder for folder in file.parents if (folder / ".git").exists()), None)
        name = file.relative_to(root or (Path.cwd() if file.is_relative_to(Path.cwd()) else file.parent)).as_posix()
        if self.after == self.before:  # git refuses an empty patch, so this one renames the file to its own name.
            nothing = f"diff --git a/{name} b/{name}\nrename from {name}\nrename to {name}\n"
            return comments([*head, *self.notes, f"{name} needs no change."]) + nothing
        old, new = (_lines(data.decode(errors="surrogateescape")) for data in (file.read_bytes(), self._saved()))
        lines = unified_diff(old, new, f"a/{name}\t", f"b/{name}\t")
        body = "".join(line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)
        return comments([*head, *self.notes, f"Apply it with git apply, in the folder that holds {name}."]) + body

    def _saved(self) -> bytes:
        """In the file's own encoding and line endings, with every other line as it was."""
        data = self.file.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            raise InputError(f"{self.file} is compressed. Unpack it, and name it with --baseline.")
        # Each of these keeps a byte order mark as a character.
        encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2]) or encoding_of(data)
        saved = data.decode(encoding := encoding.removesuffix("-sig"))
        mark, new = "\ufeff" * saved.startswith("\ufeff"), _lines(self.after)
        lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", saved[len(mark) :])
        ending = [*re.findall(r"\r\n?|\n", lines[0]), "\n"][0]
        parts = (
            lines[start:end] if kind == "equal" else [line.replace("\n", ending) for line in new[new_start:new_end]]
            for kind, start, end, new_start, new_end in SequenceMatcher(None, _lines(self.before), new).get_opcodes()
        )
        return (mark + "".join(line for part in parts for line in part)).encode(encoding)


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)
