"""Whole searches against a simulated bench, whose truth is a roofline that the optimizer was not told of."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest

from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.engines.space import Overrides, build_space
from autotune.records import Finding, Percentiles, Probe, Telemetry, Trial
from autotune.search.domain import LADDER, Domain
from autotune.search.goal import Goal
from autotune.search.loads import MAX_PROBES
from autotune.search.optimizer import Optimizer
from autotune.sizing.cards import card_of_type, cpu_card, guessed_card
from autotune.sizing.model import read_model
from autotune.sizing.roofline import Lengths, load_curve
from autotune.spec.limits import Statistic, parse_limits
from autotune.spec.space import parse_space

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
SMALL = LLAMA_8B | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
H100, CHAT = card_of_type("H100"), Lengths(1024, 256)
# Leaves a space that is small enough to know the best of.
PINS = {"max-cudagraph-capture-size": 1024, "gpu-memory-utilization": 0.9, "enable-prefix-caching": True}
PINS |= {"dtype": "auto", "enforce-eager": False, "quantization": None, "max-num-seqs": 512}
PINS |= {"stream-interval": 1, "api-server-count": None, "attention-backend": None}
ONE_CONFIG = PINS | {"max-num-batched-tokens": 8192, "kv-cache-dtype": "auto"}
ONLY_BATCH = {name: value for name, value in ONE_CONFIG.items() if name != "max-num-seqs"}


def limited(text="ttft_p95=1s,tpot_p95=25ms", **more):
    return Goal(limits=tuple(parse_limits(text)), **more)


def domain_of(gpus=1, pins=PINS, added=None, card=H100, model=LLAMA_8B, lengths=CHAT, engines=("vllm",)):
    spaces = []
    for engine in map(ENGINES.get, engines):
        own = {name: value for name, value in pins.items() if engine.name == "vllm"}
        wishes = Overrides(own, parse_space(added or {}), context=2048)
        spaces.append(build_space(engine, Setting(read_model(model), card, engine.version), gpus, wishes))
    return Domain(spaces, lengths, [gpus])


class Stepped(Optimizer):
    """Keeps the trials that a study would."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.trials = {}

    def begin(self, config):
        self.trials[config.key] = Trial(len(self.trials), config, "candidate", {}, 1, 1)
        self.update(self.trials.values())

    def observe(self, config, probe):
        self.trials[config.key].probes.append(probe)
        self.update(self.trials.values())

    def end(self, config, cause=None):
        self.trials[config.key].state, self.trials[config.key].failure = "complete", cause and Finding(cause, "", "")
        self.update(self.trials.values())


