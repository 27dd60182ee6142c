"""Calls the stage on a batch, and gives each result to its own row.

Where it is not certain which row a result is for, the whole batch fails. The engine then tries its
halves, and so comes down to single rows, about which there is no doubt.
"""

import functools
import operator
import sys
from collections.abc import Container, Iterator, Mapping, Set
from typing import Any, NamedTuple

from .faults import (
    MisuseError,
    describe,
    is_out_of_memory,
    is_outage,
    may_be_blameless,
    message_of,
    traceback_of,
    unreachable,
)
from .link import Json, Link, encode
from .results import Chunk, ChunkMaker


class Row(NamedTuple):
    key: int
    columns: Json
    may_end_early: bool


# What a result has become: a chunk, or the exception that fails its row.
Outcome = Chunk | Exception

CHANGED_ROWS = (
    "it changes the list of rows that it is given, so the order of its results is in doubt; "
    "it now gets one row at a time, and would get batches if it left the list as it was"
)


class Batch:
    def __init__(self, rows: list[Row]) -> None:
        self.keys = [row.key for row in rows]
        self.rows = [row.columns for row in rows]
        self.may_end_early = all(row.may_end_early for row in rows)
        # The stage gets a list of its own, which is then compared with ours.
        self.given = list(self.rows)

    def is_rearranged(self) -> bool:
        is_same = len(self.given) == len(self.rows) and all(
            map(operator.is_, self.given, self.rows)
        )
        return len(self.rows) > 1 and not is_same

    def key_at(self, index: Any) -> int:
        is_index = hasattr(index, "__index__") and not isinstance(index, bool)
        if not is_index or not 0 <= operator.index(index) < len(self.keys):
            raise MisuseError(f"it yielded for row {index!r:.60} of a batch of {len(self.keys)}")
        return self.keys[operator.index(index)]


def is_list(results: Any) -> bool:
    """A set has no order, and a DataFrame would give its columns' names."""
    is_other = isinstance(results, (str, bytes, bytearray, Mapping, Set))
    return hasattr(results, "__len__") and not is_other and not hasattr(results, "columns")


