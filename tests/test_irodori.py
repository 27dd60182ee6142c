"""Irodori through the command line. The crate's own tests hold its numbers to upstream's."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

from checkpoints import are_alike, cached_repository, generate, published, waves
from support import FIXTURES, pipeline, refusal, rows, run, write_csv

TINY = FIXTURES / "irodori"
SHORT = ("--model", TINY, "--dtype", "f32", "--steps", 3, "--seconds", 0.2)


@pytest.fixture
def prompts(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (11025, 2))
    soundfile.write(tmp_path / "声.flac", noise, 22050)
    soundfile.write(tmp_path / "click.wav", noise[:100], 48000)
    cases = {
        "plain": ("雨が止んだ。", "", "7"),
        "same": ("「雨が止んだ」", "", "7.0"),
        "seed": ("雨が止んだ。", "", "8"),
        "unseeded": ("雨が止んだ。", "", ""),
        "voice": ("雨が止んだ。", "声.flac", "7"),
        "long": ("雨が止んだ。" * 5000, "", ""),
        "empty": ("", "", ""),
        "marks": ("「。」", "", ""),
        "lost": ("雨", "lost.wav", ""),
        "click": ("雨", "click.wav", ""),
        "word": ("雨", "", "seven"),
    }
    names = ("id", "text", "voice", "seed")
    records = [dict(zip(names, (key, *case), strict=True)) for key, case in cases.items()]
    return write_csv(tmp_path / "prompts.csv", records)


def test_each_row_has_its_own_voice_seed_and_fault(prompts, out):
    run(prompts, out, *SHORT)
    table, audio = {row["id"]: row for row in rows(out)}, waves(out)
    causes = {"empty": "empty", "marks": "not spoken", "lost": "lost.wav", "word": "seven"}
    causes |= {"click": "needs 40 ms", "long": "32 tokens; split it"}
    assert {key for key, row in table.items() if row["error"]} == set(causes)
    assert all(cause in table[key]["error"] for key, cause in causes.items())
    # The tiny checkpoint never falls silent, so it fills the length that it is given.
    warnings = {table[key]["warning"] for key in table.keys() - causes}
    assert warnings == {"the speech was cut off at the limit of 0.2 s"}
    assert (table["plain"]["sample_rate"], len(audio["plain"])) == (48000, 9600)
    alike = [key for key in table.keys() - causes if are_alike(audio[key], audio["plain"])]
    assert sorted(alike) == ["plain", "same"]


def test_speech_that_outlasts_the_usual_length_fails_its_row(tmp_path, out):
    prompts = write_csv(tmp_path / "a.csv", [{"id": "a", "text": "雨"}])
    refusal("run", prompts, "--output", out, "--model", TINY, "--steps", 1)
    [row] = rows(out)
    assert "limit of 30 s; split the text, or set the limit with --seconds" in row["error"]
    assert row["output_path"] is None


def test_random_weights_take_a_text_of_any_length(prompts, out):
    run(prompts, out, *SHORT, "--weights", "random")
    table = {row["id"]: row for row in rows(out)}
    assert table["long"]["error"] is None and "32 tokens" in table["long"]["warning"]
    assert table["plain"]["warning"] is None


def test_a_long_voice_is_its_start(tmp_path, out):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 31 * 48000)
    lengths = {"start": 30, "long": 31}
    for key, seconds in lengths.items():
        soundfile.write(tmp_path / f"{key}.wav", noise[: seconds * 48000], 48000)
    records = [{"id": key, "text": "雨", "voice": f"{key}.wav", "seed": 7} for key in lengths]
    prompts = write_csv(tmp_path / "a.csv", records)
    flags = ("--model", TINY, "--dtype", "f32", "--steps", 2, "--forced-length", 3)
    run(prompts, out, *flags)
    assert [row["warning"] for row in rows(out)] == [None, "only a voice's first 30 s are used"]
    assert are_alike(waves(out)["long"], waves(out)["start"])


@pytest.mark.parametrize("flags", [["--batch-size", 4, "--streams", 2], ["--workers", 2]])
def test_placement_changes_no_result(prompts, tmp_path, flags):
    run(prompts, tmp_path / "one", *SHORT, "--batch-size", 1)
    run(prompts, tmp_path / "other", *SHORT, *flags)
    one, other = waves(tmp_path / "one"), waves(tmp_path / "other")
    assert all(are_alike(wave, other[key]) for key, wave in one.items())


def test_the_benchmark_counts_speech_that_fills_the_length_that_it_sets(tmp_path):
    prompts = write_csv(tmp_path / "a.csv", [{"id": "a", "text": "雨"}])
    flags = ("--model", TINY, "--prompts", prompts, "--quick", "--modes", "serial", "--json")
    [result] = json.loads(pipeline("bench", "concurrency", *flags)[0])["results"]
    assert (result["status"], result["errors"]) == ("ok", 0)


def test_a_job_writes_upstreams_samples(tmp_path, out):
    pieces = json.loads((TINY / "tokenizer.json").read_text())["model"]["vocab"]
    ids = json.loads((TINY / "text_cases.json").read_text())["request_ids"]
    record = {"id": "a", "text": "".join(pieces[it][0] for it in ids[2:]), "seed": 2}
    run(write_csv(tmp_path / "a.csv", [record]), out, *SHORT[:4], "--steps", 30, "--seconds", 0.3)
    golden = safetensors.torch.load_file(TINY / "golden.safetensors")["request.wave"][0]
    assert np.abs(waves(out)["a"] - golden.numpy()).max() < 2e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["steps=0"], "steps must be from 1"),
        (["truncation_factor=nan"], "truncation_factor must be"),
        (["guidance_mode=joint", "speaker_guidance=1"], "one scale"),
        (["rescale_k=2"], "go together"),
        (["language=ja"], "no option of"),
    ],
)
def test_bad_options_are_refused(prompts, out, options, cause):
    flags = [word for option in options for word in ("--option", option)]
    assert cause in refusal("run", prompts, "--output", out, "--model", TINY, *flags)


def test_a_damaged_checkpoint_is_refused_by_name(prompts, out, tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    command = ("run", prompts, "--output", out, "--model", folder)
    codec = torch.load(folder / "weights.pth")
    (folder / "weights.pth").write_bytes((TINY / "weights.pth").read_bytes()[:500_000])
    assert "weights.pth" in (error := refusal(*command)) and "cut short" in error

    del codec["state_dict"]["decoder.model.0.bias"]
    torch.save(codec, folder / "weights.pth")
    assert "decoder.model.0.bias is missing" in refusal(*command)

    (folder / "weights.pth").unlink()
    assert "facebook/dacvae-watermarked" in refusal(*command)


def test_a_codec_in_another_precision_and_order_loads_and_its_pickle_is_never_run(
    prompts, tmp_path
):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(TINY, tmp_path / "model")
    codec = torch.load(folder / "weights.pth")
    for name, tensor in codec["state_dict"].items():
        turned = tensor.double().transpose(0, -1).contiguous().transpose(0, -1)
        codec["state_dict"][name] = torch.nn.Parameter(turned)
    torch.save(codec | {"trap": Trap()}, folder / "weights.pth", pickle_protocol=4)
    run(prompts, tmp_path / "ours", *SHORT)
    run(prompts, tmp_path / "theirs", "--model", folder, *SHORT[2:])
    assert are_alike(waves(tmp_path / "ours")["voice"], waves(tmp_path / "theirs")["voice"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("much_memory")
def test_the_published_layout_loads_at_full_size(tmp_path, out):
    config, tensors = (published("irodori", name) for name in ("config.json", "tensors.json"))
    hub = tmp_path / "hub"
    safetensors.torch.save_file(
        generate(tensors["model"]),
        cached_repository(hub, "Aratako/Irodori-TTS-500M") / "model.safetensors",
        {"config_json": json.dumps(config["model"])},
    )
    torch.save(
        {"state_dict": generate(tensors["codec"]), "metadata": {"kwargs": config["codec"]}},
        cached_repository(hub, "facebook/dacvae-watermarked") / "weights.pth",
    )
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    pieces = tokenizer["model"]["vocab"]
    pieces += [[f"w{it}", -20.0] for it in range(len(pieces), config["model"]["text_vocab_size"])]
    place = cached_repository(hub, "llm-jp/llm-jp-3-150m")
    (place / "tokenizer.json").write_text(json.dumps(tokenizer))

    soundfile.write(tmp_path / "voice.wav", np.sin(np.arange(4000) / 9) / 4, 48000)
    prompts = write_csv(tmp_path / "a.csv", [{"id": "a", "text": "雨w99573", "voice": "voice.wav"}])
    flags = ("--output", out, "--model", "irodori", "--steps", 2, "--forced-length", 3)
    try:
        _, said = pipeline("run", prompts, *flags, env={"HF_HUB_CACHE": str(hub)})
    finally:
        shutil.rmtree(hub)
    assert "extra tensors" not in said
    assert len(waves(out)["a"]) == 3 * 1920 and waves(out)["a"].std() > 1e-3


@pytest.mark.usefixtures("much_memory")
def test_a_cpu_job_says_when_its_rows_will_take_minutes(tmp_path):
    # The one row is refused, so that the model only loads.
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"text": ""}\n')
    flags = ["--model", "irodori", "--weights", "random", "--device", "cpu"]
    usual, short = (
        refusal("run", prompts, *flags, "--steps", steps, "--output", tmp_path / str(steps))
        for steps in (40, 2)
    )
    assert "which can take a CPU minutes; try fewer --steps" in usual
    assert "the text is empty" in short and "TFLOP" not in short
