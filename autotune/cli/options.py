"""Flags that several commands share. None means not given, so that a study file's value stands."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _option(text: str, metavar: str, panel: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and nothing else.")]
Study = Annotated[str, Argument(help="A study's folder, or its name under --dir.", show_default=False)]
Dir = Annotated[Path, Option(help="Where studies are kept.")]
Output = Annotated[Path | None, _option("Write to this file; - is stdout.", "FILE", None, "--output", "-o")]

Model = Annotated[str | None, _option("A hub id or a folder.", "X")]
Revision = Annotated[str | None, _option("A branch, tag or commit of the model.", "REV")]
Gpus = Annotated[int | None, _option("How many GPUs. Default: all that are visible, or with none the CPU.", "N")]
GpuType = Annotated[str | None, _option("A card such as H100, or a YAML file that describes one.", "TYPE")]
GpuTypes = Annotated[
    str | None, _option("A card such as H100, or a YAML file that describes one. With --demand, several.", "TYPE,...")
]
Engine = Annotated[str | None, _option("vllm (default), lmdeploy, sglang, or several with commas.", "NAME")]
EngineVersion = Annotated[str | None, _option("The engine's release.", "V")]
Baseline = Annotated[
    str | None,
    _option(
        "What you run today: a command, a script, a Compose file, a Kubernetes manifest or a unit.",
        "FILE|TEXT",
        "Search",
    ),
]
Checkpoint = Annotated[
    list[str] | None, _option("Another checkpoint of the model to try, such as FP8. May be repeated.", "X", "Search")
]
Draft = Annotated[list[str] | None, _option("An EAGLE head or a draft model to try. May be repeated.", "X", "Search")]
Set = Annotated[list[str] | None, _option("Pin an engine flag, or env:NAME. May be repeated.", "KNOB=VALUE", "Search")]
Space = Annotated[str | None, _option("Add or replace knobs.", "FILE", "Search")]
Lossless = Annotated[
    bool | None, Option("--lossless", help="Leave out knobs that lose precision.", rich_help_panel="Search")
]
Objective = Annotated[str | None, _option("goodput (default), throughput, latency or energy.", "NAME", "Goal")]
Slo = Annotated[str | None, _option("As in ttft_p95=500ms,tpot_p95=50ms.", "LIMITS", "Goal")]
Context = Annotated[int | None, _option("The context to serve. Default: the model's, up to 32k.", "N", "Goal")]

Workload = Annotated[
    str | None,
    _option("chat (default), rag, code, batch, agent, vision, embed, a file or a server's URL.", "NAME", "Workload"),
]
InputTokens = Annotated[int | None, _option("The exact length of each prompt.", "N", "Workload")]
OutputTokens = Annotated[int | None, _option("The exact length of each answer.", "N", "Workload")]
ThinkTime = Annotated[str | None, _option("A user's pause before each request, as in 5s.", "TIME", "Workload")]
ImageSize = Annotated[str | None, _option("Of each image. Default: 1024x768, or its own.", "WxH", "Workload")]
ImagesPerRequest = Annotated[int | None, _option("Generated images in a preset's request.", "N", "Workload")]
Columns = Annotated[
    list[str] | None,
    _option("How to read the workload file, as in prompt=question,timestamp=ms.", "FIELD=COLUMN", "Workload"),
]
Arrivals = Annotated[str | None, _option("closed (default), poisson, bursty or trace.", "KIND", "Workload")]
Concurrency = Annotated[int | None, _option("Users in a closed loop.", "N", "Workload")]
Rate = Annotated[float | None, _option("Requests per second.", "R", "Workload")]
Tokenizer = Annotated[str | None, _option("A hub id or a folder, if not the model's own.", "X", "Workload")]
Seed = Annotated[int | None, _option("Seeds the workload and the search.", "N", "Workload")]
ProbeTime = Annotated[str | None, _option("The longest window of one probe, as in 30s.", "TIME", "Workload")]
StallTimeout = Annotated[str | None, _option("How long an engine may make no progress. Default: 5m.", "TIME")]

EnginePath = Annotated[list[str] | None, _option("An engine's command or environment; NAME=PATH if several.", "PATH")]
Image = Annotated[
    list[str] | None, _option("Run the engine from this image; ENGINE=IMAGE if several. Repeat it to compare.", "IMAGE")
]
Runtime = Annotated[str | None, _option("docker, podman, or host to run the baseline without its image.", "NAME")]
Budget = Annotated[str | None, _option("Wall-clock time, as in 30m. Default: 1h.", "TIME", "Search")]
Trials = Annotated[int | None, _option("Run this many trials, time allowing.", "N", "Search")]
Sampler = Annotated[str | None, _option("guided (default), tpe, random or grid.", "NAME", "Search")]
Latency = Annotated[str | None, _option("What the latency objective lowers. Default: e2e_p50.", "STAT", "Goal")]
QualityTolerance = Annotated[
    float | None, _option("The distance allowed from the baseline. Default: 0.05.", "D", "Goal")
]
GpuPrice = Annotated[
    str | None, _option("The price of one GPU-hour, or of each card's, as in H100=2.5,L40S=1.", "PRICE", "Goal")
]
Demand = Annotated[float | None, _option("Requests per second that the deployment must serve.", "R", "Goal")]
Name = Annotated[str | None, _option("The study's name. Default: made from its settings.", "NAME", "Storage")]
StudyDir = Annotated[Path | None, _option("Where studies are kept. Default: runs.", "DIR", "Storage")]
Storage = Annotated[str | None, _option("Keep the study in PostgreSQL too.", "URL", "Storage")]
RayAddress = Annotated[str | None, _option("Join this Ray cluster.", "HOST:PORT", "Storage")]
Prefetch = Annotated[
    bool | None,
    Option("--prefetch", help="Read the weights into RAM before the clock starts.", rich_help_panel="Storage"),
]


def given(flags: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in names and value not in (None, (), [])}
