"""How a function declares its types, in a module whose annotations are all strings."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import pipeline
import pyarrow as pa
import pytest
import typing_extensions

WORD = pa.struct({"word": pa.string(), "start": pa.float32()})


class Word(typing_extensions.TypedDict):
    word: str
    start: np.float32


class Words(TypedDict):
    words: list[Word] | None


def spell(row: NeverImported, start=1) -> Words:  # noqa: F821
    return {"words": [{"word": "a", "start": start}]}


spell.takes = None


class Annotated:
    takes = None

    def __call__(self, rows) -> list[Words]:
        return [spell(row) for row in rows]


class WithAttribute:
    takes = None
    outputs = Words

    def __call__(self, rows):
        return [spell(row) for row in rows]


class WithSchema:
    outputs = pa.schema({"words": pa.list_(WORD)})

    def __call__(self, row) -> dict[str, Any]:
        return spell(row)


def spell_in_parts(row) -> Iterator[Words]:
    yield spell(row)


def one_row():
    return pipeline.read([{"id": "a", "n": 1}])


@pytest.mark.parametrize(
    "add",
    [
        lambda flow: flow.map(spell),
        lambda flow: flow.map(lambda row: spell(row), outputs=WithSchema.outputs),
        lambda flow: flow.map(WithSchema),
        lambda flow: flow.flat_map(spell_in_parts),
        lambda flow: flow.infer(spell),
        lambda flow: flow.infer(functools.partial(spell, start=1.0)),
        lambda flow: flow.infer(Annotated),
        lambda flow: flow.infer(Annotated().__call__, takes=None),
        lambda flow: flow.infer(WithAttribute),
    ],
)
def test_each_way_to_declare_gives_the_same_column(add):
    words = add(one_row()).to_arrow()["words"]
    assert words.type == pa.list_(WORD) and words.to_pylist() == [[{"word": "a", "start": 1}]]


class Vague(TypedDict):
    score: Any


class WholeRow(TypedDict):
    id: str
    score: float


def test_an_annotation_is_never_a_reason_to_refuse_a_function():
    def vague(row) -> Vague:
        return {"score": 1}

    def whole(row) -> WholeRow:
        return {**row, "score": 1}

    assert one_row().map(vague).to_arrow()["score"].type == pa.int64()
    assert one_row().map(whole).to_arrow()["score"].type == pa.float64()


def test_a_stage_whose_type_is_defined_again_is_loaded_again():
    for kind, stored in [(int, pa.int64()), (float, pa.float64())]:

        class Stage:
            takes = None
            outputs = {"inner": TypedDict("Inner", {"x": kind})}  # noqa: UP013

            def __call__(self, rows):
                return [{"inner": {"x": 1}}] * len(rows)

        assert one_row().infer(Stage).to_arrow()["inner"].type == pa.struct({"x": stored})


def test_numpys_nanoseconds_are_times_and_not_integers():
    day = np.datetime64("2020-02-29", "ns")
    [row] = one_row().map(lambda row: {"one": day, "many": np.array([day])}).take()
    assert row["one"] == row["many"][0] == datetime.datetime(2020, 2, 29)
    with pytest.raises(pipeline.Error, match="datetime64, which no column can hold"):
        one_row().map(lambda row: {"finer": day + 1}).take()


def test_a_schema_is_that_of_the_rows_within_a_limit():
    flow = pipeline.read({"n": range(9)}).limit(3)
    flow = flow.map(lambda row: {"y": 1 if row["n"] < 5 else 0.5})
    assert flow.schema() == flow.to_arrow().schema == pa.table(flow).schema
