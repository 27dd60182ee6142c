"""Speech for Whisper's tests to hear, and what transformers' Whisper makes of it."""

import functools
import io
import re
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr

RATE = 16_000
TINY = "openai/whisper-tiny"
F32 = ("--dtype", "f32")
SPEECH = {
    "a": ("en-us", "I would like a cup of coffee."),
    "b": ("en-us", "My brother is reading a book in the kitchen, and I am making some dinner."),
    "c": ("en-us", "Please open the window."),
    "d": ("es", "Buenos días, me gusta mucho la música y la comida de mi país."),
}


def say(text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        pytest.skip("it needs espeak-ng")
    file = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    return 0.8 * soxr.resample(*soundfile.read(io.BytesIO(file)), RATE)


@functools.cache
def utterances():
    """The samples of each of SPEECH, over a little noise."""
    random = np.random.default_rng(0)
    clean = {name: say(text, voice) for name, (voice, text) in SPEECH.items()}
    return {name: it + random.normal(0, 1e-3, len(it)) for name, it in clean.items()}


def write_clips(folder, clips, subtype="PCM_16"):
    folder.mkdir(exist_ok=True)
    for name, samples in clips.items():
        soundfile.write(folder / f"{name}.wav", samples, RATE, subtype)
    return folder


def hiss(seconds, level=1e-3):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


def tune(seconds):
    """Three plucked voices on a pentatonic scale, and a drum. Its RMS is 0.1."""
    times, random = np.arange(round(seconds * RATE)) / RATE, np.random.default_rng(0)
    sound = 0.7 * hiss(seconds, 1) * np.exp(-40 * (times % 0.5))
    for lowest, beat in (330, 0.25), (165, 0.5), (110, 1):
        notes = random.choice([0, 2, 4, 7, 9, 12], int(seconds / beat) + 1)
        phase = 2 * np.pi * np.cumsum(lowest * 2 ** (notes[(times / beat).astype(int)] / 12)) / RATE
        tone = sum(np.sin(overtone * phase) / overtone**1.3 for overtone in range(1, 9))
        sound += tone * np.exp(-3 * (times % beat) / beat)
    return 0.1 * sound / sound.std()


def plain_words(text):
    return re.findall(r"\w+", text.lower())


def options(**named):
    return [word for key, value in named.items() for word in ("--option", f"{key}={value}")]


class Transformers:
    def __init__(self, checkpoint):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.processor = WhisperProcessor.from_pretrained(checkpoint)
        self.model = WhisperForConditionalGeneration.from_pretrained(checkpoint)

    def inputs(self, path):
        samples = soundfile.read(path, dtype="float32")[0]
        long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        form = {"return_tensors": "pt", "return_attention_mask": True}
        return self.processor(samples, sampling_rate=RATE, **form, **long)

    def generate(self, path, **settings):
        return self.model.generate(**self.inputs(path), return_segments=True, **settings)

    def decode(self, tokens):
        return self.processor.decode(tokens, skip_special_tokens=True).strip()

    def transcribe(self, path, **settings):
        """The text, and each segment's start and end."""
        result = self.generate(path, **settings)
        times = [(float(it["start"]), float(it["end"])) for it in result["segments"][0]]
        return self.decode(result["sequences"][0]), times
