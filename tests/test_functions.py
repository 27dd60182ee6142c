"""Functions and classes as steps: what they get and give, their types, and their failures."""

import asyncio
import collections
import datetime
import decimal
import functools
import os
import signal
import time
from typing import TypedDict

import numpy as np
import pipeline
import pyarrow as pa
import pytest

from support import rows


def numbers(count):
    return pipeline.read(pa.table({"n": range(count)}))


def column(flow, name, **flags):
    return flow.to_arrow(**flags)[name].to_pylist()


def errors(table):
    pairs = zip(table["n"].to_pylist(), table["error"].to_pylist(), strict=True)
    return {n: error for n, error in pairs if error}


@pytest.mark.parametrize("placement", [{}, {"workers": 2}])
def test_each_kind_of_function_keeps_the_order_of_many_rows(placement):
    step = 3
    flow = (
        numbers(20_000)
        .map(lambda row: {"triple": step * row["n"]})
        .filter(lambda row: row["triple"] % 2 == 0)
        .flat_map(lambda row: [{"part": part} for part in range(row["n"] % 3)])
        .map_batches(lambda batch: {"sum": np.add(batch["triple"], batch["part"])})
    )
    table = flow.to_arrow(**placement)
    expected = [3 * n + part for n in range(0, 20_000, 2) for part in range(n % 3)]
    assert table["sum"].to_pylist() == expected
    assert len(set(table["id"].to_pylist())) == len(expected)


def test_a_row_has_the_inputs_own_typed_columns():
    given = {
        "id": 7,
        "text": "seven",
        "path": "not/a/recording",
        "blob": b"\0\xff",
        "tags": ["a", "b"],
        "place": {"x": 1.5},
        "when": datetime.datetime(2020, 2, 29, 12),
        "price": decimal.Decimal("1.25"),
    }
    flow = pipeline.read([given]).map(
        lambda row: {"wrong": [k for k in given if row[k] != given[k]]}
    )
    [row] = flow.to_arrow().to_pylist()
    assert row["wrong"] == []
    assert {name: row[name] for name in given} == given


def test_an_output_replaces_its_column_and_later_steps_see_that():
    flow = pipeline.read([{"n": n, "text": f"Row {n}"} for n in range(6)])
    flow = flow.map(lambda row: {"n": row["n"] / 2, "text": row["text"].upper()}).filter("n >= 2")
    table = flow.to_arrow()
    assert table.select(["n", "text"]).to_pydict() == {"n": [2.0, 2.5], "text": ["ROW 4", "ROW 5"]}
    assert not [name for name in table.column_names if name.startswith("input_")]


@pytest.mark.parametrize("method", ["map", "flat_map", "map_batches"])
def test_a_row_keeps_a_column_that_is_returned_only_for_others(method):
    def mend(row):
        return {"n": -1, "text": None} if row["n"] == 0 else {}

    def mend_batch(batch):
        return {name: [value] for name, value in mend(batch.to_pylist()[0]).items()}

    functions = {"map": mend, "flat_map": lambda row: [mend(row)], "map_batches": mend_batch}
    flow = pipeline.read({"n": [0, 1], "text": ["a", "b"]})
    table = getattr(flow, method)(functions[method], batch_size=1).to_arrow()
    assert table.select(["n", "text"]).to_pydict() == {"n": [-1, 1], "text": [None, "b"]}


def test_a_job_filters_on_the_replaced_column_and_not_the_inputs(out):
    numbers(10).map(lambda row: {"n": 9 - row["n"]}).filter("n < 3").write(out)
    assert [(row["id"], row["n"]) for row in rows(out)] == [("8", 2), ("9", 1), ("10", 0)]


def test_functions_are_counted_and_timed_as_steps(out):
    flow = numbers(100).filter(lambda row: 1 / (row["n"] - 1) > 0.1)
    steps = flow.flat_map(lambda row: [{"x": 1}, {"x": 2}]).write(out)["steps"]
    counts = [[step[name] for name in ("took", "gave", "dropped", "failed")] for step in steps]
    assert counts == [[100, 9, 90, 1], [9, 18, 0, 0]]
    assert all(step["seconds"] > 0 for step in steps)


