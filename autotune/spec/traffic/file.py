"""A file of requests, as traffic."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.errors import InputError
from autotune.spec.columns import UNITS_S, Columns
from autotune.spec.files import is_too_deep
from autotune.spec.traffic.hits import block_tokens_of, with_hits
from autotune.spec.traffic.records import MAX_DEPTH, TOO_DEEP, Batch
from autotune.spec.traffic.rows import Entry, Reader, has_text
from autotune.spec.traffic.selection import Places, select
from autotune.spec.traffic.survey import UNIT_TOKENS, Survey
from autotune.spec.traffic.times import Arrivals, Clock, Times
from autotune.spec.traffic.values import AmbiguousError
from autotune.spec.workload import TRACE_BLOCK_TOKENS, Row, Traffic, refuse_if_many


def read_file(path: Path, batches: Callable[[], Iterable[Batch]], seed: int, columns: Columns) -> Traffic:
    """It is read twice: quickly for the outline of all records, and then in full for those that are kept."""
    survey = Survey(batches(), columns, clock := Clock(columns))
    if clock.must_read_again():
        survey = Survey(batches(), columns, clock)
    places, spellings, times = select(survey, seed), survey.spellings, survey.times
    notes = list(_about_sample(survey, places))
    is_sample = len(places) < len(survey.inputs)
    del survey
    reader = Reader(path.absolute().parent, columns)
    entries = _answered(list(_entries(batches(), places, reader)), notes)
    _check(reader, [entry.row for entry in entries])
    block_tokens = reader.block_tokens or block_tokens_of([entry.row for entry in entries], "parentchatid" in spellings)
    rates, why_untimed = None, None
    if len(times):
        own = times[[entry.place for entry in entries]]
        try:
            arrivals = Arrivals.of(times, clock, spellings, block_tokens != TRACE_BLOCK_TOKENS)
            entries, rates = _in_order(entries, own, arrivals, is_sample, notes), arrivals.rates
        except InputError as error:
            notes.append(f"Its times were left out: {(why_untimed := str(error))}")
    rows = _with_delays(_in_sessions(entries), reader, spellings, notes)
    if any(row.blocks for row in rows):
        notes.append(f"Each of its hash_ids stands for {block_tokens} tokens. --columns block_tokens=N says otherwise.")
    elif any(cached := [0 if has_text(entry.row) else entry.cached_tokens for entry in entries]):
        rows, block_tokens = with_hits(rows, cached)
        rows = [replace(row, blocks=()) if has_text(row) else row for row in rows]
    if alone := sum(bool(row.session and row.prompt) for row in rows):
        notes.append(f"{alone:,} turns of sessions are plain prompts. Each is sent as it is, with no history added.")
    said = tuple(f"{path.name}: {note}" for note in (*notes, *reader.tally.notes()))
    return Traffic(rows, block_tokens, notes=said, rates=rates, why_untimed=why_untimed)


def _about_sample(survey: Survey, places: Places) -> Iterator[str]:
    if len(places) < len(survey.inputs):
        yield f"A sample of {len(places):,} of its {len(survey.inputs):,} records, like them in lengths, is used."
        lengths = survey.inputs + survey.outputs
        if lengths[places].max() < (longest := float(lengths.max())):
            yield (
                f"Its longest request, of about {longest * UNIT_TOKENS:,.0f} tokens, would skew the sample, "
                "and is not in it. To leave room for such requests, give --context."
            )


def _entries(batches: Iterable[Batch], places: Places, reader: Reader) -> Iterator[Entry]:
    """A few records that cannot be read are left out."""
    problems, start = [], 0
    for batch in batches:
        end = start + len(batch.numbers)
        for place in places[places.searchsorted(start) : places.searchsorted(end)].tolist():
            try:
                yield from reader.read(batch.record(place - start), place)
            except (InputError, RecursionError) as error:
                why = error if isinstance(error, InputError) else TOO_DEEP
                problems.append(f"{batch.kind} {batch.numbers[place - start]}: {why}")
                if isinstance(error, AmbiguousError):
                    raise InputError(problems[-1]) from None
                reader.tally.end_record(f"cannot be sent, and were left out. The first is {problems[0].rstrip('.')}")
        start = end
    refuse_if_many(problems, len(places))


def _answered(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Where nearly all lengths of prompts come with that of an answer, one without is of a request that failed."""
    kept = [entry for entry in entries if entry.row.output_tokens or entry.row.reply or has_text(entry.row)]
    if not 0 < (lacking := len(entries) - len(kept)) <= len(kept):
        return entries
    notes.append(f"{lacking:,} of {len(entries):,} requests have no length of an answer, and were left out.")
    return kept


