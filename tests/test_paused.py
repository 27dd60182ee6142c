"""A client that is paused, as by Ctrl-Z, goes on."""

import json
import os
import signal
import subprocess
import sys
import time

from support import environment, finish, rows, stage, start, wait_for_shards

# Longer than a worker may take to answer a ping, and than the models' timeout here.
PAUSE_SECONDS = 17
LOADER = """
import sys, pipeline
batches = iter(pipeline.Loader(sys.argv[1], batch_size=8, workers=1, threads=1, on_error="skip"))
first = next(batches)
print("started", flush=True)
sys.stdin.readline()
print(len(first["ids"]) + sum(len(batch["ids"]) for batch in batches))
"""


def test_paused_clients_go_on(long_job, tmp_path):
    """They share one pause, since it is long."""
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"{row}\n" for row in range(120)))
    model = [*stage("TextBatches", pause=0.1), "--batch-size=2", "--model-timeout=8"]
    cases = {
        "threads": (os.kill, []),
        "workers": (os.kill, ["--workers=1"]),
        "whole group": (os.killpg, ["--workers=1"]),
    }
    loader = subprocess.Popen(
        [sys.executable, "-c", LOADER, long_job.manifest],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment(),
        text=True,
    )
    jobs = {}
    try:
        assert loader.stdout.readline() == "started\n", loader.stderr.read()
        loader.send_signal(signal.SIGSTOP)
        for name, (send, flags) in cases.items():
            arguments = ["run", prompts, "-o", tmp_path / name, "--shard-rows=8", "--json"]
            jobs[name] = start(*arguments, *model, *flags, start_new_session=True)
            wait_for_shards(tmp_path / name)
            send(jobs[name].pid, signal.SIGSTOP)
            assert not (tmp_path / name / "_summary.json").exists()
        time.sleep(PAUSE_SECONDS)
        loader.send_signal(signal.SIGCONT)
        for name, (send, _) in cases.items():
            send(jobs[name].pid, signal.SIGCONT)
        for name, job in jobs.items():
            summary, warnings = finish(job)
            assert json.loads(summary)["errors"] == 0 and "warning" not in warnings, name
            assert len({row["process"] for row in rows(tmp_path / name)}) == 1, name
        count, warnings = loader.communicate("\n", timeout=120)
        assert count == f"{38 * 60}\n", warnings
    finally:
        loader.kill()
        for job in jobs.values():
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
