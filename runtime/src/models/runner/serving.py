"""Takes the engine's requests, and runs the stage on its batches."""

import atexit
import contextlib
import gc
import io
import itertools
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from .calls import Caller, Row
from .faults import MisuseError
from .functions import BlockCaller
from .link import Json, Link, encode
from .loading import build
from .own_code import File, OwnCode
from .sent_code import build_sent
from .supervisor import Supervisor

# It is ready beforehand, since there may be no memory to make it with.
NO_MEMORY_LEFT = encode({"type": "fatal", "cause": "MemoryError", "is_out_of_memory": True})


class Runner:
    def __init__(self, link: Link, supervisor: Supervisor) -> None:
        self.link = link
        self.supervisor = supervisor
        self.batches: queue.Queue[list[tuple[Json, bytearray]]] = queue.Queue()
        self.is_free = threading.Event()
        self.is_free.set()
        self.unfinished: set[int] = set()
        # For each stream, its finished spells of work and the start of the present one.
        self.busy: dict[int, tuple[float, float | None]] = {}
        self.owes_idle = False
        self.info: Json = {}
        # A function from a script has this, and its batches are each one block of rows.
        self.blocks: BlockCaller | None = None

    def run(self, task: Callable[..., None], *arguments: Any) -> None:
        """Ends the process if one of our own threads fails, or the engine would wait for it."""
        try:
            task(*arguments)
        except MemoryError:
            try:
                self.link.send_parts([NO_MEMORY_LEFT])
            finally:
                os._exit(1)
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                os._exit(1)

    def start(self, task: Callable[..., None], *arguments: Any) -> None:
        threading.Thread(target=self.run, args=(task, *arguments), daemon=True).start()

    def listen(self) -> None:
        with contextlib.suppress(OSError):
            self.take_requests()
        # The engine has gone. An idle stage may tidy up, and the supervisor ends what it started.
        try:
            if self.info and not self.unfinished:
                self.supervisor.ask_time_to_tidy()
                atexit._run_exitfuncs()
                for file in [it for it in gc.get_objects() if issubclass(type(it), io.IOBase)]:
                    with contextlib.suppress(Exception):
                        file.flush()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    def take_requests(self) -> NoReturn:
        while True:
            request, arrays = self.link.receive()
            if request["type"] == "batch":
                self.unfinished.update(row["key"] for row in request["rows"])
                self.batches.put(list(zip(request["rows"], arrays, strict=True)))
            elif request["type"] == "cancel":
                self.unfinished.difference_update(request["keys"])
                self.owes_idle = self.owes_idle or not self.unfinished
                self.say_if_idle()
            elif request["type"] == "hold":
                (self.is_free.clear if request["is_held"] else self.is_free.set)()
            elif request["type"] == "usage":
                self.link.send({"type": "usage", "usage": self.usage(request["resets_peaks"])})

    def say_if_idle(self) -> None:
        """The engine restarts a stage that goes on working after all its rows are cancelled."""
        if self.owes_idle and all(since is None for _, since in list(self.busy.values())):
            self.owes_idle = False
            self.link.send({"type": "idle"})

    def cuda(self) -> Any:
        """PyTorch's, if the stage is using it."""
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return cuda if cuda and self.info["device"] != "cpu" and cuda.is_initialized() else None

    def usage(self, resets_peaks: bool) -> Json:
        now, cuda, peak = time.monotonic(), self.cuda(), None
        spells = [done + now - (since or now) for done, since in list(self.busy.values())]
        if cuda:
            peak = cuda.max_memory_allocated(self.info["device"])
            if resets_peaks:
                cuda.reset_peak_memory_stats(self.info["device"])
        return {"busy_s": sum(spells) / self.info["streams"], "peak_gpu_bytes": peak}

    def work(self, stream: int, caller: Caller) -> NoReturn:
        if cuda := self.cuda():
            cuda.set_device(self.info["device"])
            if self.info["streams"] > 1:
                cuda.synchronize()
                cuda.set_stream(cuda.Stream())
        done = 0.0
        while True:
            batch = self.batches.get()
            self.is_free.wait()
            start = time.monotonic()
            self.busy[stream] = (done, start)
            if self.blocks:
                for sent, audio in batch:
                    self.blocks.call(sent, audio)
            else:
                caller.call(self.wanted_rows(batch, caller))
            done += time.monotonic() - start
            self.busy[stream] = (done, None)
            self.say_if_idle()

    def wanted_rows(self, batch: list[tuple[Json, bytearray]], caller: Caller) -> list[Row]:
        """A row fails here if it has a value that Python's types can't hold, such as the year 0."""
        rows = []
        for sent, audio in batch:
            try:
                if sent["key"] in self.unfinished:
                    rows.append(self.row(sent, audio))
            except (ArithmeticError, TypeError, ValueError) as error:
                misfit = MisuseError(f"Python can't hold one of its values: {error}")
                caller.emit([(sent["key"], misfit)], are_last=True)
        return rows

    def row(self, sent: Json, audio: bytearray) -> Row:
        row = pickle.loads(sent.pop("data"))
        row.update(sent["columns"])
        if row.get("seed") in (None, ""):
            row["seed"] = sent["seed"]
        if wanted := self.info["takes_audio"]:
            values = sys.modules["numpy"].frombuffer(audio, "<f4")
            is_waveform = wanted["features"] == "waveform"
            row["audio"] = values if is_waveform else values.reshape(-1, wanted["dim"])
            row["sample_rate"] = wanted["sample_rate"]
            if wanted.get("extra_voices"):
                ends = [0, *itertools.accumulate(sent["voice_lengths"] or [len(values)])]
                row["voices"] = [values[a:b] for a, b in itertools.pairwise(ends) if b > a]
        return Row(sent["key"], row, sent.get("may_end_early", False))

    def serve(self) -> None:
        sent_code, _ = self.link.receive()
        load, _ = self.link.receive()
        self.start(self.listen)
        threads = max(1, load["threads"] // (load["spec"]["streams"] or 1))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        code = OwnCode()
        caller = Caller(self.link, self.unfinished, code.files)
        caller.name = load["spec"]["name"].rpartition(":")[2]
        try:
            if sent_code["pickle"] is None:
                caller.stage, caller.info = build(load["spec"], threads, code)
            else:
                built = build_sent(load["spec"], sent_code.pop("pickle"), threads, code.files)
                caller.stage, caller.info, _ = built
                if (role := load["spec"]["code"]["role"]) != "infer":
                    self.blocks = BlockCaller(caller, built, role)
        except BaseException as error:
            caller.report(error, [], is_fatal=True)
            return
        self.info = caller.info
        own_process = os.getpid()

        def report_import(file: File) -> None:
            if os.getpid() == own_process:
                facts = {"name": file.name, "digest": file.digest, "path": file.path}
                self.link.send({"type": "imported"} | facts)

        code.on_new_file = report_import
        for stream in range(1, self.info["streams"]):
            self.start(self.work, stream, caller)
        self.link.send({"type": "ready", "info": self.info})
        self.work(0, caller)


def main() -> None:
    supervisor = Supervisor()
    runner = Runner(Link(), supervisor)
    runner.link.send({"type": "forked", "pid": os.getpid()})
    runner.run(runner.serve)
