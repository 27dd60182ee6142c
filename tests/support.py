import csv
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
PIPELINE = Path(os.environ.get("PIPELINE_BINARY", RELEASE / "pipeline")).resolve()


def environment(extra=None):
    """Never the developer's own credentials or proxies."""
    own = ("AWS_", "PIPELINE_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
    kept = {k: v for k, v in os.environ.items() if not k.upper().startswith(own)}
    return kept | {"PIPELINE_PYTHON": sys.executable} | (extra or {})


def stage(name, **options):
    """The flags for a class in stages.py."""
    pairs = (word for key, value in options.items() for word in ("--option", f"{key}={value}"))
    return ["--model", f"python:{ROOT}/tests/stages.py:{name}", *pairs]


def start(*arguments, env=None, prefix=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [*prefix, PIPELINE, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(env), text=True, **options)


def start_python(code, *arguments, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, env=environment(env), text=True, **options)


def finish(process, succeeds=True):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert "panicked" not in err, err
    assert (process.returncode == 0) == succeeds, err
    return out, err


def pipeline(*arguments, **options):
    return finish(start(*arguments, **options))


def refusal(*arguments, **options):
    return finish(start(*arguments, **options), succeeds=False)[1]


def run(source, output, *flags, **options):
    return json.loads(pipeline("run", source, "--output", output, "--json", *flags, **options)[0])


def sql(query, *flags, **options):
    return json.loads(pipeline("sql", query, "--json", *flags, **options)[0])["results"]


def rows(folder):
    return pq.read_table(folder).to_pylist()


def features(row):
    return np.array(row["features"], dtype=np.float32)


def write_csv(path, records):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def wait_for_shards(folder, count=1):
    wait_until(lambda: len(list(folder.glob("*.parquet"))) >= count)


def as_if_from_the_first_release(out):
    """Its jobs have no revision. This one is also left unfinished."""
    file = out / "__job/job.json"
    job = json.loads(file.read_text())
    del job["revision"]
    file.write_text(json.dumps(job))
    (out / "_summary.json").unlink()
