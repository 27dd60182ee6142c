"""Piper text-to-speech as a Python stage, on the CPU. A row's speech depends only on its seed.

    pipeline run prompts.txt --output out \\
        --model python:examples/speech_dataset/piper_stage.py:Piper --option voice=en_US-john-medium
"""

import hashlib
import json
import os
import re
import threading
from pathlib import Path
from typing import Any

# ONNX Runtime reports its use to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from piper import PiperConfig, PiperVoice

VOICES = "rhasspy/piper-voices"
# Enough for 15 s of a sentence. It is prime, so that a longer one repeats it out of step.
NOISE_VALUES = 262_139
# Some 80 s of speech. Piper's memory grows with the square of a sentence's length.
MAX_PHONEMES = 1500


class Piper:
    takes = "text"
    # Piper speaks one sentence at a time, so a batch would only keep its first rows waiting.
    batch_size = 1

    def __init__(self, threads: int, voice: str = "en_US-ljspeech-medium") -> None:
        model, config = (path.read_bytes() for path in voice_files(voice))
        self.session = SeededSession(model, threads)
        self.voice = PiperVoice(self.session, PiperConfig.from_dict(json.loads(config)))
        self.output_rate = self.voice.config.sample_rate
        self.weights_digest = hashlib.sha256(model + config).hexdigest()[:32]

    def __call__(self, rows: list[dict[str, Any]]) -> list[NDArray[np.float32]]:
        return [self.speak(row["text"], row["seed"]) for row in rows]

    def speak(self, text: str, seed: object) -> NDArray[np.float32]:
        # Piper would take what is between double brackets for phonemes.
        text = re.sub(r"\[(?=\[)", "[ ", text)
        sentences = self.voice.phonemize(text)
        if not any(phoneme.isalpha() for sentence in sentences for phoneme in sentence):
            raise ValueError(f"there is nothing to say in {text!r:.60}")
        if (longest := max(map(len, sentences))) > MAX_PHONEMES:
            raise ValueError(f"a sentence has {longest} phonemes, and the limit is {MAX_PHONEMES}")
        self.session.seed(seed)
        audio = np.concatenate([it.audio_float_array for it in self.voice.synthesize(text)])
        # Piper brings each sentence to full scale, and resampling overshoots that.
        return np.asarray(0.9 * audio, np.float32)


def voice_files(voice: str) -> list[Path]:
    """The model and its config, for a file or a name on the Hugging Face Hub."""
    if voice.endswith(".onnx"):
        return [Path(voice), Path(f"{voice}.json")]
    parts = re.fullmatch(r"(([a-z]+)_[A-Z]+)-([^/]+)-(\w+)", voice)
    if not parts:
        raise ValueError(f"voice {voice!r} is not an .onnx file or a name like en_US-john-medium")
    locale, language, speaker, quality = parts.groups()
    model = f"{language}/{locale}/{speaker}/{quality}/{voice}.onnx"
    try:
        return [hub_file(model), hub_file(f"{model}.json")]
    except EntryNotFoundError as error:
        raise ValueError(f"can't get the voice {voice} from {VOICES}: {error}") from None


def hub_file(name: str) -> Path:
    """A cached file is used without asking for a newer one, which a job could not resume with."""
    cached = try_to_load_from_cache(VOICES, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(VOICES, name))


class SeededSession:
    """A voice's network with its noise as an input, since ONNX Runtime seeds only a session."""

    def __init__(self, model: bytes, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle threads would spin on the cores that the next model needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        network = onnx.load_from_string(model)
        self.noise_inputs = expose_noise(network.graph)
        self.session = onnxruntime.InferenceSession(
            network.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self.stream = threading.local()

    def seed(self, seed: object) -> None:
        """A `seed` column may hold anything, and 7.0 is 7."""
        text = str(seed).removesuffix(".0")
        if not re.fullmatch(r"-?\d+", text):
            raise ValueError(f"its seed should be a whole number, not {seed!r:.60}")
        self.stream.random = np.random.default_rng(int(text) % 2**64)

    def run(self, outputs: list[str] | None, inputs: dict[str, Any]) -> Any:
        draw = self.stream.random.standard_normal
        noise = {name: draw(NOISE_VALUES, np.float32) for name in self.noise_inputs}
        return self.session.run(outputs, inputs | noise)


def expose_noise(graph: Any) -> list[str]:
    """Makes each random node read from a new input instead, and returns those inputs' names."""
    make = onnx.helper.make_node
    names: list[str] = []
    nodes = []
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        like, name = node.input[0], f"noise_{len(names)}"
        names.append(name)
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None]))
        # Its shape is known only once the network has chosen the phonemes' durations.
        nodes += [
            make("Constant", [], [f"{name}/0"], value_int=0),
            make("Constant", [], [f"{name}/1"], value_int=1),
            make("Size", [name], [f"{name}/given"]),
            make("Size", [like], [f"{name}/wanted"]),
            make("Range", [f"{name}/0", f"{name}/wanted", f"{name}/1"], [f"{name}/places"]),
            make("Mod", [f"{name}/places", f"{name}/given"], [f"{name}/wrapped"]),
            make("Gather", [name, f"{name}/wrapped"], [f"{name}/values"]),
            make("Shape", [like], [f"{name}/shape"]),
            make("Reshape", [f"{name}/values", f"{name}/shape"], node.output),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return names
