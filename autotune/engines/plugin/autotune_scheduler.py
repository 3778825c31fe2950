"""A scheduler for vLLM whose limits can be lowered while it runs. It is for tuning only, and never exported.

This runs inside the engine's Python, and imports nothing of autotune. The limits come from the JSON file that
AUTOTUNE_LIMITS names, read when a request comes. vLLM's interface is not public, so each scheduler writes back the
limits that it has taken on. It writes null if it was busy and could not take them on, or if a step ever exceeds them.
"""

import json
import os
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

_TOKENS, _SEQUENCES, _PREFILL = "max-num-batched-tokens", "max-num-seqs", "long-prefill-token-threshold"


def LiveScheduler(vllm_config: Any, **options: Any) -> Any:
    """Stands in for a class, since its base depends on whether vLLM chose to schedule asynchronously."""
    base: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    return type("LiveScheduler", (_Live, base), {"_base": base})(vllm_config=vllm_config, **options)


class _Live:
    _limits: dict[str, int] | None = None
    _asked = ""

    def add_request(self: Any, request: Any) -> None:
        file = Path(os.environ["AUTOTUNE_LIMITS"])
        if file.exists() and (asked := file.read_text()) != self._asked:
            self._asked = asked
            self._answer(json.loads(asked) if not self.running and self._take_on(json.loads(asked)) else None)
        self._base.add_request(self, request)

    def schedule(self: Any, *arguments: Any, **options: Any) -> Any:
        step = self._base.schedule(self, *arguments, **options)
        if self._limits:
            seen = {_TOKENS: step.total_num_scheduled_tokens, _SEQUENCES: len(step.num_scheduled_tokens)}
            if any(count > self._limits.get(name, count) for name, count in seen.items()):
                self._answer(None)
        return step

    def _take_on(self: Any, limits: dict[str, int]) -> bool:
        # Before 0.32, one limit served both for admission and for the runner's slots.
        admission = "max_num_active_reqs" if hasattr(self, "max_num_active_reqs") else "max_num_running_reqs"
        places = {
            _TOKENS: (self, "max_num_scheduled_tokens"),
            _SEQUENCES: (self, admission),
            _PREFILL: (self.scheduler_config, "long_prefill_token_threshold"),
        }
        ceilings = {
            _TOKENS: self.scheduler_config.max_num_batched_tokens,
            _SEQUENCES: self.scheduler_config.max_num_seqs,
        }
        if not all(hasattr(*places[name]) and value <= ceilings.get(name, value) for name, value in limits.items()):
            return False
        for name, value in limits.items():
            owner, attribute = places[name]
            setattr(owner, attribute, value)
        return True

    def _answer(self, limits: dict[str, int] | None) -> None:
        self._limits = limits
        Path(f"{os.environ['AUTOTUNE_LIMITS']}.{os.getpid()}").write_text(json.dumps(limits))
