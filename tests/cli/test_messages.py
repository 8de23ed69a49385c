"""Translation of the library's Python parameters into flags."""

import logging

import click
import pytest

import dhbow
from dhbow.cli.main import cli
from dhbow.cli.messages import replace_parameters_with_flags
from tests.support.commands import run_command


def translate_message(message, command_name="train"):
    context = click.Context(cli)
    context.invoked_subcommand = command_name
    return replace_parameters_with_flags(message, context)


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("max_lost", "--max-lost"),
        ("n_words=50", "--words 50"),
        ("n_folds=1", "--folds 1"),
        ("random_state=-1", "--seed -1"),
        ("seed", "--seed"),
        ("encoder='typo'", "--encoder typo"),
        ("short_side=8", "--size 8"),
        ("share=0.75", "--mirror 0.75"),
        ("n_components=400", "--pca 400"),
        ("C=0.0", "-C 0.0"),
        ("overwrite=True", "--overwrite"),
        ("overwrite=False", "no --overwrite"),
        ("sparse_output=True", "--sparse"),
        ("sparse_output=False", "--no-sparse"),
        ("protocol=None", "no --protocol"),
        ("branching=None", "--branching 0"),
        ("pca=0", "--pca 0"),
        ("channels=['hof', 'mbhx']", "--channels hof,mbhx"),
        ("crop=(0, 0, 0.5, 1)", "--crop 0,0,0.5,1"),
        ("columns", "--column"),
        ("columns={'label': 'Body pose', 'group': ...}", "--column label='Body pose' --column group=..."),
        ("group_pattern='.+'", "--group-pattern .+"),
        (r"group_pattern='\\d+'", r"--group-pattern '\d+'"),
        ('origin="it\'s"', "--origin 'it'\"'\"'s'"),
        ("window=nan", "--window nan"),
    ],
)
@pytest.mark.parametrize("command_name", ["train", "evaluate", "predict"])
def test_parameter_is_replaced_by_its_flag(parameter, expected, command_name):
    assert translate_message(f"Pass `{parameter}`.", command_name) == f"Pass {expected}."


@pytest.mark.parametrize(("command_name", "flag"), [("import", "--format"), ("predict", "--input-format")])
def test_parameter_gets_the_flag_of_the_running_command(command_name, flag):
    assert translate_message("Pass `format='table'`.", command_name) == f"Pass {flag} table."


@pytest.mark.parametrize("message", ["`softness=2` is invalid.", "Run `dhbow info`.", "overwrite=True", "`store`"])
def test_text_without_a_flag_is_unchanged(message):
    assert translate_message(message) == message


def test_errors_and_log_messages_are_translated(tmp_path, monkeypatch):
    def fail_verification(path):
        logging.getLogger("dhbow").info("Set `max_lost` to 1.")
        raise dhbow.InputError("Pass `overwrite=True`.")

    monkeypatch.setattr(dhbow, "verify", fail_verification)
    assert run_command("verify", tmp_path, status=1).stderr == "Set --max-lost to 1.\nError: Pass --overwrite.\n"
