"""Parsing and validation of option values."""

import pytest

import dhbow
from dhbow.cli.main import cli
from dhbow.registry import EXTRACTORS
from tests.support.commands import run_command


def parse_options(command_name, *options):
    return cli.commands[command_name].make_context(command_name, ["input", "output", *options]).params


def test_set_parses_json_values_and_keeps_other_strings():
    assignments = ["short-side=64", "rate=12.5", "keep_still=true", "scales=[1, 2]", "weights=a=b.npz"]
    params = parse_options("extract", *(f"--set={assignment}" for assignment in assignments))["extractor_params"]
    assert params == {"short_side": 64, "rate": 12.5, "keep_still": True, "scales": [1, 2], "weights": "a=b.npz"}


def test_features_accepts_an_extractor_registered_after_import(monkeypatch):
    monkeypatch.setitem(EXTRACTORS._targets, "custom", "example_plugin:CustomExtractor")
    assert parse_options("extract", "--features", "custom")["features"] == "custom"


@pytest.mark.parametrize("features", ["dense", "dinov2", "stip", "trajectories"])
def test_size_and_set_configure_each_extractor(features, tmp_path, monkeypatch):
    extractors = []

    def record_extractor(videos, store, *, features, **_):
        extractors.append(features)
        return dhbow.Collection.from_arrays([[[1.0]]])

    monkeypatch.setattr(dhbow, "extract", record_extractor)
    run_command("extract", tmp_path, tmp_path / "store", "--features", features, "--size", 64, "--set", "rate=10")
    assert extractors == [[EXTRACTORS.load_class(features)(short_side=64, rate=10)]]


@pytest.mark.parametrize(("text", "expected"), [("64x48", [64, 48]), ("1,2,3.5", [1, 2, 3.5]), ("extent", "extent")])
def test_extent_accepts_numbers_or_a_name(text, expected):
    assert parse_options("import", "--extent", text)["extent"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set rate", "'rate' must have the form NAME=VALUE"),
        ("--column label", "'label' must have the form FIELD=NAME"),
        ("--crop 1,2,3", "'1,2,3' must be the left, top, width and height"),
        ("--features sift", "'sift' is not one of 'dense', 'dinov2', "),
        ("--size 64 --set short_side=72", "--set short_side=72 conflicts with"),
        ("--like model --size 64", "--like cannot be combined with"),
        ("--performance-report report.html", "--performance-report requires --workers or --scheduler"),
    ],
)
def test_extract_rejects_invalid_options(tmp_path, options, message):
    assert message in run_command("extract", tmp_path, tmp_path / "store", *options.split(), status=2).stderr
