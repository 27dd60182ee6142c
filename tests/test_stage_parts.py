"""A Python stage that makes rows: its parts, and that each is written exactly once."""

import json
import sys

import pyarrow.parquet as pq
import pytest
import soundfile

from inline_stages import numbers, write_module
from kills import contents, survive_kills
from support import PIPELINE, finish, refusal, rows, run, stage, start, wait_for_shards, write_csv

# Row n has n % 4 parts. A file named for a row's text makes that row misbehave.
COUNTER = """
import os, pathlib, signal, time
HERE = pathlib.Path(__file__).parent
class stage:
    takes = "text"
    makes_rows = True
    outputs = {"text": str, "number": int}
    def __init__(self, pause=0.0):
        self.pause = pause
    def __call__(self, rows):
        time.sleep(self.pause)
        for index, row in enumerate(rows):
            yield index, []
            for number in range(int(row["text"]) % 4):
                yield index, [{"text": f"{row['text']}.{number}", "number": number}]
                if (HERE / f"raise {row['text']}").exists():
                    raise ValueError("no good")
                if (HERE / f"crash {row['text']}").exists():
                    (HERE / f"crash {row['text']}").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
"""


def texts(count):
    return [f"{row}.{number}" for row in range(count) for number in range(row % 4)]


def counts(summary):
    return [summary[name] for name in ("input_rows", "rows", "errors", "filtered")]


@pytest.mark.quick
def test_documents_are_cut_into_chunks_that_a_later_stage_reads(tmp_path, out):
    documents = [{"id": "a", "text": "one two", "tag": "x"}, {"id": "b", "text": "-", "tag": "y"}]
    documents.append({"id": "c", "text": " ".join(["word"] * 100), "tag": "z"})
    source = """
    def words(row) -> list[str]:
        return [{"text": word} for word in row["text"].strip("-").split()]
    words.takes = "text"
    words.makes_rows = True
    words.outputs = {"text": str}
    """
    flags = [*write_module(tmp_path, source, "words"), *stage("Shout")]
    summary = run(write_csv(tmp_path / "in.csv", documents), out, *flags)
    assert counts(summary) == [3, 102, 0, 1]
    found = [
        [row[name] for name in ("id", "source_id", "tag", "text", "shouted")] for row in rows(out)
    ]
    assert found[:2] == [["a#0", "a", "x", "one", "ONE"], ["a#1", "a", "x", "two", "TWO"]]
    assert found[2:] == [[f"c#{number}", "c", "z", "word", "WORD"] for number in range(100)]
    assert "word word" not in str(rows(out))


@pytest.mark.parametrize("outputs", ["None", "{'offset': float, 'duration': float}"])
def test_a_span_is_heard_and_written_alone(corpus, tmp_path, out, outputs):
    source = f"""
    class stage:
        makes_rows = True
        outputs = {outputs}
        def __call__(self, rows):
            last = {{"offset": 0.25, "duration": 99, "warning": "long"}}
            return [[{{"offset": 0.125, "duration": 0.125}}, last] for row in rows]
    """
    flags = [*write_module(tmp_path, source), *stage("Measure"), "--audio-format", "wav"]
    assert counts(run(corpus.manifest, out, *flags)) == [40, 78, 2, 0]
    for row in rows(out):
        if row["error"]:
            assert int(row["id"]) in corpus.bad
            continue
        whole = corpus.samples[int(row["source_id"])]
        is_last = row["id"].endswith("#1")
        expected = whole[4000:] if is_last else whole[2000:4000]
        assert (row["offset"], row["warning"]) == ((0.25, "long") if is_last else (0.125, None))
        assert (row["duration"], row["samples"]) == (len(expected) / 16000, len(expected) // 2)
        written, _ = soundfile.read(out / row["output_path"], dtype="int16")
        assert (written == expected).all()


def test_a_wrong_part_fails_its_whole_row_and_no_other(corpus, tmp_path, out):
    mistakes = {
        "[{}, {'offset': 0.1}]": "both an offset and a duration",
        "[{'duration': 0.1}]": "both an offset and a duration",
        "[{'offset': 50, 'duration': 1}]": "starts at 50 s",
        "[{'offset': -1, 'duration': 1}]": "can't be from -1 s",
        "[{'audio': [0.0]}]": "can't have its own audio",
        "[{'n': 1}, {'n': 'two'}, {'n': 3}]": "n should be integer, and is 'two'",
        "{'n': 1}": "each row needs a list",
        "None": "each row needs a list",
    }
    records = [{"path": corpus.records[0]["path"], "text": text} for text in [*mistakes, "[5, 6]"]]
    source = """
    def stage(row): return eval(row["text"])
    stage.makes_rows = True
    stage.outputs = {"n": int}
    """
    run(write_csv(corpus.folder / "in.csv", records), out, *write_module(tmp_path, source))
    *failed, first, second = rows(out)
    assert [first["n"], second["n"]] == [5, 6]
    for row, message in zip(failed, mistakes.values(), strict=True):
        assert message in row["error"] and row["n"] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("stage.output_rate = 8000", "can't make audio or frames too"),
        ("stage.outputs = {'offset': int}", 'can\'t be named "offset"'),
    ],
)
def test_what_parts_cant_have_is_refused(tmp_path, out, change, message):
    flags = write_module(tmp_path, COUNTER + change)
    assert message in refusal("run", numbers(tmp_path, 1), "-o", out, *flags)


