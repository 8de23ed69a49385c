import shutil
import tracemalloc
from fractions import Fraction
from operator import attrgetter

import cv2
import dask
import numpy as np
import pytest
from PIL import Image

import dhbow
from dhbow.data.clip_table import ClipTable
from dhbow.features.video import Video
from dhbow.filesystem import zarr_arrays
from dhbow.ingest.annotations import Annotations
from dhbow.ingest.directory_layout import find_labeled_files
from dhbow.ingest.discovery import VIDEOS
from dhbow.parallel.pools import map_with_prefetch
from tests.support.videos import render_scene, write_video

ALL_SMALL_TUBES = dhbow.Dense(n_sizes=1, n_lengths=1, most_tubes=0)
EXTRACTORS = [dhbow.Dense(), dhbow.Stip(64), dhbow.Trajectories(64)]

IRREGULAR_TIMES = np.cumsum([0, *np.random.default_rng(0).choice([1 / 60, 1 / 30, 1 / 20], 60)])
VIDEO_VARIANTS = {
    "60 fps": {"times": np.arange(120) / 60},
    "30 fps": {"times": np.arange(60) / 30},
    "15 fps": {"times": np.arange(30) / 15},
    "variable rate": {"times": IRREGULAR_TIMES[IRREGULAR_TIMES < 2]},
    "10-bit HEVC": {"codec": "libx265", "pixel_format": "yuv420p10le"},
    "rotated 90": {"transform": lambda image: np.rot90(image, -1), "rotation": (90,)},
    "rotated -90": {"transform": np.rot90, "rotation": (-90,)},
    "rotated 180": {"transform": lambda image: np.rot90(image, 2), "rotation": (180,)},
    "mirrored": {"transform": np.fliplr, "rotation": (0, True)},
    "large": {"transform": lambda image: cv2.resize(image, (960, 720))},
    "anamorphic": {"transform": lambda image: cv2.resize(image, (480, 240)), "pixel_aspect": Fraction(2, 3)},
}


def extract_video(path, features="dense", **options):
    return dhbow.extract(path, path.with_suffix(".zarr"), features=features, **options)


def index_by_grid_point(clips):
    """Return the first clip's descriptors by their (x, y, t) on the grid of `ALL_SMALL_TUBES`."""
    grid_points = np.rint(clips.positions(0) * (20, 15, 10 * clips.durations[0])).astype(int)
    return dict(zip(map(tuple, grid_points), clips[0], strict=True))


@pytest.fixture(scope="module")
def reference_clips(tmp_path_factory):
    return extract_video(write_video(tmp_path_factory.mktemp("reference") / "reference.mp4"), ALL_SMALL_TUBES)


def test_extract_describes_the_moving_object(reference_clips):
    assert reference_clips.width == 396
    assert reference_clips.dtype == np.float32
    assert reference_clips.frame_sizes == [(320, 240)]
    assert reference_clips.channels == {"hog": (0, 96), "hof": (96, 204), "mbhx": (204, 300), "mbhy": (300, 396)}
    assert reference_clips.durations[0] == pytest.approx(2, abs=0.05)
    for start, stop in reference_clips.channels.values():
        np.testing.assert_allclose(np.linalg.norm(reference_clips[0][:, start:stop], axis=1), 1, atol=0.01)
    assert reference_clips.positions(0).mean(axis=0) == pytest.approx((0.42, 0.31, 0.45), abs=0.06)


@pytest.mark.parametrize("variant", VIDEO_VARIANTS)
def test_extract_is_invariant_to_the_video_encoding(reference_clips, tmp_path, variant):
    clips = extract_video(write_video(tmp_path / "variant.mp4", **VIDEO_VARIANTS[variant]), ALL_SMALL_TUBES)
    expected = index_by_grid_point(reference_clips)
    actual = index_by_grid_point(clips)
    common_points = expected.keys() & actual.keys()
    assert len(common_points) > 0.8 * len(expected.keys() | actual.keys())
    cosine_similarities = [expected[point] @ actual[point] / len(clips.channels) for point in common_points]
    assert np.mean(cosine_similarities) > 0.9
    frame_width, frame_height = clips.frame_sizes[0]
    assert frame_width / frame_height == pytest.approx(4 / 3)
    assert clips.durations[0] == pytest.approx(2, abs=0.1)


