"""SRT and VTT files, read back by other people's parsers."""

import html
import io
import json
import shutil
import tarfile

import av
import numpy as np
import pipeline
import pyarrow as pa
import pytest
import soundfile
import srt
import webvtt

from inline_stages import write_module
from kills import contents, survive_kills
from support import PIPELINE, refusal, rows, run, times

RATE = 8000
JOINER = "\u2060"
# A recording's level is its second's number, so the stage says which seconds it really hears.
LISTENER = """
import json
class stage:
    takes = "waveform"
    sample_rate = 8000
    outputs = {"segments": str}
    def __call__(self, rows):
        levels = [row["audio"].reshape(-1)[4000::8000] for row in rows]
        return [{"segments": json.dumps(list(map(cue, enumerate(row))))} for row in levels]
def cue(heard):
    at, level = heard
    return {"start": at + 0.25, "end": at + 0.75, "text": f"second {round(level * 64)}"}
"""


def record(path, seconds):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.repeat(np.arange(seconds) / 64, RATE), RATE)
    return path


def heard(*seconds):
    return [(1000 * second + 250, 1000 * second + 750, f"second {second}") for second in seconds]


def cues(path):
    """Each cue's start and end in milliseconds, and its text."""
    if path.suffix == ".srt":
        parsed = list(srt.parse(path.read_text()))
        assert [cue.index for cue in parsed] == list(range(1, len(parsed) + 1))
        found = [(cue.start, cue.end, cue.content.replace(JOINER, "")) for cue in parsed]
        return [(*(round(t.total_seconds() * 1000) for t in ends), text) for *ends, text in found]
    parsed = webvtt.read(path)
    found = [(cue.start_time, cue.end_time, html.unescape(cue.text)) for cue in parsed]
    return [
        (*(t.in_seconds() * 1000 + t.milliseconds for t in ends), text) for *ends, text in found
    ]


def subtitles(folder):
    root = folder / "_subtitles"
    files = {str(path.relative_to(root)): cues(path) for path in root.rglob("*") if path.is_file()}
    listed = map(json.loads, (folder / "_subtitles.jsonl").read_text().splitlines())
    assert sorted((line["path"], line["cues"]) for line in listed) == sorted(
        (f"_subtitles/{name}", len(found)) for name, found in files.items()
    )
    return files


def write_lines(path, records):
    path.write_text("".join(json.dumps(line) + "\n" for line in records))
    return path


@pytest.fixture
def listener(tmp_path):
    return write_module(tmp_path, LISTENER)


@pytest.fixture
def talks(tmp_path):
    for name, seconds in {"a/talk.wav": 7, "a/talk.flac": 2, "b/日本 語.v2.wav": 3}.items():
        record(tmp_path / "talks" / name, seconds)
    return tmp_path / "talks"


def all_of_talks(kind):
    seconds = {"a/talk.wav": 7, "a/talk.flac": 2, "b/日本 語.v2": 3}
    return {f"{name}.{kind}": heard(*range(count)) for name, count in seconds.items()}


@pytest.mark.quick
def test_segments_in_many_shards_make_one_file_and_the_folder_gives_the_other_format(
    talks, listener, out, tmp_path
):
    run(talks, out, *listener, "--format", "srt", "--segment", 2, "--shard-rows", 2)
    assert subtitles(out) == all_of_talks("srt")
    assert len(rows(out)) == 7 and "features" not in rows(out)[0]
    run(out, tmp_path / "web", "--format", "vtt")
    assert subtitles(tmp_path / "web") == all_of_talks("vtt")


def test_a_folder_of_features_knows_its_recordings(talks, listener, out, tmp_path):
    run(talks, out, *listener, "--features", "kaldi", "--segment", 2)
    run(out, tmp_path / "web", "--format", "vtt")
    assert subtitles(tmp_path / "web") == all_of_talks("vtt")


