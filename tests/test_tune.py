"""`pipeline tune`, and `pipeline run --tune`."""

import json
import signal
import tomllib

import pytest

from kills import contents
from support import (
    finish,
    pipeline,
    refusal,
    rows,
    run,
    stage,
    start,
    times,
    wait_until,
    write_csv,
)

QUICK = ("--budget", "1s")
JOB = """\ufeff# Features for training.\r
input = "data/train.csv"   # all speakers\r
output = "out"\r
batch_size = 4 # a guess\r
feature-dim = 8\r
max-memory = "64GB"\r
"""


def tune(*arguments, **options):
    return json.loads(pipeline("tune", *arguments, "--json", **options)[0])


def winner(record):
    return record["results"][record["winner"]]


@pytest.fixture
def job(corpus, tmp_path):
    (tmp_path / "job.toml").write_bytes(JOB.encode())
    return tmp_path / "job.toml"


def prompts(folder, count):
    (folder / "prompts.txt").write_text("".join(f"line {n:06}\n" for n in range(count)))
    return folder / "prompts.txt"


def test_the_winner_joins_the_users_text_and_the_output_is_untouched(job, out, tmp_path):
    pipeline("run", job)
    before, listing = times(out), sorted(tmp_path.iterdir())
    job.chmod(0o640)
    record = tune(job, "--budget", "3s")
    assert (record["schema"], record["benchmark"]) == (1, "tune")
    assert all({"mode", "rows", "errors", "samples_per_s"} <= set(it) for it in record["results"])
    best = winner(record)
    assert best["status"] == "ok" and 0 < best["errors"] < best["rows"]
    text = job.read_bytes().decode()
    assert text.startswith(JOB.replace("= 4 #", f"= {best['batch_size']} #"))
    assert tomllib.loads(text[1:])["workers"] == best["workers"]
    assert job.stat().st_mode & 0o777 == 0o640
    assert (times(out), sorted(tmp_path.iterdir())) == (before, listing)
    output, log = pipeline("run", job, "--tune")
    assert "already complete" in output and "Tried" not in log


def test_it_is_reported_and_traced_like_a_benchmark(job, tmp_path):
    page, trace = tmp_path / "tuned.html", tmp_path / "trace.json"
    record = tune(job, *QUICK, "--report", page, "--trace", trace)
    assert "Throughput by placement" in page.read_text() and "predicted to take" in page.read_text()
    assert "decode" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    (tmp_path / "tuned.json").write_text(json.dumps(record))
    pipeline("report", tmp_path / "tuned.json", "-o", tmp_path / "tuned.csv")
    tried = [it for it in record["results"] if it["status"] != "skipped"]
    assert len((tmp_path / "tuned.csv").read_text().splitlines()) == 1 + len(tried)


def test_a_winner_for_other_machines_stays_out_of_the_file(job):
    job.write_bytes(text := JOB.encode() + b'cluster = ["127.0.0.1:1"]')
    assert "another job" in pipeline("tune", job, *QUICK, "--workers", 0)[0]
    assert job.read_bytes() == text


@pytest.mark.quick
def test_a_tuned_run_writes_what_a_plain_one_does(corpus, out, tmp_path):
    flags = ("--where", "speaker <> 's1'", "--format", "webdataset")
    summary, log = pipeline("run", corpus.manifest, "-o", out, *flags, "--tune", *QUICK, "--json")
    assert json.loads(summary)["filtered"] == 10 and "predicted to take" in log
    run(corpus.manifest, tmp_path / "plain", *flags)
    assert contents(out) == contents(tmp_path / "plain")
    assert "holds another job" in refusal("run", corpus.manifest, "-o", out, "--tune", *QUICK)


def test_size_is_predicted_by_audio_where_the_input_is_sorted_by_length(corpus, out):
    sound = [record for row, record in enumerate(corpus.records) if row not in corpus.bad]
    manifest = write_csv(corpus.folder / "sorted.csv", [it for it in sound for _ in range(100)])
    flags = ("--feature-dim", 8, "--where", "speaker <> 's0'", "--shard-rows", 500)
    record = tune(manifest, "-o", out, *flags, "--budget", "2s", "--workers=0", "--batch-size=8")
    assert not out.exists()
    real = run(manifest, out, *flags)
    assert record["workload"]["input_rows"] == real["input_rows"]
    assert record["workload"]["decoded_rows"] == real["rows"]
    assert record["workload"]["audio_s"] == pytest.approx(real["audio_s"], rel=0.05)
    assert record["prediction"]["output_bytes"] == pytest.approx(real["bytes"], rel=0.1)
    assert {(it["workers"], it["batch_size"]) for it in record["results"]} == {(0, 8)}


