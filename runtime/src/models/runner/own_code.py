"""The user's own code: the stage's module and its helpers, as against the libraries that they use.

Each file is read once. Its digest is of those bytes, and every import of it compiles those bytes,
so neither a stale .pyc nor an edit in mid-job can make other code run than the digest describes.
"""

import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import NamedTuple

from .imports import DYNAMIC_IMPORT, MODULE_NAME, imported_by, installed_package, locate

IMPORT_MACHINERY = ("<", os.path.dirname(importlib.__file__) + os.sep)


class File(NamedTuple):
    path: str
    # Such as `helpers/text.py`.
    name: str
    # What its relative imports are relative to.
    package: str
    source: bytes
    digest: str


class OwnCode:
    def __init__(self) -> None:
        self.files: dict[str, File] = {}
        self.folder = ""
        self.import_roots = tuple(os.path.abspath(it) + os.sep for it in sys.path)
        # Installed packages that count as the user's, because they hold the stage.
        self.packages: set[str | None] = {None}
        self.on_new_file: Callable[[File], None] = lambda _: None

    def import_from(self, folder: str) -> None:
        """Puts `folder` first on the import path, and from now on notes what is imported."""
        self.folder = os.path.join(folder, "")
        self.import_roots += (self.folder,)
        sys.path.insert(0, folder)
        get_cached_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, module: str) -> CodeType | None:
            path = os.path.abspath(loader.path)
            if path in self.files or self.is_own(path) and not self.is_generated(path, module):
                return loader.source_to_code(self.add(path, module).source, loader.path)
            return get_cached_code(loader, module)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def add_stage(self, path: str, module: str) -> None:
        self.packages.add(installed_package(path))
        self.add(path, module)

    def is_own(self, path: str) -> bool:
        return installed_package(path) in self.packages

    def is_generated(self, path: str, module: str) -> bool:
        """Whether a library is importing it from a folder of its own, such as a cache."""
        root = path.removesuffix(name_of(path, module))
        if root in self.import_roots:
            return False
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(IMPORT_MACHINERY):
            frame = frame.f_back
        return frame is not None and os.path.abspath(frame.f_code.co_filename) not in self.files

    def add(self, path: str, module: str) -> File:
        if path not in self.files:
            with open(path, "rb") as file:
                source = file.read()
            name = name_of(path, module)
            while any(it.name == name for it in self.files.values()):
                name = last_parts(path, name.count("/") + 2)
            package = module if is_package(path) else module.rpartition(".")[0]
            self.files[path] = File(path, name, package, source, hashlib.sha256(source).hexdigest())
            self.on_new_file(self.files[path])
        return self.files[path]

    def add_lazy_imports(self, options: Iterable[str]) -> None:
        """Adds the helpers that have not been imported yet, but may be. An option may name one."""
        named = [it for it in options if MODULE_NAME.fullmatch(it) and not it.startswith(".")]
        searched: set[str] = set()
        located: set[str] = set()
        while paths := sorted(it for it in list(self.files) if it not in searched):
            searched.update(paths)
            for file in (self.files[path] for path in paths if path.endswith(".py")):
                modules = set(imported_by(file.source, file.package))
                modules.update(named if DYNAMIC_IMPORT.search(file.source) else [])
                for module in sorted(modules - located):
                    self.add_module(module)
                located |= modules

    def add_module(self, module: str) -> None:
        for name, path in locate(module):
            if not self.is_own(path):
                return
            # A compiled module from elsewhere may be huge, and is built anew on each machine.
            is_helper = path.endswith(".py") or path.startswith(self.folder)
            if is_helper and os.access(path, os.R_OK):
                self.add(path, name)


def is_package(path: str) -> bool:
    return os.path.basename(path) == "__init__.py"


def last_parts(path: str, count: int) -> str:
    return "/".join(path.split(os.sep)[-count:])


def name_of(path: str, module: str) -> str:
    """Its path from the folder that it is imported from."""
    return last_parts(path, module.count(".") + 1 + is_package(path))