@dataclass
class Simulation:
    domain: Domain
    goal: Goal
    speed: object = lambda config: 1
    failure: object = lambda config: None
    card: object = None
    noise: float = 0.02
    most_users: float = math.inf
    seed: int = 0
    log: list = field(default_factory=list)

    def __post_init__(self):
        self.optimizer, self.rng = Stepped(self.domain, self.goal, self.seed), np.random.default_rng(self.seed)
        self.default = next(self.domain.layouts())

    def true_probe(self, config, load, noise=0.0):
        setting, fit = self.domain.spaces[config.engine].setting, self.domain.candidate(config).fit
        card = self.card or setting.card.model_copy(update={"tflops": 0.8 * setting.card.tflops})
        lengths, slower = self.domain.lengths, math.exp(self.rng.normal(0, noise)) / self.speed(config)

        def curve_at(users):
            return load_curve(setting.model, card, fit.shape, lengths, fit.memory.kv_cache_gib, np.array(users, float))

        users = load
        if self.goal.open_loop:
            rates = np.maximum.accumulate(curve_at(LADDER).output_tok_per_s / slower / lengths.output_tokens)
            users = np.interp(load, rates, LADDER, right=math.inf)
        if users > min(self.most_users, LADDER[-1]):
            return Probe(load, overloaded=True)
        curve = curve_at([users])
        ttft, tpot = curve.ttft_ms[0] * slower, curve.tpot_ms[0] * slower
        e2e = ttft + (lengths.output_tokens - 1) * tpot
        rate = load * lengths.output_tokens if self.goal.open_loop else curve.output_tok_per_s[0] / slower
        judged = {"ttft_p95": 1.6 * ttft, "tpot_p95": 1.1 * tpot, "e2e_p95": 1.15 * e2e}
        power = Telemetry(power_w=fit.shape.gpus * (700 - 450 * curve.shares[0, 0]))
        tpot_ms = Percentiles(tpot if lengths.output_tokens > 1 else None)
        latencies = Percentiles(ttft), tpot_ms, Percentiles(e2e, mean=e2e)
        return Probe(load, rate, *latencies, judged, requests_ok=100, telemetry=power)

    def probe(self, load):
        config, probes = self.log[-1]
        probes.append(self.true_probe(config, load, self.noise))
        return probes[-1]

    def launch(self, config, thorough=False, most_probes=math.inf):
        probes = []
        self.log.append((config, probes))
        self.optimizer.begin(config)
        while not self.failure(config) and len(probes) < most_probes:
            if (load := self.optimizer.next_load(config, thorough)) is None:
                break
            self.optimizer.observe(config, self.probe(load))
        self.optimizer.end(config, self.failure(config))
        return probes

    def run(self, launches=30, most_probes=math.inf):
        """The baseline, and then candidates until the optimizer stops by itself."""
        self.launch(self.default, True, most_probes)
        while len(self.log) < launches and (wishes := self.optimizer.proposals()):
            self.launch(wishes[0].config, False, most_probes)
        return self

    def score(self, config, load):
        probe = self.true_probe(config, load)
        return self.goal.score(probe, self.domain.candidate(config).replicas) if self.goal.excess(probe) < 1.02 else 0

    def share_of_best(self, configs=None, loads=LADDER[:55]):
        working = [each for each in configs or self.domain.everything() if not self.domain.candidate(each).ruled_out]
        best = max(self.score(config, load) for config in working if not self.failure(config) for load in loads)
        config, load = self.optimizer.pick()
        # A confirmation would settle the last step of the load.
        return max(self.score(config, step * load) for step in (0.97, 1, 1.06, 1.12)) / best

    @property
    def loads(self):
        return [probe.load for _, probes in self.log for probe in probes]

    def values(self, knob):
        return [config.knobs.get(knob) for config, _ in self.log]


def test_it_finds_the_best_under_two_limits_and_stops():
    study = Simulation(domain_of(gpus=2), limited()).run()
    assert study.share_of_best() > 0.95
    assert len(study.log) <= 8


def test_in_the_built_in_space_no_knob_moves_without_a_reason():
    study = Simulation(domain_of(pins={}), limited("tpot_p95=12ms")).run()
    assert len(study.log) <= 10
    assert study.optimizer.pick()[0].knobs["quantization"] == "fp8_per_tensor"
    # The engine refuses a batch cap above its token budget.
    caps = [min(budget, study.default.knobs["max-num-seqs"]) for budget in study.values("max-num-batched-tokens")]
    assert study.values("max-num-seqs") == caps
    for knob in ("stream-interval", "dtype", "enable-prefix-caching"):
        assert set(study.values(knob)) == {study.default.knobs[knob]}


def test_a_batch_cap_that_binds_is_raised():
    domain = domain_of(pins=ONLY_BATCH, card=card_of_type("A100"), model=SMALL, lengths=Lengths(32, 64))
    study = Simulation(domain, limited("tpot_p95=50ms")).run()
    assert study.optimizer.pick()[0].knobs["max-num-seqs"] > study.default.knobs["max-num-seqs"]
    assert min(study.values("max-num-seqs")) == study.default.knobs["max-num-seqs"]


@pytest.mark.parametrize("speed", [0.5, 1, 2])
def test_the_baseline_gets_its_own_best_load(speed):
    study = Simulation(domain_of(), limited(), speed=lambda _: speed)
    probes = study.launch(study.default, thorough=True)
    assert study.share_of_best([study.default]) > 0.95
    assert max(map(study.goal.excess, probes)) > 0.9
    assert len(probes) < MAX_PROBES


def test_a_clear_loser_is_dropped_at_its_first_probe():
    study = Simulation(domain_of(added={"mode": ["a", "b"]}), limited(), lambda c: 1 - (c.knobs["mode"] == "b") / 2)
    study.launch(study.default, thorough=True)
    assert len(study.launch(study.domain.changed(study.default, {"mode": "b"}))) == 1


def test_before_the_limits_are_derived_it_plans_for_the_likely_ones():
    optimizer = Stepped(domain_of(gpus=2), Goal(limits=None))
    wishes = optimizer.proposals(insist=True)
    assert min(optimizer.predict(wishes)) > 0
    optimizer.begin(wishes[0].config)
    assert 8 <= optimizer.next_load(wishes[0].config) <= 256