def test_a_function_that_no_row_reaches_gives_an_empty_table(caplog):
    assert numbers(50).filter("n < 0").map(lambda row: {"x": 1}).to_arrow().num_rows == 0
    assert "no row reaches" in caplog.text


def test_mistakes_about_audio_are_named(corpus, caplog):
    def length(row):
        return {"length": len(row["audio"])}

    flow = pipeline.read(corpus.manifest).limit(2)
    with pytest.raises(pipeline.Error, match='takes="waveform" gives it the audio'):
        flow.map(length).count()
    misplaced = pipeline.read(corpus.manifest, audio_root=corpus.folder / "clips").limit(2)
    with pytest.raises(pipeline.Error, match=r"failed before python:length .*00\.wav"):
        misplaced.map(length, takes="waveform").filter("length > 0").count()
    flow.map(lambda row: {"path": "other.wav"}).map(length, takes="waveform").count()
    assert "gives `path`, but later steps still hear" in caplog.text


def test_a_function_may_hand_back_the_whole_row():
    names = ["ann"] * 99 + [" bob "]
    source = pa.table(
        {"small": pa.array(range(100), pa.int8()), "name": names, "gap": [np.nan] * 100}
    )

    def tidy(row):
        row["name"] = row["name"].strip()
        row["double"] = 2 * row["small"]
        return row

    table = pipeline.read(source).map(tidy).to_arrow(on_error="raise")
    assert table["small"].equals(source["small"])
    assert table["name"].to_pylist() == ["ann"] * 99 + ["bob"]
    assert table["double"].to_pylist() == list(range(0, 200, 2))


def test_the_tables_own_columns_cannot_be_changed():
    with pytest.raises(ValueError, match='an output can\'t be named "id"'):
        numbers(3).map(lambda row: {"id": "new"}).to_arrow()


