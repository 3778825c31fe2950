import pytest

from autotune.measure.client.stream import Sample


def test_an_answer_that_is_cut_off_after_one_token_does_not_count_as_fast():
    sample = Sample(32, 12, 10.0)
    sample.first, sample.last, sample.tokens, sample.chunks = 10.1, 10.1, 1, 1
    assert sample.latency_ms("tpot", now=10.4) == pytest.approx(300)
    assert sample.latency_ms("e2e", now=10.4) == pytest.approx(100 + 11 * 300)
