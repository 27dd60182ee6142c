"""Full-size files of random values, written as the published ones were, and a Hub for them."""

import contextlib
import http.server
import json
import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import soundfile
import torch

from support import FIXTURES, rows

KINDS = {"F32": torch.float32, "BF16": torch.bfloat16}


def published(model, name):
    return json.loads((FIXTURES / f"{model}-full" / name).read_text())


def generate(listing):
    """Repeats one block of noise, since drawing every value would take most of a test's time."""
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))

    def tensor(name, shape, dtype):
        count, fan_in = math.prod(shape), max(math.prod(shape[1:]), 100)
        is_gain = name.endswith(("norm.weight", "alpha", "weight_g", "original0", "scaling_factor"))
        block = 0.5 + noise[:count] / 50 if is_gain else noise[:count] / math.sqrt(fan_in)
        return block.to(KINDS[dtype]).repeat(math.ceil(count / len(block)))[:count].view(shape)

    return {name: tensor(name, it["shape"], it["dtype"]) for name, it in listing.items()}


def cached_repository(hub, name):
    """The folder in which the Hub's clients would keep a model's files."""
    folder, commit = hub / f"models--{name.replace('/', '--')}", "c" * 40
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text(commit)
    (folder / "snapshots" / commit).mkdir(parents=True)
    return folder / "snapshots" / commit


def waves(folder):
    """A job's audio by id, with None for a row that failed."""

    def read(row):
        return row["output_path"] and soundfile.read(folder / row["output_path"])[0]

    return {row["id"]: read(row) for row in rows(folder)}


def are_alike(one, other):
    return one is other or (one.shape == other.shape and abs(one - other).max() < 1e-3)


@contextlib.contextmanager
def mock_hub(checkpoint):
    """Serves a folder as `someone/model`, and breaks off the first large download."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = checkpoint / self.path.split("/", 5)[-1]
            is_known = self.path.startswith("/someone/model/")
            is_known &= self.headers["authorization"] == "Bearer secret"
            if not is_known or not path.exists():
                self.send_response(404 if is_known else 401)
                if is_known:
                    self.send_header("x-repo-commit", "c" * 40)
                self.send_header("content-length", 0)
                self.end_headers()
                return None
            size = path.stat().st_size
            first, last = self.headers.get("range", "bytes=0-")[6:].split("-")
            span = range(int(first), min(int(last or size) + 1, size))
            self.send_response(206 if "range" in self.headers else 200)
            self.send_header("x-repo-commit", "c" * 40)
            self.send_header("etag", f'"{path.stat().st_ino}"')
            self.send_header("content-length", len(span))
            self.end_headers()
            return path, span

        def do_GET(self):
            path, span = self.do_HEAD()
            if len(span) > 100_000_000 and not server.has_broken:
                server.has_broken, span = True, span[: len(span) // 2]
            server.sent += len(span)
            with path.open("rb") as file:
                file.seek(span.start)
                self.wfile.write(file.read(len(span)))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, server.has_broken = 0, False
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def downloaded(repository, *names):
    """The folder of a Hub repository that has these files. Not every mirror can list its files."""
    code = """if True:
        import sys
        from huggingface_hub import hf_hub_download
        for name in sys.argv[2:]:
            folder = hf_hub_download(sys.argv[1], name).removesuffix(name)
        print(folder)"""
    command, online = [sys.executable, "-c", code, repository, *names], {"HF_HUB_OFFLINE": "0"}
    done = subprocess.run(command, env=os.environ | online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{repository} can't be downloaded: {done.stderr.splitlines()[-1]}")
    return Path(done.stdout.strip())


def whisper_tiny():
    settings = ("config", "generation_config", "preprocessor_config")
    tokenizer = ("tokenizer", "tokenizer_config", "vocab", "added_tokens", "special_tokens_map")
    names = [f"{name}.json" for name in (*settings, *tokenizer, "normalizer")]
    return downloaded("openai/whisper-tiny", *names, "merges.txt", "model.safetensors")
