"""Any job's folder is an input, with all its columns and its latest audio."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from corpora import write_tar
from support import features, pipeline, refusal, rows, run, sql, stage, write_csv

RATE = 16000
SCORE = stage("Measure")
# The jobs whose latest audio is still their input's.
WRITE_NO_AUDIO = {
    "scores": SCORE,
    "features": [],
    "tars of features": ["--format=webdataset"],
}
# These write a tenth of a second of each row, so that their audio differs from their input's.
CROPPED = ["--max-length=1600"]
WRITE_AUDIO = {
    "waveforms": ["--features=waveform", *CROPPED],
    "tars of waveforms": ["--format=webdataset", "--features=waveform", *CROPPED],
    "files": ["--audio-format=flac", *CROPPED],
    "embedded": ["--embed-media", *CROPPED],
    "tars of audio": ["--format=webdataset", "--audio-format=wav", *CROPPED],
    "nemo": ["--format=nemo", *CROPPED],
    "lhotse": ["--format=lhotse", *CROPPED],
}
KINDS = WRITE_NO_AUDIO | WRITE_AUDIO


def heard(source, folder, *flags, **options):
    """Each row's id and samples, as a job over `source` writes them. A failed row has None."""
    run(source, folder, "--audio-format=wav", "--overwrite", *flags, **options)

    def samples(row):
        return soundfile.read(folder / row["output_path"], dtype="int16")[0].tolist()

    return [(row["id"], None if row["error"] else samples(row)) for row in rows(folder)]


def expected(corpus, length=None):
    def samples(row):
        return None if row in corpus.bad else corpus.samples[row][:length].tolist()

    return [(record["id"], samples(row)) for row, record in enumerate(corpus.records)]


def run_as_before(source, folder, *flags, **options):
    """A job whose shards don't say where their audio is, as in release 0.1.0."""
    run(source, folder, *flags, **options)
    shards = list(folder.rglob("part-*.parquet"))
    assert any(b'"origins"' in shard.read_bytes() for shard in shards)
    for shard in shards:
        shard.write_bytes(shard.read_bytes().replace(b'"origins"', b'"unknown"'))


@pytest.fixture(params=[run, run_as_before])
def run_first(request):
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_folder_gives_its_latest_audio(corpus, out, tmp_path, kind):
    run("train.csv", out, "--shard-rows=16", *KINDS[kind], cwd=corpus.folder)
    corpus.manifest.unlink()
    if kind in WRITE_AUDIO:
        shutil.rmtree(corpus.folder)
    clips = expected(corpus, 1600 if kind in WRITE_AUDIO else None)
    assert heard(out, tmp_path / "next") == clips
    assert [row["speaker"] for row in rows(tmp_path / "next")] == [f"s{n % 4}" for n in range(40)]

    lengths = [samples and len(samples) for _, samples in clips]
    for table in (f"read_manifest('{out}')", f"'{out}'"):
        found = sql(f"SELECT audio_info(audio).num_samples AS n FROM {table}")
        assert [row["n"] for row in found] == lengths
    report = json.loads(pipeline("inspect", out, "--json")[0])
    assert (report["rows"], report["errors"]) == (40, 2)


@pytest.mark.parametrize("kind", WRITE_NO_AUDIO)
def test_an_earlier_releases_folder_gives_its_inputs_audio(corpus, out, tmp_path, kind):
    run_as_before("train.csv", out, "--where=speaker != 's0'", *KINDS[kind], cwd=corpus.folder)
    clips = [clip for row, clip in enumerate(expected(corpus)) if row % 4]
    assert heard(out, tmp_path / "next") == clips
    corpus.manifest.unlink()
    assert heard(out, tmp_path / "next") == clips
    _, said = pipeline("run", out, "-o", tmp_path / "nemo", "--format=nemo")
    assert 'the files in "path"' in said


@pytest.mark.quick
def test_columns_keep_their_types_and_a_new_output_takes_the_name(corpus, out, tmp_path):
    run(corpus.manifest, out, *SCORE)
    run(out, tmp_path / "again", *SCORE)
    first, second = pq.read_table(out), pq.read_table(tmp_path / "again")
    for name in ("peak", "samples", "ends", "is_long"):
        assert second[name].equals(first[name]) and second[f"input_{name}"].equals(first[name])
    for name in ("id", "path", "speaker", "text", "error"):
        assert second[name].equals(first[name])


