"""`Flow.limit`, wherever it stands, and the work that it saves."""

import json
import random

import pipeline
import pytest

from support import ROOT, rows

STAGES = f"python:{ROOT}/tests/stages.py"


def numbers(count):
    return pipeline.read([{"id": str(n), "n": n} for n in range(count)])


def noting(log, result):
    """A step that writes down each row that it gets."""

    def note(row):
        with open(log, "a") as file:
            print(row["id"], file=file)
        return result(row)

    return note


def copies(row):
    return [{"copy": copy} for copy in range(row["n"] % 4)]


def test_limits_agree_with_slices_of_a_list():
    draw = random.Random(5)
    for _ in range(25):
        flow = numbers(200)
        expected = [{"id": str(n), "n": n} for n in range(200)]
        for kind in draw.choices(["limit", "limit", "filter", "split", "set"], k=5):
            if kind == "limit":
                count = draw.choice([0, 1, 7, 40, 150, 999])
                flow, expected = flow.limit(count), expected[:count]
            elif kind == "filter":
                period = draw.choice([2, 3, 7])
                flow = flow.filter(f"n % {period} = 1")
                expected = [row for row in expected if row["n"] % period == 1]
            elif kind == "set":
                flow = flow.with_column("n", "n + 1")
                expected = [row | {"n": row["n"] + 1} for row in expected]
            else:
                flow = flow.flat_map(copies, outputs={"copy": int})
                parts = [(row, copy) for row in expected for copy in range(row["n"] % 4)]
                expected = [row | {"id": f"{row['id']}#{copy}"} for row, copy in parts]
        assert flow.to_arrow().select(["id", "n"]).to_pylist() == expected, flow


@pytest.mark.parametrize("placement", [{}, {"workers": 2}])
def test_a_limit_does_little_more_than_it_must(tmp_path, placement):
    tested, scored, split = (tmp_path / name for name in ("tested", "scored", "split"))
    score = noting(scored, lambda row: {"score": 1})
    flow = numbers(5000).map(score, outputs={"score": int})
    assert flow.limit(3).count(**placement) == 3 and len(scored.read_text().split()) == 3

    scored.unlink()
    flow = numbers(5000).filter(noting(tested, lambda row: row["n"] % 10 == 9))
    assert flow.map(score, outputs={"score": int}).limit(4).count(**placement) == 4
    assert sorted(scored.read_text().split()) == ["19", "29", "39", "9"]
    tried = tested.read_text().split()
    assert 40 <= len(tried) == len(set(tried)) <= 80

    many = noting(split, lambda row: [{"copy": copy} for copy in range(100)])
    assert numbers(5000).flat_map(many, outputs={"copy": int}).limit(50).count(**placement) == 50
    assert split.read_text().split() == ["0"]


def test_a_limited_flow_writes_the_first_rows_of_the_whole_one(corpus, tmp_path):
    def halves(row):
        return [{"offset": start, "duration": 0.25} for start in (0.0, 0.25)]

    flow = pipeline.read(corpus.manifest).filter("speaker <> 's0'").flat_map(halves)
    flow.infer(f"{STAGES}:Measure").write(tmp_path / "whole")
    limited = flow.limit(13).infer(f"{STAGES}:Measure")
    assert limited.write(tmp_path / "some", workers=1)["errors"] == 2
    assert rows(tmp_path / "some") == rows(tmp_path / "whole")[:13]
    assert limited.write(tmp_path / "some")["run"] is None
    with pytest.raises(pipeline.Error, match="overwrite"):
        flow.limit(14).infer(f"{STAGES}:Measure").write(tmp_path / "some")

    pipeline.read(corpus.manifest).filter("duration > 0.9").limit(5).write(tmp_path / "features")
    pipeline.run(corpus.manifest, tmp_path / "all", where="duration > 0.9")
    assert rows(tmp_path / "features") == rows(tmp_path / "all")[:5]


def test_a_limited_job_notices_a_changed_source_and_is_updated(out):
    def flow(scale, least, count=3):
        source = pipeline.read([{"id": str(n), "n": scale * n} for n in range(20)])
        odd = source.with_column("m", "n + 1").select("m").filter("CAST(id AS INT) % 2 = 1")
        doubled = odd.limit(count).map(lambda row: {"twice": 2 * row["m"]})
        return doubled.filter(f"twice > {least}")

    flow(1, 0).write(out)
    assert [row["twice"] for row in rows(out)] == [4, 8, 12]
    with pytest.raises(pipeline.Error, match="update"):
        flow(10, 0).write(out)
    for arguments in [(10, 0), (10, 30), (10, 0, 5), (1, 5, 4)]:
        flow(*arguments).write(out, update=True)
        assert rows(out) == flow(*arguments).to_arrow().to_pylist()


def test_speech_that_was_checked_is_written_up_to_a_limit(out):
    prompts = pipeline.read([{"text": "x" * (n % 5 + 1)} for n in range(60)])
    checked = prompts.infer(f"{STAGES}:Tones").infer(f"{STAGES}:Measure").filter("peak > 0.12")
    assert checked.limit(3).write(out, format="nemo")["rows"] == 3
    written = [json.loads(line) for line in (out / "_manifest.jsonl").read_text().splitlines()]
    assert [row["text"] for row in written] == ["xxxx", "xxxxx", "xxxx"]
    samples, rate = pipeline.load(out / written[1]["audio_filepath"], sample_rate="native")
    assert rate == 24000 and samples.tolist() == [5 / 32] * 2400
