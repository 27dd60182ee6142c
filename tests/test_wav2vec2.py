"""wav2vec2 on tch against transformers: the real base model, and tiny ones of each variant."""

import contextlib
import difflib
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import soundfile
import soxr
import torch

from checkpoints import downloaded
from support import finish, pipeline, refusal, rows, run, sql, start

BASE = "facebook/wav2vec2-base-960h"
WORDS = ("--dtype", "f32", "--option", "word_timestamps=true")
SPEECH = {
    "a": "I would like a cup of coffee.",
    "b": "My brother is reading a book in the kitchen, and I am making some dinner.",
    "c": "Please open the window.",
}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAON'S"]
TINY = {
    "conv_dim": [64] * 7,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": len(LETTERS),
}
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
ODD_SIZES = {
    "conv_dim": [24, 20, 17, 30],
    "conv_kernel": [7, 9, 2, 3],
    "conv_stride": [4, 4, 3, 2],
    "hidden_size": 30,
    "intermediate_size": 50,
    "num_attention_heads": 3,
    "num_conv_pos_embeddings": 11,
    "num_conv_pos_embedding_groups": 5,
}


def swelling_noise(random, length):
    """Each clip has a level and an offset of its own."""
    swell = np.sin(np.arange(length) / 700) * random.uniform(0.1, 0.2)
    return random.normal(0, 1, length) * swell + random.uniform(-0.01, 0.01)


def save_tiny(folder, config=None, extractor=None, tokenizer=None, tokens=LETTERS):
    """Every tensor is drawn, since a norm's usual ones and zeros would hide a slip."""
    import transformers

    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**TINY | (config or {})))
    for name, tensor in model.state_dict().items():
        is_gain = name.endswith(("norm.weight", "original0"))
        spread = 0.1 if is_gain or tensor.dim() == 1 else 1.5 * tensor[0].numel() ** -0.5
        tensor.normal_(float(is_gain), spread)
    # Each token's logit gets the same mean and spread, so that each wins some frames.
    samples = torch.tensor(swelling_noise(np.random.default_rng(1), 32_000))[None].float()
    if (extractor or {}).get("do_normalize", True):
        samples = (samples - samples.mean()) / samples.std()
    with torch.no_grad():
        spread, mean = torch.std_mean(model.eval()(samples).logits[0], 0)
        model.lm_head.weight /= spread[:, None]
        model.lm_head.bias.sub_(mean).div_(spread)
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({it: id for id, it in enumerate(tokens)}))
    transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(**extractor or {}),
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", **tokenizer or {}),
    ).save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_noise(folder, lengths, rate=16_000):
    folder.mkdir()
    random = np.random.default_rng(0)
    for length in lengths:
        soundfile.write(folder / f"{length:09}.wav", swelling_noise(random, length), rate, "FLOAT")
    return folder


def assert_same_as_transformers(checkpoint, clips, results):
    """transformers hears each clip alone."""
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    processor = Wav2Vec2Processor.from_pretrained(checkpoint)
    # transformers 5.17 saves this setting, but does not load it.
    saved = json.loads((checkpoint / "tokenizer_config.json").read_text())
    processor.tokenizer._word_delimiter_token = saved.get("word_delimiter_token", "|")
    model = Wav2Vec2ForCTC.from_pretrained(checkpoint).eval()
    assert [row["id"] for row in results] == sorted(path.name for path in clips.iterdir())
    for row in results:
        samples, rate = soundfile.read(clips / row["id"], dtype="float32")
        inputs = processor(samples, sampling_rate=rate, return_tensors="pt").input_values
        with torch.inference_mode():
            best, path = model(inputs).logits[0].softmax(1).max(1)
        theirs = processor.tokenizer.decode(path, output_word_offsets=True)
        assert row["transcript"] == theirs.text
        frame_s = model.config.inputs_to_logits_ratio / rate
        is_letter = path != processor.tokenizer.pad_token_id
        for ours, word in zip(row["words"], theirs.word_offsets, strict=True):
            frames = slice(word["start_offset"], word["end_offset"])
            is_lower = processor.tokenizer.do_lower_case
            assert ours == {
                "word": word["word"].lower() if is_lower else word["word"],
                "start": pytest.approx(frames.start * frame_s),
                "end": pytest.approx(frames.stop * frame_s),
                "score": pytest.approx(float(best[frames][is_letter[frames]].mean()), 2e-4),
            }


