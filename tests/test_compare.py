"""`pipeline compare`, on real records with their figures set, so that no test rests on speed."""

import copy
import json
import subprocess
import sys

import pytest

from support import PIPELINE, ROOT, finish, pipeline, refusal, run, start

MODES = ["eager_local", "lazy_local"]
WOBBLE = [0.99, 1.01, 1.0, 0.98, 1.02]


@pytest.fixture(scope="module")
def real():
    flags = ["--modes", ",".join(MODES), "--n-samples", 16, "--trials", 3, "--json"]
    return json.loads(pipeline("bench", *flags)[0])


@pytest.fixture
def runs(real):
    def make(factors, lazy=1.0):
        records = [copy.deepcopy(real) for _ in factors]
        for number, (record, factor) in enumerate(zip(records, factors, strict=True)):
            record["started_unix_s"] += number
            for row, rate in zip(record["results"], [5000, 1000 * lazy], strict=True):
                row["samples_per_s"] = rate * factor
                row["trials"] = [{"wall_s": 48 / (rate * factor), "cpu_s": 1}] * 3
        return records

    return make


@pytest.fixture
def compare(tmp_path):
    def call(old, new, *flags, passes=True):
        paths = [tmp_path / "old.jsonl", tmp_path / "new.jsonl"]
        for path, records in zip(paths, (old, new), strict=True):
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        command = ["compare", *paths, "--fail-below", 0.95, *flags]
        found = json.loads(finish(start(*command, "--json"), passes)[0])
        assert found["passed"] == passes
        text, warnings = finish(start(*command), passes)
        verdicts = [row["verdict"] for row in found["results"]]
        return found | {"text": text, "stderr": warnings, "verdicts": verdicts}

    return call


@pytest.mark.quick
def test_a_record_is_as_fast_as_itself(real, compare):
    found = compare([real], [real])
    assert [(row["mode"], row["ratio"]) for row in found["results"]] == [(it, 1) for it in MODES]
    assert found["verdicts"] == ["within_noise"] * 2 and found["stderr"] == ""
    assert "assume that runs vary by 3.0%" in found["text"]


@pytest.mark.parametrize("factors", [[1], WOBBLE])
def test_a_slower_row_fails_the_gate_and_is_named(runs, compare, tmp_path, factors):
    found = compare(runs(factors), runs(factors, lazy=0.85), passes=False)
    assert found["verdicts"] == ["within_noise", "slower"]
    row = found["results"][1]
    assert row["low"] < row["ratio"] == pytest.approx(0.85) and 0.85 < row["high"] < 1
    assert (row["old"]["runs"], row["is_noise_assumed"]) == (len(factors), len(factors) == 1)
    assert found["text"].endswith("failed on 1 row:\n  lazy_local: 0.850\n")
    assert "slower" in pipeline("compare", tmp_path / "old.jsonl", tmp_path / "new.jsonl")[0]
    assert compare(runs(factors, lazy=0.85), runs(factors))["verdicts"][1] == "faster"


def test_a_sure_but_small_loss_passes(runs, compare):
    steady = [1, 1.001, 0.999, 1.0005]
    assert compare(runs(steady), runs(steady, lazy=0.97))["verdicts"][1] == "slower"


def test_steady_trials_do_not_hide_that_runs_vary(runs, compare):
    wild = [0.8, 1.0, 1.2]
    assert "passes as noise" in compare(runs(wild), runs(wild, lazy=0.9))["stderr"]
    assert "passes as noise" in compare(runs([1]), runs([0.85]), "--noise", "10%")["stderr"]
    copies = compare(runs([1]) * 3, runs([0.94]) * 3)
    assert copies["results"][0]["old"]["runs"] == 1 and "is a copy of" in copies["stderr"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"status": "error", "message": "it \x1b[2J broke"}, "error: it \\u{1b}[2J broke"),
        ({"status": "oom", "message": "too large"}, "oom: too large"),
        ({"status": "skipped", "message": "no workers"}, "skipped: no workers"),
        ({"samples_per_s": None}, "it has no rate"),
        ({"errors": 2}, "rose from 0 to 2"),
    ],
)
def test_a_row_that_failed_in_any_run_fails_the_gate(runs, compare, change, cause):
    new = runs(WOBBLE)
    new[3]["results"][1] |= change
    found = compare(runs(WOBBLE), new, passes=False)
    assert found["verdicts"] == ["within_noise", "failed"] and cause in found["text"]


