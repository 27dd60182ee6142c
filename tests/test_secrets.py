"""Secrets in options and URLs reach nothing that is stored or printed."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support import environment, finish, pipeline, refusal, rows, run, start, write_csv

SECRET = "opensesame"
STAGE = """
class Caller:
    takes = "text"
    outputs = {"length": int}

    def __init__(self, api_key="", **others):
        self.api_key = api_key

    def __call__(self, rows):
        if any(row["text"] == "refused" for row in rows):
            raise ValueError(f"the server does not know {self.api_key}")
        return [len(self.api_key) for row in rows]
"""
MODEL = ["--model", "python:caller.py:Caller"]
KEY = ["--option", f"api_key={SECRET}"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "caller.py").write_text(STAGE)
    (tmp_path / "prompts.txt").write_text("a\nrefused\nb\nc\n")
    return tmp_path


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.quick
def test_a_job_keeps_no_secret_and_shows_other_options(folder, workers):
    options = [
        *KEY,
        f"--option=db=postgres://me:{SECRET}1@host/db",
        f"--option=endpoint=https://host/v1?sig={SECRET}2",
        f'--option=extra={{"Authorization": "Bearer {SECRET}3"}}',
        f"--option=cut=postgres://me:12/{SECRET}4@host/db",
        f"--option=spaced=postgres://me:{SECRET}5 x@host/db",
        f"--option=args=--api-key {SECRET}6",
        f"--option=hook=https://host/services/T0/{SECRET}7",
        f"--option=access_code={SECRET}8",
        f"--option=private={SECRET}9",
        "--option=task=translate",
        "--option=max_new_tokens=64",
    ]
    flags = ["--json", "--report=job.html", "--trace=trace.json", f"--workers={workers}"]
    printed = pipeline("run", "prompts.txt", "-o", "out", *MODEL, *options, *flags)
    assert SECRET not in "".join(printed) and holders(folder) == []
    assert json.loads(printed[0])["settings"]["models"][0]["options"] == {
        "api_key": "***",
        "db": "postgres://***@host/db",
        "endpoint": "https://host/v1?***",
        "extra": "***",
        "cut": "***",
        "spaced": "***",
        "args": "***",
        "hook": "https://host/***",
        "access_code": "***",
        "private": "***",
        "task": "translate",
        "max_new_tokens": "64",
    }
    table = rows(folder / "out")
    assert table[0]["length"] == len(SECRET) and "not know ***" in table[1]["error"]


def test_a_short_secret_is_hidden_in_a_stages_error(folder):
    summary = run("prompts.txt", "out", *MODEL, "--option=api_key=zq9Xk")
    assert "zq9Xk" not in json.dumps(summary)
    assert "not know ***" in rows(folder / "out")[1]["error"]


WATCHER = """
import os, subprocess

class Watcher:
    takes = "text"
    outputs = {"length": int}

    def __init__(self, api_key):
        self.length = len(api_key)
        process = str(os.getpid())
        while int(process) > 1:
            words = ["ps", "-ww", "-o", "ppid=", "-o", "args=", "-p", process]
            process, command = subprocess.check_output(words, text=True).split(maxsplit=1)
            with open("commands.txt", "a") as commands:
                commands.write(command)
            if "caller_script.py" in command:
                break

    def __call__(self, rows):
        return [self.length for row in rows]
