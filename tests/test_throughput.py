"""`pipeline bench throughput`, whose flags and output are those of SGLang 1.0.1's benchmark."""

import hashlib
import json
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import soundfile

from support import FIXTURES, PIPELINE, ROOT, environment, pipeline, refusal, stage

PAINTER = stage("Painter")
KEYS = {
    "metadata": "timestamp model_path task_type backend request_manifest request_manifest_sha256",
    "configuration": """num_inference_steps guidance_scale seed batch_size num_prompts resolution
        dataset save_output_dir""",
    "results": """num_requests successful_requests failed_requests total_duration_seconds
        total_frames_generated total_pixels_generated images_per_second frames_per_second
        megapixels_per_second requests_per_second latency_per_request_seconds
        request_latency_mean_seconds request_latency_median_seconds request_latency_min_seconds
        request_latency_max_seconds request_results peak_memory_mb""",
}
REQUEST_KEYS = """request_id prompt sampling_params success latency_seconds error output_file_paths
    output_sha256"""


def bench(*flags, **options):
    return json.loads(pipeline("bench", "throughput", "--json", *flags, **options)[0])


def results(*flags, **options):
    return bench(*flags, **options)["results"][0]["report"]["results"]


def each(name, found):
    return [request[name] for request in found["request_results"]]


def manifest(folder, *requests):
    (folder / "requests.jsonl").write_text("".join(json.dumps(it) + "\n" for it in requests))
    return ["--request-manifest", folder / "requests.jsonl"]


@pytest.mark.quick
def test_the_table_and_the_line_are_sglangs(tmp_path):
    file, model = tmp_path / "results.jsonl", PAINTER[1]
    file.write_text("{}\n")
    flags = ["--model-path", model, "--num-frames", 16, "--output-file", file, "--disable-tqdm"]
    flags += ["--disable-safety-checker", "--profile", "--num-profiled-timesteps", -1]
    shown, err = pipeline("bench", "throughput", *flags, "--dataset-path", "", cwd=tmp_path)
    assert "no trace" in err and [it.name for it in tmp_path.iterdir()] == [file.name]
    _, line = map(json.loads, file.read_text().splitlines())
    assert list(line) == list(KEYS)
    for name, keys in KEYS.items():
        assert list(line[name])[: len(keys.split())] == keys.split()
    metadata, configuration, found = line.values()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", metadata["timestamp"])
    assert [*metadata.values()][1:6] == [model, "ModelTaskType.T2V", "engine", None, None]
    assert [*configuration.values()] == [20, 7.5, 42, 1, 10, "32x32x16", "random", None]
    first, wall_s = found["request_results"][0], found["total_duration_seconds"]
    assert list(first)[:8] == REQUEST_KEYS.split() and first["error"] == ""
    assert first["prompt"] == "Random prompt 0 for benchmarking diffusion models"
    assert (first["sampling_params"]["fps"], first["resolution_produced"]) == (24, "32x32x13")
    assert (found["total_frames_generated"], found["total_frames_produced"]) == (160, 130)
    assert not metadata["random_weights"] and found["peak_memory_mb"] > 5

    def row(label, value):
        return f"{label + ':':<45} {value:<30{'.2f' if isinstance(value, float) else ''}}"

    assert shown.splitlines()[:23] == [
        "",
        f"{' Offline Throughput Benchmark Result ':=^110}",
        row("Model", model),
        row("Dataset", "random"),
        row("Resolution", "32x32x16"),
        row("Num Inference Steps", 20),
        "-" * 75,
        row("Total Requests", 10),
        row("Successful Requests", 10),
        row("Failed Requests", 0),
        row("Total Duration (seconds)", wall_s),
        "-" * 75,
        row("Frames Generated", 160),
        row("Megapixels Generated", 160 * 32 * 32 / 1e6),
        "-" * 75,
        row("Frame Throughput (frames/sec)", 160 / wall_s),
        row("MP Throughput (MP/sec)", 160 * 32 * 32 / 1e6 / wall_s),
        row("Requests Per Second", 10 / wall_s),
        row("Latency Per Request (sec)", wall_s / 10),
        row("Request Latency Mean (sec)", sum(each("latency_seconds", found)) / 10),
        row("Request Latency Median (sec)", found["request_latency_median_seconds"]),
        row("Peak Memory (MB)", found["peak_memory_mb"]),
        "=" * 110,
    ]


