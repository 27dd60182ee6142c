"""Values keep their types on their way into a Python stage, and out of it."""

import datetime as dt
import json
import random
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inline_stages import numbers, write_module
from support import refusal, rows, run, sql

IMPORTS = """
import datetime as dt, pickle
from decimal import Decimal
from typing import TypedDict
import numpy as np, pyarrow as pa
class Word(TypedDict):
    word: str
    start: float
"""
NOON = dt.datetime(2020, 2, 29, 12, 0, 0, 123456)
WORD = pa.struct({"word": pa.string(), "start": pa.float64()})

# For each type: its column, values with what is stored of them, and values that fail their rows.
TYPES = {
    "bytes": (pa.binary(), {r"b'\0\xff'": b"\0\xff", "memoryview(b'')": b""}, ["'a'", "3", "[1]"]),
    "list": (
        pa.list_(pa.float32()),
        {"np.arange(6, dtype='f4')[::2]": [0, 2, 4], "np.ones(1, '>f8')": [1], "np.ones(0)": []},
        [
            "np.ones((1, 1))",
            "np.array([np.inf], 'f4')",
            "np.array([1e39])",
            "[-1e39]",
            "np.float32(1)",
        ],
    ),
    "list[list[int]]": (
        pa.list_(pa.list_(pa.int64())),
        {"[[1], [], None]": [[1], [], None], "np.eye(2, dtype='u1')": [[1, 0], [0, 1]]},
        ["[1]", "[[None]]", "np.ones((1, 1))", "np.full((1, 1), 2**63, 'u8')"],
    ),
    "list[int | None]": (pa.list_(pa.int64()), {"[None, 1]": [None, 1]}, ["[True]"]),
    "list[Word]": (
        pa.list_(WORD),
        {"[{'word': 'é'}, None]": [{"word": "é", "start": None}, None]},
        ["[{'wrod': 'a'}]", "['a']", "[{'start': 'a'}]"],
    ),
    "{'word': str, 'start': float}": (WORD, {"{'start': 1}": {"word": None, "start": 1}}, ["[]"]),
    "dt.datetime": (
        pa.timestamp("us"),
        {
            "dt.datetime(1, 1, 1)": dt.datetime(1, 1, 1),
            "dt.datetime.fromisoformat('2020-02-29 14:00:00.123456+02:00')": NOON,
        },
        ["dt.date(2020, 1, 1)", "'2020-01-01'"],
    ),
    "dt.date": (pa.date32(), {"dt.date(1969, 1, 2)": dt.date(1969, 1, 2)}, ["dt.datetime.min"]),
    "dt.time": (pa.time64("us"), {"dt.time.max": dt.time.max}, ["dt.time(tzinfo=dt.UTC)"]),
    "dt.timedelta": (
        pa.duration("us"),
        {"dt.timedelta(-1, 2, 3)": dt.timedelta(-1, 2, 3)},
        ["dt.timedelta.max", "1"],
    ),
    "pa.timestamp('s', 'UTC')": (
        pa.timestamp("ms", "UTC"),
        {"dt.datetime(2001, 1, 1, tzinfo=dt.UTC)": dt.datetime(2001, 1, 1, tzinfo=dt.UTC)},
        ["dt.datetime(2001, 1, 1)"],
    ),
    "pa.decimal128(38, 2)": (
        pa.decimal128(38, 2),
        {"Decimal('-1.5')": Decimal("-1.50"), "10**36 - 1": 10**36 - 1},
        ["Decimal('0.001')", "10**36", "Decimal('NaN')", "Decimal('1e999999')", "0.5"],
    ),
    "pa.list_(pa.float16(), 2)": (
        pa.list_(pa.float16(), 2),
        {"np.array([0.5, -2])": [0.5, -2], "(1, None)": [1, None]},
        ["[1.0]", "np.ones(3)", "[1e5, 0.0]", "[2049, 0]"],
    ),
    "np.uint8": (pa.uint8(), {"255": 255, "np.int64(0)": 0}, ["256", "-1"]),
    "pa.large_list(pa.large_string())": (pa.list_(pa.string()), {"['a']": ["a"]}, ["[b'a']"]),
}


def evaluator(tmp_path, declared):
    body = "def stage(row): return {'value': eval(row['text'])}\nstage.takes = 'text'\n"
    return write_module(tmp_path, f"{IMPORTS}{body}stage.outputs = {{'value': {declared}}}")


