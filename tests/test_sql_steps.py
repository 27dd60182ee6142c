"""`where`, `set` and `select` among models: in job files, flags and keywords."""

import json
import tomllib

import pipeline as package
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from kills import contents, survive_kills
from support import PIPELINE, ROOT, pipeline, refusal, rows, run, write_csv

MEASURE = f"python:{ROOT}/tests/stages.py:Measure"
SHOUT = f"python:{ROOT}/tests/stages.py:Shout"
NARRATOR = f"python:{ROOT}/tests/stages.py:Narrator"
SPY = """
class Spy:
    takes = "text"
    outputs = {"saw": str}

    def __init__(self, log):
        self.log = log

    def __call__(self, rows):
        with open(self.log, "a") as file:
            file.writelines(row["id"] + "\\n" for row in rows)
        return [f"{row['text']}|{row.get('speaker')}|{len(rows)}" for row in rows]
"""


def steps(*texts):
    return [word for text in texts for word in ("--step", text)]


def good(folder, column="id"):
    return [row[column] for row in rows(folder) if not row["error"]]


@pytest.fixture
def spy(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    return f"model python:{tmp_path}/spy.py:Spy option=log={tmp_path}/log"


@pytest.mark.quick
def test_a_file_flags_and_keywords_are_one_job(corpus, tmp_path, out):
    job = tmp_path / "job.toml"
    job.write_text(f"""
        input = "data/train.csv"
        output = "out"
        [[step]]
        where = "duration > 1"
        [[step]]
        model = "{MEASURE}"
        batch-size = 3
        [[step]]
        set = {{ text = "upper(text)", half = "samples / 2" }}
        [[step]]
        select = ["half", "speaker"]
        [[step]]
        where = "half > 5000"
    """)
    pipeline("run", job)
    assert good(out, "half") == [2000 + 100 * row for row in range(31, 40)]
    assert rows(out)[-1]["text"] == 'LINE 39, "É"'
    assert pq.read_table(out).column_names[:5] == ["id", "speaker", "input_text", "text", "half"]

    flags = [*steps("where duration > 1"), "--model", MEASURE]
    flags += steps("set text = upper(text), half = samples / 2", "select half, speaker")
    tables = tomllib.loads(job.read_text())["step"]
    # Each finds the job finished, so its steps are the same.
    assert run(corpus.manifest, out, *flags, "--where", "half > 5000")["run"] is None
    assert package.run(corpus.manifest, out, step=tables)["run"] is None

    summary = package.run(corpus.manifest, tmp_path / "again", step=tables, workers=1)
    assert "select half, speaker" in summary["run"]["command"]
    assert rows(tmp_path / "again") == rows(out)


@pytest.mark.parametrize(
    "placement",
    [
        [],
        ["--placement=eager_local"],
        ["--workers=2"],
        ["--placement=lazy_split"],
        ["--placement=eager_feed"],
    ],
)
def test_a_dropped_row_reaches_no_later_step(corpus, tmp_path, out, spy, placement):
    flags = steps(
        "where duration > 0.6",
        f"model {MEASURE}",
        "where samples % 1000 = 0",
        "set text = 'n' || samples, speaker = upper(speaker)",
        spy,
    )
    summary = run(corpus.manifest, out, "--shard-rows=16", *flags, *placement)
    kept = range(5, 40, 5)
    assert sorted((tmp_path / "log").read_text().split()) == [f"{row:03}" for row in kept]
    seen = [saw.split("|")[:2] for saw in good(out, "saw")]
    assert seen == [[f"n{4000 + 200 * row}", f"S{row % 4}"] for row in kept]
    assert (summary["rows"], summary["errors"], summary["filtered"]) == (9, 2, 31)


def test_dropped_rows_take_no_place_in_a_models_batch(tmp_path, out, spy):
    source = write_csv(tmp_path / "m.csv", [{"id": row, "text": "a"} for row in range(640)])
    flags = steps("set n = CAST(id AS INT)", "where n % 40 = 0", f"{spy} batch-size=16")
    run(source, out, "--shard-rows=640", "--max-wait=5000", *flags)
    assert good(out, "saw") == ["a|None|16"] * 16


@pytest.mark.quick
def test_set_replaces_the_exported_text(corpus, out):
    flags = ["--format=nemo", "--model", SHOUT, *steps("set text = shouted", "where id = '003'")]
    run(corpus.manifest, out, *flags)
    [line] = map(json.loads, (out / "_manifest.jsonl").read_text().splitlines())
    assert line["text"] == 'LINE 3, "É"'


@pytest.mark.quick
@pytest.mark.parametrize("last", ["where true", "select size, text"])
def test_setting_the_text_renames_no_other_output_in_an_export(corpus, out, last):
    run(corpus.manifest, out, "--format=nemo", *steps("set size = 1", "set text = id", last))
    first = json.loads((out / "_manifest.jsonl").read_text().splitlines()[0])
    assert (first["size"], first["text"]) == (1, "000")


def test_a_table_with_no_rows_gives_a_job_that_can_be_read(tmp_path, out):
    pq.write_table(pa.table({"n": pa.array([], pa.int8())}), tmp_path / "none.parquet")
    run(tmp_path / "none.parquet", tmp_path / "first", *steps("set a = n"))
    assert run(tmp_path / "first", out, *steps("set b = a"))["rows"] == 0
    assert pq.read_table(out).schema.field("b").type == pa.int8()
    assert run(tmp_path / "first", out, *steps("set b = a"))["run"] is None


def test_a_table_with_no_audio(tmp_path, out):
    records = [{"id": f"r{n}", "a": n, "b": n % 3, "duration": n} for n in range(7)]
    flags = steps("where duration > 1", "set q = a / b, c = coalesce(nullif(b, 2), -1)")
    summary = run(write_csv(tmp_path / "m.csv", records), out, *flags)
    assert [(row["q"], row["c"]) for row in rows(out) if not row["error"]] == [
        (1, -1),
        (4, 1),
        (2, -1),
    ]
    assert summary["errors"] == 2 and "step 1 (set): q: Divide by zero" in summary["failures"][0]


@pytest.mark.quick
@pytest.mark.parametrize("listed", ["train.csv", "clips"])
def test_durations_are_measured_though_no_step_hears_audio(corpus, out, listed):
    run(corpus.folder / listed, out, *steps("where duration > 1.4", "set ms = duration * 1000"))
    assert good(out, "ms") == pytest.approx([1425, 1450, 1475])
    assert "features" not in rows(out)[0]


def test_a_row_that_fails_after_its_long_clip_was_made_has_no_file(tmp_path, out):
    source = write_csv(tmp_path / "m.csv", [{"id": n, "text": "900"} for n in "0123"])
    for name, tested in {"early": "2", "late": "duration"}.items():
        flags = steps(
            f"model {NARRATOR}", "set n = 6 / CAST(id AS INT)", f"where n <> 3 AND {tested} > 1"
        )
        assert run(source, out / name, *flags)["errors"] == 1
        assert good(out / name) == ["1", "3"]
        lengths = [soundfile.info(file).duration for file in (out / name).rglob("*.wav")]
        assert lengths == [120, 120]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("where count(*) > 1", "count() is an aggregate"),
        ("set n = row_number() OVER ()", "n: row_number() is a window function"),
        ("where id IN (SELECT 1)", "it has a subquery (SELECT 1)"),
        ("where EXISTS (SELECT 1)", "it has a subquery"),
        ("where random() < 0.5", "random() would differ when the job resumes"),
        ("set t = now()", "now() would differ"),
        ("where transcribe(path) = 'a'", "transcribe() runs a model"),
        ("where audio_info(path) IS NULL", "audio_info() opens files"),
        ("where duration + 1", "not true or false"),
        ("where duration >", "Expected: an expression"),
        ("where text = 'a", "Unterminated string"),
        ("where id = $1", "nothing gives a value for $1"),
        ("where text->>'a' = '1'", "json_get(column, 'key')"),
        ("where md5(id) < '8'", "hash_fraction()"),
        ("set id = 1", "a column of the table's own"),
        ("no-such-step seconds=3", 'no step is registered as "no-such-step"'),
    ],
)
def test_what_a_step_cannot_do_is_said_plainly_before_any_model_loads(
    corpus, tmp_path, out, step, cause
):
    flags = steps(f"model {SHOUT} option=log={tmp_path}/log", step)
    [message] = refusal("run", corpus.manifest, "-o", out, *flags).splitlines()
    assert message.startswith("error: step 1") and cause in message
    assert "Error(" not in message and "{" not in message
    assert not (tmp_path / "log").exists() and not out.exists()


