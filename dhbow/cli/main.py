"""The `dhbow` command group, and the reporting of its errors and log messages."""

import io
import logging
import signal
import sys
from typing import Any

import click

from dhbow.cli.commands.inference import codebooks, detect, encode, predict, search
from dhbow.cli.commands.ingest import extract, import_files, label
from dhbow.cli.commands.inspection import info, verify
from dhbow.cli.commands.training import demo, evaluate, train
from dhbow.cli.messages import record_command_line, replace_parameters_with_flags
from dhbow.cli.options.config import make_config_option
from dhbow.cli.options.verbosity import make_verbosity_options
from dhbow.cli.process import Terminated, configure_streams, handle_termination_signals, set_exit_timeout
from dhbow.credentials import find_secrets, redact_text
from dhbow.errors import DhbowError
from dhbow.parallel.startup import reduce_gc_frequency
from dhbow.utils.formatting import escape_control_characters

_SIGNAL_STATUS_OFFSET = 128  # shells report death by signal N as status 128 + N


class _StderrLogHandler(logging.Handler):
    """Prints the library's log messages, with flags instead of Python parameters and without credentials."""

    def __init__(self, context: click.Context) -> None:
        super().__init__()
        self._context = context

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = replace_parameters_with_flags(redact_text(record.getMessage()), self._context)
        tqdm.write(escape_control_characters(message), sys.stderr)  # unlike `print`, it redraws the progress bars


def _format_error(error: Exception, context: click.Context) -> str:
    if isinstance(error, MemoryError) and not str(error):
        return "The process ran out of memory."
    message = replace_parameters_with_flags(str(error) or type(error).__name__, context)
    return "\n".join(map(escape_control_characters, message.split("\n")))


class _CommandGroup(click.Group):
    """Gives its commands their common options, prints their log messages, and reports errors without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for command in self.commands.values():
            command.params += [make_config_option(), *make_verbosity_options()]

    def list_commands(self, context: click.Context) -> list[str]:
        """Return the commands in the order of a typical job. Click would sort them."""
        return list(self.commands)

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        record_command_line(context, arguments)
        return super().parse_args(context, arguments)

    def invoke(self, context: click.Context) -> object:
        logger = logging.getLogger("dhbow")
        previous_level = logger.level
        handler = _StderrLogHandler(context)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click exits without a message
        except EOFError as error:  # click would treat it as Ctrl-D
            raise click.ClickException(f"A file or connection ended unexpectedly: {error}") from error
        except (DhbowError, OSError, MemoryError) as error:
            raise click.ClickException(_format_error(error, context)) from error
        finally:
            logger.removeHandler(handler)
            logger.setLevel(previous_level)


@click.group(
    cls=_CommandGroup,
    commands=[
        demo,
        extract,
        import_files,
        label,
        info,
        verify,
        train,
        encode,
        codebooks,
        predict,
        detect,
        search,
        evaluate,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="dhbow")
def cli() -> None:
    """Encode videos, or any sets of local descriptors, as compact vectors, and classify them.

    Results go to standard output, and progress to standard error. Stores, models and outputs can be fsspec URLs.
    """


def _print_click_error(error: click.ClickException) -> None:
    """Print `error` without credentials. Click quotes a rejected argument, and a password may contain spaces."""
    secrets = tuple(secret for argument in sys.argv for secret in find_secrets(argument)[:1])
    message = io.StringIO()
    error.show(message)
    click.echo(redact_text(message.getvalue(), secrets), err=True, nl=False)


def main() -> None:
    """Run the command line and exit. Unlike `cli`, this also configures the process's signals and streams."""
    reduce_gc_frequency()
    configure_streams()
    handle_termination_signals()
    try:
        status = cli(prog_name="dhbow", standalone_mode=False)
    except click.ClickException as error:
        _print_click_error(error)
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt) as error:
        interrupt = error.__cause__ if isinstance(error, click.Abort) else error
        signal_number = interrupt.signal_number if isinstance(interrupt, Terminated) else signal.SIGINT
        click.echo("Stopped.", err=True)
        status = _SIGNAL_STATUS_OFFSET + signal_number
        set_exit_timeout(status)
    sys.exit(status)
