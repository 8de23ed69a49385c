"""Prints results as tables, CSV or JSON. Control characters in users' text are escaped."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import click

from dhbow.cli.options.verbosity import is_quiet
from dhbow.utils.formatting import escape_control_characters, format_csv, format_value

if TYPE_CHECKING:
    from dhbow.reports.schema import EncoderResult, EvaluationReport

type OutputFormat = Literal["table", "csv", "json"]

OUTPUT_FORMATS = ("table", "csv", "json")

_MIN_VISIBLE_DIFFERENCE = 0.0005  # half of the last digit of a printed percentage
_CLASS_COLUMNS = {
    "class": "class",
    "segments": "segments",
    "precision": "precision by time",
    "recall": "recall by time",
    "segment_precision": "precision by segments",
    "segment_recall": "recall by segments",
}
_MAX_PRINTED_GROUPS = 30


def _format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as left-aligned columns."""
    cell_rows = [[format_value(value) for value in row] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*cell_rows, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, column_widths, strict=True)).rstrip() for cells in cell_rows]
    return "\n".join(lines)


def print_rows(
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    output_format: OutputFormat = "table",
    *,
    to_stderr: bool = False,
) -> None:
    if output_format == "json":
        records = [dict(zip(header, row, strict=True)) for row in rows]
        click.echo(json.dumps(records, indent=2), err=to_stderr)
    elif output_format == "csv":
        click.echo(format_csv(header, rows), nl=False, err=to_stderr)
    else:
        click.echo(_format_table([header, *rows]), err=to_stderr)


def print_output_path(title: str, path: object) -> None:
    if not is_quiet():
        click.echo(escape_control_characters(f"{title}: {path}"), err=True)


def print_summary(summary: Mapping[str, str]) -> None:
    click.echo(_format_table(list(summary.items())))


def _is_detection(result: EncoderResult) -> bool:
    return "timelines" in result


def _select_secondary_metrics(protocol: str, result: EncoderResult) -> list[str]:
    """Return the metrics to print in addition to the protocol's."""
    metrics: list[str] = []
    if protocol == "hollywood2":
        metrics.append("mean_11_point_precision")  # the metric of the published results
    if result["metric"] == "accuracy":
        # Accuracy alone hides errors on rare classes.
        class_accuracy = result["metrics"]["mean_class_accuracy"]
        if class_accuracy is not None and abs(class_accuracy - result["mean"]) >= _MIN_VISIBLE_DIFFERENCE:
            metrics.append("mean_class_accuracy")
    return metrics


def _format_primary_score(result: EncoderResult) -> str:
    std_suffix = "" if result["std"] is None else f" +/- {100 * result['std']:.1f}"
    return f"{result['mean']:.1%}{std_suffix}"


def _format_metric(value: float | None, is_fraction: bool = True) -> str:
    return "" if value is None else format(value, ".1%" if is_fraction else ".1f")


def _iter_score_rows(protocol: str, result: EncoderResult) -> Iterator[tuple[object, ...]]:
    scores = {result["metric"]: _format_primary_score(result)}
    for metric in _select_secondary_metrics(protocol, result):
        scores.setdefault(metric, _format_metric(result["metrics"][metric]))
    n_features = result["runs"][0]["n_features"]
    for metric, score in scores.items():
        yield result["encoder"], protocol, metric.replace("_", " "), score, n_features


def _print_detection_scores(report: EvaluationReport) -> None:
    from dhbow.detection.metrics import DETECTION_METRICS

    score_rows = []
    class_rows = []
    group_rows = []
    for result in report["results"]:
        encoder = result["encoder"]
        for metric, value in result["metrics"].items():
            _, unit, is_fraction = DETECTION_METRICS[metric]
            score = _format_primary_score(result) if metric == result["metric"] else _format_metric(value, is_fraction)
            n_features = result["runs"][0]["n_features"]
            score_rows.append((encoder, report["protocol"], metric.replace("_", " "), score, n_features, unit))
        class_rows += [(encoder, *map(scores.get, _CLASS_COLUMNS)) for scores in result["per_class"]]
        for scores in result["per_group"] if len(result["per_group"]) <= _MAX_PRINTED_GROUPS else ():
            values = [_format_metric(scores["metrics"][metric]) for metric in (result["metric"], "frame_accuracy")]
            group_rows.append((encoder, scores["group"], scores["recordings"], *values))
    print_rows(("encoder", "protocol", "metric", "mean", "length", "counts"), score_rows)
    click.echo()
    print_rows(("encoder", *_CLASS_COLUMNS.values()), class_rows)
    if group_rows:
        click.echo()
        print_rows(("encoder", "held-out group", "recordings", "f1 by segments", "accuracy by time"), group_rows)


def print_scores(report: EvaluationReport) -> None:
    """Print the scores in an evaluation report, those of a detector's classes and groups, and the report's warnings."""
    if _is_detection(report["results"][0]):
        _print_detection_scores(report)
    else:
        score_rows = [row for result in report["results"] for row in _iter_score_rows(report["protocol"], result)]
        print_rows(("encoder", "protocol", "metric", "mean", "length"), score_rows)
    for caution in report["cautions"]:
        click.echo(format_value(caution))
    if report["partial"]:
        click.echo(
            f"These scores are for {report['clips']:,} of the protocol's {report['official_clips']:,} clips, "
            "so they cannot be compared with published results."
        )
