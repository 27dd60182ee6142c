"""Records for the tests of reports, and a reader of their plots."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

from support import pipeline, run, stage, write_csv

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)<\\script>\"'&amp;"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# Words from the title of each plot that a benchmark has.
TITLES = {
    "lazy": "Throughput by placement|Eager against lazy|Where the time|against memory|the floor",
    "placement": "Throughput by placement|against latency|against memory|Where the time|the floor",
    "concurrency": "by strategy|against latency|against memory|first audio",
    "rtf": "by execution mode|Where the time|the floor|against memory",
    "streaming": "first audio|by batch size|against latency|against memory",
    "throughput": "Where the time|each request",
}


@dataclass
class Plot:
    texts: list
    bars: list
    colours: list


def plots(page, every=2):
    """A page has each plot twice, and the wide one first."""
    found = []
    for svg in re.findall(r"<svg.*?</svg>", page, re.DOTALL)[::every]:
        tree = ElementTree.fromstring(svg)
        bars = [it for it in tree.findall("{*}rect") if it.get("height") == "16"]
        texts = [it.text.strip() for it in tree.findall("{*}text")]
        widths = [int(it.get("width")) for it in bars]
        found.append(Plot(texts, widths, [it.get("fill") for it in bars]))
    return found


def report(folder, *sources, kind="html"):
    pipeline("report", *sources, "--output", folder / f"report.{kind}")
    return (folder / f"report.{kind}").read_text()


def make_records(folder, manifest):
    """NAME.json and NAME.html, for each benchmark."""
    once, speaker = ["--trials", 1], stage("Speaker", frames=3)
    benchmarks = {
        "lazy": ["--lazy", "--n-samples", 16, "--trials", 3, "--workers", 0],
        "placement": [manifest, *stage("Measure"), "--n-samples", 10, "--epochs", 1, *once]
        + ["--modes", "model_only,lazy_local,eager_local", "--batch-size", 4],
        "concurrency": [*stage("Noise"), "--modes", "batch", "--batch-size", "1,4", *once],
        "rtf": [*speaker, "--modes", "plain,fast", "--weights", "random", "--text", HOSTILE],
        "streaming": [*speaker, "--batch-sizes", "1,2", *once],
        "throughput": [*stage("Painter"), "--weights", "random", "--batch-size", 2],
    }
    for name, flags in benchmarks.items():
        command = ["bench", *([] if name == "lazy" else [name]), *flags, "--json"]
        record, _ = pipeline(*command, "--report", folder / f"{name}.html", env=NO_GPU)
        (folder / f"{name}.json").write_text(record)


def make_hostile_job(folder, corpus):
    rows = [record | {"id": HOSTILE, "text": HOSTILE} for record in corpus.records]
    rows[3]["path"] = f"{HOSTILE}.wav"
    run(write_csv(corpus.folder / f"{HOSTILE}.csv", rows), folder / "out", "--shard-rows", 8)
