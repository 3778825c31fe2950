"""Every number of the search that was judged rather than derived.

A scale is the standard deviation of a natural logarithm, so 0.1 is about 10%. A mapping of scales gives each one's
prior probability. The constants of the roofline and of the simulation are in sizing/roofline.py and capacity/.
"""

# How far each value of a knob may move the capacity, beyond what the simulation says of it. With 0, it is never tried
# for its own sake, and moves only where the simulation expects a gain.
KNOB_SCALES = {
    "tp": 0.08,
    "token_budget": 0.08,
    "kv_dtype": 0.06,
    "quantization": 0.08,
    "eager": 0,
    "batch": 0,
    "memory": 0,
    "graph_batch": 0,
    "prefix_cache": 0,
}
# The same for the built-in levers, after the ranges of their published gains.
LEVER_SCALES = {
    "speculation": 0.12,
    "dp_attention": 0.2,
    "dcp": 0.08,
    "attention": 0.02,
    "moe": 0.04,
    "all_to_all": 0.05,
    "graph_tokens": 0,
    "stream_interval": 0.02,
    "front_ends": 0.02,
}
OPAQUE_KNOB_SCALE = 0.15  # Of a knob that the simulation does not know.
LEAST_KNOB_SCALE = 0.03  # Of a knob that the user asked to have searched.
CPU_DTYPE_SCALE = 0.7  # A processor emulates the types that it lacks.
ENGINE_SCALE = 0.35
UNEVEN_SCALING_FACTOR = 2  # Expert kernels and PCIe scale less predictably.
UNKNOWN_CARD_FACTOR = 2
GUESSED_CACHE = 0.3  # Of a GPU whose memory is a guess.
CORRECTION_STEP_GIB = 0.25  # The least error of the memory model that is worth correcting.

# The Gaussian process.
LEVEL_SCALE = 0.3
KNOB_FACTORS = {0.5: 0.3, 1.0: 0.6, 2.0: 0.08, 4.0: 0.02}
INTERACTION_SCALES = {0.02: 0.8, 0.06: 0.17, 0.15: 0.03}
ORDINAL_LENGTH_SCALES = 5  # Across the values of a numeric knob.
DECORRELATING_SCALE, MOST_DECORRELATION = 0.1, 0.7  # How far a knob's change makes another configuration of it.
FACTOR_SCALE = 0.1  # How much a fitted factor differs between configurations that should share it.
BREACH_POWER = 3  # A configuration that holds no load ranks by its latency's excess, to this power.
MOST_ERROR = 0.7
USUAL_LUCK, MOST_LEVERAGE = 0.03, 3  # The scales above are for a capacity that luck moves by this much.
# How badly a loser loses hardly matters, so this far below the best, differences count for only this share.
HOPELESS, HOPELESS_SHARE = 0.8, 0.1
WATTS = 400  # Of a GPU, until its power is measured.

# The choice.
CHANGE_CHARGE = 0.012  # What each change from the user's command must gain.
REQUIRED_GAIN = 0.04  # What it is worth to have tried a value of a knob that the simulation does not know.
NEIGHBOUR_GAIN = 0.007  # And the least for the leader's neighbours: enough for a live change, but for no launch.
DETOUR_SHARE = 0.2  # Of what the best launch promises, a live change must promise this much to come first.
FRESH = 0.1  # Up to this staleness, an earlier night's trial counts as such a try.
GPU_COST_POWER = 0.5  # A small launch leaves room for others.
# In standard deviations of its gain: a change stays if it is likely to help, and is tried without unless that is sure.
LIKELY, SURE = 0.5, 1.0
BEYOND_DOUBT = 4.0  # The lead that a limit of the scheduler needs if the simulated traffic never reaches it.
ALIKE = 0.001  # Two simulations of the same requests differ by less than this if neither reaches its limits.

# Failed starts.
TIGHT = 0.05  # With less than this share of the GPU to spare, a failure of unknown cause is put down to memory.
MEMORY_DOUBT, AS_SHORT = 0.04, 0.02  # Shares of the GPU: between likely and unlikely to start, and as good as equal.
LEAST_CHANCE = 0.3
MEMORY_BLAME, UNKNOWN_MEMORY_BLAME, VALUE_BLAME = 0.9, 0.25, 0.95
ACCUSATION_POWER, UNPROVEN_POWER = 3, 4
