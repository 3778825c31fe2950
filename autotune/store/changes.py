"""What sets two studies apart, each as `what: before -> now`."""

from autotune.records import Manifest
from autotune.spec.command import parse_command
from autotune.spec.study import identity


def differences(old: Manifest, new: Manifest) -> list[str]:
    """What makes two studies' trials incomparable."""
    specs = identity(old.spec), identity(new.spec)
    pairs = {name: tuple(spec.get(name, "the default") for spec in specs) for name in sorted(specs[0] | specs[1])}
    if old.workload_digest != new.workload_digest and len(set(map(str, pairs.get("workload", ())))) == 1:
        pairs["the workload's requests"] = old.workload_digest, new.workload_digest
    return [f"{name}: {before} -> {now}" for name, (before, now) in pairs.items() if before != now] + upgrades(old, new)


def upgrades(old: Manifest, new: Manifest) -> list[str]:
    """What changed underneath a study: engine, driver, model revision or GPU."""
    pairs: dict[str, tuple[object, object]] = {
        "GPU": (old.device, new.device),
        "GPU count": (old.gpus, new.gpus),
        "GPUs on each node": (sorted(old.nodes or new.nodes), sorted(new.nodes or old.nodes)),
        "driver": (old.driver, new.driver),
        "model revision": (old.model_revision, new.model_revision),
    }
    for name in sorted(old.checkpoints.keys() & new.checkpoints.keys()):
        pairs[f"revision of {name}"] = old.checkpoints[name], new.checkpoints[name]
    for name in sorted(old.pins | new.pins):
        pairs[f"image {name}"] = _pinned(old, name), _pinned(new, name)
    # The first release stored the values of a baseline's unknown variables.
    unstored = set(parse_command(new.spec.get("baseline") or "").withheld)
    for name in sorted(old.engines | new.engines):
        before, now = old.engines.get(name), new.engines.get(name)
        pairs[name] = before.version if before else "absent", now.version if now else "absent"
        if before and now:
            for variable in sorted((before.environment | now.environment).keys() - unstored):
                pairs[variable] = before.environment.get(variable, "unset"), now.environment.get(variable, "unset")
    return [f"{name}: {before} -> {now}" for name, (before, now) in pairs.items() if before != now]


def _pinned(manifest: Manifest, image: str) -> str:
    return manifest.pins[image].pinned if image in manifest.pins else "absent"
