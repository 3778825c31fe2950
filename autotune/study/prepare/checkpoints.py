"""Reads the checkpoints that the user named, and judges them as far as that goes before a launch."""

from collections.abc import Mapping

from autotune.errors import InputError
from autotune.measure.quality.prompts import PROMPTS
from autotune.measure.requests.tokens import Tokens
from autotune.sizing.checkpoint import Checkpoint, shape_differences
from autotune.sizing.hub import Source, describe, locate
from autotune.sizing.model import Model
from autotune.spec.study import StudySpec


def read_checkpoints(
    spec: StudySpec, source: Source, model: Model, context: int, revisions: Mapping[str, str | None]
) -> tuple[tuple[Checkpoint, ...], list[str]]:
    """The checkpoints that may be tried, and a note on each of the others. One of another model is an error."""
    kept, notes = {}, []
    tokens = Tokens.of(source) if spec.checkpoint else None
    for name in spec.checkpoint:
        other = locate(name, revisions.get(name))
        checkpoint = Checkpoint(other.name, other.revision, describe(other))
        if found := shape_differences(model, checkpoint.model) or _tokenizer_differences(tokens, Tokens.of(other)):
            raise InputError(
                f"--checkpoint {name} is another model than {spec.model} ({'; '.join(found)}). "
                "Name a checkpoint of the same model, or give this one a study of its own."
            )
        if other.name == source.name:
            notes.append(left_out(name, "it is the model itself"))
        elif spec.lossless and checkpoint.model.is_quantized:
            notes.append(left_out(name, "it is quantized, and --lossless leaves out what loses precision"))
        elif (most := checkpoint.model.max_context or context) < min(context, model.max_context or context):
            notes.append(left_out(name, f"its context is {most:,} tokens, and {context:,} are required (--context)"))
        else:
            kept[other.name] = checkpoint
    return tuple(kept.values()), notes


def left_out(name: str, reason: str) -> str:
    return f"--checkpoint {name} is not tried: {reason}."


def _tokenizer_differences(ours: Tokens | None, theirs: Tokens | None) -> list[str]:
    """Prompts are sent as ids, so they must mean the same to both."""
    same = not (ours and theirs) or all(ours.encode(text, False) == theirs.encode(text, False) for text in PROMPTS)
    return [] if same else ["its tokenizer gives other tokens"]
