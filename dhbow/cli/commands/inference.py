"""Commands that apply or export a trained model."""

from typing import TYPE_CHECKING, Unpack, cast

import click

import dhbow
from dhbow.cli.options.cluster import ClusterOptions, cluster_options
from dhbow.cli.options.common import (
    DecodingArguments,
    decoding_options,
    output_format_option,
    overwrite_option,
    weights_option,
)
from dhbow.cli.options.descriptor_files import FileArguments, model_file_options
from dhbow.cli.options.parsing import POSITIVE_INTEGER, parse_names
from dhbow.cli.output import OutputFormat, print_output_path, print_rows, print_summary

if TYPE_CHECKING:
    from dhbow.ingest.import_plan import FileOptions


class _InputArguments(DecodingArguments, FileArguments):
    """The values of `decoding_options` and `model_file_options`."""


def _select_file_options(arguments: _InputArguments) -> FileOptions:
    """Return the options for descriptor files that were given. An empty value turns off that of the training files."""
    values = {name: value for name, value in arguments.items() if name in FileArguments.__required_keys__}
    return cast(
        "FileOptions", {name: None if value == "" else value for name, value in values.items() if value is not None}
    )


@click.command()
@click.argument("model")
@click.argument("store")
@click.argument("out")
@click.option(
    "--classes",
    metavar="NAMES",
    callback=parse_names,
    show_default="the model's classes",
    help="Comma-separated class names, in the order in which a LIBSVM file numbers them from 1.",
)
@overwrite_option
@cluster_options
def encode(
    model: str, store: str, out: str, classes: list[str] | None, overwrite: bool, execution: ClusterOptions
) -> None:
    """Write one vector per clip of a store.

    MODEL encodes the clips of STORE. The extension of OUT selects the format: .zarr, .parquet, .npy, .npz or
    .libsvm. A name without an extension is written as Zarr. An interrupted job resumes when it is run again.
    """
    from dhbow.filesystem.location import Location
    from dhbow.models.sources import open_store_for_model
    from dhbow.models.vectorizer import Vectorizer
    from dhbow.persistence.vector_formats import select_vector_format

    select_vector_format(Location.from_path(out))  # before the cluster starts
    pipeline = dhbow.load_model(model)
    clips = open_store_for_model(pipeline, Location.from_path(store))
    vectorizer = Vectorizer(pipeline)
    with execution.open_cluster():
        vectorizer.write(clips, out, overwrite, classes)
    print_summary({"vectors": f"{len(clips)} x {vectorizer.count_features()} float32"})


@click.command()
@click.argument("model")
@click.argument("out")
@overwrite_option
def codebooks(model: str, out: str, overwrite: bool) -> None:
    """Export a model's words or mixtures as NumPy arrays.

    OUT is a .npz file. The name and shape of each array are printed.
    """
    arrays = dhbow.save_codebooks(dhbow.load_model(model), out, overwrite=overwrite)
    # A scalar has no shape, so its value is printed.
    print_summary({name: " x ".join(map(str, array.shape)) or str(array) for name, array in arrays.items()})


@click.command()
@click.argument("model")
@click.argument("source", metavar="FILES_OR_STORE")
@click.option(
    "--top", type=POSITIVE_INTEGER, metavar="N", default=1, show_default=True, help="Number of classes per clip."
)
@weights_option
@decoding_options
@model_file_options
@output_format_option
@cluster_options
def predict(
    model: str,
    source: str,
    top: int,
    weights: str | None,
    output_format: OutputFormat,
    execution: ClusterOptions,
    **arguments: Unpack[_InputArguments],
) -> None:
    """Classify videos, descriptor files or the clips of a store.

    The highest-scoring classes of each clip are printed with their scores. A clip without descriptors, such as one
    without motion, gets no label. If some files cannot be read, the exit status is 1.
    """
    from dhbow.models.sources import has_extractor

    pipeline = dhbow.load_model(model)
    with execution.open_cluster():
        predictions = dhbow.predict(
            pipeline,
            source,
            top=top,
            scratch=execution.scratch_directory,
            weights=weights,
            frame_rate=arguments["frame_rate"],
            max_lost=arguments["max_lost"],
            **_select_file_options(arguments),
        )
    rows = [(row.clip, row.label, row.score) for row in predictions if row.error is None]
    print_rows(("clip", "label", "score"), rows, output_format)
    if errors_by_name := {row.clip: row.error for row in predictions if row.error}:
        error_class = dhbow.ExtractionError if has_extractor(pipeline) else dhbow.ImportingError
        raise error_class(errors_by_name, None)


