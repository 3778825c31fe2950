"""A workload that is the address of a server."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from autotune.errors import InputError


def url_of(workload: str) -> str | None:
    """None for the name of a preset or a file."""
    url = workload.strip()
    if not re.match(r"[a-zA-Z][\w+.-]*://", url):
        if not re.match(r"([^/\s]+@)?([\w.-]+|\[[\w:]+\]):\d+(/|$)", url) or Path(workload).exists():
            return None
        url = f"http://{url}"
    try:
        address = urlsplit(url)
        # A password with a slash in it would be taken for the path.
        is_plain = address.hostname and address.port != 0 and "@" not in address.path + address.query + address.fragment
    except ValueError:
        is_plain = False
    if not is_plain or address.scheme not in ("http", "https") or re.search(r"[^!-~]", url):
        shown = re.sub(r"(?s)(?<=://).*@|[?#].*", "", url)
        raise InputError(
            f"{shown[:200]!r} is not a server's address. Write it as http://127.0.0.1:8000/metrics, "
            "with the signs in a password percent-encoded."
        )
    return url


def without_secrets(url: str) -> str:
    """Without its login, and without its query, which may hold a key under any name."""
    address = urlsplit(url)
    return f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"
