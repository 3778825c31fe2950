"""What keeps the promise above its rate: more replicas in time, or turning requests away."""

import math
from dataclasses import replace
from typing import Any

from autotune.engines.base import number
from autotune.errors import InputError
from autotune.export.quoting import comments, to_yaml
from autotune.export.recipe import Recipe
from autotune.store.result import Deployment

# An assumption: the fastest growth of traffic that the autoscaler must keep up with.
_DOUBLING_S = 1800
# From a rise in traffic to a new pod: the query's window, a scrape and the autoscaler's own period.
_WINDOW_S, _NOTICING_S = 120, 45
# Kubernetes does not scale until a metric is this far above its threshold.
_TOLERANCE = 1.1
_PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"


def shedding(recipe: Recipe) -> Deployment:
    """The deployment, with the engine's flag that refuses a request which would be late anyway."""
    deployment, engine, version = recipe.deployment, recipe.engine, recipe.installed.version
    if not (deployment.promise and (limit := deployment.promise.queue_limit)):
        raise InputError(
            "This trial has no queue limit, which takes a confirmed study with limits and open arrivals. "
            "Drop --shed-load."
        )
    running = min(math.ceil(deployment.promise.in_flight), limit)
    # Each of SGLang's data-parallel ranks has a queue of its own.
    queues = max(number(deployment.flags, name, 1) for name in ("dp-size", "attn-dp-size"))
    if not (flags := engine.queue_limit(version, running, (limit - running) // queues)):
        raise InputError(
            f"{engine.name} {version} has no flag that limits its queue. "
            f"Drop --shed-load, and let your gateway send each replica at most {limit} requests at a time."
        )
    return replace(deployment, flags=deployment.flags | flags)


def keda(recipe: Recipe) -> str:
    """A ScaledObject. The rate leaves room for a start, and the requests in flight tell when requests get longer."""
    deployment, engine, deployed = recipe.deployment, recipe.engine, recipe.deployed
    if not (promise := deployment.promise):
        raise InputError("This trial has no promised rate to scale by. Choose one that met the limits.")
    start_s = deployment.startup_s or recipe.start_limit_s
    share = 0.5 ** ((start_s + _WINDOW_S + _NOTICING_S) / _DOUBLING_S)
    rate = (deployment.requests_per_s or 0) / deployment.replicas
    target = (deployed and deployed.workload) or {"apiVersion": "apps/v1", "kind": "Deployment", "name": recipe.name}
    # The pods of a Deployment have two more parts in their names, and those of a StatefulSet a number.
    pods = f'{{pod=~"{target["name"]}-([a-z0-9]{{5,10}}-[a-z0-9]{{5}}|[0-9]+)"}}'
    in_flight = " + ".join(f"sum({name}{pods})" for name in (*engine.metrics["running"], *engine.metrics["waiting"]))
    finished = f"sum(rate({engine.name}:e2e_request_latency_seconds_count{pods}[{_WINDOW_S}s]))"
    most = 2 * max(deployment.replicas, (deployed and deployed.replicas) or 1)
    calm = {"scaleDown": {"stabilizationWindowSeconds": min(max(300, round(2 * start_s)), 3600)}}
    spec = {
        "scaleTargetRef": target,
        "minReplicaCount": 1,
        "maxReplicaCount": most,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": calm}},
        "triggers": [
            _trigger("requests-per-second", finished, rate * share),
            _trigger("requests-in-flight", in_flight, promise.in_flight),
        ],
    }
    notes = [
        *recipe.result_notes(),
        f"It adds a replica at {share:.0%} of the promised {rate:.3g} requests/s for each. The rest is room for a "
        f"start of {start_s:.0f} s, if traffic takes {_DOUBLING_S // 60} minutes to double.",
        f"It scales the {target['kind']} {target['name']}, which must run this trial's command. Set the address of "
        "your Prometheus, and the least and the most replicas.",
        *[f"{engine.name} has no metrics without --enable-metrics."] * ("enable-metrics" in engine.tuning_flags),
    ]
    metadata = {"name": target["name"]}
    return comments(notes) + to_yaml(
        {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": metadata, "spec": spec}
    )


def _trigger(name: str, query: str, per_replica: float) -> dict[str, Any]:
    """A query that finds nothing is an error, or a wrong label would scale the deployment down."""
    threshold = f"{float(f'{per_replica / _TOLERANCE:.3g}'):f}".rstrip("0").rstrip(".")
    settings = {"serverAddress": _PROMETHEUS, "query": query, "threshold": threshold, "ignoreNullValues": "false"}
    return {"type": "prometheus", "name": name, "metricType": "AverageValue", "metadata": settings}
