"""A native batch in the form that the user asked for. Features are never copied."""

from collections.abc import Sequence
from typing import Any

from . import _native

FORMATS = ("numpy", "torch", "arrow")


def convert(rows: _native.Rows, form: str, columns: Sequence[str]) -> Any:
    import numpy as np

    if form == "arrow" or columns:
        import pyarrow

        table = pyarrow.record_batch(rows)
        if form == "arrow":
            return table
    batch: dict[str, Any] = {
        "features": np.asarray(rows.features()),
        "lengths": np.asarray(rows.lengths()),
        "ids": rows.strings("id"),
        "text": rows.strings("text"),
    }
    for name in columns:
        batch[name] = values_of(table[name], name, batch["ids"])
    if form == "torch":
        import torch

        arrays = {name: it for name, it in batch.items() if isinstance(it, np.ndarray)}
        batch |= {name: torch.from_dlpack(array) for name, array in arrays.items()}
    return batch


def values_of(column: Any, name: str, ids: list[str]) -> Any:
    """Numbers become an array, and anything else a list."""
    from pyarrow import types

    from ._errors import RowError

    is_whole = types.is_integer(column.type) or types.is_boolean(column.type)
    if not (is_whole or types.is_floating(column.type)):
        return column.to_pylist()
    if is_whole and column.null_count:
        row = ids[column.to_pylist().index(None)]
        advice = f'where="{name} IS NOT NULL" leaves such rows out'
        raise RowError(f"row {row!r} has no value for {name!r}; {advice}", row)
    return column.to_numpy(zero_copy_only=False, writable=True)
