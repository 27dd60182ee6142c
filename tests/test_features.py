"""Every feature through `pipeline run`, against its library's own output."""

import json

import numpy as np
import pytest
import soundfile

from support import FIXTURES, features, refusal, rows, run, sql, write_csv

FOLDER = FIXTURES / "features"
CASES = json.loads((FOLDER / "cases.json").read_text())
SPEECH = FOLDER / "inputs/speech_16k.wav"
PRESETS = {"kaldi_fbank": "kaldi", "kaldi_mfcc": "mfcc", "librosa_mel": "librosa"}
FLAGS = {
    "type": "ludwig-type",
    "window_length_in_s": "window-seconds",
    "window_shift_in_s": "shift-seconds",
    "window_type": "window",
    "num_fft_points": "fft-size",
    "n_fft": "fft-size",
} | dict.fromkeys(["num_filter_bands", "num_mel_bins", "n_mels", "num_ceps"], "feature-dim")
LAST_FRAME = """
class LastFrame:
    takes, outputs = "{}", {{"frame": list}}

    def __call__(self, rows):
        return [{{"frame": row["audio"][-1]}} for row in rows]
"""


def flags_of(case):
    kind = case["feature"]
    if (case["library"], kind) == ("lhotse", "kaldi_fbank"):
        return ["--features=lhotse"]
    flags = [f"--features={PRESETS.get(kind, kind)}"]
    if "22k" in case["input"] and kind != "ludwig":
        flags += ["--sample-rate=native", f"--channel={0 if 'kaldi' in kind else 'mean'}"]
    if kind == "ludwig" and "padding_value" not in case["parameters"]:
        flags += ["--padding-value=0"]
    names = FLAGS | ({"num_mel_bins": "mel-bands"} if kind == "kaldi_mfcc" else {})
    for name, value in case["parameters"].items():
        if name == "db":
            flags += ["--db"] * value
        elif value is not None:
            flags += [f"--{names.get(name, name.replace('_', '-'))}", str(value).lower()]
    return flags


def manifest_of(folder, *clips):
    return write_csv(folder / "clips.csv", [{"path": clip} for clip in clips])


def computed(folder, *flags):
    run(manifest_of(folder, SPEECH), folder / "out", "--overwrite", *flags)
    return features(rows(folder / "out")[0])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_case_matches_its_library(case, tmp_path, out):
    # The second clip is long enough for a frame, so the job never fails as a whole.
    run(manifest_of(tmp_path, FOLDER / case["input"], SPEECH), out, *flags_of(case))
    row = rows(out)[0]
    if not case["output"] or case["shape"][0] == 0:
        assert "too short" in row["error"]
        return
    got, want = features(row), np.load(FOLDER / case["output"])
    if "rest_value" in case:
        want = np.pad(want, [(0, 0), (0, 3000 - 160)], constant_values=case["rest_value"])
    if case["feature"] in ("whisper", "librosa_mel"):
        want = want.T
    assert got.shape == want.shape
    error = np.abs(got - want)
    if case.get("compare") == "phase":
        phases, _ = np.hsplit(error, 2)
        phases[:] = np.minimum(phases, np.abs(2 * np.pi - phases)) * np.hsplit(want, 2)[1]
    assert (error <= case["atol"] + case["rtol"] * np.abs(want)).all()
    assert error.mean() <= case.get("mean_atol", np.inf)


def test_other_parameters_match_lhotse(tmp_path):
    import lhotse

    samples = soundfile.read(SPEECH, dtype="float32")[0]
    config = {"frame_length": 0.032, "frame_shift": 0.016, "preemph_coeff": 0.9, "low_freq": 60.0}
    flags = ["--window-seconds=0.032", "--shift-seconds=0.016", "--preemphasis=0.9"]
    flags += ["--low-freq=60", "--window=hamming"]
    fbank = lhotse.Fbank(lhotse.FbankConfig(**config, window_type="hamming"))
    got = computed(tmp_path, "--features=lhotse", *flags)
    np.testing.assert_allclose(got, fbank.extract(samples, 16000), atol=0.01)

    sizes = {"num_filters": 40, "num_ceps": 40, "cepstral_lifter": 10}
    mfcc = lhotse.Mfcc(lhotse.MfccConfig(**config, **sizes, window_type="hamming"))
    flags += ["--snip-edges=false", "--high-freq=-400", "--feature-dim=40", "--lifter=10"]
    got = computed(tmp_path, "--features=mfcc", *flags)
    np.testing.assert_allclose(got, mfcc.extract(samples, 16000), atol=0.01)


