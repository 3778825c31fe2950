"""What the parts hand each other. A study stores these, so a change here is a change of its format."""

from enum import Enum, StrEnum, auto
from typing import Literal, Self

from msgspec import Struct, json

from autotune.estimates import Capacity, Promise

Value = bool | int | float | str | list[str] | None
Knobs = dict[str, Value]
Verdict = Literal["better", "no_clear_gain", "none_feasible", "unfinished"]
Task = Literal["generate", "embed", "rerank"]
# Why a search ended.
Stop = Literal["converged", "exhausted", "trials", "budget", "no_gpu", "environment"]

MAX_FAILED_SHARE = 0.01
_KEYS = json.Encoder(order="sorted")
# The knob that names another checkpoint of the model. It is no flag of any engine.
CHECKPOINT = "checkpoint"
# Nor is the one that names another image of the engine.
IMAGE = "image"


class Blame(Enum):
    """Whose fault a failure is."""

    CONFIGURATION = auto()
    # It says nothing of the configuration, so the launch is tried again.
    ENVIRONMENT = auto()
    # No configuration of that engine can mend it.
    MODEL = auto()


class Cause(StrEnum):
    """The causes of failure that a study acts on, each with its blame. Any other is the configuration's fault."""

    blame: Blame

    def __new__(cls, name: str, blame: Blame = Blame.CONFIGURATION) -> Self:
        cause = str.__new__(cls, name)
        cause._value_, cause.blame = name, blame
        return cause

    OUT_OF_MEMORY = "out_of_memory"
    HOST_OUT_OF_MEMORY = "host_out_of_memory"
    KV_TOO_SMALL = "kv_too_small"
    CONTEXT_TRUNCATED = "context_truncated"
    BROKEN_INSTALL = "broken_install"
    MISSING_COMPILER = "missing_compiler"
    UNSUPPORTED_GPU = "unsupported_gpu"
    CRASH = "crash"
    KERNEL_CRASH = "kernel_crash"
    NCCL = "nccl"
    BAD_FLAG = "bad_flag"
    BAD_IMAGE = "bad_image"
    BAD_CHECKPOINT = "bad_checkpoint"
    QUALITY = "quality"
    REPETITION = "repetition"
    UNKNOWN = "unknown"
    GPU_BUSY = "gpu_busy", Blame.ENVIRONMENT
    PORT_IN_USE = "port_in_use", Blame.ENVIRONMENT
    WORKER_LOST = "worker_lost", Blame.ENVIRONMENT
    NODE_LOST = "node_lost", Blame.ENVIRONMENT
    DISK_FULL = "disk_full", Blame.ENVIRONMENT
    OUT_OF_TIME = "out_of_time", Blame.ENVIRONMENT
    NOT_LIVE = "not_live", Blame.ENVIRONMENT
    GPU_FAULT = "gpu_fault", Blame.ENVIRONMENT
    RENDEZVOUS = "rendezvous", Blame.ENVIRONMENT
    SLOW_START = "slow_start", Blame.ENVIRONMENT
    STOPPED_EARLY = "stopped_early", Blame.ENVIRONMENT
    PERMISSION_DENIED = "permission_denied", Blame.ENVIRONMENT
    HOST_LIMIT = "host_limit", Blame.ENVIRONMENT
    STALE_CACHE = "stale_cache", Blame.ENVIRONMENT
    MODEL_ACCESS = "model_access", Blame.MODEL
    UNSUPPORTED_MODEL = "unsupported_model", Blame.MODEL
    REMOTE_CODE = "remote_code", Blame.MODEL
    CONTEXT_TOO_LONG = "context_too_long", Blame.MODEL
    DRIVER_MISMATCH = "driver_mismatch", Blame.MODEL
    NO_GPU = "no_gpu", Blame.MODEL
    FABRIC_MANAGER = "fabric_manager", Blame.MODEL
    CORRUPT_CHECKPOINT = "corrupt_checkpoint", Blame.MODEL


MEMORY_CAUSES = (Cause.OUT_OF_MEMORY, Cause.KV_TOO_SMALL, Cause.CONTEXT_TRUNCATED)
# What an install lacks, it may lack for one backend only. If the baseline needs it, no other launch is worth trying.
INSTALL_CAUSES = (Cause.BROKEN_INSTALL, Cause.MISSING_COMPILER, Cause.UNSUPPORTED_GPU)


