"""Opus against libopus itself, which encodes in PyAV and decodes in libsndfile."""

import av
import numpy as np
import pytest
import soundfile

from support import features, rows, run

RATE = 48_000
# libopus's settings that choose each mode, and the numbers that name it in a packet's first byte.
MODES = {
    "narrow speech": ({"application": "voip", "b": "8000", "cutoff": "4000"}, range(4)),
    "speech": ({"application": "voip", "b": "16000", "cutoff": "8000"}, range(12)),
    "hybrid": ({"application": "voip", "b": "20000", "cutoff": "12000"}, range(12, 16)),
    "music": ({"application": "lowdelay", "b": "64000"}, range(16, 32)),
}


def glide(first_hz, last_hz, seconds):
    frequencies = np.geomspace(first_hz, last_hz, seconds * RATE)
    return 0.5 * np.sin(2 * np.pi * np.cumsum(frequencies) / RATE)


def encode(path, samples, options, unsent=()):
    """The packets whose numbers are in `unsent` keep only their first byte, as in a pause."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libopus", rate=RATE, layout="mono", options=options)
        frame = av.AudioFrame.from_ndarray((samples[None] * 32767).astype(np.int16), layout="mono")
        frame.sample_rate = RATE
        packets = [*stream.encode(frame), *stream.encode(None)]
        for number in unsent:
            empty = av.Packet(bytes(packets[number])[:1])
            for field in ("stream", "time_base", "pts", "dts", "duration"):
                setattr(empty, field, getattr(packets[number], field))
            packets[number] = empty
        file.mux(packets)


def configurations(path):
    with av.open(str(path)) as file:
        return [bytes(packet)[0] >> 3 for packet in file.demux() if packet.size]


@pytest.mark.parametrize("mode", MODES)
def test_sweeps_and_tones_are_what_libopus_decodes(tmp_path, out, mode):
    """A pure tone puts the speech mode's filters at the very edge of stability."""
    options, numbers = MODES[mode]
    sounds = [glide(1500, 6500, 30), glide(60, 7500, 10), glide(440, 440, 2), glide(4000, 4000, 2)]
    (clips := tmp_path / "clips").mkdir()
    for number, samples in enumerate(sounds):
        encode(clips / f"{number}.opus", samples, options)
    run(clips, out, "--features=waveform", "--sample-rate=native")
    assert len(rows(out)) == len(sounds)
    for row in rows(out):
        path = clips / row["id"]
        assert any(number in numbers for number in configurations(path))
        np.testing.assert_allclose(features(row)[:, 0], soundfile.read(path)[0], atol=1e-4)


def test_unsent_speech_is_concealed_as_libopus_does(tmp_path, out):
    path = tmp_path / "call.opus"
    encode(path, glide(120, 300, 2), MODES["speech"][0], unsent=[20, 40, 41, 42])
    run(path, out, "--features=waveform", "--sample-rate=native")
    np.testing.assert_allclose(features(rows(out)[0])[:, 0], soundfile.read(path)[0], atol=0.01)
