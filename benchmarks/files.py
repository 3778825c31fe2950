"""The memory and the processor time that `plan` takes for a workload file of 1 GB, in each of several forms.

The form `record.jsonl` is small, but one of its records has 15 MB, which is just under the limit.
"""

import argparse
import base64
import io
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMS = ("chat.jsonl", "chat.json", "chat.parquet", "conversations.jsonl", "agents.jsonl", "images.jsonl")
RECORD = "record.jsonl"
MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
BYTES, ROW_GROUP_BYTES, RECORD_BYTES = 10**9, 250 * 10**6, 15 * 10**6


def records(kind: str) -> Iterator[dict[str, Any]]:
    from PIL import Image

    rng, words = random.Random(0), Path(__file__).read_text().split()
    texts = [" ".join(rng.choices(words, k=rng.randrange(50, 600))) for _ in range(2000)]
    schema = {"properties": {f"p{n}": {"type": "string", "description": texts[n][:60]} for n in range(5)}}
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": schema}} for n in range(10)]
    Image.frombytes("RGB", (256, 256), rng.randbytes(3 * 256 * 256)).save(png := io.BytesIO(), "PNG")
    image = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    roles = ["user", "assistant"] * 4 if kind == "conversations" else ["user"]
    more: dict[str, dict[str, Any]] = {"agents": {"tools": tools}, "images": {"image": image}}
    while True:
        yield {"messages": [{"role": role, "content": rng.choice(texts)} for role in roles]} | more.get(kind, {})


def write(path: Path) -> None:
    made = records(path.stem)
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow.parquet import ParquetWriter

        some = pyarrow.Table.from_pylist(list(itertools.islice(made, 2000)))
        group = pyarrow.concat_tables([some] * (ROW_GROUP_BYTES // some.nbytes))
        with ParquetWriter(path, group.schema, compression="none", use_dictionary=False) as writer:
            while path.stat().st_size < BYTES - ROW_GROUP_BYTES / 2:
                writer.write_table(group)
        return
    if path.name == RECORD:
        some = list(itertools.islice(made, 100))
        text = some[0]["messages"][0]["content"]
        long = {"messages": [{"role": "user", "content": text * (RECORD_BYTES // len(json.dumps(text)))}]}
        path.write_text("".join(json.dumps(each) + "\n" for each in [*some, long]))
        return
    opening, between, closing = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "")
    with path.open("w") as file:
        size = file.write(opening + json.dumps(next(made)))
        while size < BYTES:
            size += file.write(between + json.dumps(next(made)))
        file.write(closing)


def measure(form: str, model: str = MODEL) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak of memory starts from its parent's, so the parent stays small.
        writer = multiprocessing.Process(target=write, args=[path := Path(folder, form)])
        writer.start()
        writer.join()
        flags = ["--model", VISION_MODEL if path.stem == "images" else model, "--gpu-type", "L4", "--workload", path]
        command = [sys.executable, "-m", "autotune", "plan", *map(str, flags)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        peak, cpu_s = f"{usage.ru_maxrss / 1000:.0f} MB", usage.ru_utime + usage.ru_stime
        print(f"{path.stat().st_size / 1e6:,.0f} MB of {form}: {peak} at most, {cpu_s:.0f} CPU-seconds", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=(*FORMS, RECORD), help=", ".join((*FORMS, RECORD)))
    for name in parser.parse_args().forms:
        measure(name)
