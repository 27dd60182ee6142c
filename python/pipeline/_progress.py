"""Shows how far a flow has got: a bar in a notebook, a line on a terminal, and else nothing."""

from __future__ import annotations

import shutil
import sys
import time
from typing import Any

from ._errors import warn

# Work that ends sooner than this shows nothing.
FIRST_DRAW_SECONDS = 0.5
REDRAW_SECONDS = 0.2
BAR_CELLS = 12
CLEAR_LINE = "\r\x1b[2K"


class Screen:
    """Where a bar is drawn. This one shows nothing."""

    def draw(self, share: float | None, status: str) -> None:
        pass

    def clear(self) -> None:
        """Makes way for other output."""


class Terminal(Screen):
    def __init__(self) -> None:
        self._has_line = False

    def draw(self, share: float | None, status: str) -> None:
        bar = ("█" * round(BAR_CELLS * (share or 0))).ljust(BAR_CELLS, "░")
        line = f"{bar} {status}"[: shutil.get_terminal_size().columns - 1]
        print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        self._has_line = True

    def clear(self) -> None:
        if self._has_line:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
        self._has_line = False


class Notebook(Screen):
    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, share: float | None, status: str) -> None:
        value = "" if share is None else f' value="{share:.3f}"'
        forms = {"text/plain": status, "text/html": f"<progress{value}></progress> {status}"}
        if self._handle is None:
            from IPython.display import display

            self._handle = display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)


def present_screen() -> Screen:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook()
    return Terminal() if sys.stderr and sys.stderr.isatty() else Screen()


class Watcher:
    """The engine calls this on the waiting thread, several times a second."""

    def __init__(self, *, has_bar: bool) -> None:
        self._screen = present_screen() if has_bar else Screen()
        self._next_draw = time.monotonic() + FIRST_DRAW_SECONDS
        self.has_dropped_rows = False
        self._is_drawn = False
        self._counts = (0, 0, 0)
        # The time and the rows at the first counts, which may include an earlier run's rows.
        self._start: tuple[float, int] | None = None

    def notice(self, message: str) -> None:
        self._screen.clear()
        warn(message)

    def advance(self, rows: int, total_rows: int, errors: int, dropped_rows: int = 0) -> None:
        self.has_dropped_rows |= dropped_rows > 0
        now = time.monotonic()
        # The counts begin again for the steps after a limit.
        if total_rows and (self._start is None or rows < self._counts[0]):
            self._start = (now, rows)
        self._counts = (rows, total_rows, errors)
        if now >= self._next_draw:
            self._next_draw = now + REDRAW_SECONDS
            self._draw()

    def _draw(self, ending: str = "") -> None:
        rows, total_rows, _ = self._counts
        share = 1.0 if ending == "done" else rows / max(total_rows, 1)
        # A bar with no share keeps moving, to show that models are loading.
        is_starting = not (total_rows or ending)
        parts = [*self._facts(), ending or self._time_left()]
        self._screen.draw(None if is_starting else share, ", ".join(filter(None, parts)))
        self._is_drawn = True

    def _facts(self) -> list[str]:
        rows, total_rows, errors = self._counts
        if not total_rows:
            return []
        failed = f"{errors:,} failed" if errors else ""
        speed = f"{rate:,.1f} rows/s" if (rate := self._rate()) > 0 else ""
        return [f"{rows:,}/{total_rows:,} rows", speed, failed]

    def _rate(self) -> float:
        started_at, rows_then = self._start or (0.0, self._counts[0])
        return (self._counts[0] - rows_then) / max(time.monotonic() - started_at, 1e-3)

    def _time_left(self) -> str:
        rows, total_rows, _ = self._counts
        if not total_rows:
            return "starting"
        if (rate := self._rate()) <= 0:
            return ""
        minutes, seconds = divmod(round((total_rows - rows) / rate), 60)
        return f"{minutes}:{seconds:02} left"

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_drawn:
            self._draw("stopped" if kind else "done")
        self._screen.clear()
