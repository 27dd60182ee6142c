"""Measuring a flow under several placements, and searching for its fastest."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from . import _native
from ._child import record_of
from ._plan import Plan

Record = dict[str, Any]

TUNED_KEYWORDS = ("threads", "workers", "batch_size", "replicas", "streams", "features_on")
# A benchmark's advice ends with a command line, which can't hold a function or a table.
COMMAND_OPENING = "\nTo run it as a job:"


class Measurement(dict[str, Any]):
    """The record of `pipeline bench placement`. It prints as that command's table."""

    @property
    def placement(self) -> dict[str, Any]:
        """The keywords that give a sink the advised placement."""
        advised = self["advised"]
        return {} if advised is None else dict(self["results"][advised]["placement"])

    def __repr__(self) -> str:
        return _native.record_text(json.dumps(self))


class Tuning(Mapping[str, Any]):
    """The keywords of the fastest placement, as in `flow.write("out", **flow.tune())`.

    `record` is that of `pipeline tune`, and it prints as that command's table.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        winner = record["results"][record["winner"]]
        self._keywords = {key: winner[key] for key in TUNED_KEYWORDS if winner[key] is not None}

    def __getitem__(self, keyword: str) -> Any:
        return self._keywords[keyword]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keywords)

    def __len__(self) -> int:
        return len(self._keywords)

    def __repr__(self) -> str:
        return _native.record_text(json.dumps(self.record)) + how_to_run(self)


def how_to_run(placement: Mapping[str, object]) -> str:
    keywords = ", ".join(f"{name}={value!r}" for name, value in placement.items())
    return f"\nTo run it so, give a sink:\n  {keywords}" if keywords else ""


def bench(plan: Plan, **flags: object) -> Measurement:
    """`flags` are those of `pipeline bench placement`."""
    with plan.for_command(flags) as keywords:
        if not keywords.get("step"):
            raise ValueError("the flow has no step; pipeline.bench(source) measures decoding alone")
        measurement = Measurement(record_of(["bench", "placement"], keywords))
    for holder in (measurement, *measurement["results"]):
        holder["run_command"] = None
    if advice := measurement["recommendation"]:
        advice = advice.partition(COMMAND_OPENING)[0]
        measurement["recommendation"] = advice + how_to_run(measurement.placement)
    return measurement


def tune(plan: Plan, **flags: object) -> Tuning:
    """`flags` are those of `pipeline tune`. Trials write beside `output`, if that is given."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"output": os.path.join(folder, "out"), **flags}
        with plan.for_command(flags) as keywords:
            return Tuning(record_of(["tune"], keywords))
