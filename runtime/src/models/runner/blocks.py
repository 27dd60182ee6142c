"""A block of rows for a function, and its answer. steps/function/block.rs has the other side."""

import array
import itertools
import pickle
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from .faults import MisuseError
from .link import Json
from .observing import is_same
from .packing import Packer

ADVICE = "its types were taken from its first rows, so give them with outputs="
# A row's results, or the exception that fails it.
Outcome = list[Mapping[str, Any]] | BaseException


class Answer(NamedTuple):
    """It is for the block's first rows, which may be fewer than all."""

    # How many results each row has.
    counts: "array.array[int]"
    errors: dict[int, BaseException]
    data: bytes
    # Whether `data` is Arrow's stream format, and not what a `Packer` makes.
    is_arrow: bool = False


def ones(count: int) -> "array.array[int]":
    return array.array("I", [1]) * count


def attempted(work: Callable[..., Any], given: Any, *rest: Any) -> Any:
    """The result or the exception. If `given` is an exception already, that is passed on."""
    try:
        return given if isinstance(given, BaseException) else work(given, *rest)
    except Exception as error:
        return error


class Block:
    def __init__(self, sent: Json, audio: bytearray, info: Json, *, is_declared: bool) -> None:
        self.data = sent["data"]
        self.audio = audio
        self.heard = info["takes_audio"]
        self.is_declared = is_declared
        self.declared = [name for name, _ in info["outputs"]]
        # These are the declared ones, or else those that the trial found.
        self.outputs = [name for name, _ in sent["columns"]["outputs"]]
        self.size: int = sent["columns"]["rows"]
        self.lengths: list[int] = sent["columns"]["lengths"]
        # In a trial, these are the names that no output may have. Otherwise this is None.
        self.reserved: list[str] | None = sent["columns"]["reserved"]
        makes_rows = info["makes_rows"] and self.reserved is None
        self.packer = Packer(sent["columns"]["outputs"], makes_rows)

    def clips(self) -> list[Any]:
        frames = sys.modules["numpy"].frombuffer(self.audio, "<f4")
        if self.heard["features"] != "waveform":
            frames = frames.reshape(-1, self.heard["dim"])
        ends = itertools.accumulate(self.lengths, initial=0)
        return [frames[start:end] for start, end in itertools.pairwise(ends)]

    def rows(self) -> list[Json]:
        """Each call gives new dicts, so one list can show what a function did to another."""
        try:
            rows: list[Json] = pickle.loads(self.data)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise MisuseError(f"Python can't hold one of its values: {error}") from None
        if self.heard:
            for row, clip in zip(rows, self.clips(), strict=True):
                row.update(audio=clip, sample_rate=self.heard["sample_rate"])
        return rows

    def observed(self, outcomes: list[str | BaseException]) -> Answer:
        """A trial's answer, whose one output describes each row's results."""
        [name] = self.packer.types
        return self.packed([[{name: seen}] if isinstance(seen, str) else seen for seen in outcomes])

    def packed(self, outcomes: list[Outcome], originals: list[Json] | None = None) -> Answer:
        """With `originals`, results may repeat their columns, and keep those that they omit."""
        errors = {
            at: error for at, error in enumerate(outcomes) if isinstance(error, BaseException)
        }
        kept = [[] if isinstance(results, BaseException) else results for results in outcomes]
        if originals is not None:
            for at, (results, original) in enumerate(zip(kept, originals, strict=False)):
                kept[at] = [self.own_values(result, original) for result in results]
        try:
            data = self.packer.pack(list(itertools.chain.from_iterable(kept)))
        except Exception:
            packs = []
            for at, results in enumerate(kept):
                try:
                    packs.append(self.packer.pack(results))
                except Exception as error:
                    errors[at] = self.with_advice(error)
                    kept[at] = []
            data = b"".join(packs)
        return Answer(array.array("I", map(len, kept)), errors, data)

    def replaced(self, columns: Container[str]) -> list[str]:
        """The outputs that take the place of some of these columns."""
        return [name for name in self.outputs if name in columns]

    def own_values(self, result: Mapping[str, Any], original: Json) -> Mapping[str, Any]:
        kept = {name: original[name] for name in self.replaced(original)}
        if "offset" in result and "duration" in result:
            # A recording's transcript is not that of any one stretch of it.
            kept.pop("text", None)
        return kept | {
            name: value
            for name, value in result.items()
            if name in self.packer.types or not is_copy(value, original, name)
        }

    def with_advice(self, error: Exception) -> Exception:
        if not isinstance(error, MisuseError):
            return error
        if str(error).endswith((" is nan", " is inf", " is -inf")):
            return MisuseError(f"{error}; give None where there is no number")
        return MisuseError(f"{error}; {'see its outputs=' if self.is_declared else ADVICE}")


def is_copy(value: Any, original: Json, name: str) -> bool:
    if name not in original:
        return False
    is_plain = type(value) in (str, int, float, bytes) and type(value) is type(original[name])
    return is_plain and value == original[name] or is_same(value, original[name])
