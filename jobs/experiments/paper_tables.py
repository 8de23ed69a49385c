"""Compute the rows of the papers' accuracy tables on a labeled store, with the papers' presets.

    python jobs/experiments/paper_tables.py STORE --protocol ucf-youtube --codebook-splits 3

The script prints one Markdown row per method: Tables 3 and 4 of the HBoW paper, and Table 2 of the Fast-BoW paper.

By default, every codebook is fitted inside each split, as `dhbow evaluate` does. With `--codebook-splits N`, it is
fitted once, on the test clips of the first N splits, and those splits are not scored. For 25 splits, that takes a small
fraction of the time, and still fits nothing on a scored clip.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from common import add_store_arguments, exit_on_error, load_evaluation_plan
from sklearn.base import clone
from sklearn.pipeline import Pipeline

import dhbow
from dhbow.classifiers.gram_solver import compute_gram_matrix
from dhbow.classifiers.svm import MAX_EXACT_CLIPS, OneVsRestSVM
from dhbow.evaluation.evaluators import ClassificationEvaluator
from dhbow.evaluation.plans import EvaluationPlan
from dhbow.evaluation.predictions import SplitPredictions
from dhbow.evaluation.protocols import Split
from dhbow.utils.typing import Vectors

HBOW_PAPER_ENCODERS = {"bow": "BoW, χ² SVM", "vlad": "VLAD", "fisher": "Fisher vector", "hbow": "HBoW"}
FAST_BOW_PAPER_ENCODERS = {"bow": "Seq-BoW", "tree-bow": "Tree-BoW", "fast-bow": "Fast-BoW"}


class CodebookFit(NamedTuple):
    """The clips on which an encoder is fitted, and the splits that then use it."""

    clip_indices: np.ndarray
    splits: list[Split]


def plan_codebook_fits(plan: EvaluationPlan, n_codebook_splits: int) -> list[CodebookFit]:
    if n_codebook_splits == 0:
        return [CodebookFit(split.train, [split]) for split in plan.splits]
    if not 0 < n_codebook_splits < len(plan.splits):
        raise dhbow.InputError(f"--codebook-splits must be less than the number of splits, {len(plan.splits)}.")
    clip_indices = np.unique(np.concatenate([split.test for split in plan.splits[:n_codebook_splits]]))
    scored_splits = plan.splits[n_codebook_splits:]
    # A split's training clips exclude its test clips and their duplicates.
    for split in scored_splits:
        clip_indices = np.intersect1d(clip_indices, split.train)
    return [CodebookFit(clip_indices, scored_splits)]


def shorten_vectors(vectors: Vectors) -> np.ndarray:
    """Return (n_clips, n_clips) vectors with the same dot products, so that a linear SVM gives the same scores."""
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram_matrix(vectors))
    return eigenvectors * np.sqrt(eigenvalues.clip(0))


def predict_splits(
    plan: EvaluationPlan, splits: list[Split], svm: OneVsRestSVM, vectors: Vectors
) -> list[SplitPredictions]:
    """Fit `svm` on each split's nonempty training clips, and return the predictions for its test clips."""
    if isinstance(svm, dhbow.LinearSVM) and len(splits) > 1 and len(plan.clips) <= MAX_EXACT_CLIPS:
        vectors = shorten_vectors(vectors)
    evaluator = ClassificationEvaluator(plan)
    predictions = []
    for split in splits:
        train = split.train[plan.clips.sizes[split.train] > 0]
        fitted_svm = clone(svm).fit(vectors[train], plan.clips[train].label_sets)
        scores = fitted_svm.class_scores(vectors[split.test])
        predictions.append(evaluator.make_predictions((fitted_svm.classes_, scores), split))
    return predictions


def encode_variants(name: str, model: Pipeline, clips: dhbow.Collection) -> Iterator[tuple[str, Vectors]]:
    """Yield the vectors of a fitted model. With the pyramid, also yield its first cell, the entire clip."""
    vectors = model["encoder"].transform(clips)
    if model["encoder"].pyramid:
        yield name, vectors[:, : sum(map(len, model["encoder"].codebooks_))]
        name = f"{name} with the pyramid"
    yield name, vectors


def iter_models(clips: dhbow.Collection, arguments: argparse.Namespace) -> Iterator[tuple[str, Pipeline]]:
    for encoder in arguments.encoders:
        pyramid = True if encoder == "hbow" and clips.has_positions else None
        model = dhbow.make_model(clips, encoder, preset="hbow-paper", pyramid=pyramid, random_state=arguments.seed)
        yield HBOW_PAPER_ENCODERS[encoder], model
    for n_words in arguments.fast_bow_words:
        for encoder, name in FAST_BOW_PAPER_ENCODERS.items():
            model = dhbow.make_model(
                clips, encoder, preset="fast-bow-paper", n_words=n_words, random_state=arguments.seed
            )
            yield f"{name}, k = {n_words}", model


def print_rows(plan: EvaluationPlan, arguments: argparse.Namespace) -> None:
    fits = plan_codebook_fits(plan, arguments.codebook_splits)
    n_scored_clips = sum(len(split.test) for fit in fits for split in fit.splits)
    print(f"| Method | {plan.metric.replace('_', ' ')} on {n_scored_clips} test clips (%) |\n|---|---|")
    for model_name, model in iter_models(plan.clips, arguments):
        predictions_by_name: dict[str, list[SplitPredictions]] = {}
        for clip_indices, splits in fits:
            model["encoder"].fit(plan.clips[clip_indices])
            for name, vectors in encode_variants(model_name, model, plan.clips):
                predictions = predict_splits(plan, splits, model["classifier"], vectors)
                predictions_by_name.setdefault(name, []).extend(predictions)
        for name, predictions in predictions_by_name.items():
            score = ClassificationEvaluator(plan).compute_metrics(predictions)[plan.metric]
            print(f"| {name} | {100 * score:.1f} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_store_arguments(parser)
    parser.add_argument(
        "--encoders",
        nargs="*",
        choices=HBOW_PAPER_ENCODERS,
        default=list(HBOW_PAPER_ENCODERS),
        help="encoders of the HBoW paper's table (default: all)",
    )
    parser.add_argument(
        "--fast-bow-words",
        type=int,
        nargs="*",
        default=[128, 1024, 8192, 65536],
        help="codebook sizes (k) of the Fast-BoW paper's table (default: %(default)s)",
    )
    parser.add_argument("--codebook-splits", type=int, default=0, metavar="N", help="see above (default: 0)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with exit_on_error():
        plan = load_evaluation_plan(arguments)
        with dhbow.cluster(arguments.workers, arguments.scheduler):
            print_rows(plan, arguments)


if __name__ == "__main__":
    main()
