"""Another checkpoint of the model: the same network, with its weights stored in another way."""

from dataclasses import dataclass

from autotune.sizing.model import Model

# Quantizers pad the vocabulary and the MLP, and converters rename the family, so those prove nothing.
_SHAPE = {
    "layers": "layers",
    "hidden": "hidden size",
    "heads": "attention heads",
    "head_dim": "head size",
    "expert_count": "experts",
    "experts_per_token": "experts for each token",
}


@dataclass(frozen=True)
class Checkpoint:
    # A hub id with its commit in `revision`, or a folder's absolute path.
    name: str
    revision: str | None
    model: Model


def shape_differences(model: Model, other: Model) -> list[str]:
    """What shows that `other` is another network."""
    pairs = {label: (getattr(other, name), getattr(model, name)) for name, label in _SHAPE.items()}
    return [f"{label}: {theirs}, not {ours}" for label, (theirs, ours) in pairs.items() if theirs != ours]
