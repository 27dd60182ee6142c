"""Audio for training loops, and dataset jobs, from a Rust engine.

loader = pipeline.Loader("train.csv", max_seconds=200, shuffle=True, format="torch")
for batch in loader:
    train(batch["features"], batch["lengths"], batch["text"])
"""

import os as _os
import sys as _sys

from . import _native
from ._clips import fbank, load
from ._errors import Error, RowError
from ._jobs import SCRIPT as _SCRIPT
from ._jobs import bench, run
from ._loader import Loader
from ._sql import sql

__all__ = ["Error", "Loader", "RowError", "bench", "fbank", "load", "run", "sql"]
__version__: str = _native.VERSION

_native.start(_sys.executable, _SCRIPT, _sys.argv)
_os.register_at_fork(after_in_child=_native.note_fork)
