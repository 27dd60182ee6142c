"""The benchmark's job in each peer, in the fastest form that we found for it.

The job: shuffle, decode, average the channels, resample to 16 kHz, compute lhotse's 80-band fbank,
and hand over padded batches of 32 with lengths and texts. Nothing decoded is kept between epochs.
Each peer is imported only when it runs, so that none pays for another.
"""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

BATCH_SIZE, RATE, BANDS = 32, 16000, 80
CORES = len(os.sched_getaffinity(0))
SFC_SET_ORIGINAL_SAMPLERATE = 0x1500

Row = tuple[str, str]  # A path and a text.
Frames = NDArray[np.float32]
Batch = tuple[Any, NDArray[np.int64], list[str]]  # Padded features, lengths and texts.
Epochs = Callable[[], Iterable[Batch]]  # Each call starts one shuffled epoch.

_extractor: Any = None


def mean_of(channels: Any) -> Any:
    """Of one channel or two. numpy's `mean` is several times slower across interleaved ones."""
    if len(channels) == 1:
        return channels[0]
    left, right = channels
    return (left + right) * 0.5


def read_opus(file: soundfile.SoundFile) -> Frames:
    """libopus can decode at 16 kHz, which is a quarter faster than resampling afterwards.

    soundfile has no name for that, so libsndfile is called directly.
    """
    library, ffi, handle = soundfile._snd, soundfile._ffi, file._file
    library.sf_command(handle, SFC_SET_ORIGINAL_SAMPLERATE, ffi.new("int*", RATE), 4)
    channels = np.zeros((round(file.frames * RATE / file.samplerate), file.channels), np.float32)
    library.sf_readf_float(handle, ffi.from_buffer("float[]", channels), len(channels))
    return channels


def featurize(path: str) -> Frames:
    global _extractor
    if _extractor is None:
        import lhotse

        _extractor = lhotse.Fbank()
    with soundfile.SoundFile(path) as file:
        if file.subtype == "OPUS":
            channels, rate = read_opus(file), RATE
        else:
            channels, rate = file.read(dtype="float32", always_2d=True), file.samplerate
    samples = mean_of(channels.T)
    if rate != RATE:
        samples = soxr.resample(samples, rate, RATE)
    frames: Frames = _extractor.extract(samples, RATE)
    return frames


def collate(items: Iterable[tuple[Frames, str]]) -> Batch:
    clips, texts = zip(*items, strict=True)
    lengths = np.array([len(clip) for clip in clips])
    padded = np.zeros((len(clips), lengths.max(), BANDS), np.float32)
    for row, clip in zip(padded, clips, strict=True):
        row[: len(clip)] = clip
    return padded, lengths, list(texts)


def collate_tensors(items: Iterable[tuple[Frames, str]]) -> Batch:
    """Tensors cross processes in shared memory, where arrays would be pickled."""
    import torch

    padded, lengths, texts = collate(items)
    return torch.from_numpy(padded), lengths, texts


def collate_arrow(table: Any) -> Batch:
    clips = [clip.values.to_numpy().reshape(-1, BANDS) for clip in table["features"]]
    return collate(zip(clips, table["text"].to_pylist(), strict=True))


def featurize_to_arrow(paths: Any) -> Any:
    import pyarrow

    clips = [featurize(path).ravel() for path in paths.to_pylist()]
    offsets = np.cumsum([0, *map(len, clips)])
    return pyarrow.LargeListArray.from_arrays(offsets, np.concatenate(clips))


def data_loader(dataset: Any, workers: int = CORES, **options: Any) -> Any:
    import lhotse  # noqa: F401  Before the fork, so that the workers don't each import it.
    import torch

    if workers:
        options.update(multiprocessing_context="fork", persistent_workers=True)
    return torch.utils.data.DataLoader(dataset, num_workers=workers, **options)


def with_torch(rows: list[Row], workers: int = CORES) -> Epochs:
    class Clips:
        def __len__(self) -> int:
            return len(rows)

        def __getitem__(self, index: int) -> tuple[Frames, str]:
            path, text = rows[index]
            return featurize(path), text

    loader = data_loader(
        Clips(), workers, batch_size=BATCH_SIZE, shuffle=True, collate_fn=collate_tensors
    )
    return lambda: iter(loader)


