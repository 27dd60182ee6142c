"""Finds what a module imports, and where that is, without running any of it."""

import ast
import contextlib
import functools
import glob
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
SITE_PACKAGE = re.compile(r".*/(?:site|dist)-packages/[^/]+")
DYNAMIC_IMPORT = re.compile(rb"\b(?:import_module|__import__)\b")
MODULE_NAME = re.compile(r"\.*\w+(?:\.\w+)*")
NEVER_TRUE = re.compile(r"(?:\w+\.)?TYPE_CHECKING|__name__ == '__main__'")


@functools.cache
def targets_in(folder: str) -> tuple[str, ...]:
    """The packages that `pip install --target` has put in a folder."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, errors="replace") as file:
            names.update(re.split("[/,]", line)[0] for line in file)
    return tuple(os.path.join(os.path.abspath(folder), name) for name in names if name)


def installed_package(path: str) -> str | None:
    """The folder or file of the installed package that holds `path`, if one does."""
    if found := SITE_PACKAGE.match(path):
        return found[0]
    if path.startswith(STANDARD_LIBRARY):
        return STANDARD_LIBRARY
    folders = [it for it in map(str, sys.path) if path.startswith(os.path.abspath(it) + os.sep)]
    targets = (target for folder in folders for target in targets_in(folder))
    return next((it for it in targets if (path + os.sep).startswith(it + os.sep)), None)


def locate(module: str) -> Iterator[tuple[str, str]]:
    """The name and file of each package above `module`, and then its own, as far as they exist."""
    parts = module.split(".")
    spec: ModuleSpec | None = None
    for depth, part in enumerate(parts, 1):
        try:
            if spec is None:
                spec = importlib.util.find_spec(part)
            else:
                spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
        except (ImportError, ValueError, AttributeError):
            return
        if spec is None:
            return
        if spec.origin and os.path.isfile(spec.origin):
            yield ".".join(parts[:depth]), os.path.abspath(spec.origin)


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """Those that may run once the module is imported, in functions too."""
    if isinstance(node, ast.If) and NEVER_TRUE.fullmatch(ast.unparse(node.test)):
        inner: list[ast.AST] = [*node.orelse]
    else:
        inner = [it for it in ast.iter_child_nodes(node) if not isinstance(it, ast.expr)]
    for child in inner:
        yield child
        yield from statements(child)


def imported_by(source: bytes, package: str) -> Iterator[str]:
    """The names of the modules that `source` may import. Some may be no modules at all."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
        nodes = list(statements(tree))
    except (SyntaxError, ValueError, RecursionError):
        return
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
    # Where modules are imported by a name that is computed, any string may be that name.
    if DYNAMIC_IMPORT.search(source):
        values = (it.value for it in ast.walk(tree) if isinstance(it, ast.Constant))
        names += [it for it in values if isinstance(it, str) and MODULE_NAME.fullmatch(it)]
    for name in names:
        with contextlib.suppress(ImportError):
            yield importlib.util.resolve_name(name, package)
