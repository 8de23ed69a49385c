"""The DINOv2 extractor: its tokens, its frames and its weights."""

import hashlib
import http.server
import os
import pickle
import shutil
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import dhbow
from dhbow import Dinov2, Frame, InputError
from dhbow.features.networks import runtime
from dhbow.features.networks.base import MAX_INTERVAL_RATIO, select_middle_frames
from dhbow.features.networks.dinov2 import DINOV2_SMALL
from dhbow.features.origins import make_origin
from tests.support.networks import compute_reference_tokens, make_dinov2_tensors, write_dinov2_weights
from tests.support.processes import skip_unless_installed
from tests.support.videos import render_scene, write_video

# Columns 0 to 5 of the patch tokens 0, 77 and 191 of `make_test_image`, scaled to unit length, as Dinov2Model of
# Hugging Face Transformers 5.27 computes them.
PUBLISHER_TOKENS = [
    [-0.0492, -0.0383, -0.044, -0.0189, 0.0211, -0.0157],
    [-0.035, 0.2453, -0.046, -0.0282, -0.0021, -0.0082],
    [-0.0268, 0.0346, -0.0203, -0.028, 0.0441, -0.0631],
]


def make_test_image():
    y, x = np.mgrid[:168, :224]
    disk = 200 * ((x - 90) ** 2 + (y - 70) ** 2 < 1600)
    return np.dstack([x, disk + y // 4, 127 + 100 * np.sin(x / 9) * np.cos(y / 13)]).astype(np.uint8)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_dinov2_weights(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def published_extractor():
    extractor = Dinov2()
    try:
        extractor.load_resources()
    except InputError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("the published weights are not cached, and cannot be downloaded")
    return extractor


@pytest.mark.parametrize(("precision", "min_cosine"), [("float32", 0.99999), ("int8", 0.999)])
@pytest.mark.parametrize("shape", [(42, 70), (98, 98), (154, 56)])
def test_dinov2_matches_the_reference(weights, rng, precision, min_cosine, shape):
    pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
    tokens, _ = Dinov2(weights=weights, precision=precision).describe_image(pixels)
    expected = compute_reference_tokens(make_dinov2_tensors(), pixels)
    assert (tokens * expected).sum(axis=1).min() > min_cosine
    np.testing.assert_allclose(np.linalg.norm(tokens, axis=1), 1, rtol=1e-5)


def test_dinov2_matches_the_publisher(published_extractor):
    exact_tokens, _ = Dinov2(precision="float32").describe_image(make_test_image())
    np.testing.assert_allclose(exact_tokens[[0, 77, 191], :6], PUBLISHER_TOKENS, atol=2e-4)
    tokens, _ = published_extractor.describe_image(make_test_image())
    assert (tokens * exact_tokens).sum(axis=1).mean() > 0.99


def test_dinov2_ignores_the_margin_and_centers_positions(weights, rng):
    pixels = rng.integers(0, 256, (32, 48, 3), np.uint8)
    extractor = Dinov2(weights=weights)
    tokens, positions = extractor.describe_image(pixels)
    np.testing.assert_array_equal(tokens, extractor.describe_image(pixels[2:30, 3:45])[0])
    np.testing.assert_allclose(positions * (48, 32), [(x, y) for y in (9, 23) for x in (10, 24, 38)])


@pytest.mark.parametrize(
    ("seconds", "expected_times"), [(0, [0]), (1, [0.5]), (2.5, [1]), (3, [1, 2.5]), (6.5, [1, 3, 5])]
)
def test_select_middle_frames_divides_the_sequence(seconds, expected_times):
    frames = (Frame(None, index / 2, index) for index in range(int(2 * seconds) + 1))
    assert [frame.time for frame in select_middle_frames(frames, 2)] == expected_times


@given(st.lists(st.floats(0.05, 2), max_size=60), st.floats(0.1, 6))
def test_select_middle_frames_covers_irregular_times(gaps, interval):
    times = np.cumsum([3, *gaps])
    frames = (Frame(None, time, index) for index, time in enumerate(times))
    selected_times = np.array([frame.time for frame in select_middle_frames(frames, interval)])
    assert (np.diff(selected_times) > 0).all()
    assert len(selected_times) <= 1 + (times[-1] - times[0]) / interval
    assert np.abs(times[:, None] - selected_times).min(axis=1).max() <= MAX_INTERVAL_RATIO * interval


def test_select_middle_frames_holds_few_frames():
    live_frames = weakref.WeakValueDictionary()

    def iter_frames():
        for index in range(1000):
            frame = Frame(None, index / 2, index)
            live_frames[index] = frame
            yield frame

    assert max(len(live_frames) for _ in select_middle_frames(iter_frames(), 2.5)) <= 10


def test_dinov2_selects_frames_by_timestamp_on_any_thread_count(weights, tmp_path):
    times = np.concatenate([np.arange(0, 2, 1 / 30), np.arange(2, 6, 1 / 4)])
    path = write_video(tmp_path / "variable.mp4", times, render_image=lambda time: render_scene(time % 2))
    extractor = Dinov2(short_side=42, interval=2, weights=weights)
    batches = list(extractor.describe(extractor.open_video(path)))
    assert [positions[0, 2] for _, positions in batches] == pytest.approx([1, 3, 5], abs=0.02)
    np.testing.assert_equal(list(extractor.describe(extractor.open_video(path, 3), 3)), batches)


@pytest.mark.parametrize("crop", [None, (0.25, 0, 0.5, 0.5)])
def test_color_frames_are_rotated_and_cropped_like_gray_ones(tmp_path, crop):
    path = write_video(tmp_path / "rotated.mp4", rotation=(90,))
    color_frames = Dinov2(crop=crop).open_video(path)
    gray_frames = dhbow.Dense(short_side=168, rate=2, crop=crop).open_video(path)
    for color_frame, gray_frame in zip(color_frames, gray_frames, strict=True):
        assert np.abs(color_frame.pixels - gray_frame.pixels[..., None].astype(float)).mean() < 3


def test_dinov2_origin_has_the_hash_and_not_the_path(weights, tmp_path):
    origin = make_origin(Dinov2(weights=weights))
    assert origin["settings"]["sha256"] == hashlib.sha256((weights / "model.safetensors").read_bytes()).hexdigest()
    assert make_origin(Dinov2(weights=shutil.copy(weights / "model.safetensors", tmp_path))) == origin
    assert make_origin(Dinov2(weights=write_dinov2_weights(tmp_path / "other", seed=1))) != origin


def test_dinov2_is_pickled_with_its_network(tmp_path, monkeypatch, rng):
    extractor = Dinov2(weights=write_dinov2_weights(tmp_path / "weights"))
    pixels = rng.integers(0, 256, (42, 42, 3), np.uint8)
    content = pickle.dumps(extractor)
    expected = extractor.describe_image(pixels)
    shutil.rmtree(tmp_path / "weights")
    monkeypatch.setattr(runtime, "_sessions", type(runtime._sessions)())
    np.testing.assert_equal(pickle.loads(content).describe_image(pixels), expected)


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("missing", "Cannot read the weights .*model.safetensors"),
        ("truncated", "is corrupt, or is not a small"),
        ("layer_scale1", "KeyError: 'encoder.layer.1.layer_scale1.lambda1'"),
        ("registers", "register tokens"),
        ("patch size", "is not a small"),
    ],
)
def test_dinov2_rejects_invalid_weights(tmp_path, defect, message):
    tensors = make_dinov2_tensors()
    tensors.pop(f"encoder.layer.1.{defect}.lambda1", None)
    if defect == "registers":
        tensors["embeddings.register_tokens"] = np.zeros((1, 4, 128), np.float32)
    if defect == "patch size":
        tensors["embeddings.patch_embeddings.projection.weight"] = np.zeros((128, 3, 16, 16), np.float32)
    if defect != "missing":
        save_file(tensors, tmp_path / "model.safetensors")
    if defect == "truncated":
        os.truncate(tmp_path / "model.safetensors", 10_000)
    with pytest.raises(InputError, match=message):
        Dinov2(weights=tmp_path)


