"""Python's values as Arrow columns, with audio in each of the forms that people hold it in."""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


def table_of_rows(rows: Sequence[Mapping[Any, Any]]) -> pa.Table:
    """It has the keys of all the rows. One that a row lacks is null there."""
    names = dict.fromkeys(name for row in rows for name in row)
    return table_of_columns({name: [row.get(name) for row in rows] for name in names})


def table_of_columns(columns: Mapping[Any, Any]) -> pa.Table:
    import pyarrow as pa

    if not columns:
        raise ValueError("the source has no columns")
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"a column's name must be a string, not {name!r}")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TypeError(
                f"the column {name!r} must be a list of values, not {type(values).__name__}; "
                "to give one row, put its dict in a list"
            )
        try:
            arrays[name] = array_of(values)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise TypeError(f"the column {name!r} has no one Arrow type: {error}") from None
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    return pa.table(arrays)


def array_of(values: Any) -> pa.Array | pa.ChunkedArray:
    import numpy as np
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(
            array_of(values.reshape(-1, *values.shape[2:])), values.shape[1]
        )
    if hasattr(values, "isna"):
        if values.dtype != object:
            return pa.array(values)
        # Among pandas' objects, a missing value may be NaN.
        values = values.where(values.notna(), None)
    elif isinstance(values, np.ndarray) and values.dtype != object:
        return pa.array(values)
    values = list(values)
    kinds = set(map(type, values))
    check_mixture(values, kinds)
    # PyArrow would take the paths for files' bytes too.
    mixes_files = bytes in kinds and any(issubclass(kind, str | os.PathLike) for kind in kinds)
    if all(map(is_plain, kinds)) and not mixes_files:
        return pa.array(values)
    if mixes_files or any(map(is_samples, values)):
        return audio_array([as_audio(value) for value in values])
    return pa.array([plain(value) for value in values])


def check_mixture(values: list[Any], kinds: set[type]) -> None:
    """PyArrow would give these one type, and so change what some of them mean."""
    if datetime.date in kinds and any(issubclass(kind, datetime.datetime) for kind in kinds):
        raise TypeError("it has both dates and datetimes")
    arrays = () if all(map(is_plain, kinds)) else filter(is_array, values)
    numbers = " ".join(map(str, {getattr(array, "dtype", None) for array in arrays}))
    if "int16" in numbers and "float" in numbers:
        raise TypeError("it has arrays of floats and of 16-bit integers, whose scales differ")


def is_plain(kind: type) -> bool:
    return kind in (type(None), bool, int, float, str, bytes)


def is_array(value: object) -> bool:
    """PyTorch's tensors count too."""
    return hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0


def plain(value: Any) -> Any:
    """A value that PyArrow can convert. It takes neither paths nor matrices."""
    import numpy as np

    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if is_array(value):
        array = np.asarray(value)
        return array if array.ndim == 1 else [plain(item) for item in array]
    if isinstance(value, list | tuple) and not all(map(is_plain, set(map(type, value)))):
        return [plain(item) for item in value]
    return value


def is_samples(value: object) -> bool:
    """Whether it is `(samples, rate)`, or Hugging Face's decoded audio."""
    import numpy as np

    if isinstance(value, Mapping):
        return is_array(value.get("array")) and "sampling_rate" in value
    if not (isinstance(value, tuple) and len(value) == 2):
        return False
    return is_array(value[0]) and isinstance(value[1], int | float | np.number)


def as_audio(value: Any) -> Mapping[str, Any] | None:
    """One row of a column of audio, whose rows may each be of another form."""
    if value is None or isinstance(value, Mapping):
        return value
    if is_samples(value):
        return {"array": value[0], "sampling_rate": value[1]}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value}
    if isinstance(value, str | os.PathLike):
        return {"path": value}
    raise TypeError(f"among its audio is a value of type {type(value).__name__}")


def audio_array(rows: list[Mapping[str, Any] | None]) -> pa.Array:
    import pyarrow as pa

    def field(key: str) -> list[Any]:
        return [None if row is None else row.get(key) for row in rows]

    keys = list(dict.fromkeys(key for row in rows if row for key in row))
    fields = [
        samples_array(field(key)) if key == "array" else whole(field(key), key) for key in keys
    ]
    return pa.StructArray.from_arrays(fields, keys, mask=pa.array([row is None for row in rows]))


def whole(values: list[Any], key: str) -> pa.Array:
    """One array, where PyArrow would cut bytes into chunks of 2 GiB."""
    import pyarrow as pa

    kind = pa.large_binary() if key == "bytes" else None
    return pa.array([plain(value) for value in values], kind)


def samples_array(clips: list[Any]) -> pa.Array:
    """Each clip as floats from -1 to 1. If any has channels, all do, so that they share a type."""
    import numpy as np
    import pyarrow as pa

    def as_floats(clip: Any) -> Any:
        samples = np.asarray(clip)
        if samples.ndim > 2 or samples.dtype not in ("float16", "float32", "float64", "int16"):
            raise TypeError(
                "samples must be floats or 16-bit integers, in one or two dimensions, "
                f"not {samples.dtype} of shape {samples.shape}"
            )
        floats = samples.astype(np.float32, copy=False)
        return floats / np.float32(32768) if samples.dtype.kind == "i" else floats

    def as_channels(samples: Any) -> list[Any]:
        matrix = np.atleast_2d(samples)
        channels = matrix.T if 0 < matrix.shape[1] < matrix.shape[0] else matrix
        return list(np.ascontiguousarray(channels))

    arrays = [None if clip is None else as_floats(clip) for clip in clips]
    mono = pa.large_list(pa.float32())
    if all(array is None or array.ndim == 1 for array in arrays):
        return pa.array(arrays, mono)
    return pa.array([None if one is None else as_channels(one) for one in arrays], pa.list_(mono))
