"""The programs in operators/examples that have steps of their own."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from support import PIPELINE, environment, finish, rows, sql, wait_for_shards, write_csv

RATE = 16000


def start_example(name, *arguments):
    command = [PIPELINE.parent / "examples" / name, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment(), text=True, **pipes)


def test_levels_are_typed_columns_in_pyarrow_and_in_sql(corpus, out):
    soundfile.write(corpus.folder / corpus.records[2]["path"], np.zeros(RATE), RATE)
    printed, _ = finish(start_example("levels", corpus.manifest, out))
    assert printed == "39 rows, 2 failed, 1 silent\n"
    schema = pq.read_table(out).schema
    assert schema.field("extremes").type == pa.list_(pa.float32(), 2)
    assert schema.field("rms").type == pa.list_(pa.float32())
    assert schema.field("outline").type == pa.binary()
    assert schema.field("loudest").type == pa.struct({"start": pa.float64(), "rms": pa.float32()})
    for row in rows(out):
        if int(row["id"]) in corpus.bad:
            assert row["error"]
            assert [row[name] for name in ("extremes", "rms", "outline", "loudest")] == [None] * 4
            continue
        samples = corpus.samples[int(row["id"])] / 32768
        windows = samples[: len(samples) // 4000 * 4000].reshape(-1, 4000)
        rms = np.sqrt((windows**2).mean(axis=1))
        assert row["extremes"] == [samples.min(), samples.max()]
        assert row["rms"] == pytest.approx(rms, rel=1e-4)
        assert list(row["outline"]) == pytest.approx(rms * 255, abs=1)
        assert row["loudest"] == {"start": np.argmax(row["rms"]) / 4, "rms": max(row["rms"])}
    query = f"SELECT count(*) AS n FROM read_manifest('{out}') WHERE loudest.rms > 0.1"
    assert sql(query) == [{"n": 37}]


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Row n has n % 4 sounds of 0.05 s, each after 0.25 s of silence. Row 5 is missing."""
    folder = tmp_path_factory.mktemp("talks")
    random = np.random.default_rng(2)
    for sounds in range(4):
        samples = np.zeros((4, 4800), np.int16)
        samples[:sounds, 4000:] = random.integers(2000, 9000, (sounds, 800))
        soundfile.write(folder / f"{sounds}.wav", samples.ravel(), RATE)
    records = [{"id": f"t{n}", "path": f"{n % 4}.wav", "text": "all"} for n in range(1280)]
    records[5]["path"] = "gone.wav"
    manifest = write_csv(folder / "talks.csv", records)
    printed, _ = finish(start_example("split_at_silences", manifest, folder / "expected"))
    assert printed == "1280 recordings gave 1919 clips\n"
    return manifest


def contents(folder):
    files = [folder / "_manifest.jsonl", *folder.glob("_media/*/*")]
    summary = json.loads((folder / "_summary.json").read_text())
    counts = [summary[name] for name in ("input_rows", "rows", "filtered", "errors")]
    return rows(folder), counts, {file.relative_to(folder): file.read_bytes() for file in files}


def test_each_sound_is_a_clip_that_says_where_it_came_from(talks):
    folder = talks.parent / "expected"
    table, counts, _ = contents(folder)
    assert counts == [1280, 1920, 320, 1]
    assert " ".join(row["id"] for row in table[:7]) == "t1#0 t2#0 t2#1 t3#0 t3#1 t3#2 t5"
    lines = (folder / "_manifest.jsonl").read_text().splitlines()
    assert len(lines) == 1919
    for row, line in zip(table[:6], map(json.loads, lines), strict=False):
        source_id, part = row["id"].split("#")
        assert row["offset"] == pytest.approx(0.25 + 0.3 * int(part))
        assert (row["duration"], row["source_id"], row["text"]) == (0.05, source_id, None)
        source, _ = soundfile.read(talks.parent / row["path"], 800, round(row["offset"] * RATE))
        assert np.array_equal(soundfile.read(folder / line["audio_filepath"])[0], source)
        assert (line["input_offset"], line["duration"]) == (row["offset"], 0.05)
        assert "offset" not in line


@pytest.mark.parametrize("workers", [[], [2]])
def test_the_clips_are_the_same_after_kills(talks, out, workers):
    for shards in (1, 4, 7):
        job = start_example("split_at_silences", talks, out, *workers)
        wait_for_shards(out, shards)
        job.kill()
        job.communicate()
        assert shards > 1 or not (out / "_summary.json").exists()
    finish(start_example("split_at_silences", talks, out, *workers))
    assert contents(out) == contents(talks.parent / "expected")


def test_the_clips_are_the_same_when_a_worker_is_lost(talks, out):
    job = start_example("split_at_silences", talks, out, 2)
    wait_for_shards(out)
    lists = Path(f"/proc/{job.pid}/task").glob("*/children")
    workers = [int(pid) for children in lists for pid in children.read_text().split()]
    assert len(workers) == 2
    os.kill(workers[0], signal.SIGKILL)
    assert not (out / "_summary.json").exists()
    finish(job)
    assert contents(out) == contents(talks.parent / "expected")
