"""Python stages for the tests. A row's text tells them how to misbehave."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np


def note(path, line):
    if path:
        with open(path, "a") as file:
            print(line, file=file)


class Measure:
    outputs = {"peak": float, "samples": int, "ends": list, "is_long": bool, "rate": int}
    sample_rate = 8000

    def __call__(self, rows):
        return [
            {
                "peak": np.abs(row["audio"]).max(),
                "samples": len(row["audio"]),
                "ends": row["audio"][[0, -1]],
                "is_long": np.bool_(len(row["audio"]) > 8000),
                "rate": row["sample_rate"],
            }
            for row in rows
        ]


class Batches:
    """Says what its batch was like."""

    outputs = {"size": int, "longest": int, "process": int, "device": str, "draw": int}

    def __init__(self, device, log="", pause=0.0):
        self.device, self.pause = device, pause
        note(log, os.getpid())

    def __call__(self, rows):
        time.sleep(self.pause)
        longest = max(len(row.get("audio", row["text"])) for row in rows)
        facts = {"size": len(rows), "longest": longest, "process": os.getpid()}
        return [facts | {"device": self.device, "draw": row["seed"]} for row in rows]


class TextBatches(Batches):
    takes = "text"


class Shout:
    takes = "text"
    outputs = {"shouted": str}

    def __init__(self, log="", fits=1000, suffix=""):
        self.log, self.fits, self.suffix = log, fits, suffix
        note(log, f"built {os.getpid()}")

    def __call__(self, rows):
        print("noise on stdout")
        os.write(1, b"\x00\x01 more noise\n")
        assert sys.stdin.read() == ""
        note(self.log, f"batch {len(rows)}")
        if len(rows) > self.fits:
            raise MemoryError
        return [self.shout(row["text"]) for row in rows]

    def shout(self, text):
        if text == "raise":
            raise ValueError("no good")
        if text == "crash" or text == "crash once" and "crashed" not in Path(self.log).read_text():
            note(self.log, "crashed")
            os.kill(os.getpid(), signal.SIGSEGV)
        if text == "huge":
            raise MemoryError
        if text == "hang":
            note(self.log, f"started {subprocess.Popen(['sleep', '1000']).pid}")
            time.sleep(1000)
        return 7 if text == "wrong type" else text.upper() + self.suffix


class Tones:
    """Streams a tenth of a second for each word."""

    takes = "text"
    output_rate = 24_000
    outputs = {"spoken": str}

    def __init__(self, log=""):
        self.log = log

    def __call__(self, rows):
        for index, row in enumerate(rows):
            for word in row["text"].split():
                if word == "raise":
                    raise ValueError("no good")
                while word == "forever":
                    note(self.log, "step")
                    time.sleep(0.01)
                    yield index, {}
                level = len(word) / 32
                yield index, {"audio": np.full(2400, level), "spoken": word[0]}


class Noise:
    """Makes noise from each row's seed, and logs its batches. `drift` makes it depend on them."""

    takes = "text"
    output_rate = 48_000

    def __init__(
        self, log="", seconds=0.1, pause=0.0, fits=1000, drift=False, random_weights=False
    ):
        self.log, self.pause, self.fits, self.drift = log, pause, fits, drift
        self.samples = round(seconds * self.output_rate)

    def __call__(self, rows):
        seeds = ",".join(str(row["seed"]) for row in rows)
        note(self.log, f"{os.getpid()} {threading.get_ident()} {seeds}")
        if len(rows) > self.fits:
            raise MemoryError
        time.sleep(self.pause)
        for row in sorted(rows, key=lambda row: row["text"] == "slow"):
            time.sleep(0.3 * (row["text"] == "slow"))
            noise = np.random.default_rng(int(row["seed"])).uniform(-0.5, 0.5, self.samples)
            audio = np.roll(noise, len(rows) * self.drift)
            yield rows.index(row), {"audio": audio, "is_last": True}


