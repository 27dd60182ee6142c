"""Recognises a disk's faults in the exceptions of libraries that leave out the system's error."""

import os
import re
import sys
import traceback
from collections.abc import Container
from types import FrameType
from typing import Any

# libsndfile's code for any system call that fails, on a full disk or a missing file alike.
SF_ERR_SYSTEM = 2
TORCH_WRITE = re.compile(r"file write failed|unexpected pos \d+ vs \d+|iostream error")
NUMPY_WRITE = re.compile(r"\d+ requested and \d+ written|Not enough free space to write")


def frames_in(error: BaseException, package: str) -> list[FrameType]:
    """The frames of that package that the exception passed through, with the innermost last."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [it for it in frames if str(it.f_globals.get("__name__")).split(".")[0] == package]


def sound_file_being_written(error: BaseException) -> Any:
    """The `SoundFile` that libsndfile failed to write, if any. soundfile asserts a whole write."""
    if type(error).__name__ not in ("LibsndfileError", "AssertionError"):
        return None
    owners = (frame.f_locals.get("self") for frame in frames_in(error, "soundfile"))
    return next((it for it in owners if getattr(it, "mode", "r") not in ("r", "rb")), None)


def is_sound_system_error(error: BaseException) -> bool:
    is_libsndfile = type(error).__name__ == "LibsndfileError"
    return is_libsndfile and getattr(error, "code", None) == SF_ERR_SYSTEM


def is_on_full_disk(path: Any) -> bool:
    try:
        disk = os.statvfs(os.path.dirname(os.path.abspath(path)))
    except (OSError, TypeError, ValueError):
        return False
    return disk.f_blocks > 0 and disk.f_bavail == 0


def is_failed_write(error: BaseException, message: str, outage_numbers: Container[int]) -> bool:
    """Whether it is certain that a disk would not take what was written."""
    if isinstance(error, OSError):
        return NUMPY_WRITE.match(message) is not None
    if isinstance(error, RuntimeError) and frames_in(error, "torch"):
        return TORCH_WRITE.search(message) is not None
    file = sound_file_being_written(error)
    if file is None:
        return False
    # soundfile calls libsndfile through cffi, which keeps each thread's latest errno.
    number = getattr(getattr(sys.modules.get("soundfile"), "_ffi", None), "errno", 0)
    return is_sound_system_error(error) and number in outage_numbers or is_on_full_disk(file.name)


def may_be_file_fault(error: BaseException) -> bool:
    """Whether only other rows can tell if the row is at fault, or the place where its file is."""
    return is_sound_system_error(error) or sound_file_being_written(error) is not None
