"""One small corpus, written in every layout by the tools that users write it with."""

import gzip
import io
import json
import tarfile
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import soundfile

from support import features, pipeline, rows, run

RATE = 16000
WAVEFORM = ("--features", "waveform", "--sample-rate", "native")
TEXTS = ['"Wait," she said', "NA", "naïve café; 1,5", '"All in quotes"', "two  spaces", "007"]


@dataclass
class Clip:
    id: str
    text: str
    samples: np.ndarray

    def encoded(self, kind="flac"):
        file = io.BytesIO()
        soundfile.write(file, self.samples, RATE, format=kind)
        return file.getvalue()

    def save(self, folder, kind="flac"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.id}.{kind}").write_bytes(self.encoded(kind))
        return folder / f"{self.id}.{kind}"


def noise(frames, seed, channels=()):
    return np.random.default_rng(seed).integers(-9000, 9000, (frames, *channels)).astype(np.int16)


CLIPS = [Clip(f"19-7-{n:04}", text, noise(4000 + 301 * n, n)) for n, text in enumerate(TEXTS)]


def samples_of(row):
    assert row["error"] is None, row["error"]
    return (features(row)[:, 0] * 32768).round().astype(np.int16)


def decode(source, out, *flags, **options):
    run(source, out, *WAVEFORM, *flags, **options)
    return rows(out)


def check(found, has_ids=True, has_texts=True):
    for row, clip in zip(found, CLIPS, strict=True):
        assert np.array_equal(samples_of(row), clip.samples)
        assert row["id"] == clip.id if has_ids else clip.id in row["id"]
        assert (row["text"], row["warning"]) == (clip.text if has_texts else None, None)


