"""What a flow is made of, as plain values, and how the engine is given them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from . import _native
from ._keywords import frozen, json_of, text_of
from ._sources import source_of

SHOWN_PATHS = 3
# These keywords of a job mean nothing to a sink that has no folder.
WRITING_KEYWORDS = (
    *("output", "format", "audio_format", "embed_media", "shard_rows", "where", "max_errors"),
    *("overwrite", "update", "verify", "retry_errors", "accept_changes"),
)


@dataclass(frozen=True)
class Step:
    # How a user would write it. It holds no setting's value, since that may be a secret.
    call: str
    # As in a job file's `[[step]]`.
    table: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Limit:
    rows: int

    @property
    def call(self) -> str:
        return f"limit({self.rows})"


def is_filter(step: Step | Limit) -> bool:
    table = step.table if isinstance(step, Step) else {}
    return "where" in table or table.get("code", {}).get("role") == "filter"


@dataclass(frozen=True)
class Plan:
    # A path, a list of paths or a pyarrow.Table.
    source: Any
    # The working folder in which the source was named.
    folder: str
    # The keywords that say how to read the source, and those that all of its models share.
    keywords: Mapping[str, object]
    steps: tuple[Step | Limit, ...] = ()

    @staticmethod
    def of(source: object) -> Plan:
        """A flow's own plan, or else a plan that reads any source and has no steps."""
        own = getattr(source, "_plan", None)
        if isinstance(own, Plan):
            return own
        found: Any = source_of(source)
        if not isinstance(found, str | list):
            import pyarrow

            # A stream can be read only once, and a flow may be run many times.
            found = pyarrow.RecordBatchReader.from_stream(found).read_all()
        return Plan(found, os.getcwd(), {})

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.source, str | list)

    def then(self, step: Step | Limit) -> Plan:
        if isinstance(step, Step):
            _native.Flow.check(json_of({"step": [step.table]}))
        return replace(self, steps=(*self.steps, step))

    def with_keywords(self, keywords: Mapping[str, object]) -> Plan:
        return replace(self, keywords={**self.keywords, **frozen(keywords)})

    def located(self) -> Plan:
        """The same plan, with paths that hold in the present working folder."""
        if os.getcwd() == self.folder:
            return self
        root = self.keywords.get("audio_root")
        if self.is_in_memory:
            return self.with_keywords({"audio_root": self._anchored(root or "")})
        moved = replace(self, source=self._anchored(self.source))
        return moved.with_keywords({"audio_root": self._anchored(root)}) if root else moved

    def _anchored(self, path: object) -> object:
        if isinstance(path, list):
            return [self._anchored(item) for item in path]
        return path if "://" in text_of(path) else os.path.join(self.folder, text_of(path))

    def native(self, keywords: Mapping[str, object], output: object = None) -> _native.Flow:
        """The flow and its placement, with a sink's `keywords` checked. Nothing runs yet."""
        for name in ("output",) if output else WRITING_KEYWORDS:
            if name in keywords:
                raise TypeError(f"{name} is no keyword of this sink")
        plan = self.located()
        given = plan._with_steps({**keywords, "output": output})
        return _native.Flow(plan.source, json_of(given), plan._limits())

    @contextmanager
    def for_command(self, keywords: Mapping[str, object]) -> Iterator[dict[str, object]]:
        """All the keywords for a command that measures the flow in a child process.

        A measurement needs only a sample, so a limit becomes one on the input's rows. One after a
        filter is left out, since none of so few rows might reach the later steps.
        """
        plan = self.located()
        given = plan._with_steps(keywords)
        unfiltered = takewhile(lambda step: not is_filter(step), plan.steps)
        if limits := [step.rows for step in unfiltered if isinstance(step, Limit)]:
            given.setdefault("limit", min(limits))
        if not plan.is_in_memory:
            yield {**given, "input": plan.source}
            return

        import tempfile

        import pyarrow

        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "rows.arrow")
            with pyarrow.ipc.new_stream(path, plan.source.schema) as file:
                file.write_table(plan.source)
            yield {**given, "input": path, "audio_root": given.get("audio_root") or plan.folder}

    def _with_steps(self, keywords: Mapping[str, object]) -> dict[str, object]:
        given = {**self.keywords, **keywords}
        if not self.steps:
            return given
        for name in ("model", "step"):
            if given.get(name):
                raise TypeError(f"{name}= can't add to a flow's steps; use .infer() or .step()")
        return {**given, "step": [step.table for step in self.steps if isinstance(step, Step)]}

    def _limits(self) -> list[tuple[int, int]]:
        """For each limit, how many other steps come before it, and its rows."""
        limits: list[tuple[int, int]] = []
        for place, step in enumerate(self.steps):
            if isinstance(step, Limit):
                limits.append((place - len(limits), step.rows))
        return limits

    def calls(self) -> list[str]:
        """The source and each step, as a user would write them."""
        names = "".join(f", {name}=…" for name in self.keywords)
        return [f"read({self._shown_source()}{names})", *(step.call for step in self.steps)]

    def _shown_source(self) -> str:
        if self.is_in_memory:
            return f"<{self.source.num_rows:,} rows of {', '.join(self.source.column_names)}>"
        if isinstance(self.source, str):
            return repr(_native.hide_secrets(self.source))
        shown = [repr(_native.hide_secrets(path)) for path in self.source[:SHOWN_PATHS]]
        if more := len(self.source) - len(shown):
            shown.append(f"and {more:,} more")
        return f"[{', '.join(shown)}]"
