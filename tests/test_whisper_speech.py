"""The real whisper-tiny with its voice detector: silence stays empty, and no speech is lost."""

import difflib
import json

import numpy as np
import pytest

from checkpoints import whisper_tiny
from spoken import (
    F32,
    RATE,
    TINY,
    hiss,
    options,
    plain_words,
    say,
    tune,
    utterances,
    write_clips,
)
from support import pipeline, refusal, rows, run

pytestmark = pytest.mark.usefixtures("checkpoint")
# What whisper-tiny makes out in each utterance, whatever is around it.
KEYWORDS = {"a": "coffee", "b": "dinner", "c": "window"}
STORY = [
    "Yesterday morning we decided to visit the old city.",
    "The weather was beautiful, and the streets were almost empty.",
    "My sister wanted to see the famous library.",
    "Unfortunately it was closed for the summer.",
    "So we went to a small restaurant near the river.",
    "The food was simple, but everybody enjoyed it.",
    "In the afternoon it suddenly started to rain.",
    "We ran to the station and missed the last train.",
    "A friendly stranger offered to drive us home.",
    "It was nearly midnight when we finally arrived.",
]


@pytest.fixture(scope="module")
def checkpoint():
    return whisper_tiny()


def hear(folder, clips, *flags):
    write_clips(folder / "clips", clips, "FLOAT")
    run(folder / "clips", folder / "out", "--model", TINY, *F32, "--overwrite", *flags)
    return {row["id"].removesuffix(".wav"): row for row in rows(folder / "out")}


def keywords(text):
    return [word for word in plain_words(text) if word in KEYWORDS.values()]


def test_audio_without_speech_has_no_text_and_no_language(tmp_path):
    clips = {"silence": np.zeros(3 * RATE), "hiss": hiss(3, 0.05), "tune": tune(4)}
    clips |= {"long silence": np.zeros(70 * RATE), "long tune": tune(31), "sample": np.ones(1)}
    heard = hear(tmp_path, clips, "--timestamps", *options(word_timestamps="true"))
    assert len(heard) == len(clips)
    for row in heard.values():
        assert (row["transcript"], row["segments"], row["words"]) == ("", "[]", [])
        assert row["language"] is row["avg_logprob"] is row["warning"] is row["error"] is None
    assert heard["hiss"]["no_speech_prob"] > 0.6


def test_the_detector_can_be_turned_off_and_is_then_not_needed(tmp_path, out):
    clips = write_clips(tmp_path / "clips", {"silence": np.zeros(3 * RATE)})
    lacking = {"PIPELINE_WEIGHTS": str(tmp_path / "none")}
    said = refusal("run", clips, "-o", out, "--model", TINY, env=lacking)
    assert "silero" in said and "--option vad=false" in said
    run(clips, out, "--model", TINY, *options(vad="false"), env=lacking)
    assert plain_words(rows(out)[0]["transcript"]) == ["you"]


@pytest.fixture(scope="module")
def programme():
    """Utterances between music, silence and noise, and the start and end of each in seconds."""
    speech = utterances()
    hum = 0.1 * np.sin(2 * np.pi * 50 * np.arange(8 * RATE) / RATE)
    between = [tune(33), np.zeros(9 * RATE), hiss(7, 0.03), hum]
    parts, places = [], []
    for before, name in zip(between, "bacb", strict=True):
        start = (sum(map(len, parts)) + len(before)) / RATE
        loud = np.flatnonzero(abs(speech[name]) > 0.02) / RATE
        places.append((start + loud[0], start + loud[-1]))
        parts += [before, speech[name]]
    return np.concatenate(parts), places


def test_a_long_recording_keeps_its_utterances_and_their_language(programme, tmp_path):
    row = hear(tmp_path, {"programme": programme[0]})["programme"]
    assert keywords(row["transcript"]) == [KEYWORDS[name] for name in "bacb"]
    assert plain_words(row["transcript"])[:2] == ["my", "brother"]
    assert (row["language"], row["warning"]) == ("en", None)


def test_times_are_those_of_the_recording(programme, tmp_path):
    samples, places = programme
    flags = ["--timestamps", "--language", "en", *options(word_timestamps="true")]
    row = hear(tmp_path, {"programme": samples}, *flags)["programme"]
    segments = json.loads(row["segments"])
    assert " ".join(it["text"] for it in segments) == row["transcript"]
    assert [it["word"] for it in row["words"]] == row["transcript"].split()
    for timed in segments, row["words"]:
        own = [[it for it in timed if start - 2 < it["start"] < end] for start, end in places]
        assert sum(own, []) == timed
        np.testing.assert_allclose(
            [(it[0]["start"], it[-1]["end"]) for it in own], places, atol=0.6
        )


def test_unbroken_talk_is_whole_in_any_batch(tmp_path):
    talk = np.concatenate([part for text in STORY for part in (say(text), hiss(0.3))])
    assert len(talk) > 35 * RATE
    together = hear(tmp_path, {"talk": talk})["talk"]
    said, written = plain_words(" ".join(STORY)), plain_words(together["transcript"])
    changes = difflib.SequenceMatcher(None, said, written, autojunk=False).get_opcodes()
    # Words may be misheard, but no run of them may be left out or given twice.
    assert max(abs((to - since) - (end - start)) for _, since, to, start, end in changes) <= 2
    assert sum(to - since for kind, since, to, _, _ in changes if kind == "equal") > 0.7 * len(said)
    alone = hear(tmp_path, {"talk": talk}, "--batch-size", 1, "--streams", 1)["talk"]
    assert alone["transcript"] == together["transcript"]
    assert alone["avg_logprob"] == pytest.approx(together["avg_logprob"], abs=1e-4)


def test_quiet_and_noisy_speech_is_kept(tmp_path):
    speech = utterances()
    loud = speech["b"]
    clips = {"quiet": loud / 1000, "noisy": loud + hiss(len(loud) / RATE, loud.std() / 3)}
    clips["both"] = np.concatenate([speech["a"], np.zeros(30 * RATE), loud / 300])
    heard = hear(tmp_path, clips, "--language", "en")
    assert keywords(heard["quiet"]["transcript"]) == ["dinner"]
    assert keywords(heard["noisy"]["transcript"]) == ["dinner"]
    assert keywords(heard["both"]["transcript"]) == ["coffee", "dinner"]


def test_stored_features_can_stand_for_the_audio(tmp_path, out):
    clips = write_clips(tmp_path / "clips", {"a": utterances()["a"]})
    run(clips, tmp_path / "stored", "--features", "whisper")
    run(tmp_path / "stored", out, "--model", TINY, *F32)
    [from_audio] = rows(out)
    (clips / "a.wav").unlink()
    run(tmp_path / "stored", out, "--overwrite", "--model", TINY, *F32, *options(vad="false"))
    assert rows(out)[0]["transcript"] == from_audio["transcript"]
    assert keywords(from_audio["transcript"]) == ["coffee"]


def test_a_job_of_the_first_release_stays_finished_or_is_refused(tmp_path, out):
    clips = write_clips(tmp_path / "clips", {"a": hiss(1)})
    command = ["run", clips, "-o", out, "--model", TINY, "--weights=random", "--forced-length=1"]
    pipeline(*command)
    job = json.loads((file := out / "__job/job.json").read_text())
    del job["revision"]
    job["settings"]["models"][0]["outputs"][0] = [["transcript", "text"], ["language", "text"]]
    file.write_text(json.dumps(job))
    pipeline(*command)
    (out / "_summary.json").unlink()
    said = refusal(*command)
    assert "without the voice detector" in said and "--overwrite" in said
