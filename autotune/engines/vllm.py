"""vLLM. Its memory fraction is a share of the whole GPU, and pays for everything."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from autotune.engines.base import LOOPBACK, Engine, Post, Setting, fraction, is_since, number
from autotune.engines.dials import Dials, Send
from autotune.engines.log_lines import last_count, last_number
from autotune.engines.vllm_offers import BATCHED_TOKENS, GRAPH_TOKENS, LOW_LATENCY, grows_cache, offers
from autotune.records import Knobs, Memory, Startup, Task
from autotune.sizing.draft import Method, Speculation
from autotune.sizing.memory import GIB, Shape, forward_gib, graphs_gib, weights_gib
from autotune.spec.command import json_flag
from autotune.spec.deployed.record import SHARED_MEMORY_GIB
from autotune.spec.space import Knob

_RUNTIME_GIB = 0.25
_READY_TIMEOUT_S = 7200  # Its own 600 s is too short for a large model's download and first compile.
_CPU_RUNTIME_GIB = 0.8  # On the CPU the worker's whole process counts.
_LOAD_TIME_BITS = {"fp8": 8, "mxfp8": 8.25, "int8": 8, "nvfp4": 4.5, "bitsandbytes": 4.5}
# These keep the cache in the memory of the replica's own host.
LOCAL_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_BATCHED_ALL_TO_ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
_METHODS: dict[str, Method] = {"mtp": "mtp", "eagle3": "eagle3", "eagle": "eagle", "gram": "ngram", "suffix": "ngram"}


class VllmDials(Dials):
    knobs = ("max-num-batched-tokens", "max-num-seqs", "long-prefill-token-threshold")
    unbounded = ("long-prefill-token-threshold",)
    flags: ClassVar = {"scheduler-cls": "autotune_scheduler.LiveScheduler"}
    plugins = (Path(__file__).with_name("plugin"),)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        # A name that begins with VLLM_ would enter the compile hash.
        paths = filter(None, [*map(str, self.plugins), inherited.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths), "AUTOTUNE_LIMITS": str(self._folder / "limits")}

    def turn(self, knobs: Knobs, send: Send) -> None:
        self._limits = {name: value or 0 for name, value in knobs.items() if value or name in self.unbounded}
        (self._folder / "draft").write_text(json.dumps(self._limits))
        (self._folder / "draft").replace(self._folder / "limits")

    def hold(self) -> bool:
        """Each data-parallel rank answers for itself, once a request has reached it. One refusal is enough."""
        answers = [file.read_text() for file in self._folder.glob("limits.*")]
        return json.dumps(self._limits) in answers and "null" not in answers


class Vllm(Engine):
    name = "vllm"
    version = "0.35.0"
    checked_since = "0.32"
    subcommand = ("serve",)
    module = "vllm.entrypoints.openai.api_server"
    context_flag = "max-model-len"
    default_port = 8000
    negates = True
    reads_dotted_flags = True
    help_flags = ("--help=all", "--help")
    image = "vllm/vllm-openai"
    runs_on_cpu = True
    adapters_flag = "lora-modules"
    needs_nvcc_for = "DeepGEMM, and FlashInfer unless it was installed with --kernels"
    fetches_kernels = ("download-kernels",)
    api_key = "VLLM_API_KEY"
    dials = VllmDials
    picks_marlin_since = "0.32"
    outward = (
        "*-transfer-config *-events-config kv-offloading-backend collect-detailed-traces profiler-config *-save-path "
        "log-config-file logging-config.pylogging_config_file compilation-config.cache_dir engram-config.peer_group_* "
        "data-parallel-*rank data-parallel-*-lb mm-shm-cache-buffer-name uds device-ids "
        "env:VLLM_DP_* env:VLLM_*_HOST env:VLLM_LOGGING_CONFIG_PATH env:VLLM_TORCH_PROFILER_* env:VLLM_*_BUFFER_NAME"
    )
    aliases: ClassVar = {
        "tp": "tensor-parallel-size",
        "pp": "pipeline-parallel-size",
        "dp": "data-parallel-size",
        "dcp": "decode-context-parallel-size",
        "asc": "api-server-count",
        "ac": "attention-config",
        "ep": "enable-expert-parallel",
        "q": "quantization",
        "o": "optimization-level",
        "cc": "compilation-config",
        "sc": "speculative-config",
        "device-memory-utilization": "gpu-memory-utilization",
    }
    environment: ClassVar = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK}
    environment_prefixes = ("VLLM_",)
    tuning_environment: ClassVar = {"VLLM_HOST_IP": LOOPBACK}
    roles: ClassVar = {
        "tp": "tensor-parallel-size",
        "batch": "max-num-seqs",
        "token_budget": "max-num-batched-tokens",
        "memory": "gpu-memory-utilization",
        "eager": "enforce-eager",
        "graph_batch": "max-cudagraph-capture-size",
        "kv_dtype": "kv-cache-dtype",
        "quantization": "quantization",
        "prefix_cache": "enable-prefix-caching",
        "graph_tokens": GRAPH_TOKENS,
        "speculation": "speculative-config",
        "dp_attention": "data-parallel-attention",
        "dcp": "decode-context-parallel-size",
        "attention": "attention-backend",
        "moe": "moe-backend",
        "all_to_all": "all2all-backend",
        "stream_interval": "stream-interval",
        "front_ends": "api-server-count",
    }
    compiled_knobs = (
        "tensor-parallel-size",
        "pipeline-parallel-size",
        "max-num-seqs",
        "max-num-batched-tokens",
        "kv-cache-dtype",
        "dtype",
        "quantization",
        "data-parallel-size",
        "decode-context-parallel-size",
        "enable-expert-parallel",
        "speculative-config",
        GRAPH_TOKENS,
    )
    metrics: ClassVar = {
        "running": ("vllm:num_requests_running",),
        "waiting": ("vllm:num_requests_waiting",),
        "kv_use": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        "preemptions": ("vllm:num_preemptions_total",),
        "prefix_hit_tokens": ("vllm:prefix_cache_hits_total",),
        "prompt_tokens": ("vllm:prompt_tokens_total",),
        "generated_tokens": ("vllm:generation_tokens_total",),
        "draft_tokens": ("vllm:spec_decode_num_draft_tokens_total",),
        "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens_total",),
    }
    flags_in_errors: ClassVar = (  # noqa: SIM905
        "dtype block-size pipeline-parallel-size data-parallel-size data-parallel-size-local "
        "enable-expert-parallel enable-chunked-prefill enable-lora max-lora-rank max-loras kv-cache-memory-bytes "
        "cpu-offload-gb load-format tokenizer-mode trust-remote-code distributed-executor-backend "
        "long-prefill-token-threshold limit-mm-per-prompt compilation-config hf-overrides async-scheduling "
        "enable-eplb mamba-cache-mode"
    ).split()
    faults: ClassVar = {
        "gpu_busy": r"Error in memory profiling",
        "kv_too_small": r"To serve at least one request|exceeds available Mamba cache|requested memory for kv \(-",
        "bad_flag": r"must be greater than or equal to max_num_seqs|is smaller than max_model_len",
        "context_truncated": r"Auto-fit max_model_len: reduced",
        "slow_kernels": r"(FlashInfer|DeepGEMM) (?:kernels are disabled|is not available\. Falling back)",
    }

    def defaults(self, setting: Setting) -> Knobs:
        card = setting.card
        tokens, sequences = 2048, 128 if card.is_cpu else 256
        is_slow = "a100" in card.name.lower() or card.capability == 12.1
        if not card.is_cpu and card.memory_gib >= 70 and not is_slow and setting.since("0.8"):
            tokens, sequences = 16384 if card.memory_gib >= 160 else 8192, 1024
        return {
            "tensor-parallel-size": 1,
            "pipeline-parallel-size": 1,
            "data-parallel-size": 1,
            "decode-context-parallel-size": 1,
            "enable-expert-parallel": False,
            "max-num-seqs": sequences,
            "max-num-batched-tokens": tokens if setting.since("0.8") else None,
            "gpu-memory-utilization": 1.0 if grows_cache(setting) else 0.92 if setting.since("0.20") else 0.9,
            "enforce-eager": False,
            "max-cudagraph-capture-size": None,
            "dtype": "auto",
            "kv-cache-dtype": "auto",
            "quantization": None,
            "enable-prefix-caching": setting.since("0.8"),
            "speculative-config": None,
            "stream-interval": 1,
            "api-server-count": None,
            "mm-encoder-tp-mode": "weights",
            "mm-processor-cache-type": "lru",
            "compilation-config.cudagraph_mm_encoder": False,
        }

    def defaults_beside(self, knobs: Knobs, setting: Setting) -> Knobs:
        defaults = self.defaults(setting)
        if defaults["max-num-batched-tokens"] is None:
            return defaults
        factor = 2 if knobs.get("performance-mode") == "throughput" else 1
        if setting.card.is_cpu:
            factor *= number(knobs, "tensor-parallel-size", 1) * number(knobs, "pipeline-parallel-size", 1)
        experts_apart = knobs.get("enable-expert-parallel") and number(knobs, "data-parallel-size", 1) > 1
        batched = experts_apart and knobs.get("all2all-backend") in _BATCHED_ALL_TO_ALL
        tokens = factor * (BATCHED_TOKENS if batched else number(defaults, "max-num-batched-tokens", 1))
        if knobs.get("enable-chunked-prefill") is False or setting.model.task != "generate":
            tokens = max(tokens, setting.context(knobs, self.context_flag))
        sequences = factor * number(defaults, "max-num-seqs", 1)
        if setting.since("0.12"):
            sequences = min(sequences, number(knobs, "max-num-batched-tokens", tokens))
        return defaults | {"max-num-seqs": sequences, "max-num-batched-tokens": tokens}

    def loads_consolidated(self, model: str, knobs: Knobs) -> bool:
        return knobs.get("load-format") in (None, "auto", "mistral")

    def offers(self, setting: Setting) -> dict[str, Knob]:
        return offers(setting)

    def queue_limit(self, version: str, running: int, waiting: int) -> Knobs:
        """Despite its name, it counts the running requests too, over all data-parallel ranks."""
        return {"max-num-queued-reqs": running + waiting} if is_since(version, "0.29") else {}

    def idle(self, knobs: Knobs) -> list[str]:
        alone = number(knobs, "tensor-parallel-size", 1) == 1
        encoder = ["mm-encoder-tp-mode"] if alone else []
        if number(knobs, "data-parallel-size", 1) > 1:
            return [*encoder, "api-server-count"]  # Each rank has one already.
        return [*encoder, "all2all-backend", LOW_LATENCY, *(["enable-expert-parallel"] if alone else [])]

    def task(self, knobs: Knobs) -> Task | None:
        said = {knobs.get(name) for name in ("runner", "convert", "task")}
        overrides = "".join(str(value) for name, value in knobs.items() if name.startswith("hf-overrides"))
        if said & {"classify", "score"} or "ForSequenceClassification" in overrides:
            return "rerank"
        return "generate" if "generate" in said else "embed" if said & {"pooling", "embed", "embedding"} else None

    def local_flags(self, flags: Knobs) -> set[str]:
        transfer = json_flag(flags, "kv-transfer-config")
        is_local = transfer.get("kv_connector") in LOCAL_CONNECTORS and "secondary_tiers" not in str(transfer)
        return {name for name in flags if name.startswith("kv-transfer-config") and is_local}

    def pinned(self, flags: Knobs, revision: str) -> Knobs:
        """Heads that lie in the model's own checkpoint are loaded from `main`, whatever --revision says."""
        fields, pinned = _speculation_fields(flags), super().pinned(flags, revision)
        if re.search("mtp|dspark", str(fields["method"])) and not (fields["model"] or fields.get("revision")):
            pinned["speculative-config.revision"] = revision
        return pinned

    def start_environment(self, flags: Knobs) -> dict[str, str]:
        """Only several front ends wait with a timeout. The variable enters the compile hash, so the rest go without."""
        has_several = number(flags, "data-parallel-size", 1) > 1 or flags.get("api-server-count") not in (None, 1)
        return {"VLLM_ENGINE_READY_TIMEOUT_S": str(_READY_TIMEOUT_S)} if has_several else {}

    def shm_gib(self, flags: Knobs) -> int:
        """Each data-parallel rank keeps its offloaded KV cache in /dev/shm."""
        if not flags.get("kv-offloading-size"):
            return 0
        offloaded_gib = number(flags, "kv-offloading-size", 0.0) * number(flags, "data-parallel-size", 1)
        return SHARED_MEMORY_GIB + math.ceil(offloaded_gib)

    def shape(self, knobs: Knobs, setting: Setting) -> Shape:
        knobs = self.defaults_beside(knobs, setting) | knobs
        context = setting.context(knobs, self.context_flag)
        batch = number(knobs, "max-num-seqs", 256)
        captured = min(2 * batch, 1024 if 10 <= setting.card.capability < 12 else 512)
        captured = number(knobs, GRAPH_TOKENS, number(knobs, "max-cudagraph-capture-size", captured))
        method, dp = str(knobs["quantization"]).partition("_")[0], number(knobs, "data-parallel-size", 1)
        lora_ranks = number(knobs, "max-loras", 1) * number(knobs, "max-lora-rank", 16)
        return Shape(
            tp=number(knobs, "tensor-parallel-size", 1),
            pp=number(knobs, "pipeline-parallel-size", 1),
            dp=dp,
            # With or without expert parallelism, the experts are cut over all ranks.
            dp_attention=dp > 1 and setting.model.expert_count > 0,
            dcp=number(knobs, "decode-context-parallel-size", 1),
            expert_parallel=bool(knobs["enable-expert-parallel"]),
            refines_blocks=setting.since("0.32"),
            batch=batch,
            # The V0 engine prefilled a whole context at once, unless that was over 32k.
            token_budget=number(knobs, "max-num-batched-tokens", max(context, 2048) if context <= 32768 else 2048),
            context=context,
            dtype=setting.dtype(knobs["dtype"]),
            kv_dtype=setting.kv_dtype(knobs["kv-cache-dtype"]),
            weight_bits=None if setting.model.quantization else _LOAD_TIME_BITS.get(method),
            graph_batch=0 if knobs["enforce-eager"] else captured,
            prefix_cache=bool(knobs["enable-prefix-caching"]),
            speculation=_speculation(knobs, setting),
            lora_ranks=lora_ranks if knobs.get("enable-lora") else 0,
            stream_interval=number(knobs, "stream-interval", 1),
            front_ends=number(knobs, "api-server-count", dp) / dp,
        )

    def memory(self, knobs: Knobs, setting: Setting) -> Memory:
        model, card, shape = setting.model, setting.card, self.shape(knobs, setting)
        weights = weights_gib(model, shape) - (
            number(knobs, "cpu-offload-gb", 0.0) if knobs.get("cpu-offload-gb") else 0
        )
        # Older runners profile a full batch of logits too, through several float32 copies; more when they sorted them.
        logit_bytes = 0 if setting.since("0.29") else 14 if setting.since("0.16") else 38
        sampling = (
            shape.batch * model.vocabulary * logit_bytes + 3 * shape.token_budget * model.hidden * shape.value_bytes
        )
        activations = max(forward_gib(model, shape, shape.token_budget), sampling / GIB)
        graphs = graphs_gib(model, shape)
        runtime = _RUNTIME_GIB + ((1.85 if setting.since("0.16") else 0.4) if shape.tp > 1 else 0)
        if card.is_cpu:
            activations, graphs, runtime = 0, 0, _CPU_RUNTIME_GIB
        budget = card.memory_gib * fraction(self.defaults(setting) | knobs, "gpu-memory-utilization", 0.9)
        if grows_cache(setting):  # It keeps a margin free, whatever the fraction.
            budget = min(budget, card.memory_gib - max(1, 0.75 * activations))
        kv_cache = budget - weights - activations - runtime - (graphs if setting.since("0.21") else 0)
        if isinstance(fixed := knobs.get("kv-cache-memory-bytes"), int):
            kv_cache = fixed / GIB
        return Memory(card.memory_gib, weights, activations, graphs, runtime, kv_cache)

    def objection(self, knobs: Knobs, setting: Setting) -> str | None:
        card, shape = setting.card, self.shape(knobs, setting)
        if setting.lacks(7.5) and setting.since("0.20"):
            return f"vLLM {setting.version} needs compute capability 7.5: use LMDeploy or an older vLLM"
        if shape.kv_dtype.startswith("fp8") and setting.lacks(8.0):
            return "an fp8 KV cache needs compute capability 8.0"
        if shape.weight_bits == 8 and setting.lacks(7.5):
            return "fp8 weights need compute capability 7.5"
        if shape.batch > shape.token_budget:
            return "max-num-seqs may not exceed max-num-batched-tokens"
        if setting.model.task != "generate" and shape.token_budget < shape.context:
            return "a model that embeds or reranks needs a max-num-batched-tokens that holds its context"
        if knobs.get("attention-backend") == "FLASH_ATTN" and shape.kv_bytes < 2 and card.capability < 9:
            return "FlashAttention reads an fp8 KV cache only from compute capability 9.0"
        is_batched = shape.dp_attention and knobs.get("all2all-backend") == "deepep_low_latency"
        if is_batched and setting.since("0.32") and shape.token_budget >= 512 and "env:NVSHMEM_QP_DEPTH" not in knobs:
            return "DeepEP's low-latency mode has no room for so many tokens in a step"
        drafter = shape.speculation.drafter if shape.speculation and shape.speculation.method == "model" else None
        if drafter and drafter.vocabulary != setting.model.vocabulary:
            return "a draft model's vocabulary must be exactly as large as the model's"
        return super().objection(knobs, setting)

    def read_log(self, log: str) -> Startup:
        # The last counts: an extensible cache gets its final size after the warm-up.
        sized = r"(?:Available KV cache memory: |Extended KV cache to \d+ blocks \(|reserved for KV Cache is |set \()"
        blocks = last_count(r"# (?:GPU|cuda) blocks: (\d+)", log)
        return Startup(
            kv_cache_gib=last_number(sized + r"(-?[\d.]+)(?:/[\d.]+\))? ?GiB", log),
            kv_cache_tokens=last_count(r"[GC]PU KV cache size: ([\d,]+) tokens", log) or (blocks and 16 * blocks),
            context=last_count(r"Auto-fit max_model_len: reduced from \d+ to (\d+)", log),
            missing_kernels=self.missing_kernels(log),
        )

    def log_likelihood(self, post: Post, model: str, tokens: list[int], start: int) -> float | None:
        answer = post("/v1/completions", {"model": model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0})
        try:
            scored = (answer or {})["choices"][0]["prompt_logprobs"]
            return float(sum(scored[at][str(tokens[at])]["logprob"] for at in range(start, len(tokens))))
        except (LookupError, TypeError):
            return None


def _speculation_fields(knobs: Knobs) -> dict[str, Any]:
    short = {"method": "spec-method", "model": "spec-model", "num_speculative_tokens": "spec-tokens"}
    return {field: knobs.get(flag) for field, flag in short.items()} | json_flag(knobs, "speculative-config")


def _speculation(knobs: Knobs, setting: Setting) -> Speculation | None:
    if not any(name.startswith("spec") and value for name, value in knobs.items()):
        return None
    fields = _speculation_fields(knobs)
    said = str(fields["method"] or fields["model"]).lower()  # Without a method, it goes by the draft's name.
    method: Method = next((method for word, method in _METHODS.items() if word in said), "model")
    return setting.speculation(method, number(fields, "num_speculative_tokens", 3), fields["model"])
