"""Calls a function of one row, for `map`, `flat_map` or `filter`, on each row of a block."""

import array
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from .attributes import SPAN_COLUMNS
from .awaiting import EventLoop
from .blocks import Answer, Block, Outcome, attempted, ones
from .faults import MisuseError, message_of
from .link import Json
from .observing import NOTHING_NEW, Observer

# A block that turns out slow is answered in part after this long. The engine shares out the rest.
LONGEST_SECONDS = 0.5


def results_in_time(call: Callable[[Json], Any], rows: list[Json]) -> list[Any]:
    """An exception is its own row's result, so the other rows are not done twice."""
    results: list[Any] = []
    now = time.monotonic
    deadline = now() + LONGEST_SECONDS
    for row in rows:
        try:
            results.append(call(row))
        except BaseException as error:
            if "CUDA error" in message_of(error):
                raise
            results.append(error)
        if now() > deadline:
            break
    return results


class RowFunction:
    def __init__(self, call: Callable[[Json], Any], role: str, settings: Json) -> None:
        self.call = call
        self.role = role
        self.settings = settings

    @functools.cached_property
    def loop(self) -> EventLoop:
        loop = EventLoop()
        loop.start()
        return loop

    def awaited(self, result: Any) -> Any:
        """Nothing marks a lambda that returns a coroutine as async."""
        is_pending = inspect.isawaitable(result) or isinstance(result, AsyncIterator)
        return self.loop.resolve(result) if is_pending else result

    def answer(self, block: Block) -> Answer:
        if self.role == "filter":
            return self.verdicts(results_in_time(self.call, block.rows()))
        rows = block.rows()
        replaced = block.replaced(rows[0])
        outcomes: list[Outcome]
        if self.role == "flat_map":
            outcomes = results_in_time(functools.partial(self.parts, block), rows)
        else:
            results = results_in_time(self.call, rows)
            if block.reserved is None and (answer := packed_at_once(block, results, replaced)):
                return answer
            outcomes = [attempted(self.only_result, result, block) for result in results]
        if block.reserved is not None:
            observer = Observer(block.reserved, self.settings.get("value_kind"))
            see = (lambda *_: NOTHING_NEW) if block.is_declared else observer.row
            pairs = zip(outcomes, block.rows(), strict=False)
            return block.observed([attempted(see, outcome, row) for outcome, row in pairs])
        given = [result for outcome in outcomes if isinstance(outcome, list) for result in outcome]
        is_exact = set().union(*given) <= block.packer.types.keys() and all_have(given, replaced)
        return block.packed(outcomes, None if is_exact else block.rows())

    def verdicts(self, results: list[Any]) -> Answer:
        errors = {}
        if set(map(type, results)) != {bool}:
            results = [
                attempted(lambda given: bool(self.awaited(given)), given) for given in results
            ]
            errors = {at: error for at, error in enumerate(results) if type(error) is not bool}
            results = [verdict is True for verdict in results]
        return Answer(array.array("I", results), errors, b"")

    def only_result(self, result: Any, block: Block) -> list[Mapping[str, Any]]:
        return [result if type(result) is dict else self.named(self.awaited(result), block)]

    def named(self, result: Any, block: Block) -> Mapping[str, Any]:
        """A function that declares one output may give just its value."""
        if isinstance(result, Mapping):
            return result
        if block.is_declared and len(block.declared) == 1 and result is not None:
            return {block.declared[0]: result}
        raise MisuseError(f'it should give a dict of columns, as in {{"x": 1}}, not {result!r:.60}')

    def parts(self, block: Block, row: Json) -> list[Mapping[str, Any]]:
        span = {name: row[name] for name in SPAN_COLUMNS if name in row}
        given = self.call(row)
        if type(given) is not list:
            given = self.awaited(given)
            if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
                raise MisuseError(f"it should return a list of dicts, not {given!r:.60}")
            # A generator may change one dict and yield it again.
            given = [dict(part) if type(part) is dict else part for part in given]
        parts = [part if type(part) is dict else self.named(part, block) for part in given]
        return [without_parents_span(part, span) for part in parts] if span else parts


def all_have(results: list[Any], names: list[str]) -> bool:
    return all(name in result for name in names for result in results)


def packed_at_once(block: Block, results: list[Any], replaced: list[str]) -> Answer | None:
    """The usual case, in which no row needs a look of its own."""
    if set(map(type, results)) != {dict} or not all_have(results, replaced):
        return None
    try:
        return Answer(ones(len(results)), {}, block.packer.pack(results))
    except Exception:
        return None


def without_parents_span(part: Mapping[str, Any], span: Json) -> Mapping[str, Any]:
    """A part that only repeats its parent's span, as `{**row, "word": word}` does, is not cut."""
    given = [name for name in SPAN_COLUMNS if name in part]
    if given and all(name in span and part[name] is span[name] for name in given):
        return {name: value for name, value in part.items() if name not in given}
    return part
