"""A flow's training loader, its live speech, and its measurements."""

import io
import pickle
import time

import numpy as np
import pipeline
import pytest
import soundfile

from support import FIXTURES, ROOT, wait_until

STAGES = f"python:{ROOT}/tests/stages.py"


def halves(row):
    return [{"offset": half / 4, "duration": 0.25, "half": half} for half in (0, 1)]


@pytest.mark.parametrize("placement", [{}, {"workers": 1}])
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_loader_has_the_flows_rows_and_columns(corpus, is_in_memory, placement):
    corpus.mend()
    files = [(corpus.folder / record["path"]).read_bytes() for record in corpus.records]
    held = [
        {"id": record["id"], "speaker": record["speaker"], "audio": file}
        for record, file in zip(corpus.records, files, strict=True)
    ]
    flow = pipeline.read(held if is_in_memory else corpus.manifest).filter("speaker = 's1'")
    flow = flow.flat_map(halves).with_column("text", "upper(speaker)").limit(15)
    with flow.loader("waveform", max_seconds=1, shuffle=True, **placement) as loader:
        batches = list(loader)
    assert loader.rows == 15 and {*batches[0]} == {"features", "lengths", "ids", "text", "half"}
    assert (
        sorted(id for batch in batches for id in batch["ids"])
        == [f"{row:03}#{half}" for row in range(1, 40, 4) for half in (0, 1)][:15]
    )
    for batch in batches:
        assert {*batch["text"]} == {"S1"}
        for id, half, samples in zip(batch["ids"], batch["half"], batch["features"], strict=True):
            expected = corpus.samples[int(id[:3])][4000 * half :][:4000]
            np.testing.assert_array_equal(samples[:, 0] * 32768, expected)


def test_a_loaders_steps_run_once_and_its_copy_resumes(corpus, tmp_path):
    log = tmp_path / "log"

    def label(row):
        with open(log, "a") as file:
            print(row["id"], file=file)
        return {"label": int(row["speaker"][1]), "other": 0}

    flow = pipeline.read(corpus.manifest).map(label, outputs={"label": int, "other": int})
    with pytest.raises(TypeError, match="feature_dmi"):
        flow.loader(feature_dmi=8)
    loader = flow.select("label", "speaker").loader(batch_size=8, shuffle=True, on_error="skip")
    batches = iter(loader)
    first = next(batches)
    assert first["label"].tolist() == [int(id) % 4 for id in first["ids"]]
    assert "speaker" in first and "other" not in first
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(loader.state_dict())
    assert [batch["ids"] for batch in copy] == [batch["ids"] for batch in batches]
    assert loader.skipped == 2 and len(log.read_text().split()) == 40


def test_a_loader_hears_of_the_rows_that_steps_failed(corpus):
    corpus.mend()
    flow = pipeline.read(corpus.manifest).map(lambda row: {"share": 60 // (int(row["id"]) - 30)})
    with pytest.raises(pipeline.RowError, match="ZeroDivisionError") as raised:
        list(flow.loader())
    assert raised.value.id == "030" and str(raised.value).count("30.wav") == 1
    assert sum(len(batch["share"]) for batch in flow.loader(on_error="skip")) == 39
    with pytest.raises(ValueError, match="no row to load"):
        flow.filter("false").limit(0).loader()


def by_row(chunks):
    spoken = {}
    for chunk in chunks:
        spoken.setdefault(chunk.id, []).append(chunk)
    return spoken


@pytest.mark.parametrize("placement", [{}, {"workers": 2}])
def test_chunks_follow_earlier_steps(tmp_path, placement, caplog):
    (tmp_path / "prompts.txt").write_text("a bb. ccc\nskip\nraise\n" + "dddd\n" * 80)
    flow = (
        pipeline.read(tmp_path / "prompts.txt")
        .filter("text <> 'skip'")
        .flat_map(lambda row: [{"text": part} for part in row["text"].split(". ")])
        .infer(f"{STAGES}:Tones")
    )
    spoken = by_row(flow.stream(**placement))
    assert len(spoken) == 83 and "2#0" not in spoken
    assert all(sum(chunk.is_last for chunk in row) == 1 for row in spoken.values())
    assert all(row[-1].is_last and len(row[-1].audio) == 0 for row in spoken.values())
    samples = np.concatenate([chunk.audio for chunk in spoken["1#0"]])
    assert samples.tolist() == [1 / 32] * 2400 + [2 / 32] * 2400
    assert spoken["1#1"][0].sample_rate == 24000 and samples.dtype == np.float32
    assert "no good" in spoken["3#0"][-1].error and "no good" in caplog.text
    assert sorted(by_row(flow.limit(2).stream(**placement))) == ["1#0", "1#1"]
    with pytest.raises(pipeline.RowError, match="no good"):
        list(flow.stream(on_error="raise", **placement))


def test_chunks_come_while_the_model_speaks_and_leaving_stops_it(tmp_path):
    log = tmp_path / "log"
    flow = pipeline.read([{"text": "hello forever"}])
    chunks = flow.infer(f"{STAGES}:Tones", option={"log": log}).stream()
    assert next(chunks).audio.tolist() == [5 / 32] * 2400
    wait_until(log.exists)
    del chunks

    def has_stopped():
        before = log.stat().st_size
        time.sleep(0.3)
        return log.stat().st_size == before

    wait_until(has_stopped, 10)


def test_a_voice_reaches_the_model_and_it_is_told_to_stream(corpus):
    flow = pipeline.read([{"text": "a"}])
    voice = corpus.folder / "clips/00.wav"
    assert flow.infer(f"{STAGES}:Mimic", voice=voice).take(1)[0]["heard"] == 24000
    chunks = list(flow.infer(f"{STAGES}:Speaker", voice=voice, option={"pause": 0.05}).stream())
    assert [len(chunk.audio) for chunk in chunks] == [2400] * 4 + [0]


def test_a_built_in_models_chunks_add_up_to_its_clips():
    flow = pipeline.read([{"text": "Hello."}, {"text": "Goodbye."}])
    flow = flow.infer(FIXTURES / "vibevoice", dtype="f32", ddpm_steps=3, forced_length=3)
    spoken = by_row(flow.stream())
    assert [len(chunks) for chunks in spoken.values()] == [4, 4]
    for row in flow:
        whole = soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0]
        joined = np.concatenate([chunk.audio for chunk in spoken[row["id"]]])
        np.testing.assert_allclose(joined, whole, atol=1e-4)


def test_bench_and_tune_measure_a_function_over_a_table(out):
    def slow(row):
        time.sleep(0.002)
        return {"twice": 2 * row["n"]}

    flow = pipeline.read([{"n": n} for n in range(64)]).filter("n >= 0").map(slow)
    measured = flow.bench(modes=["lazy_local"], trials=1)
    assert [result["status"] for result in measured["results"]] == ["ok"]
    assert "slow" in repr(measured)
    assert flow.write(out, **flow.tune(budget="15s"))["rows"] == 64
