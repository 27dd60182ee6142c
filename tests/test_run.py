"""What `pipeline run` writes, and how it is told what to do."""

import json
import os
import pty
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from kills import contents
from support import (
    FIXTURES,
    features,
    finish,
    pipeline,
    refusal,
    rows,
    run,
    sql,
    start,
    times,
    wait_for_shards,
    write_csv,
)


@pytest.mark.quick
def test_every_row_appears_once_and_a_failed_one_says_why(corpus, out):
    text, _ = pipeline(
        "run", corpus.manifest, "--output", out, "--features=waveform", "--shard-rows=9"
    )
    written = rows(out)
    assert [{name: row[name] for name in corpus.records[0]} for row in written] == corpus.records
    for index, row in enumerate(written):
        if index in corpus.bad:
            assert f"line {index + 2}: {corpus.folder / row['path']}: " in row["error"]
            assert row["features"] is row["num_samples"] is None
            assert row["error"] in text
        else:
            assert (row["error"], row["warning"], row["sample_rate"]) == (None, None, 16000)
            assert row["num_samples"] == row["num_frames"] == len(corpus.samples[index])
            assert np.array_equal(features(row)[:, 0] * 32768, corpus.samples[index])
    summary = json.loads((out / "_summary.json").read_text())
    assert (summary["rows"], summary["errors"], summary["shards"]) == (40, 2, 5)
    assert summary["bytes"] == sum(shard.stat().st_size for shard in out.glob("*.parquet"))
    assert summary["audio_s"] == pytest.approx(
        sum(row["num_samples"] or 0 for row in written) / 16e3
    )


def test_features_match_lhotse(out):
    from lhotse import Fbank

    clip = FIXTURES / "features/inputs/speech_16k.wav"
    run(clip, out, "--features", "lhotse")
    expected = Fbank().extract(soundfile.read(clip, dtype="float32")[0], 16000)
    assert np.abs(features(rows(out)[0]) - expected).mean() < 1e-4


@pytest.mark.quick
def test_batches_threads_and_workers_change_nothing(corpus, tmp_path):
    results = []
    for index, flags in enumerate([[], ["--batch-size=3", "--threads=1"], ["--workers=2"]]):
        run(corpus.manifest, tmp_path / str(index), "--shard-rows=16", *flags)
        results.append(contents(tmp_path / str(index)))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("duration > 1.4", [7, 21, 37, 38, 39]),
        ("speaker = 's1' AND num_samples < 10001", [1, 5, 21]),
        ("id = '003' OR num_frames > 145", [3, 7, 21, 39]),
        ("text = 'no such text'", []),
    ],
)
@pytest.mark.quick
def test_where_drops_rows_but_never_one_that_failed(corpus, out, condition, kept):
    summary = run(corpus.manifest, out, "--where", condition, "--shard-rows=6")
    assert [int(row["id"]) for row in rows(out)] == kept
    assert (summary["filtered"], summary["shards"]) == (40 - len(kept), 7)


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("speakr = 'a'", "speakr"),
        ("random() < 0.5", "resumes"),
        ("num_samples + 1", "true or false"),
        ("duration > 1 oops", "oops"),
        ("speaker > 1", 'row "000" on line 2'),
        ("id IN (SELECT * FROM 'other.csv')", "other.csv"),
    ],
)
def test_a_bad_condition_is_refused_before_anything_is_written(corpus, out, condition, cause):
    message = refusal("run", corpus.manifest, "--output", out, "--where", condition)
    assert "--where" in message and cause in message and not out.exists()


def test_the_inputs_columns_keep_their_values(corpus, out):
    common = {"wav": "clips/00.wav", "Sentence": "NA", "speaker_id": "12", "error": "mine"}
    records = [
        common | {"code": "007", "SNR": "1.5", "age": "31", "ok": "True"},
        common | {"code": "8", "SNR": "2", "age": "NA", "ok": "False"},
    ]
    run(write_csv(corpus.folder / "own.csv", records), out, "--where", "snr < 10")
    table = pq.read_table(out).drop_columns("features").to_pydict()
    assert table["id"] == table["wav"] == ["clips/00.wav"] * 2
    assert table["text"] == table["Sentence"] == ["NA"] * 2
    assert (table["input_error"], table["error"]) == (["mine"] * 2, [None] * 2)
    assert (table["code"], table["speaker_id"]) == (["007", "8"], ["12", "12"])
    assert (table["SNR"], table["age"], table["ok"]) == ([1.5, 2.0], [31, None], [True, False])


