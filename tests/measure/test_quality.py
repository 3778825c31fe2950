import json
from types import SimpleNamespace

import pytest

from autotune.measure.quality import text as quality
from autotune.measure.quality.examinee import Examinee
from autotune.spec.client_request import Chat
from tests.measure.test_composer import WORDS, text_of, tokens_in
from tests.measure.test_workload import workload_of


class Copier:
    """Goes on as the text did where its last words first came, if it can see that far back."""

    def __init__(self, reach=10**6, decode_loss=0.0):
        self.reach, self.scored, self.decode_loss = reach, [], decode_loss

    def texts(self, prompts, tokens):
        return [text_of(self._continued(prompt[-self.reach :], tokens)) for prompt in prompts]

    def log_likelihoods(self, pairs):
        self.scored += [len(prompt) for prompt, _ in pairs]
        return [-1.0] * len(pairs)

    def decoded(self, prompts, tokens):
        return [([5] * tokens, -1.0 - tokens * self.decode_loss) for _ in prompts]

    def answers(self, tokens):
        return {}

    def _continued(self, seen, count):
        ends = (at for at in range(24, len(seen)) if seen[at - 24 : at] == seen[-24:])
        return seen[at : at + count] if (at := next(ends, None)) else [len(WORDS) // 2] * count


@pytest.fixture
def tokens(tmp_path):
    return tokens_in(tmp_path)


@pytest.mark.parametrize("kind", ["preset", "random", "file"])
def test_the_gate_sees_damage_that_only_long_prompts_show_and_never_scores_those(kind, tokens, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("\n".join(" ".join(WORDS[n : n + 2000 + n]) for n in range(1, 30)))
    workload = workload_of(None if kind == "random" else tokens, workload=str(file) if kind == "file" else "rag")
    prompts, sound = quality.quality_prompts(workload, tokens, 8192), Copier()
    assert (len(prompts), max(map(len, prompts))) == (20, max(item.input_tokens for item in workload.items))

    reference = quality.make_reference(sound, tokens, prompts, calibrate=False, with_cache=True)
    assert quality.check(sound, tokens, reference, 0.05, True).passed
    assert max(sound.scored) <= 512
    found = quality.check(Copier(reach=600), tokens, reference, 0.05, True)
    assert (found.method, found.passed) == ("agreement_on_long_prompts", False)


@pytest.mark.parametrize(
    ("length", "context", "added"), [(64, 512, []), (300, 512, [300]), (1000, 1010, [970]), (10**5, 10**6, [32768])]
)
def test_long_prompts_are_bounded_and_a_short_workload_pays_for_none(length, context, added, tokens):
    prompts = quality.quality_prompts(workload_of(tokens, input_tokens=length, output_tokens=4), tokens, context)
    assert list(map(len, prompts[16:])) == 4 * added


@pytest.mark.parametrize(("today", "candidate", "passes"), [(0, 0.1, False), (0, 0.01, True), (0.1, 0.1, True)])
def test_the_gate_sees_a_cache_that_only_decode_steps_read(today, candidate, passes, tokens):
    reference = quality.make_reference(Copier(decode_loss=today), tokens, [[3, 4, 5]], False, True)
    found = quality.check(Copier(decode_loss=candidate), tokens, reference, 0.05, True)
    assert (found.method, found.passed) == ("log_likelihood" if passes else "decoding_from_the_cache", passes)


def answering(workload, answer):
    """An engine that tells no probabilities."""

    def complete(requests, _):
        assert all(request.settings == {"temperature": 0} for request in requests)
        return [SimpleNamespace(error=None, text=[answer(request)]) for request in requests]

    return Examinee(SimpleNamespace(engine="vllm", model="m", post=lambda *_: None, complete=complete), workload, 1)


@pytest.mark.parametrize("kind", ["images", "adapters"])
def test_the_gate_sends_the_kinds_of_request_that_the_traffic_has(kind, tokens, tmp_path):
    (file := tmp_path / "log.jsonl").write_text(
        json.dumps({"prompt": text_of([3, 4]), "model": "sql", "max_tokens": 9})
    )
    workload = workload_of(tokens, workload="vision" if kind == "images" else str(file))

    def saying(word):
        return answering(workload, lambda each: word if isinstance(each.prompt, Chat) or each.adapter else WORDS[1])

    reference = quality.make_reference(saying(WORDS[2]), tokens, [[3, 4], [4, 5]], False, True)
    assert quality.check(saying(WORDS[2]), tokens, reference, 0.05, True).passed
    found = quality.check(saying(WORDS[3]), tokens, reference, 0.05, True)
    assert (found.method, found.passed) == (f"agreement_on_{kind}", False)

    silent = quality.make_reference(saying(""), tokens, [[3, 4], [4, 5]], False, True)
    assert not quality.check(saying(""), tokens, silent, 0.05, True).passed, "what cannot be compared does not pass"
