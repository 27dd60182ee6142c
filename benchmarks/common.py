"""What the benchmark scripts share. It needs only the standard library."""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def parser_for(description: str | None, *, needs_cache: bool = True) -> argparse.ArgumentParser:
    """With the two flags that benchmarks/run passes."""
    parser = argparse.ArgumentParser(
        description=description,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--build", type=Path, required=True, help="the folder that has pipeline")
    cache_help = "where corpora and outputs are kept" if needs_cache else argparse.SUPPRESS
    parser.add_argument("--cache", type=Path, required=needs_cache, help=cache_help)
    return parser


def output_of(*command: object, env: Mapping[str, str] | None = None, quiet: bool = True) -> str:
    """Exits if the command fails. If `quiet`, its standard error is shown only then."""
    words, errors = [str(word) for word in command], subprocess.PIPE if quiet else None
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=errors, text=True, env=env)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{(done.stderr or '')[-4000:]}")
    return done.stdout


def record_of(*command: object, env: Mapping[str, str] | None = None, quiet: bool = True) -> Record:
    return dict(json.loads(output_of(*command, "--json", env=env, quiet=quiet)))


def write_manifest(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_cycled(path: Path, clips: Sequence[Sequence[str]], rows: int) -> Path:
    """A manifest of so many rows, which goes round `clips`: their paths and texts."""
    return write_manifest(path, ("path", "text"), (clips[row % len(clips)] for row in range(rows)))
