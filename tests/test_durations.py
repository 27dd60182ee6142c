"""A stated `duration` serves for planning, and each row is held to its real length."""

import json

import pipeline
import pytest
import soundfile
from pipeline import Loader

from corpora import noise, write_lines
from support import as_if_from_the_first_release, refusal, rows, run, stage, write_csv

RATE = 8000
LENGTHS = {"short": 0.05, "mid": 1.0, "long": 3.0}
SAMPLES = {"features": "waveform", "sample_rate": RATE}
# The loader checks every header of a smaller input when it is made.
MANY = 10_100


@pytest.fixture
def manifest(tmp_path):
    for name, seconds in LENGTHS.items():
        soundfile.write(tmp_path / f"{name}.wav", noise(round(seconds * RATE), 1), RATE)

    def write(stated, **more):
        records = [
            {"id": f"{name}{row}", "path": f"{name}.wav", "duration": duration, **more}
            for row, (name, duration) in enumerate(stated)
        ]
        return write_lines(tmp_path / "m.jsonl", [json.dumps(record) for record in records])

    return write


def ids(batches):
    return [id for batch in batches for id in batch["ids"]]


@pytest.mark.parametrize(
    ("stated", "condition", "kept"),
    [
        ([("mid", 1), ("long", 1)], "duration < 2", ["mid0"]),
        ([("mid", 9), ("long", 3)], "duration < 2", ["mid0"]),
        ([("mid", 1000), ("long", 3000)], "duration < 2", ["mid0"]),
        ([("mid", 1000), ("long", 3000)], "duration > 2", ["long1"]),
        ([("mid", None), ("long", None), ("mid", 1)], "duration < 2", ["mid0", "mid2"]),
        ([("mid", "1.0"), ("long", "1.0")], "CAST(duration AS DOUBLE) < 2", ["mid0"]),
        ([("mid", 1), ("long", 1), ("long", 1)], "duration < 2 OR id = 'long2'", ["mid0", "long2"]),
        ([("mid", 1.004), ("long", 3)], "duration = 1.004", ["mid0"]),
    ],
)
def test_a_condition_sees_real_lengths(manifest, out, stated, condition, kept):
    source = manifest(stated)
    summary = run(source, out, "--where", condition)
    assert [row["id"] for row in rows(out)] == kept
    assert summary["filtered"] == len(stated) - len(kept)
    assert ids(Loader(source, where=condition)) == kept


def test_a_span_that_runs_past_its_file_is_as_long_as_what_is_there(manifest, out):
    run(manifest([("mid", 2.5), ("long", 2.5)], offset=0.5), out, "--where", "duration > 2")
    assert [row["id"] for row in rows(out)] == ["long1"]


def test_stored_features_are_held_to_their_lengths_too(manifest, tmp_path, out):
    run(manifest([("mid", 1000), ("long", 1)]), tmp_path / "first")
    run(tmp_path / "first", out, "--where", "duration < 2")
    assert [row["id"] for row in rows(out)] == ["mid0"]


def test_after_a_model_that_makes_audio_the_stated_length_drops_nothing(tmp_path, out):
    prompts = [{"text": "one", "duration": 9}, {"text": "a b c d e f", "duration": 0.1}]
    source = write_csv(tmp_path / "m.csv", prompts)
    flags = [*stage("Tones"), "--where=duration < 0.5"]
    run(source, out, *flags)
    assert [row["text"] for row in rows(out)] == ["one"]
    as_if_from_the_first_release(out)
    assert "the input's durations" in refusal("run", source, "-o", out, *flags)


def test_rows_dropped_by_right_durations_are_not_decoded(manifest, out):
    summary = run(manifest([("mid", 1), ("long", 3), ("gone", 3)]), out, "--where=duration < 2")
    assert (summary["rows"], summary["errors"]) == (1, 0)


@pytest.mark.quick
def test_a_resumed_job_checks_the_same_rows(manifest, out):
    source = manifest([("short", 50)] * 100 + [("long", 3)] * 99 + [("short", 50)])
    flags = ["--where=duration < 2", "--shard-rows=50", "--feature-dim=8"]
    run(source, out, *flags)
    before = rows(out)
    assert len(before) >= 100
    for shard in (1, 3):
        (out / f"part-{shard:06}.parquet").unlink()
    assert run(source, out, *flags)["run"]["shards"] == 2
    assert rows(out) == before


def padded_seconds(batch):
    return batch["features"].size / RATE


@pytest.mark.quick
def test_in_a_small_input_a_row_longer_than_stated_is_planned_by_its_real_length(manifest):
    source = manifest([("short", 0.05)] * 2000 + [("long", 0.05)])
    batches = list(Loader(source, max_seconds=2, shuffle=True, **SAMPLES))
    assert len(ids(batches)) == 2001
    assert [batch["ids"] for batch in batches if padded_seconds(batch) > 2] == [["long2000"]]


def test_in_a_large_input_it_fails_by_name_and_breaks_no_budget(manifest):
    source = manifest([("long", 0.05)] + [("short", 0.05)] * MANY)
    options = {"max_seconds": 10, "bucket": False, **SAMPLES}
    with pytest.raises(pipeline.RowError, match=r"line 1: .*long\.wav: it is 3\.00 s long"):
        next(iter(Loader(source, **options)))
    loader = Loader(source, on_error="skip", **options)
    assert padded_seconds(next(iter(loader))) <= 10
    assert [error.id for error in loader.errors] == ["long0"]


@pytest.mark.parametrize(
    ("condition", "placement"),
    [(None, {}), ("duration < 2", {}), (None, {"eager": True}), (None, {"workers": 1})],
)
def test_nor_does_it_end_the_epoch_if_its_batch_would_not_fit(manifest, condition, placement):
    stated = [("short", 0.05)] * MANY
    stated[2500] = ("talk", 0.05)
    source = manifest(stated)
    # Padded to its 150 s, a batch of 2,000 rows would take 9.6 GB.
    soundfile.write(source.parent / "talk.wav", noise(150 * RATE, 1), RATE)
    options = {"max_seconds": 100, "bucket": False, "on_error": "skip", **SAMPLES}
    loader = Loader(source, where=condition, **options, **placement)
    batches = list(loader)
    assert len(ids(batches)) == MANY - 1 and max(map(padded_seconds, batches)) <= 100
    assert [error.id for error in loader.errors] == ([] if condition else ["talk2500"])


def test_ranks_stay_in_step_and_resume_when_a_whole_batch_proves_too_long(manifest):
    stated = [("short", 0.05)] * MANY
    stated[6:8] = [("long", 0.05)] * 2
    source = manifest(stated)

    def make(rank):
        options = {"batch_size": 2, "where": "duration < 2", "rank": rank, "world_size": 2}
        return Loader(source, **options, **SAMPLES)

    loader = make(1)
    batches = iter(loader)
    first, state = next(batches), loader.state_dict()
    rest = [next(batches)["ids"] for _ in range(2)]
    assert [first["ids"], *rest] == [["short2"], ["short3"], ["short10", "short11"]]
    assert len(loader) == len(make(0)) and loader.skipped == 0
    loader.load_state_dict(state)
    assert next(iter(loader))["ids"] == rest[0]
