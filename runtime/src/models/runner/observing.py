"""Says what types a function's results have, as operators/src/steps/function/seen.rs reads them."""

import datetime
import decimal
import io
import json
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from .faults import MisuseError
from .kinds import MOST_DECIMAL_DIGITS, PYTHON_KINDS, Kind, kind_of
from .link import Json
from .packing import as_numpy
from .values import plain

# This is "null", "zero", or a dict from "kind", "list" or "struct" to what it holds.
Seen = str | dict[str, Any]
INTEGER: Seen = {"kind": "integer"}
# A function that has declared that it adds no columns is described so, which ends its trial.
NOTHING_NEW = json.dumps([[["id", "null", True]]])
# A decimal's first values say little of the digits that its later ones will need.
DECIMAL_PLACES = 18


def distinct(values: list[Any]) -> list[Any]:
    return list({json.dumps(value): value for value in values}.values())


def seen_in(value: Any) -> Seen:
    """NumPy's scalars count as Python's own, and its arrays keep their type."""
    value = as_numpy(value)
    if getattr(value, "ndim", 0) and hasattr(value, "dtype") and value.dtype.kind in "iufb":
        seen: Seen = {"kind": kind_of(value.dtype.type)}
        for _ in range(value.ndim):
            seen = {"list": [seen]}
        return seen
    value = plain(value)
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise MisuseError("is a dict with a key that is not text")
        return {"struct": [[key, seen_in(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list": distinct([seen_in(item) for item in value])}
    if type(value) is int and value == 0:
        return "zero"
    return {"kind": scalar_kind(value)}


def scalar_kind(value: Any) -> Kind:
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        return {"timestamp": ["us", "UTC"]}
    if isinstance(value, decimal.Decimal):
        return {"decimal": [MOST_DECIMAL_DIGITS, DECIMAL_PLACES]}
    for known in (bytes,) if isinstance(value, bytearray) else type(value).__mro__:
        if known in PYTHON_KINDS:
            return PYTHON_KINDS[known]
    raise MisuseError(f"is a {type(value).__name__}, which no column can hold")


def seen_in_column(column: Any) -> Seen:
    """A PyArrow array that was made of Python's values leaves the same doubts as they do."""
    arrow = sys.modules["pyarrow"]
    is_zero = column.type == arrow.int64() and not any(column.to_pylist())
    return "zero" if is_zero else seen_in_type(column.type, arrow.types)


def seen_in_type(declared: Any, tests: Any) -> Seen:
    if tests.is_null(declared):
        return "null"
    if tests.is_list(declared) or tests.is_large_list(declared):
        return {"list": [seen_in_type(declared.value_type, tests)]}
    if tests.is_struct(declared):
        return {"struct": [[field.name, seen_in_type(field.type, tests)] for field in declared]}
    return {"kind": kind_of(declared)}


def is_same(value: Any, original: Any) -> bool:
    """Unlike `==`, this holds for NaN and for arrays."""

    def dumped(item: Any) -> bytes:
        pickler = pickle.Pickler(output := io.BytesIO(), 4)
        pickler.fast = True
        pickler.dump(item)
        return output.getvalue()

    try:
        return value is original or dumped(value) == dumped(original)
    except Exception:
        return False


class Observer:
    def __init__(self, reserved: list[str], value_kind: Kind | None) -> None:
        """`reserved` are the names that no output may have. `value_kind` is from an annotation."""
        self.reserved = reserved
        self.annotated = None if value_kind is None else {"kind": value_kind}

    def is_copy(self, name: str, *, has_every_column: bool, is_text: bool) -> bool:
        """Whether a value that came back unchanged was only passed on, as in `{**row, "new": 1}`.

        Text is stored without loss, so it stays an output, and later rows may then change it.
        """
        return name in self.reserved or has_every_column and not is_text

    def column(self, name: Any, see: Any, value: Any, *, is_copy: bool) -> list[Any]:
        if not isinstance(name, str):
            raise MisuseError(f"its columns' names should be text, and one is {name!r:.60}")
        try:
            seen = see(value)
        except MisuseError as error:
            if not is_copy:
                raise MisuseError(f"its output {name} {error}") from None
            seen = "null"
        if self.annotated and not is_copy and seen in ("null", "zero", INTEGER):
            seen = self.annotated
        return [name, seen, is_copy]

    def row(self, results: list[Mapping[str, Any]], original: Json) -> str:
        """A name, what is seen in it and whether it is a copy, for each column of each result."""
        described = []
        for result in results:
            has_all = original.keys() <= result.keys()
            columns = []
            for name, value in result.items():
                is_copy = (
                    name in original
                    and self.is_copy(name, has_every_column=has_all, is_text=type(value) is str)
                    and is_same(value, original[name])
                )
                columns.append(self.column(name, seen_in, value, is_copy=is_copy))
            described.append(columns)
        return json.dumps(distinct(described))