def test_features_are_read_if_they_are_those_wanted_and_else_made_afresh(corpus, out, tmp_path):
    run(corpus.manifest, tmp_path / "wanted", "--feature-dim=9")
    run(corpus.manifest, out, "--format=webdataset")
    run(out, tmp_path / "filtered", "--where=speaker != 's9'")
    tar = out / "part-000000.tar"
    damaged = bytearray(tar.read_bytes())
    damaged[damaged.index(b"\x93NUMPY") + 200] ^= 1
    tar.write_bytes(damaged)
    assert run(out, tmp_path / "damaged")["errors"] == 3
    shutil.rmtree(out)
    run(tmp_path / "filtered", tmp_path / "other", "--feature-dim=9")
    assert pq.read_table(tmp_path / "other").equals(pq.read_table(tmp_path / "wanted"))

    run(corpus.manifest, tmp_path / "kaldi")
    for read, made in zip(rows(tmp_path / "filtered"), rows(tmp_path / "kaldi"), strict=True):
        assert read["error"] or np.array_equal(features(read), features(made))


def wav(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format="wav")
    return file.getvalue()


def spans(corpus):
    records = [{"path": "clips/38.wav", "offset": n / 8, "duration": 0.25} for n in range(6)]
    return write_csv(corpus.folder / "spans.csv", records), []


def channels(corpus):
    stereo = corpus.folder / "stereo.wav"
    soundfile.write(stereo, np.stack([corpus.samples[0], corpus.samples[1][:8000]], 1), RATE)
    clips = [{"path": str(stereo), "offset": 0.125, "channel": channel} for channel in (1, 0)]
    lines = [json.dumps({"id": f"c{n}", "audio": clip}) for n, clip in enumerate(clips)]
    (corpus.folder / "clips.jsonl").write_text("\n".join(lines))
    return corpus.folder / "clips.jsonl", []


def tars(corpus):
    """The two have the same keys."""
    for tar in range(2):
        members = []
        for key in range(3):
            members += [(f"{key}.wav", wav(corpus.samples[3 * tar + key]))]
            members += [(f"{key}.txt", f"row {key} of {tar}".encode())]
        write_tar(corpus.folder / f"{tar}.tar", members)
    return corpus.folder / "*.tar", []


def parquet(corpus):
    files = [{"bytes": wav(samples), "path": None} for samples in corpus.samples[:5]]
    pq.write_table(pa.table({"audio": files}), corpus.folder / "table.parquet")
    return corpus.folder / "table.parquet", []


def segments(corpus):
    return corpus.manifest, ["--segment=0.75"]


def audio_of_a_job(corpus):
    run(corpus.manifest, corpus.folder / "job", *WRITE_AUDIO["tars of audio"])
    return corpus.folder / "job", []


@pytest.mark.parametrize("make", [spans, channels, tars, parquet, segments, audio_of_a_job])
def test_scores_lead_back_to_the_very_audio_that_was_scored(corpus, out, tmp_path, make, run_first):
    source, flags = make(corpus)
    run_first(source, out, *SCORE, *flags)
    clips = heard(source, tmp_path / "direct", *flags)
    assert len({tuple(samples) for _, samples in clips if samples}) > 1
    assert heard(out, tmp_path / "next") == clips


def test_audio_is_passed_on_by_jobs_that_never_open_it(corpus, out, tmp_path):
    corpus.mend()
    corpus.bad = ()
    run(corpus.manifest, tmp_path / "a", *stage("Shout"))
    run(tmp_path / "a", tmp_path / "b", *SCORE)
    run(tmp_path / "b", out, "--step", "set loud = peak > 0.1", "--step", "select loud")
    shutil.rmtree(tmp_path / "a")
    shutil.rmtree(tmp_path / "b")
    assert heard(out, tmp_path / "next") == expected(corpus)


def test_retried_rows_and_kept_ones_both_have_their_audio(corpus, out, tmp_path):
    run(corpus.manifest, out, *SCORE)
    corpus.mend()
    corpus.bad = ()
    run(corpus.manifest, out, *SCORE, "--retry-errors")
    corpus.manifest.unlink()
    assert heard(out, tmp_path / "next") == expected(corpus)


