"""Runs a user's class as a model stage. The messages are those of stage/src/protocol.rs."""

from __future__ import annotations

import sys

# `python -c` puts the working folder first, where a user's json.py would hide the real one.
if sys.path and sys.path[0] == "":
    del sys.path[0]

import atexit
import contextlib
import gc
import importlib
import importlib.util
import inspect
import io
import itertools
import json
import operator
import os
import queue
import signal
import socket
import struct
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

Json = dict[str, Any]
Row = tuple[int, Json]

KINDS = {str: "text", int: "integer", float: "float", bool: "boolean", list: "floats"}
MELS = ["kaldi", "lhotse", "ludwig", "whisper", "librosa"]
FEATURE_DIMS = {"waveform": 1, "mfcc": 13} | dict.fromkeys(MELS, 80)
DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
DEFAULT_BATCH_SIZE = 16
VOICE_SECONDS = 30
DEFAULT_FPS = 16
# Pixels this far outside 0 to 1 are clipped. Any further, they are on another scale.
OVERSHOOT = 0.25
EXIT_SECONDS = 5
LARGEST_F32 = 3.4028234e38


class MisuseError(Exception):
    """The class breaks a rule of ours, so its stack would say nothing."""


class Link:
    """The socket to the engine. It is taken off standard input, where user code could read it."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.reader = self.socket.makefile("rb")
        self.sending = threading.Lock()

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        if self.reader.readinto(data) != size:
            raise ConnectionError
        return data

    def receive(self) -> tuple[Json, list[bytearray]]:
        json_bytes, count = struct.unpack("<2I", self.read(8))
        lengths = struct.unpack(f"<{count}I", self.read(4 * count))
        return json.loads(self.read(json_bytes)), [self.read(4 * length) for length in lengths]

    def send(self, message: Json, arrays: Iterable[bytes] = (), pixels: Iterable[Any] = ()) -> None:
        text, arrays = json.dumps(message, ensure_ascii=False).encode(errors="replace"), [*arrays]
        counts = [len(text), len(arrays), *(len(array) // 4 for array in arrays)]
        head = struct.pack(f"<{len(counts)}I", *counts) + text
        with self.sending, contextlib.suppress(OSError):
            for part in filter(None, [head, *arrays, *pixels]):
                self.socket.sendall(part)


def describe(error: BaseException) -> Json:
    frames = [it for it in traceback.extract_tb(error.__traceback__) if it.filename[:1] != "<"]
    place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    name = type(error).__name__
    is_memory = isinstance(error, MemoryError) or name == "OutOfMemoryError"
    return {
        "cause": str(error) if isinstance(error, MisuseError) else f"{name}: {error}{place}",
        "is_out_of_memory": is_memory
        or any(words in str(error) for words in ["out of memory", "can't allocate memory"]),
    }


def find_class(name: str) -> Any:
    where, _, class_name = name.removeprefix("python:").rpartition(":")
    if where.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(where)))
        # Under its own name where it can be, so that processes which it spawns can import it.
        stem = os.path.basename(where).removesuffix(".py")
        is_free = stem.isidentifier() and stem not in sys.stdlib_module_names
        spec = importlib.util.spec_from_file_location(stem if is_free else "__stage__", where)
        if spec is None or spec.loader is None or not os.path.isfile(where):
            raise MisuseError("there is no such file")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    elif not where or where.split(".")[0] in sys.stdlib_module_names:
        raise MisuseError("write it as python:MODULE:CLASS, with a module of your own")
    else:
        sys.path.insert(0, os.getcwd())
        module = importlib.import_module(where)
    found = getattr(module, class_name, None)
    if not inspect.isclass(found) or "__call__" not in dir(found):
        raise MisuseError(f"{where} has no class {class_name} with a __call__(self, rows) method")
    return found


def typed(text: str, parameter: inspect.Parameter | None) -> Any:
    """An option is a number or a flag if it reads as one, unless its parameter is for text."""
    if parameter and (
        isinstance(parameter.default, str) or parameter.annotation in (str, "str", "str | None")
    ):
        return text
    with contextlib.suppress(ValueError):
        value = json.loads(text.lower() if text in ("True", "False") else text)
        if isinstance(value, (bool, int, float)):
            return value
    return text


def build(spec: Json, threads: int) -> tuple[Any, Json]:
    """Returns the user's object, and its card."""
    stage_class = find_class(spec["name"])
    parameters = inspect.signature(stage_class).parameters
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    offers = {name: text for name, text in spec.get("offers", {}).items() if name in parameters}
    options = {
        name: typed(text, parameters.get(name))
        for name, text in (offers | spec["options"]).items()
        if takes_any or name in parameters
    }
    precision = spec["precision"] or ("f32" if spec["device"] == "cpu" else "f16")
    offered = {
        "device": spec["device"],
        "dtype": DTYPES[precision],
        "random_weights": spec["random_weights"],
        "threads": threads,
    }
    if spec["random_weights"] and "random_weights" not in parameters:
        raise MisuseError("--weights random needs a random_weights parameter in its __init__")
    stage = stage_class(**{name: offered[name] for name in offered if name in parameters} | options)

    outputs = getattr(stage, "outputs", None)
    rate = getattr(stage, "output_rate", None)
    makes_frames = bool(getattr(stage, "makes_frames", False))
    if outputs is None and (rate is not None or makes_frames):
        outputs = {}
    if not isinstance(outputs, Mapping) or not all(kind in KINDS for kind in outputs.values()):
        raise MisuseError(
            'it must name its columns, as in outputs = {"label": str}; '
            "the types are str, int, float, bool and list"
        )
    shape = getattr(stage, "shape_columns", [])
    if not isinstance(shape, (list, tuple)) or not all(isinstance(name, str) for name in shape):
        raise MisuseError(f"`shape_columns` must be a list of names, not {shape!r:.60}")
    takes = getattr(stage, "takes", "text" if makes_frames else "waveform")
    if takes not in ["text", "voice", *FEATURE_DIMS]:
        raise MisuseError(f"`takes` must be text, voice or one of {', '.join(FEATURE_DIMS)}")
    audio = None
    if takes != "text":
        importlib.import_module("numpy")
        features = "waveform" if takes == "voice" else takes
        sample_rate = whole(stage, "sample_rate", 16_000)
        audio = {
            "features": features,
            "dim": whole(stage, "feature_dim", FEATURE_DIMS[features]),
            "sample_rate": sample_rate,
        }
        if takes == "voice":
            audio["voice_samples"] = whole(stage, "voice_samples", VOICE_SECONDS * sample_rate)
            audio["extra_voices"] = whole(stage, "max_voices", 1) - 1
    digest = getattr(stage, "weights_digest", None)
    return stage, {
        "takes_audio": audio,
        "outputs": [[str(name), KINDS[kind]] for name, kind in outputs.items()],
        "makes_audio": None if rate is None else whole(stage, "output_rate", 0),
        "makes_frames": makes_frames,
        "shape_columns": list(shape),
        "device": spec["device"],
        "precision": precision if "dtype" in parameters else None,
        "batch_size": spec["batch_size"] or whole(stage, "batch_size", DEFAULT_BATCH_SIZE),
        "streams": spec["streams"] or 1,
        "is_continuous": False,
        "can_make_features": False,
        "revision": None if digest is None else str(digest),
        "sources": sources(stage_class),
        "used_options": list(options),
        "warnings": [],
    }


