"""vLLM's knobs whose values follow the model, the card or the version."""

from autotune.engines.base import Setting
from autotune.engines.offers import DP_SIZES, DRAFT_DEPTHS, NGRAM_DEPTH, bundle, mtp_depths, offload_sizes
from autotune.records import Knobs, Value
from autotune.spec.space import Knob, knob_value

GRAPH_TOKENS = "compilation-config.max_prefill_cudagraph_capture_tokens"
LOW_LATENCY = "low-latency-all-to-all"
# Its token budget under an all-to-all backend whose buffers grow with that budget.
BATCHED_TOKENS = 256
_OWN_SHM_GIB = 2  # What each GPU's processes take of /dev/shm for themselves.

# The rivals of the backend that it picks itself, by the major compute capability.
_ATTENTION: dict[tuple[str, int], list[Value]] = {
    ("plain", 8): ["FLASHINFER"],
    ("plain", 9): ["FLASHINFER"],
    ("plain", 10): ["FLASH_ATTN"],
    ("plain", 12): ["FLASHINFER"],
    ("latent", 9): ["FLASHMLA"],
    ("latent", 10): ["CUTLASS_MLA"],
}
_MOE: dict[tuple[str, int], list[Value]] = {
    ("plain", 9): ["triton", "flashinfer_cutlass"],
    ("plain", 10): ["triton", "flashinfer_cutlass"],
    ("fp8", 9): ["triton", "flashinfer_cutlass"],
    ("fp8", 10): ["flashinfer_trtllm", "flashinfer_cutlass"],
    ("block_fp8", 9): ["triton", "deep_gemm", "flashinfer_cutlass"],
    ("block_fp8", 10): ["triton", "deep_gemm", "flashinfer_trtllm"],
    ("nvfp4", 10): ["flashinfer_trtllm", "flashinfer_cutlass", "cutlass"],
    ("nvfp4", 12): ["flashinfer_cutlass", "cutlass", "marlin"],
    ("mxfp4", 9): ["triton", "marlin"],
    ("mxfp4", 10): ["flashinfer_trtllm", "flashinfer_cutlass"],
}
_ALL_TO_ALL: dict[int, list[Value]] = {9: ["deepep_high_throughput"], 10: ["flashinfer_nvlink_two_sided"]}


def grows_cache(setting: Setting) -> bool:
    """The extensible KV cache takes what is really free after the warm-up."""
    return setting.since("0.34") and not setting.card.is_cpu


def offers(setting: Setting) -> dict[str, Knob]:
    model, card, major = setting.model, setting.card, int(setting.card.capability)
    layouts: list[Knobs] = [
        {"tensor-parallel-size": 1, "data-parallel-size": size, "enable-expert-parallel": True} for size in DP_SIZES
    ]
    knobs = {
        "data-parallel-attention": bundle(layouts, ["several_gpus", "experts"], ["data-parallel-*"]),
        "speculative-config": Knob(values=_speculations(setting), needs=["real_text"], overlaps=["spec-*"]),
        "attention-backend": Knob(
            values=_ATTENTION.get((model.attention_kind, major), []),
            overlaps=["attention-config*", "env:VLLM_ATTENTION_BACKEND"],
        ),
        "moe-backend": Knob(
            values=_MOE.get((model.expert_format, major), []), needs=["experts"], overlaps=["kernel-config*"]
        ),
        "kv-offloading-size": Knob(
            values=[*offload_sizes(setting, setting.host.shm_gib - _OWN_SHM_GIB)],
            needs=["gpu", "conversations"],
            only_with={"enable-prefix-caching": True},
            overlaps=["kv-transfer-config*"],
        ),
        "all2all-backend": Knob(
            values=_ALL_TO_ALL.get(major, []) if card.has_nvlink else [],
            needs=["several_gpus", "experts"],
            only_with={"enable-expert-parallel": True},
        ),
    }
    if card.has_nvlink and major in _ALL_TO_ALL:
        small: Knobs = dict.fromkeys(("max-num-batched-tokens", "max-num-seqs"), BATCHED_TOKENS)
        way = {"all2all-backend": "deepep_low_latency", **small}
        knobs[LOW_LATENCY] = knobs["all2all-backend"].model_copy(update={"values": [knob_value(way)], "bundle": True})
    if setting.since("0.34"):  # It still takes `fp8`, with a warning.
        knobs["quantization"] = Knob(values=["fp8_per_tensor"], needs=["gpu", "unquantized", "lossy_allowed"])
    if grows_cache(setting):  # Any fraction would only shrink the cache.
        knobs["gpu-memory-utilization"] = Knob(values=[])
    if not setting.since("0.35"):
        sizes: dict[str, list[Value]] = {"max-cudagraph-capture-size": [128, 1024]}
    else:  # On Blackwell in the data centre its own graphs are larger than these.
        sizes = {GRAPH_TOKENS: [] if major == 10 else [1024, 2048]}
    graphs = Knob(values=[], needs=["gpu"], only_with={"enforce-eager": False}, overlaps=["*cudagraph?capture*"])
    return knobs | {name: graphs.model_copy(update={"values": values}) for name, values in sizes.items()}


def _speculations(setting: Setting) -> list[Value]:
    # Where it has both, `ngram` turns asynchronous scheduling off. `ngram_gpu` does not start on the CPU.
    ngram = "ngram_gpu" if setting.since("0.32") and not setting.card.is_cpu else "ngram"
    # The shortest match defaults to the longest, which finds few.
    ways: list[Knobs] = [
        {"method": ngram, "num_speculative_tokens": NGRAM_DEPTH, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
    ]
    ways += [{"method": "mtp", "num_speculative_tokens": depth} for depth in mtp_depths(setting.model)]
    for draft in setting.drafts:
        way: Knobs = {"method": "draft_model" if draft.method == "model" else draft.method, "model": draft.name}
        way |= {"revision": draft.revision} if draft.revision else {}
        ways += [way | {"num_speculative_tokens": depth} for depth in DRAFT_DEPTHS]
    return list(map(knob_value, ways))
