"""Holds the built-in Whisper to transformers' on real weights, for models too slow for the tests.

    python scripts/compare_whisper.py openai/whisper-large-v3-turbo a.flac b.wav

It needs the packages of tests/requirements.txt, and `pipeline` on PATH. Both sides run greedily in
f32, on clips of speech of up to 30 s. It exits with 1 if a text or a score differs.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import soundfile
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

RATE = 16_000
LOGPROB_TOLERANCE = 1e-3


def read(path: Path) -> Any:
    """Both sides get these samples, so that their resamplers play no part."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    if len(samples) > 30 * rate:
        sys.exit(f"{path} is over 30 s")
    return soxr.resample(samples.mean(axis=1), rate, RATE)


def ours(model: str, clips: list[Any]) -> list[tuple[str, float | None]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = Path(scratch, "clips"), Path(scratch, "out")
        folder.mkdir()
        for index, samples in enumerate(clips):
            soundfile.write(folder / f"{index:06}.wav", samples, RATE, "FLOAT")
        flags = ["--model", model, "--dtype", "f32", "--temperature", "0"]
        subprocess.run(["pipeline", "run", folder, "--output", output, *flags], check=True)
        return [(it["transcript"], it["avg_logprob"]) for it in pq.read_table(output).to_pylist()]


def theirs(name: str, clips: list[Any]) -> list[tuple[str, float]]:
    processor: Any = WhisperProcessor.from_pretrained(name)
    model: Any = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    results = []
    for samples in clips:
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        with torch.no_grad():
            encoded = model.get_encoder()(features)
        made = model.generate(
            encoder_outputs=encoded, return_dict_in_generate=True, output_scores=True
        )
        added = made.sequences[0, -len(made.scores) :]
        logprobs = torch.cat(made.scores).log_softmax(1).gather(1, added[:, None])
        text = processor.decode(added, skip_special_tokens=True).strip()
        results.append((text, float(logprobs.mean())))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("clips", type=Path, nargs="+")
    arguments = parser.parse_args()
    clips = [read(path) for path in arguments.clips]
    pairs = zip(ours(arguments.model, clips), theirs(arguments.model, clips), strict=True)
    differences = 0
    for path, (own, expected) in zip(arguments.clips, pairs, strict=True):
        is_close = own[1] is not None and abs(own[1] - expected[1]) <= LOGPROB_TOLERANCE
        is_same = is_close and own[0] == expected[0]
        differences += not is_same
        print(f"{path}: {'same' if is_same else 'DIFFERENT'}\n  ours   {own}\n  theirs {expected}")
    sys.exit(differences > 0)


if __name__ == "__main__":
    main()