def test_functions_hear_audio_and_cut_it(corpus):
    def halves(row):
        half = len(row["audio"]) / row["sample_rate"] / 2
        yield {"offset": 0.0, "duration": half, "side": "left"}
        yield {"offset": half, "duration": half, "side": "right"}

    flow = pipeline.read(corpus.manifest).flat_map(halves, takes="waveform")
    flow = flow.map(lambda row: {**row, "first": round(row["audio"][0] * 32768)}, takes="waveform")
    flow = flow.map_batches(
        lambda batch: {"frames": [len(clip) for clip in batch["audio"]]},
        takes="kaldi",
        batch_format="numpy",
    )
    made = flow.to_arrow().to_pylist()
    assert [row["id"] for row in made if row["error"]] == ["007", "021"]
    good = [(n, clip) for n, clip in enumerate(corpus.samples) if n not in corpus.bad]
    assert [(row["id"], row["first"], row["frames"]) for row in made if not row["error"]] == [
        (f"{n:03}#{part}", clip[part * len(clip) // 2], 1 + (len(clip) // 2 - 400) // 160)
        for n, clip in good
        for part in (0, 1)
    ]


def test_a_part_that_repeats_its_parent_is_not_cut(corpus):
    flow = pipeline.read(corpus.manifest).limit(2)
    flow = flow.flat_map(lambda row: [{**row, "copy": copy} for copy in (1, 2)], takes="waveform")
    made = flow.to_arrow(on_error="raise").to_pylist()
    texts = [record["text"] for record in corpus.records[:2]]
    assert [(row["text"], row["copy"]) for row in made] == [(t, c) for t in texts for c in (1, 2)]


@pytest.mark.parametrize(
    ("batch_format", "function"),
    [
        ("pyarrow", lambda batch: batch.append_column("half", [batch["n"].to_numpy() / 2])),
        ("numpy", lambda batch: batch | {"half": batch["n"] / 2}),
        ("pandas", lambda batch: batch.assign(half=batch["n"] / 2)),
    ],
)
def test_batches_come_in_each_format(batch_format, function):
    table = numbers(500).map_batches(function, batch_format=batch_format).to_arrow()
    assert table["half"].to_pylist() == [n / 2 for n in range(500)]
    assert table["n"].to_pylist() == list(range(500))


def test_a_matrix_is_a_column_of_fixed_lists_and_batches_keep_to_their_size():
    def embed(batch):
        return {
            "vector": np.outer(batch["n"], [1, 2]).astype("f4"),
            "of": [len(batch)] * len(batch),
        }

    table = numbers(1000).map_batches(embed, batch_size=10).to_arrow()
    assert table["vector"].type == pa.list_(pa.float32(), 2)
    assert table["vector"].to_pylist() == [[n, 2 * n] for n in range(1000)]
    assert max(table["of"].to_pylist()) == 10


def test_batches_are_as_large_as_asked(out):
    flow = numbers(1000).map_batches(
        lambda batch: {"of": [len(batch)] * len(batch)}, batch_size=300
    )
    flow.write(out)
    assert column(flow, "of") == [row["of"] for row in rows(out)] == [300] * 900 + [100] * 100


def test_a_batch_must_keep_its_number_of_rows():
    with pytest.raises(pipeline.Error, match="returned 1 rows for 5.*use filter or flat_map"):
        numbers(5).map_batches(lambda batch: batch.slice(0, 1)).to_arrow()


def test_a_sorted_frame_is_refused_and_matrices_may_differ_in_shape():
    def sort(batch):
        return batch.sort_values("n", ascending=False).eval("m = n")[["m"]]

    with pytest.raises(pipeline.Error, match="not in the rows' order"):
        numbers(5).map_batches(sort, batch_format="pandas").to_arrow()
    flow = numbers(3).map_batches(lambda batch: {"m": [np.eye(n.as_py()) for n in batch["n"]]})
    assert column(flow, "m") == [np.eye(n).tolist() for n in range(3)]


class Counter:
    def __init__(self, log, *, start, device):
        with open(log, "a") as file:
            print(os.getpid(), device, file=file)
        self.start = start

    def __call__(self, row):
        return {"count": self.start + row["n"], "pid": os.getpid()}


def test_a_class_is_built_once_in_each_process_and_kept_between_calls(tmp_path):
    log = tmp_path / "log"
    keywords = {"init_args": [log], "init_kwargs": {"start": 10}, "replicas": 2, "device": "cpu"}
    flow = numbers(3000).map(Counter, **keywords)
    for _ in range(2):
        assert column(flow, "count") == list(range(10, 3010))
    assert [line.split()[1] for line in log.read_text().splitlines()] == ["cpu", "cpu"]


class Doubler:
    takes = None
    outputs = {"scaled": int}

    def __init__(self, factor=2):
        self.factor = factor

    def __call__(self, batch):
        return [self.factor * row["n"] for row in batch]


def test_a_stage_may_be_given_as_a_class_or_an_object():
    assert column(numbers(3).infer(Doubler), "scaled") == [0, 2, 4]
    assert column(numbers(3).infer(Doubler(5)), "scaled", workers=1) == [0, 5, 10]
    assert column(numbers(3).infer(Doubler, init_args=[7]), "scaled") == [0, 7, 14]


@pytest.mark.parametrize("streams", [16, 100])
def test_async_calls_overlap_up_to_their_streams(streams):
    state = collections.Counter()

    async def call(row):
        state["now"] += 1
        state["most"] = max(state["most"], state["now"])
        await asyncio.sleep(0.3)
        state["now"] -= 1
        return {"most": state["most"], "same": row["n"]}

    table = numbers(3 * streams).map(call, streams=streams).to_arrow()
    assert table["same"].to_pylist() == list(range(3 * streams))
    assert max(table["most"].to_pylist()) == streams


def test_a_lambda_that_returns_a_coroutine_is_awaited():
    async def is_even(number):
        return number % 2 == 0

    assert column(numbers(6).filter(lambda row: is_even(row["n"])), "n") == [0, 2, 4]


def test_a_slow_function_gets_a_process_for_each_thread():
    def wait(row):
        # Rows turn slow only after blocks have grown large.
        time.sleep(0.02 * (row["n"] >= 3000))
        return {"pid": os.getpid()}

    assert len(set(column(numbers(3200).map(wait), "pid", threads=3)[3000:])) == 3


def test_a_function_that_is_defined_again_leaves_no_process_behind():
    pids = []
    for version in range(4):
        flow = numbers(2).map(lambda row, version=version: {"v": version, "pid": os.getpid()})
        [row, _] = flow.to_arrow(threads=1).to_pylist()
        assert row["v"] == version
        pids.append(row["pid"])
    assert [os.path.exists(f"/proc/{pid}") for pid in pids] == [False, False, False, True]


def test_a_function_of_plain_rows_imports_no_large_package():
    def imported(row):
        import sys

        return {"found": sorted({"numpy", "pyarrow", "pandas", "pipeline"} & set(sys.modules))}

    assert column(numbers(1).map(imported, outputs={"found": list[str]}), "found") == [[]]


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (lambda n: 0 if n < 200 else 0.5, pa.float64()),
        (lambda n: 1 if n < 5 else n / 2, pa.float64()),
        (lambda n: None if n < 1500 else n, pa.int64()),
        (lambda n: [] if n < 100 else [b"x"], pa.list_(pa.binary())),
        (lambda n: None, pa.string()),
        (lambda n: n % 2 == 0, pa.bool_()),
        (lambda n: {"a": n, "b": [n / 2]}, pa.struct({"a": "int64", "b": pa.list_(pa.float64())})),
        (lambda n: datetime.date(2020, 1, 1 + n % 28), pa.date32()),
    ],
)
def test_types_are_inferred_and_no_value_is_lost(value, kind):
    made = numbers(2000).map(lambda row: {"value": value(row["n"])}).to_arrow(on_error="raise")
    assert made["value"].type == kind
    assert made["value"].to_pylist() == [value(n) for n in range(2000)]


