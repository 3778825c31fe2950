"""HTTP connections that read a token stream inside the event loop's own callback.

A general client wakes a task for each chunk, which costs more than reading the chunk does.
"""

import asyncio
import errno
import resource
import ssl
from time import monotonic
from typing import Self, cast
from urllib.parse import urlsplit

import httptools

from autotune.measure.client.stream import Sample, conclude, take_in, take_whole

_KEEP_ALIVE_S = 3  # Engines close a connection after 5 idle seconds, so ours must let go first.
_CONNECT_S = 60
_ERROR_BYTES = 2000
# Far more than any engine sends for a token, or for a vector. They only end an answer that never would.
_BYTES_AT_LEAST, _BYTES_PER_TOKEN, _BYTES_PER_VECTOR = 2**23, 2**12, 2**19
_SPARE_CHUNKS = 16
_SPARE_FILES = 100
_ENDLESS = "the answer did not end: it went on far past the tokens that were asked for"


def most_connections() -> int:
    """Each is an open file, and the process needs a few for itself."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answered: asyncio.Future[None] | None = None
        self._status, self._rest = 0, b""
        self.idle_since = 0.0

    def ask(self, request: bytes, sample: Sample) -> "asyncio.Future[None]":
        self._sample, self._status, self._rest, self._parts = sample, 0, b"", list[bytes]()
        each = _BYTES_PER_TOKEN if sample.is_streamed else _BYTES_PER_VECTOR
        self._bytes_left = _BYTES_AT_LEAST + each * sample.asked_tokens
        self._most_chunks = 2 * sample.asked_tokens + _SPARE_CHUNKS
        self._answered = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._answered

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def connection_lost(self, _: Exception | None) -> None:
        # A server may end a stream by closing it. Whether all the tokens came is seen from its usage.
        whole = self._status and (
            self._status != 200 or self._parts or self._sample.tokens >= self._sample.asked_tokens
        )
        self._end(None if whole else "connection failed: it closed before the answer was whole")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        sample = self._sample
        self._bytes_left -= len(data)
        if self._status != 200:
            self._rest += data[:_ERROR_BYTES]
            self._bytes_left = _ERROR_BYTES - len(self._rest)
        elif sample.is_streamed:
            self._rest = take_in(sample, self._rest + data, monotonic())
        else:
            self._parts.append(data)
        if self._bytes_left < 0 or sample.chunks > self._most_chunks:
            sample.error = _ENDLESS if self._status == 200 else None
            self.transport.abort()
            self._end(None)

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._end(None)

    def _end(self, error: str | None) -> None:
        if self._answered is None or self._answered.done():
            return
        if self._status == 200 and not self._sample.error:
            if self._sample.is_streamed:
                take_in(self._sample, self._rest + b"\n", monotonic())
            else:
                take_whole(self._sample, b"".join(self._parts), monotonic())
        elif self._status not in (0, 200):
            error = f"HTTP {self._status}: {' '.join(self._rest.decode(errors='replace').split()):.300}"
        self._sample.error = self._sample.error or error
        self._answered.set_result(None)


class Connections:
    """As many as there are requests in flight, each kept for the next request."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._url = urlsplit(url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._headers = "".join(
            f"{name}: {value}\r\n" for name, value in ({"Host": self._url.netloc} | headers).items()
        )
        self._idle: list[_Connection] = []
        self._room = most_connections()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._idle:
            connection.transport.abort()

    async def send(self, path: str, body: bytes, sample: Sample) -> None:
        """Fills in the sample. Cancelling closes the connection, on which an engine aborts the request."""
        sample.sent = monotonic()
        head = f"POST {self._url.path}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        self._room -= 1
        try:
            connection = await self._take()
        except OSError as error:
            sample.error = f"connection failed: {error.strerror or type(error).__name__}"
        else:
            try:
                await connection.ask(head.encode() + body, sample)
            except asyncio.CancelledError:
                connection.transport.abort()
                raise
            connection.idle_since = monotonic()
            self._idle.append(connection)
        finally:
            self._room += 1
        conclude(sample)

    async def _take(self) -> _Connection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing() and monotonic() - connection.idle_since < _KEEP_ALIVE_S:
                return connection
            connection.transport.abort()
        if self._room < 0:
            raise OSError(errno.EMFILE, "the client may open no more files: raise `ulimit -n`")
        host, port = self._url.hostname or "", self._url.port or (443 if self._tls else 80)
        async with asyncio.timeout(_CONNECT_S):
            return (await asyncio.get_running_loop().create_connection(_Connection, host, port, ssl=self._tls))[1]
