"""Voice activity, held to Silero's own package: the step, and the functions in SQL and Python."""

import multiprocessing
import os
import shutil
import struct

import numpy as np
import pipeline as package
import pyarrow.parquet as pq
import pytest
import soundfile

from kills import contents, survive_kills
from support import PIPELINE, finish, refusal, rows, run, sql, start, write_csv
from talks import RATE, spoken, talk

TOLERANCE = 1e-4
STEP = 512
# Their samples would take 690 MB.
HOURS = 3
LIMITED = ("--step", "vad min-seconds=3 max-seconds=8")


@pytest.fixture(scope="module", autouse=True)
def speech():
    """100 s, which is too long to be decoded whole."""
    if not shutil.which("espeak-ng"):
        pytest.skip("it needs espeak-ng")
    return talk(100.01, seed=1)


@pytest.fixture(scope="module")
def silero():
    import silero_vad

    return silero_vad.load_silero_vad(sequence=True)


@pytest.fixture(scope="module")
def talks(speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("talks")
    soundfile.write(folder / "a.flac", speech, RATE)
    soundfile.write(folder / "b.wav", speech[5 * RATE : 19 * RATE], RATE)
    soundfile.write(folder / "c.mp3", talk(40, seed=2, rate=44_100), 44_100)
    soundfile.write(folder / "quiet.wav", np.random.default_rng(0).normal(0, 0.01, RATE * 5), RATE)
    return folder


def their_spans(silero, samples, **settings):
    from silero_vad.sequence_vad import get_speech_timestamps_sequence

    spans = get_speech_timestamps_sequence(samples, silero, **settings)
    return [(span["start"], span["end"]) for span in spans]


def in_samples(spans, offset=0):
    places = ((span["offset"] - offset, span["duration"]) for span in spans)
    return [(round(start * RATE), round((start + length) * RATE)) for start, length in places]


def places(parts):
    return [{"offset": part["offset"], "duration": part["duration"]} for part in parts]


def assert_probabilities_match(silero, audio, **span):
    theirs = silero.audio_forward(package.load(audio, **span)[0])
    ours = package.speech_probabilities(audio, **span)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


def test_probabilities_are_those_of_the_default_model(speech):
    import silero_vad
    import torch

    samples = speech[: 20 * RATE + 77]
    with torch.no_grad():
        theirs = silero_vad.load_silero_vad().audio_forward(torch.from_numpy(samples)[None], RATE)
    ours = package.speech_probabilities((samples, RATE))
    np.testing.assert_allclose(ours, theirs[0], rtol=0, atol=TOLERANCE)
    assert ours.min() < 0.05 < 0.95 < ours.max()


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (0.01, 0), (1, 0.05), (0, 0)])
def test_probabilities_match_on_quiet_noisy_and_silent_audio(speech, silero, gain, noise):
    samples = gain * speech + np.random.default_rng(0).normal(0, noise, len(speech))
    assert_probabilities_match(silero, (samples, RATE))


@pytest.mark.parametrize("length", [1, STEP - 1, STEP, STEP + 1, 512 * STEP, 512 * STEP + 1])
def test_probabilities_match_at_any_length(speech, silero, length):
    assert_probabilities_match(silero, (speech[2 * RATE :][:length], RATE))


@pytest.mark.parametrize(
    ("kind", "rate"),
    [
        ("flac", 48_000),
        ("mp3", 44_100),
        ("ogg", 22_050),
        ("wav", 11_025),
        ("wav", 8_000),
        ("wav", 44_099),
    ],
)
def test_a_file_that_is_decoded_in_blocks_is_heard_as_it_is_whole(
    speech, silero, tmp_path, kind, rate
):
    samples = package.load((np.tile(speech, 2 if rate < RATE else 1), RATE), sample_rate=rate)[0]
    with soundfile.SoundFile(path := tmp_path / f"talk.{kind}", "w", rate, 1) as file:
        # libsndfile's Vorbis encoder overflows its stack on one large write.
        for block in np.array_split(samples, 100):
            file.write(block)
    assert_probabilities_match(silero, path)
    assert_probabilities_match(silero, path.read_bytes(), offset=3.21, duration=90.123)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"threshold": 0.9, "pad_seconds": 0.3}, {"threshold": 0.9, "speech_pad_ms": 300}),
        (
            {"threshold": 0.1, "min_silence_seconds": 0},
            {"threshold": 0.1, "min_silence_duration_ms": 0},
        ),
        (
            {"min_speech_seconds": 3, "min_silence_seconds": 0.64},
            {"min_speech_duration_ms": 3000, "min_silence_duration_ms": 640},
        ),
    ],
)
def test_spans_are_sileros(speech, silero, ours, theirs):
    expected = their_spans(silero, speech, **theirs)
    assert len(expected) > 3
    assert in_samples(package.vad((speech, RATE), **ours)) == expected