def test_moved_recordings_are_found_with_the_folder_or_by_a_flag(corpus, tmp_path, run_first):
    project, result = tmp_path / "project", tmp_path / "next"
    project.mkdir()
    corpus.folder.rename(project / "data")
    run_first(project / "data/train.csv", project / "scores", *SCORE)
    (project / "scores").rename(tmp_path / "alone")
    assert heard(tmp_path / "alone", result) == expected(corpus)

    (tmp_path / "alone").rename(project / "scores")
    project = project.rename(tmp_path / "renamed")
    assert heard(project / "scores", result) == expected(corpus)

    (project / "data").rename(tmp_path / "archive")
    assert "--audio-root" in refusal("run", project / "scores", "-o", tmp_path / "lost")
    flags = ["--audio-root", tmp_path / "archive"]
    assert heard(project / "scores", result, *flags) == expected(corpus)
    wrong = ["--audio-root", project]
    assert "are not in" in refusal("run", project / "scores", "-o", tmp_path / "wrong", *wrong)


def test_audio_that_an_earlier_job_has_since_replaced_is_not_taken(
    corpus, out, tmp_path, run_first
):
    run(corpus.manifest, tmp_path / "clips", "--audio-format=wav", "--max-length=3200")
    run_first(tmp_path / "clips", out, *SCORE)
    run(corpus.manifest, tmp_path / "clips", "--audio-format=wav", *CROPPED, "--overwrite")
    said = refusal("run", out, "-o", tmp_path / "next")
    assert "edited after its job wrote it" in said or "written again since" in said


def test_generated_speech_is_the_latest_audio_and_a_voice_never_is(corpus, out, tmp_path):
    records = [{"id": "a", "text": "one two", "ref_audio": "clips/02.wav"}]
    prompts = write_csv(corpus.folder / "prompts.csv", records)
    run(prompts, tmp_path / "speech", *stage("Speaker"))
    run(tmp_path / "speech", out, *SCORE)
    ((_, samples),) = heard(out, tmp_path / "next")
    (made,) = (tmp_path / "speech").glob("_media/*/*.wav")
    assert samples == soundfile.read(made, dtype="int16")[0].tolist()
    assert rows(tmp_path / "next")[0]["sample_rate"] == 24000

    run(prompts, tmp_path / "features", *stage("Speaker"), "--features=kaldi")
    assert "wrote no audio" in refusal("run", tmp_path / "features", "-o", tmp_path / "x", *SCORE)


@pytest.mark.parametrize("flags", [[], ["--format=webdataset"], ["--embed-media"]])
def test_a_folder_with_no_audio_is_an_input_for_what_needs_none(tmp_path, out, flags):
    (tmp_path / "prompts.txt").write_text("a cat\na dog\n")
    run(tmp_path / "prompts.txt", out, *stage("Painter"), *flags)
    run(out, tmp_path / "next", *stage("Shout"))
    found = rows(tmp_path / "next")
    assert [(row["shouted"], row["output_width"]) for row in found] == [
        ("A CAT", 48),
        ("A DOG", 48),
    ]
    assert all(row["input_output_path"].startswith(str(out)) for row in found)
    for folder in (out, tmp_path / "next"):
        assert json.loads(pipeline("inspect", folder, "--json")[0])["rows"] == 2
        assert "wrote no audio" in refusal("run", folder, "-o", tmp_path / "features")
        assert sql(f"SELECT count(decode(audio)) AS n FROM '{folder}'") == [{"n": 0}]


@pytest.mark.parametrize("kind", ["scores", "features", "waveforms", "tars of waveforms"])
def test_any_folder_can_be_cut_into_segments(corpus, out, tmp_path, kind):
    run(corpus.manifest, out, *KINDS[kind], "--where=id = '002'")
    parts = [samples for _, samples in heard(out, tmp_path / "next", "--segment=0.05") if samples]
    whole = corpus.samples[2][: 1600 if kind in WRITE_AUDIO else None].tolist()
    assert len(parts) == len(whole) // 800 and np.concatenate(parts).tolist() == whole


