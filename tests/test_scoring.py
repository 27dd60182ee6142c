"""Error rates against jiwer, in SQL and Python."""

import dataclasses
import math
import random
import re

import jiwer
import pandas
import pipeline
import pyarrow as pa
import pytest

from support import ROOT, refusal, rows, run, sql, write_csv
from transcripts import misheard

COUNTS = ("hits", "substitutions", "deletions", "insertions")
UNITS = {
    "words": (pipeline.word_errors, jiwer.process_words),
    "characters": (pipeline.character_errors, jiwer.process_characters),
}


def counts(result):
    return {name: getattr(result, name) for name in COUNTS}


def short_pairs(count):
    """Few different words make many alignments equally good."""
    chance = random.Random(0)
    choices = ([0, 1, 5, 20, 70], [2, 5, 50], [0.05, 0.3, 1])
    return [misheard(chance, *map(chance.choice, choices)) for _ in range(count)]


@pytest.mark.quick
@pytest.mark.parametrize("unit", UNITS)
def test_each_pair_has_jiwers_counts(unit):
    ours, theirs = UNITS[unit]
    for pair in [*short_pairs(400), ("", "a b"), (" é  雨 ", "e 雨"), ("A, b", "a b")]:
        assert counts(ours(*pair, "none")) == counts(theirs(*pair)), pair


@pytest.mark.parametrize(("unit", "length"), [("words", 7000), ("characters", 2500)])
def test_texts_that_are_aligned_in_halves_have_jiwers_counts(unit, length):
    ours, theirs = UNITS[unit]
    chance = random.Random(1)
    for vocabulary, error_rate in [(2, 0.3), (3, 1), (5, 0.02), (5, 0.5), (500, 0.2)]:
        pair = misheard(chance, length, vocabulary, error_rate)
        assert counts(ours(*pair, "none")) == counts(theirs(*pair)), (vocabulary, error_rate)


def test_ten_hours_of_words_are_one_row():
    pair = misheard(random.Random(2), 100_000, 5000, 0.02)
    assert counts(pipeline.word_errors(*pair, "none")) == counts(jiwer.process_words(*pair))


@pytest.mark.quick
def test_sql_adds_up_each_group_as_jiwer_does():
    said, heard = map(list, zip(*short_pairs(300), strict=True))
    table = pa.table({"said": said, "heard": heard, "speaker": [row % 3 for row in range(300)]})
    query = """
        SELECT word_errors(said, heard, 'none') AS words, corpus_wer(said, heard) AS wer,
            character_errors(said, heard, 'none') AS characters, corpus_cer(said, heard) AS cer,
            word_errors(said, heard).rows AS scored
        FROM pairs GROUP BY speaker ORDER BY speaker
    """
    # With several partitions, partial counts are merged.
    for setting in ("", "SET datafusion.execution.target_partitions = 4;"):
        tables = {"pairs": pa.Table.from_batches(table.to_batches(7))}
        groups = pipeline.sql(setting + query, tables=tables).to_pylist()
        assert len(groups) == 3
        for speaker, group in enumerate(groups):
            texts = said[speaker::3], heard[speaker::3]
            words, characters = jiwer.process_words(*texts), jiwer.process_characters(*texts)
            assert group == {
                "words": counts(words) | {"rate": words.wer, "rows": 100},
                "characters": counts(characters) | {"rate": characters.cer, "rows": 100},
                "wer": words.wer,
                "cer": characters.cer,
                "scored": 100,
            }
            assert (pipeline.wer(*texts), pipeline.cer(*texts)) == (words.wer, characters.cer)
    query = "SELECT wer(said, heard) AS wer, cer(said, heard) AS cer FROM table_"
    assert pipeline.sql(query, tables={"table_": table}).to_pylist() == [
        {"wer": jiwer.wer(*pair), "cer": jiwer.cer(*pair)} for pair in zip(said, heard, strict=True)
    ]


