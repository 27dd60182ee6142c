"""`s3://` inputs and outputs, against moto's server on loopback."""

import itertools
import json
import logging
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import boto3
import numpy as np
import pytest
import soundfile
from moto.server import ThreadedMotoServer

import corpora
from kills import contents
from support import (
    ROOT,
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
from talks import talk

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
NUMBERS = itertools.count()


def settings(port):
    return KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


@pytest.fixture(scope="module")
def port():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@dataclass
class Bucket:
    client: object
    name: str
    env: dict

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            key = f"{prefix}/{path.relative_to(folder)}"
            self.client.put_object(Bucket=self.name, Key=key, Body=path.read_bytes())

    def keys(self, prefix):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/")
        return [entry["Key"].removeprefix(f"{prefix}/") for entry in listing.get("Contents", [])]

    def download(self, prefix, folder):
        for key in self.keys(prefix):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            body = self.client.get_object(Bucket=self.name, Key=f"{prefix}/{key}")["Body"]
            (folder / key).write_bytes(body.read())
        return folder


@pytest.fixture
def bucket(port, corpus):
    env = settings(port)
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=env["AWS_ENDPOINT_URL"],
        aws_access_key_id="test",
        aws_secret_access_key="test",
    )
    bucket = Bucket(client, f"bucket-{next(NUMBERS)}", env)
    client.create_bucket(Bucket=bucket.name)
    corpus.mend()
    bucket.upload(corpus.folder, "data")
    return bucket


@pytest.fixture
def start_proxy(port):
    started = []

    def start_one(*flags):
        command = [sys.executable, ROOT / "benchmarks/s3_proxy.py", str(port), *flags]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1], settings(int(started[-1].stdout.readline()))

    yield start_one
    for proxy in started:
        proxy.kill()
        proxy.wait()


@pytest.mark.parametrize(
    "flags",
    [[], ["--workers=2"], ["--format=webdataset"], ["--format=nemo", "--audio-format=flac"]],
)
def test_a_job_in_a_bucket_equals_one_on_disk(corpus, bucket, tmp_path, out, flags):
    flags = ["--shard-rows=16", *flags]
    run(corpus.manifest, out, *flags)
    arguments = [bucket / "data/train.csv", bucket / "out", *flags]
    assert run(*arguments, env=bucket.env)["rows"] == 40
    assert contents(bucket.download("out", tmp_path / "copy")) == contents(out)
    assert run(*arguments, env=bucket.env)["run"] is None
    bucket.client.put_object(Bucket=bucket.name, Key="out/mine.parquet", Body=b"mine")
    run(bucket / "data/clips/00.wav", bucket / "out/", "--overwrite", env=bucket.env)
    left = ["__job/job.json", "_summary.json", "mine.parquet", "part-000000.parquet"]
    assert bucket.keys("out") == left


def test_prefixes_odd_keys_and_bad_objects(corpus, bucket, tmp_path, out):
    clip = (corpus.folder / "clips/00.wav").read_bytes()
    for key, body in [("a b/100% #1?+é.wav", clip), ("empty.wav", b""), ("notes.txt", b"x")]:
        bucket.client.put_object(Bucket=bucket.name, Key=f"odd/{key}", Body=body)
    run(bucket / "odd", out, env=bucket.env)
    good, empty = rows(out)
    assert (good["id"], good["num_samples"]) == ("a b/100% #1?+é.wav", 8000)
    assert bucket / "odd/empty.wav" in empty["error"] and "empty" in empty["error"].split(": ")[-1]

    listed = f"../odd/./a b/100% #1?+é.wav\n{bucket / 'data/clips/01.flac'}\ngone.wav\n"
    bucket.client.put_object(Bucket=bucket.name, Key="lists/l.txt", Body=listed.encode())
    summary = run(bucket / "lists/l.txt", tmp_path / "listed", env=bucket.env)
    assert summary["failures"] == [f"line 3: {bucket / 'lists/gone.wav'}: no such object"]
    bucket.client.put_object(Bucket=bucket.name, Key="lists/gone.wav", Body=clip)
    summary = run(bucket / "lists/l.txt", tmp_path / "listed", "--retry-errors", env=bucket.env)
    assert (summary["rows"], summary["errors"]) == (3, 0)


def test_sql_and_bench_read_a_bucket(corpus, bucket):
    query = (
        "SELECT sum(audio_info(audio).duration) AS s, count(fbank(audio)) FROM read_manifest('{}')"
    )
    [remote] = sql(query.format(bucket / "data/train.csv"), env=bucket.env)
    assert list(remote.values()) == list(sql(query.format(corpus.manifest))[0].values())
    run(corpus.manifest, bucket / "out", env=bucket.env)
    for table in (f"read_manifest('{bucket / 'out'}')", f"'{bucket / 'out/part-000000.parquet'}'"):
        assert sql(f"SELECT count(features) AS n FROM {table}", env=bucket.env) == [{"n": 40}]
    means = []
    for source in (corpus.manifest, bucket / "data/clips", bucket / "out"):
        flags = ["--modes=lazy_local,lazy_cluster", "--trials=1", "--epochs=1", "--json"]
        record = json.loads(pipeline("bench", source, *flags, env=bucket.env)[0])
        means += [result["feature_mean"] for result in record["results"]]
    assert len(means) == 6 and len(set(means)) == 1