def test_a_late_value_of_another_kind_is_kept_in_a_warning(corpus, out):
    early = json.dumps({"path": "clips/00.wav", "snr": 3, "note": "x" * 1000})
    late = json.dumps({"path": "clips/00.wav", "snr": "loud", "offset": 0.25, "room": "b"})
    manifest = corpus.folder / "late.jsonl"
    manifest.write_text(f"{early}\n" * 13_000 + late)
    assert run(manifest, out, "--where", "snr > 5")["warnings"] == 1
    [row] = rows(out)
    assert row["num_samples"] == 4000
    assert '"loud"' in row["warning"] and 'room is "b"' in row["warning"]


def test_long_clips_are_written_in_parts(tmp_path, out):
    samples = np.random.default_rng(2).integers(-99, 99, 6_000_000).astype(np.int16)
    soundfile.write(tmp_path / "long.wav", samples, 16000)
    records = [{"path": "long.wav", "offset": row} for row in range(14)]
    run(write_csv(tmp_path / "long.csv", records), out, "--features=waveform")
    shard = pq.ParquetFile(out / "part-000000.parquet")
    assert shard.num_row_groups > 2
    for row, batch in enumerate(shard.iter_batches(1, columns=["features"])):
        values = batch["features"].flatten().flatten().to_numpy()
        assert np.array_equal(values * 32768, samples[16000 * row :])
    assert row == 13


@pytest.mark.parametrize(
    ("limit", "stops"), [("1", True), ("2", False), ("4%", True), ("5%", False)]
)
def test_max_errors(corpus, out, limit, stops):
    _, errors = finish(start("run", corpus.manifest, "-o", out, "--max-errors", limit), not stops)
    assert (out / "_summary.json").exists() != stops
    assert not stops or (f"--max-errors {limit}" in errors and "07.flac" in errors)
    assert run(corpus.manifest, out)["rows"] == 40


def test_max_errors_stops_early(tmp_path, out):
    (tmp_path / "gone.txt").write_text("".join(f"{row}.wav\n" for row in range(100_000)))
    refusal("run", tmp_path / "gone.txt", "--output", out, "--max-errors=1%")
    assert len(list(out.glob("*.parquet"))) < 10


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--where=num_samples <> 16400"],
        ["--format=webdataset"],
        ["--format=webdataset", "--audio-format=flac"],
        ["--format=nemo", "--workers=2"],
    ],
)
@pytest.mark.quick
def test_retry_errors_redoes_only_the_failed_rows(corpus, tmp_path, out, flags):
    flags = ["--shard-rows=16", *flags]
    run(corpus.manifest, out, *flags)
    assert run(corpus.manifest, out, *flags, "--retry-errors")["errors"] == 2
    corpus.mend()
    clean = run(corpus.manifest, tmp_path / "clean", *flags)
    for row, record in enumerate(corpus.records):
        if row not in corpus.bad:
            (corpus.folder / record["path"]).unlink()
    before = {path: stamp for path, stamp in times(out).items() if "000002" in str(path)}
    retried = run(corpus.manifest, out, *flags, "--retry-errors")
    assert (retried["errors"], retried["run"]["rows"]) == (0, 2)
    assert all(retried[name] == clean[name] for name in ("rows", "filtered", "audio_s"))
    assert contents(out) == contents(tmp_path / "clean")
    assert before and before.items() <= times(out).items()


