"""What a model is for: writing text, embedding it, or ranking documents for a query."""

import re

from autotune.errors import InputError
from autotune.records import Task
from autotune.sizing.config import Settings

# By the ends of the architectures' names, as vLLM tells them apart.
_WRITES = re.compile(r"ForCausalLM$|ForConditionalGeneration$|Chat\w*Model$|LMHeadModel$")
_EMBEDS = re.compile(r"Model$|ForTextEncoding$|ForMaskedLM$")
_CLASSIFIES = re.compile(r"For\w+Classification$|ForRanking$")
_SEES = re.compile(r"vision|visual|image|img")


def task_of(settings: Settings, has_pooling: bool) -> Task:
    """`has_pooling` says that it comes with the modules of Sentence Transformers."""
    listed, labels = settings.get("architectures"), settings.get("id2label")
    name = str(listed[0]) if isinstance(listed, list) and listed else ""
    if _CLASSIFIES.search(name):
        if "Sequence" not in name.replace("Ranking", "Sequence") or (isinstance(labels, dict) and len(labels) > 1):
            raise InputError(f"{name} is a classifier. Give a model that writes, embeds or reranks text.")
        return "rerank"
    return "embed" if has_pooling or (_EMBEDS.search(name) and not _WRITES.search(name)) else "generate"


def takes_images(settings: Settings) -> bool:
    nested = (name for value in settings.values() if isinstance(value, dict) for name in value)
    return any(map(_SEES.search, [*settings, *nested]))
