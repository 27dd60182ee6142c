"""How a function's code travels: to running workers, into a new process, and not into any file."""

import contextlib
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import textwrap
import threading

import pipeline
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pipeline import _functions

from support import environment, rows, wait_for_shards

SECRET = "hunter2-0f9e8d7c6b5a"


def numbers(count):
    return pipeline.read(pa.table({"n": range(count)}))


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def start_script(path, *arguments, hash_seed=0):
    command = [sys.executable, "-B", path, *map(str, arguments)]
    env = environment({"PYTHONHASHSEED": str(hash_seed)})
    return subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def script(path, *arguments, succeeds=True, **options):
    process = start_script(path, *arguments, **options)
    out, err = process.communicate(timeout=120)
    assert (process.returncode == 0) == succeeds, err
    return out if succeeds else err


def test_a_running_worker_runs_code_only_if_it_allows_that(start_worker):
    flow = numbers(100).map(lambda row: {"pid": os.getpid()})
    with pytest.raises(pipeline.Error, match="not started with --allow-code"):
        flow.to_arrow(cluster=start_worker().url)
    worker = start_worker("--allow-code")
    [pid] = set(flow.to_arrow(cluster=worker.url)["pid"].to_pylist())
    assert worker.pid in ancestors(pid)
    assert set(flow.to_arrow(cluster=worker.url)["pid"].to_pylist()) == {pid}


def ancestors(pid):
    while pid > 1:
        with open(f"/proc/{pid}/stat") as file:
            pid = int(file.read().rpartition(")")[2].split()[1])
        yield pid


class Relay(socketserver.ThreadingTCPServer):
    """Stands before a worker, and counts the bytes that are sent to it."""

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self.worker = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.sent = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection(self.worker) as worker, contextlib.suppress(OSError):
            threading.Thread(target=self.pass_back, args=(worker, client), daemon=True).start()
            while data := client.recv(1 << 20):
                self.sent += len(data)
                worker.sendall(data)

    def pass_back(self, worker, client):
        with contextlib.suppress(OSError):
            while data := worker.recv(1 << 20):
                client.sendall(data)

    def server_close(self):
        self.shutdown()
        super().server_close()


def test_plans_do_not_carry_a_large_captured_value(start_worker, tmp_path):
    weights = os.urandom(8 << 20)
    flow = numbers(400).map(lambda row: {"byte": weights[row["n"]]})
    with Relay(start_worker("--allow-code").url) as relay:
        flow.write(tmp_path / "out", cluster=relay.url, shard_rows=20)
    assert [row["byte"] for row in rows(tmp_path / "out")] == list(weights[:400])
    assert len(weights) < relay.sent < 2 * len(weights)


HELPERS = {
    "settings.py": "SCALE = 1\n",
    "tools/__init__.py": "",
    "tools/maths.py": """
        import dataclasses, functools
        import settings

        @dataclasses.dataclass
        class Box:
            size: int

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def scaled(n):
            from .late import OFFSET
            return Box(settings.SCALE * fibonacci(n) + OFFSET).size
    """,
    "tools/late.py": "OFFSET = 1000\n",
    "locked.py": """
        import threading
        LOCK = threading.Lock()

        def negative(n):
            with LOCK:
                return -n
    """,
    "job.py": """
        import os, shutil, sys
        import pipeline, locked, settings, tools.maths

        settings.SCALE = 10
        flow = pipeline.read([{"n": n} for n in range(6)])
        flow = flow.map(lambda row: {"scaled": tools.maths.scaled(row["n"])})
        flow = flow.map(lambda row: {"negative": locked.negative(row["n"])})
        shutil.rmtree(os.path.dirname(__file__))
        table = flow.to_arrow(cluster=sys.argv[1], on_error="raise")
        print(table["scaled"].to_pylist(), table["negative"].to_pylist())
    """,
}


def test_helper_modules_reach_a_worker_that_has_no_copy(start_worker, tmp_path):
    write_files(tmp_path / "project", HELPERS)
    out = script(tmp_path / "project/job.py", start_worker("--allow-code").url)
    assert out == "[1000, 1010, 1010, 1020, 1030, 1050] [0, -1, -2, -3, -4, -5]\n"


def test_code_with_no_file_names_its_line():
    cell = {"__name__": "__main__"}
    exec(compile("def f(row):\n    return {'x': 1 // row['n']}", "<cell 7>", "exec"), cell)
    [error, _] = numbers(2).map(cell["f"]).to_arrow()["error"].to_pylist()
    assert "ZeroDivisionError" in error and error.endswith("(<cell 7>:2)")


def test_what_cannot_be_pickled_is_named():
    guard = threading.Lock()
    with pytest.raises(pipeline.Error, match="it uses `guard`.*lock.*__init__ of a class"):
        numbers(1).map(lambda row: {"held": guard.locked()})