@click.command()
@click.argument("model")
@click.argument("sources", metavar="VIDEOS_OR_STORE...", nargs=-1, required=True)
@click.option(
    "--out",
    metavar="DIR",
    show_default="none",
    help="Directory in which to also write the tables, the probabilities, a review page and subtitles.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="PROBABILITY",
    show_default="as selected in training",
    help="Probability above which a class is favored over the background. A lower one gives more segments.",
)
@click.option(
    "--min-duration",
    type=click.FloatRange(0),
    metavar="SECONDS",
    default=0,
    show_default=True,
    help="Duration below which a segment is omitted.",
)
@click.option(
    "--time-bin",
    type=float,
    metavar="SECONDS",
    show_default="the entire recording",
    help="Length of the time bins for which each label's count, duration and latency are given.",
)
@click.option(
    "--no-video-copies",
    is_flag=True,
    help="Write no small copies of the videos that browsers cannot play. The review page then lacks those videos.",
)
@weights_option
@decoding_options
@output_format_option
@overwrite_option
@cluster_options
def detect(
    model: str,
    sources: tuple[str, ...],
    out: str | None,
    threshold: float | None,
    min_duration: float,
    time_bin: float | None,
    no_video_copies: bool,
    weights: str | None,
    output_format: OutputFormat,
    overwrite: bool,
    execution: ClusterOptions,
    **decoding: Unpack[DecodingArguments],
) -> None:
    """Find labeled time intervals in long recordings.

    MODEL must have been trained on timed labels. The intervals go to standard output, and each label's count,
    duration and latency to standard error. If some videos cannot be decoded, the exit status is 1.
    """
    from dhbow.filesystem.location import Location
    from dhbow.reports import detections, summaries

    summaries.check_time_bin(time_bin)
    if no_video_copies and not out:
        raise click.UsageError("--no-video-copies applies to the review page, so it requires --out.")
    pipeline = dhbow.load_model(model)
    if out:
        detections.check_detections_output(Location.from_path(out), overwrite)
    source = sources[0] if len(sources) == 1 else sources  # only a single path can be a store
    with execution.open_cluster():
        recordings = dhbow.detect(
            pipeline, source, threshold=threshold, min_duration=min_duration, weights=weights, **decoding
        )
    print_rows(detections.SEGMENT_COLUMNS, detections.list_segment_rows(recordings), output_format)
    click.echo(err=True)
    summary_rows = dhbow.summarize_detections(recordings, pipeline.classes_, time_bin)
    print_rows(dhbow.ClassSummary._fields, summary_rows, to_stderr=True)
    if out:
        dhbow.save_detections(
            recordings, pipeline.classes_, out, time_bin=time_bin, video_copies=not no_video_copies, overwrite=overwrite
        )
        print_output_path("Review page", Location.from_path(out) / detections.REVIEW_FILE)
    if errors_by_video := {recording.video: recording.error for recording in recordings if recording.error}:
        raise dhbow.ExtractionError(errors_by_video, None)


@click.command()
@click.argument("model")
@click.argument("source", metavar="STORE_OR_VECTORS")
@click.argument("query")
@click.option(
    "--top", type=POSITIVE_INTEGER, metavar="N", default=10, show_default=True, help="Number of clips to print."
)
@weights_option
@decoding_options
@model_file_options
@output_format_option
@cluster_options
def search(
    model: str,
    source: str,
    query: str,
    top: int,
    weights: str | None,
    output_format: OutputFormat,
    execution: ClusterOptions,
    **arguments: Unpack[_InputArguments],
) -> None:
    """Find the clips that are most similar to a query.

    QUERY is a video, a descriptor file, or the name of one of the clips. Clips are ranked by the cosine similarity of
    their vectors. The clips to search can also be a directory of descriptor files or videos.
    For repeated searches, run 'dhbow encode' once, and pass its Zarr or Parquet vectors instead of the store.
    """
    pipeline = dhbow.load_model(model)
    with execution.open_cluster():
        matches = dhbow.search(
            pipeline,
            source,
            query,
            top=top,
            scratch=execution.scratch_directory,
            weights=weights,
            frame_rate=arguments["frame_rate"],
            max_lost=arguments["max_lost"],
            **_select_file_options(arguments),
        )
    print_rows(("clip", "similarity"), matches, output_format)
