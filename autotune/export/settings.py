"""The deployment as data: JSON for programs, and the engine's own config file."""

import json
import re

import msgspec

from autotune.export.quoting import comments, to_yaml
from autotune.export.recipe import Recipe
from autotune.export.shell import host_balancer, required
from autotune.records import Knobs, Value
from autotune.secrets import REFERENCE, shell_word
from autotune.spec.command import fields_merged, knobs_to_argv


def plain_json(recipe: Recipe) -> str:
    result, manifest = recipe.result, recipe.result.manifest
    fields = {
        "notes": recipe.notes() + recipe.container_notes(),
        "verdict": result.verdict,
        "model": result.model,
        "model_revision": manifest.model_revision,
        "engine_version": recipe.installed.version,
        "image": recipe.image,
        "device": manifest.device,
        "limits": manifest.limits,
        "load_unit": result.load_unit,
        **msgspec.to_builtins(recipe.deployment),
        "command": recipe.argv(recipe.port),
        "environment": recipe.host_environment,
        "required_variables": recipe.protections.required,
        "instances": [
            {
                "gpus": [int(gpu) if gpu.isdecimal() else gpu for gpu in replica.gpus],
                "port": replica.port,
                "command": recipe.argv(replica.port),
            }
            for replica in recipe.replicas
        ],
        "nginx_conf": host_balancer(recipe) if len(recipe.replicas) > 1 else None,
        "ready_path": recipe.ready_path,
        "start_limit_s": recipe.start_limit_s,
        "shared_memory_gib": recipe.shared_memory_gib,
    }
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


def engine_yaml(recipe: Recipe) -> str:
    engine, notes = recipe.engine, recipe.notes()
    # vLLM would read a null as the text None, and a dotted field that is true as a bare flag.
    flags: Knobs = {name: value for name, value in fields_merged(recipe.flags).items() if value is not None}
    model: Knobs = {engine.model_flag or "model": recipe.deployment.checkpoint}
    environment = [f"{name}={shell_word(value)}" for name, value in recipe.host_environment.items()] + required(recipe)
    if engine.reads_config_file:
        apart: Knobs = {name: value for name, value in flags.items() if not _fits_a_file(value, engine.negates)}
        # `vllm serve` drops `name: false` without a word, and would run with the switch at its default.
        flags = dict(
            (f"no-{name}", True) if value is False else (name, value)
            for name, value in flags.items()
            if name not in apart
        )
        # `sglang serve` looks for its model before it reads the file.
        words = knobs_to_argv((model if engine.model_flag else {}) | apart)
        start = [engine.name, *engine.subcommand, "--config", "config.yaml", *words]
        notes.append(f"Start it with: {' '.join([*environment, *map(shell_word, start)])}")
    else:
        notes.append(f"{engine.name} reads no config file, so this is the plain list of its flags.")
        notes += [f"Its environment: {' '.join(environment)}"] if environment else []
    if len(recipe.replicas) > 1:
        notes.append("Give each replica its own GPUs and port. The shell export does, and puts nginx before them.")
        notes += [f"  CUDA_VISIBLE_DEVICES={','.join(r.gpus)} --{engine.port_flag} {r.port}" for r in recipe.replicas]
    return comments(notes) + to_yaml(model | flags | {engine.host_flag: recipe.host, engine.port_flag: recipe.port})


def _fits_a_file(value: Value, negates: bool) -> bool:
    """An engine turns `key: value` into two words, so a value that looks like a flag must stay on the command line."""
    if isinstance(value, str):
        return not (re.match(r"-\D", value) or REFERENCE.search(value))
    return value is not False or negates
