"""Tables as inputs: their types, their shards, and their size."""

import datetime as dt
import gzip
import json
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from corpora import CLIPS, RATE, decode, inspect, samples_of, write_lines
from support import refusal, rows, run, sql

STAGE = """\
class Size:
    takes = None
    outputs = {"size": int}

    def __call__(self, rows):
        images = [row.get("image") or {"bytes": b""} for row in rows]
        return [{"size": len(image["bytes"])} for image in images]
"""
NOON = dt.datetime(2024, 2, 29, 12, 0, 0, 5)
TYPES = {
    "i8": (pa.int8(), -128),
    "u64": (pa.uint64(), 2**64 - 1),
    "f32": (pa.float32(), 0.1),
    "large": (pa.large_string(), "é"),
    "view": (pa.string_view(), "longer than twelve bytes"),
    "blob": (pa.binary(), b"\xff\0"),
    "large_blob": (pa.large_binary(), b"\xfe"),
    "blob_view": (pa.binary_view(), b"\xfd" * 20),
    "hash": (pa.binary(2), b"ab"),
    "tags": (pa.list_(pa.string()), ["a", None]),
    "long_list": (pa.large_list(pa.large_list(pa.int32())), [[1], None, []]),
    "vector": (pa.list_(pa.float32(), 2), [0.5, 2.0]),
    "image": (pa.struct({"bytes": pa.binary(), "path": pa.string()}), {"bytes": b"PNG"}),
    "counts": (pa.map_(pa.int32(), pa.string()), [(1, "a"), (2, None)]),
    "label": (pa.dictionary(pa.int8(), pa.string()), "cat"),
    "day": (pa.date32(), NOON.date()),
    "clock": (pa.time64("us"), NOON.time()),
    "moment": (pa.timestamp("us", "Asia/Tokyo"), NOON),
    "wait": (pa.duration("ns"), dt.timedelta(days=1, microseconds=1)),
    "price": (pa.decimal128(9, 2), Decimal("-1.50")),
    "nothing": (pa.null(), None),
}


@pytest.fixture
def size(tmp_path):
    """The flags of a stage that needs neither audio nor text."""
    (tmp_path / "size.py").write_text(STAGE)
    return ["--model", f"python:{tmp_path}/size.py:Size"]


def typed_table(count=70):
    def column(kind, value):
        return pa.array([None if row % 3 == 1 else value for row in range(count)], kind)

    return pa.table({name: column(*typed) for name, typed in TYPES.items()})


def assert_has_columns(found, expected):
    for name in expected.column_names:
        assert found[name].type == expected[name].type, name
        assert found[name].to_pylist() == expected[name].to_pylist(), name


def write_jsonl(path, records):
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_every_type_reaches_a_stage_and_the_output(name, tmp_path, out, size):
    table = typed_table()
    write = pq.write_table if name == "a.parquet" else pyarrow.feather.write_feather
    write(table, tmp_path / name)
    run(tmp_path / name, out, *size, "--shard-rows", 50)
    found = pq.read_table(out)
    assert_has_columns(found, table)
    assert found["size"].to_pylist()[:3] == [3, 0, 3]
    assert run(tmp_path / name, out, *size, "--verify")["run"] is None


def test_types_cross_the_network_beside_audio(corpus, out):
    table = typed_table(40).append_column("path", [[it["path"] for it in corpus.records]])
    pq.write_table(table, corpus.folder / "a.parquet")
    (corpus.folder / "hears.py").write_text(STAGE.replace("None", '"waveform"'))
    flags = ["--model", f"python:{corpus.folder}/hears.py:Size", "--placement", "lazy_feed"]
    assert run(corpus.folder / "a.parquet", out, *flags, "--workers", 1)["errors"] == 2
    assert_has_columns(pq.read_table(out), table)


def test_filters_and_sql_see_types(tmp_path, out, size):
    source = tmp_path / "a.parquet"
    pq.write_table(typed_table(12).append_column("id", [list(range(12))]), source)
    condition = "id > 8 AND day = DATE '2024-02-29' AND price < 0 AND array_has(tags, 'a')"
    run(source, out, *size, "--where", condition)
    assert [row["id"] for row in rows(out)] == [9, 11]
    found = sql(f"SELECT id FROM read_manifest('{source}') WHERE {condition}")
    assert found == [{"id": 9}, {"id": 11}]


