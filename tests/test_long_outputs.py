"""Speech that is too long to hold goes to its file by way of the disk."""

import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile

from stages import Narrator
from support import finish, refusal, rows, run, stage, start, wait_until

HOUR = 27_000
LONG = 900


def prompts(folder, *texts):
    (folder / "prompts.txt").write_text("\n".join(map(str, texts)))
    return folder / "prompts.txt"


def check(out, row, steps):
    assert (row["num_samples"], row["num_frames"]) == (3200 * steps, 3200 * steps)
    with soundfile.SoundFile(out / row["output_path"]) as file:
        assert (file.frames, file.samplerate) == (3200 * steps, 24_000)
        for step in [*range(0, steps, 97), steps - 1]:
            file.seek(3200 * step)
            assert np.array_equal(file.read(3200), Narrator.chunk(step))


def files(folder):
    return {str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file()}


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def test_an_hour_beside_other_long_rows_takes_little_memory(tmp_path, out, start_worker):
    worker, lengths = start_worker(), [HOUR, 3, *[2000] * 6]
    summary = run(prompts(tmp_path, *lengths), out, *stage("Narrator"), "--cluster", worker.url)
    # The floats come to 500 MB.
    assert peak_bytes(worker) < 220e6
    for row, steps in zip(rows(out), lengths, strict=True):
        check(out, row, steps)
    sizes = [it.stat().st_size for it in [*out.rglob("*.wav"), *out.glob("*.parquet")]]
    assert summary["bytes"] == sum(sizes)
    held = Path(f"/proc/{worker.pid}/fd")
    wait_until(lambda: not any(str(out) in os.path.realpath(it) for it in held.iterdir()))


@pytest.mark.parametrize("flags", [["--audio-format", "flac"], ["--workers", 2, "--shard-rows", 2]])
def test_long_rows_fail_warn_retry_and_are_filtered_as_short_ones_are(tmp_path, out, flags):
    log = tmp_path / "log"
    log.touch()
    source = prompts(tmp_path, f"{LONG} crash", f"{LONG} nan", f"{LONG} loud", LONG + 99, 2)
    run(source, out, *stage("Narrator", log=log), "--where", "duration < 130", *flags)
    again, bad, loud, short = rows(out)
    check(out, again, LONG)
    check(out, short, 2)
    assert "line 2: " in bad["error"] and "NaN" in bad["error"] and bad["output_path"] is None
    assert loud["warning"] == "3200 samples beyond full scale were clipped"
    assert len(files(out / "_media")) == 3


def test_a_killed_job_resumes_and_leaves_nothing_behind(tmp_path, out):
    log, scratch = tmp_path / "log", tmp_path / "scratch"
    log.touch()
    scratch.mkdir()
    source, env = prompts(tmp_path, LONG, f"{LONG} wait"), {"TMPDIR": str(scratch)}
    flags = [*stage("Narrator", log=log), "--shard-rows", 1, "--batch-size", 1, "--threads", 1]
    job = start("run", source, "--output", out, *flags, env=env)
    wait_until(lambda: "wait" in log.read_text())
    job.kill()
    job.communicate()
    assert run(source, out, *flags, env=env)["rows"] == 2
    for row in rows(out):
        check(out, row, LONG)
    ours = {"_summary.json", "__job/job.json", "__job/lock", *(it.name for it in out.glob("part*"))}
    checkpoints = {name for name in files(out) if name.startswith("__job/checkpoints/")}
    assert len(checkpoints) == 2, "each shard has one"
    assert files(out) == ours | checkpoints | {row["output_path"] for row in rows(out)}
    assert files(scratch) == set()


def test_a_full_disk_stops_the_job_and_fails_no_row(tmp_path, out):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, 1 << 22))

    command = ["run", prompts(tmp_path, LONG), "--output", out, *stage("Narrator"), "--json"]
    assert "long clip" in refusal(*command, preexec_fn=limit_files, restore_signals=False)
    assert json.loads(finish(start(*command))[0])["errors"] == 0


def test_a_long_row_can_still_be_resampled(tmp_path, out):
    run(prompts(tmp_path, LONG), out, *stage("Narrator"), "--sample-rate", 12_000)
    assert soundfile.info(out / rows(out)[0]["output_path"]).frames == 1600 * LONG
