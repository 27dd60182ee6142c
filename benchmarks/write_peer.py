"""Time one peer writing lhotse's fbank to disk: write_peer.py PEER MANIFEST FOLDER

Prints the seconds that the job took, after a warm-up that pays for imports and start-up.
No peer syncs what it writes, or can resume.
"""

# isort: off
from measure_peer import read_manifest  # First, for the environment that it sets.
# isort: on

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loaders import BATCH_SIZE, CORES, Row, featurize, featurize_to_arrow, start_ray


def as_table(rows: list[Row]) -> Any:
    import pyarrow

    return pyarrow.Table.from_pylist([{"path": path, "text": text} for path, text in rows])


def add_features(table: Any) -> Any:
    return table.append_column("features", featurize_to_arrow(table["path"]))


def with_daft(rows: list[Row], folder: Path) -> None:
    import daft

    floats = daft.DataType.list(daft.DataType.float32())
    as_udf = daft.func.batch(return_dtype=floats, batch_size=BATCH_SIZE, use_process=False)
    frame = daft.from_arrow(as_table(rows)).into_batches(BATCH_SIZE)
    frame = frame.with_column("features", as_udf(featurize_to_arrow)(frame["path"]))
    frame.write_parquet(str(folder), compression="none")


def with_ray(rows: list[Row], folder: Path) -> None:
    import ray

    blocks = [as_table(rows[start : start + 128]) for start in range(0, len(rows), 128)]
    options = {"batch_size": BATCH_SIZE, "batch_format": "pyarrow"}
    dataset = ray.data.from_arrow(blocks).map_batches(add_features, **options)
    dataset.write_parquet(str(folder), compression="none", use_dictionary=False)


def with_hugging_face(rows: list[Row], folder: Path) -> None:
    """Its own Arrow files, which it writes faster than Parquet."""
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(as_table(rows)).with_format("arrow").map(
        add_features,
        batched=True,
        batch_size=BATCH_SIZE,
        num_proc=CORES,
        cache_file_name=str(folder / "features.arrow"),
    )


WRITERS: dict[str, Callable[[list[Row], Path], None]] = {
    "daft": with_daft,
    "ray": with_ray,
    "hf": with_hugging_face,
}


def main() -> None:
    peer, rows, folder = sys.argv[1], read_manifest(Path(sys.argv[2])), Path(sys.argv[3])
    with tempfile.TemporaryDirectory() as scratch:
        if peer == "ray":
            start_ray(Path(scratch))
        featurize(rows[0][0])
        for name, some in (("warm-up", rows[:256]), ("timed", rows)):
            (folder / name).mkdir(parents=True)
            start = time.perf_counter()
            WRITERS[peer](some, folder / name)
        print(time.perf_counter() - start)
        if peer == "ray":
            sys.modules["ray"].shutdown()


if __name__ == "__main__":
    main()
