"""Imports and builds the user's class or function."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .adapters import adapt
from .attributes import describe_stage, is_function
from .faults import MisuseError
from .imports import locate
from .link import Json
from .own_code import OwnCode

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def find_stage(name: str, code: OwnCode) -> Any:
    where, _, stage_name = name.removeprefix("python:").rpartition(":")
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
        raise MisuseError("write it as python:MODULE:NAME, with a module of your own")
    else:
        code.import_from(os.getcwd())
        for module_name, path in locate(where):
            code.add_stage(path, module_name)
        module = importlib.import_module(where)
    found: Any = getattr(module, stage_name, None)
    if not ("__call__" in dir(found) if inspect.isclass(found) else is_function(found)):
        raise MisuseError(
            f"{where} has no class {stage_name} with a __call__(self, rows) method, "
            "and no function of that name"
        )
    # It may have been imported from another package.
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


def arguments_for(found: Any, spec: Json, threads: int) -> tuple[Json, Json]:
    """What `__init__` is given, or a function after its row, and what that adds to its info."""
    signature = inspect.signature(found)
    row_count = 0 if inspect.isclass(found) else 1
    parameters = dict(list(signature.parameters.items())[row_count:])
    takes_any = any(known.kind is known.VAR_KEYWORD for known in parameters.values())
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
    arguments = {name: offered[name] for name in offered if name in parameters} | options
    if row_count:
        try:
            signature.bind({}, **arguments)
        except TypeError as error:
            raise MisuseError(f"it should take one row, and then options: {error}") from None
    used = {"precision": precision if "dtype" in parameters else None}
    return arguments, used | {"used_options": list(options)}


def build(spec: Json, threads: int, code: OwnCode) -> tuple[Callable[[Any], Any], Json]:
    """Returns what to call with a batch, and the stage's info."""
    found = find_stage(spec["name"], code)
    arguments, info = arguments_for(found, spec, threads)
    stage, call = adapt(found, arguments)
    info |= describe_stage(stage, spec)
    code.add_lazy_imports(spec["options"].values())
    files = list(code.files.values())
    info["sources"] = [file.path for file in files]
    info["code"] = {file.name: file.digest for file in files}
    return call, info
