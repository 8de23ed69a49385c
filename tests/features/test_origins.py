import json
import math

import numpy as np
import pytest

import dhbow
from dhbow import Dense, Stip, Trajectories
from dhbow.features.origins import make_extractor, make_extractor_from_origin, make_origin

DENSE_BASE_PARAMS = {"short_side": 120, "rate": 10.0, "still_speed": 0.25, "least_speed": 0.2, "least_boundary": 0.2}
TUBE_CHANNELS = {"hog": (0, 96), "hof": (96, 204), "mbhx": (204, 300), "mbhy": (300, 396)}


# Users' stores and models contain these names and values. A change makes their models unusable on videos.
@pytest.mark.parametrize(
    ("extractor", "name", "params", "channels"),
    [
        (
            Dense(),
            "dense",
            DENSE_BASE_PARAMS
            | {"cell_ticks": 2, "n_sizes": 2, "n_lengths": 2, "most_tubes": 24, "affine_camera": True},
            TUBE_CHANNELS,
        ),
        (
            Dense(cell_ticks=5, n_sizes=1, n_lengths=1, most_tubes=0, affine_camera=False),
            "dense",
            DENSE_BASE_PARAMS,
            TUBE_CHANNELS,
        ),
        (
            Dense(cell_ticks=5, n_sizes=1, n_lengths=1, affine_camera=False, keep_still=True, crop=(0, 0, 0.5, 1)),
            "dense",
            DENSE_BASE_PARAMS | {"crop": [0.0, 0.0, 0.5, 1.0], "most_tubes": 24, "keep_still": True},
            TUBE_CHANNELS,
        ),
        (
            Stip(),
            "stip",
            {"short_side": 120, "rate": 25.0, "n_levels": 3, "threshold": 1e-9},
            {"hog": (0, 72), "hof": (72, 162)},
        ),
        (Trajectories(), "trajectories", {"short_side": 240, "rate": 25.0, "n_scales": 8}, TUBE_CHANNELS),
    ],
    ids=["dense", "dense-implicit", "dense-cropped", "stip", "trajectories"],
)
def test_origin_of_a_built_in_extractor_is_stable(extractor, name, params, channels):
    origin = {"extractor": name, "version": 1, "settings": params}
    assert json.dumps(make_origin(extractor), sort_keys=True) == json.dumps(origin, sort_keys=True)
    assert make_extractor_from_origin(origin) == extractor
    assert extractor.channels == channels


@pytest.mark.parametrize("extractor", [Dense(), Dense(n_sizes=1, cell_ticks=5), Stip(n_levels=2), Trajectories(99)])
def test_origin_round_trips(extractor):
    assert make_extractor_from_origin(make_origin(extractor)) == extractor


@pytest.mark.parametrize(
    ("name", "value"), [("keep_still", 1), ("rate", 12), ("most_tubes", True), ("least_speed", math.inf)]
)
def test_origin_preserves_the_type_of_a_parameter(name, value):
    assert repr(make_origin(Dense(**{name: value}))["settings"][name]) == repr(value)


def test_origin_has_an_int_for_a_numpy_integer():
    assert json.dumps(make_origin(Stip(np.int64(64)))) == json.dumps(make_origin(Stip(64)))


@pytest.mark.parametrize(
    ("origin", "message"),
    [
        (None, "no extractor computed them"),
        ({"imported": "stip"}, "no extractor computed them"),
        ({"extractor": "sift", "version": 1, "settings": {}}, "'sift' is not registered"),
        (make_origin(Stip()) | {"version": 2}, r"'stip' \(version 1\) has another version or other parameters"),
        (make_origin(Stip()) | {"settings": {"n_octaves": 2}}, "other parameters"),
        (make_origin(Stip()) | {"settings": {}}, "other parameters"),
        ({"extractor": "stip", "version": 1}, "other parameters"),
    ],
)
def test_make_extractor_from_origin_rejects_an_unsupported_origin(origin, message):
    with pytest.raises(dhbow.InputError, match=f"Cannot extract the model's features .*{message}"):
        make_extractor_from_origin(origin)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("sift", {}, "`features='sift'` must be one of 'dense', 'dinov2', 'function', 'onnx', 'stip', 'trajectories'"),
        ("stip", {"n_scales": 2}, "'stip' has no parameter 'n_scales'. Expected one of short_side"),
        ("stip", {"short_side": 32, "n_levels": 4}, "`n_levels=4` must be an integer >= 1 and <= 3"),
        ("dense", {"short_side": 100.5}, "`short_side=100.5` must be an integer"),
        ("dense", {"least_boundary": math.nan}, "`least_boundary=nan` must be a number >= 0 and <= 1"),
        ("dense", {"crop": (0.5, 0, 0.6, 1)}, "must be the left, top, width and height"),
        ("trajectories", {"rate": "fast"}, "`rate='fast'` must be a number"),
    ],
)
def test_make_extractor_rejects_invalid_parameters(name, params, message):
    with pytest.raises(dhbow.InputError, match=message):
        make_extractor(name, params)
