"""Prompts with reference voices, for a model that takes one."""

import json

import numpy as np
import pytest
import soundfile

from support import pipeline, refusal, rows, run, sql, stage, write_csv

MIMIC = stage("Mimic")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def data(tmp_path):
    """`short.wav` becomes 12,000 samples, and `long.flac` is cut to 24,000."""
    folder = tmp_path / "data"
    (folder / "voices").mkdir(parents=True)
    soundfile.write(folder / "voices/short.wav", np.full((4000, 2), [0.5, 0.25]), 16_000)
    soundfile.write(folder / "voices/long.flac", np.linspace(0, 0.5, 200_000), 48_000)
    soundfile.write(folder / "voices/empty.wav", np.zeros(0), 16_000)
    (folder / "voices/page.wav").write_text("<html>")
    return folder


def column(folder, name):
    return [row[name] for row in rows(folder)]


def prompts(data, name, voices, **others):
    return write_csv(data / "prompts.csv", [{"text": "same", name: it} | others for it in voices])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "same\nsame\nsame\n"),
        ("a.csv", "id,text\n,same\n,same\n,same\n"),
        ("a.tsv", "prompt\tnote\n" + "same\tx\n" * 3),
        ("a.jsonl", '{"text": "same", "voice": null}\n' * 3),
        ("a.json", json.dumps([{"text": "same"}] * 3)),
    ],
)
def test_prompts_need_no_voice_and_alike_ones_stay_apart(data, out, name, content):
    (data / name).write_text(content)
    run(data / name, out, *MIMIC, "--shard-rows", 2)
    assert column(out, "heard") == [0] * 3 and column(out, "warning") == [None] * 3
    assert [len(set(column(out, it))) for it in ("id", "output_path", "draw")] == [3] * 3
    assert {soundfile.info(out / it).samplerate for it in column(out, "output_path")} == {48_000}


@pytest.mark.parametrize("flags", [[], ["--workers", 2]])
@pytest.mark.quick
def test_each_row_has_its_own_voice_or_its_own_error(data, out, flags):
    names = ["short.wav", "long.flac", "gone.wav", "page.wav", "empty.wav", "short.wav"]
    source = prompts(data, "voice", ["", *(f"voices/{it}" for it in names)])
    assert run(source, out, *MIMIC, *flags)["errors"] == 3
    table = rows(out)
    assert [row["heard"] for row in table] == [0, 12_000, 24_000, None, None, None, 12_000]
    assert [row["id"] for row in table] == list("2345678")
    for row, name in zip(table[3:6], names[2:5], strict=True):
        assert row["error"].startswith(f"line {row['id']}: {data}/voices/{name}: ")
    assert "no samples" in table[5]["error"]
    short, long = (soundfile.read(out / row["output_path"])[0] for row in table[1:3])
    assert short[3000:9000] == pytest.approx(0.375, abs=1e-3)
    assert np.array_equal(long, soundfile.read(data / "voices/long.flac")[0][:24_000])


@pytest.mark.parametrize("name", ["reference", "Ref Audio", "voice_file", "audio_filepath"])
def test_a_column_of_voices_is_found_however_far_down_they_start(data, out, name):
    source = prompts(data, name, [""] * 50 + ["voices/short.wav"], voice="alice")
    assert run(source, out, *MIMIC)["warnings"] == 0
    assert column(out, "heard") == [0] * 50 + [12_000]


def test_labels_are_not_taken_for_files_unless_the_column_is_named(data, tmp_path):
    (data / "alice").write_bytes((data / "voices/short.wav").read_bytes())
    source = prompts(data, "voice", ["alice"])
    run(source, tmp_path / "label", *MIMIC)
    (row,) = rows(tmp_path / "label")
    assert row["heard"] == 0 and 'the voice "alice" was ignored' in row["warning"]
    run(source, tmp_path / "named", *MIMIC, "--audio-column", "voice")
    assert column(tmp_path / "named", "heard") == [12_000]
    source = prompts(data, "filename", ["to_be_made.wav"])
    run(source, tmp_path / "none", *MIMIC, "--audio-column", "none")
    assert column(tmp_path / "none", "heard") == [0]


