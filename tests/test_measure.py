"""Benchmarks and tuning of any flow: from Python, from flags and from a job file."""

import json
import shlex
import time

import pipeline
import pyarrow as pa
import pytest

import support

SHORT = {"modes": "lazy_local", "epochs": 2, "trials": 1}


@pytest.fixture
def flow():
    def twice(row):
        return [{"copy": 0}, {"copy": 1}]

    def slow(row):
        time.sleep(0.02)
        return {"square": row["n"] ** 2}

    source = pipeline.read(pa.table({"n": range(60)}))
    return source.filter("n % 3 = 0").flat_map(twice).map(slow, replicas=1)


@pytest.mark.alone
def test_bench_rates_input_rows_and_names_the_users_own_step(flow):
    found = flow.bench(n_samples=60, **SHORT)
    (result,) = found["results"]
    assert result["samples_per_s"] == pytest.approx(120 / result["trials_s"][0])
    counts = [(step["took"], step["gave"], step["dropped"]) for step in found["steps"]]
    assert counts == [(120, 40, 80), (40, 80, 0), (80, 80, 0)]
    assert found["limiting_step"] == "python:slow" == found["steps"][2]["name"]
    assert found["steps"][2]["share"] > 0.8 and found["steps"][1]["busy"] < 0.3
    assert "It is limited by python:slow." in repr(found) and "pipeline run" not in repr(found)
    assert flow.count(**found.placement) == 40


@pytest.mark.alone
def test_tune_gives_keywords_for_a_sink(flow, out):
    best = flow.tune(budget="3s")
    assert best.record["workload"]["input_rows"] == 60 and "predicted to take" in repr(best)
    assert max(best.record["steps"], key=lambda step: step["share"])["name"] == "python:slow"
    assert flow.write(out, **best)["rows"] == 40


def test_bench_tries_nothing_in_vain(flow):
    found = flow.limit(1).bench(quick=True, workers=0, n_samples=9, epochs=1, trials=1)
    assert found["steps"][2]["took"] == 6
    names = [result["name"] for result in found["results"] if result["status"] == "ok"]
    assert len(names) > 1 and not [name for name in names if "cuda" in name]


def test_a_flow_with_no_model_runs_where_it_can_and_may_keep_no_row():
    numbers = pipeline.read([{"n": n} for n in range(500)])
    found = numbers.with_column("m", "n * 2").filter("m < 0").bench(quick=True)
    measured = [result for result in found["results"] if result["status"] != "skipped"]
    assert [result["mode"] for result in measured] == ["lazy_local", "lazy_cluster"]
    for result in measured:
        assert result["status"] == "ok" and result["samples_per_s"] > 0
        assert result["steps"][1]["dropped"] == result["rows"] * result["epochs"]
    with pytest.raises(ValueError, match="no step"):
        numbers.bench()
    with pytest.raises(TypeError, match="quik"):
        numbers.filter("n > 1").bench(quik=True)


def test_a_job_file_is_measured_and_its_command_runs_the_same_steps(corpus, tmp_path):
    job = corpus.folder / "job.toml"
    job.write_text(f"""
        input = "train.csv"
        output = "unused"
        format = "nemo"
        batch-size = 4
        where = "samples > 9000"
        [[step]]
        model = "{support.stage("Measure")[1]}"
        [[step]]
        set = {{ loud = "peak > 0.1" }}
    """)
    flags = [
        "--modes=model_only,lazy_local,lazy_split",
        "--n-samples=40",
        "--epochs=1",
        "--trials=1",
    ]
    found = json.loads(support.pipeline("bench", "placement", job, *flags, "--json")[0])
    bound, *others = found["results"]
    assert bound["status"] == "skipped" and not (corpus.folder / "unused").exists()
    kept = sum(
        len(clip) > 18_000 for row, clip in enumerate(corpus.samples) if row not in corpus.bad
    )
    for result in others:
        assert (result["rows"], result["errors"], result["batch_size"]) == (40, 2, 4)
        assert [step["gave"] for step in result["steps"]] == [38, 38, kept]
    command = shlex.split(found["run_command"])[1:]
    summary = json.loads(support.pipeline(*command, "--json", cwd=tmp_path)[0])
    assert [step["gave"] for step in summary["steps"]] == [38, 38, kept]

    job.write_text('input = "train.csv"\noutput = "unused"')
    assert "it has no steps" in support.refusal("bench", "placement", job)
