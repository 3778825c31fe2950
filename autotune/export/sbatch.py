"""A Slurm batch script for one machine."""

from autotune.export.balancer import START
from autotune.export.quoting import comments, continued, flag_lines
from autotune.export.recipe import Recipe
from autotune.export.shell import assignments, host_balancer
from autotune.secrets import shell_word

_CORES_PER_GPU = 8  # Slurm's default is one core for the whole job, which starves an engine.


def sbatch(recipe: Recipe) -> str:
    count, size = len(recipe.replicas), recipe.deployment.gpus_per_replica
    options = [f"--job-name={recipe.name}", "--nodes=1", "--ntasks=1"]
    options += [f"--gpus-per-node={count * size}", f"--cpus-per-gpu={_CORES_PER_GPU}"] if size else ["--exclusive"]
    notes = [*recipe.notes(), "Give sbatch the --partition, --time and --mem that your cluster needs."]
    if recipe.installed.image:
        notes.append(f"This runs no container: the node needs the same build of {recipe.engine.name} on its PATH.")
    if recipe.reachable_host == recipe.host == "127.0.0.1":
        notes.append("It listens on the node's loopback. For clients on other machines, export with --host 0.0.0.0.")
    head = "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in options) + comments(notes)
    if count == 1:
        first, *rest = flag_lines(recipe.argv(recipe.port))
        settings = [each for each in assignments(recipe) if not each.startswith("CUDA_VISIBLE_DEVICES=")]  # Slurm's.
        return head + continued([*settings, f"exec {first}", *rest])
    return head + _several(recipe)


def _several(recipe: Recipe) -> str:
    count, size = len(recipe.replicas), recipe.deployment.gpus_per_replica
    replica = [f'CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${{gpus[*]:n * {size}:{size}}}")', *assignments(recipe)]
    replica += flag_lines(recipe.argv(recipe.port)[:-1])
    replica[-1] += f" $(({recipe.replicas[0].port} + n * {recipe.port_step})) &"
    return f"""\
# Slurm chooses the GPUs, and they need not begin at 0.
IFS=, read -ra gpus <<< "${{CUDA_VISIBLE_DEVICES:?Slurm gave this job no GPU}}"
folder=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -r "$folder"' EXIT
PATH=$PATH:/usr/sbin
for n in {" ".join(map(str, range(count)))}; do
{continued(replica, "  ")}\
done
if command -v nginx >/dev/null; then
  export NGINX_CONF={shell_word(host_balancer(recipe))}
  (cd "$folder" && {START}) &
else
  echo "nginx is not installed, so nothing spreads the requests over the ports from {recipe.replicas[0].port} up." >&2
fi
# The job ends with the first of them, so that Slurm shows a failure.
wait -n
"""
