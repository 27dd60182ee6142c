"""Whatever a user calls a dataset, as paths or as an Arrow stream.

A library is looked for only among those that are imported, since its objects can't exist otherwise.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ._columns import table_of_columns, table_of_rows
from ._keywords import StrPath

if TYPE_CHECKING:
    import pyarrow as pa

# A Hugging Face dataset's rows are gathered so many at a time.
GATHERED_ROWS = 4096
# Larger rows are left where they are, which is often a file that is mapped into memory.
COPIED_ROW_BYTES = 4096


@runtime_checkable
class ArrowStream(Protocol):
    """Anything that offers Arrow batches, as PyArrow's, pandas' and Polars' tables do."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class Lazy(Protocol):
    """A Polars `LazyFrame`."""

    def collect(self) -> Any: ...


Source = StrPath | Iterable[Any] | Mapping[str, Any] | ArrowStream | Lazy


def source_of(source: object) -> str | list[str] | ArrowStream:
    """A path, a list of paths, or a table. Raises `TypeError` for what is none of them."""
    if is_path(source):
        return os.fsdecode(source)  # type: ignore[arg-type]
    table = table_of_library(source)
    if table is not None:
        return table
    if isinstance(source, ArrowStream):
        return source
    if hasattr(source, "__arrow_c_array__"):
        import pyarrow as pa

        return stream(pa.table(pa.record_batch(source)))
    if isinstance(source, Mapping):
        return stream(table_of_columns(source))
    is_bytes = isinstance(source, bytes | bytearray | memoryview)
    is_list = isinstance(source, Sequence | Iterator) or is_a(source, "numpy", "ndarray")
    if is_list and not is_bytes:
        return of_items(list(source))  # type: ignore[call-overload]
    raise TypeError(
        "a source must be a path, a list of paths or of dicts, a dict of columns, or a table "
        f"from PyArrow, pandas, Polars or Hugging Face datasets, not {type(source).__name__}"
    )


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_a(value: object, module: str, *names: str) -> bool:
    library = sys.modules.get(module)
    return isinstance(value, tuple(getattr(library, name, ()) for name in names))


def stream(table: pa.Table) -> ArrowStream:
    """Only gives the table its type, since PyArrow has no annotations."""
    offered: ArrowStream = table
    return offered


def of_items(items: list[Any]) -> list[str] | ArrowStream:
    if not items:
        raise ValueError("the source is an empty list")
    if all(map(is_path, items)):
        return [os.fsdecode(item) for item in items]
    if all(isinstance(item, Mapping) for item in items):
        return stream(table_of_rows(items))
    kinds = " and ".join(sorted({type(item).__name__ for item in items}))
    raise TypeError(
        f"a list must hold only paths or only dicts, and this holds {kinds}; "
        'give other values as a column, as in {"audio": clips}'
    )


def table_of_library(source: Any) -> ArrowStream | None:
    """The table of an object that offers no Arrow stream, or not the right one."""
    if is_a(source, "pandas", "DataFrame"):
        return stream(of_pandas(source))
    if is_a(source, "polars", "LazyFrame"):
        return stream(source.collect().to_arrow())
    if is_a(source, "polars", "DataFrame"):
        return stream(source.to_arrow())
    if is_a(source, "pyarrow.dataset", "Dataset", "Scanner"):
        return stream(source.to_table())
    if is_a(source, "datasets", "Dataset"):
        return stream(of_hugging_face(source))
    if is_a(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = ", ".join(map(repr, map(str, source)))
        raise TypeError(f"this dataset has the splits {splits}; give one, as in dataset['train']")
    if is_a(source, "datasets", "IterableDataset"):
        raise TypeError("a streamed dataset can't be read twice; give its files, or load it whole")
    is_column = is_a(source, "pandas", "Series") or is_a(source, "polars", "Series")
    if is_column or is_a(source, "pyarrow", "Array", "ChunkedArray"):
        raise TypeError('this is one column; give a table, as in {"audio": column}')
    return None


def of_pandas(frame: Any) -> pa.Table:
    """An index becomes columns only if it has names, since otherwise it just numbers the rows."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(level=named)
    if not frame.columns.is_unique:
        raise ValueError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    return table_of_columns({str(name): column for name, column in frame.items()})


def of_hugging_face(dataset: Any) -> pa.Table:
    """Its rows in the order that `select`, `shuffle` and `filter` left. Nothing is decoded."""
    import pyarrow as pa

    def compact(rows: pa.Table) -> pa.Table:
        return rows.combine_chunks() if rows.nbytes < COPIED_ROW_BYTES * len(rows) else rows

    parts = [compact(rows) for rows in dataset.with_format("arrow").iter(GATHERED_ROWS)]
    return pa.concat_tables(parts) if parts else dataset.data.schema.empty_table()
