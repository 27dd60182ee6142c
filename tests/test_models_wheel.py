"""The wheel of the built-in models, in fresh environments that borrow the tests' PyTorch."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from checkpoints import waves
from support import FIXTURES, ROOT, pipeline, refusal, run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipeline"
TORCH = Path(find_spec("torch").origin).parent
SPEAK = ("--model", FIXTURES / "audio8", "--dtype", "f32", "--forced-length", 2)
PIP = (sys.executable, "-m", "pip", "--quiet")


def pinned_torch():
    [pin] = tomllib.loads((ROOT / "models/pyproject.toml").read_text())["project"]["dependencies"]
    return pin


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An environment with the wheel, and with no torch."""
    folder = tmp_path_factory.mktemp("models-wheel")
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    env = os.environ | {"PIPELINE_MODELS": str(CACHE / "bin/pipeline-models"), "PATH": path}
    build = ("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT / "models")
    subprocess.run([*PIP, *build], env=env, check=True)
    venv.create(folder / "venv", symlinks=True)
    install = ("--python", folder / "venv/bin/python", "install", "--no-deps", "--no-index")
    subprocess.run([*PIP, *install, *folder.glob("*.whl")], check=True)
    return folder / "venv"


@pytest.fixture
def env(prefix, tmp_path):
    """As after `pipx install`: the command is on PATH, and there is no other copy."""
    return {"XDG_CACHE_HOME": str(tmp_path), "PATH": f"{prefix}/bin:{os.environ['PATH']}"}


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("Rain again.")
    return tmp_path / "prompts.txt"


def test_it_runs_on_the_torch_that_python_would_import(prefix, env, prompts, out):
    env["PYTHONPATH"] = str(TORCH.parent)
    assert f"ok       {prefix}/bin/pipeline-models" in pipeline("doctor", env=env)[0]
    run(prompts, out, *SPEAK, env=env)
    assert waves(out)["1"].any()


def test_it_keeps_no_path_of_the_machine_that_built_it(prefix):
    [program] = prefix.glob("lib/*/site-packages/pipeline_models/program")
    alone = subprocess.run([program, "info"], env={}, capture_output=True, text=True)
    assert "error while loading shared libraries" in alone.stderr


@pytest.mark.parametrize(
    ("version", "found"),
    [(None, "no torch"), ("2.9.1", "torch 2.9.1"), ("{}+cpu", "+cpu, without lib")],
)
def test_another_torch_is_named_with_what_to_do(version, found, env, prompts, tmp_path, out):
    if version:
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").touch()
        version = version.format(pinned_torch().split("==")[1])
        (tmp_path / "torch/version.py").write_text(f"__version__ = {version!r}")
    env["PYTHONPATH"] = str(tmp_path)
    error = refusal("run", prompts, "--output", out, *SPEAK, env=env)
    for message in (error, pipeline("doctor", env=env)[0]):
        assert found in message and f"pip install --force-reinstall {pinned_torch()}" in message
        assert "pipx" in message and "setup-models" not in message


def test_the_pins_agree():
    def read(path):
        return tomllib.loads((ROOT / path).read_text())

    release = read("Cargo.toml")["workspace"]["package"]["version"]
    version = read("models/pyproject.toml")["project"]["version"]
    assert version.startswith(f"{release}+")
    assert (
        pinned_torch().replace("torch==", "version=") in (ROOT / "scripts/setup-models").read_text()
    )
