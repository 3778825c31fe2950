"""What sets two studies apart, each as `what: before -> now`."""

from collections.abc import Mapping

from autotune.store.manifest import Manifest


def differences(old: Manifest, new: Manifest) -> list[str]:
    """What makes two studies' trials incomparable."""
    specs = old.spec.identity, new.spec.identity
    pairs = {name: tuple(spec.get(name) for spec in specs) for name in sorted(specs[0] | specs[1])}
    if old.workload_digest != new.workload_digest and len(set(map(str, pairs.get("workload", ())))) == 1:
        pairs["the workload's requests"] = old.workload_digest, new.workload_digest
    digests = {old.baseline_digest, new.baseline_digest} - {None}
    is_same_command = old.spec.baseline == new.spec.baseline
    variables = ["a variable of the baseline has another value"] if is_same_command and len(digests) > 1 else []
    return changed(pairs) + variables + upgrades(old, new)


def upgrades(old: Manifest, new: Manifest) -> list[str]:
    """What changed underneath a study: engine, driver, model revision or GPU."""
    pairs: dict[str, tuple[object, object]] = {
        "GPU": (old.device, new.device),
        "GPU count": (old.gpus, new.gpus),
        "GPUs on each node": (sorted(old.nodes), sorted(new.nodes)),
        "driver": (old.driver, new.driver),
        "model revision": (old.model_revision, new.model_revision),
    }
    for name in sorted(old.checkpoints.keys() & new.checkpoints.keys()):
        pairs[f"revision of {name}"] = old.checkpoints[name], new.checkpoints[name]
    for name in sorted(old.pins | new.pins):
        pairs[f"image {name}"] = _pinned(old, name), _pinned(new, name)
    for name in sorted(old.engines | new.engines):
        before, now = old.engines.get(name), new.engines.get(name)
        pairs[name] = before.version if before else "absent", now.version if now else "absent"
        if before and now:
            for variable in sorted(before.environment | now.environment):
                pairs[variable] = before.environment.get(variable), now.environment.get(variable)
    return changed(pairs)


def changed(pairs: Mapping[str, tuple[object, ...]]) -> list[str]:
    worded = {name: ["unset" if each is None else each for each in pair] for name, pair in pairs.items()}
    return [f"{name}: {before} -> {now}" for name, (before, now) in worded.items() if before != now]


def _pinned(manifest: Manifest, image: str) -> str:
    return manifest.pins[image].pinned if image in manifest.pins else "absent"
