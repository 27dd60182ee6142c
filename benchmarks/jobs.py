"""Measures `pipeline run` against its targets. docs/performance.md describes each part."""

import contextlib
import csv
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import seaweed
from common import parser_for, record_of, write_cycled
from kills import survive_kills
from make_corpus import make_corpus

ROUNDS = 5
JOB_ROWS = 4000
FEATURES = ("--features", "lhotse")
LONG_ROW = '{"id": "u%d", "audio_filepath": "tiny%d.wav", "duration": 0.05, "text": "row %d"}\n'


@dataclass
class Bench:
    program: Path
    corpus: Path
    scratch: Path
    peers: list[str]

    def manifest(self, kind: str, rows: int, base: str | None = None) -> Path:
        """So many rows, cycling through the corpus, or through its copy at `base`."""
        with (self.corpus / kind / "manifest.csv").open(newline="") as file:
            clips = [
                (f"{base or self.corpus / kind}/{row['path']}", row["text"])
                for row in csv.DictReader(file)
            ]
        path = self.scratch / f"{kind}-{rows}-{'remote' if base else 'local'}.csv"
        return write_cycled(path, clips, rows)

    def lazy_rate(self, manifest: Path, env: dict[str, str] | None = None) -> float:
        flags = ["--modes=lazy_local", "--epochs=1", "--trials=1", *FEATURES]
        [result] = record_of(self.program, "bench", manifest, *flags, env=env)["results"]
        assert result["errors"] == 0, result["failures"]
        return float(result["samples_per_s"])

    def empty_output(self) -> Path:
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        os.sync()
        return self.scratch / "out"

    def job(self, manifest: Path, *flags: str) -> dict[str, Any]:
        """The summary, with the whole process's `seconds`, `rate` and `peak_bytes`."""
        command: list[str | Path] = [
            self.program,
            "run",
            manifest,
            "-o",
            self.empty_output(),
            "--json",
            *flags,
        ]
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None:
                found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{job.pid}/status").read_text())
                peak = 1024 * int(found[1]) if found else peak
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            assert job.returncode == 0, f"{command} failed"
            summary: dict[str, Any] = json.loads(job.communicate()[0])
        assert summary["errors"] == 0, summary["failures"]
        return summary | {"seconds": seconds, "rate": summary["rows"] / seconds, "peak_bytes": peak}

    def disk_rate(self, size: int) -> float:
        """Bytes a second, written plainly and synced."""
        self.empty_output().mkdir()
        block, start = os.urandom(1 << 20), time.perf_counter()
        with (self.scratch / "out/plain").open("wb") as file:
            for _ in range(size >> 20):
                file.write(block)
            os.fsync(file.fileno())
        return size / (time.perf_counter() - start)


def report(label: str, values: list[float], spec: str = ",.0f", target: str = "") -> None:
    spread = f"{min(values):{spec}} to {max(values):{spec}}" if len(values) > 1 else ""
    print(f"| {label} | {statistics.median(values):{spec}} | {spread} | {target} |", flush=True)


def compare(names: tuple[str, str], pairs: list[tuple[float, float]], target: str = "") -> None:
    """Each pair ran back to back, and so saw the machine in the same mood."""
    for name, rates in zip(names, zip(*pairs, strict=True), strict=True):
        report(f"{name}, rows/s", list(rates))
    report(f"{names[1]} / {names[0]}", [second / first for first, second in pairs], ".2f", target)


def writing(bench: Bench) -> None:
    for kind, target in (("wav", ""), ("flac", "0.60")):
        manifest = bench.manifest(kind, JOB_ROWS)
        rounds = [
            (bench.lazy_rate(manifest), bench.job(manifest, *FEATURES)) for _ in range(ROUNDS)
        ]
        pairs = [(lazy, job["rate"]) for lazy, job in rounds]
        compare((f"{kind} lazy_local", f"{kind} run"), pairs, target)
    size = rounds[0][1]["bytes"]
    report("the disk's limit, rows/s", [bench.disk_rate(size) / size * JOB_ROWS for _ in range(3)])
    for peer in bench.peers:
        script = Path(__file__).with_name("write_peer.py")
        command: list[str | Path] = [sys.executable, script, peer, manifest, bench.empty_output()]
        seconds = float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])
        compare(
            (f"flac {peer}", "flac run"),
            [(JOB_ROWS / seconds, bench.job(manifest, *FEATURES)["rate"])],
        )


