"""The inputs of the jobs that run beside Daft, and how two outputs of each are compared."""

import io
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr

from make_corpus import speak, to_pcm16
from sentences import PHRASES, words

# Either engine may read files side by side.
FILES = 4
# Rounding can tip a close choice between two tokens.
LEAST_EQUAL_TRANSCRIPTS = 0.95
MOST_EMBEDDING_DIFFERENCE = 1e-4


def clips(count: int) -> pa.Table:
    """Synthetic speech of 2 to 15 s as FLAC, laid out as Hugging Face datasets does."""
    rows = []
    for index in range(count):
        file = io.BytesIO()
        samples = to_pcm16(soxr.resample(speak(index)[1], 44_100, 16_000))
        soundfile.write(file, samples, 16_000, format="FLAC")
        audio = {"bytes": file.getvalue(), "path": f"{index}.flac"}
        rows.append({"id": f"clip{index}", "audio": audio})
    return pa.Table.from_pylist(rows)


def documents(count: int) -> pa.Table:
    """Each has 200 to 1,400 words."""
    rng = random.Random(0)
    texts = [" ".join(words(rng, rng.randint(200, 1400))) for _ in range(count)]
    return pa.table({"id": [f"document{index}" for index in range(count)], "text": texts})


def orders(count: int) -> pa.Table:
    rng = np.random.default_rng(0)
    items = pa.array(PHRASES[2].split(","))
    return pa.table(
        {
            "id": np.arange(count),
            "item": items.take(rng.integers(len(items), size=count)),
            "quantity": rng.integers(1, 1000, size=count),
        }
    )


def read(folder: Path, *columns: str) -> pa.Table:
    """Sorted by all but the last column. Ids are text, as ours always are."""
    table = pq.read_table(sorted(folder.glob("*.parquet")), columns=list(columns))
    keys = {name: table[name].cast(pa.string()) for name in columns[:-1]}
    table = pa.table(keys | {columns[-1]: table[columns[-1]]})
    return table.sort_by([(name, "ascending") for name in keys])


def require(is_met: bool, fault: str) -> None:
    if not is_met:
        raise ValueError(f"the outputs differ: {fault}")


def compare_transcripts(ours: Path, theirs: Path) -> str:
    left, right = (read(folder, "id", "transcript").to_pydict() for folder in (ours, theirs))
    require(left["id"] == right["id"], "they have other rows")
    pairs = list(zip(left["transcript"], right["transcript"], strict=True))
    equal = sum(bool(first) and first == second for first, second in pairs)
    finding = f"{equal} of {len(pairs)} transcripts are equal"
    require(equal >= LEAST_EQUAL_TRANSCRIPTS * len(pairs), f"only {finding}")
    return finding


def compare_embeddings(ours: Path, theirs: Path) -> str:
    left = read(ours, "source_id", "text", "embedding")
    right = read(theirs, "id", "text", "embedding")
    for key in (0, 1):
        require(left[key].equals(right[key]), "they have other chunks")
    first, second = (np.array(table["embedding"].to_pylist(), float) for table in (left, right))
    difference = np.abs(first - second).max()
    finding = f"{len(left):,} chunks are equal, and their embeddings are {difference:.1e} apart"
    require(difference <= MOST_EMBEDDING_DIFFERENCE, finding)
    return finding


def compare_labels(ours: Path, theirs: Path) -> str:
    left, right = (read(folder, "id", "item", "quantity", "label") for folder in (ours, theirs))
    require(left.cast(right.schema).equals(right), "they have other rows or labels")
    return f"{len(left):,} rows are equal"


INPUTS: dict[str, Callable[[int], pa.Table]] = {
    "transcribe": clips,
    "embed": documents,
    "label": orders,
    "label_rows": orders,
}
COMPARISONS = {
    "transcribe": compare_transcripts,
    "embed": compare_embeddings,
    "label": compare_labels,
    "label_rows": compare_labels,
}


def write_input(job: str, rows: int, folder: Path) -> None:
    """The folder gets its name last, so one that is there is whole."""
    table, size = INPUTS[job](rows), -(-rows // FILES)
    draft = folder.with_suffix(".draft")
    draft.mkdir(parents=True, exist_ok=True)
    for start in range(0, rows, size):
        pq.write_table(table.slice(start, size), draft / f"{start // size}.parquet")
    draft.rename(folder)


def download(model: str) -> None:
    """It also brings transformers and PyTorch into the page cache, for whichever job runs first."""
    from huggingface_hub import snapshot_download
    from transformers import AutoModel

    snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    AutoModel.from_pretrained(model)


def compare(job: str, ours: Path, theirs: Path) -> str:
    """Says how well two outputs agree, or raises ValueError if they don't."""
    return COMPARISONS[job](ours, theirs)
