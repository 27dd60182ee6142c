"""What compare.py measured, as a record that `pipeline report` reads."""

import json
import statistics
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from common import record_of

# The runs of each loader, for each format.
Runs = dict[str, dict[str, list[dict[str, Any]]]]

OURS = {
    "lazy_local": "pipeline",
    "python": "pipeline, from Python",
    "lazy_cluster": "pipeline on workers",
}
PEERS = {
    "torch": "PyTorch",
    "torch0": "PyTorch, no workers",
    "hf": "Hugging Face",
    "ray": "Ray Data",
    "daft": "Daft",
    "spdl": "SPDL",
}
FORMATS = {
    "wav": "WAV 16 kHz",
    "flac": "FLAC 16 kHz",
    "mp3": "MP3 44.1 kHz",
    "mp3_48k": "MP3 48 kHz stereo",
    "opus": "Opus",
}
PACKAGES = ("daft", "datasets", "lhotse", "ray", "soundfile", "soxr", "spdl", "torch")


def head(program: Path) -> dict[str, Any]:
    """The machine and the version, as the program's own records have them."""
    flags = ["--modes", "lazy_local", "--n-samples", "1", "--trials", "1"]
    record = record_of(program, "bench", *flags)
    return {key: record[key] for key in ("schema", "version", "machine")}


def result(name: str, loader: str, runs: list[dict[str, Any]], is_first: bool) -> dict[str, Any]:
    def median(figure: str) -> float | None:
        values = [run[figure] for run in runs if run[figure] is not None]
        return statistics.median(values) if values else None

    return {
        "mode": (OURS | PEERS).get(loader, loader),
        "format": FORMATS[name],
        "status": "ok",
        "is_ours": loader in OURS,
        "samples_per_s": median("samples_per_s"),
        "runs_samples_per_s": [run["samples_per_s"] for run in runs],
        # A peer's process is fresh only for the first format.
        "first_batch_s": median("first_batch_s") if is_first else None,
        "peak_memory_bytes": median("peak_memory_bytes") if is_first else None,
    }


def write_record(path: Path, program: Path, workload: dict[str, Any], runs: Runs) -> None:
    installed = {it.name.lower(): it.version for it in metadata.distributions()}
    record = head(program) | {
        "benchmark": "peers",
        "command": sys.argv,
        "versions": {name: installed.get(name) for name in PACKAGES},
        "workload": workload,
        "results": [
            result(name, loader, of_loader, index == 0)
            for index, (name, loaders) in enumerate(runs.items())
            for loader, of_loader in loaders.items()
            if loader != "bare_loop"
        ],
    }
    path.write_text(json.dumps(record) + "\n")
