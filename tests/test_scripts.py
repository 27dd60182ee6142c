"""Rows with several speakers: their voices, and their lines."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from support import pipeline, refusal, rows, run, stage, write_csv

CAST = stage("Cast")
SCRIPT = 'Speaker 1: Well, "hello".\n\nSpeaker 2: Hello,\nagain.\n'
VOICES = {
    "a.wav": (4000, 16_000, 0.125),
    "b.flac": (90_000, 48_000, 0.25),
    "c.mp3": (9000, 48_000, 0),
}
LENGTHS = {"a.wav": 12_000, "b.flac": 24_000, "c.mp3": 9000}
CASTS = [
    ["a.wav", "b.flac", "c.mp3", "a.wav"],
    [],
    ["b.flac"],
    ["b.flac", "a.wav"],
    ["a.wav"] * 5,
    ["a.wav", "gone.wav"],
    ["a.wav", "page.wav"],
    ["", "a.wav"],
]


@pytest.fixture
def data(tmp_path):
    for name, (samples, rate, level) in VOICES.items():
        soundfile.write(tmp_path / name, np.full(samples, level, dtype=float), rate)
    (tmp_path / "page.wav").write_text("<html>")
    return tmp_path


def write(path, casts):
    records = [{"script": SCRIPT, "voices": cast} for cast in casts]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.stem == "numbered":
        cells = [{f"voice_{n + 1}": [*it, *[""] * 5][n] for n in (4, 3, 2, 1, 0)} for it in casts]
        write_csv(path, [{"text": SCRIPT} | voices for voices in cells])
    else:
        write_csv(path, records)
    return path


@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.jsonl", ["--workers", 2]), ("a.parquet", []), ("numbered.csv", []), ("lists.csv", [])],
)
def test_each_speaker_has_a_voice_and_the_lines_arrive_intact(data, out, name, flags):
    assert run(write(data / name, CASTS), out, *CAST, *flags, "--shard-rows", 6)["errors"] == 4
    sound, (many, gone, page, gap) = rows(out)[:4], [row["error"] for row in rows(out)[4:]]
    for row, cast in zip(sound, CASTS, strict=False):
        assert row["lengths"] == [LENGTHS[it] for it in cast]
        assert row["levels"] == pytest.approx([VOICES[it][2] for it in cast], abs=1e-3)
        assert (row["said"], row["text"], row["warning"]) == (SCRIPT, SCRIPT, None)
    assert many.endswith("it names 5 voices, and the model takes 4 at most")
    assert f"{data}/gone.wav: " in gone and f"{data}/page.wav: " in page
    assert all(it.startswith("line ") and "a.wav" not in it for it in (gone, page))
    assert gap.endswith("voice 1 is empty, and a later one is not")


@pytest.mark.quick
def test_repeated_voices_are_for_rows_that_name_none(data, out):
    source, both = write(data / "a.jsonl", [[], ["c.mp3"]]), ["b.flac", "a.wav"]
    job = data / "job.toml"
    job.write_text(f'input = "a.jsonl"\nvoice = {json.dumps(both)}\nmodel = "{CAST[1]}"')
    run(job, out)
    assert [row["lengths"] for row in rows(out)] == [[24_000, 12_000], [9000]]
    flags = [word for name in both for word in ("--voice", data / name)]
    assert run(source, out, *CAST, *flags)["run"] is None
    command = ["run", source, "--output", out]
    assert "--voice was" in refusal(*command, *CAST, *flags[2:], *flags[:2])
    assert "takes 1 at most" in refusal(*command, *stage("Mimic"), *flags)
    run(out, data / "again", *CAST, *flags)
    assert [row["lengths"] for row in rows(data / "again")] == [[24_000, 12_000]] * 2


def test_columns_that_would_be_misread_are_refused(data, out):
    write_csv(data / "a.csv", [{"text": "a", "voice_1": "a.wav", "voice_3": "a.wav"}])
    assert "voice_1, voice_3" in refusal("run", data / "a.csv", "--output", out, *CAST)
    pq.write_table(pa.table({"text": ["a"], "voice": [{"bytes": b"RIFF"}]}), data / "a.parquet")
    assert "holds bytes" in refusal("run", data / "a.parquet", "--output", out, *CAST)


@pytest.mark.parametrize("model", ["Cast", "Speaker"])
def test_every_placement_speaks_in_the_rows_own_voices(data, model):
    noise, casts = np.random.default_rng(1), []
    for row in range(6):
        soundfile.write(data / f"{row}.mp3", noise.uniform(-0.3, 0.3, 22_050), 44_100)
        casts.append([f"{row}.mp3", *["b.flac"] * (row % 2 * (model == "Cast"))])
    flags = [*stage(model), "--batch-size", 4, "--epochs", 2, "--trials", 1, "--json"]
    command = ["bench", "placement", write(data / "numbered.csv", casts), *flags]
    found = json.loads(pipeline(*command, env={"CUDA_VISIBLE_DEVICES": ""})[0])
    assert [(it["status"], it["rows"], it["errors"]) for it in found["results"]] == [
        ("ok", 6, 0)
    ] * 9
    assert [it["agreement"]["equal"] for it in found["results"][1:]] == [6] * 8
    assert found["workload"]["options"] == ({} if model == "Cast" else {"voice_cache": "false"})


@pytest.mark.alone
def test_large_voices_from_other_workers_still_fill_a_batch(data):
    soundfile.write(data / "long.wav", np.zeros(240_000), 24_000)
    source, log = write(data / "a.jsonl", [["long.wav"]] * 16), data / "log"
    flags = ["--modes", "eager_split", "--batch-size", 16, "--epochs", 1, "--trials", 1]
    command = ["bench", "placement", source, *stage("Speaker", log=log), *flags]
    pipeline(*command, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [it.count("240000") for it in log.read_text().splitlines()[1:]] == [16, 16]