def zipped(path):
    packed = path.with_name(path.name + ".gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    return packed


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def frame(root):
    paths = [str(clip.save(root / "audio").relative_to(root)) for clip in CLIPS]
    return pd.DataFrame({"id": [it.id for it in CLIPS], "path": paths, "text": TEXTS})


def embedded(kind="flac"):
    audio = [{"bytes": it.encoded(kind), "path": f"{it.id}.{kind}"} for it in CLIPS]
    columns = {"id": [it.id for it in CLIPS], "file": ["/gone/a.flac"] * len(CLIPS)}
    return pa.table(columns | {"audio": audio, "text": TEXTS})


def hugging_face():
    import datasets

    table = embedded()
    kinds = datasets.Features.from_arrow_schema(table.schema) | {"audio": datasets.Audio()}
    return datasets.Dataset(table, info=datasets.DatasetInfo(features=datasets.Features(kinds)))


def lhotse_halves(root):
    import lhotse

    recordings = [lhotse.Recording.from_file(clip.save(root / "audio")) for clip in CLIPS]
    supervisions = [
        lhotse.SupervisionSegment(it.id, it.id, 0, it.duration, text=text, speaker="19")
        for it, text in zip(recordings, TEXTS, strict=True)
    ]
    return lhotse.RecordingSet(recordings), lhotse.SupervisionSet(supervisions)


LAYOUTS = {}


def layout(write):
    """Each writes the clips under a folder, and returns the input."""
    LAYOUTS[write.__name__] = write
    return write


@layout
def gzipped_csv(root):
    frame(root).to_csv(root / "a.csv.gz")
    return root / "a.csv.gz"


@layout
def gzipped_utf16_tsv(root):
    frame(root).to_csv(root / "a.tsv.gz", sep="\t", encoding="utf-16", lineterminator="\r\n")
    return root / "a.tsv.gz"


@layout
def gzipped_json(root):
    frame(root).to_json(root / "a.json.gz", orient="records", indent=2)
    return root / "a.json.gz"


@layout
def pattern_of_jsonl(root):
    table = frame(root)
    table[:2].to_json(root / "part-0.jsonl", orient="records", lines=True)
    table[2:][["text", "path", "id"]].to_json(root / "part-1.jsonl", orient="records", lines=True)
    return root / "part-*.jsonl"


@layout
def parquet(root):
    frame(root).astype({"text": "category"}).to_parquet(root / "a.parquet", row_group_size=4)
    return root / "a.parquet"


@layout
def feather(root):
    frame(root).astype({"text": "category"}).to_feather(root / "a.feather", chunksize=4)
    return root / "a.feather"


@layout
def polars_arrow(root):
    import polars

    polars.from_arrow(embedded()).write_ipc(root / "a.arrow")
    return root / "a.arrow"


@layout
def compressed_arrow_with_audio(root):
    pyarrow.feather.write_feather(embedded(), root / "a.arrow", compression="zstd", chunksize=4)
    return root / "a.arrow"


@layout
def gzipped_arrow_stream(root):
    with pa.ipc.new_stream(root / "a.arrows", embedded().schema) as writer:
        writer.write_table(embedded(), max_chunksize=4)
    return zipped(root / "a.arrows")


@layout
def gzipped_parquet_in_small_pages(root):
    options = {"data_page_size": 1, "write_batch_size": 1, "write_statistics": False}
    pq.write_table(embedded("wav"), root / "a.parquet", use_dictionary=False, **options)
    return zipped(root / "a.parquet")


@layout
def hugging_face_shards(root):
    for index in range(2):
        shard = hugging_face().shard(2, index, contiguous=True)
        shard.to_parquet(root / f"data/train-0000{index}-of-00002.parquet", batch_size=2)
    write_lines(root / "README.md", ["# A dataset"])
    return root


@layout
def hugging_face_on_disk(root):
    hugging_face().save_to_disk(root / "saved", num_shards=2)
    return root / "saved"


@layout
def audiofolder(root):
    for split, part in {"a": slice(0, 4), "b": slice(4, None)}.items():
        table = frame(root / split)[part].rename(columns={"path": "file_name"})
        table.to_csv(root / split / "metadata.csv", index=False)
    return root


@layout
def common_voice(root):
    lines = [f"c\t{it.save(root / 'clips').name}\t{it.text}\t{it.id}" for it in CLIPS]
    write_lines(root / "validated.tsv", ["client_id\tpath\tsentence\tid", *lines])
    return root


@layout
def common_voice_saved_by_pandas(root):
    table = pd.read_csv(common_voice(root) / "validated.tsv", sep="\t", quoting=3, na_filter=False)
    table.to_csv(root / "train.tsv", sep="\t")
    return root / "train.tsv"


@layout
def ljspeech(root):
    lines = [f"{it.save(root / 'wavs', 'wav').stem}|raw|{it.text}\r" for it in CLIPS]
    write_lines(root / "metadata.csv", ["\ufeff" + lines[0], "", *lines[1:]])
    return root


@layout
def ljspeech_saved_by_pandas_under_a_title(root):
    path = ljspeech(root) / "metadata.csv"
    table = pd.read_csv(path, sep="|", header=None, quoting=3, na_filter=False)
    return write_lines(
        path, ["Title", table.assign(x="").to_csv(sep="|", header=False, index=False)]
    )


@layout
def librispeech(root):
    lines = [f"{it.save(root / 'dev/19/7').stem} {it.text}" for it in CLIPS]
    write_lines(root / "dev/19/7/19-7.trans.txt", lines)
    return root


@layout
def kaldi(root):
    commands = [f"{it.id} flac -c -d -s audio/{it.save(root / 'audio').name} |" for it in CLIPS]
    write_lines(root / "wav.scp", commands)
    write_lines(root / "text", [f"{it.id} {it.text}\r" for it in reversed(CLIPS)])
    return root


@layout
def lhotse_cuts(root):
    import lhotse

    cuts = lhotse.CutSet.from_manifests(*lhotse_halves(root)).trim_to_supervisions()
    cuts.to_file(root / "cuts.jsonl.gz")
    return root / "cuts.jsonl.gz"


@layout
def lhotse_recordings(root):
    recordings, supervisions = lhotse_halves(root)
    recordings.to_file(root / "a_recordings_dev.json")
    supervisions.to_file(root / "a_supervisions_dev.json.gz")
    return root / "a_recordings_dev.json"


@layout
def webdataset(root, ending="tar"):
    from webdataset import ShardWriter

    with ShardWriter(f"{root}/shard-%03d.{ending}", maxcount=2, verbose=0) as writer:
        for clip in CLIPS:
            # This span is where the clip was cut from.
            about = {"text": clip.text, "offset": 0.1, "duration": 0.1, "path": "gone.wav"}
            writer.write({"__key__": clip.id, "flac": clip.encoded(), "json": about})
    return root / f"shard-{{000..002}}.{ending}"


@layout
def folder_of_gzipped_tars(root):
    return webdataset(root, "tar.gz").parent


@layout
def unsorted_tar(root):
    audio = [(f"./{it.id}.wav", it.encoded("wav")) for it in CLIPS]
    texts = [(f"./{it.id}.txt", f"{it.text}\r\n".encode("utf-8-sig")) for it in reversed(CLIPS)]
    return write_tar(root / "no_extension", audio + texts, format=tarfile.GNU_FORMAT)


def inspect(*arguments, **options):
    return json.loads(pipeline("inspect", *arguments, "--json", **options)[0])
