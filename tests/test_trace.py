"""`--trace`."""

import json
import signal
from collections import Counter, defaultdict

import pytest

from support import finish, pipeline, refusal, run, stage, start, wait_for_shards

ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def events_of(path):
    """Perfetto drops spans that cross on one thread, and those that begin and never end."""
    events = json.loads(path.read_text())["traceEvents"]
    threads = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            begin = round(event["ts"] * 1000)
            threads[event["pid"], event["tid"]].append((begin, begin + round(event["dur"] * 1000)))
    for spans in threads.values():
        open_ends = []
        for begin, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            open_ends = [it for it in open_ends if it > begin]
            assert all(end <= it for it in open_ends)
            open_ends.append(end)
    named = {(it["pid"], it["tid"]) for it in events if it["name"] == "thread_name"}
    assert threads.keys() <= named
    begun, ended = (
        sorted((it["pid"], it["id2"]["local"]) for it in events if it["ph"] == phase)
        for phase in "be"
    )
    assert begun == ended
    return events


def spans(events):
    return Counter(it["name"] for it in events if it["ph"] in "Xb")


def processes(events):
    return [it["args"]["name"] for it in events if it["name"] == "process_name"]


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.quick
def test_a_jobs_trace_has_every_row_and_shard(corpus, out, trace, workers):
    corpus.mend()
    run(corpus.manifest, out, "--shard-rows", 10, "--workers", workers, "--trace", trace)
    events = events_of(trace)
    counts = spans(events)
    assert counts["run"] == 1 and counts["read"] and counts["write"]
    # An idle worker may race a slow one for its shard.
    assert min(counts["decode"], counts["features"]) >= 40 and counts["commit"] >= 4
    assert {it["args"]["shard"] for it in events if it["ph"] == "b"} == {0, 1, 2, 3}
    assert processes(events) == ["pipeline run"] + ["worker"] * workers


def test_the_lazy_benchmarks_trace_has_its_modes_and_trials(trace):
    flags = ["--modes", "eager_local,lazy_cluster", "--n-samples", 8, "--trials", 2]
    pipeline("bench", *flags, "--trace", trace)
    events = events_of(trace)
    assert spans(events)["trial 2"] == 2 and spans(events)["consume"] == 12
    assert processes(events)[1:] == ["[1/2] eager_local", "[2/2] lazy_cluster", "worker", "worker"]


@pytest.mark.parametrize(
    "flags",
    [
        ["placement", "prompts.txt", "--modes", "lazy_local", "--epochs", 1],
        ["concurrency", "--modes", "streams", "--streams", 2],
        ["rtf"],
        ["streaming", "--batch-size", 2],
        ["throughput"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_models_benchmark_shows_its_loading_and_batches(tmp_path, trace, flags):
    (tmp_path / "prompts.txt").write_text("Good morning.\nGood night.\n")
    command = ["bench", *flags, *stage("Speaker"), "--quick", "--trace", trace]
    pipeline(*command, env=ON_CPU, cwd=tmp_path)
    events = events_of(trace)
    assert spans(events)["load"] and spans(events)["model batch"]
    assert any(name.endswith("Speaker on cpu") for name in processes(events))


def test_a_stopped_job_leaves_its_trace_and_resumes_without_one(long_job, out, trace):
    job = start("run", long_job.manifest, "-o", out, *long_job.flags, "--trace", trace)
    wait_for_shards(out)
    job.send_signal(signal.SIGINT)
    finish(job, succeeds=False)
    assert spans(events_of(trace))["decode"] >= 40
    assert run(long_job.manifest, out, *long_job.flags)["rows"] == 2400


def test_a_full_trace_keeps_its_outline_and_says_so(trace):
    flags = ["--modes", "lazy_local", "--trials", 1, "--trace-limit", "50kB"]
    assert "lacks later spans" in pipeline("bench", *flags, "--trace", trace)[1]
    assert trace.stat().st_size < 55_000 and spans(events_of(trace))["trial 1"] == 1


def test_only_an_earlier_trace_is_replaced(corpus, out, trace, tmp_path):
    before, job = corpus.manifest.read_bytes(), ["run", corpus.manifest, "-o", out, "--trace"]
    assert "is not replaced" in refusal(*job, corpus.manifest)
    assert "must be a file" in refusal(*job, tmp_path)
    assert "there is no folder" in refusal(*job, tmp_path / "gone/trace.json")
    assert corpus.manifest.read_bytes() == before and not out.exists()
    (file := tmp_path / "job.toml").write_text('input = "data/train.csv"\ntrace = "trace.json"')
    run(file, out)
    assert spans(events_of(trace))["decode"]
    run(file, out)
    assert not spans(events_of(trace))["decode"]
