"""`run --update` follows a changed input, costs only the changed rows, and ends as a fresh job."""

import json
import os
import random
import shutil
import time

import pytest

from support import finish, pipeline, refusal, rows, run, sql, start, times, wait_until, write_csv
from updating import (
    add_clip,
    assert_equal_to_fresh,
    files,
    logged,
    model,
    take_calls,
    update,
)

SMALL = "--shard-rows=8"
FORMATS = {
    "features": ["--features=kaldi"],
    "table": [],
    "files": ["--audio-format=flac"],
    "tars": ["--format=webdataset"],
    "audio tars": ["--format=webdataset", "--audio-format=wav"],
    "nemo": ["--format=nemo"],
    "lhotse": ["--format=lhotse"],
    "embedded": ["--embed-media"],
    "workers": ["--format=nemo", "--workers=2"],
}


def save(corpus):
    return write_csv(corpus.manifest, corpus.records)


@pytest.mark.parametrize("flags", FORMATS.values(), ids=FORMATS)
def test_a_row_at_the_top_shifts_all_others_and_costs_none_of_them(corpus, out, flags):
    flags = [SMALL, *model("Hear"), *flags]
    corpus.records[30]["text"] = "raise"
    run(save(corpus), out, *flags)
    corpus.records[12]["text"] = "mended"
    corpus.records.insert(35, corpus.records.pop(2))
    del corpus.records[20:29]
    corpus.records.insert(0, add_clip(corpus, "top"))
    add_clip(corpus, "04")

    summary, calls = update(save(corpus), out, *flags)
    assert calls == {"hear": {"top", "012", "004"}}
    assert summary["run"]["update"] == {"kept": 29, "made": 3, "removed": 11}
    assert summary["run"]["rows"] == 3
    assert run(corpus.manifest, out, "--verify", *flags)["run"] is None
    assert run(corpus.manifest, out, "--update", *flags)["run"] is None


def test_kept_rows_are_not_decoded_again(corpus, out):
    run(corpus.manifest, out, SMALL)
    corpus.records.insert(0, add_clip(corpus, "top"))
    run(save(corpus), fresh := out.with_name("fresh"), SMALL)
    # With its size and time as they were, only decoding could tell that a file is spoilt.
    for path in (corpus.folder / "clips").glob("[0-9]*"):
        before = path.stat()
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    run(corpus.manifest, out, SMALL, "--update")
    assert files(out) == files(fresh)


def test_shards_that_need_no_change_are_left_alone(corpus, out):
    flags = [SMALL, "--format=nemo"]
    run(corpus.manifest, out, *flags)
    before = times(out)
    corpus.records.append(add_clip(corpus, "last"))
    corpus.records[9]["text"] = "mended"
    printed = pipeline("run", save(corpus), "-o", out, "--update", *flags)[0]
    assert "kept 39 rows, made 2 and removed 1" in printed
    after = times(out)
    changed = {path.name for path in out.glob("part-*") if after[path] != before.get(path)}
    assert changed == {"part-000001.parquet", "part-000005.parquet"}
    assert sql(f"SELECT count(*) AS n FROM read_manifest('{out}')") == [{"n": 41}]


def test_a_folder_with_segments_follows_added_mended_and_deleted_files(corpus, out):
    clips, flags = (
        corpus.folder / "clips",
        [SMALL, "--segment=0.4", "--format=nemo", *model("Hear")],
    )
    run(clips, out, *flags)
    add_clip(corpus, "000", samples=7000)
    (clips / "07.flac").unlink()
    (clips / "30.wav").unlink()
    assert update(clips, out, *flags)[1] == {"hear": {"000.wav@0.000", "000.wav@0.400"}}
    corpus.mend()
    calls = update(clips, out, *flags)[1]
    assert {row.split("@")[0] for row in calls["hear"]} == {"07.flac", "21.flac"}


@pytest.mark.parametrize("flags", [["--format=webdataset"], ["--format=nemo", "--workers=2"], []])
def test_rows_that_are_split_or_dropped_are_kept_whole(corpus, out, flags):
    flags = [SMALL, *model("Cut"), *model("Later"), "--where=draw % 3 > 0", *flags]
    run(corpus.manifest, out, *flags)
    corpus.records.insert(3, add_clip(corpus, "new", samples=8800))
    add_clip(corpus, "08", samples=8400)
    del corpus.records[15]
    calls = update(save(corpus), out, *flags)[1]
    assert calls == {"cut": {"new", "008"}, "later": {"new#0", "new#1", "008#0"}}


