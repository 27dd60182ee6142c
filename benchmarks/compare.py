"""Run `pipeline` beside its peers on one job, check that their features agree, and print tables.

Exits with 1 if any features disagree. A missed speed target is marked, but is not a failure.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import output_of, parser_for, record_of, write_cycled
from loaders import BANDS, LOADERS, Frames
from make_corpus import FORMATS, make_corpus
from measure_peer import CHECKED_ROWS, read_manifest
from peer_record import write_record

OUR_MODES = ("lazy_local", "python", "lazy_cluster", "bare_loop")
PEER_MULTIPLE = {"wav": 15.0, "flac": 4.5, "mp3": 3.5, "mp3_48k": 3.5}
# The mean absolute difference in log energy. Lossless files differ only by rounding. The others
# are resampled, and resamplers differ near 8 kHz.
TOLERANCE = {"wav": 1e-4, "flac": 1e-4, "mp3": 0.03, "mp3_48k": 0.03, "opus": 0.03}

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


def run_ours(build: Path, modes: tuple[str, ...], *arguments: str | Path) -> list[Figures]:
    record = record_of(build / "pipeline", "bench", "--modes", ",".join(modes), *arguments)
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


def cycled_manifest(corpus: Path, rows: int, manifest: Path) -> Path:
    return write_cycled(manifest, read_manifest(corpus / "manifest.csv"), rows)


def run_peer(peer: str, epochs: int, manifests: list[Path], saved: Path) -> Iterator[Figures]:
    """One process measures every manifest. It waits while the caller has a result."""
    script = Path(__file__).with_name("measure_peer.py")
    command = [sys.executable, str(script), peer, str(epochs), str(saved)]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
    ):
        assert process.stdin and process.stdout
        for manifest in manifests:
            print(f"{manifest.stem}: {peer}", file=sys.stderr)
            print(manifest, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                sys.exit(f"{peer} failed on {manifest.stem}:\n{log.read()[-4000:]}")
            yield json.loads(line)


def measure_formats(options: argparse.Namespace, corpus: Path) -> dict[str, dict[str, Result]]:
    modes = tuple(mode for mode in OUR_MODES if mode == "lazy_local" or mode in options.modes)
    commands_modes = tuple(mode for mode in modes if mode != "python")
    results = {name: {mode: Result([]) for mode in modes} for name in options.formats}
    with tempfile.TemporaryDirectory() as folder:
        scratch, saved = Path(folder), Path(folder) / "peer.npz"
        manifests = [
            cycled_manifest(corpus / name, options.rows, scratch / f"{name}.csv")
            for name in results
        ]
        ours = {manifest: our_features(options.build, manifest, scratch) for manifest in manifests}
        for peer in options.peers if manifests else []:
            peer_runs = run_peer(peer, options.epochs, manifests, saved)
            for peer_run, manifest in zip(peer_runs, manifests, strict=True):
                of_format = results[manifest.stem]
                of_format[peer] = Result([peer_run], worst_difference(ours[manifest], saved))
                # We run after every peer, so that a machine whose speed drifts favours nobody.
                job = ["--features", "lhotse", "--shuffle", "--epochs", "1"]
                runs = run_ours(options.build, commands_modes, manifest, *job)
                if "python" in modes:
                    script = Path(__file__).with_name("measure_python.py")
                    runs.append(json.loads(output_of(sys.executable, script, manifest)))
                for run in runs:
                    of_format[run["mode"]].runs.append(run)
                rates = peer_run["samples_per_s"], of_format["lazy_local"].runs[-1]["samples_per_s"]
                print("  {:,.0f} samples/s; lazy_local {:,.0f}".format(*rates), file=sys.stderr)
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


def share(results: dict[str, Result], mode: str, of_mode: str) -> float:
    """Runs are paired, since each pair saw the machine in the same mood."""
    pairs = zip(results[mode].runs, results[of_mode].runs, strict=True)
    return float(statistics.median(a["samples_per_s"] / b["samples_per_s"] for a, b in pairs))


def ratios(name: str, results: dict[str, Result]) -> list[tuple[str, float, float | None]]:
    """Each ratio's label, value and target."""
    best = max(results.keys() - OUR_MODES, key=lambda peer: results[peer].rate)
    multiple = results["lazy_local"].rate / results[best].rate
    found = [(f"{name}: lazy_local / best peer ({best})", multiple, PEER_MULTIPLE.get(name))]
    for mode, ceiling in (("lazy_local", "bare_loop"), ("python", "lazy_local")):
        if results.keys() >= {mode, ceiling}:
            found.append((f"{name}: {mode} / {ceiling}", share(results, mode, ceiling), 0.9))
    if name == "flac" and results.keys() >= {"lazy_cluster", "ray"}:
        multiple = results["lazy_cluster"].rate / results["ray"].rate
        found.append(("flac: lazy_cluster / ray", multiple, 2.5))
    return found


def measure_default_workload(build: Path) -> dict[str, Result]:
    modes = ("lazy_local", "bare_loop")
    rounds = [run_ours(build, modes) for _ in range(15)]
    return {mode: Result([runs[index] for runs in rounds]) for index, mode in enumerate(modes)}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--peers", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--clips", type=int, default=400, help="distinct clips in the corpus")
    parser.add_argument("--rows", type=int, default=800, help="rows in an epoch")
    parser.add_argument("--epochs", type=int, default=3, help="a peer's timed epochs")
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=OUR_MODES,
        default=OUR_MODES,
        help="ours to run; lazy_local always does, and the default workload needs bare_loop",
    )
    parser.add_argument("--record", type=Path, help="write the figures for `pipeline report`")
    options = parser.parse_args()

    corpus = options.cache.resolve() / f"corpus-{options.clips}"
    make_corpus(corpus, options.clips, options.formats)
    all_ratios, disagreeing = [], []
    measured = measure_formats(options, corpus)
    if options.record:
        runs = {name: {k: v.runs for k, v in each.items()} for name, each in measured.items()}
        workload = {key: vars(options)[key] for key in ("clips", "rows", "epochs")}
        write_record(options.record, options.build / "pipeline", workload, runs)
    for name, results in measured.items():
        print_table(name, results)
        all_ratios += ratios(name, results)
        for peer in options.peers:
            if not (results[peer].difference or 0.0) <= TOLERANCE[name]:
                disagreeing.append(f"{peer} on {name}")
    if "bare_loop" in options.modes:
        default = measure_default_workload(options.build)
        print_table("default workload", default)
        of_ceiling = share(default, "lazy_local", "bare_loop")
        all_ratios.append(("default: lazy_local / bare_loop", of_ceiling, 0.7))

    print("\n| ratio | measured | target | |\n|---|--:|--:|---|")
    for label, value, target in all_ratios:
        verdict = f"{target:g} | {'met' if value >= target else 'missed'}" if target else "|"
        print(f"| {label} | {value:.3f} | {verdict} |")
    if disagreeing:
        sys.exit(f"features disagree with ours: {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