def test_batches_are_real_and_warm_and_a_latency_is_a_whole_batchs(tmp_path):
    log = tmp_path / "log"
    flags = [*stage("Painter", log=log, pause=0.05), "--batch-size", 4, "--weights", "random"]
    record = bench(*flags)
    [outcome], found = record["results"], record["results"][0]["report"]["results"]
    assert (record["schema"], record["workload"]["weights"]) == (1, "random")
    assert [outcome[it] for it in ("mode", "status", "rows", "errors")] == ["batched", "ok", 10, 0]
    assert outcome["report"]["metadata"]["random_weights"]
    assert [it["rows"] for it in outcome["stages"] if it["node"] == "InferExec"] == [10]
    assert outcome["samples_per_s"] == pytest.approx(found["requests_per_second"])
    assert [len(line.split()) for line in log.read_text().splitlines()] == [4, 2, 4, 4, 2]
    assert each("batch_rows", found) == [4] * 8 + [2] * 2
    assert min(each("latency_seconds", found)) > 0.05
    assert found["stage_mean_seconds"]["denoise"] == pytest.approx(0.05)
    # A batch arrives only once the model has ended the one before.
    arrivals = sorted(set(each("arrival_seconds", found)))
    assert len(arrivals) == 3 and arrivals[2] - 0.05 > arrivals[1] > 0.05
    log.unlink()
    assert len(each("success", results(*flags, "--skip-warmup", "--quick"))) == 4
    assert len(log.read_text().splitlines()) == 1


def test_a_manifest_sets_each_request_and_a_bad_one_fails_alone(tmp_path):
    requests = [
        {"prompt": "a", "request_id": "../a b", "width": 64, "sampling_params": {"width": 16}},
        {"prompt": "b", "sampling_params": {"num_frames": 5, "seed": 7}},
        {"prompt": "raise"},
        {"prompt": "c", "seed": None},
        {"prompt": "d", "width": "wide"},
        {"prompt": "e", "image_paths": "cat.png"},
        {"prompt": "f", "num_outputs_per_prompt": 2},
    ]
    flags = [*PAINTER, *manifest(tmp_path, *requests), "--height", 48, "--batch-size", 4]
    line = bench(*flags, "--save-output-dir", tmp_path / "kept")["results"][0]["report"]
    found, digest = line["results"], hashlib.sha256(flags[3].read_bytes()).hexdigest()
    assert line["metadata"]["request_manifest_sha256"] == digest
    assert line["configuration"]["dataset"] == "request_manifest"
    assert each("success", found) == [True, True, False, True, False, False, False]
    assert (found["successful_requests"], found["failed_requests"]) == (3, 4)
    assert found["total_pixels_generated"] == 48 * (64 + 5 * 32 + 32)
    assert [it["seed"] for it in each("sampling_params", found)[:4]] == [42, 7, 42, 42]
    paths = [Path(path) for paths in each("output_file_paths", found) for path in paths]
    names = ["00000-a_b.png", "00001-request-00002.mp4", "00003-request-00004.png"]
    assert paths == sorted((tmp_path / "kept").iterdir()) and [it.name for it in paths] == names
    digests = [[hashlib.sha256(path.read_bytes()).hexdigest()] for path in paths]
    assert digests == [it for it in each("output_sha256", found) if it]

    assert "every request failed" in refusal(
        "bench", "throughput", "--json", *PAINTER, *manifest(tmp_path, {"prompt": "raise"})
    )
    bad = manifest(tmp_path, {"prompt": "a"}, {"prompt": "a", "steps": 3})
    assert "requests.jsonl: line 2" in refusal("bench", "throughput", *PAINTER, *bad)


