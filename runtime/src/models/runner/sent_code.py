"""Builds the function or class that came with a flow. python/pipeline/_pickling.py packs it."""

import binascii
import functools
import importlib.util
import inspect
import linecache
import os
import pickle
import platform
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .adapters import adapt, awaited
from .attributes import annotated_settings, describe_stage, is_function
from .awaiting import EventLoop, is_async
from .faults import MisuseError
from .kinds import members_of
from .link import Json
from .loading import arguments_for

# A step's keywords stand for these attributes of a stage.
ATTRIBUTES = ["takes", "outputs", "sample_rate", "feature_dim"]
# A function of batches may take as long for one row as for many, and its times would not show that.
LEAST_BATCH_ROWS = 64


class Built(NamedTuple):
    call: Callable[[Any], Any]
    info: Json
    # The keywords that the step was given, and for a function what its own attributes say.
    settings: Json


class SentModules:
    """Imports the user's helper modules from the sources that came with the code."""

    def __init__(self, sources: dict[str, tuple[str, bool, bytes]]) -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        has_members = any(known.startswith(f"{name}.") for known in self.sources)
        if name not in self.sources and not has_members:
            return None
        is_package = has_members or self.sources[name][1]
        return importlib.util.spec_from_loader(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self.sources:
            module.__file__, _, text = self.sources[module.__name__]
            exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))


def unpickled(code: Json, encoded: str, own_files: dict[str, Any]) -> tuple[Any, Json]:
    """The function or class, and its step's keywords. Its files are added to `own_files`."""
    python = f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}"
    if python != code["python"]:
        raise MisuseError(
            f"it was made by {code['python']}, and {sys.executable} here is {python}; "
            f"set PIPELINE_PYTHON to a {code['python']} where the worker is started"
        )
    sent = pickle.loads(binascii.a2b_base64(encoded))
    own_files.update(dict.fromkeys(map(os.path.abspath, sent["files"])))
    for file, lines in sent["cells"].items():
        linecache.cache[file] = (len(lines), None, lines, file)
    sys.meta_path.insert(0, SentModules(sent["sources"]))
    # Where the caller's folders are there too, they serve compiled modules and computed imports.
    sys.path += [folder for folder in sent["folders"] if folder not in sys.path]
    try:
        found, settings = pickle.loads(sent["pickle"])
    except ModuleNotFoundError as error:
        raise MisuseError(
            f"it needs the module {error.name}, which is not installed for {sys.executable} "
            f"on {platform.node()}"
        ) from None
    return found, settings


def maker_of(found: Any, settings: Json, spec: Json, threads: int) -> tuple[Any, Json]:
    """What makes the object to call, and what the arguments that it takes add to the info."""
    if not inspect.isclass(found):
        return lambda: found, {"precision": None, "used_options": []}
    offered, used = arguments_for(found, spec, threads)
    positional = settings.get("init_args", ())
    keywords = settings.get("init_kwargs", {})
    try:
        bound = inspect.signature(found).bind_partial(*positional).arguments
    except TypeError as error:
        raise MisuseError(f"init_args don't fit its __init__: {error}") from None
    offered = {name: value for name, value in offered.items() if name not in bound}
    return functools.partial(found, *positional, **offered | keywords), used


def called_part(found: Any) -> Any:
    is_object = inspect.isclass(found) or not isinstance(found, functools.partial)
    return found.__call__ if is_object and not inspect.isroutine(found) else found


def instance_of(found: Any, make: Callable[[], Any]) -> tuple[Any, Callable[[Any], Any]]:
    """The object, and a plain call of it."""
    if not is_async(called_part(found)):
        made = make()
        return made, made
    loop = EventLoop()
    made = loop.start(make)
    return made, awaited(made, loop)


def build_stage(found: Any, settings: Json, spec: Json, threads: int) -> Built:
    if isinstance(found, functools.partial) and is_function(found.func):
        # It is still a function of one row, with that function's name and attributes.
        vars(found)["__signature__"] = inspect.signature(found)
        functools.update_wrapper(found, found.func)
    if is_function(found):
        arguments, info = arguments_for(found, spec, threads)
        stage, call = adapt(found, arguments)
    else:
        make, info = maker_of(found, settings, spec, threads)
        stage, call = instance_of(found, make)
        if inspect.ismethod(stage):
            stage = SimpleNamespace(__call__=stage)
    for name in settings.keys() & ATTRIBUTES:
        setattr(stage, name, settings[name])
    return Built(call, info | describe_stage(stage, spec, settings.get("returned")), settings)


def build_function(found: Any, settings: Json, spec: Json, threads: int) -> Built:
    """It is described as a stage with the same attributes would be."""
    role = spec["code"]["role"]
    make, info = maker_of(found, settings, spec | {"random_weights": False}, threads)
    made, call = instance_of(found, make)
    if hasattr(made, "takes") or members_of(getattr(made, "outputs", None)):
        settings = {
            name: getattr(made, name) for name in ATTRIBUTES if hasattr(made, name)
        } | settings
    settings = (
        annotated_settings(settings.get("returned"), makes_rows=role == "flat_map") | settings
    )
    if role == "filter":
        settings["outputs"] = {}
    if settings.get("takes") in ("text", "voice"):
        raise MisuseError('`takes` must be "waveform" or a preset, or be left out for no audio')
    attributes = {name: settings[name] for name in ATTRIBUTES if name in settings}
    stage = SimpleNamespace(
        **{"takes": None, "outputs": {}} | attributes,
        __call__=called_part(made),
        makes_rows=role == "flat_map",
        batch_size=LEAST_BATCH_ROWS if role == "map_batches" else 1,
    )
    if role != "map_batches":
        spec = spec | {"batch_size": None}
    return Built(call, info | describe_stage(stage, spec), settings)


def build_sent(spec: Json, encoded: str, threads: int, own_files: dict[str, Any]) -> Built:
    code = spec["code"]
    found, settings = unpickled(code, encoded, own_files)
    build = build_stage if code["role"] == "infer" else build_function
    built = build(found, settings, spec, threads)
    name = spec["name"].removeprefix("python:")
    built.info.update(sources=[], code={f"{name} or a value that it uses": code["digest"]})
    return built
