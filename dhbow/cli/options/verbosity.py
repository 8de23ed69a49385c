"""Options that determine which of the library's log messages a command prints."""

import logging
from functools import partial

import click

_LEVEL_KEY = "dhbow.log_level"


def _set_log_level(level: int, context: click.Context, _: click.Parameter, is_set: bool) -> None:
    if is_set:
        if context.meta.setdefault(_LEVEL_KEY, level) != level:
            raise click.UsageError("--verbose and --quiet cannot be combined.")
        logging.getLogger("dhbow").setLevel(level)  # the command group restores it


def is_quiet() -> bool:
    """Return whether the running command should print only its results, warnings and errors."""
    return not logging.getLogger("dhbow").isEnabledFor(logging.INFO)


def make_verbosity_options() -> list[click.Option]:
    options = [
        (["-v", "--verbose"], logging.DEBUG, "Also print each stage of the work."),
        (["-q", "--quiet"], logging.WARNING, "Print only results, warnings and errors."),
    ]
    return [
        click.Option(flags, is_flag=True, expose_value=False, callback=partial(_set_log_level, level), help=help_text)
        for flags, level, help_text in options
    ]
