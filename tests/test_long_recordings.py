"""Long recordings are streamed under one memory budget, and what can't fit fails its own row."""

import io
import os
import re
import resource
import signal
import struct
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

from support import features, finish, refusal, rows, run, sql, start, write_csv

HOUR = 3600
BUDGET = 300e6


def silence(path, seconds, rate=16_000):
    """A sparse WAV file, which takes no disk."""
    size = 2 * rate * seconds
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb") as file:
        file.write(b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt " + layout)
        file.write(b"data" + struct.pack("<I", size))
        file.truncate(44 + size)
    return path


def noise(path, seconds, rate=16_000):
    levels = np.random.default_rng(seconds).integers(-9000, 9000, rate * seconds, dtype=np.int16)
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, levels, rate)
    return levels


def understated(mp3):
    """The same file, with a header that counts 100 frames too few."""
    at = re.search(b"Xing|Info", mp3).start() + 8
    return mp3[:at] + struct.pack(">I", struct.unpack_from(">I", mp3, at)[0] - 100) + mp3[at + 4 :]


def peak_bytes(folder, *arguments):
    """GNU time measures it, since a child of this process would inherit its parent's peak."""
    if not os.path.exists("/usr/bin/time"):
        pytest.skip("GNU time is not installed")
    report = folder / "peak"
    finish(start(*arguments, prefix=["/usr/bin/time", "-f", "%M", "-o", report]))
    return 1024 * int(report.read_text())


def column(out, name):
    return pq.read_table(out, columns=[name])[name].to_pylist()


def capped(limit):
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


@pytest.mark.parametrize(
    ("count", "seconds", "flags"),
    [
        (5, HOUR, ["--threads", 16]),
        (5, HOUR, ["--threads", 16, "--shard-rows", 1]),
        (64, 300, ["--threads", 64, "--shard-rows", 4]),
        (300, 55, ["--threads", 16, "--shard-rows", 64]),
    ],
)
def test_many_threads_share_one_budget(tmp_path, out, count, seconds, flags):
    for number in range(count):
        silence(tmp_path / f"clips/{number}.wav", seconds)
    peak = peak_bytes(tmp_path, "run", tmp_path / "clips", "-o", out, *flags)
    frames = 100 * seconds - 2
    assert peak < BUDGET + frames * 80 * 4
    assert column(out, "num_frames") == [frames] * count


@pytest.mark.parametrize(
    "flags",
    [
        ["--audio-format", "wav"],
        ["--audio-format", "wav", "--format", "webdataset"],
        ["--embed-media"],
    ],
)
def test_written_audio_is_held_once_at_most(tmp_path, out, flags):
    source = silence(tmp_path / "long.wav", 3 * HOUR)
    peak = peak_bytes(tmp_path, "run", source, "-o", out, *flags)
    assert peak < BUDGET + source.stat().st_size


@pytest.mark.parametrize("where", ["loose", "tar", "table"])
@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_long_audio_is_written_exactly_and_in_order(tmp_path, out, where, kind):
    lengths = [1, 140, 2, 150]
    clips = [noise(tmp_path / f"clips/{row}.wav", length) for row, length in enumerate(lengths)]
    flags = {"loose": [], "tar": ["--format", "webdataset"], "table": ["--embed-media"]}[where]
    run(tmp_path / "clips", out, "--audio-format", kind, *flags)
    written = rows(next(out.rglob("*.parquet")))
    for row, clip in zip(written, clips, strict=True):
        if where == "tar":
            with tarfile.open(out / row["output_path"]) as tar:
                file = tar.extractfile(f"{row['output_key']}.{kind}").read()
        else:
            file = row["audio"]["bytes"] if flags else (out / row["output_path"]).read_bytes()
        assert row["num_frames"] == len(clip)
        assert np.array_equal(soundfile.read(io.BytesIO(file), dtype="int16")[0], clip)