"""


@pytest.mark.parametrize(
    ("call", "child"),
    [
        ("run('prompts.txt', 'out', workers=1", " run "),
        ("run('prompts.txt', 'out', tune=True, budget='2s'", " __trial "),
        ("bench(benchmark='concurrency', modes='batch', batch_size=1, trials=1", " bench "),
    ],
)
def test_python_puts_no_secret_on_a_command_line(folder, call, child):
    (folder / "watcher.py").write_text(WATCHER)
    flags = f"model='python:watcher.py:Watcher', option={{'api_key': '{SECRET}'}}"
    (folder / "caller_script.py").write_text(f"import pipeline; pipeline.{call}, {flags})")
    subprocess.run([sys.executable, "caller_script.py"], env=environment(), check=True, timeout=120)
    commands = (folder / "commands.txt").read_text()
    assert child in commands and SECRET not in commands


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_inspect_hides_a_rows_url(folder, flags):
    signed = f"https://me:{SECRET}@host.invalid/a.wav?sig={SECRET}"
    printed = "".join(pipeline("inspect", write_csv(folder / "a.csv", [{"path": signed}]), *flags))
    assert "host.invalid/a.wav?***" in printed and SECRET not in printed


@pytest.mark.parametrize("value", [f'"{SECRET}" x', f'"{SECRET}', SECRET])
def test_a_job_files_syntax_error_does_not_repeat_the_line(folder, value):
    (folder / "job.toml").write_text(f"[option]\napi_key = {value}\n")
    cause = refusal("run", "job.toml")
    assert "line 2, column" in cause and SECRET not in cause


def test_a_changed_secret_is_noticed_and_named(folder):
    job = ["run", "prompts.txt", "-o", "out", *MODEL]
    pipeline(*job, *KEY)
    pipeline(*job, *KEY)
    cause = refusal(*job, "--option", "api_key=another-key")
    assert "api_key" in cause and SECRET not in cause and "another-key" not in cause


def test_a_job_that_stored_its_secret_resumes_and_does_not_repeat_it(folder):
    run("prompts.txt", "out", *MODEL, *KEY, "--shard-rows=2")
    (job_file,) = (folder / "out/__job").glob("job*.json")
    for path in (job_file, folder / "out/_summary.json"):
        stored = json.loads(path.read_text().replace("***", SECRET))
        stored["settings"]["models"][0].pop("secret_digests", None)
        path.write_text(json.dumps(stored))
    pipeline("report", "out", "-o", "old.html", "-o", "old.md")
    assert SECRET not in json.dumps(run("prompts.txt", "out", *MODEL, *KEY))
    assert SECRET not in refusal("run", "prompts.txt", "-o", "out", *MODEL, "--option=api_key=b")
    sorted((folder / "out").glob("*.parquet"))[-1].unlink()
    assert run("prompts.txt", "out", *MODEL, *KEY)["rows"] == 4
    assert set(holders(folder)) <= {job_file.name}


def test_benchmarks_and_tune_keep_no_secret(folder):
    flags = ["--modes=batch", "--batch-size=1", "--trials=1", "--report=bench.md"]
    printed = pipeline("bench", "concurrency", *MODEL, *KEY, *flags, "--json")
    assert json.loads(printed[0])["workload"]["options"]["api_key"] == "***"
    (folder / "prompts.txt").write_text("a\n" * 50)
    flags = ["--option=task=translate", "--budget=2s", "--save=job.toml", "--json"]
    printed += pipeline("tune", "prompts.txt", "-o", "out", *MODEL, *KEY, *flags)
    assert "--option api_key=…" in printed[-1]
    assert "task=translate" in (folder / "job.toml").read_text()
    assert SECRET not in "".join(printed) and holders(folder) == []


def test_a_job_files_options_stay_in_that_file(folder):
    job = f'input = "prompts.txt"\nmodel = "{MODEL[1]}"\n[option]\napi_key = "{SECRET}"\n'
    (folder / "job.toml").write_text(job)
    run("job.toml", "out", "--report=job.md")
    assert holders(folder) == ["job.toml"]


def test_a_manifests_signed_urls_stay_out_of_the_summary_and_the_report(corpus, folder):
    signed = f"https://me:{SECRET}@host.invalid/a.wav?X-Amz-Signature={SECRET}"
    records = [{"id": "a", "path": "clips/00.wav"}, {"id": "b", "path": signed}]
    manifest = write_csv(corpus.folder / "signed.csv", [it | {"source": signed} for it in records])
    printed = pipeline("run", manifest, "-o", "out", "--report=job.html", "--json")
    assert "host.invalid/a.wav?***" in json.loads(printed[0])["failures"][0]
    assert SECRET not in "".join(printed)
    assert all(name.endswith((".parquet", ".csv")) for name in holders(folder))


def test_a_url_in_a_condition_is_hidden_and_still_compared(corpus, folder):
    condition = f"text <> 'https://host.invalid/a?sig={SECRET}' AND speaker = 's0'"
    flags = ["--workers=1", "--where"]
    for _ in range(2):
        assert run(corpus.manifest, "out", *flags, condition)["rows"] == 10
    assert holders(folder) == []
    other = condition.replace(SECRET, "another")
    assert "--where was" in refusal("run", corpus.manifest, "-o", "out", *flags, other)


@pytest.mark.parametrize(
    "arguments",
    [
        [f"https://me:{SECRET}@host.invalid/a.csv?sig={SECRET}"],
        [f"s3://me:{SECRET}@bucket/a.csv"],
        ["prompts.txt", f"--audio-root=s3://me:{SECRET}@bucket"],
        ["prompts.txt", *MODEL, "--cluster", f"http://:{SECRET}@127.0.0.1:1"],
        ["prompts.txt", *MODEL, f"--cluster=me:{SECRET}@127.0.0.1:1"],
    ],
)
def test_a_url_that_is_refused_is_not_repeated(folder, arguments):
    job = start("run", *arguments, "-o", "out", "--trace=trace.json")
    assert SECRET not in "".join(finish(job, succeeds=False))
    assert (folder / "trace.json").exists() and holders(folder) == []


class Refuser(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(400)

    do_HEAD = do_GET


def test_an_s3_endpoints_password_is_in_no_error():
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://me:{SECRET}@127.0.0.1:{server.server_port}"
        env = {"AWS_ENDPOINT_URL": endpoint, "PIPELINE_S3_CREDENTIALS": "anonymous"}
        query = "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 's3://bucket/a.parquet'"
        try:
            cause = refusal("sql", query, env=env)
        finally:
            server.shutdown()
    assert "***@127.0.0.1" in cause and SECRET not in cause
