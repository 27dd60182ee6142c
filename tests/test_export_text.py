"""Any column can become an export's text, and an export with no text says which might."""

import gzip
import json
import re
import shlex
import tarfile

import pytest

from support import pipeline, refusal, rows, run, write_csv

FORMATS = ["nemo", "lhotse", "webdataset"]
STAGE = """
class Hear:
    outputs = {"language": str, "transcript": str}

    def __call__(self, rows):
        return [{"language": "en", "transcript": f"{len(row['audio'])} samples"} for row in rows]
"""
TRANSCRIPTS = ["8000 samples", "8400 samples", "8800 samples"]


@pytest.fixture
def hear(tmp_path):
    (tmp_path / "hear.py").write_text(STAGE)
    return f"python:{tmp_path}/hear.py:Hear"


def manifest(corpus, **columns):
    records = [{"path": record["path"]} | columns for record in corpus.records[:3]]
    return write_csv(corpus.folder / "three.csv", records)


def texts(folder, format):
    if format == "nemo":
        lines = (folder / "_manifest.jsonl").read_text().splitlines()
        return [json.loads(line)["text"] for line in lines]
    if format == "lhotse":
        lines = gzip.decompress((folder / "_cuts.jsonl.gz").read_bytes()).splitlines()
        return [json.loads(line)["supervisions"][0]["text"] for line in lines]
    with tarfile.open(folder / "part-000000.tar") as tar:
        files = {name: tar.extractfile(name).read() for name in tar.getnames()}
    found = [text.decode() for name, text in files.items() if name.endswith(".txt")]
    assert found == [json.loads(text)["text"] for name, text in files.items() if ".json" in name]
    return found


def export(source, folder, format, *flags):
    """What it says on standard error."""
    flags = ["--format", format, "--audio-format=wav", *flags]
    return pipeline("run", source, "--output", folder, *flags)[1]


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_of_a_jobs_folder_becomes_the_text(corpus, out, tmp_path, hear, format):
    run(manifest(corpus, text="old"), tmp_path / "heard", "--model", hear)
    said = export(tmp_path / "heard", out, format, "--text-column=transcript")
    assert texts(out, format) == TRANSCRIPTS and "warning" not in said
    table = rows(out / "_index" if format == "webdataset" else out)
    assert [(row["input_text"], row["transcript"]) for row in table] == [
        ("old", transcript) for transcript in TRANSCRIPTS
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_the_step_that_the_warning_names_gives_the_text(corpus, out, tmp_path, hear, format):
    said = export(manifest(corpus), tmp_path / "bare", format, "--model", hear)
    assert said.count("no row of this export") == 1 and "`transcript`" in said
    assert "language" not in said
    flag, step = re.search(r"add (--step '.*'), .* with (set = \{.*\})", said).groups()
    said = export(manifest(corpus), out, format, "--model", hear, *shlex.split(flag))
    assert texts(out, format) == TRANSCRIPTS and "warning" not in said

    job = f'input = "data/three.csv"\noutput = "filed"\nformat = "{format}"\naudio-format = "wav"\n'
    (tmp_path / "job.toml").write_text(f'{job}[[step]]\nmodel = "{hear}"\n[[step]]\n{step}\n')
    pipeline("run", tmp_path / "job.toml")
    assert texts(tmp_path / "filed", format) == TRANSCRIPTS


@pytest.mark.quick
def test_a_column_of_the_input_is_named_with_its_flag(corpus, out, tmp_path):
    source = manifest(corpus, speaker="ana", **{"What was said": "good morning"})
    said = export(source, tmp_path / "bare", "nemo")
    assert "speaker" not in said
    flag = re.search(r"add (--text-column .*), and", said)[1]
    export(source, out, "nemo", *shlex.split(flag))
    assert texts(out, "nemo") == ["good morning"] * 3
    said = export(manifest(corpus, speaker="ana"), tmp_path / "none", "lhotse")
    assert "no other column looks like one" in said
    assert not pipeline("run", manifest(corpus), "-o", tmp_path / "table")[1]


def test_texts_that_a_step_takes_away_are_missed_at_the_end(corpus, tmp_path, hear):
    blank = ["--model", hear, "--step", "set text = CAST(NULL AS VARCHAR)"]
    said = export(manifest(corpus), tmp_path / "bare", "nemo", *blank)
    command = re.search(r"no row of this export has a text.* run: pipeline (.*)", said)[1]
    pipeline(*shlex.split(command), cwd=tmp_path)
    assert texts(tmp_path / "NEW", "nemo") == TRANSCRIPTS


def test_a_column_that_a_job_lacks_is_refused_with_those_that_it_has(corpus, out, tmp_path, hear):
    run(manifest(corpus), out, "--model", hear)
    said = refusal("run", out, "-o", tmp_path / "next", "--text-column=words")
    assert 'no column "words"' in said and '"transcript"' in said
