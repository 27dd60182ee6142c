"""Gives a function of one row, or an async class, the form of a class that takes a batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .attributes import is_function
from .awaiting import EventLoop, is_async
from .faults import message_of
from .link import Json

Call = Callable[[Any], Any]


def for_each_row(function: Call, rows: list[Json]) -> list[Any]:
    """An exception is its own row's result, so the other rows are not done twice."""
    results = []
    for row in rows:
        try:
            result = function(row)
            results.append(list(result) if isinstance(result, Iterator) else result)
        except Exception as error:
            if "CUDA error" in message_of(error):
                raise
            results.append(error)
    return results


def awaited(call: Call, loop: EventLoop) -> Call:
    return lambda argument: loop.resolve(call(argument))


def adapt(found: Any, arguments: Json) -> tuple[Any, Call]:
    """Returns the object that has the stage's attributes, and what to call with a batch."""
    if is_function(found):
        call: Call = functools.partial(found, **arguments)
        if is_async(found):
            loop = EventLoop()
            loop.start()
            call = awaited(call, loop)
        return found, functools.partial(for_each_row, call)
    if is_async(found.__call__):
        loop = EventLoop()
        stage = loop.start(functools.partial(found, **arguments))
        return stage, awaited(stage, loop)
    stage = found(**arguments)
    return stage, stage
