"""`read`, and the lazy flow that it gives."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from . import _measure, _native
from ._functions import FunctionSettings, step_of
from ._keywords import StrPath, frozen, json_of, plain, whole
from ._loader import Loader
from ._plan import Limit, Plan, Step
from ._progress import Watcher
from ._results import (
    BatchFormat,
    Chunk,
    Failures,
    OnError,
    batches_of,
    check_choice,
    chunks_of,
    formatted,
    resized,
)

if TYPE_CHECKING:
    import pyarrow
    from typing_extensions import Unpack  # noqa: UP035

    from ._sources import Source

Row = dict[str, Any]
# A class is called to make the function, and a function may be `async`.
Function = Callable[[Row], Any] | type

# A flow has one value of each of these for all its models.
SHARED_BY_MODELS = ("voice", "seed")
REPR_WIDTH = 80


def read(source: Source, **flags: object) -> Flow:
    """A lazy flow over a source's rows. No file is opened until the flow is run.

    Args:
        source: A path, a pattern or an s3:// URL of any input; a list of paths; a list of dicts;
            or a table of PyArrow, pandas, Polars or Hugging Face datasets.
        **flags: How to read it, such as `audio_column`, `audio_root` or `segment`.
    """
    _native.check_reading(json_of(flags))
    return Flow(Plan.of(source).with_keywords(flags))


class Text(str):
    """Text that a notebook shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Flow:
    """A source and the steps that its rows go through. `pipeline.read` makes one.

    A step gives a new flow, and leaves this one as it is. Nothing runs until a sink is called, and
    each sink runs the flow anew. A sink's keywords say where: `threads`, `workers`, `cluster` or
    `placement`. A row that fails passes later steps by, and keeps the cause in `error`.
    """

    __module__ = "pipeline"
    __slots__ = ("_plan",)

    def __init__(self, plan: Plan) -> None:
        if not isinstance(plan, Plan):
            raise TypeError("a Flow is made by pipeline.read(source)")
        self._plan = plan

    def __repr__(self) -> str:
        calls = self._plan.calls()
        line = "pipeline." + ".".join(calls)
        return line if len(line) <= REPR_WIDTH else "pipeline." + "\n    .".join(calls)

    def map(self, fn: Function, **settings: Unpack[FunctionSettings]) -> Flow:
        """Adds the columns in the dict that `fn(row)` returns.

        `takes="waveform"`, or another preset, decodes `row["audio"]`. `outputs` gives the columns'
        types, and `replicas`, `device` and the like place the function as they do a model.
        """
        return self._with_function("map", fn, settings)

    def flat_map(self, fn: Function, **settings: Unpack[FunctionSettings]) -> Flow:
        """Gives a row for each dict in the list that `fn(row)` returns. See `map` for `settings`.

        A dict with `offset` and `duration` is that stretch of the row's audio.
        """
        return self._with_function("flat_map", fn, settings)

    def map_batches(
        self, fn: Callable[[Any], Any] | type, **settings: Unpack[FunctionSettings]
    ) -> Flow:
        """Adds the columns that `fn(batch)` returns. It takes `batch_size` and `batch_format`."""
        return self._with_function("map_batches", fn, settings)

    def filter(self, condition: str | Function, **settings: Unpack[FunctionSettings]) -> Flow:
        """Keeps the rows that meet an SQL condition, or for which a function returns true."""
        if callable(condition):
            return self._with_function("filter", condition, settings)
        check_text(condition, "filter takes an SQL condition or a function")
        return self._then(f"filter({shown(condition)})", {**settings, "where": condition})

    def with_column(self, name: str, expression: str) -> Flow:
        """Adds or replaces a column, with the value of an SQL expression."""
        check_text(name, "with_column takes a column's name")
        check_text(expression, "with_column takes an SQL expression, and map takes a function")
        call = f"with_column({name!r}, {shown(expression)})"
        return self._then(call, {"set": {name: expression}})

    def select(self, *columns: str | Sequence[str]) -> Flow:
        """Keeps only these columns, beside those that every table has, such as `id` and `error`."""
        lists = (given if isinstance(given, list | tuple) else [given] for given in columns)
        names = [name for given in lists for name in given]
        for name in names:
            check_text(name, "select takes columns' names")
        if not names:
            raise ValueError("select needs at least one column")
        return self._then(f"select({', '.join(map(repr, names))})", {"select": names})

    def limit(self, rows: int) -> Flow:
        """Keeps the first so many rows that get here, failed ones included."""
        if isinstance(rows, bool) or not hasattr(rows, "__index__"):
            raise TypeError(f"limit takes a whole number of rows, not {type(rows).__name__}")
        return Flow(self._plan.then(Limit(whole("limit", rows))))

    def step(self, name: str, **settings: object) -> Flow:
        """Runs the built-in step of this name, as `use` does in a job file."""
        check_text(name, "step takes a built-in step's name, and map takes a function")
        return self._then(f"step({name!r})", {**settings, "use": name})

    def infer(self, model: StrPath | Callable[..., Any], **settings: object) -> Flow:
        """Adds a model's outputs.

        Args:
            model: A built-in model's name, a hub id, a folder, `python:MODULE:NAME`, or a Python
                stage's class or object.
            **settings: The model's own, such as `device`, `batch_size`, `language` or `option`.
        """
        shared = {name: settings.pop(name) for name in SHARED_BY_MODELS if name in settings}
        for name, value in shared.items():
            if self._plan.keywords.get(name, plain(value)) != plain(value):
                raise ValueError(f"a flow has one {name} for all its models, and this is a second")
        flow = Flow(self._plan.with_keywords(shared))
        if callable(model):
            return flow._with_function("infer", model, settings)
        name = os.fspath(model) if isinstance(model, os.PathLike) else model
        check_text(name, "infer takes a model's name or a Python stage")
        return flow._then(f"infer({shown(name)})", {**settings, "model": name})

    def _with_function(self, kind: str, fn: Any, settings: Mapping[str, Any]) -> Flow:
        table = step_of(fn, kind, settings)
        name = str(table["model"]).removeprefix("python:")
        return self._then(f"{kind}({name})", table)

    def _then(self, call: str, table: Mapping[str, Any]) -> Flow:
        return Flow(self._plan.then(Step(call, frozen(table))))

    def write(self, folder: StrPath, *, progress: bool = True, **flags: object) -> dict[str, Any]:
        """Writes the rows as a job does, and returns its summary. If it stops, call it again.

        `flags` are those of `pipeline run`, such as `format`, `overwrite`, `update` or `workers`.
        """
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"write takes a folder's path, not {type(folder).__name__}")
        if not os.fspath(folder):
            raise ValueError("write needs a folder, and its path is empty")
        flow = self._plan.native(flags, folder)
        with Watcher(has_bar=progress) as watcher:
            summary: dict[str, Any] = json.loads(flow.write(watcher))
            watcher.advance(summary["input_rows"], summary["input_rows"], summary["errors"])
            if summary["errors"]:
                counts = f"{summary['errors']:,} of {summary['rows']:,} rows"
                first = "".join(f"; the first is {cause}" for cause in summary["failures"][:1])
                watcher.notice(f"{counts} failed, and have the cause in `error`{first}")
        return summary

    def to_arrow(
        self, *, on_error: OnError = "warn", progress: bool = True, **flags: object
    ) -> pyarrow.Table:
        """All the rows, in the source's order.

        Args:
            on_error: "warn" keeps a failed row and logs it, "skip" logs it and leaves it out, and
                "raise" raises a RowError. It is always an error if every row fails.
            progress: Show a bar in a notebook or on a terminal.
            **flags: The placement, and any `features` to add to each row.
        """
        import pyarrow

        flow = self._plan.native(flags)
        with Watcher(has_bar=progress) as watcher:
            failures = Failures(on_error, watcher)
            reader = flow.rows(watcher)
            schema = pyarrow.record_batch(reader.no_rows()).schema
            return pyarrow.Table.from_batches(list(batches_of(reader, failures)), schema)

    def to_pandas(self, **flags: Any) -> Any:
        """`to_arrow`, as a pandas DataFrame."""
        return self.to_arrow(**flags).to_pandas()

    def take(self, rows: int = 20, **flags: Any) -> list[Row]:
        """The first rows, as dicts. It takes the keywords of `to_arrow`."""
        taken: list[Row] = self.limit(rows).to_arrow(**flags).to_pylist()
        return taken

    def count(self, *, on_error: OnError = "warn", progress: bool = True, **flags: object) -> int:
        """How many rows `to_arrow` would give. They are not kept."""
        flow = self._plan.native(flags)
        with Watcher(has_bar=progress) as watcher:
            failures = Failures(on_error, watcher)
            return sum(batch.num_rows for batch in batches_of(flow.rows(watcher), failures))

    def iter_batches(
        self,
        batch_size: int | None = None,
        *,
        batch_format: BatchFormat = "pyarrow",
        on_error: OnError = "warn",
        **flags: object,
    ) -> Generator[Any, None, None]:
        """The rows of `to_arrow` as they are done, in bounded memory. Dropping it stops the work.

        Args:
            batch_size: The rows in each batch but the last. By default they come as they are made.
            batch_format: A pyarrow.RecordBatch, a dict of NumPy arrays, or a pandas DataFrame.
        """
        check_choice("batch_format", batch_format, BatchFormat)
        size = None if batch_size is None else whole("batch_size", batch_size, 1)
        flow = self._plan.native(flags)
        watcher = Watcher(has_bar=False)
        failures = Failures(on_error, watcher)

        def iterate() -> Generator[Any, None, None]:
            with closing(batches_of(flow.rows(watcher), failures)) as batches:
                sized: Iterable[Any] = resized(batches, size) if size else batches
                yield from (formatted(batch, batch_format) for batch in sized)

        return iterate()

    def iter_rows(self, **flags: Any) -> Generator[Row, None, None]:
        """Each row as a dict. It takes the keywords of `iter_batches`."""
        batches = self.iter_batches(batch_format="pyarrow", **flags)
        return (row for batch in batches for row in batch.to_pylist())

    def __iter__(self) -> Iterator[Row]:
        return self.iter_rows()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        import pyarrow

        # Arrow takes the batches' types on trust, so the schema must be that of this very run.
        watcher = Watcher(has_bar=False)
        reader = self._plan.native({}).rows(watcher)
        schema = pyarrow.record_batch(reader.no_rows()).schema
        batches = batches_of(reader, Failures("warn", watcher))
        stream = pyarrow.RecordBatchReader.from_batches(schema, batches)
        return stream.__arrow_c_stream__(requested_schema)

    def stream(
        self, *, on_error: Literal["warn", "raise"] = "warn", **flags: object
    ) -> Generator[Chunk, None, None]:
        """Speech from the last step's model, a chunk at a time as it is made.

        Several rows are spoken at once, so their chunks are mixed. Each row's come in order, and
        end with one that `is_last`. Dropping the iterator stops the model.

        Args:
            on_error: "warn" logs a failed row, whose last chunk has the cause in `error`, and
                "raise" raises a RowError.
        """
        check_choice("on_error", on_error, Literal["warn", "raise"])
        flow = self._plan.native(flags)
        watcher = Watcher(has_bar=False)
        failures = Failures(on_error, watcher)

        def iterate() -> Generator[Chunk, None, None]:
            yield from chunks_of(flow.chunks(watcher), failures)

        return iterate()

    def loader(self, features: str | None = None, **options: Any) -> Loader:
        """A `Loader` of the flow's rows, whose batches have the columns that the steps made.

        The steps run once, now. Each epoch then decodes the rows that they gave.
        """
        return Loader(self, features, **options)

    def schema(self, **flags: object) -> pyarrow.Schema:
        """The columns that `to_arrow` would give. It loads the models, to ask them."""
        import pyarrow

        return pyarrow.record_batch(self._plan.native(flags).no_rows(Watcher(has_bar=False))).schema

    def explain(self, **flags: object) -> str:
        """The steps, and the plan that runs them under this placement. It loads the models."""
        steps = "".join(f"  {call}\n" for call in self._plan.calls())
        return Text(f"Steps\n{steps}\n{self._plan.native(flags).explain(Watcher(has_bar=False))}")

    def bench(self, **flags: object) -> _measure.Measurement:
        """Measures the flow under each placement, and names the step that limits it.

        `flags` are those of `pipeline bench placement`. The result prints as that command's table.
        """
        _native.release()
        return _measure.bench(self._plan, **flags)

    def tune(self, **flags: object) -> _measure.Tuning:
        """Searches for the fastest placement, and gives it as a sink's keywords.

        `flags` are those of `pipeline tune`. Use it as in `flow.write("out", **flow.tune())`.
        """
        _native.release()
        return _measure.tune(self._plan, **flags)


def check_text(value: object, expectation: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{expectation}, not {type(value).__name__}")


def shown(text: str) -> str:
    return repr(_native.hide_secrets(text))
