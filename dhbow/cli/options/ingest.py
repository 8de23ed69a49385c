"""Options of the commands that write stores: their inputs and extractors."""

from typing import TYPE_CHECKING, TypedDict

import click

from dhbow.cli.options.annotations import annotation_options
from dhbow.cli.options.common import group_pattern_option, overwrite_option, weights_option
from dhbow.cli.options.parsing import (
    RegistryOption,
    check_extractor_names,
    combine_options,
    parse_extractor_params,
    parse_rectangle,
)
from dhbow.registry import EXTRACTORS

if TYPE_CHECKING:
    from dhbow.ingest.annotation_formats.options import AnnotationFile

DEFAULT_EXTRACTOR = "dense"


class StoreArguments(TypedDict):
    """The values of `store_options`."""

    manifest: AnnotationFile | None
    columns: dict[str, str | None]
    group_pattern: str | None
    append: bool
    overwrite: bool


store_options = combine_options(
    click.option(
        "--manifest",
        multiple=True,
        metavar="PATH",
        show_default="none; labels come from directory names",
        help="Annotation file of labels, timed labels, groups and splits, or a directory with one for each video. "
        "Can be repeated.",
    ),
    annotation_options,
    group_pattern_option,
    click.option("--append", is_flag=True, help="Add the clips that an existing store does not contain yet."),
    overwrite_option,
)

extractor_options = combine_options(
    click.option(
        "--features",
        cls=RegistryOption,
        registry=EXTRACTORS,
        metavar="NAMES",
        callback=check_extractor_names,
        show_default=f"{DEFAULT_EXTRACTOR}, or the store's extractor when appending",
        help="Extractor: one of {names}, or an .onnx file. Join several with + to store a descriptor set for each, "
        "as in dense+dinov2.",
    ),
    weights_option,
    click.option(
        "--set",
        "extractor_params",
        multiple=True,
        metavar="NAME=VALUE",
        callback=parse_extractor_params,
        show_default="the extractor's defaults",
        help="Set a parameter of the extractor, such as short_side=240, or dinov2.interval=1 if there are several. "
        "Can be repeated.",
    ),
    click.option(
        "--size",
        "short_side",
        type=int,
        metavar="PIXELS",
        show_default="the extractor's default",
        help="Length of the shorter side to which frames are resized.",
    ),
    click.option(
        "--crop",
        metavar="X,Y,W,H",
        callback=parse_rectangle,
        show_default="the full frame",
        help="Region of the frame to use: its left, top, width and height, in pixels or as fractions from 0 to 1.",
    ),
    click.option("--keep-still", is_flag=True, help="Also describe regions without motion. For dense features."),
    click.option(
        "--dtype",
        type=click.Choice(["uint8", "float32"]),
        show_default="the store's with --append; otherwise uint8, if the extractor supports it",
        help="How descriptors are stored. uint8 rounds them to 256 levels, in a quarter of the space.",
    ),
    click.option(
        "--preview", metavar="PNG", show_default="none", help="Image file in which to draw the descriptors' positions."
    ),
    click.option(
        "--like",
        metavar="MODEL",
        show_default="none",
        help="Use the extractor and parameters that this model was trained with.",
    ),
)
