"""A server that streams tokens in vLLM's format as cheaply as Python can: `fast_server.py PORT TPOT_MS`.

With a TPOT, every stream gets one token in one write at each tick, as from an engine. With 0, it gets all at once.
"""

import asyncio
import itertools
import json
import re
import sys
import time
from functools import cache
from typing import cast

import uvloop

from autotune.measure.client.load import allow_many_files

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_streams: dict[asyncio.Transport, list[bytes]] = {}


@cache
def _chunks(count: int, running_usage: bool) -> list[bytes]:
    def chunk(text: str) -> bytes:
        return b"%x\r\ndata: %s\n\n\r\n" % (len(text) + 8, text.encode())

    def event(choices: list[dict[str, object]], tokens: int | None) -> bytes:
        usage = tokens and {"prompt_tokens": 64, "total_tokens": 64 + tokens, "completion_tokens": tokens}
        fields = {"id": "cmpl-8ba2f6f002be5ea9", "object": "text_completion", "created": 1798178953, "model": "model"}
        return chunk(json.dumps(fields | {"choices": choices, "usage": usage}, separators=(",", ":")))

    choice: dict[str, object] = {"index": 0, "text": " word"}
    choice |= dict.fromkeys(("logprobs", "finish_reason", "stop_reason", "prompt_token_ids", "token_ids"))
    tokens = [event([choice], number if running_usage else None) for number in range(1, count + 1)]
    return [*tokens[:-1], tokens[-1] + event([], count) + chunk("[DONE]") + b"0\r\n\r\n"]


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._data = cast(asyncio.Transport, transport), b""

    def connection_lost(self, _: Exception | None) -> None:
        _streams.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._data += data
        head, _, body = self._data.partition(b"\r\n\r\n")
        if head.startswith(b"GET"):
            self._transport.close()
        elif (length := re.search(rb"(?i)content-length: (\d+)", head)) and len(body) >= int(length[1]):
            request, self._data = json.loads(body), b""
            chunks = _chunks(request["max_tokens"], "continuous_usage_stats" in request["stream_options"])
            self._transport.write(_HEAD)
            if float(sys.argv[2]):
                _streams[self._transport] = chunks[::-1]
            else:
                self._transport.write(b"".join(chunks))


async def _serve() -> None:
    await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", int(sys.argv[1]), backlog=4096)
    print("ready", flush=True)
    for due in itertools.count(time.monotonic(), float(sys.argv[2]) / 1000 or 1):
        await asyncio.sleep(due - time.monotonic())
        for transport, chunks in list(_streams.items()):
            transport.write(chunks.pop())
            if not chunks:
                del _streams[transport]


if __name__ == "__main__":
    allow_many_files()
    uvloop.run(_serve())
