"""What each kind of GPU can do, by its maker's data sheet."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from autotune.errors import InputError, suggest
from autotune.spec.files import read_settings, validate
from autotune.spec.prices import Prices

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PCIE_GB_S = 32.0
_USUAL_PER_NODE = 8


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
    per_node: Annotated[int, Field(ge=1)] = _USUAL_PER_NODE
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
        """With the link that a group of this many has."""
        if self.link_gpus is None:
            return self
        link_gb_s = self.link_gb_s if gpus <= self.link_gpus else min(self.link_gb_s, 2 * PCIE_GB_S)
        return self.model_copy(update={"link_gb_s": link_gb_s, "link_gpus": None})


# name, the words that a spelling must hold, GiB, GB/s, TFLOPS, capability, link GB/s. The first match wins.
_TABLE = [
    ("T4", "t4", 14.56, 320, 65, 7.5, 16),
    ("V100S-32GB", "v100s", 31.74, 1134, 130, 7.0, 16),
    ("V100-PCIe-16GB", "v100 pcie 16", 15.77, 900, 112, 7.0, 16),
    ("V100-PCIe-32GB", "v100 pcie", 31.74, 900, 112, 7.0, 16),
    ("V100-16GB", "v100 16", 15.77, 900, 125, 7.0, 150),
    ("V100-32GB", "v100", 31.74, 900, 125, 7.0, 150),
    ("A10", "a10", 22.06, 600, 125, 8.6, 32),
    ("A10G", "a10g", 22.06, 600, 70, 8.6, 32),
    ("A30", "a30", 23.5, 933, 165, 8.0, 32),
    ("A40", "a40", 44.34, 696, 150, 8.6, 32),
    ("RTX A6000", "a6000", 47.4, 768, 155, 8.6, 32),
    ("A100-PCIe-40GB", "a100 pcie 40", 39.49, 1555, 312, 8.0, 32),
    ("A100-PCIe-80GB", "a100 pcie", 79.25, 1935, 312, 8.0, 32),
    ("A100-40GB", "a100 40", 39.49, 1555, 312, 8.0, 300),
    ("A100-80GB", "a100", 79.25, 2039, 312, 8.0, 300),
    ("A800-40GB", "a800 40", 39.49, 1555, 312, 8.0, 32),
    ("A800-PCIe-80GB", "a800 pcie", 79.25, 1935, 312, 8.0, 32),
    ("A800-80GB", "a800", 79.25, 2039, 312, 8.0, 200),
    ("L4", "l4", 22.03, 300, 121, 8.9, 32),
    ("L20", "l20", 44.39, 864, 119.5, 8.9, 32),
    ("L40", "l40", 44.39, 864, 181, 8.9, 32),
    ("L40S", "l40s", 44.39, 864, 362, 8.9, 32),
    ("RTX 3090", "3090", 23.58, 936, 71, 8.6, 32),
    ("RTX 4060 Laptop", "4060 laptop", 7.62, 256, 29, 8.9, 16),
    ("RTX 4060", "4060", 7.62, 272, 30, 8.9, 16),
    ("RTX 4090", "4090", 23.52, 1008, 165, 8.9, 32),
    ("RTX 5090", "5090", 31.36, 1792, 210, 12.0, 64),
    ("H20-141GB", "h20 3e", 139.81, 4800, 148, 9.0, 450),
    ("H20", "h20", 95.0, 4000, 148, 9.0, 450),
    ("H100-PCIe", "h100 pcie", 79.19, 2000, 756, 9.0, 64),
    ("H100-NVL", "h100 nvl", 93.1, 3900, 835, 9.0, 300),
    ("H100", "h100", 79.19, 3350, 989, 9.0, 450),
    ("H800-PCIe", "h800 pcie", 79.19, 2000, 756, 9.0, 64),
    ("H800-NVL", "h800 nvl", 93.1, 3900, 835, 9.0, 200),
    ("H800", "h800", 79.19, 3350, 989, 9.0, 200),
    ("H200-NVL", "h200 nvl", 139.81, 4800, 835, 9.0, 450),
    ("H200", "h200", 139.81, 4800, 989, 9.0, 450),
    ("GH200-144GB", "gh200 144", 142.5, 4900, 989, 9.0, 450),
    ("GH200", "gh200", 94.5, 4000, 989, 9.0, 450),
    ("B200", "b200", 178.35, 8000, 2250, 10.0, 900),
    ("GB200", "gb200", 184.0, 8000, 2500, 10.0, 900),
    ("B300", "b300", 267.69, 8000, 2250, 10.3, 900),
    ("GB300", "gb300", 276.5, 8000, 2500, 10.3, 900),
    ("GB10", "gb10", 119.7, 273, 125, 12.1, 25),
    ("RTX PRO 6000 Server", "pro 6000 server", 94.97, 1597, 480, 12.0, 64),
    ("RTX PRO 6000", "pro 6000", 94.97, 1792, 500, 12.0, 64),
]
# The most GPUs that a bridge joins.
_BRIDGED = {"H100-NVL": 2, "H800-NVL": 2, "H200-NVL": 4}
# Cards that are not sold eight to a machine.
_PER_NODE = {"GH200": 1, "GH200-144GB": 2, "GB200": 4, "GB300": 4, "GB10": 1}
# These words mark another chip, so a spelling that holds one matches only a row that holds it too.
_VARIANTS = {"laptop", "ti", "super", "mig", "nvl"}


def find_card(spelling: str) -> Card | None:
    text = re.sub(r"(\d)gi?b\b", r"\1", spelling.lower().replace("_", " ").replace("mobile", "laptop"))
    words = set(re.findall(r"[a-z0-9]+", re.sub(r"(rtx|pro|sxm\d?|pcie|laptop)", r" \1 ", text)))
    words |= {word.removesuffix("g") for word in words if re.fullmatch(r"\d+g", word)}
    for name, needed, memory, bandwidth, tflops, capability, link in _TABLE:
        if words >= set(needed.split()) >= words & _VARIANTS:
            return Card(
                name=name,
                memory_gib=memory,
                bandwidth_gb_s=bandwidth,
                tflops=tflops,
                capability=capability,
                link_gb_s=link,
                link_gpus=_BRIDGED.get(name),
                per_node=_PER_NODE.get(name, _USUAL_PER_NODE),
            )
    return None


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
        f"Unknown GPU type {gpu_type!r}. {suggest(gpu_type.upper(), (row[0] for row in _TABLE))} For another card, "
        "give a YAML file with name, memory_gib, bandwidth_gb_s, tflops and capability."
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
