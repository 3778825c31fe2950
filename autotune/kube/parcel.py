"""What travels between this machine and the pods: autotune itself, the user's files, and the study."""

import base64
import io
import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from autotune.errors import AutotuneError
from autotune.store.folder import write_atomically

_PACKAGE = Path(__file__).parents[1]
_MAIN = b"from autotune.kube.pod.start import main\nmain()\n"


def program() -> bytes:
    """This very autotune, as a zip file that Python runs. It must fit a Secret, which holds 1 MiB."""
    spaces = next(path for base in (_PACKAGE, _PACKAGE.parent) if (path := base / "search_spaces").is_dir())
    files = {
        str(Path(name, file.relative_to(folder))): file
        for name, folder in (("autotune", _PACKAGE), ("autotune/search_spaces", spaces))
        for file in sorted(folder.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    return zipped({"__main__.py": _MAIN, **files})


def requirements(extra: str = "") -> list[str]:
    """Each no newer than this machine has it. The image's Python may be too old for that very release."""
    needed = (Requirement(line) for line in metadata.requires("autotune") or [])
    lines = []
    for each in (each for each in needed if not each.marker or each.marker.evaluate({"extra": extra})):
        each.marker = None
        each.specifier &= f"<={metadata.version(each.name).partition('+')[0]}"
        lines.append(str(each))
    return lines


def zipped(files: Mapping[str, Path | bytes]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in files.items():
            archive.writestr(name, file if isinstance(file, bytes) else file.read_bytes())
    return data.getvalue()


def records(folder: Path) -> dict[str, Path]:
    """What a study needs to go on from this folder. Its logs, report and database only follow from them."""
    return {str(file.relative_to(folder)): file for file in folder.rglob("[!.]*.json")}


def mirror(folder: Path, change: Mapping[str, Any]) -> None:
    """Applies a change of one file in the pod. Whatever runs there can write nothing outside the folder."""
    file = folder / change["file"]
    places = file.parent, file.parent / change.get("link", file.name)
    if not all(place.resolve().is_relative_to(folder.resolve()) for place in places):
        raise AutotuneError(f"The pod sent a file that is not the study's: {change['file']!r}. Check its image.")
    if "link" in change:
        (draft := file.with_name(f".{file.name}")).unlink(missing_ok=True)
        draft.symlink_to(change["link"])
        draft.replace(file)
    elif change["start"]:
        with file.open("ab") as log:
            log.write(base64.b64decode(change["data"]))
    else:
        write_atomically(file, base64.b64decode(change["data"]), 0o777 if change["executable"] else 0o666)