def test_the_default_voice_is_part_of_the_job(data, out):
    source, voice = prompts(data, "ref_wav", ["", "voices/long.flac"]), data / "voices/short.wav"
    job = data / "job.toml"
    job.write_text(f'input = "prompts.csv"\nvoice = "voices/short.wav"\nmodel = "{MIMIC[1]}"')
    run(job, out, "--workers", 1)
    assert column(out, "heard") == [12_000, 24_000]
    assert run(source, out, *MIMIC, "--voice", voice)["run"] is None
    command = ["run", source, "--output", out]
    assert "--voice was" in refusal(*command, *MIMIC)
    assert "no model here takes a voice" in refusal(*command, *stage("Tones"), "--voice", voice)
    assert "page.wav" in refusal(*command, *MIMIC, "--voice", data / "voices/page.wav")
    soundfile.write(voice, np.zeros(100), 16_000)
    assert "--voice was" in refusal(*command, *MIMIC, "--voice", voice)
    run(out, data / "again", *MIMIC, "--voice", voice)
    assert column(data / "again", "heard") == [300, 300]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\na\n""\n \nb\n'),
        ("a.csv", "text,voice\na,\n,voices/long.flac\n,voices/short.wav\nb,\n,\n"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n{}\n{"text": "b"}\n'),
    ],
)
def test_a_row_with_no_text_fails_alone(data, out, name, content):
    (data / name).write_text(content)
    run(data / name, out, *MIMIC)
    causes = [it and it.split(": ", 1)[1] for it in column(out, "error")]
    assert causes == [None, *["the text is empty or missing"] * 2, None]


@pytest.mark.parametrize(("name", "seed"), [("seed", 2**63 - 1), ("Seed", 2**64 - 1)])
def test_seeds_arrive_whole(data, out, name, seed):
    run(prompts(data, name, [seed, 0, ""]), out, *MIMIC)
    given, zero, drawn = map(int, column(out, "draw"))
    assert (given, zero) == (seed, 0) and 0 < drawn < 2**32


@pytest.mark.parametrize(
    ("flags", "rate"),
    [(["--audio-format", "flac", "--channel", 1], 48_000), (["--sample-rate", 8000], 8000)],
)
def test_speech_keeps_the_models_rate_unless_another_is_asked_for(data, out, flags, rate):
    run(prompts(data, "voice", ["voices/short.wav"]), out, *MIMIC, *flags)
    (row,) = rows(out)
    assert row["sample_rate"] == soundfile.info(out / row["output_path"]).samplerate == rate


def test_in_a_chain_the_voice_is_the_latest_audio(data, out):
    run(prompts(data, "note", [""]), out, *stage("Tones"), *MIMIC)
    assert column(out, "heard") == [4800]


def test_sql_speaks_text_with_no_voice():
    query = (
        "SELECT infer(t).heard AS heard, infer(t).error AS error FROM (VALUES ('a'), (NULL)) v(t)"
    )
    assert sql(query, *MIMIC) == [
        {"heard": 0, "error": None},
        {"heard": None, "error": "the text is missing"},
    ]


def test_the_benchmarks_take_voices(data):
    def results(*arguments):
        flags = [*MIMIC, "--quick", "--json"]
        return json.loads(pipeline("bench", *arguments, *flags, env=NO_GPU)[0])["results"]

    voice = ["--voice", data / "voices/short.wav"]
    for result in results("concurrency", "--modes", "serial,batch", *voice):
        assert (result["status"], result["audio_s"]) == ("ok", pytest.approx(4 * 0.25))
    source = prompts(data, "voice", ["", "voices/long.flac"])
    modes = ["--modes", "model_only,lazy_local,eager_local,lazy_feed", "--epochs", 1]
    for result in results("placement", source, *modes):
        assert (result["status"], result["audio_s"]) == ("ok", pytest.approx(0.1 + 0.5))


@pytest.mark.parametrize(
    ("content", "flags", "heard", "warning"),
    [
        ("text,prompt\nsame,voices/short.wav", [], 12_000, None),
        ("text,ref_text,voice\nsame,play a.wav,voices/short.wav", [], 12_000, None),
        ("text,audio,ref_audio\nsame,voices/short.wav,", [], 0, None),
        ("text,filename\nsame,to_be_made.wav", ["--voice", "voices/long.flac"], 24_000, None),
        ("text,path,ref_wav,offset,duration\nsame,a.wav,voices/short.wav,0,0.1", [], 12_000, None),
        ("text,ref_wav,offset,duration\nsame,voices/short.wav,0,0.1", [], 4800, None),
        ("text,spk_wav\nsame,voices/short.wav", [], 0, "--audio-column"),
    ],
)
def test_other_columns_are_not_mistaken_for_the_voice(data, out, content, flags, heard, warning):
    (data / "a.csv").write_text(content)
    run("a.csv", out, *MIMIC, *flags, cwd=data)
    (row,) = rows(out)
    assert (row["text"], row["heard"]) == ("same", heard)
    assert warning in row["warning"] if warning else row["warning"] is None


def test_what_spreadsheets_save_is_read_rightly_or_refused(data, out):
    (data / "a.txt").write_text("text\tvoice\tseed\n雨\tvoices/short.wav\t7.0\n", "utf-16")
    run(data / "a.txt", out, *MIMIC)
    assert [(it["text"], it["heard"], it["draw"]) for it in rows(out)] == [("雨", 12_000, "7")]
    (data / "a.csv").write_text("text\nこんにちは\n", "shift_jis")
    assert "not UTF-8" in refusal("run", data / "a.csv", "--output", data / "o", *MIMIC)
