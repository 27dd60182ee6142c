"""Runs one of the commands in a child process."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from . import _native
from ._errors import Error
from ._keywords import json_of

SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
# Enough for a stopped job to tidy up.
STOPPING_SECONDS = 10
# Any user can read a command line, so the child reads its words from standard input.
PRIVATE_WORDS_FLAG = "--words-on-stdin"
KEYWORDS_FLAG = "--keywords"


def record_of(command: list[str], flags: Mapping[str, object]) -> dict[str, Any]:
    """What `--json` prints. Measurements then leave our memory out, and signals stay ours."""
    import json
    import subprocess
    import tempfile

    from .__main__ import LIFELINE_VARIABLE

    keywords = json_of({**flags, "json": True})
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
