"""Arrows point one way, between a crate's modules and between crates."""

import subprocess

import pytest

from rust_imports import Crate
from support import ROOT

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("crate", ["operators", "bench", "runtime", "transcript"])
def test_no_modules_import_each_other_in_a_circle(crate):
    modules = Crate(ROOT / crate / "src")
    assert len(modules.uses_among_siblings()) > 5
    circles = ["\n  ".join(["A circle:", *circle]) for circle in modules.circles()]
    if circles:
        pytest.fail("\n".join(circles), pytrace=False)


def circles_with(folder, code):
    """`a` uses `b`, whose module `inner` holds the code."""
    files = {
        "lib.rs": "mod a; mod b; pub use a::{Thing as Renamed, make};",
        "a.rs": "use crate::b::Other; pub struct Thing;",
        "b/mod.rs": "mod inner; mod last; pub struct Other;",
        "b/inner.rs": code,
        "b/last.rs": "use super::{Other, inner};",
    }
    (folder / "b").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return [sorted(circle) for circle in Crate(folder).circles()]


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("use crate::a::Thing;", "crate::a::Thing"),
        ("use crate::{b::Other, a::{self as first}};", "crate::a"),
        ("use super::super::a::*;", "super::super::a"),
        ("use crate::Renamed;", "crate::Renamed"),
        ("use crate::*; fn f(_: Renamed) {}", "Renamed"),
        ("fn f<'a>(_: &'a str) { g('\"'); crate::make::<u8>(); }", "crate::make"),
        ("#[cfg(test)] mod tests { fn f() {} } use crate::a;", "crate::a"),
    ],
)
def test_a_circle_is_named_however_it_is_written(tmp_path, code, path):
    assert circles_with(tmp_path, code) == [["a uses crate::b::Other", f"b::inner uses {path}"]]


def test_a_circle_inside_a_module_is_named(tmp_path):
    assert circles_with(tmp_path, "mod deep { use super::super::last; }") == [
        ["b::inner::deep uses super::super::last", "b::last uses super::inner"]
    ]


def test_comments_strings_tests_and_parents_make_no_circle(tmp_path):
    code = """
        //! See [`crate::a`].
        use super::Other;
        const TEXTS: [&str; 2] = ["\\" crate::a", r#"" crate::a"#];
        #[cfg(test)]
        mod tests { use crate::a; }
    """
    assert circles_with(tmp_path, code) == []


def dependencies(crate):
    """Its tests' dependencies are included."""
    command = ["cargo", "tree", "--locked", "--prefix=none", f"--package=pipeline-{crate}"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return {line.split()[0] for line in lines if line}


@pytest.mark.parametrize("crate", ["flow", "settings", "runtime", "record", "report", "operators"])
def test_logic_builds_without_datafusion(crate):
    has_datafusion = any(name.startswith("datafusion") for name in dependencies(crate))
    assert has_datafusion == (crate == "operators")
