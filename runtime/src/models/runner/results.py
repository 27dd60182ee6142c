"""Turns one of a stage's results into a chunk of the protocol."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from .faults import MisuseError
from .link import Json
from .values import LARGEST_F32, checked

DEFAULT_FPS = 16
# Pixels this far outside 0 to 1 are clipped. Any further, they are on another scale.
OVERSHOOT = 0.25


class Chunk(NamedTuple):
    fields: Json
    audio: bytes = b""
    pixels: bytes | memoryview | None = None


def samples(audio: Any) -> bytes:
    numpy = importlib.import_module("numpy")
    array = numpy.asarray(audio.detach().float().cpu() if hasattr(audio, "detach") else audio)
    if array.dtype == numpy.int16:
        array = array / 32768
    if array.squeeze().ndim > 1 or array.dtype.kind != "f":
        raise MisuseError(f"its audio should be mono floats, and is {array.dtype}{array.shape}")
    return bytes(array.astype("<f4", copy=False).tobytes())


def pictures(frames: Any, fps: Any) -> tuple[Json, memoryview]:
    """Returns what describes them, and their pixels."""
    numpy = importlib.import_module("numpy")
    if hasattr(frames, "detach"):
        frames = (frames.float() if frames.is_floating_point() else frames).detach().cpu()
    array = numpy.asarray(frames)
    is_bytes, is_shaped = array.dtype == numpy.uint8, array.ndim in (3, 4) and array.shape[-1] == 3
    if not (is_shaped and array.size and (is_bytes or array.dtype.kind == "f")):
        raise MisuseError(
            "its frames should be uint8 or floats, shaped [frames, height, width, 3] or "
            f"[height, width, 3], and are {array.dtype}{array.shape}"
        )
    if not is_bytes:
        low, high = array.min(), array.max()
        if not -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
            raise MisuseError(f"its frames' floats should be from 0 to 1, not {low} to {high}")
        array = (array.astype("f4", copy=False).clip(0, 1) * 255 + 0.5).astype(numpy.uint8)
    fps = float(DEFAULT_FPS if fps in (None, "") else fps)
    if not 0 < fps < LARGEST_F32:
        raise MisuseError(f"its fps should be a number above 0, and is {fps}")
    count, height, width, _ = (1, *array.shape)[-4:]
    pixels = numpy.ascontiguousarray(array).reshape(-1).data
    return {"count": count, "width": width, "height": height, "fps": fps}, pixels


def chunk_of(result: Any, info: Json) -> Chunk:
    kinds = dict(info["outputs"])
    makes_audio = bool(info["makes_audio"])
    makes_frames = info["makes_frames"]
    if result is None:
        raise MisuseError("its result is None; for a row with null outputs, return {}")
    if not isinstance(result, Mapping):
        names = [*kinds, *["audio"] * makes_audio, *["frames"] * makes_frames]
        if len(names) != 1:
            raise MisuseError(f"each result should be a dict, not {result!r:.60}")
        result = {names[0]: result}
    rest = dict(result)
    audio = rest.pop("audio", None) if makes_audio else None
    frames, pixels = None, None
    if makes_frames:
        made = rest.pop("frames", None)
        fps = rest.get("fps") if "fps" in kinds else rest.pop("fps", None)
        if made is not None:
            frames, pixels = pictures(made, fps)
    is_last = bool(rest.pop("is_last", False))
    warning = rest.pop("warning", None)
    if unknown := [name for name in rest if name not in kinds]:
        raise MisuseError(f"it returned {unknown[0]!r}, which is not among its outputs")
    fields = {
        "values": {name: checked(name, kinds[name], value) for name, value in rest.items()},
        "is_last": is_last,
        "warning": str(warning) if warning else None,
        "frames": frames,
    }
    return Chunk(fields, b"" if audio is None else samples(audio), pixels)