@pytest.mark.parametrize("declared", TYPES)
def test_a_value_is_stored_in_its_type_or_fails_its_row(tmp_path, out, declared):
    column, stored, refused = TYPES[declared]
    (tmp_path / "in.txt").write_text("\n".join(["None", *stored, *refused]))
    run(tmp_path / "in.txt", out, *evaluator(tmp_path, declared))
    found = rows(out)
    assert pq.read_table(out).schema.field("value").type == column
    assert [row["value"] for row in found] == [None, *stored.values(), *[None] * len(refused)]
    failed = ["its output value" in (row["error"] or "") for row in found]
    assert failed == [False] * (1 + len(stored)) + [True] * len(refused)
    assert run(tmp_path / "in.txt", out, *evaluator(tmp_path, declared), "--verify")["run"] is None


@pytest.mark.parametrize("declared", ["dict", "{}", "Decimal", "pa.map_(pa.int8(), pa.int8())"])
def test_a_type_that_no_column_has_is_refused(tmp_path, out, declared):
    said = refusal("run", numbers(tmp_path, 1), "-o", out, *evaluator(tmp_path, declared))
    assert "its output value" in said and "is no type for a column" in said


def random_type(draw, depth=0):
    """A PyArrow type, and a function that draws a value of it."""
    moment = lambda: NOON + dt.timedelta(microseconds=draw.randrange(-(10**15), 10**15))  # noqa: E731
    leaves = [
        (pa.bool_(), lambda: draw.random() < 0.5),
        (pa.int16(), lambda: draw.randrange(-(2**15), 2**15)),
        (pa.int64(), lambda: draw.randrange(-(2**63), 2**63)),
        (pa.uint64(), lambda: draw.getrandbits(64)),
        (pa.float32(), lambda: float(np.float32(draw.gauss()))),
        (pa.float64(), draw.gauss),
        (pa.string(), lambda: "".join(draw.choices('a"\\\n雨', k=draw.randrange(4)))),
        (pa.binary(), lambda: draw.randbytes(draw.randrange(4))),
        (pa.date32(), lambda: moment().date()),
        (pa.time64("us"), lambda: moment().time()),
        (pa.duration("ns"), lambda: moment() - NOON),
        (pa.timestamp("us"), moment),
        (pa.timestamp("ns", "-03:30"), lambda: moment().replace(tzinfo=dt.UTC)),
        (pa.decimal128(12, 3), lambda: Decimal(draw.randrange(-(10**11), 10**11)).scaleb(-3)),
    ]
    shape = draw.choice(["leaf", "list", "fixed", "struct"] if depth < 3 else ["leaf"])
    if shape == "leaf":
        kind, value = draw.choice(leaves)
    elif shape == "struct":
        members = {name: random_type(draw, depth + 1) for name in "ab"}
        kind = pa.struct({name: member[0] for name, member in members.items()})
        value = lambda: {name: member[1]() for name, member in members.items()}  # noqa: E731
    else:
        item_kind, item = random_type(draw, depth + 1)
        kind = pa.list_(item_kind, 2 if shape == "fixed" else -1)
        value = lambda: [item() for _ in range(2 if shape == "fixed" else draw.randrange(4))]  # noqa: E731
    return kind, lambda: None if draw.random() < 0.15 else value()


@pytest.mark.parametrize("placement", [[], ["--workers", 2]])
def test_random_nested_values_come_back_as_they_went(tmp_path, out, placement):
    draw = random.Random(len(placement))
    kinds = {f"c{number}": random_type(draw) for number in range(40)}
    columns = {
        name: pa.array([it() for _ in range(70)], kind) for name, (kind, it) in kinds.items()
    }
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "in.parquet")
    source = f"""
    import pyarrow.parquet as pq
    SCHEMA = pq.read_schema("{tmp_path}/in.parquet")
    def stage(row): return {{f"{{name}}_again": row[name] for name in SCHEMA.names}}
    stage.takes = None
    stage.outputs = {{f"{{field.name}}_again": field.type for field in SCHEMA}}
    """
    summary = run(tmp_path / "in.parquet", out, *write_module(tmp_path, source), *placement)
    assert (summary["rows"], summary["errors"]) == (70, 0)
    found = pq.read_table(out)
    for name in kinds:
        assert found[f"{name}_again"].type == table[name].type
        assert found[f"{name}_again"].to_pylist() == table[name].to_pylist()


