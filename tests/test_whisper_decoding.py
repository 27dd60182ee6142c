"""Whisper's scores, retries, prompts, word times and beams, and a checkpoint's own settings."""

import json
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch

from checkpoints import whisper_tiny
from spoken import F32, RATE, Transformers, hiss, options, utterances, write_clips
from support import pipeline, refusal, rows, run

GREEDY = ("--temperature", 0)


@pytest.fixture(scope="module")
def checkpoint():
    return whisper_tiny()


@pytest.fixture(scope="module")
def theirs(checkpoint):
    return Transformers(checkpoint)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """The noisy one leaves Whisper some choice."""
    speech = utterances()
    noisy = speech["b"] + hiss(len(speech["b"]) / RATE, 0.1)
    return write_clips(tmp_path_factory.mktemp("clips"), {"b": noisy, "d": speech["d"]})


@pytest.fixture
def hear(clips, checkpoint, out):
    def hear(*flags, model=checkpoint, source=clips):
        run(source, out, "--model", model, *F32, "--overwrite", *flags)
        return rows(out)

    return hear


def texts(table):
    return [row["transcript"] for row in table]


def their_texts(theirs, clips, **settings):
    return [theirs.transcribe(path, **settings)[0] for path in sorted(clips.iterdir())]


def fine_tune(checkpoint, folder, without=(), **changes):
    """The checkpoint without some files, and with changes to those that the keywords name."""
    folder.mkdir()
    for path in checkpoint.iterdir():
        if path.stem in changes:
            changed = json.loads(path.read_text()) | changes[path.stem]
            (folder / path.name).write_text(json.dumps(changed))
        elif path.name not in without:
            (folder / path.name).symlink_to(path)
    return folder


def test_scores_are_those_of_transformers_logits(hear, clips, theirs):
    token_of = theirs.processor.tokenizer.convert_tokens_to_ids
    for row in hear(*GREEDY):
        inputs = theirs.inputs(clips / row["id"])
        result = theirs.model.generate(**inputs, return_dict_in_generate=True, output_scores=True)
        added = result.sequences[0, -len(result.scores) :]
        logprobs = torch.cat(result.scores).log_softmax(1)[range(len(added)), added]
        first = theirs.model(**inputs, decoder_input_ids=result.sequences[:, :1]).logits[0, 0]
        probs = first.detach().softmax(0)
        languages = probs[list(theirs.model.generation_config.lang_to_id.values())]
        expected = {
            "avg_logprob": logprobs.mean(),
            "no_speech_prob": probs[token_of("<|notimestamps|>") - 1],
            "language_prob": probs[token_of(f"<|{row['language']}|>")] / languages.sum(),
        }
        for name, value in expected.items():
            assert row[name] == pytest.approx(float(value), rel=2e-3), name
        text = row["transcript"].encode()
        assert row["compression_ratio"] == pytest.approx(len(text) / len(zlib.compress(text)), 0.04)


def test_a_window_that_loops_is_tried_again_or_says_so(hear, tmp_path):
    echoes = write_clips(tmp_path / "echoes", {"c": np.tile(utterances()["c"], 12)})
    flags = ["--language", "en", "--max-new", 60]
    [looped] = hear(*flags, *GREEDY, source=echoes)
    assert looped["compression_ratio"] > 2.4 and "repeats itself" in looped["warning"]
    [retried] = hear(*flags, *options(temperature="0,1.5", logprob_threshold=-20), source=echoes)
    assert retried["compression_ratio"] < 2.4 and "repeats" not in (retried["warning"] or "")


def test_retries_depend_only_on_the_seed_and_the_row(hear):
    greedy = hear(*GREEDY, *options(max_new_tokens=12))
    strict = options(temperature="2,1.5", max_new_tokens=12, no_speech_threshold=1)
    retried = hear(*strict)
    assert all("improbable" in row["warning"] for row in retried)
    assert texts(retried) == texts(hear(*strict, "--batch-size", 1, "--streams", 1, "--workers", 1))
    assert texts(retried) != texts(hear(*strict, "--seed", 1))
    # If every attempt fails, the likeliest stands.
    kept = hear(*options(temperature="0,2", max_new_tokens=12, logprob_threshold=0))
    assert texts(kept) == texts(greedy) and "improbable" in kept[0]["warning"]


@pytest.mark.parametrize("without", [(), ["tokenizer.json"]])
def test_an_initial_prompt_steers_as_in_transformers(
    hear, clips, theirs, checkpoint, tmp_path, without
):
    prompt = "MY SISTER'S CAFÉ IS OPEN, AND WE ARE ALL EATING."
    model = fine_tune(checkpoint, tmp_path / "model", without)
    steered = texts(hear(*GREEDY, *options(initial_prompt=prompt, max_new_tokens=30), model=model))
    tokens = theirs.processor.get_prompt_ids(prompt, return_tensors="pt")
    assert steered == their_texts(theirs, clips, prompt_ids=tokens, max_new_tokens=30)
    assert steered != their_texts(theirs, clips, max_new_tokens=30)


