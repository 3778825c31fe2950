"""One engine on a Ray worker, seen from the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from autotune.bench.placement import Place
from autotune.engines import ENGINES
from autotune.measure.prober import LaunchError
from autotune.measure.server import Order
from autotune.measure.telemetry import POWER_WINDOW_S
from autotune.measure.window import Plan
from autotune.records import Knobs, Probe, Startup, Trial
from autotune.study.state import Study

_SALTS_PER_LAUNCH = 1000
# A request at the limits takes a few times as long as an unloaded one, and a probe spans a few requests.
_DEADLINE_REQUESTS = 25
_DEADLINE_WINDOWS = 4


class Replica:
    def __init__(self, study: Study, trial: Trial, place: Place, worker: Any) -> None:
        self._study, self._trial, self._place, self._worker = study, trial, place, worker
        # All trials get the same requests. A confirmation gets fresh ones.
        self._salt = _SALTS_PER_LAUNCH * (trial.number + 1 if trial.role == "confirmation" else 0)
        self.command: list[str] = []

    def start(self) -> Startup:
        study, engine = self._study, ENGINES[self._trial.config.engine]
        node, space, source = (
            study.cluster.nodes[self._place.node],
            study.domain.spaces[engine.name],
            study.setup.source,
        )
        flags: Knobs = {"revision": source.revision} if source.revision else {}
        if engine.loads_folder and source.revision:
            flags = {engine.served_name_flag: source.name}
        flags = {name: value for name, value in flags.items() if space.has(name)} | self._trial.flags
        flags |= {name: value for name, value in engine.tuning_flags.items() if space.has(name)}
        # Offline, no launch waits on the hub; but a draft model or remote code may have files of its own to fetch.
        fetches = any(
            word in name for name in flags for word in ("spec", "tokenizer", "remote-code", "lora", "adapters")
        )
        order = Order(
            engine=engine.name,
            installed=study.setup.installed(node, engine.name),
            model=node.weights if engine.loads_folder else source.name,
            flags=flags,
            environment=node.found.environment | ({} if fetches else {"HF_HUB_OFFLINE": "1"}),
            stall_s=study.spec.stall_s,
            gpus=self._place.gpus,
            cores=self._place.cores,
        )
        self.command = self._trial.command = self._call("start", order)
        startup: Startup = self._call("wait_until_ready", self._salt)
        return startup

    def probe(self, load: float, arrivals: str | None = None) -> Probe:
        study, goal = self._study, self._study.optimizer.goal
        earlier = [probe for trial in (study.baseline, self._trial) if trial for probe in trial.probes]
        fastest_s = min((probe.e2e_ms.p95 / 1000 for probe in earlier if probe.e2e_ms.p95), default=study.end_s)
        slowest_s = max((probe.e2e_ms.p95 or 0 for probe in earlier if goal.meets(probe)), default=0) / 1000
        self._salt += 1
        least_s = POWER_WINDOW_S if goal.objective == "energy" else 0
        plan = Plan(
            load=load,
            arrivals=arrivals or study.spec.pattern,
            salt=self._salt,
            window_s=study.window_s,
            least_s=least_s,
            deadline_s=least_s + _DEADLINE_WINDOWS * (study.window_s + slowest_s) + _DEADLINE_REQUESTS * fastest_s,
            statistics=goal.statistics,
            limits=goal.limits or (),
        )
        began = monotonic()
        probe: Probe = self._call("probe", plan)
        study.probed_in(monotonic() - began)
        return probe

    def texts(self, prompts: list[list[int]], tokens: int) -> list[str]:
        return list(self._call("texts", prompts, tokens))

    def log_likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> list[float] | None:
        scores: list[float] | None = self._call("log_likelihoods", pairs)
        return scores

    def _call(self, method: str, *arguments: object) -> Any:
        cluster, node, halt = self._study.cluster, self._place.node, self._study.halt
        answer = cluster.call(node, getattr(self._worker, method).remote(*arguments), halt)
        # Fetched as we go, so that a lost node leaves most of its log.
        self._study.journal.append_log(self._trial, cluster.call(node, self._worker.new_log.remote(), halt))
        return answer


@contextmanager
def replica_on(study: Study, trial: Trial, place: Place) -> Iterator[Replica]:
    """On leaving, the engine is gone and its log is stored."""
    worker = study.cluster.worker(place.node, study.setup.workload)
    reusable = False
    try:
        yield Replica(study, trial, place, worker)
        reusable = True
    except LaunchError as error:
        reusable = not error.finding.cause.endswith("_lost")
        raise
    finally:
        study.journal.append_log(trial, study.cluster.release(place.node, worker, reusable))
