"""Wan through the command line, and beside diffusers. The crate's own tests have the goldens."""

import json
import math
import os
import shutil
import socket
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from checkpoints import cached_repository, published
from hub import mock_hub
from support import FIXTURES, ROOT, pipeline, refusal, rows, run, write_csv

TINY = FIXTURES / "wan"
SMALL = ("--width", 48, "--height", 32, "--num-frames", 1, "--steps", 3, "--device", "cpu")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def picture(folder, row):
    return np.asarray(Image.open(folder / row["output_path"])).astype(int)


@pytest.fixture
def prompts(tmp_path):
    cases = {
        "plain": {},
        "same": {"text": " a  cat&#32;", "seed": "7.0", "width": "48.0"},
        "rounded": {"width": "50", "num_frames": "4"},
        "seed": {"seed": "8"},
        "steps": {"steps": "5"},
        "negative": {"negative_prompt": "a dog"},
        "unguided": {"guidance_scale": "1"},
        "long": {"text": "a cat " * 5000},
        "video": {"num_frames": "9", "width": "32", "height": "64", "fps": "12"},
        "empty": {"text": " "},
        "word": {"height": "tall"},
        "huge": {"width": "4096", "height": "4096", "num_frames": "81"},
        "speck": {"width": "8"},
    }
    blank = dict.fromkeys((name for case in cases.values() for name in case), "")
    usual = blank | {"text": "a cat", "seed": "7"}
    return write_csv(tmp_path / "a.csv", [{"id": key} | usual | it for key, it in cases.items()])


def test_each_row_has_its_own_settings_and_fault(prompts, out):
    run(prompts, out, "--model", TINY, *SMALL, "--batch-size", 8)
    table = {row["id"]: row for row in rows(out)}
    causes = {"empty": "empty", "word": "tall", "huge": "over the limit", "speck": "smallest"}
    assert {key for key, row in table.items() if row["error"]} == set(causes)
    assert all(cause in table[key]["error"] for key, cause in causes.items())
    assert [key for key, row in table.items() if row["warning"]] == ["rounded", "long"]
    assert "50x32x4 was rounded to 48x32x1" in table["rounded"]["warning"]

    with av.open(out / table.pop("video")["output_path"]) as video:
        assert [(it.width, it.height) for it in video.decode()] == [(32, 64)] * 9
        assert (video.streams[0].name, video.streams[0].average_rate) == ("h264", 12)
    made = {key: picture(out, row) for key, row in table.items() if key not in causes}
    alike = [key for key, it in made.items() if abs(it - made["plain"]).max() <= 1]
    assert (alike, made["plain"].shape) == (["plain", "same", "rounded"], (32, 48, 3))


def test_placement_changes_no_result(prompts, tmp_path):
    def pictures(name, *flags):
        run(prompts, tmp_path / name, "--model", TINY, *SMALL, *flags)
        kept = [row for row in rows(tmp_path / name) if row["output_frames"] == 1]
        return np.stack([picture(tmp_path / name, row) for row in kept])

    spread = pictures("spread", "--workers", 2, "--batch-size", 4, "--streams", 2)
    assert abs(pictures("serial") - spread).max() <= 1


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """A model that diffusers itself makes and saves, with no size that the tiny one has."""
    import diffusers
    import transformers

    torch.manual_seed(11)
    text = {"d_model": 56, "d_kv": 12, "d_ff": 90, "num_layers": 3, "num_heads": 3}
    buckets = {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 40}
    dit = {"num_attention_heads": 2, "attention_head_dim": 40, "ffn_dim": 100, "num_layers": 3}
    parts = {
        "text_encoder": transformers.UMT5EncoderModel(
            transformers.UMT5Config(vocab_size=520, **text, **buckets)
        ),
        "transformer": diffusers.WanTransformer3DModel(
            in_channels=12, out_channels=12, text_dim=56, freq_dim=64, **dit
        ),
        "vae": diffusers.AutoencoderKLWan(
            base_dim=10,
            z_dim=12,
            dim_mult=[1, 2, 3, 4],
            num_res_blocks=1,
            latents_mean=torch.randn(12).tolist(),
            latents_std=(1 + torch.rand(12)).tolist(),
        ),
    }
    # Gains start at 1 and some biases at 0, which would hide a mistake in them.
    for weight in (it for part in parts.values() for it in part.parameters()):
        weight.data += torch.randn_like(weight) * (0.2 if weight.squeeze().dim() == 1 else 0.01)
    model = diffusers.WanPipeline(
        tokenizer=transformers.AutoTokenizer.from_pretrained(TINY / "tokenizer"),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
        ),
        **{name: part.eval() for name, part in parts.items()},
    )
    folder = tmp_path_factory.mktemp("second")
    model.save_pretrained(folder, max_shard_size="300KB")
    return model, folder