def test_names_that_mean_something_beside_audio_are_ordinary_without_it(tmp_path, out, size):
    columns = {"id": pa.array([7, None], pa.int32()), "text": ["", None], "prompt": ["a", "b"]}
    columns |= {"path": ["/docs/a.pdf", None], "line": [3, 4], "offset": ["x", "y"], "_id": [1, 2]}
    columns |= {"duration": [dt.timedelta(days=1), None]}
    table = pa.table(columns)
    pq.write_table(table.append_column("error", [["timeout", None]]), tmp_path / "a.parquet")
    assert run(tmp_path / "a.parquet", out, *size, "--where", "line > 0")["errors"] == 0
    found = pq.read_table(out)
    assert_has_columns(found, table)
    assert found["input_error"].to_pylist() == ["timeout", None]


@pytest.mark.parametrize("name", ["path", "document"])
def test_a_filter_alone_writes_a_table_that_has_no_audio(name, tmp_path, out):
    table = pa.table({"id": [1, 2], name: ["a.pdf", "b.pdf"], "page": [b"%PDF", b"%PDF"]})
    pq.write_table(table, tmp_path / "a.parquet")
    for flags in [[], ["--overwrite"]]:
        assert run(tmp_path / "a.parquet", out, "--where", "id > 1", *flags)["errors"] == 0
    assert_has_columns(pq.read_table(out), table.slice(1))


def test_polars_files_are_read(tmp_path, out, size):
    frame = pl.DataFrame({"kind": ["a", "b", "a"], "words": [["x"], [], None]})
    frame = frame.with_columns(pl.col("kind").cast(pl.Categorical))
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.arrow")
    for name in ["a.parquet", "a.arrow"]:
        run(tmp_path / name, out, *size, "--overwrite")
        assert pl.read_parquet(f"{out}/*.parquet", columns=frame.columns).equals(frame)


def test_nested_json_is_typed_where_its_values_agree(tmp_path, out, size):
    records = [
        {"id": 1, "tags": [], "meta": {"score": 1, "by": [{"name": "é"}]}, "mixed": [1]},
        {"id": 2, "tags": ["a"], "meta": {"score": 0.5}, "mixed": "b"},
        {"id": 3},
    ]
    run(write_jsonl(tmp_path / "a.jsonl", records), out, *size)
    found = pq.read_table(out).to_pydict()
    assert (found["id"], found["tags"]) == ([1, 2, 3], [[], ["a"], None])
    assert found["meta"] == [records[0]["meta"], {"score": 0.5, "by": None}, None]
    assert found["mixed"] == ["[1]", "b", None]


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "csv", "parquet", "arrow"])
def test_a_folder_of_shards_is_one_input_with_the_columns_of_all(ending, tmp_path, out, size):
    shards = {
        "en/0": [{"text": "a", "n": 1, "late": None}, {"text": "b", "n": 2, "late": None}],
        "fr/0": [{"n": 0.5, "text": "c", "late": 7, "new": True}],
    }
    for name, records in shards.items():
        path = tmp_path / f"corpus/{name}.{ending}"
        path.parent.mkdir(parents=True)
        frame = pl.DataFrame(records)
        if "jsonl" in ending:
            write_jsonl(path, records)
        else:
            getattr(frame, "write_" + ending.replace("arrow", "ipc"))(path)
    (tmp_path / "corpus/README.md").write_text("About this corpus")
    for source in [tmp_path / "corpus", tmp_path / f"corpus/*/*.{ending}"]:
        run(source, out, *size, "--overwrite")
        found = pq.read_table(out).to_pydict()
        first = 2 if ending == "csv" else 1
        lines = [("en", first), ("en", first + 1), ("fr", first)]
        assert found["id"] == [f"{folder}/0.{ending}#{line}" for folder, line in lines]
        assert (found["text"], found["n"]) == (["a", "b", "c"], [1, 2, 0.5])
        assert (found["late"], found["new"]) == ([None, None, 7], [None, None, True])
        assert found["warning"] == [None] * 3