@pytest.fixture(scope="module")
def base():
    settings = ("config", "preprocessor_config", "tokenizer_config", "special_tokens_map", "vocab")
    return downloaded(BASE, *(f"{name}.json" for name in settings), "model.safetensors")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    if not shutil.which("espeak-ng"):
        pytest.skip("it needs espeak-ng")
    folder = tmp_path_factory.mktemp("speech")
    for name, text in SPEECH.items():
        path = folder / f"{name}.wav"
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, text], check=True)
        soundfile.write(path, 0.8 * soxr.resample(*soundfile.read(path), 16_000), 16_000)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("noise") / "clips", [400, 719, 720, 9001, 48_000])


def test_the_real_model_gives_transformers_words_times_and_scores(base, speech, out):
    run(speech, out, "--model", "wav2vec2", *WORDS, "--streams", 1)
    assert_same_as_transformers(base, speech, rows(out))
    assert "KITCHEN" in rows(out)[1]["transcript"]
    numbers = [(name, pa.float64()) for name in ("start", "end", "score")]
    word = pa.struct([("word", pa.string()), *numbers])
    assert pq.read_table(out).schema.field("words").type.value_type == word
    assert "wav2vec2, 768 wide, 12 layers" in pipeline("doctor", "--model", BASE)[0]


