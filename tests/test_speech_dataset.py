"""examples/speech_dataset, with the real Piper and whisper-tiny."""

import json
import shutil
import signal

import jiwer
import lhotse
import numpy as np
import pytest

from checkpoints import downloaded, waves, whisper_tiny
from support import (
    FIXTURES,
    ROOT,
    pipeline,
    refusal,
    rows,
    run,
    start,
    times,
    wait_until,
    write_csv,
)
from transcripts import oracles

EXAMPLE = ROOT / "examples/speech_dataset"
PIPER = ("--model", f"python:{EXAMPLE}/piper_stage.py:Piper")
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PROMPTS = (EXAMPLE / "prompts.txt").read_text().splitlines()


@pytest.fixture(scope="module", autouse=True)
def voice():
    whisper_tiny()
    return downloaded("rhasspy/piper-voices", VOICE, f"{VOICE}.json") / VOICE


@pytest.fixture
def job(tmp_path):
    ignore = shutil.ignore_patterns("dataset")
    return shutil.copytree(EXAMPLE, tmp_path / "example", ignore=ignore) / "job.toml"


def cuts(folder):
    return list(lhotse.CutSet.from_file(folder / "_cuts.jsonl.gz") or [])


def test_it_survives_a_kill_and_keeps_nine_sentences_in_ten(job):
    dataset = job.with_name("dataset")
    # One more, which the filter must drop.
    job.with_name("prompts.txt").write_text("\n".join([*PROMPTS, "Xqzt wrrk phtoo."]))
    first = start("run", job)
    try:
        wait_until(lambda: any(dataset.glob("*.parquet")) or first.poll() is not None, 200)
    finally:
        first.kill()
    errors = first.communicate()[1]
    assert first.returncode == -signal.SIGKILL, errors
    finished = {path: time for path, time in times(dataset).items() if path.match("dataset/part-*")}
    assert 0 < len(finished) < 7 and not (dataset / "_cuts.jsonl.gz").exists()

    summary = json.loads(pipeline("run", job, "--json")[0])
    assert finished.items() <= times(dataset).items()
    table, kept = rows(dataset), cuts(dataset)
    assert len(set(PROMPTS)) == 30 and len(kept) >= 27 and kept[-1].id != "31"
    assert (summary["errors"], summary["filtered"]) == (0, 31 - len(kept))
    assert [cut.id for cut in kept] == [row["id"] for row in table]
    assert len({cut.id for cut in kept}) == len(kept) == len(list(dataset.rglob("*.wav")))
    for cut, row in zip(kept, table, strict=True):
        lhotse.validate(cut, read_data=True)
        [supervision], audio = cut.supervisions, cut.load_audio()
        assert (supervision.text, supervision.language) == (PROMPTS[int(cut.id) - 1], "en")
        texts = map(oracles()["english"], (supervision.text, supervision.transcript))
        assert jiwer.wer(*texts) <= 0.2
        assert cut.sampling_rate == 16_000 and 1.5 < cut.duration < 6
        assert 0.5 < abs(audio).max() < 1 and row["warning"] is None


@pytest.mark.parametrize("model", ["irodori", "audio8", "vibevoice"])
def test_one_line_swaps_piper_for_a_built_in_model(job, model, out):
    job.write_text(job.read_text().replace("python:piper_stage.py:Piper", str(FIXTURES / model)))
    job.with_name("prompts.txt").write_text(PROMPTS[0])
    # Tiny checkpoints make noise, so the job's filter is turned around: it keeps what was misheard.
    misheard = ("--where", "wer(text, transcript) > 0.2")
    pipeline("run", job, "--output", out, "--forced-length", 4, *misheard)
    [cut] = cuts(out)
    assert (cut.sampling_rate, cut.supervisions[0].text) == (16_000, PROMPTS[0])
    assert cut.load_audio().any()


def test_onnx_runtime_is_told_to_report_nothing_before_it_is_imported(tmp_path):
    (tmp_path / "onnx.py").touch()
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nraise ImportError('disabled=' + os.getenv('ORT_DISABLE_TELEMETRY', 'no'))"
    )
    assert "disabled=1" in refusal("doctor", *PIPER, env={"PYTHONPATH": str(tmp_path)})


def test_each_row_has_its_own_seed_and_fault(voice, tmp_path, out):
    cases = {
        "plain": ("Rain again.", "7"),
        "seed": ("Rain again.", "8"),
        "same": ("Rain again.", "7.0"),
        "brackets": ("[[Rain]] again.", "7"),
        "spaced": ("[ [Rain] ] again.", "7"),
        "empty": ("", ""),
        "marks": ("... ?!", ""),
        "long": ("and again " * 200, ""),
        "word": ("Rain again.", "seven"),
    }
    records = [{"id": key, "text": text, "seed": seed} for key, (text, seed) in cases.items()]
    prompts, own = write_csv(tmp_path / "prompts.csv", records), tmp_path / "own.onnx"
    own.symlink_to(voice)
    config = shutil.copy(f"{voice}.json", tmp_path / "own.onnx.json")
    flags = (*PIPER, "--option", f"voice={own}")
    run(prompts, out, *flags)

    errors, audio = {row["id"]: row["error"] for row in rows(out) if row["error"]}, waves(out)
    causes = {"empty": "empty", "marks": "nothing to say", "long": "limit", "word": "seven"}
    assert errors.keys() == causes.keys()
    assert all(cause in errors[key] for key, cause in causes.items())
    assert np.array_equal(audio["plain"], audio["same"])
    assert not np.array_equal(audio["plain"], audio["seed"])
    assert np.array_equal(audio["brackets"], audio["spaced"])

    config.write_text(config.read_text().replace("0.667", "0.5"))
    assert "weights' digest" in refusal("run", prompts, "--output", out, *flags)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("john", "en_US-john-medium"), ("en_US-x-low", "can't get")],
)
def test_a_voice_that_is_not_there_stops_the_job(name, cause, out):
    flags = (*PIPER, "--option", f"voice={name}")
    assert cause in refusal("run", EXAMPLE / "prompts.txt", "--output", out, *flags)
    assert not out.exists()
