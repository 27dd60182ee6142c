"""Our Whisper beside transformers', and on a CPU faster-whisper's. See docs/performance.md."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import faster_whisper_peer
from common import parser_for, record_of

TINY = "openai/whisper-tiny"
TOKENS = 32
TRIALS = 3
CPU_CLIPS = 32
# Start of transcript, English, transcribe, no timestamps.
PROMPT = [50258, 50259, 50359, 50363]

loaded: dict[str, Any] = {}


def ours(program: Path, clips: Path, *flags: object) -> list[dict[str, Any]]:
    # The peers make one greedy attempt at each clip, and so do we.
    settings = ["--language", "en", "--temperature", "0"]
    command = [program, "bench", "placement", clips, *settings, *flags]
    return list(record_of(*command, quiet=False)["results"])


def generate(model: Any, features: Any, **settings: Any) -> Any:
    """The plain decode loop, without the long-form one that Whisper puts around it."""
    prompt = torch.tensor([PROMPT] * len(features), device=features.device)
    with torch.inference_mode():
        return transformers.GenerationMixin.generate(
            model, input_features=features, decoder_input_ids=prompt, **settings
        )


def peer_on_gpu(batch_size: int, compiles: bool) -> float:
    """Clips a second, with whisper-small's size, random fp16 weights and features on the GPU."""
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    with torch.device("cuda"):
        config = transformers.WhisperConfig(d_model=768, **sizes)
        model = transformers.WhisperForConditionalGeneration(config).half().eval()
    features = torch.randn(batch_size, 80, 3000, device="cuda", dtype=torch.half)
    settings: dict[str, Any] = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    if compiles:
        settings["cache_implementation"] = "static"
    seconds = []
    for _ in range(2 + TRIALS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        tokens = generate(model, features, **settings).cpu()
        seconds.append(time.perf_counter() - start)
        assert tokens.shape == (batch_size, len(PROMPT) + TOKENS)
    return batch_size / statistics.median(seconds[2:])


def on_gpu(program: Path, clips: Path, compiles: bool) -> None:
    print(f"{torch.cuda.get_device_name()}; whisper-small, random weights, {TOKENS} tokens")
    peer = {}
    for size in (1, 64, 256, 512, 1024):
        try:
            peer[size] = peer_on_gpu(size, compiles=False)
            print(f"transformers, batch {size}: {peer[size]:.1f} clips/s")
        except torch.OutOfMemoryError:
            print(f"transformers, batch {size}: out of memory")
        torch.cuda.empty_cache()
    flags = ["--model", "whisper-small", "--weights", "random", "--forced-length", TOKENS]
    flags += ["--modes", "model_only,lazy_local"]
    for size, streams in ((1, 1), (512, 1), (512, 2)):
        theirs = peer[1] if size == 1 else max(peer.values())
        placement = ["--batch-size", size, "--streams", streams]
        placement += ["--n-samples", 128] if size == 1 else ["--epochs", 2]
        alone, lazy = (it["samples_per_s"] for it in ours(program, clips, *flags, *placement))
        print(
            f"pipeline, batch {size}, {streams} streams: {lazy:.1f} clips/s from files, "
            f"{lazy / theirs:.2f} of transformers', {lazy / alone:.3f} of model_only's {alone:.1f}"
        )
    for size in (512, 1) if compiles else ():
        print(f"transformers compiled, batch {size}: {peer_on_gpu(size, True):.1f} clips/s")
        torch.compiler.reset()
        torch.cuda.empty_cache()


def load_peer(threads: int) -> None:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaded["processor"] = transformers.WhisperProcessor.from_pretrained(TINY)
    loaded["model"] = transformers.WhisperForConditionalGeneration.from_pretrained(TINY)


def transcribe(paths: list[Path]) -> list[str]:
    import soundfile

    processor, clips = loaded["processor"], [soundfile.read(it, dtype="float32")[0] for it in paths]
    features = processor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = generate(loaded["model"], features)
    return list(processor.batch_decode(tokens, skip_special_tokens=True))


@dataclass(frozen=True)
class Peer:
    """An engine on the CPU, with one choice of its settings."""

    name: str
    # It is called in each process, with that process's threads.
    load: Callable[[int], None]
    transcribe: Callable[[list[Path]], list[str]]
    processes: int
    batch_size: int
    library: str

    def __str__(self) -> str:
        return f"{self.name}, {self.library}, {self.processes} processes, batch {self.batch_size}"


def cpu_peers(cache: Path) -> list[Peer]:
    folder = faster_whisper_peer.convert(TINY, cache)
    load_int8 = partial(faster_whisper_peer.load, folder=folder, prompt=PROMPT)
    peers = []
    for processes in sorted({1, min(len(os.sched_getaffinity(0)), 8)}):
        for size in (1, 4, 16):
            peers.append(Peer("transformers", load_peer, transcribe, processes, size, "PyTorch"))
            for library in ("MKL", "oneDNN"):
                load = partial(load_int8, uses_mkl=library == "MKL")
                run = faster_whisper_peer.transcribe
                peers.append(Peer("faster-whisper in int8", load, run, processes, size, library))
    return peers


def peer_on_cpu(peer: Peer, paths: list[Path]) -> tuple[float, list[str]]:
    """Clips a second after a warm-up, and their texts."""
    size = peer.batch_size
    batches = [paths[start : start + size] for start in range(0, len(paths), size)]
    threads = max(1, len(os.sched_getaffinity(0)) // peer.processes)
    with multiprocessing.get_context("spawn").Pool(peer.processes, peer.load, (threads,)) as pool:
        pool.map(peer.transcribe, batches[:1] * peer.processes, chunksize=1)
        start = time.perf_counter()
        texts = pool.map(peer.transcribe, batches, chunksize=1)
        seconds = time.perf_counter() - start
    return len(paths) / seconds, [text for batch in texts for text in batch]


def on_cpu(program: Path, clips: Path, cache: Path) -> None:
    paths = sorted(clips.glob("*.flac"))[:CPU_CLIPS]
    print(f"whisper-tiny, real weights, {len(paths)} FLAC files to text; f32 unless it says int8")
    best: dict[str, tuple[float, Peer]] = {}
    for peer in cpu_peers(cache):
        rate, texts = peer_on_cpu(peer, paths)
        # A peer that loops or stops early does other work than the rest, which its words show.
        print(f"{peer}: {rate:.2f} clips/s, {len(' '.join(texts).split())} words")
        if peer.name not in best or rate > best[peer.name][0]:
            best[peer.name] = rate, peer
    ratios: dict[Peer, list[float]] = {peer: [] for _, peer in best.values()}
    flags = ["--model", TINY, "--device", "cpu", "--modes", "lazy_local", "--trials", 1]
    for _ in range(TRIALS):
        rate = ours(program, clips, *flags, "--n-samples", len(paths))[0]["samples_per_s"]
        print(f"pipeline: {rate:.2f} clips/s")
        for peer, its_ratios in ratios.items():
            theirs, _ = peer_on_cpu(peer, paths)
            its_ratios.append(rate / theirs)
            print(f"{peer}: {theirs:.2f} clips/s")
    for peer, its_ratios in ratios.items():
        print(f"median ratio over {peer.name}: {statistics.median(its_ratios):.2f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--clips", type=Path, help="a folder of 16 kHz FLAC files to use instead")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--compile", action="store_true", help="also compile transformers' model")
    arguments = parser.parse_args()
    if not arguments.clips:
        from make_corpus import make_corpus

        make_corpus(arguments.cache / "corpus-400", 400)
    clips = arguments.clips or arguments.cache / "corpus-400/flac"
    transformers.logging.set_verbosity_error()
    if arguments.device == "cuda" or not arguments.device and torch.cuda.is_available():
        on_gpu(arguments.build / "pipeline", clips, arguments.compile)
    else:
        on_cpu(arguments.build / "pipeline", clips, arguments.cache)


if __name__ == "__main__":
    main()
