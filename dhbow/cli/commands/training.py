"""Commands that train models."""

from typing import Any, Literal

import click

import dhbow
from dhbow.cli.messages import get_command_line
from dhbow.cli.options.cluster import ClusterOptions, cluster_options, make_cluster_options
from dhbow.cli.options.common import descriptor_set_option, overwrite_option
from dhbow.cli.options.config import format_config
from dhbow.cli.options.evaluation import protocol_options
from dhbow.cli.options.models import encoder_list_option, encoder_option, model_options
from dhbow.cli.output import print_output_path, print_rows, print_scores, print_summary

_DEMO_WORKERS = 2


@click.command()
@click.option(
    "--out",
    metavar="DIR",
    show_default="a temporary directory",
    help="New or empty directory in which to keep the videos, the store and the model.",
)
@make_cluster_options(str(_DEMO_WORKERS))
def demo(out: str | None, execution: ClusterOptions) -> None:
    """Run a complete example on small synthetic videos.

    The demo renders the videos, extracts descriptors, evaluates and trains a model, and classifies new videos.
    """
    from dhbow.demo.runner import open_demo_directory, run_demo

    if not (execution.workers or execution.scheduler):
        execution = execution._replace(workers=_DEMO_WORKERS)
    with open_demo_directory(out) as directory, execution.open_cluster():
        report, predictions = run_demo(directory)
    click.echo("Scores on synthetic videos of actors who are not in the training set:")
    print_scores(report)
    click.echo("\nPredictions of the saved model for videos of a new actor:")
    print_rows(("clip", "label", "score"), [(row.clip, row.label, row.score) for row in predictions])


@click.command()
@click.argument("store")
@click.argument("model")
@descriptor_set_option
@encoder_option
@model_options
@click.option("--all-splits", is_flag=True, help="Also train on the clips in the test split.")
@overwrite_option
@cluster_options
def train(
    store: str,
    model: str,
    descriptor_set: str | None,
    encoder: str | None,
    codebooks: str | None,
    seed: int,
    window: float | None,
    label_type: Literal["clip", "timed"] | None,
    all_splits: bool,
    overwrite: bool,
    execution: ClusterOptions,
    **model_params: Any,
) -> None:
    """Train a model on a store.

    The codebooks are fitted on the clips of STORE, and saved to the file MODEL. If the clips have labels, the model
    also includes a classifier, or a detector for timed labels.
    """
    from dhbow.filesystem.location import Location
    from dhbow.inspection.summary import summarize
    from dhbow.models.selection import select_label_type
    from dhbow.persistence.archive import check_model_output

    clips = dhbow.open_collection(store, descriptor_set=descriptor_set)
    check_model_output(Location.from_path(model), overwrite)
    if codebooks is not None:
        model_params["codebooks"] = dhbow.load_codebooks(codebooks, clips.width)
    clips = select_label_type(clips, label_type)
    pipeline = dhbow.make_model(clips, encoder, random_state=seed, all_splits=all_splits, **model_params)
    with dhbow.resumable(f"{model}.work"), execution.open_cluster():
        fitted_pipeline = dhbow.train(clips, pipeline, window=window, all_splits=all_splits, label_type=label_type)
        dhbow.save_model(fitted_pipeline, model, overwrite=overwrite)
    print_summary(summarize(model))


@click.command()
@click.argument("store")
@click.option(
    "--out", required=True, metavar="DIR", help="Output directory for report.html, results.json and predictions.csv."
)
@descriptor_set_option
@protocol_options
@encoder_list_option
@model_options
@overwrite_option
@cluster_options
def evaluate(
    store: str,
    out: str,
    descriptor_set: str | None,
    protocol: str | None,
    lists: str | None,
    metric: str | None,
    n_folds: int,
    group_pattern: str | None,
    repeats: int,
    encoders: list[str] | None,
    codebooks: str | None,
    seed: int,
    window: float | None,
    label_type: Literal["clip", "timed"] | None,
    overwrite: bool,
    execution: ClusterOptions,
    **model_params: Any,
) -> None:
    """Train and test encoders on the splits of a store.

    For each split of STORE, the codebooks and the classifier are fitted only on its training clips.
    """
    from dhbow.filesystem.location import Location
    from dhbow.models.presets import make_models
    from dhbow.models.selection import select_label_type
    from dhbow.reports.evaluation import check_results_output

    clips = dhbow.open_collection(store, descriptor_set=descriptor_set)
    if codebooks is not None:
        model_params["codebooks"] = dhbow.load_codebooks(codebooks, clips.width)
    clips = select_label_type(clips, label_type)
    pipelines = make_models(encoders or [None], clips, seed=seed, **model_params)
    context = click.get_current_context()
    output_directory = Location.from_path(out)
    check_results_output(output_directory, overwrite, has_config=True)
    with dhbow.resumable(f"{out.rstrip('/')}/steps.work"), execution.open_cluster():
        report = dhbow.evaluate(
            clips,
            pipelines,
            protocol=protocol,
            lists=lists,
            metric=metric,
            group_pattern=group_pattern,
            n_folds=n_folds,
            window=window,
            label_type=label_type,
            seed=seed,
            repeats=repeats,
            out=out,
            overwrite=overwrite,
            command=get_command_line(context),
            config=format_config(context, {"out", "overwrite", *ClusterOptions._fields}),
        )
    print_scores(report)
    print_output_path("Report", output_directory / "report.html")
