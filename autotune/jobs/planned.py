"""What `autotune plan` answers. These are the keys of its JSON."""

from msgspec import Struct

from autotune.jobs.fleet import PlannedFleet
from autotune.jobs.understood import Understood
from autotune.measure.requests.workload import Workload
from autotune.records import Knobs, Task, Value
from autotune.sizing.cards import Card
from autotune.spec.workload import Rates


class PlannedLaunch(Struct):
    engine: str
    knobs: Knobs
    # The knobs that its command would name.
    flags: Knobs
    fits: bool
    reason: str
    gpus_per_replica: int
    replicas: int
    # The machines that one replica spans. autotune launches only what fits one.
    nodes: int
    # This and the next four are the memory of one GPU.
    weights_gib: float
    activations_gib: float
    graphs_gib: float
    runtime_gib: float
    kv_cache_gib: float
    # This and the three ceilings after it are of one replica.
    kv_cache_tokens: int
    max_decode_tok_per_s: float
    max_prefill_tok_per_s: float
    max_interconnect_tok_per_s: float | None
    # The output tokens/s of all replicas, at a load near the limits.
    expected_tok_per_s: float | None
    lossy: bool = False
    # Whether it is among a study's first trials.
    tried_first: bool = False
    # The GPUs that the demand takes, spare replicas included. None without a demand, or if it holds no load.
    gpus_for_demand: int | None = None


class Recommendation(Struct):
    # With a demand, the first of the fleet. Else the candidate of which most is expected.
    choice: PlannedLaunch
    # Starts one replica, in a shell.
    command: str
    # The study that would put it to the test.
    run: str


class TrafficFacts(Struct):
    requests: int
    # Text alone counts, since only the engine knows the tokens of an image.
    mean_input_tokens: float
    mean_output_tokens: float
    shared_share: float
    span_s: float | None
    # The mean number of images in a request.
    images: float
    conversations: int
    think_s: float
    # The request rates of the whole file, if it has times.
    rates: Rates | None

    @classmethod
    def of(cls, workload: Workload) -> "TrafficFacts":
        lengths = workload.lengths
        return cls(
            requests=len(workload.items),
            mean_input_tokens=workload.mean_input_tokens,
            mean_output_tokens=lengths.output_tokens if workload.task == "generate" else 0,
            shared_share=lengths.shared,
            span_s=workload.items[-1].at_s,
            images=workload.images,
            conversations=len(workload.conversations),
            think_s=lengths.think_s,
            rates=workload.rates,
        )


class Advice(Struct):
    model: str
    parameters: float
    gpu: Card
    gpus: int
    context: int
    workload: str
    limits: str
    # The engine's defaults plus --set, whether or not they fit.
    default: PlannedLaunch
    # What the search would try first, and each parallel size with the other knobs left alone. The best come first.
    candidates: list[PlannedLaunch]
    first_trials: int
    # For each engine, each knob that a study would vary and its values; and those that it moves together.
    space: dict[str, dict[str, list[Value]]]
    bundles: dict[str, dict[str, list[Knobs]]]
    notes: list[str]
    baseline: Understood | None = None
    traffic: TrafficFacts | None = None
    task: Task = "generate"
    # None if nothing fits, or nothing can serve the demand.
    recommendation: Recommendation | None = None
    demand: float | None = None
    # The replicas that a fleet may lose.
    spare: int = 0
    arrivals: str = "poisson"
    # For each card that can serve the demand, cheapest first; and why each of the others cannot.
    fleet: list[PlannedFleet] | None = None
    cannot_serve: dict[str, str] = {}
    # How far off such estimates have been, in words.
    fleet_accuracy: str | None = None
