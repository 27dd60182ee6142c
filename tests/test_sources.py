"""What `pipeline.read` takes from Python."""

import datetime
import io
import json

import numpy as np
import pandas as pd
import pipeline
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import soundfile

from support import features, rows
from test_tables import assert_has_columns, typed_table

COLUMNS = {"id": [3, 1, 2], "word": ["c", None, "b"], "tags": [[1], [], [2, 3]]}
RECORDS = pa.table(COLUMNS).to_pylist()


def hugging_face(table):
    import datasets

    return datasets.Dataset(table)


TABLES = {
    "dict": lambda: COLUMNS,
    "dicts": lambda: RECORDS,
    "generator": lambda: iter(RECORDS),
    "table": lambda: pa.table(COLUMNS),
    "batch": lambda: pa.record_batch(COLUMNS),
    "reader": lambda: pa.table(COLUMNS).to_reader(1),
    "dataset": lambda: pyarrow.dataset.dataset(pa.table(COLUMNS)),
    "pandas": lambda: pd.DataFrame(COLUMNS, index=[9, 5, 7]),
    "named index": lambda: pd.DataFrame(COLUMNS).set_index("id"),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "lazy": lambda: pl.LazyFrame(COLUMNS),
    "shuffled": lambda: hugging_face(pa.table(COLUMNS).take([2, 0, 0, 1])).select([1, 3, 0]),
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table_gives_its_rows(kind):
    flow = pipeline.read(TABLES[kind]())
    for _ in range(2):
        found = flow.to_arrow()
        assert found.column_names[:4] == [*COLUMNS, "text"]
        assert found.select(list(COLUMNS)).to_pydict() == COLUMNS


@pytest.mark.parametrize("placement", [{}, {"workers": 1}])
def test_types_come_back_as_they_went_in(placement):
    table = pa.concat_tables([typed_table(), typed_table()]).slice(3)
    assert_has_columns(pipeline.read(table).to_arrow(**placement), table)


def test_types_pass_through_a_folder(out):
    table = typed_table().append_column("id", [list(range(70))])
    pipeline.read(table).write(out)
    assert_has_columns(pipeline.read(out).to_arrow(), table)


def test_seconds_become_the_milliseconds_that_parquet_has():
    moments = pa.array([1_700_000_000], pa.timestamp("s", "UTC"))
    found = pipeline.read({"at": moments}).to_arrow()["at"]
    assert found.type == pa.timestamp("ms", "UTC") and found.to_pylist() == moments.to_pylist()


def file_of(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, format="flac")
    return file.getvalue()


FORMS = {
    "relative path": lambda path, _: path,
    "bytes": lambda _, samples: file_of(samples),
    "struct": lambda _, samples: {"bytes": file_of(samples), "path": "gone.flac"},
    "struct of a path": lambda path, _: {"bytes": None, "path": path},
    "decoded": lambda _, samples: {"array": samples / 32768, "sampling_rate": 16000},
    "pair": lambda _, samples: (samples, 16000),
    "frames of channels": lambda _, samples: (np.stack([samples, samples], axis=1), 16000),
    "channels of frames": lambda _, samples: (np.stack([samples, samples]), 16000),
}


def assert_has_samples(found, corpus):
    for row, samples in zip(found, corpus.samples[:3], strict=True):
        assert np.array_equal(features(row)[:, 0] * 32768, samples), row["error"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_audio_is_decoded(form, corpus, out, monkeypatch):
    monkeypatch.chdir(corpus.folder)
    audio = [FORMS[form](corpus.records[row]["path"], corpus.samples[row]) for row in range(3)]
    pipeline.read({"audio": audio}).write(out, features="waveform")
    assert_has_samples(rows(out), corpus)


def test_whole_samples_are_not_taken_for_a_files_name():
    source = [{"audio": np.full(9, 16384, "i2"), "sampling_rate": 16000}]
    [row] = pipeline.read(source).take(features="waveform")
    assert (row["id"], row["audio"], row["features"][4]) == ("1", None, [0.5])


def test_forms_may_be_mixed_and_a_bad_one_fails_alone(corpus, out):
    first, second, third = corpus.samples[:3]
    audio = [corpus.folder / "clips/00.wav", file_of(second), (third, 16000)]
    audio += [(first, 0), b"<html>", None]
    pipeline.read([{"audio": one} for one in audio]).write(out, features="waveform")
    found = rows(out)
    assert_has_samples(found[:3], corpus)
    for row, cause in zip(found[3:], ["rate", "HTML", "missing"], strict=True):
        assert cause in row["error"]


def test_paths_among_bytes_stay_paths(corpus, out):
    audio = [str(corpus.folder / "clips/00.wav"), *map(file_of, corpus.samples[1:3])]
    pipeline.read({"audio": audio}).write(out, features="waveform")
    assert_has_samples(rows(out), corpus)


def test_audio_in_memory_is_cut_loaded_and_sent_to_workers(corpus, out):
    source = {"audio": [file_of(samples) for samples in corpus.samples[:3]]}
    pipeline.read(source, segment=0.25).write(out, features="waveform", workers=1)
    joined = np.concatenate([features(row)[:, 0] for row in rows(out)])
    assert np.array_equal(joined * 32768, np.concatenate(corpus.samples[:3]))
    [batch] = pipeline.read(source).loader("waveform", max_seconds=10, shuffle=False)
    assert sorted(batch["lengths"].tolist()) == [8000, 8400, 8800]


def test_hugging_face_audio_is_not_decoded_in_python(corpus, out):
    import datasets

    audio = [{"bytes": file_of(samples), "path": "a"} for samples in corpus.samples[3::-1]]
    kinds = datasets.Features({"audio": datasets.Audio()})
    whole = datasets.Dataset(pa.table({"audio": audio}), datasets.DatasetInfo(features=kinds))
    pipeline.read(whole.select([3, 2, 1])).write(out, features="waveform")
    assert_has_samples(rows(out), corpus)
    with pytest.raises(TypeError, match="splits 'train', 'test'"):
        pipeline.read(datasets.DatasetDict(train=whole, test=whole))


def test_a_job_knows_a_table_by_its_content(corpus, out):
    table = pa.table({"audio": [file_of(samples) for samples in corpus.samples[:4]]})
    pipeline.read(table).write(out, shard_rows=2)
    (out / "part-000001.parquet").unlink()
    rechunked = pa.Table.from_batches(table.to_batches(1))
    assert pipeline.read(rechunked).write(out)["run"]["shards"] == 1
    with pytest.raises(pipeline.Error, match="has changed"):
        pipeline.read(table.take([0, 1, 3, 2])).write(out)


def test_a_list_of_recordings_keeps_its_order(corpus, out):
    names = ["02.wav", "00.wav", "21.flac"]
    pipeline.read([corpus.folder / "clips" / name for name in names]).write(out)
    found = rows(out)
    assert [row["id"] for row in found] == names and "No such file" in found[2]["error"]


def test_a_list_of_inputs_is_one_with_distinct_ids(corpus, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.flac").write_bytes(file_of(corpus.samples[0]))
    found = pipeline.read([tmp_path / "b", tmp_path / "a"]).to_arrow()
    assert found["id"].to_pylist() == ["b/0.flac", "a/0.flac"]
    pq.write_table(pa.table({"x": [1]}), tmp_path / "x.parquet")
    (tmp_path / "y.jsonl").write_text(json.dumps({"x": 2, "y": [3]}))
    found = pipeline.read([tmp_path / "y.jsonl", tmp_path / "x.parquet"]).to_arrow().to_pydict()
    assert found["id"] == ["y.jsonl#1", "x.parquet#1"]
    assert (found["x"], found["y"]) == ([2, 1], [[3], None])


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (7, TypeError, "not int"),
        (b"RIFF", TypeError, "not bytes"),
        (["a.wav", {"x": 1}], TypeError, "dict and str"),
        ({"text": "one row"}, TypeError, "put its dict in a list"),
        ({"x": [1, "a"]}, TypeError, "column 'x'"),
        ({"audio": [(np.arange(9), 8000)]}, TypeError, "int64"),
        ({"audio": [np.ones(9, "i2"), np.ones(9)]}, TypeError, "scales differ"),
        ({"day": [datetime.date.min, datetime.datetime.max]}, TypeError, "dates and datetimes"),
        (pd.Series([1]), TypeError, "one column"),
        ({"x": [1], "y": [1, 2]}, ValueError, "differ in length"),
        ([], ValueError, "empty"),
    ],
)
def test_what_is_no_source_is_refused(source, error, words):
    with pytest.raises(error, match=words):
        pipeline.read(source)
