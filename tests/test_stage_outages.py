"""A stage's outage is never a row's fault, and a stage ends with its command."""

import os
import signal

import pytest

from inline_stages import is_running, notes, numbers, write_stage
from support import finish, refusal, rows, run, start, wait_until

ECHO = 'return [row["text"] for row in rows]'
BRIEF = ("--outage-wait", 1)
MISHAPS = {
    "disk": 'open("/dev/full", "wb", 0).write(b"x")',
    "wrapped": 'raise RuntimeError("no cache") from OSError(errno.ESTALE, "stale")',
    "returned": 'return [OSError(errno.EIO, "bad sector") for row in rows]',
    "memory": "raise MemoryError",
    "gpu": 'raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 MiB")',
    "killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "mount": 'open(HERE / "away/table")',
    "server": "raise ConnectionRefusedError",
}
LEAKS = ["disk", "wrapped", "returned", "memory", "gpu", "killed"]


@pytest.mark.parametrize("mishap", LEAKS)
def test_a_leak_is_cured_by_restarts_and_batches_stay_whole(tmp_path, out, mishap):
    call = f"if self.calls > 20: {MISHAPS[mishap]}\nreturn [len(rows)] * len(rows)"
    flags = [*write_stage(tmp_path, call, '{"size": int}'), "--batch-size", 4]
    assert run(numbers(tmp_path, 200), out, *flags)["errors"] == 0
    sizes = [row["size"] for row in rows(out)]
    assert sizes[-40:].count(4) > 25 and 3 <= len(notes(tmp_path, "built")) <= 5


def test_a_stage_that_leaks_files_or_real_memory_is_restarted(tmp_path):
    for limit, size, leak in [
        ("NOFILE", 40, "[os.dup(2) for row in rows]"),
        ("DATA", 200 << 20, "self.kept.append(bytes(40 << 20))"),
    ]:
        init = (
            f"import resource as r; r.setrlimit(r.RLIMIT_{limit}, ({size}, {size})); self.kept=[]"
        )
        flags = write_stage(tmp_path, f"{leak}\n{ECHO}", init=init)
        assert run(numbers(tmp_path, 120), tmp_path / limit, *flags)["errors"] == 0
    assert len(notes(tmp_path, "built")) >= 5


@pytest.mark.parametrize(
    ("mishap", "placement"),
    [(name, []) for name in ("disk", "returned", "memory", "killed", "mount", "server")]
    + [(name, ["--workers", 2]) for name in ("disk", "memory")],
)
def test_a_lasting_outage_stops_the_job_and_fails_no_row(tmp_path, out, mishap, placement):
    call = f"""
    if any(row["text"] == "30" for row in rows):
        note("outage")
    if (HERE / "outage").exists() and not (HERE / "mended").exists():
        {MISHAPS[mishap]}
    {ECHO}
    """
    flags = [*write_stage(tmp_path, call), "--batch-size", 4, "--shard-rows", 4, *placement]
    source = numbers(tmp_path, 60)
    assert "restarts did not help" in refusal("run", source, "-o", out, *flags, *BRIEF)
    assert not any(row["error"] for shard in out.glob("*.parquet") for row in rows(shard))
    (tmp_path / "mended").touch()
    run(source, out, *flags)
    assert [row["echo"] for row in rows(out)] == [str(number) for number in range(60)]


@pytest.mark.parametrize("mishap", ["disk", "memory", "server"])
def test_an_outage_from_the_first_row_on_is_waited_out(tmp_path, out, mishap):
    call = f'if len((HERE / "built").read_text().split()) < 5: {MISHAPS[mishap]}\n{ECHO}'
    assert run(numbers(tmp_path, 40), out, *write_stage(tmp_path, call))["errors"] == 0


WRITES = {
    "wav": ("soundfile", 'soundfile.write(path, numpy.zeros(99999), 16000, format="WAV")'),
    "flac": ("soundfile", 'soundfile.write(path, numpy.zeros(99999), 16000, format="FLAC")'),
    "torch": ("torch", "torch.save(torch.zeros(99999), path)"),
    "numpy": ("numpy", "numpy.zeros(99999).tofile(path)"),
}


@pytest.mark.parametrize("writer", WRITES)
def test_a_full_disk_that_a_library_does_not_name_fails_no_row(tmp_path, out, writer):
    module, write = WRITES[writer]
    pytest.importorskip(module)
    call = f"""
    import numpy, {module}
    is_full = self.calls > 1 and len((HERE / "built").read_text().split()) == 1
    path = "/dev/full" if is_full else str(HERE / "written")
    {write}
    {ECHO}
    """
    flags = [*write_stage(tmp_path, call), "--batch-size", 4]
    assert run(numbers(tmp_path, 8), out, *flags)["errors"] == 0
    assert len(notes(tmp_path, "built")) == 2


def test_soundfile_on_a_disk_that_is_full_from_the_start_stops_the_job(tmp_path, out):
    call = f'import numpy, soundfile; path = "/dev/full"; {WRITES["wav"][1]}'
    flags = [*write_stage(tmp_path, call), *BRIEF]
    assert "restarts did not help" in refusal("run", numbers(tmp_path, 3), "-o", out, *flags)


