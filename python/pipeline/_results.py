"""A running flow's batches and chunks as Python gets them, and what becomes of failed rows."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from . import _native
from ._errors import RowError
from ._progress import Watcher

if TYPE_CHECKING:
    import numpy as np
    import pyarrow
    from numpy.typing import NDArray

OnError = Literal["warn", "skip", "raise"]
BatchFormat = Literal["pyarrow", "numpy", "pandas"]

LOGGED_FAILURES = 3


class Chunk(NamedTuple):
    """Some of one row's speech, or that row's end."""

    id: str
    """The row's id."""
    audio: NDArray[np.float32]
    """One channel of samples. There are none in a row's last chunk."""
    sample_rate: int
    is_last: bool
    error: str | None
    """In a row's last chunk, why the row failed, if it did."""


Chunk.__module__ = "pipeline"


def check_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        listed = ", ".join(map(repr, get_args(choices)))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")


class Failures:
    """Raises for one run's failed rows, or logs them."""

    def __init__(self, on_error: OnError, watcher: Watcher) -> None:
        check_choice("on_error", on_error, OnError)
        self.are_kept = on_error == "warn"
        self._raises = on_error == "raise"
        self._watcher = watcher
        self._count = 0
        self._first: RowError | None = None

    def add(self, id: str, cause: str) -> None:
        error = RowError(f"row {id!r}: {cause}", id)
        if self._raises:
            raise error
        self._count += 1
        self._first = self._first or error
        if self._count <= LOGGED_FAILURES:
            self._watcher.notice(f"failed {error}")

    def conclude(self, rows: int) -> None:
        """As in a job, it is an error if no row has succeeded. One that a step dropped has."""
        if self._first is None:
            return
        if self._count == rows and not self._watcher.has_dropped_rows:
            raise RowError(f"every row failed; the first was {self._first}", self._first.id)
        fate = "have the cause in `error`" if self.are_kept else "were left out"
        self._watcher.notice(f"{self._count:,} of {rows:,} rows failed, and {fate}")


def batches_of(
    reader: _native.Reader, failures: Failures
) -> Generator[pyarrow.RecordBatch, None, None]:
    """Closing it stops the work."""
    import pyarrow

    rows = 0
    with closing(reader):
        while (delivered := reader.next()) is not None:
            batch = pyarrow.record_batch(delivered)
            rows += batch.num_rows
            if batch["error"].null_count < batch.num_rows:
                failed = batch.select(["id", "error"]).filter(batch["error"].is_valid())
                for id, cause in zip(*failed.to_pydict().values(), strict=True):
                    failures.add(id, cause)
                if not failures.are_kept:
                    batch = batch.filter(batch["error"].is_null())
            if batch.num_rows:
                yield batch
    failures.conclude(rows)


def chunks_of(reader: _native.Reader, failures: Failures) -> Generator[Chunk, None, None]:
    """Closing it stops the work."""
    import numpy as np

    rows = 0
    with closing(reader):
        while (chunks := reader.next_chunks()) is not None:
            for id, samples, sample_rate, is_last, error in chunks:
                rows += is_last
                if error is not None:
                    failures.add(id, error)
                yield Chunk(id, np.asarray(samples), sample_rate, is_last, error)
    failures.conclude(rows)


def resized(batches: Iterable[pyarrow.RecordBatch], size: int) -> Iterator[pyarrow.RecordBatch]:
    """Batches of exactly `size` rows, but for the last."""
    held: list[pyarrow.RecordBatch] = []
    missing = size
    for batch in batches:
        while batch.num_rows >= missing:
            yield joined([*held, batch.slice(0, missing)])
            batch = batch.slice(missing)
            held = []
            missing = size
        if batch.num_rows:
            held.append(batch)
            missing -= batch.num_rows
    if held:
        yield joined(held)


def joined(batches: list[pyarrow.RecordBatch]) -> pyarrow.RecordBatch:
    import pyarrow

    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.columns for batch in batches), strict=True)
    arrays = [pyarrow.concat_arrays(list(parts)) for parts in columns]
    return pyarrow.RecordBatch.from_arrays(arrays, schema=batches[0].schema)


def formatted(batch: pyarrow.RecordBatch, batch_format: BatchFormat) -> Any:
    if batch_format == "numpy":
        return {name: array_of(batch[name]) for name in batch.schema.names}
    return batch.to_pandas() if batch_format == "pandas" else batch


def array_of(column: pyarrow.Array) -> Any:
    """Lists of a fixed size become a further dimension."""
    import pyarrow

    if pyarrow.types.is_fixed_size_list(column.type) and not column.null_count:
        items = array_of(column.flatten())
        return items.reshape(len(column), column.type.list_size, *items.shape[1:])
    return column.to_numpy(zero_copy_only=False, writable=True)
