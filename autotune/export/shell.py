"""Commands to paste into sh, bash or zsh. They change nothing in the shell that they are pasted into."""

from pathlib import PurePosixPath

from autotune.export.balancer import START, address, nginx_conf
from autotune.export.quoting import continued, flag_lines, shell_comments
from autotune.export.recipe import Recipe
from autotune.secrets import shell_word


def shell(recipe: Recipe) -> str:
    notes = recipe.notes()
    if len(recipe.replicas) == 1:
        return shell_comments(notes) + one_replica(recipe)
    first, last = recipe.replicas[0].port, recipe.replicas[-1].port
    notes.append(f"nginx on port {recipe.port} spreads requests over ports {first} to {last}. Ctrl-C ends them all.")
    return shell_comments(notes) + _several(recipe)


def one_replica(recipe: Recipe) -> str:
    return continued([*assignments(recipe), *flag_lines(recipe.argv(recipe.port))])


def host_balancer(recipe: Recipe) -> str:
    replicas = [address(recipe.reachable_host, replica.port) for replica in recipe.replicas]
    return nginx_conf(address(recipe.host, recipe.port), replicas, recipe.is_sticky, recipe.protections.tls)


def gpu_groups(recipe: Recipe) -> str:
    """One shell word for each replica."""
    return " ".join(shell_word(",".join(replica.gpus)) for replica in recipe.replicas)


def required(recipe: Recipe) -> list[str]:
    """Assignments that stop a command if their variable is not set, or is empty."""
    return [f'{name}="${{{name}:?}}"' for name in recipe.protections.required]


def assignments(recipe: Recipe) -> list[str]:
    lines = [f"{name}={shell_word(value)}" for name, value in recipe.host_environment.items()]
    lines += required(recipe)
    if not recipe.installed.on_path:  # An engine calls tools of its own environment, such as ninja.
        lines.append(f'PATH={shell_word(str(PurePosixPath(recipe.installed.executable).parent))}:"$PATH"')
    return lines


def _several(recipe: Recipe) -> str:
    """The subshell keeps its children's ids in "$@", the one list that all shells have."""
    replica = ["CUDA_VISIBLE_DEVICES=$gpus", *assignments(recipe), *flag_lines(recipe.argv(recipe.port)[:-1])]
    replica[-1] += " $port &"
    return f"""\
(
  {" ".join([*required(recipe), "set --"])}
  folder=$(mktemp -d)
  trap 'kill "$@" 2>/dev/null; wait' INT TERM HUP
  PATH=$PATH:/usr/sbin
  port={recipe.port}
  if command -v nginx >/dev/null; then
    export NGINX_CONF={shell_word(host_balancer(recipe))}
    (cd "$folder" && {START}) &
    set -- $!
    port=$((port + 1))
  else
    echo "nginx is not installed, so nothing spreads the requests. The replicas take the ports from $port up." >&2
  fi
  for gpus in {gpu_groups(recipe)}; do
{continued(replica, "    ")}\
    set -- "$@" $!
    port=$((port + {recipe.port_step}))
  done
  wait
  rm -r "$folder"
)
"""
