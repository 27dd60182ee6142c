"""Cuts documents into chunks, and embeds each with all-MiniLM-L6-v2.

python examples/embed_documents.py 'documents/*.parquet' embeddings
"""

import sys
from typing import Any

import pipeline

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHUNK_WORDS = 100
# A model this small keeps the cores busier on two batches at once than on one.
STREAMS = 2


def chunks(row: dict[str, Any]) -> list[dict[str, str]]:
    words = row["text"].split()
    starts = range(0, len(words), CHUNK_WORDS)
    return [{"text": " ".join(words[start : start + CHUNK_WORDS])} for start in starts]


class Embed:
    takes = "text"
    outputs = {"embedding": list}

    def __init__(self, threads: int) -> None:
        # Only the stage's own process pays for these imports.
        import torch
        from transformers import AutoModel, AutoTokenizer

        torch.set_num_threads(max(1, threads // STREAMS))
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).requires_grad_(False)

    def __call__(self, rows: list[dict[str, Any]]) -> list[Any]:
        texts = [row["text"] for row in rows]
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        sums = (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return list((sums / sums.norm(dim=1, keepdim=True)).numpy())


parts = pipeline.read(sys.argv[1]).flat_map(chunks)
parts.infer(Embed, batch_size=16, streams=STREAMS).write(sys.argv[2])
