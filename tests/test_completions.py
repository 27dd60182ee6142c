"""Completions, in the shells that they are for, and flags that all commands share."""

import json
import shutil
import subprocess

import pytest

from support import pipeline

IN_BASH = """source "$0"; COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
_pipeline pipeline "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; printf '%s\\n' "${COMPREPLY[@]}"
"""
IN_FISH = "source $argv[1]; complete --do-complete $argv[2]"


def script_for(shell, folder):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (folder / "script").write_text(pipeline("completions", shell)[0])
    return folder / "script"


@pytest.mark.parametrize(
    ("shell", "asking"), [("bash", IN_BASH), ("fish", IN_FISH)], ids=["bash", "fish"]
)
def test_commands_flags_and_values_are_completed(tmp_path, shell, asking):
    script = script_for(shell, tmp_path)

    def offers(line):
        printed = subprocess.check_output([shell, "-c", asking, script, line], text=True)
        return [offer.split("\t")[0] for offer in printed.splitlines()]

    assert offers("pipeline compa") == ["compare"]
    assert offers("pipeline compare --fail") == ["--fail-below"]
    assert offers("pipeline bench rtf --trace-") == ["--trace-limit"]
    assert offers("pipeline run --format web") == ["webdataset"]
    assert "measure-placement" not in script.read_text()


def test_zsh_takes_its_script(tmp_path):
    loading = 'autoload -U compinit; compinit -uD; source "$0"; print $_comps[pipeline]'
    command = ["zsh", "-fc", loading, script_for("zsh", tmp_path)]
    assert subprocess.check_output(command, text=True) == "_pipeline\n"


def test_doctor_says_the_same_as_json():
    lines = pipeline("doctor")[0].splitlines()
    results = json.loads(pipeline("doctor", "--json")[0])["results"]
    assert [line[:24] for line in lines] == [f"{it['name']:15}{it['status']:9}" for it in results]
