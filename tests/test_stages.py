"""The model runtime, through Python stages: batching, failures, chains and workers."""

import json
import os
import signal

import pytest
import soundfile

from inline_stages import is_running
from support import (
    finish,
    pipeline,
    refusal,
    rows,
    run,
    sql,
    stage,
    start,
    wait_until,
    write_csv,
)

PATIENT = ("--max-wait", 60_000)


@pytest.fixture
def prompts(tmp_path):
    def write(*lines):
        path = tmp_path / "prompts.txt"
        path.write_text("".join(f"{line}\n" for line in lines))
        return path

    return write


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.mark.quick
def test_outputs_become_typed_columns_and_bad_files_keep_their_errors(corpus, out, tmp_path):
    assert run(corpus.manifest, out, *stage("Measure"))["errors"] == 2
    run(corpus.manifest, tmp_path / "plain", "--features", "waveform", "--sample-rate", 8000)
    for row, plain in zip(rows(out), rows(tmp_path / "plain"), strict=True):
        assert (row["id"], row["error"]) == (plain["id"], plain["error"])
        assert "features" not in row
        if row["error"]:
            assert row["peak"] is None and row["ends"] is None
            continue
        samples = [frame[0] for frame in plain["features"]]
        assert row["ends"] == [samples[0], samples[-1]]
        assert row["peak"] == max(map(abs, samples))
        assert row["samples"] == row["num_samples"] == len(samples)
        assert (row["is_long"], row["rate"]) == (len(samples) > 8000, 8000)
    assert run(out, tmp_path / "again")["errors"] == 2


def test_features_can_be_written_beside_outputs_and_failed_rows_retried(corpus, out, tmp_path):
    flags = [*stage("Measure"), "--features", "kaldi", "--where", "is_long"]
    run(corpus.manifest, out, *flags)
    assert [row["error"].count("line") for row in rows(out) if row["error"]] == [1, 1]
    corpus.mend()
    assert run(corpus.manifest, out, *flags, "--retry-errors")["errors"] == 0
    run(corpus.manifest, tmp_path / "plain")
    expected = [row["features"] for row in rows(tmp_path / "plain")[21:]]
    assert [row["features"] for row in rows(out)] == expected


@pytest.mark.alone
def test_batches_keep_to_their_size_and_budget_and_span_shards(corpus, out):
    run(corpus.manifest, out, *stage("Batches"), "--batch-size", 19, "--shard-rows", 5, *PATIENT)
    assert {row["size"] for row in rows(out)} == {19, None}
    run(corpus.manifest, out, *stage("Batches"), "--batch-seconds", 4, "--overwrite")
    sound = [row for row in rows(out) if not row["error"]]
    assert max(row["size"] * row["longest"] for row in sound) <= 4 * 16000
    assert max(row["size"] for row in sound) >= 5


@pytest.mark.alone
def test_rows_of_like_length_share_a_batch(prompts, out):
    texts = ["a", "b" * 40] * 8
    run(prompts(*texts), out, *stage("TextBatches"), "--batch-size", 4, *PATIENT)
    assert [(row["text"], row["longest"]) for row in rows(out)] == [(it, len(it)) for it in texts]
    run(prompts(*texts), out, *stage("TextBatches"), "--batch-tokens", 20, "--overwrite")
    assert [row["size"] for row in rows(out)] == [8, 2] * 8


@pytest.mark.alone
def test_replicas_share_the_rows_and_seeds_do_not_depend_on_them(prompts, tmp_path):
    source, draws = prompts(*range(24)), []
    for name, flags in [("a", ["--replicas", 3, "--streams", 2]), ("b", []), ("c", ["--seed", 1])]:
        run(source, tmp_path / name, *stage("TextBatches", pause=0.05), "--batch-size", 2, *flags)
        draws.append([row["draw"] for row in rows(tmp_path / name)])
    assert len({row["process"] for row in rows(tmp_path / "a")}) == 3
    assert draws[0] == draws[1] and len({*draws[1], *draws[2]}) == 48


@pytest.mark.quick
def test_an_exception_fails_its_own_row_and_the_class_is_built_once(prompts, out, log):
    run(prompts("a", "raise", "b", "wrong type", "c"), out, *stage("Shout", log=log))
    assert [row["shouted"] for row in rows(out)] == ["A", None, "B", None, "C"]
    errors = [row["error"] for row in rows(out)]
    assert errors[1].startswith("line 2: ") and "ValueError: no good (stages.py:" in errors[1]
    assert "shouted should be text, and is 7" in errors[3]
    assert log.read_text().count("built") == 1


