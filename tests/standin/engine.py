"""A stand-in engine: a real subprocess that speaks one engine's dialect, with known delays and scripted faults.

Its script is a JSON object; see DEFAULTS. A rule `{"when": {flag: text}, ...}` changes the script for launches
that have those flags. It appends what happens to `events.jsonl` beside the script.
"""

import asyncio
import base64
import contextlib
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

DEFAULTS = {
    "version": None,
    "start_s": 0,
    "ttft_ms": 10,
    # TPOT is (tpot_ms + per_user_ms * running requests) / speed.
    "tpot_ms": 4,
    "per_user_ms": 0.5,
    "speed": 1,
    "tokens_per_chunk": 1,
    "running_usage": True,
    "split_chunks": False,
    "api_key": None,
    "fault": None,
    "log": "",
    "record_prompts": False,
    "adapters": [],
    # A command to run as its worker. The start waits for that to print a line.
    "worker": None,
    "rules": [],
}
DIALECTS = {
    "vllm": {
        "version": "0.35.0",
        "port": "port",
        "tp": "tensor-parallel-size",
        "batch": "max-num-seqs",
        "context": "max-model-len",
        "values": "host port revision served-model-name tensor-parallel-size pipeline-parallel-size max-num-seqs "
        "max-num-batched-tokens gpu-memory-utilization max-cudagraph-capture-size dtype kv-cache-dtype quantization "
        "speculative-config max-model-len api-key flavour lora-modules runner",
        "switches": "enforce-eager no-enforce-eager enable-prefix-caching no-enable-prefix-caching "
        "enable-expert-parallel trust-remote-code",
        "capacity": "INFO [kv_cache_utils.py:1] GPU KV cache size: 400,000 tokens, Maximum concurrency: 12.21x",
        "metrics": ("vllm:num_requests_running", "vllm:num_requests_waiting"),
    },
    "lmdeploy": {
        "version": "0.18.0",
        "port": "server-port",
        "tp": "tp",
        "batch": "max-batch-size",
        "context": "session-len",
        "values": "server-name server-port revision model-name backend tp max-batch-size max-prefill-token-num "
        "cache-max-entry-count dtype quant-policy session-len log-level max-log-len flavour "
        "distributed-executor-backend",
        "switches": "eager-mode enable-prefix-caching",
        "capacity": "[TM][INFO] Object cache budget: 50000.00 MB from free 62500.00 MB and ratio 0.8",
        "metrics": ("lmdeploy:num_requests_running", "lmdeploy:num_requests_waiting"),
    },
    "sglang": {
        "version": "1.0.1",
        "port": "port",
        "tp": "tp-size",
        "batch": "max-running-requests",
        "context": "context-length",
        "values": "host port model-path revision served-model-name tp-size pp-size ep-size max-running-requests "
        "chunked-prefill-size mem-fraction-static cuda-graph-max-bs-decode dtype kv-cache-dtype quantization "
        "speculative-algorithm context-length flavour",
        "switches": "enable-mixed-chunk disable-radix-cache enable-metrics",
        "capacity": "max_total_num_tokens=400000, chunked_prefill_size=8192, max_running_requests=2048",
        "metrics": ("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    },
}
START_FAULTS = {
    "out_of_memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    "unsupported_model": "ValueError: Model architectures ['Odd'] are not supported for now.",
    "port_in_use": "OSError: [Errno 98] Address already in use",
}
WORDS = 500


class Engine:
    def __init__(self, name, script, flags, model, note):
        self.name, self.dialect, self.script, self.flags, self.note = name, DIALECTS[name], script, flags, note
        self.model = flags.get("served-model-name") or flags.get("model-name") or model
        self.fault = script["fault"]
        self.speed = script["speed"] * int(flags.get(self.dialect["tp"], 1)) ** 0.5
        self.slots = asyncio.Semaphore(int(flags.get(self.dialect["batch"], 100_000)))
        self.running = self.waiting = self.served = 0

    async def connection(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "{}")
                path, key = first.split()[1], self.script["api_key"]
                if key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {key}":
                    status, answer = 401, {}
                elif body.get("stream") and (prompt := self.prompt(path, body)):
                    await self.stream(writer, body, prompt)
                    continue
                elif path in ("/v1/embeddings", "/v1/rerank"):
                    status, answer = 200, await self.pool(body)
                else:
                    status, answer = self.answer(path, body)
                data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
                writer.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))

    def prompt(self, path, body):
        if body.get("messages"):
            return path == "/v1/chat/completions" and [1] * len(body["messages"])
        if self.name == "lmdeploy":
            return path == "/v1/chat/completions" and body["messages"] == [] and body["input_ids"]
        return path == "/v1/completions" and body["model"] in (self.model, *self.script["adapters"]) and body["prompt"]

    async def pool(self, body):
        """A text's vector follows from its words, and its score from its vector."""
        if self.script["record_prompts"]:
            self.note("request", body=body)
        texts, salt = body.get("input") or body["documents"], b"!" * (self.fault == "damaged")
        async with self.slots:
            await asyncio.sleep(self.script["ttft_ms"] / 1000 / self.speed)
        draws = [random.Random(zlib.crc32(text.encode() + salt)) for text in texts]
        vectors = [[draw.gauss() for _ in range(8)] for draw in draws]
        if "input" in body:
            packed = [base64.b64encode(struct.pack("<8f", *vector)).decode() for vector in vectors]
            return {"data": [{"index": index, "embedding": each} for index, each in enumerate(packed)]}
        scores = sorted(((vector[0], index) for index, vector in enumerate(vectors)), reverse=True)
        if self.name == "sglang":
            return [{"index": index, "score": score} for score, index in scores]
        return {"results": [{"index": index, "relevance_score": 1 / (1 + 2.718**-score)} for score, index in scores]}

    def answer(self, path, body):
        logprob = -3.0 if self.fault == "damaged" else -1.0
        has_ready = self.name == "sglang" and not (self.script["version"] or "").startswith("0.")
        if path == "/health" or (path == "/ready" and has_ready):
            return 200, ""
        if path == "/v1/models":
            context = 64 if self.fault == "short_context" else int(self.flags.get(self.dialect["context"], 8192))
            adapters = [{"id": name, "parent": self.model} for name in self.script["adapters"]]
            return 200, {"data": [{"id": self.model, "owned_by": self.name, "max_model_len": context}, *adapters]}
        if path == "/metrics":
            running, waiting = self.dialect["metrics"]
            return 200, f'{running}{{engine="0"}} {self.running}\n{waiting}{{engine="0"}} {self.waiting}\n'
        if self.name == "vllm" and "prompt_logprobs" in body:
            scored = [None] + [{str(token): {"logprob": logprob}} for token in body["prompt"][1:]]
            return 200, {"choices": [{"prompt_logprobs": scored}]}
        if self.name == "sglang" and body.get("echo") and body.get("logprobs"):
            return 200, {"choices": [{"logprobs": {"token_logprobs": [None] + [logprob] * len(body["prompt"])}}]}
        if self.name == "lmdeploy" and path == "/get_ppl" and "enable-prefix-caching" not in self.flags:
            return 200, {"ppl": -logprob}
        return 400, {"message": "not understood"}

    async def stream(self, writer, body, prompt):
        self.served += 1
        if self.script["record_prompts"]:
            self.note("request", prompt=prompt, max_tokens=body["max_tokens"], body=body)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        fault = self.fault if self.served > 4 or self.fault in ("short_output", "stream_error", "damaged") else None
        if fault == "die":
            print("RuntimeError: CUDA error: an illegal memory access was encountered", flush=True)
            os._exit(1)
        if fault == "hang" or (fault == "one_hangs" and self.served == 12):
            await asyncio.sleep(3600)
        if fault == "stream_error" or (fault == "some_errors" and self.served % 10 == 0):
            await self.send(writer, {"error": {"message": "the engine core failed"}})
        else:
            self.waiting += 1
            async with self.slots:
                self.waiting, self.running = self.waiting - 1, self.running + 1
                try:
                    count = body["max_tokens"] - (fault == "short_output" or "response_format" in body)
                    await self.generate(writer, prompt, count, body.get("return_token_ids"))
                finally:
                    self.running -= 1
        await self.send(writer, "[DONE]")
        writer.write(b"0\r\n\r\n")

    async def generate(self, writer, prompt, count, with_ids):
        script, step = self.script, self.script["tokens_per_chunk"]
        due = time.monotonic() + script["ttft_ms"] / 1000
        ids = [(sum(prompt) + place * (7 if self.fault == "damaged" else 3)) % WORDS for place in range(count)]
        if self.name == "lmdeploy":
            await self.send(writer, {"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for start in range(0, count, step):
            chunk = ids[start : start + step]
            if start:
                due += len(chunk) * (script["tpot_ms"] + script["per_user_ms"] * self.running) / self.speed / 1000
            await asyncio.sleep(due - time.monotonic())
            text = "".join(f" w{each:03}" for each in chunk)
            usage = {"prompt_tokens": len(prompt), "completion_tokens": start + len(chunk)}
            if self.name == "lmdeploy":
                event = {"choices": [{"delta": {"content": text}, "output_ids": chunk}]}
            else:
                choice = {"text": text, "token_ids": chunk if with_ids else None}
                event = {"choices": [choice], "usage": usage if script["running_usage"] else None}
            await self.send(writer, event)
        await self.send(writer, {"choices": [], "usage": {"prompt_tokens": len(prompt), "completion_tokens": count}})

    async def send(self, writer, event):
        if writer.is_closing():
            raise ConnectionResetError
        data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        cut = random.randrange(1, len(data)) if self.script["split_chunks"] else len(data)
        for part in filter(None, (data[:cut], data[cut:])):
            writer.write(b"%x\r\n%s\r\n" % (len(part), part))
            await asyncio.sleep(0)

    async def serve(self):
        host = self.flags.get("host") or self.flags.get("server-name", "127.0.0.1")
        port = int(self.flags.get(self.dialect["port"], 8000))
        server = await asyncio.start_server(self.connection, host, port, backlog=4096)
        await server.serve_forever()


def parse(dialect, words):
    flags, model = {}, None
    while words:
        word = words.pop(0)
        if word.startswith("--") and "=" in word:
            word, _, value = word.partition("=")
            words.insert(0, value)
        if word == "--scheduler-cls":  # Its help leaves this out, so that no study counts on live limits.
            words.pop(0)
            continue
        if word[2:] in dialect["switches"].split():
            flags[word[2:]] = "on"
        elif word[2:] in dialect["values"].split():
            flags[word[2:]] = words.pop(0)
        elif word.startswith("-"):
            sys.exit(f"error: unrecognized arguments: {word}")
        else:
            model = word
    return flags, flags.get("model-path", model)


def main(name, script_path):
    dialect, script = DIALECTS[name], DEFAULTS | json.loads(Path(script_path).read_text())
    if sys.argv[1] == "--version":
        return print(script["version"] or dialect["version"])
    if sys.argv[-1].startswith("--help"):
        values = (f"  --{flag} {flag.upper().replace('-', '_')}" for flag in dialect["values"].split())
        return print("options:", *values, *(f"  --{flag}" for flag in dialect["switches"].split()), sep="\n")

    def note(event, **details):
        with Path(script_path).with_name("events.jsonl").open("a") as events:
            events.write(json.dumps({"event": event, "at": time.time(), "pid": os.getpid(), **details}) + "\n")

    flags, model = parse(dialect, sys.argv[2:])
    for rule in script["rules"]:
        script |= (
            rule if all((flags | {"model": model}).get(flag) == value for flag, value in rule["when"].items()) else {}
        )
    # Like some real workers, the child leaves the process group and ignores SIGTERM.
    stubborn = ["sh", "-c", "trap '' TERM; exec sleep 3600"] if script["fault"] == "stubborn" else ["sleep", "3600"]
    if script["worker"]:
        child = subprocess.Popen(script["worker"], stdout=subprocess.PIPE, start_new_session=True)
        child.stdout.readline()
    else:
        child = subprocess.Popen(stubborn, start_new_session=True)
    note("start", engine=name, model=model, flags=flags, child=child.pid, nice=os.nice(0), environment=dict(os.environ))
    signal.signal(signal.SIGTERM, lambda *_: (note("stop"), os._exit(0)))
    print(f"INFO starting {name}", script["log"], flush=True)
    if script["fault"] == "port_in_use_once" and not (marker := Path(script_path).with_name("clashed")).exists():
        marker.touch()
        sys.exit(START_FAULTS["port_in_use"])
    if script["fault"] in START_FAULTS:
        sys.exit(f"{START_FAULTS[script['fault']]}\nRuntimeError: Engine core initialization failed.")
    if script["fault"] == "segfault":
        os.kill(os.getpid(), signal.SIGKILL)
    if script["fault"] == "fallback":
        print("WARNING - Fallback to pytorch engine because this model is not supported by turbomind", flush=True)
    time.sleep(3600 if script["fault"] == "hang_on_start" else 0)
    while script["fault"] == "waits_aloud":
        time.sleep(0.1)
        print(f"INFO {time.strftime('%m-%d %H:%M:%S')} No block found in {time.process_time():.4f} seconds", flush=True)
    for shard in range(round(script["start_s"] * 10)):
        time.sleep(0.1)
        print(f"INFO loading shard {shard}", flush=True)
    print(dialect["capacity"], flush=True)
    return asyncio.run(Engine(name, script, flags, model, note).serve())
