"""A pytest plugin: the slowest files start first, and in CI a skipped test fails."""

import gc
import os

import pytest

# Files that mostly wait alternate with files that mostly compute, so that the cores stay busy.
SLOWEST = """
    stage_outages whisper cluster speech_dataset outages irodori s3 vibevoice stages reruns
    audio8 tune wan run_placements hub long_recordings package exports loader_processes resume
    wav2vec2 whisper_decoding manifests whisper_speech paused surface
""".split()  # noqa: SIM905


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="add new names to snapshots")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and the other imports make objects that live on, and need not be searched again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """A passing test's folder is deleted. Its name stays taken, as a cache may still know it."""
    folder = (item.funcargs or {}).get("tmp_path")
    yield
    if folder:
        folder.mkdir(exist_ok=True)


def fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        is_expected_failure = hasattr(report, "wasxfail")
        reason = report.wasxfail if is_expected_failure else report.longrepr[2]
        if not reason.endswith("needs a GPU"):
            report.outcome = "failed"
            report.longrepr = f"In CI, only a test that needs a GPU may be skipped. {reason}"
            if is_expected_failure:
                del report.wasxfail
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))
