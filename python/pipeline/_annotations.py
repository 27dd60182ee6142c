"""Reads a function's declared types here, where the names in its annotations can still be found.

An annotation may be a string, and a pickle carries only the globals that the code itself uses.
"""

import collections.abc as abc
import inspect
import sys
import types
import typing
from typing import Any

SERIES = (list, abc.Sequence, abc.Iterable, abc.Iterator, abc.Generator)
ASYNC_SERIES = (abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator)


def is_typed_dict(declared: object) -> bool:
    """`typing.is_typeddict` does not know those from typing_extensions."""
    return isinstance(declared, type) and hasattr(declared, "__required_keys__")


def resolved(declared: Any) -> Any:
    """The same type, with a dict of types for each TypedDict or schema, and a list for a series."""
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(declared, arrow.Schema):
        return {field.name: field.type for field in declared}
    if is_typed_dict(declared):
        return resolved(typing.get_type_hints(declared))
    if isinstance(declared, abc.Mapping):
        return {name: resolved(member) for name, member in declared.items()}
    origin = typing.get_origin(declared)
    arguments = typing.get_args(declared)
    if arguments and origin in SERIES + ASYNC_SERIES:
        return types.GenericAlias(list, (resolved(arguments[0]),))
    if arguments and origin in (dict, abc.Mapping):
        return types.GenericAlias(dict, (str, resolved(arguments[-1])))
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (types.NoneType,):
        # Only a plain type's `| None` means something, as in `list[int | None]`.
        value = resolved(arguments[0])
        return declared if value is arguments[0] else value
    return declared


def returned_by(fn: Any) -> Any:
    """Its return annotation. `None` if there is none, or if that names what can't be found."""
    function = inspect.unwrap(fn if inspect.isroutine(fn) else fn.__call__)
    written = getattr(function, "__annotations__", {}).get("return")
    # The parameters' annotations are left unread, since they may name what is never imported.
    alone = types.SimpleNamespace(__annotations__={"return": written})
    try:
        hint = typing.get_type_hints(alone, getattr(function, "__globals__", {}))["return"]
        return None if written is None else resolved(hint)
    except (NameError, TypeError, AttributeError, RecursionError):
        return None
