"""Starts the program that runs pipeline's models, on the libtorch of this environment's PyTorch.

A fixed search path could not do that: PyTorch may be anywhere that Python imports from, and
another version of it would fail with nothing but a missing symbol's name.
"""

import importlib.util
import json
import os
import runpy
import struct
import sys
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).parent


def library_folders() -> list[Path]:
    links = json.loads((HERE / "links.json").read_text())
    wanted = links["torch"]

    def refuse(found: str) -> NoReturn:
        fail(
            f"pipeline-models needs PyPI's build of torch {wanted}, and {sys.prefix} has {found}; "
            f"run `pip install --force-reinstall torch=={wanted}` there, or uninstall "
            "pipeline-models there and give it an environment of its own with "
            "`pipx install pipeline_models-*.whl`"
        )

    # Importing torch would take seconds.
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        refuse("no torch")
    torch = Path(spec.origin).parent
    try:
        version = runpy.run_path(str(torch / "version.py"))["__version__"]
    except (OSError, KeyError):
        refuse(f"a torch of no known version ({spec.origin})")
    if version.split("+")[0] != wanted:
        refuse(f"torch {version}")
    cuda = (Path(place, "nvidia/cu13/lib") for place in [str(torch.parent), *sys.path])
    folders = [torch / "lib", *filter(Path.is_dir, cuda)]
    for name in links["libraries"]:
        if not any((folder / name).exists() for folder in folders):
            refuse(f"torch {version}, without {name}")
    return folders


def fail(cause: str) -> NoReturn:
    if sys.argv[1:] != ["serve"]:
        sys.exit(cause)
    # The engine is on standard input, and shows the cause as its own error, from a worker too.
    # This is `Reply::Fatal` in stage/src/protocol.rs.
    reply = json.dumps({"type": "fatal", "cause": cause, "is_out_of_memory": False}).encode()
    os.write(0, struct.pack("<2I", len(reply), 0) + reply)
    sys.exit(1)


def main() -> None:
    folders = [*map(str, library_folders()), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.execv(HERE / "program", sys.argv)
