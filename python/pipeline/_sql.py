"""Queries, over files and over the caller's own tables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from . import _native
from ._errors import warn
from ._flow import Flow
from ._keywords import json_of
from ._sources import source_of

if TYPE_CHECKING:
    import pyarrow


def sql(
    query: str, *, tables: Mapping[str, object] | None = None, **flags: object
) -> pyarrow.Table:
    """Runs `pipeline sql`, and returns all the rows.

    The query may read a PyArrow, pandas, Polars or Hugging Face table, or a `Flow`. Its name is a
    key of `tables`, or else one of the caller's variables.
    """
    import pyarrow

    if not isinstance(query, str):
        raise TypeError(f"the query must be a str, and is a {type(query).__name__}")
    if not isinstance(tables, Mapping | None):
        raise TypeError(f"`tables` must be a dict of names and tables: {type(tables).__name__}")
    caller = sys._getframe(1)
    scopes = [caller.f_locals, caller.f_globals]
    found = {name: table_named(name, tables or {}, scopes) for name in _native.tables_in(query)}
    local = [(name, table) for name, table in found.items() if table is not None]
    batches, warnings = _native.sql(json_of({**flags, "query": query}), local)
    for warning in warnings:
        warn(warning)
    return pyarrow.concat_tables(
        [pyarrow.table(pyarrow.record_batch(rows)) for rows in batches[1:] or batches],
        promote_options="default",
    )


def table_named(
    name: str, given: Mapping[str, object], scopes: Iterable[Mapping[str, object]]
) -> object | None:
    if (key := spelling(name, given)) is not None:
        return table_of(given[key], f"tables[{key!r}]")
    for scope in scopes:
        if (key := spelling(name, scope)) is not None:
            try:
                return table_of(scope[key], f"the variable {key}")
            except TypeError:
                # A job's folder may be named with no quotes, and a variable be named after it.
                if not os.path.exists(name):
                    raise
    return None


def spelling(name: str, scope: Mapping[str, object]) -> str | None:
    """SQL puts a name with no quotes in lower case, so a key with capitals will do."""
    if name in scope:
        return name
    return next((key for key in scope if str(key).lower() == name), None)


def table_of(value: object, whose: str) -> object:
    if isinstance(value, Flow):
        # Through Arrow's stream, its exceptions and Ctrl-C would become mere text.
        return value.to_arrow()
    try:
        source = source_of(value)
    except TypeError as error:
        raise TypeError(f"{whose} is no table: {error}") from None
    if isinstance(source, str | list):
        raise TypeError(f"{whose} holds paths, which a query reads with read_manifest('…')")
    return source
