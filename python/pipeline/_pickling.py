"""Pickles a function, with its helper modules, for a process that has no copy of them.

`runtime/src/models/runner/sent_code.py` reads the result.
"""

import contextlib
import functools
import io
import linecache
import marshal
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypedDict

import cloudpickle

from ._annotations import is_typed_dict
from ._digest import Digester, hashed
from ._errors import Error
from ._own_modules import OwnModules, import_folders, imports_in, is_own_path

# A message to a model's process holds 1 GiB, and base 64 adds a third.
MAX_BYTES = 512 << 20
ADVICE = "Make it in the __init__ of a class with __call__, and give that class as the step"
CACHED_FUNCTION = type(functools.cache(len))
# What the import system put in a module belongs to this process.
IMPORT_NAMES = ("__builtins__", "__cached__", "__loader__", "__path__", "__spec__")
# cloudpickle's list of the modules that go by value is shared by all threads.
REGISTRY_LOCK = threading.RLock()


class Pickled(NamedTuple):
    data: bytes
    digest: str
    # The short strings that it captured, by name.
    texts: dict[str, str]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It notes which files the code came from, and which modules it will have to import."""

    def __init__(self, by_value: Mapping[str, ModuleType]) -> None:
        self.output = io.BytesIO()
        super().__init__(self.output)
        self.by_value = by_value
        self.files: set[str] = set()
        self.imports: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__ in self.by_value:
            names = {name: item for name, item in vars(value).items() if name not in IMPORT_NAMES}
            return ModuleType, (value.__name__,), names
        if isinstance(value, CodeType):
            # cloudpickle would drop its file's name, which errors need.
            if is_own_path(value.co_filename) or not os.path.isabs(value.co_filename):
                self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is CACHED_FUNCTION and self.goes_by_value(value):
            return cached_function(value)
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.imports.add(value.__name__)
        elif reduced is NotImplemented:
            if isinstance(value, FunctionType | type | CACHED_FUNCTION):
                self.imports.add(str(value.__module__))
        elif is_typed_dict(value) and "__orig_bases__" not in vars(value):
            # Before Python 3.12, cloudpickle can't rebuild one that extends another.
            return TypedDict, (value.__name__, value.__annotations__)
        elif isinstance(value, FunctionType):
            package = value.__globals__.get("__package__") or ""
            self.imports.update(imports_in(value.__code__, package))
        return reduced

    def goes_by_value(self, cached: Any) -> bool:
        is_local = "<" in getattr(cached, "__qualname__", "<")
        return is_local or cached.__module__ == "__main__" or cached.__module__ in self.by_value


class Call:
    """It is unpickled as the result of the call, so the other process needs no code of ours."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> Any:
        return self.reduced

    def __call__(self) -> None:
        """Pickle takes only what is callable as the maker of another object."""


def cached_function(cached: Any) -> Any:
    """Pickle itself would store only the name of a function with `functools.cache`."""
    parameters = cached.cache_parameters()
    decorator = Call(functools.lru_cache, parameters["maxsize"], parameters["typed"])
    return decorator, (cached.__wrapped__,)


@contextlib.contextmanager
def sent_by_value(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    with REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for name, module in modules.items() if name not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def pickled(name: str, fn: object, settings: Mapping[str, object]) -> Pickled:
    """Helper modules go as they are now. If one holds what can't be pickled, they go as source."""
    own = OwnModules()
    with contextlib.suppress(Error):
        return pickled_with(name, (fn, settings), own, by_value=own.loaded)
    return pickled_with(name, (fn, settings), own, by_value={})


def pickled_with(
    name: str, value: object, own: OwnModules, by_value: Mapping[str, ModuleType]
) -> Pickled:
    pickler = Pickler(by_value)
    digester = Digester(Pickler(by_value))
    with sent_by_value(by_value):
        try:
            pickler.dump(value)
            digest = digester.digest(value)
        except Exception as error:
            # The same walk finds the name that the value goes by.
            with contextlib.suppress(RecursionError):
                digester.digest(value)
            cause = digester.first_failure or f"pickle says {error}"
            raise Error(
                f"{name} can't be sent to the process that runs it: {cause}. {ADVICE}"
            ) from None
    if digester.first_failure:
        # A value that the digest missed must not pass for another. Pickles are only less stable.
        digest = hashed(pickler.output.getvalue())
    if pickler.output.tell() > MAX_BYTES:
        raise Error(f"{name} captures over {MAX_BYTES >> 20} MiB of data. {ADVICE}")
    sources = own.sources(pickler.imports)
    sent = {
        "pickle": pickler.output.getvalue(),
        "sources": {module: tuple(source) for module, source in sources.items()},
        "files": sorted(pickler.files | {source.path for source in sources.values()}),
        # A notebook's cells are in no file, and tracebacks should still quote their lines.
        "cells": {
            file: linecache.getlines(file) for file in pickler.files if not os.path.exists(file)
        },
        "folders": import_folders(),
    }
    compiled = [(module, sources[module].code()) for module in sorted(sources)]
    return Pickled(pickle.dumps(sent, 4), digester.digest((digest, compiled)).hex(), digester.texts)
