import fcntl
import functools
import io
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile

from kills import contents
from reports import make_hostile_job, make_records
from support import run, start, write_csv

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
# Output is wrapped to this width, which pytest sets for its workers.
os.environ.pop("COLUMNS", None)
# Each stage imports NumPy, whose threads would spin on the cores that other tests need.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell's background jobs ignore Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Corpus:
    """40 rows of 16 kHz noise, half a second and longer. Rows 7 and 21 are bad."""

    folder: Path
    manifest: Path
    records: list
    samples: list
    bad = (7, 21)

    def mend(self):
        for row in self.bad:
            soundfile.write(self.folder / self.records[row]["path"], self.samples[row], 16000)


@functools.cache
def clips():
    """Each row's path, samples and file. Hundreds of tests write them, so they are encoded once."""
    random, made = np.random.default_rng(1), []
    for row in range(40):
        kind, file = "flac" if row % 2 else "wav", io.BytesIO()
        samples = random.integers(-9000, 9000, 8000 + 400 * row).astype(np.int16)
        soundfile.write(file, samples, 16000, format=kind)
        made.append((f"clips/{row:02}.{kind}", samples, file.getvalue()))
    return made


def make_corpus(folder):
    (folder / "clips").mkdir(parents=True)
    records, samples = [], []
    for row, (path, levels, file) in enumerate(clips()):
        (folder / path).write_bytes(file)
        samples.append(levels.copy())
        text = f'line {row}, "é"'
        records.append({"id": f"{row:03}", "path": path, "text": text, "speaker": f"s{row % 4}"})
    (folder / records[7]["path"]).write_text("<html>not found</html>")
    (folder / records[21]["path"]).unlink()
    return Corpus(folder, write_csv(folder / "train.csv", records), records, samples)


@pytest.fixture
def corpus(tmp_path):
    return make_corpus(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@dataclass
class LongJob:
    """About a second's work, in 48 small shards."""

    manifest: Path
    expected: dict
    flags = ("--shard-rows", "50", "--feature-dim", "8", "--sample-rate", "8000")


@pytest.fixture(scope="session")
def long_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    corpus = make_corpus(folder / "data")
    records = [
        record | {"id": f"{n}-{record['id']}"} for n in range(60) for record in corpus.records
    ]
    manifest = write_csv(corpus.folder / "long.csv", records)
    run(manifest, folder / "expected", *LongJob.flags)
    return LongJob(manifest, contents(folder / "expected"))


@pytest.fixture(scope="session")
def benchmarked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    make_records(folder, make_corpus(folder / "data").manifest)
    return folder


@pytest.fixture(scope="session")
def hostile_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    make_hostile_job(folder, make_corpus(folder / "data"))
    return folder / "out"


@pytest.fixture
def much_memory():
    """Tests that take several GB of memory take turns, whichever process runs them."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def start_worker():
    started = []

    def start_one(*flags, listen="127.0.0.1:0", **options):
        worker = start("worker", "--listen", listen, "--threads", 1, *flags, **options)
        started.append(worker)
        line = worker.stdout.readline()
        assert line, worker.stderr.read()
        worker.url = line.split()[-1]
        return worker

    yield start_one
    for worker in started:
        worker.kill()
        worker.communicate()