@pytest.mark.parametrize(
    "flags",
    [model("Speak"), model("Paint"), [*model("Paint"), "--embed-media"]],
    ids=["speech", "pictures", "embedded pictures"],
)
def test_a_prompt_is_known_by_its_id_which_may_be_its_line(tmp_path, out, flags):
    flags = ["--shard-rows=3", *flags]
    records = [{"id": f"p{row}", "text": f"prompt {row}"} for row in range(7)]
    run(write_csv(tmp_path / "named.csv", records), out, *flags)
    named = write_csv(tmp_path / "named.csv", [{"id": "top", "text": "first"}, *records[::-1]])
    assert list(update(named, out, *flags)[1].values()) == [{"top"}]

    (lines := tmp_path / "lines.txt").write_text("a\nb\nc\nd\n")
    run(lines, out, "--overwrite", *flags)
    lines.write_text("a\nb\nnew\nc\nd\n")
    assert list(update(lines, out, *flags)[1].values()) == [{"3", "4", "5"}]


def edit_at_random(corpus, dice, name):
    """Returns the id of any row that must then be made."""
    records = corpus.records
    row = dice.randrange(len(records))
    match dice.choice(["add", "remove", "move", "text", "audio", "copy"]):
        case "add":
            records.insert(row, add_clip(corpus, name, dice.randrange(8000, 20000)))
            return {name}
        case "remove":
            del records[row : row + dice.randint(1, 3)]
        case "move":
            records.insert(dice.randrange(len(records)), records.pop(row))
        case "copy":
            copy = dict(records[row])
            records.insert(dice.randrange(len(records)), copy)
            return {copy["id"]}
        case "text":
            records[row]["text"] = dice.choice([name, "raise"])
            return {records[row]["id"]}
        case "audio":
            made = add_clip(corpus, name, dice.randrange(8000, 20000))
            (corpus.folder / made["path"]).replace(corpus.folder / records[row]["path"])
            return {records[row]["id"]}
    return set()


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_end_as_a_fresh_job(corpus, out, seed):
    dice = random.Random(seed)
    kind = [["--format=webdataset"], ["--embed-media"], ["--format=lhotse"]][seed]
    flags = ["--shard-rows=5", *model("Hear"), "--where=size % 7 > 1 AND speaker != 's2'", *kind]
    run(corpus.manifest, out, *flags)
    for turn in range(4):
        edits = [edit_at_random(corpus, dice, f"n{turn}-{edit}") for edit in range(5)]
        assert update(save(corpus), out, *flags)[1].get("hear", set()) <= set().union(*edits)


def hold_an_update(corpus, out, flags):
    """Starts an update, and returns it once its stage is stuck on a new row."""
    hold = out.with_name("calls.hold")
    hold.touch()
    job = start("run", save(corpus), "-o", out, "--update", *flags, env=logged(out))
    wait_until(out.with_name("calls").exists)
    return job, hold


@pytest.mark.parametrize("then", ["resume", "edit again", "undo"])
def test_a_stopped_update_is_refused_to_readers_and_can_go_any_way(corpus, out, then):
    flags = [SMALL, "--format=nemo", *model("Hear")]
    run(corpus.manifest, out, *flags)
    corpus.records.insert(10, add_clip(corpus, "new"))
    job, hold = hold_an_update(corpus, out, flags)
    assert "has not finished" in refusal("sql", f"SELECT * FROM read_manifest('{out}')")
    assert not (out / "_manifest.jsonl").exists()
    job.kill()
    hold.unlink()
    finish(job, succeeds=False)
    take_calls(out)

    if then == "resume":
        summary = run(corpus.manifest, out, *flags, env=logged(out))
        assert_equal_to_fresh(corpus.manifest, out, summary, *flags)
        assert summary["run"]["update"] == {"kept": 40, "made": 1, "removed": 0}
        assert take_calls(out) == {"hear": {"new"}}
    elif then == "edit again":
        corpus.records.insert(0, add_clip(corpus, "top"))
        assert update(save(corpus), out, *flags)[1] == {"hear": {"new", "top"}}
    else:
        del corpus.records[10]
        assert update(save(corpus), out, *flags)[1] == {}