class Config(Struct, frozen=True):
    """One way to launch one engine. Knobs have the names of its long flags."""

    engine: str
    knobs: Knobs

    @property
    def key(self) -> str:
        return _KEYS.encode([self.engine, self.knobs]).decode()

    @property
    def checkpoint(self) -> str | None:
        """The other checkpoint that it loads; None for the model itself."""
        return str(name) if (name := self.knobs.get(CHECKPOINT)) else None

    @property
    def image(self) -> str | None:
        """The rival image that it runs from; None for the engine as the baseline has it, in a container or not."""
        return str(name) if (name := self.knobs.get(IMAGE)) else None


class Finding(Struct, frozen=True):
    cause: str
    evidence: str
    remedy: str
    severity: Literal["error", "warning", "note"] = "error"
    basis: Literal["seen", "suspected"] = "seen"

    @property
    def blame(self) -> Blame:
        return next((cause.blame for cause in Cause if cause == self.cause), Blame.CONFIGURATION)

    @property
    def is_crash(self) -> bool:
        """Whether an engine died in a way that need not happen again."""
        crashes = Cause.CRASH, Cause.KERNEL_CRASH, Cause.NCCL, Cause.BROKEN_INSTALL, Cause.UNKNOWN
        return self.cause in (*crashes, Cause.OUT_OF_MEMORY, Cause.HOST_OUT_OF_MEMORY)


OUT_OF_TIME = Finding(Cause.OUT_OF_TIME, "The study ended before it was measured.", "Run it again, with time to spare.")


class Percentiles(Struct, frozen=True):
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    mean: float | None = None


class Telemetry(Struct, frozen=True, omit_defaults=True):
    """Means over a probe's window. None where the GPU or the engine does not tell. Shares run from 0 to 1."""

    gpu_busy: float | None = None
    memory_busy: float | None = None
    memory_used_gib: float | None = None
    power_w: float | None = None
    clock_share: float | None = None
    throttled: list[str] = []
    other_processes: int = 0
    host_busy: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_use: float | None = None
    preemptions: float | None = None
    prefix_hit_tokens: float | None = None
    prompt_tokens: float | None = None
    generated_tokens: float | None = None
    draft_tokens: float | None = None
    accepted_tokens: float | None = None
    # Under speculation: the share of the draft tokens that were kept, and the tokens that a step gave a sequence.
    acceptance: float | None = None
    tokens_per_step: float | None = None


class Probe(Struct, frozen=True):
    """One replica measured at one load: users in a closed loop, else requests per second."""

    load: float
    output_tok_per_s: float = 0.0
    ttft_ms: Percentiles = Percentiles()
    tpot_ms: Percentiles = Percentiles()
    e2e_ms: Percentiles = Percentiles()
    # The statistics that the study judges, by name. A failed request counts as endless, and None means endless.
    judged_ms: dict[str, float | None] = {}
    requests_ok: int = 0
    requests_failed: int = 0
    output_tokens: int = 0
    window_s: float = 0.0
    overloaded: bool = False
    errors: dict[str, int] = {}
    notes: list[str] = []
    telemetry: Telemetry = Telemetry()
    # Each request's mean time between two chunks of its stream. It exceeds TPOT where tokens come in bursts.
    gap_ms: Percentiles = Percentiles()
    # The share of the output, in a sample of the answers, that repeats itself.
    repeated: float | None = None
    # Of a model that embeds or reranks. Each vector or score counts as an output token too.
    inputs_per_s: float | None = None

    @property
    def is_too_high(self) -> bool:
        """Whether requests failed at this load, or none was served."""
        sent = self.requests_ok + self.requests_failed
        return self.requests_failed > MAX_FAILED_SHARE * sent or (self.overloaded and not self.requests_ok)

    @property
    def requests_per_s(self) -> float:
        """Its tokens over those of its mean answer, which is steadier than a count of the answers in a window."""
        return self.output_tok_per_s * self.requests_ok / self.output_tokens if self.output_tokens else 0.0


class Startup(Struct, frozen=True):
    """What an engine said about itself while it started."""

    seconds: float = 0.0
    kv_cache_gib: float | None = None
    kv_cache_tokens: int | None = None
    context: int | None = None
    # Knobs to which the engine gave a value of its own.
    actual: Knobs = {}
    # The fast kernels that it does without.
    missing_kernels: list[str] = []


class Memory(Struct, frozen=True):
    """An estimate of where one GPU's memory goes."""

    total_gib: float
    weights_gib: float
    activations_gib: float
    graphs_gib: float
    runtime_gib: float
    kv_cache_gib: float

    @property
    def overhead_gib(self) -> float:
        return self.activations_gib + self.graphs_gib + self.runtime_gib

    @property
    def unused_gib(self) -> float:
        return self.total_gib - self.weights_gib - self.overhead_gib - max(self.kv_cache_gib, 0)


