"""Jobs and queries on workers that fail, and workers that guard their files."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import dataclass

import pytest
import trustme

from kills import contents
from support import (
    finish,
    pipeline,
    refusal,
    rows,
    run,
    sql,
    start,
    wait_for_shards,
    wait_until,
    write_csv,
)

TOKEN = {"PIPELINE_TOKEN": "a secret"}


@dataclass
class Network:
    """A client's namespace, joined by a veth pair to one for each worker, and to nothing else."""

    client: list
    workers: list

    def cut(self, index):
        subprocess.run(
            [*self.workers[index].inside, "ip", "link", "set", "wire", "down"], check=True
        )

    @property
    def flags(self):
        return ["--cluster", ",".join(worker.url for worker in self.workers)]


@pytest.fixture
def network(start_worker, tmp_path_factory):
    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    client, *hosts = names = [f"pipeline-{os.getpid()}-{host}" for host in ("client", "a", "b")]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", client]).returncode:
        pytest.skip("it needs iproute2, and the right to make network namespaces")
    try:
        workers = []
        for index, host in enumerate(hosts):
            ip(f"netns add {host}")
            ip(f"-n {client} link add to{index} type veth peer name wire netns {host}")
            for name, device, number in ((client, f"to{index}", 1), (host, "wire", 2)):
                ip(f"-n {name} address add 10.77.{index}.{number}/24 dev {device}")
                ip(f"-n {name} link set {device} up")
            inside = ["ip", "netns", "exec", host]
            flags = ["--allow-path", tmp_path_factory.getbasetemp(), "--trusted-network"]
            workers.append(
                start_worker(*flags, listen=f"10.77.{index}.2:7000", prefix=inside, env=TOKEN)
            )
            workers[-1].inside = inside
        yield Network(["ip", "netns", "exec", client], workers)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def start_job(long_job, out, network):
    arguments = ["run", long_job.manifest, "--output", out, "--json", *long_job.flags]
    return start(*arguments, *network.flags, prefix=network.client, env=TOKEN)


def test_workers_on_other_hosts_write_the_shards(long_job, out, network):
    summary = json.loads(finish(start_job(long_job, out, network))[0])
    assert sorted(summary["run"]["workers"]) == [worker.url for worker in network.workers]
    assert contents(out) == long_job.expected
    flags = ["--modes=lazy_local,lazy_cluster", "--n-samples=40", "--trials=1", *network.flags]
    text, _ = pipeline("bench", long_job.manifest, *flags, prefix=network.client, env=TOKEN)
    assert "on 2 workers" in text and "bit for bit" in text


