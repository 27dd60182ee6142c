"""Runs a user's code as a model stage. The messages are those of stage/src/protocol.rs.

A stage needs no package of ours, so this package is never installed. The engine gives this file to
`python -c`, and sends the other modules as its first message, each after those that it imports.
"""

import sys

# `python -c` puts the working folder first, where a user's json.py would hide the real one.
if sys.path and sys.path[0] == "":
    del sys.path[0]

import json
import os
import types

PACKAGE = "_pipeline_runner"


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data


def main() -> None:
    json_bytes = int.from_bytes(read(8)[:4], "little")
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    for name, source in json.loads(read(json_bytes)):
        module = types.ModuleType(f"{PACKAGE}.{name}")
        module.__package__ = PACKAGE
        sys.modules[module.__name__] = module
        exec(compile(source, f"<pipeline {name}>", "exec"), vars(module))
    sys.modules[f"{PACKAGE}.serving"].main()


if __name__ == "__main__":
    main()
