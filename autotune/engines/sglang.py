"""SGLang. Its memory fraction is a share of the memory free before loading, and pays for weights and KV only."""

import re
from collections.abc import Container
from typing import ClassVar

from autotune.engines.base import LOOPBACK, Engine, Invocation, Post, Setting, fraction, is_since, number
from autotune.engines.dials import Dials, Send
from autotune.engines.log_lines import last_count
from autotune.engines.sglang_offers import offers
from autotune.errors import InputError
from autotune.records import Knobs, Memory, Startup, Task
from autotune.sizing.draft import Method, Speculation
from autotune.sizing.memory import Shape, forward_gib, graphs_gib, weights_gib
from autotune.spec.command import Command
from autotune.spec.space import Knob

_RUNTIME_GIB = 0.6  # The CUDA context, which is gone from the free memory that it measures.
_NCCL_GIB = 1.0
_PREFILL_GRAPHS_MIB = 400  # It allows 8 MiB for each of about fifty prefill sizes.
_DP_ATTENTION_PORTS = range(233, 240)
_METHODS: dict[str, Method] = {"NGRAM": "ngram", "STANDALONE": "model", "EAGLE3": "eagle3"}


class SGLangDials(Dials):
    knobs = ("max-running-requests",)

    @classmethod
    def fit(cls, known_flags: Container[str], knobs: Knobs) -> bool:
        return "max-running-requests-cap" in known_flags and knobs.get("pp-size") in (None, 1)

    def turn(self, knobs: Knobs, send: Send) -> None:
        body = {"server_args": {"max_running_requests_cap": knobs["max-running-requests"]}}
        self._answer = send("/set_internal_state", body)

    def hold(self) -> bool:
        """It answers with a list that says, for each scheduler, whether that took the value."""
        return "true" in self._answer and "false" not in self._answer


