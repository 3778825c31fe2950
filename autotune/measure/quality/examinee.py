"""A running engine, asked the questions of the quality gate."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from autotune.engines import ENGINES
from autotune.measure.client.endpoint import Endpoint
from autotune.measure.client.prober import LaunchError, request_failure
from autotune.measure.client.session import Session
from autotune.measure.requests.items import Item
from autotune.measure.requests.workload import Workload
from autotune.spec.client_request import Chat, ClientRequest

SALT = 2**42
_REQUESTS = 16
_GREEDY = {"temperature": 0}
# The requests that pass through weights which plain text never reaches.
_KINDS: dict[str, Callable[[Item], object]] = {
    "images": lambda item: isinstance(item.content, Chat) and item.content.pictures,
    "adapters": lambda item: item.adapter,
}


@dataclass(frozen=True)
class Examinee:
    endpoint: Endpoint
    workload: Workload
    stall_s: float

    def texts(self, prompts: list[list[int]], tokens: int) -> list[str]:
        """Greedy continuations of this many tokens."""
        return self._complete([ClientRequest(prompt, tokens) for prompt in prompts])

    def answers(self, tokens: int) -> dict[str, list[str]]:
        """Greedy answers to the workload's own requests with images, and to those for adapters."""
        asked = {kind: list(itertools.islice(self._requests(kind, tokens), _REQUESTS)) for kind in _KINDS}
        return {kind: self._complete(requests) for kind, requests in asked.items() if requests}

    def log_likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> list[float] | None:
        """The log-likelihood of each continuation after its prompt, from one prefill; None if the engine has none."""
        endpoint, engine, scores = self.endpoint, ENGINES[self.endpoint.engine], []
        for prompt, continuation in pairs:
            score = engine.log_likelihood(endpoint.post, endpoint.model, prompt + continuation, len(prompt))
            if score is None:
                return None
            scores.append(score)
        return scores

    def decoded(self, prompts: list[list[int]], tokens: int) -> list[tuple[list[int], float]] | None:
        """Each greedy continuation, with the log-likelihood that its decode steps gave it."""
        body = {"model": self.endpoint.model, "prompt": prompts, "max_tokens": tokens, "ignore_eos": True, **_GREEDY}
        body |= {"repetition_penalty": 1, "logprobs": 1, "return_token_ids": True}
        answer = self.endpoint.post("/v1/completions", body) or {}
        try:
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            return [(list(each["token_ids"]), sum(each["logprobs"]["token_logprobs"])) for each in choices]
        except (LookupError, TypeError):
            return None

    def _requests(self, kind: str, tokens: int) -> Iterator[ClientRequest]:
        """Of each conversation, the first turn of this kind."""
        for places in self.workload.conversations:
            if turns := [turn for turn, place in enumerate(places) if _KINDS[kind](self.workload.items[place])]:
                session = Session(self.workload, places, SALT)
                session.turn = turns[0]
                request = session.with_pictures(session.request()[0])
                yield replace(request, output_tokens=min(request.output_tokens, tokens))

    def _complete(self, requests: list[ClientRequest]) -> list[str]:
        samples = self.endpoint.complete([replace(each, settings=_GREEDY) for each in requests], self.stall_s)
        if all(sample.error for sample in samples):
            raise LaunchError(request_failure(str(samples[0].error)))
        return ["".join(sample.text or []) for sample in samples]
