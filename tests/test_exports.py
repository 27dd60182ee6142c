"""Exports describe the audio that was written, and a job over them hears the same sounds."""

import io
import json
import tarfile

import datasets
import lhotse
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import webdataset

from corpora import WAVEFORM, noise, write_lines
from support import (
    as_if_from_the_first_release,
    features,
    pipeline,
    refusal,
    rows,
    run,
    sql,
    stage,
    write_csv,
)

RATE = 24000
STATED = {
    "offset": 1.0,
    "duration": 2.0,
    "sampling_rate": 48000,
    "num_channels": 2,
    "channel": 1,
    "start": 1.0,
    "end_time": 3.0,
    "codec": "flac",
    "Format": "FLAC",
}
EXPORTS = {
    "nemo": (["--format=nemo"], "_manifest.jsonl"),
    "lhotse": (["--format=lhotse"], "_cuts.jsonl.gz"),
    "tars": (["--format=webdataset", "--audio-format=wav"], "*.tar"),
    "embedded": (["--embed-media"], "*.parquet"),
}


def write_jsonl(path, records):
    return write_lines(path, [json.dumps(record) for record in records])


@pytest.fixture
def talk(tmp_path):
    """Two seconds from the middle of a stereo recording at 48 kHz, and all that is said of it."""
    soundfile.write(tmp_path / "talk.flac", noise(4 * 48000, 1, [2]), 48000)
    record = {"path": "talk.flac", "text": "hi", "mood": "calm", "num_samples": 96000, **STATED}
    return write_jsonl(tmp_path / "talk.jsonl", [record])


def exported(kind, out):
    """Each clip's fields and its file, as the format's own tool gives them."""
    if kind == "nemo":
        lines = map(json.loads, (out / "_manifest.jsonl").read_text().splitlines())
        return [(line, out / line["audio_filepath"]) for line in lines]
    if kind == "lhotse":
        cuts = lhotse.CutSet.from_file(out / "_cuts.jsonl.gz").to_eager()
        lhotse.validate(cuts, read_data=True)
        return [
            (
                cut.supervisions[0].custom | {"duration": cut.duration},
                cut.recording.sources[0].source,
            )
            for cut in cuts
        ]
    if kind == "tars":
        samples = webdataset.WebDataset([str(it) for it in out.glob("*.tar")], shardshuffle=False)
        return [(json.loads(sample["json"]), io.BytesIO(sample["wav"])) for sample in samples]
    return [(row, io.BytesIO(row["audio"]["bytes"])) for row in rows(out)]


@pytest.mark.parametrize("kind", EXPORTS)
@pytest.mark.parametrize(
    "flags", [[], ["--max-length=1200"], stage("Noise", seconds=0.5)], ids=["span", "cut", "made"]
)
def test_nothing_of_the_inputs_audio_passes_for_the_written_files(talk, out, kind, flags):
    run(talk, out, *EXPORTS[kind][0], f"--sample-rate={RATE}", *flags)
    [(fields, file)] = exported(kind, out)
    info = soundfile.info(file)
    assert (info.samplerate, info.channels, fields["mood"]) == (RATE, 1, "calm")
    assert fields["duration"] == pytest.approx(info.duration)
    assert fields.get("num_samples", info.frames) == info.frames
    assert {name: fields[f"input_{name}"] for name in STATED} == STATED
    assert (fields["input_path"], fields["input_num_samples"]) == ("talk.flac", 96000)
    assert {"path", *STATED} & {*fields} == {"duration"}


@pytest.mark.parametrize("kind", EXPORTS)
def test_a_warning_reaches_every_export(tmp_path, out, kind):
    soundfile.write(tmp_path / "loud.wav", np.array([0.5, 1.5, -2.0] * 400), 16000, "FLOAT")
    run(tmp_path / "loud.wav", out, *EXPORTS[kind][0])
    [(fields, _)] = exported(kind, out)
    assert fields["warning"] == "800 samples beyond full scale were clipped"


def test_hugging_face_loads_tars_whose_values_come_late(corpus, tmp_path, out):
    late = {"note": "x", "count": 3, "score": 0.5, "is_good": True}
    records = [{"path": "clips/00.wav", "gap": None if row == 0 else row} for row in range(9)]
    records[7] |= late
    records[8]["path"] = "clips/twice.wav"
    (corpus.folder / "clips/twice.wav").write_bytes(
        (corpus.folder / "clips/00.wav").read_bytes() * 2
    )
    records[0] |= dict.fromkeys(late) | {"score": float("nan")}
    manifest = corpus.folder / "late.parquet"
    pq.write_table(pa.Table.from_pylist(records), manifest)
    run(manifest, out, "--format=webdataset", "--shard-rows=6")
    loaded = datasets.load_dataset(
        "webdataset", data_files=f"{out}/*.tar", split="train", cache_dir=tmp_path / "cache"
    )
    found, index = list(loaded["json"]), rows(out / "_index")
    assert [row["gap"] for row in found] == [None, *range(1, 9)]
    assert found[7]["note"] == "x" and found[8]["warning"] == index[8]["warning"] != ""
    with tarfile.open(out / "part-000001.tar") as tar:
        sample = json.load(tar.extractfile(index[7]["output_key"] + ".json"))
    assert {name: sample[name] for name in late} == late