@pytest.mark.parametrize(("poison", "cause"), [("crash", "SIGSEGV"), ("hang", "no progress")])
@pytest.mark.alone
def test_a_row_that_keeps_stopping_the_process_fails_alone(prompts, out, log, poison, cause):
    source = prompts("a", poison, "crash once", "b")
    run(source, out, *stage("Shout", log=log), "--model-timeout", 1)
    assert [row["shouted"] for row in rows(out)] == ["A", None, "CRASH ONCE", "B"]
    assert cause in rows(out)[1]["error"]


def test_a_model_that_dies_on_every_row_stops_the_job(prompts, out):
    assert "keeps dying" in refusal("run", prompts(*["crash"] * 40), "-o", out, *stage("Shout"))
    assert not list(out.glob("*.parquet"))


@pytest.mark.quick
def test_running_out_of_memory_halves_the_batch(prompts, out):
    source = prompts(*["a"] * 40)
    _, err = pipeline("run", source, "--output", out, *stage("Shout", fits=5), *PATIENT)
    assert [row["shouted"] for row in rows(out)] == ["A"] * 40
    assert "batches of 8" in err and "batches of 4" in err and "batches of 2" not in err


def test_a_row_too_large_by_itself_fails_and_leaves_the_batch_whole(prompts, out, log):
    summary = run(prompts("huge", *["tiny"] * 200), out, *stage("Shout", log=log))
    assert summary["errors"] == 1 and "MemoryError" in rows(out)[0]["error"]
    assert "batch 16" in log.read_text().split("batch 1\n", 1)[1]


def test_many_deadly_rows_together_do_not_stop_a_model_that_works(prompts, out):
    source = prompts("a", *["crash"] * 13, "b")
    assert run(source, out, *stage("Shout"), "--batch-size", 1)["errors"] == 13


@pytest.mark.quick
def test_streamed_audio_is_joined_heard_by_the_next_model_and_written(prompts, out):
    models = [*stage("Tones"), *stage("Measure")]
    run(prompts("a bb", "half way raise", "dddd"), out, *models)
    first, failed, last = rows(out)
    assert (first["spoken"], first["samples"], last["spoken"]) == ("ab", 1600, "d")
    audio, rate = soundfile.read(out / first["output_path"])
    assert rate == 24_000 and audio.tolist() == [1 / 32] * 2400 + [2 / 32] * 2400
    assert failed["error"].count("line 2") == 1 and failed["output_path"] is None


@pytest.mark.quick
def test_a_later_model_sees_the_columns_so_far_and_a_job_file_can_chain_them(corpus, out):
    job, models = corpus.folder / "job.toml", [stage("Measure")[1], stage("Echo")[1]]
    job.write_text(f'input = "train.csv"\nmodel = {json.dumps(models)}\n')
    run(job, out)
    assert rows(out)[1]["seen"] == "001 s1 4200"


