"""Voice activity in one clip."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Literal

from . import _native
from ._clips import heard

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ._clips import Audio, Outcome


def vad(
    audio: Audio,
    *,
    offset: float = 0.0,
    duration: float | None = None,
    channel: int | Literal["mean"] = "mean",
    **settings: float | None,
) -> list[dict[str, float]]:
    """A clip's utterances, each with its `offset` in the file and its `duration`, in seconds.

    `audio` is a path, an s3:// URL, a file's bytes, or a pair of samples and their rate.
    `settings` are those of the step `vad`, such as `min_seconds=3` and `max_seconds=30`.
    """
    _, places = listen(audio, offset, duration, channel, settings)
    return [{"offset": start, "duration": length} for start, length in places]


def speech_probabilities(
    audio: Audio,
    *,
    offset: float = 0.0,
    duration: float | None = None,
    channel: int | Literal["mean"] = "mean",
) -> NDArray[np.float32]:
    """The probability of speech in each 32 ms of a clip, which is given as for `vad`."""
    import numpy as np

    probabilities, _ = listen(audio, offset, duration, channel, {})
    return np.asarray(probabilities)


def listen(
    audio: Audio,
    offset: float,
    duration: float | None,
    channel: int | str,
    settings: dict[str, float | None],
) -> tuple[_native.Array, list[tuple[float, float]]]:
    given = {name: float(value) for name, value in settings.items() if value is not None}
    if channel != "mean":
        given["channel"] = int(channel)
    detector = _native.Vad(json.dumps(given, allow_nan=False))

    def listen(clip: str | bytes) -> Outcome[list[tuple[float, float]]]:
        return detector.listen(clip, offset, duration)

    return heard(audio, of_path=listen, of_file=listen)
