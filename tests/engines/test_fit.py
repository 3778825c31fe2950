import pytest

from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.engines.space import Overrides, build_space
from autotune.records import Startup
from autotune.search.domain import Domain
from autotune.sizing.cards import card_of_type, guessed_card
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
COMMAND_R_PLUS = {"model_type": "cohere", "hidden_size": 12288, "intermediate_size": 33792, "num_hidden_layers": 64}
COMMAND_R_PLUS |= {"num_attention_heads": 96, "num_key_value_heads": 8, "vocab_size": 256000}
H100, VLLM = card_of_type("H100"), ENGINES["vllm"]


def fit(knobs, config=LLAMA_8B, card=H100, engine=VLLM, version=None):
    return assess(engine, knobs, Setting(read_model(config), card, version or engine.version), gpus=8)


@pytest.mark.parametrize(("tp", "logged_gib"), [(1, 58.11), (2, 63.76), (4, 67.44)])
def test_the_cache_matches_what_vllm_logged(tp, logged_gib):
    knobs = {"tensor-parallel-size": tp, "gpu-memory-utilization": 0.95, "max-model-len": 8192}
    assert fit(knobs, version="0.19.0").memory.kv_cache_gib == pytest.approx(logged_gib, abs=0.2)


def test_graphs_count_against_the_fraction_only_in_newer_versions():
    old, new = (fit({}, version=version).memory for version in ("0.20.0", "0.21.0"))
    assert old.kv_cache_gib - new.kv_cache_gib == pytest.approx(new.graphs_gib)


def test_since_0_34_the_cache_takes_all_but_a_margin_unless_a_fraction_is_given():
    assert fit({}, version="0.33.0").memory.unused_gib == pytest.approx(0.08 * H100.memory_gib)
    assert fit({}, version="0.34.0").memory.unused_gib == pytest.approx(1)
    given = {"gpu-memory-utilization": 0.92}
    assert fit(given, version="0.35.0").memory == fit({}, version="0.33.0").memory


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_one_or_two_h100s_cannot_hold_command_r_plus(engine):
    reasons = [fit({engine.roles["tp"]: tp}, COMMAND_R_PLUS, engine=engine).ruled_out for tp in (1, 2, 4, 8)]
    assert all("the weights take" in reason for reason in reasons[:2])
    assert reasons[2:] == [None, None]


@pytest.mark.parametrize(
    ("knobs", "card", "reason"),
    [
        ({"max-model-len": 131072}, "RTX 4090", "a context of 131,072 tokens needs 16.0 GiB"),
        ({"gpu-memory-utilization": 0.1}, "H100", "leaves no KV cache"),
        ({"tensor-parallel-size": 3}, "H100", "do not divide"),
        ({"tensor-parallel-size": 16}, "H100", "needs 16 GPUs"),
        ({"dtype": "bfloat16", "tensor-parallel-size": 2}, "T4", "bfloat16 needs"),
    ],
)
def test_what_is_ruled_out(knobs, card, reason):
    assert reason in fit(knobs, card=card_of_type(card)).ruled_out


def test_a_near_miss_is_left_for_the_engine_to_decide():
    room = fit({}, card=card_of_type("RTX 4090")).kv_cache_tokens
    near = fit({"max-model-len": room + 1000}, card=card_of_type("RTX 4090"))
    assert near.spare_gib < 0
    assert near.ruled_out is None


def test_an_unknown_architecture_or_card_rules_nothing_out():
    assert fit({"tensor-parallel-size": 5}, COMMAND_R_PLUS | {"model_type": "new"}).ruled_out is None
    assert fit({}, COMMAND_R_PLUS, guessed_card("new", 24, 9.0)).ruled_out is None


@pytest.mark.parametrize("logged", [Startup(kv_cache_gib=40), Startup(kv_cache_tokens=40 * 8192)])
def test_a_logged_capacity_corrects_every_other_estimate(logged):
    space = build_space(VLLM, Setting(read_model(LLAMA_8B), H100, VLLM.version), 2, Overrides(context=8192))
    domain = Domain([space], Lengths(1024, 256), [2])
    configs = list(domain.layouts())
    before = [domain.candidate(config).fit.memory.kv_cache_gib for config in configs]
    domain.correct(configs[0], logged)
    after = [domain.candidate(config).fit.memory.kv_cache_gib for config in configs]
    assert after == pytest.approx([40, before[1] + 40 - before[0]])
