"""Reports in headless Chromium."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from reports import HOSTILE, report
from support import run, stage, write_csv

QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
# The visible text that leaves its plot, covers other text or is too small to read.
MISPLACED = """() => [...document.querySelectorAll('svg')].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const boxes = [...svg.querySelectorAll('text')].map(it => [it, it.getBoundingClientRect()]);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
    return boxes.filter(([text, box]) => frame.width && (box.height < 11
        || box.left < frame.left || box.right > frame.right || box.bottom > frame.bottom
        || boxes.some(([other, its]) => other != text && meet(box, its))
    )).map(([text]) => text.textContent);
})"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def show(browser):
    """Opens a file, which must ask for no other and raise no error."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda it: it.url.startswith("data:") or events.append(it.url))
    page.on("console", lambda it: events.append(it.text))
    page.on("dialog", lambda it: (events.append(it.message), it.dismiss()))

    def open_file(path, width=1000, theme="light"):
        events.clear()
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        return page

    yield open_file
    page.close()


@pytest.mark.parametrize("width", [1000, 360])
def test_every_kind_fits_and_hostile_text_stays_text(
    show, benchmarked, hostile_job, tmp_path, width
):
    record = json.loads((benchmarked / "placement.json").read_text())
    record["results"][1]["mode"] = HOSTILE + "\x1b\uffff" + "long" * 40
    (tmp_path / "hostile.json").write_text(json.dumps(record))
    report(tmp_path, *sorted(benchmarked.glob("*.json")), hostile_job, tmp_path / "hostile.json")
    page = show(tmp_path / "report.html", width)
    assert page.locator("svg:visible").count() == page.locator("figure").count() > 25
    assert page.evaluate(MISPLACED) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("script, img:not(.spectrogram)").count() == 0
    assert page.locator("article h3").all_inner_texts() == [HOSTILE] * 4
    assert HOSTILE in page.locator("section > dl > dd").all_inner_texts()
    assert record["recommendation"] == page.locator(".finding").last.inner_text()


@pytest.mark.parametrize("kind", ["html", "svg"])
def test_a_plot_follows_the_theme_on_a_ground_of_its_own(show, benchmarked, tmp_path, kind):
    report(tmp_path, benchmarked / "lazy.json", kind=kind)
    for theme, ground, ink in [("light", 255, 35), ("dark", 27, 235)]:
        title = show(tmp_path / f"report.{kind}", theme=theme).locator("svg text").first
        greys = np.array(Image.open(io.BytesIO(title.screenshot())).convert("L"), dtype=int)
        assert np.median(greys) == pytest.approx(ground, abs=5)
        assert np.abs(greys - ink).min() < 10


def test_clips_play_and_spectrograms_and_frames_show(show, corpus, tmp_path):
    prompts = [{"text": "a", "num_frames": 1}, {"text": "b", "num_frames": 5}]
    painter = [write_csv(tmp_path / "prompts.csv", prompts), *stage("Painter")]
    jobs = [
        [corpus.manifest, "--format=webdataset", "--feature-dim=24"],
        [corpus.manifest, "--features=waveform"],
        [corpus.manifest, "--format=nemo", "--sample-rate=8000"],
        [corpus.manifest, "--embed-media"],
        [corpus.manifest, "--format=webdataset", "--audio-format=flac"],
        [*painter, "--weights=random"],
        [*painter, "--format=webdataset"],
    ]
    for number, (source, *flags) in enumerate(jobs):
        run(source, tmp_path / str(number), *flags)
    report(tmp_path, *(tmp_path / str(number) for number in range(len(jobs))))
    page = show(tmp_path / "report.html")
    each = page.eval_on_selector_all
    assert each(".spectrogram", "all => all.map(it => it.naturalHeight)") == [24] * 4 + [80] * 16
    assert each("img.picture", "all => all.map(it => it.naturalWidth)") == [48, 48]
    play = "all => Promise.all(all.map(it => (it.muted = true, it.play().then(() => it.duration))))"
    page.locator("h1").first.click()
    seconds = [len(samples) / 16000 for samples in corpus.samples[:4]]
    assert each("audio", play) == pytest.approx(seconds * 4, abs=0.002)
    assert len(each("video", play)) == 2 and page.locator("article .warning").count() == 2
