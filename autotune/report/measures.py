"""The unit of a study's throughput, and the latencies to show. Every page and line takes them from here."""

from dataclasses import dataclass

from autotune.records import Probe
from autotune.spec.limits import Statistic
from autotune.store.result import Result


@dataclass(frozen=True)
class Measures:
    # What `Probe.output_tok_per_s` counts: in short, and in full.
    items: str
    full_items: str
    # Shown if the study limits none. The first is the one to trade against throughput.
    latencies: tuple[Statistic, ...]

    @property
    def rate(self) -> str:
        return f"{self.items}/s"

    @property
    def full_rate(self) -> str:
        return f"{self.full_items}/s"

    def score_unit(self, objective: str) -> str:
        return {"energy": f"{self.items}/J", "latency": "ms"}.get(objective, self.rate)


GENERATION = Measures("tokens", "output tokens", (Statistic("tpot", 95), Statistic("ttft", 95)))
# Embedding and reranking.
POOLING = Measures("inputs", "inputs", (Statistic("e2e", 95), Statistic("e2e", 50)))


def measures_of(result: Result) -> Measures:
    return GENERATION if result.manifest.task == "generate" else POOLING


def measures_in(probe: Probe) -> Measures:
    return GENERATION if probe.inputs_per_s is None else POOLING
