"""What a job's summary says that each step did."""

import json
import random
import re

import pytest

from support import ROOT, pipeline, rows, run, stage, start, wait_for_shards, write_csv

STAGES = f"python:{ROOT}/tests/counted_stages.py"
WORDS = ["a", "to", "bad", "four", "seven"]


def table(count, seed=0):
    rng = random.Random(seed)

    def text():
        words = " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))
        return rng.choices([words, "-", "!"], [8, 1, 1])[0]

    return [{"id": f"{seed}-{n}", "text": text(), "score": rng.randrange(9)} for n in range(count)]


class Job:
    """A filter, a split, a step that may fail, and a filter on the parts."""

    def __init__(self, folder, records):
        self.folder, self.out, self.broken = folder, folder / "out", folder / "broken"
        self.broken.touch()
        self.records, self.least_letters, self.pause, self.site = records, 2, 0.0, ""

    def file(self):
        write_csv(self.folder / "rows.csv", self.records)
        (self.folder / "job.toml").write_text(f"""
            input = "rows.csv"
            output = "out"
            shard-rows = 10
            [[step]]
            where = "score > 1"
            [[step]]
            model = "{STAGES}:Words"
            [[step]]
            model = "{STAGES}:Spell"
            option = {{ broken = "{self.broken}", pause = {self.pause} }}
            {self.site}
            [[step]]
            where = "letters >= {self.least_letters}"
        """)
        return self.folder / "job.toml"

    def run(self, *flags):
        return json.loads(pipeline("run", self.file(), "--json", *flags)[0])

    def expected(self):
        texts = [record["text"] for record in self.records if record["score"] > 1]
        words = [word for text in texts if text not in "!-" for word in text.split()]
        spelt = [word for word in words if word != "bad" or not self.broken.exists()]
        kept = [word for word in spelt if len(word) >= self.least_letters]
        return [
            (len(self.records), len(texts), len(self.records) - len(texts), 0),
            (len(texts), len(words), texts.count("-"), texts.count("!")),
            (len(words), len(spelt), 0, len(words) - len(spelt)),
            (len(spelt), len(kept), len(spelt) - len(kept), 0),
        ]


def counts(summary):
    return [
        (step["took"], step["gave"], step["dropped"], step["failed"]) for step in summary["steps"]
    ]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, table(100))


@pytest.mark.quick
def test_every_kind_of_step_is_counted_and_a_retry_replaces_its_rows_counts(job):
    summary = job.run()
    assert counts(summary) == job.expected() and all(map(any, zip(*counts(summary), strict=True)))
    names = ["where score > 1", f"{STAGES}:Words", f"{STAGES}:Spell", "where letters >= 2"]
    assert [step["name"] for step in summary["steps"]] == names
    assert summary["rows"] - summary["errors"] == summary["steps"][-1]["gave"]
    assert job.run()["steps"] == summary["steps"]

    assert counts(job.run("--retry-errors")) == job.expected()
    job.broken.unlink()
    assert counts(job.run("--retry-errors")) == job.expected() != counts(summary)


@pytest.mark.parametrize("site", ["workers = [1]", 'workers = "client"'])
def test_counts_come_from_every_process_that_a_row_passes(job, site):
    job.site = site
    assert counts(job.run("--workers", 2)) == job.expected()


def test_a_killed_job_counts_each_row_once(job):
    job.pause = 0.01
    first = start("run", job.file())
    try:
        wait_for_shards(job.out)
    finally:
        first.kill()
    first.communicate()
    summary = job.run()
    assert 0 < summary["run"]["shards"] < 10 and counts(summary) == job.expected()


def test_an_update_ends_with_the_counts_of_a_fresh_job(job):
    job.run()
    job.records = table(7, seed=1) + job.records[:40] + job.records[45:]
    job.records[60]["text"] = "bad seven four"
    assert counts(job.run("--update")) == job.expected()
    job.least_letters = 4
    assert counts(job.run("--update")) == job.expected()
    job.least_letters = 1
    assert counts(job.run("--update")) == job.expected()


def test_a_steps_time_is_its_own_work_and_not_its_wait(job):
    job.pause = 0.01
    summary = job.run()
    _, _, slow, after = summary["steps"]
    assert job.pause * slow["took"] <= slow["seconds"] < summary["run"]["wall_s"]
    assert 0 < after["seconds"] < slow["seconds"] / 2 and summary["write_s"] > 0


def test_audio_that_cannot_be_decoded_fails_in_its_step_and_the_table_is_printed(corpus, out):
    flags = [*stage("Measure"), "--where", "is_long AND speaker <> 's0'"]
    printed, _ = pipeline("run", corpus.manifest, "-o", out, *flags)
    summary = run(corpus.manifest, out, *flags)
    kept = sum(row["error"] is None for row in rows(out))
    assert counts(summary) == [(30, 28, 0, 2), (38, kept, 38 - kept, 0)] and 0 < kept < 28
    assert summary["decode_s"] > 0
    assert re.search(
        r"^step +took +gave +dropped +failed +time\n.*Measure +30 +28 +0 +2 ", printed, re.M
    )
    assert "\ndecoding " in printed and "\nwriting " in printed