def test_a_changed_model_does_not_resume(prompts, out):
    source = prompts("a")
    run(source, out, *stage("Shout", suffix="1"))
    assert rows(out)[0]["shouted"] == "A1"
    assert run(source, out, *stage("Shout", suffix="1"), "--replicas", 2)["run"] is None
    assert "options was" in refusal("run", source, "-o", out, *stage("Shout", suffix="2"))
    assert "--model was" in refusal("run", source, "-o", out, *stage("TextBatches"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (stage("Missing"), "has no class Missing"),
        (stage("Undeclared"), "must name its columns"),
        (stage("Broken"), "RuntimeError: no weights"),
        (stage("Shout", colour="red"), "colour is no option"),
        ([*stage("Shout"), "--weights", "random"], "random_weights parameter"),
        ([*stage("Shout"), "--features", "kaldi"], "no features or audio to write"),
        (["--model", "python:subprocess:Popen"], "a module of your own"),
        (["--language", "en"], "need a --model"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(prompts, out, flags, message):
    assert message in refusal("run", prompts("a"), "--output", out, *flags)
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '\ufeff{"a"}, b\r\n\r\n雨\r\n'),
        ("a.csv", 'Prompt,kind\n"{""a""}, b",x\n雨,y\n'),
        ("a.csv", 'text\n"{""a""}, b"\n雨\n'),
        ("a.jsonl", '{"prompt": "{\\"a\\"}, b"}\n{"prompt": "雨"}'),
    ],
)
def test_prompts_come_in_any_usual_file(tmp_path, out, name, content):
    (tmp_path / name).write_text(content, newline="")
    run(tmp_path / name, out, *stage("Shout"), "--workers", 1)
    assert [row["shouted"] for row in rows(out)] == ['{"A"}, B', "雨"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_model_process_outlives_its_job(prompts, out, log, stop):
    job = start("run", prompts("hang"), "--output", out, *stage("Shout", log=log))
    wait_until(lambda: "started" in log.read_text())
    job.send_signal(stop)
    finish(job, succeeds=False)
    _, model, *_, helper = log.read_text().split()
    wait_until(lambda: not is_running(model) and not is_running(helper))


def test_a_worker_cancels_between_steps_and_keeps_the_model(start_worker, prompts, out, log):
    flags = [*stage("Tones", log=log), "--cluster", start_worker().url]
    job = start("run", prompts("forever"), "--output", out, *flags)
    wait_until(lambda: "step" in log.read_text())
    job.send_signal(signal.SIGINT)
    finish(job, succeeds=False)
    assert run(prompts("a"), out, *flags, "--overwrite")["errors"] == 0


def test_models_go_only_to_workers_with_a_gpu_and_stay_loaded(
    start_worker, corpus, tmp_path, out, log
):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho '100, 1, GPU-a, One'\necho '100, 1, GPU-b, Two'\n")
    driver.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    without, with_gpus = start_worker(env={"CUDA_VISIBLE_DEVICES": ""}), start_worker(env=path)
    flags = [*stage("Batches", log=log, pause=0.1), "--batch-size", 4, "--shard-rows", 4]
    for _ in range(2):
        cluster = f"{without.url},{with_gpus.url}"
        summary = run(corpus.manifest, out, *flags, "--cluster", cluster, "--overwrite")
        assert summary["run"]["workers"] == {with_gpus.url: 10}
    assert {row["device"] for row in rows(out)} == {"cuda:0", "cuda:1", None}
    assert len(log.read_text().split()) == 2
    flags += ["--cluster", without.url, "--device", "cuda"]
    assert "no GPU" in refusal("run", corpus.manifest, "--output", out, *flags)


def test_a_worker_reloads_a_stage_whose_file_has_changed(start_worker, prompts, tmp_path, out):
    code = """
import atexit, pathlib
class Say:
    takes, outputs = "text", {{"text": str}}
    def __init__(self, loud=True):
        atexit.register(pathlib.Path(__file__).with_suffix(".ended").touch)
        self.loud = loud
    def __call__(self, rows):
        return [f"{word} {{self.loud}}" for _ in rows]
"""
    flags = ["--model", f"python:{tmp_path}/say.py:Say", "--cluster", start_worker().url]
    for word in ("one", "three"):
        (tmp_path / "say.py").write_text(code.format(word=word))
        run(prompts("a"), out, *flags, "--option", "loud=False", "--overwrite")
        assert [(row["text"], row["input_text"]) for row in rows(out)] == [(f"{word} False", "a")]
    assert (tmp_path / "say.ended").exists()


def test_prompts_and_tables_of_outputs_feed_text_models(prompts, tmp_path, out):
    run(prompts("a"), out, *stage("Shout"))
    run(out, tmp_path / "again", *stage("TextBatches"))
    assert [(row["shouted"], row["longest"]) for row in rows(tmp_path / "again")] == [("A", 1)]
    query = f"SELECT infer(text).shouted AS loud FROM read_prompts('{prompts('b')}')"
    assert sql(query, *stage("Shout")) == [{"loud": "B"}]
    (tmp_path / "list.json").write_text('["one", "two"]')
    assert "list.json" in refusal("run", tmp_path / "list.json", "-o", out, *stage("Shout"))


def test_a_confined_worker_runs_only_the_models_that_it_names(start_worker, prompts, tmp_path, out):
    worker = start_worker("--allow-path", tmp_path, "--allow-model", stage("Shout")[1])
    flags = ["run", prompts("a"), "--output", out, "--cluster", worker.url]
    assert "--allow-model" in refusal(*flags, *stage("Tones"))
    pipeline(*flags, *stage("Shout"))


@pytest.mark.parametrize("placement", [[], ["--workers", 2]])
@pytest.mark.alone
def test_sql_runs_models_only_on_the_rows_that_it_needs(corpus, placement):
    query = f"""
        SELECT id, infer(audio).samples AS n, infer(audio).error AS error,
               infer(text, '{stage("Shout")[1]}').shouted AS loud
        FROM read_manifest('{corpus.manifest}') WHERE id IN ('001', '007')"""
    good, bad = sql(query, *stage("Measure"), *placement)
    assert good == {"id": "001", "n": 4200, "error": None, "loud": 'LINE 1, "É"'}
    assert bad["n"] is None and "07.flac" in bad["error"]
    query = f"SELECT max(infer(audio).size) AS n FROM read_manifest('{corpus.manifest}') WHERE "
    assert sql(query + "speaker = 's0'", *stage("Batches"), *placement) == [{"n": 10}]


def test_wer_ignores_case_and_punctuation(tmp_path):
    pairs = write_csv(tmp_path / "a.csv", [{"a": "It's a DOG, sir.", "b": "its a cat sir"}])
    query = f"SELECT wer(a, b) AS rate, wer(a, NULL) AS none FROM '{pairs}'"
    assert sql(query) == [{"rate": 0.25, "none": None}]
