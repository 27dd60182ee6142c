"""Packs results into typed columns. The format is described in columns/unpack.rs."""

import itertools
import struct
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

from .faults import MisuseError
from .kinds import Kind, name_of
from .values import (
    Boolean,
    Bytes,
    Date,
    Decimal,
    Duration,
    Float,
    Integer,
    MisfitError,
    Text,
    Time,
    Timestamp,
    Type,
    instances,
    lengths,
    plain,
)

NO_NULLS = b"\0"
HAS_NULLS = b"\1"
# A part may say these of itself without declaring them.
OF_A_PART: dict[str, Kind] = {"offset": "float", "duration": "float", "warning": "text"}
INTEGER_CODES = {"int8": "b", "int16": "h", "int32": "i", "integer": "q"}
INTEGER_CODES |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}
SCALARS: dict[str, Type] = {
    **{name: Integer(code) for name, code in INTEGER_CODES.items()},
    "float16": Float("e", 11, 65504.0),
    "float32": Float("f", 24, 3.4028234e38),
    "float": Float("d", 53, sys.float_info.max),
    "text": Text(),
    "bytes": Bytes(),
    "boolean": Boolean(),
    "date": Date(),
    "time": Time(),
}
# The items of these lists may not be None.
FULL_LISTS = {"floats": "float32", "doubles": "float", "integers": "integer", "texts": "text"}


def column(value_type: Type, values: list[Any]) -> list[bytes]:
    types = set(map(type, values))
    if NoneType not in types:
        return [NO_NULLS, *value_type.pack(values, types)]
    validity = bytes([value is not None for value in values])
    valid = list(itertools.compress(values, validity))
    return [HAS_NULLS, validity, *value_type.pack(valid, types - {NoneType})]


def as_numpy(value: Any) -> Any:
    """PyTorch's tensors as NumPy's arrays, which have no bfloat16."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (
        tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    ).numpy()


class List(Type):
    def __init__(self, item: Type, *, size: int | None = None, allows_none: bool = True) -> None:
        self.item = item
        self.size = size
        self.allows_none = allows_none

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        numpy = sys.modules.get("numpy")
        if numpy and not types <= {list, tuple}:
            if types != {numpy.ndarray}:
                values = list(map(as_numpy, values))
            dimensions = {type(value) is numpy.ndarray and value.ndim for value in values}
            if dimensions == {1}:
                return self.pack_arrays(values)
            if 0 not in dimensions:
                return self.pack_lists(list(map(list, values)))
        return self.pack_lists(instances(values, types, list, tuple))

    def pack_arrays(self, arrays: list[Any]) -> Iterable[bytes]:
        buffers: list[Any] = list(map(self.item.pack_array, arrays))
        if None in buffers:
            return self.pack_lists(instances(arrays, set(map(type, arrays)), list))
        return [self.lengths(arrays), NO_NULLS, *buffers]

    def pack_lists(self, lists: list[Any]) -> Iterable[bytes]:
        is_alone = len(lists) == 1
        items = column(self.item, lists[0] if is_alone else list(itertools.chain(*lists)))
        if items[0] == HAS_NULLS and not self.allows_none:
            raise MisfitError
        return [self.lengths(lists), *items]

    def lengths(self, lists: list[Any]) -> bytes:
        if self.size is None:
            return lengths(lists)
        for items in lists:
            if len(items) != self.size:
                raise MisfitError(f"has a list of {len(items)}, where its type has {self.size}")
        return b""


class Struct(Type):
    def __init__(self, members: dict[str, Type]) -> None:
        self.members = members

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        if not all(issubclass(given, Mapping) for given in types):
            raise MisfitError
        if unknown := set().union(*values).difference(self.members):
            raise MisfitError(f"has {min(map(repr, unknown))}, which is not among its fields")
        packed = []
        for name, member in self.members.items():
            packed += column(member, [value.get(name) for value in values])
        return packed


def type_of(kind: Kind) -> Type:
    match kind:
        case {"list": item}:
            return List(type_of(item))
        case {"fixed_list": [item, size]}:
            return List(type_of(item), size=size)
        case {"struct": list(members)}:
            return Struct({name: type_of(member) for name, member in members})
        case {"timestamp": [unit, zone]}:
            return Timestamp(unit, zone)
        case {"duration": unit}:
            return Duration(unit)
        case {"decimal": [precision, scale]}:
            return Decimal(precision, scale)
        case str() if kind in FULL_LISTS:
            return List(SCALARS[FULL_LISTS[kind]], allows_none=False)
    return SCALARS[str(kind)]


class Packer:
    def __init__(self, outputs: Iterable[Any], makes_rows: bool) -> None:
        """`outputs` are pairs of a name and a kind."""
        self.kinds: dict[str, Kind] = dict(outputs) | (OF_A_PART if makes_rows else {})
        self.types = {name: type_of(kind) for name, kind in self.kinds.items()}

    def pack(self, results: Sequence[Mapping[str, Any]]) -> bytes:
        """One block. An output that a result leaves out is null."""
        if unknown := set().union(*results).difference(self.types):
            raise MisuseError(
                f"it returned {min(map(repr, unknown))}, which is not among its outputs"
            )
        packed = [struct.pack("<I", len(results))]
        for name in self.types:
            packed += self.column(name, [result.get(name) for result in results])
        return b"".join(packed)

    def column(self, name: str, values: list[Any]) -> list[bytes]:
        try:
            return column(self.types[name], values)
        except MisfitError as error:
            complaint = str(error)
        # Of several values, the first that fails by itself is the one to quote.
        for value in values[:-1]:
            self.column(name, [value])
        usual = f"should be {name_of(self.kinds[name])}, and is {plain(values[-1])!r:.60}"
        raise MisuseError(f"its output {name} {complaint or usual}")
