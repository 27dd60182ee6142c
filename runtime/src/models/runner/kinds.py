"""Reads the types that a stage declares, as the kinds of stage/src/kind.rs."""

import datetime
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

from .faults import MisuseError

# A kind is a name, or a dict from one name to its parameters.
Kind = str | dict[str, Any]

PYTHON_KINDS: dict[Any, Kind] = {
    str: "text",
    int: "integer",
    float: "float",
    bool: "boolean",
    bytes: "bytes",
    list: "floats",
    datetime.datetime: {"timestamp": ["us", None]},
    datetime.date: "date",
    datetime.time: "time",
    datetime.timedelta: {"duration": "us"},
}
LIST_KINDS = {int: "integers", float: "doubles", str: "texts"}
NARROW_NUMBERS = "int8 int16 int32 uint8 uint16 uint32 uint64 float16 float32"
# These are the types without parameters, by their names in PyArrow and in NumPy.
NAMED_KINDS = {
    **{name: name for name in NARROW_NUMBERS.split()},
    **dict.fromkeys(["string", "large_string", "string_view"], "text"),
    **dict.fromkeys(["binary", "large_binary", "binary_view"], "bytes"),
    **dict.fromkeys(["double", "float64"], "float"),
    "int64": "integer",
    "bool": "boolean",
    "float": "float32",
    "halffloat": "float16",
    "ndarray": "floats",
}
MOST_DECIMAL_DIGITS = 38
TYPE_NAMES = (
    "str, int, float, bool, bytes, list, datetime's four types, lists such as list[int], "
    "dicts of types, and PyArrow's numbers, times, decimals, lists and structs"
)


def is_typed_dict(declared: Any) -> bool:
    """`typing.is_typeddict` does not know those from typing_extensions."""
    return isinstance(declared, type) and hasattr(declared, "__required_keys__")


def members_of(declared: Any) -> dict[str, Any] | None:
    """The names and types in a dict of types, a TypedDict or a PyArrow schema."""
    if isinstance(declared, Mapping):
        return {str(name): member for name, member in declared.items()}
    if is_typed_dict(declared):
        return typing.get_type_hints(declared)
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(declared, (arrow.Schema, arrow.StructType)):
        return {field.name: field.type for field in declared}
    return None


def kind_of(declared: Any) -> Kind:
    origin = typing.get_origin(declared)
    arguments = typing.get_args(declared)
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (types.NoneType,):
        return kind_of(arguments[0])
    if origin is list and len(arguments) == 1:
        is_usual = isinstance(arguments[0], type) and arguments[0] in LIST_KINDS
        return LIST_KINDS[arguments[0]] if is_usual else {"list": kind_of(arguments[0])}
    if members := members_of(declared):
        return {"struct": [[name, kind_of(member)] for name, member in members.items()]}
    kind = None
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(declared, arrow.DataType):
        kind = arrow_kind(declared, arrow.types)
    elif isinstance(declared, type) and origin is None:
        is_numpy = declared.__module__ == "numpy"
        kind = NAMED_KINDS.get(declared.__name__) if is_numpy else PYTHON_KINDS.get(declared)
    if kind is None:
        raise MisuseError(f"{declared!r:.60} is no type for a column; the types are {TYPE_NAMES}")
    return kind


def arrow_kind(declared: Any, tests: Any) -> Kind | None:
    """`tests` is `pyarrow.types`. A type that Parquet lacks becomes one that holds its values."""
    if tests.is_list(declared) or tests.is_large_list(declared):
        return {"list": kind_of(declared.value_type)}
    if tests.is_fixed_size_list(declared) and declared.list_size > 0:
        return {"fixed_list": [kind_of(declared.value_type), declared.list_size]}
    if tests.is_dictionary(declared):
        return kind_of(declared.value_type)
    if tests.is_timestamp(declared):
        return {"timestamp": ["ms" if declared.unit == "s" else declared.unit, declared.tz]}
    if tests.is_duration(declared):
        return {"duration": declared.unit}
    if tests.is_date(declared):
        return "date"
    if tests.is_time(declared):
        return "time"
    if tests.is_decimal(declared):
        is_held = 0 <= declared.scale <= declared.precision <= MOST_DECIMAL_DIGITS
        return {"decimal": [declared.precision, declared.scale]} if is_held else None
    return NAMED_KINDS.get(str(declared))


def name_of(kind: Kind) -> str:
    """What a message calls it."""
    match kind:
        case {"list": item}:
            return f"a list of {name_of(item)}"
        case {"fixed_list": [item, size]}:
            return f"a list of {size} {name_of(item)}"
        case {"struct": list(members)}:
            return "{" + ", ".join(f"{name}: {name_of(member)}" for name, member in members) + "}"
        case {"timestamp": [_, zone]}:
            return "a datetime with a time zone" if zone else "a datetime"
        case {"duration": _}:
            return "a timedelta"
        case {"decimal": [precision, scale]}:
            return f"a Decimal of {precision} digits, {scale} of them after the point"
    return str(kind)