def test_a_job_has_a_row_for_each_of_sileros_spans(talks, silero, out):
    summary = run(talks, out, "--step", "vad")
    expected = [
        (f"{path.name}#{number}", path.name, span)
        for path in sorted(talks.iterdir())
        for number, span in enumerate(their_spans(silero, package.load(path)[0]))
    ]
    parts = rows(out)
    names = ((part["id"], part["source_id"]) for part in parts)
    assert [(*name, span) for name, span in zip(names, in_samples(parts), strict=True)] == expected
    assert (summary["rows"], summary["errors"], summary["filtered"]) == (len(expected), 0, 1)
    assert "features" not in parts[0]


def test_every_way_to_ask_gives_the_same_utterances(talks, tmp_path, out):
    limits = {"min_seconds": 3, "max_seconds": 8}
    expected = [span for path in sorted(talks.iterdir()) for span in package.vad(path, **limits)]
    assert len(expected) > 15
    assert all(3 <= span["duration"] <= 8 for span in expected)
    run(talks, out, *LIMITED, "--threads", 1)
    assert places(rows(out)) == expected
    (job := tmp_path / "job.toml").write_text(
        f'input = "{talks}"\n[[step]]\nuse = "vad"\nmin-seconds = 3\nmax-seconds = 8\n'
    )
    run(job, tmp_path / "on-workers", "--workers", 2)
    assert places(rows(tmp_path / "on-workers")) == expected
    assert places(package.read(talks).step("vad", **limits).to_arrow().to_pylist()) == expected
    calls = {"vad(audio, 3, 8)": [], "vad(audio, NULL, 8.0, 'min-seconds=3')": ["--workers", 1]}
    for call, flags in calls.items():
        found = sql(f"SELECT {call} AS speech FROM read_manifest('{talks}')", *flags)
        assert [span for row in found for span in row["speech"]] == expected
        assert found[-1]["speech"] == []


def test_unbroken_speech_is_cut_between_words():
    names = "pilot farmer doctor teacher singer driver window morning yellow river".split()  # noqa: SIM905
    words = [spoken(name) for name in names]
    words = [word[: np.flatnonzero(abs(word) > 0.01)[-1]] for word in words] * 6
    gap = np.zeros(round(0.08 * RATE), np.float32)
    samples = np.concatenate([part for word in words for part in (word, gap)])
    middles = np.cumsum([len(word) + len(gap) for word in words]) - len(gap) / 2
    whole = package.vad((samples, RATE), min_silence_seconds=1)
    pieces = package.vad((samples, RATE), min_silence_seconds=1, max_seconds=3)
    assert max(span["duration"] for span in whole) > 9
    assert max(span["duration"] for span in pieces) <= 3
    assert sum(it["duration"] for it in pieces) == pytest.approx(
        sum(it["duration"] for it in whole)
    )
    cuts = {end for _, end in in_samples(pieces)} - {end for _, end in in_samples(whole)}
    assert all(abs(middles - cut).min() <= len(gap) / 2 for cut in cuts)


def test_parts_are_written_from_their_place_in_the_source(talks, out):
    manifest = [{"path": talks / "a.flac", "offset": 11.5, "duration": 80, "text": "all of it"}]
    source = write_csv(out.with_name("spans.csv"), manifest)
    run(source, out, *LIMITED, "--step", "where duration > 4", "--features", "waveform")
    spans = package.vad(talks / "a.flac", offset=11.5, duration=80, min_seconds=3, max_seconds=8)
    assert places(rows(out)) == [span for span in spans if span["duration"] > 4] != []
    for part in rows(out):
        assert (part["text"], part["source_text"]) == (None, "all of it")
        expected = package.load(talks / "a.flac", **places([part])[0])[0]
        np.testing.assert_array_equal(np.ravel(part["features"]), expected)


def test_it_hears_the_channel_that_is_asked_for(speech, tmp_path, out):
    left = speech[: 20 * RATE]
    soundfile.write(path := tmp_path / "call.wav", np.stack([left, 0 * left], axis=1), RATE)
    assert package.vad(path, channel=0) != [] == package.vad(path, channel=1)
    source = write_csv(tmp_path / "calls.csv", [{"path": path}])
    assert run(source, out, "--step", "vad", "--channel", 1, "--workers", 1)["rows"] == 0
    assert run(source, out, "--step", "vad", "--channel", 0, "--overwrite")["rows"] > 0


def test_a_bad_file_fails_only_its_row_and_is_tried_again(talks, tmp_path, out):
    (tmp_path / "page.wav").write_text("<html>not found</html>")
    (tmp_path / "cut.flac").write_bytes((talks / "a.flac").read_bytes()[:-50_000])
    paths = [talks / "b.wav", "page.wav", "late.wav", "cut.flac"]
    source = write_csv(tmp_path / "rows.csv", [{"path": path} for path in paths])
    good = len(package.vad(talks / "b.wav"))
    summary = run(source, out, "--step", "vad")
    assert (summary["rows"], summary["errors"]) == (good + 3, 3)
    for line, row in enumerate(rows(out)[good:], 3):
        assert row["error"].startswith(f"line {line}: {tmp_path / paths[line - 2]}: ")
    found = sql(f"SELECT vad(audio) IS NULL AS failed FROM read_manifest('{source}')")
    assert [row["failed"] for row in found] == [False, True, True, True]
    with pytest.raises(package.RowError, match=r"page\.wav"):
        package.vad(tmp_path / "page.wav")
    shutil.copy(talks / "b.wav", tmp_path / "late.wav")
    assert run(source, out, "--step", "vad")["rows"] == 2 * good + 2


