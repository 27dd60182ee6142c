"""Audio8 through the command line. The crate's own tests hold its numbers to upstream's."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

from checkpoints import are_alike, cached_repository, generate, published, waves
from support import FIXTURES, pipeline, refusal, rows, run, write_csv

TINY = FIXTURES / "audio8"
SHORT = ("--model", TINY, "--dtype", "f32", "--max-new", 6)


@pytest.fixture
def prompts(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 16_000 * 13)
    soundfile.write(tmp_path / "me.flac", noise[:5000], 16_000)
    soundfile.write(tmp_path / "speech.wav", noise, 16_000)
    cases = {
        "plain": ("Rain again.", "", "", "7"),
        "same": (" Rain\nagain. ", "", "unused", "7"),
        "seed": ("Rain again.", "", "", "8"),
        "voice": ("Rain again.", "me.flac", "That is me.", "7"),
        "untold": ("Rain again.", "me.flac", "", "7"),
        "long_voice": ("Rain again.", "speech.wav", "And so on.", "7"),
        "long": ("Rain again. " * 100, "", "", ""),
        "empty": ("", "", "", ""),
    }
    names = ("id", "text", "ref_audio", "Ref Text", "seed")
    records = [dict(zip(names, (key, *case), strict=True)) for key, case in cases.items()]
    return write_csv(tmp_path / "prompts.csv", records)


def test_each_row_has_its_own_voice_seed_and_fault(prompts, out):
    run(prompts, out, *SHORT)
    table, audio = {row["id"]: row for row in rows(out)}, waves(out)
    causes = {"untold": "transcript", "long_voice": "over 11 s", "long": "under 256"}
    causes["empty"] = "empty"
    assert {key for key, row in table.items() if row["error"]} == set(causes)
    assert all(cause in table[key]["error"] for key, cause in causes.items())
    for key in table.keys() - causes:
        assert table[key]["sample_rate"] == 44100
        is_cut = len(audio[key]) == 6 * 2048
        assert ("limit of 6 frames" in (table[key]["warning"] or "")) == is_cut
    assert any(row["warning"] for row in table.values())
    alike = [key for key in table.keys() - causes if are_alike(audio[key], audio["plain"])]
    assert sorted(alike) == ["plain", "same"]


@pytest.mark.parametrize("stream", ["false", "true"])
def test_speech_that_reaches_the_model_s_own_limit_fails_its_row(tmp_path, stream):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 6}))
    records = [{"id": seed, "text": "Rain again.", "seed": seed} for seed in range(8)]
    prompts = write_csv(tmp_path / "seeds.csv", records)
    flags = ("--model", folder, "--dtype", "f32", "--option", f"stream={stream}")
    run(prompts, tmp_path / "asked", *flags, "--max-new", 6)
    run(prompts, tmp_path / "usual", *flags)
    cut = {row["id"] for row in rows(tmp_path / "asked") if row["warning"]}
    failed = [row for row in rows(tmp_path / "usual") if "--max-new" in (row["error"] or "")]
    assert cut and {row["id"] for row in failed} == cut
    assert all("limit of 6 frames" in row["error"] and not row["output_path"] for row in failed)

    run(prompts, tmp_path / "random", *flags, "--weights", "random")
    assert not any(row["error"] or row["warning"] for row in rows(tmp_path / "random"))


def test_speech_that_runs_out_of_room_fails_whatever_the_user_s_limit(tmp_path, out):
    records = [{"id": words, "text": "a " * words} for words in range(100, 256, 6)]
    run(write_csv(tmp_path / "a.csv", records), out, "--model", TINY, "--max-new", 20)
    assert any("leaves room for no more" in (row["error"] or "") for row in rows(out))
    assert all("limit of 20 frames" in row["warning"] for row in rows(out) if row["warning"])


def test_placement_and_streaming_change_no_result(prompts, tmp_path):
    told = ("--voice-text", "That is me.")
    run(prompts, tmp_path / "one", *SHORT, *told, "--batch-size", 1)
    run(prompts, tmp_path / "other", *SHORT, *told, "--workers", 2, "--option", "stream=true")
    one, other = waves(tmp_path / "one"), waves(tmp_path / "other")
    assert all(are_alike(wave, other[key]) for key, wave in one.items())
    assert are_alike(one["untold"], one["voice"])


def test_a_row_s_own_voice_never_gets_the_transcript_of_the_usual_one(prompts, out, tmp_path):
    usual = shutil.copy(tmp_path / "me.flac", tmp_path / "usual.flac")
    run(prompts, out, *SHORT, "--voice", usual, "--voice-text", "That is me.")
    assert "transcript" in {row["id"]: row["error"] for row in rows(out)}["untold"]
    assert are_alike(waves(out)["plain"], waves(out)["voice"])


def test_a_forced_length_that_does_not_fit_fails_its_row(prompts, out):
    refusal("run", prompts, "--output", out, "--model", TINY, "--forced-length", 250)
    assert "250 are forced" in rows(out)[0]["error"]


def test_a_codec_in_a_trainer_s_wrappers_loads(prompts, tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    tensors = torch.load(folder / "codec.pth")
    tensors = {f"generator.{k}": v for k, v in tensors.get("state_dict", tensors).items()}
    torch.save({"state_dict": tensors | {"discriminator.w": torch.ones(1)}}, folder / "codec.pth")
    config = json.loads((folder / "config.json").read_text())
    config |= {"codec_post_intermediate_size": 3072, "codec_post_n_local_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    run(prompts, tmp_path / "ours", *SHORT)
    run(prompts, tmp_path / "theirs", "--model", folder, *SHORT[2:])
    assert are_alike(waves(tmp_path / "ours")["voice"], waves(tmp_path / "theirs")["voice"])

    (folder / "config.json").write_text(json.dumps(config | {"attention_qk_norm": True}))
    assert "attention_qk_norm must be false" in refusal("doctor", "--model", folder)


def test_the_benchmark_runs_the_modes_that_a_cpu_has():
    flags = ("--model", TINY, "--device", "cpu", "--quick", "--forced-length", 5, "--json")
    results = json.loads(pipeline("bench", "rtf", *flags)[0])["results"]
    ran = {it["mode"]: it["frames"] for it in results if it["status"] == "ok"}
    assert ran == {"stock": 5, "eager": 5}
    assert sum(it["status"] == "skipped" for it in results) == 4


@pytest.mark.usefixtures("much_memory")
def test_the_published_layout_loads_at_full_size(tmp_path, out):
    hub, tensors = tmp_path / "hub", published("audio8", "tensors.json")
    folder = cached_repository(hub, "scrappylabsai/warble")
    for name in "config.json", "generation_config.json":
        shutil.copy(FIXTURES / "audio8-full" / name, folder)
    shutil.copy(TINY / "tokenizer.json", folder)
    weights = generate(tensors["model.safetensors"])
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    torch.save(weights := generate(tensors["codec.pth"]), folder / "codec.pth")
    del weights

    soundfile.write(tmp_path / "voice.wav", np.sin(np.arange(4000) / 9) / 4, 44100)
    record = {"id": "a", "text": "Rain.", "voice": "voice.wav", "voice_text": "Ah."}
    flags = ("--output", out, "--model", "warble", "--forced-length", 2, "--batch-size", 1)
    try:
        prompts = write_csv(tmp_path / "a.csv", [record])
        _, said = pipeline("run", prompts, *flags, env={"HF_HUB_CACHE": str(hub)})
    finally:
        shutil.rmtree(hub)
    assert "extra tensors" not in said
    assert len(waves(out)["a"]) == 2 * 2048 and waves(out)["a"].std() > 1e-3
