"""Configurations drawn from the built-in spaces, over several cards and models."""

import itertools

from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.engines.space import Overrides, build_space
from autotune.engines.space.build import TRAFFIC_FACTS
from autotune.search.domain import Domain
from autotune.sizing.cards import card_of_type
from autotune.sizing.draft import read_draft
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths
from tests.standin.lab import CONFIG

EXPERTS = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
LATENT = {"model_type": "deepseek_v3", "n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
LATENT |= {"kv_lora_rank": 512, "q_lora_rank": 1536, "v_head_dim": 128, "num_nextn_predict_layers": 1}
LATENT |= {
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
}
HEAD = CONFIG | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
SMALL_DRAFT = CONFIG | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
DRAFTS = {"org/head": HEAD, "org/small": SMALL_DRAFT}
# The shapes of Qwen3-235B-A22B-FP8, and of DeepSeek-V3 with few enough layers to fit on every card.
FP8 = {"quantization_config": LATENT["quantization_config"]}
LARGE_EXPERTS = EXPERTS | FP8 | {"num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4}
LARGE_EXPERTS |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
LARGE_LATENT = LATENT | {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 24}
LARGE_LATENT |= {"num_attention_heads": 128, "num_key_value_heads": 128, "n_routed_experts": 256}
LARGE_LATENT |= {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}


def setting(engine, card="H100", drafts=None, version=None, **config):
    model = read_model(CONFIG | config)
    described = (read_draft(name, "a" * 40, each, read_model(each), model) for name, each in (drafts or {}).items())
    return Setting(model, card_of_type(card), version or engine.version, tuple(described))


def sampled(engine, rng, count, version=None, drafts=DRAFTS):
    """Each one's model, as changes to CONFIG, its card and its flags."""
    while count:
        changes = rng.choice([{}, EXPERTS, LATENT])
        where = setting(engine, rng.choice(["H100", "L40S", "B200"]), None if changes else drafts, version, **changes)
        space = build_space(engine, where, 8, Overrides(context=4096, traffic=frozenset(TRAFFIC_FACTS)))
        # With half of the knobs left alone, far fewer draws are ruled out.
        knobs = {name: rng.choice(knob.values) for name, knob in space.knobs.items() if rng.random() < 0.5}
        config = space.config(knobs)
        if not assess(engine, config.knobs, where, 8).ruled_out:
            count -= 1
            yield changes, where.card, space.flags_of(config)


def first_waves(engine, version=None, drafts=DRAFTS):
    """As `sampled`: on eight of each card, each layout with any one knob moved, unless that is ruled out."""
    for changes, card in itertools.product([{}, LARGE_EXPERTS, LARGE_LATENT], ["H100", "H200", "B200", "L40S"]):
        where = setting(engine, card, None if changes else drafts, version, **changes)
        space = build_space(
            engine, where, 8, Overrides(context=4096, traffic=frozenset({"real_text", "conversations"}))
        )
        nearby = {each.config.key: each for each in Domain([space], Lengths(1024, 256), [8]).nearby()}
        yield from (
            (changes, where.card, space.flags_of(each.config)) for each in nearby.values() if not each.ruled_out
        )


def sampled_flags(engine, rng, count):
    return (flags for _, _, flags in sampled(engine, rng, count))
