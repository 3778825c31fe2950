"""How fast a launch can be: hard ceilings, and an estimate of its whole load curve."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from autotune.sizing.cards import Card
from autotune.sizing.memory import GIB, Shape, bytes_per_weight, sequence_gib
from autotune.sizing.model import Model

Floats = NDArray[np.float64]
PARTS = ("weights", "kv_cache", "compute", "interconnect", "host", "launching")

# These were fitted to the tables that benchmarks/README.md names. The search corrects each part from its probes.
# The shares of the data sheet's figures that good kernels reach.
_BANDWIDTH = 0.8
_COMPUTE = 0.72
_NVLINK = 0.85
_PCIE = 0.4
_HALVED_BITS = 1.5  # Twice the tensor speed, less the cost of scaling.
_KV_UNPACKING = 1.15  # A quantized cache is widened again as it is read.
_EXPERT_COMPUTE = 0.4  # Each expert multiplies only a few rows at a time.
_OVERLAP = (
    1.25  # Of reading weights and multiplying by them: at 1 the times add up, and far above it the longer counts.
)
_PASSES = 14  # Of a token's hidden state through memory in one layer.
_EVENNESS = 3  # Of the experts' popularity, as the shape of a gamma distribution.
_WAVE = 0.4  # Of a batch of n requests, n to this power arrive together.
# Whatever its size, a layer runs a dozen small kernels, and more to route tokens to experts.
_LAYER_S = 40e-6
_ROUTING_S = 25e-6
EAGER_LAYER_S = 450e-6  # The host launches each kernel in eager mode.
# A step that is too large for a graph takes the host this long, however little the GPU has to do. That makes a trough
# at token budgets just over the graph size. Fitted to a sweep of vLLM 0.26 on an H200; other hosts will differ.
_UNGRAPHED_LAYER_S, _SHARPNESS, _SMALL_STEP = 900e-6, 8, 512
_SEQUENCE_S = 8e-6  # Scheduling, sampling and streaming for one sequence in one step.
# Guesses, not fits: the part of that which a saturated front end causes, and that process's time for one chunk.
_STREAMING = 0.5
_CHUNK_S = 60e-6
REQUEST_S = 0.02  # From the socket to the scheduler, and back with the first token.
_NVLINK_LATENCY_S = 3e-6
_PCIE_LATENCY_S = 35e-6


@dataclass(frozen=True)
class Lengths:
    """A workload's mean request, and the share of its prompt that a prefix cache would hold."""

    input_tokens: float
    output_tokens: float
    shared: float = 0.0
    # A user's pause before each request. The curve is of the requests in flight, so it leaves that out.
    think_s: float = 0.0
    # Their tokens in the input are a guess, and the curve has no encoder.
    has_images: bool = False


@dataclass(frozen=True)
class Curve:
    """Estimates for one replica at each of several concurrencies."""

    output_tok_per_s: Floats
    tpot_ms: Floats
    ttft_ms: Floats
    # For each concurrency, the share of TPOT that each of PARTS takes.
    shares: Floats


def max_decode_tok_per_s(model: Model, card: Card, shape: Shape) -> float:
    """One stream must read every weight that it uses for each step. Pipeline stages take turns, so only TP helps."""
    one_token = np.ones(1) / shape.pooled_ranks
    return float(shape.tp * card.bandwidth_gb_s * 1e9 / _weights_read(model, shape, one_token)[0])


def max_prefill_tok_per_s(model: Model, card: Card, shape: Shape) -> float:
    flops = card.tflops * 1e12 * 2.0 ** _halvings(model, card, shape)
    return shape.gpus * flops / (2 * (model.dense + model.experts * model.active_share))


def max_link_tok_per_s(model: Model, card: Card, shape: Shape) -> float | None:
    sent = _link_bytes(model, shape)
    return shape.pooled_ranks * card.among(shape.tp * shape.pooled_ranks).link_gb_s * 1e9 / sent if sent else None


