"""Synthesise the benchmark's speech corpus: the same clips of 2 to 15 s, in five formats.

    wav/      16 kHz, 16-bit PCM
    flac/     the same samples
    mp3/      44.1 kHz, 128 kbit/s, with a gapless header
    mp3_48k/  48 kHz, joint stereo, 128 kbit/s; the right channel hears the voice from further off
    opus/     48 kHz, about 32 kbit/s, in Ogg

Each folder has a manifest.csv. Clip i depends only on i. A noise floor of -60 dBFS is added,
because digital silence would flatter the decoders. Needs the programs espeak-ng and lame.
"""

import io
import random
import subprocess
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from common import write_manifest
from sentences import VOICES, words

FORMATS = ("flac", "wav", "mp3", "mp3_48k", "opus")
MIN_SECONDS, MAX_SECONDS = 2.0, 15.0
LAME = "lame --quiet -r --bitwidth 16 --signed --little-endian --cbr -b 128 -q 5 --noreplaygain"
# libsndfile's scale runs from 256 kbit/s at 0 to 6 kbit/s at 1.
OPUS_LEVEL = (256 - 32) / 250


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


def write_mp3(path: Path, samples: NDArray[np.float64], kilohertz: str, mode: str) -> None:
    command = [*LAME.split(), "-s", kilohertz, "--resample", kilohertz, "-m", mode, "-", str(path)]
    pcm = to_pcm16(samples).astype("<i2").tobytes()
    subprocess.run(command, input=pcm, check=True, capture_output=True)


def write_clip(path: Path, name: str, samples: NDArray[np.float64], index: int) -> None:
    """Write samples at 44.1 kHz in the format `name`."""
    if name == "mp3":
        write_mp3(path, samples, "44.1", "m")
    elif name == "mp3_48k":
        left = soxr.resample(samples, 44100, 48000)
        noise = 1e-3 * np.random.RandomState([index, 1]).standard_normal(len(left))
        write_mp3(path, np.stack([left, 0.6 * np.roll(left, 2) + noise], axis=1), "48", "j")
    elif name == "opus":
        at_48k = soxr.resample(samples, 44100, 48000)
        soundfile.write(path, at_48k, 48000, "OPUS", format="OGG", compression_level=OPUS_LEVEL)
    else:
        soundfile.write(path, to_pcm16(soxr.resample(samples, 44100, 16000)), 16000, "PCM_16")


def clip_file(index: int, name: str) -> str:
    return f"clip_{index:05d}.{name.partition('_')[0]}"


def make_corpus(folder: Path, clips: int, formats: Iterable[str] = ("flac", "wav")) -> None:
    """Write the formats that are not there. Manifests come last, so they mark one complete."""
    missing = [name for name in formats if not (folder / name / "manifest.csv").exists()]
    if not missing:
        return
    for name in missing:
        (folder / name).mkdir(parents=True, exist_ok=True)
    texts = []
    for index in range(clips):
        text, samples = speak(index)
        texts.append(text)
        for name in missing:
            write_clip(folder / name / clip_file(index, name), name, samples, index)
    for name in missing:
        rows = [(clip_file(index, name), text) for index, text in enumerate(texts)]
        write_manifest(folder / name / "manifest.csv", ("path", "text"), rows)
