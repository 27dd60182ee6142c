"""Helpers for tests that write their own small Python stage."""

import textwrap
from pathlib import Path

PREAMBLE = """\
import ctypes, errno, os, pathlib, signal, subprocess, sys, time
HERE = pathlib.Path(__file__).parent
def note(name, line=""):
    with open(HERE / name, "a") as file:
        print(line, file=file)
class S:
    takes = "text"
    outputs = {outputs}
    def __init__(self):
        note("built", os.getpid())
        self.calls = 0
{init}
    def __call__(self, rows):
        self.calls += 1
{call}
"""


def write_stage(folder, call, outputs='{"echo": str}', init=""):
    """Writes s.py with those bodies for its methods, and returns its flags."""
    call, init = (textwrap.indent(textwrap.dedent(body), " " * 8) for body in (call, init))
    (folder / "s.py").write_text(PREAMBLE.format(outputs=outputs, init=init, call=call))
    return ["--model", f"python:{folder}/s.py:S"]


def write_module(folder, source, name="stage"):
    """Writes m.py, and returns the flags for its class or function of that name."""
    (folder / "m.py").write_text(textwrap.dedent(source))
    return ["--model", f"python:{folder}/m.py:{name}"]


def numbers(folder, count):
    """A file of prompts, from "0" up."""
    (folder / "prompts.txt").write_text("".join(f"{number}\n" for number in range(count)))
    return folder / "prompts.txt"


def notes(folder, name):
    return (folder / name).read_text().splitlines() if (folder / name).exists() else []


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
