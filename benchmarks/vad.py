"""A whole `vad` job, beside Silero's fastest model: its sequence model on ONNX Runtime.

Both find the same spans in the same files. Ours is charged for its whole process: starting,
decoding, detecting and writing. The peer's loop is timed once its model is loaded, and its calls of
the model are also given alone. Flags that it doesn't know go to `pipeline run`.
"""

import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
from silero_vad import load_silero_vad
from silero_vad.sequence_vad import get_speech_timestamps_sequence

from common import parser_for, record_of
from talks import RATE, talk

RATES = {"wav": RATE, "flac": RATE, "mp3": 44_100}
TALK_SECONDS = 300


def make_corpus(folder: Path, kind: str, files: int, minutes: float) -> None:
    if (folder / "complete").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    rate = RATES[kind]
    samples = talk(TALK_SECONDS, seed=0, rate=rate)
    for index in range(files):
        own = np.resize(np.roll(samples, -7919 * index), round(minutes * 60 * rate))
        soundfile.write(folder / f"{index}.{kind}", own, rate)
    (folder / "complete").touch()


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_ours(program: Path, folder: Path, flags: list[str]) -> tuple[float, float, int]:
    """Its CPU time, its wall time, and its number of spans."""
    with tempfile.TemporaryDirectory() as scratch:
        cpu, wall = children_cpu_s(), time.perf_counter()
        job = [program, "run", folder, "--output", f"{scratch}/out", "--step", "vad", *flags]
        summary = record_of(*job)
        return children_cpu_s() - cpu, time.perf_counter() - wall, summary["rows"]


def time_peer(paths: list[Path]) -> tuple[float, float, int]:
    """Its CPU time with decoding and without, and its number of spans."""
    model = load_silero_vad(sequence=True)
    began, model_s, spans = time.process_time(), 0.0, 0
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32")
        if rate != RATE:
            samples = soxr.resample(samples, rate, RATE)
        decoded = time.process_time()
        spans += len(get_speech_timestamps_sequence(samples, model))
        model_s += time.process_time() - decoded
    return time.process_time() - began, model_s, spans


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--format", choices=RATES, default="flac")
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=15, help="of each file")
    parser.add_argument("--trials", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    kind, files, minutes = arguments.format, arguments.files, arguments.minutes
    folder = arguments.cache / f"talks-{kind}-{files}x{minutes:g}"
    make_corpus(folder, kind, files, minutes)
    program, paths = arguments.build / "pipeline", sorted(folder.glob(f"*.{kind}"))
    time_ours(program, folder, flags)
    trials = [
        (time_ours(program, folder, flags), time_peer(paths)) for _ in range(arguments.trials)
    ]
    ours, theirs = zip(*trials, strict=True)
    times = {
        "pipeline, the whole job, in CPU time": [cpu for cpu, _, _ in ours],
        "pipeline, the whole job, in wall time": [wall for _, wall, _ in ours],
        "Silero with decoding, in CPU time": [cpu for cpu, _, _ in theirs],
        "Silero's model alone, in CPU time": [model for _, model, _ in theirs],
    }
    print(
        f"{files} {kind} files of {minutes:g} minutes; times real time: the median, and the range"
    )
    for name, seconds in times.items():
        speeds = [files * minutes * 60 / each for each in seconds]
        print(
            f"{name:40}{statistics.median(speeds):7.0f}  ({min(speeds):.0f} to {max(speeds):.0f})"
        )
    job, _, peer, model = map(statistics.median, times.values())
    print(f"In CPU time, ours is {peer / job:.1f}× Silero, and {model / job:.1f}× its model alone")
    print(f"Spans: {ours[0][2]} of ours, and {theirs[0][2]} of Silero's")


if __name__ == "__main__":
    main()
