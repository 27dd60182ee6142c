"""A SeaweedFS S3 server on loopback, behind a proxy that delays each request."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import botocore.exceptions

KEYS = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark"}
BUCKET = "speech"


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


@contextlib.contextmanager
def running(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def upload(port: int, files: list[Path]) -> None:
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEYS["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=KEYS["AWS_SECRET_ACCESS_KEY"],
    )
    deadline = time.monotonic() + 60
    while True:
        try:
            client.create_bucket(Bucket=BUCKET)
            break
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
    for path in files:
        client.put_object(Bucket=BUCKET, Key=path.name, Body=path.read_bytes())


@contextlib.contextmanager
def serving(files: list[Path], scratch: Path, latency_s: float) -> Iterator[dict[str, str]]:
    """Gives the environment in which `s3://speech/NAME` is each of the files."""
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    server = ["weed", "server", "-s3", f"-dir={scratch}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    server += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
    server += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    proxy = [sys.executable, str(Path(__file__).with_name("s3_proxy.py")), str(ports[0])]
    with (
        running(server, cwd=scratch, env=os.environ | KEYS, **quiet),
        running([*proxy, f"--latency={latency_s}"], stdout=subprocess.PIPE) as delayer,
    ):
        assert delayer.stdout
        endpoint = f"http://127.0.0.1:{int(delayer.stdout.readline())}"
        upload(ports[0], files)
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        yield others | KEYS | {"AWS_ENDPOINT_URL": endpoint}
