"""A server's address, as users write it."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from autotune.errors import InputError

_API_PATH = re.compile(r"(/v1(/[\w/]*)?|/)$")


def url_of(workload: str) -> str | None:
    """The server's address that --workload gives; None if it names a preset or a file."""
    is_bare = re.match(r"([^/\s]+@)?([\w.-]+|\[[\w:]+\]):\d+(/|$)", workload.strip()) and not Path(workload).exists()
    return _checked(workload) if is_bare or re.match(r"\s*[a-zA-Z][\w+.-]*://", workload) else None


def server_of(given: str) -> str:
    """The address to which the API's paths are added."""
    if (url := _checked(given)) != without_secrets(url):
        raise InputError(f"Give the server's address as {without_secrets(url)}, and its key in AUTOTUNE_API_KEY.")
    return _API_PATH.sub("", url)


def metrics_of(url: str) -> str:
    """A path of its own is kept. The server's root, or its API, stands for its /metrics."""
    address = urlsplit(url)
    is_root = not address.path.strip("/") or "/v1/" in f"{address.path}/"
    return address._replace(path=_API_PATH.sub("", address.path) + "/metrics").geturl() if is_root else url


def _checked(given: str) -> str:
    url = given.strip() if "://" in given else f"http://{given.strip()}"
    try:
        address = urlsplit(url)
        # A password with a slash in it would be taken for the path.
        is_plain = address.hostname and address.port != 0 and "@" not in address.path + address.query + address.fragment
    except ValueError:
        is_plain = False
    if not is_plain or address.scheme not in ("http", "https") or re.search(r"[^!-~]", url):
        shown = re.sub(r"(?s)(?<=://).*@|[?#].*", "", url)
        raise InputError(
            f"{shown[:200]!r} is not a server's address. Write it as http://127.0.0.1:8000, "
            "with the signs in a password percent-encoded."
        )
    return url


def without_secrets(url: str) -> str:
    """Without its login, and without its query, which may hold a key under any name."""
    address = urlsplit(url)
    return f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"
