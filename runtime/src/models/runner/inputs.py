"""Makes the values in a row that a pickle has no opcode for. The pickles are from pickle.rs."""

import datetime
import decimal
import functools
import importlib
import struct
from typing import Any

EPOCH = datetime.datetime(1970, 1, 1)
UTC = datetime.timezone(datetime.timedelta())


def decimal_of(digits: str) -> decimal.Decimal:
    return decimal.Decimal(digits)


def duration_of(microseconds: int) -> datetime.timedelta:
    return datetime.timedelta(microseconds=microseconds)


def date_of(days: int) -> datetime.date:
    return EPOCH.date() + datetime.timedelta(days)


def time_of(microseconds: int) -> datetime.time:
    return (EPOCH + duration_of(microseconds)).time()


def timestamp_of(microseconds: int, zone: str | None = None) -> datetime.datetime:
    moment = EPOCH + duration_of(microseconds)
    return moment.replace(tzinfo=UTC).astimezone(zone_named(zone)) if zone else moment


@functools.cache
def zone_named(name: str) -> datetime.tzinfo | None:
    """Where the machine does not know the zone, the same moments are given in UTC."""
    try:
        if name.startswith(("+", "-")):
            return datetime.datetime.strptime(name, "%z").tzinfo
        zone: datetime.tzinfo = importlib.import_module("zoneinfo").ZoneInfo(name)
    except (ValueError, LookupError, OSError):
        return UTC
    return zone


@functools.cache
def numpy_if_installed() -> Any:
    try:
        return importlib.import_module("numpy")
    except ImportError:
        return None


def array_of(numbers: bytearray, code: str) -> Any:
    """A stage that has no NumPy gets a list, so that such a column can't stop it."""
    if numpy := numpy_if_installed():
        return numpy.frombuffer(numbers, f"<{code}")
    return [number for (number,) in struct.iter_unpack(f"<{code}", numbers)]
