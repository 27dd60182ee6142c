"""`pipeline run --embed-media`."""

import io

import datasets
import duckdb
import numpy as np
import pandas
import polars
import pyarrow.parquet as pq
import pytest
import soundfile

from support import refusal, rows, run, sql, stage, write_csv


def samples(row):
    return soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="int16")[0]


def test_hugging_face_sees_audio_and_the_others_see_a_table(corpus, out, tmp_path):
    records = [{"audio": it["path"], "text": it["text"]} for it in corpus.records]
    job = corpus.folder / "job.toml"
    write_csv(corpus.folder / "audio.csv", records)
    job.write_text('input = "audio.csv"\nembed-media = true\nshard-rows = 16')
    run(job, out, "--workers", 2)
    assert not (out / "_media").exists()
    files, cache = f"{out}/*.parquet", str(tmp_path / "cache")
    for loaded in (
        datasets.load_dataset("parquet", data_files=files, cache_dir=cache),
        datasets.load_dataset(str(out), cache_dir=cache),
    ):
        assert isinstance(loaded["train"].features["audio"], datasets.Audio)
        table = loaded["train"].cast_column("audio", datasets.Audio(decode=False))
        assert list(table["input_audio"]) == [it["audio"] for it in records]
        for index, row in enumerate(table):
            if index in corpus.bad:
                assert row["audio"] is None and row["error"]
            else:
                assert np.array_equal(samples(row), corpus.samples[index])
                assert row["audio"]["path"].endswith(".wav")
    expected = [row["audio"] for row in rows(out)]
    assert list(pandas.read_parquet(out)["audio"].dropna()) == list(filter(None, expected))
    assert polars.read_parquet(files)["audio"].to_list() == expected
    assert [it for (it,) in duckdb.sql(f"SELECT audio FROM '{files}'").fetchall()] == expected
    assert sql(f"SELECT count(audio) AS n FROM read_manifest('{out}')") == [{"n": 38}]


def test_resuming_and_retrying_give_what_one_run_does(corpus, out, tmp_path):
    flags = ["--embed-media", "--audio-format", "flac", "--shard-rows", 10]
    run(corpus.manifest, out, *flags)
    (out / "part-000001.parquet").unlink()
    assert run(corpus.manifest, out, *flags)["run"]["shards"] == 1
    corpus.mend()
    assert run(corpus.manifest, out, *flags, "--retry-errors")["errors"] == 0
    run(corpus.manifest, tmp_path / "whole", *flags)
    assert rows(out) == rows(tmp_path / "whole")
    assert "--embed-media was true" in refusal("run", corpus.manifest, "-o", out, *flags[1:])
    assert run(out, tmp_path / "next")["errors"] == 0


def test_row_groups_of_long_clips_stay_small(tmp_path, out):
    source = write_csv(tmp_path / "prompts.csv", [{"text": it} for it in ["a"] * 19 + ["b"]])
    run(source, out, *stage("Noise", seconds=30), "--embed-media", "--where", "text = 'a'")
    file = pq.ParquetFile(out / "part-000000.parquet").metadata
    sizes = [file.row_group(group).total_byte_size for group in range(file.num_row_groups)]
    assert len(sizes) > 2 and max(sizes) < 20 << 20
    assert [(len(samples(it)), it["sample_rate"]) for it in rows(out)] == [(1_440_000, 48_000)] * 19


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--format", "nemo"], "is for --format parquet"), (["--features", "kaldi"], "a waveform")],
)
def test_outputs_with_nothing_to_embed_are_refused(corpus, out, flags, words):
    assert words in refusal("run", corpus.manifest, "-o", out, "--embed-media", *flags)
