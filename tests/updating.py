"""What the tests of `--update` share: a job that is edited, and a fresh one to hold it to."""

import gzip
import itertools
import shutil

import numpy as np
import soundfile

from kills import contents
from support import ROOT, run

STAGES = ROOT / "tests/update_stages.py"
COUNTS = ["input_rows", "rows", "errors", "filtered", "warnings", "shards", "failures", "causes"]
NUMBERS = itertools.count()


def model(name):
    return ["--model", f"python:{STAGES}:{name}"]


def add_clip(corpus, name, samples=9000):
    """Writes a file, and returns a row for it."""
    noise = np.random.default_rng(next(NUMBERS)).integers(-9000, 9000, samples).astype(np.int16)
    soundfile.write(corpus.folder / f"clips/{name}.wav", noise, 16000)
    return {"id": name, "path": f"clips/{name}.wav", "text": f"new {name}", "speaker": "s1"}


def files(folder):
    """All that a reader may find, by value."""
    found = {str(path.relative_to(folder)): "" for path in folder.rglob("*") if path.is_file()}
    found = {name: "" for name in found if not name.startswith("__job/")} | contents(folder)
    if (cuts := folder / "_cuts.jsonl.gz").exists():
        found[cuts.name] = gzip.decompress(cuts.read_bytes()).replace(bytes(folder), b"")
    return found


def counts(summary):
    steps = [{**step, "seconds": None} for step in summary["steps"]]
    return {name: summary[name] for name in [*COUNTS, "audio_s"]} | {"steps": steps}


def assert_equal_to_fresh(source, out, summary, *flags):
    fresh = out.with_name("fresh")
    shutil.rmtree(fresh, ignore_errors=True)
    assert counts(summary) == counts(run(source, fresh, *flags))
    assert files(out) == files(fresh)
    assert not list(out.glob("__job/earlier-*"))


def logged(out):
    """The environment under which stages note their rows, beside `out`."""
    return {"CALLS": str(out.with_name("calls"))}


def take_calls(out):
    """The ids that each stage has been given since this was last asked."""
    log, calls = out.with_name("calls"), {}
    for line in log.read_text().splitlines() if log.exists() else []:
        stage, _, row = line.partition(" ")
        calls.setdefault(stage, set()).add(row)
    log.unlink(missing_ok=True)
    return calls


def update(source, out, *flags):
    """Updates a job and holds it to a fresh one. Returns its summary and its stages' calls."""
    summary = run(source, out, "--update", *flags, env=logged(out))
    assert_equal_to_fresh(source, out, summary, *flags)
    return summary, take_calls(out)
