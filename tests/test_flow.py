"""`pipeline.read`: a flow's steps, and the sinks that give its rows back."""

import io
import os
import pickle
import re
import sys

import datasets
import duckdb
import numpy as np
import pandas
import pipeline
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from support import ROOT, features, finish, rows, start_python

STAGES = f"python:{ROOT}/tests/stages.py"


def numbers(count):
    return pipeline.read([{"id": str(n), "n": n} for n in range(count)])


def values(flow, name, **keywords):
    return flow.to_arrow(**keywords)[name].to_pylist()


def level(row):
    return {"peak": float(abs(row["audio"]).max())}


@pytest.mark.quick
def test_a_flow_is_lazy_and_a_step_leaves_it_as_it_was(tmp_path):
    missing = pipeline.read(tmp_path / "later.jsonl")
    doubled = missing.with_column("twice", "2 * n")
    with pytest.raises(pipeline.Error, match="later.jsonl"):
        doubled.to_arrow()
    (tmp_path / "later.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    assert values(doubled, "twice") == [2, 4]
    assert "twice" not in missing.to_arrow().column_names
    assert values(pickle.loads(pickle.dumps(doubled)), "twice") == [2, 4]


@pytest.mark.parametrize("placement", [{}, {"workers": 2}])
def test_steps_of_every_kind_run_in_order(placement):
    offset = 100
    flow = (
        numbers(50)
        .filter("n % 2 = 0")
        .map(lambda row: {"shifted": row["n"] + offset})
        .flat_map(lambda row: [{"copy": copy} for copy in range(row["n"] % 3)])
        .filter(lambda row: row["shifted"] != 104)
        .map_batches(lambda batch: {"half": batch["shifted"] / 2}, batch_format="numpy")
        .with_column("total", "half + copy")
        .select("total")
    )
    kept = [(n, copy) for n in range(0, 50, 2) for copy in range(n % 3) if n != 4]
    table = flow.to_arrow(**placement)
    assert table["id"].to_pylist() == [f"{n}#{copy}" for n, copy in kept]
    assert table["total"].to_pylist() == [(n + 100) / 2 + copy for n, copy in kept]
    assert not {"n", "shifted", "half", "copy"} & {*table.column_names}
    assert flow.schema(**placement) == table.schema


def test_a_table_has_the_rows_that_are_written(corpus, out, caplog):
    flow = pipeline.read(corpus.manifest).filter("speaker <> 's0'").map(level, takes="waveform")
    summary = flow.write(out, shard_rows=16)
    assert (summary["rows"], summary["errors"]) == (30, 2) and "2 of 30 rows failed" in caplog.text
    assert flow.to_arrow().equals(pq.read_table(out))
    assert [(step["took"], step["gave"]) for step in summary["steps"]] == [(40, 30), (30, 28)]
    (first,) = flow.take(1, features="kaldi", feature_dim=8)
    expected = pipeline.fbank(corpus.folder / "clips/01.flac", feature_dim=8)
    np.testing.assert_array_equal(features(first), expected)
    assert first["peak"] == np.abs(corpus.samples[1]).max() / 32768


def test_write_resumes_overwrites_and_updates(corpus, out):
    corpus.mend()
    flow = pipeline.read(corpus.manifest).map(level, takes="waveform")
    flow.write(out, shard_rows=10)
    whole = rows(out)
    (out / "part-000001.parquet").unlink()
    assert flow.write(out, shard_rows=10, workers=1)["run"]["rows"] == 10 and rows(out) == whole
    assert flow.write(out, shard_rows=10)["run"] is None
    with open(corpus.manifest, "a") as file:
        file.write("new,clips/00.wav,more,s0\n")
    assert flow.write(out, shard_rows=10, update=True)["rows"] == 41
    other = flow.with_column("double", "2 * peak")
    with pytest.raises(pipeline.Error, match="overwrite"):
        other.write(out)
    assert other.write(out, overwrite=True, format="nemo")["rows"] == 41
    assert len((out / "_manifest.jsonl").read_text().splitlines()) == 41


def test_run_and_write_resume_each_other(corpus, out):
    pipeline.run(corpus.manifest, out, where="speaker = 's1'", feature_dim=8)
    flow = pipeline.read(corpus.manifest).filter("speaker = 's1'")
    assert flow.write(out, feature_dim=8)["run"] is None


def sources(corpus):
    """The corpus's first four clips, in each form that `read` takes."""
    paths = [str(corpus.folder / record["path"]) for record in corpus.records[:4]]
    files = [{"audio": (corpus.folder / path).read_bytes()} for path in paths]
    arrays = [{"array": clip / 32768, "sampling_rate": 16000} for clip in corpus.samples[:4]]
    dataset = datasets.Dataset.from_dict({"audio": paths}).cast_column("audio", datasets.Audio())
    return {
        "paths": paths,
        "dicts": [{"path": path} for path in paths],
        "arrays": [{"audio": array} for array in arrays],
        "pyarrow": pa.Table.from_pylist(files),
        "reader": pa.Table.from_pylist(files).to_reader(),
        "pandas": pandas.DataFrame({"audio": paths}),
        "polars": polars.DataFrame(files),
        "datasets": dataset,
    }


KINDS = ["paths", "dicts", "arrays", "pyarrow", "reader", "pandas", "polars", "datasets"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_source_feeds_steps_loaders_and_jobs(corpus, out, kind):
    lengths = [len(clip) for clip in corpus.samples[:4]]
    flow = pipeline.read(sources(corpus)[kind])
    assert flow.count() == 4
    assert values(flow.infer(f"{STAGES}:Measure"), "samples") == [n // 2 for n in lengths]
    (batch,) = pipeline.Loader(sources(corpus)[kind], "waveform", max_seconds=9, bucket=False)
    assert batch["lengths"].tolist() == lengths
    np.testing.assert_array_equal(batch["features"][3, :, 0] * 32768, corpus.samples[3])
    assert pipeline.run(sources(corpus)[kind], out)["rows"] == 4
    assert [row["num_samples"] for row in rows(out)] == lengths
    assert pipeline.run(sources(corpus)[kind], out)["run"] is None


@pytest.mark.parametrize("kind", ["paths", "polars"])
def test_bench_takes_any_source(corpus, kind):
    record = pipeline.bench(sources(corpus)[kind], modes=["lazy_local"], trials=1, epochs=1)
    assert [(result["status"], result["rows"]) for result in record["results"]] == [("ok", 4)]


def test_a_flow_keeps_the_settings_that_it_was_given():
    option = {"suffix": "!"}
    flow = pipeline.read([{"text": "a"}]).infer(f"{STAGES}:Shout", option=option)
    option["suffix"] = "?"
    assert values(flow, "shouted") == ["A!"]
    unseen = numbers(3).limit(0).map(lambda row: {"m": 1.5}).filter("m > 0").to_arrow()
    assert (len(unseen), unseen["m"].type) == (0, pa.float64())


def test_relative_paths_hold_where_they_were_given(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(corpus.folder)
    flows = [pipeline.read("train.csv").limit(2), pipeline.read(corpus.records[:2])]
    monkeypatch.chdir(tmp_path)
    for flow in flows:
        assert values(flow, "num_samples", features="waveform") == [8000, 8400]


@pytest.mark.quick
def test_batches_rows_and_other_libraries_get_the_same_rows():
    flow = numbers(1000).with_column("twice", "2 * n")
    table = flow.to_arrow()
    batches = list(flow.iter_batches(300))
    assert [batch.num_rows for batch in batches] == [300, 300, 300, 100]
    assert pa.Table.from_batches(batches).equals(table)
    assert list(flow) == table.to_pylist() and flow.take(3) == table.to_pylist()[:3]
    assert next(flow.iter_batches(4, batch_format="numpy"))["twice"].tolist() == [0, 2, 4, 6]
    assert next(flow.iter_batches(4, batch_format="pandas")).equals(flow.to_pandas().head(4))
    assert flow.count() == 1000
    assert polars.DataFrame(flow)["twice"].sum() == 999_000
    assert duckdb.sql("SELECT sum(twice) FROM flow").fetchall() == [(999_000,)]
    assert pipeline.sql("SELECT sum(twice) AS s FROM flow")["s"].to_pylist() == [999_000]
    assert pipeline.read(flow).filter("twice < 4").count() == 2
    nothing = flow.filter("n < 0")
    assert nothing.to_arrow().schema == table.schema and list(nothing) == []


def test_embeddings_come_as_a_matrix():
    kind = pa.list_(pa.float32(), 3)
    flow = numbers(5).map(lambda row: {"e": np.full(3, row["n"], "f4")}, outputs={"e": kind})
    first, second = flow.iter_batches(3, batch_format="numpy")
    assert first["e"].shape == (3, 3) and second["e"].tolist() == [[3] * 3, [4] * 3]


def test_failed_rows_are_kept_skipped_or_raised(corpus, caplog):
    flow = pipeline.read(corpus.manifest).map(level, takes="waveform").filter("peak > 0")
    errors = {row["id"]: row["error"] for row in flow.select("peak") if row["error"]}
    assert list(errors) == ["007", "021"] and errors["007"].count("07.flac") == 1
    assert "07.flac" in caplog.text and "2 of 40 rows failed, and have" in caplog.text
    assert flow.count(on_error="skip") == 38 and "were left out" in caplog.text
    with pytest.raises(pipeline.RowError, match=r"line 9: .*07\.flac") as raised:
        list(flow.iter_batches(on_error="raise"))
    assert raised.value.id == "007"
    with pytest.raises(pipeline.RowError, match="every row failed.*KeyError"):
        numbers(3).map(lambda row: {"m": row["nope"]}, outputs={"m": int}).to_arrow()


def test_rows_that_a_filter_drops_have_not_failed(corpus):
    flow = pipeline.read(corpus.manifest).map(level, takes="waveform").filter("peak > 1")
    assert flow.count(on_error="skip") == 0
    assert [row["id"] for row in flow.take(5)] == ["007", "021"]
    with pytest.raises(pipeline.RowError, match="every row failed"):
        flow.filter("id = '007'").count()


def test_speech_comes_back_as_files():
    flow = pipeline.read([{"text": "one four"}]).infer(f"{STAGES}:Tones")
    samples, rate = soundfile.read(io.BytesIO(flow.take(1)[0]["audio"]["bytes"]))
    assert rate == 24000 and samples.tolist() == [3 / 32] * 2400 + [4 / 32] * 2400


@pytest.mark.quick
@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (TypeError, "int", lambda flow: pipeline.read(7)),
        (TypeError, "audio_colum", lambda flow: pipeline.read("a.csv", audio_colum="x")),
        (TypeError, "int", lambda flow: pipeline.Loader(7)),
        (TypeError, "int", lambda flow: pipeline.run(7, "out")),
        (TypeError, "int", lambda flow: pipeline.bench(7)),
        (TypeError, "pipeline.read", lambda flow: pipeline.Flow("a.csv")),
        (TypeError, "function.*not str", lambda flow: flow.map("n + 1")),
        (TypeError, "SQL condition or a function, not bool", lambda flow: flow.filter(True)),
        (TypeError, "map takes a function", lambda flow: flow.with_column("a", len)),
        (TypeError, "names, not int", lambda flow: flow.select("n", 1)),
        (TypeError, "not float", lambda flow: flow.limit(1.5)),
        (ValueError, "from 0", lambda flow: flow.limit(-1)),
        (TypeError, "not NoneType", lambda flow: flow.infer(None)),
        (TypeError, "replicsa", lambda flow: flow.infer("whisper", replicsa=2)),
        (TypeError, "not NoneType", lambda flow: flow.write(None)),
        (TypeError, "wokers", lambda flow: flow.iter_batches(wokers=2)),
        (TypeError, "overwrite", lambda flow: flow.to_arrow(overwrite=True)),
        (TypeError, "infer", lambda flow: flow.limit(1).to_arrow(model="whisper")),
        (ValueError, "on_error", lambda flow: flow.iter_batches(on_error="ignore")),
        (ValueError, "nope", lambda flow: flow.filter("nope > 1").to_arrow()),
        (ValueError, "nope", lambda flow: flow.step("nope").to_arrow()),
        (ValueError, "makes audio", lambda flow: next(flow.stream())),
    ],
)
def test_a_mistake_is_named(error, words, call):
    with pytest.raises(error, match=words):
        call(numbers(3))


@pytest.mark.quick
def test_a_repr_shows_the_steps_and_no_secret():
    assert repr(numbers(3).limit(2)) == "pipeline.read(<3 rows of id, n>).limit(2)"
    flow = pipeline.read("https://me:hunter2@host/train.csv").map(level, takes="waveform")
    flow = flow.infer("whisper", option={"api_key": "hunter2"}).filter("peak > 0.1")
    first, *steps = repr(flow).split("\n    ")
    assert steps == [".map(level)", ".infer('whisper')", ".filter('peak > 0.1')"]
    assert "train.csv" in first and "hunter2" not in first


def test_explain_shows_the_steps_and_where_each_node_runs(corpus):
    flow = pipeline.read(corpus.manifest).infer(f"{STAGES}:Measure").filter("peak > 0.1")
    text = flow.explain(placement="lazy_feed", workers=2)
    assert repr(text) == text and "  filter('peak > 0.1')\n" in text
    plan = text.partition("Plan, as lazy_feed\n")[2]
    heads = [line.strip().partition(":")[0] for line in plan.splitlines()]
    assert heads == [
        *("On workers 0, 1", "ScanExec", "DecodeExec"),
        *("In this process", "InferExec", "SqlExec", "TabulateExec"),
    ]


def test_the_guides_examples_run(corpus):
    corpus.mend()
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dataflow.md").read_text(), re.S)
    assert len(blocks) >= 7
    printed = finish(start_python("\n".join(blocks), cwd=corpus.folder))[0]
    assert "a#1 2400 24000 False None" in printed and "Plan, as lazy_cluster" in printed
    assert len((corpus.folder / "loud/_manifest.jsonl").read_text().splitlines()) == 30


def test_mypy_knows_the_types(tmp_path):
    (tmp_path / "program.py").write_text(
        """import pipeline

flow = pipeline.read([{"n": 1}]).map(lambda row: {"m": row["n"]}).filter("m > 0").limit(3)
rows: int = flow.count(workers=2) + flow.write("out")["rows"] + len(flow.loader("kaldi"))
for chunk in flow.infer("vibevoice", voice="me.wav").stream():
    seconds: float = len(chunk.audio) / chunk.sample_rate
flow.limit("3")  # wrong
flow.map("m + 1")  # wrong
flow.map(dict, takes="waveform", replica=2)  # wrong
flow.to_arrow(on_error="ignore")  # wrong
text: str = flow.take(1)  # wrong
flow.sort("m")  # wrong
pipeline.read(7)  # wrong
"""
    )
    lines = (tmp_path / "program.py").read_text().splitlines()
    wrong = [number for number, line in enumerate(lines, 1) if line.endswith("# wrong")]
    code = "from mypy.main import main; main(args=['--strict', 'program.py'])"
    search = {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = finish(start_python(code, cwd=tmp_path, env=search), succeeds=False)[0]
    assert [int(n) for n in re.findall(r"program.py:(\d+): error", printed)] == wrong, printed
