"""Writes the output directory of `evaluate`."""

import json
from collections.abc import Iterable, Sequence

from dhbow.filesystem.location import Location
from dhbow.reports.output_directory import ReportDirectory
from dhbow.reports.rendering import render_report
from dhbow.reports.schema import EvaluationReport
from dhbow.utils.formatting import format_csv

_HTML_FILE = "report.html"
_PREDICTIONS_FILE = "predictions.csv"
_CONFIG_FILE = "repeat.toml"


def _as_results_directory(location: Location) -> ReportDirectory:
    return ReportDirectory(location, "results.json", "results")


def check_results_output(location: Location, overwrite: bool, *, has_config: bool) -> None:
    """Raise OutputExistsError unless `write_results` may write to the directory `location`."""
    file_names = [_HTML_FILE, _PREDICTIONS_FILE, *([_CONFIG_FILE] if has_config else [])]
    _as_results_directory(location).check_writable(file_names, overwrite)


def write_results(
    location: Location,
    report: EvaluationReport,
    prediction_columns: Sequence[str],
    prediction_rows: Iterable[Sequence[object]],
    overwrite: bool,
) -> None:
    """Write results.json, report.html, predictions.csv and any configuration file to the directory `location`."""
    directory = _as_results_directory(location)
    texts_by_name = {
        _HTML_FILE: render_report(report),
        _PREDICTIONS_FILE: format_csv(prediction_columns, prediction_rows),
    }
    if report["config"] is not None:
        texts_by_name[_CONFIG_FILE] = report["config"].encode(errors="replace").decode()
    elif _CONFIG_FILE in directory.check_writable(texts_by_name, overwrite):
        texts_by_name[_CONFIG_FILE] = "# The results that this file repeated were replaced from Python.\n"
    results_text = json.dumps({**directory.make_index_header(texts_by_name), **report}, indent=1)
    directory.write_files(texts_by_name, lambda _: results_text, overwrite)