def test_another_python_is_refused_plainly(monkeypatch):
    monkeypatch.setattr(_functions.platform, "python_implementation", lambda: "OtherPython")
    with pytest.raises(pipeline.Error, match=r"made by OtherPython 3\.\d+, and .* here is CPython"):
        numbers(1).map(lambda row: {"x": 1}).to_arrow()


def test_a_captured_secret_reaches_no_file_and_no_message(tmp_path, capfd):
    api_key = SECRET

    def call(row):
        if row["n"] == 1:
            raise RuntimeError(f"the server refused {api_key}")
        return {"length": len(api_key)}

    flow = numbers(3).map(call)
    summary = flow.write(tmp_path / "out", workers=1)
    assert "the server refused ***" in rows(tmp_path / "out")[1]["error"]
    files = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    shown = [repr(flow), flow.explain(), str(summary), *capfd.readouterr(), *map(str, files)]
    pickled = _functions.step_of(call, "map", {})["code"]["contents"]["pickle"]
    assert not [text for text in shown if SECRET in text or pickled[:80] in text]


def test_a_measurement_runs_the_code_and_records_none_of_it():
    api_key = SECRET
    flow = numbers(200).map(lambda row: {"length": len(api_key)})
    record = json.dumps(flow.bench(quick=True))
    assert "python:<lambda>" in record
    assert SECRET not in record and "pickle" not in record


JOB = """
    import dataclasses, enum, re, sys, time
    import numpy as np, pipeline
    import helper

    STOP = {"a", "the", "of", "and", "to"}
    PATTERN = re.compile("[a-z]+")
    TABLE = np.arange(4)

    class Unit(enum.Enum):
        WORD = 1

    @dataclasses.dataclass
    class Splitter:
        limit: int = 3

        def __call__(self, row):
            time.sleep(0.002)
            words = [w for w in PATTERN.findall(row["line"]) if w not in STOP | {"x", "y", "z"}]
            count = TABLE[Unit.WORD.value]
            return [{"word": helper.loud(word), "n": count} for word in words[: self.limit]]

    flow = pipeline.read(sys.argv[1]).flat_map(Splitter())
    print(flow.write(sys.argv[2], shard_rows=20, accept_changes="accept" in sys.argv)["rows"])
"""
HELPER = "def loud(word):\n    return word.upper()\n"


@pytest.fixture
def lines(tmp_path):
    path = tmp_path / "lines.parquet"
    pq.write_table(pa.table({"line": ["the cat and the hat"] * 1000}), path)
    return path


def test_a_killed_job_resumes_from_a_moved_and_commented_script(tmp_path, lines, out):
    write_files(tmp_path / "a", {"job.py": JOB, "helper.py": HELPER})
    first = start_script(tmp_path / "a/job.py", lines, out, hash_seed=1)
    wait_for_shards(out, 3)
    first.send_signal(signal.SIGKILL)
    first.communicate()
    done = {path: path.stat().st_mtime_ns for path in out.glob("*.parquet")}
    assert len(done) < 50

    moved = {"other.py": f"\n    # A comment.\n\n{JOB}", "helper.py": f"\n\n{HELPER}"}
    write_files(tmp_path / "b", moved)
    assert script(tmp_path / "b/other.py", lines, out, hash_seed=2) == "2000\n"
    assert {path: path.stat().st_mtime_ns for path in done} == done
    assert [row["word"] for row in rows(out)] == ["CAT", "HAT"] * 1000
    assert len({row["id"] for row in rows(out)}) == 2000


def test_changed_code_or_values_stop_a_rerun(tmp_path, out):
    lines = tmp_path / "lines.parquet"
    pq.write_table(pa.table({"line": ["the cat"]}), lines)
    write_files(tmp_path, {"job.py": JOB, "helper.py": HELPER})
    script(tmp_path / "job.py", lines, out)
    for old, new in [
        ('"of"', '"off"'),
        ("= 3", "= 4"),
        ("arange(4)", "arange(5)"),
        ("upper", "title"),
    ]:
        write_files(
            tmp_path, {"job.py": JOB.replace(old, new), "helper.py": HELPER.replace(old, new)}
        )
        error = script(tmp_path / "job.py", lines, out, succeeds=False)
        assert "changed, in Splitter or a value that it uses" in error and "accept" in error
    assert script(tmp_path / "job.py", lines, out, "accept") == "1\n"


def test_parts_stay_exactly_once_when_a_worker_is_lost(start_worker, out):
    workers = [start_worker("--allow-code") for _ in range(2)]
    doomed = workers[0].pid

    def split(row):
        if row["n"] >= 200 and doomed in ancestors(os.getpid()):
            os.kill(doomed, signal.SIGKILL)
        return [{"part": part} for part in range(row["n"] % 3)]

    numbers(2000).flat_map(split).write(out, cluster=[w.url for w in workers], shard_rows=50)
    assert workers[0].poll() == -signal.SIGKILL
    expected = [(n, part) for n in range(2000) for part in range(n % 3)]
    assert [(row["n"], row["part"]) for row in rows(out)] == expected
