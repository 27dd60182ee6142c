"""An outage is never a row's fault: it is waited out, or the job stops and can be resumed."""

import http.server
import json
import os
import shutil
import signal
import tarfile
import threading
import time

import pytest

from kills import contents
from support import finish, pipeline, refusal, rows, run, sql, start, wait_for_shards, write_csv

PLACEMENTS = pytest.mark.parametrize("placement", [[], ["--workers=2"]], ids=["threads", "workers"])
BRIEFLY = "--outage-wait=0.5s"


def errors_in(folder):
    query = f"SELECT count(error) AS n FROM '{folder}/*.parquet'"
    return sql(query)[0]["n"] if list(folder.glob("*.parquet")) else 0


@pytest.fixture
def mounted(corpus):
    """2,400 good rows, whose folder can be swapped for an empty one, as when a mount vanishes."""

    class Mount:
        clips = corpus.folder / "clips"
        flags = ("--shard-rows=50", "--feature-dim=8", "--sample-rate=8000")
        manifest = write_csv(corpus.folder / "long.csv", corpus.records * 60)

        def vanish(self):
            self.clips.rename(corpus.folder / "away")
            self.clips.mkdir()

        def come_back(self):
            (corpus.folder / "away").rename(self.clips)

    corpus.mend()
    return Mount()


@PLACEMENTS
@pytest.mark.parametrize("flags", [[], ["--segment=60"]], ids=["whole", "segments"])
def test_a_mount_that_is_away_for_a_second_fails_no_row(mounted, out, placement, flags):
    job = start("run", mounted.manifest, "-o", out, "--json", *mounted.flags, *placement, *flags)
    wait_for_shards(out, 2)
    mounted.vanish()
    time.sleep(1)
    mounted.come_back()
    printed, said = finish(job)
    assert "trying again" in said
    assert (json.loads(printed)["rows"], json.loads(printed)["errors"]) == (2400, 0)


@PLACEMENTS
def test_a_mount_that_stays_away_stops_the_job_until_it_is_back(mounted, out, placement):
    arguments = ["run", mounted.manifest, "-o", out, BRIEFLY, *mounted.flags, *placement]
    job = start(*arguments)
    wait_for_shards(out, 2)
    mounted.vanish()
    assert "no row was failed" in finish(job, succeeds=False)[1]
    assert "seems to be away" in refusal(*arguments)
    assert errors_in(out) == 0
    mounted.come_back()
    assert json.loads(pipeline(*arguments, "--json")[0])["errors"] == 0


def test_a_mount_that_is_away_from_the_start_is_waited_for(mounted, out):
    mounted.vanish()
    job = start("run", mounted.manifest, "-o", out, "--json", *mounted.flags)
    assert "trying again" in job.stderr.readline()
    mounted.come_back()
    assert json.loads(finish(job)[0])["errors"] == 0


@PLACEMENTS
def test_an_output_that_is_away_for_a_second(long_job, out, placement):
    job = start("run", long_job.manifest, "-o", out, *long_job.flags, *placement)
    wait_for_shards(out, 2)
    away = out.rename(out.with_name("away"))
    time.sleep(1)
    away.rename(out)
    finish(job)
    assert contents(out) == long_job.expected


@PLACEMENTS
def test_whole_shards_of_files_that_never_existed_are_failed_rows(corpus, out, placement):
    lost = [{"path": f"lost/{row}.wav"} for row in range(20)]
    listed = write_csv(corpus.folder / "some.csv", [*lost, {"path": "clips/00.wav"}, *lost])
    assert run(listed, out, "--shard-rows=4", *placement)["errors"] == 40


def failing_reads(corpus, error, when=""):
    if not shutil.which("strace"):
        pytest.skip("it needs strace")
    files = [word for path in (corpus.folder / "clips").glob("1*") for word in ("-P", path)]
    faults = ["-e", "trace=pread64", "-e", f"inject=pread64:error={error}{when}"]
    return ["strace", "-f", "-qq", "-o", os.devnull, *files, *faults]


