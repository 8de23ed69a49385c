"""Options that determine how descriptor files are read."""

from typing import Literal, TypedDict

import click

from dhbow.cli.options.ingest import StoreArguments
from dhbow.cli.options.parsing import OptionDecorator, RegistryChoice, combine_options, parse_numbers_or_name
from dhbow.registry import FILE_FORMATS


class FileArguments(TypedDict):
    """The values of `make_file_options`."""

    format: str | None
    descriptors: str | None
    positions: str | None
    extent: list[float] | str | None
    layout: Literal["rows", "columns"] | None
    axis: int | None
    header: bool | None
    worksheet: str | None
    clip_column: str | None


class ImportArguments(FileArguments, StoreArguments):
    """The values of `descriptor_file_options` and `store_options`."""

    label_column: str | None
    group_column: str | None
    split_column: str | None
    origin: str | None


def make_file_options(format_flag: str, shared_default: str | None = None) -> OptionDecorator:
    """Return the options that select descriptors in a file. `shared_default` replaces each default in the help."""
    return combine_options(
        click.option(
            format_flag,
            "format",
            type=RegistryChoice(FILE_FORMATS),
            show_default=shared_default or "detected from each file",
            help="Format of descriptor files whose format cannot be detected.",
        ),
        click.option(
            "--descriptors",
            metavar="NAME",
            show_default=shared_default or "detected from each file",
            help="Name of the array that holds the descriptors, '*' if each array is a clip, or a table's columns, "
            "such as 3: or d1,d2.",
        ),
        click.option(
            "--positions",
            metavar="NAME",
            show_default=shared_default or "none, unless the format includes positions",
            help="Name of the array, or a table's columns, with each descriptor's x, y and optionally t.",
        ),
        click.option(
            "--extent",
            metavar="W,H[,T]",
            callback=parse_numbers_or_name,
            show_default=shared_default or "none; positions are already from 0 to 1",
            help="Width, height and duration by which positions are divided, or the names of the arrays or HDF5 "
            "attributes that hold them.",
        ),
        click.option(
            "--layout",
            type=click.Choice(["rows", "columns"]),
            show_default=shared_default or "detected from the arrays' shapes",
            help="Whether each descriptor is a row or a column of its array.",
        ),
        click.option(
            "--axis",
            type=int,
            metavar="N",
            show_default=shared_default or "detected from the arrays' shapes",
            help="Axis of the arrays that is the descriptor dimension, from 0, or from -1 for the last.",
        ),
        click.option(
            "--header/--no-header",
            default=None,
            show_default=shared_default or "detected from each file",
            help="Whether a text table or a sheet has a row of column names.",
        ),
        click.option(
            "--worksheet",
            metavar="NAME",
            show_default=shared_default or "the only sheet with numbers",
            help="Sheet of a workbook that holds the descriptors.",
        ),
        click.option(
            "--clip-column",
            metavar="NAME",
            show_default=shared_default or "none; each file is one clip",
            help="Column of a table that identifies each row's clip.",
        ),
    )


# These commands have a --format for their output.
model_file_options = make_file_options("--input-format", "as for the model's training files")

descriptor_file_options = combine_options(
    make_file_options("--format"),
    *(
        click.option(
            f"--{field}-column",
            metavar="NAME",
            show_default="none; derived from the path",
            help=f"Column of a table that holds each clip's {field}.",
        )
        for field in ("label", "group", "split")
    ),
    click.option(
        "--origin",
        metavar="NAME",
        show_default="none, or the store's origin when appending",
        help="Name of the method that computed the descriptors. A model rejects descriptors of another origin.",
    ),
)
