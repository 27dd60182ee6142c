"""Full-size checkpoints of random values, written by the libraries that wrote the published ones."""

import json
import math

import torch

from support import FIXTURES

KINDS = {"F32": torch.float32, "BF16": torch.bfloat16}


def published(model, name):
    return json.loads((FIXTURES / f"{model}-full" / name).read_text())


def generate(listing):
    """Repeats one block of noise, since drawing every value would take most of a test's time."""
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))

    def tensor(name, shape, dtype):
        count = math.prod(shape)
        values = noise.repeat(count // len(noise) + 1)[:count].view(shape)
        is_gain = name.endswith(("norm.weight", "alpha", "weight_g", "original0"))
        values = 0.5 + values / 50 if is_gain else values / math.sqrt(max(count / shape[0], 100))
        return values.to(KINDS[dtype])

    return {name: tensor(name, it["shape"], it["dtype"]) for name, it in listing.items()}


def cached_repository(hub, name):
    """The folder in which the Hub's clients would keep a model's files."""
    folder, commit = hub / f"models--{name.replace('/', '--')}", "c" * 40
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text(commit)
    (folder / "snapshots" / commit).mkdir(parents=True)
    return folder / "snapshots" / commit
