"""`pipeline report` and `--report`: what the files say. `test_report_page.py` opens them."""

import csv
import json
import os
import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from peer_record import write_record
from reports import HOSTILE, TITLES, plots, report
from support import PIPELINE, pipeline, refusal, run, stage


def read(path):
    return json.loads(path.read_text())


def saved(folder, *values):
    (folder / "record.json").write_text("\n".join(map(json.dumps, values)))
    return folder / "record.json"


def lines(text):
    return list(csv.DictReader(text.splitlines(keepends=True)))


@pytest.mark.parametrize("name", TITLES)
def test_every_benchmark_reports_its_plots_and_marks_random_weights(benchmarked, name):
    found = plots((benchmarked / f"{name}.html").read_text())
    for plot, title in zip(found, TITLES[name].split("|"), strict=True):
        assert title in plot.texts[0]
        assert ("Random weights, for timing only" in plot.texts) == (name in ("rtf", "throughput"))


def test_bars_are_in_proportion_and_the_epochs_follow_from_the_rates(benchmarked, tmp_path):
    record = read(benchmarked / "lazy.json")
    record["results"] = [it for it in record["results"] if it["status"] == "ok"]
    eager, lazy, bare = record["results"]
    eager |= {"samples_per_s": 1000, "samples_per_s_with_fill": 250, "fill_s": 0.25}
    lazy["samples_per_s"], bare["samples_per_s"] = 200, 500
    for row in record["results"]:
        row |= {"rows": 10, "trials": []}
    page = report(tmp_path, saved(tmp_path, record))
    rates, *_, floor = plots(page)
    shares = [width / max(rates.bars) for width in rates.bars]
    assert shares == pytest.approx([0.25, 1, 0.2, 0.5], abs=0.005)
    # An epoch takes 50 ms or 10 ms, so the fill is paid off in 6.25.
    assert "eager_local takes 7 epochs to overtake lazy_local" in page
    assert "2.50×" in floor.texts and floor.bars[1] / floor.bars[0] == pytest.approx(1.5, abs=0.02)


def test_exports_have_the_records_figures_and_no_formulas(benchmarked, tmp_path):
    record = read(benchmarked / "concurrency.json")
    formulas = ["=1+1", "+1", "-1|x", "@SUM(A1)", "\t=1", HOSTILE]
    failed = [{"mode": it, "status": "error", "message": it} for it in formulas]
    source = saved(tmp_path, record | {"results": record["results"] + failed})
    found = lines(report(tmp_path, source, kind="csv"))
    for line, row in zip(found, record["results"], strict=False):
        assert float(line["rate"]) == pytest.approx(row["samples_per_s"])
        assert float(line["latency_p99_s"]) == pytest.approx(row["latency_s"]["p99"])
    for column in ("name", "message"):
        assert [it[column] for it in found[-6:]] == [*(f"'{it}" for it in formulas[:5]), HOSTILE]
    text = report(tmp_path, source, kind="md")
    assert "| \\=1+1 | error |" in text and "| \\-1\\|x | error |" in text
    assert not re.search(r"(?<!\\)<", text.partition("\n")[2])
    assert record["machine"]["cpu"].split()[0] in text and "bench concurrency" in text


def test_runs_of_one_workload_are_one_sweep(benchmarked, tmp_path):
    line = read(benchmarked / "throughput.json")["results"][0]["report"]
    larger = line | {"configuration": line["configuration"] | {"batch_size": 8}}
    (plot,) = plots(report(tmp_path, saved(tmp_path, line, larger), kind="svg"), every=1)
    assert {"batched, batch 2", "batched, batch 8", "Random weights, for timing only"} <= {
        *plot.texts
    }


def test_the_peers_plot_gives_multiples_of_the_best_other_loader(tmp_path):
    def runs(*rates):
        return [{"samples_per_s": it, "first_batch_s": 1, "peak_memory_bytes": 1e8} for it in rates]

    loaders = {"lazy_local": runs(8, 9, 20), "bare_loop": runs(99), "hf": runs(2), "ray": runs(3)}
    write_record(tmp_path / "peers.json", PIPELINE, {"rows": 1}, {"flac": loaders})
    (plot,) = plots(report(tmp_path, tmp_path / "peers.json", kind="svg"), every=1)
    assert "9.00 (3.0×)" in plot.texts and len(plot.bars) == 3


@pytest.mark.quick
def test_a_benchmark_that_no_release_has_gets_its_own_table_and_plots(tmp_path):
    column = {"heading": "swaps", "path": "work.swaps", "quantity": "count"}
    stages = [{"label": "comparing", "path": "work.compare_s"}]
    description = {
        "title": "bench sorting",
        "rate": {"path": "keys_per_s", "unit": "keys/s", "counts": "samples"},
        "columns": [column],
        "plots": [
            {"kind": "rates", "title": "Sorting speed", "note": ""},
            {"kind": "from_a_later_release"},
            {"kind": "stages", "axis": "time", "note": "", "stages": stages, "per": "one"},
        ],
    }
    results = [
        {"mode": mode, "status": "ok", "keys_per_s": rate, "work": {"swaps": 1234, "compare_s": 2}}
        for mode, rate in [("bubble", 10), ("quick", 400), ("merge", 410)]
    ]
    busy = "The machine was busy."
    record = {"schema": 1, "benchmark": "sorting", "results": results, "warnings": [busy]}
    source = saved(tmp_path, record | {"description": description})
    page = report(tmp_path, source)
    rates, times = plots(page)
    assert {"Sorting speed", "10.0", "400, tied"} <= {*rates.texts} and "comparing" in times.texts
    assert "Choose quick, the simplest: 400 keys/s." in page and busy in page
    text = report(tmp_path, source, kind="md")
    assert "| name | keys/s | swaps |" in text and "| bubble | 10.0 | 1,234 |" in text
    assert f"**{busy}**" in text
    found = [
        (it["rate"], it["rank"], it["warnings"])
        for it in lines(report(tmp_path, source, kind="csv"))
    ]
    assert found == [("10", "", busy), ("400", "tied", busy), ("410", "tied", busy)]
    assert pipeline("compare", source, source)[0].count("within noise  keys/s") == 3


