import pytest

from autotune.measure.quality import text as quality
from tests.measure.test_composer import WORDS, text_of, tokens_in
from tests.measure.test_workload import workload_of


class Copier:
    """Goes on as the text did where its last words first came, if it can see that far back."""

    def __init__(self, reach=10**6):
        self.reach, self.scored = reach, []

    def texts(self, prompts, tokens):
        return [text_of(self._continued(prompt[-self.reach :], tokens)) for prompt in prompts]

    def log_likelihoods(self, pairs):
        self.scored += [len(prompt) for prompt, _ in pairs]
        return [-1.0] * len(pairs)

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

    reference = quality.make_reference(sound, tokens, prompts, calibrate=False)
    assert quality.check(sound, tokens, reference, 0.05).passed
    assert max(sound.scored) <= 512
    found = quality.check(Copier(reach=600), tokens, reference, 0.05)
    assert (found.method, found.passed) == ("agreement_on_long_prompts", False)


@pytest.mark.parametrize(
    ("length", "context", "added"), [(64, 512, []), (300, 512, [300]), (1000, 1010, [970]), (10**5, 10**6, [32768])]
)
def test_long_prompts_are_bounded_and_a_short_workload_pays_for_none(length, context, added, tokens):
    prompts = quality.quality_prompts(workload_of(tokens, input_tokens=length, output_tokens=4), tokens, context)
    assert list(map(len, prompts[16:])) == 4 * added
