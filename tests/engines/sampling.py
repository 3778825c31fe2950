"""Configurations drawn from the built-in spaces, over several cards and models."""

from autotune.engines.base import Setting
from autotune.engines.fit import assess
from autotune.engines.space import Overrides, build_space
from autotune.sizing.cards import card_of_type
from autotune.sizing.model import read_model
from tests.standin.lab import CONFIG

EXPERTS = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}


def setting(engine, card="H100", **config):
    return Setting(read_model(CONFIG | config), card_of_type(card), engine.version)


def sampled_flags(engine, rng, count):
    while count:
        where = setting(engine, rng.choice(["H100", "L40S", "B200"]), **rng.choice([{}, EXPERTS]))
        space = build_space(engine, where, 8, Overrides(context=4096, real_text=True))
        config = space.config({name: rng.choice(knob.values) for name, knob in space.knobs.items()})
        if not assess(engine, config.knobs, where, 8).ruled_out:
            count -= 1
            yield space.flags_of(config)
