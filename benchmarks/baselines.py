"""The searches that other tuners run, for comparison. Each goes on until `done` says so or it runs out of trials."""

import json
from collections.abc import Callable

import numpy as np
import optuna
from optuna.samplers import TPESampler
from optuna.trial import TrialState
from problems import Bench, Problem, size

from autotune.records import Knobs

Done = Callable[[], bool]
TRIALS = 100
ASKS = 500  # A sweep asks again, free of charge, when TPE repeats itself.


def tpe_restart(problem: Problem, bench: Bench, seed: int, done: Done) -> None:
    """A launch for each measurement, with the load as a knob, the limit as a constraint and crashes as FAIL."""
    study = new_study(seed)
    every_load = sorted({load for _, loads in problem.offered.values() for load in loads})
    for _ in range(TRIALS):
        if done():
            return
        trial = study.ask()
        found, load = (
            problem.find(suggest(problem, trial)),
            every_load[trial.suggest_int("load", 0, len(every_load) - 1)],
        )
        figures = bench.probe(load) if found and load in found[1] and bench.launch(found[0]) else None
        if found and figures:
            trial.set_constraint("tpot", figures[1] - problem.limit_ms)
            study.tell(trial, figures[0] / size(found[0]))
        else:
            study.tell(trial, state=TrialState.FAIL)


def random_sweep(problem: Problem, bench: Bench, seed: int, done: Done) -> None:
    offered = list(problem.offered.values())
    for place in np.random.default_rng(seed).permutation(len(offered)):
        if done():
            return
        _sweep(problem, bench, *offered[place])


def tpe_sweep(problem: Problem, bench: Bench, seed: int, done: Done) -> None:
    study = new_study(seed)
    scores: dict[str, float] = {}
    for _ in range(ASKS):
        if done():
            return
        trial = study.ask()
        found = problem.find(suggest(problem, trial))
        name = json.dumps(trial.params)
        if name not in scores:
            scores[name] = _sweep(problem, bench, *found) if found else 0
        study.tell(trial, scores[name])


def new_study(seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(direction="maximize", sampler=TPESampler(seed=seed))


def suggest(problem: Problem, trial: optuna.Trial) -> Knobs:
    return {name: values[trial.suggest_categorical(name, range(len(values)))] for name, values in problem.axes.items()}


def _sweep(problem: Problem, bench: Bench, knobs: Knobs, loads: list[int]) -> float:
    """One launch, bisected for the highest load within the limit."""
    best, low, high = 0.0, 0, len(loads) - 1 if bench.launch(knobs) else -1
    while low <= high:
        middle = (low + high) // 2
        figures = bench.probe(loads[middle])
        if figures and figures[1] <= problem.limit_ms:
            best, low = max(best, figures[0] / size(knobs)), middle + 1
        else:
            high = middle - 1
    return best


BASELINES = {each.__name__: each for each in (tpe_restart, random_sweep, tpe_sweep)}
