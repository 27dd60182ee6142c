"""However it is stopped, a job loses and doubles nothing, and harms nobody else's files."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess

import pytest
import soundfile

from kills import contents, survive_kills
from support import (
    FIXTURES,
    PIPELINE,
    features,
    finish,
    pipeline,
    refusal,
    rows,
    run,
    start,
    times,
    wait_for_shards,
    write_csv,
)


@pytest.mark.parametrize(
    ("seed", "flags"),
    [(1, []), (2, ["--format=webdataset"]), (3, ["--workers=2"])],
)
def test_kills_at_random_moments(long_job, tmp_path, seed, flags):
    command = [PIPELINE, "run", long_job.manifest, *long_job.flags, *flags]
    assert survive_kills(command, tmp_path, kills=5, seed=seed) > 0


def test_kills_while_writing_audio_files(long_job, tmp_path):
    flags = ["--format=nemo", "--audio-format=flac", "--where=speaker = 's3'", "--shard-rows=50"]
    assert survive_kills([PIPELINE, "run", long_job.manifest, *flags], tmp_path, 4, seed=4) > 0


@pytest.mark.quick
def test_ctrl_c_leaves_a_job_that_resumes(long_job, out):
    job = start("run", long_job.manifest, "--output", out, *long_job.flags)
    wait_for_shards(out)
    job.send_signal(signal.SIGINT)
    assert "resume" in finish(job, succeeds=False)[1] and job.returncode == 130
    assert sorted(path.name for path in (out / "__job").iterdir()) == ["job.json", "lock"]
    done = len(list(out.glob("*.parquet")))
    assert run(long_job.manifest, out, *long_job.flags)["run"]["shards"] == 48 - done
    assert contents(out) == long_job.expected


@pytest.mark.quick
def test_a_finished_job_does_nothing(corpus, out):
    first = run(corpus.manifest, out)
    before = times(out)
    os.utime(corpus.manifest)
    assert run("../data/./train.csv", out, cwd=corpus.folder) == first | {"run": None}
    assert "already complete" in pipeline("run", corpus.manifest, "--output", out)[0]
    assert times(out) == before


@pytest.mark.quick
def test_a_missing_or_damaged_shard_is_redone(corpus, out):
    run(corpus.manifest, out, "--shard-rows=8")
    expected = contents(out)
    (out / "part-000004.parquet").unlink()
    os.truncate(out / "part-000001.parquet", 5000)
    shutil.copy(out / "part-000000.parquet", out / "part-000002.parquet")
    assert run(corpus.manifest, out)["run"]["shards"] == 3
    assert contents(out) == expected


def test_a_shard_is_synced_before_it_is_named_and_its_folder_after(corpus, tmp_path, out):
    """That order is what makes a power cut no worse than a kill."""
    if not shutil.which("strace"):
        pytest.skip("it needs strace")
    log = tmp_path / "calls"
    trace = ["strace", "-f", "-y", "-o", log, "-e", "trace=fsync,syncfs,/^rename"]
    run(corpus.manifest, out, "--format=nemo", prefix=trace)
    calls = log.read_text().splitlines()
    last_media = max(at for at, call in enumerate(calls) if "_media/" in call)
    [commit] = [at for at, call in enumerate(calls) if "part-000000.parquet" in call]
    temporary = re.search('"(.*?)"', calls[commit])[1]
    between = "".join(calls[last_media:commit])
    assert "syncfs(" in between and re.search(rf"fsync\(\d+<{re.escape(temporary)}>", between)
    assert re.search(rf"fsync\(\d+<{re.escape(str(out))}>", calls[commit + 1])


def test_a_full_disk(long_job, out):
    out.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=3m", "none", out]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("it needs the right to mount a tmpfs")
    try:
        message = refusal("run", long_job.manifest, "--output", out, *long_job.flags)
        assert "No space left" in message and str(out) in message
        assert contents(out) and contents(out).items() < long_job.expected.items()
        subprocess.run(["mount", "-o", "remount,size=100m", out], check=True)
        run(long_job.manifest, out, *long_job.flags)
        assert contents(out) == long_job.expected
    finally:
        subprocess.run(["umount", out], check=True)


def test_a_write_that_fails_is_no_rows_error(corpus, out):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))

    arguments = ["run", corpus.manifest, "--output", out, "--shard-rows=8"]
    assert "File too large" in refusal(*arguments, preexec_fn=limit_file_size)
    assert json.loads(pipeline(*arguments, "--json")[0])["errors"] == 2
    assert [row["id"] for row in rows(out)] == [record["id"] for record in corpus.records]


@pytest.mark.parametrize(
    "change",
    [
        "--features=lhotse",
        "--feature-dim=40",
        "--sample-rate=8000",
        "--channel=0",
        "--max-length=9",
        "--where=duration > 1",
        "--format=webdataset",
        "--shard-rows=3",
        "--id-column=speaker",
    ],
)
def test_changed_settings_are_refused_by_name(corpus, out, change):
    run(corpus.manifest, out)
    before = times(out)
    message = refusal("run", corpus.manifest, "--output", out, change)
    assert f"{change.split('=')[0]} was" in message and "--overwrite" in message
    assert times(out) == before


def test_a_changed_manifest_is_refused(corpus, out):
    run(corpus.manifest, out)
    text = corpus.manifest.read_bytes()
    for changed in (text + b"40,clips/00.wav,more,s0\r\n", text.replace(b"line 20", b"lane 20")):
        corpus.manifest.write_bytes(changed)
        assert "train.csv has changed" in refusal("run", corpus.manifest, "--output", out)


def test_an_edit_deep_in_a_huge_manifest_is_found(corpus, out):
    line = f"clips/00.wav,{'x' * 30_000}\n".encode()
    manifest = corpus.folder / "huge.csv"
    manifest.write_bytes(b"path,note\n" + line * 9_200)
    run(manifest, out, "--where=false")
    with open(manifest, "r+b") as file:
        file.seek(10 + 300 * len(line) + 100)
        file.write(b"y")
    assert "has changed, in the rows of" in refusal("run", manifest, "-o", out, "--where=false")
    manifest.unlink()


def test_a_changed_folder_is_refused_but_a_mended_file_is_not(corpus):
    clips = corpus.folder / "clips"
    out = clips / "out"
    flags = ["--format=nemo", "--shard-rows=4"]
    assert run(clips, out, *flags)["errors"] == 1
    soundfile.write(clips / "07.flac", corpus.samples[7], 16000)
    assert run(clips, out, *flags, "--retry-errors")["errors"] == 0
    shutil.copy(clips / "02.wav", clips / "00.wav")
    assert "has changed" in refusal("run", clips, "--output", out, *flags)
    shutil.copy(clips / "02.wav", clips / "new.wav")
    assert "it had 39 files, and now has 40" in refusal("run", clips, "--output", out, *flags)


@pytest.mark.quick
def test_overwrite_deletes_only_our_files(corpus, out):
    run(corpus.manifest, out, "--format=lhotse", "--shard-rows=4")
    mine = ["notes.txt", "mine.parquet", "part-00001.parquet", "_media/000001/mine.wav"]
    for name in mine:
        (out / name).write_text("mine")
    run(corpus.manifest, out, "--format=webdataset", "--overwrite")
    run(write_csv(corpus.folder / "few.csv", corpus.records[:3]), out, "--overwrite")
    ours = ["__job/job.json", "__job/lock", "_summary.json", "part-000000.parquet"]
    assert sorted(str(path.relative_to(out)) for path in times(out)) == sorted(mine + ours)


def test_a_strangers_file_with_one_of_our_names_is_never_replaced(corpus, out):
    out.mkdir()
    (out / "part-000000.parquet").write_text("mine")
    assert "in the way" in refusal("run", corpus.manifest, "--output", out, "--overwrite")
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


def test_a_second_job_on_a_folder_is_turned_away(long_job, out):
    first = start("run", long_job.manifest, "--output", out, *long_job.flags)
    wait_for_shards(out)
    first.send_signal(signal.SIGSTOP)
    try:
        for flags in (long_job.flags, ["--overwrite"]):
            assert "another job is writing" in refusal("run", long_job.manifest, "-o", out, *flags)
    finally:
        first.send_signal(signal.SIGCONT)
    finish(first)
    assert contents(out) == long_job.expected


def test_jobs_started_together_leave_one_right_result(long_job, out):
    jobs = [start("run", long_job.manifest, "-o", out, *long_job.flags) for _ in range(4)]
    errors = [job.communicate(timeout=120)[1] for job in jobs]
    assert any(job.returncode == 0 for job in jobs)
    assert all(j.returncode == 0 or "is writing" in e for j, e in zip(jobs, errors, strict=True))
    assert contents(out) == long_job.expected


def test_a_later_releases_job_is_refused(corpus, out):
    run(corpus.manifest, out)
    job = out / "__job/job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"version": 99}))
    assert "version 99" in refusal("run", corpus.manifest, "--output", out)


def test_a_cut_tar_or_a_lost_audio_file_is_written_again(corpus, tmp_path):
    for kind, pattern in [("webdataset", "part-000001.tar"), ("nemo", "_media/000001/*")]:
        out, flags = tmp_path / kind, ["--format", kind, "--shard-rows=16"]
        run(corpus.manifest, out, *flags)
        expected, victim = contents(out), next(out.glob(pattern))
        os.truncate(victim, 20_000) if kind == "webdataset" else victim.unlink()
        assert run(corpus.manifest, out, *flags)["run"]["shards"] == 1
        assert contents(out) == expected


def test_overwrite_never_deletes_the_input(corpus, out):
    run(corpus.manifest, out, "--format=nemo")
    before = times(out)
    listed = write_csv(corpus.folder / "own.csv", [{"path": next(out.rglob("*.wav"))}])
    for source in (out, out / "_manifest.jsonl", out / "_media", listed):
        assert "its own input" in refusal("run", source, "--output", out, "--overwrite")
    refusal("run", corpus.manifest, "--output", out, "--overwrite", "--where=speaker > 1")
    assert times(out) == before


@pytest.mark.quick
def test_a_folder_in_format_1_opens_and_resumes(tmp_path, out):
    shutil.copytree(FIXTURES / "jobs/format-1", tmp_path / "job")
    stored, job_file = tmp_path / "job/out", tmp_path / "job/out/__job/job.json"
    expected = rows(stored)
    run(stored, out)
    assert rows(out) == expected and len(expected) == 3

    job, manifest = json.loads(job_file.read_text()), tmp_path / "job/train.csv"
    job["input"]["location"] = str(manifest)
    job_file.write_text(json.dumps(job))
    shutil.copy(FIXTURES / "features/inputs/speech_16k.wav", tmp_path / "job")
    (stored / "part-000001.parquet").unlink()
    assert run(manifest, stored, "--feature-dim=4", "--max-length=2")["run"]["shards"] == 1
    assert rows(stored)[:2] == expected[:2]
    assert features(rows(stored)[2]) == pytest.approx(features(expected[2]), abs=1e-3)


@pytest.mark.quick
def test_a_stages_folder_in_format_1_resumes_to_the_same_files(tmp_path):
    folder = shutil.copytree(FIXTURES / "jobs/format-1-stage", tmp_path / "job")
    out = folder / "out"
    expected = contents(out)
    job_file = out / "__job/job.json"
    job_file.write_text(job_file.read_text().replace("/mnt/", f"{folder}/"))
    for name in ("_summary.json", "_manifest.jsonl", "part-000001.parquet"):
        (out / name).unlink()
    shutil.rmtree(out / "_media/000001")
    summary = run(folder / "job.toml", out)
    assert (summary["rows"], summary["errors"], summary["filtered"]) == (4, 1, 1)
    assert summary["run"]["shards"] == 1 and contents(out) == expected
