"""Speculation, layouts, backends and the front end: what the spaces offer, and what that amounts to."""

import json
from dataclasses import replace

import numpy as np
import pytest

from autotune.engines import ENGINES
from autotune.engines.fit import assess
from autotune.engines.help import Flag
from autotune.engines.space import Overrides, build_space
from autotune.sizing.memory import GIB
from autotune.sizing.roofline import Lengths, load_curve
from tests.engines.sampling import DRAFTS, EXPERTS, HEAD, LATENT, setting
from tests.sizing.test_model import DEEPSEEK_V3

VLLM, SGLANG, LMDEPLOY = ENGINES["vllm"], ENGINES["sglang"], ENGINES["lmdeploy"]
DEEPSEEK = LATENT | DEEPSEEK_V3 | {"max_position_embeddings": 163840}
WIDE = {
    "vllm": {"data-parallel-size": 8, "enable-expert-parallel": True},
    "sglang": {"tp-size": 8, "attn-dp-size": 8, "ep-size": 8, "mem-fraction-static": 0.85},
}
TEXT = Overrides(context=4096, traffic=frozenset({"real_text"}))
each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
with_layouts = pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=["vllm", "sglang"])


def speculations(space):
    name = space.engine.roles["speculation"]
    configs = [space.config({name: value}) for value in space.knobs[name].values] if name in space.knobs else []
    shapes = (space.engine.shape(config.knobs, space.setting) for config in configs)
    return {(shape.speculation.method, shape.speculation.depth) for shape in shapes if shape.speculation}


def curve(engine, knobs, where, users, lengths=(1024, 256), **shape):
    fit = assess(engine, knobs, where, 8)
    users, changed = np.array(users, float), replace(fit.shape, **shape)
    return load_curve(where.model, where.card, changed, Lengths(*lengths), fit.memory.kv_cache_gib, users)


@each_engine
def test_mtp_heads_are_offered_at_several_depths_and_take_memory(engine):
    where = setting(engine, **LATENT)
    space = build_space(engine, where, 1, TEXT)
    assert {("mtp", 1), ("mtp", 2), ("mtp", 3)} <= speculations(space)
    name = engine.roles["speculation"]
    fits = (assess(engine, space.config({name: value}).knobs, where, 1) for value in space.knobs[name].values)
    weights = {fit.shape.speculation and fit.shape.speculation.method: fit.memory.weights_gib for fit in fits}
    assert weights["mtp"] - weights[None] == pytest.approx((where.model.mtp.dense + where.model.mtp.experts) / GIB)
    assert "mtp" not in dict(speculations(build_space(engine, setting(engine), 1, TEXT)))


@each_engine
def test_drafts_are_offered_or_named_as_left_out(engine):
    space = build_space(engine, setting(engine, drafts=DRAFTS), 1, TEXT)
    methods = dict(speculations(space)).keys()
    if engine is LMDEPLOY:
        assert (methods, list(space.left_out)) == ({"eagle3"}, ["--draft org/small"])
    else:
        assert (methods, space.left_out) == ({"ngram", "eagle3", "model"}, {})
        assert "a" * 40 in json.dumps(space.searched)
    on_random_tokens = build_space(engine, setting(engine, drafts={"org/head": HEAD}), 1, Overrides())
    assert "random tokens" in on_random_tokens.left_out["--draft org/head"]


@pytest.mark.parametrize(("version", "method"), [("0.35.0", "ngram_gpu"), ("0.11.0", "ngram")])
def test_vllms_ngrams_keep_asynchronous_scheduling_where_it_can(version, method):
    values = build_space(VLLM, setting(VLLM, version=version), 1, TEXT).knobs["speculative-config"].values
    assert [json.loads(value)["method"] for value in values if value] == [method]


def test_speculation_wins_at_low_load_and_loses_at_high_load():
    where = setting(VLLM, drafts=DRAFTS)
    eagle = {"speculative-config": '{"method":"eagle3","model":"org/head","num_speculative_tokens":5}'}

    def gain(**shape):
        with_it, without = (curve(VLLM, knobs, where, [1, 512], (128, 256), **shape) for knobs in (eagle, {}))
        return with_it.output_tok_per_s / without.output_tok_per_s

    low, high = gain()
    assert 1.5 < low < 2.7
    assert high < 0.85
    assert gain(acceptance=0.05)[0] < 1 < low < gain(acceptance=0.9)[0]


def test_a_measurement_gives_back_the_acceptance_behind_it():
    speculation = setting(VLLM).speculation("mtp", 3)
    assert speculation.acceptance(1 + 0.5 + 0.25 + 0.125) == pytest.approx(0.5)
    assert (speculation.acceptance(0.9), speculation.acceptance(9)) == (0, 1)


@with_layouts
def test_data_parallel_attention_cuts_the_experts_and_multiplies_the_cache(engine):
    where, tp = setting(engine, "H200", **DEEPSEEK), {engine.roles["tp"]: 8}
    wide, plain = assess(engine, WIDE[engine.name], where, 8), assess(engine, tp, where, 8)
    assert (wide.ruled_out, wide.shape.gpus, wide.shape.tp) == (None, 8, 1)
    assert wide.memory.weights_gib == pytest.approx(653.9e9 / 8 / GIB + 15.2e9 / GIB + 3.45, rel=0.01)
    assert 8 * wide.kv_cache_tokens > 3 * plain.kv_cache_tokens
    speeds = [
        curve(engine, knobs, where, [1, 1024], (2048, 1024)).output_tok_per_s for knobs in (WIDE[engine.name], tp)
    ]
    assert list(speeds[0] > speeds[1]) == [False, True]


