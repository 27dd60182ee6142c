"""The types that an output may have. A value is stored exactly, or it fails its row."""

import sys
import typing
from typing import Any

from .faults import MisuseError

KINDS = {str: "text", int: "integer", float: "float", bool: "boolean", list: "floats"}
LIST_KINDS = {int: "integers", float: "doubles", str: "texts"}
ITEM_KINDS = {"floats": "float32", "doubles": "float", "integers": "integer", "texts": "text"}
TYPE_NAMES = "str, int, float, bool, list, list[int], list[float] and list[str]"
LARGEST_F32 = 3.4028234e38
# Up to these, every whole number is a 32-bit float, and a 64-bit float.
EXACT_F32 = 1 << 24
EXACT_F64 = 1 << 53


def kind_of(declared: Any) -> str | None:
    """The protocol's name for a type in `outputs`."""
    arguments = typing.get_args(declared)
    if typing.get_origin(declared) is list and len(arguments) == 1:
        return LIST_KINDS.get(arguments[0])
    return KINDS.get(declared) if isinstance(declared, type) else None


def plain(value: Any) -> Any:
    """NumPy's and PyTorch's arrays and scalars, as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def fits_bits(whole: int, bits: int) -> bool:
    """Whether a float with so many significant bits holds the number exactly."""
    return len(bin(abs(whole))[2:].rstrip("0")) <= bits


def item(name: str, kind: str, value: Any) -> Any:
    """One value in the form that is sent, or None if it is not of that kind."""
    if kind == "text":
        return value if isinstance(value, str) else None
    if kind == "boolean":
        return value if isinstance(value, bool) else None
    if kind == "integer":
        if not isinstance(value, int) or isinstance(value, bool):
            return None
        if not -(1 << 63) <= value < 1 << 63:
            raise MisuseError(f"its output {name} has an integer of over 64 bits; make it a str")
        return value
    largest = sys.float_info.max if kind == "float" else LARGEST_F32
    if not isinstance(value, (int, float)) or not abs(value) <= largest:
        return None
    if kind == "float":
        if isinstance(value, int) and not fits_bits(value, 53):
            raise MisuseError(
                f"its output {name} has {value}, which a float would round; "
                "declare it as int or list[int]"
            )
        return float(value)
    # A whole float may have been an integer until NumPy met it. Past 2^53 every float is whole.
    is_whole = isinstance(value, int) or value.is_integer() and abs(value) <= EXACT_F64
    if is_whole and not fits_bits(int(value), 24):
        raise MisuseError(
            f"its output {name} has {value}, which a list of 32-bit floats would round; "
            "declare it as list[int] or list[float]"
        )
    return float(value)


def checked(name: str, kind: str, value: Any) -> Any:
    """An output's value in the form that is sent."""
    value = plain(value)
    if value is None:
        return None
    if kind not in ITEM_KINDS:
        if (sent := item(name, kind, value)) is not None:
            return sent
    elif isinstance(value, (list, tuple)):
        # Embeddings are long, and nearly always need no closer look.
        if kind == "floats" and all(type(it) is float and abs(it) <= EXACT_F32 for it in value):
            return list(value)
        items = [item(name, ITEM_KINDS[kind], plain(it)) for it in value]
        if None not in items:
            return items
    raise MisuseError(f"its output {name} should be {kind}, and is {value!r:.60}")
