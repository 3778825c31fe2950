"""Which column of a record holds what, whatever tool wrote it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from autotune.spec.client_request import SETTINGS
from autotune.spec.columns import Columns, unit_of
from autotune.spec.traffic.values import AmbiguousError, is_blank, nested

# Names without case or punctuation. Of two columns for one field, that of the earlier group is read.
_SPELLINGS = {
    "prompt": (
        "prompt text textinput input question",
        "query inputs text1 problem content message usermessage userinput userprompt inputtext prompttext sentence",
        "inputids prompttokenids",
        "user",
    ),
    "instruction": ("instruction",),
    "context": ("context contexts passage choices",),
    "system": ("system systemprompt systemmessage instructions", "prefix"),
    "messages": ("messages conversations conversation", "dialog dialogue"),
    "turns": ("turns",),
    "history": ("history",),
    "tools": ("tools functions",),
    "images": ("image images imagefiles imagefile imagepath imagepaths imageurl imageurls",),
    "documents": ("documents texts text2 passages",),
    "reply": (
        "completion response output outputtext generatedtext assistant reply",
        "answer solution canonicalsolution target",
    ),
    "input_tokens": (
        "inputtokens prompttokens contexttokens requesttokens inputlength inputlen promptlen",
        "promptlength prompttokenscount prompttokencount inputtokenscount inputtokencount numprompttokens "
        "numinputtokens numprefilltokens prefilltokens promptevalcount inputsequencelength isl tokensin",
    ),
    "output_tokens": (
        "outputtokens completiontokens generatedtokens responsetokens outputlength outputlen",
        "completionlength responselength expectedoutputlen outputtokenscount outputtokencount completiontokenscount "
        "candidatestokencount numoutputtokens numgeneratedtokens numdecodetokens decodetokens generationtokens "
        "evalcount outputsequencelength osl tokensout",
    ),
    "cap": ("maxcompletiontokens maxoutputtokens", "maxtokens", "maxnewtokens numpredict"),
    "cached_tokens": ("cachedtokens", "promptcachehittokens cachedcontenttokencount numcachedtokens"),
    # Anthropic's input_tokens leaves these two out.
    "cache_read": ("cachereadinputtokens",),
    "cache_written": ("cachecreationinputtokens",),
    "timestamp": ("timestamp arrivaltime", "time arrivedat arrival starttime ts", "created createdat"),
    "delay": ("delay thinktime",),
    "hash_ids": ("hashids",),
    "block_tokens": ("blocksize",),
    "model": ("lora loraname adapter", "model", "modelname"),
    "session": ("sessionid conversationid", "session convid threadid"),
    "chat": ("chatid",),
    "parent": ("parentchatid",),
    "role": ("role",),
    "error": ("error", "errormessage exception", "errortype", "errorcode"),
    "status": ("statuscode", "httpstatus httpstatuscode responsestatus responsecode", "status", "success"),
    "object": ("object",),
    **{name: (name.replace("_", ""),) for name in SETTINGS},
    "left_out": (
        "n bestof stop stopsequences stoptokenids logprobs toplogprobs promptlogprobs echo suffix toolchoice "
        "functioncall audio audios video videos modalities prediction reasoning reasoningeffort thinking "
        "chattemplate chattemplatekwargs continuefinalmessage guidedjson guidedregex guidedchoice guidedgrammar "
        "structuredoutputs jsonschema regex ebnf grammar usebeamsearch badwords allowedtokenids mintokens "
        "truncateprompttokens mmprocessorkwargs priority cachesalt previousresponseid dimensions encodingformat "
        "thoughtstokencount numimages",
    ),
    # Objects whose own columns are read.
    "request": (
        "body request requestbody payload extra extrabody parameters params samplingparams options generationconfig "
        "modelparameters",
    ),
    "usage": ("usage usagemetadata tokenusage prompttokensdetails inputtokensdetails",),
}
_MEANINGS = {
    name: (field, rank)
    for field, groups in _SPELLINGS.items()
    for rank, names in enumerate(groups)
    for name in names.split()
}
COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_read", "cache_written")
# All that is read of a response. Its other columns repeat the request, or describe the result.
_OF_A_RESPONSE = (*COUNTS, "usage", "timestamp", "model", "error", "status", "answer", "reply", "object")
_ANSWERS = ("choices", "output", "content", "message", "text")
_HARMLESS = re.compile(
    r".*(id|ids|index|latency|duration|ttft|cost|totaltokens|totaltokencount|details|reason)|idx|type|logtype|turn"
    r"|category|source|language|url|method|endpoint|stream|streamoptions|user|metadata|store|ignoreeos"
    r"|systemfingerprint|servicetier|elapsedtime"
)
_DEFAULTS = {"n": ("1",), "bestof": ("1",), "toolchoice": ("auto",), "functioncall": ("auto",)}
_DEFAULTS |= {"encodingformat": ("float",), "modalities": ("['text']",)}
_MAX_WRAPPERS = 8

Way = tuple[str | int, ...]


class Meaning(NamedTuple):
    field: str
    rank: int
    spelling: str
    unit: str | None = None


class Cell(NamedTuple):
    meaning: Meaning
    value: Any
    # The way to it from the record, such as ("response", "usage", "prompt_tokens").
    path: Way

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))[:60]

    @property
    def order(self) -> tuple[int, bool]:
        """Of two cells for one field, the lower is read."""
        return self.meaning.rank, len(self.path) == 1


@lru_cache(maxsize=4096)
def meaning_of(column: str) -> Meaning:
    """What a column holds, going by its name. The field is empty if the name says nothing."""
    exact, letters = _key(column), re.sub(r"[^a-z]", "", column.lower())
    for spelling in exact, letters:
        if spelling in _MEANINGS:
            return Meaning(*_MEANINGS[spelling], spelling)
    *words, last = re.findall(r"[A-Z]?[a-z\u00b5]+|[A-Z]+(?![a-z])", column) or [""]
    bare = "".join(words).lower().removesuffix("in")
    if (unit := unit_of(last)) and _MEANINGS.get(bare, ("",))[0] in ("timestamp", "delay"):
        return Meaning(*_MEANINGS[bare], bare, unit)
    if "." in column and (inner := meaning_of(column.rpartition(".")[2])).field in COUNTS:
        return inner
    return Meaning("", 0, exact)


def names_a_request(column: str, columns: Columns) -> bool:
    """Whether a table with this column has prompts or their lengths."""
    fields = ("prompt", "instruction", "messages", "turns", "documents", "input_tokens")
    given = {_key(source.partition(".")[0]) for source in columns.sources.values() if source}
    given |= {_key(source) for source in columns.sources.values() if source}
    meaning = meaning_of(column)
    return meaning.field in fields or meaning.spelling in ("request", "body", "usage") or _key(column) in given


class Fields:
    """One record. It remembers what was taken from it, so that the rest can be named."""

    def __init__(self, record: dict[str, Any], columns: Columns) -> None:
        self._cells: dict[str, list[Cell]] = {}
        self._collect(record, (), _is_response(record))
        for field in columns.sources:
            self._cells.pop(field, None)
        for field, source in columns.sources.items():
            if source:
                self._assign(field, source, record)

    def __contains__(self, field: str) -> bool:
        return bool(self._cells.get(field))

    def __iter__(self) -> Iterator[Cell]:
        return (cell for cells in self._cells.values() for cell in cells)

    def has_any(self, fields: frozenset[str]) -> bool:
        return not fields.isdisjoint(self._cells)

    def cells(self, field: str) -> list[Cell]:
        return self._cells.get(field, [])

    def drop(self, cell: Cell) -> None:
        self._cells[cell.meaning.field].remove(cell)

    def discard(self, field: str) -> list[Cell]:
        return self._cells.pop(field, [])

    def ignore(self, cell: Cell) -> None:
        """Files a cell as unread, since it does not hold what its name suggests."""
        self.drop(cell)
        self._cells.setdefault("", []).append(cell)

    def take_cell(self, field: str) -> Cell | None:
        if not (cells := self._cells.pop(field, None)):
            return None
        if len(cells) == 1:
            return cells[0]
        best, *others = sorted(cells, key=lambda cell: cell.order)
        for other in others:
            if other.value == best.value:
                continue
            if (other.meaning.rank, other.path[:-1]) == (best.meaning.rank, best.path[:-1]):
                raise ambiguous({"cap": "output_tokens"}.get(field, field), best, other)
            if field in ("prompt", "reply", "messages", "system"):
                self._cells.setdefault("", []).append(other)
        return best

    def take(self, field: str) -> Any:
        return cell.value if field in self._cells and (cell := self.take_cell(field)) else None

    def left_out(self) -> Iterator[str]:
        """Columns that are known to change the load."""
        for cell in self.discard("left_out"):
            if str(cell.value).lower() not in ("0", "false", *_DEFAULTS.get(cell.meaning.spelling, ())):
                yield str(cell.path[-1])

    def unread(self) -> Iterator[str]:
        return (cell.name for cell in self if not _is_harmless(cell.meaning.spelling))

    def _collect(self, record: dict[str, Any], within: Way, is_response: bool) -> None:
        for column, value in record.items():
            if is_blank(value):
                continue
            meaning = meaning_of(column)
            opens_response = meaning.spelling in ("response", "responsebody") or (is_response and column == "body")
            if opens_response or meaning.field in ("request", "usage"):
                inner = nested(value)
                # An answer may be JSON itself.
                is_answer = opens_response and isinstance(value, str) and not _is_response(inner)
                if isinstance(inner, dict) and not is_answer and len(within) < _MAX_WRAPPERS:
                    self._collect(inner, (*within, column), meaning.field != "request" or is_response)
                    continue
            if column == "turns" and isinstance(value, list) and isinstance(first := value[0], dict):
                self._collect({"timestamp": first.get("timestamp")}, (*within, column, 0), False)
            if is_response and column in ("input", "output") and isinstance(value, int):
                meaning = meaning_of(f"{column}_tokens")
            elif column in _ANSWERS and (is_response or _holds_answer(column, value)):
                meaning = Meaning("answer", _ANSWERS.index(column), column)
            if not is_response or meaning.field in _OF_A_RESPONSE:
                # What was asked for counts before what the server calls it.
                is_second = is_response and meaning.field in ("model", "timestamp")
                meaning = meaning._replace(rank=meaning.rank + 9) if is_second else meaning
                self._cells.setdefault(meaning.field, []).append(Cell(meaning, value, (*within, column)))
            elif not within and meaning.field in ("session", *SETTINGS):
                self._cells.setdefault(meaning.field, []).append(Cell(meaning, value, (column,)))

    def _assign(self, field: str, source: str, record: dict[str, Any]) -> None:
        path = _key(source)
        for cells in self._cells.values():
            cells[:] = [cell for cell in cells if _key(cell.name) != path or cell.meaning.rank < 0]
        way, value = _look_up(record, source)
        if not is_blank(value):
            own = meaning_of(source.rpartition(".")[2])
            self._cells[field] = [Cell(own._replace(field=field, rank=-1), value, way)]


def ambiguous(field: str, one: Cell, other: Cell) -> AmbiguousError:
    remedy = f"Say which, as in --columns {field}={one.name}."
    return AmbiguousError(f"both {one.name} and {other.name} could be the {field}. {remedy}")


def _is_response(record: Any) -> bool:
    """The body of an API's answer, with nothing of the request."""
    if not isinstance(record, dict) or record.keys() & {"messages", "prompt", "input", "request"}:
        return False
    is_typed = isinstance(record.get("object"), str) or record.get("type") == "message"
    return (is_typed and "usage" in record) or _holds_answer("choices", record.get("choices"))


def _holds_answer(column: str, value: Any) -> bool:
    marks = {"choices": ("message", "delta", "finish_reason", "index"), "output": ("type",)}.get(column, ())
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(mark in first for mark in marks)


def _look_up(record: Any, path: str, way: Way = ()) -> tuple[Way, Any]:
    names = {_key(name): name for name in record} if isinstance(record := nested(record), dict) else {}
    if name := names.get(_key(path)):
        return (*way, name), record[name]
    head, _, rest = path.partition(".")
    return _look_up(record[name], rest, (*way, name)) if rest and (name := names.get(_key(head))) else (way, None)


@lru_cache(maxsize=4096)
def _key(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())


@lru_cache(maxsize=4096)
def _is_harmless(spelling: str) -> bool:
    return not spelling or _HARMLESS.fullmatch(spelling) is not None