def unencoded_frames(folder, requests):
    """From the model's own process, since a job's MP4 files are lossy."""
    spec = {"name": str(folder), "options": {"conventions": "diffusers"}, "device": "cpu"}
    spec |= dict.fromkeys(["random_weights", "features_on_device", "halves_batch"], False)
    spec |= dict.fromkeys(["max_wait", "timeout"], {"secs": 1, "nanos": 0}) | {"batch_size": 8}
    blank = {"seed": 0, "num_samples": 0}
    batch = [blank | {"key": key, "columns": it} for key, it in enumerate(requests)]
    program = CACHE / "pipeline/bin/pipeline-models"
    protocol = json.loads(subprocess.check_output([program, "info"]))["protocol"]
    ours, theirs = socket.socketpair()
    with subprocess.Popen([program, "serve"], stdin=theirs), ours, ours.makefile("rb") as link:
        theirs.close()
        load = {"type": "load", "protocol": protocol, "spec": spec, "threads": 2}
        for message, arrays in [(load, 0), ({"type": "batch", "rows": batch}, len(batch))]:
            text = json.dumps(message).encode()
            ours.sendall(struct.pack("<II", len(text), arrays) + bytes(4 * arrays) + text)
        made = {}
        while len(made) < len(requests):
            length, arrays = struct.unpack("<II", link.read(8))
            reply = json.loads(link.read(4 * arrays + length)[4 * arrays :])
            assert reply["type"] != "fatal", reply
            for chunk in reply.get("chunks", []):
                shape = [chunk["frames"][name] for name in ("count", "height", "width")] + [3]
                made[chunk["key"]] = np.frombuffer(link.read(math.prod(shape)), "u1").reshape(shape)
    return [made[key] for key in sorted(made)]


def test_a_second_model_gives_what_diffusers_does(second):
    model, folder = second
    names = ("width", "height", "num_frames", "num_inference_steps", "guidance_scale")
    cases = [
        ("a cat on a bench", "a dog", (64, 48, 16, 7, 5.0)),
        ("a dog &amp; a  cat " * 200, "", (64, 48, 16, 2, 1.0)),
        ("a bench", "", (16, 80, 1, 20, 3.0)),
        ("a cat", "a bench " * 30, (32, 16, 6, 1, 2.0)),
    ]
    requests = [
        {"text": text, "negative_prompt": negative, "seed": seed}
        | dict(zip(names, numbers, strict=True))
        for seed, (text, negative, numbers) in enumerate(cases)
    ]
    for request, ours in zip(requests, unencoded_frames(folder, requests), strict=True):
        settings = {name: request[name] for name in (*names, "negative_prompt")}
        noise = torch.Generator().manual_seed(request["seed"])
        theirs = model(request["text"], generator=noise, **settings).frames[0] * 255
        assert ours.shape == theirs.shape and theirs.std() > 20
        assert abs(ours - theirs).max() < 0.52