def load_curve(
    model: Model, card: Card, shape: Shape, lengths: Lengths, kv_cache_gib: float, users: Floats, trough: float = 1
) -> Curve:
    """A closed loop under continuous batching: some steps only decode, and the others also carry a prefill chunk.

    `trough` is the share that counts of what the host needs for steps that a prefill makes too large for a graph.
    """
    cached = lengths.input_tokens * lengths.shared if shape.prefix_cache else 0
    prompt, output = max(lengths.input_tokens - cached, 1), lengths.output_tokens
    context = lengths.input_tokens + output / 2
    kept, width = shape.tokens_per_step, width_of(shape)
    steps = output / kept
    per_rank = np.maximum(users / shape.dp, 1)
    room = max(kv_cache_gib / sequence_gib(model, shape, prompt + output), 1)
    # A step's token budget must cover the decodes, and the prompts that replace finished requests.
    fed = max(shape.token_budget * steps / (prompt + steps * width), 1)
    running = np.minimum(per_rank, min(shape.batch, room, fed))
    batch = np.maximum(running / shape.pp, 1)

    free_budget = np.maximum(shape.token_budget - batch * width, 1)
    chunk = np.minimum(free_budget, prompt)
    decode = step_s(model, card, shape, batch, context, 0 * batch, 0)
    # A request's own prefill comes before its first token, so only the others' slow it down.
    mixed_share = np.minimum((running - 1) / shape.pp * prompt / steps / chunk, 1)
    prefilling: Floats | float = 1
    if shape.pooled_ranks > 1:  # Every rank waits for any that prefills, though they share the experts' work.
        own_share = np.maximum(mixed_share, 1e-9)
        mixed_share = 1 - (1 - own_share) ** shape.pooled_ranks
        prefilling = own_share / mixed_share
    mixed = step_s(model, card, shape, batch, context, chunk, lengths.input_tokens, prefilling)
    mixed[-1] = decode[-1] + trough * (mixed[-1] - decode[-1])
    parts = (1 - mixed_share) * decode + mixed_share * mixed
    tpot = parts.sum(axis=0) * shape.pp / kept

    # Requests that finish together come back together, and wait for as much of each other as a step can hold.
    wave = np.minimum(free_budget, prompt * batch**_WAVE)
    wave_s = step_s(model, card, shape, batch, context, wave, lengths.input_tokens)[:-1].sum(axis=0) + mixed[-1]
    prefill = wave_s * (np.maximum(prompt / wave, 1) + shape.pp - 1 / running)
    # However short the outputs, every running request's prompt is computed once in each request's time.
    prefill = np.maximum(prefill, running * prompt / wave * wave_s - steps * mixed.sum(axis=0) * shape.pp)
    served = REQUEST_S + prefill + (output - 1) * tpot
    waiting = served * (per_rank / running - 1)
    return Curve(
        output_tok_per_s=users * output / (served + waiting),
        tpot_ms=1e3 * tpot,
        ttft_ms=1e3 * (REQUEST_S + prefill + waiting),
        shares=(parts / parts.sum(axis=0)).T,
    )


def _halvings(model: Model, card: Card, shape: Shape) -> int:
    """How many times the tensor cores' numbers are halved from 16 bits."""
    bits = model.quantization.activation_bits if model.quantization else shape.weight_bits
    if bits == 4 and card.capability >= 10:
        return 2
    return int(bits == 8 and card.capability >= 8.9)


def _weights_read(model: Model, shape: Shape, tokens: Floats) -> Floats:
    """By one data-parallel rank, when each has this many tokens."""
    dense, experts = bytes_per_weight(model, shape)
    # Some experts are more popular than others, so a batch touches fewer than even routing would.
    odds = max(1 - model.active_share, 1e-9) ** (-1 / _EVENNESS) - 1
    touched: Floats = (1 - (1 + odds * tokens * shape.pooled_ranks) ** -_EVENNESS) / shape.pooled_ranks
    return model.dense * dense + model.experts * experts * touched + model.embedding * shape.value_bytes


def _link_bytes(model: Model, shape: Shape) -> float:
    """For one token: two ring all-reduces a layer, and the way to the experts of other ranks and back."""
    copies = 2 * (shape.tp - 1) + min(model.experts_per_token, shape.pooled_ranks - 1)
    return 2 * model.layers * model.hidden * shape.value_bytes * copies / shape.tp


def width_of(shape: Shape) -> int:
    """The tokens that a step computes for each decoding sequence."""
    return shape.speculation.width if shape.speculation else 1