def test_an_array_keeps_its_type_of_number():
    table = numbers(3).map(lambda row: {"vector": np.full(2, row["n"], "f4")}).to_arrow()
    assert table["vector"].type == pa.list_(pa.float32())
    assert table["vector"].to_pylist() == [[0, 0], [1, 1], [2, 2]]


def test_the_trial_looks_past_rows_that_are_filtered_failed_or_empty():
    def late(row):
        assert row["n"] >= 1600
        return [{"half": row["n"] / 2}] * (row["n"] >= 1900)

    table = numbers(2000).filter("n >= 1500").flat_map(late).to_arrow(on_error="skip")
    assert table["half"].to_pylist() == [n / 2 for n in range(1900, 2000)]


def test_a_later_misfit_fails_its_row_and_names_outputs():
    odd = {100: {"x": 0.5}, 200: {"x": 1, "y": 2}, 300: {"x": "one"}, 400: None}
    table = numbers(500).map(lambda row: odd.get(row["n"], {"x": 1})).to_arrow()
    failed = errors(table)
    assert list(failed) == list(odd)
    assert all("outputs=" in failed[n] for n in (100, 200, 300))
    assert "'y'" in failed[200] and "should give a dict" in failed[400]
    assert table["x"].to_pylist() == [None if n in odd else 1 for n in range(500)]


def test_a_fraction_in_a_batch_of_integers_fails_only_its_row():
    def mostly_whole(batch):
        return {"x": [0.5 if n == 700 else 1 for n in batch["n"].to_pylist()]}

    table = numbers(1000).map_batches(mostly_whole).to_arrow()
    assert list(errors(table)) == [700]
    assert table["x"].to_pylist() == [None if n == 700 else 1 for n in range(1000)]


