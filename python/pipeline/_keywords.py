"""Keyword arguments as JSON, from which the engine reads its settings."""

import json
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, cast

StrPath = str | os.PathLike[str]


def text_of(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def plain(value: object, key: object = None) -> object:
    """Anything that JSON lacks is text, as is a float, so that NumPy's keep their short digits."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Mapping):
        if key == "option":
            return {str(name): text_of(item) for name, item in value.items()}
        if "use" in value and key != "set":
            return {str(name): with_floats(item) for name, item in value.items()}
        return {str(name): plain(item, name) for name, item in value.items()}
    if isinstance(value, Iterable):
        return [plain(item) for item in value]
    return text_of(value)


def with_floats(value: object) -> object:
    """A built-in step's settings are typed, so its numbers must stay numbers."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(str(value))
    if isinstance(value, list | tuple):
        return [with_floats(item) for item in value]
    return plain(value)


def frozen(keywords: Mapping[str, object]) -> dict[str, Any]:
    """A copy that shares no list or dict with the caller's, and that can be pickled."""
    return cast("dict[str, Any]", plain(keywords))


def json_of(keywords: Mapping[str, object]) -> str:
    return json.dumps(plain(keywords))


def whole(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)
