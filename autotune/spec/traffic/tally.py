"""Counts what the records of a file hold that is not passed on, and says it."""

from collections import Counter
from collections.abc import Iterator

from autotune.spec.traffic.fields import Fields

_MAX_NAMES, _NAMES_SHOWN, _NAME_CHARACTERS = 200, 20, 60


class Tally:
    """The sets are of the record that is being read."""

    def __init__(self) -> None:
        # What is known to change the load.
        self.left_out: set[str] = set()
        # Each completes a sentence that begins "3 of 10 records".
        self.remarks: set[str] = set()
        self._unread: set[str] = set()
        self._records = 0
        self._left_out: Counter[str] = Counter()
        self._remarks: Counter[str] = Counter()
        self._unread_in_all: Counter[str] = Counter()

    def rest_of(self, fields: Fields) -> None:
        self.left_out.update(fields.left_out())
        self._unread.update(fields.unread())

    def end_record(self, *remarks: str) -> None:
        self._records += 1
        for remark in (*sorted(self.remarks), *remarks):
            self._remarks[remark] += 1
        for counts, names in (self._left_out, self.left_out), (self._unread_in_all, self._unread):
            for name in names:
                if name[:_NAME_CHARACTERS] in counts or len(counts) < _MAX_NAMES:
                    counts[name[:_NAME_CHARACTERS]] += 1
            names.clear()
        self.remarks.clear()

    def notes(self) -> Iterator[str]:
        yield from (f"{times:,} of {self._records:,} records {remark}." for remark, times in self._remarks.items())
        if self._left_out:
            yield f"Left out, each from so many of {self._records:,} records: {_listed(self._left_out)}."
        if self._unread_in_all:
            ignored = _listed(self._unread_in_all)
            yield f"Ignored fields: {ignored}. If one is part of the request, name it, as in --columns prompt=FIELD."


def _listed(counts: Counter[str]) -> str:
    names = sorted(counts, key=lambda name: (-counts[name], name))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name} ({counts[name]:,})" for name in names[:_NAMES_SHOWN]) + more
