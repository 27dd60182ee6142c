"""Jobs and benchmarks in one call."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from . import _native
from ._child import record_of
from ._flow import Flow
from ._keywords import StrPath
from ._plan import Plan
from ._progress import Watcher

if TYPE_CHECKING:
    from ._sources import Source

MANIFEST_COLUMNS = ["id", "path", "text", "offset", "duration"]


def run(input: Source, output: StrPath | None = None, **flags: Any) -> dict[str, Any]:
    """Runs or resumes a job, as `pipeline run` does, and returns its summary.

    `input` is any source that `read` takes, or a job file. Rows that fail are counted in the
    summary. They raise `Error` only if no row succeeded, or if damage to the input hid an unknown
    number of rows.

    Each `model` is a name, or a dict of `model` and the settings that are that model's own.
    `step` lists steps of any kind in its place, as dicts like a job file's `[[step]]` tables.
    """
    plan = Plan.of(input).located()
    if not (plan.is_in_memory or plan.steps):
        paths = {"input": plan.source, "output": output}
        return record_of(["run"], {**plan.keywords, **flags, **paths})
    if output is None:
        raise TypeError("run needs an output folder, unless its input is a job file")
    return Flow(plan).write(output, **flags)


def bench(
    input: Source | None = None, *, benchmark: str = "lazy", **flags: object
) -> dict[str, Any]:
    """Runs `pipeline bench --lazy`, or the named benchmark, and returns its record."""
    command = ["bench", benchmark]
    if benchmark == "lazy":
        command = ["bench"]
        flags = {"lazy": not flags.get("eager"), **flags}
    if input is None:
        return record_of(command, flags)
    plan = Plan.of(input)
    if plan.steps:
        raise TypeError("a flow with steps is measured by its own .bench()")
    plan = plan.with_keywords(flags)
    if benchmark == "lazy" and isinstance(plan.source, list):
        plan = as_one_manifest(plan)
    with plan.for_command({}) as keywords:
        return record_of(command, keywords)


def as_one_manifest(plan: Plan) -> Plan:
    """The lazy benchmark takes one input, so the rows of a list of inputs are read here."""
    import pyarrow

    names = _native.reading_keywords()
    reading = {name: value for name, value in plan.keywords.items() if name in names}
    others = {name: value for name, value in plan.keywords.items() if name not in names}
    collected, _ = replace(plan, keywords=reading).native({}).collect(Watcher(has_bar=False))
    rows = pyarrow.table(pyarrow.record_batch(collected.rows())).select(MANIFEST_COLUMNS)
    return replace(plan, source=rows, keywords=others)