def step_s(
    model: Model,
    card: Card,
    shape: Shape,
    batch: Floats,
    context: float,
    chunk: Floats,
    prompt: float,
    prefilling: Floats | float = 1,
) -> Floats:
    """The seconds that each of PARTS takes in one step of one pipeline stage, with the drafting for the next.

    `prefilling` is the share of the pooled ranks that carry a chunk.
    """
    decoded = batch * width_of(shape)
    tokens, routed = decoded + chunk, decoded + chunk * prefilling
    bandwidth = card.bandwidth_gb_s * 1e9 * _BANDWIDTH
    flops = card.tflops * 1e12 * _COMPUTE * shape.tp * (1 if card.is_cpu else 2 / shape.value_bytes)
    reading = _weights_read(model, shape, routed) / shape.tp / bandwidth
    multiplying = 2 * (
        tokens * model.dense + routed * model.experts * model.active_share / _EXPERT_COMPUTE + decoded * model.embedding
    )
    multiplying /= flops * _HALVED_BITS ** _halvings(model, card, shape)
    both = (reading**_OVERLAP + multiplying**_OVERLAP) ** (1 / _OVERLAP)
    attended = sum(group.layers * min(prompt / 2, group.window or prompt) for group in model.attention)
    # A sequence's first token hides behind the reading of its cache, and its draft tokens do not.
    behind = sum(group.layers * min(context, group.window or context) for group in model.attention)
    attending = 4 * (chunk * attended + (decoded - batch) * behind) * model.heads * model.head_dim / flops
    # Norms, activations and residuals pass each token's hidden state through memory, on every GPU.
    passing = (
        tokens
        * model.layers
        * (_PASSES * model.hidden + 4 * model.mlp_width / shape.tp)
        * shape.value_bytes
        / bandwidth
    )
    kv = batch * sequence_gib(model, shape, context) * shape.pp * GIB / bandwidth
    kv *= 1 if shape.kv_bytes >= 2 else _KV_UNPACKING

    peers = shape.tp * shape.pooled_ranks
    hops, card = np.log2(peers * shape.dcp), card.among(peers)
    # Over PCIe, a group's GPUs share switches and cross sockets.
    link = card.link_gb_s * 1e9 * (_NVLINK if card.has_nvlink else _PCIE / max(peers - 1, 1))
    latency = 2 * model.layers * hops * (_NVLINK_LATENCY_S if card.has_nvlink else _PCIE_LATENCY_S)
    # Where the cache is spread, each GPU gets its peers' queries, and sends back what it found for them.
    queries = sum(each.layers * each.width for each in model.attention) * model.heads / shape.tp * (shape.dcp - 1)
    talking = latency + (tokens * _link_bytes(model, shape) + decoded * 2 * queries * shape.value_bytes) / link

    on_gpu = [
        both * (reading / both) ** _OVERLAP,
        kv,
        both * (multiplying / both) ** _OVERLAP + attending + passing,
        talking,
    ]
    fixed = model.layers * (_LAYER_S + (_ROUTING_S if model.expert_count else 0)) + batch * _SEQUENCE_S
    if (relief := shape.stream_interval * shape.front_ends) > 1:
        # The front end works beside the GPU, so relieving it helps only as it comes near to falling behind.
        use = batch * _CHUNK_S / (sum(on_gpu) + fixed) * shape.pp
        fixed -= batch * _SEQUENCE_S * _STREAMING * (np.minimum(use, 1) ** 2 - np.minimum(use / relief, 1) ** 2)
    # The host launches kernels while the GPU works, so only the excess shows.
    busy = sum(on_gpu) + fixed
    host_bound = ((model.layers * _UNGRAPHED_LAYER_S) ** _SHARPNESS + busy**_SHARPNESS) ** (1 / _SHARPNESS)
    eager = 0 if shape.graph_batch else np.hypot(model.layers * EAGER_LAYER_S, busy) - busy
    launching = np.where(tokens > (shape.graph_batch or _SMALL_STEP), np.maximum(host_bound - busy - eager, 0), 0)
    parts: Floats = np.stack([*on_gpu, fixed + eager, launching]) / shape.pp
    if (speculation := shape.speculation) and (drafter := speculation.drafter):
        alone = replace(shape, speculation=None)
        if speculation.method == "mtp":  # Its heads take turns, one for each draft token.
            share = 1 / drafter.layers
            drafter = replace(drafter, dense=drafter.dense * share, experts=drafter.experts * share, layers=1)
        parts += step_s(drafter, card, alone, batch, context, chunk, prompt, prefilling)
        parts += (speculation.depth - 1) * step_s(drafter, card, alone, batch, context, 0 * chunk, 0)
    return parts
