"""The help text, which is also the source of the command reference."""

import inspect
import os
import re
from annotationlib import Format

import click
import pytest
from docutils.core import publish_doctree

import dhbow
from dhbow.cli.main import cli
from dhbow.cli.options import common, evaluation
from dhbow.evaluation.runner import MAX_REPEATS
from tests.support.processes import ENVIRONMENT, run_python

INFORMAL_WORDS = re.compile(r"\b(folders?|shares?|manifests?|headings?|damaged|sound|settings?|refuses?)\b")

parametrize_commands = pytest.mark.parametrize("command", cli.commands.values(), ids=list(cli.commands))


def list_options(command):
    return [parameter for parameter in command.params if isinstance(parameter, click.Option)]


def list_help_texts(command):
    texts = [inspect.cleandoc(command.help)]
    for option in list_options(command):
        texts.append(option.help)
        if isinstance(option.show_default, str):
            texts.append(option.show_default)
    return texts


@pytest.mark.parametrize("arguments", [("--help",), ("train", "--help"), ("extract", "--help"), ("import", "--help")])
def test_help_imports_no_heavy_library(arguments):
    import_log = run_python("-X", "importtime", "-m", "dhbow", *arguments).stderr
    assert "click" in import_log
    assert not [name for name in ("numpy", "dask", "sklearn", "numba") if name in import_log]


def test_group_help_shows_complete_summaries_at_80_columns():
    output = run_python("-m", "dhbow", "--help", env=ENVIRONMENT | {"COLUMNS": "80"}).stdout
    summaries = dict(line.split(maxsplit=1) for line in output.partition("Commands:\n")[2].splitlines())
    assert summaries == {name: command.help.splitlines()[0] for name, command in cli.commands.items()}


@parametrize_commands
def test_options_have_help_and_show_their_default(command):
    context = click.Context(command)
    for option in list_options(command):
        assert re.fullmatch(r"[A-Z].*\.", option.help or ""), option.opts
        if not option.is_flag or option.secondary_opts:
            _, help_text = option.get_help_record(context)
            assert re.search(r"\[(default: |required)", help_text), option.opts


@parametrize_commands
def test_help_uses_technical_terms(command):
    assert INFORMAL_WORDS.findall(" ".join(list_help_texts(command))) == []


@parametrize_commands
def test_help_is_valid_rest_without_markup(command):
    for text in list_help_texts(command):
        document = publish_doctree(text)
        assert {node.tagname for node in document.findall()} == {"document", "paragraph", "#text"}, text


def test_help_lists_installed_plugins(tmp_path):
    metadata_directory = tmp_path / "example_plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: example-plugin\nVersion: 1.0\n")
    # The module does not exist, so the help must not import it.
    (metadata_directory / "entry_points.txt").write_text(
        "[dhbow.encoders]\nmyencoder = example_plugin:MyEncoder\n"
        "[dhbow.extractors]\nmyextractor = example_plugin:MyExtractor\n"
        "[dhbow.file_formats]\nmyformat = example_plugin:MyFormat\n"
    )
    search_path = os.pathsep.join(filter(None, [str(tmp_path), ENVIRONMENT.get("PYTHONPATH")]))
    expected_texts = {"train": "myencoder", "evaluate": "myencoder", "extract": "myextractor,", "import": "|myformat]"}
    for command_name, expected_text in expected_texts.items():
        process = run_python("-m", "dhbow", command_name, "--help", env=ENVIRONMENT | {"PYTHONPATH": search_path})
        assert expected_text in process.stdout


def test_copied_constants_equal_those_of_the_library():
    assert evaluation.MAX_REPEATS == MAX_REPEATS
    for function in (dhbow.extract, dhbow.predict, dhbow.detect, dhbow.search):
        signature = inspect.signature(function, annotation_format=Format.STRING)
        assert signature.parameters["max_lost"].default == common.DEFAULT_MAX_LOST