def test_parts_of_spans_in_any_order_have_the_recordings_times(tmp_path, listener, out):
    record(tmp_path / "long.wav", 40)
    record(tmp_path / "other.wav", 4)
    spans = [("long.wav", 30), ("other.wav", 0), ("gone.wav", 0), ("long.wav", 10)]
    lines = [{"audio_filepath": path, "offset": at, "duration": 4} for path, at in spans]
    source = write_lines(tmp_path / "spans.jsonl", lines)

    def cut(row):
        return [{"offset": 3.0, "duration": 1.0}, {"offset": 1.0, "duration": 1.0}]

    flow = pipeline.read(source).flat_map(cut, takes="waveform").infer(listener[1])
    assert flow.write(out, format="vtt", shard_rows=1, workers=2)["errors"] == 1
    assert subtitles(out) == {"long.vtt": heard(11, 13, 31, 33), "other.vtt": heard(1, 3)}


def test_audio_in_a_tar_or_a_table_is_named_by_its_member_or_its_id(tmp_path, listener, out):
    file = record(tmp_path / "clip.wav", 3).read_bytes()
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        for name in ("x/one.wav", "../../two.wav"):
            member = tarfile.TarInfo(name)
            member.size = len(file)
            tar.addfile(member, io.BytesIO(file))
    run(tmp_path / "all.tar", out, *listener, "--format", "srt")
    assert subtitles(out) == dict.fromkeys(["x/one.srt", "_/_/two.srt"], heard(0, 1, 2))

    table = pa.table({"id": ["1.2", "../b"], "audio": [{"bytes": file, "path": "same.wav"}] * 2})
    flow = pipeline.read(table).flat_map(lambda row: [{"offset": 2.0, "duration": 1.0}])
    flow.infer(listener[1]).write(tmp_path / "table", format="srt")
    assert subtitles(tmp_path / "table") == dict.fromkeys(["1.2.srt", "_/b.srt"], heard(2))


@pytest.mark.quick
def test_words_are_grouped_and_come_before_segments(tmp_path, out):
    said = ["So", "this", "is", "the", "first", "sentence.", "And", "then"]
    words = [{"word": word, "start": at / 2, "end": at / 2 + 0.4} for at, word in enumerate(said)]
    words.append({"word": "later", "start": 9.0, "end": 9.5})
    line = {"offset": 3600.5, "words": words, "segments": [{"text": "x", "start": 0, "end": 1}]}
    source = write_lines(tmp_path / "words.jsonl", [line | {"path": "film.mp4"}])
    run(source, out, "--format", "srt")
    assert subtitles(out)["film.srt"] == [
        (3_600_500, 3_603_400, "So this is the first sentence."),
        (3_603_500, 3_604_400, "And then"),
        (3_609_500, 3_610_000, "later"),
    ]


@pytest.mark.quick
def test_sql_can_make_a_cue_of_each_row(talks, out):
    step = "set segments = [named_struct('text', 'hello', 'start', 0, 'end', duration)]"
    run(talks / "b", out, "--segment", 2, "--step", step, "--format", "vtt")
    assert subtitles(out) == {"日本 語.v2.vtt": [(0, 2000, "hello"), (2000, 3000, "hello")]}


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_text_stays_text(tmp_path, out, kind):
    texts = [
        "one\n\n9\n00:00:00,000 --> 00:09:00,000\r\nforged",
        "<i>a</i> <font color=red>b</font> < b>c <00:01.000> 1<2>0",
        r"{\an8}top\Nnext",
        "AT&T &amp; &#60; 雨 😀",
        "42",
        "NOTE\0WEBVTT",
    ]
    segments = [{"start": at, "end": at + 1, "text": text} for at, text in enumerate(texts)]
    source = write_lines(tmp_path / "texts.jsonl", [{"path": "a.wav", "segments": segments}])
    run(source, out, "--format", kind)
    lines = [" ".join(text.replace("\0", " ").split()) for text in texts]
    expected = [(1000 * at, 1000 * at + 1000, line) for at, line in enumerate(lines)]
    assert subtitles(out) == {f"a.{kind}": expected}

    # FFmpeg turns any markup that it finds into SubStation's codes.
    with av.open(out / f"_subtitles/a.{kind}") as file:
        packets = [packet for packet in file.demux() if packet.size]
        shown = [packet.decode()[0].ass.decode().split(",", 8)[8] for packet in packets]
    assert [packet.pts for packet in packets] == [start for start, _, _ in expected]
    assert not any("{\\" in text.replace("\\{", "") or "\\N" in text for text in shown), shown
    assert shown[1].replace(JOINER, "") == lines[1]