class Caller:
    def __init__(self, link: Link, unfinished: set[int], own_files: Container[str]) -> None:
        self.link = link
        self.unfinished = unfinished
        self.own_files = own_files
        self.name = ""
        self.stage: Any = None
        self.info: Json = {}
        self.gives_one_row = False

    @functools.cached_property
    def maker(self) -> ChunkMaker:
        return ChunkMaker(self.info)

    def call(self, rows: list[Row]) -> None:
        for part in [[row] for row in rows] if self.gives_one_row else [rows]:
            batch = Batch(part)
            try:
                if not self.unfinished.isdisjoint(batch.keys):
                    self.take_results(batch, self.stage(batch.given))
            except BaseException as error:
                # CUDA's own errors spoil the process for good.
                self.report(error, batch.keys, is_fatal="CUDA error" in message_of(error))

    def report(self, error: BaseException, keys: list[int], is_fatal: bool = False) -> None:
        """Hands rows back to the engine, which decides whether to try them again."""
        keys = [key for key in keys if key in self.unfinished]
        self.unfinished.difference_update(keys)
        self.send_traceback(error)
        reply: Json = {"keys": keys, "cause": describe(error, self.own_files)}
        if is_outage(error):
            self.link.send(reply | {"type": "outage"})
        else:
            reply["unreachable"] = unreachable(error)
            kind = "fatal" if is_fatal else "failed"
            self.link.send(reply | {"type": kind, "is_out_of_memory": is_out_of_memory(error)})

    def send_traceback(self, error: BaseException) -> None:
        if traceback := traceback_of(error):
            self.link.send({"type": "traceback", "traceback": traceback})

    def check_order(self, batch: Batch) -> None:
        if batch.is_rearranged():
            if not self.gives_one_row:
                print(f"warning: {self.name}: {CHANGED_ROWS}", file=sys.stderr)
            self.gives_one_row = True
            raise MisuseError(CHANGED_ROWS)

    def take_results(self, batch: Batch, results: Any) -> None:
        if isinstance(results, Iterator):
            self.take_stream(batch, results)
        elif is_list(results):
            self.end_rows(batch, [self.outcome(result) for result in results], "returned")
        else:
            raise MisuseError(f"it should return a list, not {results!r:.60}")

    def end_rows(self, batch: Batch, outcomes: list[Outcome], verb: str) -> None:
        """Takes one outcome for each row, in order."""
        if len(outcomes) != len(batch.keys):
            raise MisuseError(f"it {verb} {len(outcomes)} results for {len(batch.keys)} rows")
        self.check_order(batch)
        self.emit(list(zip(batch.keys, outcomes, strict=True)), are_last=True)

    def take_stream(self, batch: Batch, results: Iterator[Any]) -> None:
        # Results with no index are held, as only their count shows whether a row was skipped.
        held: list[Outcome] = []
        mentioned: set[int] = set()
        # A stage may number only the rows that it keeps, which shows only when it has finished.
        # Until then the rows' endings wait here, so that the engine can take back their chunks.
        endings: dict[int, Outcome] = {}
        for item in results:
            if not isinstance(item, tuple):
                held.append(detached(self.outcome(item)))
                if len(held) > len(batch.keys):
                    raise MisuseError(f"it yielded more results than its {len(batch.keys)} rows")
                self.link.send({"type": "alive"})
            elif len(item) != 2:
                raise MisuseError(f"it should yield (index, result), not {item!r:.60}")
            elif item[1] is None:
                self.link.send({"type": "alive"})
            else:
                key = batch.key_at(item[0])
                self.check_order(batch)
                mentioned.add(key)
                if batch.may_end_early:
                    self.emit([(key, self.outcome(item[1]))], are_last=False)
                elif key in endings:
                    self.link.send({"type": "alive"})
                elif (ending := self.emit_but_ending(key, self.outcome(item[1]))) is not None:
                    endings[key] = ending
            if held and mentioned:
                raise MisuseError("it yielded both plain results and (index, result) pairs")
            if self.unfinished.isdisjoint(batch.keys):
                return
            is_wanted = (key in self.unfinished and key not in endings for key in batch.keys)
            if len(mentioned) == len(batch.keys) and not any(is_wanted):
                break
        if not mentioned:
            self.end_rows(batch, held, "yielded")
        elif len(mentioned) < len(batch.keys):
            raise MisuseError(f"it yielded for {len(mentioned)} of {len(batch.keys)} rows")
        else:
            self.emit([(key, endings.get(key, Chunk({}))) for key in batch.keys], are_last=True)

    def emit_but_ending(self, key: int, outcome: Outcome) -> Outcome | None:
        """Sends a result and leaves its row open. Returns what would have ended the row."""
        if isinstance(outcome, Exception):
            if key in self.unfinished and may_be_blameless(outcome):
                raise outcome
            self.link.send({"type": "alive"})
            return outcome
        is_last = outcome.fields["is_last"]
        outcome.fields["is_last"] = False
        self.emit([(key, outcome)], are_last=False)
        return Chunk({}) if is_last else None

    def outcome(self, result: Any) -> Outcome:
        try:
            return result if isinstance(result, Exception) else self.maker.chunk_of(result)
        except Exception as error:
            return error

    def emit(self, outcomes: list[tuple[int, Outcome]], are_last: bool) -> None:
        chunks: list[Chunk] = []
        # An exception in place of a result is no more the row's fault than one that is raised.
        blameless: Exception | None = None
        for key, outcome in outcomes:
            if key not in self.unfinished:
                continue
            if isinstance(outcome, Exception):
                if may_be_blameless(outcome):
                    blameless = outcome
                    continue
                self.send_traceback(outcome)
                outcome = Chunk({"error": describe(outcome, self.own_files), "is_last": True})
            is_last = are_last or outcome.fields["is_last"]
            outcome.fields.update(key=key, is_last=is_last, data_bytes=len(outcome.data))
            chunks.append(outcome)
        arrays = [chunk.audio for chunk in chunks]
        head = encode({"type": "chunks", "chunks": [chunk.fields for chunk in chunks]}, arrays)
        ended = (chunk.fields["key"] for chunk in chunks if chunk.fields["is_last"])
        self.unfinished.difference_update(ended)
        data = b"".join([chunk.data for chunk in chunks])
        self.link.send_parts([head, *arrays, *(chunk.pixels for chunk in chunks), data])
        if blameless is not None:
            raise blameless


def detached(outcome: Outcome) -> Outcome:
    """With pixels of its own, since the stage may draw its next frames over the same array."""
    if isinstance(outcome, Chunk) and outcome.pixels is not None:
        return outcome._replace(pixels=bytes(outcome.pixels))
    return outcome
