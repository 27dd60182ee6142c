"""Tells the user's own modules from installed ones, and reads their sources."""

import dis
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
SITE_PACKAGES = re.compile(r"/(?:site|dist)-packages(?:/|$)")
COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class Source(NamedTuple):
    path: str
    is_package: bool
    text: bytes

    def code(self) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


def is_own_path(path: object) -> bool:
    if not isinstance(path, str) or not os.path.isabs(path):
        return False
    return not (path + os.sep).startswith(STANDARD_LIBRARY) and not SITE_PACKAGES.search(path)


def top_of(module: str) -> str:
    return module.partition(".")[0]


def location_of(module: ModuleType) -> object:
    """Its file or, for a package with none, its folder. A lazy module is not woken by this."""
    names = object.__getattribute__(module, "__dict__")
    if names.get("__file__") or not names.get("__spec__"):
        return names.get("__file__")
    try:
        return next(iter(names.get("__path__") or ()), None)
    except (TypeError, KeyError, AttributeError):
        return None


class OwnModules:
    """A package with compiled parts can't travel, so it counts as installed wherever it is."""

    def __init__(self) -> None:
        modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if issubclass(type(module), ModuleType)
        }
        locations = {name: location_of(module) for name, module in modules.items()}
        self.compiled = {
            top_of(name) for name, path in locations.items() if str(path).endswith(COMPILED)
        }
        self.loaded = {
            name: module
            for name, module in modules.items()
            if is_own_path(locations[name])
            and is_own_path(locations.get(top_of(name), locations[name]))
            and top_of(name) not in self.compiled
            and getattr(module, "__name__", None) == name != "__main__"
        }

    def sources(self, wanted: Iterable[str]) -> dict[str, Source]:
        """The files of those of these modules that are the user's, and of all that they import."""
        found: dict[str, Source] = {}
        pending = {top_of(name) for name in wanted}
        done = self.compiled | {"", "__main__"}
        while pending := pending - done:
            top = pending.pop()
            done.add(top)
            for name, source in files_of(top):
                try:
                    pending.update(map(top_of, imports_in(source.code(), top)))
                except (SyntaxError, ValueError):
                    # A file that doesn't compile can't have been a working part of the code.
                    continue
                found[name] = source
        return found


def files_of(top: str) -> Iterator[tuple[str, Source]]:
    """A module of the user's, or every module of a package of theirs. None of it is run."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    if not spec.submodule_search_locations:
        if spec.origin and is_own_path(spec.origin) and spec.origin.endswith(".py"):
            yield top, Source(spec.origin, is_package=False, text=Path(spec.origin).read_bytes())
        return
    for folder in filter(is_own_path, spec.submodule_search_locations):
        for path in sorted(Path(folder).rglob("*.py")):
            parts = path.relative_to(folder).with_suffix("").parts
            if all(part.isidentifier() for part in parts):
                is_package = parts[-1] == "__init__"
                name = ".".join([top, *(parts[:-1] if is_package else parts)])
                yield name, Source(str(path), is_package, path.read_bytes())


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of its inner functions and classes are included."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_in(constant)


def imports_in(code: CodeType, package: str) -> Iterator[str]:
    """The modules that it may import as it runs. A relative import counts as one of `package`."""
    steps = list(instructions_in(code))
    # An import's level is loaded two instructions before it.
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield package if level.argval else step.argval


def import_folders() -> list[str]:
    """The folders that the user's own modules are imported from."""
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return [folder for folder in folders if is_own_path(folder) and os.path.isdir(folder)]
