"""`--segment`."""

import json

import numpy as np
import pytest
import soundfile

from corpora import WAVEFORM, decode, inspect, noise, samples_of, write_lines, write_tar
from support import features, pipeline, refusal, rows, run, sql


@pytest.mark.parametrize(
    ("kind", "rate"), [("wav", 44100), ("flac", 22050), ("mp3", 44100), ("ogg", 48000)]
)
def test_segments_tile_a_recording(kind, rate, tmp_path, out):
    source = tmp_path / f"talk.{kind}"
    soundfile.write(source, noise(3 * rate + 17, 1, [2]), rate)
    [whole] = decode(source, tmp_path / "whole")
    found, step = decode(source, out, "--segment", 0.777), round(0.777 * rate)
    assert [row["id"] for row in found] == [f"talk.{kind}@{n * 0.777:.3f}" for n in range(4)]
    assert [round(row["offset"] * rate) for row in found] == [n * step for n in range(4)]
    assert all(round(row["duration"] * rate) == row["num_samples"] for row in found)
    assert np.array_equal(np.concatenate([features(row) for row in found]), features(whole))


@pytest.fixture
def talks(tmp_path):
    soundfile.write(tmp_path / "a.flac", noise(80000, 2), 16000)
    (tmp_path / "bad.wav").write_text("<html>")
    lines = ["span,a.flac,1.25,2.5,long", "bad,bad.wav,,,x", "short,a.flac,4.5,9,kept"]
    return write_lines(tmp_path / "a.csv", ["id,path,Offset,duration,text", *lines])


@pytest.mark.quick
def test_segments_stay_within_a_span_and_a_bad_file_is_one_row(talks, out):
    found = decode(talks, out, "--segment", 1, "--workers", 1)
    assert [(it["id"], it["offset"], it["duration"], it["text"]) for it in found] == [
        ("span@1.250", 1.25, 1, None),
        ("span@2.250", 2.25, 1, None),
        ("span@3.250", 3.25, 0.5, None),
        ("bad", 0, None, "x"),
        ("short", 4.5, 0.5, "kept"),
    ]
    assert (found[1]["source_id"], found[1]["source_text"]) == ("span", "long")
    joined = np.concatenate([samples_of(row) for row in found[:3]])
    assert np.array_equal(joined, noise(80000, 2)[20000:60000])
    assert found[3]["error"].startswith("line 3: ") and "HTML" in found[3]["error"]


def test_a_job_resumes_and_notices_changes(talks, out):
    before = decode(talks, out, "--segment", 1, "--shard-rows", 2)
    (out / "part-000001.parquet").unlink()
    assert run(talks, out, *WAVEFORM, "--segment", "1.0")["run"]["rows"] == 2
    assert rows(out) == before
    again = ("run", talks, "-o", out, *WAVEFORM)
    assert "--segment was 1, and is now 2" in refusal(*again, "--segment", 2)
    assert "--segment was 1, and is now not given" in refusal(*again)
    soundfile.write(talks.parent / "bad.wav", noise(40000, 3), 16000)
    assert "has changed" in refusal(*again, "--segment", 1, "--retry-errors")


@pytest.mark.quick
def test_every_command_takes_it(talks, tmp_path):
    tar = write_tar(tmp_path / "a.tar", [("a.flac", (tmp_path / "a.flac").read_bytes())])
    assert inspect(tar, "--segment", 2)["rows"] == 3
    table = f"read_manifest('{tar}', '--segment=2')"
    lengths = sql(f"SELECT audio_info(audio).num_samples AS n FROM {table}")
    assert [row["n"] for row in lengths] == [32000, 32000, 16000]
    flags = ("--modes", "lazy_local", "--epochs", 1, "--trials", 1, "--json")
    record = json.loads(pipeline("bench", "--lazy", tar, "--segment", 2, *flags)[0])
    assert record["results"][0]["rows"] == 3
    job = write_lines(tmp_path / "job.toml", ['input = "a.tar"', 'output = "o"', "segment = 2"])
    assert json.loads(pipeline("run", job, "--json")[0])["rows"] == 3
    for value in ("0", "nan", "soon"):
        assert "number of seconds" in refusal("inspect", talks, "--segment", value)
