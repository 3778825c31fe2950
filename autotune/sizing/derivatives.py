"""The quantized checkpoints that the hub lists as derived from a model. They are named, and never fetched."""

import re
import threading
from collections.abc import Container
from contextlib import suppress
from time import monotonic
from typing import Any

from autotune.sizing.cards import Card
from autotune.sizing.hub import Source

_LISTED, _NAMED = 50, 4
_PATIENCE_S, _TIMEOUT_S = 1, 10
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# Each format's marks in a repository's name, tags or config, and the compute capability from which it pays. The
# first that matches counts. None: these engines do not serve it, or not fast.
_FORMATS = (
    ("other", r"gguf|mlx|exl\d|onnx|openvino|bitsandbytes|bnb", None),
    ("NVFP4", r"nvfp4|(?<![a-z])fp4", 10.0),
    ("AWQ", r"awq", 7.5),
    ("INT8", r"w8a8(?!.*fp8)", 7.5),
    ("GPTQ", r"gptq", 7.5),
    ("INT4", r"w4a16|int4", 8.0),
    ("FP8", r"fp8", 8.9),
)


class Derivatives:
    """Asks the hub in the background, since nothing may wait for its search or fail with it."""

    def __init__(self, source: Source) -> None:
        # What the hub says of each, the most downloaded first.
        self._listed: dict[str, str] = {}
        self._until = monotonic() + _PATIENCE_S
        self._thread = threading.Thread(target=self._ask, args=[source], daemon=True)
        self._thread.start()

    def notes(self, card: Card, named: Container[str]) -> list[str]:
        """Names the most downloaded one of each format that suits the card, but for those that the user `named`."""
        if card.is_cpu:
            return []
        self._thread.join(max(self._until - monotonic(), 0))
        found: dict[str, str] = {}
        for name, marks in self._listed.items():
            kind, least = next(((kind, least) for kind, mark, least in _FORMATS if re.search(mark, marks)), ("", None))
            if least and card.capability >= least:
                found.setdefault(kind, name)
        listed = ", ".join([f"{name} ({kind})" for kind, name in found.items() if name not in named][:_NAMED])
        note = (
            f"The hub lists quantized checkpoints of this model that suit the {card.name}: {listed}. "
            "Anyone can publish one. To try one that you trust, add --checkpoint NAME."
        )
        return [note] if listed else []

    def _ask(self, source: Source) -> None:
        if source.is_local:
            return
        from huggingface_hub import constants, get_session

        relation = f"base_model:quantized:{source.name}"
        query = {"filter": relation, "sort": "downloads", "limit": str(_LISTED), "config": "true"}
        with suppress(Exception):  # A mirror may have no search, and may answer anything.
            # `HfApi.list_models` has no timeout, and retries aloud.
            url = f"{constants.ENDPOINT}/api/models"
            listed = get_session().get(url, params=query, timeout=_TIMEOUT_S).json()
            derived = (each for each in listed if relation in each["tags"])
            self._listed = {each["id"]: _marks(each) for each in derived if _HUB_ID.fullmatch(each["id"])}


def _marks(entry: dict[str, Any]) -> str:
    """A tag with a colon names something else, such as the base model."""
    method = (entry.get("config") or {}).get("quantization_config", {}).get("quant_method", "")
    return " ".join([entry["id"].rpartition("/")[2], method, *(tag for tag in entry["tags"] if ":" not in tag)]).lower()
