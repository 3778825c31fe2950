"""One GET of a server's /metrics, which ends whatever the server does."""

import base64
import http.client
import os
import re
import socket
import threading
from contextlib import closing, suppress
from urllib.parse import unquote, urlsplit

from autotune.errors import AutotuneError, InputError
from autotune.spec.address import without_secrets

MAX_SCRAPE_BYTES = 2**25
TIMEOUT_S = 10
_API_KEY_VARIABLE = "AUTOTUNE_API_KEY"


def fetch_metrics(url: str) -> str:
    """A redirect is not followed, and no proxy is used."""
    address, shown = urlsplit(url), without_secrets(url)
    base = re.sub(r"/(v1(/[\w/]*)?)?$", "", address.path)
    path = address.path if base and base == address.path.rstrip("/") else f"{base}/metrics"
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    late = threading.Event()
    try:
        with closing(kind(address.hostname or "", address.port or kind.default_port, timeout=TIMEOUT_S)) as connection:
            connection.connect()
            alarm = threading.Timer(TIMEOUT_S, _cut, (connection.sock, late))
            alarm.start()
            try:
                connection.request("GET", f"{path}?{address.query}".removesuffix("?"), headers=_login(url))
                with connection.getresponse() as response:
                    status, body = response.status, response.read(MAX_SCRAPE_BYTES + 1 if response.status == 200 else 0)
                    is_cut_short = bool(response.length)
            finally:
                alarm.cancel()
    except (OSError, http.client.HTTPException, ValueError) as error:
        # Some errors quote the request, and with it a key.
        reason = getattr(error, "strerror", None) or type(error).__name__
        if not late.is_set() and not isinstance(error, TimeoutError):
            raise AutotuneError(
                f"{shown} does not answer: {reason}. Check the address, and that the server is up."
            ) from None
        late.set()
    if late.is_set():
        raise AutotuneError(f"{shown} did not end its answer in {TIMEOUT_S} s. Check that it is an engine's /metrics.")
    if status in (401, 403):
        raise AutotuneError(f"{shown} wants an API key (HTTP {status}). Put it in {_API_KEY_VARIABLE}.")
    if status != 200:
        raise AutotuneError(
            f"{shown} has no metrics (HTTP {status}). Give the address of an engine's /metrics; SGLang serves them "
            "with --enable-metrics. A file of requests must be downloaded first."
        )
    if len(body) > MAX_SCRAPE_BYTES:
        raise InputError(f"{shown} sends more than the limit of 32 MiB. Check that it is one engine's /metrics.")
    if is_cut_short:
        raise AutotuneError(f"{shown} broke off its answer. Try again.")
    return body.decode(errors="replace")


def _login(url: str) -> dict[str, str]:
    address = urlsplit(url)
    if address.username is not None:
        pair = unquote(f"{address.username}:{address.password or ''}")
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
    return {"Authorization": f"Bearer {key.strip()}"} if (key := os.environ.get(_API_KEY_VARIABLE)) else {}


def _cut(connection: socket.socket, late: threading.Event) -> None:
    late.set()
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