def test_the_example_stage_makes_the_same_pictures(second, tmp_path):
    prompts = write_csv(tmp_path / "a.csv", [{"text": "a cat", "seed": it} for it in (1, 2)])
    peer = f"python:{ROOT}/examples/diffusers_wan.py:Wan"
    run(prompts, tmp_path / "a", "--model", peer, *SMALL, "--option", f"checkpoint={second[1]}")
    run(prompts, tmp_path / "b", "--model", second[1], *SMALL, "--option", "conventions=diffusers")
    one, other = ([picture(it, row) for row in rows(it)] for it in (tmp_path / "a", tmp_path / "b"))
    assert len(one) == 2 and abs(np.stack(one) - other).max() <= 1


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline"}, "FluxPipeline"),
        ("model_index.json", {"boundary_ratio": 0.9}, "only Wan 2.1's text-to-video"),
        ("transformer/config.json", {"image_dim": 1280}, "image_dim"),
        ("transformer/config.json", {"num_layers": 3}, "blocks.2.attn1.to_q.weight is missing"),
        ("transformer/config.json", {"num_layers": 10**12}, "num_layers must be"),
        ("vae/config.json", {"latents_std": [1.0]}, "latents_std"),
        ("text_encoder/config.json", {"d_ff": "wide"}, "text_encoder/config.json"),
    ],
)
def test_another_kind_of_model_is_refused_by_name(prompts, tmp_path, out, file, change, cause):
    config = shutil.copytree(TINY, tmp_path / "model") / file
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refusal("run", prompts, "--output", out, "--model", tmp_path / "model", *SMALL)


def test_a_download_keeps_each_part_in_its_folder(prompts, tmp_path, out):
    flags, env = ("--model", "someone/model", *SMALL), {"HF_HUB_CACHE": str(tmp_path / "hub")}
    with mock_hub(TINY) as hub:
        online = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "secret"}
        run(prompts, tmp_path / "first", *flags, env=env | online | {"HF_HUB_OFFLINE": "0"})
    run(prompts, out, *flags, env=env)
    name = "vae/diffusion_pytorch_model.safetensors"
    [cached] = tmp_path.glob(f"hub/*/snapshots/*/{name}")
    assert cached.read_bytes() == (TINY / name).read_bytes() and rows(out)[0]["output_path"]


def write_hollow(path, tensors):
    """A safetensors file of zeros that takes no room on the disk."""
    header, end = {}, 0
    for name, entry in tensors:
        start, end = end, end + 4 * math.prod(entry["shape"])
        header[name] = {"dtype": "F32", "shape": entry["shape"], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def write_published_layout(folder):
    shutil.copytree(FIXTURES / "wan-full", folder, dirs_exist_ok=True)
    shutil.copytree(TINY / "tokenizer", folder / "tokenizer")
    for part, shards in [("text_encoder", 5), ("transformer", 2), ("vae", 1)]:
        tensors = list(published("wan", "tensors.json")[part].items())
        stem = "model" if part == "text_encoder" else "diffusion_pytorch_model"
        if shards == 1:
            write_hollow(folder / part / f"{stem}.safetensors", tensors)
            continue
        files = [f"{stem}-{it + 1:05}-of-{shards:05}.safetensors" for it in range(shards)]
        for shard, name in enumerate(files):
            write_hollow(folder / part / name, tensors[shard::shards])
        index = {name: files[at % shards] for at, (name, _) in enumerate(tensors)}
        listing = folder / part / f"{stem}.safetensors.index.json"
        listing.write_text(json.dumps({"weight_map": index}))


def test_the_loader_asks_for_exactly_the_published_tensors(tmp_path):
    write_published_layout(cached_repository(tmp_path, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"))
    said = "".join(pipeline("doctor", "--model", "wan", env={"HF_HUB_CACHE": str(tmp_path)}))
    assert "Wan, 1536 wide, 30 layers, 1261 tensors" in said and "extra tensors" not in said