def test_sql_refuses_a_stage_that_makes_rows(tmp_path):
    assert "run it in a job" in refusal(
        "sql", "SELECT infer('1')", *write_module(tmp_path, COUNTER)
    )


def test_the_parts_that_where_drops_are_counted_once_through_a_retry(tmp_path, out):
    flags = [*write_module(tmp_path, COUNTER), "--where", "number = 1", "--shard-rows", 4]
    source = numbers(tmp_path, 8)
    (tmp_path / "raise 7").touch()
    assert counts(run(source, out, *flags)) == [8, 4, 1, 8]
    (tmp_path / "raise 7").unlink()
    assert counts(run(source, out, *flags, "--retry-errors")) == [8, 4, 0, 10]
    assert [row["text"] for row in rows(out)] == ["2.1", "3.1", "6.1", "7.1"]


def test_parts_made_before_a_crash_or_an_error_are_not_repeated(tmp_path, out):
    flags = [*write_module(tmp_path, COUNTER), "--shard-rows", 10]
    source = numbers(tmp_path, 40)
    for name in ("crash 7", "crash 23", "raise 14"):
        (tmp_path / name).touch()
    assert counts(run(source, out, *flags)) == [40, 59, 1, 10]
    assert [row["text"] for row in rows(out) if row["error"]] == ["14"]
    assert not list(tmp_path.glob("crash *"))
    (tmp_path / "raise 14").unlink()
    assert counts(run(source, out, *flags, "--retry-errors")) == [40, 60, 0, 10]
    assert [row["text"] for row in rows(out)] == texts(40)
    run(source, tmp_path / "fresh", *flags)
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize("placement", [[], ["--workers=2"]])
def test_parts_outlast_kills_at_random_moments(tmp_path, monkeypatch, placement):
    monkeypatch.setenv("PIPELINE_PYTHON", sys.executable)
    flags = [*write_module(tmp_path, COUNTER), "--option=pause=0.02", "--shard-rows=20", *placement]
    assert survive_kills([PIPELINE, "run", numbers(tmp_path, 600), *flags], tmp_path, 4, seed=5) > 0
    assert pq.read_table(tmp_path / "killed")["text"].to_pylist() == texts(600)


def test_parts_outlast_a_lost_worker(tmp_path, out, start_worker):
    lost = start_worker()
    cluster = ["--cluster", f"{lost.url},{start_worker().url}"]
    flags = [*write_module(tmp_path, COUNTER), "--option=pause=0.1", "--shard-rows=20", *cluster]
    job = start("run", numbers(tmp_path, 600), "-o", out, "--json", *flags)
    wait_for_shards(out, 4)
    assert job.poll() is None
    lost.kill()
    assert counts(json.loads(finish(job)[0])) == [600, 900, 0, 150]
    assert [row["text"] for row in rows(out)] == texts(600)
