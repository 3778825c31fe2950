"""A simulation of continuous batching, by the rules of vLLM's scheduler.

Each step gives every decoding request a token, and fills the rest of the token budget with prompts in order of arrival.
A request is admitted while the batch has a place and the KV cache has room for its prompt. When the cache runs out, the
newest request is preempted, and later computes again what the prefix cache has lost of it meanwhile.
"""

import heapq
import math

import numpy as np
from numba import njit

from autotune.capacity.requests import Requests, Times
from autotune.estimates import EngineModel
from autotune.sizing.roofline import Floats

_WAITING, _RUNNING, _ENDED = 0, 1, 2


def simulate(
    model: EngineModel, requests: Requests, due: Floats, is_closed: bool = False, most_in_flight: float = math.inf
) -> Times:
    """`due` has the time at which each request is sent. In a closed loop, it has only each user's first.

    A request that finds `most_in_flight` others is turned away.
    """
    inputs, outputs, shared, cached, think_s = requests
    if not model.prefix_cache:
        shared = cached = np.zeros_like(inputs)
    costs = model.decode_s, model.cached_s, model.attended_s, model.launching_s, model.request_s, model.graph_tokens
    room = model.token_budget, model.batch, model.cache_tokens - shared.max(), most_in_flight
    pace = model.ranks, model.width, model.tokens_per_step
    lengths = inputs, outputs if model.streams else np.ones_like(outputs), shared, cached, think_s
    numbers = (tuple(map(float, each)) for each in (costs, room, pace))
    return Times(*_run(*lengths, due, is_closed, model.prefix_cache, np.array(model.step_s), *numbers))


@njit(cache=True, nogil=True)
def _run(
    inputs: Floats,
    outputs: Floats,
    shared: Floats,
    cached: Floats,
    think_s: Floats,
    due: Floats,
    is_closed: bool,
    prefix_cache: bool,
    step_s: Floats,
    costs: tuple[float, ...],
    room: tuple[float, ...],
    pace: tuple[float, ...],
) -> tuple[Floats, Floats, Floats]:
    """Numba compiles this, so it is one function over plain arrays. Steps that only decode are taken in one stride."""
    decode_s, cached_s, attended_s, launching_s, request_s, graph_tokens = costs
    token_budget, batch, cache_tokens, most_in_flight = room
    ranks, width, tokens_per_step = pace
    count = len(inputs)
    sent, first, last = np.full(count, np.nan), np.full(count, np.nan), np.full(count, np.nan)
    state = np.full(count, _WAITING)
    # All decoding requests advance together, so one clock counts their tokens. Each began at its own `origin`.
    token_clock, origin, endings = 0.0, np.full(count, np.nan), [(math.inf, 0)]
    # Of a preempted request: its output so far, and the `allocated` by which the cache has lost all of it.
    made, evicted_at = np.zeros(count), np.zeros(count)
    sendings = [math.inf, *due[: len(due) if is_closed else 1]]
    heapq.heapify(sendings)
    # Requests are admitted in order, so all before `head` are running or have ended. Only the last may be prefilling.
    arrived = head = in_flight = decoding = 0
    now = context = used = allocated = last_evicted_at = to_prefill = 0.0
    prefilled = [0][:0]

    while arrived < count or in_flight:
        now = now if in_flight else max(now, sendings[0])
        while arrived < count and sendings[0] <= now:
            sent[arrived] = heapq.heappop(sendings)
            if in_flight < most_in_flight:
                in_flight += 1
            else:
                state[arrived] = _ENDED
            arrived += 1
            if arrived < count and not is_closed:
                heapq.heappush(sendings, due[arrived])

        has_preempted = False
        while used + decoding * tokens_per_step > cache_tokens and decoding + (to_prefill > 0) > 1:
            head -= 1
            if state[head] == _RUNNING:
                if not to_prefill:
                    made[head], origin[head] = token_clock - origin[head], np.nan
                    decoding, context = decoding - 1, context - inputs[head] - made[head]
                held = inputs[head] - shared[head] + made[head]
                last_evicted_at = evicted_at[head] = max(last_evicted_at, allocated) + held - to_prefill
                state[head], used, to_prefill, has_preempted = _WAITING, used - held, 0.0, True

        decodes = math.ceil(decoding / ranks)
        budget, prompt_tokens, prompts, attended = max(token_budget - decodes * width, 0), 0.0, 0, 0.0
        while prompt_tokens < budget * ranks and not has_preempted:
            if not to_prefill:
                while head < arrived and state[head] == _ENDED:
                    head += 1
                running = decoding + len(prefilled)
                if head == arrived or running >= batch:
                    break
                held = inputs[head] - shared[head] + made[head]
                if running and used + held + decoding * tokens_per_step > cache_tokens:
                    break
                survived = max(evicted_at[head] - allocated, 0) * prefix_cache
                to_prefill = max(held - max(cached[head] - shared[head], survived), 1)
                state[head], head, used, allocated = _RUNNING, head + 1, used + held, allocated + to_prefill
            chunk = min(to_prefill, budget * ranks - prompt_tokens)
            attended += chunk * (inputs[head - 1] + made[head - 1] - to_prefill + chunk / 2)
            prompt_tokens, prompts, to_prefill = prompt_tokens + chunk, prompts + 1, to_prefill - chunk
            if not to_prefill:
                prefilled.append(head - 1)

        busy_ranks = min(ranks, max(prompts, prompt_tokens / max(budget, 1), 1))
        tokens = max(decodes * width + prompt_tokens / busy_ranks, 1)
        knot = min(int(math.log2(tokens)), len(step_s) - 2)
        seconds = step_s[knot] + (step_s[knot + 1] - step_s[knot]) * (tokens / (1 << knot) - 1)
        seconds += decode_s * decodes + cached_s * context / min(ranks, max(decoding, 1))
        seconds += attended_s * attended / busy_ranks
        steps = 1.0
        if decoding and not prompts and not has_preempted:
            to_an_end = (endings[0][0] - token_clock) / tokens_per_step
            to_an_arrival = (sendings[0] - now) / seconds if arrived < count else math.inf
            to_a_full_cache = (cache_tokens - used) / (decoding * tokens_per_step) if decoding > 1 else math.inf
            steps = max(np.ceil(min(to_an_end, to_an_arrival, to_a_full_cache) - 1e-6), 1)
            seconds += cached_s * decodes * tokens_per_step * (steps - 1) / 2
        now += steps * (max(seconds, launching_s) if tokens > graph_tokens else seconds)
        grown = steps * tokens_per_step * decoding
        token_clock += steps * tokens_per_step
        context, used, allocated = context + grown, used + grown, allocated + grown

        while prefilled:
            each = prefilled.pop()
            first[each] = first[each] if made[each] else now + request_s
            origin[each] = token_clock - made[each] - 1
            decoding, context, used = decoding + 1, context + inputs[each] + made[each] + 1, used + 1
            heapq.heappush(endings, (origin[each] + outputs[each], each))
        while endings[0][0] <= token_clock + 1e-6:
            ending, each = heapq.heappop(endings)
            if state[each] == _RUNNING and ending == origin[each] + outputs[each]:  # Else it was preempted since.
                size = inputs[each] + token_clock - origin[each]
                state[each], last[each], in_flight, decoding = _ENDED, now + request_s, in_flight - 1, decoding - 1
                context, used = context - size, used - size + shared[each]
                if is_closed:
                    heapq.heappush(sendings, last[each] + think_s[each])
    return sent, first, last
