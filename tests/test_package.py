"""The Python package's functions and command, and its wheel in a fresh environment."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pipeline
import pytest
import soundfile

from support import PIPELINE, ROOT, environment, features, finish, rows, run, wait_for_shards
from support import wait_until as until


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {"env": environment(), "text": True, **pipes, **options}
    return subprocess.Popen([*map(str, command)], **options)


@pytest.mark.quick
def test_load_and_fbank_take_a_path_bytes_or_samples(corpus, out):
    path = corpus.folder / "clips/03.flac"
    samples, rate = pipeline.load(path)
    assert (rate, samples.dtype) == (16000, np.float32)
    np.testing.assert_array_equal(samples * 32768, corpus.samples[3])
    span = pipeline.load(path.read_bytes(), offset=0.25, duration=0.1)[0]
    np.testing.assert_array_equal(span, samples[4000:5600])
    assert len(pipeline.load(str(path), sample_rate=8000)[0]) == len(samples) // 2

    run(path, out, "--features", "lhotse", "--feature-dim", 40, "--snip-edges", "true")
    for audio in (path, path.read_bytes(), (samples, rate)):
        found = pipeline.fbank(audio, "lhotse", feature_dim=40, snip_edges=True)
        np.testing.assert_array_equal(found, features(rows(out)[0]))


def test_a_channel_and_the_native_rate_can_be_chosen(tmp_path):
    both = np.random.default_rng(0).integers(-999, 999, (500, 2)).astype(np.int16)
    soundfile.write(tmp_path / "a.wav", both, 22050)
    samples, rate = pipeline.load(tmp_path / "a.wav", sample_rate="native", channel=1)
    assert rate == 22050 and np.array_equal(samples * 32768, both[:, 1])


def test_a_clip_that_cannot_be_read_is_named(corpus):
    with pytest.raises(pipeline.RowError, match=r"07\.flac: .*HTML"):
        pipeline.load(corpus.folder / "clips/07.flac")
    with pytest.raises(pipeline.RowError, match=r"21\.flac: No such file"):
        pipeline.fbank(corpus.folder / "clips/21.flac")
    with pytest.raises(ValueError, match="floats.*int16"):
        pipeline.fbank((corpus.samples[0], 16000))
    with pytest.raises(TypeError, match=r"\(samples, rate\)"):
        pipeline.fbank(np.zeros(9000))


@pytest.mark.quick
def test_sql_gives_an_arrow_table(corpus, caplog):
    table = f"read_manifest('{corpus.manifest}')"
    found = pipeline.sql(f"-- all\nSELECT id, fbank(audio) AS f FROM {table}", workers=1)
    assert found["id"].to_pylist() == [record["id"] for record in corpus.records]
    np.testing.assert_array_equal(
        found["f"][1].as_py(), pipeline.fbank(corpus.folder / "clips/01.flac")
    )
    assert found["f"].null_count == 2 and "07.flac" in caplog.text
    assert pipeline.sql(f"SELECT id FROM {table} WHERE id = ''").schema.names == ["id"]
    with pytest.raises(pipeline.Error, match="nope"):
        pipeline.sql(f"SELECT nope FROM {table}")


@pytest.mark.quick
def test_run_and_bench_give_their_records(corpus, out):
    summary = pipeline.run(corpus.manifest, out, where="speaker <> 's0'", workers=2, feature_dim=8)
    assert (summary["rows"], summary["errors"]) == (30, 2) and len(rows(out)) == 30
    with pytest.raises(pipeline.Error, match="overwrite"):
        pipeline.run(corpus.manifest, out, feature_dim=9)
    with pytest.raises(TypeError, match="wokers"):
        pipeline.run(corpus.manifest, out, wokers=2)
    (corpus.folder / "job.toml").write_text('input = "train.csv"\noutput = "o"\nfeature_dim = 4')
    assert pipeline.run(corpus.folder / "job.toml", feature_dim=6)["rows"] == 40
    assert features(rows(corpus.folder / "o")[0]).shape[1] == 6

    modes = ["eager_local", "lazy_local"]
    record = pipeline.bench(corpus.manifest, modes=modes, trials=1, epochs=1)
    assert [(it["mode"], it["status"]) for it in record["results"]] == [(it, "ok") for it in modes]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_job_stops_with_the_python_that_started_it(long_job, out, stop):
    def jobs(*conditions):
        command = ["pgrep", *conditions, "-f", "__main__.py run"]
        return subprocess.run(command, stdout=subprocess.PIPE).stdout.split()

    code = "import pipeline, sys; pipeline.run(*sys.argv[1:], shard_rows=1, feature_dim=8)"
    process = start(sys.executable, "-c", code, long_job.manifest, out)
    wait_for_shards(out)
    (job,) = jobs("-P", str(process.pid))
    process.send_signal(stop)
    finish(process, succeeds=False)
    until(lambda: job not in jobs(), 10)
    assert len(list(out.glob("*.parquet"))) < 2400


@pytest.mark.quick
def test_importing_loads_no_heavy_library():
    code = "import pipeline, sys; print(*{'numpy', 'pyarrow', 'torch'} & {*sys.modules})"
    assert finish(start(sys.executable, "-c", code))[0] == "\n"


def test_the_manuals_python_runs(corpus):
    corpus.mend()
    pages = [ROOT / "README.md", ROOT / "docs/python.md", ROOT / "docs/loader.md"]
    blocks = [
        it for page in pages for it in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    given = "import pipeline, torch\ndef train(*_): pass\n"
    assert len(blocks) >= 4
    (corpus.folder / "clips/01.flac").rename(corpus.folder / "clip.flac")
    (corpus.folder / "clips/01.flac").symlink_to("../clip.flac")
    finish(start(sys.executable, "-c", given + "\n".join(blocks), cwd=corpus.folder))


def test_the_wheel_runs_the_main_job_in_a_fresh_environment(tmp_path, corpus):
    wheels = list((PIPELINE.parent.parent / "wheels").glob("pipeline_dataflow-*-abi3-*.whl"))
    assert len(wheels) == 1, "scripts/test builds it"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    programs = tmp_path / "env/bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", wheels[0]], check=True)

    # No ffmpeg, no cargo, and no other Python.
    bare = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path)}}
    printed = finish(start("pipeline", "bench", "--lazy", "--trials", 1, "--json", **bare))[0]
    results = json.loads(printed)["results"]
    assert {it["status"] for it in results} == {"ok"}
    assert "lazy_cluster" in [it["mode"] for it in results]
    assert start("pipeline", "run", "nowhere", "-o", "o", **bare).wait() == 1

    code = """
        import importlib.util, pathlib, sys
        import pipeline

        assert not importlib.util.find_spec("torch")
        files = {path.name for path in pathlib.Path(pipeline.__file__).parent.iterdir()}
        assert {"py.typed", "_native.pyi"} <= files
        print(sum(len(it["ids"]) for it in pipeline.Loader(sys.argv[1], on_error="skip")))
    """
    assert (
        finish(start("python", "-c", textwrap.dedent(code), corpus.manifest, **bare))[0] == "38\n"
    )
