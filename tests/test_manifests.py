"""Every kind of manifest, from the files that its own tools write to the samples."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import corpora
from corpora import (
    CLIPS,
    LAYOUTS,
    RATE,
    WAVEFORM,
    check,
    decode,
    inspect,
    noise,
    samples_of,
    write_lines,
    write_tar,
)
from support import FIXTURES, features, pipeline, refusal, rows, run, sql

INPUTS = FIXTURES / "inputs"
CASES = json.loads((INPUTS / "manifests.json").read_text())


def names_cause(message, error):
    return any(word in message.replace(str(INPUTS), "").lower() for word in error["any_of"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["path"])
def test_awkward_manifests_give_their_known_rows(case, out):
    source, expected = INPUTS / case["path"], case.get("rows", [])
    if not expected:
        assert names_cause(refusal("run", source, "-o", out), case["error"])
        return
    listed = inspect(source)["first_rows"]
    found = listed if "prompts" in source.name else decode(source, out)
    if not case["ordered"]:
        expected = sorted(expected, key=lambda row: row["audio"])
    for row, shown, want in zip(found, listed, expected, strict=True):
        assert row["id"] == want.get("id", row["id"]) == shown["id"]
        assert (row["text"] or "") == want.get("text", "") or "error" in want
        assert all(row[name] == value for name, value in want.get("fields", {}).items())
        if want["outcome"] == "error":
            assert names_cause(row["error"], want["error"]), row["error"]
            assert names_cause(shown["error"], want["error"]), shown["error"]
            assert "line" not in want or row["error"].startswith(f"line {want['line']}: ")
            continue
        assert row["error"] is None and shown["error"] is None
        assert "audio" not in want or (INPUTS / want["audio"]).samefile(shown["path"])
        if audio := want.get("expect"):
            samples = features(row)[:, 0]
            assert row["sample_rate"] == audio["sample_rate"]
            assert audio["frames_min"] <= len(samples) <= audio["frames_max"]
            assert abs(np.abs(samples).argmax() - audio["marker"]) <= audio["marker_tol"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "in [1]").mkdir()
    return tmp_path / "in [1]"


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_rows_and_resumes(name, root, out):
    source = LAYOUTS[name](root)
    check(decode(source, out, "--shard-rows", 4))
    (out / "part-000000.parquet").unlink()
    assert run(source, out, *WAVEFORM)["run"]["shards"] == 1
    check(rows(out))
    query = f"SELECT sum(audio_info(audio).num_samples) AS n FROM read_manifest('{source}')"
    assert sql(query) == [{"n": sum(len(clip.samples) for clip in CLIPS)}]


@pytest.mark.parametrize("name", ["webdataset", "folder_of_gzipped_tars", "hugging_face_shards"])
def test_workers_and_benchmarks_read_audio_inside_files(name, root, out, start_worker):
    source = LAYOUTS[name](root)
    worker = start_worker("--allow-path", root.parent)
    check(decode(source, out, "--cluster", worker.url))
    modes = ("--modes", "lazy_local,lazy_cluster,bare_loop", "--cluster", worker.url)
    flags = ("--shuffle", "--epochs", 1, "--trials", 1, "--json")
    results = json.loads(pipeline("bench", "--lazy", source, *modes, *flags)[0])["results"]
    assert [(it["status"], it["errors"]) for it in results] == [("ok", 0)] * 3

    confined = start_worker("--allow-path", out)
    query = f"SELECT audio_info(audio).error AS e FROM read_manifest('{source}')"
    assert all("--allow-path" in row["e"] for row in sql(query, "--cluster", confined.url))


@pytest.mark.parametrize("flags", [["--embed-media"], ["--format", "webdataset"]])
def test_our_own_packed_audio_is_an_input(flags, root, out):
    run(corpora.parquet(root), root / "packed", "--audio-format", "flac", *flags)
    check(decode(root / "packed", out))
    shards = root / "packed" / ("*.parquet" if len(flags) == 1 else "*.tar")
    check(decode(shards, out, "--overwrite", "--id-column", "id"))
    assert "its own input" in refusal("run", shards, "-o", root / "packed", "--overwrite")


def test_patterns_and_lists_choose_files(root, out):
    for clip in CLIPS:
        clip.save(root / "a, b/deep")
        clip.save(root / "other", "wav")
    for pattern in ["**/*.flac", "a*", "*/*/19-7-000[0-9].{flac,mp3}", "other/19-7-{0000..5}.wav"]:
        check(decode(root / pattern, out, "--overwrite"), has_ids=False, has_texts=False)
    listing = write_lines(root / "list.txt", [f"a, b/deep/{clip.id}.flac" for clip in CLIPS])
    check(decode(listing, out, "--overwrite"), has_ids=False, has_texts=False)
    assert "none matches" in refusal("inspect", root / "*.flac")
    assert "0006.wav: no such file" in refusal("inspect", root / "other/19-7-{0000..6}.wav")


def test_flags_settle_what_is_ambiguous(root, out):
    path = CLIPS[0].save(root / "audio").name
    manifest = root / "a.csv"
    for encoding, text in {"cp1251": "Привет, мир и все", "cp932": "これはてすとです"}.items():
        manifest.write_bytes(f'path,text\n{path},"{text}"\n'.encode(encoding))
        assert "--encoding" in refusal("inspect", manifest)
        assert inspect(manifest, "--encoding", encoding)["first_rows"][0]["text"] == text
    write_lines(manifest, ["path:text", f'{path}:"one"'])
    assert "--audio-root" in inspect(manifest, "--delimiter", ":")["notes"][0]
    flags = ("--delimiter", ":", "--audio-root", root / "audio")
    [row] = decode(manifest, out, *flags, "--literal-quotes")
    assert row["text"] == '"one"' and np.array_equal(samples_of(row), CLIPS[0].samples)
    assert "--literal-quotes was given" in refusal("run", manifest, "-o", out, *WAVEFORM, *flags)


def test_a_job_that_began_on_a_plain_folder_is_refused_once_that_is_a_corpus(root, out):
    transcripts = corpora.librispeech(root) / "dev/19/7/19-7.trans.txt"
    check(decode(root, root.parent / "plain", "--plain"), has_ids=False, has_texts=False)
    transcripts.rename(root.parent / "aside")
    decode(root, out, "--shard-rows", 4)
    (out / "part-000001.parquet").unlink()
    (root.parent / "aside").rename(transcripts)
    assert "has changed" in refusal("run", root, "-o", out, *WAVEFORM)


def test_kaldi_faults_fail_their_rows_and_no_command_runs(root, out):
    stereo = noise(RATE, 1, [2])
    soundfile.write(root / "a.wav", stereo, RATE)
    script = ["a a.wav", f"b touch {root.parent}/ran |", "c sox a.wav -t wav - speed 0.9 |"]
    write_lines(root / "wav.scp", [*script, "d sph2pipe -f wav -p -c 2 a.wav |", "e x.ark:12"])
    segments = ["1 a 0.25 0.5 0", "2 d 0.5 -1", "3 b 0 1", "4 c 0 1", "5 e 0 1", "6 z 0 1"]
    write_lines(root / "segments", [*segments, "7 a 1 0.5", "8 a x", "9 a 0 1"])
    write_lines(root / "text", ["1 one", "9 this", "9 that"])
    write_lines(root / "utt2spk", ["1 007"])
    found = decode(root / "segments", out)
    assert np.array_equal(samples_of(found[0]), stereo[4000:8000, 0])
    assert np.array_equal(samples_of(found[1]), stereo[8000:, 1])
    assert (found[0]["speaker"], found[1]["text"]) == ("007", None) and found[1]["warning"]
    causes = ["never run", "never run", "archive", "missing", "ends at", "not a rec", "two diff"]
    assert all(cause in row["error"] for cause, row in zip(causes, found[2:], strict=True))
    assert not (root.parent / "ran").exists()


def test_lhotse_cuts_are_what_lhotse_loads(root, out):
    from lhotse import AudioSource, CutSet, Recording, SupervisionSegment

    for name, seed in {"a": 1, "b": 2}.items():
        soundfile.write(root / f"{name}.flac", noise(RATE, seed, [2]), RATE)
    files = {"a": [0, 1], "b": [2, 3]}
    sources = [AudioSource("file", it, f"{root}/{name}.flac") for name, it in files.items()]
    whole = Recording("r", sources, RATE, RATE, 1.0).to_cut()
    whole.supervisions = [
        SupervisionSegment("y", "r", 0.5, 0.2, 3, "second", custom={"path": "x", "snr": 2.5}),
        SupervisionSegment("x", "r", 0.3, 0.1, 3, "first"),
    ]
    part = whole.truncate(offset=0.2345, duration=0.6)
    good = [part.with_channels(3), part.with_channels(0), part.with_channels([2, 3])]
    bad = [whole, good[0].perturb_speed(1.1), good[0].pad(2.0)]
    bad.append(good[0].resample(8000).resample(RATE))
    CutSet.from_cuts(good + bad).to_file(root / "cuts.jsonl")
    found = decode(root / "cuts.jsonl", out, "--channel", "mean")
    for row, cut in zip(found, good, strict=False):
        assert np.array_equal(features(row)[:, 0], cut.load_audio().mean(axis=0))
    assert [row["text"] for row in found[:2]] == ["first second", None]
    causes = ["no one file", "Speed", "MixedCut", "8000 Hz and back"]
    assert all(cause in row["error"] for cause, row in zip(causes, found[3:], strict=True))
    query = f"SELECT decode(audio) AS a FROM read_manifest('{root}/cuts.jsonl') LIMIT 1"
    assert np.allclose(np.ravel(sql(query)[0]["a"]), good[0].load_audio()[0], atol=1e-7)
    flags = ("--modes", "lazy_local,bare_loop", "--epochs", 1, "--trials", 1, "--json")
    record = json.loads(pipeline("bench", "--lazy", root / "cuts.jsonl", *flags)[0])
    assert [it["status"] for it in record["results"]] == ["ok", "ok"]


def salvage(source, out, *flags):
    """The rows of a job that fails, since damage hid an unknown number of them."""
    said = refusal("run", source, "--output", out, *corpora.WAVEFORM, *flags)
    assert "unknown number of rows" in said
    return rows(out)


def test_a_damaged_shard_costs_only_its_own_rows(root, out):
    source = corpora.webdataset(root)
    whole = (root / "shard-001.tar").read_bytes()
    (root / "shard-000.tar").write_text("<html>Not found</html>")
    (root / "shard-001.tar").write_bytes(whole[: whole.rindex(b"fLaC") + 100])
    found = salvage(source, out)
    assert "shard-000.tar: this is not a tar" in found[0]["error"]
    assert "truncated" in found[2]["error"]
    assert [row["id"] for row in found if not row["error"]] == [CLIPS[n].id for n in (2, 4, 5)]
    (root / "cut.tgz").write_bytes(gzip.compress(whole)[:-1000])
    found = salvage(root / "cut.tgz", out, "--overwrite")
    assert np.array_equal(samples_of(found[0]), CLIPS[2].samples) and "trunc" in found[1]["error"]


def test_a_sample_with_two_recordings_says_which_it_took(root, out):
    key = "long/" * 40 + "a"
    members = [(f"{key}.{name}.flac", CLIPS[n].encoded()) for n, name in enumerate("xy")]
    source = write_tar(root / "a.tar", [*members, (f"{key}.cls", b"007")])
    [row] = decode(source, out)
    assert (row["id"], row["cls"]) == (key, "007") and "--audio-column" in row["warning"]
    [row] = decode(source, out, "--overwrite", "--audio-column", "y.flac", "--text-column", "cls")
    assert np.array_equal(samples_of(row), CLIPS[1].samples) and row["text"] == "007"


def test_a_tables_own_columns_keep_their_types(root, out):
    path = CLIPS[0].save(root).name
    columns = {"ID": [2**62 + 1], "Path": [path], "offset": [float("nan")], "tags": [["a", "b"]]}
    columns |= {"snr": pa.array([0.1], pa.float32()), "ok": [True], "image": [b"\xff"]}
    pq.write_table(pa.table(columns), root / "0.parquet")
    pd.DataFrame({"Path": [path], "snr": ["high"], "new": [1]}).to_parquet(root / "1.parquet")
    first, second = decode(root / "*.parquet", out)
    assert [first[name] for name in ("id", "tags", "snr")] == [str(2**62 + 1), ["a", "b"], "0.1"]
    assert first["ok"] is True and np.array_equal(samples_of(first), CLIPS[0].samples)
    assert (first["image"], second["snr"], second["new"]) == (b"\xff", "high", 1)
    (root / "1.parquet").write_bytes((root / "0.parquet").read_bytes()[:-9])
    assert "truncated" in inspect(root / "*.parquet")["bad_rows"][-1]["error"]


def test_rows_in_many_pages_are_each_found(root, out):
    clips = [corpora.Clip(str(n), "", noise(20000 + n, n)) for n in range(40)]
    audio = [None if n % 7 == 3 else it.encoded("wav") for n, it in enumerate(clips)]
    for options in [{"write_page_index": True}, {"data_page_version": "2.0"}]:
        table = pa.table({"speech": audio})
        pq.write_table(table, root / "a.parquet", 30, write_batch_size=3, **options)
        found = decode(root / "a.parquet", out, "--overwrite", "--shard-rows", 7)
        for number, (row, clip, file) in enumerate(zip(found, clips, audio, strict=True), 1):
            assert row["id"] == f"a.parquet#{number}"
            assert np.array_equal(samples_of(row), clip.samples) if file else row["error"]


def test_a_changed_shard_or_transcript_stops_a_resume(root, out):
    source = corpora.webdataset(root)
    run(source, out)
    shutil.copy(root / "shard-000.tar", root / "shard-002.tar")
    assert "has changed" in refusal("run", source, "-o", out)
    run(corpora.kaldi(root), out, "--overwrite")
    write_lines(root / "text", [f"{clip.id} other" for clip in CLIPS])
    assert "has changed" in refusal("run", root, "-o", out)


def test_gzip_past_a_limit_is_refused(root):
    block = gzip.compress(b"a" * (16 << 20))
    (root / "line.csv.gz").write_bytes(gzip.compress(b"path\n") + block * 64)
    assert "limit of 64 MiB" in refusal("inspect", root / "line.csv.gz")
    (root / "zeros.tar.gz").write_bytes(gzip.compress(bytes(16 << 20)) * 4096)
    assert "200 times" in refusal("inspect", root / "zeros.tar.gz")
    (root / "cut.csv.gz").write_bytes(gzip.compress(b"path\na.wav\n")[:-6])
    assert "truncated" in refusal("inspect", root / "cut.csv.gz")


@pytest.mark.parametrize(
    ("name", "lines", "texts"),
    [
        ("a.csv", ["a.wav,yes", "a.wav,file", "a.wav,no"], ["yes", "file", "no"]),
        ("a.tsv", ["a.wav\tyes, file", "a.wav\tAudio."], ["yes, file", "Audio."]),
        ("a.csv", ["path,column_2", "bare,File", "a.wav,two"], ["File", "two"]),
        ("a.csv", ["bare,File", "a.wav,two"], ["File", "two"]),
        ("a.csv", ["Corpus v2,", "recording,column_2", "a.wav,one"], ["one"]),
        ("a.csv", ["path,column_2,offset,duration", "a.wav,one,NA,NaN"], ["one"]),
    ],
)
def test_no_row_is_taken_for_the_header(name, lines, texts, root):
    shutil.copy(CLIPS[0].save(root, "wav").rename(root / "a.wav"), root / "bare")
    found = inspect(write_lines(root / name, lines), "--text-column", "column_2")["first_rows"]
    assert [(row["text"], row["error"]) for row in found] == [(text, None) for text in texts]


def test_a_job_warns_of_what_it_leaves_out(root, out):
    def warnings(source, *flags):
        said = pipeline("run", source, "-o", out, "--overwrite", *flags)[1]
        return " ".join(line for line in said.splitlines() if line.startswith("warning"))

    name = [CLIPS[0].save(root / split).name for split in ("train", "test")][0]
    listed = write_lines(root / "train/metadata.csv", ["file_name,text", f"{name},one"])
    assert f"does not list: 1, such as test/{name}" in warnings(root)
    write_lines(root / "test/metadata.jsonl", [json.dumps({"file_name": name, "text": "two"})])
    assert warnings(root) == "" and [row["text"] for row in rows(out)] == ["two", "one"]
    listed.write_bytes(f"path,start,end,channel,text\n{name},0,1,0,café\n".encode("cp1252"))
    said = warnings(listed, "--encoding", "windows-1252")
    assert "whole files" in said and "--channel" in said


def test_a_job_whose_encoding_was_guessed_resumes_once_it_is_named(root, out):
    name = CLIPS[0].save(root).name
    source = root / "a.csv"
    source.write_bytes(f"path,text\n{name},café\n{name},crème\n".encode("cp1252"))
    named = ("--encoding", "windows-1252")
    run(source, out, *named, "--shard-rows", 1)
    job_file = out / "__job/job.json"
    job = json.loads(job_file.read_text())
    del job["settings"]["reading"]
    job_file.write_text(json.dumps(job))
    (out / "part-000001.parquet").unlink()
    said = refusal("run", source, "-o", out)
    assert "a.csv: line 2 is not UTF-8" in said and "--encoding" in said
    assert "--encoding was not given" in refusal("run", source, "-o", out, "--encoding", "cp1251")
    assert run(source, out, *named)["run"]["shards"] == 1
    assert [row["text"] for row in rows(out)] == ["café", "crème"]

    source.write_text(f"path,text\n{name},café\n", "utf-8")
    run(source, out, "--overwrite")
    assert "has changed" in refusal("run", source, "-o", out, *named)


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        ("a.xlsx", b"PK\3\4\0", "as CSV"),
        ("a.csv.zst", b"\x28\xb5\x2f\xfd", "only gzip"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_manifest_is_called_what_it_is(name, start, cause, root):
    (root / name).write_bytes(start)
    assert cause in refusal("inspect", root / name)


def test_a_pattern_over_a_corpus_keeps_its_texts(root, out):
    check(decode(corpora.librispeech(root) / "de*", out))


def test_joined_zeroed_and_repeating_tars_hide_no_sample(root):
    def outcomes(data):
        (root / "a.tar").write_bytes(data)
        return [row["error"] or row["text"] for row in inspect(root / "a.tar")["first_rows"]]

    sample = [("a.flac", CLIPS[0].encoded("flac")), ("a.txt", b"one")]
    tar = write_tar(root / "a.tar", sample).read_bytes()
    assert outcomes(tar + tar) == outcomes(gzip.compress(tar + tar)) == ["one", "one"]
    assert ["zeros" in it for it in outcomes(tar + bytes(30_208) + tar)] == [False, True, False]
    assert ["zeros" in it for it in outcomes(tar + bytes(30_208))] == [False, True]


def test_a_truncated_parquet_shard_is_one_failed_row(root, out):
    for name in "abc":
        pq.write_table(corpora.embedded(), root / f"{name}.parquet")
    (root / "a.parquet").write_bytes((root / "a.parquet").read_bytes()[:-100])
    [failed, *found] = salvage(root, out)
    assert "a.parquet" in failed["error"] and "truncated" in failed["error"]
    check(found[: len(CLIPS)])
    check(found[len(CLIPS) :])


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_json_that_is_not_rows_is_refused(orient, root):
    corpora.frame(root).to_json(root / "a.json", orient=orient)
    assert 'orient="records"' in refusal("inspect", root / "a.json")