@pytest.mark.quick
def test_a_job_file_runs_from_anywhere_and_flags_win(corpus, tmp_path):
    job = corpus.folder / "job.toml"
    settings = 'input = "train.csv"\noutput = "out"\nfeature_dim = 20\nmax-errors = "10%"\n'
    job.write_text(f"\ufeff{settings}where = \"-1 < 0 AND id = '002'\"\n", newline="\r\n")
    pipeline("run", job, cwd="/")
    assert features(rows(corpus.folder / "out")[0]).shape == (53, 20)
    pipeline("run", "--feature-dim", 30, job, "--output", "here", cwd=tmp_path)
    assert features(rows(tmp_path / "here")[0]).shape == (53, 30)
    for line, cause in [("featurs = 1", "featurs"), ("threads = 0", "threads"), ("a =", "line 5")]:
        job.write_text(settings + line)
        message = refusal("run", job)
        assert "job.toml" in message and cause in message


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(long_job, tmp_path):
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "40"], stdin=terminal, check=True)
    arguments = ["run", long_job.manifest, *long_job.flags, "--output"]
    job = start(*arguments, tmp_path / "a", stderr=terminal, env={"TERM": "xterm"})
    assert job.wait(60) == 0
    shown = os.read(screen, 1 << 16).decode(errors="replace")
    assert all(part in shown for part in ("\x1b[", "/2,400 rows", "rows/s", "h of audio", "left"))

    job = start(*arguments, tmp_path / "b", "--threads=1")
    wait_for_shards(tmp_path / "b")
    subprocess.run(f"kill -STOP {job.pid}; sleep 1.1; kill -CONT {job.pid}", shell=True)
    _, lines = finish(job)
    assert "/2,400 rows" in lines and "error" in lines and not {"\x1b", "\r"} & set(lines)


@pytest.mark.quick
def test_written_features_are_an_input(corpus, tmp_path, out):
    run(corpus.manifest, out, "--features=lhotse", "--shard-rows=16")
    for path in (corpus.folder / "clips").iterdir():
        path.unlink()
    run(out, tmp_path / "copy", "--shard-rows=5")
    assert pq.read_table(tmp_path / "copy").equals(pq.read_table(out))
    assert sql(f"SELECT count(features) AS n FROM read_manifest('{out}')") == [{"n": 38}]
    assert "recordings are missing" in refusal("run", out, "-o", tmp_path / "b", "--feature-dim=9")

    record = json.loads(pipeline("bench", "--lazy", out, "--shuffle", "--trials=1", "--json")[0])
    values = pa.concat_arrays(pq.read_table(out)["features"].chunks).flatten().flatten()
    for result in record["results"]:
        assert (result["status"], result["rows"], result["errors"]) == ("ok", 40, 2)
        assert result["feature_mean"] == pytest.approx(values.to_numpy().mean(), rel=1e-4)


def test_eager_disk_agrees_with_lazy_and_gives_its_size(corpus, tmp_path):
    (tmp_path / "disk").mkdir()
    flags = ["--modes=lazy_local", "--disk-dir", tmp_path / "disk", "--trials=1", "--shuffle"]
    record = json.loads(pipeline("bench", corpus.manifest, *flags, "--json")[0])
    lazy, disk = record["results"]
    assert (disk["mode"], disk["status"], record["agreement"]) == (
        "eager_disk",
        "ok",
        "bit_for_bit",
    )
    assert 1.0 < disk["disk_bytes"] / (lazy["frames"] * 80 * 4) < 1.05
    assert not list((tmp_path / "disk").iterdir())


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it needs /proc")
def test_memory_follows_the_clip_however_well_it_is_compressed(tmp_path, out):
    soundfile.write(tmp_path / "quiet.flac", np.zeros(16_000_000, np.int16), 16000)
    manifest = write_csv(tmp_path / "quiet.csv", [{"path": "quiet.flac"}] * 32)
    flags = ["--features=waveform", "--threads=2", "--where=duration <> 1000"]
    job, peak_kb = start("run", manifest, "--output", out, *flags), 0
    while job.poll() is None:
        found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{job.pid}/status").read_text())
        peak_kb = int(found[1]) if found else peak_kb
        time.sleep(0.01)
    assert re.search(r"where duration <> 1000 +32 +0 +32 +0 ", finish(job)[0])
    assert 64_000 < peak_kb < 1_000_000, "the whole batch is 2 GB"


def test_written_audio_is_an_input_but_not_part_of_the_folder_around_it(corpus, tmp_path, out):
    run(corpus.manifest, corpus.folder / "clips/copy", "--format=nemo")
    run(corpus.folder / "clips/copy", out)
    run(corpus.manifest, tmp_path / "direct")
    assert contents(out) == contents(tmp_path / "direct")
    assert run(corpus.folder / "clips", tmp_path / "folder")["rows"] == 39
