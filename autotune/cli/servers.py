"""The commands that look at one server."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.log import set_up_logging
from autotune.cli.output import print_json, print_parts
from autotune.errors import FAILED, NONE_FEASIBLE, InputError


@o.settings(*o.WORKLOAD, "slo", "stall_timeout")
def bench(
    url: Annotated[str | None, Option(help="A running server. Its API key is read from AUTOTUNE_API_KEY.")] = None,
    command: Annotated[
        str | None, Option(help="An engine's command, or a file that has it, to launch and measure.")
    ] = None,
    model: Annotated[str | None, Option(help="The served name. Default: the first in /v1/models.")] = None,
    requests: Annotated[
        int | None, Option(help="Send this many, and measure ramp-up and drain too.", metavar="N")
    ] = None,
    capacity: Annotated[bool, Option("--capacity", help="Find the highest rate that it holds within --slo.")] = False,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Measure a running server, or a launch command, at one load or up to its capacity.

    autotune bench --url http://127.0.0.1:8000 --concurrency 32 --slo tpot_p95=50ms
    autotune bench --url http://127.0.0.1:8000 --capacity --slo ttft_p95=1s,tpot_p95=50ms
    autotune bench --command 'vllm serve Qwen/Qwen3-8B' --rate 5 --workload requests.jsonl
    """
    from msgspec.structs import asdict

    from autotune.export.promise import promise_words
    from autotune.jobs.bench import bench, bench_capacity
    from autotune.report.summary import probe_summary
    from autotune.search.goal import Goal
    from autotune.spec.files import validate
    from autotune.spec.limits import parse_limits
    from autotune.spec.study import TrafficSpec

    set_up_logging()
    spec = validate(TrafficSpec, o.given(flags, TrafficSpec.model_fields))
    if capacity and requests is not None:
        raise InputError("--capacity chooses its own probes. Drop --requests.")
    if capacity:
        found = bench_capacity(spec, url, command, model)
        said = found.promise and promise_words(found.promise, found.arrivals)
        print_json(found) if json else print_parts(said or "It breaks the limits even at a low load.")
        raise Exit(0 if found.promise else NONE_FEASIBLE)
    probe, meets = bench(spec, url, command, model, requests)
    goal = Goal(limits=tuple(parse_limits(spec.slo or "")))
    fields = asdict(probe) | {"requests_per_s": probe.requests_per_s, "meets_limits": meets}
    print_json(fields) if json else print_parts(probe_summary(probe, goal))
    raise Exit(FAILED if not probe.requests_ok else NONE_FEASIBLE if meets is False else 0)


@o.settings("model", "revision", "gpus", "gpu_type", "engine", "input_tokens", "output_tokens", "concurrency")
def doctor(
    context_: typer.Context,
    command: Annotated[str | None, Option(help="A launch command, or a file that has it.")] = None,
    log: Annotated[Path | None, Option(help="An engine's log.", metavar="FILE")] = None,
    url: Annotated[str | None, Option(help="A running server.")] = None,
    observed_tok_per_s: Annotated[float | None, Option(help="The speed that one request gets.", metavar="N")] = None,
    target_tok_per_s: Annotated[float | None, Option(help="The speed that you want for it.", metavar="N")] = None,
    gpu_use: Annotated[float | None, Option(help="The GPU use that nvidia-smi shows.", metavar="PERCENT")] = None,
    speed_ups: Annotated[
        list[float] | None,
        Option(
            "--speed-up",
            help="A speed-up that you measured, such as 1.08. Give several to learn if it is noise.",
            metavar="X",
        ),
    ] = None,
    probe_device: Annotated[bool, Option(help="Skip the speed test of idle GPUs.")] = True,
    *,
    engine_version: o.EngineVersion = None,
    pins: Annotated[
        list[str] | None, Option("--set", help="An engine flag. May be repeated.", metavar="KNOB=VALUE")
    ] = None,
    json: o.Json = False,
    **_: Any,
) -> None:
    """Explain why an engine is slow or does not start.

    autotune doctor --log engine.log
    autotune doctor --url http://127.0.0.1:8000
    autotune doctor --command deployment.yaml --gpu-type H100 --observed-tok-per-s 5 --concurrency 8
    """
    from autotune.doctor.diagnosis import describe
    from autotune.jobs.doctor import doctor

    set_up_logging()
    diagnosis = doctor(**o.given(context_.params | {"log": log}, context_.params.keys() - {"json"}))
    print_json(diagnosis) if json else print(describe(diagnosis))
