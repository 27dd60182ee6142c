"""SQL's hashes and JSON functions, against Python's libraries and DuckDB."""

import hashlib
import json
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from support import refusal, rows, run, sql

pytestmark = pytest.mark.quick


def over(tmp_path, columns, expressions):
    """Each expression's values, over a table of those columns."""
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    listed = ", ".join(f"{expression} AS c{n}" for n, expression in enumerate(expressions))
    sql(f"COPY (SELECT {listed} FROM 't.parquet') TO 'result.parquet'", cwd=tmp_path)
    return list(pq.read_table(tmp_path / "result.parquet").to_pydict().values())


def fraction(text, seed=0):
    return (xxhash.xxh64_intdigest(text.encode(), seed) >> 11) / 2**53


def test_hashes_are_those_of_pythons_libraries(tmp_path):
    draw = random.Random(1)
    texts = ["".join(draw.choices("ab é雨\0", k=length)) for length in range(100)]
    encoded = [text.encode() for text in texts]
    columns = {"t": texts, "b": encoded, "d": pa.array(texts).dictionary_encode()}
    for name in columns:
        calls = [f"xxhash64({name})", f"hash({name}, 7)", f"hash_fraction({name}, 7)"]
        assert over(tmp_path, columns, [*calls, f"sha256({name})"]) == [
            [xxhash.xxh64_intdigest(data) for data in encoded],
            [xxhash.xxh64_intdigest(data, 7) for data in encoded],
            [fraction(text, 7) for text in texts],
            [hashlib.sha256(data).hexdigest() for data in encoded],
        ]


def test_a_number_is_hashed_as_its_digits_and_a_null_stays_null(tmp_path):
    numbers = {"n": pa.array([-7, None], pa.int8())}
    assert over(tmp_path, numbers, ["hash_fraction(n)", "hash(n) % 10 < 10", "sha256(NULL)"]) == [
        [fraction("-7"), None],
        [True, None],
        [None, None],
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("hash(1.5)", "write it as xxhash64(value [, seed])"),
        ("hash('a', 'b')", "the seed a whole number"),
        ("hash('a', -1)", "can't be negative"),
        ("sha256()", "write it as sha256(value)"),
        ("json_get_int(3, 'a')", "write it as json_get_int(json"),
        ("json_extract('{}', '$.a[*]')", "no wildcard"),
    ],
)
def test_a_wrong_call_says_how_to_write_it(call, message):
    assert message in refusal("sql", f"SELECT {call}")


def json_value(draw, depth):
    scalars = [None, True, False, 0, -(2**63), 2**53 + 1, 0.1, -2.5e-9, "", 'é "q"\n', "12"]
    if depth and draw.random() < 0.4:
        return [json_value(draw, depth - 1) for _ in range(draw.randrange(3))]
    if depth and draw.random() < 0.8:
        return {key: json_value(draw, depth - 1) for key in draw.sample("bac", draw.randrange(4))}
    return draw.choice(scalars)


MISSING = object()


def found(value, keys):
    for key in keys:
        try:
            value = value[key] if isinstance(value, dict | list) else MISSING
        except (LookupError, TypeError):
            return MISSING
    return value


@pytest.mark.parametrize(
    ("path", "keys"),
    [("'a'", ["a"]), ("'a', 0", ["a", 0]), ("'$.a.b'", ["a", "b"]), ("'$[-1]', 'c'", [-1, "c"])],
)
def test_json_functions_find_what_python_does(tmp_path, path, keys):
    draw = random.Random(2)
    documents = [json_value(draw, draw.randrange(1, 4)) for _ in range(3000)]
    values = [found(document, keys) for document in documents]
    oracles = {
        "json_get_str": lambda value: value if type(value) is str else None,
        "json_get_int": lambda value: value if type(value) is int else None,
        "json_get_float": lambda value: float(value) if type(value) in (int, float) else None,
        "json_get_bool": lambda value: value if type(value) is bool else None,
        "json_contains": lambda value: value is not MISSING,
        "json_length": lambda value: len(value) if type(value) in (list, dict) else None,
        "json_keys": lambda value: list(value) if type(value) is dict else None,
        "json_extract": lambda value: None if value is MISSING else json.dumps(value),
    }
    columns = {"j": [json.dumps(document) for document in documents]}
    results = over(tmp_path, columns, [f"{name}(j, {path})" for name in oracles])
    for (name, oracle), result in zip(oracles.items(), results, strict=True):
        assert result == list(map(oracle, values)), name
        assert len(set(map(repr, result))) > 1, name


def test_duckdbs_names_give_duckdbs_values(tmp_path):
    texts = ['{"a":{"b c":[1,"x",null]},"n":2.5}', '{"a":null}', "[1,2]", None]
    calls = [
        """json_extract_string(j, '$.a."b c"[1]')""",
        """json_extract_string(j, '$.a."b c"[#-1]')""",
        "json_extract_string(j, 'n')",
        "json_extract(j, '$.a')",
        """json_array_length(j, '$.a."b c"')""",
        "json_exists(j, '$.a')",
        "json_valid(j)",
    ]
    results = over(tmp_path, {"j": texts}, calls)
    theirs = duckdb.sql(f"SELECT {', '.join(calls)} FROM '{tmp_path}/t.parquet'").fetchall()
    assert list(zip(*results, strict=True)) == theirs


def test_nested_columns_are_json_and_broken_json_is_null(tmp_path):
    meta = [{"tags": ["a", 'q"'], "snr": 2.5}, {"tags": [], "snr": None}, None]
    columns = {"meta": meta, "broken": ['{"a": 1', "", "[" * 100_000]}
    calls = ["to_json(meta)", "json_get_str(meta, 'tags', 1)", "json_get(broken, 'a')"]
    written, tags, broken, valid = over(tmp_path, columns, [*calls, "json_valid(broken)"])
    assert [text and json.loads(text) for text in written] == meta
    assert (tags, broken, valid) == (['q"', None, None], [None] * 3, [False] * 3)


@pytest.mark.parametrize("workers", [[], ["--workers=2"]])
def test_a_jobs_steps_have_them_too(corpus, out, workers):
    corpus.mend()
    # A condition on `duration` waits for decoding, so it runs where that does.
    condition = "hash_fraction(id, 3) < 0.5 OR duration < 0"
    column = "set said = json_get_str(to_json(text)) || sha256(id) || CAST(duration > 0 AS VARCHAR)"
    run(corpus.manifest, out, "--where", condition, "--step", column, *workers)
    kept = [record for record in corpus.records if fraction(record["id"], 3) < 0.5]
    assert 10 < len(kept) < 30
    assert [row["said"] for row in rows(out)] == [
        record["text"] + hashlib.sha256(record["id"].encode()).hexdigest() + "true"
        for record in kept
    ]
