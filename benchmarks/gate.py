"""Tries `pipeline compare --fail-below 0.95` on real runs of one build.

Each round runs one benchmark on three sides, in turns: `old`, the `same` again, and a `slow` one,
whose clips are longer, so that it has more to decode. `old` is then compared with the other two.
Exits with 1 if over 1 in 20 rounds flag `same`, or over 1 in 20 let `slow` pass.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import wave
from collections import Counter
from pathlib import Path

from common import Record, parser_for, record_of

SIDES = ("old", "same", "slow")
FAIL_BELOW = 0.95
SLOW_RATIO = 0.85
# Resampling makes the work follow a clip's length, and not the cost of opening its file.
SAMPLE_RATE = 44_100
CLIP_SECONDS = 20.0
FLAGS = ("--modes=lazy_local", "--threads=1", "--batch-size=2", "--epochs=1", "--trials=3")

Runs = dict[str, list[Record]]


def write_clips(folder: Path, count: int, seconds: float) -> Path:
    folder.mkdir()
    for index in range(count):
        with wave.open(str(folder / f"{index}.wav"), "wb") as clip:
            clip.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            clip.writeframes(random.Random(index).randbytes(2 * round(seconds * SAMPLE_RATE)))
    return folder


def run_round(program: Path, inputs: dict[str, Path], runs: int, order: random.Random) -> Runs:
    records: Runs = {side: [] for side in SIDES}
    for _ in range(runs):
        for side in order.sample(SIDES, len(SIDES)):
            records[side].append(record_of(program, "bench", inputs[side], *FLAGS))
    return records


def compare(program: Path, scratch: Path, old: list[Record], new: list[Record]) -> Record:
    paths = [scratch / "old.json", scratch / "new.json"]
    for path, records in zip(paths, (old, new), strict=True):
        path.write_text(json.dumps(records))
    gate = ["--fail-below", str(FAIL_BELOW), "--json"]
    done = subprocess.run([program, "compare", *paths, *gate], capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    comparison: Record = json.loads(done.stdout)
    assert comparison["passed"] == (done.returncode == 0), done.stderr
    return comparison


def table_row(label: str, comparisons: list[Record]) -> str:
    results = [result for comparison in comparisons for result in comparison["results"]]
    counts = Counter[str]()
    for comparison in comparisons:
        counts["failed"] += not comparison["passed"]
        counts["changed"] += any(it["verdict"] != "within_noise" for it in comparison["results"])
    cells = [
        label,
        f"{counts['failed']} of {len(comparisons)}",
        f"{counts['changed']} of {len(comparisons)}",
        f"{statistics.geometric_mean(it['ratio'] for it in results):.3f}",
        f"±{statistics.median(it['high'] / it['ratio'] - 1 for it in results):.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__, needs_cache=False)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--runs", type=int, default=30, help="of each side in a round")
    parser.add_argument("--clips", type=int, default=8)
    options = parser.parse_args()

    program, order = options.build.resolve() / "pipeline", random.Random(0)
    counts = sorted({1, min(5, options.runs), options.runs}, reverse=True)
    found: dict[tuple[int, str], list[Record]] = {(n, s): [] for n in counts for s in SIDES[1:]}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        usual = write_clips(scratch / "usual", options.clips, CLIP_SECONDS)
        longer = write_clips(scratch / "longer", options.clips, CLIP_SECONDS / SLOW_RATIO)
        inputs = {"old": usual, "same": usual, "slow": longer}
        for number in range(1, options.rounds + 1):
            print(f"round {number} of {options.rounds}", file=sys.stderr)
            runs = run_round(program, inputs, options.runs, order)
            for (count, side), comparisons in found.items():
                old, new = runs["old"][:count], runs[side][:count]
                comparisons.append(compare(program, scratch, old, new))

    print("| old against | Gate failed | A row called changed | Mean ratio | Median interval |")
    print("|---|--:|--:|--:|--:|")
    for (count, side), comparisons in found.items():
        print(table_row(f"{side}, {count} a side", comparisons))
    false_alarms = sum(not comparison["passed"] for comparison in found[options.runs, "same"])
    misses = sum(comparison["passed"] for comparison in found[options.runs, "slow"])
    if max(false_alarms, misses) > options.rounds // 20:
        sys.exit(f"the gate gave {false_alarms} false alarms, and missed {misses} slowdowns")


if __name__ == "__main__":
    main()