@pytest.mark.parametrize("kind", ["--format=nemo", "--format=webdataset"])
def test_a_kill_at_any_moment_ends_the_same(corpus, out, kind):
    flags = ["--shard-rows=2", kind]
    run(corpus.manifest, before := out.with_name("before"), *flags)
    corpus.records.insert(5, add_clip(corpus, "new"))
    del corpus.records[30:]
    run(save(corpus), fresh := out.with_name("fresh"), *flags)
    wholes = [
        [row["id"] for row in sql(f"SELECT id FROM read_manifest('{job}')")]
        for job in (before, fresh)
    ]
    moments = [
        lambda: any(out.glob("__job/earlier-*")),
        lambda: not (out / "_summary.json").exists(),
        lambda: "earlier_ids" in (out / "__job/job.json").read_text(),
    ]
    dice = random.Random(1)
    for has_come in moments * 3:
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(before, out)
        job = start("run", corpus.manifest, "-o", out, "--update", *flags)
        while job.poll() is None and not has_come():
            time.sleep(0.0002)
        time.sleep(dice.choice([0, 0.002, 0.05]))
        job.kill()
        job.communicate()

        reader = start("sql", f"SELECT id FROM read_manifest('{out}')", "--json")
        found, refused = reader.communicate()
        if reader.returncode == 0:
            assert [row["id"] for row in json.loads(found)["results"]] in wholes
        else:
            assert "has not finished" in refused
        summary = run(corpus.manifest, out, "--update", *flags)
        assert files(out) == files(fresh)
        assert not list(out.glob("__job/earlier-*"))
        assert (summary["run"] or {"update": {"made": 1}})["update"]["made"] == 1


def test_a_missing_folder_and_an_unfinished_job_are_updated(corpus, out):
    flags = [SMALL, *model("Hear")]
    assert len(update(corpus.manifest, out, *flags)[1]["hear"]) == 38
    (out / "_summary.json").unlink()
    (out / "part-000004.parquet").unlink()
    del corpus.records[0]
    assert update(save(corpus), out, *flags)[1] == {"hear": {f"{row:03}" for row in range(32, 40)}}


def test_a_deleted_file_fails_its_row_as_in_a_fresh_job(corpus, out):
    run(corpus.manifest, out, SMALL)
    (corpus.folder / corpus.records[3]["path"]).unlink()
    assert update(corpus.manifest, out, SMALL)[0]["errors"] == 3


@pytest.mark.parametrize("flags", [[], ["--segment=0.4"]])
@pytest.mark.parametrize("loss", ["no rows", "no manifest", "no files", "bare mount point"])
def test_an_input_that_is_away_wipes_nothing(corpus, out, loss, flags):
    run(corpus.manifest, out, SMALL, *flags)
    before = files(out)
    if loss == "no rows":
        corpus.manifest.write_text("id,path,text,speaker\n")
    elif loss == "no manifest":
        corpus.manifest.unlink()
    else:
        shutil.rmtree(corpus.folder / "clips")
        if loss == "bare mount point":
            (corpus.folder / "clips").mkdir()
    refusal("run", corpus.manifest, "-o", out, SMALL, "--update", "--outage-wait=0.2s", *flags)
    assert files(out) == before


def test_a_folder_that_has_lost_most_files_wipes_nothing_unless_told(corpus, out):
    clips = corpus.folder / "clips"
    run(clips, out, SMALL)
    before = files(out)
    for file in sorted(clips.iterdir())[5:]:
        file.unlink()
    assert "now has 5" in refusal("run", clips, "-o", out, SMALL, "--update")
    assert files(out) == before
    summary = run(clips, out, SMALL, "--update", "--accept-changes")
    assert_equal_to_fresh(clips, out, summary, SMALL)


