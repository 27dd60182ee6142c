"""A rerun never destroys, and never mixes old with new."""

import gzip
import json
import os
import shutil
import subprocess
import tarfile

import pyarrow.parquet as pq
import pytest
import soundfile

from kills import contents
from support import (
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

BRIEFLY = "--outage-wait=0.3s"


def data_times(folder):
    return {path: time for path, time in times(folder).items() if "__job" not in path.parts}


def refused_untouched(source, out, *flags):
    before = data_times(out)
    message = refusal("run", source, "-o", out, *flags)
    assert data_times(out) == before
    return message


def overwrite_bytes(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(data)


def with_bind_mount(source, target):
    """The prefix for a command that alone sees `source` at `target`."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("it needs the right to make a mount namespace")
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", source, target]


def first_media(out, shard=1):
    return min((out / f"_media/{shard:06}").iterdir())


def stop_after_two_shards(out):
    (out / "_summary.json").unlink()
    (out / "part-000002.parquet").unlink()


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("flags", [[], ["--workers=2"], ["--where=duration > 0.7"]])
def test_a_changed_audio_file_is_named_until_it_is_accepted(corpus, out, flags, is_finished):
    flags = ["--shard-rows=16", *flags]
    run(corpus.manifest, out, *flags)
    expected = contents(out)
    if not is_finished:
        stop_after_two_shards(out)
    soundfile.write(corpus.folder / "clips/02.wav", corpus.samples[2][::-1], 16000)
    message = refused_untouched(corpus.manifest, out, *flags)
    assert "clips/02.wav has changed" in message and "--accept-changes" in message

    [accepted] = run(corpus.manifest, out, *flags, "--accept-changes")["accepted_changes"]
    assert "clips/02.wav" in accepted["change"] and contents(out) == expected
    assert run(corpus.manifest, out, *flags)["accepted_changes"] == [accepted]
    os.utime(corpus.folder / "clips/04.wav", (1, 1))
    message = refused_untouched(corpus.manifest, out, *flags)
    assert "04.wav" in message and "02.wav" not in message


@pytest.mark.quick
def test_a_changed_tar_is_named(corpus, out):
    corpus.mend()
    with tarfile.open(corpus.folder / "a.tgz", "w:gz") as tar:
        tar.add(corpus.folder / "clips", ".")
    run(corpus.folder / "a.tgz", out, "--shard-rows=16")
    os.utime(corpus.folder / "a.tgz", (1, 1))
    assert "a.tgz has changed since" in refused_untouched(corpus.folder / "a.tgz", out)


def test_a_copy_of_the_input_elsewhere_can_be_accepted(corpus, tmp_path, out):
    corpus.mend()
    run(corpus.manifest, out, "--shard-rows=16")
    stop_after_two_shards(out)
    copy = shutil.copytree(corpus.folder, tmp_path / "copy", copy_function=shutil.copy)
    assert "--accept-changes" in refused_untouched(copy / "train.csv", out)
    summary = run(copy / "train.csv", out, "--accept-changes")
    assert (summary["rows"], summary["run"]["shards"]) == (40, 1)
    assert summary["input"] == str(copy / "train.csv") and len(summary["accepted_changes"]) == 2
    assert run(copy / "train.csv", out)["run"] is None


def test_sources_may_be_deleted_once_their_rows_are_written(corpus, out):
    run(corpus.manifest, out)
    shutil.rmtree(corpus.folder / "clips")
    assert run(corpus.manifest, out)["run"] is None


@pytest.mark.quick
def test_a_change_to_a_stages_helper_is_named_until_it_is_accepted(corpus, tmp_path, out):
    (tmp_path / "scale.py").write_text("FACTOR = 1\n")
    (tmp_path / "scaled.py").write_text(
        "import scale\nclass Scaled:\n    takes = 'text'\n    outputs = {'n': int}\n"
        "    def __call__(self, rows): return [scale.FACTOR for _ in rows]\n"
    )
    flags = ["--shard-rows=16", "--model", f"python:{tmp_path}/scaled.py:Scaled"]
    run(corpus.manifest, out, *flags)
    (tmp_path / "scale.py").write_text("FACTOR = 2\n")
    assert "scale.py" in refused_untouched(corpus.manifest, out, *flags)
    stop_after_two_shards(out)
    assert "scale.py" in refused_untouched(corpus.manifest, out, *flags)
    [accepted] = run(corpus.manifest, out, *flags, "--accept-changes")["accepted_changes"]
    assert "scale.py" in accepted["change"]
    assert [row["n"] for row in rows(out)] == [1] * 32 + [2] * 8
    assert run(corpus.manifest, out, *flags)["run"] is None


def rewrite_table(out):
    pq.write_table(pq.read_table(out / "part-000001.parquet"), out / "part-000001.parquet")
    return "part-000001.parquet"


def add_table(out):
    pq.write_table(pq.read_table(out / "part-000001.parquet"), out / "part-000007.parquet")
    return "part-000007.parquet"


def add_copy(out):
    shutil.copy(out / "part-000001.parquet", out / "part-000007.parquet")
    return "part-000007.parquet"


def trim_audio(out):
    samples, rate = soundfile.read(first_media(out))
    soundfile.write(first_media(out), samples[:1000], rate)
    return first_media(out).name


def quieten_audio_and_lose_another(out):
    samples, rate = soundfile.read(first_media(out))
    soundfile.write(first_media(out), samples / 2, rate)
    max(first_media(out).parent.iterdir()).unlink()
    return first_media(out).name


def correct_manifest(out):
    path = out / "_manifest.jsonl"
    path.write_text(path.read_text().replace("line 3", "lane 3"))
    return path.name


def filter_cuts(out):
    path = out / "_cuts.jsonl.gz"
    lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
    path.write_bytes(gzip.compress(b"".join(lines[1:])))
    return path.name


def append_to_tar(out):
    with tarfile.open(out / "part-000001.tar", "a") as tar:
        tar.add(out / "_summary.json", "notes.json")
    return "part-000001.tar"


@pytest.mark.parametrize(
    ("edit", "flags"),
    [
        (rewrite_table, []),
        (add_table, []),
        (add_copy, []),
        (trim_audio, ["--format=nemo"]),
        (trim_audio, ["--audio-format=flac"]),
        (quieten_audio_and_lose_another, ["--format=nemo"]),
        (correct_manifest, ["--format=nemo"]),
        (filter_cuts, ["--format=lhotse"]),
        (append_to_tar, ["--format=webdataset"]),
    ],
)
def test_what_someone_edited_or_added_is_left_alone(corpus, out, edit, flags):
    flags = ["--shard-rows=16", *flags]
    run(corpus.manifest, out, *flags)
    expected = contents(out)
    name = edit(out)
    message = refused_untouched(corpus.manifest, out, *flags)
    assert name in message and "left as it is" in message
    next(out.rglob(name)).unlink()
    run(corpus.manifest, out, *flags)
    assert contents(out) == expected


def cut(path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))


def keep_first_line(out):
    os.truncate(out / "_manifest.jsonl", (out / "_manifest.jsonl").read_bytes().index(b"\n") + 1)


DAMAGE = {
    "a footer": ([], lambda out: overwrite_bytes(out / "part-000001.parquet", -600, b"\xff" * 590)),
    "a zeroed footer": (
        [],
        lambda out: overwrite_bytes(out / "part-000001.parquet", -600, bytes(590)),
    ),
    "an empty WAV": (["--format=nemo"], lambda out: cut(first_media(out), 0)),
    "a cut WAV": (["--format=nemo", "--workers=2"], lambda out: cut(first_media(out))),
    "a cut FLAC": (["--audio-format=flac"], lambda out: cut(first_media(out), 0.9)),
    "a cut manifest": (["--format=nemo"], lambda out: cut(out / "_manifest.jsonl", 0.51)),
    "a manifest cut between lines": (["--format=nemo"], keep_first_line),
    "a cut cut set": (["--format=lhotse"], lambda out: cut(out / "_cuts.jsonl.gz")),
    "a cut tar": (["--format=webdataset"], lambda out: cut(out / "part-000001.tar")),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_any_rerun_makes_a_cut_file_again(corpus, out, name):
    flags, damage = DAMAGE[name]
    flags = ["--shard-rows=16", *flags]
    run(corpus.manifest, out, *flags)
    expected = contents(out)
    damage(out)
    assert run(corpus.manifest, out, *flags)["run"]["shards"] <= 1
    assert contents(out) == expected
    assert run(corpus.manifest, out, *flags, "--verify")["run"] is None


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ([], "part-000001.parquet"),
        (["--embed-media"], "part-000001.parquet"),
        (["--audio-format=flac"], "_media/000001/*"),
        (["--format=webdataset", "--audio-format=wav"], "part-000001.tar"),
    ],
)
def test_damage_in_place_is_noticed_when_read_back_or_verified(
    corpus, tmp_path, out, flags, pattern
):
    corpus.mend()
    flags = ["--shard-rows=16", *flags]
    run(corpus.manifest, out, *flags)
    expected, victim = contents(out), min(out.glob(pattern))
    overwrite_bytes(victim, 6000, bytes(64))
    [failure] = run(out, tmp_path / "next")["failures"]
    assert victim.name in failure and "--verify" in failure
    if victim.suffix == ".parquet":
        assert victim.name in refusal("sql", f"SELECT * FROM read_manifest('{out}')")
    assert run(corpus.manifest, out, *flags, "--verify")["run"]["shards"] == 1
    assert contents(out) == expected


def test_a_changed_letter_in_a_table_is_never_read_back(corpus, tmp_path, out):
    run(corpus.manifest, out)
    shard = out / "part-000000.parquet"
    overwrite_bytes(shard, shard.read_bytes().index(b"line 0"), b"m")
    assert "mine 0" in rows(out)[0]["text"]
    assert "--verify" in refusal("sql", f"SELECT text FROM read_manifest('{out}')")
    assert "--verify" in refusal("run", out, "-o", tmp_path / "next")


def test_a_retry_never_copies_damage_into_a_new_shard(corpus, tmp_path, out):
    run(corpus.manifest, out)
    overwrite_bytes(out / "part-000000.parquet", 6000, bytes(64))
    corpus.mend()
    run(corpus.manifest, out)
    run(corpus.manifest, tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.parametrize("lost", ["_media/000000/*", "part-000000.parquet"])
@pytest.mark.parametrize("fault", ["all away", "one deleted", "one spoilt"])
def test_good_rows_are_never_replaced_by_failed_ones(corpus, out, lost, fault):
    flags = ["--format=nemo", "--shard-rows=16", BRIEFLY]
    run(corpus.manifest, out, *flags)
    min(out.glob(lost)).unlink()
    expected = contents(out)
    if fault == "all away":
        (corpus.folder / "clips").rename(corpus.folder / "away")
    elif fault == "one deleted":
        (corpus.folder / "clips/00.wav").unlink()
    else:
        (corpus.folder / "clips/00.wav").write_text("spoilt")
        flags.append("--accept-changes")
    assert "a row that was good now fails" in refusal("run", corpus.manifest, "-o", out, *flags)
    assert expected.items() <= contents(out).items() and (out / "_summary.json").exists()


def test_sql_refuses_a_job_whose_shards_are_not_all_its_own(corpus, out):
    run(corpus.manifest, out, "--shard-rows=16")
    query = f"SELECT id FROM read_manifest('{out}')"
    assert [row["id"] for row in sql(query)] == [record["id"] for record in corpus.records]
    assert add_table(out) in refusal("sql", query)
    (out / "part-000007.parquet").unlink()
    assert rewrite_table(out) in refusal("sql", query)
    (out / "part-000002.parquet").unlink()
    assert "part-000002.parquet: the shard is missing" in refusal("sql", f"{query} LIMIT 1")


def test_overwrite_never_deletes_what_a_late_row_or_a_link_names(corpus, tmp_path, out):
    run(corpus.manifest, out, "--format=nemo", "--shard-rows=16")
    (tmp_path / "link.wav").symlink_to(first_media(out))
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/a.parquet").symlink_to(out / "part-000000.parquet")
    usual = [{"path": "clips/00.wav"}] * 9000
    sources = [
        write_csv(corpus.folder / "late.csv", [*usual, {"path": first_media(out)}]),
        write_csv(corpus.folder / "link.csv", [*usual, {"path": tmp_path / "link.wav"}]),
        out / "*.parquet",
        tmp_path / "tables",
    ]
    for source in sources:
        assert "its own input" in refused_untouched(source, out, "--overwrite")


@pytest.mark.parametrize("placement", [[], ["--workers=1"]])
def test_overwrite_deletes_nothing_until_the_new_job_has_read_a_row(corpus, out, placement):
    run(corpus.manifest, out)
    bad = [{"path": f"gone/{row}.wav"} for row in range(100)] + [{"path": "clips/07.flac"}]
    listed = write_csv(corpus.folder / "bad.csv", bad)
    assert "deleted nothing" in refused_untouched(listed, out, "--overwrite", *placement)
    write_csv(listed, [*bad, {"path": "clips/00.wav"}])
    assert run(listed, out, "--overwrite", *placement)["errors"] == 101


@pytest.mark.parametrize("key", ["overwrite", "accept-changes"])
def test_a_job_file_cant_consent_for_every_run(corpus, key):
    job = corpus.folder / "job.toml"
    job.write_text(f'input = "train.csv"\noutput = "out"\n{key} = true\n')
    assert f"--{key} on the command line" in refusal("run", job)
    job.write_text('input = "train.csv"\noutput = "out"\n')
    assert json.loads(pipeline("run", job, f"--{key}", "--json")[0])["rows"] == 40


def test_a_worker_with_another_version_of_a_file_stops_the_job(corpus, tmp_path, out, start_worker):
    soundfile.write(tmp_path / "other.wav", corpus.samples[0], 16000)
    swap = [tmp_path / "other.wav", corpus.folder / "clips/18.wav"]
    worker = start_worker(prefix=with_bind_mount(*swap))
    message = refusal("run", corpus.manifest, "-o", out, "--cluster", worker.url)
    assert "clips/18.wav" in message and "--accept-changes" in message
    assert not list(out.glob("*.parquet"))
    summary = run(corpus.manifest, out, "--cluster", worker.url, "--accept-changes")
    assert "clips/18.wav" in summary["accepted_changes"][0]["change"]
    assert run(corpus.manifest, out)["run"] is None


def test_a_file_that_changes_between_its_shards_stops_the_job(corpus, out):
    listed = write_csv(corpus.folder / "same.csv", [{"path": "clips/38.wav"}] * 20_000)
    job = start("run", listed, "-o", out, "--shard-rows=50", "--feature-dim=4")
    wait_for_shards(out, 3)
    os.utime(corpus.folder / "clips/38.wav", (1, 1))
    assert "38.wav has changed while the job ran" in finish(job, succeeds=False)[1]


def test_overwrite_knows_its_folder_through_another_mount(corpus, tmp_path, out):
    run(corpus.manifest, out, "--format=nemo")
    twin = tmp_path / "twin"
    twin.mkdir()
    prefix = with_bind_mount(out, twin)
    clip = twin / first_media(out, 0).relative_to(out)
    for source in (twin, twin / "_manifest.jsonl", write_csv(tmp_path / "l.csv", [{"path": clip}])):
        assert "its own input" in refusal("run", source, "-o", out, "--overwrite", prefix=prefix)


def test_a_cut_index_of_an_unfinished_job_never_costs_its_tar(corpus, out):
    corpus.mend()
    flags = ["--format=webdataset", "--audio-format=wav", "--shard-rows=16", BRIEFLY]
    run(corpus.manifest, out, *flags)
    (out / "_summary.json").unlink()
    cut(out / "_index/part-000000.parquet")
    (corpus.folder / "clips/00.wav").unlink()
    assert "a row that was good" in refused_untouched(corpus.manifest, out, *flags)


def test_a_mended_row_makes_no_room_for_another_to_fail(corpus, out):
    run(corpus.manifest, out)
    corpus.mend()
    (corpus.folder / "clips/00.wav").unlink()
    cut(out / "part-000000.parquet")
    assert "clips/00.wav" in refused_untouched(corpus.manifest, out, BRIEFLY)


def test_a_spoilt_manifest_is_no_input_and_is_kept_when_it_is_replaced(corpus, tmp_path, out):
    run(corpus.manifest, out, "--format=nemo")
    manifest = out / "_manifest.jsonl"
    edited = manifest.read_text().replace("line 3", 'a "stray quote')
    manifest.write_text(edited)
    assert "run its job again" in refusal("run", manifest, "-o", tmp_path / "next")
    run(corpus.manifest, out, "--format=nemo")
    assert [path.read_text() for path in out.glob("__job/*.old")] == [edited]


def test_accepting_a_mended_stage_tries_its_failed_rows_again(corpus, tmp_path, out):
    def write_stage(value):
        (tmp_path / "mine.py").write_text(
            "class Mine:\n    takes = 'text'\n    outputs = {'n': int}\n"
            f"    def __call__(self, rows): return [{value} for _ in rows]\n"
        )

    flags = ["--model", f"python:{tmp_path}/mine.py:Mine"]
    write_stage("misspelt")
    assert "NameError" in refusal("run", corpus.manifest, "-o", out, *flags)
    write_stage("1")
    assert run(corpus.manifest, out, *flags, "--accept-changes")["errors"] == 0


def test_segments_name_the_file_that_is_away_or_has_moved_their_rows(corpus, out):
    flags = ["--segment=0.4", BRIEFLY]
    run(corpus.manifest, out, *flags)
    (corpus.folder / "clips").rename(corpus.folder / "away")
    message = refused_untouched(corpus.manifest, out, *flags)
    assert "clips/00.wav can't be opened" in message and "--overwrite" not in message
    (corpus.folder / "away").rename(corpus.folder / "clips")
    assert run(corpus.manifest, out, *flags)["run"] is None
    corpus.mend()
    assert "clips/07.flac on" in refused_untouched(corpus.manifest, out, *flags)


def test_a_kill_between_a_tar_and_its_index_lets_the_same_rows_fail_again(corpus, out):
    run(corpus.manifest, out, "--format=webdataset")
    expected = contents(out)
    for name in ("_summary.json", "__job/failed.json", "_index/part-000000.parquet"):
        (out / name).unlink()
    run(corpus.manifest, out, "--format=webdataset")
    assert contents(out) == expected


def test_a_shard_that_was_corrected_in_sql_is_read_with_the_others(corpus, tmp_path, out):
    run(corpus.manifest, out, "--shard-rows=16")
    shard, corrected = out / "part-000000.parquet", tmp_path / "corrected.parquet"
    sql(f"COPY (SELECT * REPLACE ('corrected' AS text) FROM '{shard}') TO '{corrected}'")
    corrected.replace(shard)
    assert shard.name in refused_untouched(corpus.manifest, out)
    query = f"SELECT count(*) AS n FROM '{out}/*.parquet' WHERE text = 'corrected'"
    assert sql(query) == [{"n": 16}]
