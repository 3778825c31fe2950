"""A running server, and the small things one can ask of it."""

import asyncio
import os
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import uvloop

from autotune.engines import DEFAULT_ENGINE, ENGINES
from autotune.errors import AutotuneError
from autotune.measure.client.connection import Connections
from autotune.measure.client.stream import Sample
from autotune.measure.requests.tokens import plain_ids
from autotune.secrets import redact
from autotune.spec.address import server_of
from autotune.spec.client_request import ClientRequest
from autotune.web import call, headers

API_KEY_VARIABLES = ("AUTOTUNE_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    engine: str = DEFAULT_ENGINE
    context: int | None = None
    api_key: str | None = field(default=None, repr=False)
    # Its LoRA adapters, and the model's own name or path if it tells.
    adapters: tuple[str, ...] = ()
    root: str | None = None

    def connections(self) -> Connections:
        return Connections(self.url, headers(self.api_key))

    def request(self, request: ClientRequest) -> tuple[str, bytes]:
        path, body = ENGINES[self.engine].request(self.model, request)
        return path, msgspec.json.encode(body)

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any] | None:
        status, text = call(self.url + path, self.api_key, msgspec.json.encode(body), timeout_s=300)
        return _json_object(text) if status == 200 else None

    def complete(self, requests: list[ClientRequest], timeout_s: float = 600) -> list[Sample]:
        """Send these all at once, and keep their text."""

        async def run() -> None:
            with self.connections() as connections:
                sending = [
                    asyncio.create_task(connections.send(*self.request(request), sample))
                    for request, sample in zip(requests, samples, strict=True)
                ]
                # The timeout is for silence, not for the whole.
                heard, waiting = -1, set(sending)
                while waiting and heard < (heard := sum(sample.chunks for sample in samples)):
                    _, waiting = await asyncio.wait(waiting, timeout=timeout_s)
                for task in waiting:
                    task.cancel()

        samples = [replace(Sample.of(request), intended=monotonic(), text=[]) for request in requests]
        uvloop.run(run())
        for sample in samples:
            sample.error = sample.error if sample.done else "timed out"
        return samples


def served_models(url: str, api_key: str | None = None) -> list[dict[str, Any]]:
    status, text = call(f"{url}/v1/models", api_key)
    if status in (401, 403):
        raise AutotuneError(f"{url} wants an API key (HTTP {status}). Put it in {API_KEY_VARIABLES[0]}.")
    listed = (_json_object(text) or {}).get("data") if status == 200 else None
    if not isinstance(listed, list) or not (
        models := [each for each in listed if isinstance(each, dict) and "id" in each]
    ):
        reason = "it lists no model" if status == 200 else f"HTTP {status}" if status else text
        raise AutotuneError(f"{url}/v1/models does not answer: {reason}. Check the address, and that the server is up.")
    return models


def discover(url: str, model: str | None = None) -> Endpoint:
    """Ask a server what it serves and which engine it is."""
    url = server_of(url)
    api_key = next(filter(None, map(os.environ.get, API_KEY_VARIABLES)), None)
    models = served_models(url, api_key)
    entry = next((each for each in models if each["id"] == model), models[0])
    engine = str(entry.get("owned_by")).lower()
    context = entry.get("max_model_len")
    return Endpoint(
        url,
        model or str(entry["id"]),
        engine if engine in ENGINES else DEFAULT_ENGINE,
        context if isinstance(context, int) else None,
        api_key,
        tuple(str(each["id"]) for each in models if each is not entry),
        root if isinstance(root := entry.get("root"), str) else None,
    )


def one_stream_tok_per_s(endpoint: Endpoint) -> float:
    """The decode speed of a single short request, after one to warm the server."""
    prompts = np.random.default_rng().choice(plain_ids(8000), (2, 32)).tolist()
    endpoint.complete([ClientRequest(prompts[0], 4)])
    (sample,) = endpoint.complete([ClientRequest(prompts[1], 32)])
    if sample.error:
        raise AutotuneError(f"A request to {endpoint.url} failed: {redact(sample.error)}. Look at the server's log.")
    return 1000 / (sample.tpot_ms or sample.e2e_ms / sample.tokens)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None
