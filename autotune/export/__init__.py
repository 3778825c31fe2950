"""A measured deployment, written for the tool that will run it."""

from collections.abc import Callable
from dataclasses import replace

from autotune.engines.base import LOOPBACK
from autotune.errors import InputError, suggest
from autotune.export.apply import with_winner
from autotune.export.containers import compose, docker
from autotune.export.edited import Edited
from autotune.export.kubernetes import kubernetes
from autotune.export.overload import keda
from autotune.export.recipe import Recipe
from autotune.export.sbatch import sbatch
from autotune.export.settings import engine_yaml, plain_json
from autotune.export.shell import shell
from autotune.export.systemd import systemd
from autotune.store.result import Deployment, Result

_WRITERS: dict[str, tuple[Callable[[Recipe], str], str]] = {
    "shell": (shell, "serve.sh"),
    "json": (plain_json, "deployment.json"),
    "yaml": (engine_yaml, "config.yaml"),
    "docker": (docker, "docker.sh"),
    "compose": (compose, "compose.yaml"),
    "k8s": (kubernetes, "k8s.yaml"),
    "systemd": (systemd, "serve.service"),
    "sbatch": (sbatch, "serve.sbatch"),
}
# The formats that every study has. An autoscaler needs a promise, and a patch a baseline from a file.
FORMATS = tuple(_WRITERS)
FILE_NAMES = {format: name for format, (_, name) in _WRITERS.items()}


def export(
    result: Result,
    deployment: Deployment,
    format: str,
    *,
    host: str = LOOPBACK,
    port: int | None = None,
    image: str | None = None,
    baseline: str | None = None,
    chart: str | None = None,
) -> str:
    """`host` and `port` are where clients connect. `image` replaces the engine's own container image.

    `baseline` is the file for a patch, and `chart` its Helm chart, if they are not where the study read them.
    """
    deployment = deployment.for_the_demand()
    if format == "patch":
        if host != LOOPBACK or port is not None:
            raise InputError("A patch keeps the file's own address. Drop --host and --port.")
        recipe = Recipe(result, deployment, asked_image=image)
        return with_winner(recipe, baseline, chart).patch(recipe.result_notes())
    if baseline or chart:
        raise InputError("--baseline and --chart name the files for a patch. Add --format patch, or drop them.")
    if format == "keda":
        return keda(Recipe(result, deployment))
    if format not in _WRITERS:
        raise InputError(f"Unknown export format {format!r}. {suggest(format, [*FORMATS, 'keda', 'patch'])}")
    write, _ = _WRITERS[format]
    return write(Recipe(result, deployment, host, port, image))


def apply(result: Result, deployment: Deployment, *, baseline: str | None = None, chart: str | None = None) -> Edited:
    """Changes the baseline's file in place. Its notes say what to know or do before it is deployed."""
    recipe = Recipe(result, deployment.for_the_demand())
    edited = with_winner(recipe, baseline, chart)
    edited.write()
    return replace(edited, notes=[*recipe.result_notes(), *edited.notes])
