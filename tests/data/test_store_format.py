"""The files of a store: the clip table, scaled descriptors, and access without dhbow."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import dhbow
from dhbow import Clip, Collection, InputError, StorageError, open_collection, write_collection
from dhbow.data.clip_table import ClipTable
from dhbow.data.manifest import read_store
from dhbow.data.schema import ClipInfo, Damage, Span
from dhbow.data.table_files import encode_partition, read_partition
from dhbow.features.origins import make_extractor_from_origin
from dhbow.filesystem.location import Location
from tests.persistence.write_release_fixtures import RELEASED
from tests.support.descriptor_files import read_directory_contents, write_numbered_clips

FORMATS_PAGE = Path(__file__).parents[2] / "docs/formats.md"

TEXT = st.text(st.characters(exclude_categories=()), max_size=4)  # includes surrogates
SECONDS = st.floats(0, 1e6)
LABELS = st.text(max_size=4) | st.integers() | st.booleans() | st.sampled_from([0.0, 1.0, 2.5])
CLIP_INFOS = st.builds(
    ClipInfo,
    name=TEXT.filter(lambda name: json.loads(json.dumps(name)) == name),
    labels=st.lists(LABELS, max_size=2).map(tuple),
    group=st.none() | LABELS,
    split=st.none() | LABELS,
    duration=st.none() | SECONDS,
    frame_size=st.none() | st.tuples(st.integers(1, 9999), st.integers(1, 9999)),
    hash=st.none(),
    source=st.none() | st.just("0123abcd"),
    spans=st.none() | st.lists(st.builds(Span, SECONDS, SECONDS, LABELS), max_size=2).map(tuple),
    damage=st.lists(st.builds(Damage, SECONDS, SECONDS, st.just("truncated")), max_size=2).map(tuple),
    clock_offset=SECONDS,
    frame_rate=st.none() | SECONDS,
)


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr("dhbow.data.store_contents.MAX_PARTITION_CLIPS", 5)


@pytest.fixture
def store(clips, tmp_path):
    clips.save(tmp_path / "store")
    return tmp_path / "store"


def edit_manifest(store, edit):
    document = json.loads((store / "zarr.json").read_text())
    edit(document["attributes"]["dhbow"])
    (store / "zarr.json").write_text(json.dumps(document))


def check_documented_recipe(store, monkeypatch, uses_xarray=True):
    section = FORMATS_PAGE.read_text().split("### Reading a store without dhbow")[1].split("\n#")[0]
    zarr_recipe, xarray_recipe = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    monkeypatch.chdir(store.parent)
    variables = {}
    exec(zarr_recipe, variables)
    clips = open_collection(store)
    assert variables["names"] == clips.names.tolist()
    assert list(map(tuple, variables["labels"])) == clips.label_sets
    np.testing.assert_array_equal(variables["descriptors"].compute(), clips.get_rows().read(), strict=True)
    if uses_xarray:
        expected_segments = variables["segments"]
        exec(xarray_recipe, variables)
        for segment, expected in zip(variables["segments"], expected_segments, strict=True):
            np.testing.assert_allclose(segment.compute(), expected.compute(), rtol=1e-6)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(CLIP_INFOS, min_size=1, max_size=6))
def test_partition_round_trips_values_and_types(tmp_path_factory, infos):
    directory = Location.from_path(tmp_path_factory.mktemp("partition"))
    files = encode_partition(directory, ClipTable.from_infos(infos))
    files.write(directory)
    assert repr(read_partition(directory, len(infos), files.checksum).make_infos()) == repr(infos)


def test_partition_columns_never_change(tmp_path):
    infos = [
        ClipInfo("a", ("run", 2), 1, "train", 4.0, (32, 24), None, "34", (Span(0.0, 1.5, "wave"),)),
        ClipInfo("b", damage=(Damage(2.0, 3.0, "truncated"),), clock_offset=0.5, frame_rate=25.0),
    ]
    directory = Location.from_path(tmp_path)
    encode_partition(directory, ClipTable.from_infos(infos)).write(directory)
    partition = zarr.open_group(tmp_path, mode="r")
    assert partition.attrs["categories"] == {
        "clock_offset": [0.0, 0.5],
        "damage": [[], [[2.0, 3.0, "truncated"]]],
        "frame_rate": [None, 25.0],
        "frame_size": [[32, 24], None],
        "group": [1, None],
        "labels": [["run", 2], []],
        "spans": [[[0.0, 1.5, "wave"]], None],
        "split": ["train", None],
    }
    expected_columns = dict.fromkeys(partition.attrs["categories"], (0, 1))
    expected_columns |= {"name": ["a", "b"], "source": ["34", ""], "duration": [4.0, np.nan]}
    np.testing.assert_equal({name: array[:].tolist() for name, array in partition.arrays()}, expected_columns)
    assert set(expected_columns) == set(ClipInfo._fields) - {"hash"}


def test_open_collection_detects_any_corrupt_table_file(store):
    files = [*store.glob("table-*/zarr.json"), *store.glob("table-*/*/c.0")]
    assert len(files) >= 7
    for file in files:
        content = file.read_bytes()
        for corrupt_content in (content[:-1], content[:20] + bytes([content[20] ^ 1]) + content[21:], None):
            file.unlink()
            if corrupt_content is not None:
                file.write_bytes(corrupt_content)
            with pytest.raises(StorageError, match=r"store/table-\w+.* is (corrupt|missing)"):
                open_collection(store)
        file.write_bytes(content)


def test_overwrite_replaces_a_store_with_a_corrupt_table(clips, store):
    next(store.glob("table-*/name/c.0")).write_bytes(b"")
    clips.save(store, overwrite=True)
    assert dhbow.verify(store) == []
    assert len(list(store.iterdir())) == 3


def test_verify_reports_a_column_without_metadata(store):
    (file,) = store.glob("table-*/name/zarr.json")
    file.unlink()
    assert dhbow.verify(store) == [f"{file} is missing or invalid."]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=3), "format 3"),
        (lambda manifest: manifest.update(sets={}), "no descriptor set"),
        (lambda manifest: manifest["sets"]["default"].update(dtype="object"), "corrupt store manifest"),
        (lambda manifest: manifest["sets"]["default"].update(scale=0.5), "requires uint8"),
        (lambda manifest: manifest["sets"]["default"].update(segments=[]), "outside its segment"),
        (lambda manifest: manifest["sets"]["default"]["segments"][0].update(name="../a"), "not a valid directory"),
        (lambda manifest: manifest["sets"]["default"]["segments"][0].update(rows=9), "outside its segment"),
        (lambda manifest: manifest["table"][0].update(name="../a"), "not a valid directory"),
        (lambda manifest: manifest["table"][0].update(clips=35), "corrupt store manifest"),
    ],
)
def test_open_collection_rejects_an_invalid_manifest(store, edit, message):
    edit_manifest(store, edit)
    with pytest.raises(StorageError, match=message):
        open_collection(store)


@pytest.mark.usefixtures("small_partitions")
def test_edits_rewrite_only_the_partitions_that_change(tmp_path):
    store = tmp_path / "store"
    write_collection([Clip(np.full((1, 2), index), labels="a") for index in range(17)], store)
    open_clips = open_collection(store)
    partitions = set(store.glob("table-*"))
    assert len(partitions) == 4

    (tmp_path / "labels.csv").write_text("clip,label,group\n6,b,anna\n")
    dhbow.relabel(store, tmp_path / "labels.csv")
    assert len(partitions & set(store.glob("table-*"))) == 3
    write_collection([np.full((1, 2), index) for index in range(17, 21)], store, append=True)
    assert len(partitions & set(store.glob("table-*"))) == 2

    clips = open_collection(store)
    assert clips.names.tolist() == list(map(str, range(21)))
    assert clips.labels.tolist() == [*"aaaaaab", *"a" * 10, *[None] * 4]
    assert clips.groups.tolist() == [None] * 6 + ["anna"] + [None] * 14
    assert clips.get_rows().read()[:, 0].tolist() == list(range(21))
    assert dhbow.verify(store) == []
    assert open_clips.labels.tolist() == ["a"] * 17
    assert open_clips.names[16] == "16"


def test_read_store_retries_if_another_job_has_committed(store, clips, tmp_path):
    stale_document = json.loads((store / "zarr.json").read_text())
    (tmp_path / "labels.csv").write_text(f"clip,label\n{clips.names[0]},new\n")
    dhbow.relabel(store, tmp_path / "labels.csv")
    assert read_store(Location.from_path(store), stale_document).table.get_column("labels")[0] == ("new",)


@pytest.mark.usefixtures("small_partitions")
@pytest.mark.filterwarnings("error")
def test_recipe_skips_rows_that_belong_to_no_clip(tmp_path, monkeypatch):
    monkeypatch.setattr("dhbow.ingest.store_builder._FULL_SIZE_TASK_COUNT", 1)
    directory = write_numbered_clips(tmp_path / "in", range(7))
    store = tmp_path / "clips.zarr"
    dhbow.import_files(directory, store)
    # A compressed copy is recognized as a moved clip only after its rows have been written.
    np.savez_compressed(directory / "a/copy.npz", np.load(directory / "a/04.npy"))
    (directory / "a/04.npy").unlink()
    np.save(directory / "a/empty.npy", np.empty((0, 4), np.float32))
    clips = dhbow.import_files(write_numbered_clips(directory, [8, 9]), store, append=True)
    assert sum(zarr.open_array(path).shape[0] for path in store.glob("*/descriptors")) > clips.n_rows
    check_documented_recipe(store, monkeypatch)


@pytest.mark.parametrize("features", ["dense", "stip", "trajectories"])
def test_extract_stores_scaled_uint8(videos, tmp_path, monkeypatch, features):
    video = next(videos.glob("walk/*"))
    clips = dhbow.extract(video, tmp_path / "clips.zarr", features=features)
    exact_clips = dhbow.extract(video, tmp_path / "exact", features=features, dtype="float32")
    assert clips[0].dtype == np.float32
    assert clips.origin == exact_clips.origin
    assert 0 < np.abs(clips[0] - exact_clips[0]).max() <= 0.5 / 255 + 1e-7
    assert clips.hashes == Collection.from_arrays([clips[0]], positions=[clips.positions(0)]).hashes

    copied_clips = clips.save(tmp_path / "copy")
    assert copied_clips.hashes == clips.hashes
    for name, dtype in {"clips.zarr": np.uint8, "copy": np.uint8, "exact": np.float32}.items():
        assert zarr.open_array(next((tmp_path / name).glob("*/descriptors"))).dtype == dtype
    roots = dhbow.SignedRoot().fit_transform(clips)
    np.testing.assert_array_equal(roots.save(tmp_path / "roots")[0], np.sqrt(clips[0]))
    check_documented_recipe(tmp_path / "clips.zarr", monkeypatch)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_predict_rounds_videos_as_the_training_store_did(videos, tmp_path, dtype):
    clips = dhbow.extract(videos, tmp_path / "store", dtype=dtype)
    dhbow.save_model(dhbow.train(clips, dhbow.VLAD(4, random_state=0)), tmp_path / "model")
    model = dhbow.load_model(tmp_path / "model")
    assert dhbow.predict(model, videos) == dhbow.predict(model, clips)


def test_append_never_rounds_values_that_a_user_gives(videos, tmp_path):
    store = tmp_path / "store"
    clips = dhbow.extract(next(videos.glob("walk/*")), store)
    with pytest.raises(InputError, match="Clip '1' has values that would be rounded"):
        write_collection([Clip(clips[0] * np.float32(0.9), positions=clips.positions(0))], store, append=True)
    with pytest.raises(InputError, match=r"of 396 scaled uint8 values .* have 396 float32 values"):
        dhbow.extract(videos / "bow", store, append=True, dtype="float32")
    clips = write_collection([Clip(clips[0], positions=clips.positions(0))], store, append=True)
    assert clips.hashes[0] == clips.hashes[1]


def test_extract_stores_a_subclass_of_an_extractor_exactly(videos, tmp_path):
    class ScaledDense(dhbow.Dense):
        name = "scaled-dense"

        def describe_sequence(self, frames, n_threads):
            return ((-9 * rows, positions) for rows, positions in super().describe_sequence(frames, n_threads))

    video = next(videos.glob("walk/*"))
    assert dhbow.extract(video, tmp_path / "store", features=ScaledDense())[0].min() < -1
    with pytest.raises(InputError, match="requires an extractor that sets `max_value`"):
        dhbow.extract(video, tmp_path / "other", features=ScaledDense(), dtype="uint8")


@pytest.mark.parametrize("name", ["clips", "recordings", "dense"])
def test_append_migrates_a_format_1_store(tmp_path, monkeypatch, name):
    shutil.unpack_archive(RELEASED / "0.4.0.zip", tmp_path / "release")
    store = (tmp_path / f"release/{name}.zarr").rename(tmp_path / "clips.zarr")
    released_files = read_directory_contents(store)
    old_clips = open_collection(store)
    assert read_directory_contents(store) == released_files

    positions = old_clips.positions(0) if old_clips.has_positions else None
    write_collection([Clip(old_clips[0], name="new", positions=positions)], store, append=True)
    clips = open_collection(store)
    assert read_store(Location.from_path(store)).format_version == 2
    assert repr(clips.infos[:-1].tolist()) == repr(old_clips.infos.tolist())
    assert clips.schema == old_clips.schema
    assert clips.hashes[-1] == old_clips.hashes[0]
    del released_files[Path("zarr.json")]
    assert released_files.items() <= read_directory_contents(store).items()
    assert dhbow.verify(store) == []
    check_documented_recipe(store, monkeypatch, uses_xarray=False)


def test_released_model_and_store_accept_new_extractions(videos, tmp_path):
    shutil.unpack_archive(RELEASED / "0.4.0.zip", tmp_path)
    model = dhbow.load_model(tmp_path / "dense.model")
    old_clips = open_collection(tmp_path / "dense.zarr")
    extended_clips = dhbow.extract(videos, tmp_path / "dense.zarr", append=True)
    assert extended_clips.schema == old_clips.schema

    extractor = make_extractor_from_origin(model[0].origin_)
    assert dhbow.extract(videos, tmp_path / "new.zarr", features=extractor).schema.scale
    expected_labels = [prediction.label for prediction in dhbow.predict(model, videos)]
    assert [prediction.label for prediction in dhbow.predict(model, tmp_path / "new.zarr")] == expected_labels