def test_without_limits_it_stops_at_the_knee():
    study = Simulation(domain_of(), Goal("throughput")).run()
    assert study.share_of_best(loads=LADDER[30:]) > 0.95
    assert max(study.loads) <= 1024


def test_at_a_fixed_load_each_launch_is_probed_once_for_latency():
    goal = Goal("latency", latency=Statistic("e2e", 95), load=16)
    study = Simulation(domain_of(gpus=4), goal).run()
    assert all([probe.load for probe in probes] == [4 * c.knobs["tensor-parallel-size"]] for c, probes in study.log)
    assert study.optimizer.pick()[0].knobs["tensor-parallel-size"] == 4


def test_energy():
    assert Simulation(domain_of(), limited(objective="energy")).run().share_of_best() > 0.92


@pytest.mark.parametrize("goal", [limited(open_loop=True), Goal("throughput", open_loop=True)])
def test_an_open_loop_is_searched_by_rate(goal):
    study = Simulation(domain_of(), goal).run()
    assert study.share_of_best(loads=np.geomspace(10, 60, 40)) > 0.9
    assert len(study.log) <= 8


@pytest.mark.parametrize("seed", range(2))
def test_on_a_cpu_a_few_noisy_probes_find_the_fast_dtype(seed):
    domain = domain_of(0, {}, card=cpu_card(24, 2), model=SMALL, lengths=Lengths(64, 32))

    def speed(config):
        return 1 if config.knobs["dtype"] == "float32" else 0.2

    study = Simulation(domain, Goal("throughput"), speed, noise=0.08, seed=seed).run(launches=3, most_probes=2)
    assert study.optimizer.pick()[0].knobs["dtype"] == "float32"
    assert study.loads[0] <= 4


def test_a_leader_at_half_its_limit_gets_another_user_whatever_its_rival_did():
    """These probes are from real vLLM on a processor that emulates bfloat16."""
    domain = domain_of(0, {}, card=cpu_card(24, 2), model=SMALL, lengths=Lengths(32, 8))
    optimizer, default = Stepped(domain, limited("ttft_p95=7780ms,tpot_p95=156ms")), next(domain.layouts())
    leader = domain.changed(default, {"dtype": "float32"})

    def observe(config, load, rate, ttft_ms, tpot_ms):
        judged = {"ttft_p95": ttft_ms, "tpot_p95": tpot_ms}
        optimizer.observe(
            config, Probe(load, rate, Percentiles(ttft_ms), Percentiles(tpot_ms), Percentiles(), judged, 4)
        )

    optimizer.begin(default)
    observe(default, 1, 6.2, 778, 53)
    observe(default, 4, 7, 2000, 543)
    optimizer.end(default)
    optimizer.begin(leader)
    observe(leader, 1, 12, 220, 76)
    assert optimizer.next_load(leader) >= 2


@pytest.mark.parametrize(("true_card", "limit"), [("B200", "tpot_p95=10ms"), ("L4", "tpot_p95=150ms")])
def test_an_unknown_card_is_learned_from_the_probes(true_card, limit):
    domain = domain_of(card=guessed_card("new", 80, 9.0))
    assert Simulation(domain, limited(limit), card=card_of_type(true_card)).run().share_of_best() > 0.93


def test_it_backs_off_from_overloads_that_the_roofline_did_not_foresee():
    study = Simulation(domain_of(pins=ONE_CONFIG), limited(), most_users=20).run()
    assert 14 <= study.optimizer.pick()[1] <= 20


@pytest.mark.parametrize("goal", [limited(), limited(open_loop=True)])
def test_when_every_probe_is_overloaded_it_soon_stops(goal):
    study = Simulation(domain_of(), goal, most_users=0).run()
    assert study.optimizer.pick() is None
    assert len(study.log) <= 3


def test_the_figures_of_an_overloaded_probe_are_not_taken_as_a_result():
    study = Simulation(domain_of(), limited())
    study.optimizer.begin(study.default)
    study.optimizer.observe(study.default, Probe(64, 9000, tpot_ms=Percentiles(5), requests_ok=3, overloaded=True))
    assert study.optimizer.pick() is None
    assert study.optimizer.next_load(study.default) < 64


@pytest.mark.parametrize("speed", [1, 0.1])
def test_when_nothing_can_meet_the_limits_it_goes_down_to_one_user_and_soon_stops(speed):
    study = Simulation(domain_of(pins={}), limited(f"tpot_p95={1 / speed}ms"), lambda _: speed).run()
    assert study.log[0][1][-1].load == 1
    assert study.optimizer.pick() is None
    assert len(study.log) <= 3
    assert len(study.loads) < MAX_PROBES


