"""`pipeline bench streaming`, with Python stages."""

import json
import signal

import numpy as np
import pytest
import soundfile

from support import finish, pipeline, refusal, stage, start, wait_until

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def begin(*flags):
    return start("bench", "streaming", "--json", *flags, env=NO_GPU)


def record(*flags, succeeds=True):
    return json.loads(finish(begin(*flags), succeeds)[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_chunks_are_timed_as_they_come_and_late_ones_run_dry(tmp_path, workers):
    log = tmp_path / "log"
    model = stage("Speaker", frames=3, stall=0.8, log=log)
    flags = ["--batch-sizes", "3,1", "--trials", 1, "--max-wait", 600_000, "--workers", workers]
    found = record(*model, *flags)
    (one, three), copies = found["results"], max(workers, 1)
    assert (found["schema"], found["workload"]["seed"]) == (1, 42)
    assert found["largest_live_batch"] == {"uncached": 1 if one["dry_streams"] == 0 else None}
    assert (three["status"], three["rows"], three["errors"]) == ("ok", 3 * copies, 0)
    assert three["audio_s"] == pytest.approx(0.9 * copies) and three["dry_streams"] == 3 * copies
    assert three["agreement"]["equal"] == copies
    (trial,) = three["trials"]
    times = np.array([[time for time, _ in it["chunks"]] for it in trial["requests"]])
    first = {"min": times[:, 0].min(), "mean": times[:, 0].mean(), "max": times[:, 0].max()}
    assert three["first_audio_s"] == pytest.approx(first)
    assert three["gap_s"]["p99"] == pytest.approx(np.percentile(np.diff(times), 99))
    assert three["longest_stall_s"] == pytest.approx((times[:, 2] - times[:, 0]).max() - 0.2)
    lines = log.read_text().splitlines()
    assert lines.count("built plain stream=True voice_cache=False") == 2 * copies
    assert lines.count("batch 240000,240000,240000") == 2 * copies


@pytest.mark.parametrize("flags", [[], ["--workers", 1]])
@pytest.mark.quick
def test_running_out_of_memory_ends_each_sweep(tmp_path, flags):
    log, voice = tmp_path / "log", tmp_path / "me.flac"
    soundfile.write(voice, np.zeros(8000), 16_000)
    flags = [*flags, "--batch-sizes", "1,2,4", "--voice-cache", "--voice", voice, "--quick"]
    results = record(*stage("Speaker", fits=1, log=log), *flags)["results"]
    sweep = [(1, "ok"), (2, "oom")]
    expected = [(mode, *row) for mode in ("uncached", "cached") for row in sweep]
    assert [(it["mode"], it["batch_size"], it["status"]) for it in results] == expected
    assert log.read_text().count("voice_cache=True") == 2 and "batch 12000\n" in log.read_text()


@pytest.mark.alone
def test_a_larger_batch_that_keeps_up_does_not_hide_a_smaller_one_that_ran_dry():
    model = stage("Speaker", frames=3, stall=0.8, stalled_batch=2)
    found = record(*model, "--batch-size", 1, 2, 4, "--trials", 1)
    assert [result["dry_streams"] for result in found["results"]] == [0, 2, 0]
    assert found["largest_live_batch"] == {"uncached": 1}
    assert "A batch of 4 kept up, but in one of 2 a stream ran dry" in found["recommendation"]


def test_the_table_ends_with_the_finding(tmp_path):
    flags = ["bench", "streaming", "--quick", "--batch-sizes", 2, "--weights", "random"]
    out, _ = pipeline(*flags, *stage("Noise"), env=NO_GPU)
    assert out.rstrip().endswith("does not stream.") and "RANDOM weights" in out
    log = tmp_path / "log"
    out, _ = pipeline(*flags, *stage("Speaker", log=log), "--no-voice", "--voice-cache", env=NO_GPU)
    assert "runs dry" in out.splitlines()[-1] and "skipped" in out
    assert "batch 0,0" in log.read_text()


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_stuck_or_vanished_listener_gives_way_to_the_others(tmp_path, start_worker, fate):
    log, worker = tmp_path / "log", start_worker()
    log.touch()
    flags = [*stage("Narrator", log=log), "--cluster", worker.url, "--batch-sizes", 1, "--quick"]
    endless = begin(*flags, "--text", 10**9)
    try:
        wait_until(lambda: "under way" in log.read_text())
        endless.send_signal(fate)
        (other,) = record(*flags, "--text", 5)["results"]
        assert (other["status"], other["errors"]) == ("ok", 0)
        if fate == signal.SIGSTOP:
            # It was stopped in its warm-up, and must be again in its trial.
            endless.send_signal(signal.SIGCONT)
            wait_until(lambda: log.read_text().count("under way") == 2)
            endless.send_signal(fate)
            wait_until(lambda: log.read_text().count("closed") == 4)
            endless.send_signal(signal.SIGCONT)
            (result,) = json.loads(finish(endless, succeeds=False)[0])["results"]
            assert "its consumer fell too far behind" in result["message"]
    finally:
        endless.kill()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (stage("Measure"), "makes audio from text"),
        (stage("Speaker", voice_cache="true"), "give --voice-cache"),
        ([*stage("Speaker"), "--batch-tokens", 8], "--batch-tokens"),
        ([*stage("Speaker"), "--ddpm-steps", 8], "ddpm_steps is no option"),
    ],
)
def test_mistakes_are_named(flags, words):
    assert words in refusal("bench", "streaming", "--quick", *flags, env=NO_GPU)
