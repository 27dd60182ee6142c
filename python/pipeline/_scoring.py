"""Error rates of transcripts, and the normalizers that come before them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from . import _native

Normalizer = Literal["plain", "english", "basic", "none"]
Texts = str | Iterable[str | None]


@dataclass(frozen=True)
class ErrorCounts:
    """How hypotheses differ from their references, over all the `rows` that have both."""

    hits: int
    substitutions: int
    deletions: int
    insertions: int
    rows: int

    @property
    def rate(self) -> float:
        """The errors for each word or character of the references. With no rows, it is NaN."""
        errors = self.substitutions + self.deletions + self.insertions
        length = self.hits + self.substitutions + self.deletions
        return errors / max(length, 1) if self.rows else math.nan


def normalize_text(text: str, normalizer: Normalizer = "plain") -> str:
    """The text as it is scored. `"english"` and `"basic"` are Whisper's normalizers."""
    return _native.normalize_text(text, normalizer)


def word_errors(
    references: Texts, hypotheses: Texts, normalizer: Normalizer = "plain"
) -> ErrorCounts:
    """The counts of words, for two texts or two columns. A row with a missing text is left out."""
    pairs = pairs_of(references, hypotheses)
    counts = _native.count_errors(pairs, of_characters=False, normalizer=normalizer)
    return ErrorCounts(*counts, rows=len(pairs))


def character_errors(
    references: Texts, hypotheses: Texts, normalizer: Normalizer = "plain"
) -> ErrorCounts:
    """As `word_errors`, for characters. The spaces between words count too."""
    pairs = pairs_of(references, hypotheses)
    counts = _native.count_errors(pairs, of_characters=True, normalizer=normalizer)
    return ErrorCounts(*counts, rows=len(pairs))


def wer(references: Texts, hypotheses: Texts, normalizer: Normalizer = "plain") -> float:
    """The word error rate of two texts, or of two columns as one corpus."""
    return word_errors(references, hypotheses, normalizer).rate


def cer(references: Texts, hypotheses: Texts, normalizer: Normalizer = "plain") -> float:
    """The character error rate of two texts, or of two columns as one corpus."""
    return character_errors(references, hypotheses, normalizer).rate


def pairs_of(references: Texts, hypotheses: Texts) -> list[tuple[str, str]]:
    said = texts_of(references, "references")
    heard = texts_of(hypotheses, "hypotheses")
    if len(said) != len(heard):
        raise ValueError(f"there are {len(said)} references, but {len(heard)} hypotheses")
    pairs = zip(said, heard, strict=True)
    return [(first, second) for first, second in pairs if first is not None and second is not None]


def texts_of(column: object, name: str) -> list[str | None]:
    if isinstance(column, str):
        return [column]
    # PyArrow's columns yield scalars of its own.
    values = column.to_pylist() if hasattr(column, "to_pylist") else column
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a text or several, not {type(column).__name__}")
    texts: list[str | None] = []
    for row, value in enumerate(values):
        if not (isinstance(value, str) or is_missing(value)):
            raise TypeError(f"{name}[{row}] must be a text or None, not {type(value).__name__}")
        texts.append(value if isinstance(value, str) else None)
    return texts


def is_missing(value: object) -> bool:
    """pandas has NaN or its own NA in place of None."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"
