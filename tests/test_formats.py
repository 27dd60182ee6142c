"""Each output, opened in the tools that it is for."""

import json

import datasets
import duckdb
import lhotse
import numpy as np
import pandas as pd
import polars as pl
import pytest
import soundfile
import webdataset

from support import features, rows, run, write_csv


@pytest.mark.parametrize("flags", [[], ["--shard-rows=4", "--where=id > '004' AND id < '030'"]])
def test_parquet_is_one_table_in_every_reader(corpus, tmp_path, out, flags):
    run(corpus.manifest, out, *flags)
    expected = [(row["id"], row["features"], row["error"]) for row in rows(out)]
    assert len(expected) >= 25 and len(expected[0][1][0]) == 80
    names = ["id", "features", "error"]

    assert duckdb.sql(f"SELECT id, features, error FROM '{out}/*.parquet'").fetchall() == expected
    assert pl.read_parquet(f"{out}/*.parquet", columns=names).rows() == expected
    frame = pd.read_parquet(out)
    assert list(frame["id"]) == [row[0] for row in expected]
    assert np.stack(frame["features"][0]).tolist() == expected[0][1]
    dataset = datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache")
    assert [tuple(row[name] for name in names) for row in dataset] == expected


def samples_of(out):
    shards = sorted(str(path) for path in out.glob("*.tar"))
    return webdataset.WebDataset(shards, shardshuffle=False)


def test_webdataset_holds_the_same_features(corpus, tmp_path, out):
    run(corpus.manifest, tmp_path / "table")
    run(corpus.manifest, out, "--format=webdataset", "--shard-rows=16")
    good = [row for row in rows(tmp_path / "table") if not row["error"]]
    for sample, row in zip(samples_of(out).decode(), good, strict=True):
        assert np.array_equal(sample["npy"], features(row)) and sample["txt"] == row["text"]
        assert (sample["json"]["id"], sample["json"]["speaker"]) == (row["id"], row["speaker"])
    index = rows(out / "_index")
    assert [row for row in range(40) if index[row]["error"]] == list(corpus.bad)
    assert [row["output_key"] for row in index if not row["error"]] == [
        sample["__key__"] for sample in samples_of(out)
    ]
    dataset = datasets.load_dataset(
        "webdataset", data_files=f"{out}/*.tar", split="train", cache_dir=tmp_path / "cache"
    )
    assert [row["npy"] for row in dataset] == [row["features"] for row in good]


@pytest.mark.parametrize("kind", ["wav", "flac", "wav24", "flac24"])
def test_lhotse_loads_every_sample_exactly(corpus, out, kind):
    run(corpus.manifest, out, "--format=lhotse", "--audio-format", kind, "--shard-rows=16")
    cuts = lhotse.CutSet.from_file(out / "_cuts.jsonl.gz").to_eager()
    lhotse.validate(cuts, read_data=True)
    good = [row for row in range(40) if row not in corpus.bad]
    for cut, row in zip(cuts, good, strict=True):
        [said], record = cut.supervisions, corpus.records[row]
        assert (cut.id, said.text, said.speaker) == (
            record["id"],
            record["text"],
            record["speaker"],
        )
        assert np.array_equal(cut.load_audio()[0] * 32768, corpus.samples[row])


def test_a_nemo_manifest_describes_the_new_files(corpus, tmp_path, out):
    spans = [
        {"audio_filepath": "clips/39.flac", "offset": start, "duration": 0.5, "text": "hi"}
        for start in (0.0, 0.25)
    ]
    (corpus.folder / "spans.json").write_text("\n".join(map(json.dumps, spans)))
    run(corpus.folder / "spans.json", out, "--format=nemo")
    lines = [json.loads(line) for line in (out / "_manifest.jsonl").read_text().splitlines()]
    for line, start in zip(lines, (0, 4000), strict=True):
        samples, _ = soundfile.read(out / line["audio_filepath"], dtype="int16")
        assert np.array_equal(samples, corpus.samples[39][start : start + 8000])
        assert (line["duration"], line["text"], "offset" in line) == (0.5, "hi", False)
    assert run(out / "_manifest.jsonl", tmp_path / "again")["audio_s"] == 1.0


def test_names_from_ids_never_leave_the_folder_or_collide(corpus, tmp_path):
    ids = ["../../up", "/etc/x", "a", "A", "a", "a.b", "a_b", "", "..", "CON", "語" * 400, "a\\b\n"]
    records = [{"id": id, "path": f"clips/{2 * row:02}.wav"} for row, id in enumerate(ids)]
    manifest = write_csv(corpus.folder / "ids.csv", records)
    out = tmp_path / "deep/er/out"
    run(manifest, out, "--format=lhotse")
    assert all(path.parent == out / "_media/000000" for path in (tmp_path / "deep").rglob("*.wav"))
    for index, row in enumerate(rows(out)):
        assert row["id"] == ids[index]
        samples, _ = soundfile.read(out / row["output_path"], dtype="int16")
        assert np.array_equal(samples, corpus.samples[2 * index])
    assert len(set(lhotse.CutSet.from_file(out / "_cuts.jsonl.gz").to_eager().ids)) == len(ids)

    run(manifest, tmp_path / "tars", "--format=webdataset", "--audio-format=flac")
    samples = list(samples_of(tmp_path / "tars"))
    assert [json.loads(sample["json"])["id"] for sample in samples] == ids
    assert all(sample["flac"].startswith(b"fLaC") for sample in samples)


def test_clipping_is_a_warning(tmp_path, out):
    soundfile.write(tmp_path / "loud.wav", np.array([0.5, 1.5, -2.0] * 4), 16000, "FLOAT")
    run(tmp_path / "loud.wav", out, "--audio-format=flac")
    [row] = rows(out)
    assert row["warning"] == "8 samples beyond full scale were clipped"
    assert list(soundfile.read(out / row["output_path"], dtype="int16")[0][:3]) == [
        16384,
        32767,
        -32768,
    ]


def test_a_shard_with_no_samples_has_no_tar(corpus, out):
    run(corpus.manifest, out, "--format=webdataset", "--shard-rows=16", "--where=id >= '032'")
    assert [path.name for path in out.glob("*.tar")] == ["part-000002.tar"]
    assert run(corpus.manifest, out, "--format=webdataset", "--where=id >= '032'")["run"] is None
