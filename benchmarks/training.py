"""What a training loop sees of the Python loader: import time, padding, memory and waiting."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pipeline
import psutil
import torch

from common import parser_for
from make_corpus import make_corpus

CLIPS = 400
CORES = len(os.sched_getaffinity(0))
Step = Callable[[dict[str, Any]], None]


def show(figure: str, measured: str, target: str = "") -> None:
    print(f"| {figure} | {measured} | {target} |", flush=True)


def import_seconds() -> float:
    timed = "import time; t = time.perf_counter(); import pipeline; print(time.perf_counter() - t)"
    runs = [subprocess.check_output([sys.executable, "-c", timed]) for _ in range(15)]
    return statistics.median(map(float, runs))


def padding(manifest: Path, **options: Any) -> float:
    loader = pipeline.Loader(manifest, "lhotse", shuffle=True, **options)
    sizes = [(it["lengths"].sum(), it["features"][..., 0].size) for _ in range(5) for it in loader]
    return float(1 - sum(used for used, _ in sizes) / sum(padded for _, padded in sizes))


def memory_by_epoch(manifest: Path) -> list[float]:
    """Each epoch's highest resident memory, in MB over that before the loader was made."""
    me = psutil.Process()
    before = me.memory_info().rss
    loader = pipeline.Loader(manifest, "lhotse", shuffle=True, format="torch")
    return [(max(me.memory_info().rss for _ in loader) - before) / 1e6 for _ in range(50)]


def training_step(width: int) -> Step:
    """Forward, backward and update of a small autoencoder of frames."""
    model = torch.nn.Sequential(
        torch.nn.Linear(80, width), torch.nn.ReLU(), torch.nn.Linear(width, 80)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(batch: dict[str, Any]) -> None:
        optimizer.zero_grad()
        frames = batch["features"][:, ::4]
        torch.nn.functional.mse_loss(model(frames), frames).backward()
        optimizer.step()

    return step


def seconds_per_batch(loader: pipeline.Loader, step: Step, epochs: int) -> tuple[float, float]:
    """Spent waiting, and in the step. Only the first epoch is not counted."""
    waited = stepped = 0.0
    for batch in loader:
        step(batch)
    last = time.perf_counter()
    for _ in range(epochs):
        for batch in loader:
            arrived = time.perf_counter()
            step(batch)
            waited, last = waited + arrived - last, time.perf_counter()
            stepped += last - arrived
    return waited / epochs / len(loader), stepped / epochs / len(loader)


def waiting(manifest: Path) -> str:
    """The step has one core, and the loader has the others."""
    torch.set_num_threads(1)
    threads = max(1, CORES - 1)
    loader = pipeline.Loader(manifest, "lhotse", shuffle=True, format="torch", threads=threads)
    decode_s = seconds_per_batch(loader, lambda _: None, 5)[0]
    width = 64
    for _ in range(4):
        step_s = seconds_per_batch(loader, training_step(width), 1)[1]
        width = max(1, round(width * 2 * decode_s / step_s))
    wait_s, step_s = seconds_per_batch(loader, training_step(width), 10)
    share = wait_s / (wait_s + step_s)
    return f"{share:.2%}, with a step of {step_s / decode_s:.1f} × {decode_s * 1e3:.0f} ms"


def main() -> None:
    corpus = parser_for(__doc__).parse_args().cache.resolve() / f"corpus-{CLIPS}"
    make_corpus(corpus, CLIPS, ("flac", "mp3"))
    flac, mp3 = corpus / "flac/manifest.csv", corpus / "mp3/manifest.csv"

    print("| figure | measured | target |\n|---|--:|--:|")
    show("import", f"{import_seconds() * 1e3:.0f} ms", "100 ms")
    memory = memory_by_epoch(flac)
    tens = ", ".join(f"{max(memory[start : start + 10]):.0f}" for start in range(0, 50, 10))
    show("added memory, MB, by ten epochs", tens, "flat")
    show("padding, random batches of 32", f"{padding(flac):.1%}")
    show("padding, bucketed batches of 32", f"{padding(flac, bucket=True):.1%}", "10%")
    show("padding, max_seconds=200", f"{padding(flac, max_seconds=200):.1%}", "10%")
    show("waiting for FLAC", waiting(flac), "2%")
    show("waiting for MP3", waiting(mp3), "2%")


if __name__ == "__main__":
    main()
