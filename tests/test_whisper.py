"""Whisper on tch, with the real whisper-tiny, against transformers."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import soundfile

from checkpoints import whisper_tiny
from hub import mock_hub
from spoken import F32, SPEECH, TINY, Transformers, options, utterances, write_clips
from support import ROOT, pipeline, refusal, rows, run, sql, write_csv


@pytest.fixture(scope="module")
def checkpoint():
    return whisper_tiny()


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("speech"), utterances())


@pytest.fixture(scope="module")
def theirs(checkpoint):
    return functools.cache(Transformers(checkpoint).transcribe)


@pytest.mark.parametrize(
    "flags",
    [[], [*options(vad="false"), "--batch-size", 2, "--streams", 1], ["--workers", 2]],
)
def test_it_gives_transformers_text_however_it_is_placed(speech, theirs, out, flags):
    run(speech, out, "--model", TINY, *F32, "--temperature", 0, *flags)
    expected = [theirs(path)[0] for path in sorted(speech.iterdir())]
    assert [row["transcript"] for row in rows(out)] == expected
    assert [row["language"] for row in rows(out)] == ["en", "en", "en", "es"]
    assert "coffee" in expected[0]
    assert rows(out)[0]["avg_logprob"] < -1 and "improbable" in rows(out)[0]["warning"]


def test_by_default_only_an_improbable_text_differs_from_transformers(speech, theirs, out):
    run(speech, out, "--model", TINY, *F32)
    retried, *others = rows(out)
    assert retried["avg_logprob"] > -1 and retried["warning"] is None
    assert "coffee" in retried["transcript"] != theirs(speech / "a.wav")[0]
    assert [row["transcript"] for row in others] == [theirs(speech / it["id"])[0] for it in others]


@pytest.mark.parametrize("features_on", ["cpu", "gpu"])
def test_without_the_detector_long_audio_follows_transformers(
    speech, theirs, tmp_path, out, features_on
):
    clips = [soundfile.read(speech / f"{it}.wav")[0] for it in "abc"]
    pause = np.random.default_rng(0).normal(0, 1e-3, 24_000)
    parts = [part for clip in clips * 3 for part in (clip, pause)]
    (folder := tmp_path / "clips").mkdir()
    soundfile.write(folder / "long.wav", np.concatenate(parts), 16_000)
    shutil.copy(speech / "b.wav", folder / "short.wav")
    flags = ["--timestamps", "--features-on", features_on, *options(vad="false", temperature=0)]
    run(folder, out, "--model", TINY, *F32, *flags)
    assert rows(out)[0]["num_samples"] > 35 * 16_000
    assert [row["language"] for row in rows(out)] == ["en", "en"]
    for row in rows(out):
        text, times = theirs(folder / row["id"], return_timestamps=True)
        length, segments = row["num_samples"] / 16_000, json.loads(row["segments"])
        assert row["transcript"] == text == " ".join(segment["text"] for segment in segments)
        ours = [(segment["start"], segment["end"]) for segment in segments]
        np.testing.assert_allclose(ours, np.minimum(times, length), atol=0.011)


def test_a_clip_of_many_windows_has_one_language_and_one_warning(speech, checkpoint, tmp_path, out):
    samples = soundfile.read(speech / "b.wav")[0]
    soundfile.write(path := tmp_path / "long.wav", np.resize(samples, 65 * 16_000), 16_000)
    flags = [*options(max_new_tokens=4, vad="false"), "--where", "language = 'en'"]
    run(path, out, "--model", checkpoint, *flags)
    [row] = rows(out)
    assert row["warning"].count("cut off") == 1
    assert row["transcript"] == " ".join(row["transcript"].split())
    assert len(row["transcript"].split()) > 4


def test_where_drops_mislabelled_clips(speech, checkpoint, tmp_path, out):
    labels = {"a": SPEECH["c"][1], "b": SPEECH["b"][1].upper(), "c": SPEECH["c"][1]}
    records = [{"id": it, "path": speech / f"{it}.wav", "transcript": labels[it]} for it in labels]
    manifest = write_csv(tmp_path / "train.csv", records)
    summary = run(manifest, out, "--model", checkpoint, "--where", "wer(text, transcript) < 0.5")
    assert summary["filtered"] == 1
    assert [(row["id"], row["input_transcript"]) for row in rows(out)] == [
        (it, labels[it]) for it in "bc"
    ]
    query = f"SELECT id FROM read_manifest('{manifest}') WHERE wer(text, transcribe(audio)) >= 0.5"
    assert sql(query, "--model", "whisper-tiny") == [{"id": "a"}]


def test_the_example_stage_agrees(speech, theirs, out):
    example = f"python:{ROOT}/examples/transformers_whisper.py:Whisper"
    run(speech, out, "--model", example, *F32, "--option", f"checkpoint={TINY}")
    expected = [theirs(path)[0] for path in sorted(speech.iterdir())]
    assert [row["transcript"] for row in rows(out)] == expected


def test_options_reach_the_decoder(speech, theirs, out):
    def transcripts(*flags):
        run(speech, out, "--model", TINY, *F32, "--overwrite", *flags)
        return [row["transcript"] for row in rows(out)]

    translated = transcripts("--language", "es", *options(task="translate", temperature=0))[3]
    assert translated == theirs(speech / "d.wav", language="es", task="translate")[0]
    warm = ["--option", "temperature=1.5", "--option", "max_new_tokens=5"]
    drawn = transcripts(*warm)
    assert "cut off" in rows(out)[1]["warning"]
    assert drawn == transcripts(*warm, "--batch-size", 1) != transcripts(*warm, "--seed", 1)
    assert "no language" in refusal("run", speech, "-o", out, "--model", TINY, "--language", "xx")


@pytest.mark.parametrize(
    "saved",
    [
        {"language": "Spanish", "task": "translate"},
        {"forced_decoder_ids": [[1, 50262], [2, 50358]]},
    ],
)
def test_a_checkpoint_keeps_its_own_language_and_task(checkpoint, speech, theirs, tmp_path, saved):
    folder, name = shutil.copytree(checkpoint, tmp_path / "tuned"), "generation_config.json"
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | saved))
    flags = ["--temperature", 0, "--where", "id IN ('a.wav', 'd.wav')"]
    run(speech, tmp_path / "out", "--model", folder, *F32, *flags)
    english, spanish = rows(tmp_path / "out")
    assert english["language"] == "es"
    assert spanish["transcript"] == theirs(speech / "d.wav", language="es", task="translate")[0]


def test_random_weights_need_no_files(corpus, out, tmp_path):
    flags = ["--model", "whisper-tiny", "--weights", "random", "--forced-length", 3]
    empty = dict.fromkeys(["HF_HOME", "PIPELINE_WEIGHTS"], str(tmp_path / "empty"))
    run(corpus.folder / "clips/00.wav", out, *flags, env=empty)
    assert len(rows(out)[0]["transcript"].split()) == 3


def copy_with(checkpoint, folder, change):
    folder.mkdir()
    for path in checkpoint.glob("*.json"):
        shutil.copy(path, folder)
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    change(tensors)
    names, index = sorted(tensors), {}
    for number, part in enumerate([names[::2], names[1::2]]):
        shard = {name: tensors[name].astype(np.float16) for name in part}
        safetensors.numpy.save_file(shard, folder / f"model-{number}.safetensors")
        index |= dict.fromkeys(part, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def test_every_fault_in_a_checkpoint_is_listed_at_once(checkpoint, speech, tmp_path, out):
    def damage(tensors):
        del tensors["model.encoder.conv1.bias"], tensors["model.decoder.layers.3.fc2.weight"]
        tensors["model.decoder.layer_norm.bias"] = np.zeros(5)

    folder = copy_with(checkpoint, tmp_path / "damaged", damage)
    for command in (["doctor"], ["run", speech, "--output", out]):
        message = refusal(*command, "--model", folder)
        assert "conv1.bias is missing" in message and "layers.3.fc2.weight is missing" in message
        assert "layer_norm.bias is [5], and should be [384]" in message
    os.truncate(folder / "model-1.safetensors", 1 << 20)
    assert "model-1.safetensors: it is cut short" in refusal("doctor", "--model", folder)


def test_a_model_is_whisper_only_if_its_config_or_tensors_say_so(checkpoint, tmp_path):
    folder = copy_with(checkpoint, tmp_path / "tuned", lambda tensors: None)
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "Whisper, 384 wide" in pipeline("doctor", "--model", folder)[0]
    safetensors.numpy.save_file({"dense": np.zeros(1)}, folder / "model.safetensors")
    for config, named in ({}, "architecture is"), ({"model_type": "bert"}, "(bert) is"):
        (folder / "config.json").write_text(json.dumps(config))
        said = refusal("doctor", "--model", folder)
        assert f"{named} not built in" in said and "python:MODULE:CLASS" in said


def test_shards_in_half_precision_load_and_extra_tensors_only_warn(
    checkpoint, speech, tmp_path, out
):
    folder = copy_with(checkpoint, tmp_path / "extra", lambda it: it.update(spare=np.zeros(1)))
    assert "not used: spare" in pipeline("doctor", "--model", folder)[0]
    assert "not used: spare" in pipeline("run", speech / "a.wav", "-o", out, "--model", folder)[1]
    assert "coffee" in rows(out)[0]["transcript"]


def test_doctor_says_how_to_get_what_is_missing(tmp_path, corpus, out):
    assert "setup-models" not in pipeline("doctor")[0]
    bare = {"XDG_CACHE_HOME": str(tmp_path)}
    assert "scripts/setup-models" in pipeline("doctor", env=bare)[0]
    assert "setup-models" in refusal("run", corpus.manifest, "-o", out, "--model", TINY, env=bare)


@pytest.fixture
def hub(checkpoint):
    """It breaks off the first large download."""

    def break_once(body):
        if len(body) > 100_000_000 and not server.has_broken:
            server.has_broken = True
            return body[: len(body) // 2]
        return body

    with mock_hub(checkpoint) as server:
        server.has_broken = False
        server.answer = lambda request: request.serve(
            break_once if request.command == "GET" else bytes
        )
        yield server


def test_a_download_resumes_and_fills_the_standard_cache(hub, checkpoint, speech, tmp_path, out):
    from huggingface_hub import try_to_load_from_cache

    cache, flags = tmp_path / "cache", ["--model", "someone/model"]
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(cache)}
    assert "HF_HUB_OFFLINE" in refusal("doctor", *flags, env=env)
    env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "wrong"}
    assert "HF_TOKEN" in refusal("doctor", *flags, env=env)
    env |= {"HF_TOKEN": "secret"}
    assert "384 wide" in pipeline("doctor", *flags, env=env)[0]
    assert hub.sent < 5_000_000
    assert "Downloading" in pipeline("run", speech / "a.wav", "-o", out, *flags, env=env)[1]
    weights = (checkpoint / "model.safetensors").read_bytes()
    assert hub.has_broken and hub.sent < len(weights) + 5_000_000
    cached = try_to_load_from_cache("someone/model", "model.safetensors", cache_dir=cache)
    assert Path(cached).read_bytes() == weights
    run(speech / "a.wav", out, *flags, "--overwrite", env=env | {"HF_HUB_OFFLINE": "1"})