def test_cost_starvation_and_projections_follow_from_what_is_stated(job):
    stated = ("--price-per-hour", 36, "--storage-limit", "1kB", "--network-limit", "10Gbit")
    record = tune(job, *QUICK, *stated, "--step-time", "1us", "--dry-run")
    assert job.read_bytes().decode() == JOB
    prediction, projection, stages = record["prediction"], record["projection"], record["stages"]
    assert prediction["cost"] == pytest.approx(prediction["wall_s"] / 100)
    assert record["training"]["starves"] and record["training"]["waiting"] > 0.9
    assert projection["is_projection"] and projection["saturates_first"] == "storage"
    read = sum(path.stat().st_size for path in job.parent.glob("data/clips/*"))
    assert stages["read_bytes_per_row"] * 40 == pytest.approx(read, rel=0.01)
    for row in projection["rows"][2:]:
        moved = read + prediction["output_bytes"]
        assert row["wall_s"] - prediction["setup_s"] == pytest.approx(moved / 1000, rel=0.01)
    text = pipeline("tune", job, *QUICK, "--step-time", "1h", "--dry-run")[0]
    assert "will not starve" in text and "Projections, not measurements" in text
    assert "1,000" in text and "No --network-limit or --storage-limit" in text


@pytest.mark.alone
def test_a_model_with_a_cost_for_each_batch_gets_larger_ones(tmp_path, out):
    model = (*stage("Overhead", pause=0.1), "--replicas=1", "--device=cpu")
    saved = tmp_path / "jobs/tuned.toml"
    saved.parent.mkdir()
    source = prompts(tmp_path, 128).name
    record = tune(source, "-o", "out", *model, "--budget=10s", "--save", saved, cwd=tmp_path)
    size = winner(record)["batch_size"]
    assert 0 not in record["tied"] and record["advised"] == record["winner"]
    assert size > 4 and record["feeding"]["decode_cores_per_gpu"] is None
    assert record["stages"]["model_s_per_row"] >= 0.1 / size
    pipeline("run", saved)
    assert max(row["size"] for row in rows(out)) == size


@pytest.mark.alone
def test_a_job_that_no_placement_speeds_up_stays_as_it_is(tmp_path, out):
    """Its one row takes as long in a batch of any size."""
    model = (*stage("Overhead", pause=0.5), "--replicas=1", "--device=cpu")
    record = tune(prompts(tmp_path, 1), "-o", out, *model, "--budget=10s")
    assert (record["winner"], record["advised"]) == (0, 0) and len(record["tied"]) > 1
    assert "It is a tie" in record["recommendation"]
    assert "Nothing was clearly faster" in record["recommendation"]


def test_limits_rule_out_the_faster_batches(tmp_path, out):
    model = (*stage("Overhead", pause=0.02, row_mb=100), "--replicas=1", "--device=cpu")
    record = tune(prompts(tmp_path, 12), "-o", out, *model, "--max-memory", "400MB")
    assert record["results"][0]["over"] == "--max-memory"
    assert winner(record)["batch_size"] < 4 and winner(record)["peak_memory_bytes"] <= 400e6


def test_a_limit_that_nothing_meets_changes_and_runs_nothing(job, out):
    assert "within --max-p99" in refusal("run", job, "--tune", *QUICK, "--max-p99", "1us")
    assert job.read_bytes().decode() == JOB and not out.exists()


@pytest.mark.alone
def test_a_batch_that_runs_out_of_memory_is_a_row_of_the_table(tmp_path, out):
    model = (*stage("Shout", fits=3), "--device=cpu")
    record = tune(prompts(tmp_path, 64), "-o", out, *model, "--budget=3s")
    assert record["results"][0]["status"] == "oom" and winner(record)["batch_size"] <= 3


def test_a_cluster_is_tuned_as_it_is(corpus, out, start_worker):
    urls = ",".join(start_worker().url for _ in range(2))
    record = tune(corpus.manifest, "-o", out, "--cluster", urls, *QUICK, "--price-per-hour", 3600)
    assert {(it["mode"], it["workers"]) for it in record["results"]} == {("lazy_cluster", None)}
    assert record["prediction"]["cost"] == pytest.approx(2 * record["prediction"]["wall_s"])


def test_mistakes_are_refused_before_anything_is_lost(job, corpus, out, tmp_path):
    (tmp_path / "other.toml").write_text("mine")
    assert "it exists" in refusal("tune", job, "--save", tmp_path / "other.toml")
    assert "--budget is for --tune" in refusal("run", job, *QUICK)
    assert "never runs the job" in refusal("run", job, "--tune", "--dry-run")
    assert "--output must be set" in refusal("tune", job, "-o", out, "--save", tmp_path / "b.toml")
    assert "expected a time" in refusal("tune", job, "--budget", "soon")
    assert "missing.csv" in refusal("tune", tmp_path / "missing.csv", "-o", out)
    assert "no row" in refusal("tune", job, "--where", "speaker = 'nobody'")
    bad = write_csv(corpus.folder / "bad.csv", [corpus.records[row] for row in corpus.bad])
    assert "every sampled row failed" in refusal("tune", bad, "-o", out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "job.toml", "other.toml"]
    assert job.read_bytes().decode() == JOB


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_it_leaves_nothing_behind(tmp_path, out, stop):
    source, model = prompts(tmp_path, 64), stage("Overhead", pause=30)
    process = start("tune", source, "-o", out, *model, env={"TMPDIR": str(tmp_path)})
    wait_until(lambda: list(tmp_path.glob(".pipeline-tune-*/__job/job.json")))
    process.send_signal(stop)
    finish(process, succeeds=False)
    wait_until(lambda: list(tmp_path.iterdir()) == [source], seconds=10)
