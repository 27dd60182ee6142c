"""Hugging Face diffusers' Wan as a Python stage, loaded as its own examples load it.

pipeline run prompts.txt --output out --model python:examples/diffusers_wan.py:Wan --dtype bf16
"""

import time
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import transformers

Row = dict[str, Any]
# Rows that agree in these share one call.
SETTINGS: dict[str, Any] = {
    "width": int,
    "height": int,
    "num_frames": int,
    "num_inference_steps": int,
    "guidance_scale": float,
}


def drawn_ids(prompts: list[str], max_length: int, **_: Any) -> SimpleNamespace:
    """For random weights, which come with no tokenizer: an id for every four characters."""
    lengths = torch.tensor([[len(prompt) // 4 + 1] for prompt in prompts])
    mask = (torch.arange(max_length) < lengths).long()
    return SimpleNamespace(input_ids=torch.randint(256_384, mask.shape) * mask, attention_mask=mask)


def random_pipeline(device: str, dtype: Any) -> Any:
    """With the sizes of Wan2.1-T2V-1.3B."""
    text = transformers.UMT5Config(
        vocab_size=256_384, d_model=4096, d_kv=64, d_ff=10_240, num_layers=24, num_heads=64
    )
    with torch.device(device):
        vae = diffusers.AutoencoderKLWan()
        transformer = diffusers.WanTransformer3DModel(
            num_attention_heads=12, ffn_dim=8960, num_layers=30
        )
        text_encoder = transformers.UMT5EncoderModel._from_config(text, dtype=dtype)
    for name, weight in transformer.named_parameters():
        if not any(part in name.split(".") for part in transformer._keep_in_fp32_modules):
            weight.data = weight.data.to(dtype)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=text_encoder.eval(),
        vae=vae.eval(),
        scheduler=scheduler,
        transformer=transformer.eval(),
    )
    vars(pipeline)["tokenizer"] = drawn_ids
    return pipeline


class Wan:
    makes_frames = True
    shape_columns = list(SETTINGS)
    outputs = {"text_s": float, "denoise_s": float, "decode_s": float, "batch_rows": int}
    batch_size = 1

    def __init__(
        self,
        device: str,
        dtype: str,
        random_weights: bool,
        checkpoint: str = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        width: int = 832,
        height: int = 480,
        num_frames: int = 81,
        steps: int = 50,
        guidance_scale: float = 5.0,
        negative_prompt: str = "",
        fps: float = 16,
        compiles: bool = False,
    ) -> None:
        if random_weights:
            self.pipeline = random_pipeline(device, getattr(torch, dtype))
        else:
            dtypes = {"default": getattr(torch, dtype), "vae": torch.float32}
            self.pipeline = diffusers.WanPipeline.from_pretrained(checkpoint, dtype=dtypes)
        self.pipeline.to(device).set_progress_bar_config(disable=True)
        if compiles:
            self.pipeline.transformer.compile_repeated_blocks(dynamic=False)
        self.usual: tuple[Any, ...] = (width, height, num_frames, steps, guidance_scale)
        self.device, self.negative_prompt, self.fps = device, negative_prompt, fps

    def __call__(self, rows: list[Row]) -> list[Row]:
        def settings(row: Row) -> Row:
            own: Row = {"num_inference_steps": row.get("steps")} | row
            return {
                name: kind(float(usual if own.get(name) in (None, "") else own[name]))
                for (name, kind), usual in zip(SETTINGS.items(), self.usual, strict=True)
            }

        groups = groupby(rows, settings)
        with torch.inference_mode():
            return [made for alike, group in groups for made in self.generate(list(group), alike)]

    def now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def generate(self, rows: list[Row], settings: Row) -> list[Row]:
        stamps = [self.now()]

        def after_step(_pipeline: Any, step: int, _time: Any, tensors: Row) -> Row:
            if step + 1 == settings["num_inference_steps"]:
                stamps.append(self.now())
            return tensors

        prompts, negatives = self.pipeline.encode_prompt(
            [row["text"] for row in rows],
            [row.get("negative_prompt") or self.negative_prompt for row in rows],
            do_classifier_free_guidance=settings["guidance_scale"] > 1,
            max_sequence_length=512,
        )
        stamps.append(self.now())
        videos = self.pipeline(
            prompt_embeds=prompts,
            negative_prompt_embeds=negatives,
            generator=[torch.Generator().manual_seed(int(row["seed"])) for row in rows],
            callback_on_step_end=after_step,
            output_type="pt",
            **settings,
        ).frames
        videos = (videos * 255).round().to(torch.uint8).permute(0, 1, 3, 4, 2).contiguous().cpu()
        stamps.append(self.now())
        seconds = [end - start for start, end in zip(stamps, stamps[1:], strict=False)]
        facts = dict(zip(self.outputs, [*seconds, len(rows)], strict=True))
        return [
            facts | {"frames": video, "fps": row.get("fps") or self.fps}
            for row, video in zip(rows, videos, strict=True)
        ]
