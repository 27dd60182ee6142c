"""`pipeline sql`: right answers, from no more files than they need."""

import csv
import io
import json
import math
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from support import PIPELINE, features, finish, pipeline, refusal, rows, run, sql, stage, start


def over(corpus, query):
    return query.replace("FROM m", f"FROM read_manifest('{corpus.manifest}')")


@pytest.mark.quick
def test_functions_give_what_a_job_writes(corpus, out):
    run(corpus.manifest, out, "--features=lhotse", "--feature-dim=20", "--sample-rate=8000")
    query = """SELECT id, decode(path) AS wave,
        fbank(decode(audio, 8000), 'lhotse', 20) AS features,
        audio_info(path) AS info, decode_error(audio) AS error FROM m"""
    for flags in ([], ["--workers=2"]):
        results = sql(over(corpus, query), *flags)
        for index, (result, row) in enumerate(zip(results, rows(out), strict=True)):
            assert (result["id"], result["error"]) == (row["id"], row["error"])
            if row["error"]:
                assert result["wave"] is result["features"] is result["info"]["duration"] is None
                assert result["info"]["error"] in row["error"]
                continue
            assert np.array_equal(features(result), features(row))
            assert np.array_equal(np.float32(result["wave"]) * 32768, corpus.samples[index])
            assert result["info"] == {
                "codec": "flac" if index % 2 else "pcm",
                "sample_rate": 16000,
                "channels": 1,
                "num_samples": len(corpus.samples[index]),
                "duration": len(corpus.samples[index]) / 16000,
                "error": None,
            }


# A query, the ids that it gives, and how often it opens an audio file.
ECONOMIES = [
    ("SELECT id, fbank(path) FROM m WHERE speaker = 's2' AND id < '011'", [2, 6, 10], 3),
    ("SELECT id, decode(path) FROM m LIMIT 2", [0, 1], 2),
    ("SELECT id, decode(path) FROM m LIMIT 2 OFFSET 30", [30, 31], 2),
    ("SELECT id, fbank(path) FROM m ORDER BY id DESC LIMIT 2", [39, 38], 2),
    ("SELECT id, fbank(path) FROM m WHERE id > '036' ORDER BY speaker DESC", [39, 38, 37], 3),
    ("SELECT id FROM (SELECT id, fbank(path) AS f FROM m) WHERE id < '002'", [0, 1], 0),
    ("SELECT * FROM (SELECT id, fbank(path) AS f FROM m) t WHERE id = '005'", [5], 1),
    (
        "WITH t AS (SELECT id, decode(path) AS w FROM m) "
        "SELECT id, fbank(w) FROM t ORDER BY id DESC LIMIT 1",
        [39],
        1,
    ),
    ("SELECT id, fbank(path), decode_error(fbank(path)) FROM m LIMIT 3", [0, 1, 2], 3),
    (
        "SELECT id, audio_info(path).duration FROM m "
        "WHERE audio_info(path).duration > 1.3 AND speaker = 's0'",
        [36],
        10,
    ),
    (
        "SELECT id FROM m WHERE cardinality(decode(path)) > 0 "
        "AND audio_info(path).duration > 1.3 AND speaker = 's0'",
        [36],
        11,
    ),
    (
        "SELECT id, fbank(path) FROM m WHERE speaker = 's0' "
        "ORDER BY audio_info(path).duration DESC LIMIT 1",
        [36],
        11,
    ),
    (
        "CREATE VIEW v AS SELECT id, fbank(audio) AS f FROM m; SELECT * FROM v WHERE id = '004'",
        [4],
        1,
    ),
    (
        "SELECT a.id, decode(a.path) FROM m a JOIN (VALUES ('003'), ('009')) b(id) "
        "ON a.id = b.id ORDER BY a.id",
        [3, 9],
        2,
    ),
    (
        "SELECT id FROM m WHERE decode_error(audio) IS NULL "
        "AND id NOT IN (SELECT id FROM m WHERE id > '002')",
        [0, 1, 2],
        3,
    ),
    (
        "SELECT id FROM m a JOIN (VALUES ('s0', 1), ('s1', 2)) b(speaker, age) USING (speaker) "
        "WHERE age = 1 AND audio_info(audio).duration > age + 0.3",
        [36],
        10,
    ),
]