def test_sql_that_cannot_be_planned_is_named_and_not_dumped(corpus, out):
    message = refusal("run", corpus.manifest, "-o", out, "--where=text COLLATE de = 'a'")
    assert message == "error: --where: this kind of expression is not supported: Collate\n"


@pytest.mark.quick
def test_a_mistake_in_a_file_names_its_line(corpus, tmp_path):
    job = tmp_path / "job.toml"
    start = f'input = "data/train.csv"\noutput = "out"\n\n[[step]]\nmodel = "{SHOUT}"\n\n[[step]]\n'
    causes = {
        f'where = "peak > 1"\n[[step]]\nmodel = "{MEASURE}"': "duration. A later step makes it",
        'where = "lowr(text) = text"': "lowr",
        'set = { a = "sqrt(text, 2)" }': "sqrt",
        'where = "true"\nworkers = 1': '"workers" is no setting',
        'filter = "true"': "it needs one of use, model, where, set, select",
    }
    for step, cause in causes.items():
        job.write_text(start + step)
        [message] = refusal("run", job).splitlines()
        assert "job.toml: line 7: step 1" in message and cause in message
        assert "DataFusion" not in message


@pytest.mark.quick
def test_keywords_are_checked_in_python(corpus, out):
    with pytest.raises(TypeError, match="step 1.*devise"):
        package.run(corpus.manifest, out, step=[{"where": "true"}, {"model": "m", "devise": "cpu"}])
    with pytest.raises(ValueError, match="step 0: it has both"):
        package.run(corpus.manifest, out, step=[{"where": "true", "select": ["id"]}])


