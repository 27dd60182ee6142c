"""Imports and builds the user's class, and reads what it says of itself."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import operator
import os
import sys
from collections.abc import Mapping
from typing import Any

from .faults import MisuseError
from .imports import locate
from .link import Json
from .own_code import OwnCode
from .values import TYPE_NAMES, kind_of

MELS = ["kaldi", "lhotse", "ludwig", "whisper", "librosa"]
FEATURE_DIMS = {"waveform": 1, "mfcc": 13} | dict.fromkeys(MELS, 80)
DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
DEFAULT_BATCH_SIZE = 16
VOICE_SECONDS = 30


def find_class(name: str, code: OwnCode) -> Any:
    where, _, class_name = name.removeprefix("python:").rpartition(":")
    if where.endswith(".py"):
        code.import_from(os.path.dirname(os.path.abspath(where)))
        # Under its own name where it can be, so that processes which it spawns can import it.
        stem = os.path.basename(where).removesuffix(".py")
        is_free = stem.isidentifier() and stem not in sys.stdlib_module_names
        spec = importlib.util.spec_from_file_location(stem if is_free else "__stage__", where)
        if spec is None or spec.loader is None or not os.path.isfile(where):
            raise MisuseError("there is no such file")
        code.add_stage(os.path.abspath(where), spec.name)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    elif not where or where.split(".")[0] in sys.stdlib_module_names:
        raise MisuseError("write it as python:MODULE:CLASS, with a module of your own")
    else:
        code.import_from(os.getcwd())
        for module_name, path in locate(where):
            code.add_stage(path, module_name)
        module = importlib.import_module(where)
    found = getattr(module, class_name, None)
    if not inspect.isclass(found) or "__call__" not in dir(found):
        raise MisuseError(f"{where} has no class {class_name} with a __call__(self, rows) method")
    # The class may have been imported from another package.
    home = getattr(sys.modules.get(found.__module__), "__file__", None)
    if home and os.path.isfile(home):
        code.add_stage(os.path.abspath(home), found.__module__)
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


def build(spec: Json, threads: int, code: OwnCode) -> tuple[Any, Json]:
    """Returns the user's object, and its info."""
    stage_class = find_class(spec["name"], code)
    parameters = inspect.signature(stage_class).parameters
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    default_options = {
        name: text for name, text in spec.get("default_options", {}).items() if name in parameters
    }
    options = {
        name: typed(text, parameters.get(name))
        for name, text in (default_options | spec["options"]).items()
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
    if not isinstance(outputs, Mapping) or not all(map(kind_of, outputs.values())):
        raise MisuseError(
            'it must name its columns, as in outputs = {"label": str}; '
            f"the types are {TYPE_NAMES}"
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
    code.add_lazy_imports(spec["options"].values())
    files = list(code.files.values())
    return stage, {
        "takes_audio": audio,
        "outputs": [[str(name), kind_of(kind)] for name, kind in outputs.items()],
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
        "sources": [file.path for file in files],
        "code": {file.name: file.digest for file in files},
        "used_options": list(options),
        "warnings": [],
    }


def whole(stage: Any, name: str, default: int) -> int:
    value = getattr(stage, name, default)
    if not hasattr(value, "__index__") or not 0 < value < 1 << 31:
        raise MisuseError(f"`{name}` must be a whole number above 0, not {value!r}")
    return operator.index(value)
