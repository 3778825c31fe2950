"""What each kind of GPU can do, by its maker's data sheet. cards.csv lists them."""

import csv
import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from autotune.errors import InputError, suggest
from autotune.spec.files import read_settings, validate
from autotune.spec.prices import Prices

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PCIE_GB_S = 32.0


class Card(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str
    # What CUDA sees, which is less than the label says.
    memory_gib: Positive
    bandwidth_gb_s: Positive
    # Dense 16-bit tensor speed.
    tflops: Positive
    capability: Annotated[float, Field(ge=0)]
    # To another GPU, one way.
    link_gb_s: Positive = PCIE_GB_S
    # The most GPUs that this link joins, if that is not all: a bridge. Between more, there is PCIe.
    link_gpus: Annotated[int, Field(ge=2)] | None = None
    # The most that one machine holds.
    per_node: Annotated[int, Field(ge=1)] = 8
    # False where the speeds are a guess. Nothing is then ruled out.
    known: bool = True

    @property
    def is_cpu(self) -> bool:
        return self.capability == 0

    @property
    def has_nvlink(self) -> bool:
        """Between any two of the GPUs."""
        return self.link_gb_s > 2 * PCIE_GB_S and self.link_gpus is None

    def among(self, gpus: int) -> "Card":
        """This card, with the link that joins a group of this many."""
        if self.link_gpus is None:
            return self
        link_gb_s = self.link_gb_s if gpus <= self.link_gpus else min(self.link_gb_s, 2 * PCIE_GB_S)
        return self.model_copy(update={"link_gb_s": link_gb_s, "link_gpus": None})


def _read_cards() -> list[tuple[set[str], Card]]:
    rows = csv.DictReader((files(__package__) / "cards.csv").read_text(encoding="utf-8").splitlines())
    filled = ({field: cell for field, cell in row.items() if cell} for row in rows)
    return [(set(row.pop("words").split()), Card.model_validate(row)) for row in filled]


# Each card, after the words that a spelling of it must hold. The first match wins.
CARDS = _read_cards()
# These words mark another chip, so a spelling that holds one matches only a row that holds it too.
_VARIANTS = {"laptop", "ti", "super", "mig", "nvl"}


def find_card(spelling: str) -> Card | None:
    text = re.sub(r"(\d)gi?b\b", r"\1", spelling.lower().replace("_", " ").replace("mobile", "laptop"))
    words = set(re.findall(r"[a-z0-9]+", re.sub(r"(rtx|pro|sxm\d?|pcie|laptop)", r" \1 ", text)))
    words |= {word.removesuffix("g") for word in words if re.fullmatch(r"\d+g", word)}
    return next((card for needed, card in CARDS if words >= needed >= words & _VARIANTS), None)


def card_of_type(gpu_type: str) -> Card:
    """The card that `--gpu-type` names, or describes in a file."""
    path = Path(gpu_type).expanduser()
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".json"):
        return validate(Card, read_settings(path, "GPU file"), path)
    if sum(find_card(part) is not None for part in re.split(r"[,;]", gpu_type)) > 1:
        raise InputError(f"--gpu-type takes one card, and {gpu_type!r} names several. `autotune plan` ranks them.")
    if card := find_card(gpu_type):
        return card
    raise InputError(
        f"Unknown GPU type {gpu_type!r}. {suggest(gpu_type.upper(), (card.name for _, card in CARDS))} "
        "For another card, give a YAML file with name, memory_gib, bandwidth_gb_s, tflops and capability."
    )


def cards_of_types(gpu_types: str) -> dict[str, Card]:
    """Each card of a list, by its first spelling there. A size after a comma, as in `A100, 40GB`, is no card."""
    is_file = Path(gpu_types).expanduser().is_file()
    parts = [gpu_types] if is_file else re.split(r"(?i)[,;](?!\s*\d+\s*gi?b\b)", gpu_types)
    spellings = [part.strip() for part in parts if part.strip()] or [gpu_types]
    first = {card_of_type(spelling): spelling for spelling in reversed(spellings)}
    return {spelling: card for card, spelling in sorted(first.items(), key=lambda each: spellings.index(each[1]))}


def price_of(device: str, prices: Prices | None) -> float | None:
    """A price is a card's under any of its spellings."""
    if not isinstance(prices, dict):
        return prices
    named = (price for name, price in prices.items() if name.casefold() == device.casefold())
    alike = (price for name, price in prices.items() if (card := find_card(name)) and card == find_card(device))
    return next(named, None) or next(alike, None)


def guessed_card(name: str, memory_gib: float, capability: float) -> Card:
    """Middling speeds for a GPU that is not in the table. The search corrects them from its first probe."""
    return Card(name=name, memory_gib=memory_gib, bandwidth_gb_s=1000, tflops=150, capability=capability, known=False)


def cpu_card(memory_gib: float, cores: int) -> Card:
    return Card(
        name="CPU",
        memory_gib=memory_gib,
        bandwidth_gb_s=min(8 * cores, 200),
        tflops=0.05 * cores,
        capability=0,
        known=False,
    )
