"""Options that determine how annotation files are read."""

from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from dhbow.cli.options.parsing import CommandFunction, OptionDecorator, combine_options, parse_column_names

if TYPE_CHECKING:
    from dhbow.ingest.annotation_formats.options import AnnotationFile


class _AnnotationFileOption(click.Option):
    """An option that sets the parameter of `AnnotationFile` that has its name."""


def _make_selection_option(flag: str, name: str, default: str, help_text: str) -> OptionDecorator:
    return click.option(
        flag,
        name,
        cls=_AnnotationFileOption,
        multiple=True,
        metavar="NAME",
        show_default=default,
        help=f"{help_text} Can be repeated, and can have wildcards.",
    )


_add_options = combine_options(
    click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="FIELD=NAME",
        callback=parse_column_names,
        show_default="detected from the header",
        help="Name or 0-based index of the annotation file's column for a field, such as label=Posture, or none to "
        "switch the field off. The fields are video, label, group, split, start, end, duration, time, status and "
        "subject. Can be repeated.",
    ),
    _make_selection_option("--ignore-column", "ignore_columns", "none", "Column of the annotation file to ignore."),
    click.option(
        "--annotation-format",
        cls=_AnnotationFileOption,
        type=click.Choice(["table", "elan", "frame-labels"]),
        show_default="detected from the content",
        help="Layout of an annotation file that is text or a workbook.",
    ),
    _make_selection_option("--annotation-sheet", "sheets", "the only one", "Sheet of a workbook of annotations."),
    _make_selection_option("--tier", "tiers", "all, if they are of one kind", "ELAN tier that holds labels."),
    _make_selection_option("--subject", "subjects", "all", "Subject whose timed labels are kept."),
    _make_selection_option("--background", "background", "only (background)", "Timed label that denotes background."),
    _make_selection_option("--unknown", "unknown", "only ?", "Timed label that denotes unknown time."),
    click.option(
        "--unannotated",
        cls=_AnnotationFileOption,
        type=click.Choice(["background", "ignore"]),
        show_default="background, unless a recording's labels evidently stop partway",
        help="Meaning of the time that no timed label covers. Ignored time is neither trained on nor scored.",
    ),
    click.option(
        "--time-unit",
        cls=_AnnotationFileOption,
        type=click.Choice(["seconds", "milliseconds", "minutes", "frames", "m:ss"]),
        show_default="as the column names state, or else seconds",
        help="Unit of the annotations' times.",
    ),
    click.option(
        "--first-frame",
        cls=_AnnotationFileOption,
        type=click.IntRange(0, 1),
        metavar="0|1",
        show_default="0",
        help="Number of a video's first frame in the annotations.",
    ),
    click.option(
        "--annotation-rate",
        cls=_AnnotationFileOption,
        type=float,
        metavar="FPS",
        show_default="each video's frame rate",
        help="Frames per second in which the annotations count.",
    ),
    click.option(
        "--point-duration",
        cls=_AnnotationFileOption,
        type=float,
        metavar="SECONDS",
        show_default="1",
        help="Length of the timed label that is centered on a point event, or 0 to skip point events.",
    ),
    click.option(
        "--name-pattern",
        cls=_AnnotationFileOption,
        metavar="REGEX",
        show_default="none",
        help="Regular expression for the part that a clip's name and the annotations' name for it have in common, "
        "such as '(.*)_camera'.",
    ),
    click.option(
        "--skip-unmatched",
        cls=_AnnotationFileOption,
        is_flag=True,
        help="Skip the annotations of videos that are not among the clips.",
    ),
)


def _pop_manifest(arguments: dict[str, Any]) -> AnnotationFile | None:
    """Remove from `arguments` the paths in "manifest" and the options of `AnnotationFile`, and combine them."""
    from dhbow.ingest.annotation_formats.options import AnnotationFile

    context = click.get_current_context()
    options = [option for option in context.command.params if isinstance(option, _AnnotationFileOption)]
    values = {str(option.name): arguments.pop(str(option.name)) for option in options}
    if paths := arguments.pop("manifest"):
        return AnnotationFile(paths, **values)
    for option in options:
        if context.get_parameter_source(str(option.name)) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} applies to an annotation file, so it requires --manifest.")
    return None


def annotation_options(command: CommandFunction) -> CommandFunction:
    """Add the options to a command that has the parameter `manifest`, which it then receives as an `AnnotationFile`."""

    @wraps(command)
    def run_command(**arguments: object) -> None:
        manifest = _pop_manifest(arguments)
        command(manifest=manifest, **arguments)

    return _add_options(run_command)
