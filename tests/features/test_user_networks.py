"""Extractors from a user's ONNX file or Python function."""

import shutil

import numpy as np
import onnx
import pytest

import dhbow
from dhbow import FrameFunction, InputError, OnnxNetwork
from tests.support.commands import run_command
from tests.support.networks import IMAGENET_MEAN, IMAGENET_STD, write_onnx_model, write_pooling_model

POOL = "AveragePool<kernel_shape = [16, 16], strides = [16, 16]>"
TOKENS = f"""
    shape = Constant<value_ints = [1, 3, -1]>()
    cells = {POOL}(x)
    flat = Reshape(cells, shape)
    patches = Transpose<perm = [0, 2, 1]>(flat)
    class_token = Constant<value = float[1, 1, 3] {{9, 9, 9}}>()
    y = Concat<axis = 1>(class_token, patches)"""
CHANNELS_LAST = f"""
    values = Cast<to = 1>(x)
    planes = Transpose<perm = [0, 3, 1, 2]>(values)
    cells = {POOL}(planes)
    y = Transpose<perm = [0, 2, 3, 1]>(cells)"""


def average_squares(pixels):
    n_rows, n_columns = np.array(pixels.shape[:2]) // 16
    return pixels[: 16 * n_rows, : 16 * n_columns].reshape(n_rows, 16, n_columns, 16, 3).mean(axis=(1, 3))


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (96, 128, 3), np.uint8)


@pytest.mark.parametrize(
    ("signature", "body", "params"),
    [
        ("(float[1, 3, H, W] x) => (float[1, 3, R, C] y)", f"y = {POOL}(x)", {"pixel_scaling": "0..255"}),
        ("(float[N, 3, 96, 128] x) => (float[N, T, 3] y)", TOKENS, {"pixel_scaling": "0..255"}),
        ("(uint8[1, H, W, 3] x) => (float[1, R, C, 3] y)", CHANNELS_LAST, {}),
        (
            "(float[1, 3, H, W] x) => (float[1, 3, H, W] z, float[1, 3, R, C] y)",
            f"z = Neg(x) y = {POOL}(x)",
            {"pixel_scaling": "0..255", "output": "y"},
        ),
    ],
    ids=["feature map", "tokens", "channels last", "two outputs"],
)
def test_onnx_network_gives_each_cell_and_its_position(tmp_path, pixels, signature, body, params):
    extractor = OnnxNetwork(weights=write_onnx_model(tmp_path / "a.onnx", signature, body), **params)
    descriptors, positions = extractor.describe_image(pixels)
    np.testing.assert_allclose(descriptors, average_squares(pixels).reshape(-1, 3), rtol=1e-5)
    np.testing.assert_allclose(positions * (128, 96), [(x, y) for y in range(8, 96, 16) for x in range(8, 128, 16)])


def test_onnx_network_resizes_and_standardizes_for_one_vector(tmp_path, pixels):
    body = "means = GlobalAveragePool(x) y = Flatten(means)"
    path = write_onnx_model(tmp_path / "a.onnx", "(float[1, 3, 32, 32] x) => (float[1, 3] y)", body)
    descriptors, positions = OnnxNetwork(weights=path).describe_image(pixels)
    np.testing.assert_allclose(
        descriptors[0], (pixels.mean(axis=(0, 1)) / 255 - IMAGENET_MEAN) / IMAGENET_STD, atol=0.01
    )
    assert positions.tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("signature", "body", "params", "message"),
    [
        ("(float[1, 9] x) => (float[1, 9] y)", "y = Neg(x)", {}, r"x tensor\(float\) \[1, 9\]. Expected one"),
        (
            "(float[1, 3, H, W] x) => (float[1, 3, H, W] y, float[1, 3, H, W] z)",
            "y = Neg(x) z = Abs(x)",
            {},
            "'y', 'z'",
        ),
        ("(float[4, 3, H, W] x) => (float[4, 3, H, W] y)", "y = Neg(x)", {}, "failed on an input of shape"),
        ("(float[1, 3, H, W] x) => (float y)", "y = ReduceMax<keepdims = 0>(x)", {}, r"has shape \(\)"),
        ("(float[1, 3, H, W] x) => (float[1, T, 3] y)", TOKENS, {"patch_size": 14}, "197 tokens"),
        ("(uint8[1, H, W, 3] x) => (float[1, R, C, 3] y)", CHANNELS_LAST, {"pixel_scaling": "0..1"}, "pixel_scaling"),
        ("(float[1, 3, H, W] x) => (float[1, 3, H, W] y)", "y = Unknown(x)", {}, "Cannot load the ONNX model"),
    ],
)
def test_onnx_network_rejects_an_unsupported_model(tmp_path, signature, body, params, message):
    with pytest.raises(InputError, match=message):
        OnnxNetwork(weights=write_onnx_model(tmp_path / "a.onnx", signature, body), **params)


