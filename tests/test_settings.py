"""Flags, job files and keywords as one set of settings, and each model's own."""

import json
import os
import tomllib

import pipeline as package
import pytest

from kills import contents
from support import pipeline, refusal, rows, run, sql, stage

STAGES = """
import os


def ancestors():
    process = os.getpid()
    while process > 1:
        yield process
        with open(f"/proc/{process}/stat") as status:
            process = int(status.read().rsplit(")", 1)[1].split()[1])


class First:
    takes = "text"
    outputs = {"first": str}

    def __init__(self, tag="none"):
        self.facts = f"{tag} {' '.join(map(str, ancestors()))}"

    def __call__(self, rows):
        return [f"{len(rows)} {self.facts}" for row in rows]


class Second(First):
    outputs = {"second": str}


class Plain(First):
    outputs = {"plain": str}

    def __init__(self):
        super().__init__()
"""
FIRST, SECOND, PLAIN = (f"python:chain.py:{name}" for name in ("First", "Second", "Plain"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "chain.py").write_text(STAGES)
    (tmp_path / "prompts.txt").write_text("".join(f"line {n:02}\n" for n in range(30)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def seen(table, column):
    """A stage's largest batch, its tags, and the processes that it ran under."""
    facts = [row[column].split() for row in table]
    processes = {int(process) for words in facts for process in words[2:]}
    return max(int(words[0]) for words in facts), {words[1] for words in facts}, processes


def by_flags(urls):
    flags = ["--model", FIRST, "--model", SECOND, "--cluster", ",".join(urls), "--max-wait", 500]
    flags += ["--batch-size", 5, "--option", "tag=all", "--for", "First", f"workers={urls[0]}"]
    for setting in ("workers=1", "batch-size=2", "option=tag=own"):
        flags += ["--for", 1, setting]
    return flags


def by_keywords(urls):
    first = {"model": FIRST, "workers": [urls[0]]}
    second = {"model": SECOND, "workers": 1, "batch_size": 2, "option": {"tag": "own"}}
    shared = {"cluster": urls, "max_wait": 500, "batch_size": 5, "option": {"tag": "all"}}
    return {"model": [first, second], **shared}


def by_file(urls):
    return f"""
        input = "prompts.txt"
        cluster = {json.dumps(urls)}
        max-wait = 500
        batch-size = 5
        option = {{ tag = "all" }}

        [[step]]
        model = "{FIRST}"
        workers = ["{urls[0]}"]

        [[step]]
        model = "{SECOND}"
        workers = [1]
        batch-size = 2
        option = {{ tag = "own" }}
    """


def assert_placed(table, workers):
    first, second = (worker.pid for worker in workers)
    assert len(table) == 30
    size, tags, processes = seen(table, "first")
    assert (size, tags, processes & {first, second}) == (5, {"all"}, {first})
    size, tags, processes = seen(table, "second")
    assert (size, tags, processes & {first, second}) == (2, {"own"}, {second})


@pytest.mark.parametrize("way", ["flags", "file", "keywords"])
def test_two_models_run_on_their_own_workers_with_their_own_batches(folder, out, start_worker, way):
    workers = [start_worker(), start_worker()]
    urls = [worker.url for worker in workers]
    if way == "flags":
        run("prompts.txt", out, *by_flags(urls))
    elif way == "file":
        (folder / "job.toml").write_text(by_file(urls))
        run(folder / "job.toml", out, cwd="/")
    else:
        command = package.run("prompts.txt", out, **by_keywords(urls))["run"]["command"]
        assert "option=tag=own" in command
    assert_placed(rows(out), workers)
    # It is the same job however it was given, so there is nothing left to do.
    assert run("prompts.txt", out, *by_flags(urls))["run"] is None


def test_a_query_places_each_model_too(start_worker):
    workers = [start_worker(), start_worker()]
    urls = [worker.url for worker in workers]
    inferred = "SELECT infer(text) AS made FROM read_prompts('prompts.txt')"
    query = f"SELECT made['first'] AS first, made['second'] AS second FROM ({inferred})"
    assert_placed(sql(query, *by_flags(urls)), workers)
    assert_placed(package.sql(query, **by_keywords(urls)).to_pylist(), workers)


@pytest.mark.quick
def test_an_option_for_one_model_must_be_one_that_it_uses(out):
    job = ["run", "prompts.txt", "-o", out, "--model", FIRST, "--model", PLAIN]
    for own in ([], ["--for", "First", "option=tag=b"]):
        cause = refusal(*job, *own, "--for", "Plain", "option=tag=a")
        assert "tag is no option of" in cause and "Plain" in cause and "First" not in cause
    pipeline(*job, "--option", "tag=a")
    assert seen(rows(out), "first")[1] == {"a"}


def test_a_secret_of_one_model_is_not_recorded(out):
    secret = "hf_" + "x1" * 12
    typed = run("prompts.txt", out, "--model", FIRST, "--for", 0, f"option=tag={secret}")
    called = package.run("prompts.txt", "again", model={"model": FIRST, "option": {"tag": secret}})
    for summary in (typed, called):
        assert "option=tag=***" in summary["run"]["command"] and secret not in json.dumps(summary)


def test_tuning_saves_a_chain_as_steps_and_leaves_what_a_model_sets(folder):
    chain = ["--model", FIRST, "--model", SECOND, "--for", "Second", "batch-size=2"]
    (folder / "jobs").mkdir()
    pipeline("tune", "prompts.txt", "-o", "out", *chain, "--budget=2s", "--save=jobs/job.toml")
    pipeline("tune", "jobs/job.toml", "--budget=2s")
    saved = tomllib.loads((folder / "jobs/job.toml").read_text())
    assert [step.get("batch-size") for step in saved["step"]] == [None, 2]
    assert "batch-size" not in saved
    pipeline("run", "jobs/job.toml", "--max-wait=500")
    assert seen(rows(folder / "out"), "second")[0] == 2


def test_a_placement_is_a_flag_a_key_or_a_keyword(corpus, folder):
    model = stage("Measure")
    run(corpus.manifest, "plain", *model)
    summary = run(corpus.manifest, "flag", *model, "--placement", "eager_feed", "--max-cache=1MB")
    assert summary["rows"] == 40
    text = f'input = "{corpus.manifest}"\nmodel = "{model[1]}"\nplacement = "lazy_split"'
    (folder / "job.toml").write_text(text)
    run("job.toml", "key")
    package.run(corpus.manifest, "keyword", model=model[1], placement="eager_local")
    for name in ("flag", "key", "keyword"):
        assert contents(folder / name) == contents(folder / "plain")
    assert "needs 2 or more workers" in refusal("run", "job.toml", "-o", "one", "--workers=1")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"placement": "model_only"}, "writes nothing"),
        ({"placement": "lazy"}, "lazy_local, eager_local"),
        ({"placement": "lazy_local", "workers": 2}, "takes no --workers"),
        ({"max-cache": "1GB"}, "is for an eager"),
        ({"workers": 1, "cluster": "127.0.0.1:1"}, "cannot be used with"),
        ({"tls-ca": "a.pem"}, "is for --cluster"),
        ({"trace-limit": "1MB"}, "is for --trace"),
        ({"threads": 0}, "expected a whole number from 1 to 1024"),
        ({"wokers": 1}, "workers"),
    ],
)
def test_a_mistake_is_refused_alike_in_all_three(folder, out, settings, cause):
    flags = [f"--{key}={value}" for key, value in settings.items()]
    assert cause in refusal("run", "prompts.txt", "-o", out, *flags)
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (folder / "job.toml").write_text("\n".join(['input = "prompts.txt"', *lines]))
    assert cause in refusal("run", "job.toml", "-o", out)
    keywords = {key.replace("-", "_"): value for key, value in settings.items()}
    with pytest.raises((TypeError, ValueError, package.Error), match=cause):
        package.run("prompts.txt", out, **keywords)
    assert not out.exists()


