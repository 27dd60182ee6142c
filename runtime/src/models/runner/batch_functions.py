"""Calls a function of a whole batch, for `map_batches`. Only this imports PyArrow."""

import importlib
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

from .blocks import Answer, Block, Outcome, attempted, ones
from .faults import MisuseError, may_be_blameless, message_of
from .kinds import Kind, kind_of
from .link import Json
from .observing import NOTHING_NEW, Observer, is_same, seen_in_column
from .packing import FULL_LISTS, INTEGER_CODES, as_numpy
from .values import EXACT_F64

Columns = dict[str, Any]


def plainest(kind: Kind) -> Kind:
    """Kinds that hold the same values are equal in this form."""
    match kind:
        case {"list": item} | {"fixed_list": [item, _]}:
            return {"list": plainest(item)}
        case str() if kind in FULL_LISTS:
            return {"list": FULL_LISTS[kind]}
    return kind


def has_fixed_size(kind: Kind) -> bool:
    return "fixed_list" in json.dumps(kind)


def values_of(column: Any, kind: Kind | None) -> list[Any]:
    """One fraction, or in pandas one gap, makes floats of a batch's integers. They are restored."""
    values: list[Any] = column.to_pylist()
    if str(column.type) != "double" or str(kind) not in INTEGER_CODES:
        return values
    is_whole = (
        value is not None and value.is_integer() and abs(value) < EXACT_F64 for value in values
    )
    return [int(value) if whole else value for value, whole in zip(values, is_whole, strict=True)]


def flat_arrays(value: Any) -> Any:
    """PyArrow takes no tensors, and a matrix only as a list of its rows."""
    value = as_numpy(value)
    dimensions = getattr(value, "ndim", 1)
    if dimensions > 1:
        return list(map(flat_arrays, value))
    return value if dimensions else value[()]


def is_shuffled(values: Any) -> bool:
    """Whether it is a pandas Series whose index has all of a batch's rows, in another order."""
    if not hasattr(values, "iloc") or values.index.is_monotonic_increasing:
        return False
    return set(values.index) == set(range(len(values)))