class SGLang(Engine):
    name = "sglang"
    version = "1.0.1"
    checked_since = "1.0"
    subcommand = ("serve",)
    module = "sglang.launch_server"
    subcommand_since = "0.5.5"
    model_flag = "model-path"
    context_flag = "context-length"
    default_port = 30000
    ready_path = "/ready"  # Its /health generates a token.
    image = "lmsysorg/sglang"
    adapters_flag = "lora-paths"
    tools_need_parser = False
    loads_folder = True  # Offline, the hub's client refuses a download that left out other formats' files.
    aliases: ClassVar = {
        "model": "model-path",
        "tp": "tp-size",
        "tensor-parallel-size": "tp-size",
        "pipeline-parallel-size": "pp-size",
        "dp": "dp-size",
        "data-parallel-size": "dp-size",
        "ep": "ep-size",
        "expert-parallel-size": "ep-size",
        "attention-data-parallel-size": "attn-dp-size",
        "decode-context-parallel-size": "dcp-size",
    }
    environment: ClassVar = {"SGLANG_HOST_IP": LOOPBACK}
    environment_prefixes = ("SGLANG_", "SGL_")
    # Otherwise SIGTERM waits for open requests. Releases before 1.0 call it SGL_FORCE_SHUTDOWN, which 1.0 refuses.
    tuning_environment: ClassVar = {"SGLANG_FORCE_SHUTDOWN": "1", "SGLANG_HOST_IP": LOOPBACK}
    api_key = "--api-key"
    dials = SGLangDials
    outward = (
        "kv-events-config enable-trace trace-modules spec-trace-dir *forward-pass-metrics* export-metrics-to-file* "
        "log-requests-target hicache-storage-* *lmcache* *flexkv* disaggregation-* decoupled-spec-* remote-instance-* "
        "weight-cache-* modelopt-*save-path modelopt-export-path file-storage-path sidecar* grpc-mode base-gpu-id "
        "gpu-id-step ple-offload-dir env:SGLANG_*_STATUS_TARGET env:SGLANG_*_PROFILER_DIR env:SGLANG_*_RECORDER_DIR "
        "env:SGLANG_*_URL"
    )
    tuning_flags: ClassVar = {"enable-metrics": True}
    roles: ClassVar = {
        "tp": "tp-size",
        "batch": "max-running-requests",
        "token_budget": "chunked-prefill-size",
        "memory": "mem-fraction-static",
        "eager": "cuda-graph-backend-decode",
        "graph_batch": "cuda-graph-max-bs-decode",
        "kv_dtype": "kv-cache-dtype",
        "quantization": "quantization",
        "prefix_cache": "disable-radix-cache",
        "speculation": "speculation",
        "dp_attention": "data-parallel-attention",
        "dcp": "dcp-size",
        "attention": "attention-backend",
        "moe": "moe-runner-backend",
        "all_to_all": "moe-a2a-backend",
        "stream_interval": "stream-interval",
        "front_ends": "tokenizer-worker-num",
    }
    metrics: ClassVar = {
        "running": ("sglang:num_running_reqs",),
        "waiting": ("sglang:num_queue_reqs",),
        "kv_use": ("sglang:token_usage",),
        "preemptions": ("sglang:num_retracted_requests_total",),
        "prefix_hit_tokens": ("sglang:cached_tokens_total",),
        "prompt_tokens": ("sglang:prompt_tokens_total",),
        "acceptance": ("sglang:spec_accept_rate",),
        "tokens_per_step": ("sglang:spec_accept_length",),
    }
    flags_in_errors: ClassVar = (  # noqa: SIM905
        "dtype dp-size ep-size pp-size page-size max-total-tokens max-prefill-tokens max-mamba-cache-size "
        "mamba-full-memory-ratio cuda-graph-max-bs enable-dp-attention speculative-algorithm "
        "speculative-eagle-topk disable-cuda-graph lora-paths max-lora-rank deepep-mode load-format tokenizer-mode "
        "trust-remote-code cpu-offload-gb dist-init-addr"
    ).split()
    faults: ClassVar = {
        "kv_too_small": r"increase --mem-fraction-static|leave no GPU memory for the KV cache",
        "out_of_memory": r"graph failed: CUDA out of memory",
        "hang": r"Watchdog timeout \(self",
        "gpu_busy": r"The memory capacity is unbalanced",
        "port_in_use": r"is used by a process already",
    }

    def ready_path_at(self, version: str) -> str:
        """Up to 0.5.19 there is no /ready. Every build has /health, so that serves for one of unknown age."""
        release = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
        return self.ready_path if release and tuple(map(int, release.groups())) > (0, 5, 19) else "/health"

    def defaults(self, setting: Setting) -> Knobs:
        gib = setting.card.memory_gib
        return {
            "tp-size": 1,
            "pp-size": 1,
            "ep-size": 1,
            "dcp-size": 1,
            "max-running-requests": None,
            "chunked-prefill-size": 2048 if gib < 20 else 4096 if gib < 60 else 8192 if gib < 160 else 16384,
            "mem-fraction-static": None,
            "cuda-graph-max-bs-decode": None,
            "enable-mixed-chunk": False,
            "dtype": "auto",
            "kv-cache-dtype": "auto",
            "quantization": None,
            "disable-radix-cache": False,
            "speculative-algorithm": None,
            "stream-interval": 1,
            "tokenizer-worker-num": 1,
            "mm-enable-dp-encoder": False,
            "mm-processor-worker-num": None,
        }

    def understand(self, command: Command) -> Invocation:
        own = super().understand(command)
        has_flags = command.flags or any(name.startswith("-") for name in command.withheld)
        if not has_flags and command.words[1] == "serve" and re.fullmatch(r"\w[\w.-]*/[\w.-]+", own.model or ""):
            raise InputError(
                f"With no flags, `sglang serve {own.model}` may run a built-in recipe, whose settings autotune cannot "
                "see. Give the command that it prints with --dry-run, or add a flag such as --tp-size 1."
            )
        return own

    def loads_consolidated(self, model: str, knobs: Knobs) -> bool:
        only_native = re.search("mistral-large-3|mistral-small-4|leanstral", model.lower())
        return (knobs.get("load-format") or "auto") in (("auto", "mistral") if only_native else ("mistral",))

    def offers(self, setting: Setting) -> dict[str, Knob]:
        return offers(setting)

    def queue_limit(self, version: str, running: int, waiting: int) -> Knobs:
        """Every request passes through the queue, so 0 would refuse them all."""
        return {"max-queued-requests": max(waiting, 1)} if is_since(version, "0.5.23") else {}

    def idle(self, knobs: Knobs) -> list[str]:
        return ["moe-a2a-backend", "mm-enable-dp-encoder"] if number(knobs, "tp-size", 1) == 1 else []

    def adapted(self, model: str, adapter: str) -> str:
        return f"{model}:{adapter}"

    def task(self, knobs: Knobs) -> Task | None:
        return "embed" if knobs.get("is-embedding") else None

    def flags_for(self, task: Task) -> Knobs:
        """Unless told, it takes an embedding model with a decoder's architecture for one that writes."""
        return {} if task == "generate" else {"is-embedding": True}

    def side_ports(self, flags: Knobs) -> range:
        return _DP_ATTENTION_PORTS if _attention_ranks(flags) > 1 else range(0)

    def shape(self, knobs: Knobs, setting: Setting) -> Shape:
        knobs = self.defaults(setting) | knobs
        tp, context = number(knobs, "tp-size", 1), setting.context(knobs, self.context_flag)
        speculation, ranks = _speculation(knobs, setting), _attention_ranks(knobs)
        # Its limits are for all attention ranks together.
        batch = max(number(knobs, "max-running-requests", 48 if speculation else 2048 * ranks) // ranks, 1)
        captured = batch if knobs["max-running-requests"] and setting.since("1.0") else _graph_batch(setting, tp)
        eager = knobs.get("disable-cuda-graph") or knobs.get("disable-decode-cuda-graph")
        eager = eager or knobs.get("cuda-graph-backend-decode") == "disabled"
        lora_ranks = number(knobs, "max-loras-per-batch", 8) * number(knobs, "max-lora-rank", 16)
        unchunked = knobs["chunked-prefill-size"] == -1
        return Shape(
            tp=max(tp // ranks, 1),
            pp=number(knobs, "pp-size", 1),
            dp=ranks if ranks > 1 else number(knobs, "dp-size", 1),
            dp_attention=ranks > 1,
            dcp=number(knobs, "dcp-size", 1),
            expert_parallel=number(knobs, "ep-size", 1) > 1 or knobs.get("moe-a2a-backend") not in (None, "none"),
            batch=batch,
            token_budget=16384 if unchunked else max(number(knobs, "chunked-prefill-size", 8192) // ranks, 1),
            context=context,
            dtype=setting.dtype(knobs["dtype"]),
            kv_dtype=setting.kv_dtype(knobs["kv-cache-dtype"]),
            weight_bits=8 if knobs["quantization"] == "fp8" and not setting.model.quantization else None,
            graph_batch=0
            if eager
            else number(knobs, "cuda-graph-max-bs-decode", number(knobs, "cuda-graph-max-bs", captured)),
            prefix_cache=not knobs["disable-radix-cache"],
            speculation=speculation,
            lora_ranks=lora_ranks if knobs.get("enable-lora") or knobs.get("lora-paths") else 0,
            stream_interval=number(knobs, "stream-interval", 1),
            front_ends=number(knobs, "tokenizer-worker-num", 1),
        )

    def memory(self, knobs: Knobs, setting: Setting) -> Memory:
        model, total, shape = setting.model, setting.card.memory_gib, self.shape(knobs, setting)
        ranks = shape.pooled_ranks
        reserve_mib = 512 + 1.5 * max(shape.token_budget * ranks, 2048) + 128 * shape.tp * ranks * shape.pp
        if shape.dp_attention:  # Each rank's graphs are padded for the tokens of all.
            reserve_mib += shape.graph_batch * ranks * (4.5 if shape.graph_batch > 300 else 3)
        reserve_gib = max((reserve_mib + 2 * shape.graph_batch + _PREFILL_GRAPHS_MIB) / 1024, 10 if total > 60 else 0)
        runtime = _RUNTIME_GIB + (_NCCL_GIB if shape.tp * ranks > 1 else 0)
        weights = weights_gib(model, shape)
        kv_cache = (total - runtime) * fraction(knobs, "mem-fraction-static", 1 - reserve_gib / total) - weights
        activations = forward_gib(model, shape, shape.token_budget)
        return Memory(total, weights, activations, graphs_gib(model, shape), runtime, kv_cache)

    def objection(self, knobs: Knobs, setting: Setting) -> str | None:
        shape = self.shape(knobs, setting)
        if setting.lacks(7.5):
            return "SGLang needs compute capability 7.5"
        if (shape.kv_dtype.startswith("fp8") or shape.weight_bits) and setting.lacks(8.0):
            return "fp8 needs compute capability 8.0"
        tp = number(knobs, "tp-size", 1)
        if tp % number(knobs, "ep-size", 1):
            return "ep-size must divide tp-size"
        if tp % shape.pooled_ranks:
            return "the data-parallel size of attention must divide tp-size"
        if shape.speculation and shape.dcp > 1 and knobs.get("attention-backend") == "trtllm_mla":
            return "trtllm_mla does not speculate with decode context parallelism"
        if shape.speculation and shape.pp > 1:
            return "SGLang does not speculate with pipeline parallelism"
        if shape.speculation and shape.speculation.method in ("ngram", "model") and shape.dp_attention:
            return "SGLang has neither n-gram speculation nor draft models with data-parallel attention"
        return super().objection(knobs, setting)

    def read_log(self, log: str) -> Startup:
        # For want of KV cache, of a hybrid model's state cache, or of CUDA graphs.
        lowered = r"max_running_requests (?:was reduced from the requested \d+ to|is capped to|\d+ ->) (\d+)"
        running = min(map(int, re.findall(lowered, log)), default=None)
        return Startup(
            kv_cache_tokens=last_count(r"max_total_num_tokens=(\d+)", log),
            context=last_count(r"max_total_num_tokens=.*\bcontext_len=(\d+)", log),
            actual={"max-running-requests": running} if running else {},
        )

    def log_likelihood(self, post: Post, model: str, tokens: list[int], start: int) -> float | None:
        answer = post(
            "/v1/completions", {"model": model, "prompt": tokens, "max_tokens": 1, "echo": True, "logprobs": 1}
        )
        try:
            scored = (answer or {})["choices"][0]["logprobs"]["token_logprobs"]
            return float(sum(scored[at] for at in range(start, len(tokens))))
        except (LookupError, TypeError):
            return None


def _attention_ranks(knobs: Knobs) -> int:
    return number(knobs, "dp-size" if knobs.get("enable-dp-attention") else "attn-dp-size", 1)


def _speculation(knobs: Knobs, setting: Setting) -> Speculation | None:
    if not (algorithm := knobs["speculative-algorithm"]):
        return None
    draft = knobs.get("speculative-draft-model-path")
    method = _METHODS.get(str(algorithm).upper(), "eagle" if draft else "mtp")
    width = number(knobs, "speculative-num-draft-tokens", 12 if method == "ngram" else 4)
    return setting.speculation(method, number(knobs, "speculative-num-steps", max(width - 1, 1)), draft, width)


def _graph_batch(setting: Setting, tp: int) -> int:
    gib = setting.card.memory_gib
    if gib < 20:
        return 8
    if gib >= 60:
        return 256 if gib < 160 and tp < 4 else 512
    return 160 if tp >= 4 else 128 if setting.since("1.0") else 48 if gib < 35 else 32
