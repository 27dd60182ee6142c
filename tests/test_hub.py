"""Downloads of weights, from a Hub that misbehaves. The model is the tiny Wan."""

import itertools
import os
import shutil
import threading
import time

import pytest

from hub import COMMIT, TOKEN, etag, mock_hub
from support import FIXTURES, finish, start, wait_until

MODEL = FIXTURES / "wan"
NAME = "vae/diffusion_pytorch_model.safetensors"
WEIGHTS = (MODEL / NAME).read_bytes()
SMALL = ("--width", 16, "--height", 16, "--num-frames", 1, "--steps", 1, "--device", "cpu")


class User:
    """Runs jobs against the Hub, with a cache of their own."""

    def __init__(self, hub, home):
        self.home = home
        self.jobs = itertools.count()
        self.folder = home / "hf/hub/models--someone--model"
        self.snapshot = self.folder / "snapshots" / COMMIT
        self.env = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING"))}
        self.env |= {"HF_HOME": str(home / "hf"), "HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
        (home / "prompts.txt").write_text("a cat\n")

    def start(self, model="someone/model", **env):
        out = self.home / f"out{next(self.jobs)}"
        job = ("run", self.home / "prompts.txt", "-o", out, "--model", model, *SMALL)
        return start(*job, env=self.env | env)

    def run(self, *model, **env):
        finish(self.start(*model, **env))
        assert (self.snapshot / NAME).read_bytes() == WEIGHTS
        assert not list(self.folder.glob("blobs/*.part"))

    def refusal(self, *model, **env):
        return finish(self.start(*model, **env), succeeds=False)[1]


@pytest.fixture
def hub():
    with mock_hub(MODEL) as server:
        yield server


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path)


def is_download(request):
    """Whether it asks for the weights to their end, and not only for their header."""
    return request.name == NAME and request.headers.get("range", "").endswith(
        f"-{len(WEIGHTS) - 1}"
    )


def spoil_downloads(hub, *answers):
    """The first downloads of the weights get these answers, one each."""
    left = list(answers)
    hub.answer = lambda request: (
        left.pop(0)(request) if left and is_download(request) else request.serve()
    )
    return left


def cut(request):
    request.serve(lambda body: body[:1000])


def flipped(body):
    return body[:-1] + bytes([body[-1] ^ 1])


def test_bytes_that_fail_their_hash_never_enter_the_cache(hub, user):
    spoil_downloads(hub, *[lambda request: request.serve(flipped)] * 4)
    message = user.refusal()
    assert NAME in message and "hash" in message
    assert not list(user.folder.glob(f"blobs/{etag(NAME, WEIGHTS)}*"))
    user.run()


def test_a_small_file_is_held_to_its_hash_too(hub, user):
    hub.answer = lambda request: request.serve(lambda body: body.replace(b"  ", b"\t\t"))
    assert "hash" in user.refusal()


def test_processes_that_no_lock_excludes_each_write_their_own_file(hub, user):
    # A file in the place of the locks' folder leaves every process without a lock.
    (user.home / "hf/hub").mkdir(parents=True)
    (user.home / "hf/hub/.locks").touch()
    together = threading.Barrier(2, timeout=60)

    def in_step(request):
        together.wait()
        request.serve()

    left = spoil_downloads(hub, in_step, in_step)
    for job in [user.start(HF_HUB_DOWNLOAD_TIMEOUT="60") for _ in range(2)]:
        finish(job)
    assert not left and not together.broken
    assert (user.snapshot / NAME).read_bytes() == WEIGHTS


@pytest.mark.parametrize("idle_s", [0, 3600])
def test_a_killed_download_goes_on_in_the_next_run(hub, user, idle_s):
    killed = threading.Event()

    def stall(request):
        request.serve(lambda body: body[:100_000])
        killed.wait(60)

    spoil_downloads(hub, stall)
    job = user.start()
    parts = f"blobs/{etag(NAME, WEIGHTS)}.*.part"
    wait_until(lambda: any(part.stat().st_size == 100_000 for part in user.folder.glob(parts)))
    job.kill()
    job.communicate()
    killed.set()
    [part] = user.folder.glob(parts)
    os.utime(part, (0, time.time() - idle_s))
    user.run()
    last = list(filter(is_download, hub.requests))[-1]
    assert last.headers["range"].startswith("bytes=100000-")


def test_a_damaged_blob_or_partial_file_is_downloaded_again(hub, user):
    user.run()
    blob = (user.snapshot / NAME).resolve()
    blob.write_bytes(flipped(WEIGHTS))
    blob.with_suffix(".part").write_bytes(bytes(1000))
    assert "fails its hash" in user.refusal(HF_HUB_OFFLINE="1")
    user.run()
    hub.requests.clear()
    user.run()
    assert not hub.requests


