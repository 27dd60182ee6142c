"""Time the Python loader on the peers' job, and print one line of JSON: measure_python.py MANIFEST

As in `pipeline bench --lazy`, the first epoch warms up, and the consumer reads every value.
"""

import os

# BLAS reads this as it is imported. Its idle threads would spin on the decoders' cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import json
import resource
import statistics
import sys
import time
from typing import Any

import pipeline

from process_age import process_age

MIN_EPOCHS, MIN_SECONDS = 3, 1.5


def read_every_value(batch: dict[str, Any]) -> int:
    for row, length in zip(batch["features"], batch["lengths"], strict=True):
        values = row[:length].ravel()
        if not values @ values > 0:
            sys.exit("a row has no features")
    return len(batch["ids"])


def main() -> None:
    loader = pipeline.Loader(sys.argv[1], "lhotse", shuffle=True)
    arrivals = [process_age() for _ in loader]
    walls: list[float] = []
    while len(walls) < MIN_EPOCHS or sum(walls) < MIN_SECONDS:
        start = time.perf_counter()
        rows = sum(read_every_value(batch) for batch in loader)
        walls.append(time.perf_counter() - start)
        assert rows == loader.rows
    figures = {
        "mode": "python",
        "samples_per_s": loader.rows / statistics.median(walls),
        "first_batch_s": arrivals[0],
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
