"""Every placement that the benchmark measures runs as a job, and writes the same."""

import json
import re
import shutil
import signal
import socket
import subprocess
import threading

import pytest
import trustme

from kills import contents, survive_kills
from support import (
    PIPELINE,
    environment,
    finish,
    refusal,
    run,
    stage,
    start,
    wait_for_shards,
    write_csv,
)

LAYOUTS = ["local", "feed", "cluster", "split"]
MODES = [f"{decoding}_{layout}" for layout in LAYOUTS for decoding in ("lazy", "eager")]
MEASURE = [*stage("Measure"), "--shard-rows=50"]
# Each decodes in other places: only for the model, for the writer too, and only after the model.
JOBS = {
    "outputs": stage("Measure"),
    "features too": [
        *stage("Measure"),
        "--features=kaldi",
        "--where=peak > 0.2 OR error IS NOT NULL",
    ],
    "speech": [*stage("Tones"), *stage("Measure"), "--audio-format=flac"],
}


def cluster(*workers):
    return ["--cluster", ",".join(worker.url for worker in workers)]


@pytest.fixture(scope="module")
def measured(long_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured") / "out"
    run(long_job.manifest, folder, *MEASURE)
    return contents(folder)


class Tap:
    """Forwards a port to a worker, and counts the bytes. It may take only so many connections."""

    def __init__(self, worker, connections=100):
        self.server = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.server.getsockname()[1]}"
        self.sizes = []
        port = int(worker.url.rsplit(":", 1)[1])
        threading.Thread(target=self.accept, args=(port, connections), daemon=True).start()

    def accept(self, port, connections):
        with self.server:
            for _ in range(connections):
                near, _ = self.server.accept()
                far = socket.create_connection(("127.0.0.1", port))
                self.sizes.append([])
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = (*ends, self.sizes[-1])
                    threading.Thread(target=self.copy, args=arguments, daemon=True).start()

    def copy(self, source, sink, sizes):
        try:
            while data := source.recv(1 << 20):
                sizes.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass


@pytest.mark.parametrize("job", JOBS)
def test_every_mode_writes_the_same(corpus, tmp_path, job):
    written = []
    for mode in MODES:
        run(corpus.manifest, tmp_path / mode, *JOBS[job], "--shard-rows=8", "--placement", mode)
        written.append(contents(tmp_path / mode))
    assert len(written[0]) >= 5
    assert written == [written[0]] * len(MODES)


@pytest.mark.parametrize("mode", ["eager_local", "lazy_feed", "lazy_split", "eager_split"])
def test_a_killed_job_writes_each_row_once(long_job, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("PIPELINE_PYTHON", environment()["PIPELINE_PYTHON"])
    command = [PIPELINE, "run", long_job.manifest, *MEASURE, "--placement", mode]
    assert survive_kills(command, tmp_path, kills=3, seed=1) >= 1


def test_a_job_resumes_under_another_placement(long_job, measured, out):
    job = start("run", long_job.manifest, "--output", out, *MEASURE, "--placement=eager_split")
    wait_for_shards(out, 4)
    job.kill()
    job.communicate()
    assert run(long_job.manifest, out, *MEASURE, "--placement=lazy_feed")["run"]["shards"] < 48
    assert contents(out) == measured


@pytest.mark.parametrize(
    ("mode", "workers", "victim"),
    [("lazy_split", 3, 1), ("lazy_split", 2, 1), ("eager_split", 3, 0), ("lazy_feed", 2, 0)],
    ids=["a decoder", "the only decoder", "the model's worker", "one that feeds the client"],
)
def test_a_job_survives_losing(long_job, measured, out, start_worker, mode, workers, victim):
    workers = [start_worker() for _ in range(workers)]
    flags = [*MEASURE, "--placement", mode, *cluster(*workers)]
    job = start("run", long_job.manifest, "--output", out, *flags)
    wait_for_shards(out, 4)
    workers[victim].send_signal(signal.SIGKILL)
    blamed = re.findall(r"worker (\S+): .*going on without it", finish(job)[1])
    assert blamed == [workers[victim].url]
    assert contents(out) == measured


@pytest.mark.quick
def test_rows_go_from_worker_to_worker(corpus, tmp_path, out, start_worker):
    # One may run no model, and the other may touch neither the audio nor the output.
    (tmp_path / "nothing").mkdir()
    model = stage("Measure")
    decoder = Tap(start_worker("--allow-path", tmp_path))
    runner = Tap(start_worker("--allow-path", tmp_path / "nothing", "--allow-model", model[1]))
    summary = run(corpus.manifest, out, *model, "--placement=lazy_split", *cluster(decoder, runner))
    assert (summary["rows"], summary["errors"]) == (40, 2)
    # Samples are floats at half the files' rate. A worker's first connection is the client's.
    samples = sum(2 * len(corpus.samples[row]) for row in range(40) if row not in corpus.bad)
    with_client = sum(decoder.sizes[0]) + sum(runner.sizes[0])
    assert sum(map(sum, decoder.sizes[1:])) > samples > 10 * with_client


def test_workers_reach_each_other_with_tls_and_the_token(corpus, tmp_path, out, start_worker):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "w.pem"
    )
    options = {"cwd": tmp_path, "env": {"PIPELINE_TOKEN": "a secret"}}
    workers = [start_worker("--tls-cert=w.pem", "--tls-key=w.pem", **options) for _ in range(2)]
    flags = [*stage("Measure"), "--placement=lazy_split", *cluster(*workers), "--tls-ca=ca.pem"]
    assert list(run(corpus.manifest, out, *flags, **options)["run"]["workers"]) == [workers[1].url]


