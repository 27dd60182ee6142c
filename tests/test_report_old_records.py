"""Records that were saved before records described themselves."""

import csv
import json

import pytest

from reports import TITLES, plots, report
from support import ROOT, pipeline

STORED = ROOT / "fixtures/records/schema-1"
ALL_TITLES = TITLES | {
    "tune": "Throughput by placement|against latency|against memory",
    "job": "Progress over time|Errors by cause",
}


def lines(text):
    return list(csv.DictReader(text.splitlines(keepends=True)))


@pytest.mark.parametrize("name", ALL_TITLES)
def test_an_old_record_keeps_its_plots_finding_and_figures(tmp_path, name):
    source = STORED / f"{name}.json"
    found = plots(report(tmp_path, source))
    for plot, title in zip(found, ALL_TITLES[name].split("|"), strict=True):
        assert title in plot.texts[0]
    finding = json.loads(source.read_text()).get("recommendation") or ""
    assert " ".join(finding.split()) in report(tmp_path, source, kind="md").replace("\\", "")

    stored = lines((STORED / "figures.csv").read_text())
    expected = [line for line in stored if line["benchmark"] == name]
    assert expected
    for old, new in zip(expected, lines(report(tmp_path, source, kind="csv")), strict=True):
        assert list(new)[: len(old)] == list(old)
        for key in old.keys() - {"record"}:
            assert new[key] == old[key] or float(new[key]) == pytest.approx(float(old[key])), key


@pytest.mark.parametrize("name", TITLES)
def test_an_old_record_pairs_with_a_new_one_of_its_benchmark(benchmarked, name):
    paths = [STORED / f"{name}.json", benchmarked / f"{name}.json"]
    found = json.loads(pipeline("compare", *paths, "--json")[0])
    measured = [row for row in json.loads(paths[0].read_text())["results"] if row["status"] == "ok"]
    paired = [row for row in found["results"] if "ratio" in row]
    assert [row["mode"] for row in paired] == [row["mode"] for row in measured]
    assert {row["verdict"] for row in found["results"]}.isdisjoint({"missing", "new", "failed"})
