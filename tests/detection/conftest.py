import pytest

from tests.support.commands import run_command


@pytest.fixture(scope="session")
def trained_directory(recordings, tmp_path_factory):
    """A directory with a "store" of the recordings and a "model" that was trained on it."""
    directory = tmp_path_factory.mktemp("trained")
    extraction = run_command("extract", recordings, directory / "store", "--manifest", recordings / "labels.csv")
    assert "bow (8), wave (8)" in extraction.stdout
    training = run_command("train", directory / "store", directory / "model", "--words", 100)
    assert "windows" in training.stdout
    return directory
