"""In CI a skipped test is a failure, unless it needs a GPU. No Rust test is switched off."""

import re
import subprocess
import sys
import tomllib

import pytest

from support import ROOT, environment

SKIPS = """
import pytest

@pytest.fixture
def download():
    pytest.skip("it can't be downloaded")

def test_in_a_fixture(download): pass
def test_in_the_body(): pytest.importorskip("no_such_module")
def test_expected_to_fail(): pytest.xfail("one day")

@pytest.mark.skipif(True, reason="it needs /proc")
def test_by_a_mark(): pass

def test_with_no_gpu(): pytest.skip("it needs a GPU")
"""
WHOLE_FILE = "import pytest; pytest.importorskip('no_such_module')"


@pytest.mark.parametrize(
    ("ci", "code", "counts"),
    [("", 0, "5 skipped, 1 xfailed"), ("true", 1, "2 failed, 1 skipped, 3 errors")],
)
def test_skips_fail_in_ci_alone(tmp_path, ci, code, counts):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_whole_file.py").write_text(WHOLE_FILE)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qra",
        "-ppolicy",
        "--continue-on-collection-errors",
    ]
    env = {"CI": ci, "PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env = environment(env | {"PYTEST_ADDOPTS": ""})
    ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ended.stdout.splitlines()[-1].startswith(counts), ended.stdout
    assert ended.returncode == code and "it can't be downloaded" in ended.stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    ("switch", "pattern"), [("test", r"#\[(tokio::)?test\b"), ("doctest", r"//[/!] ```(rust)?\n")]
)
def test_a_crate_turns_off_only_the_kind_of_test_that_it_lacks(switch, pattern):
    users = set()
    for manifest in ROOT.glob("*/Cargo.toml"):
        text = "".join(file.read_text() for file in manifest.parent.glob("src/**/*.rs"))
        if re.search(pattern, re.sub(r"(?s)```(text|sh|toml|sql|json)\n.*?```", "", text)):
            users.add(manifest.parent.name)
            assert tomllib.loads(manifest.read_text()).get("lib", {}).get(switch, True), manifest
    assert "operators" in users
