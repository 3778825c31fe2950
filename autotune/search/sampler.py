"""The Optuna samplers: ours, and Optuna's own behind a filter for what cannot run. All read the study's trials."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune.records import Config, Trial
from autotune.search.domain import Candidate
from autotune.search.frozen import distributions, record_of
from autotune.search.optimizer import Allowed, Optimizer, Price
from autotune.search.params import Params, axes_of, config_of, params

_DRAWS = 20  # A sampler that offers nothing new this many times in a row has run dry.


@dataclass(frozen=True)
class Opening:
    """What the study could launch now."""

    allowed: Allowed = lambda _: True
    # Whether to launch even what promises too little.
    insist: bool = False
    # Of proposals, best first, the one that the free GPUs should take.
    place: Callable[[Sequence[Candidate]], Candidate | None] = lambda proposals: proposals[0]
    price: Price = lambda _: 0
    # The only configurations to weigh, if not all are.
    among: Sequence[Config] | None = None


class Sampler(BaseSampler):
    """An asked trial cannot be taken back, so `has_next` tells beforehand whether there is anything to sample."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.domain = optimizer, optimizer.domain
        self._axes = axes_of(self.domain)
        self._distributions = distributions(self._axes)
        self._finished: dict[int, Trial | None] = {}
        self._nameable: dict[str, bool] = {}
        self._next: Candidate | None = None

    def has_next(self, study: optuna.Study, opening: Opening) -> bool:
        def allowed(candidate: Candidate) -> bool:
            # A champion may carry values that the space no longer has, and no parameters can name those.
            return opening.allowed(candidate) and self._has_params(candidate)

        self.read(study)
        proposals = self._proposals(study, replace(opening, allowed=allowed))
        self._next = opening.place(proposals) if proposals else None
        return self._next is not None

    def read(self, study: optuna.Study) -> Optimizer:
        """The optimizer, with the study's trials as its history."""
        records = []
        for frozen in study.get_trials(deepcopy=False):
            if frozen.state.is_finished() and frozen.number not in self._finished:
                self._finished[frozen.number] = record_of(frozen)
            records.append(self._finished.get(frozen.number) or record_of(frozen))
        self.optimizer.update(filter(None, records))
        return self.optimizer

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if self._next is None:
            self.has_next(study, Opening(insist=True))
        chosen, self._next = self._next, None
        return params(self._axes, chosen.config) if chosen else {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Reached only for a knob that has no effect in this configuration."""
        return param_distribution.to_external_repr(0)

    def _has_params(self, candidate: Candidate) -> bool:
        if candidate.key not in self._nameable:
            named = config_of(self.domain, params(self._axes, candidate.config))
            self._nameable[candidate.key] = named == candidate.config
        return self._nameable[candidate.key]

    @abstractmethod
    def _proposals(self, study: optuna.Study, opening: Opening) -> list[Candidate]: ...


class GuidedSampler(Sampler):
    def _proposals(self, study: optuna.Study, opening: Opening) -> list[Candidate]:
        return self.optimizer.proposals(opening.allowed, opening.insist, opening.price, opening.among)


class FilteredSampler(Sampler):
    """Draws from Optuna's sampler until it gives something new that can run. When that runs dry, takes what is left."""

    def __init__(self, optimizer: Optimizer, inner: BaseSampler | None) -> None:
        super().__init__(optimizer)
        self._inner = inner
        self._drawn: list[Candidate] = []

    def _proposals(self, study: optuna.Study, opening: Opening) -> list[Candidate]:
        # A draw that found no room comes first, or small launches would be favoured.
        offers = itertools.chain(self._drawn, self._draws(study), self.optimizer.scan())
        new = (each for each in offers if not each.ruled_out and not self.optimizer.tried(each.config))
        self._drawn = list(itertools.islice(filter(opening.allowed, new), 1))
        return [each for each in self._drawn if opening.among is None or each.config in opening.among]

    def _draws(self, study: optuna.Study) -> Iterator[Candidate]:
        if (inner := self._inner) is None:
            return
        blank = create_trial(state=TrialState.RUNNING)
        for _ in range(_DRAWS):
            drawn: Params = inner.sample_relative(study, blank, inner.infer_relative_search_space(study, blank))
            for name, distribution in self._distributions.items():
                if name not in drawn and (name == "engine" or name.startswith(f"{drawn['engine']}/")):
                    drawn[name] = inner.sample_independent(study, blank, name, distribution)
            yield self.domain.candidate(config_of(self.domain, drawn))


def sampler_named(name: str, optimizer: Optimizer, seed: int) -> Sampler:
    if name == "guided":
        return GuidedSampler(optimizer)
    inner = {"tpe": TPESampler(seed=seed, constant_liar=False), "random": RandomSampler(seed=seed), "grid": None}
    return FilteredSampler(optimizer, inner[name])
