"""A stage that hears 30 s at most loses the end of a clip only when asked to."""

import runpy

import numpy as np
import pytest
import soundfile

from inline_stages import write_stage
from support import ROOT, rows, run, sql


@pytest.fixture
def clips(tmp_path):
    folder = tmp_path / "clips"
    folder.mkdir()
    for name, seconds in [("a", 35), ("b", 1)]:
        soundfile.write(folder / f"{name}.wav", np.full(seconds * 16_000, 0.1), 16_000)
    return folder


@pytest.fixture
def stage(tmp_path):
    call = 'return [len(row["audio"]) for row in rows]'
    return write_stage(tmp_path, call, '{"heard": int}', 'self.takes = "whisper"')


@pytest.mark.parametrize(
    ("flags", "heard"),
    [
        ([], [None, 3000]),
        (["--max-length", 3001], [None, 3000]),
        (["--max-length", 3000], [3000, 3000]),
        (["--max-length", 100], [3000, 3000]),
        (["--segment", 30], [3000, 3000, 3000]),
    ],
)
def test_a_job_crops_for_a_stage_only_on_request(clips, stage, out, flags, heard):
    run(clips, out, *stage, *flags)
    assert [row["heard"] for row in rows(out)] == heard


def test_the_advice_works_in_sql(clips, stage):
    source = f"(VALUES ('{clips}/a.wav')) AS clips(path)"
    [refused] = sql(f"SELECT infer(path).error AS error FROM {source}", *stage)
    assert "clip(path, 0, 30)" in refused["error"]
    query = f"SELECT infer(clip(path, 0, 30)).heard AS heard FROM {source}"
    assert sql(query, *stage) == [{"heard": 3000}]


def test_the_whisper_example_fails_only_the_clips_that_are_too_long():
    pytest.importorskip("transformers")
    whisper = runpy.run_path(str(ROOT / "examples/transformers_whisper.py"))["Whisper"]

    class Counter(whisper):
        def __init__(self):
            pass

        def transcribe(self, clips):
            return [str(len(clip)) for clip in clips]

    first, long, last = Counter()([{"audio": np.zeros(size)} for size in (480_000, 480_001, 7)])
    assert (first, last) == ({"transcript": "480000"}, {"transcript": "7"})
    assert isinstance(long, ValueError) and "--segment 30" in str(long)
