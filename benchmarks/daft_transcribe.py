"""examples/transcribe_parquet.py in Daft: INPUT OUTPUT BATCH THREADS PROCESSES.

With no processes, Daft's own threads share one model.
"""

import io
import sys

import daft
import soundfile

MODEL = "openai/whisper-tiny"
# Start of transcript, English, transcribe, no timestamps.
PROMPT = [50258, 50259, 50359, 50363]
BATCH, THREADS, PROCESSES = map(int, sys.argv[3:])


@daft.cls(max_concurrency=PROCESSES or None, use_process=PROCESSES > 0)
class Whisper:
    def __init__(self) -> None:
        # Only the processes that run the model pay for these imports.
        import torch
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        torch.set_num_threads(THREADS)
        self.processor = WhisperProcessor.from_pretrained(MODEL)
        self.model = WhisperForConditionalGeneration.from_pretrained(MODEL)

    def load(self) -> None:
        """Calling it builds the instance, which threads would otherwise race to do."""

    @daft.method.batch(return_dtype=daft.DataType.string(), batch_size=BATCH)
    def transcribe(self, files: daft.Series) -> list[str]:
        import torch
        from transformers import GenerationMixin

        clips = [soundfile.read(io.BytesIO(file), dtype="float32")[0] for file in files.to_pylist()]
        features = self.processor(clips, sampling_rate=16_000, return_tensors="pt").input_features
        prompt = torch.tensor([PROMPT] * len(clips))
        # The plain loop is faster than the long-form one that Whisper puts around it.
        with torch.inference_mode():
            tokens = GenerationMixin.generate(self.model, features, decoder_input_ids=prompt)
        return [text.strip() for text in self.processor.batch_decode(tokens, True)]


whisper = Whisper()
if not PROCESSES:
    whisper.load()
clips = daft.read_parquet(sys.argv[1])
transcript = whisper.transcribe(clips["audio"]["bytes"]).alias("transcript")
clips.select("id", transcript).write_parquet(sys.argv[2])
