"""Stages that note each row they are given, so that tests can tell what an update has cost."""

import os
import time
from pathlib import Path

import numpy as np


def note(name, rows):
    """The log is named by the environment, since an option would be one of the job's settings."""
    if log := os.environ.get("CALLS"):
        with open(log, "a") as file:
            file.write("".join(f"{name} {row['id']}\n" for row in rows))
        while Path(f"{log}.hold").exists():
            time.sleep(0.01)


class Hear:
    outputs = {"level": float, "size": int}

    def __call__(self, rows):
        note("hear", rows)
        if any(row["text"] == "raise" for row in rows):
            raise ValueError("it was told to")
        return [{"level": np.abs(row["audio"]).mean(), "size": len(row["audio"])} for row in rows]


class Later:
    outputs = {"draw": int}

    def __call__(self, rows):
        note("later", rows)
        return [{"draw": (row["seed"] + len(row["audio"])) % 1000} for row in rows]


class Cut:
    """Gives none to three parts, each longer than the one before."""

    makes_rows = True
    outputs = {"number": int}

    def __call__(self, rows):
        note("cut", rows)
        return [
            [
                {"offset": 0.1 * part, "duration": 0.05 * (part + 1), "number": part}
                for part in range(len(row["audio"]) // 400 % 4)
            ]
            for row in rows
        ]


class Speak:
    takes = "text"
    output_rate = 8000

    def __call__(self, rows):
        note("speak", rows)
        draw = [np.random.default_rng(row["seed"]).uniform for row in rows]
        pairs = zip(draw, rows, strict=True)
        return [noise(-0.5, 0.5, 400 * len(row["text"])) for noise, row in pairs]


class Paint:
    makes_frames = True

    def __call__(self, rows):
        note("paint", rows)
        draw = [np.random.default_rng(row["seed"]).integers for row in rows]
        return [pixels(0, 256, (16, 16, 3), np.uint8) for pixels in draw]
