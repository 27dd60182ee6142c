"""Adds a column to a table, with a Python function of a batch.

python examples/label_batches.py 'orders/*.parquet' labelled
"""

import sys
from typing import Any

import pipeline


def label(batch: Any) -> dict[str, list[str]]:
    pairs = zip(batch["item"].to_pylist(), batch["quantity"].to_pylist(), strict=True)
    return {"label": [f"{item}:{quantity % 7}" for item, quantity in pairs]}


# One process keeps up with the engine, and a second would only cost its start.
pipeline.read(sys.argv[1]).map_batches(label, batch_size=8192, replicas=1).write(sys.argv[2])