@pytest.mark.parametrize("error", ["EIO", "ESTALE", "ETIMEDOUT", "ENOMEM", "EHOSTDOWN"])
def test_reads_that_fail_now_and_then_change_nothing(corpus, tmp_path, out, error):
    run(corpus.manifest, out, prefix=failing_reads(corpus, error, ":when=1+2"))
    run(corpus.manifest, tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


def test_reads_that_keep_failing_stop_the_job(corpus, out):
    prefix = failing_reads(corpus, "EIO")
    assert "Input/output error" in refusal(
        "run", corpus.manifest, "-o", out, BRIEFLY, prefix=prefix
    )
    assert run(corpus.manifest, out)["errors"] == 2


@pytest.fixture
def bucket(corpus):
    """A bucket in which each key is one clip, unless `refusals` has its status and code."""
    clip = (corpus.folder / "clips/00.wav").read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            refused = server.refusals.get(self.path.rsplit("/")[-1], server.refusals.get("*"))
            status, code = refused or (206, None)
            last = min(int(self.headers["Range"].split("-")[1]), len(clip) - 1)
            body = f"<Error><Code>{code}</Code></Error>".encode() if code else clip[: last + 1]
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("Content-Range", f"bytes 0-{last}/{len(clip)}")
            self.send_header("ETag", server.etag)
            self.end_headers()
            self.wfile.write(body)

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    server = Server(("127.0.0.1", 0), Handler)
    server.refusals, server.etag = {}, '"first"'
    server.env = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
    }
    records = [{"path": f"s3://speech/{row}.wav"} for row in range(12)]
    server.manifest = write_csv(corpus.folder / "remote.csv", records)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@PLACEMENTS
@pytest.mark.parametrize("answer", [(403, "AccessDenied"), (400, "InvalidRequest")])
def test_a_bucket_that_refuses_everything_fails_no_row(bucket, out, placement, answer):
    bucket.refusals["*"] = answer
    arguments = ["run", bucket.manifest, "-o", out, "--shard-rows=4", "--json", *placement]
    assert "no row was failed" in refusal(*arguments, BRIEFLY, env=bucket.env)
    assert errors_in(out) == 0
    job = start(*arguments, env=bucket.env)
    assert "trying again" in job.stderr.readline()
    bucket.refusals.clear()
    assert json.loads(finish(job)[0])["errors"] == 0


@PLACEMENTS
def test_one_objects_refusal_is_its_rows_error_until_it_passes(bucket, out, placement):
    bucket.refusals = {"3.wav": (400, "KeyTooLongError"), "5.wav": (403, "AccessDenied")}
    first, second = run(bucket.manifest, out, *placement, env=bucket.env)["failures"]
    assert "3.wav" in first and "KeyTooLongError" in first and "access denied" in second
    assert run(bucket.manifest, out, *placement, env=bucket.env)["run"] is None
    bucket.refusals.clear()
    summary = run(bucket.manifest, out, *placement, env=bucket.env)
    assert (summary["errors"], summary["run"]["rows"]) == (0, 2)


def test_an_object_with_another_etag_is_a_change(bucket, out):
    run(bucket.manifest, out, env=bucket.env)
    bucket.etag = '"second"'
    assert "s3://speech/0.wav" in refusal("run", bucket.manifest, "-o", out, env=bucket.env)


@pytest.mark.parametrize("flags", [[], ["--format=nemo", "--workers=2"], ["--format=webdataset"]])
def test_the_same_command_tries_again_the_rows_whose_files_were_mended(
    corpus, tmp_path, out, flags
):
    flags = ["--shard-rows=16", *flags]
    assert run(corpus.manifest, out, *flags)["errors"] == 2
    assert run(corpus.manifest, out, *flags)["run"] is None
    corpus.mend()
    summary = run(corpus.manifest, out, *flags)
    assert (summary["errors"], summary["run"]["rows"]) == (0, 2)
    run(corpus.manifest, tmp_path / "clean", *flags)
    assert contents(out) == contents(tmp_path / "clean")
    assert run(corpus.manifest, out, *flags, "--verify")["run"] is None


