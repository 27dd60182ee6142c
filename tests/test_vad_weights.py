"""The voice detector's weights: from an index on loopback, a named folder, or nowhere."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from support import FIXTURES, refusal, sql

WHEEL = "silero_vad-6.3-py3-none-any.whl"
MEMBER = "silero_vad/data/silero_vad_16k.safetensors"
CACHED = "pipeline/weights/silero-vad-6.3/silero_vad_16k.safetensors"
CLIP = FIXTURES / "features/inputs/speech_16k.wav"
QUERY = f"SELECT vad('{CLIP}') IS NOT NULL AS heard"
HEARD = [{"heard": True}]


@pytest.fixture(scope="module")
def wheel():
    """scripts/test keeps it in the tests' environment."""
    path = Path(sys.prefix, "wheels", WHEEL)
    if not path.exists():
        pytest.skip("it needs the wheel that scripts/test downloads")
    return path


@pytest.fixture
def index(tmp_path):
    """The folder that it serves for the package, and the settings of a user who has no weights."""
    (folder := tmp_path / "index/silero-vad").mkdir(parents=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    config = tmp_path / "pip.conf"
    config.write_text(f"[global]\nindex-url = http://127.0.0.1:{server.server_port}/\n")
    env = {name: "" for name in os.environ if name.startswith("PIP_")} | {
        "PIP_CONFIG_FILE": str(config),
        "PATH": str(Path(sys.executable).parent),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
    }
    yield folder, env
    server.shutdown()
    server.server_close()


def cached_files(tmp_path):
    files = (tmp_path / "cache/pipeline").rglob("*")
    return [str(path.relative_to(tmp_path / "cache")) for path in files if path.is_file()]


def test_they_come_once_from_pips_index_and_again_if_damaged(wheel, index, tmp_path):
    folder, env = index
    shutil.copy(wheel, folder)
    assert sql(QUERY, env=env) == HEARD
    assert cached_files(tmp_path) == [CACHED]
    assert sql(QUERY, env=env | {"PATH": ""}) == HEARD
    (tmp_path / "cache" / CACHED).write_bytes(b"cut short")
    assert sql(QUERY, env=env) == HEARD
    assert (tmp_path / "cache" / CACHED).read_bytes() == zipfile.ZipFile(wheel).read(MEMBER)


def test_a_wheel_with_another_hash_is_refused(wheel, index, tmp_path):
    folder, env = index
    with zipfile.ZipFile(shutil.copy(wheel, folder), "a") as changed:
        changed.comment = b"changed"
    assert "DO NOT MATCH THE HASHES" in refusal("sql", QUERY, env=env)
    assert cached_files(tmp_path) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "pip could not fetch them"),
        ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE forbids a download"),
        ({"PATH": ""}, "there is no pip"),
    ],
)
def test_a_user_who_lacks_them_is_told_what_to_do(index, tmp_path, out, change, cause):
    error = refusal("run", CLIP.parent, "--output", out, "--step", "vad", env=index[1] | change)
    for words in cause, CACHED, "silero-vad==6.3", "PIPELINE_WEIGHTS", "--segment":
        assert words in error
    assert not out.exists()


def test_the_advice_works(wheel, index, tmp_path):
    folder, env = index
    command = refusal("sql", QUERY, env=env).split("`")[1].split()
    shutil.copy(wheel, folder)
    subprocess.run(command, cwd=tmp_path, env=os.environ | env, check=True, capture_output=True)
    offline = env | {"PATH": "", "PIPELINE_WEIGHTS": str(tmp_path / "weights")}
    assert sql(QUERY, env=offline) == HEARD
    alone = Path(shutil.move(tmp_path / "weights" / MEMBER, tmp_path / "weights"))
    assert sql(QUERY, env=offline) == HEARD
    alone.write_bytes(b"another release")
    assert f"{alone} is damaged" in refusal("sql", QUERY, env=offline)
    alone.unlink()
    assert f"which has no {alone.name}" in refusal("sql", QUERY, env=offline)
