"""Dataflows over audio and tables, with models as steps, from a Rust engine.

flow = pipeline.read("clips/").infer("whisper-small").filter("transcript <> ''")
flow.write("transcribed")
for batch in flow.loader(max_seconds=200, shuffle=True, format="torch"):
    train(batch["features"], batch["lengths"], batch["transcript"])
"""

import atexit as _atexit
import os as _os
import sys as _sys

from . import _native
from ._child import SCRIPT as _SCRIPT
from ._clips import fbank, load
from ._errors import Error, RowError
from ._flow import Flow, read
from ._jobs import bench, run
from ._loader import Loader
from ._results import Chunk
from ._scoring import ErrorCounts, cer, character_errors, normalize_text, wer, word_errors
from ._sql import sql
from ._vad import speech_probabilities, vad

__all__ = [
    "Chunk",
    "Error",
    "ErrorCounts",
    "Flow",
    "Loader",
    "RowError",
    "bench",
    "cer",
    "character_errors",
    "fbank",
    "load",
    "normalize_text",
    "read",
    "release",
    "run",
    "speech_probabilities",
    "sql",
    "vad",
    "wer",
    "word_errors",
]
__version__: str = _native.VERSION


def release() -> None:
    """Unloads the models and stops the workers that were kept for later calls.

    A flow that is still running keeps its own until it ends.
    """
    _native.release()


_native.start(_sys.executable, _SCRIPT, _sys.argv)
_os.register_at_fork(after_in_child=_native.note_fork)
_atexit.register(release)