@pytest.mark.quick
def test_bad_times_fail_only_their_row_and_silence_has_no_cues(tmp_path, out):
    values = {
        "good": '[{"start": 0.25, "end": 0.75, "text": "second 0"}]',
        "silent": "[]",
        "backwards": '[{"start": 2, "end": 1, "text": "a"}]',
        "endless": '[{"start": 2, "text": "a"}]',
        "prose": "hello",
    }
    lines = [{"path": f"{name}.wav", "segments": value} for name, value in values.items()]
    summary = run(write_lines(tmp_path / "m.jsonl", lines), out, "--format", "srt")
    assert subtitles(out) == {"good.srt": heard(0), "silent.srt": []}
    backwards, endless, prose = summary["failures"]
    assert backwards.startswith("line 3: ") and "backwards.wav: no subtitles" in backwards
    assert "from 2 s to 1 s" in backwards and "missing field `end`" in endless
    assert "of `segments`" in prose


@pytest.mark.quick
def test_a_job_that_could_not_give_true_subtitles_is_refused_at_once(talks, listener, out):
    job = ("--output", out, "--format", "srt")
    assert "give Whisper --timestamps" in refusal("run", talks, *job)
    assert "can't write audio" in refusal("run", talks, *job, *listener, "--audio-format", "wav")
    whole = write_lines(talks / "m.jsonl", [{"path": "a/talk.wav", "segments": "[]"}])
    assert "cut after `segments` is made" in refusal("run", whole, *job, "--segment", 2)
    flow = pipeline.read(talks / "b").infer(listener[1])
    flow = flow.flat_map(lambda row: [{"offset": 1.0, "duration": 1.0}])
    with pytest.raises((pipeline.Error, ValueError), match="cut after `segments` is made"):
        flow.write(out, format="srt")
    assert not out.exists()


def test_lost_files_are_made_again_and_peoples_work_is_kept(talks, listener, out):
    flags = (*listener, "--format", "srt", "--shard-rows", 1)
    run(talks, out, *flags)
    written, before = contents(out), times(out)
    assert run(talks, out, *flags)["run"] is None and times(out) == before

    first, second = out / "_subtitles/a/talk.wav.srt", out / "_subtitles/a/talk.flac.srt"
    for damage in (
        lambda: first.write_bytes(first.read_bytes()[:50]),
        lambda: shutil.rmtree(out / "_subtitles"),
        (out / "_subtitles.jsonl").unlink,
        lambda: (second.unlink(), (out / "part-000001.parquet").unlink()),
    ):
        damage()
        run(talks, out, *flags)
        assert contents(out) == written

    corrected = first.read_text().replace("second", "Second")
    first.write_text(corrected)
    added = out / "_subtitles/a/talk.fr.srt"
    added.write_text("mine")
    record(talks / "new.wav", 1)
    for lose_summary in (False, True):
        if lose_summary:
            (out / "_summary.json").unlink()
        message = refusal("run", talks, "--output", out, *flags, "--update")
        assert str(first) in message and "has edited or added it" in message
        assert first.read_text() == corrected
    run(talks, out, "--overwrite")
    assert [path for path in out.rglob("*") if "srt" in path.name] == [added]
    assert not (out / "_subtitles.jsonl").exists() and not (out / "_subtitles/b").exists()


def test_an_update_leaves_the_files_of_a_fresh_job(talks, listener, out, tmp_path):
    flags = (*listener, "--format", "vtt", "--shard-rows", 1)
    run(talks, out, *flags)
    (talks / "a/talk.flac").unlink()
    record(talks / "b/日本 語.v2.wav", 5)
    run(talks, out, *flags, "--update")
    assert subtitles(out) == {"a/talk.vtt": heard(*range(7)), "b/日本 語.v2.vtt": heard(*range(5))}


def test_kills_change_no_file(tmp_path):
    cue = [{"start": 0, "end": 1, "text": "a"}]
    lines = [{"path": f"{n % 9}/{n % 400}.wav", "offset": n, "segments": cue} for n in range(1200)]
    source = write_lines(tmp_path / "many.jsonl", lines)
    command = [PIPELINE, "run", source, "--format", "srt", "--shard-rows", "200"]
    assert survive_kills(command, tmp_path, kills=6, seed=0) >= 1