@with_layouts
def test_the_layouts_hold_data_parallel_attention_for_experts_alone(engine):
    def sizes(**config):
        space = build_space(engine, setting(engine, **config), 4, TEXT)
        shapes = [engine.shape(space.config(layout).knobs, space.setting) for layout in space.layouts()]
        return [(shape.tp, shape.dp, shape.expert_parallel) for shape in shapes]

    assert sizes() == [(1, 1, False), (2, 1, False), (4, 1, False)]
    assert sizes(**EXPERTS) == [*sizes(), (1, 2, True), (1, 4, True)]


def test_no_launch_is_spent_on_a_knob_that_the_layout_leaves_idle():
    space = build_space(VLLM, setting(VLLM, **EXPERTS), 2, TEXT)
    moved = {"enable-expert-parallel": True, "all2all-backend": "deepep_low_latency", "api-server-count": 4}
    kept = [space.flags_of(space.config(layout | moved)).keys() & moved.keys() for layout in space.layouts()]
    assert kept == [
        {"api-server-count"},
        {"api-server-count", "enable-expert-parallel"},
        {"all2all-backend", "enable-expert-parallel"},
    ]


def test_an_older_sglang_gets_its_own_spelling():
    space = build_space(SGLANG, setting(SGLANG, version="0.5.9", **EXPERTS), 2, TEXT)
    flags = space.flags_of(space.config(space.layouts()[-1]))
    assert flags == {"tp-size": 2, "ep-size": 2, "dp-size": 2, "enable-dp-attention": True, "context-length": 4096}
    assert (SGLANG.shape(flags, space.setting).gpus, len(SGLANG.side_ports(flags))) == (2, 7)


@with_layouts
def test_decode_context_parallelism_spreads_a_latent_cache(engine):
    where, tp, dcp = setting(engine, "H200", **DEEPSEEK), {engine.roles["tp"]: 8}, engine.roles["dcp"]
    plain, spread = assess(engine, tp, where, 8), assess(engine, tp | {dcp: 8}, where, 8)
    assert (spread.shape.gpus, spread.kv_cache_tokens) == (8, pytest.approx(8 * plain.kv_cache_tokens, rel=1e-3))
    gains = [
        curve(engine, tp | {dcp: 8}, where, [users], lengths).output_tok_per_s
        / curve(engine, tp, where, [users], lengths).output_tok_per_s
        for users, lengths in ((1, (256, 256)), (64, (64000, 4000)))
    ]
    assert gains[0] < 1 < 1.5 < gains[1]
    assert "does not divide" in assess(engine, {dcp: 2}, setting(engine, **LATENT), 8).ruled_out
    assert "each KV head" in assess(engine, tp | {dcp: 2}, setting(engine), 8).ruled_out
    assert dcp not in build_space(engine, setting(engine), 8, TEXT).knobs


@pytest.mark.parametrize(("engine", "slots"), [(VLLM, "max-loras"), (SGLANG, "max-loras-per-batch")])
def test_lora_slots_take_memory(engine, slots):
    def weights(knobs):
        return engine.memory(knobs, setting(engine)).weights_gib

    # An adapter of rank 64 on all of Llama 3 8B's linear layers has 167.8 million parameters.
    more = weights({"enable-lora": True, slots: 8, "max-lora-rank": 64}) - weights({})
    assert more == pytest.approx(8 * 167.8e6 * 2 / GIB, rel=0.001)


def test_backends_follow_the_card_the_model_and_the_installed_choices():
    def offered(card, flags=None, **config):
        space = build_space(VLLM, setting(VLLM, card, **config), 8, TEXT, flags)
        return {name: knob.values[:-1] for name, knob in space.knobs.items() if name.endswith("backend")}

    assert offered("H100") == {"attention-backend": ["FLASHINFER"]}
    assert offered("T4", **EXPERTS) == {}
    assert offered("B200", **LATENT)["attention-backend"] == ["CUTLASS_MLA"]
    assert offered("H100", {"moe-backend": Flag(False, ["auto", "triton"])}, **LATENT) == {"moe-backend": ["triton"]}


def test_a_stream_interval_pays_only_where_the_host_is_the_bottleneck():
    where = setting(VLLM, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    fast, plain = (curve(VLLM, knobs, where, [4, 1024], (64, 256)) for knobs in ({"stream-interval": 10}, {}))
    low, high = fast.output_tok_per_s / plain.output_tok_per_s
    assert low < 1.001 < 1.1 < high


@pytest.mark.parametrize(
    ("version", "card", "graphs", "quantization"),
    [
        ("0.35.0", "H100", ["compilation-config.max_prefill_cudagraph_capture_tokens"], "fp8_per_tensor"),
        ("0.35.0", "B200", [], "fp8_per_tensor"),
        ("0.26.0", "H100", ["max-cudagraph-capture-size"], "fp8"),
    ],
)
def test_vllms_space_follows_its_version(version, card, graphs, quantization):
    knobs = build_space(VLLM, setting(VLLM, card, version=version), 1, TEXT).knobs
    assert [name for name in knobs if "cudagraph" in name] == graphs
    assert knobs["quantization"].values == [quantization, None]
    assert ("gpu-memory-utilization" in knobs) == (version == "0.26.0")


def test_each_queue_limit_counts_what_its_engine_counts():
    assert VLLM.queue_limit("0.35.0", running=40, waiting=8) == {"max-num-queued-reqs": 48}
    assert SGLANG.queue_limit("1.0.1", running=40, waiting=8) == {"max-queued-requests": 8}
    assert VLLM.queue_limit("0.26.0", 40, 8) == LMDEPLOY.queue_limit("0.18.0", 40, 8) == {}