class BatchFunction:
    def __init__(self, call: Callable[[Any], Any], settings: Json) -> None:
        self.call = call
        self.settings = settings
        self.format = settings.get("batch_format", "pyarrow")
        self.arrow: Any = importlib.import_module("pyarrow")
        self.numpy: Any = importlib.import_module("numpy")
        if self.format == "pandas":
            importlib.import_module("pandas")

    def answer(self, block: Block) -> Answer:
        table = self.arrow.ipc.open_stream(block.data).read_all()
        clips = block.clips() if block.heard else None
        if block.heard:
            rates = self.arrow.repeat(block.heard["sample_rate"], block.size)
            table = table.select([name for name in table.schema.names if name != "sample_rate"])
            table = table.append_column("sample_rate", rates)
        pieces = self.results(block, table, clips)
        if block.reserved is not None:
            return block.observed([seen for size, seen in pieces for _ in range(size)])
        if len(pieces) == 1 and (data := self.stream_of(block, pieces[0][1])):
            return Answer(ones(block.size), {}, data, is_arrow=True)
        outcomes: list[Outcome] = []
        for size, made in pieces:
            if isinstance(made, BaseException):
                outcomes += [made] * size
            else:
                values = {
                    name: values_of(made[name], block.packer.kinds.get(name)) for name in made
                }
                outcomes += [[{name: values[name][at] for name in values}] for at in range(size)]
        return block.packed(outcomes)

    def results(self, block: Block, table: Any, clips: Any) -> list[tuple[int, Any]]:
        """Stretches of the rows, each with its length and its columns or its exception.

        A batch that raises is tried in halves, until only the rows that cause it fail.
        """
        size = table.num_rows
        try:
            returned = self.call(self.batch_of(table, clips))
        except BaseException as error:
            if may_be_blameless(error) or "CUDA error" in message_of(error):
                raise
            if size == 1:
                return [(1, error)]
        else:
            return [(size, attempted(self.new_columns, block, returned, table, clips))]
        half = size // 2
        first = self.results(block, table.slice(0, half), clips and clips[:half])
        return first + self.results(block, table.slice(half), clips and clips[half:])

    def batch_of(self, table: Any, clips: Any) -> Any:
        if self.format == "pyarrow":
            return self.with_audio(table, clips) if clips else table
        if self.format == "pandas":
            batch = table.to_pandas()
        else:
            batch = {
                name: self.numpy_of(table[name].combine_chunks()) for name in table.schema.names
            }
        if clips:
            objects = self.numpy.empty(len(clips), object)
            for at, clip in enumerate(clips):
                objects[at] = clip
            batch["audio"] = objects
        return batch

    def with_audio(self, table: Any, clips: list[Any]) -> Any:
        offsets = self.numpy.cumsum([0, *map(len, clips)], dtype="i4")
        audio = self.arrow.ListArray.from_arrays(
            offsets, self.array_of(self.numpy.concatenate(clips))
        )
        others = table.select([name for name in table.schema.names if name != "audio"])
        return others.append_column("audio", audio)

    def numpy_of(self, column: Any) -> Any:
        if self.arrow.types.is_fixed_size_list(column.type) and not column.null_count:
            items = self.numpy_of(column.flatten())
            return items.reshape(len(column), column.type.list_size, *items.shape[1:])
        return column.to_numpy(zero_copy_only=False, writable=True)

    def array_of(self, values: Any) -> Any:
        if isinstance(values, self.arrow.ChunkedArray):
            return values.combine_chunks()
        if isinstance(values, self.arrow.Array):
            return values
        values = as_numpy(values)
        if isinstance(values, self.numpy.ndarray) and values.ndim > 1:
            items = self.array_of(values.reshape(-1, *values.shape[2:]))
            return self.arrow.FixedSizeListArray.from_arrays(items, values.shape[1])
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise TypeError(f"{values!r:.60} is no column")
        if type(values) in (list, tuple) or getattr(values, "dtype", None) == "O":
            first = next((value for value in values if value is not None), None)
            if getattr(first, "ndim", 0) > 1 or hasattr(first, "detach"):
                values = list(map(flat_arrays, values))
        made = self.arrow.array(values)
        return made.combine_chunks() if isinstance(made, self.arrow.ChunkedArray) else made

    def columns_of(self, batch: Any) -> Columns:
        if isinstance(batch, Mapping):
            return dict(batch)
        if hasattr(batch, "iloc") and hasattr(batch, "columns"):
            return {name: batch[name] for name in batch.columns}
        if hasattr(batch, "__arrow_c_stream__") or isinstance(batch, self.arrow.RecordBatch):
            table = self.arrow.table(batch)
            return dict(zip(table.schema.names, table.columns, strict=True))
        raise MisuseError(f"it should return a table or a dict of columns, not {batch!r:.60}")

    def new_columns(self, block: Block, returned: Any, table: Any, clips: Any) -> Columns | str:
        """The columns that were not merely passed on. In a trial, it is their description."""
        given = self.columns_of(returned)
        if clips and "audio" in given and self.is_same_audio(given["audio"], table, clips):
            del given["audio"]
        made = {name: self.checked(name, values, table.num_rows) for name, values in given.items()}
        passed = [name for name in made if name in table.schema.names]
        if block.reserved is None:
            passed = [name for name in passed if name not in block.packer.types]
        originals = self.columns_of(self.batch_of(table.select(passed), None)) if passed else {}
        unchanged = {
            name for name in passed if is_equal(made[name], self.array_of(originals[name]))
        }
        if "id" in passed and "id" not in unchanged:
            raise MisuseError("it should return the rows in their order, each with its own id")
        if block.reserved is None:
            kept = {name: self.array_of(table[name]) for name in block.replaced(table.schema.names)}
            return kept | {name: column for name, column in made.items() if name not in unchanged}
        if block.is_declared:
            return NOTHING_NEW
        observer = Observer(block.reserved, None)
        has_all = set(table.schema.names) <= made.keys()
        described = []
        for name, column in made.items():
            is_text = str(column.type).endswith("string")
            is_copy = observer.is_copy(name, has_every_column=has_all, is_text=is_text)
            is_copy = is_copy and name in unchanged
            described.append(observer.column(name, seen_in_column, column, is_copy=is_copy))
        return json.dumps([described])

    def is_same_audio(self, audio: Any, table: Any, clips: list[Any]) -> bool:
        if self.format == "pyarrow":
            return is_equal(
                self.array_of(audio), self.array_of(self.with_audio(table, clips)["audio"])
            )
        return len(audio) == len(clips) and all(map(operator.is_, audio, clips))

    def checked(self, name: str, values: Any, size: int) -> Any:
        try:
            column = self.array_of(values)
        except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
            raise MisuseError(f"its output {name} is not a column of one type: {error}") from None
        if len(column) != size:
            raise MisuseError(
                f"it returned {len(column)} rows for {size}, and must return one for each; "
                "use filter or flat_map to change their number"
            )
        if self.format == "pandas" and is_shuffled(values):
            raise MisuseError(
                f"its output {name} is not in the rows' order, by its index; "
                "use sort_index(), or to_numpy() if the order is right"
            )
        return column

    def stream_of(self, block: Block, made: Any) -> bytes | None:
        """Columns of just the outputs' types go as they are. The `Packer` judges any others."""
        kinds = block.packer.kinds
        if not isinstance(made, dict) or not kinds or made.keys() != kinds.keys():
            return None
        if not all(self.fits(made[name], kind) for name, kind in kinds.items()):
            return None
        batch = self.arrow.record_batch([made[name] for name in kinds], names=list(kinds))
        sink = self.arrow.BufferOutputStream()
        with self.arrow.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue().to_pybytes())

    def fits(self, column: Any, kind: Kind) -> bool:
        try:
            own = kind_of(column.type)
        except MisuseError:
            return False
        is_alike = own == kind or plainest(own) == plainest(kind) and not has_fixed_size(kind)
        return is_alike and self.is_finite(column)

    def is_finite(self, column: Any) -> bool:
        """Nulls among floats count as NaN here, and so are left for the `Packer`."""
        tests = self.arrow.types
        if tests.is_struct(column.type):
            return all(map(self.is_finite, column.flatten()))
        if tests.is_nested(column.type):
            return self.is_finite(column.flatten())
        is_float = tests.is_floating(column.type)
        return not is_float or self.numpy.isfinite(column.to_numpy(zero_copy_only=False)).all()


def is_equal(column: Any, original: Any) -> bool:
    return bool(column.equals(original)) or is_same(column.to_pylist(), original.to_pylist())