class Dice:
    """Samples with no regard for the row's seed, as many a user's model does."""

    takes = "text"
    outputs = {"roll": int}

    def __call__(self, rows):
        return [{"roll": int(np.random.default_rng().integers(1 << 60))} for _ in rows]


class Whereabouts:
    """Takes `pause` seconds for each batch, and gives the id of its process."""

    outputs = {"process": int}

    def __init__(self, pause=0.0):
        self.pause = pause

    def __call__(self, rows):
        time.sleep(self.pause)
        return [{"process": os.getpid()}] * len(rows)


class Mimic:
    """Plays its voice back, or with none, a hum."""

    takes = "voice"
    sample_rate = output_rate = 48_000
    voice_samples = 24_000
    outputs = {"heard": int, "draw": str}

    def __call__(self, rows):
        return [
            {
                "audio": row["audio"] if len(row["audio"]) else np.full(4800, 0.25),
                "heard": len(row["audio"]),
                "draw": str(row["seed"]),
            }
            for row in rows
        ]


class Speaker:
    """Says `frames` tenths of a second of noise, a step at a time for all its rows."""

    takes = "voice"
    sample_rate = output_rate = 24_000

    def __init__(
        self,
        mode="plain",
        frames=4,
        pause=0.0,
        stall=0.0,
        stalled_batch=3,
        fits=1000,
        log="",
        stream=False,
        timing=False,
        voice_cache=True,
        max_new_tokens=1000,
        random_weights=False,
    ):
        if mode == "broken":
            raise RuntimeError("no such mode")
        self.mode, self.frames, self.fits = mode, min(frames, max_new_tokens), fits
        self.pause, self.stall, self.stream, self.log = pause, stall, stream, log
        self.stalled_batch, self.facts = stalled_batch, {}
        if timing:
            seconds = self.frames / (80 if mode == "fast" else 20)
            self.facts = {"frames": self.frames, "generate_s": seconds, "codec_s": 9.0}
            self.facts |= {"prompt_tokens": 7, "frame_bytes": 1e6, "device_bytes_per_s": 1e8}
        self.outputs = {name: type(value) for name, value in self.facts.items()}
        note(log, f"built {mode} stream={stream} voice_cache={voice_cache}")

    def __call__(self, rows):
        note(self.log, "batch " + ",".join(str(len(row["audio"])) for row in rows))
        if len(rows) > self.fits:
            raise MemoryError
        draws = [np.random.default_rng([row["seed"], self.mode == "wrong"]) for row in rows]
        steps, samples = (self.frames, 2400) if self.stream else (1, 2400 * self.frames)
        yield 0, self.facts
        for step in range(steps):
            time.sleep(self.pause + self.stall * (step == 2 and len(rows) == self.stalled_batch))
            for index, draw in enumerate(draws):
                yield index, {"audio": draw.uniform(-0.5, 0.5, samples)}


