"""Turns one of a stage's results into a chunk of the protocol."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .faults import MisuseError
from .link import Json
from .packing import Packer

DEFAULT_FPS = 16
LARGEST_F32 = 3.4028234e38
# Pixels this far outside 0 to 1 are clipped. Any further, they are on another scale.
OVERSHOOT = 0.25


class Chunk(NamedTuple):
    fields: Json
    audio: bytes = b""
    pixels: bytes | memoryview | None = None
    data: bytes = b""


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


class ChunkMaker:
    def __init__(self, info: Json) -> None:
        self.makes_audio = bool(info["makes_audio"])
        self.makes_frames = info["makes_frames"]
        self.makes_rows = info["makes_rows"]
        self.names = [name for name, _ in info["outputs"]]
        self.names += ["audio"] * self.makes_audio + ["frames"] * self.makes_frames
        self.packer = Packer(info["outputs"], self.makes_rows)

    def named(self, result: Any) -> Mapping[str, Any]:
        """A stage with one output may give just its value."""
        if isinstance(result, Mapping):
            return result
        if result is None:
            raise MisuseError("its result is None; for a row with null outputs, return {}")
        if len(self.names) != 1:
            raise MisuseError(f"each result should be a dict, not {result!r:.60}")
        return {self.names[0]: result}

    def chunk_of(self, result: Any) -> Chunk:
        if self.makes_rows:
            return self.chunk_of_parts(result)
        rest = dict(self.named(result))
        audio = rest.pop("audio", None) if self.makes_audio else None
        frames = pixels = None
        if self.makes_frames:
            made = rest.pop("frames", None)
            fps = rest.get("fps") if "fps" in self.names else rest.pop("fps", None)
            if made is not None:
                frames, pixels = pictures(made, fps)
        warning = rest.pop("warning", None)
        fields = {
            "is_last": bool(rest.pop("is_last", False)),
            "warning": str(warning) if warning else None,
            "frames": frames,
        }
        data = self.packer.pack([rest]) if rest else b""
        return Chunk(fields, b"" if audio is None else samples(audio), pixels, data)

    def chunk_of_parts(self, parts: Any) -> Chunk:
        if not isinstance(parts, (list, tuple, Iterator)):
            raise MisuseError(f"it makes rows, so each row needs a list, not {parts!r:.60}")
        results = [self.named(part) for part in parts]
        if any("audio" in result for result in results):
            raise MisuseError("a part can't have its own audio; give its offset and duration")
        return Chunk({"is_last": False}, data=self.packer.pack(results))
