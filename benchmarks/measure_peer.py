"""Time one peer in this process: measure_peer.py PEER EPOCHS FEATURES.npz

Each line of stdin names a manifest, and is answered with a line of JSON. A warm-up epoch over its
first rows has its features saved for checking, and timed epochs follow. The time to first batch and
the memory are those of a fresh process, so only the first manifest has them.
Everything stays on this host.
"""

import os

# Libraries read these as they are imported.
os.environ.update(
    DO_NOT_TRACK="1",
    DAFT_ANALYTICS_ENABLED="0",
    DAFT_PROGRESS_BAR="0",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this keeps Ray on 127.0.0.1.
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
# These force an old kernel on numpy, which would slow the peers.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import contextlib
import csv
import gc
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from loaders import LOADERS, Epochs, Row, start_ray
from process_age import process_age

CHECKED_ROWS = 128


class MemoryWatch(threading.Thread):
    """Samples resident memory, summed over this process and all below it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self.finished = threading.Event()

    def run(self) -> None:
        me = psutil.Process()
        while not self.finished.is_set():
            total = 0
            for process in [me, *me.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    total += process.memory_info().rss
            self.peak_bytes = max(self.peak_bytes, total)
            time.sleep(0.2)


def read_manifest(manifest: Path) -> list[Row]:
    with manifest.open(newline="") as file:
        return [(str(manifest.parent / row["path"]), row["text"]) for row in csv.DictReader(file)]


def warm_up(peer: str, rows: list[Row], features: Path) -> float:
    """Save each row's features under its number, and return the time to the first batch."""
    numbered = [(path, str(number)) for number, (path, _) in enumerate(rows[:CHECKED_ROWS])]
    arrivals = []
    clips: dict[str, Any] = {}
    for padded, lengths, numbers in LOADERS[peer](numbered)():
        arrivals.append(process_age())
        for row, length, number in zip(padded, lengths, numbers, strict=True):
            clips[number] = np.asarray(row[:length]).copy()
    np.savez(features, **clips)
    return arrivals[0]


def time_epoch(epochs: Epochs, rows: int) -> float:
    start = time.perf_counter()
    delivered = sum(len(lengths) for _, lengths, _ in epochs())
    if delivered != rows:
        raise RuntimeError(f"the peer delivered {delivered} of {rows} rows")
    return rows / (time.perf_counter() - start)


def measure(peer: str, rows: list[Row], features: Path, count: int) -> dict[str, float | None]:
    first_batch_s = warm_up(peer, rows, features)
    memory = MemoryWatch()
    memory.start()
    epochs = LOADERS[peer](rows)
    rates = [time_epoch(epochs, len(rows)) for _ in range(count)]
    memory.finished.set()
    return {
        "samples_per_s": statistics.median(rates),
        "first_batch_s": first_batch_s,
        "peak_memory_bytes": memory.peak_bytes,
    }


def main() -> None:
    peer, epochs, features = sys.argv[1:]
    # Whatever the peers print, even from C, must stay out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            if peer == "ray":
                start_ray(Path(scratch))
            for index, line in enumerate(sys.stdin):
                rows = read_manifest(Path(line.rstrip("\n")))
                result = measure(peer, rows, Path(features), int(epochs))
                if index:
                    result.update(first_batch_s=None, peak_memory_bytes=None)
                gc.collect()  # Ends the loaders' workers.
                print(json.dumps(result), file=answers, flush=True)
        finally:
            if peer == "ray" and "ray" in sys.modules:
                sys.modules["ray"].shutdown()


if __name__ == "__main__":
    main()
