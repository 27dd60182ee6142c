"""`pipeline.sql` reads the caller's own tables."""

import datasets
import numpy as np
import pandas as pd
import pipeline
import polars as pl
import pyarrow as pa
import pytest

from support import ROOT, run, stage

LIBRARIES = {
    "pyarrow": pa.table,
    "reader": lambda columns: pa.table(columns).to_reader(max_chunksize=1),
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "datasets": datasets.Dataset.from_dict,
}
speakers = pa.table({"speaker": ["s1", "s2"], "age": [30, 40]})


def column(table):
    return table.column(0).to_pylist()


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("workers", [None, 2])
def test_audio_functions_take_a_tables_paths_or_bytes(corpus, monkeypatch, library, workers):
    monkeypatch.chdir(corpus.folder)
    paths = [record["path"] for record in corpus.records[:3]]
    files = [(corpus.folder / path).read_bytes() for path in paths]
    clips = LIBRARIES[library]({"path": [*paths, None], "file": [*files, b"no audio"]})  # noqa: F841
    calls = "audio_info(path).num_samples AS n, decode(file) AS heard, decode_error(file) AS error"
    found = pipeline.sql(f"SELECT {calls} FROM clips", workers=workers).to_pylist()
    for row, samples in zip(found[:3], corpus.samples, strict=False):
        assert row["n"] == len(samples) and row["error"] is None
        assert np.array_equal(np.float32(row["heard"]) * 32768, samples)
    assert found[3]["n"] is None and found[3]["heard"] is None and found[3]["error"]


def test_hugging_faces_audio_is_bytes_or_else_a_path(corpus):
    first, second = (corpus.folder / record["path"] for record in corpus.records[:2])
    cells = [{"bytes": first.read_bytes(), "path": "x.wav"}, {"bytes": None, "path": str(second)}]
    dataset = datasets.Dataset.from_dict({"audio": cells}).cast_column("audio", datasets.Audio())
    query = "SELECT audio_info(audio).num_samples FROM clips"
    assert column(pipeline.sql(query, tables={"clips": dataset.select([1, 0])})) == [8400, 8000]


def test_names_are_those_given_then_locals_then_globals(corpus):
    query = "SELECT age FROM speakers"
    assert column(pipeline.sql(query)) == [30, 40]
    assert column(pipeline.sql(query, tables={"Speakers": pa.table({"age": [1]})})) == [1]

    def with_a_local(speakers):
        return column(pipeline.sql(query))

    assert with_a_local(pa.table({"age": [2]})) == [2]
    joined = (
        f"SELECT sum(age) FROM read_manifest('{corpus.manifest}') JOIN speakers USING (speaker)"
    )
    assert column(pipeline.sql(joined)) == [700]


def test_a_variable_never_hides_a_file_or_a_querys_own_table(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert column(pipeline.sql("WITH speakers AS (SELECT 1) SELECT * FROM speakers")) == [1]
    assert column(pipeline.sql("CREATE TABLE speakers AS SELECT 2; SELECT * FROM speakers")) == [2]
    run(corpus.manifest, "speakers")
    assert column(pipeline.sql("SELECT count(*) FROM 'speakers'")) == [40]


def test_what_is_no_table_is_refused(corpus):
    with pytest.raises(TypeError, match=r"tables\['t'\]"):
        pipeline.sql("SELECT * FROM t", tables={"t": 3})
    with pytest.raises(TypeError, match="read_manifest"):
        pipeline.sql("SELECT * FROM t", tables={"t": corpus.manifest})
    with pytest.raises(TypeError, match="dict"):
        pipeline.sql("SELECT 1", tables=[speakers])
    with pytest.raises(TypeError, match="the variable corpus is no table"):
        pipeline.sql("SELECT * FROM corpus")
    with pytest.raises(pipeline.Error, match="not found"):
        pipeline.sql("SELECT * FROM nothing")


def test_a_flow_is_a_table(corpus):
    flow = pipeline.read(corpus.manifest).filter("speaker = 's1'")
    assert column(pipeline.sql("SELECT count(*) FROM rows", tables={"rows": flow})) == [10]
    assert column(pipeline.sql("SELECT min(id) FROM flow")) == ["001"]


def test_a_model_stays_loaded_between_queries(tmp_path):
    model = {"model": f"python:{ROOT}/tests/stages.py:Shout", "option": {"log": tmp_path / "log"}}
    for _ in range(2):
        found = pipeline.sql("SELECT infer(speaker).shouted FROM speakers", **model)
        assert column(found) == ["S1", "S2"]
    assert (tmp_path / "log").read_text().count("built") == 1


@pytest.mark.parametrize("flags", [stage("Measure"), ["--format=webdataset"], []])
def test_the_loader_and_run_take_any_jobs_folders(corpus, tmp_path, flags):
    corpus.mend()
    for name in "ab":
        run(corpus.manifest, tmp_path / name, *flags)
    for features in ("kaldi", "waveform"):
        (expected,) = pipeline.Loader(corpus.manifest, features=features, batch_size=40)
        (batch,) = pipeline.Loader(tmp_path / "a", features=features, batch_size=40)
        assert np.array_equal(batch["features"], expected["features"])
    summary = pipeline.run([tmp_path / "a", tmp_path / "b"], tmp_path / "both", format="nemo")
    assert (summary["rows"], summary["errors"]) == (80, 0)
