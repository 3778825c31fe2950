"""What every adapter must do."""

import random
import shlex

import pytest

from autotune.engines import ENGINES, engine_of
from autotune.engines.fault_kinds import KINDS
from autotune.engines.fit import assess
from autotune.engines.locate import find
from autotune.engines.space import Overrides, build_space, built_in
from autotune.errors import InputError
from autotune.measure.client.telemetry import scrape
from autotune.records import Telemetry
from autotune.spec.client_request import ClientRequest
from autotune.spec.command import parse_command
from tests.engines.sampling import sampled_flags, setting
from tests.measure.test_client import serving
from tests.standin.engine import DIALECTS


@pytest.fixture(params=ENGINES.values(), ids=ENGINES)
def engine(request):
    return request.param


def test_its_names_agree_with_each_other(engine):
    defaults = engine.defaults(setting(engine))
    assert built_in(engine).keys() <= defaults.keys()
    assert {engine.roles[role] for role in ("tp", "batch", "token_budget", "memory", "kv_dtype")} <= built_in(
        engine
    ).keys()
    assert engine.context_flag not in built_in(engine)
    assert engine.metrics.keys() <= set(Telemetry.__struct_fields__)
    assert engine.faults.keys() <= {kind.cause for kind in KINDS}


def test_its_commands_read_back_as_their_knobs(engine):
    for flags in sampled_flags(engine, random.Random(0), 30):
        command = parse_command(shlex.join(engine.argv(f"/opt/{engine.name}", "org/a model", flags, "127.0.0.1", 1)))
        assert engine_of(command) is engine
        understood = engine.understand(command)
        assert (understood.model, understood.knobs) == ("org/a model", flags)


def test_its_start_is_its_defaults_and_the_context_alone(engine):
    space = build_space(engine, setting(engine), 8, Overrides(context=4096))
    start = next(space.first_configs())
    assert space.flags_of(start) == {engine.context_flag: 4096}
    assert start.knobs.keys() >= space.knobs.keys()


def test_its_space_follows_the_hardware_and_the_users_wishes(engine):
    tp, kv_dtype = engine.roles["tp"], engine.roles["kv_dtype"]
    assert build_space(engine, setting(engine), 2, Overrides()).knobs[tp].values == [1, 2]
    narrowed = build_space(engine, setting(engine), 8, Overrides(pinned={tp: 4}, lossless=True))
    assert not {tp, kv_dtype} & narrowed.knobs.keys()
    assert not any(
        engine.shape(narrowed.config({n: v}).knobs, narrowed.setting).speculative
        for n, k in narrowed.knobs.items()
        for v in k.values
    )


def test_its_memory_moves_with_its_knobs(engine):
    def fit(**roles):
        return assess(engine, {engine.roles[role]: value for role, value in roles.items()}, setting(engine), 8)

    small_cache = built_in(engine)[engine.roles["kv_dtype"]].values[1]
    assert fit().ruled_out is None
    assert 0 < fit(memory=0.6).memory.kv_cache_gib < fit(memory=0.85).memory.kv_cache_gib < 79.19 - 14.9
    assert fit(tp=2).memory.weights_gib == pytest.approx(fit().memory.weights_gib / 2, rel=0.02)
    assert fit(kv_dtype=small_cache).kv_cache_tokens == pytest.approx(2 * fit().kv_cache_tokens, rel=0.02)
    assert fit(tp=3).ruled_out
    assert "bfloat16" in engine.objection({"dtype": "bfloat16"}, setting(engine, "T4"))
    with pytest.raises(InputError, match="positive number"):
        fit(batch="many")


def test_flags_are_checked_against_its_installed_help(engine, lab):
    lab.engine(engine.name)
    found = find(engine, None, lab.environment)
    assert (found.installed.version, found.installed.on_path) == (engine.version, True)
    misspelt = engine.roles["batch"][:-1]
    with pytest.raises(InputError, match=f"Did you mean {engine.roles['batch']}"):
        build_space(engine, setting(engine), 1, Overrides(pinned={misspelt: 8}), found.flags)


def test_it_starts_serves_scores_and_reports_in_its_own_dialect(engine, lab):
    startup = engine.read_log(DIALECTS[engine.name]["capacity"])
    assert startup.kv_cache_tokens or startup.kv_cache_gib
    with serving(lab, engine.name) as server:
        endpoint = server.endpoint
        (sample,) = endpoint.complete([ClientRequest([1, 2, 3], 5)])
        assert (sample.tokens, sample.error) == (5, None)
        assert engine.log_likelihood(endpoint.post, endpoint.model, [1, 2, 3, 4, 5], 2) == -3
        assert scrape(endpoint.url, engine) == {"running": 0, "waiting": 0}
    assert engine.log_likelihood(lambda *_: None, "m", [1, 2, 3], 2) is None
