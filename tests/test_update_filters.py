"""`run --update` follows a changed `where`, without repeating the steps before it."""

import json
import random
import shutil

import pytest

from support import pipeline, refusal, rows, run, write_csv
from updating import STAGES, add_clip, counts, files, logged, model, take_calls, update

SMALL = "--shard-rows=8"


def ids(numbers):
    return {f"{row:03}" for row in numbers if row not in (7, 21)}


class JobFile:
    """A job whose steps are classes of update_stages.py, conditions, or whole tables."""

    def __init__(self, source, out, *flags):
        self.source, self.out, self.flags = source, out, [SMALL, *flags]
        self.path = out.with_name("job.toml")

    def write(self, steps):
        def table(step):
            if step.isalpha() and step[0].isupper():
                return f'model = "python:{STAGES}:{step}"'
            return step if step.startswith(("set =", "select =")) else f'where = "{step}"'

        tables = "".join(f"[[step]]\n{table(step)}\n" for step in steps)
        self.path.write_text(f'input = "{self.source}"\n{tables}')

    def update(self, *steps):
        """Holds the result to a fresh job, and returns the stages' calls."""
        self.write(steps)
        fresh = self.out.with_name("fresh")
        shutil.rmtree(fresh, ignore_errors=True)
        command = ["run", self.path, "--json", *self.flags, "--output"]
        updated = pipeline(*command, self.out, "--update", env=logged(self.out))[0]
        assert counts(json.loads(updated)) == counts(json.loads(pipeline(*command, fresh)[0]))
        assert files(self.out) == files(fresh)
        return take_calls(self.out)


@pytest.mark.parametrize(
    "flags",
    [[], ["--format=nemo"], ["--features=kaldi", "--placement=lazy_split"]],
    ids=["table", "nemo", "split"],
)
def test_a_filter_between_models_is_tightened_and_loosened(corpus, out, flags):
    job = JobFile(corpus.manifest, out, *flags)
    # Row n has 8000 + 400 n samples.
    job.update("Hear", "size >= 12000", "Later")
    assert job.update("Hear", "size >= 16000", "Later") == {}
    assert job.update("Hear", "size >= 10000", "Later") == {"later": ids(range(5, 20))}
    corpus.records.insert(0, add_clip(corpus, "top", samples=20000))
    write_csv(corpus.manifest, corpus.records)
    calls = job.update("Hear", "size >= 9200", "Later")
    assert calls == {"hear": {"top"}, "later": {"top", "003", "004"}}


@pytest.mark.parametrize(
    "flags", [[], ["--format=webdataset"], ["--embed-media"]], ids=["table", "tars", "embedded"]
)
def test_a_last_filter_is_added_changed_and_taken_away(corpus, out, flags):
    flags = [SMALL, *model("Hear"), *flags]
    run(corpus.manifest, out, *flags)
    for condition in ["size > 16000", "size > 12000", "duration < 1", "duration < 1.2", None]:
        last = [f"--where={condition}"] if condition else []
        assert update(corpus.manifest, out, *flags, *last)[1] == {}, condition


def test_rows_that_the_inputs_own_columns_dropped_are_made_when_they_pass(corpus, out):
    flags = [SMALL, *model("Hear")]
    run(corpus.manifest, out, *flags, "--where=speaker = 's0'")
    calls = update(corpus.manifest, out, *flags, "--where=speaker < 's2'")[1]
    assert calls == {"hear": ids(range(1, 40, 4))}
    assert update(corpus.manifest, out, *flags, "--where=speaker = 's1'")[1] == {}


def test_a_job_of_features_alone_decodes_only_the_rows_that_now_pass(corpus, out):
    run(corpus.manifest, out, SMALL, "--where=duration >= 1")
    summary = update(corpus.manifest, out, SMALL, "--where=duration >= 0.9")[0]
    assert summary["run"]["update"] == {"kept": 21, "made": 4, "removed": 0}
    assert summary["run"]["rows"] == 4


def test_the_parts_of_a_row_pass_later_steps_again_and_are_not_cut_again(corpus, out):
    job = JobFile(corpus.manifest, out, "--format=nemo")
    job.update("Cut", "number < 2", "Later")
    calls = job.update("Cut", "number < 3", "Later")
    assert set(calls) == {"later"}
    assert {part.split("#")[0] for part in calls["later"]} == ids(range(3, 40, 4))


def test_speech_is_made_again_only_for_rows_that_now_pass(tmp_path, out):
    prompts = write_csv(tmp_path / "p.csv", [{"id": n, "text": "x" * n} for n in range(1, 13)])
    job = JobFile(prompts, out)
    job.update("Speak", "Hear", "size > 4000")
    assert job.update("Speak", "Hear", "size > 7200") == {}
    assert job.update("Speak", "Hear", "size > 6400") == {"speak": {"9"}, "hear": {"9"}}


def test_random_filters_and_edits_end_as_a_fresh_job(corpus, out):
    dice, job = random.Random(5), JobFile(corpus.manifest, out, "--audio-format=wav")
    for turn in range(6):
        corpus.records.insert(dice.randrange(40), add_clip(corpus, f"n{turn}", 8000 + 900 * turn))
        write_csv(corpus.manifest, corpus.records)
        calls = job.update(
            'set = { speaker = "upper(speaker)" }',
            "Hear",
            f"size % {dice.randint(2, 7)} != 1 AND speaker != 'S{dice.randrange(4)}'",
            "Cut",
            'select = ["speaker", "number", "level"]',
            f"number != {dice.randrange(3)}",
            "Later",
            f"draw > {dice.randrange(500)} AND duration < {dice.choice([0.12, 1])}",
        )
        assert turn == 0 or calls.get("hear", set()) <= {f"n{turn}"}


def test_dropped_rows_are_out_of_sight_and_a_lost_checkpoint_costs_only_work(corpus, out):
    job = JobFile(corpus.manifest, out)
    job.update("Hear", "size >= 16000", "Later")
    assert len(rows(out)) == 21
    min(out.glob("__job/checkpoints/*")).write_bytes(b"spoilt")
    assert job.update("Hear", "size >= 15000", "Later")["hear"] == ids(range(8))
    assert len(list(out.glob("__job/checkpoints/*"))) <= 10


def test_a_retried_row_is_in_the_checkpoint_once(corpus, out):
    job = JobFile(corpus.manifest, out)
    job.update("Hear", "size >= 12000", "Later")
    corpus.mend()
    pipeline("run", job.path, SMALL, "--output", out)
    assert job.update("Hear", "size >= 10800", "Later") == {"later": {"007", "008", "009"}}


def test_a_filter_may_not_be_added_among_the_steps(corpus, out):
    job = JobFile(corpus.manifest, out)
    job.update("Hear", "Later")
    job.write(["Hear", "size > 1", "Later"])
    assert "holds another job" in refusal("run", job.path, "--output", out, "--update")
