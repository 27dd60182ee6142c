"""Whole jobs in pipeline and in Daft, on the same cores. docs/performance.md describes them.

    transcribe   whisper-tiny on FLAC bytes in Parquet
    embed        documents cut into chunks, and embedded by all-MiniLM-L6-v2
    label        a trivial Python function over a million small rows, a batch at a time
    label_rows   the same, with a function of one row

Daft's first trial is run with each of a few settings, and the fastest is kept for the rest.
"""

import json
import os
import re
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from common import Record, parser_for

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"
# No engine may contact any host while it is timed.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "SCARF_NO_ANALYTICS": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
# Reading memory takes a core from the job, so the pause after a reading is so many times as long.
PAUSE_FACTOR = 30
LEAST_PAUSE_S = 0.02
# So many of Daft's settings are tried without --search.
USUAL_SETTINGS = 2


@dataclass(frozen=True)
class Job:
    rows: int
    example: str
    model: str | None
    # Each is a script and its settings. The likeliest to be the fastest come first.
    dafts: list[str]


def forms(script: str, *settings: str) -> list[str]:
    return [f"{script} {words}" for words in settings]


JOBS = {
    "transcribe": Job(
        rows=48,
        example="transcribe_parquet.py",
        model="openai/whisper-tiny",
        dafts=forms(
            "daft_transcribe.py", "8 1 0", "8 1 2", "4 1 0", "12 1 0", "24 1 0", "12 1 2", "16 2 1"
        ),
    ),
    "embed": Job(
        rows=96,
        example="embed_documents.py",
        model="sentence-transformers/all-MiniLM-L6-v2",
        dafts=forms("daft_embed.py", "16 1 0", "16 1 2", "8 1 0", "64 1 0", "16 2 1", "64 2 1"),
    ),
    "label": Job(
        rows=1_000_000,
        example="label_batches.py",
        model=None,
        dafts=forms("daft_label_batches.py", "16384 0", "131072 0", "1024 0", "16384 1"),
    ),
    "label_rows": Job(
        rows=1_000_000,
        example="label_rows.py",
        model=None,
        dafts=forms("daft_label.py", "0", "1"),
    ),
}


class JobError(Exception):
    """A job ended with a status other than 0."""


@dataclass(frozen=True)
class Trial:
    wall_s: float
    peak_pss_bytes: int


def call_table_jobs(function: str, *arguments: object) -> object:
    import table_jobs

    return getattr(table_jobs, function)(*arguments)


def apart(function: str, *arguments: object) -> object:
    """Calls a function of table_jobs.py in a process of its own.

    A library that this process had loaded would take a share of its pages off a job's PSS.
    """
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(call_table_jobs, function, *arguments).result()


def input_of(name: str, rows: int, cache: Path) -> str:
    """Makes the job's input unless it is there, and returns the pattern of its files."""
    folder = cache / f"table-{name}-{rows}"
    if not folder.exists():
        apart("write_input", name, rows, folder)
    return f"{folder}/*.parquet"


def pss_of(pid: int) -> int:
    """Of a process and all its descendants, in bytes. A page that several share counts once.

    psutil finds children by reading every process, which is too slow for a job of one second.
    """
    total = 0
    # Any of these files may be gone by the time that it is read.
    with suppress(OSError):
        found = re.search(r"^Pss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        total += 1024 * int(found[1]) if found else 0
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children = Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
                total += sum(pss_of(int(child)) for child in children)
    return total


def measure(script: Path, source: str, output: Path, *settings: str) -> Trial:
    """From the start of a new Python to its end."""
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, str(script), source, str(output), *settings]
    with tempfile.TemporaryFile("w+") as said:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=said, stderr=said, env=os.environ | OFFLINE)
        peak = 0
        ended = os.pidfd_open(process.pid)
        while True:
            reading = time.thread_time()
            peak = max(peak, pss_of(process.pid))
            pause_s = max(LEAST_PAUSE_S, PAUSE_FACTOR * (time.thread_time() - reading))
            if select.select([ended], [], [], pause_s)[0]:
                break
        wall_s = time.perf_counter() - start
        os.close(ended)
        if process.wait():
            said.seek(0)
            raise JobError(f"{' '.join(command)} failed:\n{said.read()[-4000:]}")
    return Trial(wall_s, peak)


