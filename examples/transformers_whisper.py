"""Hugging Face transformers' Whisper as a Python stage. A clip over 30 s fails its row.

    pipeline run clips/ --output out --model python:examples/transformers_whisper.py:Whisper \\
        --option checkpoint=openai/whisper-tiny
"""

from itertools import compress
from typing import Any

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

WINDOW_S = 30
TOO_LONG = "the clip is over Whisper's 30 s; cut it up with `pipeline run --segment 30`"


class Whisper:
    takes = "waveform"
    sample_rate = 16_000
    outputs = {"transcript": str}

    def __init__(
        self,
        device: str,
        dtype: str,
        checkpoint: str = "openai/whisper-tiny",
        language: str | None = None,
        forced_length: int | None = None,
    ) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.batch_size = 8 if device == "cpu" else 128
        self.processor = WhisperProcessor.from_pretrained(checkpoint)
        self.model = WhisperForConditionalGeneration.from_pretrained(checkpoint, dtype=dtype)
        self.model.to(device)
        self.settings: dict[str, Any] = {"language": language}
        if forced_length:
            self.settings |= {"min_new_tokens": forced_length, "max_new_tokens": forced_length}

    def __call__(self, rows: list[dict[str, Any]]) -> list[dict[str, str] | Exception]:
        # The feature extractor would drop the end of a longer clip.
        fits = [len(row["audio"]) <= WINDOW_S * self.sample_rate for row in rows]
        clips = [row["audio"] for row in compress(rows, fits)]
        texts = iter(self.transcribe(clips) if clips else [])
        return [{"transcript": next(texts)} if is_fit else ValueError(TOO_LONG) for is_fit in fits]

    def transcribe(self, clips: list[Any]) -> list[str]:
        features = self.processor.feature_extractor(
            clips,
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            device=str(self.model.device),
        ).input_features.to(self.model.device, self.model.dtype)
        with torch.inference_mode():
            tokens = self.model.generate(features, **self.settings)
        texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
        return [text.strip() for text in texts]
