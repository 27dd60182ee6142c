"""examples/embed_documents.py in Daft: INPUT OUTPUT BATCH THREADS PROCESSES.

With no processes, Daft's own threads share one model.
"""

import sys
from typing import Any

import daft
import pyarrow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHUNK_WORDS = 100
# With its own type for embeddings, Daft ignores `use_process`.
EMBEDDING = daft.DataType.fixed_size_list(daft.DataType.float32(), 384)
BATCH, THREADS, PROCESSES = map(int, sys.argv[3:])


@daft.func
def chunks(text: str) -> list[str]:
    words = text.split()
    starts = range(0, len(words), CHUNK_WORDS)
    return [" ".join(words[start : start + CHUNK_WORDS]) for start in starts]


@daft.cls(max_concurrency=PROCESSES or None, use_process=PROCESSES > 0)
class Embed:
    def __init__(self) -> None:
        # Only the processes that run the model pay for these imports.
        import torch
        from transformers import AutoModel, AutoTokenizer

        torch.set_num_threads(THREADS)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).requires_grad_(False)

    def load(self) -> None:
        """Calling it builds the instance, which threads would otherwise race to do."""

    @daft.method.batch(return_dtype=EMBEDDING, batch_size=BATCH)
    def embed(self, column: daft.Series) -> Any:
        texts = column.to_pylist()
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        sums = (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        values = (sums / sums.norm(dim=1, keepdim=True)).numpy().ravel()
        return pyarrow.FixedSizeListArray.from_arrays(values, 384)


embedder = Embed()
if not PROCESSES:
    embedder.load()
documents = daft.read_parquet(sys.argv[1])
parts = documents.with_column("text", chunks(documents["text"])).explode("text")
parts.with_column("embedding", embedder.embed(parts["text"])).write_parquet(sys.argv[2])
