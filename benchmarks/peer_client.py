"""The request loop of `vllm bench serve`, without its start-up and tokenizing. Runs in vLLM's environment.

Reads `URL USERS REQUESTS TOKENS` lines, and prints for each the tokens taken in for a second of CPU.
"""

import asyncio
import sys
import time

import aiohttp
from vllm.benchmarks.lib.endpoint_request_func import RequestFuncInput, async_request_openai_completions


async def measure(url: str, users: int, requests: int, tokens: int) -> float:
    slots = asyncio.Semaphore(users)
    asked = RequestFuncInput("word " * 64, f"{url}/v1/completions", 64, tokens, "model", ignore_eos=True)

    async def one(session: aiohttp.ClientSession) -> int:
        async with slots:
            output = await async_request_openai_completions(asked, session)
        assert output.success, output.error
        return int(output.output_tokens)

    began = time.process_time()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=users)) as session:
        counts = await asyncio.gather(*(one(session) for _ in range(requests)))
    return sum(counts) / (time.process_time() - began)


if __name__ == "__main__":
    for line in sys.stdin:
        address, *numbers = line.split()
        print("rate", asyncio.run(measure(address, *map(int, numbers))), flush=True)
