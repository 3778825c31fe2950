import itertools
import json
import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from autotune.measure.client.stream import Sample
from autotune.measure.client.summary import repeated_share
from autotune.measure.requests.composer import Composer, _passages
from autotune.measure.requests.tokens import Tokens
from autotune.sizing.hub import locate
from autotune.spec.presets import PRESETS
from tests.measure.test_workload import TEXT_PRESETS, first, workload_of

PASSAGES = _passages("prose") + _passages("code")
WORDS = ["?", *sorted({*" ".join(PASSAGES).split(), "passage.", "comments.", "user:", "assistant:"} - {"?"}), "<s>"]


def tokens_in(folder, template="{{ bos_token }} user: {{ messages[0].content }} assistant:"):
    """Each word of the passages is a token."""
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS[:-1])}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(WORDS) - 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "<s>"}))
    return Tokens.of(locate(str(folder)))


@pytest.fixture
def tokens(tmp_path):
    return tokens_in(tmp_path)


def text_of(prompt):
    return " ".join(WORDS[token] for token in prompt)


def common(one, other):
    return next(at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])


@pytest.mark.parametrize("name", TEXT_PRESETS)
def test_a_preset_is_a_turn_of_varied_text_with_the_lengths_of_the_random_one(name, tokens):
    text, random = workload_of(tokens, workload=name), workload_of(workload=name)
    requests = first(text, 1, 40)
    assert (text.real_text, random.real_text, text.lengths) == (True, False, random.lengths)
    assert [(len(p), n) for p, n in requests] == [(len(p), n) for p, n in first(random, 1, 40)]
    assert requests == first(workload_of(tokens, workload=name), 1, 40)
    assert len({tuple(prompt[-60:]) for prompt, _ in requests}) > 25
    for prompt, _ in requests:
        words = text_of(prompt)
        assert re.fullmatch(
            rf"<s> \S+ \S+ \S+ user: .* {'comments' if name == 'code' else 'passage'}. assistant:", words
        )
        assert any(" ".join(passage.split()) in words for passage in _passages(PRESETS[name].genre))
        phrases = [tuple(prompt[at : at + 12]) for at in range(len(prompt) - 12)]
        assert len(set(phrases)) == len(phrases), "an n-gram drafter finds nothing said twice"


@pytest.mark.parametrize(("name", "shared"), [("chat", 1), ("rag", 2048)])
def test_prompts_share_the_presets_prefix_within_a_probe_and_only_the_bos_across_probes(name, shared, tokens):
    one, other = ([prompt for prompt, _ in first(workload_of(tokens, workload=name), salt, 30)] for salt in (1, 2))
    assert {common(*pair) for pair in itertools.combinations(one, 2)} <= {shared, shared + 1}
    assert max(common(*pair) for pair in itertools.product(one, other)) <= 2


@pytest.mark.parametrize("template", ["", "{{ raise_exception('no') }}", "user: " * 20 + "{{ messages[0].content }}"])
@pytest.mark.parametrize("length", [1, 2, 5, 33, 20_000])
@pytest.mark.parametrize("name", ["chat", "rag"])
def test_any_length_is_exact_under_any_template(name, length, template, tmp_path):
    workload = workload_of(tokens_in(tmp_path, template), workload=name, input_tokens=length)
    assert {len(prompt) for prompt, _ in first(workload, 3)} == {length}


def test_the_passages_stay_as_they_are(tokens):
    # Stored studies hold these. Other text needs a way for them to keep this one.
    assert [Composer.of(tokens, genre, 100).digest.hex()[:8] for genre in ("prose", "code")] == ["f1d08402", "a44d7023"]


def test_loops_and_tokens_without_text_count_as_repetition_and_real_text_does_not():
    def share(text):
        return repeated_share([Sample(1, 1, 0, tokens=256, text=[text])])

    assert max(share(" ".join(pair)) for pair in itertools.pairwise(PASSAGES)) < 0.1
    assert share(PASSAGES[0][:500] + "And so it goes on. " * 27) == pytest.approx(0.5, abs=0.06)
    assert share("The end.") > 0.9
    assert repeated_share([]) is None
