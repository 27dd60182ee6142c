"""Python stages that are plain functions, or async."""

import socketserver
import threading
import time

import pytest

from inline_stages import notes, numbers, write_module, write_stage
from support import refusal, rows, run

TYPED = """
from __future__ import annotations
from collections.abc import Iterator
from typing import TypedDict
class Result(TypedDict):
    twice: int
"""


@pytest.mark.parametrize(
    ("code", "column", "values"),
    [
        ("def stage(row: Unknown) -> Result: return {'twice': 2 * N}", "twice", [0, 2]),
        ("def stage(row) -> list[int]: return [N]", "stage", [[0], [1]]),
        ("def stage(row) -> dict: return N\nstage.outputs = Result", "twice", [0, 1]),
        ("def stage(row) -> list[Result]: return [{'twice': 7}] * 2 * N", "twice", [7, 7]),
        ("def stage(row) -> Iterator[int]: yield from [N, 5]", "stage", [0, 5, 1, 5]),
        ("async def stage(row) -> Iterator[Result]: yield N; yield 5", "twice", [0, 5, 1, 5]),
        (
            "class stage:\n def __call__(self, rows) -> list[Result]: return [N for row in rows]",
            "twice",
            [0, 1],
        ),
    ],
)
def test_an_annotation_declares_the_outputs(tmp_path, out, code, column, values):
    source = TYPED + code.replace("N", "int(row['text'])") + "\nstage.takes = 'text'"
    run(numbers(tmp_path, 2), out, *write_module(tmp_path, source))
    assert [row[column] for row in rows(out)] == values


@pytest.mark.quick
def test_a_function_hears_audio_takes_options_and_fails_one_row_at_a_time(corpus, tmp_path, out):
    source = """
    def length(row, device, log, scale=1) -> int:
        with open(log, "a") as file:
            print(row["id"], device, file=file)
        assert row["id"] != "003", "no good"
        return scale * len(row["audio"])
    """
    options = ["--option", "scale=2", "--option", f"log={tmp_path}/log", "--device", "cpu"]
    run(corpus.manifest, out, *write_module(tmp_path, source, "length"), *options)
    found = rows(out)
    lengths = [None if n in (3, *corpus.bad) else 2 * len(corpus.samples[n]) for n in range(40)]
    assert [row["length"] for row in found] == lengths
    assert found[3]["error"].endswith("AssertionError: no good (m.py:5)")
    assert sorted(notes(tmp_path, "log")) == [
        f"{n:03} cpu" for n in range(40) if n not in corpus.bad
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def stage(row): pass", "must name its columns"),
        ("def stage(row) -> dict[str, int]: pass", "must name its columns"),
        ("def stage() -> int: pass", "should take one row"),
        ("def stage(row, url) -> int: pass", "'url'"),
        ("stage = 3", "no function of that name"),
        ("async def stage(row) -> int: pass\nstage.concurrency = 0", "`concurrency` must be"),
    ],
)
def test_a_mistake_in_a_function_is_named(tmp_path, out, source, message):
    assert message in refusal(
        "run", numbers(tmp_path, 1), "-o", out, *write_module(tmp_path, source)
    )


class Server(socketserver.ThreadingTCPServer):
    """Echoes a line, but none until `wanted` calls have been under way at once."""

    request_queue_size = 128
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Echo)
        self.changed = threading.Condition()
        self.wanted = self.under_way = self.peak = 0


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        server = self.server
        line = self.rfile.readline()
        with server.changed:
            server.under_way += 1
            server.peak = max(server.peak, server.under_way)
            server.changed.notify_all()
            if not server.changed.wait_for(lambda: server.peak >= server.wanted, 20):
                server.wanted = 0
        # Calls end out of order.
        time.sleep(0.05 * (int(line) % 3))
        with server.changed:
            server.under_way -= 1
        self.wfile.write(line)


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


CLIENT = """
import asyncio, sys
async def echo(row, port) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(row["text"].encode() + b"\\n")
    reply = (await reader.readline()).decode().strip()
    writer.close()
    if reply == "13":
        raise ValueError("no good")
    if reply == "17":
        sys.exit()
    return reply
echo.takes = "text"

class Batches:
    takes = "text"
    outputs = {"echo": str}
    concurrency = 6
    def __init__(self, port):
        self.port = port
        self.loop = asyncio.get_running_loop()
    async def __call__(self, rows):
        assert self.loop is asyncio.get_running_loop()
        return [await echo(row, self.port) for row in rows]

class Streams(Batches):
    batch_size = 3
    async def __call__(self, rows):
        for index, row in enumerate(rows):
            yield index, await echo(row, self.port)
"""


@pytest.mark.parametrize(
    ("name", "flags", "at_once"),
    [("echo", [], 32), ("echo", ["--streams", 50], 50), ("Batches", [], 6), ("Streams", [], 6)],
)
def test_calls_overlap_up_to_the_limit_and_fail_alone(tmp_path, out, server, name, flags, at_once):
    server.wanted = at_once
    options = ["--option", f"port={server.server_address[1]}", *flags]
    run(numbers(tmp_path, 100), out, *write_module(tmp_path, CLIENT, name), *options)
    assert server.peak == at_once
    found = rows(out)
    assert [row["echo"] for row in found] == [None if n in (13, 17) else str(n) for n in range(100)]
    assert found[13]["error"].endswith("ValueError: no good (m.py:9)")
    assert "SystemExit" in found[17]["error"]


def test_progress_counts_a_slow_stages_rows_before_their_batch_ends(tmp_path, out):
    flags = write_stage(tmp_path, 'time.sleep(0.25); return [row["text"] for row in rows]')
    summary = run(numbers(tmp_path, 16), out, *flags, "--batch-size", 1, "--shard-rows", 16)
    assert len({done for _, done, _ in summary["run"]["progress"]} - {0, 16}) >= 3
    assert [row["echo"] for row in rows(out)] == [str(number) for number in range(16)]
