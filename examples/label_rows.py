"""Adds a column to a table, with a plain Python function.

python examples/label_rows.py 'orders/*.parquet' labelled
"""

import sys
from typing import Any

import pipeline


def label(row: dict[str, Any]) -> dict[str, str]:
    return {"label": f"{row['item']}:{row['quantity'] % 7}"}


pipeline.read(sys.argv[1]).map(label).write(sys.argv[2])
