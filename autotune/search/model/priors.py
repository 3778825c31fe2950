"""Every number of the search that was fitted or judged rather than derived, with its source.

Tables:    tuned by replaying the performance tables that docs/figures.md names (benchmarks/search.py, study.py).
CPU:       set after studies of real vLLM on a processor.
Heuristic: judged beforehand, and never tuned.

A scale is the standard deviation of a natural logarithm. A mapping of scales gives each one's prior probability.
The roofline's own constants are in sizing/roofline.py.
"""

import numpy as np

# How far a knob may move TPOT beyond what the roofline says of it. Tables; the last four are heuristic.
KNOB_SCALES = {
    "tp": 0.05,
    "token_budget": 0.1,
    "kv_dtype": 0.025,
    "quantization": 0.08,
    "eager": 0.08,
    "batch": 0,
    "memory": 0,
    "graph_batch": 0,
    "prefix_cache": 0,
}
# The same for the built-in levers, which the tables do not hold. Heuristic, after the ranges of published gains.
LEVER_SCALES = {
    "speculation": 0.2,
    "dp_attention": 0.2,
    "dcp": 0.08,
    "attention": 0.03,
    "moe": 0.04,
    "all_to_all": 0.05,
    "graph_tokens": 0,
    "stream_interval": 0,
    "front_ends": 0,
}
# These levers seldom give more than noise can hide. Each that a configuration moves must earn this share first.
MINOR_LEVERS, MINOR_LEVER_CHARGE = ("attention", "moe", "all_to_all", "graph_tokens", "graph_batch"), 0.03
OPAQUE_KNOB_SCALE = 0.12  # Of a knob that the roofline does not know.
LEAST_KNOB_SCALE = 0.015  # Of a knob that the user asked to have searched.
UNEVEN_SCALING_FACTOR = 2  # Expert kernels and PCIe scale less predictably.
DECODE_COST = 5  # Of an output token in a full batch, in prompt tokens.
ENGINE_SCALE = 0.35
UNKNOWN_CARD_FACTOR = 2
GUESSED_CACHE = 0.3  # Of a GPU whose memory is a guess.
CORRECTION_STEP_GIB = 0.25  # The least error of the memory model that is worth correcting.

# The kernel. Tables.
LOAD_LENGTH_SCALE = 1.5  # In the logarithm of the load.
TILE_LENGTH_SCALE = 0.25  # Kernels work in tiles, so some batch sizes do better than their neighbours.
ORDINAL_LENGTH_SCALES = 5  # Across the values of a numeric knob.
DECORRELATING_SCALE, MOST_DECORRELATION = 0.15, 0.7  # How far a knob's change makes another configuration of it.

# The surrogate's pace (TPOT over the roofline's). Tables.
PART_SCALES = np.diag([0.15, 0.3, 0.25, 0.5, 0.4, 1.2])  # In the order of roofline.PARTS.
# The trough was seen on one host, so the search believes little of it until it has measured it.
TROUGH = 0.1
# A guessed card adds causes: its bandwidth, which moves the first two parts together, its arithmetic and its link.
GUESSED_PART_SCALES = np.column_stack([PART_SCALES, [1, 1, 0, 0, 0, 0], [0, 0, 1.2, 0, 0, 0], [0, 0, 0, 1, 0, 0]])
LEVEL_SCALE = 0.06
LOAD_SCALE = 0.05
TILE_SCALE = 0.025
QUEUE_SCALE = 0.25  # Where all users wait. Preemption tends to make TPOT that much worse, too.
MOST_QUEUED = 0.5
INTERACTION_SCALE = 0.03
POINT_SCALE = 0.012
KNOB_EFFECT_BY_LOAD = 0.3  # The share of a knob's effect that changes with the load.
DRIFT_BY_CONFIG = 0.15  # The share of an earlier study's drift that differs between configurations.
PHYSICS_FACTORS = {1.0: 0.85, 3.0: 0.15}
KNOB_FACTORS = {1.0: 0.85, 2.0: 0.12, 4.0: 0.03}
NOISES = {0.005: 0.01, 0.02: 0.89, 0.04: 0.08, 0.08: 0.02}
OVERLOADED_NOISE = 0.3

# What the score and the latencies do besides following the pace. Tables.
RESIDUAL_FACTORS = {0.3: 0.2, 0.6: 0.5, 1.2: 0.25, 3.0: 0.05}
RESIDUAL_NOISES = {0.3: 0.6, 1.0: 0.3, 3.0: 0.1}
RESIDUAL_NOISE_GROWTH = 10  # With the residual's own scale.
RESIDUAL_SHARED, RESIDUAL_SHARED_BY_LOAD, RESIDUAL_BY_LOAD, RESIDUAL_BY_CONFIG = 0.6, 0.1, 0.4, 0.3
LEAST_RESIDUAL_SCALE, PREFILL_SCALE, TTFT_SCALE, TAIL_SCALE = 0.01, 0.6, 0.5, 0.5
CAPACITY_SCALE, FULLY_QUEUED = 0.1, 0.25  # Of the score, once this share of the users wait.
# Heuristic, since the tables have neither percentiles nor power.
TAILS = {"tpot": 0.08, "ttft": 0.4, "e2e": 0.15, "user_tok_per_s": 0.1}
WATTS, POWER_SCALE = 400, 0.3

