"""A shard is a short stretch of work, whatever its rows are."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from support import run, stage, write_csv


def shard_rows(folder):
    return json.loads((folder / "__job" / "job.json").read_text())["shard_rows"]


def recordings(tmp_path, seconds, count):
    soundfile.write(tmp_path / "a.flac", np.zeros(8000 * seconds, np.int16), 8000)
    return write_csv(tmp_path / "a.csv", [{"id": n, "path": "a.flac"} for n in range(count)])


@pytest.mark.parametrize(("seconds", "rows"), [(20, 64), (300, 3), (1000, 1)])
def test_a_step_hears_a_quarter_of_an_hour_in_each_shard(tmp_path, seconds, rows):
    summary = run(recordings(tmp_path, seconds, 4), tmp_path / "out", *stage("Measure"))
    assert (summary["rows"], summary["shards"]) == (4, -(-4 // rows))
    assert shard_rows(tmp_path / "out") == rows


def test_segments_make_shards_as_short_as_their_recordings_would(tmp_path):
    run(recordings(tmp_path, 60, 1), tmp_path / "out", *stage("Measure"), "--segment=30")
    assert shard_rows(tmp_path / "out") == 30


def test_decoding_alone_takes_more_and_the_flag_wins(tmp_path):
    source = recordings(tmp_path, 600, 1)
    run(source, tmp_path / "usual", "--feature-dim", 8, "--where", "duration > 1")
    run(source, tmp_path / "given", "--feature-dim", 8, "--shard-rows", 50)
    assert (shard_rows(tmp_path / "usual"), shard_rows(tmp_path / "given")) == (12, 50)


@pytest.mark.alone
def test_only_quick_rows_get_large_shards(tmp_path):
    source = tmp_path / "texts.parquet"
    pq.write_table(pa.table({"text": ["a"] * 64_000}), source)
    job = tmp_path / "job.toml"
    job.write_text('input = "texts.parquet"\n[[step]]\nset = { size = "length(text)" }\n')
    run(job, tmp_path / "quick")
    assert shard_rows(tmp_path / "quick") == 2000

    slow = [*stage("TextBatches", pause=0.6), "--batch-size", 32_000]
    run(source, tmp_path / "slow", *slow)
    assert shard_rows(tmp_path / "slow") == 1024
