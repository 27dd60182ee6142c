"""A user's text becomes no formula in CSV, and drives no terminal."""

import csv
import json
import unicodedata
from xml.etree import ElementTree

import pipeline as package
import pytest

from reports import report
from support import pipeline, refusal, sql

ROWS = """SELECT column1 AS "=name", arrow_cast(column1, 'Dictionary(Int32, Utf8)') AS coded,
    column2 AS n, 'a' AS part
    FROM (VALUES ('=1+1', -1), ('@SUM(A1)', -2), ('- Hello', -3), (NULL, -4))"""
GUARDED = ["'=1+1", "'@SUM(A1)", "- Hello", ""]
CONTROLS = "a\x1b[31m\x00\x07\r\x9b\u202eb"


def written(folder):
    (path,) = (path for path in folder.rglob("*") if path.is_file())
    with open(path, newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    "statement",
    [
        "COPY ({}) TO 'a.csv'",
        "COPY ({}) TO 'a.txt' STORED AS CSV",
        "COPY ({}) TO 'folder/' STORED AS CSV",
        "COPY ({}) TO 'folder' STORED AS CSV PARTITIONED BY (part)",
        "CREATE TABLE t AS {}; COPY t TO 'a.csv'",
        "EXPLAIN ANALYZE COPY ({}) TO 'a.csv'",
        """CREATE TABLE s AS {};
           CREATE EXTERNAL TABLE t ("=name" TEXT, coded TEXT, n INT, part TEXT)
           STORED AS CSV LOCATION 'folder/'; INSERT INTO t SELECT * FROM s""",
    ],
)
def test_every_way_to_write_csv_guards_formulas_and_says_so(tmp_path, statement):
    _, warning = pipeline("sql", statement.format(ROWS), cwd=tmp_path)
    header, *lines = written(tmp_path)
    assert header[:3] == ["'=name", "coded", "n"] and "5 cells that a spreadsheet" in warning
    assert [line[:3] for line in lines] == [
        [text, text, str(-number)] for number, text in enumerate(GUARDED, 1)
    ]


def test_python_is_warned_of_guarded_formulas(tmp_path, caplog):
    package.sql(f"COPY ({ROWS}) TO '{tmp_path}/a.csv'")
    assert written(tmp_path)[1][0] == "'=1+1" and "spreadsheet" in caplog.text


def test_jsonl_and_parquet_are_exact(tmp_path):
    for name in ("a.jsonl", "a.parquet"):
        assert pipeline("sql", f"COPY ({ROWS}) TO '{name}'", cwd=tmp_path)[1] == ""
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])["=name"] == "=1+1"
    assert sql("SELECT * FROM 'a.parquet'", cwd=tmp_path)[0]["=name"] == "=1+1"


def controls_in(text):
    return {it for it in text if unicodedata.category(it) in ("Cc", "Cf")} - {"\n"}


def test_control_characters_are_spelled_out(corpus, out, tmp_path):
    records = [
        {"id": CONTROLS, "path": "clips/00.wav", "text": CONTROLS, CONTROLS: 1},
        {"id": "b", "path": f"{CONTROLS}.wav"},
    ]
    manifest = corpus.folder / "a\x1b[31m.jsonl"
    manifest.write_text("".join(json.dumps(record) + "\n" for record in records))
    printed = pipeline("run", manifest, "-o", out)
    printed += pipeline("inspect", manifest)
    printed += pipeline("sql", f"SELECT *, decode_error(audio) FROM read_manifest('{manifest}')")
    printed += (refusal("run", manifest.with_suffix(".csv"), "-o", out),)
    assert controls_in("".join(printed)) == set()

    failed = {"mode": CONTROLS, "status": "error", "message": CONTROLS}
    measured = {"mode": f"{CONTROLS}!", "status": "ok", "rows": 5, "samples_per_s": 4}
    record = {"schema": 1, "benchmark": "placement", "results": [failed, measured]}
    (tmp_path / "record.json").write_text(json.dumps(record))
    for kind in ("html", "md", "csv", "svg"):
        text = report(tmp_path, tmp_path / "record.json", out, kind=kind)
        assert controls_in(text) == set() and "u{1b}" in text, kind
    ElementTree.fromstring(text)
