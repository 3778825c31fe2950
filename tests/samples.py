"""Made-up studies, for the code that only reads them."""

import random

from msgspec.structs import replace

from autotune.estimates import Estimate, Promise
from autotune.records import (
    Config,
    Finding,
    Gain,
    Installed,
    Memory,
    Outcome,
    Percentiles,
    Probe,
    Startup,
    Telemetry,
    Trial,
)
from autotune.spec.study import StudySpec
from autotune.store.folder import Folder
from autotune.store.manifest import Manifest
from autotune.store.result import load

SPACE = {
    "tensor-parallel-size": [1, 2, 4],
    "max-num-batched-tokens": [512, 2048, 8192],
    "kv-cache-dtype": ["auto", "fp8"],
    "enforce-eager": [False, True],
}
DEFAULTS = {"tensor-parallel-size": 1, "max-num-batched-tokens": 8192, "kv-cache-dtype": "auto", "enforce-eager": False}


def probe(load, tpot_ms, ttft_ms=100.0):
    def spread(median):
        return Percentiles(median, 1.2 * median, 1.4 * median, median)

    e2e_ms = ttft_ms + 255 * tpot_ms
    return Probe(
        load=load,
        output_tok_per_s=load * 256 / e2e_ms * 1000,
        ttft_ms=spread(ttft_ms),
        tpot_ms=spread(tpot_ms),
        e2e_ms=spread(e2e_ms),
        judged_ms={"tpot_p95": 1.2 * tpot_ms, "ttft_p95": 1.2 * ttft_ms},
        requests_ok=2 * load,
        output_tokens=512 * load,
        window_s=20,
        telemetry=Telemetry(gpu_busy=0.9, power_w=500),
    )


def promise(best, replicas, launches=0):
    rate, speed = replicas * best.requests_per_s, replicas * best.output_tok_per_s
    figures = rate, rate, 0.9 * rate, 1.1 * rate, Estimate(speed, 0.03 * speed), best.load, best.load
    return Promise(*figures, output_tokens=256, requests=best.requests_ok, launches=launches)


def trial(number, knobs, role="candidate"):
    size = knobs["tensor-parallel-size"]
    slope = (0.2 if knobs["kv-cache-dtype"] == "fp8" else 0.3) / size**1.1
    floor = 12 / size**0.7 + 8 * knobs["enforce-eager"] + knobs["max-num-batched-tokens"] / 8192
    probes = [probe(users * size, floor + slope * users * size, 80 + 4 * users) for users in (1, 32, 48, 64, 96)]
    best = max((p for p in probes if p.judged_ms["tpot_p95"] <= 36), key=lambda p: p.output_tok_per_s)
    return Trial(
        number=number,
        config=Config("vllm", knobs | {"max-model-len": 8192}),
        role=role,
        flags={name: value for name, value in knobs.items() if value != DEFAULTS[name]} | {"max-model-len": 8192},
        gpus_per_replica=size,
        replicas=8 // size,
        lossy=knobs["kv-cache-dtype"] == "fp8",
        state="complete",
        command=["vllm", "serve", "org/model"],
        devices=[f"host:{number % 2 * 4 + index}" for index in range(size)],
        started_s=number // 2 * 200,
        ended_s=number // 2 * 200 + 195,
        memory=Memory(79.2, 15 / size, 1.9, 0.9, 0.3, 70 - 15 / size),
        startup=Startup(seconds=90, kv_cache_gib=69.5 - 15 / size, kv_cache_tokens=450_000 * size),
        probes=probes,
        best=best,
        score=best.output_tok_per_s * (8 // size),
        promise=promise(best, 8 // size),
        bottleneck="memory bandwidth",
    )


def amend(result, spec=None, **fields):
    """Makes a result that of a study with other settings or other fields in its manifest."""
    spec = spec if isinstance(spec, StudySpec) else result.manifest.spec.model_copy(update=spec)
    nodes = {"nodes": [fields["gpus"]]} if "gpus" in fields else {}
    object.__setattr__(result, "manifest", replace(result.manifest, spec=spec, **nodes | fields))


def study(path, trials=12, model="org/model", finished=True):
    """Writes a study of 8 GPUs in which every fifth trial fails, and opens it."""
    rng, folder = random.Random(0), Folder(path)
    made = [trial(0, DEFAULTS, "default")]
    made += [trial(n, {name: rng.choice(values) for name, values in SPACE.items()}) for n in range(1, trials)]
    for failed in made[4::5]:
        failed.state, failed.probes, failed.best, failed.score, failed.startup = "failed", [], None, None, None
        failed.promise = None
        failed.failure = Finding("out_of_memory", "CUDA out of memory", "Lower the memory fraction.")
    for each in made:
        folder.save(each)
        folder.log_path(each).write_text(f"INFO loading\n{each.failure.evidence if each.failure else 'INFO ready'}\n")
    winner = max(made, key=lambda each: each.score or 0)
    ratio = winner.score / made[0].score
    outcome = Outcome("better", "It won every relaunch.", winner.number, Gain(ratio, 0.95 * ratio, 1.05 * ratio))
    manifest = Manifest(
        autotune_version="0.1.0",
        created="2026-01-01T00:00:00+00:00",
        spec=StudySpec(model=model, gpus=8, arrivals="closed"),
        model_revision=None if model.startswith("/") else "0123456789abcdef0123456789abcdef01234567",
        workload="chat: about 1,024 tokens in and 256 out",
        workload_digest="0" * 16,
        device="H100",
        gpus=8,
        nodes=[8],
        driver="580.65",
        engines={"vllm": Installed("/usr/bin/vllm", "0.33.0", True, {"VLLM_NO_USAGE_STATS": "1"})},
        context=8192,
        space={f"vllm/{name}": values for name, values in SPACE.items()},
        limits="tpot_p95=36ms,ttft_p95=1000ms",
        baseline=0,
        spent_s=made[-1].ended_s,
        outcome=outcome if finished else None,
    )
    folder.save(manifest)
    return load(path)
