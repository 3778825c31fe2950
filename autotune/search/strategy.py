"""The Optuna study that hands out configurations: through our own sampler, or one of Optuna's by name."""

from collections.abc import Callable
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from autotune.records import Config, Trial
from autotune.search.domain import Candidate, Domain
from autotune.search.optimizer import Optimizer
from autotune.search.params import Axes, choice, conclude, distributions, params

_MAX_REJECTS = 200  # A sampler that offers nothing new this many times in a row has run dry.


def axes_of(domain: Domain) -> Axes:
    return {f"{each.engine}/{each.knob}".lstrip("/"): each.values for each in domain.dimensions}


class GuidedSampler(BaseSampler):
    """Samples the optimizer's best proposal, or `granted` if the scheduler has chosen among its proposals."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._axes = optimizer, axes_of(optimizer.domain)
        self.granted: Config | None = None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        engines = self._optimizer.domain.spaces
        return {name: kind for engine in engines for name, kind in distributions(self._axes, engine).items()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        config, self.granted = self.granted or self._optimizer.proposals(insist=True)[0].config, None
        return params(self._axes, config)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Reached only for a knob that has no effect in this configuration."""
        return choice(self._axes[param_name][0])


class Strategy:
    def __init__(self, optimizer: Optimizer, sampler: str, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._optimizer, self._axes = optimizer, axes_of(optimizer.domain)
        samplers: dict[str, Callable[[], BaseSampler]] = {
            "guided": lambda: GuidedSampler(optimizer),
            "tpe": lambda: TPESampler(seed=seed),
            "random": lambda: RandomSampler(seed=seed),
            # Unlike GridSampler, it needs no list of every combination, and handles knobs that belong to one engine.
            "grid": lambda: _Grid(seed=seed),
        }
        self.study = optuna.create_study(direction="maximize", sampler=samplers[sampler]())
        self._asked: dict[str, optuna.Trial] = {}
        self._offered: Candidate | None = None

    def proposals(self, allowed: Callable[[Candidate], bool], insist: bool = False) -> list[Candidate]:
        """What the sampler would launch now, best first."""
        if isinstance(self.study.sampler, GuidedSampler):
            return self._optimizer.proposals(allowed, insist)
        for _ in range(_MAX_REJECTS):
            if self._offered and allowed(self._offered) and not self._optimizer.tried(self._offered.config):
                return [self._offered]
            asked, config = self._ask()
            self._offered = self._optimizer.domain.candidate(config)
            if self._optimizer.tried(config):
                self.study.tell(asked, state=optuna.trial.TrialState.PRUNED)
            elif self._offered.ruled_out or not allowed(self._offered):
                self._offered = None
                conclude(asked, None)
            else:
                self._asked[config.key] = asked
        return []

    def begin(self, config: Config) -> None:
        if config.key not in self._asked:
            if isinstance(self.study.sampler, GuidedSampler):
                self.study.sampler.granted = config
            else:
                self.study.enqueue_trial(params(self._axes, config))
            self._asked[config.key] = self._ask()[0]
        self._optimizer.begin(config)

    def end(self, trial: Trial) -> None:
        conclude(self._asked.pop(trial.config.key), trial)

    def _ask(self) -> tuple[optuna.Trial, Config]:
        asked = self.study.ask()
        engine = str(asked.suggest_categorical("engine", list(self._optimizer.domain.spaces)))
        space = self._optimizer.domain.spaces[engine]
        knobs = {}
        for name, knob in space.knobs.items():
            choices = list(map(choice, knob.values))
            knobs[name] = knob.values[choices.index(asked.suggest_categorical(f"{engine}/{name}", choices))]
        return asked, space.config(knobs)


class _Grid(BruteForceSampler):
    def after_trial(self, *_: Any, **__: Any) -> None:
        """Optuna's would call `study.stop()` at the grid's end, which is an error outside `optimize`."""
