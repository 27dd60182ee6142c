"""The speech models' dataset runs, with random weights. docs/performance.md describes both.

    job      Audio8 over texts of mixed lengths, with continuous batching and with fixed batches
    voices   VibeVoice's placements, over distinct MP3 voices and texts

Flags that it doesn't know go to `pipeline`.
"""

import random
import subprocess
import tempfile
from pathlib import Path

from common import parser_for, record_of, write_manifest
from sentences import VOICES, words

VOICE_SECONDS = 10
ESPEAK_RATE = 22_050
WAV_HEADER_BYTES = 44


def text(index: int, shortest: int, longest: int) -> str:
    """So many words, of which the model speaks about three a second."""
    rng = random.Random(index)
    count = rng.randint(shortest, longest)
    return " ".join(words(rng, count)[:count])


def job(program: Path, rows: int, flags: list[str]) -> None:
    for name, is_continuous in ("continuous", "true"), ("fixed", "false"):
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder, "prompts.txt")
            prompts.write_text("".join(f"{text(row, 4, 45)}\n" for row in range(rows)))
            command = [str(program), "run", str(prompts), "--output", f"{folder}/out"]
            command += ["--model", "audio8", "--weights", "random"]
            command += ["--option", f"continuous={is_continuous}", *flags]
            summary = record_of(*command, quiet=False)
        audio_s, wall_s = summary["audio_s"], summary["run"]["wall_s"]
        print(
            f"{name}: {audio_s / wall_s:.0f} audio s/s with loading and writing "
            f"({audio_s:.0f} s in {wall_s:.1f} s, {summary['errors']} errors)"
        )


def make_voices(folder: Path, count: int) -> Path:
    """The manifest comes last, so it marks them complete. Needs espeak-ng and lame."""
    manifest = folder / "voices.csv"
    if manifest.exists():
        return manifest
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        voice = ["-v", VOICES[index % len(VOICES)], "-p", str(20 + index % 61)]
        wav = subprocess.check_output(["espeak-ng", *voice, "--stdout", text(index, 50, 50)])
        pcm = wav[WAV_HEADER_BYTES:][: 2 * VOICE_SECONDS * ESPEAK_RATE]
        lame = f"lame --quiet -r -s {ESPEAK_RATE / 1000} -m m --resample 44.1 -b 48 -".split()
        subprocess.run([*lame, folder / f"{index}.mp3"], input=pcm, check=True, capture_output=True)
    rows = [(f"{index}.mp3", text(count + index, 15, 25)) for index in range(count)]
    return write_manifest(manifest, ("voice", "text"), rows)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=["job", "voices"])
    parser.add_argument("--rows", type=int, help="default: 2048 for job, and 256 for voices")
    arguments, flags = parser.parse_known_args()
    program = arguments.build / "pipeline"
    if arguments.part == "job":
        job(program, arguments.rows or 2048, flags)
    else:
        count = arguments.rows or 256
        manifest = make_voices(arguments.cache / f"voices-{count}", count)
        model = ["--model", "vibevoice", "--weights", "random", "--forced-length", "60"]
        subprocess.run([program, "bench", "placement", manifest, *model, *flags], check=True)


if __name__ == "__main__":
    main()
