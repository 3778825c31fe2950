"""SGLang's knobs whose values follow the model, the card or the version."""

from autotune.engines.base import Setting
from autotune.engines.offers import DP_SIZES, DRAFT_DEPTHS, NGRAM_DEPTH, bundle, mtp_depths, offload_sizes
from autotune.records import Knobs, Value
from autotune.spec.space import Knob

# The rivals of the backend that it picks itself, by the major compute capability.
_ATTENTION: dict[tuple[str, int], list[Value]] = {
    ("plain", 8): ["triton"],
    ("plain", 9): ["flashinfer"],
    ("plain", 10): ["flashinfer", "fa4"],
    ("plain", 12): ["triton"],
    ("latent", 8): ["flashinfer"],
    ("latent", 9): ["flashinfer", "flashmla"],
    ("latent", 10): ["trtllm_mla", "flashinfer"],
}
_MOE: dict[tuple[str, int], list[Value]] = {
    ("plain", 10): ["triton", "flashinfer_trtllm"],
    ("block_fp8", 9): ["triton", "deep_gemm"],
    ("block_fp8", 10): ["triton", "flashinfer_trtllm"],
    ("nvfp4", 10): ["flashinfer_trtllm", "flashinfer_cutlass"],
    ("mxfp4", 9): ["marlin"],
    ("mxfp4", 10): ["flashinfer_mxfp4"],
}
_ALGORITHMS = {"eagle": "EAGLE", "eagle3": "EAGLE3", "model": "STANDALONE"}


def offers(setting: Setting) -> dict[str, Knob]:
    model, card, major = setting.model, setting.card, int(setting.card.capability)
    layouts = [_dp_attention(size, setting) for size in DP_SIZES]
    offloads: list[Knobs] = [
        {"enable-hierarchical-cache": True, "hicache-size": size, "disable-radix-cache": False}
        for size in offload_sizes(setting)
    ]
    return {
        "data-parallel-attention": bundle(
            layouts, ["several_gpus", "experts"], ["attn-dp-size", "dp-size", "enable-dp-*"]
        ),
        "speculation": bundle(_speculations(setting), ["real_text"], ["speculative-*"]),
        "offload": bundle(offloads, ["conversations"], ["enable-hierarchical-cache", "hicache-*", "enable-lmcache"]),
        "attention-backend": Knob(
            values=_ATTENTION.get((model.attention_kind, major), []),
            overlaps=["prefill-attention-backend", "decode-attention-backend"],
        ),
        "moe-runner-backend": Knob(values=_MOE.get((model.expert_format, major), []), needs=["experts"]),
        "moe-a2a-backend": Knob(
            values=["deepep"] if card.has_nvlink and major in (9, 10) else [], needs=["several_gpus", "experts"]
        ),
    }


def _dp_attention(size: int, setting: Setting) -> Knobs:
    ranks: Knobs = {"attn-dp-size": size} if setting.since("1.0") else {"dp-size": size, "enable-dp-attention": True}
    return {"tp-size": size, **ranks, "ep-size": size}


def _speculations(setting: Setting) -> list[Knobs]:
    # One chain of n-grams, since it refuses a tree of them with most attention backends that page the cache.
    chain: Knobs = {"speculative-num-draft-tokens": NGRAM_DEPTH + 1, "speculative-ngram-max-bfs-breadth": 1}
    ways: list[Knobs] = [{"speculative-algorithm": "NGRAM", **chain}]
    ways += [_chain("NEXTN", depth) for depth in mtp_depths(setting.model)]
    for draft in (each for each in setting.drafts if not each.speculators_format):
        named: Knobs = {"speculative-draft-model-path": draft.name}
        named |= {"speculative-draft-model-revision": draft.revision} if draft.revision else {}
        ways += [_chain(_ALGORITHMS[draft.method], depth) | named for depth in DRAFT_DEPTHS]
    return ways


def _chain(algorithm: str, depth: int) -> Knobs:
    """It takes these sizes all together or not at all, and counts the last sure token among the draft tokens."""
    return {
        "speculative-algorithm": algorithm,
        "speculative-num-steps": depth,
        "speculative-eagle-topk": 1,
        "speculative-num-draft-tokens": depth + 1,
    }
