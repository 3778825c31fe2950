"""Runs vLLM's real `Scheduler` on a clock of its own: `scheduler_inside.py MODEL`. It runs in vLLM's Python.

Each line of stdin is a run as JSON, and gets one line back, with the time of each request's first and last token.
"""

import json
import os
import sys

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to stdout.

import torch  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.sampling_params import SamplingParams  # noqa: E402
from vllm.utils.hashing import sha256  # noqa: E402
from vllm.v1 import kv_cache_interface as kv  # noqa: E402
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash  # noqa: E402
from vllm.v1.core.sched.scheduler import Scheduler  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

BLOCK = 16
CONFIG = EngineArgs(
    sys.argv[1], skip_tokenizer_init=True, async_scheduling=False, enforce_eager=True
).create_engine_config()


def scheduler_for(run):
    limits, cache, blocks = CONFIG.scheduler_config, CONFIG.cache_config, run["cache_tokens"] // BLOCK + 1
    limits.max_num_batched_tokens = limits.max_num_scheduled_tokens = run["token_budget"]
    limits.max_num_seqs = run["batch"]
    cache.block_size, cache.num_gpu_blocks, cache.enable_prefix_caching = BLOCK, blocks, run["prefix_cache"]
    spec = kv.FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    group = (getattr(kv, "KVCacheGroup", None) or kv.KVCacheGroupSpec)(["layer"], spec)
    return Scheduler(CONFIG, kv.KVCacheConfig(blocks, [], [group]), StructuredOutputManager(CONFIG), BLOCK)


def served(run):
    scheduler, hasher = scheduler_for(run), get_request_block_hasher(BLOCK, sha256)
    count, now, arrived, preemptions = len(run["due"]), 0, 0, 0
    first, last = [None] * count, [None] * count
    while arrived < count or scheduler.has_unfinished_requests():
        now = now if scheduler.has_unfinished_requests() else max(now, run["due"][arrived])
        while arrived < count and run["due"][arrived] <= now:
            inputs, outputs, shared = (int(run[name][arrived]) for name in ("inputs", "outputs", "shared"))
            prompt = [1] * shared + [2 + arrived] * (inputs - shared)
            settings = SamplingParams(max_tokens=outputs, ignore_eos=True)
            scheduler.add_request(Request(str(arrived), prompt, settings, None, block_hasher=hasher))
            arrived += 1
        step = scheduler.schedule()
        requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        sampled = [[0] if each.num_computed_tokens >= each.num_tokens else [] for each in requests]
        decoding = [
            each for each in requests if step.num_scheduled_tokens[each.request_id] == 1 and each.num_output_tokens
        ]
        fixed_s, token_s, decode_s, cached_s = run["costs"]
        now += fixed_s + token_s * step.total_num_scheduled_tokens
        now += decode_s * len(decoding) + cached_s * sum(each.num_tokens for each in decoding)
        preemptions += len(step.preempted_req_ids or ())
        names = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(names, {name: place for place, name in enumerate(names)}, sampled)
        scheduler.update_from_output(step, output)
        for number in (int(name) for name, tokens in zip(names, sampled, strict=True) if tokens):
            first[number], last[number] = first[number] or now, now
    return {"first": first, "last": last, "preemptions": preemptions}


init_none_hash(sha256)
for line in sys.stdin:
    print(json.dumps(served(json.loads(line))), file=answers, flush=True)
