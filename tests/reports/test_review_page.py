"""Tests of review.html in Chromium."""

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import dhbow
from dhbow import ClassProbabilities, ClipInfo, Recording, Segment
from tests.support.annotations import read_field
from tests.support.videos import write_video

UNSAFE_TEXT = '=</script><img src=x onerror=alert(1)>; "é", #'
CLASSES = [UNSAFE_TEXT, "NA", *(f"class {number}" for number in range(3, 13))]


def make_recording(name, segments, duration=100, total_probability=0.5, **fields):
    values = np.full((2 * duration + 1, len(CLASSES)), total_probability / len(CLASSES), np.float32)
    probabilities = ClassProbabilities(tuple(CLASSES), 0.5, values)
    return Recording(name, duration, list(map(Segment._make, segments)), probabilities=probabilities, **fields)


class ReviewPage:
    def __init__(self, browser, directory, recordings, **options):
        self.browser = browser
        self.directory = directory
        self.recordings = recordings
        dhbow.save_detections(recordings, CLASSES, directory / "out", **options)
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(directory)})
        browser.get((directory / "out/review.html").as_uri())

    def evaluate(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def wait_until(self, condition):
        return WebDriverWait(self.browser, timeout=30, poll_frequency=0.05).until(lambda _: condition())

    def press_keys(self, *keys):
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def get_text(self, element_id):
        return self.browser.find_element("id", element_id).text

    def download_spans(self):
        """Return the timed labels that the downloaded file gives each recording, with no option."""
        path = self.directory / "reviewed-labels.csv"
        path.unlink(missing_ok=True)
        self.press_keys("d")
        self.wait_until(lambda: path.exists() and path.stat().st_size)
        infos = [ClipInfo(item.video, duration=float(item.duration), hash="1") for item in self.recordings]
        return {name: list(spans) for name, spans in read_field("spans", path, infos=infos).items()}


def test_review_page_edits_segments_from_the_keyboard_in_order_of_certainty(browser, tmp_path):
    segments = [
        (0, 4, "NA", 0.9),
        (4, 8, UNSAFE_TEXT, 0.6),
        (8, 12, "NA", 0.5),
        (12, 16, "NA", 0.8),
        (16, 20, "NA", 0.95),
    ]
    recordings = [
        make_recording(f"{UNSAFE_TEXT.replace('/', '')}.mp4", segments),
        make_recording("b.mp4", [(5, 9, "NA", 0.7)]),
        make_recording("c.mp4", []),
    ]
    page = ReviewPage(browser, tmp_path, recordings)
    assert page.evaluate("[...document.querySelectorAll('#queue tr')].map(row => row.cells[3].innerText)") == [
        "0.50",
        "0.60",
        "0.70",
        "0.80",
        "0.90",
        "0.95",
    ]
    page.press_keys("r", "a")  # these advance to the next segment
    page.press_keys("12", Keys.RIGHT, Keys.RIGHT)
    assert page.get_text("selection") == "class 12, 0:05.50 to 0:09.50"
    page.press_keys(Keys.DOWN, "r", "z")
    ActionChains(browser, duration=0).key_down(Keys.SHIFT).send_keys(Keys.LEFT).key_up(Keys.SHIFT).perform()
    page.press_keys(",,,o", "..n3")
    assert page.get_text("progress") == "5 of 7 segments reviewed"

    first_spans = [(0, 4, "NA"), (4, 8, UNSAFE_TEXT), (12, 15, "NA"), (15.5, 17.5, "class 3"), (16, 20, "NA")]
    expected = {recordings[0].video: first_spans, "b.mp4": [(5.5, 9.5, "class 12")], "c.mp4": []}
    assert page.download_spans() == expected
    browser.refresh()
    assert page.download_spans() == expected

    browser.find_element("id", "omit-unreviewed").click()
    assert page.download_spans()[recordings[0].video] == [(0, 4, None), *first_spans[1:4], (17.5, 20, None)]
    assert (
        page.evaluate("document.querySelectorAll('img').length + performance.getEntriesByType('resource').length") == 0
    )
    assert browser.get_log("browser") == []


def test_review_page_marks_gaps_as_unknown_if_classes_cover_all_time(browser, tmp_path):
    recording = make_recording("a.mp4", [(0, 40, "NA", 0.5), (40, 100, "class 3", 0.9)], total_probability=1)
    page = ReviewPage(browser, tmp_path, [recording])
    page.press_keys("r")
    assert page.download_spans() == {"a.mp4": [(0, 40, None), (40, 100, "class 3")]}


@pytest.mark.parametrize(
    ("name", "codec", "is_copied"), [("a #1?.mp4", "libx264", False), ("é %.avi", "libx264", True)]
)
def test_review_page_plays_the_video_or_a_copy_and_seeks_on_a_click(browser, tmp_path, name, codec, is_copied):
    path = write_video(tmp_path / name, np.arange(100) / 25, codec=codec)
    page = ReviewPage(browser, tmp_path, [make_recording(name, [(1, 1.5, "NA", 0.5)], duration=4, path=str(path))])
    assert (tmp_path / "out/review-videos").exists() == is_copied
    page.wait_until(lambda: page.evaluate("video.readyState >= 2 && video.currentTime == 1"))
    assert page.evaluate("[video.videoWidth, video.duration]") == [320, pytest.approx(4, abs=0.2)]

    timeline = browser.find_element("id", "timeline")
    ActionChains(browser, duration=0).move_to_element_with_offset(
        timeline, timeline.size["width"] // 4, 0
    ).click().perform()
    assert page.evaluate("video.currentTime") == pytest.approx(3, abs=0.05)
    page.press_keys("p")
    page.wait_until(lambda: page.evaluate("video.paused && video.currentTime == 1.5"))
    assert page.evaluate("video.played.length") == 1
    assert page.evaluate("document.querySelectorAll('#timeline polyline').length") == len(CLASSES)


def test_review_page_asks_for_a_video_that_it_lacks(browser, tmp_path, caplog):
    video_path = write_video(tmp_path / "a.mp4")
    page = ReviewPage(browser, tmp_path, [make_recording("a.avi", [], path=str(tmp_path / "missing.avi"))])
    assert "will lack the video a.avi" in caplog.text
    assert "choose its file" in page.get_text("message").lower()
    browser.find_element("id", "video-file").send_keys(str(video_path))
    page.wait_until(lambda: page.evaluate("video.videoWidth") == 320)


def test_review_page_of_200_recordings_lists_a_bounded_number_of_rows(browser, tmp_path, rng):
    recordings = [
        make_recording(f"{index}.mp4", [(start, start + 5, "NA", rng.random()) for start in range(0, 100, 10)])
        for index in range(200)
    ]
    page = ReviewPage(browser, tmp_path, recordings)
    least_certain = min(recordings, key=lambda recording: min(segment.score for segment in recording.segments))
    assert page.evaluate("document.getElementById('recordings').value") == least_certain.video
    assert page.get_text("queue-note") == "Segments 1 to 200 of 2000"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.download_spans() == {item.video: [segment[:3] for segment in item.segments] for item in recordings}
