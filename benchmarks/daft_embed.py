"""examples/embed_documents.py in Daft: INPUT OUTPUT BATCH COPIES THREADS IN_PROCESSES."""

import sys
from typing import Any

import daft

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHUNK_WORDS = 100
EMBEDDING = daft.DataType.embedding(daft.DataType.float32(), 384)
BATCH, COPIES, THREADS, IN_PROCESSES = map(int, sys.argv[3:])


@daft.func
def chunks(text: str) -> list[str]:
    words = text.split()
    starts = range(0, len(words), CHUNK_WORDS)
    return [" ".join(words[start : start + CHUNK_WORDS]) for start in starts]


@daft.cls(max_concurrency=COPIES or None, use_process=bool(IN_PROCESSES))
class Embed:
    def __init__(self) -> None:
        # Only the processes that run the model pay for these imports.
        import torch
        from transformers import AutoModel, AutoTokenizer

        torch.set_num_threads(THREADS)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).requires_grad_(False)

    @daft.method.batch(return_dtype=EMBEDDING, batch_size=BATCH)
    def embed(self, column: daft.Series) -> Any:
        texts = column.to_pylist()
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        sums = (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return (sums / sums.norm(dim=1, keepdim=True)).numpy()


documents = daft.read_parquet(sys.argv[1])
parts = documents.with_column("text", chunks(documents["text"])).explode("text")
parts.with_column("embedding", Embed().embed(parts["text"])).write_parquet(sys.argv[2])