@pytest.mark.parametrize("module_name", ["huggingface_hub", "onnx", "onnxruntime"])
def test_extract_without_the_extra_says_what_to_install(weights, videos, tmp_path, monkeypatch, module_name):
    monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.setattr(runtime, "_sessions", type(runtime._sessions)())
    with pytest.raises(InputError, match=rf"require {module_name}.*pip install 'dhbow\[dinov2\]'"):
        dhbow.extract(
            videos, tmp_path / "store", features="dinov2", weights=None if module_name == "huggingface_hub" else weights
        )
    assert list(tmp_path.iterdir()) == []


class UnavailableHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(403)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


def run_extract_command(videos, store, *prefix, **environment):
    command = [*prefix, sys.executable, "-m", "dhbow", "extract", videos, store, "--features", "dinov2", "--size", "42"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_extract_without_the_hub_says_where_to_put_the_weights(videos, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), UnavailableHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        result = run_extract_command(
            videos, tmp_path / "store", HF_HUB_CACHE=str(tmp_path / "cache"), HF_ENDPOINT=endpoint, NO_PROXY="127.0.0.1"
        )
        server.shutdown()
    assert result.returncode == 1
    assert "Cannot download the weights facebook/dinov2-small" in result.stderr
    assert "pass that directory as --weights" in result.stderr
    assert "Traceback" not in result.stderr


def test_corrupt_download_is_named(tmp_path, monkeypatch):
    path = tmp_path / "models--facebook--dinov2-small/snapshots" / DINOV2_SMALL.revision / "model.safetensors"
    write_dinov2_weights(path.parent)
    monkeypatch.setattr(runtime.import_library("huggingface_hub.constants"), "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=rf"{path} is corrupt.*Delete that file"):
        Dinov2().load_resources()


def test_extract_with_cached_weights_opens_no_connection(published_extractor, videos, tmp_path, monkeypatch):
    skip_unless_installed("strace")
    for name in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.delenv(name, raising=False)
    # Tracing system calls also covers the runtime's native code.
    trace = ("strace", "--follow-forks", "--seccomp-bpf", "--trace=connect,sendto,sendmsg,sendmmsg,execve")
    result = run_extract_command(videos / "bow", tmp_path / "store", *trace, "--output", tmp_path / "trace")
    assert result.returncode == 0, result.stderr
    calls = (tmp_path / "trace").read_text()
    assert "execve" in calls
    assert "AF_INET" not in calls
    assert dhbow.open_collection(tmp_path / "store").width == 384
