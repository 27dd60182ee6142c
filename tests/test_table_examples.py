"""The examples that benchmarks/beside_daft.py times, on a few rows, with real weights."""

import ast
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import table_jobs
from beside_daft import JOBS
from checkpoints import downloaded, whisper_tiny
from make_corpus import speak
from support import ROOT, environment, rows


def run_example(name, count, folder):
    table_jobs.write_input(name, count, folder / "input")
    script, source = ROOT / "examples" / JOBS[name].example, f"{folder}/input/*.parquet"
    command = [sys.executable, script, source, folder / "out"]
    subprocess.run(command, env=environment(), check=True, timeout=300)
    return rows(folder / "input"), rows(folder / "out")


def test_clips_in_parquet_are_transcribed(tmp_path):
    whisper_tiny()
    clips, found = run_example("transcribe", 3, tmp_path)
    assert [row["id"] for row in found] == [clip["id"] for clip in clips]
    # whisper-tiny mishears much of a short clip in a synthetic voice, so the clips count together.
    said = [speak(index)[0].split() for index in range(len(found))]
    pairs = zip(said, found, strict=True)
    heard = sum(word in row["transcript"].lower() for words, row in pairs for word in words)
    assert heard > 0.75 * sum(map(len, said))


def test_documents_are_cut_and_embedded_as_transformers_does_one_at_a_time(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folder = downloaded(JOBS["embed"].model, *names)
    documents, found = run_example("embed", 2, tmp_path)
    for document in documents:
        own = [row["text"] for row in found if row["source_id"] == document["id"]]
        assert len(own) > 1 and " ".join(own) == document["text"]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    for row in found:
        states = model(**tokenizer(row["text"], return_tensors="pt")).last_hidden_state
        mean = states[0].mean(0).detach().numpy()
        assert row["embedding"] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["label", "label_rows"])
def test_rows_are_labelled_and_the_benchmark_sees_one_wrong_label(tmp_path, name):
    orders, _ = run_example(name, 3000, tmp_path)
    for order in orders:
        order["label"] = f"{order['item']}:{order['quantity'] % 7}"
    (tmp_path / "theirs").mkdir()

    def compare():
        pq.write_table(pa.Table.from_pylist(orders), tmp_path / "theirs/all.parquet")
        return table_jobs.compare(name, tmp_path / "out", tmp_path / "theirs")

    assert compare() == "3,000 rows are equal"
    orders[5]["label"] += "0"
    with pytest.raises(ValueError, match="the outputs differ"):
        compare()


def lines_of_code(path):
    """Without its docstring, comments and blank lines."""
    text = path.read_text()
    lines = map(str.strip, text.splitlines()[ast.parse(text).body[0].end_lineno :])
    return sum(bool(line) and not line.startswith("#") for line in lines)


@pytest.mark.parametrize("name", JOBS)
def test_ours_is_no_longer_than_dafts(name):
    theirs = (ROOT / "benchmarks" / daft.split()[0] for daft in JOBS[name].dafts)
    assert lines_of_code(ROOT / "examples" / JOBS[name].example) <= min(map(lines_of_code, theirs))
