"""Measures `pipeline tune` against a full sweep, and its predictions against real runs.

The sweep runs `pipeline run` once in every placement that tune could have chosen, on the job's
first rows. Tune then gets under a quarter of that time. Last, the whole job is run with tune's pick
and, if that differs, with the sweep's best.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common import Record, parser_for, write_manifest

CLIPS = 96
RATE = 16000
# Of the sweep's time, as tune's budget. It may go a little over that.
SHARE = 0.22


@dataclass(frozen=True)
class Workload:
    flags: str
    rows: int
    sweep_rows: int
    # The sweep ends early rather than take the script past this.
    limit_s: float = float("inf")


WORKLOADS = {
    "mp3": Workload("--features=lhotse", rows=10000, sweep_rows=4000),
    "whisper": Workload(
        "--model=openai/whisper-tiny --language=en --device=cpu",
        rows=96,
        sweep_rows=32,
    ),
    # Where its features are computed is pinned, which halves the sweep.
    "gpu": Workload(
        "--model=whisper --weights=random --language=en --features-on=cpu",
        rows=8192,
        sweep_rows=2048,
        limit_s=160,
    ),
}


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def spoken_clips(cache: Path, kind: str) -> list[Path]:
    from make_corpus import make_corpus

    make_corpus(cache / f"corpus-{CLIPS}", CLIPS, [kind])
    return sorted((cache / f"corpus-{CLIPS}" / kind).glob("clip_*"))


def noise_clips(folder: Path) -> list[Path]:
    """From 2 to 15 s. What a model with random weights hears makes no difference to its time."""
    random, paths = np.random.default_rng(0), [folder / f"{n}.wav" for n in range(CLIPS)]
    for path in paths:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            length = int(random.uniform(2, 15) * RATE)
            file.writeframes(random.integers(-9000, 9000, length).astype("<i2").tobytes())
    return paths


@dataclass
class Bench:
    program: Path
    scratch: Path
    clips: list[Path]
    flags: list[str]

    def call(
        self, command: str, rows: int, flags: Sequence[str], prefix: Sequence[str] = ()
    ) -> tuple[Record, float]:
        """The command's record on so many rows, and the whole process's seconds."""
        manifest, output = self.scratch / f"{rows}.csv", self.scratch / "out"
        records = ((str(row), str(self.clips[row % len(self.clips)])) for row in range(rows))
        write_manifest(manifest, ("id", "path"), records)
        shutil.rmtree(output, ignore_errors=True)
        words = [*prefix, self.program, command, manifest, "-o", output, "--json"]
        start = time.perf_counter()
        done = subprocess.run([*map(str, words), *self.flags, *flags], capture_output=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{command} {' '.join(flags)} failed:\n{done.stderr.decode()}")
        record: Record = json.loads(done.stdout)
        assert not record.get("errors"), record["failures"]
        return record, seconds

    def run(self, rows: int, flags: Sequence[str]) -> tuple[Record, float]:
        return self.call("run", rows, flags)


def error(predicted: float, real: float) -> str:
    return f"{predicted / real - 1:+.0%}"


def sweep(
    bench: Bench, workload: Workload, placements: list[list[str]], deadline: float
) -> tuple[dict[str, float], float]:
    """What each placement's run comes to for the whole job, and the seconds that all took."""
    times: dict[str, float] = {}
    total = 0.0
    print("\n| Swept | Its run, s | Set-up, s | Rows/s after that |\n|---|--:|--:|--:|")
    for flags in placements:
        if times:
            one_more = total / len(times)
            afterwards = SHARE * (total + one_more) + 2 * min(times.values())
            if time.monotonic() + one_more + afterwards > deadline:
                break
        summary, seconds = bench.run(workload.sweep_rows, flags)
        # A run's progress starts once its models have loaded.
        working = summary["run"]["wall_s"] - summary["run"]["progress"][0][0]
        rate, name = workload.sweep_rows / working, " ".join(flags)
        times[name] = seconds - working + workload.rows / rate
        total += seconds
        show(name, f"{seconds:.1f}", f"{seconds - working:.1f}", f"{rate:,.1f}")
    return times, total


