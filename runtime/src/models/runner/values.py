"""The rules for numbers, text and times. A value that its type can't hold fails its row.

Each class packs a column of values that are not None, as columns/unpack.rs reads them. `types` are
the types among the values, which is often all that needs checking.
"""

import datetime
import decimal
import struct
import sys
from collections.abc import Iterable
from typing import Any

from .inputs import EPOCH, UTC

# Up to this, every whole number is a 64-bit float.
EXACT_F64 = 1 << 53
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class MisfitError(Exception):
    """A value is not of its type. Any message follows the output's name."""


def plain(value: Any) -> Any:
    """NumPy's and PyTorch's arrays and scalars, as Python's own lists and numbers."""
    if not hasattr(value, "tolist"):
        return value
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind in ("m", "M") and type(value).__module__ == "numpy" and "ns" in value.dtype.name:
        # NumPy would give these times as integers. Any that are finer than Python's fit no type.
        coarse = value.astype(f"{kind}8[us]")
        return coarse.tolist() if coarse.astype(value.dtype).tobytes() == value.tobytes() else value
    return value.tolist()


def instances(values: list[Any], types: set[type], *wanted: type) -> list[Any]:
    if types.issubset(wanted):
        return values
    values = [value if isinstance(value, wanted) else plain(value) for value in values]
    if not all(isinstance(value, wanted) for value in values):
        raise MisfitError
    return values


def lengths(values: list[Any]) -> bytes:
    return struct.pack(f"<{len(values)}I", *map(len, values))


class Type:
    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        raise NotImplementedError

    def pack_array(self, array: Any) -> bytes | None:
        """A flat NumPy array as one buffer, if its values need no closer look."""
        return None


class Text(Type):
    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        texts = instances(values, types, str)
        joined = "".join(texts)
        # In ASCII, the lengths in characters are those in bytes.
        if joined.isascii():
            return [lengths(texts), joined.encode()]
        encoded = [text.encode("utf-8", "replace") for text in texts]
        return [lengths(encoded), b"".join(encoded)]


class Bytes(Type):
    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        contents = list(map(bytes, instances(values, types, bytes, bytearray, memoryview)))
        return [lengths(contents), *contents]


class Boolean(Type):
    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        return [bytes(instances(values, types, bool))]


class Integer(Type):
    def __init__(self, code: str) -> None:
        self.code = code

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        values = instances(values, types, int)
        if types != {int} and bool in map(type, values):
            raise MisfitError
        try:
            return [struct.pack(f"<{len(values)}{self.code}", *values)]
        except struct.error:
            if self.code == "q":
                raise MisfitError("has an integer of over 64 bits; make it a str") from None
            raise MisfitError from None

    def pack_array(self, array: Any) -> bytes | None:
        is_held = array.dtype.kind in "iu" and sys.modules["numpy"].can_cast(array.dtype, self.code)
        return bytes(array.astype(self.code, copy=False).tobytes()) if is_held else None


class Float(Type):
    def __init__(self, code: str, significant_bits: int, largest: float) -> None:
        self.code = code
        self.significant_bits = significant_bits
        self.largest = largest
        self.width = struct.calcsize(code)
        # No float below this is a whole number that the type would round.
        limit = largest if code == "d" else 1 << significant_bits
        limit_byte = struct.pack(f"<{code}", limit)[-1]
        self.small_bytes = bytes(byte for byte in range(256) if byte & 0x7F < limit_byte)

    def are_small(self, packed: bytes) -> bool:
        """A float's last byte starts its exponent, so those bytes show if any is large or NaN."""
        return not packed[self.width - 1 :: self.width].translate(None, self.small_bytes)

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        layout = struct.Struct(f"<{len(values)}{self.code}")
        try:
            if types == {float} and self.are_small(packed := layout.pack(*values)):
                return [packed]
        except OverflowError:
            raise MisfitError from None
        return [layout.pack(*[self.checked(plain(value)) for value in values])]

    def pack_array(self, array: Any) -> bytes | None:
        if array.dtype.kind != "f":
            return None
        packed: bytes = array.astype(self.code, copy=False).tobytes()
        return packed if self.are_small(packed) else None

    def checked(self, value: Any) -> float:
        if not isinstance(value, (int, float)) or not abs(value) <= self.largest:
            raise MisfitError
        # A whole float may have been an integer until NumPy met it. Past 2^53 every float is whole.
        is_whole = isinstance(value, int) or value.is_integer() and abs(value) <= EXACT_F64
        if is_whole and len(f"{abs(int(value)):b}".rstrip("0")) > self.significant_bits:
            bits = 8 * self.width
            raise MisfitError(
                f"has {value}, which a {bits}-bit float would round; declare it as int or list[int]"
            )
        return float(value)


def nanoseconds(span: datetime.timedelta) -> int:
    """pandas' spans are finer than Python's own."""
    microseconds = (span.days * 86_400 + span.seconds) * 10**6 + span.microseconds
    return microseconds * 1000 + getattr(span, "nanoseconds", 0)


def counts(code: str, numbers: list[int]) -> Iterable[bytes]:
    try:
        return [struct.pack(f"<{len(numbers)}{code}", *numbers)]
    except struct.error:
        raise MisfitError("has a time that its type can't reach") from None


class Date(Type):
    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        dates = instances(values, types, datetime.date)
        if any(isinstance(date, datetime.datetime) for date in dates):
            raise MisfitError
        return counts("i", [(date - EPOCH.date()).days for date in dates])


class Time(Type):
    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        times = instances(values, types, datetime.time)
        if any(time.tzinfo for time in times):
            raise MisfitError("has a time of day with a time zone, which no column can hold")
        spans = (datetime.datetime.combine(EPOCH, time) - EPOCH for time in times)
        return counts("q", [nanoseconds(span) // 1000 for span in spans])


class Duration(Type):
    def __init__(self, unit: str) -> None:
        self.tick = NANOSECONDS[unit]

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        spans = instances(values, types, datetime.timedelta)
        return counts("q", [nanoseconds(span) // self.tick for span in spans])


class Timestamp(Type):
    def __init__(self, unit: str, zone: str | None) -> None:
        self.tick = NANOSECONDS[unit]
        self.zone = zone

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        moments = instances(values, types, datetime.datetime)
        return counts("q", [nanoseconds(self.since_1970(time)) // self.tick for time in moments])

    def since_1970(self, moment: datetime.datetime) -> datetime.timedelta:
        if moment.utcoffset() is not None:
            return moment - EPOCH.replace(tzinfo=UTC)
        if self.zone:
            raise MisfitError
        return moment - EPOCH


class Decimal(Type):
    def __init__(self, precision: int, scale: int) -> None:
        self.scale = scale
        self.step = decimal.Decimal((0, (1,), -scale))
        self.context = decimal.Context(precision, traps=[decimal.Inexact, decimal.InvalidOperation])

    def pack(self, values: list[Any], types: set[type]) -> Iterable[bytes]:
        numbers = instances(values, types, decimal.Decimal, int)
        return [self.digits(number).to_bytes(16, "little", signed=True) for number in numbers]

    def digits(self, number: decimal.Decimal | int) -> int:
        try:
            return int(self.context.scaleb(self.context.quantize(number, self.step), self.scale))
        except (ArithmeticError, ValueError):
            raise MisfitError from None
