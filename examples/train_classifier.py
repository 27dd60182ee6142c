"""Train a small classifier from the loader, on one process or under torchrun.

python examples/train_classifier.py                     # on generated sounds
python examples/train_classifier.py train.csv speaker   # on yours, with the labels' column
"""

import csv
import os
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import pipeline
import torch
from torch import nn

EPOCHS, RATE = 6, 16000


class Classifier(nn.Module):  # type: ignore[misc]
    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.frames = nn.Conv1d(dim, 64, kernel_size=9, padding=4)
        self.head = nn.Linear(64, classes)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        is_real = (torch.arange(features.shape[1]) < lengths[:, None])[..., None]
        centred = nn.functional.layer_norm(features, features.shape[-1:]) * is_real
        hidden = self.frames(centred.mT).relu().mT
        return self.head((hidden * is_real).sum(1) / lengths[:, None])


def train(manifest: Path, column: str) -> None:
    loader = pipeline.Loader(
        manifest,
        feature_dim=40,
        max_seconds=16,
        shuffle=True,
        speed=(0.9, 1.0, 1.1),
        columns=[column],
        format="torch",
        on_error="skip",
    )
    path, name = str(manifest).replace("'", "''"), column.replace('"', '""')
    labels = pipeline.sql(f"""SELECT DISTINCT "{name}" FROM read_manifest('{path}') ORDER BY 1""")
    classes = labels[0].to_pylist()

    torch.manual_seed(0)
    model = Classifier(loader.dim, len(classes))
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(EPOCHS):
        losses = []
        for batch in loader:
            wanted = torch.tensor([classes.index(label) for label in batch[column]])
            loss = nn.functional.cross_entropy(model(batch["features"], batch["lengths"]), wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)


def write_sounds(folder: Path) -> Path:
    """Noisy hums, buzzes and whistles of several pitches and lengths."""
    random, records = np.random.default_rng(0), [("path", "sound")]
    for index in range(120):
        seconds = np.arange(random.integers(RATE // 2, 2 * RATE)) / RATE
        phase = 2 * np.pi * random.uniform(150, 300) * seconds
        sounds = {
            "hum": np.sin(phase),
            "buzz": np.sign(np.sin(phase)),
            "whistle": np.sin(8 * phase),
        }
        sound = list(sounds)[index % len(sounds)]
        samples = 0.3 * sounds[sound] + random.normal(0, 0.05, len(seconds))
        with wave.open(str(folder / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((samples * 32767).astype("<i2").tobytes())
        records.append((f"{index}.wav", sound))
    with (folder / "sounds.csv").open("w", newline="") as manifest:
        csv.writer(manifest).writerows(records)
    return folder / "sounds.csv"


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit(__doc__)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 3:
            train(Path(sys.argv[1]), sys.argv[2])
        else:
            train(write_sounds(Path(scratch)), "sound")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