@pytest.mark.quick
def test_a_job_refuses_to_resume_with_other_steps(corpus, out):
    secret = "where speaker <> 'https://host.invalid/a?sig=hunter2'"
    first = [secret, "set key = 1", "select key"]
    run(corpus.manifest, out, *steps(*first))
    assert run(corpus.manifest, out, *steps(*first))["run"] is None
    assert not any(b"hunter2" in file.read_bytes() for file in out.rglob("*.json"))
    others = {
        "step 1 (set key = 2)": [secret, "set key = 2", "select key"],
        "are now step 0 (set key = 1)": ["set key = 1", secret, "select key"],
        "a URL in a step's SQL": [secret.replace("hunter2", "other"), *first[1:]],
        "--where was not given": [*first, "where true"],
    }
    for cause, changed in others.items():
        message = refusal("run", corpus.manifest, "-o", out, *steps(*changed))
        assert "holds another job" in message and cause in message


def test_a_retry_filters_the_mended_rows(corpus, tmp_path, out):
    flags = steps(
        "where duration > 0.9", f"model {MEASURE}", "where samples < 9000", "set n = samples"
    )
    assert run(corpus.manifest, out, "--shard-rows=16", *flags)["errors"] == 2
    corpus.mend()
    summary = run(corpus.manifest, out, "--retry-errors", *flags)
    fresh = run(corpus.manifest, tmp_path / "fresh", "--shard-rows=16", *flags)
    assert contents(out) == contents(tmp_path / "fresh") and "021" in good(out)
    assert (summary["errors"], summary["filtered"]) == (0, fresh["filtered"])


