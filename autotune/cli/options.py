"""Flags that several commands share. None means not given, so that a study file's value stands."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _option(text: str, metavar: str, panel: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and nothing else.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would be tried and how long it takes. Launch nothing.")]
Study = Annotated[str, Argument(help="A study's folder, or its name under --dir.")]
Dir = Annotated[Path, Option(help="Where studies are kept.", metavar="DIR")]
Output = Annotated[Path | None, _option("Write to this file; - is stdout.", "FILE", None, "--output", "-o")]

Model = Annotated[str | None, _option("A hub id or a folder.", "MODEL", "Model and hardware")]
Revision = Annotated[str | None, _option("A branch, tag or commit of the model.", "REV", "Model and hardware")]
Gpus = Annotated[
    int | None,
    _option("How many GPUs. Default: all that are visible, or with none the CPU.", "N", "Model and hardware"),
]
GpuType = Annotated[
    str | None, _option("A card such as H100, or a YAML file that describes one.", "TYPE", "Model and hardware")
]
GpuTypes = Annotated[
    str | None,
    _option(
        "A card such as H100, or a YAML file that describes one. With --demand, several.",
        "TYPE,...",
        "Model and hardware",
    ),
]
Engine = Annotated[str | None, _option("vllm (default), lmdeploy, sglang, or several with commas.", "NAME", "Engine")]
EngineVersion = Annotated[str | None, _option("The engine's release, as in 0.32.0.", "VERSION", "Engine")]
Baseline = Annotated[
    str | None,
    _option(
        "What you run today: a command, script, unit, Compose file, manifest, Helm values or Kustomize folder.",
        "FILE|TEXT",
        "Search",
    ),
]
Chart = Annotated[str | None, _option("The Helm chart for which --baseline has values.", "CHART", "Search")]
Checkpoint = Annotated[
    list[str] | None,
    _option("Another checkpoint of the model to try, such as FP8. May be repeated.", "MODEL", "Search"),
]
Draft = Annotated[
    list[str] | None, _option("An EAGLE head or a draft model to try. May be repeated.", "MODEL", "Search")
]
Set = Annotated[
    list[str] | None, _option("Fix an engine flag, or a variable as env:NAME. May be repeated.", "KNOB=VALUE", "Search")
]
Space = Annotated[str | None, _option("A YAML file of engine flags to search, and their values.", "FILE", "Search")]
Lossless = Annotated[
    bool | None, Option("--lossless", help="Try nothing that lowers precision, such as FP8.", rich_help_panel="Search")
]
Objective = Annotated[str | None, _option("goodput (default), throughput, latency or energy.", "NAME", "Goal")]
Slo = Annotated[str | None, _option("The latency limits, as in ttft_p95=500ms,tpot_p95=50ms.", "LIMITS", "Goal")]
Context = Annotated[int | None, _option("The context to serve. Default: the model's, up to 32k.", "N", "Goal")]

Workload = Annotated[
    str | None,
    _option("chat (default), rag, code, batch, agent, vision, embed, a file or a server's URL.", "NAME", "Workload"),
]
InputTokens = Annotated[int | None, _option("The exact length of each prompt.", "N", "Workload")]
OutputTokens = Annotated[int | None, _option("The exact length of each answer.", "N", "Workload")]
ThinkTime = Annotated[str | None, _option("A user's pause before each request, as in 5s.", "TIME", "Workload")]
ImageSize = Annotated[str | None, _option("The size of each image. Default: its own, or 1024x768.", "WxH", "Workload")]
ImagesPerRequest = Annotated[int | None, _option("Generated images in a preset's request.", "N", "Workload")]
Columns = Annotated[
    list[str] | None,
    _option("How to read the workload file, as in prompt=question,timestamp=ms.", "FIELD=COLUMN", "Workload"),
]
Arrivals = Annotated[
    str | None,
    _option(
        "How requests arrive: poisson, bursty, trace, or closed (each user waits for an answer).", "KIND", "Workload"
    ),
]
Concurrency = Annotated[int | None, _option("Keep this many requests in flight.", "N", "Workload")]
Rate = Annotated[float | None, _option("Send this many requests per second.", "R", "Workload")]
Tokenizer = Annotated[str | None, _option("A hub id or a folder, if not the model's own.", "MODEL", "Workload")]
Seed = Annotated[int | None, _option("Seeds the workload and the search.", "N", "Workload")]
ProbeTime = Annotated[str | None, _option("The longest window of one probe, as in 30s.", "TIME", "Workload")]
StallTimeout = Annotated[str | None, _option("How long an engine may make no progress. Default: 5m.", "TIME", "Engine")]

EnginePath = Annotated[
    list[str] | None, _option("An engine's command or environment; NAME=PATH if several.", "PATH", "Engine")
]
Image = Annotated[
    list[str] | None,
    _option("Run the engine from this image; ENGINE=IMAGE if several. Repeat it to compare.", "IMAGE", "Engine"),
]
Runtime = Annotated[
    str | None, _option("docker, podman, or host to run the baseline without its image.", "NAME", "Engine")
]
Budget = Annotated[
    str | None, _option("The longest that the study may take, as in 30m. Default: 1h.", "TIME", "Search")
]
Trials = Annotated[int | None, _option("Run this many trials, time allowing.", "N", "Search")]
Sampler = Annotated[str | None, _option("guided (default), tpe, random or grid.", "NAME", "Search")]
Latency = Annotated[str | None, _option("What the latency objective lowers. Default: e2e_p50.", "STAT", "Goal")]
QualityTolerance = Annotated[
    float | None, _option("How far answers may differ from the baseline's. Default: 0.05.", "D", "Goal")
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
Kube = Annotated[
    bool | None, Option("--kube", help="Run in the cluster, in pods like the baseline's.", rich_help_panel="Kubernetes")
]
Namespace = Annotated[str | None, _option("Default: that of the context.", "NAME", "Kubernetes", "--namespace", "-n")]
KubeContext = Annotated[str | None, _option("Default: the current one.", "NAME", "Kubernetes")]
Kubeconfig = Annotated[Path | None, _option("Default: as for kubectl.", "FILE", "Kubernetes")]
Deadline = Annotated[
    str | None, _option("When the cluster takes the GPUs back. Default: the budget and 1h.", "TIME", "Kubernetes")
]


def given(flags: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in names and value not in (None, (), [])}