def test_rows_whose_audio_was_deleted_on_purpose_can_be_kept(corpus, out):
    run(corpus.manifest, out, SMALL)
    before = rows(out)
    for record in corpus.records[8:21] + corpus.records[22:]:
        (corpus.folder / record["path"]).unlink()
    corpus.records.insert(30, add_clip(corpus, "new"))
    assert "--accept-changes" in refusal("run", save(corpus), "-o", out, SMALL, "--update")
    summary = run(corpus.manifest, out, SMALL, "--update", "--accept-changes")
    assert [row for row in rows(out) if row["id"] != "new"] == before
    assert len(summary["accepted_changes"]) == 1


def test_the_refusals_offer_an_update_only_where_it_would_help(corpus, out):
    run(corpus.manifest, out, SMALL)
    assert "--update" in refusal("run", corpus.manifest, "-o", out, "--where=duration > 1")
    add_clip(corpus, "04")
    assert "--update" in refusal("run", corpus.manifest, "-o", out)
    del corpus.records[0]
    assert "--update" in refusal("run", save(corpus), "-o", out)
    for flags in ([], ["--update"]):
        message = refusal("run", corpus.manifest, "-o", out, "--feature-dim=40", *flags)
        assert "--feature-dim was 80" in message and "--update" not in message


def test_damage_is_not_copied_and_an_edit_is_not_deleted(corpus, out):
    flags = [SMALL, "--audio-format=flac", *model("Hear")]
    run(corpus.manifest, out, *flags)
    del corpus.records[0]
    first, second = sorted((out / "_media/000001").iterdir())[:2]
    original = first.read_bytes()
    shutil.copy(second, first)
    assert "edited" in refusal("run", save(corpus), "-o", out, "--update", *flags)
    first.write_bytes(original[:-100])
    calls = update(corpus.manifest, out, *flags)[1]
    assert calls == {"hear": {f"{row:03}" for row in range(8, 16)}}


def test_a_job_over_an_updated_job_follows_it(corpus, out, tmp_path):
    first, flags = tmp_path / "first", [SMALL, "--format=nemo"]
    corpus.mend()
    run(corpus.manifest, first, *flags)
    run(first, out, SMALL, *model("Hear"))
    corpus.records[0] = add_clip(corpus, "new")
    corpus.records.reverse()
    run(save(corpus), first, "--update", *flags)
    assert "--update" in refusal("run", first, "-o", out, SMALL, *model("Hear"))
    assert update(first, out, SMALL, *model("Hear"))[1] == {"hear": {"new"}}


def test_a_job_follows_audio_that_an_update_has_only_renamed(corpus, out, tmp_path):
    first, flags = tmp_path / "first", ["--format=nemo", "--where=id <> 'dropped'"]
    del corpus.records[5:]
    run(save(corpus), first, *flags)
    run(first, out, *model("Hear"))
    corpus.records.insert(0, add_clip(corpus, "dropped"))
    run(save(corpus), first, "--update", *flags)
    assert update(first, out, *model("Hear"))[1] == {}
    assert run(out, tmp_path / "last", "--format=nemo")["errors"] == 0


def test_update_is_a_key_of_a_job_file(corpus, tmp_path, out):
    job = tmp_path / "job.toml"
    job.write_text(f'input = "{corpus.manifest}"\noutput = "out"\nupdate = true\n')
    pipeline("run", job)
    del corpus.records[5:]
    save(corpus)
    pipeline("run", job)
    assert len(rows(out)) == 5
    pipeline("run", job, "--overwrite")


def test_python_updates_a_job(corpus, out):
    package = pytest.importorskip("pipeline")
    package.run(corpus.manifest, output=out)
    del corpus.records[0]
    assert package.run(save(corpus), output=out, update=True)["run"]["update"]["kept"] == 39

    def write(numbers, least):
        flow = package.read([{"id": f"row {n}", "n": n} for n in numbers])
        flow = flow.map(lambda row: {"square": row["n"] ** 2}).filter(f"square >= {least}")
        return flow.write(out.with_name("squares"), update=True)["run"].get("update")

    assert write(range(10), 25) is None
    assert write(range(11, 0, -1), 16) == {"kept": 5, "made": 3, "removed": 0}
    assert [row["square"] for row in rows(out.with_name("squares"))] == [
        n**2 for n in range(11, 3, -1)
    ]
