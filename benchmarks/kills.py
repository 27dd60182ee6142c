"""Kills a job at random moments, and checks that it still comes out as an unbroken run does."""

import hashlib
import random
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq


def contents(folder: Path) -> dict[str, str]:
    """A digest of every data file. Footers name their job, so Parquet is compared by value."""
    digests = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".parquet":
            table, digest = pq.read_table(path), hashlib.sha256()
            if "features" in table.column_names:
                features = table["features"].combine_chunks()
                digest.update(features.flatten().flatten().to_numpy().tobytes())
                table = table.drop_columns("features")
            digest.update(repr(table.to_pylist()).encode())
            digests[name] = digest.hexdigest()
        elif path.suffix in (".tar", ".wav", ".flac", ".png", ".mp4", ".jsonl", ".srt", ".vtt"):
            digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digests


def survive_kills(command: Sequence[str | Path], scratch: Path, kills: int, seed: int) -> int:
    """Runs `command --output DIR` until it has been killed so often. Returns the jobs finished."""
    start = time.monotonic()
    subprocess.run([*command, "--output", scratch / "unbroken"], check=True, capture_output=True)
    seconds, expected = time.monotonic() - start, contents(scratch / "unbroken")
    assert expected, "the job wrote nothing"
    dice, output, jobs = random.Random(seed), scratch / "killed", 0
    while kills > 0:
        shutil.rmtree(output, ignore_errors=True)
        committed: dict[Path, int] = {}
        while True:
            job = subprocess.Popen(
                [*command, "--output", output], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            )
            try:
                _, errors = job.communicate(timeout=dice.uniform(0, seconds / 2) if kills else 600)
                assert job.returncode == 0, errors.decode()
            except subprocess.TimeoutExpired:
                assert kills > 0, "the job hung"
                job.kill()
                job.communicate()
                kills -= job.returncode != 0
            for shard in output.rglob("*.parquet"):
                pq.read_metadata(shard)
                written = shard.stat().st_mtime_ns
                assert committed.setdefault(shard, written) == written, f"{shard} was redone"
            if job.returncode == 0:
                break
        assert contents(output) == expected, "the result differs from an unbroken run's"
        assert not list(output.glob("__job/staging-*/*")), "temporary files were left"
        jobs += 1
    return jobs
