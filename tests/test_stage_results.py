"""A stage's results stay on their rows and keep their values, and its exceptions are shown."""

import json
import random
import struct

import pytest

from inline_stages import numbers, write_stage
from support import pipeline, refusal, rows, run, sql

KEPT = '[row for row in rows if row["text"] != "3"]'
SKIPS = {
    "plain generator": f'yield from (row["text"] for row in {KEPT})',
    "short list": f'return [row["text"] for row in {KEPT}]',
    "pairs": 'yield from ((i, r["text"]) for i, r in enumerate(rows) if r["text"] != "3")',
    "renumbered pairs": f'yield from enumerate(row["text"] for row in {KEPT})',
    "renumbered endings": (
        f'for i, r in enumerate({KEPT}): yield i, {{"echo": r["text"], "is_last": True}}'
    ),
    "filters in place": f'rows[:] = {KEPT}; return [row["text"] for row in rows]',
    "none": 'return [None if row["text"] == "3" else row["text"] for row in rows]',
    "one too many": 'for row in rows: yield from [row["text"]] * (1 + (row["text"] == "3"))',
    "bad index": 'for i, r in enumerate(rows): yield -1 if r["text"] == "3" else i, r["text"]',
    "mixed": 'for i, r in enumerate(rows): yield r["text"] if r["text"] != "3" else (i, OSError())',
}


@pytest.mark.parametrize("way", SKIPS)
def test_a_skipped_row_fails_and_shifts_no_other(tmp_path, out, way):
    run(numbers(tmp_path, 12), out, *write_stage(tmp_path, SKIPS[way]))
    assert [row["text"] for row in rows(out) if row["error"]] == ["3"]
    assert all(row["echo"] == row["text"] for row in rows(out) if not row["error"])


def test_a_skipped_row_shifts_no_ending_or_exception_in_sql(tmp_path):
    call = f"""
    for i, r in enumerate({KEPT}):
        yield i, ValueError("bad") if r["text"] == "5" else {{"echo": r["text"], "is_last": True}}
        yield i, "ignored"
    """
    query = f"SELECT text, infer(text) AS result FROM read_prompts('{numbers(tmp_path, 8)}')"
    found = sql(query, *write_stage(tmp_path, call))
    echoes = {row["text"]: row["result"].get("echo") for row in found}
    assert echoes == {text: None if text in "35" else text for text in "01234567"}


def test_a_generator_is_closed_once_all_its_rows_have_ended(tmp_path, out):
    call = """
    for i, r in enumerate(rows):
        yield i, {"echo": r["text"], "is_last": True}
    note("went on")
    """
    assert run(numbers(tmp_path, 4), out, *write_stage(tmp_path, call))["errors"] == 0
    assert not (tmp_path / "went on").exists()


@pytest.mark.parametrize(
    "call",
    [
        'rows.sort(key=lambda row: row["text"]); return [row["text"] for row in rows]',
        'rows.reverse(); yield from enumerate(row["text"] for row in rows)',
        'return [rows.pop()["text"] for _ in range(len(rows))]',
        'texts = [row["text"] for row in rows]; rows.reverse(); return texts',
    ],
)
def test_a_stage_that_rearranges_its_rows_still_gets_each_right(tmp_path, out, call):
    _, err = pipeline("run", numbers(tmp_path, 12), "-o", out, *write_stage(tmp_path, call))
    assert [row["echo"] for row in rows(out)] == [str(number) for number in range(12)]
    assert err.count("one row at a time") == 1


@pytest.mark.parametrize("results", ['{row["text"] for row in rows}', "dict(enumerate(rows))"])
def test_results_with_no_order_are_refused(tmp_path, results):
    flags = write_stage(tmp_path, f"return {results}")
    query = f"SELECT infer(text).error AS error FROM read_prompts('{numbers(tmp_path, 3)}')"
    assert ["should return a list" in row["error"] for row in sql(query, *flags)] == [True] * 3


def test_frames_in_two_parts_fail_their_row_and_a_reused_array_shifts_none(tmp_path, out):
    call = """
    if rows[0]["text"] == "2":
        yield from [(0, self.canvas), (0, self.canvas)]
        return
    for row in rows:
        self.canvas[:] = int(row["text"])
        yield self.canvas
    """
    init = 'import numpy; self.makes_frames = True; self.canvas = numpy.zeros((8, 8, 3), "u1")'
    flags = write_stage(tmp_path, call, "{}", init)
    run(numbers(tmp_path, 3), out, *flags, "--batch-size", 2)
    first, second, third = rows(out)
    assert (out / first["output_path"]).read_bytes() != (out / second["output_path"]).read_bytes()
    assert "frames twice" in third["error"]


def evaluated(tmp_path, out, kind, expressions):
    """The rows of a job whose one output is each expression in turn."""
    source = tmp_path / "expressions.txt"
    source.write_text("\n".join(expressions))
    call = 'import numpy as np; return [eval(row["text"], {"np": np}) for row in rows]'
    run(source, out, *write_stage(tmp_path, call, f'{{"value": {kind}}}'))
    return rows(out)