def sources(stage_class: Any) -> list[str]:
    """The class's file, and those beside or below it that were imported and not installed."""
    own = getattr(sys.modules.get(stage_class.__module__), "__file__", None) or ""
    modules = [it for it in list(sys.modules.values()) if type(it) is type(sys)]
    files = [str(vars(module).get("__file__")) for module in modules]
    folder = os.path.dirname(own) + os.sep
    return [own, *(it for it in files if it.startswith(folder) and "-packages" not in it)]


def whole(stage: Any, name: str, default: int) -> int:
    value = getattr(stage, name, default)
    if not hasattr(value, "__index__") or not 0 < value < 1 << 31:
        raise MisuseError(f"`{name}` must be a whole number above 0, not {value!r}")
    return operator.index(value)


def checked(name: str, kind: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    numbers = value if kind == "floats" and isinstance(value, (list, tuple)) else [value]
    if kind in ("float", "floats"):
        largest = sys.float_info.max if kind == "float" else LARGEST_F32
        fits = (kind == "float" or numbers is value) and all(
            isinstance(number, (int, float)) and abs(number) <= largest for number in numbers
        )
        if fits:
            floats = [float(number) for number in numbers]
            return floats if kind == "floats" else {"digits": repr(floats[0])}
    elif KINDS.get(type(value)) == kind and (kind != "integer" or abs(value) < 1 << 63):
        return value
    if value is None:
        return None
    if kind == "text" and isinstance(value, str):
        return str(value)
    raise MisuseError(f"its output {name} should be {kind}, and is {value!r:.60}")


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


class Runner:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.batches: queue.Queue[list[tuple[Json, bytearray]]] = queue.Queue()
        self.is_free = threading.Event()
        self.is_free.set()
        self.unfinished: set[int] = set()
        # For each stream, its finished spells of work and the start of the present one.
        self.busy: dict[int, tuple[float, float | None]] = {}
        self.stage: Any = None
        self.card: Json = {}

    def listen(self) -> None:
        with contextlib.suppress(OSError):
            self.take_requests()
        # The engine has gone. An idle stage may tidy up, and then whatever it started ends with us.
        end = threading.Timer(EXIT_SECONDS, os.killpg, (os.getpid(), signal.SIGKILL))
        end.start()
        try:
            if self.card and not self.unfinished:
                atexit._run_exitfuncs()
                for file in [it for it in gc.get_objects() if issubclass(type(it), io.IOBase)]:
                    with contextlib.suppress(Exception):
                        file.flush()
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)

    def take_requests(self) -> NoReturn:
        while True:
            request, arrays = self.link.receive()
            if request["type"] == "batch":
                self.unfinished.update(row["key"] for row in request["rows"])
                self.batches.put(list(zip(request["rows"], arrays, strict=True)))
            elif request["type"] == "cancel":
                self.unfinished.difference_update(request["keys"])
            elif request["type"] == "hold":
                (self.is_free.clear if request["is_held"] else self.is_free.set)()
            elif request["type"] == "usage":
                self.link.send({"type": "usage", "usage": self.usage(request["resets_peaks"])})

    def cuda(self) -> Any:
        """PyTorch's, if the stage is using it."""
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return cuda if cuda and self.card["device"] != "cpu" and cuda.is_initialized() else None

    def usage(self, resets_peaks: bool) -> Json:
        now, cuda, peak = time.monotonic(), self.cuda(), None
        spells = [done + now - (since or now) for done, since in list(self.busy.values())]
        if cuda:
            peak = cuda.max_memory_allocated(self.card["device"])
            if resets_peaks:
                cuda.reset_peak_memory_stats(self.card["device"])
        return {"busy_s": sum(spells) / self.card["streams"], "peak_gpu_bytes": peak}

    def work(self, stream: int) -> NoReturn:
        if cuda := self.cuda():
            cuda.set_device(self.card["device"])
            if self.card["streams"] > 1:
                cuda.synchronize()
                cuda.set_stream(cuda.Stream())
        done = 0.0
        while True:
            batch = self.batches.get()
            self.is_free.wait()
            start = time.monotonic()
            self.busy[stream] = (done, start)
            rows = [self.row(*it) for it in batch if it[0]["key"] in self.unfinished]
            try:
                if rows:
                    self.call(rows)
            except BaseException as error:
                keys = [key for key, _ in rows if key in self.unfinished]
                self.unfinished.difference_update(keys)
                # CUDA's own errors spoil the process for good.
                is_fatal = "CUDA error" in str(error)
                reply = {"type": "fatal" if is_fatal else "failed", "keys": keys}
                self.link.send(reply | describe(error))
            done += time.monotonic() - start
            self.busy[stream] = (done, None)

    def row(self, sent: Json, audio: bytearray) -> Row:
        row = sent["columns"]
        if row.get("seed") in (None, ""):
            row["seed"] = sent["seed"]
        if wanted := self.card["takes_audio"]:
            values = sys.modules["numpy"].frombuffer(audio, "<f4")
            is_waveform = wanted["features"] == "waveform"
            row["audio"] = values if is_waveform else values.reshape(-1, wanted["dim"])
            row["sample_rate"] = wanted["sample_rate"]
            if wanted.get("extra_voices"):
                ends = [0, *itertools.accumulate(sent["voice_lengths"] or [len(values)])]
                row["voices"] = [values[a:b] for a, b in itertools.pairwise(ends) if b > a]
        return sent["key"], row

    def call(self, rows: list[Row]) -> None:
        keys = [key for key, _ in rows]
        results = self.stage([row for _, row in rows])
        if not isinstance(results, Iterator):
            if isinstance(results, (str, Mapping)) or not hasattr(results, "__len__"):
                raise MisuseError(f"it should return a list, not {results!r:.60}")
            if len(results) != len(keys):
                raise MisuseError(f"it returned {len(results)} results for {len(keys)} rows")
            self.emit([(key, result, True) for key, result in zip(keys, results, strict=True)])
            return
        whole_rows = 0
        for item in results:
            if is_chunk := isinstance(item, tuple):
                index, result = item
            else:
                index, result, whole_rows = whole_rows, item, whole_rows + 1
            if index not in range(len(keys)):
                raise MisuseError(f"it yielded for row {index!r} of a batch of {len(keys)}")
            self.emit([(keys[index], result, not is_chunk)])
            if self.unfinished.isdisjoint(keys):
                return
        if whole_rows:
            raise MisuseError(f"it yielded {whole_rows} results for {len(keys)} rows")
        self.emit([(key, {}, True) for key in keys])

    def emit(self, results: list[tuple[int, Any, bool]]) -> None:
        chunks, arrays, all_pixels = [], [], []
        for key, result, is_last in results:
            if key not in self.unfinished:
                continue
            try:
                chunk, audio, pixels = self.chunk(result)
            except Exception as error:
                chunk = {"error": describe(error)["cause"], "is_last": True}
                audio, pixels = b"", None
            chunks.append(chunk | {"key": key, "is_last": is_last or chunk["is_last"]})
            arrays.append(audio)
            all_pixels.append(pixels)
            if chunks[-1]["is_last"]:
                self.unfinished.discard(key)
        self.link.send({"type": "chunks", "chunks": chunks}, arrays, all_pixels)

    def chunk(self, result: Any) -> tuple[Json, bytes, memoryview | None]:
        if isinstance(result, Exception):
            raise result
        kinds, makes_audio = dict(self.card["outputs"]), bool(self.card["makes_audio"])
        makes_frames = self.card["makes_frames"]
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
        is_last, warning = bool(rest.pop("is_last", False)), rest.pop("warning", None)
        if unknown := [name for name in rest if name not in kinds]:
            raise MisuseError(f"it returned {unknown[0]!r}, which is not among its outputs")
        values = {name: checked(name, kinds[name], value) for name, value in rest.items()}
        chunk = {"values": values, "is_last": is_last, "warning": warning and str(warning) or None}
        return chunk | {"frames": frames}, b"" if audio is None else samples(audio), pixels


def main() -> None:
    runner = Runner(Link())
    load, _ = runner.link.receive()
    threading.Thread(target=runner.listen, daemon=True).start()
    threads = max(1, load["threads"] // (load["spec"]["streams"] or 1))
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    try:
        runner.stage, runner.card = build(load["spec"], threads)
    except BaseException as error:
        runner.link.send({"type": "fatal"} | describe(error))
        return
    for stream in range(1, runner.card["streams"]):
        threading.Thread(target=runner.work, args=(stream,), daemon=True).start()
    runner.link.send({"type": "ready", "card": runner.card})
    runner.work(0)


if __name__ == "__main__":
    main()
