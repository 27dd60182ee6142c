"""Audio files of every kind, through `pipeline run`."""

import json

import numpy as np
import pytest
import soundfile

from support import FIXTURES, features, rows, run, write_csv
from test_s3 import bucket, port  # noqa: F401

INPUTS = FIXTURES / "inputs"
ENTRIES = json.loads((INPUTS / "expected.json").read_text())["audio"]
NATIVE = ("--features=waveform", "--sample-rate=native")

PLAIN = ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
SUBTYPES = {
    "WAV": [*PLAIN, "PCM_U8"],
    "WAVEX": PLAIN,
    "W64": PLAIN,
    "RF64": PLAIN,
    "AIFF": [*PLAIN, "PCM_S8", "PCM_U8"],
    "AU": [*PLAIN, "PCM_S8"],
    "CAF": [*PLAIN, "PCM_S8", "ALAC_16", "ALAC_24"],
    "NIST": ["PCM_S8", "PCM_16", "PCM_24", "PCM_32", "ULAW", "ALAW"],
    "OGG": ["VORBIS", "OPUS"],
}


def decode(folder, records, *flags):
    out = folder / f"out{len(list(folder.glob('out*')))}"
    run(write_csv(folder / "clips.csv", records), out, *flags)
    return rows(out)


def sound(frames, channels=1):
    time = np.arange(frames)[:, None]
    tones = 0.3 * np.sin(time * 0.05 * np.arange(1, channels + 1)) * np.cos(time / 900)
    return tones + np.random.default_rng(1).normal(0, 0.02, tones.shape)


@pytest.fixture(scope="module")
def decoded(tmp_path_factory):
    records = [{"id": entry["file"], "path": INPUTS / entry["file"]} for entry in ENTRIES]
    written = decode(tmp_path_factory.mktemp("all"), records, *NATIVE, "--max-errors=20")
    return {row["id"]: row for row in written}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["file"].removeprefix("audio/"))
