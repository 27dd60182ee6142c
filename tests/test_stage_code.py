"""One job never holds the results of two versions of a stage's code."""

import os
import py_compile
import shutil

import pytest

from inline_stages import notes, numbers, write_stage
from support import finish, refusal, rows, run, start, wait_until

PACKAGE = {
    "mine/__init__.py": "",
    "mine/stage.py": """
import importlib, library
from . import eager
class S:
    takes, outputs = "text", {"echo": str}
    def __call__(self, rows):
        from .helpers.lazy import WORD
        named = importlib.import_module("mine.named")
        return [eager.WORD + WORD + named.WORD + library.WORD for row in rows]
""",
    "mine/eager.py": "WORD = 'a'",
    "mine/helpers/lazy.py": "from ..deep import WORD",
    "mine/deep.py": "WORD = 'b'",
    "mine/named.py": "WORD = 'c'",
    "mine/unused.py": "WORD = 'd'",
    "library.py": "WORD = 'e'",
}


def test_workers_are_compared_by_the_files_that_the_stage_uses(tmp_path, out, start_worker):
    first, second = tmp_path / "a/site-packages", tmp_path / "b/site-packages"
    for name, text in PACKAGE.items():
        (first / name).parent.mkdir(parents=True, exist_ok=True)
        (first / name).write_text(text)
    shutil.copytree(first, second)
    urls = [start_worker(env={"PYTHONPATH": str(folder)}).url for folder in (first, second)]
    source = numbers(tmp_path, 4)
    flags = ["--model", "python:mine.stage:S", "--cluster", ",".join(urls), "--overwrite"]
    for name in ("mine/unused.py", "library.py"):
        (second / name).write_text(PACKAGE[name] + " # another release")
    run(source, out, *flags)
    assert {row["echo"] for row in rows(out)} == {"abce"}
    for name in ("deep", "eager", "named"):
        (second / f"mine/{name}.py").write_text("WORD = 'z'")
    err = refusal("run", source, "-o", out, *flags)
    assert "in mine/deep.py, mine/eager.py, mine/named.py;" in err
    assert all(url in err for url in urls)


@pytest.mark.parametrize("module", ['"helper"', '"hel" + "per"'])
def test_a_worker_runs_an_edited_helper_whatever_its_pyc_says(tmp_path, out, start_worker, module):
    helper = tmp_path / "helper.py"
    flags = write_stage(tmp_path, f"return [__import__({module}).WORD for row in rows]")
    flags += ["--cluster", start_worker().url, "--overwrite"]
    for word in ("old", "new"):
        helper.write_text(f"WORD = '{word}'")
        os.utime(helper, (1e9, 1e9))
        if word == "old":
            py_compile.compile(helper)
        run(numbers(tmp_path, 1), out, *flags)
        assert rows(out)[0]["echo"] == word


def test_an_edit_in_mid_job_does_not_reach_a_lazy_import(tmp_path, out):
    (tmp_path / "helper.py").write_text("WORD = 'old'")
    call = """
    (HERE / "helper.py").write_text("WORD = 'new'")
    import helper
    return [helper.WORD for row in rows]
    """
    run(numbers(tmp_path, 1), out, *write_stage(tmp_path, call))
    assert rows(out)[0]["echo"] == "old"


@pytest.mark.parametrize(
    ("module", "placement"),
    [('"helper"', []), ('"hel" + "per"', []), ('"helper"', ["--workers", 1])],
)
def test_a_restart_with_changed_code_stops_the_job(tmp_path, out, module, placement):
    (tmp_path / "helper.py").write_text("WORD = 'old'")
    call = f"""
    word = __import__({module}).WORD
    if self.calls == 3 and word == "old":
        (HERE / "helper.py").write_text("WORD = 'new'")
        os._exit(1)
    return [word for row in rows]
    """
    flags = [*write_stage(tmp_path, call), "--batch-size", 2, "--shard-rows", 2, *placement]
    err = refusal("run", numbers(tmp_path, 12), "-o", out, *flags)
    assert "has changed since the job began, in helper.py" in err
    assert all(row["echo"] == "old" for shard in out.glob("*.parquet") for row in rows(shard))


def test_a_worker_that_rejoins_with_other_code_stops_the_job(tmp_path, out, start_worker):
    (tmp_path / "helper.py").write_text("WORD = 'old'")
    call = 'import helper; note("called"); time.sleep(0.1); return [helper.WORD for row in rows]'
    stays, leaves = start_worker(), start_worker()
    flags = [*write_stage(tmp_path, call), "--batch-size", 1, "--shard-rows", 1]
    cluster = f"{stays.url},{leaves.url}"
    job = start("run", numbers(tmp_path, 400), "-o", out, *flags, "--cluster", cluster)
    wait_until(lambda: notes(tmp_path, "called"))
    leaves.kill()
    leaves.wait()
    (tmp_path / "helper.py").write_text("WORD = 'new'")
    start_worker(listen=leaves.url.split("//")[1])
    _, err = finish(job, succeeds=False)
    assert leaves.url in err and "in helper.py" in err
    assert all(row["echo"] == "old" for shard in out.glob("*.parquet") for row in rows(shard))