LATE_STAGE = """
class Late:
    takes = "text"
    output_rate = 8000
    outputs = {"values": list, "words": list[str]}

    def __call__(self, rows):
        early = {"values": [], "words": []}
        late = {"values": [0.5], "words": ["a"]}
        return [(late if row["text"] == "late" else early) | {"audio": [0.0] * 800} for row in rows]
"""


def test_hugging_face_loads_tars_whose_first_lists_are_empty(tmp_path, out):
    (tmp_path / "late.py").write_text(LATE_STAGE)
    prompts = write_lines(tmp_path / "prompts.txt", ["early"] * 6 + ["late"])
    model = f"--model=python:{tmp_path}/late.py:Late"
    summary = run(prompts, out, "--format=webdataset", "--features=kaldi", model)
    loaded = datasets.load_dataset(
        "webdataset", data_files=f"{out}/*.tar", split="train", cache_dir=tmp_path / "cache"
    )
    assert (summary["errors"], [row["text"] for row in loaded["json"]][5:]) == (
        0,
        ["early", "late"],
    )
    samples = webdataset.WebDataset([str(out / "part-000000.tar")], shardshuffle=False).decode()
    assert [sample["json"].get("words") for sample in samples] == [None] * 6 + [["a"]]


def inputs_of(kind, folder):
    return [folder, folder / EXPORTS[kind][1]]


@pytest.mark.parametrize("kind", EXPORTS)
def test_a_job_over_a_jobs_audio_keeps_its_rate_unless_told(talk, tmp_path, kind):
    run(talk, tmp_path / "first", *EXPORTS[kind][0], f"--sample-rate={RATE}")
    cases = [(["--format=nemo"], RATE), (["--features=waveform"], RATE), ([], 16000)]
    cases.append((["--format=nemo", "--sample-rate=8000"], 8000))
    for source in inputs_of(kind, tmp_path / "first"):
        for flags, rate in cases:
            run(source, tmp_path / "second", "--overwrite", *flags)
            assert [row["sample_rate"] for row in rows(tmp_path / "second")] == [rate]


def test_other_audio_is_resampled_to_16_khz(talk, out):
    run(talk, out, "--format=nemo")
    assert [row["sample_rate"] for row in rows(out)] == [16000]


@pytest.mark.parametrize("rate", [16000, RATE])
def test_a_job_begun_at_16_khz_goes_on_only_if_that_is_its_audios_rate(talk, tmp_path, out, rate):
    run(talk, tmp_path / "first", "--format=nemo", f"--sample-rate={rate}")
    run(tmp_path / "first", out, "--format=nemo", "--sample-rate=16000")
    (out / "_summary.json").unlink()
    again = ("run", tmp_path / "first", "-o", out, "--format=nemo")
    if rate == 16000:
        pipeline(*again)
    else:
        assert "--sample-rate was 16000, and is now native" in refusal(*again)


def heard(path, offset, duration):
    [row] = sql(f"SELECT decode(clip('{path}', {offset}, {duration}), 'native') AS samples")
    return np.float32(row["samples"])


@pytest.mark.parametrize("kind", EXPORTS)
def test_a_part_of_a_jobs_clip_is_where_its_path_and_offset_say(talk, tmp_path, out, kind):
    first = tmp_path / "first"
    run(talk, first, *EXPORTS[kind][0], f"--sample-rate={RATE}")
    [(_, file)] = exported(kind, first)
    clip = soundfile.read(file, dtype="float32")[0]
    for source in inputs_of(kind, first):
        run(source, out, "--overwrite", "--features=waveform", "--segment=1")
        parts = sql(f"SELECT * EXCLUDE (audio) FROM read_manifest('{source}', '--segment=1')")
        for row, part, start in zip(rows(out), parts, (0, RATE), strict=True):
            expected = clip[start : start + RATE]
            assert np.array_equal(features(row)[:, 0], expected)
            assert np.array_equal(heard(part["path"], part["offset"], part["duration"]), expected)
            assert (row["offset"], row.get("path") != "talk.flac") == (start / RATE, True)
            assert (row["input_path"], row["input_offset"]) == ("talk.flac", 1.0)
        if source == first:
            assert np.array_equal(heard(row["path"], row["offset"], row["duration"]), expected)


def test_each_generation_keeps_its_path_with_its_offset(talk, tmp_path, out):
    run(talk, tmp_path / "first", "--format=nemo")
    run(tmp_path / "first", out, "--format=nemo", "--segment=1.5")
    _, (line, _) = exported("nemo", out)
    assert "first/_media/" in line["input_path"] and line["input_offset"] == 1.5
    assert (line["input_input_path"], line["input_input_offset"]) == ("talk.flac", 1.0)


