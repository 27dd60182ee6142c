"""`pipeline bench concurrency`."""

import json
import os
import statistics
from collections import defaultdict

import pytest

from support import finish, refusal, stage, start

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def bench(*flags, succeeds=True, env=None):
    return finish(start("bench", "concurrency", *flags, env=NO_GPU | (env or {})), succeeds)


def record(*flags, **options):
    return json.loads(bench(*flags, "--json", **options)[0])


def batches(log):
    """For each process in turn, its batches as (thread, seeds)."""
    processes = defaultdict(list)
    for line in log.read_text().splitlines():
        process, thread, seeds = line.split()
        processes[process].append((thread, seeds.split(",")))
    return list(processes.values())


def latencies(trial):
    return [it["last_chunk_s"] - it["arrival_s"] for it in trial["requests"]]


def test_the_default_sweep_does_the_same_requests_in_every_row():
    found = record(*stage("Noise"), "--trials", 2)
    results = found["results"]
    assert (found["schema"], found["benchmark"]) == (1, "concurrency")
    assert (found["workload"]["options"], found["workload"]["weights"]) == ({}, "real")
    assert [(it["mode"], it["replicas"], it["streams"], it["batch_size"]) for it in results] == [
        ("serial", 1, 1, 1),
        *(("batch", 1, 1, size) for size in (1, 2, 4, 8, 16)),
        *(("instances", count, 1, 1) for count in (1, 2, 4)),
        *(("instances_batch", count, 1, size) for count, size in ((2, 4), (2, 8), (4, 4))),
        *(("streams", 1, count, 1) for count in (2, 4)),
    ]
    for result in results:
        assert (result["status"], result["rows"], result["errors"]) == ("ok", 32, 0)
        walls = [max(latencies(trial)) for trial in result["trials"]]
        rate = statistics.median(32 / wall for wall in walls)
        assert len(walls) == 2 and result["samples_per_s"] == pytest.approx(rate)
        assert result["audio_s_per_s"] == pytest.approx(0.1 * rate)
        assert result["speed_up"] == pytest.approx(rate / results[0]["samples_per_s"])
        assert result["too_few_for"] == ["p99"] and result["peak_memory_bytes"] > 0
    for result in results[1:]:
        assert (result["agreement"]["equal"], result["agreement"]["largest_difference"]) == (32, 0)
    assert results[found["best"]] is max(results, key=lambda it: it["samples_per_s"])


@pytest.mark.parametrize("max_wait", [0, 3_600_000])
def test_a_burst_fills_its_batches_whatever_the_wait(tmp_path, max_wait):
    log = tmp_path / "log"
    flags = ["--modes", "A,B", "--batch-size", 8, "--requests", 20, "--trials", 1]
    record(*stage("Noise", log=log), *flags, "--max-wait", max_wait)
    serial, batched = ([seeds for _, seeds in process] for process in batches(log))
    assert [len(seeds) for seeds in serial] == [1] * 40
    assert [len(seeds) for seeds in batched[-3:]] == [8, 8, 4]
    timed = sorted(sum(batched[-3:], []))
    assert timed == sorted(sum(serial[-20:], [])) and len(set(timed)) == 20


@pytest.mark.alone
def test_the_warm_up_reaches_every_process_and_stream_with_every_size(tmp_path):
    log = tmp_path / "log"
    sweeps = ["--modes", "instances_batch,streams", "--instances-batch", "2x3", "--streams", 3]
    flags = [*sweeps, "--requests", 6, "--trials", 1, "--rate", 100]
    record(*stage("Noise", log=log, pause=0.1), *flags)
    first, second, streamed = batches(log)
    for process in (first, second):
        assert [len(seeds) for _, seeds in process[:3]] == [3, 1, 2]
    assert len({thread for thread, _ in streamed[:3]}) == 3


@pytest.mark.quick
def test_a_request_ends_by_itself_and_a_bad_one_is_counted(tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"text": it}) + "\n" for it in ["slow", "a", "", "b"]))
    flags = ["--prompts", prompts, "--modes", "batch", "--batch-size", 4, "--quick"]
    (result,) = record(*stage("Noise"), *flags)["results"]
    slow, first, _, second = latencies(result["trials"][0])
    assert max(first, second) < slow and slow >= 0.3
    assert (result["rows"], result["errors"], result["speed_up"]) == (4, 1, None)
    assert result["failures"] == ["line 3: the text is empty or missing"]
    assert result["samples_per_s"] == pytest.approx(3 / slow)


def test_arrivals_keep_their_schedule_while_the_model_falls_behind():
    flags = [*stage("Noise", pause=0.05), "--modes", "serial,batch", "--batch-size", 8, "--quick"]
    found = record(*flags, "--rate", 200, "--requests", 16, "--max-p99", 1)
    serial, batched = (result["trials"][0] for result in found["results"])
    times = [it["arrival_s"] for it in serial["requests"]]
    assert times == [it["arrival_s"] for it in batched["requests"]] == sorted(set(times))
    assert max(latencies(serial)) >= 16 * 0.05 - times[-1] > 0.5
    assert min(latencies(batched)) >= 0.05
    assert found["best"] is None and "There is no row with a p99" in found["recommendation"]


