"""Tests of --config, --verbose and --quiet, and of progress in a log file."""

import json
import logging
import tomllib

import pytest

import dhbow
from dhbow.parallel import progress
from tests.support.commands import run_command


@pytest.fixture
def store(clips, tmp_path):
    path = tmp_path / 'clips "é".zarr'
    clips.save(path)
    return path


def test_config_applies_common_keys_then_the_table_then_the_flags(store, tmp_path):
    config = tmp_path / "experiment.toml"
    common_keys = "words = 4\nlevels = 3\nC = 2\npyramid = false\nunit_length = true\nfolds = 2\n"
    config.write_text(f"{common_keys}[train]\nlevels = 2\nrho = 2.0\n[evaluate]\nseed = 9", "utf-8-sig")
    run_command("train", store, tmp_path / "model", "--config", config, "--words", 5)
    run_command(
        "train",
        store,
        tmp_path / "expected",
        "--words=5",
        "--levels=2",
        "--rho=2",
        "-C2",
        "--no-pyramid",
        "--unit-length",
    )
    assert (tmp_path / "model").read_bytes() == (tmp_path / "expected").read_bytes()


def test_config_gives_repeated_options_as_lists_or_tables(store, tmp_path, clips):
    labels = tmp_path / "labels.csv"
    labels.write_text(f"Film,Was,start\n{clips.names[0]},new,3\n")
    config = tmp_path / "experiment.toml"
    config.write_text('column = {video = "Film", label = "Was"}\nignore-column = ["start"]')
    run_command("label", store, labels, "--config", config)
    assert dhbow.open_collection(store).labels[0] == "new"


def test_evaluate_writes_the_config_that_repeats_it(store, tmp_path):
    options = ("--encoder", "bow,vlad", "--words", 3, "--no-pyramid", "--protocol", "groups", "--folds", 2, "-C", 0.5)
    run_command("evaluate", store, "--out", tmp_path / "first", *options)
    config = tmp_path / "first/repeat.toml"
    assert tomllib.loads(config.read_text("utf-8"))["evaluate"]["store"] == str(store)
    assert "words = 3" in (tmp_path / "first/report.html").read_text("utf-8")
    run_command("evaluate", "--config", config, "--out", tmp_path / "second")
    for name in ("predictions.csv", "repeat.toml"):
        assert (tmp_path / "second" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()
    assert json.loads((tmp_path / "second/results.json").read_text())["config"] == config.read_text("utf-8")

    dhbow.evaluate(dhbow.open_collection(store), dhbow.BoW(3), out=tmp_path / "first", overwrite=True)
    assert tomllib.loads(config.read_text("utf-8")) == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"word = 4", "has the unknown option 'word'. Did you mean 'words'?"),
        (b"[train]\nfolds = 2", "The table [train] of"),
        (b"[trian]\nwords = 2", "unknown option 'trian'"),
        (b"max-rows = 1\nmax_rows = 2", "sets the option 'max-rows' twice"),
        (b"words = 4.5", "'4.5' is not a valid integer"),
        (b"words = true", "'true' is not a valid integer"),
        (b"words: 4", "is not valid TOML"),
        (b"encoder = '\xff'", "is not valid TOML"),
    ],
)
def test_invalid_config_is_a_usage_error(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    assert message in run_command("train", "store", "model", "--config", tmp_path / "a.toml", status=2).stderr


def test_verbose_adds_stages_and_quiet_removes_messages(store, tmp_path):
    arguments = ("evaluate", store, "--out", tmp_path / "out", "--overwrite", "--words", 3, "--levels", 2)
    default, verbose, quiet = (run_command(*arguments, *flags) for flags in ([], ["-v"], ["-q"]))
    assert default.stdout == verbose.stdout == quiet.stdout
    assert "Protocol" in default.stderr
    for stage in ("Fitting HBoW on", "Level 2 of 2: 3 words", "Fitting LinearSVM on 24 clips of 3 classes"):
        assert (stage in default.stderr, stage in verbose.stderr) == (False, True)
    assert "Protocol" not in quiet.stderr
    assert "Report" not in quiet.stderr
    assert logging.getLogger("dhbow").level == logging.NOTSET
    assert "cannot be combined" in run_command(*arguments, "-v", "-q", status=2).stderr


def test_progress_is_written_as_plain_lines_to_a_file(monkeypatch, capsys):
    def run_nested_stages():
        with dhbow.show_progress(), progress.open_progress_bar("all_levels", 1) as outer_bar:
            with progress.open_progress_bar("level", 2) as inner_bar:
                inner_bar.update()
            outer_bar.update()
        return capsys.readouterr().err

    assert run_nested_stages() == ""
    monkeypatch.setattr(progress, "_LINE_INTERVAL_SECONDS", 1e-9)
    lines = run_nested_stages().split("\n")
    assert [line.partition(",")[0] for line in lines] == ["level: 50%", "all levels: 100%", ""]