def test_extract_keeps_the_shape_of_a_portrait_video(tmp_path):
    path = write_video(tmp_path / "portrait.mp4", transform=lambda image: image[:180], rotation=(90,))
    assert next(iter(Video(path, 120, 25))).pixels.shape == (213, 120)
    assert extract_video(path).frame_sizes == [(180, 320)]


@pytest.mark.parametrize(
    "video_options",
    [
        {"render_image": lambda time: render_scene(0)},
        {"render_image": lambda time: np.roll(render_scene(0), round(50 * time), axis=1)[:, 104:]},
        {"times": np.arange(3) / 25},
        {"render_image": lambda time: np.zeros((2, 2), np.uint8)},
    ],
    ids=["static", "panned", "short", "tiny"],
)
def test_extract_gives_an_empty_clip_without_motion(tmp_path, video_options):
    assert extract_video(write_video(tmp_path / "static.mp4", **video_options))[0].shape == (0, 396)


@pytest.mark.parametrize("extractor", EXTRACTORS, ids=attrgetter("name"))
def test_extract_gives_no_descriptor_that_spans_a_long_pause(tmp_path, extractor):
    clips = extract_video(write_video(tmp_path / "paused.mkv", times=np.r_[0:50, 90_000:90_050] / 25), extractor)
    seconds = clips.positions(0)[:, 2] * clips.durations[0]
    assert set(seconds // 2) == {0, 1800}


@pytest.mark.parametrize("extractor", EXTRACTORS, ids=attrgetter("name"))
def test_extract_memory_does_not_grow_with_the_duration(tmp_path, extractor, monkeypatch):
    extract_video(write_video(tmp_path / "warmup.mp4"), extractor)  # compiles the kernels
    # Both videos must fill the fixed-size buffers.
    monkeypatch.setattr(zarr_arrays, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr("dhbow.ingest.video_reader._SPOOL_BYTES", 12 * 2**6)
    peak_bytes = {}
    for seconds in (10, 40):
        path = write_video(tmp_path / f"{seconds}.mp4", times=np.arange(12 * seconds) / 12)
        tracemalloc.start()
        with dask.config.set(num_workers=1):  # with more, the peak depends on how their work overlaps
            extract_video(path, extractor)
        _, peak_bytes[seconds] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes[40] < 1.1 * peak_bytes[10]


def test_map_with_prefetch_bounds_its_lookahead():
    items = iter(range(1000))
    results = map_with_prefetch(str, items, 3)
    assert [next(results) for _ in range(100)] == list(map(str, range(100)))
    assert next(items) <= 106


def test_extract_reports_invalid_videos_and_stores_the_others(videos, tmp_path):
    directory = shutil.copytree(videos, tmp_path / "videos")
    intact_content = write_video(tmp_path / "intact.avi", times=np.arange(100) / 25).read_bytes()
    truncated_content = intact_content[: len(intact_content) // 2]
    invalid_files = {"a truncated.avi": truncated_content, "empty.mp4": b"", "text.MOV": b"not a video"}
    ignored_files = {".DS_Store": b"x", "._walk.mp4": b"x", "notes.txt": b"x"}
    for name, content in (invalid_files | ignored_files).items():
        (directory / "bow" / name).write_bytes(content)
    message = r"3 of the videos did not decode; the other 6 are kept"
    with pytest.raises(dhbow.ExtractionError, match=message) as error_info:
        dhbow.extract(directory, tmp_path / "store")
    assert list(error_info.value.failures) == [str(directory / "bow" / name) for name in invalid_files]

    clips = dhbow.open_collection(tmp_path / "store")
    expected = dhbow.extract(videos, tmp_path / "expected")
    assert clips.hashes == expected.hashes
    for array_name in ("descriptors", "positions"):
        np.testing.assert_array_equal(clips.get_rows(array_name).read(), expected.get_rows(array_name).read())


@pytest.mark.parametrize("extension", ["avi", "mkv", "mp4"])
def test_extract_rejects_a_file_truncated_by_half(tmp_path, extension):
    path = write_video(tmp_path / f"video.{extension}", times=np.arange(100) / 25)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(dhbow.ExtractionError, match=r"truncated from|Invalid data"):
        extract_video(path)


def test_extract_leaves_no_store_if_every_video_fails(tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"x")
    with pytest.raises(dhbow.ExtractionError, match=r"bad\.mp4"):
        extract_video(tmp_path / "bad.mp4")
    assert not (tmp_path / "bad.zarr").exists()


def test_extract_decodes_every_real_container(real_data, tmp_path):
    clips = dhbow.extract(real_data / "videos", tmp_path / "store")
    assert (clips.sizes > 0).all()
    frame_rates = [30, 25, 25, 29.97, 25, 25]
    np.testing.assert_allclose(clips.durations * frame_rates, [82, 201, 360, 151, 104, 113], atol=1)


def test_extract_replaces_only_a_preview_and_only_with_overwrite(tmp_path):
    path = write_video(tmp_path / "video.mp4")
    preview = tmp_path / "preview.png"
    with pytest.raises(dhbow.InputError, match=r"must have the file extension \.png"):
        extract_video(path, preview=tmp_path / "preview.jpg")
    extract_video(path, preview=preview)
    with pytest.raises(dhbow.OutputExistsError, match=r"preview\.png .*`overwrite=True`"):
        dhbow.extract(path, tmp_path / "other", preview=preview)
    extract_video(path, preview=preview, overwrite=True)

    Image.new("L", (1, 1)).save(preview)
    with pytest.raises(dhbow.OutputExistsError, match=r"preview\.png exists and is not .*preview"):
        extract_video(path, preview=preview, overwrite=True)
    with Image.open(preview) as image:
        assert image.size == (1, 1)


@pytest.mark.parametrize(
    ("name", "group_pattern", "expected"),
    [
        ("clip.MP4", None, ((), None, None)),
        ("run/clip.mp4", None, (("run",), None, None)),
        ("run/anna/clip.mp4", None, (("run",), "anna", None)),
        ("train/run/clip.mp4", None, (("run",), None, "train")),
        ("Lunges/v_Lunges_g08_c01.avi", None, (("Lunges",), "g08", None)),
        ("run/anna_run.avi", "^([^_]+)_", (("run",), "anna", None)),
    ],
)
def test_path_determines_labels_group_and_split(tmp_path, name, group_pattern, expected):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    annotations = Annotations(None, group_pattern)
    files = find_labeled_files(tmp_path, VIDEOS, annotations)
    (info,) = annotations.apply(ClipTable.from_infos([]), [file.info for file in files]).new_infos
    assert info.name == name
    assert (info.labels, info.group, info.split) == expected


def test_extract_rejects_an_invalid_directory_or_group_pattern(videos, tmp_path):
    for directory, group_pattern, message in [
        (tmp_path, None, "contains no videos"),
        (tmp_path / "typo", None, "typo does not exist"),
        (videos, "(", "not a valid regular expression"),
        (videos, "person", "finds nothing in the file name of the clip 'bow/actor0_bow.mp4'"),
    ]:
        with pytest.raises(dhbow.InputError, match=message):
            dhbow.extract(directory, tmp_path / "store", group_pattern=group_pattern)
    assert list(tmp_path.iterdir()) == []
