"""Configurations drawn from the built-in spaces, over several cards and models."""

from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.engines.space import Overrides, build_space
from autotune.engines.space.build import TRAFFIC_FACTS
from autotune.sizing.cards import card_of_type
from autotune.sizing.draft import read_draft
from autotune.sizing.model import read_model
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


def sampled_flags(engine, rng, count):
    return (flags for _, _, flags in sampled(engine, rng, count))
