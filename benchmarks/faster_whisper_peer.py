"""faster-whisper's engine, CTranslate2, in int8 on a CPU. transcribe.py times it.

faster-whisper itself batches only within one file. So its features go straight to its engine, in
batches of clips, with greedy decoding and no timestamps, scores, retries or voice detection.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

loaded: dict[str, Any] = {}


def convert(checkpoint: str, cache: Path) -> Path:
    """Quantises the weights that the other engines load, once for each release of the engine."""
    import ctranslate2
    from huggingface_hub import hf_hub_download

    folder = cache / f"{checkpoint.replace('/', '--')}-int8-{ctranslate2.__version__}"
    tokenizer = folder / "tokenizer.json"
    if not tokenizer.exists():
        converter = ctranslate2.converters.TransformersConverter(checkpoint)
        converter.convert(str(folder), quantization="int8", force=True)
        tokenizer.write_bytes(Path(hf_hub_download(checkpoint, tokenizer.name)).read_bytes())
    return folder


def load(threads: int, folder: Path, prompt: list[int], uses_mkl: bool) -> None:
    """The engine picks MKL or oneDNN by the CPU's maker, which is not always the faster one."""
    os.environ["CT2_USE_MKL"] = os.environ["CT2_PACKED_GEMM"] = str(int(uses_mkl))
    from faster_whisper import WhisperModel

    loaded["model"] = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=threads)
    loaded["prompt"] = prompt


def transcribe(paths: list[Path]) -> list[str]:
    from faster_whisper.audio import pad_or_trim

    model, clips = loaded["model"], [soundfile.read(it, dtype="float32")[0] for it in paths]
    features = np.stack([pad_or_trim(model.feature_extractor(clip)[:, :-1]) for clip in clips])
    prompts = [loaded["prompt"]] * len(paths)
    results = model.model.generate(model.encode(features), prompts, beam_size=1)
    return [model.hf_tokenizer.decode(result.sequences_ids[0]) for result in results]
