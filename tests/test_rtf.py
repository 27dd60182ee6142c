"""`pipeline bench rtf`, with Python stages."""

import json

import pytest

from support import finish, pipeline, refusal, stage, start

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def record(*flags, succeeds=True):
    process = start("bench", "rtf", "--json", *flags, env=NO_GPU)
    return json.loads(finish(process, succeeds)[0])


@pytest.mark.quick
def test_each_mode_is_loaded_afresh_and_timed_by_its_own_clock(tmp_path):
    log = tmp_path / "log"
    flags = ["--modes", "plain,fast", "--warmup", 2, "--runs", 3, "--max-new", 8]
    found = record(*stage("Speaker", frames=100, log=log), *flags)
    plain, fast = found["results"]
    assert (found["schema"], found["benchmark"], found["best"]) == (1, "rtf", 1)
    assert found["workload"]["options"]["max_new_tokens"] == "8"
    assert "temperature" not in found["workload"]["options"]
    assert (plain["status"], plain["rows"], plain["errors"], plain["frames"]) == ("ok", 3, 0, 8)
    figures = ["rtf", "median_rtf", "times_real_time", "frame_s", "bandwidth_share", "speed_up"]
    assert [fast[name] for name in figures] == pytest.approx([0.125, 0.125, 8, 0.0125, 0.8, 4])
    assert (fast["clock"], fast["codec_s"], fast["prompt_tokens"]) == ("generate_s", 9, 7)
    assert fast["agreement"]["equal"] == 1 and fast["samples_per_s"] > 0
    first = found["first_audio"]
    assert (first["mode"], len(first["runs_s"])) == ("fast", 3)
    assert 0 < first["best_s"] <= first["median_s"]
    loads = [("plain", False), ("fast", False), ("fast", True)]
    lines = [
        [f"built {mode} stream={it} voice_cache=False"] + ["batch 0"] * 5 for mode, it in loads
    ]
    assert log.read_text().splitlines() == sum(lines, [])


def test_modes_that_are_as_fast_tie_and_the_first_is_advised():
    found = record(*stage("Speaker"), "--modes", "plain", "same", "too", "--trials", 2)
    assert (found["tied"], found["advised"], found["workload"]["runs"]) == ([0, 1, 2], 0, 2)
    assert "The simplest is plain: RTF 0.5000" in found["recommendation"]


def test_a_mode_that_fails_or_says_something_else_is_an_error():
    found = record(*stage("Speaker"), "--modes", "plain,broken,wrong", "--quick", succeeds=False)
    _, broken, wrong = found["results"]
    assert [it["status"] for it in found["results"]] == ["ok", "error", "error"]
    assert "no such mode" in broken["message"] and "differ from plain's" in wrong["message"]


def test_a_stage_with_no_timings_is_timed_by_the_request():
    flags = [*stage("Noise"), "--quick", "--weights", "random"]
    (result,) = record(*flags)["results"]
    assert (result["mode"], result["clock"], result["frames"]) == ("default", "wall_s", None)
    assert result["rtf"] == pytest.approx(result["runs"][0]["wall_s"] / 0.1)
    out, err = pipeline("bench", "rtf", *flags, env=NO_GPU)
    assert "whole requests'" in out and "RANDOM weights" in out and "With no GPU" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (stage("Shout"), "makes audio from text"),
        ([*stage("Noise"), "--modes", "eager"], "mode is no option"),
        ([*stage("Noise"), "--top-k", 5], "top_k is no option"),
        ([*stage("Noise"), "--text", " "], "something to say"),
        ([*stage("Speaker"), "--voice", "gone.wav"], "gone.wav"),
    ],
)
def test_mistakes_are_named(flags, words):
    assert words in refusal("bench", "rtf", "--quick", *flags, env=NO_GPU)