def test_onnx_network_rejects_corrupt_and_external_data(tmp_path):
    model = onnx.load(write_pooling_model(tmp_path / "a.onnx"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1024, np.float32), "unused"))
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True)
    with pytest.raises(InputError, match="single file"):
        OnnxNetwork(weights=tmp_path / "a.onnx")
    (tmp_path / "a.onnx").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"Cannot load the ONNX model .*a\.onnx"):
        OnnxNetwork(weights=tmp_path / "a.onnx")


def test_onnx_model_finds_its_file_and_refuses_another(videos, tmp_path):
    path = write_pooling_model(tmp_path / "a+b.onnx")
    run_command("extract", videos, tmp_path / "store", "--features", path, "--size", 64)
    run_command("train", tmp_path / "store", tmp_path / "model")
    expected = run_command("predict", tmp_path / "model", tmp_path / "store").stdout
    assert run_command("predict", tmp_path / "model", videos).stdout == expected

    shutil.move(path, tmp_path / "moved.onnx")
    assert "as --weights" in run_command("predict", tmp_path / "model", videos, status=1).stderr
    assert run_command("predict", tmp_path / "model", videos, "--weights", tmp_path / "moved.onnx").stdout == expected
    write_pooling_model(path, size=8)
    assert "other weights" in run_command("predict", tmp_path / "model", videos, status=1).stderr
    run_command("extract", videos, tmp_path / "other", "--features", "onnx", "--weights", path, "--size", 64)
    assert (
        "are not those that the model"
        in run_command("predict", tmp_path / "model", tmp_path / "other", status=1).stderr
    )


def test_frame_function_accepts_three_forms(pixels):
    cells = average_squares(pixels)
    descriptors, positions = FrameFunction(function=average_squares).describe_image(pixels)
    np.testing.assert_allclose(descriptors, cells.reshape(-1, 3))
    np.testing.assert_allclose(positions[9] * (128, 96), (24, 24))
    for result, expected_position in [(cells[0], [0.5, 0.5]), ((cells[0], [[0.25, 1]] * 8), [0.25, 1])]:
        extractor = FrameFunction(function=lambda _, result=result: result, identifier="row")
        assert extractor.describe_image(pixels)[1].tolist() == [expected_position] * 8


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda pixels: pixels[0, 0], r"shape \(3,\)"),
        (lambda pixels: pixels[None], r"shape \(1, 224, 224, 3\)"),
        (lambda pixels: (pixels[0], pixels[0, :, :2]), "Expected fractions"),
        (lambda pixels: (pixels[0], pixels[0, :1, :2]), r"shape \(1, 2\)"),
        (lambda pixels: pixels[:, :, 0], "n_dims = 224"),
    ],
)
def test_frame_function_rejects_an_invalid_result(pixels, function, message):
    with pytest.raises(InputError, match=message):
        FrameFunction(function=function, identifier="invalid").describe_image(pixels)


def test_function_model_requires_the_same_function(videos, tmp_path):
    clips = dhbow.extract(videos, tmp_path / "store", features=["dense", average_squares], crop=(0.1, 0, 0.8, 1))
    assert clips.descriptor_sets == ("dense", "function")
    dhbow.save_model(dhbow.train(clips, dhbow.make_model(clips, n_words=4)), tmp_path / "model")
    model = dhbow.load_model(tmp_path / "model")
    assert dhbow.predict(model, videos, features=average_squares) == dhbow.predict(model, clips)
    with pytest.raises(InputError, match=r"average_squares.*pass that function"):
        dhbow.predict(model, videos)
    with pytest.raises(InputError, match="are not those that the model was trained on"):
        dhbow.predict(model, videos, features=FrameFunction(function=average_squares, identifier="version 2"))
    with pytest.raises(InputError, match="has no name"):
        dhbow.predict(model, videos, features=lambda pixels: pixels)
    with pytest.raises(InputError, match="no effect on stored descriptors"):
        dhbow.predict(model, clips, features=average_squares)


def test_non_finite_descriptors_fail_only_their_video(videos, tmp_path):
    extractor = dhbow.Dense(short_side=64)
    corrupt_frame = next(iter(FrameFunction(function=average_squares).open_video(videos / "bow/actor1_bow.mp4"))).pixels

    def fail_on_one_background(pixels):
        is_same_background = (
            pixels.shape == corrupt_frame.shape and np.abs(pixels[:16] / 1 - corrupt_frame[:16]).mean() < 3
        )
        return average_squares(pixels) * (np.nan if is_same_background else 1)

    with pytest.raises(dhbow.ExtractionError, match=r"actor1_bow\.mp4: .*NaN") as error:
        dhbow.extract(videos / "bow", tmp_path / "store", features=[extractor, fail_on_one_background])
    remaining_videos = [videos / "bow" / name for name in error.value.clips.names]
    expected = dhbow.extract(remaining_videos, tmp_path / "expected", features=[extractor, average_squares])
    assert error.value.clips.hashes == expected.hashes
    assert len(expected) == 2
    dhbow.verify(tmp_path / "store")