def test_streamed_rows_equal_held_ones(tmp_path):
    """With one thread these clips are held whole, and with 64 they are streamed."""
    clips = tmp_path / "clips"
    for name, seconds, rate in [("a.flac", 60, 16_000), ("b.wav", 1, 8000), ("c.mp3", 45, 44_100)]:
        noise(clips / name, seconds, rate)
    noise(clips / "d.ogg", 20, 48_000)
    noise(clips / "e.wav", 50)
    (clips / "f.flac").write_bytes((clips / "a.flac").read_bytes() * 2)
    (clips / "g.flac").write_bytes((clips / "a.flac").read_bytes()[:-50_000])
    (clips / "h.mp3").write_bytes(understated((clips / "c.mp3").read_bytes()))
    for threads in (1, 64):
        run(clips, tmp_path / str(threads), "--features", "lhotse", "--threads", threads)
    held, streamed = (pq.read_table(tmp_path / name) for name in ("1", "64"))
    assert held["error"].null_count == 7
    assert streamed.equals(held)
    stated = sql(f"SELECT audio_info('{clips}/h.mp3').duration AS seconds")[0]["seconds"]
    assert held["num_samples"][-1].as_py() > 16_000 * (stated + 1)


def test_under_a_cap_only_the_row_that_cant_fit_fails(tmp_path, out):
    silence(tmp_path / "clips/a.wav", 1)
    silence(tmp_path / "clips/b.wav", 10 * HOUR)
    silence(tmp_path / "clips/c.wav", HOUR)
    run(tmp_path / "clips", out, "--threads", 2, preexec_fn=capped(1_000_000_000))
    first, error, last = column(out, "error")
    assert (first, last) == (None, None)
    assert "b.wav: out of memory" in error and "--segment" in error


def test_a_full_disk_under_a_long_file_stops_the_job_and_fails_no_row(tmp_path, out):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, 1 << 22))

    source, flags = silence(tmp_path / "long.wav", 300), ["--audio-format", "wav"]
    limited = {"preexec_fn": limit_files, "restore_signals": False}
    assert "long clip" in refusal("run", source, "-o", out, *flags, **limited)
    assert run(source, out, *flags, "--workers", 2)["errors"] == 0
    assert soundfile.info(out / rows(out)[0]["output_path"]).duration == 300


def test_a_query_with_two_calls_on_long_rows_ends(tmp_path):
    records = [{"path": str(silence(tmp_path / f"{row}.wav", HOUR))} for row in range(3)]
    manifest = write_csv(tmp_path / "long.csv", records)
    counts = "array_length(fbank(audio)) AS a, array_length(fbank(audio, 'lhotse')) AS b"
    results = sql(f"SELECT {counts} FROM read_manifest('{manifest}')")
    assert results == [{"a": 100 * HOUR - 2, "b": 100 * HOUR}] * 3


def test_a_job_reads_back_long_features(tmp_path, out):
    for row, seconds in enumerate([150, 1, 200]):
        noise(tmp_path / f"clips/{row}.wav", seconds)
    run(tmp_path / "clips", tmp_path / "first")
    run(tmp_path / "first", out)
    assert pq.read_table(out)["features"].equals(pq.read_table(tmp_path / "first")["features"])


def test_whisper_features_never_lose_the_end_of_a_clip(tmp_path):
    clips = tmp_path / "clips"
    noise(clips / "a.wav", 30)
    noise(clips / "b.wav", 31)
    run(clips, tmp_path / "plain", "--features", "whisper")
    fits, too_long = rows(tmp_path / "plain")
    assert features(fits).shape == (3000, 80)
    assert all(word in too_long["error"] for word in ("b.wav", "--segment", "--max-length"))
    for name, flags in {"cut": ["--segment", 30], "cropped": ["--max-length", 3000]}.items():
        assert run(clips, tmp_path / name, "--features", "whisper", *flags)["errors"] == 0
    query = f"SELECT fbank(audio, 'whisper') IS NULL AS failed FROM read_manifest('{clips}')"
    assert [row["failed"] for row in sql(query)] == [False, True]


def test_python_streams_long_clips_and_refuses_to_crop_for_whisper(tmp_path):
    import pipeline

    clips = [noise(tmp_path / f"clips/{row}.flac", seconds) for row, seconds in enumerate([150, 1])]
    (batch,) = pipeline.Loader(tmp_path / "clips", "waveform", batch_size=2, shuffle=False)
    for values, length, clip in zip(batch["features"], batch["lengths"], clips, strict=True):
        assert np.array_equal(values[:length].ravel() * 32768, clip)
        assert not values[length:].any()
    path = tmp_path / "clips/0.flac"
    assert np.array_equal(pipeline.fbank(path, "waveform").ravel() * 32768, clips[0])
    with pytest.raises(pipeline.RowError, match="--segment"):
        pipeline.fbank(path, "whisper")
    assert pipeline.fbank(path, "whisper", max_length=3000).shape == (3000, 80)
