"""`pipeline bench placement`."""

import json
import shlex

import pytest

from support import finish, pipeline, rows, stage, start

SHORT = ("--epochs", 2, "--trials", 2)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
LAYOUTS = ("local", "feed", "cluster", "split")
MODES = ["model_only", *(f"{how}_{where}" for where in LAYOUTS for how in ("lazy", "eager"))]


def record(*arguments, succeeds=True):
    process = start("bench", "placement", *arguments, *SHORT, "--json", env=NO_GPU)
    return json.loads(finish(process, succeeds)[0])


def bench(*arguments, **options):
    return record(*arguments, **options)["results"]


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
def test_a_slow_model_is_the_limit_and_outputs_that_depend_on_the_placement_fail(corpus):
    flags = [*stage("Whereabouts", pause=0.05), "--modes", "lazy_local", "--batch-size", "2,4"]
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
    assert "audio s/s" in table and "lazy_feed: skipped: the model reads text" in table
    assert table.splitlines()[-1].startswith("  pipeline run ")


@pytest.mark.parametrize("mode", ["lazy_local", "eager_split"])
def test_the_printed_command_runs_the_winner_and_the_bound_never_wins(corpus, tmp_path, mode):
    chain = [*stage("Measure"), "--batch-size", 4, "--threads", 2]
    found = record("--modes", "model_only", mode, corpus.manifest, *chain, "--n-samples", 8)
    bound, winner = found["results"]
    assert (found["best"], found["tied"], bound["run_command"]) == (1, [1], None)
    assert (winner["samples_per_s_with_fill"] is None) == (mode == "lazy_local")
    if winner["fill_s"]:
        pass_s = winner["fill_s"] + sum(winner["trials_s"]) / 4
        assert winner["samples_per_s_with_fill"] == pytest.approx((8 - winner["errors"]) / pass_s)
    command = found["run_command"]
    assert command == winner["run_command"] and found["recommendation"].endswith(command)
    assert f"--placement {mode}" in command and "--batch-size 4" in command
    pipeline(*shlex.split(command)[1:], cwd=tmp_path, env=NO_GPU)
    assert sum(row["peak"] is not None for row in rows(tmp_path / "out")) == 38


def test_the_bound_has_rows_for_every_stream(corpus):
    flags = [*stage("Whereabouts", pause=0.6), "--streams", 3, "--quick", "--modes", "model_only"]
    out, _ = pipeline("bench", "placement", corpus.manifest, *flags, "--json", env=NO_GPU)
    (bound,) = json.loads(out)["results"]
    assert bound["rows"] * bound["epochs"] >= 3 * bound["batch_size"]


def test_a_models_own_settings_win_over_the_sweep(corpus):
    chain = [*stage("Measure"), *stage("Whereabouts"), "--for", 1, "workers=1", "--n-samples", 8]
    modes = ["--modes", "lazy_local,lazy_cluster", "--for", 0, "batch-size=3", "--batch-size", 5]
    local, cluster = bench(corpus.manifest, *chain, *modes)
    assert (local["status"], local["message"]) == ("skipped", "a model is set to run on workers")
    assert (cluster["status"], cluster["batch_size"]) == ("ok", 3)
    assert "--for 1 workers=1" in " ".join(shlex.split(cluster["run_command"]))


def test_a_model_that_samples_is_measured_and_said_to(tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    found = record(tmp_path / "prompts.txt", *stage("Dice"), "--modes", "model_only,lazy_local")
    assert [result["status"] for result in found["results"]] == ["ok", "ok"]
    assert found["results"][1]["agreement"]["equal"] == 0 and found["outputs_vary"]
    assert "differ from run to run" in found["notes"][0]


def test_a_few_rows_fill_a_large_batch(tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("a\nb\n")
    flags = ["--modes=lazy_local", "--batch-size=256", "--epochs=128", "--trials=1"]
    model = [*stage("Shout", log=tmp_path / "log"), "--max-wait=500"]
    pipeline("bench", "placement", prompts, *model, *flags)
    assert "batch 256" in (tmp_path / "log").read_text().splitlines()
