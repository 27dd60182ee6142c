"""examples/label_batches.py in Daft: INPUT OUTPUT BATCH IN_PROCESSES."""

import sys

import daft

BATCH, IN_PROCESSES = map(int, sys.argv[3:])


@daft.func.batch(return_dtype=str, batch_size=BATCH, use_process=bool(IN_PROCESSES))
def label(items: daft.Series, quantities: daft.Series) -> list[str]:
    pairs = zip(items.to_pylist(), quantities.to_pylist(), strict=True)
    return [f"{item}:{quantity % 7}" for item, quantity in pairs]


orders = daft.read_parquet(sys.argv[1])
orders.with_column("label", label(orders["item"], orders["quantity"])).write_parquet(sys.argv[2])