@pytest.mark.parametrize("bad", [1, 6])
@pytest.mark.parametrize(
    "use", ['read(HERE / "absent.wav")', "read(__file__)", 'write(HERE / "no/a.wav", [0.0], 8000)']
)
def test_a_missing_or_damaged_sound_file_is_its_rows_fault(tmp_path, out, use, bad):
    call = f"""
    import soundfile
    if any(int(row["text"]) < {bad} for row in rows):
        soundfile.{use}
    {ECHO}
    """
    source, flags = numbers(tmp_path, 6), write_stage(tmp_path, call)
    if bad == 6:
        assert "no row succeeded" in refusal("run", source, "-o", out, *flags)
    else:
        assert run(source, out, *flags)["errors"] == bad
    assert len(notes(tmp_path, "built")) == 1


@pytest.mark.quick
def test_an_outage_while_loading_is_waited_out(tmp_path, out):
    init = f'if len((HERE / "built").read_text().split()) < 3: {MISHAPS["disk"]}'
    assert run(numbers(tmp_path, 2), out, *write_stage(tmp_path, ECHO, init=init))["errors"] == 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_rows_that_are_too_large_fail_alone_even_at_the_end(tmp_path, out, replicas):
    call = f'if any(int(row["text"]) >= 18 for row in rows): raise MemoryError\n{ECHO}'
    run(numbers(tmp_path, 20), out, *write_stage(tmp_path, call), "--replicas", replicas)
    assert [row["text"] for row in rows(out) if row["error"]] == ["18", "19"]
    assert "runs out of memory by itself" in rows(out)[-1]["error"]


@pytest.mark.parametrize("mishap", ["mount", "server"])
def test_rows_whose_own_file_or_server_is_missing_fail_with_no_restart(tmp_path, out, mishap):
    call = f"""
    if any(int(row["text"]) % 7 == 0 or int(row["text"]) > 30 for row in rows):
        {MISHAPS[mishap]}
    {ECHO}
    """
    run(numbers(tmp_path, 100), out, *write_stage(tmp_path, call))
    failed = [int(row["text"]) for row in rows(out) if row["error"]]
    assert failed == [number for number in range(100) if number % 7 == 0 or number > 30]
    assert len(notes(tmp_path, "built")) == 1


@pytest.mark.parametrize("mishap", ["memory", "killed", "server", "mount"])
@pytest.mark.parametrize("bad", [1, 3])
def test_a_run_with_only_a_few_bad_rows_left_ends(tmp_path, out, mishap, bad):
    call = f'if any(int(row["text"]) < {bad} for row in rows): {MISHAPS[mishap]}\n{ECHO}'
    flags = [*write_stage(tmp_path, call), *BRIEF]
    source = numbers(tmp_path, 6)
    assert run(source, out, *flags)["errors"] == bad
    assert run(source, out, *flags, "--retry-errors")["errors"] == bad


def test_memory_that_is_short_from_the_start_fails_no_row(tmp_path, out):
    flags = [*write_stage(tmp_path, "raise MemoryError"), "--shard-rows", 4, *BRIEF]
    assert "restarts did not help" in refusal("run", numbers(tmp_path, 40), "-o", out, *flags)
    assert not list(out.glob("*.parquet"))


def test_an_error_that_quotes_a_row_about_disks_is_that_rows(tmp_path, out):
    (tmp_path / "prompts.txt").write_text("1\nNo space left on device\nout of memory\n")
    flags = write_stage(tmp_path, 'return [int(row["text"]) for row in rows]', '{"n": int}')
    assert run(tmp_path / "prompts.txt", out, *flags)["errors"] == 2
    assert len(notes(tmp_path, "built")) == 1


START_CHILDREN = """
note("started", subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
note("started", int(subprocess.check_output("setsid sleep 60 >/dev/null & echo $!", shell=True)))
note("started", os.getpid())
"""
HOLD_THE_GIL = START_CHILDREN + "ctypes.PyDLL(None).sleep(60)"


def wait_for_end(tmp_path, seconds):
    processes = [int(process) for process in notes(tmp_path, "started")]
    assert len(processes) == 3
    try:
        wait_until(lambda: not any(map(is_running, processes)), seconds)
    finally:
        for process in filter(is_running, processes):
            os.kill(process, signal.SIGKILL)


@pytest.mark.parametrize("case", ["threads", "loading", "workers", "worker killed", "worker lives"])
def test_a_stage_in_a_c_call_and_its_children_end_with_the_command(
    tmp_path, out, start_worker, case
):
    flags = write_stage(tmp_path, HOLD_THE_GIL, init=HOLD_THE_GIL if case == "loading" else "")
    if case == "workers":
        flags += ["--workers", 1]
    elif case.startswith("worker "):
        worker = start_worker()
        flags += ["--cluster", worker.url]
    job = start("run", numbers(tmp_path, 1), "-o", out, *flags)
    wait_until(lambda: len(notes(tmp_path, "started")) == 3)
    (worker if case == "worker killed" else job).kill()
    wait_for_end(tmp_path, 15)
    job.kill()
    finish(job, succeeds=False)


def test_a_finished_job_leaves_no_process_behind(tmp_path, out):
    run(numbers(tmp_path, 1), out, *write_stage(tmp_path, START_CHILDREN + ECHO))
    wait_for_end(tmp_path, 5)
