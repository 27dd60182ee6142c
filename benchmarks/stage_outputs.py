"""What an embedding adds to the cost of a row, from a Python stage's result to a job's Parquet.

It runs one job whose stage gives a number for each row, and others in which the same stage also
gives 384 floats. Those are made beforehand, so all of the difference is the engine's.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from common import parser_for, record_of

DIM = 384
FORMS = {"none": "No embedding", "array": "A float32 array", "list": "A list of Python floats"}


class Embed:
    takes = "text"
    batch_size = 64

    def __init__(self, form: str) -> None:
        self.outputs = {"length": int} | ({} if form == "none" else {"embedding": list})
        # Enough different vectors that Parquet can't compress them away.
        vectors = np.random.default_rng(0).standard_normal((256, DIM), np.float32)
        given = vectors.tolist() if form == "list" else vectors
        self.extras = [{} if form == "none" else {"embedding": vector} for vector in given]

    def __call__(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"length": len(row["text"])} | self.extras[row["seed"] % 256] for row in rows]


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = parser_for(__doc__, needs_cache=False)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    env = os.environ | {"PIPELINE_PYTHON": sys.executable}
    walls: dict[str, list[float]] = {form: [] for form in FORMS}
    cpus: dict[str, list[float]] = {form: [] for form in FORMS}
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.txt")
        prompts.write_text("".join(f"sentence {row}\n" for row in range(flags.rows)))
        for repeat in range(flags.repeats):
            for form in FORMS:
                job = [flags.build / "pipeline", "run", prompts, "-o", f"{folder}/{form}{repeat}"]
                model = ["--model", f"python:{__file__}:Embed", "--option", f"form={form}"]
                cpu_before = cpu_seconds()
                start = time.perf_counter()
                summary = record_of(*job, *model, env=env)
                walls[form].append((time.perf_counter() - start) / flags.rows * 1e6)
                cpus[form].append((cpu_seconds() - cpu_before) / flags.rows * 1e6)
                if (summary["rows"], summary["errors"]) != (flags.rows, 0):
                    sys.exit(f"{form}: {summary['errors']} of {summary['rows']} rows failed")

    print(f"Microseconds for each of {flags.rows:,} rows: the median of {flags.repeats} jobs")
    print(f"{'':24}{'Wall':>8}{'Added':>8}{'CPU':>8}{'Added':>8}")
    for form, label in FORMS.items():
        cells = ""
        for times in (walls, cpus):
            median = statistics.median(times[form])
            cells += f"{median:8.1f}{median - statistics.median(times['none']):8.1f}"
        print(f"{label:24}{cells}")


if __name__ == "__main__":
    main()
