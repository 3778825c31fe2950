from dataclasses import replace

import pytest

from autotune.measure.client import summary
from benchmarks.simulation import run_study
from tests.standin.world import Scripted, setup_of

KNOB = "speculative-config"
NGRAMS = [f'{{"method": "ngram", "num_speculative_tokens": {depth}}}' for depth in (2, 4)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "repeated", "wins", "note"),
    [
        ("chat", 0.05, True, "measured on built-in prompts. Your own traffic is the real test"),
        ("chat", 0.8, False, "prompts repeat themselves, so speculative decoding could not be judged"),
        ("mine.jsonl", 0.05, True, None),
        ("mine.jsonl", 0.8, True, "80% of its output repeats itself"),
    ],
)
def test_speculation_never_wins_on_a_presets_loops_and_its_text_is_named(workload, repeated, wins, note, monkeypatch):
    monkeypatch.setattr(summary, "repeated_share", lambda _: repeated)
    setup = replace(setup_of({KNOB: [None, *NGRAMS]}, workload=workload), real_text=True)
    result = run_study(setup, Scripted(speed=lambda launch: 3 if KNOB in launch.flags else 1))
    assert (KNOB in result.winner.flags) == wins
    assert [note in each for each in result.notes if "specula" in each] == [True] * bool(note)
    assert wins or [trial.failure.cause for trial in result.trials[1:]] == ["repetition"], "one launch shows it"
