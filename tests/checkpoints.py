"""Full-size files of random values, written as the published ones were."""

import json
import math
import os
import subprocess
import sys
import time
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


def downloaded(repository, *names):
    """The folder of a Hub repository that has these files. Not every mirror can list its files."""
    code = """if True:
        import sys
        from huggingface_hub import hf_hub_download
        for name in sys.argv[2:]:
            folder = hf_hub_download(sys.argv[1], name).removesuffix(name)
        print(folder)"""
    command, online = [sys.executable, "-c", code, repository, *names], {"HF_HUB_OFFLINE": "0"}
    # CI fails if this skips, so it outlasts a brief outage.
    for pause_s in (0, 5, 20) if os.environ.get("CI") else (0,):
        time.sleep(pause_s)
        done = subprocess.run(command, env=os.environ | online, capture_output=True, text=True)
        if done.returncode == 0:
            return Path(done.stdout.strip())
    pytest.skip(f"{repository} can't be downloaded: {done.stderr.splitlines()[-1]}")


def whisper_tiny():
    settings = ("config", "generation_config", "preprocessor_config")
    tokenizer = ("tokenizer", "tokenizer_config", "vocab", "added_tokens", "special_tokens_map")
    names = [f"{name}.json" for name in (*settings, *tokenizer, "normalizer")]
    return downloaded("openai/whisper-tiny", *names, "merges.txt", "model.safetensors")
