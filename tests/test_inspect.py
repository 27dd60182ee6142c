"""`pipeline inspect`."""

import numpy as np
import pandas as pd
import pytest
import soundfile

from corpora import inspect, write_lines
from support import FIXTURES, pipeline, refusal, run


def test_it_adds_up_the_good_rows_and_names_the_bad(corpus, out):
    good = [len(it) / 16000 for row, it in enumerate(corpus.samples) if row not in corpus.bad]
    report = inspect(corpus.manifest, "--rows", 3)
    assert (report["kind"], report["encoding"], report["delimiter"]) == ("CSV", "UTF-8", "comma")
    assert (report["rows"], report["errors"], report["columns"]["audio"]) == (40, 2, "path")
    assert [row["id"] for row in report["first_rows"]] == ["000", "001", "002"]
    assert report["hours"] == pytest.approx(sum(good) / 3600)
    assert report["durations"]["median"] == pytest.approx(np.median(good))
    counts = [it["rows"] for it in report["durations"]["histogram"]]
    assert counts == list(np.histogram(good, [0.5, 1, 2])[0])
    assert {name: it["rows"] for name, it in report["codecs"].items()} == {"flac": 18, "pcm": 20}
    assert report["sample_rates"]["16000"]["rows"] == report["channels"]["1"]["rows"] == 38

    text = pipeline("inspect", corpus.manifest)[0]
    assert "line 9: " in text and "07.flac: " in text and "HTML" in text
    assert "21.flac: No such file" in text and "16000 Hz (38 rows)" in text
    run(corpus.manifest, out)
    assert inspect(out)["hours"] == pytest.approx(report["hours"])


def test_only_deep_decodes(tmp_path):
    samples = np.zeros(16000, np.float32)
    samples[9000] = np.nan
    soundfile.write(tmp_path / "nan\x1b[2J.wav", samples, 16000, "FLOAT")
    assert inspect(tmp_path)["errors"] == 0
    assert "NaN" in inspect(tmp_path, "--deep")["bad_rows"][0]["error"]
    assert "\x1b" not in pipeline("inspect", tmp_path, "--deep")[0]


def test_a_recording_is_known_by_its_content():
    report = inspect(FIXTURES / "inputs/audio/no_extension")
    assert (report["kind"], report["rows"], report["errors"]) == ("audio file", 1, 0)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl", "a.parquet", "a.feather"])
def test_a_table_with_no_audio_is_prompts(name, tmp_path):
    columns = {"negative_prompt": "blur", "prompt": ["a kite", "007"], "width": 832, "seed": 1}
    table, path = pd.DataFrame(columns), tmp_path / name
    if name == "a.jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{name.split('.')[1]}")(path)
    report = inspect(path)
    assert report["are_prompts"] and report["columns"]["text"] == "prompt"
    assert [row["text"] for row in report["first_rows"]] == ["a kite", "007"]
    assert "width" in report["columns"]["all"]


def test_lists_of_prompts_and_tables_that_are_neither(tmp_path):
    lines = ['"OPEN", on a sign', "# a | b", "audio"]
    report = inspect(write_lines(tmp_path / "a.txt", lines))
    assert [row["text"] for row in report["first_rows"]] == lines
    tabbed = write_lines(tmp_path / "a.tsv", ["prompt\tkind", '"Open\tx', 'a 12"\ty'])
    assert [row["text"] for row in inspect(tabbed)["first_rows"]] == ['"Open', 'a 12"']
    neither = write_lines(tmp_path / "a.csv", ["speaker,age", "ana,3"])
    assert "--audio-column" in inspect(neither)["notes"][0]
    assert "--audio-column" in refusal("run", neither, "-o", tmp_path / "out")
