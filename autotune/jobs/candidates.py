"""The configurations that a plan lists: what a study would try first, and the default in each parallel layout."""

import math
from collections.abc import Iterator

from autotune.engines.fit import assess
from autotune.engines.space import Space
from autotune.jobs.fleet import Sizer
from autotune.jobs.planned import PlannedLaunch
from autotune.records import Config
from autotune.search.domain import Candidate, Domain
from autotune.search.goal import Goal
from autotune.search.optimizer import Optimizer
from autotune.sizing import roofline
from autotune.sizing.cards import Card
from autotune.spec.study import StudySpec
from autotune.study.trials.checkpoints import first_launches, owed_layouts

_FIRST_TRIALS = 5


class Candidates:
    def __init__(self, domain: Domain, goal: Goal, seed: int, sizer: Sizer | None = None) -> None:
        self.domain, self._optimizer, self._sizer = domain, Optimizer(domain, goal, seed), sizer
        self.default = domain.candidate(next(next(iter(domain.spaces.values())).first_configs()))
        named = first_launches(self._optimizer, owed_layouts(domain, [], lambda _: True))
        self.first = list(dict.fromkeys([*named, *self._optimizer.proposals(insist=True)]))[:_FIRST_TRIALS]

    def best_first(self, wider: list[Space]) -> list[Candidate]:
        """By the score that is expected of each. Of equals the simplest comes first, and what does not fit last.

        The layouts of `wider` that are larger than a node are listed too.
        """
        every = [*_layouts(self.domain), *self.first, *map(self.domain.candidate, _spanning(wider))]
        every = list({each.key: each for each in every}.values())
        fitting = [each for each in every if not each.ruled_out]
        if not self.domain.is_flat:
            scores = dict(zip(fitting, self._scores(fitting), strict=True))
            fitting.sort(key=lambda each: (-float(f"{scores[each]:.3g}"), self.domain.changes(each.config)))
        return fitting + [each for each in every if each.ruled_out]

    def entry(self, candidate: Candidate) -> PlannedLaunch:
        domain = self.domain
        counts_tokens = self._optimizer.goal.objective in ("goodput", "throughput") and not domain.is_flat
        space, fit = domain.spaces[candidate.config.engine], candidate.fit
        model, card, memory = domain.setting_of(candidate.config).model, space.setting.card, fit.memory
        tight = "memory is tight, so it may not start" if fit.spare_gib < 0 else "fits"
        reason, nodes = candidate.ruled_out or tight, math.ceil(candidate.gpus / card.per_node)
        if nodes > 1 and candidate.gpus <= sum(domain.nodes):
            otherwise = assess(space.engine, candidate.config.knobs, space.setting, candidate.gpus).ruled_out
            reason = f"{needs_nodes(candidate.gpus, card)}; there, {otherwise or 'it would fit'}"
        return PlannedLaunch(
            engine=space.engine.name,
            knobs=candidate.config.knobs,
            flags=space.flags_of(candidate.config),
            fits=not candidate.ruled_out,
            reason=reason,
            gpus_per_replica=candidate.gpus,
            replicas=candidate.replicas,
            nodes=nodes,
            weights_gib=memory.weights_gib,
            activations_gib=memory.activations_gib,
            graphs_gib=memory.graphs_gib,
            runtime_gib=memory.runtime_gib,
            kv_cache_gib=max(memory.kv_cache_gib, 0),
            kv_cache_tokens=fit.kv_cache_tokens,
            max_decode_tok_per_s=roofline.max_decode_tok_per_s(model, card, fit.shape),
            max_prefill_tok_per_s=roofline.max_prefill_tok_per_s(model, card, fit.shape),
            max_interconnect_tok_per_s=roofline.max_link_tok_per_s(model, card, fit.shape),
            expected_tok_per_s=self._scores([candidate])[0] if counts_tokens and not candidate.ruled_out else None,
            lossy=domain.is_lossy(candidate),
            tried_first=candidate in self.first,
            gpus_for_demand=self._sizer.gpus(candidate) if self._sizer else None,
        )

    def _scores(self, candidates: list[Candidate]) -> list[float]:
        """The score that is expected of each. With a demand, it comes from the simulation that sized the fleet."""
        if not self._sizer:
            return list(self._optimizer.predict(candidates))
        tokens = self.domain.lengths.output_tokens
        return [self._sizer.capacity(each) * each.replicas * tokens for each in candidates]


def expected_goal(spec: StudySpec, domain: Domain) -> Goal:
    """Limits that a study would derive from its baseline are derived from the roofline."""
    goal = Goal.of(spec, spec.slo)
    return goal.derived_from(domain.unloaded(_layouts(domain)[0])) if goal.limits is None else goal


def needs_nodes(gpus: int, card: Card) -> str:
    nodes = math.ceil(gpus / card.per_node)
    return f"it needs {nodes} nodes of {card.per_node} x {card.name}, and autotune launches a replica on one node only"


def _layouts(domain: Domain) -> list[Candidate]:
    return sorted(map(domain.candidate, domain.layouts()), key=lambda each: (bool(each.ruled_out), each.gpus))


def _spanning(spaces: list[Space]) -> Iterator[Config]:
    for space in spaces:
        configs = map(space.config, space.layouts())
        per_node = space.setting.card.per_node
        yield from (each for each in configs if space.engine.shape(each.knobs, space.setting).gpus > per_node)