def from_s3(bench: Bench) -> None:
    if not shutil.which("weed"):
        print("| S3 was not measured: it needs SeaweedFS's `weed` on the PATH | | | |")
        return
    local, remote = (
        bench.manifest("flac", 2400),
        bench.manifest("flac", 2400, f"s3://{seaweed.BUCKET}"),
    )
    (bench.scratch / "server").mkdir()
    with seaweed.serving(
        sorted(bench.corpus.glob("flac/*.flac")), bench.scratch / "server", 0.03
    ) as env:
        pairs = [(bench.lazy_rate(local), bench.lazy_rate(remote, env)) for _ in range(ROUNDS)]
    compare(("flac from disk", "flac from S3"), pairs, "0.50")


def scaling(bench: Bench) -> None:
    """Unpinned, a lone worker reads and writes on a second core, which two workers don't have."""
    manifest, urls = bench.manifest("flac", JOB_ROWS), []
    with contextlib.ExitStack() as stack:
        for core in sorted(os.sched_getaffinity(0))[:2]:
            command = [
                "taskset",
                "-c",
                str(core),
                str(bench.program),
                "worker",
                "--listen=127.0.0.1:0",
                "--threads=1",
            ]
            worker = stack.enter_context(seaweed.running(command, stdout=subprocess.PIPE))
            assert worker.stdout
            urls.append(worker.stdout.readline().split()[-1])

        def rate(*urls: str) -> float:
            return float(bench.job(manifest, *FEATURES, f"--cluster={','.join(urls)}")["rate"])

        compare(
            ("one pinned worker", "two pinned workers"),
            [(rate(urls[0]), rate(*urls)) for _ in range(ROUNDS)],
            "1.70",
        )
    pairs = [
        tuple(
            bench.job(manifest, *FEATURES, f"--workers={n}", f"--threads={n}")["rate"]
            for n in (1, 2)
        )
        for _ in range(ROUNDS)
    ]
    compare(("--workers 1", "--workers 2"), pairs, "1.70")


def long_manifests(bench: Bench) -> None:
    """The clips are tiny, so that it is the rows that cost."""
    noise = np.random.default_rng(0).integers(-9000, 9000, (1000, 800)).astype(np.int16)
    for index, samples in enumerate(noise):
        soundfile.write(bench.scratch / f"tiny{index}.wav", samples, 16000)
    manifest, seconds = bench.scratch / "long.jsonl", {}
    for rows, rounds in ((100_000, 3), (1_000_000, 3), (10_000_000, 1)):
        with manifest.open("w") as file:
            file.writelines(LONG_ROW % (row, row % 1000, row) for row in range(rows))
        jobs = [bench.job(manifest, "--feature-dim=8") for _ in range(rounds)]
        assert all(job["rows"] == rows for job in jobs)
        seconds[rows] = statistics.median(job["seconds"] for job in jobs)
        report(f"{rows:,} rows, s", [job["seconds"] for job in jobs], ".1f")
    report("a million rows' time / 100,000's", [seconds[1_000_000] / seconds[100_000]], ".1f", "10")
    # What the job's own clock misses is counted too: starting and ending the process.
    [job] = jobs
    first = job["run"]["first_batch_s"] + job["seconds"] - job["run"]["wall_s"]
    report("10 million rows: first batch, s", [first], ".2f", "2")
    report("10 million rows: peak memory, MB", [job["peak_bytes"] / 1e6], ".0f", "500")


def killing(bench: Bench) -> None:
    command: list[str | Path] = [
        bench.program,
        "run",
        bench.manifest("flac", 800),
        "--shard-rows=25",
    ]
    (bench.scratch / "kills").mkdir()
    jobs = survive_kills(command, bench.scratch / "kills", kills=100, seed=0)
    print(f"| 100 kills over {jobs} jobs | each equal to an unbroken run | | |")


PARTS: dict[str, Callable[[Bench], None]] = {
    "write": writing,
    "s3": from_s3,
    "workers": scaling,
    "long": long_manifests,
    "kills": killing,
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", nargs="*", default=["daft", "hf", "ray"])
    options = parser.parse_args()

    corpus = options.cache.resolve() / "corpus-400"
    make_corpus(corpus, 400)
    print("| Figure | Median | Range | Target |\n|---|--:|--:|--:|")
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=corpus.parent) as scratch:
            PARTS[part](
                Bench(options.build.resolve() / "pipeline", corpus, Path(scratch), options.peers)
            )


if __name__ == "__main__":
    main()
