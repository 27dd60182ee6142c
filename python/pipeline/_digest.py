"""A digest of a function and of all that it captures, which is the same in any process.

A pickle's bytes won't do. They hold file names, line numbers, the order of sets and random ids.
"""

import contextlib
import enum
import hashlib
import marshal
import sys
import typing
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ._annotations import is_typed_dict
from ._own_modules import instructions_in

ATOMS = {type(None), bool, int, float, complex, str, bytes}
# Later versions of marshal write which strings are shared, and that varies.
MARSHAL_VERSION = 2
# With later protocols, arrays give buffers in place of bytes.
PICKLE_PROTOCOL = 4
CODE_FIELDS = (
    "co_code co_consts co_names co_varnames co_freevars co_cellvars co_argcount "
    "co_posonlyargcount co_kwonlyargcount co_flags co_exceptiontable"
)
GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# These say where a class or a module was written, or are caches, or hold addresses.
INCIDENTAL_NAMES = (
    "__annotat __builtins__ __cached__ __dict__ __doc__ __file__ __firstlineno__ __loader__ "
    "__module__ __path__ __signature__ __slotnames__ __spec__ __static_attributes__ "
    "__warningregistry__ __weakref__ _abc_impl __pydantic_core __pydantic_decorators "
    "__pydantic_parent __pydantic_serializer __pydantic_validator"
)
INCIDENTAL_PREFIXES = tuple(INCIDENTAL_NAMES.split())
# A class without this flag is a part of the interpreter.
HEAP_TYPE_FLAG = 1 << 9
MAX_TEXTS = 1000
MAX_TEXT_LENGTH = 4096


def hashed(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()


def are_atoms(values: Iterable[object]) -> bool:
    return ATOMS.issuperset(map(type, values))


def namespace(names: Mapping[str, object]) -> dict[str, object]:
    return {name: names[name] for name in sorted(names) if not name.startswith(INCIDENTAL_PREFIXES)}


def captured_by(function: FunctionType) -> dict[str, object]:
    """The globals that it reads, the variables of its closure, and its default arguments."""
    code = function.__code__
    read = {step.argval for step in instructions_in(code) if step.opname in GLOBAL_READS}
    values = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A variable that is yet to be assigned has an empty cell.
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    parameters = reversed(code.co_varnames[: code.co_argcount])
    values.update(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    values.update(function.__kwdefaults__ or {})
    return dict(sorted(values.items()))


class Digester:
    """It walks what `pickler` would, and takes by value whatever that does."""

    def __init__(self, pickler: Any) -> None:
        self.pickler = pickler
        # Each value is kept beside its digest, so that its id is not used again.
        self.known: dict[int, tuple[object, bytes]] = {}
        self.names: list[str] = []
        self.texts: dict[str, str] = {}
        self.first_failure: str | None = None

    def digest(self, value: Any) -> bytes:
        if type(value) in ATOMS:
            return hashed(marshal.dumps(value, MARSHAL_VERSION))
        if id(value) not in self.known:
            # A value that is met again inside itself counts as this mark.
            self.known[id(value)] = value, hashed(b"cycle", type(value).__name__.encode())
            self.known[id(value)] = value, hashed(type(value).__name__.encode(), *self.parts(value))
        return self.known[id(value)][1]

    def parts(self, value: Any) -> Iterable[bytes]:
        if type(value) in (list, tuple):
            is_flat = are_atoms(value)
            return [marshal.dumps(value, MARSHAL_VERSION)] if is_flat else map(self.digest, value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if type(value) is dict:
            return self.entries(value)
        return map(self.digest, self.essence(value))

    def entries(self, values: dict[Any, Any]) -> Iterable[bytes]:
        if len(values) > MAX_TEXTS and are_atoms(values) and are_atoms(values.values()):
            yield marshal.dumps(values, MARSHAL_VERSION)
            return
        for key, value in list(values.items()):
            name = key if type(key) is str else ""
            if type(value) is str:
                self.note_text(name, value)
            self.names.append(name)
            yield self.digest(key) + self.digest(value)
            self.names.pop()

    def note_text(self, name: str, text: str) -> None:
        # A variable such as `key = "speaker"` names a column, which messages must be able to show.
        is_column = name.lower().endswith("key") and text.replace("_", "").isalpha()
        is_short = len(text) <= MAX_TEXT_LENGTH and len(self.texts) < MAX_TEXTS
        if is_short and not is_column and (name + text).isprintable():
            while self.texts.setdefault(name, text) != text:
                name += "_"

    def essence(self, value: Any) -> Iterable[object]:
        """The plainer values that decide what it does."""
        if isinstance(value, CodeType):
            return [getattr(value, field, None) for field in CODE_FIELDS.split()]
        if isinstance(value, typing.TypeVar):
            return [value.__name__]
        if isinstance(value, FunctionType | type | ModuleType):
            return self.definition(value)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            # A tensor's pickle holds the address of its storage.
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), flat.numpy().tobytes()]
        try:
            return self.reduction(value)
        except RecursionError:
            raise
        except Exception:
            path = ".".join(name for name in self.names if name.isidentifier())
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            where = f"`{path}`" if path else "a value"
            self.first_failure = self.first_failure or (
                f"it uses {where}, which is or holds a {kind}, and that can't be pickled"
            )
            return []

    def definition(self, value: Any) -> Iterable[object]:
        is_built_in = isinstance(value, type) and not value.__flags__ & HEAP_TYPE_FLAG
        if is_built_in or self.pickler.reducer_override(value) is NotImplemented:
            return [
                getattr(value, "__module__", None),
                getattr(value, "__qualname__", value.__name__),
            ]
        if isinstance(value, FunctionType):
            return [value.__code__, captured_by(value), namespace(vars(value))]
        if is_typed_dict(value):
            hints = value.__annotations__
            return [{name: getattr(hints[name], "__forward_arg__", hints[name]) for name in hints}]
        if isinstance(value, enum.EnumMeta):
            members: Mapping[str, enum.Enum] = value.__members__
            methods = {key: item for key, item in vars(value).items() if type(item) is FunctionType}
            return [{key: item.value for key, item in members.items()}, namespace(methods)]
        return [value.__name__, getattr(value, "__bases__", None), namespace(vars(value))]

    def reduction(self, value: Any) -> Iterable[object]:
        reduced = self.pickler.reducer_override(value)
        if reduced is NotImplemented:
            reducer = self.pickler.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(PICKLE_PROTOCOL)
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        # The fourth and fifth parts are iterators over a list's items and a dict's.
        items = [list(part or ()) for part in reduced[3:5]]
        return [*reduced[:3], *items]
