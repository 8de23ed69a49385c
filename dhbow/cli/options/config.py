"""Reads a command's options from a TOML file, and writes the file that repeats a command.

A key is a flag without its leading dashes, or the name of an argument. A top-level key applies to every command that
has it, and a table that is named after a command applies to that command.
"""

import json
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path

import click

from dhbow.credentials import redact_url

_MAX_FILE_BYTES = 2**20


def _get_key(parameter: click.Parameter) -> str:
    return parameter.opts[-1].lstrip("-") if isinstance(parameter, click.Option) else str(parameter.name)


def _index_parameters(command: click.Command) -> dict[str, click.Parameter]:
    return {_get_key(parameter): parameter for parameter in command.params if parameter.expose_value}


def _read_document(path: Path) -> dict[str, object]:
    import tomllib

    if path.stat().st_size > _MAX_FILE_BYTES:
        raise click.BadParameter(f"{path} exceeds the limit of {_MAX_FILE_BYTES} bytes.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{path} is not valid TOML in UTF-8: {error}.") from error


def _normalize_keys(table: Mapping[str, object], known_keys: Collection[str], location: str) -> dict[str, object]:
    values = {}
    for written_key, value in table.items():
        key = written_key.replace("_", "-")
        if key not in known_keys:
            hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(key, known_keys, n=1))
            raise click.BadParameter(f"{location} has the unknown option {written_key!r}.{hint}")
        if key in values:
            raise click.BadParameter(f"{location} sets the option {key!r} twice.")
        values[key] = value
    return values


def _format_argument(value: object) -> str:
    """Return `value` as it would be typed, so that the option's own conversion validates it."""
    if isinstance(value, list):
        return ",".join(map(_format_argument, value))
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _convert_value(parameter: click.Parameter, value: object) -> str | list[str]:
    if not (parameter.multiple or parameter.nargs == -1):
        return _format_argument(value)
    if isinstance(value, dict):
        return [f"{name}={_format_argument(item)}" for name, item in value.items()]
    return list(map(_format_argument, value if isinstance(value, list) else [value]))


def _load_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    group = context.find_root().command
    assert isinstance(group, click.Group)
    parameters_by_command = {name: _index_parameters(command) for name, command in group.commands.items()}
    document = _read_document(path)
    tables = {
        name: _normalize_keys(table, parameters, f"The table [{name}] of {path}")
        for name, parameters in parameters_by_command.items()
        if isinstance(table := document.get(name), dict)
    }
    all_keys = {key for parameters in parameters_by_command.values() for key in parameters}
    values = _normalize_keys({key: item for key, item in document.items() if key not in tables}, all_keys, str(path))
    values |= tables.get(str(context.command.name), {})
    context.default_map = {
        str(parameter.name): _convert_value(parameter, values[key])
        for key, parameter in _index_parameters(context.command).items()
        if key in values
    }


def make_config_option() -> click.Option:
    return click.Option(
        ["--config"],
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=_load_config,
        show_default="none",
        help="TOML file with values of these options, such as words = 500. The command line takes precedence.",
    )


def _format_toml_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_toml_value, value))}]"
    if isinstance(value, str):
        # TOML's escapes include those of JSON, which does not escape the delete character.
        return json.dumps(redact_url(value), ensure_ascii=False).replace("\x7f", "\\u007f")
    return json.dumps(value)


def format_config(context: click.Context, excluded_names: Collection[str]) -> str:
    """Return the file with the running command's values that were not defaults, without credentials."""
    lines = [f"[{context.command.name}]"]
    for key, parameter in _index_parameters(context.command).items():
        name = str(parameter.name)
        if name not in excluded_names and context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            lines.append(f"{key} = {_format_toml_value(context.params[name])}")
    return "\n".join(lines) + "\n"