@pytest.mark.parametrize(("query", "ids", "opened"), ECONOMIES)
@pytest.mark.quick
def test_explain_analyze_shows_the_files_read(corpus, query, ids, opened):
    *setup, last = over(corpus, query).split(";")
    assert [int(row["id"]) for row in sql(";".join([*setup, last]))] == ids
    plan, _ = pipeline("sql", ";".join([*setup, f"EXPLAIN ANALYZE {last}"]))
    assert sum(map(int, re.findall(r"files_read=(\d+)", plan))) == opened
    assert ("DecodeExec" in plan or "AudioInfoExec" in plan) == (opened > 0)


@pytest.mark.parametrize(("query", "ids", "opened"), ECONOMIES)
def test_the_system_sees_no_more_files_opened(corpus, tmp_path, query, ids, opened):
    if not shutil.which("strace"):
        pytest.skip("it needs strace")
    trace = ["strace", "-f", "-o", tmp_path / "calls", "-e", "trace=/^open"]
    sql(over(corpus, query), prefix=trace)
    assert (tmp_path / "calls").read_text().count("/clips/") == opened


@pytest.mark.quick
def test_aggregates_windows_and_unions(corpus):
    seconds = {row: len(corpus.samples[row]) / 16000 for row in range(40) if row not in corpus.bad}
    query = """SELECT audio_info(audio).codec AS codec, sum(audio_info(audio).duration) AS s
        FROM m GROUP BY 1 ORDER BY 1"""
    totals = [sum(value for row, value in seconds.items() if row % 2 == odd) for odd in (1, 0)]
    assert [row["s"] for row in sql(over(corpus, query))] == pytest.approx([*totals, None])
    query = """SELECT id, rank() OVER (ORDER BY audio_info(path).duration DESC NULLS LAST) AS r
        FROM m ORDER BY r LIMIT 1"""
    assert sql(over(corpus, query)) == [{"id": "039", "r": 1}]
    query = "SELECT count(decode(path)) AS n FROM (SELECT path FROM m UNION ALL SELECT path FROM m)"
    assert sql(over(corpus, query)) == [{"n": 76}]
    query = """SELECT id FROM m
        WHERE audio_info(path).duration = (SELECT max(audio_info(path).duration) FROM m)"""
    assert sql(over(corpus, query)) == [{"id": "039"}]


def test_spans_are_never_ignored_in_silence(corpus):
    (corpus.folder / "spans.csv").write_text("wav,offset,duration\nclips/38.wav,0.5,0.25\n")
    table = "read_manifest('spans.csv')"
    query = f"""SELECT decode(audio) AS part, audio_info(audio).duration AS seconds,
        cardinality(decode(clip(path))) AS whole, decode(clip('clips/38.wav', 1, 0.001)) AS own
        FROM {table}"""
    [row] = sql(query, cwd=corpus.folder)
    assert np.array_equal(np.float32(row["part"]) * 32768, corpus.samples[38][8000:12000])
    assert np.array_equal(np.float32(row["own"]) * 32768, corpus.samples[38][16000:16016])
    assert (row["seconds"], row["whole"]) == (0.25, len(corpus.samples[38]))
    assert "decode(audio)" in refusal("sql", f"SELECT decode(wav) FROM {table}", cwd=corpus.folder)


def test_failed_reads_are_reported(corpus):
    table, warnings = pipeline("sql", over(corpus, "SELECT id, fbank(audio) FROM m"))
    assert "[48 × 80]" in table and "NULL" in table
    assert "2 reads failed" in warnings and "line 9" in warnings and "21.flac" in warnings


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("", "empty"),
        ("SELEC 1", "SELEC"),
        ("SELECT fbank(path, 'plp') FROM m", "'kaldi'"),
        ("SELECT fbank(path, 'kaldi', 0) FROM m", "feature dim"),
        ("SELECT decode(path, length(id)) FROM m", "constant"),
        ("SELECT decode(1)", "takes a path"),
        ("SELECT fbank([1.0, 2.0])", "other lists"),
        ("SELECT * FROM read_manifest('gone.csv')", "gone.csv"),
        ("SELECT * FROM read_manifest()", "read_manifest('input'"),
    ],
)
def test_a_bad_query_says_why(corpus, query, cause):
    assert cause in refusal("sql", over(corpus, query))


