"""Hugging Face transformers' Whisper as a Python stage. It hears the first 30 s of each clip.

    pipeline run clips/ --output out --model python:examples/transformers_whisper.py:Whisper \\
        --option checkpoint=openai/whisper-tiny
"""

from typing import Any

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging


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

    def __call__(self, rows: list[dict[str, Any]]) -> list[dict[str, str]]:
        features = self.processor.feature_extractor(
            [row["audio"] for row in rows],
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            device=str(self.model.device),
        ).input_features.to(self.model.device, self.model.dtype)
        with torch.inference_mode():
            tokens = self.model.generate(features, **self.settings)
        texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
        return [{"transcript": text.strip()} for text in texts]