def test_compared_plots_share_their_axis_and_a_mode_keeps_its_colour(tmp_path):
    def record(**rates):
        results = [{"mode": it, "status": "ok", "samples_per_s": rates[it]} for it in rates]
        return {"schema": 1, "benchmark": "placement", "results": results}

    source = saved(tmp_path, record(aa=400, bb=200), record(bb=100, cc=200))
    first, second = plots(report(tmp_path, source))
    shares = [width / first.bars[0] for width in first.bars + second.bars]
    assert shares == pytest.approx([1, 0.5, 0.25, 0.5], abs=0.005)
    assert first.colours[1] == second.colours[0] and len({*first.colours, *second.colours}) == 3


def test_a_run_beside_a_busy_process_says_so_in_its_table_record_and_report(tmp_path):
    on_one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = ["bench", "concurrency", *stage("Noise", pause=0.3), "--modes", "serial"]
    command += ["--requests", 2, "--trials", 2]
    neighbour = subprocess.Popen([*on_one_cpu, sys.executable, "-c", "while True: pass"])
    try:
        table, _ = pipeline(*command, "--report", tmp_path / "busy.html", prefix=on_one_cpu)
        record = json.loads(pipeline(*command, "--json", prefix=on_one_cpu)[0])
    finally:
        neighbour.kill()
        neighbour.wait()
    assert 0.3 < record["other_load"] <= 1
    for text in (table, record["warnings"][0], (tmp_path / "busy.html").read_text()):
        assert "The machine was busy: other processes took" in text


def test_a_job_records_its_progress_and_the_causes_of_its_errors(corpus, out, tmp_path):
    summary = run(corpus.manifest, out, "--shard-rows", 8, "--report", tmp_path / "new/job.html")
    moments = summary["run"]["progress"]
    assert (moments[0][1:], moments[-1][1:]) == ([0, 0], [40, 2]) and moments == sorted(moments)
    assert list(summary["causes"].values()) == [1, 1] and "clips" not in str(summary["causes"])
    progress, errors = plots((tmp_path / "new/job.html").read_text())
    assert progress.texts[0] == "Progress over time" and len(errors.bars) == 2
    (corpus.folder / corpus.records[7]["path"]).unlink()
    assert run(corpus.manifest, out, "--retry-errors")["causes"] == {"No such file or directory": 2}


def test_an_earlier_releases_job_and_a_bare_summary_still_give_a_report(corpus, out, tmp_path):
    summary = run(corpus.manifest, out)
    assert "data:image" not in report(tmp_path, saved(tmp_path, summary))
    del summary["causes"]
    kept = ("wall_s", "first_batch_s", "rows", "shards", "workers")
    summary |= {"run": {key: summary["run"][key] for key in kept}, "errors": 5}
    (out / "_summary.json").write_text(json.dumps(summary))
    page = report(tmp_path, out / "_summary.json")
    outcome, errors = plots(page)
    assert outcome.texts[0] == "What became of the rows" and page.count("data:image") == 4
    assert [round(width / errors.bars[0]) for width in errors.bars] == [1, 1, 3]
    assert run(corpus.manifest, out)["run"] is None
    (out / "_summary.json").unlink()
    assert "has not finished" in refusal("report", out, cwd=tmp_path)


def test_only_an_earlier_report_is_replaced_and_that_is_checked_first(benchmarked, corpus, out):
    before = corpus.manifest.read_bytes()
    for command in (
        ["report", benchmarked / "lazy.json", "-o"],
        ["run", corpus.manifest, "-o", out, "--report"],
    ):
        assert "no earlier report" in refusal(*command, corpus.manifest)
        assert ".html, .md, .csv or .svg" in refusal(*command, corpus.folder / "a.pdf")
    assert corpus.manifest.read_bytes() == before and not out.exists()
    outputs = [f"--output=r.{kind}" for kind in ("html", "md", "csv", "svg")]
    for name in ("lazy", "rtf"):
        pipeline("report", benchmarked / f"{name}.json", *outputs, cwd=corpus.folder)
    assert all("rtf" in it.read_text() for it in corpus.folder.glob("r.*"))
    assert "train.csv: it is not JSON" in refusal("report", corpus.manifest, cwd=corpus.folder)


def test_any_numbers_give_a_well_formed_page(benchmarked, hostile_job, tmp_path):
    draw = random.Random(5)

    def spoiled(value):
        if isinstance(value, dict):
            return {key: spoiled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [spoiled(item) for item in value]
        if isinstance(value, float) and draw.random() < 0.3:
            return draw.choice([0.0, -1.0, 1e-300, 1e-11, 1e14, 1e300, 1.0])
        return value

    sound = [
        read(path) for path in [*sorted(benchmarked.glob("*.json")), hostile_job / "_summary.json"]
    ]
    page = report(tmp_path, saved(tmp_path, *map(spoiled, sound * 5)))
    drawn = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    assert len(drawn) > 100 and not re.search(r'\b(NaN|inf)\b|width="-', "".join(drawn))
    assert all(ElementTree.fromstring(svg) is not None for svg in drawn)