def test_a_function_of_one_row_has_no_batch_to_tune():
    tuned = numbers(2000).map(lambda row: {"x": 1}).tune(budget="5s")
    assert "replicas" in tuned and "batch_size" not in tuned


class Score(TypedDict):
    score: float


def test_declared_types_need_no_trial(tmp_path):
    log = tmp_path / "log"

    def annotated(row) -> Score:
        with open(log, "a") as file:
            print(row["n"], file=file)
        return {"score": 1}

    def loosely(row) -> dict[str, float]:
        return {"loose": 1}

    flow = numbers(5).map(annotated).map(lambda row: row["n"], outputs={"small": pa.int8()})
    schema = flow.to_arrow().schema
    assert [schema.field(name).type for name in ("score", "small")] == [pa.float64(), pa.int8()]
    assert sorted(log.read_text().split()) == list("01234")
    assert numbers(5).map(loosely).to_arrow()["loose"].type == pa.float64()


def test_a_function_that_always_fails_stops_the_flow_with_its_cause():
    with pytest.raises(pipeline.Error, match=r"all of the 50 rows.*KeyError: 'm' \(test_functions"):
        numbers(50).map(lambda row: {"x": row["m"]}).filter("x > 1").to_arrow()


def fragile(number):
    if number in (5, 2500):
        raise ValueError(f"bad {number}")
    if number == 1000:
        open("/no/such/file")  # noqa: SIM115
    return number


@pytest.mark.parametrize("method", ["map", "map_batches", "filter"])
def test_an_exception_fails_only_its_row_and_names_its_line(method):
    functions = {
        "map": lambda row: {"same": fragile(row["n"])},
        "map_batches": lambda batch: {"same": [fragile(n) for n in batch["n"].to_pylist()]},
        "filter": lambda row: fragile(row["n"]) >= 0,
    }
    table = getattr(numbers(3000), method)(functions[method]).to_arrow()
    failed = errors(table)
    assert table["n"].to_pylist() == list(range(3000))
    assert list(failed) == [5, 1000, 2500]
    line = fragile.__code__.co_firstlineno + 2
    assert failed[2500].endswith(f"ValueError: bad 2500 (test_functions.py:{line})")
    assert "FileNotFoundError" in failed[1000]


@pytest.mark.parametrize(
    "crash",
    [functools.partial(os._exit, 3), functools.partial(signal.raise_signal, signal.SIGSEGV)],
)
def test_a_crash_fails_only_its_row(crash):
    def risky(row):
        return crash() if row["n"] == 2345 else {"same": row["n"]}

    table = numbers(4000).map(risky).to_arrow()
    [(n, error)] = errors(table).items()
    assert n == 2345 and "keeps stopping" in error
    assert table["same"].to_pylist() == [None if n == 2345 else n for n in range(4000)]


def test_a_server_that_is_away_for_a_moment_fails_no_row(tmp_path):
    marker = tmp_path / "away since"

    def ask(row):
        if row["n"] == 50 and not marker.exists():
            marker.touch()
        if marker.exists() and time.time() - marker.stat().st_mtime < 1:
            raise ConnectionRefusedError
        return {"same": row["n"]}

    assert column(numbers(100).map(ask), "same", on_error="raise") == list(range(100))


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda flow: flow.map("upper(text)"), "takes a function"),
        (lambda flow: flow.map(dict), "class with __call__"),
        (lambda flow: flow.map(len, init_args=[1]), "for a class"),
        (lambda flow: flow.map(Counter, init_args="log"), "list of arguments"),
        (lambda flow: flow.map(len, concurrency=2), "'concurrency'.* takes, .* replicas"),
        (lambda flow: flow.map(len, outputs=["x"]), "type of each column"),
        (lambda flow: flow.map_batches(len, batch_format="torch"), "pyarrow, numpy, pandas"),
    ],
)
def test_the_wrong_kind_of_argument_is_refused_at_once(add, message):
    with pytest.raises(TypeError, match=message):
        add(numbers(1))