def test_long_files_that_are_cut_short_get_the_verdicts_of_decoding(talks, silero, tmp_path, out):
    (folder := tmp_path / "cut").mkdir()
    mp3, flac = (talks / "c.mp3").read_bytes(), bytearray((talks / "a.flac").read_bytes())
    (folder / "in-a-frame.mp3").write_bytes(mp3[:-20_001])
    (folder / "no-length.mp3").write_bytes(mp3.replace(b"Xing", bytes(4), 1)[:-20_001])
    # This adds 2**20 samples to the length that the header states.
    flac[23] += 16
    (folder / "on-a-frame.flac").write_bytes(flac)
    run(folder, tmp_path / "decoded", "--feature-dim", 8)
    run(folder, out, "--step", "vad")
    decoded = rows(tmp_path / "decoded")
    assert [bool(row["warning"]) for row in decoded] == [False, True, True]
    for row in decoded:
        parts = [part for part in rows(out) if part["source_id"] == row["id"]]
        assert {(it["error"], it["warning"]) for it in parts} == {(row["error"], row["warning"])}
        if not row["error"]:
            assert in_samples(parts) == their_spans(silero, package.load(folder / row["id"])[0])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("min-second=3", '"min-second" is no setting of vad'),
        ("min-seconds=5 max-seconds=5", "max-seconds must be 0.5 or more above min-seconds"),
        ("pad-seconds=-1", "pad-seconds must be 0 or more, not -1"),
        ("threshold=50", "threshold must be between 0 and 1, not 50"),
    ],
)
def test_wrong_settings_are_refused_everywhere(talks, out, settings, words):
    assert words in refusal("run", talks, "--output", out, "--step", f"vad {settings}")
    assert not out.exists()
    options = ", ".join(f"'{setting}'" for setting in settings.split())
    assert words in refusal("sql", f"SELECT vad('a.wav', {options})")
    pairs = (setting.split("=") for setting in settings.split())
    with pytest.raises(ValueError, match=words):
        package.vad(
            talks / "b.wav", **{name.replace("-", "_"): float(value) for name, value in pairs}
        )


def test_parts_are_written_exactly_once_through_kills(talks, tmp_path):
    records = [{"id": row, "path": path} for row, path in enumerate(sorted(talks.iterdir()) * 6)]
    source = write_csv(tmp_path / "rows.csv", records)
    command = [PIPELINE, "run", source, *LIMITED, "--shard-rows", "2"]
    assert survive_kills(command, tmp_path, kills=5, seed=0) >= 1


def test_a_job_resumes_only_with_its_settings_and_sources(talks, tmp_path, out):
    folder = shutil.copytree(talks, tmp_path / "talks")
    run(folder, out, *LIMITED)
    before = contents(out)
    assert "max_seconds=8" in refusal("run", folder, "--output", out, "--step", "vad")
    shutil.copy(folder / "quiet.wav", folder / "b.wav")
    refusal("run", folder, "--output", out, *LIMITED)
    assert contents(out) == before
    run(folder, out, *LIMITED, "--update")
    assert {part["source_id"] for part in rows(out)} == {"a.flac", "c.mp3"}


def test_a_forked_child_can_listen(talks):
    expected = package.vad(talks / "a.flac")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(package.vad, [talks / "a.flac"]).get(60) == expected


def test_hours_of_audio_take_little_memory(speech, tmp_path, out):
    """The file is sparse: silence, but for a talk in each hour."""
    if not os.path.exists("/usr/bin/time"):
        pytest.skip("GNU time is not installed")
    size = HOURS * 3600 * RATE * 2
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, RATE, 2 * RATE, 2, 16)
    header = (
        b"RIFF" + struct.pack("<I", 36 + size) + b"WAVE" + form + b"data" + struct.pack("<I", size)
    )
    with open(path := tmp_path / "day.wav", "wb") as file:
        file.write(header)
        for hour in range(HOURS):
            file.seek(len(header) + (hour * 3600 + 3400) * RATE * 2)
            file.write((speech * 32767).astype("<i2").tobytes())
        file.truncate(len(header) + size)
    source, peak = write_csv(tmp_path / "rows.csv", [{"path": path}]), tmp_path / "peak"
    job = ["run", source, "--output", out, *LIMITED, "--threads", 2]
    finish(start(*job, prefix=["/usr/bin/time", "-f", "%M", "-o", peak]))
    assert 1024 * int(peak.read_text()) < 200e6
    offsets = pq.read_table(out)["offset"].to_numpy()
    assert (offsets % 3600 > 3399).all()
    assert (np.bincount((offsets // 3600).astype(int), minlength=HOURS) > 8).all()