# Charges on the log score. Tables.
LOAD_CHARGE, QUEUE_CHARGE = 0.015, 0.15  # Past saturation more load only adds a queue, so a load must earn its size.
BREACH_CHARGE = 3  # About what it costs to lower the load until a limit holds.
STRICT_CHARGE = 10  # Enough to keep a choice inside a limit or a capacity.

# The acquisition function. Tables.
TOLERANCE = 0.05  # A point this far under the best has a utility of 1/e.
RELATIVE_WEIGHT = 0.2  # Of the expected improvement in the score, beside that in utility.
UCB_SIGMAS = np.linspace(-2, 2, 9)  # An untried launch is weighed at the load that is best at each of these bounds.
FINE_UCB_SIGMAS = np.linspace(-3, 3, 13)
WARY_QUANTILE = 0.1  # Of the capacities.
REPEAT_STAKE, REPEAT_CONTENDER = 0.08, 0.1  # A load is probed again if this utility is at stake, and it has this much.
PLAIN_BREACH = 1.12  # No noise explains a latency this many times its limit.

# From this many users, a point stands for the loads within this reach, or within a step of the ladder (logarithms).
FINE_LOAD, LOAD_REACH, STEP_REACH = 8, 0.25, 0.06
# A launch needs no more loads once its best is expected within this factor of one that holds.
PIN, FINAL_PIN = 1.1, 1.05
LEAST_ELASTICITY = 0.25  # Of a latency to the load.

# When to take a step: the least expected improvement in utility, or in the score. Tables.
LAUNCH_THRESHOLD = 0.025, 0.012
# The same by knowledge gradient, where a confirmation follows and all GPUs wait for the last launch of the search.
# A step that takes less time than a launch needs less, by its share of that time to this power.
WAITING_THRESHOLD, PRICE_POWER = (0.5, 0.07), 2
MEASURED_NOISE = 0.02  # Of a launch's speed, after its probes.
LEAST_PRICE = 0.5  # Of a launch that runs wholly beside others.
PROBE_THRESHOLD = 0.04, 0.04
GPU_COST_POWER = 1.4  # A small launch teaches as much as a large one, so its GPUs count to this power.
WORTH_A_CHANGE = 0.015  # In the log score.
RETREAT = 3  # With nothing better to go on, the load falls at least this many times.
STEP_ABOVE = 1.1  # The least step that brackets a load.
# Heuristic.
RELAUNCH_THRESHOLD = 0.1, 0.03  # Where an earlier study has been over the same ground.
FRESH = 0.1  # Up to this staleness, an earlier study's trial need not be repeated to explore.
CHANGE_FACTOR = 0.98  # Between equals, prefer the one that moves fewer knobs.
HEADROOM = 1.5  # A limit may bind if it is under this many times what the expected load asks of it.

# Whether a change earns its place, as logarithms of the ratio of scores. Tables.
PLAIN_ADVANTAGE = 0.04  # Measured, it needs no other support.
# A smaller one needs this ratio in the posterior, which is less if the roofline expects at least so much of it;
BELIEVED_ALONE, BELIEVED_WITH_PHYSICS, LEAST_EXPECTED = 1.03, 1.01, 0.015
LEAST_ADVANTAGE, NOISES_OF_DOUBT, MOST_DOUBT = 0.005, 3, 0.045  # a measurement this high, less so many noises,
SHORTFALL = 0.11  # and one no further short of the roofline than this.
SEEMS_IDLE = 1.06  # Under this ratio in the posterior, changes are undone together before they are one by one.
NEAR_MISS = 0.95  # A simpler launch that is expected this near the leader needs a load that holds.
NEAR_LOAD = 1.3  # Probes this near the best load tell of it.

# Failed starts and overloads. Tables.
TIGHT = 0.05  # With less than this share of the GPU to spare, a failure of unknown cause is put down to memory.
MEMORY_DOUBT, AS_SHORT = 0.04, 0.02  # Shares of the GPU: between likely and unlikely to start, and as good as equal.
LEAST_CHANCE, LIKELY_TO_START = 0.3, 0.2
MEMORY_BLAME, UNKNOWN_MEMORY_BLAME, VALUE_BLAME = 0.9, 0.25, 0.95
ACCUSATION_POWER, UNPROVEN_POWER = 3, 4
# Log demands for KV cache, over the estimated capacity, at which an engine may give way. Many only queue.
CACHE_CAPACITIES = np.concatenate([np.linspace(-0.15, 0.15, 16), np.linspace(0.2, 1, 4), np.full(12, np.inf)])
CACHE_BOUND = 0.5  # An overload at a lower demand than this had another cause.
FALL = 16  # With no load known to hold, how far under an overloaded one the capacity may lie.
ESCAPE = 0.2  # The chance that a configuration is spared an overload that the roofline does not explain.

# CPU.
CPU_DTYPE_SCALE = 0.7  # A processor emulates the types that it lacks.
DECISIVE_SCALE = 0.5  # Such a knob changes what all the others are worth, so it is tried first.
CPU_NOISES = {0.05: 0.7, 0.1: 0.3}
CPU_PLAIN_ADVANTAGE = 0.12
CPU_STEP = 4  # The most that a load may exceed those probed so far, since too high a load takes minutes.
LONG_STEP = 1.25  # Among the first few users, one more adds too much to be given up on the model's word.
