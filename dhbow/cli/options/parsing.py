"""Click types, option classes and callbacks that parse option values."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from dhbow.registry import EXTRACTORS, Registry

type CommandFunction = Callable[..., None]
type OptionDecorator = Callable[[CommandFunction], CommandFunction]

POSITIVE_INTEGER = click.IntRange(min=1)


def combine_options(*options: OptionDecorator) -> OptionDecorator:
    """Return one decorator that adds `options` to a command, in this order in its help."""

    def add_options(command: CommandFunction) -> CommandFunction:
        for add_option in reversed(options):
            command = add_option(command)
        return command

    return add_options


class RegistryChoice(click.Choice[str]):
    """A choice among a registry's names. They are listed on use, because that scans the installed packages."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._registry.list_names())

    def to_info_dict(self) -> click.types.ChoiceInfoDict[str]:
        """Describe this type to introspection tools as an ordinary `Choice`."""
        return click.Choice(self.choices).to_info_dict()


class RegistryOption(click.Option):
    """An option whose help has a registry's names in place of ``{names}``.

    They are listed only when the help is displayed, because that scans the installed packages.
    """

    def __init__(self, *args: Any, registry: Registry, **kwargs: Any) -> None:
        self._registry = registry
        super().__init__(*args, **kwargs)

    @property
    def help(self) -> str:
        return self._help_template.format(names=", ".join(self._registry.list_names()))

    @help.setter
    def help(self, template: str | None) -> None:
        self._help_template = template or ""


def _split_assignments(assignments: tuple[str, ...], option: click.Parameter, example: str) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise click.BadParameter(f"{assignment!r} must have the form {option.metavar}, such as {example}.")
        values[name.strip()] = value
    return values


def parse_column_names(
    _: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str | None]:
    """Return the annotation file's column name for each field, or None for a field that is switched off."""
    column_names = _split_assignments(assignments, option, "label=Posture")
    return {field.lower(): None if name.lower() in ("", "none") else name for field, name in column_names.items()}


def _parse_json_or_string(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text


def parse_extractor_params(
    _: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, object]:
    """Return each parameter's value: parsed if it is JSON, and otherwise a string. The extractor validates them."""
    values = _split_assignments(assignments, option, "short_side=240")
    return {name.replace("-", "_"): _parse_json_or_string(value) for name, value in values.items()}


def check_extractor_names(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """Reject an unknown extractor as a usage error. The library checks a value that has the path of an ONNX file."""
    if text is not None and ".onnx" not in text.lower():
        for name in text.split("+"):
            if name.strip() not in EXTRACTORS:
                RegistryChoice(EXTRACTORS).convert(name, option, context)
    return text


def parse_names(_: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def parse_integer_or_name(_: click.Context, _option: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def _parse_numbers(text: str) -> list[float] | None:
    """Return the numbers in "1,2" or "1x2", or None if `text` has another form."""
    with suppress(ValueError):
        return [float(number) for number in re.split("[,x]", text)]
    return None


def parse_numbers_or_name(_: click.Context, _option: click.Parameter, text: str | None) -> list[float] | str | None:
    return None if text is None else _parse_numbers(text) or text


def parse_rectangle(_: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    numbers = _parse_numbers(text)
    if numbers is None or len(numbers) != 4:
        raise click.BadParameter(f"{text!r} must be the left, top, width and height, such as 100,50,320,240.")
    return numbers
