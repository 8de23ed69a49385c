"""Commands that write stores."""

from typing import TYPE_CHECKING, Literal, Unpack

import click

import dhbow
from dhbow.cli.options.annotations import annotation_options
from dhbow.cli.options.cluster import ClusterOptions, cluster_options
from dhbow.cli.options.common import DecodingArguments, decoding_options
from dhbow.cli.options.descriptor_files import ImportArguments, descriptor_file_options
from dhbow.cli.options.ingest import (
    DEFAULT_EXTRACTOR,
    StoreArguments,
    extractor_options,
    store_options,
)
from dhbow.cli.output import print_summary

if TYPE_CHECKING:
    from dhbow.features.base import Extractor


class _ExtractArguments(StoreArguments, DecodingArguments):
    crop: list[float] | None
    dtype: Literal["uint8", "float32"] | None
    preview: str | None


def _print_store_summary(clips: dhbow.Collection) -> None:
    from dhbow.inspection.summary import summarize_store

    print_summary(summarize_store(clips))


def _merge_extractor_params(params: dict[str, object], short_side: int | None, keep_still: bool) -> dict[str, object]:
    """Return the parameters from `--set`, with those that have their own flag."""
    flag_params: dict[str, object] = {}
    if short_side is not None:
        flag_params["short_side"] = short_side
    if keep_still:
        flag_params["keep_still"] = True
    for name, value in flag_params.items():
        if params.get(name, value) != value:
            raise click.UsageError(f"--set {name}={params[name]} conflicts with the option that sets {name}={value}.")
    return params | flag_params


def _select_extractors(
    features: str | None, params: dict[str, object], model_path: str | None, weights: str | None
) -> list[Extractor] | None:
    """Return the extractors that the options specify, or None to let `extract` select its default."""
    from dhbow.features.selection import make_extractors

    if model_path:
        from dhbow.models.sources import restore_model_extractors

        return list(restore_model_extractors(dhbow.load_model(model_path), weights=weights).values())
    if features or params:
        return make_extractors(
            features or DEFAULT_EXTRACTOR, params if weights is None else params | {"weights": weights}
        )
    return None


@click.command()
@click.argument("videos", nargs=-1, required=True)
@click.argument("store")
@extractor_options
@decoding_options
@store_options
@cluster_options
def extract(
    videos: tuple[str, ...],
    store: str,
    features: str | None,
    weights: str | None,
    extractor_params: dict[str, object],
    short_side: int | None,
    keep_still: bool,
    like: str | None,
    execution: ClusterOptions,
    **arguments: Unpack[_ExtractArguments],
) -> None:
    """Extract descriptors from videos into a store.

    VIDEOS are files, or directories that are searched recursively. The name of a video's subdirectory is its label.
    If some videos cannot be decoded, the others are written to STORE and the exit status is 1.
    """
    extractor_params = _merge_extractor_params(extractor_params, short_side, keep_still)
    if like and (features or extractor_params or arguments["crop"]):
        raise click.UsageError("--like cannot be combined with --features, --set, --size, --crop or --keep-still.")
    extractors = _select_extractors(features, extractor_params, like, weights)
    with execution.open_cluster():
        clips = dhbow.extract(videos, store, features=extractors, weights=None if extractors else weights, **arguments)
    _print_store_summary(clips)


@click.command("import")
@click.argument("files", nargs=-1, required=True)
@click.argument("store")
@descriptor_file_options
@store_options
@cluster_options
def import_files(
    files: tuple[str, ...], store: str, execution: ClusterOptions, **arguments: Unpack[ImportArguments]
) -> None:
    """Import other tools' descriptor files into a store.

    FILES are files, or directories that are searched recursively. The name of a file's subdirectory is its label.
    If some files cannot be read, the others are written to STORE and the exit status is 1.

    The built-in formats are STIP, dense trajectories, COLMAP, CSV, workbooks, Parquet, .npy, .npz, .mat, HDF5,
    safetensors, .fvecs and .bvecs.
    """
    with execution.open_cluster():
        clips = dhbow.import_files(files, store, **arguments)
    _print_store_summary(clips)


@click.command()
@click.argument("store")
@click.argument("manifest", nargs=-1, required=True)
@annotation_options
@click.option(
    "--replace",
    is_flag=True,
    help="For clips that the annotation file does not list, clear the fields for which the file has columns.",
)
def label(store: str, manifest: dhbow.AnnotationFile, columns: dict[str, str | None], replace: bool) -> None:
    """Update the labels, groups or splits of a store's clips.

    Each MANIFEST is an annotation file that lists clips of STORE, or a directory with one for each video: a table or
    workbook, a file of BORIS or ELAN, or ActivityNet's JSON. The descriptors are not read or changed.
    """
    _print_store_summary(dhbow.relabel(store, manifest, columns=columns, replace=replace))