@pytest.mark.parametrize("seed", [42, 0, -5, 2**40 + 3])
def test_profiles_are_drawn_as_python_draws_them(seed):
    weights, widths = [0.3, 0, 5, 1.7], [16, 24, 32, 48]
    config = [{"weight": a, "width": b} for a, b in zip(weights, widths, strict=True)]
    flags = ["--random-request-config", json.dumps(config), "--random-request-seed", seed]
    found = results(*PAINTER, *flags, "--num-prompts", 100, "--batch-size", 8)
    drawn = random.Random(seed).choices(widths, weights=weights, k=100)
    assert each("resolution_produced", found) == [f"{width}x32x1" for width in drawn]
    short = sum(drawn.count(width) % 8 for width in widths)
    assert each("batch_rows", found).count(8) == 100 - short


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff a kite \r\n\r\nan élan\r\n"),
        ("a.json", json.dumps([{"prompt_en": "a kite"}, {"prompt_en": "an élan"}], indent=1)),
    ],
)
def test_vbench_repeats_its_prompts_in_order(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    flags = ["--dataset", "vbench", "--dataset-path", tmp_path / name, "--num-prompts", 3]
    assert each("prompt", results(*PAINTER, *flags)) == ["a kite", "an élan", "a kite"]


def test_vbench_is_downloaded_once_and_never_replaced_by_other_prompts(tmp_path):
    answers = [(404, b"a kite"), (200, b"<html>Sign in</html>"), (200, b""), (200, b"a kite\n")]

    class Host(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        env["PIPELINE_VBENCH_URL"] = f"http://127.0.0.1:{server.server_port}/list.txt"
        flags = [*PAINTER, "--dataset", "vbench", "--quick"]
        results(*PAINTER, "--quick", env=env)
        for _ in range(3):
            assert "--dataset-path" in refusal("bench", "throughput", *flags, env=env)
        for _ in range(2):
            assert each("prompt", results(*flags, env=env)) == ["a kite"] * 2
        server.shutdown()


def test_any_model_that_generates_can_be_measured(tmp_path):
    soundfile.write(tmp_path / "me.wav", [0.1] * 8000, 16_000)
    flags = ["--voice", tmp_path / "me.wav", "--save-output-dir", tmp_path, "--batch-size", 2]
    line = bench(*stage("Cast"), *flags, "--quick", "--task-name", "tts")["results"][0]["report"]
    found = line["results"]
    seconds = sum(soundfile.info(path).duration for [path] in each("output_file_paths", found))
    assert found["total_audio_seconds"] == pytest.approx(seconds) and seconds > 0
    assert (found["total_frames_generated"], line["metadata"]["task_type"]) == (0, "tts")
    found = results(*stage("Shout"), "--quick", "--save-output-dir", tmp_path)
    assert "RANDOM PROMPT 1" in Path(each("output_file_paths", found)[1][0]).read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (stage("Measure"), "takes audio"),
        ([*PAINTER, "--num-outputs-per-prompt", 2], "must be 1"),
        ([*PAINTER, "--random-request-config", "[{}]"], "profile 1 needs a weight"),
        ([*PAINTER, "--random-request-config", "[]", "--request-manifest", "a"], "with no"),
        ([*PAINTER, "--dataset", "vbench", "--dataset-path", "gone.txt"], "gone.txt"),
        ([*PAINTER, "--output-file", "gone/a.jsonl"], "gone/a.jsonl"),
    ],
)
def test_mistakes_are_named(flags, cause):
    assert cause in refusal("bench", "throughput", *flags)


def test_wan_batches_rounds_and_times_its_stages(tmp_path):
    sizes = [{}, {"width": "wide"}, {}, {"width": 1 << 20}, {"width": 40, "num_frames": 8}]
    requests = manifest(tmp_path, *({"prompt": "a kite"} | size for size in sizes))
    flags = ["--model-path", FIXTURES / "wan", "--num-inference-steps", 2, "--device", "cpu"]
    shown, err = pipeline("bench", "throughput", "--json", *flags, *requests, "--batch-size", 4)
    found = json.loads(shown)["results"][0]["report"]["results"]
    assert "With no GPU" in err and "1 request had a warning" in err
    assert each("resolution_produced", found) == ["32x32x1", None, "32x32x1", None, "32x32x5"]
    assert each("batch_rows", found) == [2, None, 2, None, 1]
    assert (found["total_frames_generated"], found["total_frames_produced"]) == (10, 7)
    assert all(seconds > 0 for seconds in found["stage_mean_seconds"].values())


def test_the_comparison_has_its_three_rows():
    script = [sys.executable, ROOT / "benchmarks/video.py", "--build", PIPELINE.parent]
    flags = ["--peers=pipeline", "--requests=1", "--batch-sizes=2", "--batches=1"]
    command = [*script, *flags, "--model", PAINTER[1], "--skip-warmup"]
    shown = subprocess.check_output(command, env=environment(), text=True)
    assert [line.split()[:4] for line in shown.splitlines()[1:4]] == [
        ["32x32x1", "1", "pipeline", "1/1"],
        ["32x32x1", "2", "pipeline", "2/2"],
        ["512x512x13", "1", "pipeline", "1/1"],
    ]
