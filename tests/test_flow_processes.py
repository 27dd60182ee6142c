"""What flows leave running, how they stop, and how they show their progress."""

import contextlib
import os
import pty
import signal
import time

import pipeline
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from support import ROOT, environment, finish, start_python, wait_until

STAGES = f"python:{ROOT}/tests/stages.py"
PROMPTS = [{"text": "a"}, {"text": "b"}]


def is_running(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def process_of(flow, **placement):
    return flow.take(1, **placement)[0]["process"]


@pytest.mark.parametrize("placement", [{}, {"workers": 1}])
def test_models_stay_loaded_for_other_flows_until_released(tmp_path, placement):
    flow = pipeline.read(PROMPTS).infer(f"{STAGES}:TextBatches")
    process = process_of(flow, **placement)
    other = pipeline.read([{"text": "c"}]).filter(lambda row: True).infer(f"{STAGES}:TextBatches")
    assert process_of(other, **placement) == process
    flow.write(tmp_path / "out", **placement)
    query = f"SELECT process FROM '{tmp_path}/out/*.parquet'"
    assert {*pipeline.sql(query)["process"].to_pylist()} == {process}
    pipeline.release()
    wait_until(lambda: not is_running(process), 10)
    assert process_of(flow, **placement) != process


def test_a_query_keeps_its_model(corpus):
    call = f"infer(audio, '{STAGES}:Whereabouts').process"
    query = f"SELECT {call} AS p FROM read_manifest('{corpus.manifest}') LIMIT 1"
    assert pipeline.sql(query)["p"][0].as_py() == pipeline.sql(query)["p"][0].as_py() > 0


def test_an_edited_stage_and_a_killed_worker_start_anew(tmp_path):
    stage = tmp_path / "edited.py"
    code = "class Stage:\n takes = 'text'\n outputs = {'n': int}\n def __call__(self, rows):\n"
    flow = pipeline.read(PROMPTS).infer(f"python:{stage}:Stage")
    for number in (1, 22):
        stage.write_text(f"{code}  return [{number}] * len(rows)\n")
        assert flow.take(1)[0]["n"] == flow.take(1, workers=1)[0]["n"] == number
    # A child that has ended has no command line, and this way of asking passes over it.
    infos = [(process, process.info) for process in psutil.process_iter(["ppid", "cmdline"])]
    children = [(child, info["cmdline"]) for child, info in infos if info["ppid"] == os.getpid()]
    workers = [child for child, words in children if "worker" in (words or [])]
    assert workers
    for worker in workers:
        worker.kill()
        # It shows as a zombie before its last thread has ended. This leaves it to be reaped.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert flow.take(1, workers=1)[0]["n"] == 22


def test_only_so_many_idle_models_stay():
    def flow(number):
        return pipeline.read(PROMPTS).infer(f"{STAGES}:TextBatches", option={"pause": number / 1e6})

    processes = [process_of(flow(number)) for number in range(11)]
    assert not any(map(is_running, processes[:2])) and all(map(is_running, processes[-2:]))


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_nothing_outlives_the_program(ending):
    code = f"""
        import os, pipeline, psutil

        flow = pipeline.read([{{"n": n}} for n in range(500)]).map(lambda row: {{"m": 1}})
        flow.count(workers=1)
        unfinished = flow.iter_batches(1)
        next(unfinished)
        print(*[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
        {ending}
    """
    printed, said = finish(start_python(code), succeeds=ending == "pass")
    processes = [int(word) for word in printed.split()]
    assert len(processes) >= 3 and said == ""
    wait_until(lambda: not any(map(is_running, processes)), 15)


@pytest.mark.parametrize("sink", ["to_arrow()", "write(sys.argv[1], workers=1, shard_rows=2)"])
def test_ctrl_c_stops_the_work_while_other_threads_run(tmp_path, out, sink):
    code = f"""
        import os, pathlib, sys, threading, time
        import pipeline

        gate = pathlib.Path(sys.argv[2])
        def wait(row):
            gate.with_suffix(".reached").touch()
            while row["n"] > 3 and not gate.exists():
                time.sleep(0.01)
            return {{"m": row["n"]}}
        def tell():
            while not gate.with_suffix(".reached").exists():
                time.sleep(0.01)
            print("waiting", flush=True)
        threading.Thread(target=tell).start()

        flow = pipeline.read([{{"n": n}} for n in range(9)]).map(wait, outputs={{"m": int}})
        try:
            flow.{sink}
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        gate.touch()
        result = flow.{sink}
        print(result["rows"] if isinstance(result, dict) else len(result))
    """
    process = start_python(code, out, tmp_path / "gate", start_new_session=True)
    assert process.stdout.readline() == "waiting\n", process.stderr.read()
    # A terminal and a notebook both signal the whole group, workers included.
    os.killpg(process.pid, signal.SIGINT)
    start = time.monotonic()
    assert process.stdout.readline() == "interrupted\n" and time.monotonic() - start < 5
    assert process.stdout.readline() == "9\n"
    finish(process)


def test_an_iterator_reads_only_a_little_ahead_and_dropping_it_cancels(tmp_path):
    log = tmp_path / "log"

    def note(row):
        time.sleep(0.002)
        with open(log, "a") as file:
            file.write(".")
        return {"m": 1}

    flow = pipeline.read([{"n": n} for n in range(100_000)]).map(note, outputs={"m": int})
    for _ in flow:
        break

    def has_stopped():
        before = log.stat().st_size
        time.sleep(0.3)
        return log.stat().st_size == before

    wait_until(has_stopped, 10)
    assert log.stat().st_size < 5000


@pytest.mark.parametrize("workers", [0, 1])
def test_a_forked_child_has_its_own_models_and_leaves_its_parents(workers):
    code = f"""
        import os, sys
        import pipeline

        flow = pipeline.read([{{"text": "a"}}] * 300).infer("{STAGES}:TextBatches")
        rows = flow.iter_batches(1, batch_format="numpy", workers={workers})
        process = next(rows)["process"][0]
        if not (child := os.fork()):
            assert flow.take(1, workers={workers})[0]["process"] != process
            try:
                list(rows)
            except RuntimeError as error:
                print(error)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print(sum(batch["process"][0] == process for batch in rows))
    """
    refusal, count = finish(start_python(code))[0].splitlines()
    assert "forked child" in refusal and count == "299"


SLOW_FLOW = """
import time, pipeline
def slow(row):
    time.sleep(0.025)
    return {"m": 1}
flow = pipeline.read([{"n": n} for n in range(80)]).map(slow, outputs={"m": int}, replicas=1)
"""


def test_a_notebook_gets_one_bar_that_moves_and_tracebacks_with_its_lines(out, capfd):
    manager, kernel = start_new_kernel(env=environment(), startup_timeout=120)
    try:
        for sink in ("flow.count()", f"flow.write({str(out)!r})", "flow.count(progress=False)"):
            messages = []
            reply = kernel.execute_interactive(SLOW_FLOW + sink, output_hook=messages.append)
            assert reply["content"]["status"] == "ok", reply["content"]
            shown = [message for message in messages if "display_data" in message["msg_type"]]
            if "False" in sink:
                assert not shown
                continue
            assert [message["msg_type"] for message in shown].count("display_data") == 1
            bars = [message["content"]["data"]["text/html"] for message in shown]
            assert any('value="0.' in bar and " left" in bar for bar in bars), bars
            assert bars[-1].startswith('<progress value="1.000"></progress> 80/80 rows')
        cell = "def invert(row):\n return {'x': 1 / row['n']}\nflow.limit(2).map(invert).count()"
        kernel.execute_interactive(cell)
        # Under pytest, the kernel leaves its standard error as it is.
        assert "1 / row['n']" in capfd.readouterr().err
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_terminal_gets_a_line_that_is_cleared_and_a_pipe_nothing():
    assert finish(start_python(SLOW_FLOW + "flow.count()")) == ("", "")
    screen, terminal = pty.openpty()
    process = start_python(SLOW_FLOW + "flow.count()", stderr=terminal)
    assert process.wait(120) == 0
    drawn = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert "/80 rows" in drawn and "\n" not in drawn and drawn.endswith("\r\x1b[2K")
