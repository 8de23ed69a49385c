"""Options of commands in several modules: outputs, descriptor sets, video decoding and groups."""

from typing import TypedDict

import click

from dhbow.cli.options.parsing import combine_options
from dhbow.cli.output import OUTPUT_FORMATS

# A copy of the library's default. Importing it would slow down `--help`.
DEFAULT_MAX_LOST = 0.25

overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an existing dhbow output of the same kind. Other files are never replaced.",
)

output_format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(OUTPUT_FORMATS),
    default="table",
    show_default=True,
    help="Format of the results on standard output.",
)

descriptor_set_option = click.option(
    "--descriptor-set",
    metavar="NAME",
    show_default="all sets",
    help="Descriptor set to use, if the store has several.",
)

weights_option = click.option(
    "--weights",
    metavar="PATH",
    show_default="the path that the store or model records; otherwise DINOv2 is downloaded once",
    help="Directory with DINOv2's model.safetensors, or ONNX file of a network.",
)

group_pattern_option = click.option(
    "--group-pattern",
    metavar="REGEX",
    show_default="none",
    help="Regular expression that finds each clip's group (its person or source video) in its file name, "
    "such as '^([^_]+)_'.",
)


class DecodingArguments(TypedDict):
    """The values of `decoding_options`."""

    frame_rate: float | None
    max_lost: float


decoding_options = combine_options(
    click.option(
        "--frame-rate",
        type=float,
        metavar="FPS",
        show_default="none",
        help="Frame rate of raw video streams that do not specify one, such as some .h264 files.",
    ),
    click.option(
        "--max-lost",
        type=click.FloatRange(0, 1),
        default=DEFAULT_MAX_LOST,
        show_default=True,
        metavar="FRACTION",
        help="Maximum fraction of a corrupt video's duration that can be lost before the video is rejected.",
    ),
)
