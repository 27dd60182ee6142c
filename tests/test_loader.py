"""The Python loader: its batches, their order, augmentations, failures and saved state."""

import gc
import json
import pickle
import shutil

import numpy as np
import pipeline
import pyarrow as pa
import pytest
import soundfile
import soxr
import torch
from pipeline import Loader

from corpora import write_tar
from support import features, rows, run, write_csv


@pytest.fixture
def clean(corpus):
    corpus.mend()
    return corpus


def ids(batches):
    return [batch["ids"] for batch in batches]


def flat(batches):
    return [id for batch in batches for id in batch["ids"]]


def clips(batches):
    return {
        id: row[:length]
        for batch in batches
        for id, row, length in zip(batch["ids"], batch["features"], batch["lengths"], strict=True)
    }


def assert_same(ours, theirs):
    assert ids(ours) == ids(theirs)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a["features"], b["features"])
        np.testing.assert_array_equal(a["lengths"], b["lengths"])


def test_batches_hold_what_a_job_writes_and_are_padded_to_their_longest(corpus, out):
    run(corpus.manifest, out, "--features", "lhotse")
    written = {row["id"]: row for row in rows(out) if not row["error"]}
    loader = Loader(corpus.manifest, "lhotse", batch_size=8, on_error="skip", columns=["speaker"])
    batches = list(loader)
    assert (flat(batches), len(loader), loader.rows, loader.dim) == (list(written), 5, 40, 80)
    for batch in batches:
        assert batch["features"].shape == (len(batch["ids"]), batch["lengths"].max(), 80)
        assert (batch["features"].dtype, batch["lengths"].dtype) == (np.float32, np.int64)
        for index, id in enumerate(batch["ids"]):
            padded, length = batch["features"][index], batch["lengths"][index]
            np.testing.assert_array_equal(padded[:length], features(written[id]))
            assert not padded[length:].any()
            assert batch["text"][index] == written[id]["text"]
            assert batch["speaker"][index] == written[id]["speaker"]
    assert_same(list(Loader(out, batch_size=8, on_error="skip")), batches)


def test_every_format_lends_the_engines_memory_for_as_long_as_it_is_held(clean):
    gc.collect()
    held_by_other_tests = pa.total_allocated_bytes()
    expected = list(Loader(clean.manifest))[0]
    arrow = next(iter(Loader(clean.manifest, format="arrow", columns=["speaker"])))
    assert isinstance(arrow, pa.RecordBatch)
    assert arrow.schema.names == ["id", "text", "features", "length", "sample_rate", "speaker"]
    values = arrow["features"].flatten().flatten().to_numpy(zero_copy_only=True)

    loader = Loader(clean.manifest, format="torch")
    tensors = [list(loader)[0] for _ in range(4)]
    tensors[1]["features"].zero_()
    del loader
    assert not expected["features"].flags.owndata
    assert pa.total_allocated_bytes() - held_by_other_tests < values.nbytes
    np.testing.assert_array_equal(values.reshape(32, -1, 80), expected["features"])
    for batch in tensors[::2]:
        assert batch["lengths"].dtype == torch.int64
        np.testing.assert_array_equal(batch["features"], expected["features"])


def test_numeric_columns_become_tensors_and_a_gap_is_named(clean):
    records = [it | {"label": n % 3, "weight": n / 2} for n, it in enumerate(clean.records)]
    records[35]["label"] = ""
    manifest = write_csv(clean.folder / "labels.csv", records)
    batches = iter(Loader(manifest, columns=["label", "weight"], format="torch"))
    first = next(batches)
    assert first["label"].tolist() == [n % 3 for n in range(32)]
    assert first["weight"].tolist() == [n / 2 for n in range(32)]
    with pytest.raises(pipeline.RowError, match="'035' has no value for 'label'"):
        next(batches)
    assert len(flat(Loader(manifest, columns=["label"], where="label IS NOT NULL"))) == 39


@pytest.mark.parametrize("order", [{"batch_size": 7}, {"max_seconds": 5}])
def test_eager_and_workers_give_the_same_epochs(corpus, start_worker, order):
    def epochs(**placement):
        options = {"shuffle": True, "seed": 3, "on_error": "skip", **order, **placement}
        with Loader(corpus.manifest, **options) as loader:
            return [*loader, *loader]

    expected = epochs()
    assert_same(epochs(eager=True), expected)
    assert_same(epochs(workers=2), expected)
    assert_same(epochs(eager=True, cluster=[start_worker().url]), expected)
    augmented = {"crop": 0.6, "speed": (0.9, 1.1)}
    assert_same(epochs(workers=2, **augmented), epochs(**augmented))