def against_a_sweep(bench: Bench, workload: Workload, deadline: float) -> None:
    # With no budget it only lists the placements. It also pays for any download or cold disk.
    listing, listing_s = bench.call("tune", workload.rows, ["--budget=1ms"])
    placements = [result["flags"] for result in listing["results"]]
    print(f"Listing {len(placements)} placements took {listing_s:.1f} s.", flush=True)
    times, sweep_s = sweep(bench, workload, placements, deadline)
    best = min(times, key=times.__getitem__)
    print(f"\nThe best of {len(times)} swept in {sweep_s:.0f} s is {best}.", flush=True)

    record, tuning_s = bench.call("tune", workload.rows, [f"--budget={SHARE * sweep_s:.1f}s"])
    results, prediction = record["results"], record["prediction"]
    tried = [result for result in results if result["status"] != "skipped"]
    print("\n| Tuned | Trials | Rows/s | Predicted, s |\n|---|--:|--:|--:|")
    for result in tried:
        figures = (f"{result[key] or 0:,.1f}" for key in ("samples_per_s", "predicted_s"))
        show(" ".join(result["flags"]), len(result["trials"]), *figures)
    pick = results[record["winner"]]["flags"]
    print(f"\nTuning took {tuning_s:.1f} s, and picked {' '.join(pick)}.")
    print(*record["notes"], f"Feeding: {record['feeding']}", sep="\n", flush=True)
    summary, pick_s = bench.run(workload.rows, pick)
    print(f"The job took {pick_s:.1f} s; {prediction['wall_s']:.1f} s was predicted.", flush=True)
    # The best of many noisy runs is flattered, so it is run again, as the pick was.
    best_s = pick_s if best.split() == pick else bench.run(workload.rows, best.split())[1]
    print("\n| Figure | Measured | Against | Result | Target |\n|---|--:|--:|--:|--:|")
    seconds = "{:.1f} s".format
    show("The pick; the best", seconds(pick_s), seconds(best_s), error(pick_s, best_s), "+10%")
    share = f"{tuning_s / sweep_s:.2f}"
    show("Tuning; the sweep", seconds(tuning_s), seconds(sweep_s), share, "0.25")
    show("Placements run", len(tried), len(times), f"of {len(placements)}", "")
    wall_s, size, real = prediction["wall_s"], prediction["output_bytes"], summary["bytes"]
    show("Predicted time; real", seconds(wall_s), seconds(pick_s), error(wall_s, pick_s), "±20%")
    show("Predicted bytes; real", f"{size:,}", f"{real:,}", error(size, real), "")


@contextlib.contextmanager
def pinned_worker(program: Path, core: int) -> Iterator[str]:
    command = ["taskset", "-c", str(core), str(program), "worker", "--listen=127.0.0.1:0"]
    with subprocess.Popen([*command, "--threads=1"], stdout=subprocess.PIPE, text=True) as worker:
        try:
            assert worker.stdout
            yield worker.stdout.readline().split()[-1]
        finally:
            worker.kill()


def against_workers(bench: Bench, workload: Workload) -> None:
    """A core stands for a machine. Tune sees only one, and each real worker has its own."""
    cores, rows = sorted(os.sched_getaffinity(0))[:2], workload.sweep_rows
    flags = ["--budget=8s", "--batch-size=32"]
    record, _ = bench.call("tune", rows, flags, prefix=["taskset", "-c", str(cores[0])])
    projected = {row["workers"]: row["wall_s"] for row in record["projection"]["rows"]}
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(pinned_worker(bench.program, core)) for core in cores]
        for count in range(1, len(urls) + 1):
            _, real = bench.run(rows, ["--batch-size=32", f"--cluster={','.join(urls[:count])}"])
            times = f"{projected[count]:.1f} s", f"{real:.1f} s", error(projected[count], real)
            show(f"Projected for {count} of one core; real", *times, "")


def main() -> None:
    start = time.monotonic()
    parser = parser_for(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="mp3")
    parser.add_argument("--device", default="cuda", help="for the gpu workload")
    parser.add_argument("--flags", help="the job's, in place of the workload's own")
    parser.add_argument("--rows", type=int, help="in the whole job")
    parser.add_argument("--sweep-rows", type=int, help="in each run of the sweep")
    parser.add_argument("--limit-s", type=float, help="the sweep is cut short to end within this")
    options = parser.parse_args()
    given = {key: value for key, value in vars(options).items() if value is not None}
    own = WORKLOADS[options.workload]
    workload = replace(own, **{key: given[key] for key in vars(own) if key in given})

    options.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        scratch, flags = Path(folder).resolve(), workload.flags.split()
        if options.workload == "gpu":
            clips = noise_clips(scratch)
            flags.append(f"--device={options.device}")
        else:
            kind = "mp3" if options.workload == "mp3" else "flac"
            clips = spoken_clips(options.cache.resolve(), kind)
        bench = Bench(options.build.resolve() / "pipeline", scratch, clips, flags)
        against_a_sweep(bench, workload, start + workload.limit_s)
        if options.workload == "mp3":
            against_workers(bench, workload)
    print(f"\nIn all, {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
