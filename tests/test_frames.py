"""Jobs whose model makes pictures and videos. PyAV, which is FFmpeg, reads the files."""

import io
import json
import tarfile
from fractions import Fraction

import av
import datasets
import numpy as np
import pytest

from kills import contents
from stages import scene
from support import (
    finish,
    pipeline,
    refusal,
    rows,
    run,
    sql,
    stage,
    start,
    wait_for_shards,
    write_csv,
)
from test_s3 import bucket, port  # noqa: F401

PAINTER = stage("Painter")


def prompts(folder, *cells):
    names = ["text", "width", "height", "num_frames", "fps"]
    records = [dict(zip(names, [*it, *[""] * 4], strict=False)) | {"seed": 0} for it in cells]
    return write_csv(folder / "prompts.csv", records)


def decode(file):
    with av.open(io.BytesIO(file)) as container:
        frames = container.decode(video=0)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def psnr(one, other):
    return 10 * np.log10(255**2 / np.mean((one.astype(float) - other) ** 2))


def test_a_picture_is_exact_and_a_video_has_its_frames_rate_and_colours(tmp_path, out):
    sizes = [("a", 33, 7, 1), ("b", 320, 240, 24, 24), ("c", 16, 16, 5, 30000 / 1001)]
    _, err = pipeline("run", prompts(tmp_path, *sizes, ("d", 33, 7, 5)), "-o", out, *PAINTER)
    assert "H264" not in err
    picture, video, tiny, odd = table = rows(out)
    files = [(out / row["output_path"]).read_bytes() for row in table]
    assert [row["output_path"][-4:] for row in table] == [".png", ".mp4", ".mp4", ".mp4"]
    assert np.array_equal(decode(files[0]), scene(1, 7, 33)) and picture["output_fps"] is None

    made = [video[f"output_{name}"] for name in ("width", "height", "frames", "fps")]
    assert (made, video["num_frames"], video["width"]) == ([320, 240, 21, 24], 24, 320)
    assert files[1].index(b"moov") < files[1].index(b"mdat")
    with av.open(out / video["output_path"]) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        frames = list(container.decode(video=0))
        assert [frame.pts * frame.time_base for frame in frames] == [
            Fraction(index, 24) for index in range(21)
        ]
        # BT.709, in limited range.
        assert (frames[0].colorspace, frames[0].color_range) == (1, 1)
        container.seek(700_000)
        assert 0 < next(container.decode(video=0)).time <= 0.7
    played, painted = decode(files[1]), scene(21, 240, 320)
    assert min(map(psnr, played, painted)) > 35
    assert np.abs(played[:, 30, 32::64].astype(int) - painted[:, 30, 32::64]).max() <= 4

    with av.open(out / tiny["output_path"]) as container:
        assert container.streams.video[0].average_rate == Fraction(30000, 1001)
    assert decode(files[2]).shape == (5, 16, 16, 3) and tiny["warning"] is None
    assert decode(files[3]).shape == (5, 16, 34, 3) and "33x7 to 34x16" in odd["warning"]


def test_frames_that_are_wrong_fail_only_their_row(tmp_path, out):
    causes = {
        "floats": None,
        "flat": None,
        "static": None,
        "planar": "[frames, height, width, 3]",
        "signed": "from 0 to 1",
        "nan": "from 0 to 1",
        "none": "it made no frames",
        "raise": "it was told to",
    }
    cells = [(text, 48, 32, 5) for text in causes] + [("a", 3842, 16, 5), ("a", 16, 16, 5, 5000)]
    run(prompts(tmp_path, *cells), out, *PAINTER)
    table = rows(out)
    for row, cause in zip(table, [*causes.values(), "3840x2160", "fps"], strict=True):
        assert cause in row["error"] if cause else row["error"] is None
        assert (row["output_path"] is None) == (row["output_frames"] is None) == bool(cause)
    floats, flat, static = (decode((out / row["output_path"]).read_bytes()) for row in table[:3])
    assert psnr(floats[:, 10:], scene(5, 32, 48)[:, 10:]) > 30
    assert np.array_equal(flat, scene(1, 32, 48)) and len(static) == 5


def test_rows_of_one_shape_share_a_batch(tmp_path, out):
    source = tmp_path / "prompts.jsonl"
    records = [{"text": "a", "Width": [16, 32, 48][row % 3]} for row in range(24)]
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    log = tmp_path / "log"
    run(source, out, *stage("Painter", log=log), "--shard-rows", 24, "--max-wait", 1000)
    widths = {row["id"]: row["Width"] for row in rows(out)}
    batches = [[widths[name] for name in line.split()] for line in log.read_text().splitlines()]
    assert sorted(batches) == [[width] * 4 for width in (16, 16, 32, 32, 48, 48)]