def _check(reader: Reader, rows: list[Row]) -> None:
    for field, source in reader.missing.items():
        raise InputError(f"No record has a value in {source}. Give --columns {field}= a column that the file has.")
    if not rows:
        raise InputError(" ".join(["It holds no requests.", *reader.tally.notes(), "Add at least one."]))
    # A column named `input` or `output` may hold lengths.
    texts = {
        "input_tokens": [row.prompt for row in rows],
        "output_tokens": [None if has_text(row) or row.output_tokens else row.reply for row in rows],
    }
    for field, column in reader.content.text_columns.items():
        if all(text and text.strip().isdecimal() for text in texts[field]):
            as_text = "prompt" if field == "input_tokens" else "reply"
            raise InputError(
                f"{column} holds only numbers, which could be lengths or text. "
                f"Say which with --columns {field}={column} or --columns {as_text}={column}."
            )
    if any(is_too_deep([*row.tools, row.settings], MAX_DEPTH) for row in rows if row.tools or row.settings):
        raise InputError(f"In a tool or a setting, {TOO_DEEP}")


def _in_order(entries: list[Entry], own: Times, arrivals: Arrivals, is_sample: bool, notes: list[str]) -> list[Entry]:
    """By time, in seconds from the first. A sample's own times are too sparse, so it gets those around the peak."""
    notes += arrivals.notes
    is_known = (arrivals.times[0] <= own) & (own <= arrivals.times[-1])
    if lacking := np.count_nonzero(~is_known):
        notes.append(f"{lacking:,} of {len(own):,} requests have no usable time, and get that of the one before.")
    nearest = np.maximum.accumulate(np.where(is_known, np.arange(len(own)), is_known.argmax()))
    own = own[nearest] if is_known.any() else np.zeros(len(own))
    order = np.argsort(own, kind="stable")
    times = own[order]
    if is_sample and len(own) < len(arrivals.times):
        times = arrivals.around_peak(len(own))
        span_s = math.ceil((times[-1] - times[0]) * arrivals.unit_s)
        notes.append(f"--arrivals trace sends the sample at the times of the {span_s:,} s around the file's peak.")
    seconds = ((times - times[0]) * arrivals.unit_s).round(6).tolist()
    return [entries[at]._replace(row=replace(entries[at].row, at_s=s)) for at, s in zip(order, seconds, strict=True)]


def _in_sessions(entries: list[Entry]) -> list[Row]:
    """A turn belongs to its parent's session. A session of one request is none."""
    roots: dict[str | None, str | None] = {}
    for entry in entries:
        roots.setdefault(entry.chat, roots.get(entry.parent, entry.chat) if entry.parent else entry.chat)
    sessions = [None if _lacks_answers(entry.row) else entry.row.session or roots[entry.chat] for entry in entries]
    turns = Counter(sessions)
    return [
        replace(entry.row, session=session, is_conversation=False)
        if session and turns[session] > 1
        else (replace(entry.row, session=None) if entry.row.session else entry.row)
        for entry, session in zip(entries, sessions, strict=True)
    ]


def _lacks_answers(row: Row) -> bool:
    return any(message.parts is None for message in row.messages)


def _with_delays(rows: list[Row], reader: Reader, spellings: Set[str], notes: list[str]) -> list[Row]:
    """In seconds. Only conversations need them, so without those an unclear unit refuses nothing."""
    if not (cell := reader.content.delay_column) or not any(row.think_s for row in rows):
        return rows
    unit = reader.columns.units.get("delay") or cell.meaning.unit
    is_aiperfs = spellings & {"sessionid", "turns", "textinput", "inputlength", "outputlength"}
    if not unit and is_aiperfs and cell.meaning.spelling == "delay":
        unit = "ms"
        notes.append("delay was read in ms, as AIPerf writes it. --columns delay=UNIT gives another unit.")
    if not unit:
        doubt = f"{cell.name} could be in seconds or a smaller unit. Say which with --columns delay=UNIT: s or ms."
        if any(row.session or row.is_conversation for row in rows):
            raise InputError(doubt)
        notes.append(f"Its delays were left out: {doubt}")
    return [replace(row, think_s=row.think_s * UNITS_S[unit] if unit and row.think_s else None) for row in rows]
