"""examples/label_rows.py in Daft: INPUT OUTPUT IN_PROCESSES."""

import sys

import daft


@daft.func(use_process=bool(int(sys.argv[3])))
def label(item: str, quantity: int) -> str:
    return f"{item}:{quantity % 7}"


orders = daft.read_parquet(sys.argv[1])
orders.with_column("label", label(orders["item"], orders["quantity"])).write_parquet(sys.argv[2])
