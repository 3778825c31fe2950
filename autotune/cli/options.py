"""Flags that several commands share."""

import inspect
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

Function = TypeVar("Function", bound=Callable[..., None])

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and nothing else.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would be tried and how long it takes. Launch nothing.")]
Study = Annotated[str, Argument(help="A study's folder, or its name under --dir.")]
Dir = Annotated[Path, Option(help="Where studies are kept.", metavar="DIR")]
Output = Annotated[Path | None, Option("--output", "-o", help="Write to this file; - is stdout.", metavar="FILE")]
EngineVersion = Annotated[
    str | None, Option(help="The engine's release, as in 0.32.0.", metavar="VERSION", rich_help_panel="Engine")
]

# The flag of each setting of a study, under its heading in --help: its type, the name of its value, and its meaning.
_SETTINGS: dict[str, dict[str, tuple[Any, str, str]]] = {
    "Model and hardware": {
        "model": (str, "MODEL", "A hub id or a folder."),
        "revision": (str, "REV", "A branch, tag or commit of the model."),
        "gpus": (int, "N", "How many GPUs. Default: all that are visible, or with none the CPU."),
        "gpu_type": (str, "TYPE", "A card such as H100, or a YAML file that describes one."),
    },
    "Engine": {
        "engine": (str, "NAME", "vllm (default), lmdeploy, sglang, or several with commas."),
        "engine_path": (list[str], "PATH", "An engine's command or environment; NAME=PATH if several."),
        "image": (list[str], "IMAGE", "Run the engine from this image; ENGINE=IMAGE if several. Repeat it to compare."),
        "runtime": (str, "NAME", "docker, podman, or host to run the baseline without its image."),
        "stall_timeout": (str, "TIME", "How long an engine may make no progress. Default: 5m."),
    },
    "Search": {
        "budget": (str, "TIME", "The longest that the study may take, as in 30m. Default: 1h."),
        "trials": (int, "N", "Run this many trials, time allowing."),
        "baseline": (
            str,
            "FILE|TEXT",
            "What you run today: a command, script, unit, Compose file, manifest, Helm values or Kustomize folder.",
        ),
        "chart": (str, "CHART", "The Helm chart for which --baseline has values."),
        "checkpoint": (list[str], "MODEL", "Another checkpoint of the model to try, such as FP8. May be repeated."),
        "draft": (list[str], "MODEL", "An EAGLE head or a draft model to try. May be repeated."),
        "set": (list[str], "KNOB=VALUE", "Fix an engine flag, or a variable as env:NAME. May be repeated."),
        "space": (str, "FILE", "A YAML file of engine flags to search, and their values."),
        "sampler": (str, "NAME", "guided (default), tpe, random or grid."),
        "lossless": (bool, "", "Try nothing that lowers precision, such as FP8."),
    },
    "Goal": {
        "objective": (str, "NAME", "goodput (default), throughput, latency or energy."),
        "slo": (str, "LIMITS", "The latency limits, as in ttft_p95=500ms,tpot_p95=50ms."),
        "latency": (str, "STAT", "What the latency objective lowers. Default: e2e_p50."),
        "context": (int, "N", "The context to serve. Default: the model's, up to 32k."),
        "quality_tolerance": (float, "D", "How far answers may differ from the baseline's. Default: 0.05."),
        "demand": (float, "R", "Requests per second that the deployment must serve."),
        "gpu_price": (str, "PRICE", "The price of one GPU-hour, or of each card's, as in H100=2.5,L40S=1."),
    },
    "Workload": {
        "workload": (
            str,
            "NAME",
            "chat (default), rag, code, reasoning, batch, agent, vision, embed, a file or a URL.",
        ),
        "columns": (
            list[str],
            "FIELD=COLUMN",
            "How to read the workload file, as in prompt=question. A time takes a unit: timestamp=sent_at:ms.",
        ),
        "input_tokens": (int, "N", "The exact length of each prompt."),
        "output_tokens": (int, "N", "The exact length of each answer."),
        "think_time": (str, "TIME", "A user's pause before each request, as in 5s."),
        "image_size": (str, "WxH", "The size of each image. Default: its own, or 1024x768."),
        "images_per_request": (int, "N", "Generated images in a preset's request."),
        "arrivals": (
            str,
            "KIND",
            "How requests arrive: poisson, bursty, trace, or closed (each user waits for an answer).",
        ),
        "concurrency": (int, "N", "The number of requests in flight at once."),
        "rate": (float, "R", "Send this many requests per second."),
        "tokenizer": (str, "MODEL", "A hub id or a folder, if not the model's own."),
        "seed": (int, "N", "Seeds the workload and the search."),
        "probe_time": (str, "TIME", "The longest window of one probe, as in 30s."),
    },
    "Storage": {
        "name": (str, "NAME", "The study's name. Default: made from its settings."),
        "dir": (Path, "DIR", "Where studies are kept. Default: runs."),
        "storage": (str, "URL", "Keep the study in PostgreSQL too."),
        "ray_address": (str, "HOST:PORT", "Join this Ray cluster."),
        "prefetch": (bool, "", "Read the weights into RAM before the clock starts."),
    },
    "Kubernetes": {
        "kube": (bool, "", "Run in the cluster, in pods like the baseline's."),
        "namespace": (str, "NAME", "Default: that of the context."),
        "kube_context": (str, "NAME", "Default: the current one."),
        "kubeconfig": (Path, "FILE", "Default: as for kubectl."),
        "deadline": (str, "TIME", "How long the pods may run. Default: the budget plus 1h."),
    },
}
_SHORT = {"namespace": ["-n"]}
ALL = [name for flags in _SETTINGS.values() for name in flags]
WORKLOAD, KUBERNETES = list(_SETTINGS["Workload"]), list(_SETTINGS["Kubernetes"])


def settings(*names: str) -> Callable[[Function], Function]:
    """Gives a command the flags of these settings, which it gets as keyword arguments.

    One that is not given is None, so that a study file's value stands. --help lists them where the signature has `*`.
    """

    def add(command: Function) -> Function:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = sorted([*map(_parameter, names), *own], key=lambda each: each.kind)
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return add


def _parameter(name: str) -> inspect.Parameter:
    panel = next(panel for panel, flags in _SETTINGS.items() if name in flags)
    kind, metavar, text = _SETTINGS[panel][name]
    spellings = f"--{name.replace('_', '-')}", *_SHORT.get(name, ())
    option = Option(*spellings, help=text, metavar=metavar or None, rich_help_panel=panel)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def given(flags: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in names and value not in (None, (), [])}
