"""VibeVoice through the command line. The crate's own tests hold its numbers to upstream's."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile

from checkpoints import are_alike, cached_repository, generate, published, waves
from support import FIXTURES, pipeline, rows, run, write_csv

TINY = FIXTURES / "vibevoice"
SHORT = ("--model", TINY, "--dtype", "f32", "--ddpm-steps", 3)
FORCED = (*SHORT, "--forced-length", 3)
TALK = "Speaker 1: Ready?\nSpeaker 2: Yes."


def write_scripts(folder, cases):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 7000))
    soundfile.write(folder / "ana.wav", noise[0], 24_000, subtype="FLOAT")
    soundfile.write(folder / "quiet.wav", noise[0] / 8, 24_000, subtype="FLOAT")
    soundfile.write(folder / "bo.flac", noise[1], 44_100)
    records = ({"id": k, "script": s, "voices": v, "seed": 7} for k, (s, v) in cases.items())
    (folder / "script.jsonl").write_text("".join(json.dumps(it) + "\n" for it in records))
    return folder / "script.jsonl"


@pytest.fixture
def scripts(tmp_path):
    cases = {
        "two": (TALK, ["ana.wav", "bo.flac"]),
        "quiet": (TALK, ["quiet.wav", "bo.flac"]),
        "swapped": (TALK, ["bo.flac", "ana.wav"]),
        "none": (TALK, []),
        "second": ("Speaker 2: Yes.", ["ana.wav", "bo.flac"]),
        "other_second": ("Speaker 2: Yes.", ["ana.wav", "ana.wav"]),
        "few": (TALK, ["ana.wav"]),
        "bare": ("Ready?", ["ana.wav"]),
        "labelled": ("speaker 1 : Ready?\r\n", ["ana.wav", "bo.flac"]),
        "stray": (TALK + "\nReally.", []),
        "crowd": ("".join(f"Speaker {it}: Hi.\n" for it in range(5)), []),
        "empty": ("Speaker 1:", []),
    }
    return write_scripts(tmp_path, cases)


def test_each_row_has_its_own_speakers_voices_and_fault(scripts, out):
    run(scripts, out, *FORCED)
    table, audio = {row["id"]: row for row in rows(out)}, waves(out)
    errors = {key: row["error"] for key, row in table.items() if row["error"]}
    assert errors.keys() == {"crowd", "empty"} and "5 speakers" in errors["crowd"]
    assert [key for key, row in table.items() if row["warning"]] == ["few", "stray"]
    assert table["few"]["warning"] == "speaker 2 has no voice"
    assert "line 3" in table["stray"]["warning"]
    assert (table["two"]["sample_rate"], len(audio["two"])) == (24_000, 3 * 3200)
    spoken = sorted(table.keys() - errors)
    alike = [(a, b) for a in spoken for b in spoken if a < b and are_alike(audio[a], audio[b])]
    assert alike == [("bare", "labelled"), ("quiet", "two")]


def test_rows_end_by_themselves_wherever_they_run(scripts, tmp_path):
    flags = (*SHORT, "--max-new", 12, "--voice", tmp_path / "ana.wav")
    run(scripts, tmp_path / "one", *flags, "--batch-size", 1)
    run(scripts, tmp_path / "other", *flags, "--batch-size", 3, "--workers", 2)
    one, other = waves(tmp_path / "one"), waves(tmp_path / "other")
    assert all(are_alike(wave, other[key]) for key, wave in one.items())
    assert len({len(wave) for wave in one.values() if wave is not None}) > 1
    assert any("cut off" in (row["warning"] or "") for row in rows(tmp_path / "one"))


def test_speech_that_reaches_the_model_s_own_limit_fails_its_row(tmp_path):
    records = [{"id": seed, "text": "Hi.", "seed": seed} for seed in range(8)]
    scripts = write_csv(tmp_path / "seeds.csv", records)
    run(scripts, tmp_path / "asked", *SHORT, "--option", "length_factor=2")
    cut = {row["id"] for row in rows(tmp_path / "asked") if "cut off" in (row["warning"] or "")}
    # A limit that no row reaches excuses none.
    for name, flags in {"usual": (), "higher": ("--max-new", 5000)}.items():
        run(scripts, tmp_path / name, *SHORT, *flags)
        failed = [row for row in rows(tmp_path / name) if "length_factor" in (row["error"] or "")]
        assert cut and {row["id"] for row in failed} == cut
        assert not any(row["output_path"] for row in failed)


def test_the_benchmark_sees_every_frame_as_a_chunk():
    flags = (*FORCED, "--text", "Hello.", "--batch-sizes", "1,3", "--trials", 1, "--json")
    results = json.loads(pipeline("bench", "streaming", *flags)[0])["results"]
    assert [(it["status"], it["rows"]) for it in results] == [("ok", 1), ("ok", 3)]
    assert [len(it["chunks"]) for it in results[1]["trials"][0]["requests"]] == [3, 3, 3]


@pytest.mark.usefixtures("much_memory")
def test_the_published_layout_loads_at_full_size(tmp_path, out):
    hub, listing = tmp_path / "hub", list(published("vibevoice", "tensors.json").items())
    folder, places = cached_repository(hub, "microsoft/VibeVoice-1.5B"), {}
    shutil.copy(FIXTURES / "vibevoice-full/config.json", folder)
    shutil.copy(TINY / "tokenizer.json", cached_repository(hub, "Qwen/Qwen2.5-1.5B"))
    scripts = write_scripts(tmp_path, {"a": ("Hi.", ["ana.wav"])})
    # In bf16 it takes half the memory, though a CPU may be slower.
    flags = ("--model", "vibevoice", "--dtype", "bf16", "--ddpm-steps", 2, "--forced-length", 2)
    try:
        for shard in range(3):
            name, part = f"model-{shard + 1:05}-of-00003.safetensors", dict(listing[shard::3])
            safetensors.torch.save_file(generate(part), folder / name)
            places |= dict.fromkeys(part, name)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        _, said = pipeline("run", scripts, "--output", out, *flags, env={"HF_HUB_CACHE": str(hub)})
    finally:
        shutil.rmtree(hub)
    assert "extra tensors" not in said
    assert len(waves(out)["a"]) == 2 * 3200 and waves(out)["a"].std() > 1e-4