def test_output_formats_keep_text_as_text(corpus):
    query = "SELECT 'a,\"b\"' || chr(10) AS x, '=1+1' AS y, -1 AS z, chr(27) || '[2J' AS e"
    text, warning = pipeline("sql", query, "--format=csv")
    assert list(csv.reader(io.StringIO(text)))[1][:3] == ['a,"b"\n', "'=1+1", "-1"]
    assert "spreadsheet" in warning
    assert json.loads(pipeline("sql", query, "--format=jsonl")[0])["y"] == "=1+1"
    assert "\x1b" not in pipeline("sql", query)[0]
    assert sql(over(corpus, "SELECT id FROM m WHERE false")) == []


@pytest.mark.quick
def test_copy_makes_a_manifest_that_run_reads(corpus, tmp_path, out):
    query = "COPY (SELECT id, path FROM m WHERE audio_info(path).duration > 1.3) TO 'long.csv'"
    sql(over(corpus, query), cwd=tmp_path)
    assert run(tmp_path / "long.csv", out)["rows"] == 7
    assert sql("SELECT max(num_frames) AS n FROM 'out/*.parquet'", cwd=tmp_path) == [{"n": 146}]


def test_a_reader_may_leave_early():
    reader, writer = os.pipe()
    os.close(reader)
    finish(start("sql", "SELECT * FROM range(100000)", "--format=csv", stdout=writer))
    os.close(writer)


def test_a_copy_that_fails_leaves_its_target_alone(corpus):
    before = corpus.manifest.read_bytes()
    query = over(corpus, f"COPY (SELECT * FROM m) TO '{corpus.manifest}'")
    assert "EXCLUDE (audio)" in refusal("sql", query)
    assert corpus.manifest.read_bytes() == before and not list(corpus.folder.glob(".*"))
    assert sql(query.replace("*", "id, path")) == [{"count": 40}]
    assert corpus.manifest.read_text().startswith("id,path\n000,")


def test_a_jobs_table_keeps_its_order_and_twin_columns_their_values(corpus, out):
    run(corpus.manifest, out, "--shard-rows=3")
    ids = [row["id"] for row in sql(f"SELECT id FROM read_manifest('{out}')")]
    assert ids == [record["id"] for record in corpus.records]
    query = "SELECT a.id, b.id FROM m a, (VALUES (7)) b(id) WHERE a.id = '000'"
    assert sql(over(corpus, query)) == [{"id": "000", "id_2": 7}]


def test_a_model_shows_its_steps_and_may_take_its_own_results(corpus):
    query = over(corpus, "EXPLAIN ANALYZE SELECT infer(audio).samples FROM m LIMIT 3")
    plan, _ = pipeline("sql", query, *stage("Measure"))
    assert re.search(r"DecodeExec: .* -> InferExec: .*files_read=3\b", plan), plan
    call = "'x' || value"
    for _ in range(5):
        call = f"infer({call}).shouted"
    found = sql(f"SELECT {call} AS loud FROM range(500)", *stage("Shout"))
    assert found == [{"loud": f"X{value}"} for value in range(500)]


def test_a_jobs_features_are_filtered_a_few_rows_at_a_time(corpus, out):
    run(corpus.manifest, out, "--shard-rows=8")
    query = f"EXPLAIN ANALYZE SELECT {{}} FROM read_manifest('{out}') WHERE id <> ''"
    for columns, batches in [("id", "1"), ("features", "2")]:
        plan, _ = pipeline("sql", query.format(columns))
        assert re.findall(r"FilterExec.*?output_batches=(\d+)", plan) == [batches], plan


def test_the_example_joins_audio_with_its_own_table_and_function(corpus):
    command = [PIPELINE.parent / "examples/own_session", corpus.manifest]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    expected = []
    for speaker, per_minute in [("s0", 2), ("s1", 3)]:
        spoken = [row for row, record in enumerate(corpus.records) if record["speaker"] == speaker]
        samples = sum(len(corpus.samples[row]) for row in spoken if row not in corpus.bad)
        expected.append((speaker, str(math.ceil(samples / 16000 / 60 * per_minute * 100) / 100)))
    assert re.findall(r"\| (s\d) +\| ([\d.]+)", ended.stdout) == expected
    # The other bad file is another speaker's, and is never opened.
    assert ended.stderr.count("not counted") == 1 and "21.flac" in ended.stderr