@pytest.mark.parametrize("workers", [0, 2])
def test_kills(long_job, tmp_path, workers):
    flags = steps("where duration > 0.7", "set n = 100 / (length(id) - 5)", "where n > 0")
    command = [PIPELINE, "run", long_job.manifest, *long_job.flags, *flags, f"--workers={workers}"]
    assert survive_kills(command, tmp_path, kills=4, seed=workers) > 0


def test_tuning_saves_the_steps_and_keeps_them(corpus, tmp_path, out):
    job = tmp_path / "job.toml"
    flags = [*steps("where speaker = 's0'"), "--model", SHOUT, *steps("set text = shouted")]
    pipeline("tune", corpus.manifest, "-o", out, *flags, "--budget=2s", "--save", job)
    pipeline("tune", job, "--budget=2s")
    expected = [{"where": "speaker = 's0'"}, {"model": SHOUT}, {"set": {"text": "shouted"}}]
    assert tomllib.loads(job.read_text())["step"] == expected
    pipeline("run", job)
    assert good(out, "text") == [f'LINE {row}, "É"' for row in range(0, 40, 4)]


@pytest.mark.quick
def test_filters_alone_over_several_tables_with_no_audio(tmp_path):
    for name in "ab":
        write_csv(tmp_path / f"{name}.csv", [{"id": f"{name}{n}", "n": n} for n in range(3)])
    job = tmp_path / "job.toml"
    job.write_text('input = ["b.csv", "a.csv"]\noutput = "out"\n[[step]]\nwhere = "n > 0"')
    pipeline("run", job)
    assert good(tmp_path / "out") == ["b1", "b2", "a1", "a2"]
    inputs = [tmp_path / "b.csv", tmp_path / "a.csv"]
    typed = pipeline("run", *inputs, "-o", tmp_path / "out", "--step", "where n > 0")
    assert "already complete" in typed[0]
    summary = package.run(inputs, tmp_path / "again", step=[{"where": "n > 0"}])
    assert summary["run"]["command"][2:4] == list(map(str, inputs))
    assert "names its own inputs" in refusal("run", job, inputs[0])


@pytest.mark.quick
def test_a_filter_sees_what_was_set_after_an_output_has_taken_its_name(tmp_path, out):
    source = write_csv(tmp_path / "m.csv", [{"text": "a", "shouted": 1}])
    run(source, out, *steps("SET shouted = 2", f"model {SHOUT}", "WHERE input_shouted = 2"))
    assert good(out, "shouted") == ["A"]


def test_a_filter_on_duration_before_a_model_that_takes_text(corpus, out):
    run(corpus.manifest, out, "--step", "where duration > 1.46", "--model", SHOUT)
    assert good(out, "shouted") == ['LINE 39, "É"']


@pytest.mark.quick
def test_select_opens_files_only_for_a_duration_that_is_not_stated(corpus, tmp_path):
    stated = write_csv(tmp_path / "m.csv", [{"path": "gone.wav", "duration": 2, "other": 1}])
    run(stated, tmp_path / "stated", *steps("select duration, sample_rate"))
    assert good(tmp_path / "stated", "duration") == [2]
    run(corpus.manifest, tmp_path / "measured", *steps("select duration"))
    assert good(tmp_path / "measured", "duration")[:2] == [0.5, 0.525]


@pytest.mark.quick
def test_set_stores_values_of_many_types(corpus, out):
    values = {
        "[1, 2]": [1, 2],
        "named_struct('x', CAST(id AS VARCHAR))": {"x": "000"},
        "NULL": None,
        "string_to_array(speaker, 's')": ["", "0"],
        "arrow_cast(1, 'Int8')": 1,
        "wer(text, text)": 0,
        "hash_fraction(id) < 1": True,
        "map(['a'], [1])": [("a", 1)],
    }
    columns = {f"c{index}": sql for index, sql in enumerate(values)}
    package.run(corpus.manifest, out, step=[{"set": columns}], workers=1)
    assert [rows(out)[0][name] for name in columns] == list(values.values())
