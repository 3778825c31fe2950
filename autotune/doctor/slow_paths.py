"""Flags, variables and formats with which an engine is known to take a slower path."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from autotune.doctor.case import Case
from autotune.records import Finding, Knobs
from autotune.spec.command import json_flag, knobs_to_argv

_JSON_FLAGS = ("compilation-config", "attention-config", "kernel-config", "structured-outputs-config")
# Requests in flight on each data-parallel rank, from which data-parallel attention may pay.
_BUSY_RANK = 16
# Requests in flight, from which a step is bound by arithmetic, and drafts that are thrown away cost time.
_BUSY_FOR_SPECULATION = 128
_DOUBTFUL_FOR_SPECULATION = 32


def _on_gpu(case: Case) -> bool:
    return not case.setting.card.is_cpu


def _anywhere(_: Case) -> bool:
    return True


def _on_several(case: Case) -> bool:
    return case.shape.tp * case.shape.pp * case.shape.pooled_ranks > 1


def _capability(least: float, below: float = 99) -> Callable[[Case], bool]:
    return lambda case: _on_gpu(case) and least <= case.setting.card.capability < below


@dataclass(frozen=True)
class SlowPath:
    cause: str
    # Matches a whole "name=value" in lower case: a flag, a variable, or "format=" and the weights' format.
    pattern: str
    # Follows the setting as it was typed.
    effect: str
    remedy: str
    applies: Callable[[Case], bool] = _on_gpu
    # False where it is often a sound choice, or costs little. It is then a note, unless the server is far too slow.
    is_costly: bool = True


_REMOVE = "Remove it, unless it works around a crash."
_OWN_CHOICE = "Remove it, so that the engine chooses the fastest that this GPU and model allow."
_OTHER_FORMAT = "Use a checkpoint in FP8, or in 4-bit AWQ or GPTQ."
_PLAIN_CACHE = "Use a 16-bit or fp8 cache, if the context still fits."
_PATHS = (
    SlowPath("debug_setting", r"cuda_launch_blocking=1", "makes the host wait for every kernel", "Unset it."),
    SlowPath("debug_setting", r"vllm_trace_function=1", "logs every Python call", "Unset it.", _anywhere),
    SlowPath("debug_setting", r"triton_interpret=1", "runs Triton's kernels in Python", "Unset it."),
    SlowPath("debug_setting", r"pytorch_no_cuda_memory_caching=1", "asks the driver for every tensor", "Unset it."),
    SlowPath("debug_setting", r"torch(dynamo|_compile)_disable=1", "turns compiling off", "Unset it.", _anywhere),
    SlowPath(
        "debug_setting",
        r"(vllm_logging_level|tm_log_level|log-level)=(debug|trace)|nccl_debug=trace|tm_debug_level=debug"
        r"|(enable-nan-detection|vllm_compute_nans_in_logits)=(1|true)",
        "adds logging or checks to every step",
        "Remove it once the fault is found.",
        _anywhere,
    ),
    SlowPath(
        "lora_overhead",
        r"(enable-lora=true|(lora-paths|adapters)=.+)",
        "adds LoRA kernels to every layer, which can slow even requests for the base model",
        "With one adapter, merge it into the weights. Otherwise serve the base model apart, and keep the largest "
        "rank and the number of adapters in a batch as low as you can.",
        _anywhere,
    ),
    SlowPath(
        "slow_kv_cache_format",
        r"kv-cache-dtype=\w+_per_token_head",
        "is read only by the Triton attention kernel, which falls behind the others as the context grows",
        _PLAIN_CACHE,
    ),
    SlowPath(
        "slow_kv_cache_format",
        r"kv-cache-dtype=(turboquant|octave|ultraquant)\w+|quant-policy=(42|turbo_quant)",
        "saves memory, but every step must unpack the cache in kernels of its own",
        _PLAIN_CACHE,
    ),
    SlowPath(
        "slow_kv_cache_format",
        r"kv-cache-dtype=fp8_e5m2",
        "is not read by FlashAttention 3, so the engine takes another attention kernel",
        "Use fp8_e4m3.",
        lambda case: _capability(9, 10)(case) and case.setting.card.known,
    ),
    SlowPath(
        "slow_kv_cache_format",
        r"kv-cache-dtype=fp8\w*",
        "is converted in software on this GPU, which has no fp8 arithmetic",
        "Keep it only if you need the room in the cache.",
        _capability(0, 8.9),
        is_costly=False,
    ),
    SlowPath(
        "slow_attention_backend",
        r"(\w+-)?(attention-backend|attention-config\.backend|vllm_attention_backend)="
        r"(triton(_attn\w*|_mla)?|flex_attention|torch_(native|sdpa)|xformers)",
        "is a fallback that is usually slower than FlashAttention or FlashInfer, most of all on long contexts",
        _OWN_CHOICE,
        _capability(8),
    ),
    SlowPath(
        "slow_attention_backend",
        r"vllm_flash_attn_version=2|attention-config\.flash_attn_version=2|vllm_mla_disable=1",
        "turns off the attention kernel that was made for this GPU or model",
        _REMOVE,
        _capability(9, 10),
    ),
    SlowPath(
        "slow_quantization_kernel",
        r"(format|quantization|load-format)=(bitsandbytes|gguf|aqlm|squeezellm|hqq|deepspeedfp|[23]-bit gptq)",
        "has no tuned kernels in this engine, and is often slower than 16-bit weights",
        _OTHER_FORMAT,
    ),
    SlowPath(
        "slow_quantization_kernel",
        r"(moe|linear|kernel-config\.\w+).backend=emulation|vllm_use_nvfp4_ct_emulations=1",
        "unpacks the weights to 16 bits in every step",
        _OWN_CHOICE,
    ),
    SlowPath(
        "slow_quantization_kernel",
        r"format=(awq|gptq)",
        "runs without the fast Marlin kernels on a GPU this old",
        "Try LMDeploy, which has 4-bit kernels for it, or 16-bit weights if they fit.",
        lambda case: _capability(0, 7.5 if case.setting.since("0.14") else 8)(case) and case.engine.needs_marlin,
    ),
    SlowPath(
        "weight_only_quantization",
        r"(format|quantization)=fp8\w*",
        "is computed in 16 bits on this GPU, which has no fp8 arithmetic: prompts and large batches gain nothing",
        "For speed under load, try an INT8 (W8A8) checkpoint.",
        _capability(0, 8.9),
        is_costly=False,
    ),
    SlowPath(
        "weight_only_quantization",
        r"format=nvfp4|quantization=modelopt_fp4",
        "is computed in 16 bits on this GPU, which has no fp4 arithmetic: prompts and large batches gain nothing",
        "For speed under load, try an FP8 checkpoint.",
        lambda case: _capability(0, 10)(case) and case.setting.card.known,
        is_costly=False,
    ),
    SlowPath(
        "slow_dtype",
        r"dtype=(float32|float)",
        "doubles the bytes of every weight, and rules out the fast attention kernels",
        "Remove it.",
    ),
    SlowPath(
        "cpu_offload",
        r"(cpu-offload-gb|offload-group-size)=(?!0(\.0)?$)\d.*",
        "sends weights across PCIe for every token",
        "Use a quantized checkpoint or more GPUs instead.",
    ),
    SlowPath(
        "slow_backend",
        r"backend=pytorch",
        "is usually slower than TurboMind",
        "Try --backend turbomind, if it supports the model.",
        is_costly=False,
    ),
    SlowPath(
        "slow_backend",
        r"model-impl=transformers|vllm_use_v1=0|sampling-backend=pytorch",
        "takes general or older code in place of the engine's fastest",
        _REMOVE,
    ),
    SlowPath("slow_tokenizer", r"tokenizer-mode=slow", "turns text into tokens in Python", _REMOVE, _anywhere),
    SlowPath(
        "slow_grammar_backend",
        r"(guided-decoding-backend|grammar-backend|structured-outputs-config\.backend)=(outlines|lm-format-enforcer)",
        "is slower than xgrammar on requests for structured output",
        _OWN_CHOICE,
        _anywhere,
        is_costly=False,
    ),
    SlowPath(
        "no_overlap",
        r"disable-(overlap-schedule|async-output-proc|frontend-multiprocessing)=true",
        "leaves the GPU idle while the host works between steps",
        _REMOVE,
    ),
    SlowPath(
        "no_overlap",
        r"async-scheduling=false",
        "leaves the GPU idle while the host works between steps",
        _REMOVE,
        lambda case: _on_gpu(case) and case.setting.since("0.14"),  # Until then it was the default.
    ),
    SlowPath(
        "no_overlap",
        r"distributed-executor-backend=ray",
        "passes every step through Ray",
        "On one machine, remove it.",
        is_costly=False,
    ),
    SlowPath(
        "deterministic_mode",
        r"vllm_batch_invariant=1|enable-deterministic-inference=true",
        "takes slower kernels, whose results do not depend on the batch",
        "Remove it, unless answers must repeat exactly.",
    ),
    SlowPath(
        "eager_mode",
        r"all2all-backend=deepep_high_throughput|vllm_all2all_backend=deepep_high_throughput|deepep-mode=normal",
        "is made for prompts, and turns CUDA graphs off",
        "On a server that also generates tokens, use DeepEP's low-latency mode.",
        _on_several,
    ),
    SlowPath(
        "partial_graphs",
        r"compilation-config\.cudagraph_mode=piecewise",
        "leaves attention outside the CUDA graphs, which costs most at low load",
        "Try without it.",
        is_costly=False,
    ),
    SlowPath(
        "not_compiled",
        r"compilation-config\.(mode|level)=(0|none)",
        "turns torch.compile off, so small kernels are not fused",
        _REMOVE,
    ),
    SlowPath(
        "slow_collectives",
        r"nccl_(p2p|shm)_disable=1|nccl_net=socket|(vllm_all2all_|all2all-)backend=naive",
        "makes the GPUs exchange results by a slower route",
        "Remove it, unless the engine hangs without it.",
        _on_several,
    ),
    SlowPath(
        "slow_collectives",
        r"nccl_ib_disable=1",
        "makes GPUs on different machines exchange results over TCP",
        "Unset it, if the model spans machines that have InfiniBand or RoCE.",
        _on_several,
        is_costly=False,
    ),
    SlowPath(
        "slow_collectives",
        r"disable-custom-all-reduce=true",
        "leaves small exchanges between GPUs to NCCL, which takes longer over them",
        _REMOVE,
        lambda case: case.shape.tp == 2 or (case.shape.tp > 2 and case.setting.card.has_nvlink),
        is_costly=False,
    ),
    SlowPath(
        "no_prefix_cache",
        r"enable-prefix-caching=false|disable-radix-cache=true",
        "computes a shared system prompt or a chat's history again for every request",
        "Remove it, if your prompts share their beginnings.",
        lambda case: _on_gpu(case) and case.without(*case.knobs).shape.prefix_cache,
        is_costly=False,
    ),
    SlowPath(
        "no_chunked_prefill",
        r"enable-chunked-prefill=false|chunked-prefill-size=-1",
        "lets one long prompt hold up every answer that is being generated",
        "Remove it, if answers stall.",
        is_costly=False,
    ),
    SlowPath(
        "kv_transfer",
        r"kv-transfer-config=.+|kv-offloading-size=.+|enable-(lmcache|hierarchical-cache)=true",
        "copies the KV cache out of the GPU, which pays only if it is used again",
        "Measure once without it.",
        is_costly=False,
    ),
)
_NAMED_FORMATS = {"gguf": r"\bgguf\b", "bitsandbytes": r"\bbnb\b", "nvfp4": r"\bnvfp4\b", "fp8": r"\bfp8\b"}


def slow_paths(case: Case, model: str | None, environment: Mapping[str, str], is_slow: bool) -> Iterator[Finding]:
    """`is_slow` means that the observed speed is far under the expected one."""
    variables = [f"{name}={value}" for name, value in environment.items() if "_" in name]  # DTYPE is not --dtype.
    settings = {variable.lower(): variable for variable in variables}
    settings |= {f"{name}={value}".lower(): _typed(case, name, value) for name, value in _flat(case.knobs).items()}
    if form := _weight_format(case, model or ""):
        settings[f"format={form}"] = f"The checkpoint's format, {form},"
    for path in _PATHS:
        found = [setting for setting in settings if re.fullmatch(path.pattern, setting, re.DOTALL)]
        if found and path.applies(case):
            shown = [settings.pop(setting) for setting in found]
            evidence = f"{shown[0]} {path.effect}."
            yield Finding(path.cause, evidence, path.remedy, "warning" if path.is_costly or is_slow else "note")


def wrong_load(case: Case, about_one_request: bool) -> Iterator[Finding]:
    """What is fast under one load and slow under another. `about_one_request` means that its speed was asked about."""
    shape, users = case.shape, case.concurrency
    ranks = shape.dp if shape.dp_attention or shape.expert_parallel else 1
    if ranks == 1 and case.knobs.get("enable-dp-attention") and "dp-size" not in case.knobs:
        # Before SGLang 0.4.4, the switch alone gave every GPU a rank.
        ranks = 1 if case.version_known and case.setting.since("0.4.4") else shape.tp
    if ranks > 1 and (users or 0) < _BUSY_RANK * ranks:
        flag = next((name for name in ("enable-dp-attention", "attn-dp-size") if case.knobs.get(name)), None)
        flag = flag or "data-parallel-size"
        yield Finding(
            "dp_attention_low_load",
            f"{_typed(case, flag, case.knobs.get(flag))} gives each request's attention to one of {ranks} groups of "
            "GPUs, and all take every step together. That raises the total speed at high load, but each request is "
            "slower than under tensor parallelism alone.",
            f"With fewer than about {_BUSY_RANK * ranks} requests at once, remove --{flag} and split the model with "
            f"{case.flag('tp')} {shape.gpus // shape.pp}.",
            "warning" if users or about_one_request else "note",
            "suspected",
        )
    if shape.speculation and (users or 0) >= _DOUBTFUL_FOR_SPECULATION * shape.dp:
        yield Finding(
            "speculation_under_load",
            f"With {users} requests at once the GPU has little time to spare, and speculative decoding spends it on "
            "draft tokens that may be thrown away.",
            "Measure once without speculation, or with fewer draft tokens.",
            "warning" if (users or 0) >= _BUSY_FOR_SPECULATION * shape.dp else "note",
            "suspected",
        )


def is_slow_path_flag(name: str, value: object) -> bool:
    return any(re.fullmatch(path.pattern, f"{name}={value}".lower()) for path in _PATHS)


def _flat(knobs: Knobs) -> Knobs:
    """With the fields of JSON flags as dotted knobs."""
    fields = {f"{flag}.{key}": str(value) for flag in _JSON_FLAGS for key, value in json_flag(knobs, flag).items()}
    return {name: value for name, value in (knobs | fields).items() if value is not None}


def _typed(case: Case, name: str, value: object) -> str:
    return " ".join(knobs_to_argv({name: case.knobs.get(name, str(value))}))


def _weight_format(case: Case, model: str) -> str | None:
    """By its config if that could be read, and else by its name."""
    if not (stored := case.setting.model.quantization):
        words = re.sub(r"[\W_]+", " ", model.lower())
        return next((form for form, pattern in _NAMED_FORMATS.items() if re.search(pattern, words)), None)
    if stored.method == "gptq" and stored.bits < 4:
        return f"{int(stored.bits)}-bit gptq"
    return "nvfp4" if stored.activation_bits == 4 else stored.method
