"""Reads what a stage says of itself, in its attributes and in the annotation of what it returns."""

import collections.abc
import contextlib
import importlib
import inspect
import operator
import types
import typing
from typing import Any

from .awaiting import is_async
from .faults import MisuseError
from .kinds import TYPE_NAMES, kind_of, members_of
from .link import Json

MELS = ["kaldi", "lhotse", "ludwig", "whisper", "librosa"]
FEATURE_DIMS = {"waveform": 1, "mfcc": 13} | dict.fromkeys(MELS, 80)
DEFAULT_BATCH_SIZE = 16
DEFAULT_CONCURRENCY = 32
VOICE_SECONDS = 30
# The engine adds these to the outputs of a stage that makes frames.
FRAME_COLUMNS = ["output_width", "output_height", "output_frames", "output_fps"]
SPAN_COLUMNS = ["offset", "duration"]


def whole(stage: Any, name: str, default: int) -> int:
    value = getattr(stage, name, default)
    if not hasattr(value, "__index__") or not 0 < value < 1 << 31:
        raise MisuseError(f"`{name}` must be a whole number above 0, not {value!r}")
    return operator.index(value)


def is_function(stage: Any) -> bool:
    return inspect.isfunction(inspect.unwrap(stage))


def return_annotation(function: Any) -> Any:
    """The parameters' annotations are left unread, since they may name what is never imported."""
    function = inspect.unwrap(function)
    written = getattr(function, "__annotations__", {}).get("return")
    if written is None:
        return None
    alone = types.SimpleNamespace(__annotations__={"return": written})
    return typing.get_type_hints(alone, function.__globals__)["return"]


def item_of(annotation: Any) -> Any:
    """The type of the items of a list or a generator, or None for anything else."""
    origin = typing.get_origin(annotation)
    series = (collections.abc.Iterable, collections.abc.AsyncIterable)
    if isinstance(origin, type) and issubclass(origin, series) and origin not in (dict, tuple):
        return next(iter(typing.get_args(annotation)), None)
    return None


def declared_outputs(stage: Any, returned: Any) -> tuple[dict[str, Any] | None, bool]:
    """Its columns' types if it declares them, and whether it makes rows."""
    yields_parts = is_function(stage) and (
        inspect.isgeneratorfunction(stage) or inspect.isasyncgenfunction(stage)
    )
    makes_rows = bool(getattr(stage, "makes_rows", yields_parts))
    if (outputs := getattr(stage, "outputs", None)) is not None:
        members = members_of(outputs)
        if members is None:
            raise undeclared()
        return members, makes_rows
    try:
        result = returned or return_annotation(stage if is_function(stage) else stage.__call__)
    except NameError:
        return None, makes_rows
    if not is_function(stage):
        result = item_of(result)
    gives_parts = yields_parts or members_of(item_of(result)) is not None
    makes_rows = bool(getattr(stage, "makes_rows", gives_parts))
    if makes_rows:
        result = item_of(result)
    if (members := members_of(result)) is not None:
        return members, makes_rows
    is_vague = result in (None, Any) or (typing.get_origin(result) or result) is dict
    return {stage.__name__: result} if is_function(stage) and not is_vague else None, makes_rows


def annotated_settings(returned: Any, *, makes_rows: bool) -> Json:
    """What a flow's function says by its return annotation: its outputs, or their one type.

    An annotation that no column can have, such as `Any`, leaves the types to a trial.
    """
    result = item_of(returned) if makes_rows else returned
    with contextlib.suppress(MisuseError):
        if members := members_of(result):
            # A row's own id may be handed back, and is no output.
            outputs = {name: member for name, member in members.items() if name != "id"}
            kind_of(outputs)
            return {"outputs": outputs}
        if typing.get_origin(result) is dict and typing.get_args(result)[1] is not list:
            return {"value_kind": kind_of(typing.get_args(result)[1])}
    return {}


def undeclared() -> MisuseError:
    return MisuseError(
        'it must name its columns, as in outputs = {"label": str}, or be annotated to return a '
        f"TypedDict; the types are {TYPE_NAMES}"
    )


def describe_outputs(stage: Any, returned: Any) -> Json:
    outputs, makes_rows = declared_outputs(stage, returned)
    has_rate = getattr(stage, "output_rate", None) is not None
    makes_frames = bool(getattr(stage, "makes_frames", False))
    if makes_rows and (has_rate or makes_frames):
        raise MisuseError(
            "a stage that makes rows can't make audio or frames too; "
            "have it make the rows, and a later stage make each row's audio or frames"
        )
    if has_rate or makes_frames:
        # What it is annotated to return may be the audio or the frames themselves.
        outputs = members_of(getattr(stage, "outputs", None) or {})
    if outputs is None and not makes_rows:
        raise undeclared()
    outputs = outputs or {}
    # A character's offset in a document, say, must not be taken for seconds.
    is_span = makes_rows and all(name in outputs for name in SPAN_COLUMNS)
    ours = [*FRAME_COLUMNS * makes_frames, *SPAN_COLUMNS * is_span]
    kinds = []
    for name, declared in outputs.items():
        try:
            kinds += [] if name in ours else [[name, kind_of(declared)]]
        except MisuseError as error:
            raise MisuseError(f"its output {name}: {error}") from None
    return {
        "outputs": kinds,
        "makes_audio": whole(stage, "output_rate", 0) if has_rate else None,
        "makes_frames": makes_frames,
        "makes_rows": makes_rows,
    }


def describe_audio(stage: Any, takes: str) -> Json:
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
    return audio


def describe_stage(stage: Any, spec: Json, returned: Any = None) -> Json:
    """The part of its info that a function, or an object of the user's class, decides.

    `returned` is its return annotation, if the process that sent it has read that already.
    """
    info = describe_outputs(stage, returned)
    shape = getattr(stage, "shape_columns", [])
    if not isinstance(shape, (list, tuple)) or not all(isinstance(name, str) for name in shape):
        raise MisuseError(f"`shape_columns` must be a list of names, not {shape!r:.60}")
    takes = getattr(stage, "takes", "text" if info["makes_frames"] else "waveform")
    if takes not in [None, "text", "voice", *FEATURE_DIMS]:
        raise MisuseError(f"`takes` must be None, text, voice or one of {', '.join(FEATURE_DIMS)}")
    # Each call of an async stage has a stream to itself, and no row need wait for a batch to fill.
    overlaps = is_async(stage if is_function(stage) else stage.__call__)
    batch_size = 1 if overlaps else DEFAULT_BATCH_SIZE
    streams = whole(stage, "concurrency", DEFAULT_CONCURRENCY) if overlaps else 1
    digest = getattr(stage, "weights_digest", None)
    return info | {
        "takes_audio": None if takes in (None, "text") else describe_audio(stage, takes),
        "takes_only_columns": takes is None,
        "shape_columns": list(shape),
        "device": spec["device"],
        "batch_size": spec["batch_size"] or whole(stage, "batch_size", batch_size),
        "streams": spec["streams"] or streams,
        "is_continuous": False,
        "can_make_features": False,
        "revision": None if digest is None else str(digest),
        "warnings": [],
    }