def test_the_table_names_the_best_and_says_what_went_wrong():
    flags = ["--batch-size", "2,4,8", "--requests", 4, "--quick", "--weights", "random"]
    table, progress = bench(*stage("Noise", fits=2), *flags, "--max-p99", 60_000)
    assert "RANDOM weights" in table and "With no GPU, this will take about" in progress
    assert "batch 4: oom" in table and "batch 8: skipped: it takes 8 requests" in table
    assert "* Too few requests" in table and "\nstreams 2 " in table
    assert table.splitlines()[-1].count(" with a p99 within 60.0 s is ") == 1


@pytest.mark.alone
def test_identical_modes_tie_and_a_faster_one_wins():
    model = [*stage("Noise", pause=0.03), "--n-samples", 8]
    found = record(*model, "--modes", "serial", "B", "C", "--batch-size", 1, "--replicas", 1)
    assert (found["tied"], found["advised"]) == ([0, 1, 2], 0)
    assert found["recommendation"].startswith("It is a tie: serial, batch 1 and instances 1")
    assert "The simplest is serial:" in found["recommendation"]
    found = record(*model, "--modes", "serial", "batch", "--batch-size", 1, 8)
    assert (found["best"], found["tied"], found["advised"]) == (2, [2], 2)
    assert found["recommendation"].startswith("The best is batch 8:")


@pytest.mark.alone
def test_the_service_time_leaves_out_the_queue():
    flags = ["--modes", "serial,streams", "--streams", 2, "--n-samples", 8, "--trials", 1]
    for result in record(*stage("Noise", pause=0.1), *flags)["results"]:
        assert result["service_s"]["p50"] == pytest.approx(0.1, abs=0.03)
        assert result["latency_s"]["p99"] > 0.9 * 0.8 / result["streams"]


def test_a_model_that_samples_is_no_error():
    found = record(*stage("Dice"), "--modes", "serial,batch", "--quick")
    assert {result["status"] for result in found["results"]} == {"ok"} and found["outputs_vary"]
    assert not record(*stage("Noise"), "--modes", "serial", "--quick")["outputs_vary"]


@pytest.mark.quick
def test_waveforms_that_differ_fail_though_they_are_as_long_and_as_loud():
    flags = [*stage("Noise", drift=True), "--modes", "serial,batch", "--batch-size", 2, "--quick"]
    _, result = record(*flags, succeeds=False)["results"]
    assert (
        result["status"] == "error" and "2 of 2 outputs differ from serial's" in result["message"]
    )
    assert result["agreement"]["same_length"] == 2 and result["agreement"]["largest_difference"] > 1


def test_on_a_gpu_differences_are_only_reported_and_the_driver_is_asked(tmp_path):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho '900, 1, GPU-a, First'; echo '900, 2, GPU-b, Second'")
    driver.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    flags = [*stage("Noise", drift=True), "--modes", "A,D", "--device", "cuda:1", "--quick"]
    found = record(*flags, env=env)
    _, result = found["results"]
    assert (result["status"], result["device"], result["agreement"]["equal"]) == ("ok", "cuda:1", 0)
    assert result["gpu_driver_memory_bytes"] == 2 << 20
    assert [gpu["name"] for gpus in found["gpus"].values() for gpu in gpus] == ["Second"]


def test_a_model_that_cannot_fit_is_not_loaded_and_gets_its_default_options(tmp_path):
    program = tmp_path / "pipeline-models"
    needs = {"family": "irodori", "weight_bytes": 1 << 50, "stream_bytes": 0, "row_bytes": 0}
    program.write_text(f"#!/bin/sh\n[ $1 = needs ] && echo '{json.dumps(needs)}'")
    program.chmod(0o755)
    options = {"env": {"PIPELINE_MODELS": str(program)}, "succeeds": False}
    found = record("--text-guidance", 2.5, "--option", "steps=8", **options)
    assert {it["status"] for it in found["results"]} == {"oom"}
    assert found["workload"]["models"] == ["irodori"]
    expected = {"steps": "8", "seconds": "30", "text_guidance": "2.5", "speaker_guidance": "0"}
    assert found["workload"]["options"] == expected
    assert record("--quick", **options)["workload"]["options"]["seconds"] == "2"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--modes", "fast"], "the modes are serial"),
        (["--rate", 0], "expected a number"),
        (["--modes", "A", "--streams", 2], "--modes leaves out"),
        (["--instances-batch", 8], "as in 2x8"),
        (["--prompts", "missing.txt"], "missing.txt"),
        ([*stage("Noise"), "--steps", 3], "steps is no option"),
        ([*stage("Noise"), "--device", "cuda"], "no cuda:0"),
        ([*stage("Noise"), *stage("Shout")], "one model"),
        (stage("Measure"), "hears audio"),
        (stage("Broken"), "no weights"),
    ],
)
def test_mistakes_are_refused(flags, words):
    assert words in refusal("bench", "concurrency", *flags, env=NO_GPU)
