"""Keyword arguments as the command's flags."""

import os
from collections.abc import Iterable, Mapping

StrPath = str | os.PathLike[str]

# The other flags that take no value are given by their presence.
TAKE_TRUE_OR_FALSE = {"snip_edges"}


def text_of(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def words_of(flags: Mapping[str, object]) -> list[str]:
    """Each flag is one word, so that a value which looks like a flag stays a value."""
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool) and name not in TAKE_TRUE_OR_FALSE:
            words += [flag] * value
        elif isinstance(value, Mapping):
            words += [f"{flag}={key}={text_of(item)}" for key, item in value.items()]
        elif isinstance(value, Iterable) and not isinstance(value, str | os.PathLike):
            words += [f"{flag}={text_of(item)}" for item in value]
        elif value is not None:
            words.append(f"{flag}={text_of(value)}")
    return words
