"""Holds names, and a word on each, to the lines `name: description` of a file in snapshots/."""

from pathlib import Path

import pytest

SNAPSHOTS = Path(__file__).with_name("snapshots")
UPDATE = "If that is meant, run `pytest tests/test_surface.py --update-snapshots`."
REMOVE = "Users rely on these. To break one, edit its line, and say how to upgrade in CHANGELOG.md."
# It agrees with any description, since a figure may be null in one run and not in the next.
UNKNOWN = "null"


def check(file, found, *, adds, still_works=lambda name: False):
    """A name may be added, with `adds`, but only an edit of the file removes or changes one."""
    lines = file.read_text().splitlines() if file.exists() else []
    pinned = dict(line.rsplit(": ", 1) for line in lines)
    faults = [f"lost {name}" for name in pinned if name not in found and not still_works(name)]
    faults += [
        f"changed {name}: {was} is now {found[name]}"
        for name, was in pinned.items()
        if name in found and was != found[name] and UNKNOWN not in (was, found[name])
    ]
    faults += [REMOVE] if faults else []
    if adds:
        known = found | {name: was for name, was in pinned.items() if was != UNKNOWN}
        file.write_text("".join(f"{name}: {it}\n" for name, it in sorted((pinned | known).items())))
    elif new := sorted(found.keys() - pinned.keys()):
        faults += [*(f"new {name}: {found[name]}" for name in new), UPDATE]
    if faults:
        pytest.fail("\n".join([f"{file.name}:", *faults]), pytrace=False)
