"""Arrays that another program has rewritten raise an error, and are never read as wrong values."""

import json

import pytest
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, TransposeCodec, ZstdCodec

import dhbow

REWRITES = {
    "byte order": lambda array: {"serializer": BytesCodec(endian="big"), "compressors": Crc32cCodec()},
    "transposed": lambda array: {
        "filters": TransposeCodec(order=range(array.ndim)[::-1]),
        "compressors": Crc32cCodec(),
    },
    "compressed": lambda array: {"compressors": ZstdCodec()},
    "column chunks": lambda array: {"chunks": (1,) * array.ndim, "compressors": Crc32cCodec()},
}


def rewrite_array(path, get_options):
    array = zarr.open_array(path, mode="r")
    options = {"chunks": array.chunks, "attributes": dict(array.attrs)} | get_options(array)
    zarr.create_array(path, data=array[:], overwrite=True, **options)


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("array_name", ["descriptors", "positions"])
def test_read_rejects_a_rewritten_store_array(clips, tmp_path, array_name, rewrite):
    clips[:1].save(tmp_path / "store")
    rewrite_array(next(tmp_path.glob(f"store/*/{array_name}")), REWRITES[rewrite])
    with pytest.raises(dhbow.StorageError, match="another program has rewritten the array"):
        dhbow.open_collection(tmp_path / "store")[0]
    (message,) = dhbow.verify(tmp_path / "store")
    assert "another program has rewritten the array" in message


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("open_vectors", [dhbow.load_vectors, dhbow.verify])
def test_open_rejects_rewritten_vectors(clips, tmp_path, open_vectors, rewrite):
    dhbow.BoW(4).fit(clips).transform_to(clips[:3], tmp_path / "out")
    rewrite_array(tmp_path / "out", REWRITES[rewrite])
    with pytest.raises(dhbow.StorageError, match="another program has rewritten the array"):
        open_vectors(tmp_path / "out")


def test_load_vectors_rejects_a_rewritten_sparse_array(clips, tmp_path):
    dhbow.BoW(4, sparse_output=True).fit(clips).transform_to(clips, tmp_path / "out")
    rewrite_array(tmp_path / "out/data", REWRITES["byte order"])
    with pytest.raises(dhbow.StorageError, match="data has byte order big"):
        dhbow.load_vectors(tmp_path / "out")


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("modify_names", [lambda names: names[1:], lambda names: None])
def test_load_vectors_rejects_inconsistent_names(clips, tmp_path, is_sparse, modify_names):
    dhbow.BoW(4, sparse_output=is_sparse).fit(clips).transform_to(clips, tmp_path / "out")
    document = json.loads((tmp_path / "out/zarr.json").read_text())
    document["attributes"]["names"] = modify_names(document["attributes"]["names"])
    (tmp_path / "out/zarr.json").write_text(json.dumps(document))
    with pytest.raises(dhbow.StorageError, match="names, shape and data types disagree"):
        dhbow.load_vectors(tmp_path / "out")


def test_verify_reports_an_array_without_metadata(clips, tmp_path):
    clips.save(tmp_path / "store")
    (metadata_path,) = tmp_path.glob("store/*/positions/zarr.json")
    metadata_path.unlink()
    assert dhbow.verify(tmp_path / "store") == [f"{metadata_path} is missing or invalid."]