def test_shards_that_disagree_become_text_or_are_refused_by_name(tmp_path, out, size):
    folder = tmp_path / "shards"
    folder.mkdir()
    pq.write_table(pa.table({"x": [1], "meta": [{"a": 1}]}), folder / "0.parquet")
    pq.write_table(pa.table({"x": ["b"], "meta": [{"b": [2]}]}), folder / "1.parquet")
    (folder / "copy.csv").write_text("x\n1\n")
    notes = " ".join(inspect(folder)["notes"])
    assert '"x" is Utf8 in 1.parquet, and Int64 in 0.parquet' in notes and "copy.csv" in notes
    run(folder, out, *size)
    found = [(row["x"], row["meta"]) for row in rows(out)]
    assert found == [("1", {"a": 1, "b": None}), ("b", {"a": None, "b": [2]})]
    pq.write_table(pa.table({"x": [b"\xff"]}), folder / "2.parquet")
    assert "Binary in 2.parquet" in refusal("run", folder, "-o", out, *size, "--overwrite")


def test_empty_shards_are_passed_over_and_a_bad_row_names_its_file(tmp_path, out, size):
    write_jsonl(tmp_path / "c/0.jsonl", [])
    write_lines(tmp_path / "c/1.jsonl", ['{"x": 1}', '{"x": '])
    run(tmp_path / "c", out, *size)
    good, bad = rows(out)
    assert good["x"] == 1 and "line 2: 1.jsonl: bad JSON" in bad["error"]


def test_partitions_in_folders_names_are_columns(tmp_path, out, size):
    table = pa.table({"x": [1, 2, 3], "lang": ["c++ é", "en", None], "year": [2020, 2021, 2021]})
    pq.write_to_dataset(table, tmp_path / "parts", ["lang", "year"])
    run(tmp_path / "parts", out, *size)
    assert_has_columns(pq.read_table(out).sort_by("x"), table)


@pytest.mark.parametrize("top", [["Survey", "kind;votes;note"], ["Sort;;More", "kind;votes;text"]])
def test_titles_and_cells_that_say_text_are_no_header(top, tmp_path, out, size):
    lines = [*top, "image;1;a", "text;2;b"]
    run(write_lines(tmp_path / "a.csv", lines), out, *size)
    assert [(row["kind"], row["votes"]) for row in rows(out)] == [("image", 1), ("text", 2)]


def test_large_rows_make_small_shards(tmp_path, out, size):
    images = [{"bytes": bytes([row]) * (5 << 20), "path": None} for row in range(16)]
    pq.write_table(pa.table({"image": images}), tmp_path / "a.parquet", write_batch_size=1)
    run(tmp_path / "a.parquet", out, *size)
    shards = sorted(out.glob("*.parquet"))
    assert [pq.read_metadata(shard).num_rows for shard in shards] == [7, 7, 2]
    shards[1].unlink()
    assert run(tmp_path / "a.parquet", out, *size)["run"]["shards"] == 1
    assert [row["image"] for row in rows(out)] == images


def test_samples_in_a_file_are_audio(tmp_path, out):
    audio = [{"array": clip.samples, "sampling_rate": RATE} for clip in CLIPS[:2]]
    pq.write_table(pa.table({"audio": [*audio, None]}), tmp_path / "a.parquet")
    *found, missing = decode(tmp_path / "a.parquet", out)
    for row, clip in zip(found, CLIPS[:2], strict=True):
        assert np.array_equal(samples_of(row), clip.samples)
    assert "line 3: the audio path is empty" in missing["error"]
    assert inspect(tmp_path / "a.parquet", "--deep")["errors"] == 1
    pq.write_table(pa.table({"audio": [[0.5]]}), tmp_path / "a.parquet")
    assert "`sampling_rate`" in refusal("inspect", tmp_path / "a.parquet")


@pytest.mark.parametrize(("kind", "resumes"), [(pa.float64(), True), (pa.float32(), False)])
def test_an_earlier_releases_job_resumes_only_with_the_same_types(kind, resumes, corpus, out):
    source = corpus.folder / "a.parquet"
    table = pa.table({"path": ["clips/00.wav"] * 2, "snr": [0.5, 1.5]})
    pq.write_table(table, source)
    run(source, out, "--shard-rows", 1)
    (out / "part-000001.parquet").unlink()
    (out / "_summary.json").unlink()
    # That release wrote these shards for either type, since it widened all floats.
    pq.write_table(table.cast(pa.schema({"path": pa.string(), "snr": kind})), source)
    run(source, corpus.folder / "fresh")
    job = json.loads((out / "__job/job.json").read_text())
    job["input"] = json.loads((corpus.folder / "fresh/__job/job.json").read_text())["input"]
    del job["revision"]
    (out / "__job/job.json").write_text(json.dumps(job))
    if resumes:
        assert run(source, out)["run"]["shards"] == 1
    else:
        assert "other types" in refusal("run", source, "-o", out)