def test_several_folders_are_one_input_and_equal_ids_keep_their_own_files(corpus, tmp_path):
    jobs, result = tmp_path / "jobs", tmp_path / "all"
    kinds = ["features", "files", "scores"]
    for kind in kinds:
        run(corpus.manifest, jobs / kind, *KINDS[kind])
    clips = expected(corpus) + expected(corpus, 1600) + expected(corpus)
    assert heard(jobs / "*", result, "--sample-rate", RATE) == clips
    assert [row["peak"] is not None for row in rows(result)][::40] == [False, False, True]
    assert len(list(result.glob("_media/*/*"))) == 3 * 38

    pipeline("run", *(jobs / kind for kind in kinds), "-o", tmp_path / "a", "--audio-format=wav")
    listed = json.dumps([f"jobs/{kind}" for kind in kinds])
    (tmp_path / "job.toml").write_text(f'input = {listed}\noutput = "b"\naudio-format = "wav"')
    pipeline("run", tmp_path / "job.toml")
    assert rows(tmp_path / "a") == rows(tmp_path / "b") == rows(result)
    count = f"SELECT count(decode(audio)) AS n FROM read_manifest('{jobs}/{{files,scores}}')"
    assert sql(count) == [{"n": 76}]
    assert f"give '{jobs}/*'" in refusal("run", jobs, "-o", tmp_path / "parent")
    assert "would match its own output" in refusal("run", jobs / "*", "-o", jobs / "merged")


def test_an_unfinished_job_is_never_read_in_silence(corpus, tmp_path):
    jobs, result = tmp_path / "jobs", tmp_path / "next"
    for name in "ab":
        run(corpus.manifest, jobs / name, "--embed-media", "--shard-rows=16")
    (jobs / "b/_summary.json").unlink()
    (jobs / "b/part-000002.parquet").unlink()
    for sources in ([jobs / "b"], [jobs / "a", jobs / "b"], [jobs / "*"]):
        assert "has not finished" in refusal("run", *sources, "-o", result)
    assert "has not finished" in refusal("inspect", jobs / "b")
    for table in (f"'{jobs}/b'", f"'{jobs}/b/'", f"read_manifest('{jobs}/b')"):
        assert "has not finished" in refusal("sql", f"SELECT count(*) FROM {table}")

    shards = jobs / "b/*.parquet"
    assert "has not finished" in pipeline("run", shards, "-o", result)[1]
    assert "has not finished" in pipeline("sql", f"SELECT count(*) FROM '{shards}'")[1]
    assert not pipeline("sql", f"SELECT count(*) FROM '{jobs}/a/*.parquet'")[1]


def test_a_bare_from_shows_a_jobs_table(corpus, out):
    run(corpus.manifest, out, "--step=select speaker")
    assert sql(f"FROM '{out}'") == rows(out)


def test_sql_adds_audio_to_a_jobs_table_only_where_it_is_named(corpus, out, tmp_path):
    records = [{"audio": record["path"]} for record in corpus.records[:3]]
    run(write_csv(corpus.folder / "audio.csv", records), out, "--audio-format=wav", *CROPPED)
    table = f"read_manifest('{out}')"
    assert sql(f"SELECT * FROM {table}") == rows(out)
    assert sql(f"SELECT audio FROM {table}") == records
    found = sql(f"SELECT input_audio, audio_info(audio).num_samples AS n FROM {table}")
    assert found == [{"input_audio": record["audio"], "n": 1600} for record in records]

    source, _ = spans(corpus)
    run(source, tmp_path / "features")
    query = f"SELECT id, audio, features FROM '{tmp_path}/features' WHERE \"offset\" > 0.2"
    sql(f"COPY (SELECT id, audio FROM ({query})) TO '{tmp_path}/kept.jsonl'")
    assert heard(tmp_path / "kept.jsonl", tmp_path / "a") == heard(source, tmp_path / "b")[2:]
    assert [row["audio"]["offset"] for row in sql(query)] == [0.25, 0.375, 0.5, 0.625]


def test_updates_pass_down_a_chain_of_jobs_with_each_rows_audio(corpus, out, tmp_path):
    first = tmp_path / "features"
    write_csv(corpus.manifest, corpus.records[10:])
    run(corpus.manifest, first, "--shard-rows=8")
    run(first, out, "--where=speaker != 's9'")
    write_csv(corpus.manifest, corpus.records)
    run(corpus.manifest, first, "--update")
    assert "--update" in refusal("run", first, "-o", out, "--where=speaker != 's9'")
    run(first, out, "--where=speaker != 's9'", "--update")
    corpus.manifest.unlink()
    shutil.rmtree(first)
    assert heard(out, tmp_path / "next") == expected(corpus)