def test_a_wrong_dict_or_benchmark_is_refused_before_anything_starts(out):
    with pytest.raises(ValueError, match='"devise" is no setting; did you mean "device"'):
        package.run("prompts.txt", out, model={"model": FIRST, "devise": "cpu"})
    with pytest.raises(ValueError, match="no command `pipeline bench speed`"):
        package.bench(benchmark="speed")
    with pytest.raises(ValueError, match="trials: expected a whole number"):
        package.bench(benchmark="rtf", trials=0)


@pytest.mark.parametrize("command", ["run", "tune", "sql", "inspect", "worker", "doctor"])
def test_help_fits_and_keeps_every_word(command):
    narrow = pipeline(command, "--help", env={"COLUMNS": "70"})[0]
    wide = pipeline(command, "--help", env={"COLUMNS": ""})[0]
    assert max(map(len, narrow.splitlines())) <= 70
    assert narrow.replace("\\\n", "").split() == wide.replace("\\\n", "").split()


def test_help_shows_only_the_flags_that_apply():
    shown = {name: pipeline(name, "--help")[0].split("Examples:")[0] for name in ("run", "tune")}
    assert "--dry-run" in shown["tune"] and "--dry-run" not in shown["run"]
    assert "--overwrite" in shown["run"] and "--overwrite" not in shown["tune"]


def test_tables_fit_and_lose_nothing(corpus):
    words = [f"word{n}" for n in range(30)]
    query = f"SELECT 123456789012 AS n, '{' '.join(words)}' AS words"
    corpus.mend()
    commands = [["sql", query], ["doctor"], ["inspect", corpus.manifest]]
    commands.append(["run", corpus.manifest, "-o", "a folder with a long name " * 3])
    printed = [pipeline(*command, env={"COLUMNS": "60"})[0] for command in commands]
    # A path is not broken, so that it can be copied.
    lines = [line for text in printed for line in text.splitlines() if os.sep not in line]
    assert max(map(len, lines)) <= 60
    assert {"123456789012", *words} <= set(printed[0].split())