def test_each_loop_is_a_new_epoch_that_the_seed_decides(clean):
    loader = Loader(clean.manifest, shuffle=True, seed=1)
    first, second = flat(loader), flat(loader)
    assert first != second and sorted(first) == sorted(second) == [it["id"] for it in clean.records]
    assert flat(Loader(clean.manifest, shuffle=True, seed=2)) != first
    loader.set_epoch(0)
    assert next(iter(loader))["ids"] == first[:32]
    assert (flat(loader), loader.epoch) == (second, 2)


@pytest.mark.parametrize(("ending", "mode"), [("tar", "w"), ("tar.gz", "w:gz")])
def test_tar_shards_are_shuffled_and_shared_out(clean, tmp_path, ending, mode):
    (tmp_path / "tars").mkdir()
    for shard in range(4):
        members = {}
        for record in clean.records[shard * 10 : shard * 10 + 10]:
            path = clean.folder / record["path"]
            members[record["id"] + path.suffix] = path.read_bytes()
        write_tar(tmp_path / f"tars/{shard}.{ending}", members.items(), mode)
    expected = clips(Loader(clean.manifest))
    options = {"batch_size": 5, "shuffle": True, "world_size": 2}
    ranks = [Loader(tmp_path / "tars", rank=rank, **options) for rank in (0, 1)]
    first, second = ([batch for loader in ranks for batch in loader] for _ in range(2))
    assert flat(first) != flat(second) and sorted(flat(first)) == list(expected)
    assert any(len({id[1] for id in batch}) > 1 for batch in ids(first))
    for id, clip in clips(second).items():
        np.testing.assert_array_equal(clip, expected[id])


@pytest.mark.parametrize("stated", [None, "right", "in milliseconds"])
def test_a_budget_of_seconds_holds_and_wastes_little(clean, stated):
    scale = 16000 if stated == "right" else 16
    records = [
        record | ({"duration": len(samples) / scale} if stated else {})
        for record, samples in zip(clean.records, clean.samples, strict=True)
    ]
    manifest = write_csv(clean.folder / "timed.csv", records)
    batches = list(Loader(manifest, "waveform", max_seconds=6, shuffle=True))
    padded = [batch["features"].size for batch in batches]
    assert len(batches) <= 9 and max(padded) <= 6 * 16000
    assert sum(batch["lengths"].sum() for batch in batches) == sum(map(len, clean.samples))
    assert sum(map(len, clean.samples)) > 0.9 * sum(padded)


def test_where_sees_columns_and_durations_and_hides_no_failure(corpus):
    loader = Loader(corpus.manifest, where="duration >= 1 AND speaker <> 's0'", on_error="skip")
    assert flat(loader) == [f"{row:03}" for row in range(22, 40) if row % 4]
    assert [error.id for error in loader.errors] == ["007", "021"]


def test_a_crop_is_a_seeded_stretch_of_the_rows_own_span(clean):
    records = [it | {"offset": 0.1, "duration": 1.0} for it in clean.records]
    loader = Loader(write_csv(clean.folder / "spans.csv", records), "waveform", crop=0.5, seed=4)
    starts = []
    for epoch in (clips(loader), clips(loader)):
        for id, clip in epoch.items():
            span = (clean.samples[int(id)][1600:17600] / 32768).astype(np.float32)
            assert len(clip) == min(8000, len(span))
            near = np.flatnonzero(span == clip[0, 0])
            (start,) = [at for at in near if np.array_equal(span[at : at + len(clip)], clip[:, 0])]
            starts.append(start)
    assert len(set(starts)) > 60 and max(starts) > 6000
    loader.set_epoch(1)
    assert all(np.array_equal(clip, epoch[id]) for id, clip in clips(loader).items())


@pytest.mark.parametrize(("rate", "kind"), [(16000, "wav"), (44100, "flac")])
def test_speed_is_resampling_before_the_features(tmp_path, rate, kind):
    tones = sum(np.sin(2 * np.pi * hz * np.arange(rate) / rate) for hz in (310, 1234, 5000)) / 4
    soundfile.write(tmp_path / f"a.{kind}", tones, rate, subtype="PCM_24")
    records = [{"id": f"r{row}", "path": f"a.{kind}"} for row in range(30)]
    manifest, speeds = write_csv(tmp_path / "m.csv", records), (0.9, 1.0, 1.1)
    heard = clips(Loader(manifest, "waveform", speed=speeds))
    seen = set()
    for clip in heard.values():
        speed = round(16000 / len(clip), 2)
        expected = soxr.resample(tones, rate * speed, 16000, "VHQ")
        assert abs(len(clip) - len(expected)) <= 1
        np.testing.assert_allclose(clip[500:14000, 0], expected[500:14000], atol=1e-3)
        seen.add(speed)
    assert seen == set(speeds)
    for id, clip in clips(Loader(manifest, speed=speeds)).items():
        np.testing.assert_array_equal(clip, pipeline.fbank((heard[id][:, 0], 16000)))
    cropped = clips(Loader(manifest, "waveform", speed=speeds, crop=0.5))
    assert {len(clip) for clip in cropped.values()} == {8000}


