"""Long synthetic recordings: espeak-ng's sentences, with pauses of all lengths between them."""

import io
import random
import subprocess

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from sentences import VOICES, words

RATE = 16_000
PAUSES_S = [0.05, 0.2, 0.4, 0.8, 1.5, 4.0]


def spoken(text: str, voice: str = "en-us", rate: int = RATE) -> NDArray[np.float32]:
    wav = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    samples, own_rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    return np.asarray(soxr.resample(np.trim_zeros(samples), own_rate, rate))


def talk(seconds: float, seed: int, rate: int = RATE) -> NDArray[np.float32]:
    """Its sentences differ in voice and loudness, over faint noise."""
    rng = random.Random(seed)
    length = round(seconds * rate)
    parts: list[NDArray[np.float32]] = []
    while sum(map(len, parts)) < length:
        count = rng.randint(2, 25)
        sentence = spoken(" ".join(words(rng, count)[:count]), rng.choice(VOICES), rate)
        pause = np.zeros(round(rng.choice(PAUSES_S) * rate), np.float32)
        parts += [pause, sentence * rng.choice([0.8, 0.3, 0.03])]
    noise = np.random.default_rng(seed).normal(0, 3e-4, length)
    return np.asarray(np.concatenate(parts)[:length] + noise, np.float32)
