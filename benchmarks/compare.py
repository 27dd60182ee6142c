"""Run `pipeline` beside its peers on one job, check that their features agree, and print tables.

Exits with 1 if any features disagree. A missed speed target is marked, but is not a failure.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loaders import BANDS, LOADERS, Frames
from make_corpus import FORMATS, make_corpus
from measure_peer import CHECKED_ROWS, read_manifest

OUR_MODES = ("lazy_local", "lazy_cluster", "bare_loop")
PEER_MULTIPLE = {"wav": 15.0, "flac": 3.0, "mp3": 2.3}
# The mean absolute difference in log energy. Lossless files differ only by rounding. MP3 files
# are resampled, and resamplers differ near 8 kHz.
TOLERANCE = {"wav": 1e-4, "flac": 1e-4, "mp3": 0.03}

Figures = dict[str, Any]


@dataclass
class Result:
    runs: list[Figures]
    difference: float | None = None

    def median(self, figure: str) -> float | None:
        values = [run[figure] for run in self.runs if run[figure] is not None]
        return statistics.median(values) if values else None

    @property
    def rate(self) -> float:
        return self.median("samples_per_s") or 0.0


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def run_ours(build: Path, modes: tuple[str, ...], *arguments: str | Path) -> list[Figures]:
    flags = ["--modes", ",".join(modes), "--json"]
    record = json.loads(output_of(build / "pipeline", "bench", "--lazy", *flags, *arguments))
    results: list[Figures] = record["results"]
    if any(result["errors"] for result in results):
        sys.exit(f"pipeline failed on some rows: {results[0]['failures']}")
    return results


def our_features(build: Path, manifest: Path, scratch: Path) -> list[Frames]:
    exported = scratch / "ours.f32"
    lengths = output_of(build / "examples/export_features", manifest, str(CHECKED_ROWS), exported)
    ends = np.cumsum([int(length) for length in lengths.split()])
    return np.split(np.fromfile(exported, "<f4").reshape(-1, BANDS), ends[:-1])


def worst_difference(ours: list[Frames], saved: Path) -> float:
    """The largest mean absolute difference of any clip; infinite if a shape differs."""
    with np.load(saved) as theirs:
        pairs = [(clip, theirs[str(number)]) for number, clip in enumerate(ours)]
    if any(a.shape != b.shape for a, b in pairs):
        return float("inf")
    return float(np.max([np.abs(a - b).mean() for a, b in pairs]))


def measure_format(build: Path, corpus: Path, rows: int, peers: list[str]) -> dict[str, Result]:
    results = {mode: Result([]) for mode in OUR_MODES}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        manifest, clips = scratch / "manifest.csv", read_manifest(corpus / "manifest.csv")
        with manifest.open("w", newline="") as file:
            cycled = (clips[index % len(clips)] for index in range(rows))
            csv.writer(file).writerows([("path", "text"), *cycled])
        ours, saved = our_features(build, manifest, scratch), scratch / "peer.npz"
        for peer in peers:
            print(f"{corpus.name}: {peer}", file=sys.stderr)
            script = Path(__file__).with_name("measure_peer.py")
            line = output_of(sys.executable, script, peer, manifest, saved).splitlines()[-1]
            results[peer] = Result([json.loads(line)], worst_difference(ours, saved))
            # We run after every peer, so that a machine whose speed drifts favours nobody.
            job = ["--features", "lhotse", "--shuffle", "--epochs", "1"]
            for run in run_ours(build, OUR_MODES, manifest, *job):
                results[run["mode"]].runs.append(run)
    return results


def print_table(name: str, results: dict[str, Result]) -> None:
    def cell(value: float | None, scale: float, spec: str) -> str:
        return "" if value is None else format(value * scale, spec)

    print(f"\n| {name} | samples/s | first batch, ms | peak memory, MB | difference from ours |")
    print("|---|--:|--:|--:|--:|")
    for loader, result in sorted(results.items(), key=lambda item: -item[1].rate):
        cells = [
            cell(result.rate, 1, ",.0f"),
            cell(result.median("first_batch_s"), 1e3, ",.0f"),
            cell(result.median("peak_memory_bytes"), 1e-6, ",.0f"),
            cell(result.difference, 1, ".1e"),
        ]
        print(f"| {loader} | {' | '.join(cells)} |", flush=True)


def share_of_bare_loop(results: dict[str, Result]) -> float:
    """Runs are paired, since each pair saw the machine in the same mood."""
    pairs = zip(results["lazy_local"].runs, results["bare_loop"].runs, strict=True)
    return float(statistics.median(a["samples_per_s"] / b["samples_per_s"] for a, b in pairs))


def ratios(name: str, results: dict[str, Result]) -> list[tuple[str, float, float]]:
    """Each ratio's label, value and target."""
    best = max(results.keys() - OUR_MODES, key=lambda peer: results[peer].rate)
    multiple = results["lazy_local"].rate / results[best].rate
    found = [
        (f"{name}: lazy_local / best peer ({best})", multiple, PEER_MULTIPLE[name]),
        (f"{name}: lazy_local / bare_loop", share_of_bare_loop(results), 0.9),
    ]
    if name == "flac" and "ray" in results:
        multiple = results["lazy_cluster"].rate / results["ray"].rate
        found.append(("flac: lazy_cluster / ray", multiple, 2.5))
    return found


def measure_default_workload(build: Path) -> dict[str, Result]:
    modes = ("lazy_local", "bare_loop")
    rounds = [run_ours(build, modes) for _ in range(15)]
    return {mode: Result([runs[index] for runs in rounds]) for index, mode in enumerate(modes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="cargo's release folder")
    parser.add_argument("--cache", type=Path, required=True, help="where the corpus is kept")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--peers", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--clips", type=int, default=400, help="distinct clips in the corpus")
    parser.add_argument("--rows", type=int, default=800, help="rows in an epoch")
    options = parser.parse_args()

    corpus = options.cache.resolve() / f"corpus-{options.clips}"
    make_corpus(corpus, options.clips)
    all_ratios, disagreeing = [], []
    for name in options.formats:
        results = measure_format(options.build, corpus / name, options.rows, options.peers)
        print_table(name, results)
        all_ratios += ratios(name, results)
        for peer in options.peers:
            if not (results[peer].difference or 0.0) <= TOLERANCE[name]:
                disagreeing.append(f"{peer} on {name}")
    default = measure_default_workload(options.build)
    print_table("default workload", default)
    all_ratios.append(("default: lazy_local / bare_loop", share_of_bare_loop(default), 0.7))

    print("\n| ratio | measured | target | |\n|---|--:|--:|---|")
    for label, value, target in all_ratios:
        print(f"| {label} | {value:.3f} | {target:g} | {'met' if value >= target else 'missed'} |")
    if disagreeing:
        sys.exit(f"features disagree with ours: {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