def test_a_bad_row_is_an_exception_or_a_counted_skip_that_names_the_file(corpus, caplog):
    with pytest.raises(pipeline.RowError, match=r"line 9: .*07\.flac: .*HTML") as raised:
        list(Loader(corpus.manifest))
    assert pickle.loads(pickle.dumps(raised.value)).id == "007"

    loader = Loader(corpus.manifest, batch_size=1, on_error="skip")
    assert (len([*loader, *loader]), loader.skipped) == (76, 4)
    assert "21.flac" in str(loader.errors[1]) and "21.flac" in caplog.text

    shutil.rmtree(corpus.folder / "clips")
    loader = Loader(corpus.manifest, on_error="skip")
    with pytest.raises(pipeline.Error, match="every row failed"):
        list(loader)
    with pytest.raises(pipeline.Error, match="every row of rank 1 failed.*39.flac"):
        list(Loader(corpus.manifest, on_error="skip", rank=1, world_size=2))


def test_a_file_with_stray_bytes_is_warned_of(clean, caplog):
    path = clean.folder / clean.records[2]["path"]
    path.write_bytes(path.read_bytes() * 2)
    assert len(flat(Loader(clean.manifest))) == 40
    assert "row '002'" in caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_ranks_stay_in_step_and_resume_from_any_state_whatever_fails(clean, seed):
    random = np.random.default_rng(seed)
    bad = {*random.choice(40, 10, replace=False), *range(4 * seed, 4 * seed + 8)}
    for row in bad:
        (clean.folder / clean.records[row]["path"]).write_text("")
    order = {"batch_size": 4} if seed % 2 else {"max_seconds": 3, "shuffle": True}

    def make(rank):
        options = {"on_error": "skip", "feature_dim": 8, "rank": rank, "world_size": 2, **order}
        return Loader(clean.manifest, **options)

    ranks = [make(0), make(1)]
    epochs = [[(batch, loader.state_dict()) for batch in loader] for loader in ranks]
    first, second = ([batch for batch, _ in epoch] for epoch in epochs)
    assert len(first) == len(second) == len(make(0))
    assert all(it["features"].shape[1] == it["lengths"].max() for it in first + second)
    assert not {*flat(first)} & {*flat(second)}
    assert {*flat(first + second)} == {f"{row:03}" for row in {*range(40)} - bad}
    assert sum(loader.skipped for loader in ranks) == len(bad)
    for index, ((_, own), (_, other)) in enumerate(zip(*epochs, strict=True)):
        ranks[0].load_state_dict(own)
        assert_same(list(ranks[0]), first[index + 1 :])
        # Another rank's state can't tell that every earlier batch of ours failed.
        if own["group"] > 0:
            ranks[0].load_state_dict(other)
            assert_same(list(ranks[0]), first[index + 1 :])


def test_a_batch_that_fails_whole_is_filled_by_sharing_out_and_not_by_repeating(clean):
    for row in (*range(4), *range(16, 20)):
        (clean.folder / clean.records[row]["path"]).unlink()
    loader = Loader(clean.manifest, batch_size=4, on_error="skip", rank=0, world_size=2)
    numbers = [[int(id) for id in batch] for batch in ids(loader)]
    assert numbers == [[8], [9], [10, 11], [24, 25, 26, 27], [32, 33, 34, 35]]