@pytest.mark.quick
def test_an_inputs_columns_are_pythons_own_values(tmp_path, out):
    paris = NOON.replace(tzinfo=ZoneInfo("Europe/Paris"))
    given = {
        "png": (b"\x89PNG", pa.large_binary()),
        "tags": (["a", None], pa.large_list(pa.string())),
        "box": ({"x": 1, "at": NOON}, pa.struct({"x": pa.int8(), "at": pa.timestamp("ns")})),
        "label": ("cat", pa.dictionary(pa.int8(), pa.string())),
        "counts": ({"a": 1}, pa.map_(pa.string(), pa.int32())),
        "taken": (paris, pa.timestamp("us", "Europe/Paris")),
        "price": (Decimal("1.20"), pa.decimal128(5, 2)),
        "vector": ([0.5, 2], pa.list_(pa.float32(), 2)),
    }
    columns = {name: pa.array([value], kind) for name, (value, kind) in given.items()}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    source = """
    import sys
    def seen(row) -> list[str]:
        assert "pyarrow" not in sys.modules
        return [f"{name}={value!r}" for name, value in row.items()]
    seen.takes = None
    """
    run(tmp_path / "in.parquet", out, *write_module(tmp_path, source, "seen"))
    expected = {name: value for name, (value, _) in given.items()}
    expected["vector"] = np.array([0.5, 2], "f4")
    [row] = rows(out)
    assert {f"{name}={value!r}" for name, value in expected.items()} <= set(row["seen"])


def test_a_time_that_python_cant_hold_fails_only_its_row(tmp_path, out):
    days = pa.array([0, 2**30, 1], pa.int32()).cast(pa.date32())
    pq.write_table(pa.table({"day": days}), tmp_path / "in.parquet")
    source = "def year(row) -> int: return row['day'].year\nyear.takes = None"
    run(tmp_path / "in.parquet", out, *write_module(tmp_path, source, "year"))
    found = pq.read_table(out, columns=["year", "error"]).to_pydict()
    assert found["year"] == [1970, None, 1970] and "Python can't hold" in found["error"][1]


def test_a_stage_with_no_packages_has_every_python_type(tmp_path, out):
    pq.write_table(
        pa.table({"vector": pa.array([[1, 2]], pa.list_(pa.float16(), 2))}), tmp_path / "in.parquet"
    )
    source = """
    import datetime, sys
    sys.modules["numpy"] = sys.modules["pyarrow"] = None
    def stage(row): return {"copy": row["vector"], "file": {"data": b"a", "day": datetime.date.min}}
    stage.takes = None
    stage.outputs = {"copy": list, "file": {"data": bytes, "day": datetime.date}}
    """
    run(tmp_path / "in.parquet", out, *write_module(tmp_path, source))
    [row] = rows(out)
    assert (row["copy"], row["file"]) == ([1, 2], {"data": b"a", "day": dt.date.min})


def test_streamed_bytes_and_lists_are_joined_and_other_types_keep_the_last(tmp_path, out):
    source = """
    import pyarrow as pa, torch
    class stage:
        takes = "text"
        outputs = {"data": bytes, "pairs": list[list], "last": pa.list_(pa.float32(), 1)}
        def __call__(self, rows):
            for step in range(3):
                for index, row in enumerate(rows):
                    vector = torch.tensor([step], dtype=torch.bfloat16, requires_grad=True)
                    result = {"data": bytes([step]), "pairs": vector[None], "last": vector}
                    yield index, result if step < int(row["text"]) else {"data": None}
    """
    run(numbers(tmp_path, 4), out, *write_module(tmp_path, source))
    assert [(row["data"], row["pairs"], row["last"]) for row in rows(out)] == [
        (None, None, None),
        (b"\0", [[0]], [0]),
        (b"\0\1", [[0], [1]], [1]),
        (b"\0\1\2", [[0], [1], [2]], [2]),
    ]


def test_sql_reads_a_stages_structs(tmp_path):
    flags = evaluator(tmp_path, "list[Word]")
    query = """SELECT infer('[{"word": "a", "start": 1.5}]').value[1].start AS start"""
    assert sql(query, *flags) == [{"start": 1.5}]


def test_a_job_stores_the_first_types_under_their_first_names(tmp_path, out):
    """A job that was begun with these resumes only while their names stay."""
    source = """
    def stage(row): return {}
    stage.takes = "text"
    types = [str, int, float, bool, list, list[float], list[int], list[str]]
    stage.outputs = dict(zip("abcdefgh", types))
    """
    run(numbers(tmp_path, 1), out, *write_module(tmp_path, source))
    [model] = json.loads((out / "__job/job.json").read_text())["settings"]["models"]
    kinds = ["text", "integer", "float", "boolean", "floats", "doubles", "integers", "texts"]
    assert model["outputs"] == [[list(pair) for pair in zip("abcdefgh", kinds, strict=True)], None]
    assert "makes_rows" not in model
