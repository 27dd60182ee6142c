"""The loader: which epoch and batch come next, and when the engine's threads live."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from . import _native, _ranks
from ._batches import FORMATS, convert
from ._errors import Error, RowError, warn
from ._keywords import whole
from ._loader_rows import LoaderRows
from ._plan import Plan

if TYPE_CHECKING:
    from ._sources import Source

STATE_VERSION = 1
DEFAULT_BATCH_SIZE = 32
LOGGED_NOTICES = 10
KEPT_ERRORS = 1000
# With the rows, these decide what a saved position means.
ORDER_OPTIONS = (
    *("batch_size", "max_seconds", "bucket", "drop_last", "shuffle"),
    *("seed", "crop", "speed", "world_size"),
)
IN_A_WORKER = (
    "a pipeline.Loader can't run in a DataLoader's workers: it decodes on its own threads, and"
    " a worker's copy would forget its epoch and its position. Iterate over it directly, or use"
    " DataLoader(loader, batch_size=None, num_workers=0)"
)


class Options(NamedTuple):
    batch_size: int | None
    max_seconds: float | None
    bucket: bool
    drop_last: bool
    shuffle: bool
    seed: int
    crop: float | None
    speed: list[float]
    rank: int
    world_size: int
    local_ranks: int
    condition: str | None
    columns: list[str]
    skips: bool
    eager: bool


class Position(NamedTuple):
    epoch: int
    batch: int = 0
    group: int = 0


class Loader:
    """Padded batches of features. Each `for` loop over it is the next epoch.

    A batch is a dict of `features` (rows × frames × dim), `lengths`, `ids` and `text`.

    Args:
        input: Any source that `read` takes, or a flow, whose steps then run once.
        features: kaldi (the default), lhotse, mfcc, whisper, librosa, ludwig or waveform.
        batch_size: The most rows in a batch; 32 unless there is a `max_seconds`.
        max_seconds: The most seconds of audio in a batch, padding included.
        bucket: Batch rows of like length together. The default with `max_seconds`.
        drop_last: Leave out the rows that don't fill a batch.
        shuffle: Give each epoch its own order.
        seed: Of the order and the augmentations. Every rank must have the same.
        crop: Take a random stretch of this many seconds from each longer row.
        speed: Play each row at one of these speeds, such as (0.9, 1.0, 1.1).
        where: Keep only the rows that meet this SQL condition.
        columns: The input's own columns to add to each batch, beside any that steps made.
        format: NumPy arrays, torch tensors, or a pyarrow.RecordBatch in place of the dict.
        on_error: Raise a RowError for a bad row, or leave it out and count it in `skipped`.
        eager: Decode once, and replay from memory.
        rank, world_size: By default, those of torch.distributed or torchrun.
        **flags: The command's flags for the input, the features and the placement, such as
            `audio_root`, `feature_dim`, `sample_rate`, `threads`, `workers` or `cluster`.
    """

    __module__ = "pipeline"

    skipped: int
    """How many times a row has been left out because it failed, over all epochs."""
    errors: list[RowError]
    """The first 1,000 of those."""

    def __init__(
        self,
        input: Source,
        features: str | None = None,
        *,
        batch_size: int | None = None,
        max_seconds: float | None = None,
        bucket: bool | None = None,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int = 0,
        crop: float | None = None,
        speed: Sequence[float] | float = (),
        where: str | None = None,
        columns: Sequence[str] = (),
        format: Literal["numpy", "torch", "arrow"] = "numpy",
        on_error: Literal["raise", "skip"] = "raise",
        eager: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        **flags: object,
    ) -> None:
        plan = Plan.of(input)
        if format not in FORMATS:
            raise ValueError(f"format must be one of {FORMATS}, not {format!r}")
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        if format == "torch":
            import torch  # noqa: F401
        if batch_size is None and max_seconds is None:
            batch_size = DEFAULT_BATCH_SIZE
        self._given_place = rank, world_size
        rank, world_size = _ranks.place(rank, world_size)
        self._options = Options(
            batch_size=None if batch_size is None else whole("batch_size", batch_size, 1),
            max_seconds=None if max_seconds is None else float(max_seconds),
            bucket=max_seconds is not None if bucket is None else bool(bucket),
            drop_last=bool(drop_last),
            shuffle=bool(shuffle),
            seed=whole("seed", seed),
            crop=None if crop is None else float(crop),
            speed=[float(it) for it in ([speed] if isinstance(speed, int | float) else speed)],
            rank=whole("rank", rank),
            world_size=whole("world_size", world_size, 1),
            local_ranks=_ranks.sharing_this_host(),
            condition=where,
            columns=[columns] if isinstance(columns, str) else list(columns),
            skips=on_error == "skip",
            eager=bool(eager),
        )
        self._rows = LoaderRows.of(plan, {"features": features, **flags})
        names = dict.fromkeys([*self._rows.made_columns, *self._options.columns])
        self._options = self._options._replace(columns=list(names))
        self._format = format
        self.skipped = 0
        self.errors = []
        self._notices = 0
        self._position = Position(0)
        # Whether a loop has begun at that position, so that the next one is a new epoch.
        self._has_begun = False
        self._open()
        for warning in self._dataset.warnings():
            warn(warning)

    def _open(self) -> None:
        self._dataset = _native.Dataset(*self._rows.for_engine(), self._options)
        self._digests: tuple[str, str | None] | None = None
        self._counted: tuple[int, int] | None = None
        self._session: _native.Session | None = None
        self._process = os.getpid()
        # Which loop may go on: the latest, until something else moves the position.
        self._loop: object = None
        data = sys.modules.get("torch.utils.data")
        if data and hasattr(data.IterableDataset, "register"):
            data.IterableDataset.register(Loader)

    def _follow_ranks(self) -> None:
        """A loader may be made before its process group, or handed to spawned ranks."""
        rank, world_size = _ranks.place(*self._given_place)
        if (rank, world_size) == (self._options.rank, self._options.world_size):
            return
        if self._position.batch and not self._has_begun:
            raise RuntimeError("load the loader's state after the process group has started")
        self._options = self._options._replace(
            rank=rank, world_size=world_size, local_ranks=_ranks.sharing_this_host()
        )
        self._open()

    @property
    def rows(self) -> int:
        """How many rows all the ranks share."""
        return self._dataset.rows()

    @property
    def dim(self) -> int:
        """How many values a frame has."""
        return self._dataset.dim()

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next; from 0."""
        return self._position.epoch

    def __len__(self) -> int:
        """This rank's batches in the epoch."""
        self._follow_ranks()
        if self._counted is None or self._counted[0] != self.epoch:
            self._counted = self.epoch, self._dataset.batches(self.epoch)
        return self._counted[1]

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop this epoch. A state loaded within that epoch still holds."""
        if self._has_begun or epoch != self.epoch:
            self._move_to(Position(whole("epoch", epoch)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed over, as plain values."""
        place = {"version": STATE_VERSION, **self._position._asdict()}
        lengths = self._identity()[1]
        return {**place, "rank": self._options.rank, "order": self._order(), "lengths": lengths}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a saved place. Any rank's state will do."""
        if state.get("version") != STATE_VERSION:
            found = state.get("version")
            raise ValueError(f"this is no loader state that we know: its version is {found!r}")
        self._follow_ranks()
        for name, value in self._order().items():
            saved = state.get("order", {}).get(name)
            if saved != value:
                what = "other rows" if name == "ids" else f"{name}={saved!r}, not {value!r}"
                raise ValueError(f"the state was saved with {what}; set_epoch starts an epoch anew")
        position = Position(*(whole(name, state.get(name)) for name in Position._fields))
        if position.batch and state.get("lengths") != self._identity()[1]:
            raise ValueError(
                "a row's length has changed since the state was saved, as when a file breaks or is"
                " mended, and so have the batches; set_epoch starts an epoch anew"
            )
        is_own = state.get("rank") == self._options.rank
        self._move_to(position if is_own else position._replace(group=position.batch))

    def _order(self) -> dict[str, Any]:
        options = {name: getattr(self._options, name) for name in ORDER_OPTIONS}
        ids = self._identity()[0]
        return {**options, "speed": [*self._options.speed], "rows": self.rows, "ids": ids}

    def _identity(self) -> tuple[str, str | None]:
        self._digests = self._digests or self._dataset.digests()
        return self._digests

    def _move_to(self, position: Position) -> None:
        self._position, self._has_begun, self._loop = position, False, None

    def close(self) -> None:
        """Frees the threads, the workers and any cache. Another loop would start them again."""
        self._session = self._loop = None

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        if _ranks.is_dataloader_worker():
            raise RuntimeError(IN_A_WORKER)
        self._end_begun_epoch()
        self._follow_ranks()
        return self._epoch()

    def _end_begun_epoch(self) -> None:
        if self._has_begun:
            self._move_to(Position(self.epoch + 1))

    def _epoch(self) -> Iterator[Any]:
        if self._process != os.getpid():
            self._session, self._process = None, os.getpid()
        self._end_begun_epoch()
        start, process = self._position, self._process
        self._has_begun, self._loop = True, (loop := object())
        try:
            self._engine().seek(*start)
            while (batch := self._next()) is not None:
                yield batch
                del batch
                if self._loop is not loop:
                    raise RuntimeError("the loader was closed, moved or looped over within a loop")
                if process != os.getpid():
                    self._session, process = None, os.getpid()
                    self._process = process
                    self._engine().seek(*self._position)
        except BaseException as error:
            if self._loop is loop:
                self._leave(keeps_cache=isinstance(error, GeneratorExit | RowError))
            raise
        if self._position.batch == 0 and not self.errors:
            raise Error("no row is of a length that meets `where`, whatever its duration says")
        if self._position.batch == 0:
            raise Error(f"every row failed; the first was {self.errors[0]}")
        self._move_to(Position(self.epoch + 1))

    def _engine(self) -> _native.Session:
        self._session = self._session or _native.Session(self._dataset)
        return self._session

    def _leave(self, keeps_cache: bool) -> None:
        if self._session and keeps_cache and self._options.eager and self._process == os.getpid():
            self._session.stop()
        else:
            self._session = None

    def _next(self) -> Any:
        step, notices = self._engine().next()
        for warning in self._engine().take_warnings():
            warn(warning)
        for id, message, is_failure in notices:
            self._hear(id, message, is_failure)
        if step is None:
            return None
        batch = convert(step[0], self._format, self._options.columns)
        self._position = Position(self.epoch, *step[1:])
        return batch

    def _hear(self, id: str, message: str, is_failure: bool) -> None:
        if is_failure and not self._options.skips:
            raise RowError(message, id)
        if is_failure:
            self.skipped += 1
            if len(self.errors) < KEPT_ERRORS:
                self.errors.append(RowError(message, id))
        self._notices += 1
        if self._notices <= LOGGED_NOTICES:
            warn(f"skipped {message}" if is_failure else f"row {id!r}: {message}")
        if self._notices == LOGGED_NOTICES:
            warn("no more rows will be logged; `loader.skipped` counts those that fail")

    def __getitem__(self, index: object) -> NoReturn:
        # A DataLoader comes here if it does not know the loader for an IterableDataset.
        raise TypeError(
            "a pipeline.Loader has no indexes; for a DataLoader, import torch before making it,"
            " or with torch 2.1 or older, iterate over it directly"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if name not in ("_dataset", "_session")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