@pytest.mark.quick
def test_missing_texts_are_left_out_and_no_rows_have_no_rate():
    said, heard = ["a b", None, "c", ""], ["a x", "d", None, "e"]
    expected = {"hits": 1, "substitutions": 1, "deletions": 0, "insertions": 1, "rows": 2}
    columns = (list, iter, pa.array, pandas.Series, lambda it: pandas.Series(it, dtype="string"))
    for column in columns:
        assert dataclasses.asdict(pipeline.word_errors(column(said), column(heard))) == expected
    assert math.isnan(pipeline.wer([], []))
    query = """
        SELECT word_errors(said, heard) AS counted,
            corpus_wer(said, heard) FILTER (WHERE said IS NULL) AS nothing FROM pairs
    """
    found = pipeline.sql(query, tables={"pairs": pa.table({"said": said, "heard": heard})})
    assert found.to_pylist() == [{"counted": expected | {"rate": 1.0}, "nothing": None}]


@pytest.mark.quick
def test_a_job_filters_by_each_rows_own_normalizer(tmp_path, out):
    pair = {"text": "Twenty colours", "heard": "20 colors"}
    records = [pair | {"id": name, "rules": name} for name in ("plain", "english", "basic")]
    source = write_csv(tmp_path / "pairs.csv", records)
    step = "set tidy = normalize_text(text, 'english')"
    run(source, out, "--step", step, "--where", "wer(text, heard, rules) = 0")
    assert [(row["id"], row["tidy"]) for row in rows(out)] == [("english", "20 colors")]
    assert sql(f"SELECT corpus_wer(text, heard) AS rate, wer(12, '12') AS n FROM '{out}'") == [
        {"rate": 1, "n": 0}
    ]


@pytest.mark.quick
def test_wrong_calls_are_refused_with_the_right_form(tmp_path, out):
    source = write_csv(tmp_path / "pairs.csv", [{"text": "a"}])
    job = ("run", source, "--output", out, "--step", "set heard = text", "--where")
    assert 'no normalizer "English"; choose' in refusal(*job, "wer(text, heard, 'English') < 1")
    assert "corpus_wer() is an aggregate" in refusal(*job, "corpus_wer(text, heard) < 1")
    assert not out.exists()
    for call, message in {
        "corpus_cer(text)": "write it as corpus_cer(reference, hypothesis [, normalizer])",
        "cer(text, text, 1)": "write it as cer(reference, hypothesis [, normalizer])",
        "word_errors(text, text, 'en')": 'there is no normalizer "en"',
        "corpus_wer(DISTINCT text, upper(text))": "takes no DISTINCT",
    }.items():
        assert message in refusal("sql", f"SELECT {call} FROM '{source}'")
    with pytest.raises(ValueError, match="2 references, but 1 hypotheses"):
        pipeline.wer(["a", "b"], "a")
    with pytest.raises(TypeError, match=r"hypotheses\[1\] must be a text or None, not int"):
        pipeline.cer(["a", "b"], ["a", 1])
    with pytest.raises(ValueError, match="there is no normalizer"):
        pipeline.wer([], [], "whisper")


@pytest.mark.quick
def test_the_manuals_examples_are_true(tmp_path):
    page = (ROOT / "docs/scoring.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    text = re.search(r"Makes of `(.*)`", page)[1]
    shown = re.findall(r"^\| `(plain|english|basic|none)`.*\| `(.*)` \|$", page, re.M)
    assert len(shown) == 4
    assert [(name, pipeline.normalize_text(text, name)) for name, _ in shown] == shown
    source = write_csv(tmp_path / "t.csv", [{"text": "two", "transcript": "2", "speaker": "a"}])
    run(source, tmp_path / "heard", "--where", "true")
    queries = re.findall(r'pipeline sql "(.*?)"', page, re.S)
    total, [speaker] = (sql(query, cwd=tmp_path) for query in queries)
    assert list(total[0].values()) == [0] and list(speaker.values()) == ["a", 0, 0, 0]
