"""Docker and Compose. Several replicas share a private network, and only their balancer is published."""

from typing import Any

from autotune.engines.base import LOOPBACK
from autotune.export import balancer
from autotune.export.quoting import (
    comments,
    continued,
    doubled_dollars,
    flag_lines,
    shell_comments,
    to_yaml,
)
from autotune.export.recipe import CACHE_MOUNT, MODEL_MOUNT, Instance, Recipe
from autotune.export.shell import required
from autotune.secrets import shell_word
from autotune.spec.deployed.record import Mount

_MODEL_DIR = "${MODEL_DIR:?set it to the folder of the model}"
# Downloaded weights and compiled kernels outlive the container.
_CACHE = "autotune-cache"


def docker(recipe: Recipe) -> str:
    name, (first, *others) = recipe.name, recipe.replicas
    head = shell_comments(_notes(recipe))
    if not others:
        return head + _run_replica(recipe, name, first, f"--publish {shell_word(_published(recipe))}")
    replicas = [_run_replica(recipe, *named, f"--network {name}") for named in _named(recipe).items()]
    front = [
        f"docker run --detach --restart unless-stopped --name {name}",
        f"--network {name} --publish {shell_word(_published(recipe))}",
        *(f"--volume {shell_word(volume)}" for volume in _volumes(recipe.mounts if recipe.protections.tls else [])),
        f"--env NGINX_CONF={shell_word(_nginx_conf(recipe))}",
        f"--workdir /tmp --entrypoint sh {balancer.IMAGE}",
        f"-c {shell_word(balancer.START)}",
    ]
    return head + "\n".join([f"docker network create {name}\n", *replicas, continued(front)])


def compose(recipe: Recipe) -> str:
    services = {name: _service(recipe, replica) for name, replica in _named(recipe).items()}
    if len(services) == 1:
        services = {recipe.name: _service(recipe, recipe.replicas[0])}
    else:
        services[recipe.name] = {
            "image": balancer.IMAGE,
            "restart": "unless-stopped",
            "working_dir": "/tmp",
            "entrypoint": doubled_dollars(["sh", "-c", balancer.START]),
            "environment": {"NGINX_CONF": _nginx_conf(recipe)},
            "volumes": doubled_dollars(_volumes(recipe.mounts if recipe.protections.tls else [])),
            "depends_on": {name: {"condition": "service_healthy"} for name in services},
        }
    services[recipe.name]["ports"] = [_published(recipe)]
    own = {each.source: {"external": True} for each in recipe.mounts if not each.source.startswith("/")}
    return comments(_notes(recipe)) + to_yaml({"services": services, "volumes": {_CACHE: {}} | own})


def _notes(recipe: Recipe) -> list[str]:
    model = "Set MODEL_DIR to the folder of the model." if recipe.is_local else "Set HF_TOKEN if the model is gated."
    return [*recipe.notes(), *recipe.container_notes(), model]


def _named(recipe: Recipe) -> dict[str, Instance]:
    return {f"{recipe.name}-{number}": replica for number, replica in enumerate(recipe.replicas)}


def _published(recipe: Recipe) -> str:
    host = LOOPBACK if recipe.host == "localhost" else recipe.host  # Docker takes only addresses.
    return f"{balancer.address(host, recipe.port)}:{recipe.engine.default_port}"


def _nginx_conf(recipe: Recipe) -> str:
    port = recipe.engine.default_port
    replicas = [balancer.address(name, port) for name in _named(recipe)]
    return balancer.nginx_conf(str(port), replicas, recipe.is_sticky, recipe.protections.tls)


def _volumes(mounts: list[Mount]) -> list[str]:
    return [f"{each.source}:{each.target}{':ro' * each.read_only}" for each in mounts]


def _run_replica(recipe: Recipe, name: str, replica: Instance, network: str) -> str:
    executable, *arguments = recipe.container_argv
    ready = " ".join(map(shell_word, recipe.readiness_argv(LOOPBACK, recipe.engine.default_port)))
    return continued(
        [
            *required(recipe),
            f"docker run --detach --restart unless-stopped --name {name}",
            network,
            # Docker reads this value as CSV, so a list needs quotes of its own.
            *([f"""--gpus '"device={",".join(replica.gpus)}"'"""] if replica.gpus else []),
            f"--shm-size {recipe.shared_memory_gib}g --volume {_CACHE}:{CACHE_MOUNT}",
            f'--volume "{_MODEL_DIR}:{MODEL_MOUNT}:ro"' if recipe.is_local else "--env HF_TOKEN",
            *(f"--volume {shell_word(volume)}" for volume in _volumes(recipe.mounts)),
            *(f"--env {key}={shell_word(value)}" for key, value in recipe.environment.items()),
            *(f"--env {key}" for key in recipe.protections.required),
            f"--health-cmd {shell_word(ready)}",
            f"--health-interval 10s --health-start-period {recipe.start_limit_s}s",
            f"--entrypoint {executable} {recipe.image}",
            *flag_lines(arguments),
        ]
    )


def _service(recipe: Recipe, replica: Instance) -> dict[str, Any]:
    executable, *arguments = doubled_dollars(recipe.container_argv)
    settings = recipe.environment
    environment = dict(zip(settings, doubled_dollars(settings.values()), strict=True))
    environment |= {key: f"${{{key}:?}}" for key in recipe.protections.required}
    model = {"type": "bind", "source": _MODEL_DIR, "target": MODEL_MOUNT, "read_only": True}
    gpus = {"driver": "nvidia", "device_ids": replica.gpus, "capabilities": ["gpu"]}
    return {
        "image": recipe.image,
        "restart": "unless-stopped",
        "entrypoint": [executable],
        "command": arguments,
        "environment": environment | ({} if recipe.is_local else {"HF_TOKEN": "${HF_TOKEN:-}"}),
        "shm_size": f"{recipe.shared_memory_gib}gb",
        "volumes": [f"{_CACHE}:{CACHE_MOUNT}", *[model] * recipe.is_local, *doubled_dollars(_volumes(recipe.mounts))],
        "healthcheck": {
            "test": ["CMD", *recipe.readiness_argv(LOOPBACK, recipe.engine.default_port)],
            "interval": "10s",
            "start_period": f"{recipe.start_limit_s}s",
        },
    } | ({"deploy": {"resources": {"reservations": {"devices": [gpus]}}}} if replica.gpus else {})