class Reference(Struct, frozen=True):
    """The baseline's greedy continuations of real prompts, which candidates are held against."""

    prompts: list[list[int]]
    continuations: list[list[int]]
    log_likelihoods: list[float] | None
    own_disagreement: float | None
    # The same for prompts that are too long to be scored.
    long: "Reference | None" = None
    # In place of all that, for a model that embeds or reranks: a vector or a score for each of some texts.
    vectors: list[list[float]] | None = None
    # How far its own decode steps are from its prefill, in log-likelihood for each token.
    drift: float = 0.0
    # Its greedy answers to the workload's requests with "images", and to those for "adapters".
    answers: dict[str, list[list[int]]] = {}


QualityMethod = Literal[
    "log_likelihood",
    "decoding_from_the_cache",
    "greedy_agreement",
    "agreement_on_long_prompts",
    "agreement_on_images",
    "agreement_on_adapters",
    "vectors",
    "scores",
]


class Quality(Struct, frozen=True):
    method: QualityMethod
    distance: float
    passed: bool


class Trial(Struct):
    """One launch of one configuration. Times are seconds on the budget's clock."""

    number: int
    config: Config
    role: Literal["default", "candidate", "confirmation"]
    # The knobs that the command names, which leaves out those at the engine's default.
    flags: Knobs
    gpus_per_replica: int
    replicas: int
    lossy: bool = False
    state: Literal["running", "complete", "dropped", "failed"] = "running"
    command: list[str] = []
    devices: list[str] = []
    started_s: float = 0.0
    ended_s: float = 0.0
    memory: Memory | None = None
    startup: Startup | None = None
    quality: Quality | None = None
    probes: list[Probe] = []
    # The probe that is nearest to its capacity. The score is that of the capacity, by the study's objective.
    best: Probe | None = None
    score: float | None = None
    capacity: Capacity | None = None
    # What this one launch would promise. A relaunch has none, since relaunches are judged together.
    promise: Promise | None = None
    bottleneck: str | None = None
    failure: Finding | None = None
    # A confirmation belongs to the search as it stood after this many trials.
    after_trials: int | None = None
    # The trial on whose engine it ran, by a live change of limits. It then had no start of its own.
    live_on: int | None = None
    # Seconds in starts, and in probes and checks, over all its attempts.
    starting_s: float = 0.0
    probing_s: float = 0.0
    # The loads under which its engine died.
    crashed_at: list[float] = []
    # The round of the confirmation to which a relaunch belongs.
    round: int | None = None
    # Whether a relaunch had only half of the GPUs, while its rival had the others.
    side_by_side: bool = False
    # For each probe of a relaunch, each replica's score.
    replica_scores: list[list[float]] = []
    # The failures of single replicas in a relaunch.
    mishaps: list[Finding] = []

    @property
    def blame(self) -> Blame | None:
        return self.failure.blame if self.failure else None

    @property
    def gpu_minutes(self) -> float:
        return len(self.devices) * max(self.ended_s - self.started_s, 0) / 60


class Gain(Struct, frozen=True):
    """A ratio of scores, with its 95% confidence interval."""

    ratio: float
    low: float
    high: float


class Outcome(Struct, frozen=True):
    verdict: Verdict
    reason: str
    winner: int | None = None
    gain: Gain | None = None
    stopped: Stop | None = None
    # For each trial that was relaunched, what those launches showed. None if it held no load in them.
    promises: dict[int, Promise | None] = {}
    # For later simulations: a sample of the requests as a replica of the winner gets them, and a trace's gaps.
    requests: list[list[float]] = []
    gaps: list[float] = []
    # Of a study that ran out of time, the budget that would finish it.
    needed_s: float | None = None


class Image(Struct, frozen=True):
    # As the user gave it.
    name: str
    # With its digest; or its id alone, if the runtime knows no digest.
    pinned: str
    id: str


class Installed(Struct, frozen=True):
    """An engine as it was found. `environment` holds what its launches set, without secrets."""

    executable: str
    version: str
    on_path: bool = True
    environment: dict[str, str] = {}
    # If it runs from an image, `executable` is a command inside that.
    image: Image | None = None
    # The variables that it inherits and that name places on its machine, such as CUDA_HOME.
    host_paths: dict[str, str] = {}


class Histogram(Struct, frozen=True):
    """Of lengths in tokens: for each edge, the share that is no longer."""

    mean: float
    edges: list[float]
    shares: list[float]


class Served(Struct, frozen=True):
    """What a server's metrics said of its requests."""

    engine: str
    requests: int
    inputs: Histogram
    outputs: Histogram
    hit_rate: float
    rate: float | None = None
    notes: list[str] = []