def test_only_a_file_that_the_hub_calls_absent_is_remembered_so(hub, user):
    user.run()
    assert (user.folder / ".no_exist" / COMMIT / "config.json").exists()
    (user.snapshot / "vae/config.json").unlink()
    for headers in [{}, {"x-error-code": "RepoNotFound"}]:
        hub.answer = lambda request, headers=headers: request.reply(404, headers)
        assert "404" in user.refusal()
        assert not (user.folder / ".no_exist" / COMMIT / "vae/config.json").exists()


def test_a_false_mark_of_absence_heals(hub, user):
    marker = user.folder / ".no_exist" / COMMIT / "vae/config.json"
    marker.parent.mkdir(parents=True)
    marker.touch()
    user.run()
    assert not marker.exists()


def test_a_mirror_that_explains_no_404_serves_and_then_is_not_needed(hub, user):
    def mirror(request):
        is_there = (MODEL / request.name).exists() or request.name == "config.json"
        is_there |= request.name.startswith("model.")
        return request.serve() if is_there else request.reply(404)

    hub.answer = mirror
    user.run()
    assert not (user.folder / ".no_exist" / COMMIT / "transformer").exists()
    hub.answer = lambda request: request.reply(503)
    user.run()


def test_a_busy_hub_is_asked_again_when_it_says(hub, user):
    times = []

    def busy(request):
        times.append(time.monotonic())
        if len(times) == 1:
            return request.reply(429, {"retry-after": 2})
        return request.reply(503) if len(times) == 3 else request.serve()

    hub.answer = busy
    user.run()
    assert times[1] - times[0] >= 2


def test_a_download_outlasts_stalls_and_any_number_of_breaks_with_progress(hub, user):
    def stall(request):
        cut(request)
        request.rfile.read()

    spoil_downloads(hub, stall, *[cut] * 5, lambda request: request.reply(502, body=b"<html>"))
    user.run(HF_HUB_DOWNLOAD_TIMEOUT="1")
    last = list(filter(is_download, hub.requests))[-1]
    assert last.headers["range"].startswith("bytes=6000-")


def test_a_server_with_no_ranges_starts_the_file_again(hub, user):
    left = spoil_downloads(hub, cut, lambda request: request.reply(200, body=WEIGHTS))
    user.run()
    assert not left and len(list(filter(is_download, hub.requests))) == 2


@pytest.mark.parametrize("is_described", [False, True])
def test_absolute_redirects_are_followed_and_the_token_stays_home(hub, user, is_described):
    def redirect(request):
        if "?" not in request.path:
            return request.reply(307, {"location": f"{hub.url}{request.path}?moved"})
        assert request.headers["authorization"] == hub.authorization
        headers = {"location": store.url + request.path}
        if is_described and request.name == NAME:
            headers |= {"x-linked-etag": etag(NAME, WEIGHTS), "x-linked-size": len(WEIGHTS)}
            headers |= {"x-repo-commit": COMMIT}
        return request.reply(302, headers)

    with mock_hub(MODEL) as store:
        store.authorization = None
        hub.answer = redirect
        user.run()
    assert not any("authorization" in request.headers for request in store.requests)


def test_a_revision_may_have_slashes(user):
    user.run("someone/model@refs/pr/1")
    assert (user.folder / "refs/refs/pr/1").read_text() == COMMIT
    user.run("someone/model@refs/pr/1", HF_HUB_OFFLINE="on")


def test_each_refusal_has_its_own_message(hub, user):
    message = user.refusal(HF_TOKEN="hf_old")
    assert "expired" in message and "Invalid credentials" in message and "hf_old" not in message
    assert "no such revision" in user.refusal("someone/model@v9")
    assert "no such folder or model" in user.refusal("someone/other")
    gate = {"x-error-code": "GatedRepo", "x-error-message": "You are not on the list"}
    hub.answer = lambda request: request.reply(403, gate)
    message = user.refusal()
    assert "gated" in message and "You are not on the list" in message
    hub.answer = lambda request: request.reply(429, {"retry-after": 86400})
    assert "try again in 86400 s" in user.refusal()


def test_the_environment_is_read_as_huggingface_hub_reads_it(user):
    programs = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    (user.home / "key").write_text(f"{TOKEN}\n")
    env = {"HOME": str(user.home), "XDG_CACHE_HOME": programs, "HF_HOME": "~/hf"}
    env |= {"HF_TOKEN": "", "HF_TOKEN_PATH": "$HOME/key"}
    user.run(**env, HF_HUB_OFFLINE="off")
    shutil.rmtree(user.folder)
    assert "HF_HUB_OFFLINE" in user.refusal(**env, HF_HUB_OFFLINE="Yes")
