"""LMDeploy, with both its backends. Its memory fraction is a share of what the weights leave, and pays for KV only."""

import math
import re
from typing import ClassVar

from autotune.engines.base import Engine, Json, Post, Setting, fraction, is_since, number
from autotune.engines.log_lines import last_count, last_number
from autotune.engines.offers import DRAFT_DEPTHS, bundle, mtp_depths
from autotune.records import Knobs, Memory, Startup
from autotune.sizing.draft import Method, Speculation
from autotune.sizing.memory import GIB, Shape, forward_gib, graphs_gib, weights_gib
from autotune.spec.client_request import ClientRequest
from autotune.spec.space import Knob

_RUNTIME_GIB = 0.6  # The CUDA context, which is gone from the free memory that it measures.
_NCCL_GIB = 1.0
_KV_DTYPES = {"0": "auto", "none": "auto", "4": "int4", "8": "int8", "16": "fp8", "17": "fp8_e5m2", "42": "turbo_quant"}
# The families for which it has each kind of speculation.
_MTP_ALGORITHMS = dict.fromkeys(
    ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), "deepseek_mtp"
)
_MTP_ALGORITHMS |= {"qwen3_5": "qwen3_5_mtp", "qwen3_5_moe": "qwen3_5_mtp", "hy_v3": "hy3_mtp"}
_EAGLE_FAMILIES = {"eagle": ("llama",), "eagle3": ("llama", "kimi_k2")}