def test_a_decoder_that_other_workers_cannot_reach_is_named(corpus, out, start_worker):
    hidden = Tap(start_worker(), connections=1)
    flags = [*stage("Measure"), "--placement=lazy_split", *cluster(start_worker(), hidden)]
    summary, warnings = finish(start("run", corpus.manifest, "--output", out, "--json", *flags))
    assert f"worker {hidden.url}: the worker that reads its rows can't reach it" in warnings
    assert (json.loads(summary)["rows"], json.loads(summary)["errors"]) == (40, 2)


def test_a_decoder_that_lacks_the_files_spoils_no_rows(corpus, tmp_path, out, start_worker):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("it needs the right to make mount namespaces")
    hide = f'mount -t tmpfs none {corpus.folder}/clips && exec "$@"'
    blind = start_worker(prefix=["unshare", "--mount", "sh", "-c", hide, "sh"])
    flags = [*stage("Measure"), "--shard-rows=4", "--placement=lazy_feed"]
    summary = run(corpus.manifest, out, *flags, *cluster(blind, start_worker()))
    assert summary["errors"] == 2
    assert blind.url not in summary["run"]["workers"]


def test_prompts_need_no_decoder(tmp_path):
    prompts = write_csv(tmp_path / "prompts.csv", [{"text": "a b"}, {"text": "c"}])
    for mode in ["eager_feed", "eager_split"]:
        assert run(prompts, tmp_path / mode, *stage("Shout"), "--placement", mode)["rows"] == 2


def test_a_mode_that_cannot_be_had_is_refused(corpus, out):
    arguments = ["run", corpus.manifest, "--output", out, *stage("Measure")]
    assert "2 or more workers" in refusal(*arguments, "--placement=lazy_split", "--workers=1")
    assert not out.exists()


def test_a_typed_placement_sets_aside_a_job_files_workers(corpus, tmp_path):
    for workers, mode in [(0, "lazy_split"), (2, "lazy_local")]:
        job = tmp_path / "job.toml"
        job.write_text(f'input = "{corpus.manifest}"\nworkers = {workers}\n')
        summary = run(job, tmp_path / mode, "--placement", mode)
        assert bool(summary["run"]["workers"]) == (mode == "lazy_split")


def test_a_model_joins_the_worker_that_another_has_named(corpus, out):
    chain = [*stage("Measure"), *stage("Shout"), "--for", "1", "workers=1"]
    assert run(corpus.manifest, out, *chain, "--placement=lazy_split")["rows"] == 40