def test_a_file_is_right_or_refused_by_name(decoded, entry):
    row, expect = decoded[entry["file"]], entry.get("expect")
    if row["error"] or entry.get("warn"):
        cause = (row["error"] or row["warning"]).replace(str(INPUTS / entry["file"]), "").lower()
        assert any(word in cause for word in entry["error"]["any_of"]), cause
    if row["error"]:
        assert entry["outcome"] != "decode" and entry["file"] in row["error"]
        return
    assert entry["outcome"] != "error"
    samples, frames = features(row)[:, 0], expect["frames"]
    assert row["sample_rate"] == expect["sample_rate"]
    assert expect["frames_min"] <= len(samples) == row["num_samples"] <= expect["frames_max"]
    if expect["marker"] is not None:
        assert abs(np.abs(samples).argmax() - expect["marker"]) <= expect["marker_tol"]
    samples = np.pad(samples, (0, frames))
    for tenth, level in enumerate(expect["rms"] or []):
        part = samples[tenth * frames // 10 : (tenth + 1) * frames // 10]
        assert level is None or abs(np.sqrt(np.mean(part**2)) - level) <= expect["rms_tol"]


@pytest.mark.parametrize("kind", SUBTYPES)
def test_a_span_of_a_channel_is_what_libsndfile_reads(tmp_path, kind):
    records, expected = [], []
    for subtype in SUBTYPES[kind]:
        for order, channels in [("FILE", 2), ("LITTLE", 3), ("BIG", 5), ("FILE", 6)]:
            if not soundfile.check_format(kind, subtype, order):
                continue
            path = tmp_path / f"{subtype}_{channels}"
            soundfile.write(path, sound(30_001, channels), 48_000, subtype, order, kind)
            # These put the right channel third, and we number channels as WAV does.
            is_reordered = channels > 2 and (kind == "OGG" or subtype.startswith("ALAC"))
            samples = soundfile.read(path)[0][:, 2 if is_reordered else 1]
            records += [{"path": path, "offset": offset, "duration": 9} for offset in (0, 0.25)]
            expected += [samples, samples[12_000:]]
    written = decode(tmp_path, records, *NATIVE, "--channel=1")
    for row, samples in zip(written, expected, strict=True):
        assert (row["error"], row["warning"]) == (None, None)
        tolerance = 1e-5 if kind == "OGG" else 1e-7
        np.testing.assert_allclose(features(row)[:, 0], samples, 0, tolerance, err_msg=row["path"])


@pytest.mark.parametrize("channels", [1, 2])
def test_adpcm_is_near_what_libsndfile_reads(tmp_path, channels):
    kinds = [("WAV", "IMA_ADPCM"), ("WAV", "MS_ADPCM"), ("W64", "MS_ADPCM"), ("AIFF", "IMA_ADPCM")]
    paths = [tmp_path / f"{subtype}.{kind}" for kind, subtype in kinds]
    for path, (kind, subtype) in zip(paths, kinds, strict=True):
        soundfile.write(path, sound(9000, channels), 8000, subtype, format=kind)
    records = [{"path": path, "offset": 0.5, "duration": 0.5} for path in paths]
    for row, path in zip(decode(tmp_path, records, *NATIVE), paths, strict=True):
        samples = soundfile.read(path, always_2d=True)[0].mean(axis=1)[4000:8000]
        # In WAV we round each step as ffmpeg does, and the difference adds up within a block.
        tolerance = 1e-7 if path.suffix == ".AIFF" else 2e-2
        np.testing.assert_allclose(features(row)[:, 0], samples, 0, tolerance, err_msg=path.name)


def test_a_decoders_warning_reaches_its_row(tmp_path):
    (tmp_path / "cut.aac").write_bytes((INPUTS / "audio/aac_adts.aac").read_bytes()[:-9])
    cut, whole = decode(tmp_path, [{"path": "cut.aac"}, {"path": INPUTS / "audio/aac_adts.aac"}])
    assert "truncated" in cut["warning"] and cut["error"] is whole["warning"] is None


def test_a_span_or_a_start_of_a_file_too_large_to_hold(tmp_path):
    """It is sparse: 48 GiB, with a second of sound at its end."""
    samples = (sound(16_000)[:, 0] * 32768).astype("<i2")
    with open(tmp_path / "huge.au", "wb") as file:
        file.write(b".snd" + np.array([24, 2**32 - 1, 3, 16_000, 1], ">u4").tobytes())
        file.seek(24 + 1_600_000 * 32_000)
        file.write(samples.byteswap().tobytes())
    records = [{"path": "huge.au", "offset": offset} for offset in (1_600_000, 0)]
    last, whole = decode(tmp_path, records, *NATIVE, "--max-errors=1")
    assert np.array_equal(features(last)[:, 0] * 32768, samples)
    assert "over a limit" in whole["error"]
    _, start = decode(tmp_path, records, "--max-length=10")
    assert (start["num_frames"], start["num_samples"]) == (10, 1_600_001 * 16_000)


@pytest.mark.parametrize("kind", ["lhotse", "kaldi", "waveform"])
def test_max_length_only_crops(tmp_path, kind):
    records = [{"path": f"long.{extension}"} for extension in ("wav", "flac", "mp3", "ogg")]
    for record in records:
        soundfile.write(tmp_path / record["path"], sound(200_003, 2), 44_100)
    whole = decode(tmp_path, records, f"--features={kind}")
    cropped = decode(tmp_path, records, f"--features={kind}", "--max-length=150")
    for row, start in zip(whole, cropped, strict=True):
        assert (start["num_samples"], start["features"]) == (
            row["num_samples"],
            row["features"][:150],
        )


def test_spans_of_an_object_equal_those_of_a_file(bucket, tmp_path):  # noqa: F811
    noise, spans = np.random.default_rng(2).uniform(-0.5, 0.5, 1_500_000), []
    for name in ("long.wav", "long.flac", "long.ogg"):
        with soundfile.SoundFile(tmp_path / name, "w", 16000, 1) as file:
            for part in np.split(noise, 100):
                file.write(part)
        bucket.client.put_object(Bucket=bucket.name, Key=name, Body=(tmp_path / name).read_bytes())
        spans += [{"path": name, "offset": offset, "duration": 0.5} for offset in (90, 3, 41)]
    run(write_csv(tmp_path / "files.csv", spans), tmp_path / "files")
    objects = [span | {"path": bucket / span["path"]} for span in spans]
    run(write_csv(tmp_path / "objects.csv", objects), tmp_path / "objects", env=bucket.env)
    expected = [row["features"] for row in rows(tmp_path / "files")]
    assert all(expected) and [row["features"] for row in rows(tmp_path / "objects")] == expected


@pytest.mark.parametrize("channels", range(3, 9))
def test_every_channel_of_vorbis_is_what_libvorbis_gives(tmp_path, channels):
    samples = sound(30_000, channels)
    samples[[9_000, 23_500]] = 0.9  # Clicks, which bring short blocks.
    soundfile.write(tmp_path / "a.ogg", samples, 48_000)
    expected = soundfile.read(tmp_path / "a.ogg")[0]
    records = [{"path": "a.ogg", "offset": offset} for offset in (0, 0.5)]
    whole, span = (features(row)[:, 0] for row in decode(tmp_path, records, *NATIVE))
    assert abs(whole - expected.mean(1)).max() < 1e-5 and np.array_equal(span, whole[24_000:])
    second = features(decode(tmp_path, records, *NATIVE, "--channel=1")[0])[:, 0]
    assert abs(second - expected[:, 1 if channels == 4 else 2]).max() < 1e-5