def with_hugging_face(rows: list[Row]) -> Epochs:
    import datasets

    # soundfile in a transform is faster than the built-in Audio feature.
    def transform(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        return {"features": [featurize(path) for path in batch["path"]], "text": batch["text"]}

    def join(items: list[dict[str, Any]]) -> Batch:
        return collate_tensors((item["features"], item["text"]) for item in items)

    dataset = datasets.Dataset.from_list([{"path": path, "text": text} for path, text in rows])
    loader = data_loader(
        dataset.with_transform(transform), batch_size=BATCH_SIZE, shuffle=True, collate_fn=join
    )
    return lambda: iter(loader)


def with_lhotse(rows: list[Row]) -> Epochs:
    import lhotse
    from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, SimpleCutSampler

    lhotse.set_current_audio_backend("LibsndfileBackend")
    cuts = []
    for index, (path, text) in enumerate(rows):
        name = str(index)
        cut = lhotse.Recording.from_file(path, recording_id=name).to_cut()
        cut.supervisions = [
            lhotse.SupervisionSegment(name, name, 0, cut.duration, cut.channel, text=text)
        ]
        cuts.append(cut if cut.sampling_rate == RATE else cut.resample(RATE))

    # Its own downmix, `to_mono`, would decode every clip once and keep it.
    def downmix(audio: Any) -> Any:
        return audio if audio.ndim == 1 else mean_of(audio)

    strategy = OnTheFlyFeatures(lhotse.Fbank(), [downmix], use_batch_extract=False)
    sampler = SimpleCutSampler(lhotse.CutSet.from_cuts(cuts), max_cuts=BATCH_SIZE, shuffle=True)
    dataset = K2SpeechRecognitionDataset(input_strategy=strategy)
    loader = data_loader(dataset, sampler=sampler, batch_size=None)

    def epoch() -> Iterator[Batch]:
        sampler.set_epoch(sampler.epoch + 1)
        for batch in loader:
            labels = batch["supervisions"]
            yield batch["inputs"], labels["num_frames"].numpy(), labels["text"]

    return epoch


def start_ray(scratch: Path) -> None:
    # Even with usage statistics and the dashboard off, Ray asks three cloud metadata addresses
    # where it runs, unless ~/ray_bootstrap_config.yaml exists. So it gets a home that holds one.
    os.environ["HOME"] = str(scratch)
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # Its workers import this module.
    import ray

    ray.init(
        address="local",
        num_cpus=CORES,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=2 << 30,
        _temp_dir=str(scratch),
        logging_level="ERROR",
        log_to_driver=False,
    )
    ray.data.DataContext.get_current().enable_progress_bars = False


def with_ray(rows: list[Row]) -> Epochs:
    import pyarrow
    import ray

    # Otherwise the first use of Ray Data would start Ray with its defaults.
    if not ray.is_initialized():
        raise RuntimeError("call start_ray first")

    def decode(table: Any) -> Any:
        return pyarrow.table({"features": featurize_to_arrow(table["path"]), "text": table["text"]})

    def epoch() -> Iterator[Batch]:
        # Shuffling the list is cheaper than random_shuffle.
        order = [{"path": path, "text": text} for path, text in random.sample(rows, len(rows))]
        blocks = [pyarrow.Table.from_pylist(order[i : i + 64]) for i in range(0, len(order), 64)]
        options = {"batch_size": BATCH_SIZE, "batch_format": "pyarrow"}
        dataset = ray.data.from_arrow(blocks).map_batches(decode, **options)
        return map(collate_arrow, dataset.iter_batches(**options))

    return epoch


def with_daft(rows: list[Row]) -> Epochs:
    import daft

    floats = daft.DataType.list(daft.DataType.float32())
    as_udf = daft.func.batch(return_dtype=floats, batch_size=BATCH_SIZE, use_process=False)
    decode = as_udf(featurize_to_arrow)

    def epoch() -> Iterator[Batch]:
        frame = daft.from_pylist([{"path": path, "text": text} for path, text in rows])
        frame = frame.shuffle().into_batches(BATCH_SIZE)
        frame = frame.select(decode(frame["path"]).alias("features"), "text")
        return map(collate_arrow, frame.to_arrow_iter())

    featurize(rows[0][0])  # Imports lhotse before the threads race to.
    return epoch


def with_spdl(rows: list[Row]) -> Epochs:
    from spdl.pipeline import PipelineBuilder

    def decode(batch: list[Row]) -> Batch:
        return collate((featurize(path), text) for path, text in batch)

    def epoch() -> Iterator[Batch]:
        builder = PipelineBuilder().add_source(random.sample(rows, len(rows))).aggregate(BATCH_SIZE)
        pipeline = builder.pipe(decode, concurrency=CORES).add_sink(4).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from pipeline

    featurize(rows[0][0])
    return epoch


LOADERS: dict[str, Callable[[list[Row]], Epochs]] = {
    "torch": with_torch,
    "torch0": lambda rows: with_torch(rows, workers=0),
    "hf": with_hugging_face,
    "lhotse": with_lhotse,
    "ray": with_ray,
    "daft": with_daft,
    "spdl": with_spdl,
}