FAULTS = {
    "dies": lambda network, index: network.workers[index].kill(),
    "hangs": lambda network, index: network.workers[index].send_signal(signal.SIGSTOP),
    "is cut off": Network.cut,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_others_finish_when_a_worker(long_job, out, network, fault):
    job = start_job(long_job, out, network)
    wait_for_shards(out, 4)
    FAULTS[fault](network, 0)
    shards = json.loads(finish(job)[0])["run"]["workers"]
    assert shards[network.workers[1].url] > 24
    assert contents(out) == long_job.expected


@pytest.mark.parametrize("fault", FAULTS)
def test_a_job_notices_and_can_resume_when_every_worker(long_job, out, network, fault):
    job = start_job(long_job, out, network)
    wait_for_shards(out, 4)
    for index in (0, 1):
        FAULTS[fault](network, index)
    job.wait(30)
    assert "died, hung or was cut off" in finish(job, succeeds=False)[1]
    run(long_job.manifest, out, *long_job.flags)
    assert contents(out) == long_job.expected


def test_a_query_survives_a_worker(long_job, network):
    query = f"SELECT id, cardinality(fbank(audio)) AS n FROM read_manifest('{long_job.manifest}')"
    running = start(
        "sql", query, "--format=jsonl", *network.flags, prefix=network.client, env=TOKEN
    )
    lines = [running.stdout.readline()]
    network.cut(0)
    lines += running.stdout.readlines()
    finish(running)
    assert [json.loads(line) for line in lines] == sql(query)


def test_a_slow_worker_gets_few_shards(long_job, out, network):
    job, slow, done = start_job(long_job, out, network), network.workers[0], threading.Event()

    def throttle():
        while not done.is_set():
            slow.send_signal(signal.SIGSTOP)
            done.wait(1)
            slow.send_signal(signal.SIGCONT)
            time.sleep(0.005)

    wait_for_shards(out)
    threading.Thread(target=throttle).start()
    try:
        shards = json.loads(finish(job)[0])["run"]["workers"]
    finally:
        done.set()
    assert shards.get(slow.url, 0) < 12 and contents(out) == long_job.expected


def test_a_worker_that_wakes_late_cant_touch_the_next_job(long_job, corpus, out, start_worker):
    sleeper = start_worker()
    job = start("run", long_job.manifest, "-o", out, *long_job.flags, "--cluster", sleeper.url)
    wait_for_shards(out, 2)
    sleeper.send_signal(signal.SIGSTOP)
    job.send_signal(signal.SIGSTOP)
    # As on a file system whose locks don't reach other hosts.
    (out / "__job/lock").unlink()
    run(corpus.manifest, out, "--overwrite")
    expected = contents(out)
    sleeper.send_signal(signal.SIGCONT)
    job.send_signal(signal.SIGCONT)
    assert "another job has taken" in finish(job, succeeds=False)[1]
    assert contents(out) == expected


def test_a_job_starts_without_a_missing_worker_and_takes_it_in(long_job, out, start_worker):
    first, late = start_worker(), start_worker()
    late.kill()
    late.wait()
    flags = [*long_job.flags, "--cluster", f"{first.url},{late.url}", "--json"]
    job = start("run", long_job.manifest, "--output", out, *flags)
    assert f"worker {late.url}: can't connect" in job.stderr.readline()
    first.send_signal(signal.SIGSTOP)
    start_worker(listen=late.url)
    assert late.url in json.loads(finish(job)[0])["run"]["workers"]
    assert contents(out) == long_job.expected


@pytest.mark.quick
def test_a_wrong_token_is_refused_before_anything_is_deleted(corpus, out, start_worker):
    run(corpus.manifest, out)
    flags = ["--cluster", f"{start_worker().url},{start_worker(env=TOKEN).url}"]
    for command in (["run", corpus.manifest, "-o", out, "--overwrite"], ["sql", "SELECT 1"]):
        assert "PIPELINE_TOKEN" in refusal(*command, *flags, env={"PIPELINE_TOKEN": "wrong"})
    assert len(rows(out)) == 40


def test_tls(corpus, tmp_path, out, start_worker):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    url = start_worker("--tls-cert=cert.pem", "--tls-key=key.pem", cwd=tmp_path, env=TOKEN).url
    assert url.startswith("https://")
    options = {"cwd": tmp_path, "env": TOKEN}
    assert run(corpus.manifest, out, "--cluster", url, "--tls-ca=ca.pem", **options)["rows"] == 40
    flags = ["--modes=lazy_cluster", "--trials=1", "--cluster", url, "--tls-ca=ca.pem"]
    pipeline("bench", corpus.manifest, *flags, **options)
    plain = start_worker().url
    for flags, cause in [
        ([url, "--tls-ca=other.pem"], "certificate"),
        ([url], "certificate"),
        ([url.replace("https", "http")], "https://"),
        ([plain, "--tls-ca=ca.pem"], "https://"),
        ([plain.replace("http", "https")], "http://"),
    ]:
        assert cause in refusal("sql", "SELECT 1", "--cluster", *flags, **options)
    assert "key" in refusal("worker", "--tls-cert=other.pem", "--tls-key=key.pem", **options)


@pytest.mark.quick
def test_a_worker_reads_only_under_its_roots(corpus, tmp_path, start_worker):
    secret = shutil.copy(corpus.folder / "clips/00.wav", tmp_path / "secret.wav")
    (corpus.folder / "link.wav").symlink_to(secret)
    (corpus.folder / "up").symlink_to(tmp_path)
    paths = ["clips/00.wav", secret, "../secret.wav", "link.wav", "up/secret.wav", "s3://b/a.wav"]
    manifest = write_csv(corpus.folder / "mixed.csv", [{"path": path} for path in paths])
    flags = ["--cluster", start_worker("--allow-path", corpus.folder).url]
    run(manifest, corpus.folder / "out", *flags)
    query = "SELECT decode_error(audio) AS a, audio_info(path).error AS b FROM read_manifest('{}')"
    errors = [row["error"] for row in rows(corpus.folder / "out")]
    for found in (
        errors,
        *zip(*(row.values() for row in sql(query.format(manifest), *flags)), strict=True),
    ):
        assert found[0] is None and all("--allow-path" in error for error in found[1:])


def test_a_worker_writes_only_under_its_roots(corpus, tmp_path, out, start_worker):
    flags = ["--cluster", start_worker("--allow-path", corpus.folder).url]
    (tmp_path / "elsewhere").mkdir()
    (corpus.folder / "link").symlink_to(tmp_path / "elsewhere")
    for output in (out, corpus.folder / "../out", corpus.folder / "link/out"):
        assert "--allow-path" in refusal("run", corpus.manifest, "--output", output, *flags)
    (corpus.folder / "inside").mkdir()
    (corpus.folder / "inside/_media").symlink_to(tmp_path / "elsewhere")
    refusal("run", corpus.manifest, "--output", corpus.folder / "inside", "--format=nemo", *flags)
    assert not list(tmp_path.rglob("*.parquet")) and not list(tmp_path.glob("elsewhere/0*"))


def test_a_worker_that_cant_see_the_audio_spoils_no_rows(long_job, out, start_worker):
    out.mkdir()
    blind = start_worker("--allow-path", out)
    arguments = ["run", long_job.manifest, "--output", out, *long_job.flags, "--cluster"]
    assert "sees none of" in refusal(*arguments, blind.url)
    _, warnings = pipeline(*arguments, f"{blind.url},{start_worker().url}")
    assert f"worker {blind.url}" in warnings and contents(out) == long_job.expected


def test_workers_stop_when_their_client_is_killed(long_job, out, start_worker):
    job = start(
        "run", long_job.manifest, "-o", out, *long_job.flags, "--cluster", start_worker().url
    )
    wait_for_shards(out)
    job.kill()
    job.communicate()
    wait_until(lambda: not list(out.glob("__job/staging-*/*")))
    assert len(list(out.glob("*.parquet"))) < 48
