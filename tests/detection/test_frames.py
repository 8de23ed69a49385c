"""Tests of `detect` and `predict` on frames from memory."""

import threading

import av
import cv2
import numpy as np
import pytest

import dhbow
from tests.support.videos import render_recording, render_scene

ACTIONS = ["still", "wave", "still", "still", "still", "still", "bow"]
GRAY_IMAGE = np.zeros((60, 80), np.uint8)


@pytest.fixture(scope="module")
def model(trained_directory):
    return dhbow.load_model(trained_directory / "model")


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return render_recording(tmp_path_factory.mktemp("frames") / "video.mp4", 9, ACTIONS)


def iter_frames(path, pixel_format="rgb24", first_time=0):
    """Yield each frame in the same buffer, as a camera might."""
    buffer = None
    with av.open(path) as container:
        for frame in container.decode(video=0):
            image = frame.to_ndarray(format=pixel_format)
            buffer = image if buffer is None else buffer
            buffer[:] = image
            yield first_time + frame.time, buffer


@pytest.mark.parametrize("pixel_format", ["rgb24", "gray"])
def test_detect_on_frames_yields_the_segments_of_the_file_within_the_delay(model, video_path, pixel_format):
    first_time = 1.8e9
    read_times = []

    def record_times():
        for time, image in iter_frames(video_path, pixel_format, first_time):
            read_times.append(time)
            yield time, image

    stream = dhbow.detect(model, record_times())
    assert stream.delay < 16
    segments = []
    for segment in stream:
        assert read_times[-1] - segment.end <= stream.delay
        segments.append(segment._replace(start=segment.start - first_time, end=segment.end - first_time))
    (expected,) = dhbow.detect(model, video_path)
    assert (
        [segment.label for segment in segments] == [segment.label for segment in expected.segments] == ["wave", "bow"]
    )
    np.testing.assert_allclose([item[:2] for item in segments], [item[:2] for item in expected.segments], atol=0.51)


def test_detect_on_frames_ends_a_segment_at_a_pause_and_stops_when_closed(model, video_path):
    def pause_frames():
        for time, image in iter_frames(video_path):
            yield time + 3600 * (time > 7), image

    thread_count = threading.active_count()
    stream = dhbow.detect(model, pause_frames())
    segment = next(stream)
    assert (segment.label, segment.end) == ("wave", pytest.approx(7, abs=1))
    stream.close()
    assert threading.active_count() <= thread_count
    assert list(stream) == []


@pytest.mark.parametrize(
    "extractor",
    [
        dhbow.Dense(64),
        dhbow.Dense(64, cell_ticks=3, n_lengths=3),
        dhbow.Stip(64),
        dhbow.Trajectories(64),
        dhbow.FrameFunction(function=lambda image: image[::32, ::32] / 255, identifier="sample", interval=1),
    ],
    ids=lambda extractor: extractor.name,
)
def test_extractor_yields_descriptors_within_max_delay(extractor):
    read_times = []

    def iter_scene_frames():
        for index in range(round(7 * extractor.rate)):
            read_times.append(index / extractor.rate)
            pixels = cv2.resize(render_scene(read_times[-1]), (85, 64), interpolation=cv2.INTER_AREA)
            yield dhbow.Frame(np.dstack([pixels] * 3) if extractor.uses_color else pixels, read_times[-1], index)

    batches = extractor.describe(iter_scene_frames())
    delays = [read_times[-1] - positions[:, 2].min() for _, positions in batches if len(positions)]
    assert extractor.max_delay / 2 < max(delays) <= extractor.max_delay


def test_predict_on_frames_matches_predict_on_the_file(videos, tmp_path):
    model = dhbow.train(dhbow.extract(videos, tmp_path / "store"), dhbow.BoW(16, pyramid=True, random_state=0))
    path = next(videos.rglob("*.mp4"))
    (expected,) = dhbow.predict(model, path)
    frames = [dhbow.Frame(image.copy(), time, index) for index, (time, image) in enumerate(iter_frames(path, "gray"))]
    assert dhbow.predict(model, frames) == [("frames", expected.label, pytest.approx(expected.score, abs=0.2), None)]
    assert dhbow.predict(model, [(0, GRAY_IMAGE)]) == [("frames", None, None, None)]
    assert dhbow.predict(model, iter([path])) == [expected]


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "`source` is empty"),
        ([GRAY_IMAGE], "Frame 0 must be a pair of a time in seconds and an image, not ndarray"),
        ([(GRAY_IMAGE, 0)], "Frame 0 must be a pair"),
        ([(0, None)], r"Frame 0 has object values of shape \(\)"),
        ([(0, GRAY_IMAGE / 255)], "Frame 0 has float64 values"),
        ([(0, np.zeros((3, 60, 80), np.uint8))], r"shape \(3, 60, 80\)"),
        ([(np.nan, GRAY_IMAGE)], "Frame 0 has the time nan"),
        ([(1, GRAY_IMAGE), (0.5, GRAY_IMAGE)], "Frame 1 has the time 0.5 s, which is before the previous 1.0 s"),
        ([(0, GRAY_IMAGE), (4e7, GRAY_IMAGE)], "Times must be in seconds"),
    ],
)
def test_detect_rejects_invalid_frames(model, frames, message):
    with pytest.raises(dhbow.InputError, match=message):
        list(dhbow.detect(model, frames))
