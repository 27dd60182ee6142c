"""Jobs, benchmarks and queries."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import _native
from ._errors import Error
from ._keywords import StrPath, json_of

SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
# Enough for a stopped job to tidy up.
STOPPING_SECONDS = 10
# Any user can read a command line, so the child reads its words from standard input.
PRIVATE_WORDS_FLAG = "--words-on-stdin"
KEYWORDS_FLAG = "--keywords"


def run(input: StrPath, output: StrPath | None = None, **flags: object) -> dict[str, Any]:
    """Runs or resumes a job, as `pipeline run` does, and returns its summary.

    `input` may be a job file. Rows that fail are counted in the summary. They raise `Error` only
    if no row succeeded, or if damage to the input hid an unknown number of rows.

    Each `model` is a name, or a dict of `model` and the settings that are that model's own.
    `step` lists steps of any kind in its place, as dicts like a job file's `[[step]]` tables.
    """
    return record_of(["run"], input, {"output": output, **flags})


def bench(
    input: StrPath | None = None, *, benchmark: str = "lazy", **flags: object
) -> dict[str, Any]:
    """Runs `pipeline bench --lazy`, or the named benchmark, and returns its record."""
    if benchmark != "lazy":
        return record_of(["bench", benchmark], input, flags)
    return record_of(["bench"], input, {"lazy": not flags.get("eager"), **flags})


def record_of(
    command: list[str], input: StrPath | None, flags: dict[str, object]
) -> dict[str, Any]:
    """In a process of its own, so that measurements leave ours out and signals stay ours."""
    import json
    import subprocess
    import tempfile

    from .__main__ import LIFELINE_VARIABLE

    given = {} if input is None else {"input": input}
    keywords = json_of({**flags, **given, "json": True})
    _native.check(command, keywords)
    words = [*command, KEYWORDS_FLAG, keywords]
    said: list[str] = []
    with tempfile.TemporaryFile() as printed:
        process = subprocess.Popen(
            [sys.executable, SCRIPT, words[0], PRIVATE_WORDS_FLAG],
            stdin=subprocess.PIPE,
            stdout=printed,
            stderr=subprocess.PIPE,
            env={**os.environ, LIFELINE_VARIABLE: "1"},
            encoding="utf-8",
            errors="replace",
        )
        with process:
            try:
                word_bytes = [list(os.fsencode(word)) for word in words[1:]]
                print(json.dumps(word_bytes), file=process.stdin, flush=True)
                for line in process.stderr or ():
                    said = [line] if line.startswith("error: ") else [*said[-19:], line]
                    print(line, end="", file=sys.stderr, flush=True)
                process.wait()
            finally:
                process.terminate()
                try:
                    process.wait(STOPPING_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
        printed.seek(0)
        if process.returncode:
            cause = "".join(said).strip().removeprefix("error: ")
            raise Error(cause or f"pipeline {command[0]} ended with status {process.returncode}")
        record: dict[str, Any] = json.load(printed)
        return record
