"""Whom a worker serves, and how it keeps its token."""

import os
import shutil
import socket
import subprocess
import threading

import pytest

from support import PIPELINE, environment, refusal, run, sql, start

QUERY = "SELECT cardinality(decode(audio)) AS n FROM read_manifest('{}') LIMIT 1"
NOBODY = 65534


@pytest.fixture
def as_nobody():
    """Options that start the command as another user, who may be unable to reach its folder."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("it needs root and setpriv, to act as a second user")
    with open(PIPELINE, "rb") as program:
        user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        prefix = [*user, "sh", "-c", f'exec /proc/self/fd/{program.fileno()} "$@"']
        yield {"prefix": prefix, "pass_fds": [program.fileno()], "cwd": "/"}


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
@pytest.mark.quick
def test_the_owner_needs_no_set_up(corpus, out, start_worker, listen):
    if listen.startswith("[") and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback")
    url = start_worker(listen=listen).url
    homeless = {"HOME": "/nowhere", "XDG_RUNTIME_DIR": ""}
    assert sql(QUERY.format(corpus.manifest), "--cluster", url, env=homeless) == [{"n": 8000}]
    assert run(corpus.manifest, out, "--cluster", url, env=homeless)["rows"] == 40


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("token", [None, "", " "])
def test_another_user_is_refused(start_worker, as_nobody, token):
    env = {} if token is None else {"PIPELINE_TOKEN": token}
    url = start_worker(env=env).url
    cause = refusal("sql", "SELECT 1", "--cluster", url, env=env, **as_nobody)
    assert "only the user who started it" in cause and "PIPELINE_TOKEN" in cause
    assert sql("SELECT 1 AS n", "--cluster", url) == [{"n": 1}]


def test_an_ordinary_users_worker_serves_that_user_and_not_root(start_worker, as_nobody):
    url = start_worker(**as_nobody).url
    assert sql("SELECT 1 AS n", "--cluster", url, **as_nobody) == [{"n": 1}]
    assert "only the user who started it" in refusal("sql", "SELECT 1", "--cluster", url)


def test_a_token_shares_a_worker(start_worker, as_nobody):
    env = {"PIPELINE_TOKEN": "a secret"}
    url = start_worker(env=env).url
    assert sql("SELECT 1 AS n", "--cluster", url, env=env, **as_nobody) == [{"n": 1}]


def test_off_loopback_a_worker_needs_tls_or_a_trusted_network(tmp_path):
    command = ["worker", "--listen", "0.0.0.0:0", "--allow-path", tmp_path]
    cause = refusal(*command, env={"PIPELINE_TOKEN": "a secret"})
    assert "TLS" in cause and "--trusted-network" in cause
    assert "PIPELINE_TOKEN" in refusal(*command, "--trusted-network", env={"PIPELINE_TOKEN": " "})


@pytest.mark.alone
def test_a_server_that_is_no_worker_gets_no_token():
    """A host's name may lead anywhere, so even `localhost` must ask for the token first."""
    # HTTP/2 compresses headers, so the token shows only by the length of what was sent.
    token = os.urandom(2000).hex()
    heard = {"127.0.0.1": [], "localhost": []}
    for host, chunks in heard.items():
        with socket.create_server(("127.0.0.1", 0)) as server:
            listener = threading.Thread(target=record_one_client, args=(server, chunks))
            listener.start()
            url = f"http://{host}:{server.getsockname()[1]}"
            client = start("sql", "SELECT 1", "--cluster", url, env={"PIPELINE_TOKEN": token})
            listener.join()
            client.kill()
            client.communicate()
    assert sum(map(len, heard["127.0.0.1"])) > 2000 > sum(map(len, heard["localhost"])) > 0


def record_one_client(server, chunks):
    server.settimeout(60)
    with server.accept()[0] as connection:
        connection.settimeout(1)
        try:
            while chunk := connection.recv(65536):
                chunks.append(chunk)
        except TimeoutError:
            pass


def test_a_worker_that_cant_tell_users_apart_asks_for_a_token():
    """In a new user namespace with no map, every user is shown as the same one."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-U", "true"]).returncode:
        pytest.skip("it needs the right to make user namespaces")
    command = ["unshare", "-U", PIPELINE, "worker", "--listen", "127.0.0.1:0"]
    ended = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "needs a secret in PIPELINE_TOKEN" in ended.stderr