def test_audio_info_fetches_only_a_header(bucket, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(1_600_000, np.int16), 16000)
    bucket.client.upload_file(tmp_path / "long.wav", bucket.name, "long.wav")
    query = f"SELECT audio_info('{bucket / 'long.wav'}').duration AS s"
    assert sql(query, env=bucket.env) == [{"s": 100.0}]
    assert "bytes_read=8.19 K" in pipeline("sql", f"EXPLAIN ANALYZE {query}", env=bucket.env)[0]


def test_503s_and_dropped_connections_change_nothing(corpus, bucket, tmp_path, out, start_proxy):
    """The long clip takes several ranged reads, and its shard several uploaded parts."""
    samples = np.random.default_rng(3).integers(-99, 99, 5_000_000).astype(np.int16)
    soundfile.write(corpus.folder / "clips/00.wav", samples, 16000)
    bucket.upload(corpus.folder, "data")
    flags = ["--features=waveform", "--shard-rows=5"]
    run(corpus.manifest, out, *flags)
    proxy, env = start_proxy("--fault-rate=0.25")
    assert run(bucket / "data/train.csv", bucket / "out", *flags, env=env)["errors"] == 0
    assert contents(bucket.download("out", tmp_path / "copy")) == contents(out)
    proxy.kill()
    assert set(proxy.stdout.read().split()) == {"503", "drop_request", "drop_reply", "cut_reply"}


def test_an_outage_stops_the_job_and_fails_no_row(corpus, bucket, tmp_path, out, start_proxy):
    records = [{"path": bucket / f"data/{record['path']}"} for record in corpus.records]
    manifest = write_csv(tmp_path / "remote.csv", records)
    _, env = start_proxy("--fault-rate=1")
    assert "S3 requests keep failing" in refusal("run", manifest, "--output", out, env=env)
    assert run(manifest, out, env=bucket.env)["errors"] == 0


def test_a_killed_job_resumes_and_a_live_one_keeps_others_out(
    corpus, bucket, tmp_path, out, start_proxy
):
    run(corpus.manifest, out, "--shard-rows=1")
    arguments = ["run", corpus.manifest, "--output", bucket / "out", "--shard-rows=1"]
    job = start(*arguments, env=start_proxy("--latency=0.3")[1])
    wait_until(lambda: "part-000000.parquet" in bucket.keys("out"))
    assert "another job is writing" in refusal(*arguments, "--overwrite", env=bucket.env)
    job.send_signal(signal.SIGKILL)
    job.communicate()
    assert 0 < json.loads(pipeline(*arguments, "--json", env=bucket.env)[0])["run"]["shards"] < 40
    assert contents(bucket.download("out", tmp_path / "copy")) == contents(out)


def test_a_worker_is_confined_to_its_buckets(bucket, start_worker):
    roots = ["--allow-path", bucket / "data/clips", "--allow-path", bucket / "out"]
    flags = ["--cluster", start_worker(*roots, env=bucket.env).url]
    assert run(bucket / "data/train.csv", bucket / "out/a", *flags, env=bucket.env)["errors"] == 0
    arguments = ["run", bucket / "data/train.csv", "--output", bucket / "outer", *flags]
    assert "--allow-path" in refusal(*arguments, env=bucket.env)
    bucket.client.put_object(Bucket=bucket.name, Key="other/a.wav", Body=b"x")
    assert "sees none" in refusal(
        "run", bucket / "other", "-o", bucket / "out/b", *flags, env=bucket.env
    )
    for key in ("data/clips2/00.wav", "data/clips/../train.csv"):
        [row] = sql(f"SELECT decode_error('{bucket / key}') AS error", *flags)
        assert "--allow-path" in row["error"]


def test_credentials_are_never_sought_unless_asked_for(corpus, bucket, tmp_path, out):
    manifest = write_csv(tmp_path / "remote.csv", [{"path": bucket / "data/clips/00.wav"}])
    with socket.create_server(("127.0.0.1", 0)) as metadata:
        env = {
            "AWS_ENDPOINT_URL": bucket.env["AWS_ENDPOINT_URL"],
            "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{metadata.getsockname()[1]}",
        }
        for arguments in (
            ["run", bucket / "data/train.csv", "--output", out],
            ["run", manifest, "--output", out],
            ["run", corpus.manifest, "--output", bucket / "out"],
            ["sql", f"SELECT decode(audio) FROM read_manifest('{manifest}')"],
            ["sql", f"COPY (SELECT 1) TO '{bucket / 'x.csv'}'"],
        ):
            assert "AWS_ACCESS_KEY_ID" in refusal(*arguments, env=env)
        metadata.setblocking(False)
        with pytest.raises(BlockingIOError):
            metadata.accept()

        bucket.client.put_object_acl(Bucket=bucket.name, Key="data/clips/00.wav", ACL="public-read")
        assert run(manifest, out, env=env | {"PIPELINE_S3_CREDENTIALS": "anonymous"})["errors"] == 0

        query = f"SELECT decode(audio) FROM read_manifest('{manifest}')"
        asking = start("sql", query, env=env | {"PIPELINE_S3_CREDENTIALS": "instance"})
        metadata.settimeout(30)
        with metadata.accept()[0] as connection:
            assert connection.recv(100).startswith(b"PUT /latest/api/token")
        asking.kill()
        finish(asking, succeeds=False)