class LMDeploy(Engine):
    name = "lmdeploy"
    version = "0.18.0"
    checked_since = "0.18"
    subcommand = ("serve", "api_server")
    host_flag = "server-name"
    port_flag = "server-port"
    served_name_flag = "model-name"
    context_flag = "session-len"
    default_port = 23333
    reads_config_file = False
    image = "openmmlab/lmdeploy"
    loads_folder = True  # Given a hub id, it wants every file of the repository.
    # Its wheel is built for CUDA 12, and from 2.11 torch's is for 13. Their two NCCL wheels would overwrite each other.
    constraints = ("torch<2.11",)
    ray_sizes = ("tp", "dp", "ep")
    always_compiles = False  # TurboMind's kernels are in the wheel.
    always_scores = False
    needs_marlin = False
    pools = False
    adapters_flag = "adapters"
    environment_prefixes = ("LMDEPLOY_", "TM_")
    outward = "kv-transfer-config env:LMDEPLOY_LOG_FILE env:LMDEPLOY_PROFILE_* env:LMDEPLOY_RAY_*"
    api_key = "--api-keys"
    gauge_lag_s = 10
    # It logs its capacity only at INFO, where it would also log every prompt.
    tuning_flags: ClassVar = {"log-level": "INFO", "max-log-len": 0}
    roles: ClassVar = {
        "tp": "tp",
        "batch": "max-batch-size",
        "token_budget": "max-prefill-token-num",
        "memory": "cache-max-entry-count",
        "eager": "eager-mode",
        "kv_dtype": "quant-policy",
        "prefix_cache": "enable-prefix-caching",
        "speculation": "speculation",
    }
    metrics: ClassVar = {
        "running": ("lmdeploy:num_requests_running",),
        # What its batch has no room for waits in the API server, before the engine sees it.
        "waiting": ("lmdeploy:num_requests_waiting", "lmdeploy:num_api_requests_waiting"),
        "kv_use": ("lmdeploy:gpu_cache_usage_perc",),
        "prefix_hit_tokens": ("lmdeploy:cached_tokens_total",),
        "prompt_tokens": ("lmdeploy:prompt_tokens_total",),
        "generated_tokens": ("lmdeploy:generation_tokens_total",),
        "draft_tokens": ("lmdeploy:spec_decode_num_draft_tokens_total",),
        "accepted_tokens": ("lmdeploy:spec_decode_num_accepted_tokens_total",),
    }
    flags_in_errors: ClassVar = ["dtype", "model-format", "distributed-executor-backend", "trust-remote-code"]
    faults: ClassVar = {
        "kv_too_small": r"No enough gpu memory for kv cache|cache out of memory, no request can be admitted",
        "out_of_memory": r"No enough gpu memory for runtime|Warm-up for \d+ tokens failed|CUDA runtime error: out of",
        "bad_parallelism": r"no valid parallel config|head_num % tp_size|num_attention_heads % tp",
        "bad_flag": r"invalid (cache_max_entry_count|quant_policy)",
        "backend_fallback": r"Fallback to pytorch|not supported by turbomind",
        "slow_kernels": r"For higher performance, please install (FlashAttention-3)",
    }

    def defaults(self, setting: Setting) -> Knobs:
        card, recent = setting.card.name.lower(), setting.since("0.8")
        batch = 128
        if re.search("a[18]00", card):
            batch = 384 if recent else 256
        elif re.search("h[128]00|l20y" if recent else "h[18]00", card):
            batch = 1024 if recent else 512
        return {
            "tp": 1,
            "backend": "turbomind",
            "max-batch-size": batch,
            "max-prefill-token-num": 8192,
            "cache-max-entry-count": 0.8,
            "eager-mode": False,
            "dtype": "auto",
            "quant-policy": 0,
            "enable-prefix-caching": False,
            "vision-max-batch-size": 1,
        }

    def image_tag(self, release: str) -> str:
        return f"v{release}-cu12.8" if is_since(release, "0.12") else f"v{release}-cu12"

    def offers(self, setting: Setting) -> dict[str, Knob]:
        family = setting.model.family
        ways: list[Knobs] = [
            {"speculative-algorithm": _MTP_ALGORITHMS[family], "speculative-num-draft-tokens": depth}
            for depth in mtp_depths(setting.model)
            if family in _MTP_ALGORITHMS
        ]
        ways += [
            {
                "speculative-algorithm": draft.method,
                "speculative-draft-model": draft.name,
                "speculative-num-draft-tokens": depth,
            }
            for draft in setting.drafts
            for depth in DRAFT_DEPTHS
            if family in _EAGLE_FAMILIES.get(draft.method, ()) and not draft.speculators_format
        ]
        return {
            "speculation": bundle([{"backend": "pytorch", **way} for way in ways], ["real_text"], ["speculative-*"])
        }

    def shape(self, knobs: Knobs, setting: Setting) -> Shape:
        knobs = self.defaults(setting) | knobs
        batch, policy = number(knobs, "max-batch-size", 128), str(knobs["quant-policy"])
        tp, dp, ep, cp = (number(knobs, name, 1) for name in ("tp", "dp", "ep", "cp"))
        # TurboMind takes up to this many of the GPUs that it sees. In PyTorch's backend the three sizes overlap.
        spread = 0 if knobs["backend"] == "pytorch" else min(dp * tp * math.gcd(cp, ep), setting.card.per_node)
        gpus = max(tp, dp, ep, cp, spread)
        kv_heads = max((group.kv_heads for group in setting.model.attention), default=1)
        return Shape(
            tp=gpus // dp,
            dp=dp,
            dp_attention=dp > 1 and (ep > 1 or gpus < dp * tp),
            dcp=max(min(cp, gpus // dp // kv_heads), 1),  # It saves memory only where KV heads would be copied.
            expert_parallel=ep > 1,
            batch=batch,
            token_budget=number(knobs, "max-prefill-token-num", 8192) + batch,
            context=setting.context(knobs, self.context_flag),
            dtype=setting.dtype(knobs["dtype"]),
            kv_dtype=_KV_DTYPES.get(policy, policy),
            # TurboMind launches its kernels from C++, so it has no eager mode to pay for.
            graph_batch=0 if knobs["eager-mode"] and knobs["backend"] == "pytorch" else batch,
            prefix_cache=bool(knobs["enable-prefix-caching"]),
            speculation=_speculation(knobs, setting),
        )

    def memory(self, knobs: Knobs, setting: Setting) -> Memory:
        model, shape, pytorch = setting.model, self.shape(knobs, setting), knobs.get("backend") == "pytorch"
        weights = weights_gib(model, shape)
        runtime = _RUNTIME_GIB + (_NCCL_GIB if shape.tp > 1 else 0)
        logits = (shape.token_budget + shape.batch) * model.vocabulary * 2 / GIB if pytorch else 0
        free = setting.card.memory_gib - runtime - weights - logits
        kv_cache = free * fraction(knobs, "cache-max-entry-count", 0.8)
        activations = forward_gib(model, shape, shape.token_budget)
        graphs = graphs_gib(model, shape) if pytorch else 0
        return Memory(setting.card.memory_gib, weights, activations, graphs, runtime, kv_cache)

    def objection(self, knobs: Knobs, setting: Setting) -> str | None:
        shape = self.shape(knobs, setting)
        if shape.tp & (shape.tp - 1):
            return "tp must be a power of two"
        if knobs.get("cache-max-entry-count") == 1:
            return "cache-max-entry-count must be under 1"
        if shape.kv_dtype.startswith("fp8") and knobs.get("backend") != "pytorch":
            return "TurboMind has no fp8 KV cache"
        if shape.speculative and knobs.get("backend") != "pytorch":
            return "TurboMind would ignore speculation: it needs the PyTorch backend"
        if shape.kv_dtype != "auto" and setting.lacks(7.0):
            return "a quantized KV cache needs compute capability 7.0"
        return super().objection(knobs, setting)

    def unsafe(self, flags: Knobs) -> str | None:
        if flags.get("backend") == "pytorch" and flags.get("dp") not in (None, 1):
            return (
                "With --dp, LMDeploy's PyTorch backend takes the machine's first GPUs and serves on its network "
                "address, so a trial cannot be kept apart from production. Tune it with --tp or --ep alone."
            )
        return None

    def read_log(self, log: str) -> Startup:
        budget_mib = last_number(r"Object cache budget: ([\d.]+) MB", log)
        blocks = last_count(r"(?:Building CacheEngine with config:\s*.*\bnum_gpu_blocks=|max_block_count = )(\d+)", log)
        block_tokens = last_count(r"CacheEngine with config:\s*.*\bblock_size=(\d+)", log) or 64
        actual: Knobs = {"backend": "pytorch"} if "Fallback to pytorch engine" in log else {}
        if prefill := last_count(r"No enough memory\. Update max_prefill_token_num=(\d+)", log):
            actual["max-prefill-token-num"] = prefill
        return Startup(
            kv_cache_gib=budget_mib and budget_mib / 1024,
            kv_cache_tokens=blocks and blocks * block_tokens,
            context=last_count(r"`session_len` truncated to (\d+)", log),
            actual=actual,
            missing_kernels=self.missing_kernels(log),
        )

    def request(self, model: str, request: ClientRequest) -> tuple[str, Json]:
        _, body = super().request(model, request)
        body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
        if "prompt" in body:  # Its completions route reads a list as many prompts, so token ids take the chat route.
            body |= {"messages": [], "input_ids": body.pop("prompt")}
        if body.get("temperature") == 0:
            body["top_k"] = 1
        elif body.get("top_k") == -1:  # It spells "no limit" as 0, and refuses the other engines' -1.
            body["top_k"] = 0
        return "/v1/chat/completions", body

    def log_likelihood(self, post: Post, model: str, tokens: list[int], start: int) -> float | None:
        """/get_ppl gives a sequence's mean cross-entropy, and refuses with prefix caching or speculation."""
        whole, prompt = (post("/get_ppl", {"input": part}) or {} for part in (tokens, tokens[:start]))
        if "ppl" not in whole or "ppl" not in prompt:
            return None
        return float(prompt["ppl"] * (start - 1) - whole["ppl"] * (len(tokens) - 1))


def _speculation(knobs: Knobs, setting: Setting) -> Speculation | None:
    if not (algorithm := knobs.get("speculative-algorithm")):
        return None
    method: Method = "mtp" if str(algorithm).endswith("mtp") else "eagle" if algorithm == "eagle" else "eagle3"
    depth = number(knobs, "speculative-num-draft-tokens", 1)
    return setting.speculation(method, depth, knobs.get("speculative-draft-model"))
