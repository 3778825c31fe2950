"""`autotune compare`: whether one study's winner is faster than another's, or on other cards or weights cheaper."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from autotune.estimates import Estimate
from autotune.records import Gain, Trial
from autotune.sizing.cards import price_of
from autotune.store.changes import changed, upgrades
from autotune.store.fleet import Fleet
from autotune.store.manifest import Manifest
from autotune.store.result import Result
from autotune.study.confirm.verdict import LEAST_GAIN, change, is_regression

_QUESTION = ("model", "objective", "slo", "latency", "arrivals", "concurrency", "rate")


class Cost(Struct):
    """What one study's winner serves and costs. On the CPU, a machine counts as one GPU."""

    study: str
    gpu: str
    checkpoint: str
    lossy: bool
    gpus_per_replica: int
    output_tok_per_s_per_gpu: float
    requests_per_s_per_gpu: float | None
    gpu_price: float | None
    cost_per_million_tokens: float | None
    fleet: Fleet | None


class Comparison(Struct):
    verdict: Literal["better", "no_clear_change", "regression", "cheaper", "dearer", "not_comparable"]
    reason: str
    # The later score over the earlier, for each GPU. In a comparison by cost, the tokens for the same money.
    change: Gain | None
    # Engine, driver, model revision and GPU, each as `what: before -> now`.
    what_changed: list[str]
    # Each study's cost, cheapest first, if all measured the same traffic under the same limits.
    costs: list[Cost] = []
    demand: float | None = None


def other_question(old: Manifest, new: Manifest) -> list[str]:
    """Why the scores of two studies do not measure the same thing."""
    specs = old.spec.stored(), new.spec.stored()
    reasons = changed({name: (specs[0][name], specs[1][name]) for name in _QUESTION})
    reasons += changed({"context": (old.context, new.context)})
    return reasons + ([f"workload: {old.workload} -> {new.workload}"] * (old.workload_digest != new.workload_digest))


def score(result: Result, trial: Trial | None) -> Estimate | None:
    """A trial's score: from its relaunches if it had any, else from the search. None if it held no load."""
    return promise.score if trial and (promise := result.promise(trial)) else None


def winning_trial(result: Result) -> Trial | None:
    return result.trial(result.winner.trial) if result.winner else None


def compare(old: Result, new: Result, trial: Trial | None = None) -> Comparison:
    """The earlier study's winner against the later one's, or against this trial of the later one."""
    upgraded = upgrades(old.manifest, new.manifest)
    before, after = score(old, winning_trial(old)), score(new, trial or winning_trial(new))
    reasons = other_question(old.manifest, new.manifest)
    reasons += [f"{each.study.name} is unfinished" for each in (old, new) if each.was_cut_short and not trial]
    reasons += [] if before else [f"{old.study.name} has no winner"]
    if reasons or not before:
        return _not_comparable(reasons, upgraded)
    if not after:
        return Comparison("regression", "It no longer starts, or meets the limits at no load.", None, upgraded)
    if old.objective in ("goodput", "throughput"):
        after = after.times(max(old.manifest.gpus, 1) / max(new.manifest.gpus, 1))
    moved = change(before, after)
    reason = f"By the best estimates, it scores {moved.ratio:.2f}x as much {_interval(moved)}.{_own_limits(old, new)}"
    better = moved.low > 1 and moved.ratio >= LEAST_GAIN
    return Comparison(
        "regression" if is_regression(moved) else "better" if better else "no_clear_change", reason, moved, upgraded
    )


