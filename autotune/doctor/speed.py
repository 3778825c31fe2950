"""Holds an observed or wanted speed against the roofline, and repeated results against each other."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.doctor.case import Case
from autotune.records import Finding

# Shares of the estimate for these very knobs. A small model is far under its ceiling even when all is well.
_SOUND = 0.7
_SUSPICIOUS = 1 / 2.5
_BROKEN = 1 / 8
# Eager mode, slow kernels and a poor split each cost a few times at most, so together they cannot cost this much.
_BEYOND_FLAGS = 1 / 50
_BUSY_PERCENT = 60


def observed_findings(case: Case, observed_tok_per_s: float, gpu_use: float | None = None) -> Iterator[Finding]:
    if not case.sized:
        return
    ceiling, expected = case.ceiling_tok_per_s, case.expected_tok_per_s
    seen = (
        f"{observed_tok_per_s:,.4g} tokens/s is {100 * observed_tok_per_s / ceiling:.2g}% of the ceiling of "
        if observed_tok_per_s < ceiling / 10
        else f"{observed_tok_per_s:,.0f} tokens/s is {observed_tok_per_s / ceiling:.0%} of the ceiling of "
    ) + f"{ceiling:,.0f} for one request on {case.shape.tp} x {case.setting.card.name}"
    usual = f"About {expected:,.0f} is to be expected with these flags."
    idle = gpu_use is not None and gpu_use < _BUSY_PERCENT
    usual += f" At {gpu_use:g}% use, the GPU is mostly waiting." if idle else ""
    if observed_tok_per_s > ceiling:
        remedy = "Only speculative decoding can pass it. If the figure is a total, divide it by the requests running."
        yield Finding("above_ceiling", f"{seen}.", remedy, "note")
    elif observed_tok_per_s >= _SUSPICIOUS * expected:
        remedy = "One request gets much faster only with quantized weights, speculative decoding or a faster GPU."
        if observed_tok_per_s < _SOUND * expected:
            remedy = "That is low, but within the estimate's error: it neither shows a fault nor rules one out."
        yield Finding("normal_speed", f"{seen}. {usual}", remedy, "note")
    elif 0 < observed_tok_per_s < _BEYOND_FLAGS * expected and not case.knobs.get("cpu-offload-gb"):
        yield Finding(
            "environment",
            f"{seen}: {ceiling / observed_tok_per_s:,.0f} times under it. {usual}",
            "No flag will close such a gap, and these figures do not tell its cause. Look at the environment: run "
            "`autotune doctor` on that machine to time the GPU itself, and try the same command on another host.",
        )
    else:
        yield Finding(
            "far_below_ceiling",
            f"{seen}. {usual}",
            "Time it again after a warm-up, since the first call compiles kernels. Check that all the weights are "
            "on GPUs, split by tensor and not by layer, and that nothing else uses the GPUs or the host's cores.",
            "error" if observed_tok_per_s < _BROKEN * expected else "warning",
        )


def target_findings(case: Case, target_tok_per_s: float) -> Iterator[Finding]:
    if not case.sized:
        return
    plain = case.without(*case.eager_knobs(), "pipeline-parallel-size", "pp-size")
    plain = replace(plain, gpus=case.gpus or case.shape.gpus)
    options = [plain.changed("tp", size) for size in plain.tp_sizes()] or [plain]
    best = max(options, key=lambda option: option.expected_tok_per_s)
    ceiling = max(option.ceiling_tok_per_s for option in options)
    evidence = (
        f"{target_tok_per_s:g} tokens/s is {target_tok_per_s / ceiling:.0%} of the ceiling of {ceiling:,.0f}. The "
        f"estimate is {best.expected_tok_per_s:,.0f} with {case.flag('tp')} {best.shape.tp} and CUDA graphs."
    )
    more = "Quantize the weights, use speculative decoding, or use GPUs with faster memory."
    if target_tok_per_s <= best.expected_tok_per_s:
        yield Finding("target_within_reach", evidence, "`autotune run` searches for the flags.", "note", "suspected")
    elif target_tok_per_s <= ceiling:
        yield Finding("target_doubtful", evidence, f"Flags alone are unlikely to do it. {more}", "warning", "suspected")
    else:
        yield Finding("target_out_of_reach", evidence, more, "warning")


def repeat_findings(speed_ups: Sequence[float]) -> Iterator[Finding]:
    """Ratios are compared by their logarithms, with Student's interval."""
    remedy = (
        "A single cold run mostly times start-up and compiling. `autotune run` warms each launch up, never repeats "
        "a prompt, and confirms a gain on fresh launches of both sides."
    )
    if len(speed_ups) == 1:
        yield Finding("noise", f"One result, {speed_ups[0]:g}x, does not show how much runs vary.", remedy, "warning")
    elif speed_ups:
        from scipy.stats import t  # It takes most of a second to import.

        logs = [math.log(ratio) for ratio in speed_ups]
        mean = statistics.fmean(logs)
        margin = t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
        seen = f"{len(logs)} results run from {min(speed_ups):g}x to {max(speed_ups):g}x"
        if abs(mean) <= margin:
            seen += ". The 95% interval of their mean includes 1x, so they cannot tell a gain from a loss."
            yield Finding("noise", seen, remedy, "warning")
        elif max(speed_ups) > 2 * min(speed_ups):
            yield Finding("noise", f"{seen}, which is too far apart to have measured one thing.", remedy, "warning")
        else:
            remedy = "They agree. That holds only if each run was warm and had prompts of its own."
            seen += f", with a 95% interval of {math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f}."
            yield Finding("repeatable", seen, remedy, "note")