VARIANTS = {
    "base": {},
    "large": {"config": LARGE},
    "a group norm with a bias, and stable layers": {
        "config": LARGE | {"feat_extract_norm": "group"},
        "extractor": {"do_normalize": False},
    },
    "odd sizes": {"config": ODD_SIZES, "extractor": {"sampling_rate": 8000}},
    "odd sizes with layer norms": {"config": ODD_SIZES | LARGE | {"do_stable_layer_norm": False}},
    "a fine-tune's tokenizer": {
        "config": {"vocab_size": 14, "pad_token_id": 9},
        "tokens": [*"Ñ.'S_,?", "ΣΣ", "[UNK]", "[PAD]"],
        "tokenizer": {
            "pad_token": "[PAD]",
            "unk_token": "[UNK]",
            "word_delimiter_token": "_",
            "do_lower_case": True,
            "clean_up_tokenization_spaces": True,
        },
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_equals_transformers_in_a_mixed_batch(variant, tmp_path, out):
    folder = save_tiny(tmp_path / "model", **VARIANTS[variant])
    rate = VARIANTS[variant].get("extractor", {}).get("sampling_rate", 16_000)
    clips = write_noise(tmp_path / "clips", [400, 719, 720, 9001, 48_000], rate)
    run(clips, out, "--model", folder, *WORDS, "--batch-size", 5, "--streams", 1)
    assert_same_as_transformers(folder, clips, rows(out))
    assert len(rows(out)[-1]["words"]) > 1


def test_a_checkpoint_in_the_older_layout_loads(noise, tmp_path, out):
    folder = save_tiny(tmp_path / "model", **VARIANTS["a fine-tune's tokenizer"])
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    conv = "wav2vec2.encoder.pos_conv_embed.conv"
    for old, new in ("weight_g", "original0"), ("weight_v", "original1"):
        tensors[f"{conv}.{old}"] = tensors.pop(f"{conv}.parametrizations.weight.{new}")
    torch.save(tensors, folder / "pytorch_model.bin")
    for name in ("model.safetensors", "processor_config.json"):
        (folder / name).unlink()
    files = {
        "preprocessor_config": {
            "do_normalize": False,
            "processor_class": "Wav2Vec2ProcessorWithLM",
        },
        "tokenizer_config": {"word_delimiter_token": "_", "pad_token": "<pad>"},
        "special_tokens_map": {"pad_token": {"content": "[PAD]"}, "unk_token": "[UNK]"},
        "added_tokens": {"<s>": 11, "</s>": 10},
    }
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    assert "decoding is greedy" in pipeline("run", noise, "-o", out, "--model", folder, *WORDS)[1]
    assert_same_as_transformers(folder, noise, rows(out))


def test_a_long_recording_is_cut_as_transformers_pipeline_cuts_it(tiny, tmp_path, out):
    import transformers

    # The first is one whole window, and the second ends just after its second.
    clips = write_noise(tmp_path / "clips", [480_000, 896_001, 1_500_000])
    recognize = transformers.pipeline("automatic-speech-recognition", str(tiny), device="cpu")
    for length, stride in (30, 2), (7, 1.5):
        options = ["--option", f"chunk_length_s={length}", "--option", f"stride_length_s={stride}"]
        run(clips, out, "--model", tiny, *WORDS, "--overwrite", *options if length != 30 else [])
        for row in rows(out):
            samples = soundfile.read(clips / row["id"], dtype="float32")[0]
            settings = {"chunk_length_s": length, "stride_length_s": stride}
            theirs = recognize(samples, return_timestamps="word", **settings)
            assert row["transcript"] == theirs["text"]
            times = [(word["start"], word["end"]) for word in row["words"]]
            np.testing.assert_allclose(times, [word["timestamp"] for word in theirs["chunks"]])


def test_a_long_recording_takes_no_more_memory_than_its_samples(tiny, tmp_path, out):
    def peak_bytes(minutes):
        clips = write_noise(tmp_path / f"{minutes}", [minutes * 60 * 16_000])
        process = start("run", clips, "-o", out, "--overwrite", "--model", tiny, "--device", "cpu")
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                for child in psutil.Process(process.pid).children():
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peak = max(peak, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
            time.sleep(0.02)
        finish(process)
        assert rows(out)[0]["transcript"]
        return peak

    # Heard whole, the first layer alone would take 13 times as much as the samples.
    sample_bytes = 9 * 60 * 16_000 * 4
    assert 0 < peak_bytes(10) - peak_bytes(1) < 3 * sample_bytes


def test_a_clip_too_short_for_a_frame_has_an_empty_transcript(tiny, tmp_path, out):
    clips = write_noise(tmp_path / "clips", [0, 1, 399])
    soundfile.write(clips / "silence.wav", np.zeros(8000), 16_000)
    run(clips, out, "--model", tiny, *WORDS)
    empty, *short, silence = rows(out)
    assert empty["error"].endswith("no samples") and silence["error"] is None
    assert [(row["transcript"], row["words"]) for row in short] == [("", [])] * 2


def test_it_transcribes_in_sql_on_workers_and_in_half_precision(tiny, noise, out):
    run(noise, out, "--model", tiny, "--dtype", "f32", "--batch-size", 1)
    exact = [row["transcript"] for row in rows(out)]
    assert "words" not in rows(out)[0]
    query = f"SELECT transcribe(audio) AS said FROM read_manifest('{noise}') ORDER BY id"
    said = sql(query, "--model", tiny, "--dtype", "f32", "--workers", 2)
    assert [row["said"] for row in said] == exact
    run(noise, out, "--model", tiny, "--dtype", "f16", "--overwrite")
    rounded = rows(out)[-1]["transcript"]
    assert difflib.SequenceMatcher(None, rounded, exact[-1], autojunk=False).ratio() > 0.9


def test_random_weights_need_no_files(noise, out, tmp_path):
    flags = ["--model", "wav2vec2", "--weights", "random"]
    run(noise / "000009001.wav", out, *flags, env={"HF_HOME": str(tmp_path / "empty")})
    assert rows(out)[0]["transcript"]


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("config", {"add_adapter": True}, "add_adapter is set"),
        ("config", {"adapter_attn_dim": 16}, "adapter_attn_dim is set"),
        ("config", {"hidden_act": "relu"}, "hidden_act must be gelu, not relu"),
        ("config", {"feat_extract_norm": "batch"}, "feat_extract_norm must be group or layer"),
        ("config", {"layer_norm_eps": 1e-12}, "layer_norm_eps must be 1e-5, not 1e-12"),
        ("config", {"conv_stride": [5, 2]}, "conv_stride and conv_dim differ in length"),
        ("config", {"conv_stride": [64] * 7}, "the product of conv_stride must be"),
        ("config", {"num_attention_heads": 0}, "num_attention_heads doesn't divide"),
        ("config", {"conv_bias": True}, "conv_layers.6.conv.bias is missing"),
        ("processor_config", {"feature_extractor": {"feature_size": 80}}, "feature_size must be 1"),
        ("tokenizer_config", {"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer"}, "Phoneme"),
        ("tokenizer_config", {"pad_token": "[PAD]"}, 'pad_token "[PAD]"'),
        ("tokenizer_config", {"target_lang": "fra"}, "lacks its target_lang, fra"),
        ("vocab", {"eng": {"a": 1}}, "has no target_lang"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(tiny, tmp_path, file, change, said):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit(folder / f"{file}.json", **change)
    assert said in refusal("doctor", "--model", folder)


def test_a_checkpoint_with_no_head_and_windows_with_no_middle_are_refused(tiny, noise, tmp_path):
    command = ["run", noise, "-o", tmp_path / "out", "--model"]
    assert "under half" in refusal(*command, tiny, "--option", "stride_length_s=15")
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = safetensors.torch.load_file(tiny / "model.safetensors")
    del tensors["lm_head.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert "no CTC head" in refusal(*command, folder)