class Cast:
    """Plays its voices one after another, and says what it was given."""

    takes = "voice"
    max_voices = 4
    sample_rate = output_rate = 48_000
    voice_samples = 24_000
    outputs = {"lengths": list, "levels": list, "said": str}

    def __call__(self, rows):
        return [
            {
                "audio": np.concatenate([*row["voices"], np.zeros(10)]),
                "lengths": [len(voice) for voice in row["voices"]],
                "levels": [float(voice[len(voice) // 2]) for voice in row["voices"]],
                "said": row["text"],
            }
            for row in rows
        ]


class Narrator:
    """Streams a ramp of as many chunks as its text's first word says. The second is a mishap."""

    takes = "text"
    output_rate = 24_000

    def __init__(self, log=""):
        self.log = log

    @staticmethod
    def chunk(step):
        return (np.arange(3200, dtype=np.float32) + step % 20_000) / 32_768

    def __call__(self, rows):
        orders = [(row["text"] + " -").split() for row in rows]
        try:
            for step in range(max(int(order[0]) for order in orders)):
                for index, (steps, mishap, *_) in enumerate(orders):
                    if step < int(steps):
                        yield index, self.chunk(step) * self.gain(mishap, int(steps) - step)
                if step == 800:
                    note(self.log, "under way")
        finally:
            note(self.log, "closed")

    def gain(self, mishap, steps_left):
        if steps_left != 2:
            return 1
        if mishap in ("crash", "wait") and mishap not in Path(self.log).read_text():
            note(self.log, mishap)
            os.kill(os.getpid(), signal.SIGKILL) if mishap == "crash" else time.sleep(1000)
        return {"nan": np.nan, "loud": 100}.get(mishap, 1)


class Echo:
    takes = "text"
    outputs = {"seen": str}

    def __call__(self, rows):
        return [f"{row['id']} {row['speaker']} {row['samples']}" for row in rows]


class Undeclared:
    def __call__(self, rows):
        return rows


class Broken(Shout):
    def __init__(self):
        raise RuntimeError("no weights")


def scene(count, height, width, seed=0):
    """Gradients that drift, with a bar of pure colours along the top."""
    t, y, x = np.ogrid[:count, :height, :width]
    waves = [np.sin((x + 2 * t + seed) / 17), np.cos((y - t) / 13), np.sin((x + y) / 23 + seed)]
    frames = (127.5 + 120 * np.stack(np.broadcast_arrays(*waves), -1)).astype(np.uint8)
    bars = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0], [255, 255, 255]], np.uint8)
    frames[:, : height // 4] = bars[np.arange(width) * 5 // width]
    return frames


class Painter:
    """Paints `scene` at each row's size. Like Wan, it makes 4n + 1 frames."""

    makes_frames = True
    shape_columns = ["width", "height", "num_frames"]
    outputs = {"batch_rows": int, "shapes": int, "denoise_s": float}
    batch_size = 4

    def __init__(self, width=48, height=32, num_frames=1, pause=0.0, log="", random_weights=False):
        self.size = {"num_frames": num_frames, "height": height, "width": width}
        self.pause, self.log = pause, log

    def __call__(self, rows):
        note(self.log, " ".join(row["id"] for row in rows))
        time.sleep(self.pause)
        if any(row["text"] == "raise" for row in rows):
            raise ValueError("it was told to")
        shapes = len({tuple(str(row.get(name)) for name in self.size) for row in rows})
        facts = {"batch_rows": len(rows), "shapes": shapes, "denoise_s": self.pause}
        return [facts | {"frames": self.paint(row), "fps": row.get("fps")} for row in rows]

    def paint(self, row):
        count, height, width = (int(row.get(name) or it) for name, it in self.size.items())
        shape = ((count - 1) // 4 * 4 + 1, height, width)
        random = np.random.default_rng(0)
        ways = {
            "noise": lambda: random.integers(0, 256, (*shape, 3), np.uint8),
            "static": lambda: random.integers(0, 2, (*shape, 3), np.uint8) * 255,
            "floats": lambda: scene(*shape) / 255,
            "flat": lambda: scene(*shape)[0],
            "planar": lambda: scene(*shape).transpose(0, 3, 1, 2),
            "signed": lambda: scene(*shape) / 127.5 - 1,
            "nan": lambda: scene(*shape) * np.nan,
            "none": lambda: None,
            "until mended": lambda: (
                scene(*shape) if "mended" in Path(self.log).read_text() else None
            ),
        }
        return ways.get(row["text"], lambda: scene(*shape, int(row["seed"]) % 100))()


class Dots:
    """It takes no time, so all that is measured is the engine's."""

    makes_frames = True
    dot = np.zeros((32, 32, 3), np.uint8)

    def __call__(self, rows):
        return [self.dot] * len(rows)


class Overhead:
    """A batch takes `pause` whatever its size, and `row_mb` of memory for each row."""

    takes = "text"
    outputs = {"size": int}
    batch_size = 4

    def __init__(self, pause=0.0, row_mb=0):
        self.pause, self.row_mb = pause, row_mb

    def __call__(self, rows):
        held = b"x" * (len(rows) * self.row_mb << 20)
        time.sleep(self.pause)
        del held
        return [len(rows)] * len(rows)