def test_words_are_timed_as_in_transformers(hear, clips, theirs):
    for row in hear(*GREEDY, *options(word_timestamps="true")):
        flags = {"return_timestamps": True, "return_token_timestamps": True}
        result = theirs.generate(clips / row["id"], **flags)
        tokens, ends = result["sequences"][0].tolist(), result["token_timestamps"][0].tolist()
        expected = []
        for index, token in enumerate(tokens):
            if token < theirs.processor.tokenizer.eos_token_id:
                if theirs.processor.decode(token).startswith(" "):
                    expected.append([ends[index - 1], None])
                expected[-1][1] = ends[index]
        assert [it["word"] for it in row["words"]] == theirs.decode(tokens).split()
        times = [(it["start"], it["end"]) for it in row["words"]]
        np.testing.assert_allclose(times, expected, atol=0.021)
        scores = [it["score"] for it in row["words"]]
        assert 0 < min(scores) < 0.9 < max(scores) <= 1


@pytest.mark.parametrize("timestamps", [False, True])
def test_beams_find_what_transformers_finds(hear, clips, theirs, timestamps):
    flags = [*GREEDY, "--streams", 1, *(["--timestamps"] if timestamps else [])]
    found = texts(hear(*flags, *options(num_beams=3)))
    assert found == their_texts(theirs, clips, num_beams=3, return_timestamps=timestamps)
    assert found != their_texts(theirs, clips, return_timestamps=timestamps)


@pytest.mark.parametrize(
    "changes",
    [
        {"generation_config": {"num_beams": 2, "length_penalty": 0.5, "early_stopping": True}},
        {"generation_config": {"max_length": 5}},
        {
            "generation_config": {"forced_decoder_ids": None},
            "config": {"forced_decoder_ids": [[1, 50262], [2, 50358], [3, 50363]]},
        },
    ],
)
def test_a_checkpoints_settings_are_followed(hear, clips, theirs, checkpoint, tmp_path, changes):
    model = fine_tune(checkpoint, tmp_path / "model", **changes)
    followed = texts(hear(*GREEDY, model=model))
    assert followed == their_texts(Transformers(model), clips) != their_texts(theirs, clips)


def test_a_checkpoints_thresholds_are_followed(hear, checkpoint, tmp_path):
    deaf = {"no_speech_threshold": 0, "logprob_threshold": 0}
    for row in hear(model=fine_tune(checkpoint, tmp_path / "deaf", generation_config=deaf)):
        assert row["transcript"] == "" and "could make out none" in row["warning"]
    strict = {"compression_ratio_threshold": 0.5, "temperature": [0]}
    for row in hear(model=fine_tune(checkpoint, tmp_path / "strict", generation_config=strict)):
        assert "repeats itself" in row["warning"]


def test_what_cannot_be_followed_is_refused_with_a_way_on(hear, clips, checkpoint, tmp_path, out):
    saved = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 0, "alignment_heads": [[25, 6]]}
    model = fine_tune(checkpoint, tmp_path / "model", generation_config=saved)
    command = ["run", clips, "-o", out, "--model", model]
    assert "--option ignore_settings=repetition_penalty\n" in refusal(*command)
    assert "repetition_penalty" in pipeline("doctor", "--model", model)[0]
    timed = options(word_timestamps="true", ignore_settings="repetition_penalty")
    assert "alignment_heads" in refusal(*command, *timed)
    timed[-1] += ",alignment_heads"
    assert all(row["words"] for row in hear(*timed, model=model))
    assert "223 fit" in refusal(*command, *timed, *options(initial_prompt="word " * 224))


def test_turbo_refuses_to_translate(clips, out):
    flags = ["--model", "whisper-large-v3-turbo", "--weights", "random", *options(task="translate")]
    assert "not trained to translate" in refusal("run", clips, "-o", out, *flags)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_fine_tune_may_have_only_pickled_weights(
    hear, clips, theirs, checkpoint, tmp_path, shards
):
    model = fine_tune(checkpoint, tmp_path / "model", ["model.safetensors"])
    tensors = safetensors.torch.load_file(checkpoint / "model.safetensors")
    tensors["proj_out.weight"] = tensors["model.decoder.embed_tokens.weight"]
    files = ["pytorch_model.bin"] if shards == 1 else ["one.bin", "two.bin"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: it for name, it in tensors.items() if places[name] == file}, model / file)
    if shards > 1:
        (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    heard = hear(*GREEDY, model=model, source=clips / "d.wav")
    assert texts(heard) == [theirs.transcribe(clips / "d.wav")[0]]
