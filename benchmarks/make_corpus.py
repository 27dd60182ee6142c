"""Synthesise the benchmark's speech corpus: the same clips of 2 to 15 s, in three formats.

    wav/   16 kHz, 16-bit PCM
    flac/  the same samples
    mp3/   44.1 kHz, 128 kbit/s, with a gapless header

Each folder has a manifest.csv. Clip i depends only on i. A noise floor of -60 dBFS is added,
because digital silence would flatter the decoders. Needs the programs espeak-ng and lame.
"""

import csv
import io
import random
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from sentences import VOICES, words

FORMATS = ("wav", "flac", "mp3")
MIN_SECONDS, MAX_SECONDS = 2.0, 15.0
LAME = (
    "lame --quiet -r -s 44.1 --bitwidth 16 --signed --little-endian -m m --cbr -b 128 -q 5 "
    "--noreplaygain -"
)


def to_pcm16(samples: NDArray[np.float64]) -> NDArray[np.int16]:
    return np.clip(np.rint(samples * 32768.0), -32768, 32767).astype(np.int16)


def speak(index: int) -> tuple[str, NDArray[np.float64]]:
    """Return a clip's text, and its samples at 44.1 kHz."""
    rng = random.Random(index)
    seconds = rng.uniform(MIN_SECONDS, MAX_SECONDS)
    voice, words_per_minute = rng.choice(VOICES), rng.randint(150, 190)
    count = max(3, round(seconds * words_per_minute / 60))
    drawn = words(rng, count)
    while True:
        text = " ".join(drawn[:count])
        command = ["espeak-ng", "-v", voice, "-s", str(words_per_minute), "--stdout", text]
        wav = subprocess.run(command, check=True, capture_output=True).stdout
        samples, rate = soundfile.read(io.BytesIO(wav), dtype="float64")
        if len(samples) <= MAX_SECONDS * rate:
            break
        count -= 1
    samples = np.pad(0.8 * samples, (0, max(0, int(MIN_SECONDS * rate) - len(samples))))
    samples = soxr.resample(samples, rate, 44100)
    return text, samples + 1e-3 * np.random.RandomState(index).standard_normal(len(samples))


def make_corpus(folder: Path, clips: int) -> None:
    """Write the corpus, unless it is there. Manifests come last, so they mark it complete."""
    if (folder / FORMATS[-1] / "manifest.csv").exists():
        return
    for name in FORMATS:
        (folder / name).mkdir(parents=True, exist_ok=True)
    texts = []
    for index in range(clips):
        text, samples = speak(index)
        texts.append(text)
        wav, flac, mp3 = (folder / name / f"clip_{index:05d}.{name}" for name in FORMATS)
        at_16k = to_pcm16(soxr.resample(samples, 44100, 16000))
        for path in (wav, flac):
            soundfile.write(path, at_16k, 16000, subtype="PCM_16")
        pcm = to_pcm16(samples).astype("<i2").tobytes()
        subprocess.run([*LAME.split(), mp3], input=pcm, check=True, capture_output=True)
    for name in FORMATS:
        rows = [(f"clip_{index:05d}.{name}", text) for index, text in enumerate(texts)]
        with (folder / name / "manifest.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "text"), *rows])
