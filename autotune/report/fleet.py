"""What a result says of its demand: the GPUs and the money that it takes, beside the baseline's."""

import math

from autotune.report.words import MISSING, counted, figure, layout
from autotune.store.fleet import Fleet
from autotune.store.result import Deployment, Result

_CAUTIOUS = 0.85


def money(price: float | None) -> str:
    """In the user's own currency, whichever that is."""
    return MISSING if price is None else f"{price:,.2f}"


def fleet_rows(deployment: Deployment) -> dict[str, str]:
    """The fleet's rows in the table that puts deployments side by side."""
    fleet = deployment.fleet
    return {
        "Replicas for the demand": f"{fleet.replicas:,}" if fleet else MISSING,
        "GPUs for the demand": f"{fleet.gpus:,}" if fleet and fleet.gpus else MISSING,
        "Their price per hour": money(fleet.price_per_hour if fleet else None),
    }


def fleet_sentences(result: Result) -> list[str]:
    winner, baseline = result.winner, result.baseline
    is_unpriced = result.manifest.spec.gpu_price and not result.gpu_price
    unpriced = [f"--gpu-price has no price for {result.manifest.device}."] if is_unpriced else []
    if winner and winner.requests_per_s and (rates := result.manifest.rates):
        unpriced = [rates.needs(winner.requests_per_s / winner.replicas), *unpriced]
    if not (winner and (fleet := winner.fleet)):
        return unpriced
    rival = baseline if baseline and baseline.trial != winner.trial else None
    before = rival.fleet if rival else None
    size = counted(_size(fleet), "GPU" if fleet.gpus else "machine")
    if before:
        size += f" in place of {_size(before):,}" if _size(before) != _size(fleet) else ", as many as with the baseline"
    said = [f"Serving {fleet.demand:g} requests/s takes {size}: {layout(fleet.replicas, fleet.gpus)}."]
    if fleet.price_per_hour:
        is_other = before and before.price_per_hour != fleet.price_per_hour
        instead = f", in place of {money(before.price_per_hour)}" if before and is_other else ""
        said.append(f"That costs {money(fleet.price_per_hour)} an hour{instead}.")
    said.append(f"Each replica is counted at {figure(fleet.max_load_per_replica)} requests/s, and none is spare.")
    if rival and before and (fewer := _at_best_estimate(rival, before)) < _CAUTIOUS * _size(before):
        said.append(f"The baseline's figure is less certain, and it may need only {fewer:,}.")
    if rival and not before:
        said.append("No number of the baseline's replicas would do, since it broke the limits at every load.")
    if rival and before and _size(before) < _size(fleet):
        said.append(f"At this demand the baseline takes fewer. To keep it, export with --trial {rival.trial}.")
    if result.load_unit == "users":
        said.append("The study ran a closed loop, so the allowance for queueing is an estimate.")
    if not winner.confirmations:
        said.append("This rests on one launch in the search, which no relaunch checked.")
    return said + unpriced


def _at_best_estimate(deployment: Deployment, fleet: Fleet) -> int:
    """The fleet's size, were it counted by the estimate of its capacity and not by its promise."""
    assert deployment.promise
    replicas = math.ceil(fleet.demand * deployment.replicas / deployment.promise.estimate)
    return replicas * max(deployment.gpus_per_replica, 1)


def _size(fleet: Fleet) -> int:
    return fleet.gpus or fleet.replicas
