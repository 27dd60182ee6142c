"""Long SQL works, or is refused at a stated limit. It never aborts the process."""

import subprocess
import sys

import pytest

from support import environment, finish, rows, run, start


def chain(term, joint, count):
    return f" {joint} ".join(term.format(number) for number in range(count))


def any_id(count):
    """True for the corpus's rows 000 to 009."""
    return chain("id = '00{}'", "OR", count)


def ask(query):
    """A command line has no room for the longest."""
    process = start("sql", "-", "--format=csv", stdin=subprocess.PIPE)
    out, err = process.communicate(query, timeout=120)
    assert process.returncode in (0, 1), err
    return out.splitlines()[-1] if process.returncode == 0 else err


WORKING = {
    "OR": (f"SELECT count(*) FROM range(9000) WHERE {chain('value = {}', 'OR', 8000)}", "8000"),
    "AND": (f"SELECT count(*) FROM range(2100) WHERE {chain('value <> {}', 'AND', 2000)}", "100"),
    "+": (f"SELECT {chain('value', '+', 400)} AS n FROM range(2)", "400"),
    "||": (f"SELECT length({chain('value::text', '||', 300)}) AS n FROM range(1)", "300"),
    "CASE": (f"SELECT CASE {chain('WHEN value = {0} THEN {0}', '', 2000)} END FROM range(8)", "7"),
    "UNION": (f"SELECT count(*) FROM ({chain('SELECT {} AS n', 'UNION ALL', 300)})", "300"),
    "IN": (f"SELECT count(*) FROM range(5) WHERE value IN ({chain('{}', ',', 20_000)})", "5"),
}


@pytest.mark.parametrize("name", WORKING)
def test_a_long_query_works(name):
    query, expected = WORKING[name]
    assert ask(query) == expected


DEEP_TYPE = "List(" * 20_000 + "Int32" + ")" * 20_000
REFUSED = {
    "OR": "SELECT " + chain("a = {}", "OR", 200_000),
    "+": "SELECT " + chain("1", "+", 90_000),
    "casts": "SELECT 1" + "::int" * 40_000,
    "IS NULL": "SELECT 1" + " IS NULL" * 90_000,
    "brackets": "SELECT " + "(" * 90_000 + "1" + ")" * 90_000,
    "calls": "SELECT " + "abs(" * 5000 + "1" + ")" * 5000,
    "subqueries": "SELECT * FROM (" * 5000 + "SELECT 1" + ")" * 5000,
    "CASE": "SELECT " + "CASE WHEN true THEN " * 2000 + "1" + " END" * 2000,
    "NOT": "SELECT " + "NOT " * 5000 + "true",
    "type": "SELECT NULL::int" + "[]" * 30_000,
    "type in text": f"SELECT arrow_cast(NULL, '{DEEP_TYPE}')",
    "type in dollars": f"SELECT arrow_cast(NULL, $${DEEP_TYPE}$$)",
    "type in escaped text": f"SELECT arrow_cast(NULL, E'{DEEP_TYPE}')",
    "type in a dictionary": f"SELECT arrow_cast(NULL, 'Dictionary(Int8, {DEEP_TYPE})')",
    "UNION": chain("SELECT {}", "UNION ALL", 30_000),
    "joins": "SELECT 1 FROM " + chain("t AS t{}", "CROSS JOIN", 5000),
    "WITH": "WITH " + chain("t{} AS (SELECT 1)", ",", 5000) + " SELECT 1",
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_query_past_a_limit_is_refused(name):
    assert "the limit is" in ask(REFUSED[name])


def test_a_mistake_at_the_end_of_a_long_query_is_an_error():
    assert "Expected" in ask("SELECT " + chain("1", "+", 90_000) + " +")


def test_a_long_query_writes_a_file(tmp_path):
    query = f"SELECT value FROM range(9) WHERE {chain('value % 9000 = {} + 5', 'OR', 2000)}"
    assert ask(f"COPY ({query}) TO '{tmp_path}/a.csv'") == "4"
    assert (tmp_path / "a.csv").read_text().split() == ["value", "5", "6", "7", "8"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_long_where_works(corpus, out, workers):
    is_short = f"{chain('num_samples', '+', 900)} < {900 * 10_000}"
    condition = f"({any_id(2000)}) AND {chain('num_samples > {}', 'AND', 2000)} AND {is_short}"
    run(corpus.manifest, out, "--where", condition, "--workers", workers)
    assert [row["id"] for row in rows(out) if not row["error"]] == [f"00{n}" for n in range(5)]


def test_a_where_past_a_limit_is_refused(corpus, out):
    job = start("run", corpus.manifest, "-o", out, "--where", chain("1", "+", 20_000) + " > 0")
    assert "the limit is" in finish(job, succeeds=False)[1] and not out.exists()


def test_python_takes_long_sql_on_a_small_stack(corpus):
    script = """
import sys, threading, pipeline
manifest, condition = sys.argv[1], sys.stdin.read()
def work():
    print(pipeline.sql(f"SELECT * FROM read_manifest('{manifest}') WHERE {condition}").num_rows)
    loader = pipeline.Loader(manifest, where=condition, on_error="skip")
    print(sum(len(batch["ids"]) for batch in loader))
threading.stack_size(1 << 20)
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""
    command = [sys.executable, "-c", script, corpus.manifest]
    options = {"env": environment(), "capture_output": True, "text": True, "timeout": 120}
    ended = subprocess.run(command, input=any_id(8000), **options)
    assert ended.stdout.split() == ["10", "9"], ended.stderr