def test_the_span_in_a_jobs_table_is_no_span_of_its_own_files(talk, tmp_path, out):
    run(talk, tmp_path / "first", "--format=nemo")
    run(tmp_path / "first/*.parquet", out, "--audio-column=output_path", *WAVEFORM)
    [row] = rows(out)
    assert (row["num_samples"], row["input_offset"], "offset" in row) == (32000, 1.0, False)


def sounds(source, *flags):
    table = ", ".join(f"'{word}'" for word in (source, *flags))
    found = sql(f"SELECT id, decode(audio, 'native') AS samples FROM read_manifest({table})")
    assert all(row["samples"] for row in found)
    return table, found


@pytest.mark.parametrize("kind", ["spans", "segments", "channels", "tars", "stated"])
def test_a_copy_of_a_manifests_rows_reads_back_as_the_same_sounds(tmp_path, kind):
    soundfile.write(tmp_path / "a.flac", noise(8000, 1, [2]), 8000)
    source, flags = tmp_path / "a.csv", ["--segment=0.3"] * (kind == "segments")
    write_lines(source, ["id,path,offset,duration", "head,a.flac,,0.25", "all,a.flac,,"])
    if kind == "stated":
        write_lines(source, ["id,path,duration", "all,a.flac,0.9"])
    if kind == "channels":
        cut = lhotse.Recording.from_file(tmp_path / "a.flac").to_cut().with_channels(1)
        source = tmp_path / "cuts.jsonl"
        lhotse.CutSet([cut.truncate(offset=0.25, duration=0.5)]).to_file(source)
    if kind == "tars":
        write_lines(source, ["id,path,offset,duration", "late,a.flac,0.25,0.5"])
        run(source, tmp_path / "tars", *EXPORTS["tars"][0])
        source = tmp_path / "tars/*.tar"
    table, expected = sounds(source, *flags)
    for columns in ("*", "id, audio, text"):
        for name, form in (("copy.parquet", "PARQUET"), ("copy.jsonl", "JSON")):
            query = f"SELECT {columns} FROM read_manifest({table})"
            pipeline("sql", f"COPY ({query}) TO '{tmp_path / name}' STORED AS {form}")
            assert sounds(tmp_path / name)[1] == expected, (columns, name)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--format=nemo"], None),
        (["--segment=1"], None),
        (["--format=webdataset"], "other keys in its samples' JSON"),
        (["--embed-media"], "as if it were the embedded audio"),
    ],
)
def test_an_earlier_releases_job_resumes_only_if_its_rows_are_the_same(talk, out, flags, words):
    run(talk, out, *flags)
    as_if_from_the_first_release(out)
    if words:
        said = refusal("run", talk, "-o", out, *flags)
        assert words in said and "--overwrite" in said
    else:
        assert run(talk, out, *flags)["run"]["shards"] == 0


def test_an_earlier_releases_segments_of_a_job_are_refused(talk, tmp_path, out):
    run(talk, tmp_path / "first", "--format=nemo")
    run(tmp_path / "first", out, "--segment=1")
    as_if_from_the_first_release(out)
    assert "other offsets" in refusal("run", tmp_path / "first", "-o", out, "--segment=1")


@pytest.mark.parametrize("stated", [0.5, 9.0])
def test_an_earlier_releases_filter_resumes_only_if_the_durations_were_right(corpus, out, stated):
    manifest = write_csv(corpus.folder / "m.csv", [{"path": "clips/00.wav", "duration": stated}])
    run(manifest, out, "--where=duration > 0.4")
    # That release kept the row under this condition too, if the row was stated to be long.
    condition = f"duration > {stated - 0.1}"
    job = out / "__job/job.json"
    job.write_text(job.read_text().replace("duration > 0.4", condition))
    as_if_from_the_first_release(out)
    if stated == 0.5:
        assert run(manifest, out, "--where", condition)["rows"] == 1
    else:
        assert "stated durations" in refusal("run", manifest, "-o", out, "--where", condition)


@pytest.mark.parametrize("seconds", [30, 31])
def test_an_earlier_releases_whisper_features_resume_only_if_none_was_cut(tmp_path, out, seconds):
    soundfile.write(tmp_path / "a.wav", noise(seconds * 16000, 1), 16000)
    run(tmp_path / "a.wav", out, "--features=whisper", "--max-length=3000")
    # That release wrote the same row with no --max-length.
    job = json.loads((out / "__job/job.json").read_text())
    job["settings"]["features"]["max_length"] = None
    (out / "__job/job.json").write_text(json.dumps(job))
    as_if_from_the_first_release(out)
    if seconds == 30:
        assert run(tmp_path / "a.wav", out, "--features=whisper")["rows"] == 1
    else:
        assert "--segment 30" in refusal("run", tmp_path / "a.wav", "-o", out, "--features=whisper")


def test_an_earlier_releases_job_over_opus_is_refused(corpus, out):
    soundfile.write(corpus.folder / "a.ogg", corpus.samples[0], 16000, subtype="OPUS")
    run(corpus.folder / "a.ogg", out)
    as_if_from_the_first_release(out)
    assert "decoded Opus" in refusal("run", corpus.folder / "a.ogg", "-o", out)