def test_a_missing_bucket_is_named(corpus, bucket, out):
    for source, output in [("s3://absent/train.csv", out), (corpus.manifest, "s3://absent/out")]:
        message = refusal("run", source, "--output", output, env=bucket.env)
        assert "s3://absent" in message and "no such bucket" in message


@pytest.mark.parametrize(
    "name",
    [
        "kaldi",
        "common_voice",
        "ljspeech",
        "librispeech",
        "gzipped_csv",
        "webdataset",
        "folder_of_gzipped_tars",
        "hugging_face_shards",
        "hugging_face_on_disk",
    ],
)
def test_corpora_and_shards_are_read_from_a_bucket(name, bucket, tmp_path, out):
    root = tmp_path / "corpus"
    root.mkdir()
    source = bucket / corpora.LAYOUTS[name](root).relative_to(tmp_path)
    bucket.upload(root, "corpus")
    corpora.check(corpora.decode(source, out, env=bucket.env))
    assert corpora.inspect(source, "--segment", 0.2, env=bucket.env)["rows"] == 12


def test_tuning_leaves_nothing_in_the_bucket(bucket, corpus):
    flags = ("--format", "nemo", "--budget", "1s", "--json")
    output, _ = pipeline("tune", corpus.manifest, "-o", bucket / "out", *flags, env=bucket.env)
    assert json.loads(output)["prediction"]["output_bytes"] > 0
    assert bucket.keys("out") == []


def test_long_objects_are_streamed(bucket, tmp_path):
    levels = np.random.default_rng(2).integers(-9000, 9000, 16_000 * 300, dtype=np.int16)
    (tmp_path / "long").mkdir()
    soundfile.write(tmp_path / "long/a.wav", levels, 16_000)
    soundfile.write(tmp_path / "long/b.flac", levels[: 16_000 * 150], 16_000)
    bucket.upload(tmp_path / "long", "long")
    run(bucket / "long/", bucket / "copy", "--audio-format", "wav", env=bucket.env)
    copy = bucket.download("copy", tmp_path / "copy")
    for row, seconds in zip(rows(copy), [300, 150], strict=True):
        written = soundfile.read(copy / row["output_path"], dtype="int16")[0]
        assert np.array_equal(written, levels[: 16_000 * seconds])


def test_folders_of_scores_in_a_bucket_lead_back_to_their_audio(corpus, bucket, out):
    run(bucket / "data/train.csv", bucket / "jobs/a", "--format=webdataset", env=bucket.env)
    run(bucket / "jobs/a", bucket / "jobs/b", *stage("Measure"), env=bucket.env)
    assert run(bucket / "jobs/*", out, "--audio-format=wav", env=bucket.env)["errors"] == 0
    for row, samples in zip(rows(out), corpus.samples * 2, strict=True):
        assert np.array_equal(soundfile.read(out / row["output_path"], dtype="int16")[0], samples)


@pytest.mark.parametrize("kind", ["--format=nemo", "--format=webdataset"])
def test_a_job_in_a_bucket_is_updated(bucket, corpus, tmp_path, kind):
    source, flags = bucket / "data/train.csv", [kind, "--shard-rows=16", "--where=duration > 0.7"]
    run(source, bucket / "out", *flags, env=bucket.env)
    del corpus.records[18:30]
    write_csv(corpus.manifest, corpus.records)
    soundfile.write(corpus.folder / corpus.records[16]["path"], corpus.samples[9], 16000)
    bucket.upload(corpus.folder, "data")
    summary = run(source, bucket / "out", "--update", *flags, env=bucket.env)
    assert summary["run"]["update"] == {"kept": 18, "made": 1, "removed": 13}
    run(source, bucket / "fresh", *flags, env=bucket.env)
    updated, fresh = (bucket.download(name, tmp_path / name) for name in ("out", "fresh"))
    assert contents(updated) == contents(fresh)


def test_vad_reads_a_long_object_as_it_does_a_file(bucket, tmp_path, out):
    if not shutil.which("espeak-ng"):
        pytest.skip("it needs espeak-ng")
    (folder := tmp_path / "talks").mkdir()
    samples = talk(60, seed=0, rate=48_000)
    soundfile.write(folder / "long.wav", np.tile(samples, 3), 48_000)
    soundfile.write(folder / "short.flac", samples[:480_000], 48_000)
    bucket.upload(folder, "talks")
    run(bucket / "talks/", out, "--step", "vad", "--threads", 2, env=bucket.env)
    run(folder, tmp_path / "local", "--step", "vad")
    remote, local = (
        [(row["id"], row["offset"], row["duration"]) for row in rows(job)]
        for job in (out, tmp_path / "local")
    )
    assert remote == local
    assert len(local) > 20