@pytest.mark.parametrize(
    ("kind", "stored", "refused"),
    [
        (
            "list",
            {"[1, 2**24, 2**40]": [1, 2**24, 2**40], "[np.int8(3), 2.0**70]": [3, 2**70]},
            ["[1, 2**24 + 1]", "np.array([2**24 + 1])", "np.array([0.5, 2**24 + 1])", "[2**70+1]"],
        ),
        ("float", {"2**53": 2**53, "2**60": 2**60}, ["2**53 + 1", "np.uint64(2**64 - 1)"]),
        ("int", {"-(2**63)": -(2**63), "np.int64(2**62+1)": 2**62 + 1}, ["2**63", "2.5", "True"]),
        (
            "list[int]",
            {"np.array([2**63 - 1])": [2**63 - 1], "[np.int32(7), 0]": [7, 0], "[]": []},
            ["[1.5]", "[2**63]", "[None]", "7"],
        ),
        ("list[float]", {"[0.1, 2**53 - 1]": [0.1, 2**53 - 1]}, ["[2**53 + 1]", "[np.nan]"]),
        ("list[str]", {"['a', '']": ["a", ""]}, ["'ab'", "[1]"]),
    ],
)
def test_a_whole_number_is_stored_exactly_or_fails_its_row(tmp_path, out, kind, stored, refused):
    found = evaluated(tmp_path, out, kind, [*stored, *refused])
    assert [row["value"] for row in found] == [*stored.values(), *[None] * len(refused)]
    assert all("its output value" in row["error"] for row in found[len(stored) :])


def test_a_list_takes_just_the_integers_that_32_bit_floats_hold(tmp_path, out):
    draw = random.Random(1)
    wholes = [draw.choice([1, -1]) * draw.getrandbits(25) << draw.randrange(60) for _ in range(300)]
    found = evaluated(tmp_path, out, "list", [f"[{whole}]" for whole in wholes])
    for whole, row in zip(wholes, found, strict=True):
        is_exact = struct.unpack("f", struct.pack("f", whole))[0] == whole
        assert row["value"] == ([whole] if is_exact else None)
        assert is_exact or "list[int]" in row["error"]


@pytest.mark.quick
def test_streamed_lists_are_joined_and_the_next_stage_sees_them_exactly(tmp_path, out):
    call = """
    for step in (1, 2):
        yield 0, {"ids": [2**60 + step], "words": [str(step)], "times": [step / 3], "warning": "w"}
    """
    kinds = '{"ids": list[int], "words": list[str], "times": list[float]}'
    (tmp_path / "next").mkdir()
    echo = 'return [repr([row["ids"], row["words"], row["times"]]) for row in rows]'
    flags = [*write_stage(tmp_path, call, kinds), *write_stage(tmp_path / "next", echo)]
    run(numbers(tmp_path, 1), out, *flags)
    [row] = rows(out)
    expected = [[2**60 + 1, 2**60 + 2], ["1", "2"], [1 / 3, 2 / 3]]
    assert [row["ids"], row["words"], row["times"]] == expected
    assert (row["echo"], row["warning"]) == (repr(expected), "w")


@pytest.mark.parametrize("others", [[7], [2**70 + 1]])
def test_large_integers_reach_a_stage_unrounded(tmp_path, out, others):
    values = [2**62 + 1, *others]
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"text": "a", "n": n}) + "\n" for n in values))
    run(source, out, *write_stage(tmp_path, 'return [str(row["n"]) for row in rows]'))
    assert [json.loads(row["echo"]) for row in rows(out)] == values


@pytest.fixture(params=["threads", "workers", "cluster"])
def placement(request, start_worker):
    if request.param == "cluster":
        return ["--cluster", start_worker().url]
    return ["--workers", 2] if request.param == "workers" else []


def test_a_traceback_is_shown_once_and_each_row_names_the_users_line(tmp_path, out, placement):
    call = """
    import json
    return [str(json.loads("{" * (int(row["text"]) % 2) + row["text"])) for row in rows]
    """
    flags = [*write_stage(tmp_path, call), "--shard-rows", 5, *placement]
    _, err = pipeline("run", numbers(tmp_path, 20), "-o", out, *flags)
    line = 1 + (tmp_path / "s.py").read_text().split("json.loads")[0].count("\n")
    assert err.count("Traceback (most recent call last)") == 1
    assert f's.py", line {line}' in err and 'json.loads("{"' in err and "<pipeline" not in err
    errors = [row["error"] for row in rows(out) if row["error"]]
    assert len(errors) == 10 and all(error.endswith(f"(s.py:{line})") for error in errors)


def test_an_exception_while_loading_shows_its_traceback(tmp_path, out, placement):
    flags = ["run", numbers(tmp_path, 1), "-o", out, *placement]
    err = refusal(*flags, *write_stage(tmp_path, "pass", init='{}["weights"]'))
    assert err.count("Traceback") == 1 and '{}["weights"]' in err
    assert "return )" in refusal(*flags, *write_stage(tmp_path, "return )"))


def test_a_secret_option_is_hidden_in_a_traceback(tmp_path, out):
    (tmp_path / "s.py").write_text(
        "class S:\n"
        "    def __init__(self, token): raise RuntimeError(f'{token} was refused')\n"
        "    def __call__(self, rows): pass\n"
    )
    flags = ["--model", f"python:{tmp_path}/s.py:S", "--option", "token=open-sesame"]
    err = refusal("run", numbers(tmp_path, 1), "-o", out, *flags)
    assert "Traceback" in err and "was refused" in err and "open-sesame" not in err