def compare(name: str, rows: int, trials: int, searches: bool, cache: Path) -> Record:
    job, source = JOBS[name], input_of(name, rows, cache)
    if job.model:
        apart("download", job.model)
    with tempfile.TemporaryDirectory(dir=cache) as folder:

        def output_of(daft: str | None) -> Path:
            return Path(folder, (daft or "pipeline").replace(" ", "-"))

        def run(daft: str | None, source: str) -> Trial:
            """Runs one of the job's forms in Daft, or with None, ours."""
            script, *settings = daft.split() if daft else [job.example]
            path = (HERE if daft else EXAMPLES) / script
            trial = measure(path, source, output_of(daft), *settings)
            figures = f"{trial.wall_s:.2f} s, {trial.peak_pss_bytes / 1e6:,.0f} MB"
            print(f"{name}: {daft or 'pipeline'}: {figures}", file=sys.stderr)
            return trial

        tried = {}
        for daft in job.dafts[: None if searches else USUAL_SETTINGS]:
            try:
                tried[daft] = run(daft, source)
            except JobError as error:
                # Some settings make Daft abort now and then, as it exits.
                print(f"{error}\nThese settings are left out.", file=sys.stderr)
        if not tried:
            raise JobError("Daft failed with every setting")
        best = min(tried, key=lambda daft: tried[daft].wall_s)
        runs = {"pipeline": [run(None, source)], "daft": [tried[best]]}
        for _ in range(trials - 1):
            runs["daft"].append(run(best, source))
            runs["pipeline"].append(run(None, source))
        agreement = apart("compare", name, output_of(None), output_of(best))
        one_row = input_of(name, 1, cache)
        start_s = {"pipeline": run(None, one_row).wall_s, "daft": run(best, one_row).wall_s}
    return {
        "job": name,
        "rows": rows,
        "agreement": agreement,
        "daft_settings": best,
        "daft_tried": {daft: asdict(trial) for daft, trial in tried.items()},
        "one_row_s": start_s,
        "trials": {engine: [asdict(trial) for trial in own] for engine, own in runs.items()},
    }


def print_table(results: list[Record]) -> None:
    print("| Job | Engine | Time | Range | With one row | Peak PSS | Speed |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for result in results:
        walls = {name: [trial["wall_s"] for trial in own] for name, own in result["trials"].items()}
        for engine, seconds in walls.items():
            median_s = statistics.median(seconds)
            peak = statistics.median(trial["peak_pss_bytes"] for trial in result["trials"][engine])
            cells = [
                f"{result['job']}, {result['rows']:,} rows",
                engine,
                f"{median_s:.2f} s",
                f"{min(seconds):.2f} to {max(seconds):.2f}",
                f"{result['one_row_s'][engine]:.2f} s",
                f"{peak / 1e6:,.0f} MB",
                f"{statistics.median(walls['daft']) / median_s:.2f}×",
            ]
            print(f"| {' | '.join(cells)} |")
    print()
    for result in results:
        print(f"{result['job']}: {result['agreement']}. Daft ran as {result['daft_settings']}.")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each job's rows")
    parser.add_argument("--search", action="store_true", help="try all of Daft's settings")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every trial there")
    arguments = parser.parse_args()
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        sys.exit("this kernel does not list a process's children, so memory can't be measured")
    # Daft's settings are for two cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    arguments.cache.mkdir(parents=True, exist_ok=True)
    results = []
    for name in arguments.jobs:
        rows = max(1, round(arguments.scale * JOBS[name].rows))
        results.append(compare(name, rows, arguments.trials, arguments.search, arguments.cache))
    versions = {name: metadata.version(name) for name in ("daft", "torch", "transformers")}
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
    print_table(results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"versions": versions, "results": results}) + "\n")


if __name__ == "__main__":
    main()
