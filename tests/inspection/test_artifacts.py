"""Dispatch of `summarize` and `verify` on the type of artifact."""

import pytest

import dhbow
from dhbow.filesystem.artifacts import detect_artifact_kind
from dhbow.filesystem.location import Location
from dhbow.filesystem.outputs import FORMAT_VERSIONS
from dhbow.inspection.summary import summarize


@pytest.fixture(scope="module")
def artifact_directory(clips, tmp_path_factory):
    directory = tmp_path_factory.mktemp("artifacts")
    encoder = dhbow.BoW(codebooks=clips[0][:4]).fit(clips)
    clips.save(directory / "store")
    encoder.transform_to(clips, directory / "vectors")
    dhbow.save_model(encoder, directory / "model")
    (directory / "empty").mkdir()
    (directory / "corrupt").mkdir()
    (directory / "corrupt/zarr.json").write_text("{")
    return directory


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("store", "store"),
        ("vectors", "vectors"),
        ("model", "model"),
        ("corrupt", "store"),
        ("empty", None),
        ("missing", None),
    ],
)
def test_detect_artifact_kind_classifies_a_path(artifact_directory, name, expected):
    assert detect_artifact_kind(Location.from_path(artifact_directory / name))[0] == expected


@pytest.mark.parametrize("name", ["store", "vectors", "model"])
def test_inspection_accepts_each_artifact(artifact_directory, name):
    assert summarize(artifact_directory / name)["kind"] == f"{name}, format {FORMAT_VERSIONS[name]}"
    assert dhbow.verify(artifact_directory / name) == []


@pytest.mark.parametrize("inspect", [summarize, dhbow.verify])
@pytest.mark.parametrize("name", ["store", "vectors"])
def test_inspection_reads_the_root_metadata_once(artifact_directory, monkeypatch, name, inspect):
    read_paths = []
    original_read = Location.read

    def record_read(location):
        read_paths.append(location.display_path)
        return original_read(location)

    monkeypatch.setattr(Location, "read", record_read)
    inspect(artifact_directory / name)
    assert read_paths.count(f"{artifact_directory / name}/zarr.json") == 1


@pytest.mark.parametrize("inspect", [summarize, dhbow.verify])
@pytest.mark.parametrize(
    ("name", "message"), [("missing", "does not exist"), ("empty", "is not a dhbow store"), ("corrupt", "is corrupt")]
)
def test_inspection_rejects_other_paths(artifact_directory, name, message, inspect):
    with pytest.raises(dhbow.StorageError, match=message):
        inspect(artifact_directory / name)


def test_inspection_accepts_parquet_vectors(clips, tmp_path):
    path = tmp_path / "vectors.parquet"
    dhbow.VLAD(4).fit(clips).transform_to(clips, path)
    assert summarize(path)["vectors"] == "36 x 48 float32"
    assert dhbow.verify(path) == []
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert len(dhbow.verify(path)) == 1