@pytest.mark.parametrize("options", [{}, {"eager": True}, {"crop": 0.7, "speed": (0.9, 1.1)}])
def test_a_state_resumes_exactly(corpus, options):
    def make():
        order = {"max_seconds": 4, "shuffle": True, "on_error": "skip", "feature_dim": 8}
        return Loader(corpus.manifest, **order, **options)

    loader = make()
    steps = [(it, json.dumps(loader.state_dict())) for _ in range(3) for it in loader]
    for index in range(0, 2 * len(steps) // 3, 2):
        resumed = make()
        resumed.load_state_dict(json.loads(steps[index][1]))
        rest = []
        for epoch in range(resumed.epoch, 3):
            resumed.set_epoch(epoch)
            rest += resumed
        assert_same(rest, [batch for batch, _ in steps[index + 1 :]])


def test_resuming_opens_no_file_that_it_skips(clean):
    loader = Loader(clean.manifest, batch_size=8, shuffle=True)
    batches = iter(loader)
    seen, state, rest = flat([next(batches), next(batches)]), loader.state_dict(), list(batches)
    for id in seen:
        (clean.folder / clean.records[int(id)]["path"]).unlink()
    resumed = Loader(clean.manifest, batch_size=8, shuffle=True)
    resumed.load_state_dict(state)
    assert_same(list(resumed), rest)


def test_a_state_of_version_1_means_the_same_batches(clean):
    order = {"batch_size": None, "max_seconds": 4.0, "bucket": True, "drop_last": False}
    order |= {"shuffle": True, "seed": 5, "crop": 1.2, "speed": [0.9, 1.1], "world_size": 2}
    state = {"version": 1, "epoch": 3, "batch": 4, "group": 4, "rank": 1}
    state["order"] = order | {"rows": 40, "ids": "de6a36970e1854098dddac3a324537a5"}
    state["lengths"] = "9cfb2fb2a0e3c7754b7b1883c9d76899"
    loader = Loader(clean.manifest, "waveform", rank=1, **order)
    loader.load_state_dict(state)
    batch = next(iter(loader))
    assert (batch["ids"], batch["lengths"].tolist()) == (
        ["017", "027", "019"],
        [16444, 17091, 17333],
    )


def test_a_state_is_refused_once_a_lost_file_changes_the_buckets(clean):
    loader = Loader(clean.manifest, max_seconds=6)
    at_start, _, within = loader.state_dict(), next(iter(loader)), loader.state_dict()
    (clean.folder / clean.records[20]["path"]).unlink()
    resumed = Loader(clean.manifest, max_seconds=6)
    resumed.load_state_dict(at_start)
    with pytest.raises(ValueError, match="length has changed"):
        resumed.load_state_dict(within)


def test_a_copy_finds_its_rows_and_its_rank_wherever_it_is_opened(clean, monkeypatch):
    monkeypatch.chdir(clean.folder)
    pickled = pickle.dumps(Loader(clean.manifest.name, batch_size=4, audio_root="."))
    monkeypatch.chdir("/")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = list(Loader(clean.manifest, batch_size=4))
    assert len(expected) == 5
    assert_same(list(pickle.loads(pickled)), expected)


def test_len_is_that_of_the_loop_just_asked_for(clean):
    loader, counts = Loader(clean.manifest, max_seconds=3, bucket=False, shuffle=True), set()
    for _ in range(6):
        batches = iter(loader)
        counts.add(len(loader))
        assert len(flat([next(batches) for _ in range(len(loader))])) == 40
    assert len(counts) > 1


def test_a_state_of_another_order_or_other_rows_is_refused(clean):
    state = Loader(clean.manifest, seed=1).state_dict()
    with pytest.raises(ValueError, match="saved with seed=1, not 2"):
        Loader(clean.manifest, seed=2).load_state_dict(state)
    with pytest.raises(ValueError, match="other rows"):
        Loader(write_csv(clean.folder / "b.csv", clean.records[::-1]), seed=1).load_state_dict(
            state
        )
    loader = Loader(clean.manifest, seed=1)
    with pytest.raises(ValueError, match="version is 2"):
        loader.load_state_dict(state | {"version": 2})
    loader.load_state_dict(state | {"batch": 3})
    with pytest.raises(ValueError, match="at batch 3, and epoch 0 has 2"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"feature_dims": 3}, TypeError, "feature_dims.*feature_dim"),
        ({"features": "mel"}, ValueError, "kaldi"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"max_seconds": float("nan")}, ValueError, "max_seconds"),
        ({"max_seconds": 9, "drop_last": True}, ValueError, "drop_last"),
        ({"max_seconds": 9, "features": "whisper"}, ValueError, "use batch_size"),
        ({"batch_size": 64, "drop_last": True}, ValueError, "40 rows.*takes 64"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"world_size": 2}, ValueError, "needs a rank"),
        ({"speed": [0.913]}, ValueError, "steps of 0.01"),
        ({"crop": 1, "eager": True}, ValueError, "lazy"),
        ({"columns": ["speakr"]}, ValueError, "speakr.*speaker"),
        ({"where": "speakr = 1"}, ValueError, "speakr"),
        ({"where": "speaker = 'x'"}, ValueError, "0 rows"),
        ({"audio_column": "nope"}, pipeline.Error, "train.csv.*nope"),
    ],
)
def test_wrong_settings_are_refused_at_once(corpus, options, kind, message):
    with pytest.raises(kind, match=f"(?s){message}"):
        Loader(corpus.manifest, **options)