def test_mending_files_lets_a_job_past_its_error_limit(corpus, out):
    run(corpus.manifest, out, "--shard-rows=8")
    (out / "_summary.json").unlink()
    assert "--max-errors" in refusal("run", corpus.manifest, "-o", out, "--max-errors=0")
    corpus.mend()
    assert run(corpus.manifest, out, "--max-errors=0")["errors"] == 0


def test_a_job_in_which_no_row_succeeds_fails_each_time(corpus, out):
    listed = write_csv(corpus.folder / "bad.csv", [corpus.records[row] for row in corpus.bad])
    for _ in range(2):
        printed, said = finish(start("run", listed, "-o", out, "--json"), succeeds=False)
        assert json.loads(printed)["errors"] == 2 and "no row succeeded" in said
    assert all(row["error"] for row in rows(out))
    corpus.mend()
    assert run(listed, out)["errors"] == 0


def test_rows_that_were_decoded_and_then_dropped_have_succeeded(corpus, out):
    summary = run(corpus.manifest, out, "--where=duration > 100")
    assert (summary["rows"], summary["errors"], summary["filtered"]) == (2, 2, 38)


def test_a_cut_tar_fails_the_job_and_keeps_the_rows_before_the_cut(corpus, out):
    corpus.mend()
    with tarfile.open(corpus.folder / "a.tar", "w") as tar:
        tar.add(corpus.folder / "clips", ".")
    os.truncate(corpus.folder / "a.tar", 200_000)
    for _ in range(2):
        said = refusal("run", corpus.folder / "a.tar", "-o", out, "--max-errors=50%")
        assert "unknown number of rows" in said and "a.tar" in said
    assert sum(row["error"] is None for row in rows(out)) > 5


def test_a_manifests_broken_line_is_one_failed_row(corpus, out):
    listed = corpus.folder / "broken.jsonl"
    listed.write_text('{"path": "clips/00.wav"}\n{"path": "cli\n{"path": "clips/02.wav"}\n')
    summary = run(listed, out)
    assert (summary["rows"], summary["errors"]) == (3, 1)


def test_ctrl_c_ends_the_wait(mounted, out):
    mounted.vanish()
    job = start("run", mounted.manifest, "-o", out, "--outage-wait=1h")
    assert "trying again" in job.stderr.readline()
    job.send_signal(signal.SIGINT)
    finish(job, succeeds=False)
    assert job.returncode == 130


def test_a_finished_job_stays_so_if_its_failed_rows_cant_be_tried_again(tmp_path, out):
    (tmp_path / "calls.py").write_text(
        "class Calls:\n    takes = 'text'\n    outputs = {'n': int}\n"
        "    def __call__(self, rows):\n"
        "        return [1 if r['text'] == 'live' else ConnectionError('dead') for r in rows]\n"
    )
    (tmp_path / "prompts.txt").write_text("live\ndead\n" * 20)
    flags = ["--model", f"python:{tmp_path}/calls.py:Calls", BRIEFLY]
    for _ in range(2):
        assert run(tmp_path / "prompts.txt", out, *flags)["errors"] == 20
        assert (out / "_summary.json").exists()


@pytest.mark.parametrize("comes", [True, False])
def test_a_second_mount_is_waited_for_once(corpus, out, comes):
    (corpus.folder / "second").mkdir()
    late = [{"path": f"second/clips/{row:02}.wav"} for row in range(0, 40, 2)]
    listed = write_csv(corpus.folder / "two.csv", [{"path": "clips/00.wav"}, *late])
    job = start("run", listed, "-o", out, "--json", "--outage-wait", "15s" if comes else "0.3s")
    assert "second is empty" in job.stderr.readline()
    if comes:
        (corpus.folder / "second/clips").symlink_to(corpus.folder / "clips")
    assert json.loads(finish(job)[0])["errors"] == (0 if comes else 20)
