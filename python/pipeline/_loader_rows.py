"""The rows that a loader draws on: a source's own, or those that a flow's steps gave."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from . import _native
from ._keywords import json_of
from ._plan import Plan, Step
from ._progress import Watcher

# These keywords of a loader hold for a flow's steps too.
SHARED_WITH_STEPS = ("threads", "workers", "cluster", "tls_ca", "channel")
# A batch has these under names of its own.
IN_EVERY_BATCH = ("id", "text")


@dataclass(frozen=True)
class LoaderRows:
    """A pickled copy opens the source again, and runs no step again."""

    plan: Plan
    collected: _native.Collected | None = None
    # Those that the steps added or selected.
    made_columns: tuple[str, ...] = ()

    @staticmethod
    def of(plan: Plan, flags: Mapping[str, object]) -> LoaderRows:
        """Runs the plan's steps, if it has any."""
        if not plan.steps:
            return LoaderRows(plan.with_keywords(flags))
        reading = _native.reading_keywords()
        own = {name: value for name, value in flags.items() if name not in reading}
        _native.Dataset.check(json_of(own))
        for_steps = {name: flags[name] for name in (*reading, *SHARED_WITH_STEPS) if name in flags}
        with Watcher(has_bar=True) as watcher:
            collected, made = plan.native(for_steps).collect(watcher)
        if not collected.num_rows():
            raise ValueError("the flow's steps leave no row to load")
        if any(isinstance(step, Step) and "select" in step.table for step in plan.steps):
            made = collected.columns()
        made_columns = tuple(name for name in made if name not in IN_EVERY_BATCH)
        return LoaderRows(Plan("", plan.folder, own), collected, made_columns)

    def for_engine(self) -> tuple[object, str]:
        """The rows, and the keywords as JSON."""
        plan = self.plan.located()
        return self.collected or plan.source, json_of(plan.keywords)
