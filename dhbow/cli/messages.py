"""Expresses the library's messages, and the current invocation, in the command line's syntax.

The library quotes a parameter in backticks, with or without a value: `max_lost`, `overwrite=True`, `layout='rows'`.
"""

import ast
import re
import shlex

import click

from dhbow.credentials import redact_url

_COMMAND_LINE_KEY = "dhbow.command_line"
_QUOTED_PARAMETER = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]*))?`")

# The library's parameters that an option sets under another name. All others have their option's parameter name.
_OPTION_NAMES = {"random_state": "seed", "share": "mirror", "n_components": "pca"}
# The values that are written differently on the command line.
_OPTION_VALUES: dict[tuple[str, str], str] = {("branching", "None"): "0"}


def record_command_line(context: click.Context, arguments: list[str]) -> None:
    context.meta[_COMMAND_LINE_KEY] = shlex.join(["dhbow", *map(redact_url, arguments)])


def get_command_line(context: click.Context) -> str:
    """Return the current invocation without credentials, quoted for a POSIX shell."""
    return context.meta[_COMMAND_LINE_KEY]


def _index_options(context: click.Context) -> dict[str | None, click.Option]:
    """Return the options of all commands by parameter name. Those of the running command take precedence.

    A message may suggest an option of another command, such as `extract`'s while `train` runs.
    """
    group = context.command
    assert isinstance(group, click.Group)
    commands = sorted(group.commands.values(), key=lambda command: command.name == context.invoked_subcommand)
    parameters = (parameter for command in commands for parameter in command.params)
    return {option.name: option for option in parameters if isinstance(option, click.Option)}


def _format_argument(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_format_argument, value)) or "''"
    if value is None:
        return "none"
    return "..." if value is ... else shlex.quote(str(value))


def _format_option(option: click.Option, value_repr: str) -> str:
    """Return the arguments that give `option` the value that Python formats as `value_repr`."""
    flag = option.opts[0]
    try:
        value = ast.literal_eval(value_repr)
    except SyntaxError, TypeError, ValueError:
        return f"{flag} {value_repr}"
    if option.is_flag and value is True:
        return flag
    if option.secondary_opts and value is False:
        return option.secondary_opts[0]
    if value is None or value is False or value == {}:
        return f"no {flag}"
    if isinstance(value, dict):
        return " ".join(f"{flag} {key}={_format_argument(item)}" for key, item in value.items())
    values = value if option.multiple and isinstance(value, list) else [value]
    return " ".join(f"{flag} {_format_argument(item)}" for item in values)


def replace_parameters_with_flags(message: str, context: click.Context) -> str:
    """Return `message` with each quoted parameter that has a flag replaced by it. `context` is the group's."""
    options = _index_options(context)

    def format_match(match: re.Match[str]) -> str:
        name, value_repr = match.group("name", "value")
        option = options.get(_OPTION_NAMES.get(name, name))
        if option is None:
            return match[0]
        if value_repr is None:
            return option.opts[0]
        return _format_option(option, _OPTION_VALUES.get((name, value_repr), value_repr))

    return _QUOTED_PARAMETER.sub(format_match, message)
