"""Sorts a stage's exceptions by whose fault they are, and describes them."""

import errno
import os
import socket
import traceback
from collections.abc import Container, Iterator

from .libraries import is_failed_write, may_be_file_fault
from .link import Json

OUTAGE_NAMES = "ENOSPC EDQUOT EROFS EIO EREMOTEIO ESTALE ENOTCONN EHOSTDOWN ENETDOWN EMFILE ENFILE"
OUTAGE_NUMBERS = {getattr(errno, name) for name in OUTAGE_NAMES.split() if hasattr(errno, name)}
# Libraries in C often pass on only the words. "Input/output error" is not among these, because
# FFmpeg also says that of a damaged file.
OUTAGE_WORDS = [
    "no space left on device",
    "disk quota exceeded",
    "database or disk is full",
    "stale file handle",
    "too many open files",
]
MEMORY_WORDS = [
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "failed to allocate memory",
    "can't start new thread",
    "bad_alloc",
    "alloc_failed",
]
MEMORY_TYPES = ["OutOfMemoryError", "ResourceExhaustedError"]
# Other names in brackets, such as `<stdin>` or a notebook's cell, are of the user's own code.
MACHINERY = ("<pipeline ", "<frozen ")


class MisuseError(Exception):
    """The class breaks a rule of ours, so its stack would say nothing."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The exception, and those that led to it or that it groups."""
    pending = [error]
    seen = set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            yield error
            linked = [error.__cause__ or error.__context__]
            if type(error).__name__.endswith("ExceptionGroup"):
                linked += getattr(error, "exceptions", [])
            pending += [it for it in linked if it is not None]


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message can't be printed)"


def says(error: BaseException, phrases: list[str]) -> bool:
    """Errors of the kinds that tend to quote a row are not taken at their word."""
    if isinstance(error, (MisuseError, ValueError, LookupError, AssertionError)):
        return False
    return any(phrase in message_of(error).lower() for phrase in phrases)


def number_of(error: BaseException) -> int | None:
    return error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None


def is_outage(error: BaseException) -> bool:
    return any(
        number_of(it) in OUTAGE_NUMBERS
        or says(it, OUTAGE_WORDS)
        or is_failed_write(it, message_of(it), OUTAGE_NUMBERS)
        for it in causes(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(it, MemoryError)
        or type(it).__name__ in MEMORY_TYPES
        or number_of(it) == errno.ENOMEM
        or says(it, MEMORY_WORDS)
        for it in causes(error)
    )


def unreachable(error: BaseException) -> str | None:
    """What it could not get at, if that may as well be away for every row as wrong for one."""
    for cause in causes(error):
        is_network = isinstance(cause, (ConnectionError, TimeoutError, socket.gaierror))
        if is_network or number_of(cause) in (errno.ENETUNREACH, errno.EHOSTUNREACH):
            return "server"
        if isinstance(cause, (FileNotFoundError, PermissionError)) or may_be_file_fault(cause):
            return "file"
    return None


def may_be_blameless(error: BaseException) -> bool:
    return is_outage(error) or is_out_of_memory(error) or unreachable(error) is not None


def locations(error: BaseException) -> list[tuple[str, int]]:
    """The files and lines that it passed through, without ours and the import machinery's."""
    steps = traceback.walk_tb(error.__traceback__)
    found = [(frame.f_code.co_filename, line) for frame, line in steps]
    return [(file, line) for file, line in found if not file.startswith(MACHINERY)]


def describe(error: BaseException, own_files: Container[str]) -> str:
    """One line, which ends with the innermost place in the user's own code."""
    if isinstance(error, MisuseError):
        return str(error)
    every = locations(error)
    own = [place for place in every if os.path.abspath(place[0]) in own_files]
    text = ": ".join(filter(None, [type(error).__name__, message_of(error)]))
    if not every:
        return text
    file, line = (own or every)[-1]
    return f"{text} ({os.path.basename(file)}:{line})"


def traceback_of(error: BaseException) -> Json | None:
    """None if it would show no line of the user's."""
    if isinstance(error, MisuseError) or not (locations(error) or isinstance(error, SyntaxError)):
        return None
    parts = traceback.format_exception(error)
    text = "".join(part for part in parts if not part.startswith(MACHINERY, len('  File "')))
    lines = [f"{os.path.basename(file)}:{line}" for file, line in locations(error)]
    return {"origin": " ".join([type(error).__name__, *dict.fromkeys(lines)]), "text": text}
