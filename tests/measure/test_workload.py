import dataclasses
import itertools
import json
import statistics

import pytest
from tokenizers import Tokenizer

from autotune.errors import InputError
from autotune.measure.client.session import sessions
from autotune.measure.quality.text import disagreement
from autotune.measure.requests import items
from autotune.measure.requests.tokens import Tokens
from autotune.measure.requests.workload import prepare, read_rows
from autotune.sizing.hub import locate
from autotune.spec.presets import PRESETS
from autotune.spec.study import TrafficSpec
from tests.standin.lab import write_model

TEXT_PRESETS = ["chat", "rag", "code", "batch"]


def workload_of(tokens=None, **settings):
    spec = TrafficSpec(**settings)
    return prepare(spec, read_rows(spec), tokens)


def first(workload, salt, count=4):
    requests = (session.request()[0] for session in itertools.islice(sessions(workload, salt), count))
    return [(request.prompt, request.output_tokens) for request in requests]


@pytest.mark.parametrize("name", TEXT_PRESETS)
def test_presets_have_their_mean_lengths_and_a_spread(name):
    workload = workload_of(workload=name)
    assert workload.lengths.input_tokens == pytest.approx(PRESETS[name].input_tokens, rel=0.01)
    assert workload.lengths.shared == pytest.approx(PRESETS[name].shared, abs=0.01)
    outputs = [tokens for _, tokens in first(workload, 0, 20)]
    assert statistics.fmean(outputs) == pytest.approx(PRESETS[name].output_tokens, rel=0.1)
    assert len(set(outputs)) > 10


def test_probes_have_the_same_lengths_and_share_a_prefix_only_within_themselves():
    workload = workload_of(workload="rag", input_tokens=100, output_tokens=7)
    one, other = first(workload, 1), first(workload, 2)
    assert one == first(workload_of(workload="rag", input_tokens=100, output_tokens=7), 1)
    assert {(len(prompt), tokens) for prompt, tokens in one + other} == {(100, 7)}
    assert len({tuple(prompt[:50]) for prompt, _ in one}) == 1
    assert len({tuple(prompt[50:54]) for prompt, _ in one}) == 4
    assert one[0][0][:4] != other[0][0][:4]


def test_text_goes_through_the_chat_template_and_each_lap_is_salted_anew(tmp_path):
    model = write_model(tmp_path / "model")
    template = "{{ bos_token }} {% for m in messages %}w001 {{ m.content }} {% endfor %}w002"
    (model / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "bos_token": {"content": "<s>"}})
    )
    turns = [
        [{"role": "user", "content": f"w010 w011 w012 w02{n}"}, {"role": "assistant", "content": "w005 w006"}]
        for n in (0, 1)
    ]
    (file := tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in turns))
    workload = workload_of(Tokens.of(locate(str(model))), workload=str(file))
    (a, tokens), (b, _), (again, _), _ = first(workload, 1)
    assert (workload.real_text, tokens, a[0], a[4:]) == (True, 2, 501, [12, 20, 2])
    assert a[:5] == b[:5] != again[:5]
    with pytest.raises(InputError, match="--tokenizer"):
        workload_of(workload=str(file))


def test_a_trace_keeps_its_shared_blocks_and_its_rhythm(tmp_path):
    rows = [(0, [1, 2]), (1000, [1, 3]), (4000, [4])]
    lines = (
        json.dumps({"timestamp": at, "input_length": 600, "output_length": 5, "hash_ids": ids}) for at, ids in rows
    )
    (file := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    workload = workload_of(workload=str(file), arrivals="trace")
    a, b, c = (prompt for prompt, _ in first(workload, 0, 3))
    assert a[:512] == b[:512] != c[:512]
    assert a[512:] != b[512:]
    assert list(itertools.islice(workload.gaps("trace", rate=1), 3)) == [0.5, 1.5, 1]


def test_bursty_arrivals_vary_more_than_poisson_at_the_same_rate():
    poisson, bursty = (list(itertools.islice(workload_of().gaps(kind, 10), 2000)) for kind in ("poisson", "bursty"))
    assert statistics.fmean(poisson) == pytest.approx(0.1, rel=0.1) == statistics.fmean(bursty)
    # Nothing smooths them: the sums of 50 gaps vary as chance has it.
    sums = [sum(poisson[at : at + 50]) for at in range(0, 2000, 50)]
    assert statistics.stdev(sums) == pytest.approx(0.1 * 50**0.5, rel=0.3)
    assert statistics.stdev(bursty) > 1.6 * statistics.stdev(poisson)


def test_greedy_outputs_are_compared_only_up_to_their_first_difference():
    assert disagreement([[1, 2, 3, 4], [5, 6, 7, 8]], [[1, 2, 3, 4], [5, 0, 0, 0]]) == 1 / 6


def test_each_draw_has_its_own_lengths_and_gaps():
    spec = TrafficSpec()
    workload = prepare(spec, read_rows(spec), None)

    def drawn(draw):
        each = dataclasses.replace(workload, draw=draw)
        pairs = itertools.islice(zip(first(each, 0, 20), each.gaps("poisson", 5), strict=False), 20)
        return zip(*(((len(prompt), tokens), gap) for (prompt, tokens), gap in pairs), strict=True)

    assert list(drawn(1)) == list(drawn(1))
    assert all(one != other for one, other in zip(drawn(1), drawn(2), strict=True))


def test_a_long_text_is_tokenized_in_pieces_with_the_same_result(tmp_path):
    tokens = Tokens.of(locate(str(model := write_model(tmp_path / "model"))))
    text = " ".join(f"w{n % 97:03}" for n in range(50_001))
    whole = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    assert tokens.encode(text) == whole
    assert tokens.count(text) == len(whole)


def test_conversations_that_are_too_many_to_tokenize_are_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(items, "MAX_PROMPT_TOKENS", 3000)
    chats = [{"conversations": ["w001 " * length, "w002", "w003", "w004"]} for length in range(1, 200)]
    (file := tmp_path / "a.json").write_text(json.dumps(chats))
    workload = workload_of(Tokens.of(locate(str(write_model(tmp_path / "model")))), workload=str(file))
    assert len(workload.conversations) < 40
    assert workload.mean_input_tokens == pytest.approx(105, rel=0.1)
