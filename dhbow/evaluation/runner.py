"""Evaluates encoders under a protocol. Every step of a model is fitted separately on each split's training clips."""

import logging
import os
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from dhbow.credentials import redact_text
from dhbow.data.collection import Collection
from dhbow.detection.training import check_window_applies
from dhbow.encoders.pipeline_utils import EncoderLike, list_leaf_encoders
from dhbow.errors import InputError
from dhbow.evaluation.cautions import list_cautions
from dhbow.evaluation.detection_evaluator import DetectionEvaluator
from dhbow.evaluation.evaluators import ClassificationEvaluator, Evaluator
from dhbow.evaluation.plans import EvaluationPlan, make_trial
from dhbow.evaluation.runs import Experiment
from dhbow.filesystem.location import Location, PathLike
from dhbow.models.fitting import check_c_applies
from dhbow.models.selection import LabelType
from dhbow.parallel.worker_checks import get_versions
from dhbow.registry import ENCODERS
from dhbow.reports.evaluation import check_results_output, write_results
from dhbow.reports.schema import EvaluationReport
from dhbow.utils.validation import check_integer

MAX_REPEATS = 1000

log = logging.getLogger("dhbow")


def _make_model_name(model: EncoderLike) -> str:
    """Join the registered names of the model's encoders. An unregistered one has its lowercase class name."""
    class_names = [type(encoder).__name__ for encoder in list_leaf_encoders(model)]
    return "+".join(ENCODERS.find_name(class_name) or class_name.lower() for class_name in class_names)


def _make_evaluator(plan: EvaluationPlan, window: float | None) -> Evaluator[Any, Any]:
    check_window_applies(plan.clips, window)
    return DetectionEvaluator(plan, window) if plan.clips.is_timed else ClassificationEvaluator(plan)


def evaluate(
    clips: Collection,
    encoders: EncoderLike | Mapping[str, EncoderLike],
    *,
    protocol: str | None = None,
    lists: PathLike | None = None,
    metric: str | None = None,
    group_pattern: str | None = None,
    n_folds: int = 5,
    C: float | None = None,
    window: float | None = None,
    label_type: LabelType | None = None,
    seed: int = 0,
    repeats: int = 1,
    out: PathLike | None = None,
    overwrite: bool = False,
    command: str | None = None,
    config: str | None = None,
) -> EvaluationReport:
    """Train each encoder and an SVM on each split's training clips, and score them on its test clips.

    Unlabeled clips are excluded. A training clip that is identical to a test clip is excluded from training, and an
    empty test clip counts as misclassified. The report's "cautions" mention the last two cases. Recordings with
    timed labels are scored by their detected segments.

    Parameters
    ----------
    clips : Collection
        Clips to evaluate on.
    encoders : Encoder, Pipeline or dict
        One model, or a dictionary from names to models. Each is an encoder or a Pipeline, as in `train`. The models
        are cloned, and remain unfitted.
    protocol : str, default=None
        "groups", "splits" or the name of a data set, as in `make_trial`. If None, a protocol that divides no group is
        inferred from the clips.
    lists : str or path-like, default=None
        Directory of the data set's official list files.
    metric : str, default=None
        Primary metric, as in `make_trial`. If None, the protocol's metric is used.
    group_pattern : str, default=None
        Regular expression that extracts each clip's group from its name, overriding the stored groups.
    n_folds : int, default=5
        Number of folds of the "groups" protocol.
    C : float, default=None
        Regularization parameter of the `LinearSVM` that is added to each model without an SVM. None means 100.
    window : float, default=None
        Length of the detector's window in seconds, as in `train`. Applies only to timed labels.
    label_type : {"clip", "timed"}, default=None
        Labels to use. Required if some clips have timed labels and others have only clip-level labels.
    seed : int, default=0
        Seed of the first repetition. It overrides every `random_state` in the models.
    repeats : int, default=1
        Number of repetitions, at most 1000. They use the seeds ``seed``, ``seed + 1`` and so on.
    out : str or path-like, default=None
        Directory for results.json, report.html and predictions.csv. If None, no files are written.
    overwrite : bool, default=False
        Whether to replace earlier results in `out`. Files that dhbow did not write are never replaced.
    command : str, default=None
        Command line that reproduces the evaluation. It is recorded in the report, with credentials masked.
    config : str, default=None
        Text of the file for ``dhbow evaluate --config`` that repeats the evaluation. It is recorded in the report, and
        written to repeat.toml in `out`.

    Returns
    -------
    EvaluationReport
        A dictionary with the content of results.json.

    Raises
    ------
    InputError
        If the protocol does not apply to the clips, or if `C` is set although every model has an SVM.
    OutputExistsError
        If `out` contains files that may not be replaced.

    See Also
    --------
    make_trial : Compute the splits without training.
    train : Train one model on all clips.

    Examples
    --------
    >>> import numpy as np
    >>> import dhbow
    >>> rng = np.random.default_rng(0)
    >>> clips = dhbow.Collection.from_arrays(
    ...     [rng.normal(center, size=(50, 4)) for center in [0, 5] * 3],
    ...     labels=["run", "walk"] * 3,
    ...     groups=[1, 1, 2, 2, 3, 3],
    ... )
    >>> report = dhbow.evaluate(clips, dhbow.BoW(n_words=4))
    >>> result = report["results"][0]
    >>> report["protocol"], result["encoder"], result["metric"], result["mean"]
    ('groups', 'bow', 'accuracy', 1.0)
    """
    models = dict(encoders) if isinstance(encoders, Mapping) else {_make_model_name(encoders): encoders}
    if not models:
        raise InputError("`encoders` is empty. Expected at least one encoder.")
    check_c_applies(models.values(), C)
    seed = check_integer(seed, "seed", minimum=0)
    repeats = check_integer(repeats, "repeats", maximum=MAX_REPEATS)
    plan = make_trial(
        clips, protocol, lists=lists, metric=metric, group_pattern=group_pattern, n_folds=n_folds, label_type=label_type
    )
    output_directory = None if out is None else Location.from_path(out)
    if output_directory is not None:
        check_results_output(output_directory, overwrite, has_config=config is not None)
    experiment = Experiment(_make_evaluator(plan, window), models, range(seed, seed + repeats), C, window)
    max_concurrent_runs = experiment.check_models()

    n_splits = len(plan.splits)
    log.info("Protocol %s: %d splits of %d clips, out of %d", plan.protocol, n_splits, len(plan.clips), len(clips))
    runs_by_model = experiment.run_all(max_concurrent_runs)
    results = [experiment.summarize_model(name, runs) for name, runs in runs_by_model.items()]
    report: EvaluationReport = {
        "protocol": plan.protocol,
        "protocol_settings": {
            "lists": None if lists is None else os.fspath(lists),
            "group_pattern": group_pattern,
            "n_folds": n_splits,
        },
        **plan.counts,
        "cautions": list_cautions(plan, models.values(), results),
        "origin": clips.origin,
        "clips_checksum": plan.clips.checksum,
        "C": experiment.find_common_c(),
        "dhbow_version": version("dhbow"),
        "versions": get_versions(),
        "command": None if command is None else redact_text(command),
        "config": config,
        "results": results,
    }
    if output_directory is not None:
        csv_rows = experiment.iter_csv_rows(runs_by_model)
        write_results(output_directory, report, experiment.make_csv_header(), csv_rows, overwrite)
    return report