@pytest.fixture
def mixed(tmp_path):
    return prompts(tmp_path, *[("a", 32, 32, 1 + row % 3 * 4) for row in range(30)])


def media(folder):
    return {name: it for name, it in contents(folder).items() if name.startswith("_media")}


def test_a_job_that_is_killed_or_on_workers_writes_the_same_files(mixed, tmp_path, out):
    flags = [*stage("Painter", pause=0.05), "--shard-rows", 3, "--batch-size", 1]
    job = start("run", mixed, "--output", out, *flags)
    wait_for_shards(out)
    job.kill()
    finish(job, succeeds=False)
    assert 0 < run(mixed, out, *flags)["run"]["rows"] < 30
    run(mixed, tmp_path / "apart", *flags, "--workers", 2)
    assert contents(out) == contents(tmp_path / "apart") and len(media(out)) == 30

    (out / rows(out)[4]["output_path"]).unlink()
    assert run(mixed, out, *flags)["run"]["rows"] == 3
    summary = run(mixed, out, *PAINTER, "--overwrite", "--where", "output_frames > 1")
    assert summary["rows"] == len(media(out)) == 20


@pytest.mark.parametrize("flags", [[], ["--embed-media"], ["--format", "webdataset"]])
def test_each_format_holds_the_same_files_after_a_retry(tmp_path, out, flags):
    log = tmp_path / "log"
    cells = [("a", 32, 32, 1), ("until mended", 32, 32, 5), ("a", 32, 32, 5), ("none", 32, 32, 1)]
    job = [prompts(tmp_path, *cells), out, *stage("Painter", log=log), *flags]
    assert run(*job)["errors"] == 2
    log.write_text("mended")
    assert run(*job, "--retry-errors")["errors"] == 1
    if "webdataset" in flags:
        with tarfile.open(out / "part-000000.tar") as tar:
            members = [it for it in tar if it.name.endswith((".png", ".mp4"))]
            files = [(it.name, tar.extractfile(it).read()) for it in members]
    elif flags:
        table = rows(out)
        kinds = [(bool(row["image"]), bool(row["video"])) for row in table]
        assert kinds == [(True, False), (False, True), (False, True), (False, False)]
        cells = [row["image"] or row["video"] for row in table[:3]]
        files = [(it["path"], it["bytes"]) for it in cells]
        features = datasets.load_dataset(str(out), cache_dir=tmp_path / "cache")["train"].features
        assert (features["image"], features["video"]) == (datasets.Image(), datasets.Video())
    else:
        files = [(it.name, it.read_bytes()) for it in sorted(out.glob("_media/*/*"))]
    assert [name[-3:] for name, _ in files] == ["png", "mp4", "mp4"]
    assert np.array_equal(decode(files[0][1]), scene(1, 32, 32))
    assert files[1][1] == files[2][1] and len(decode(files[1][1])) == 5


def test_a_bucket_gets_the_same_files(mixed, bucket, tmp_path, out):  # noqa: F811
    run(mixed, out, *PAINTER)
    run(mixed, bucket / "out", *PAINTER, env=bucket.env)
    assert media(bucket.download("out", tmp_path / "copy")) == media(out) != {}


def test_a_jobs_output_can_be_prompts_again_and_is_no_audio(mixed, tmp_path, out):
    run(mixed, out, *PAINTER)
    run(out, tmp_path / "again", *PAINTER)
    assert sorted(media(out).values()) == sorted(media(tmp_path / "again").values())
    assert "audio" in refusal("run", out, "--output", tmp_path / "features")


def test_sql_gives_the_file_and_what_makes_no_sense_is_refused(mixed, out):
    query = "SELECT f['output_frames'] AS n, f['media'] IS NULL AS lost FROM (SELECT infer('a') f)"
    assert sql(query, *PAINTER, "--num-frames", 5) == [{"n": 5, "lost": False}]
    for flags in ["--format", "nemo"], ["--features", "kaldi"], ["--audio-format", "flac"]:
        assert "pictures or videos" in refusal("run", mixed, "-o", out, *PAINTER, *flags)
    assert "one file" in refusal("run", mixed, "-o", out, *PAINTER, *PAINTER)
    for benchmark in ["placement", mixed], ["concurrency"]:
        assert "bench throughput" in refusal("bench", *benchmark, *PAINTER, "--quick")
    for benchmark in "rtf", "streaming":
        assert "makes audio" in refusal("bench", benchmark, *PAINTER, "--quick")