def test_energy_replaces_the_first_cepstrum_alone(tmp_path):
    flags = ["--features=mfcc", "--input-scale=32768"]
    plain, got = computed(tmp_path, *flags), computed(tmp_path, *flags, "--use-energy")
    samples = soundfile.read(SPEECH, dtype="int16")[0]
    frames = np.lib.stride_tricks.sliding_window_view(samples, 400)[::160]
    np.testing.assert_allclose(got[:, 0], np.log(400 * frames.var(axis=1)), atol=1e-4)
    assert np.array_equal(got[:, 1:], plain[:, 1:])


def test_dither_has_the_energy_asked_for_and_repeats(tmp_path, out):
    silence = FOLDER / "inputs/silence_16k.wav"
    flags = ["--features=mfcc", "--use-energy", "--input-scale=32768", "--dither=2"]
    run(manifest_of(tmp_path, silence, silence), out, *flags)
    first, second = map(features, rows(out))
    assert np.exp(first[:, 0]).mean() == pytest.approx(400 * 2**2, rel=0.05)
    assert np.array_equal(first, second)


@pytest.mark.quick
def test_a_job_file_on_workers_equals_flags(tmp_path):
    shift = 256 / 22050
    flags = ["--snip-edges=false", "--high-freq", "-400", "--use-energy"]
    want = computed(tmp_path, "--features=mfcc", f"--shift-seconds={shift}", *flags)
    job = tmp_path / "job.toml"
    job.write_text(
        'input = "clips.csv"\nfeatures = "mfcc"\nsnip_edges = false\nhigh_freq = -400\n'
        f"use_energy = true\nshift_seconds = {shift}\nworkers = 1\n"
    )
    for _ in range(2):
        run(job, tmp_path / "again")
    assert np.array_equal(features(rows(tmp_path / "again")[0]), want)
    assert "lifter: 3" in refusal("run", job, "-o", tmp_path / "again", "--lifter=3")


@pytest.mark.parametrize(
    ("preset", "dim"), [("mfcc", 13), ("librosa", 80), ("ludwig", 80), ("whisper", 80)]
)
def test_sql_and_stages_know_each_preset(preset, dim, tmp_path, out):
    want = computed(tmp_path, "--features", preset)
    assert want.shape[1] == dim
    manifest = tmp_path / "clips.csv"
    [row] = sql(f"SELECT fbank(path, '{preset}') AS features FROM read_manifest('{manifest}')")
    assert np.array_equal(features(row), want)
    (tmp_path / "last.py").write_text(LAST_FRAME.format(preset))
    run(manifest, out, "--overwrite", "--model", f"python:{tmp_path}/last.py:LastFrame")
    assert np.array_equal(np.float32(rows(out)[0]["frame"]), want[-1])


def test_a_spectrum_of_another_width_fails_its_row_and_names_the_flag(tmp_path, out):
    manifest = manifest_of(tmp_path, SPEECH, FOLDER / "inputs/stereo_22k.wav")
    flags = ["--features=ludwig", "--ludwig-type=stft", "--overwrite"]
    run(manifest, out, *flags)
    assert "442 values" in rows(out)[1]["error"] and "--sample-rate" in rows(out)[1]["error"]
    for flag, dim in [("--sample-rate=22050", 442), ("--fft-size=4096", 2049)]:
        run(manifest, out, *flags, flag)
        assert [features(row).shape[1] for row in rows(out)] == [dim, dim]


def test_a_ludwig_job_pads_only_if_given_a_value(tmp_path):
    flags = ("--features=ludwig", "--max-length=100")
    plain, padded = computed(tmp_path, *flags), computed(tmp_path, *flags, "--padding-value=-1")
    assert (len(plain), len(padded)) == (74, 100)
    assert np.array_equal(padded[:74], plain) and (padded[74:] == -1).all()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--db", "--db means nothing for kaldi; it is for --features librosa"),
        ("--features=whisper --window=hann", "--window means nothing for whisper"),
        ("--features=ludwig --ludwig-type=raw --fft-size=512", "raw, which has no frames"),
        ("--features=ludwig --ludwig-type=stft --feature-dim=80", "must be 321, not 80"),
        ("--features=ludwig --fft-size=512 --sample-rate=16000", "less than the window's 640"),
        ("--features=ludwig --max-length=100000000 --padding-value=0", "padded to"),
        ("--features=mfcc --feature-dim=40 --mel-bands=30", "from 40 to 1024, not 30"),
        ("--features=librosa --win-length=4096", "from 2 to 2048"),
        ("--features=librosa --hop-length=0", "hop length"),
        ("--high-freq=9000", "don't fit a sample rate of 16000"),
        ("--window-seconds=25", "window in seconds"),
        ("--dither=nan", "dither"),
    ],
)
def test_mistakes_are_refused(flags, words, tmp_path, out):
    assert words in refusal("run", manifest_of(tmp_path, SPEECH), "-o", out, *flags.split())
