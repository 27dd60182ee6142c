"""One clip at a time."""

from __future__ import annotations

import functools
import os
import struct
from typing import TYPE_CHECKING, Literal, TypeVar

from . import _native
from ._errors import RowError, warn
from ._keywords import StrPath, json_of

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Audio = StrPath | bytes | bytearray | memoryview | tuple[ArrayLike, int]
    Detail = TypeVar("Detail")
    # A clip's values, what else was found and any warning; or else why it failed.
    Outcome = tuple[tuple[_native.Array, Detail, str | None] | None, str | None]

WAV_FLOAT = 3
# The size that a WAV file states if it runs to its end.
UNKNOWN_SIZE = 0xFFFFFFFF


def load(
    audio: Audio,
    *,
    sample_rate: int | Literal["native"] = 16000,
    channel: int | Literal["mean"] = "mean",
    offset: float = 0.0,
    duration: float | None = None,
) -> tuple[NDArray[np.float32], int]:
    """Decodes a path, an s3:// URL or a file's bytes to one channel. Returns samples and rate."""
    flags: dict[str, object] = {
        "features": "waveform",
        "sample_rate": sample_rate,
        "channel": channel,
    }
    samples, rate = extract(audio, offset, duration, flags)
    return samples[:, 0], rate


def fbank(
    audio: Audio,
    features: str = "kaldi",
    *,
    offset: float = 0.0,
    duration: float | None = None,
    **flags: object,
) -> NDArray[np.float32]:
    """A clip's features, as frames × dim. `audio` may also be a pair of samples and their rate.

    `flags` are those of the features, such as `feature_dim=40` or `sample_rate="native"`.
    """
    return extract(audio, offset, duration, {"features": features, **flags})[0]


@functools.lru_cache(maxsize=64)
def extractor_for(keywords: str) -> _native.Extractor:
    return _native.Extractor(keywords)


def extract(
    audio: Audio, offset: float, duration: float | None, flags: dict[str, object]
) -> tuple[NDArray[np.float32], int]:
    import numpy as np

    extractor = extractor_for(json_of(flags))
    values, rate = heard(
        audio,
        of_path=lambda path: extractor.of_path(path, offset, duration),
        of_file=lambda file: extractor.of_bytes(file, offset, duration),
    )
    return np.asarray(values), rate


def heard(
    audio: Audio,
    *,
    of_path: Callable[[str], Outcome[Detail]],
    of_file: Callable[[bytes], Outcome[Detail]],
) -> tuple[_native.Array, Detail]:
    """Gives one clip to the engine, and names it in any error or warning."""
    if isinstance(audio, str | os.PathLike):
        name = os.fspath(audio)
        found, cause = of_path(name)
    else:
        name = "the audio in memory"
        found, cause = of_file(file_of(audio))
    if found is None:
        raise RowError(f"{name}: {cause}")
    values, detail, warning = found
    if warning:
        warn(f"{name}: {warning}")
    return values, detail


def file_of(audio: object) -> bytes:
    import numpy as np

    if isinstance(audio, bytes | bytearray | memoryview):
        return bytes(audio)
    if not (isinstance(audio, tuple) and len(audio) == 2):
        kind = type(audio).__name__
        raise TypeError(f"audio must be a path, a file's bytes or (samples, rate), not {kind}")
    samples, rate = np.asarray(audio[0]), audio[1]
    if samples.ndim != 1 or samples.dtype.kind != "f":
        found = f"{samples.dtype} of shape {samples.shape}"
        raise ValueError(f"samples must be one channel of floats from -1 to 1, not {found}")
    if not (isinstance(rate, int | np.integer) and 0 < rate < UNKNOWN_SIZE // 4):
        raise ValueError(f"the rate must be a whole number of Hz, not {rate!r}")
    size = min(4 * samples.size, UNKNOWN_SIZE)
    riff = struct.pack("<4sI4s", b"RIFF", min(36 + size, UNKNOWN_SIZE), b"WAVE")
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, WAV_FLOAT, 1, rate, 4 * int(rate), 4, 32)
    return riff + form + struct.pack("<4sI", b"data", size) + samples.astype("<f4").tobytes()