def compare_all(results: Sequence[Result], settings: dict[str, Any]) -> Comparison:
    """The first study against the cheapest of the others. `settings` may have a `gpu_price` and a `demand` for all."""
    demands = {each.demand for each in results} - {None}
    demand = settings.get("demand") or (demands.pop() if len(demands) == 1 else None)
    old, *others = results = [_with(each, settings | {"demand": demand}) for each in results]
    reasons = [reason for new in others for reason in _other_traffic(old.manifest, new.manifest)]
    reasons += [f"{each.study.name} is unfinished" for each in results if each.was_cut_short]
    costs = [None if reasons else _cost(each) for each in results]
    prices = _prices(results)
    # Where the cards' prices are not all known, their GPUs count alike for the order.
    priced = zip(costs, prices or [1.0] * len(costs), strict=True)
    per_token = [price / cost.output_tok_per_s_per_gpu if cost else math.inf for cost, price in priced]
    order = sorted(range(len(results)), key=per_token.__getitem__)
    place = next(place for place in order if place)
    new = results[place]

    is_rerun = (old.model, old.manifest.device) == (new.model, new.manifest.device)
    if reasons:
        found = _not_comparable(list(dict.fromkeys(reasons)), upgrades(old.manifest, new.manifest))
    elif prices and costs[0] and costs[place] and not is_rerun:
        found = _by_cost(old, new, prices[0] / prices[place])
    else:
        found = compare(old, new)
        found.reason += "" if prices else " To compare the cards by cost, add --gpu-price CARD=PRICE,CARD=PRICE."
    if len(others) > 1 and costs[place]:
        found.reason = f"{new.study.name} is the best of the later studies. {found.reason}"
    return replace(found, costs=[cost for place in order if (cost := costs[place])], demand=demand)


def _not_comparable(reasons: list[str], upgraded: list[str]) -> Comparison:
    return Comparison("not_comparable", f"The studies are not comparable ({'; '.join(reasons)}).", None, upgraded)


def _by_cost(old: Result, new: Result, price_ratio: float) -> Comparison:
    moved = change(_speed(old), _speed(new).times(price_ratio))
    money = "money" if old.gpu_price and new.gpu_price else "GPU time"
    reason = f"For the same {money}, {new.study.name} serves {moved.ratio:.2f}x as much as {old.study.name}"
    reason += f" {_interval(moved)}.{_own_limits(old, new)}"
    upgraded = upgrades(old.manifest, new.manifest)
    if old.model != new.model:
        reason += " Their answers were not compared."
        upgraded = [f"model: {old.model} -> {new.model}", *upgraded]
    verdict: Literal["cheaper", "dearer"] = "cheaper" if moved.ratio > 1 else "dearer"
    return Comparison(verdict if moved.low > 1 or moved.high < 1 else "no_clear_change", reason, moved, upgraded)


def _with(result: Result, settings: dict[str, Any]) -> Result:
    """A study keeps its own price where the new ones name none for its card."""
    price = price_of(result.manifest.device, settings.get("gpu_price")) or result.gpu_price
    return result.with_settings(**settings | {"gpu_price": price})


def _other_traffic(old: Manifest, new: Manifest) -> list[str]:
    """Another tokenizer makes other tokens of the same workload, so between models its description is enough."""
    is_same = old.spec.model != new.spec.model and old.workload == new.workload
    digest = old.workload_digest if is_same else new.workload_digest
    spec = new.spec.model_copy(update={"model": old.spec.model})
    return other_question(old, replace(new, spec=spec, workload_digest=digest))


def _prices(results: Sequence[Result]) -> list[float] | None:
    """Each study's price of a GPU-hour, or None if one lacks it. Studies on one kind of card need no price."""
    prices = [price for each in results if (price := each.gpu_price)]
    if len(prices) == len(results):
        return prices
    return [1.0] * len(results) if len({each.manifest.device for each in results}) == 1 else None


def _cost(result: Result) -> Cost | None:
    if not ((winner := result.winner) and winner.output_tok_per_s):
        return None
    gpus = winner.replicas * max(winner.gpus_per_replica, 1)
    return Cost(
        study=result.study.name,
        gpu=result.manifest.device,
        checkpoint=winner.checkpoint,
        lossy=winner.lossy,
        gpus_per_replica=winner.gpus_per_replica,
        output_tok_per_s_per_gpu=winner.output_tok_per_s / gpus,
        requests_per_s_per_gpu=winner.requests_per_s and winner.requests_per_s / gpus,
        gpu_price=result.gpu_price,
        cost_per_million_tokens=winner.cost_per_million_tokens,
        fleet=winner.fleet,
    )


def _speed(result: Result) -> Estimate:
    """The winner's output tokens/s for each GPU, with the error of its score."""
    cost, scored = _cost(result), score(result, winning_trial(result))
    assert cost and scored
    return scored.times(cost.output_tok_per_s_per_gpu / scored.value)


def _interval(moved: Gain) -> str:
    return f"(95% interval {moved.low:.2f}x to {moved.high:.2f}x)"


def _own_limits(old: Result, new: Result) -> str:
    before, now = old.manifest.limits, new.manifest.limits
    return f" Each derived its own limits ({before}, then {now}); --slo fixes them." if before != now else ""
