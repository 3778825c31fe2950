"""One systemd unit, however many replicas it runs, so that a new export can replace an old one."""

import re
import shlex
from pathlib import PurePosixPath

from autotune.export.balancer import START
from autotune.export.quoting import comments, continued, doubled_dollars, flag_lines
from autotune.export.recipe import Recipe
from autotune.export.shell import gpu_groups, host_balancer, required

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def systemd(recipe: Recipe) -> str:
    name, executable = recipe.name, PurePosixPath(recipe.installed.executable)
    notes = [
        *recipe.notes(),
        f"Install it as /etc/systemd/system/{name}.service, with User= set to the engine's owner.",
    ]
    notes += [] if recipe.is_local else [f"For a gated model, set HF_TOKEN in /etc/default/{name}."]
    notes += [f"Put the variables that are not stored in /etc/default/{name}."] if recipe.protections.required else []
    # A service does not get the PATH on which the engine was found.
    environment = recipe.host_environment | {"PATH": f"{executable.parent}:{_SYSTEM_PATH}"}
    argv = [executable.name, *recipe.argv(recipe.port)[1:]]
    if len(recipe.replicas) == 1:
        start = ["/usr/bin/env", *argv]
    else:
        notes.append(f"nginx on port {recipe.port} spreads the requests. If it or a replica ends, all start again.")
        environment["NGINX_CONF"] = " ".join(host_balancer(recipe).split())
        start = ["/bin/bash", "-c", _supervisor(recipe), name, *argv[:-1]]
    settings = "".join(f"Environment={_word(f'{key}={value}')}\n" for key, value in environment.items())
    check = _command(["/bin/sh", "-c", " ".join(required(recipe))])
    settings += f"ExecStartPre={check}" if recipe.protections.required else ""
    return f"""{comments(notes)}\
[Unit]
Description={name} on {recipe.engine.name}
Wants=network-online.target
After=network-online.target

[Service]
{settings}\
EnvironmentFile=-/etc/default/{name}
RuntimeDirectory={name}
ExecStart={_command(start)}\
ExecStartPost={_command(["/bin/sh", "-c", _wait_until_ready(recipe)])}\
TimeoutStartSec={recipe.start_limit_s}
Restart=always
RestartSec=10
LimitNOFILE=65536

[Install]
WantedBy=multi-user.target
"""


def _supervisor(recipe: Recipe) -> str:
    """Runs its arguments once for each replica. When it ends, systemd ends whatever is left."""
    return (
        f"port={recipe.replicas[0].port}; for gpus in {gpu_groups(recipe)}; "
        f'do CUDA_VISIBLE_DEVICES=$gpus "$@" $port & port=$((port + {recipe.port_step})); done; '
        f'(cd "$RUNTIME_DIRECTORY" && {START}) & wait -n'
    )


def _wait_until_ready(recipe: Recipe) -> str:
    ports = " ".join(str(replica.port) for replica in recipe.replicas)
    ask = shlex.join(recipe.readiness_argv(recipe.reachable_host, recipe.port)[:-1])
    return f"for port in {ports}; do until {ask} $port 2>/dev/null; do kill -0 $MAINPID || exit 1; sleep 2; done; done"


def _command(argv: list[str]) -> str:
    return continued(flag_lines(doubled_dollars(argv), _word))


def _word(text: str) -> str:
    """Quoted by the rules of systemd.syntax(7)."""
    if re.fullmatch(r"[\w./:=,+-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'[\\"]', r"\\\g<0>", text.replace("%", "%%"))
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", escaped) + '"'
