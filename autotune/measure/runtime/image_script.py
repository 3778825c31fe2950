"""Prints what an image holds of an engine: `image_script.py ENGINE COMMAND WORKDIR PACKAGE...`."""

import json
import os
import re
import shutil
import sys
from importlib import metadata, util
from pathlib import Path


def version(engine: str) -> "str | None":
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return None


def build() -> "str | None":
    """The CUDA release that torch was built for, or "cpu". Importing torch would take many seconds."""
    torch = util.find_spec("torch")
    if not (torch and torch.origin):
        return None
    match = re.search(r"^cuda\b.*= '([\d.]+)'", Path(torch.origin).with_name("version.py").read_text(), re.MULTILINE)
    return match[1] if match else "cpu"


def cache() -> "str | None":
    """Where a volume can go. It takes the owner of the folder that it covers, or else belongs to root."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  Path.home() raises for a user without a name.
    if os.getuid() == 0 or os.access(home / ".cache", os.W_OK):
        return str(home / ".cache")
    return str(home) if len(home.parts) > 1 and os.access(home, os.W_OK) else None


if __name__ == "__main__":
    facts = {"executable": shutil.which(sys.argv[2]), "version": version(sys.argv[1]), "build": build()}
    missing = [name for name in sys.argv[4:] if not util.find_spec(name)]
    print(json.dumps(facts | {"cache": cache(), "has_workdir": Path(sys.argv[3]).is_dir(), "missing": missing}))