def test_rows_that_come_and_go(runs, compare):
    [short], [skipped], [nothing] = runs([1]), runs([1]), runs([1])
    del short["results"][0]
    for row in [skipped["results"][0], *nothing["results"]]:
        row["status"] = "skipped"
    assert compare(runs([1]), [short], passes=False)["verdicts"] == ["missing", "within_noise"]
    assert compare([short], runs([1]))["verdicts"] == ["within_noise", "new"]
    assert compare([skipped], [skipped])["verdicts"] == ["not_run", "within_noise"]
    assert "nothing was compared" in compare([nothing], [nothing], passes=False)["text"]


def test_another_machine_workload_or_setting_is_named(real, runs, compare):
    [new] = runs([1])
    new["machine"]["cpu"], new["workload"]["rows"], new["results"][1]["threads"] = "Z80", 9, 99
    assert compare(runs([1]), [new])["warnings"] == [
        f"the machine differs: cpu {real['machine']['cpu']} → Z80",
        "the workload differs: rows 16 → 9",
        f"lazy_local was run differently: threads {real['results'][1]['threads']} → 99",
    ]


def test_two_workloads_in_one_file_are_kept_apart(runs, compare):
    def of(name, factor):
        [record] = runs([factor])
        record["workload"]["input"] = name
        return record

    old = [of("wav", 5), of("mp3", 1)]
    found = compare(old, [of("mp3", 0.5), of("wav", 5)], passes=False)
    failing = [row["name"] for row in found["results"] if row["fails_gate"]]
    assert failing == [f"{mode}, input mp3" for mode in MODES]
    assert compare(old, old[:1], passes=False)["verdicts"][2:] == ["missing"] * 2


@pytest.mark.quick
def test_jobs_and_folders(real, corpus, tmp_path, compare):
    job = run(corpus.manifest, tmp_path / "out")
    [row] = compare([job], [job])["results"]
    assert row["old"]["rate"] == pytest.approx(40 / job["run"]["wall_s"])
    finished = run(corpus.manifest, tmp_path / "out")
    assert "finished already" in compare([job], [finished], passes=False)["text"]
    (folder := tmp_path / "records").mkdir()
    assert "has no .json" in refusal("compare", folder, folder)
    (folder / "a.json").write_text(json.dumps(real), encoding="utf-16")
    assert "are of lazy and the new are of job" in refusal(
        "compare", folder, tmp_path / "new.jsonl"
    )
    (folder / "b.json").write_text(json.dumps(job))
    assert "lazy: eager_local" in pipeline("compare", folder, folder)[0]


def test_bad_files_and_flags_are_refused(tmp_path):
    (table := tmp_path / "table.txt").write_text("mode samples/s")
    assert "table.txt: it is not JSON" in refusal("compare", table, table)
    assert "gone.json" in refusal("compare", tmp_path / "gone.json", table)
    for flag, value in [("--fail-below", it) for it in (95, -1, "nan")] + [("--noise", 0.1)]:
        assert "expected" in refusal("compare", table, table, flag, value)


def test_the_gates_own_benchmark_runs():
    flags = ["--build", PIPELINE.parent, "--rounds", "1", "--runs", "2", "--clips", "2"]
    command = [sys.executable, ROOT / "benchmarks/gate.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count(" of 1 |") == 8, done.stderr
