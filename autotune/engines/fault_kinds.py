"""The kinds of fault that engines log, each with its wordings and its remedy. fault_kinds.yaml lists them."""

from enum import IntEnum
from importlib.resources import files

from msgspec import Struct, structs, yaml


class Rank(IntEnum):
    """How surely a line is the cause. The lowest is named first, wherever it stands in the log."""

    ROOT = 0
    # Told by the form of an error, or by where it was raised. Engines survive many such, so warnings do not count.
    BROAD = 1
    # What the other processes report once one has died.
    SYMPTOM = 2
    # One of the above, logged as a warning by a server that never came up.
    WARNED = 3
    # The last line of a start that got no further.
    STALL = 4
    # The server runs on.
    NOTICE = 5


class Kind(Struct, frozen=True, forbid_unknown_fields=True):
    cause: str
    # Names the engine's flags by their roles, as in {memory}.
    remedy: str
    # Lower-case patterns. Each is searched alone, which is fast if it begins with plain text.
    wordings: tuple[str, ...] = ()
    rank: Rank = Rank.ROOT
    # A pattern for "path in function". An exception from there that no wording matches is of this kind.
    places: str = ""
    # Once a server is up, the same words are about a request or about a peer that died.
    only_at_start: bool = False


_BY_RANK = yaml.decode((files(__package__) / "fault_kinds.yaml").read_bytes(), type=dict[str, list[Kind]])
KINDS = tuple(structs.replace(kind, rank=Rank[name]) for name, kinds in _BY_RANK.items() for kind in kinds)
UNKNOWN = Kind(
    "unknown", "autotune does not know this error. Read the lines before it, and search the engine's issues for it."
)
