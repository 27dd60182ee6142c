"""`pipeline bench placement`."""

import json

import pytest

from support import finish, pipeline, stage, start

SHORT = ("--epochs", 2, "--trials", 2)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
LAYOUTS = ("local", "feed", "cluster", "split")
MODES = ["model_only", *(f"{how}_{where}" for where in LAYOUTS for how in ("lazy", "eager"))]


def bench(*arguments, succeeds=True):
    process = start("bench", "placement", *arguments, *SHORT, "--json", env=NO_GPU)
    return json.loads(finish(process, succeeds)[0])["results"]


@pytest.mark.quick
def test_every_placement_is_measured_where_it_says_or_skipped_with_a_reason(corpus):
    results = bench(corpus.manifest, *stage("Measure"), "--n-samples", 40)
    assert [result["mode"] for result in results[:9]] == MODES
    for result in results:
        if result["device"] == "cuda":
            assert result["status"] == "skipped" and result["message"]
            continue
        assert (result["status"], result["rows"], result["errors"]) == ("ok", 40, 2)
        assert result["samples_per_s"] == pytest.approx(38 * 4 / sum(result["trials_s"]))
        assert result["peak_memory_bytes"] > 0 and 0 <= result["model_waiting"] <= 1
        if result is not results[0]:
            assert result["agreement"] == {"against": 0, "rows": 40, "equal": 40}
            assert 0 < result["latency_s"]["p50"] <= result["latency_s"]["p99"]
    assert {1, 4, 16} <= {result["batch_size"] for result in results}

    def processes(mode, node):
        stages = results[MODES.index(mode)]["stages"]
        return {it["process"] for it in stages if it["node"] == node}

    client, workers = processes("lazy_local", "InferExec"), processes("lazy_feed", "DecodeExec")
    assert processes("lazy_feed", "InferExec") == client and not client & workers
    assert processes("lazy_cluster", "InferExec") == workers and len(workers) == 2
    assert len(processes("lazy_split", "DecodeExec") & workers) == 1
    assert not processes("eager_local", "DecodeExec")


@pytest.mark.alone
def test_a_slow_model_is_the_limit_and_outputs_that_depend_on_the_batch_fail(corpus):
    flags = [*stage("Batches", pause=0.05), "--modes", "lazy_local", "--batch-size", "2,4"]
    first, second = bench(corpus.manifest, *flags, "--n-samples", 16, succeeds=False)
    assert (first["status"], first["limited_by"]) == ("ok", "model")
    assert first["latency_s"]["p50"] >= 0.05
    assert second["status"] == "error" and "outputs differ" in second["message"]


def test_prompts_are_measured_and_running_out_of_memory_is_a_row(tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("a prompt\n" * 16)
    flags = [*stage("Shout", fits=4), "--modes", "lazy_local,eager_local", "--batch-size", "8,4"]
    statuses = [result["status"] for result in bench(prompts, *flags)]
    assert statuses == ["oom", "skipped", "ok", "skipped"]
    table, _ = pipeline("bench", "placement", prompts, *stage("Tones"), "--quick", env=NO_GPU)
    assert "audio s/s" in table and "The best for one pass is lazy_" in table
