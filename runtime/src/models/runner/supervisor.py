"""Ends the stage, and every process that it started, when the engine has gone.

The stage can't be trusted to do that, since a C call may hold its interpreter for ever. So the
process that the engine starts forks, and the parent runs none of the user's code. On Linux it
adopts orphans, and so also finds those that have left the process group.
"""

import contextlib
import mmap
import os
import select
import signal
import sys
import time
from typing import NoReturn

# How long the stage has to notice that the engine has gone, and then to run its `atexit` functions.
NOTICE_SECONDS = 1
TIDY_SECONDS = 5
POLL_MILLISECONDS = 250
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> None:
    """Does nothing where there is no such call."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, [value, 0, 0, 0]))


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = file.read().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(name))
    return found


def kill(process: int) -> bool:
    """Says whether it could."""
    with contextlib.suppress(OSError):
        os.kill(process, signal.SIGKILL)
        return True
    return False


def kill_orphans() -> None:
    """Each one's own children are adopted as it dies, so this goes on until there are none."""
    with contextlib.suppress(OSError):
        while True:
            # This raises if there are no children, which spares most stages the search.
            os.waitpid(-1, os.WNOHANG)
            killed = [child for child in children() if kill(child)]
            if not killed:
                return
            for child in killed:
                os.waitpid(child, 0)


def exit_as(status: int) -> NoReturn:
    """Ends as the stage did, so that the engine can say how that was."""
    if os.WIFSIGNALED(status):
        # Imported only here, so that it can't hide a module of the user's with that name.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


class Supervisor:
    """Building it forks. That returns only in the child, which goes on to be the stage."""

    def __init__(self) -> None:
        self.engine = os.getppid()
        # Both processes see this byte.
        self.is_tidying = mmap.mmap(-1, 1)
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        self.stage = os.fork()
        if self.stage:
            self.supervise()
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def ask_time_to_tidy(self) -> None:
        self.is_tidying[0] = 1

    def supervise(self) -> NoReturn:
        status = self.wait_for_stage()
        kill_orphans()
        if sys.platform != "linux" and os.getppid() != self.engine:
            os.killpg(0, signal.SIGKILL)
        exit_as(status)

    def wait_for_stage(self) -> int:
        """Returns its exit status. SIGTERM is how the engine asks for it to be killed at once."""
        signals, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        poll = select.poll()
        poll.register(signals, select.POLLIN)
        poll.register(0, select.POLLHUP)
        engine_left_at = None
        while True:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.stage:
                    return ended[1]
            ready = dict(poll.poll(POLL_MILLISECONDS))
            if signals in ready and signal.SIGTERM in os.read(signals, 4096):
                kill(self.stage)
            if engine_left_at is not None:
                allowed = TIDY_SECONDS if self.is_tidying[0] else NOTICE_SECONDS
                if time.monotonic() - engine_left_at > allowed:
                    kill(self.stage)
            # The socket outlives the engine if a fork of the engine holds its other end.
            elif 0 in ready or os.getppid() != self.engine:
                engine_left_at = time.monotonic()
                poll.unregister(0)