def test_launches_that_run_at_once_differ_and_end():
    study = Simulation(domain_of(gpus=2), limited())
    study.launch(study.default, thorough=True)
    running = []
    while len(study.log) < 30:
        while len(running) < 3 and (wishes := study.optimizer.proposals()):
            running.append(wishes[0].config)
            study.log.append((running[-1], []))
            study.optimizer.begin(running[-1])
        if not running:
            break
        config = running.pop(0)
        if (load := study.optimizer.next_load(config)) is None:
            study.optimizer.end(config)
        else:
            study.optimizer.observe(config, study.true_probe(config, load, study.noise))
            running.append(config)
    assert len({config.key for config, _ in study.log}) == len(study.log) <= 12
    assert study.share_of_best() > 0.95


def test_a_single_output_token_has_no_tpot():
    study = Simulation(domain_of(lengths=Lengths(1024, 1)), limited("ttft_p95=500ms"), lambda _: 0.6).run()
    assert study.share_of_best() > 0.9


@pytest.mark.parametrize("fast", ["vllm", "sglang"])
def test_launches_go_to_the_engine_that_can_win(fast):
    study = Simulation(domain_of(engines=("vllm", "sglang")), limited(), lambda c: 1 if c.engine == fast else 0.4)
    for layout in study.domain.layouts():
        study.launch(layout, thorough=True)
    while len(study.log) < 4 and (wishes := study.optimizer.proposals()):
        study.launch(wishes[0].config)
    assert {config.engine for config, _ in study.log[2:]} == {fast}


def test_each_value_of_the_users_own_knob_gets_a_launch():
    domain = domain_of(pins=ONE_CONFIG, added={"kernel": list("abcdef")})
    study = Simulation(domain, limited(), lambda config: 2 if config.knobs["kernel"] == "e" else 1).run()
    assert set(study.values("kernel")) == set("abcdef")
    assert study.optimizer.pick()[0].knobs["kernel"] == "e"


@pytest.mark.parametrize("cause", ["unknown", "quality"])
def test_a_value_that_fails_is_soon_left_alone(cause):
    def failure(config):
        return cause if config.knobs["kv-cache-dtype"] == "fp8" else None

    study = Simulation(domain_of(), limited(), failure=failure).run()
    assert 1 <= study.values("kv-cache-dtype").count("fp8") <= (1 if cause == "quality" else 2)
    assert study.share_of_best() > 0.95


def next_night(staleness, speed):
    last = Simulation(domain_of(), limited()).run()
    study = Simulation(last.domain, last.goal, speed, seed=1)
    for config, probes in last.log:
        study.optimizer.recall(config, probes, staleness)
    assert study.optimizer.pick() is None
    study.default = last.optimizer.pick()[0]
    return study.run()


def test_when_nothing_changed_the_champion_alone_is_measured_again():
    assert len(next_night(0.05, lambda _: 1).log) <= 2


def test_after_an_upgrade_earlier_probes_are_only_a_prior():
    study = next_night(0.3, lambda config: 0.6 if config.knobs["kv-cache-dtype"] == "fp8" else 1)
    assert study.optimizer.pick()[0].knobs["kv-cache-dtype"] == "auto"


def test_insisting_yields_every_allowed_configuration_and_then_nothing():
    study = Simulation(domain_of(pins=ONLY_BATCH), limited())
    while wishes := study.optimizer.proposals(lambda each: each.fit.shape.batch != 64, insist=True):
        study.launch(wishes[0].config)
    assert sorted(study.values("max-num-seqs")) == [16, 256, 512, 1024]


def test_insisting_reaches_a_far_corner_of_a_large_space():
    def allowed(candidate):
        shape = candidate.fit.shape
        return (shape.batch, shape.token_budget, shape.graph_batch, shape.prefix_cache) == (16, 512, 0, False)

    assert allowed(Optimizer(domain_of(pins={}), limited()).proposals(allowed, insist=True)[0])


def test_a_launch_that_was_cut_off_can_be_proposed_again():
    study = Simulation(domain_of(pins=ONE_CONFIG), limited()).run()
    study.optimizer.end(study.default, "out_of_time")
    assert study.optimizer.pick() is None
    assert [each.config for each in study.optimizer.proposals()] == [study.default]
